//! Tests with quotes and collateral that are signed under a root of their own.

use aws_lc_rs::rand::SystemRandom;
use aws_lc_rs::signature::{ECDSA_P256_SHA256_FIXED_SIGNING, EcdsaKeyPair};
use dcap_qvl::{INTEL_QE_VENDOR_ID, QuoteCollateralV3, oids};
use rcgen::{
    BasicConstraints, CertificateParams, CertificateRevocationListParams, CertifiedIssuer, CustomExtension,
    DnType, IsCa, KeyIdMethod, KeyPair, RevokedCertParams, date_time_ymd,
};
use serde_json::json;

use crate::evidence::{self, Roots};
use crate::hex::Hex;
use crate::testing::{assert_refused, never_changes_claims, year};
use crate::{AttesterConfig, Binding, Claims, EvidenceError, Kind, Rule};

const BINDING: Binding = [7; 64];
const PCK_SERIAL: u64 = 4;

// Offsets in the body of a version 4 quote.
const TEE_TCB_SVN: usize = 0;
const TD_ATTRIBUTES: usize = 120;
const MRTD: usize = 136;
const MRCONFIGID: usize = 184;
const RTMR0: usize = 328;
const REPORT_DATA: usize = 520;

type Authority = CertifiedIssuer<'static, KeyPair>;

fn params(name: &str, serial: u64, is_ca: bool) -> CertificateParams {
    let mut params = CertificateParams::default();
    params.distinguished_name.push(DnType::CommonName, name);
    params.serial_number = Some(serial.into());
    params.is_ca = if is_ca { IsCa::Ca(BasicConstraints::Unconstrained) } else { IsCa::ExplicitNoCa };
    params
}

fn new_key() -> KeyPair {
    KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256).unwrap()
}

fn sign(key: &KeyPair, message: &[u8]) -> Vec<u8> {
    let key = EcdsaKeyPair::from_pkcs8(&ECDSA_P256_SHA256_FIXED_SIGNING, key.serialized_der()).unwrap();
    key.sign(&SystemRandom::new(), message).unwrap().as_ref().to_vec()
}

fn crl(issuer: &Authority, revoked: Option<u64>) -> Vec<u8> {
    let revoked = revoked.map(|serial| RevokedCertParams {
        serial_number: serial.into(),
        revocation_time: date_time_ymd(2020, 1, 1),
        reason_code: None,
        invalidity_date: None,
    });
    let list = CertificateRevocationListParams {
        this_update: date_time_ymd(2020, 1, 1),
        next_update: date_time_ymd(2040, 1, 1),
        crl_number: 1.into(),
        issuing_distribution_point: None,
        revoked_certs: revoked.into_iter().collect(),
        key_identifier_method: KeyIdMethod::Sha256,
    };
    list.signed_by(issuer).unwrap().der().to_vec()
}

fn sgx_extension() -> CustomExtension {
    let der = |tag: u8, content: &[u8]| {
        let len = u8::try_from(content.len()).unwrap();
        [&[tag][..], if len < 128 { &[] } else { &[0x81] }, &[len], content].concat()
    };
    let field = |oid: &[u8], tag, value: &[u8]| der(0x30, &[der(6, oid), der(tag, value)].concat());
    let tcb = [field(oids::PCESVN.as_bytes(), 2, &[5]), field(oids::CPUSVN.as_bytes(), 4, &[5; 16])];
    let fields = [
        field(oids::PPID.as_bytes(), 4, &[0; 16]),
        field(oids::TCB.as_bytes(), 0x30, &tcb.concat()),
        field(oids::PCEID.as_bytes(), 4, &[0; 2]),
        field(oids::FMSPC.as_bytes(), 4, &[0; 6]),
        field(oids::SGX_TYPE.as_bytes(), 10, &[0]),
    ];
    CustomExtension::from_oid_content(&[1, 2, 840, 113741, 1, 13, 1], der(0x30, &fields.concat()))
}

fn prefixed(bytes: &[u8]) -> Vec<u8> {
    [&u32::try_from(bytes.len()).unwrap().to_le_bytes()[..], bytes].concat()
}

struct Platform {
    body: [u8; 584],
    /// Intel's rating of firmware from version 5 up. Versions 2 to 4 are out of date, and the rest unrated.
    status: &'static str,
    evaluation: u32,
    revoked: Option<u64>,
}

impl Default for Platform {
    fn default() -> Self {
        let mut body = [0; 584];
        body[TEE_TCB_SVN] = 6;
        let sept_ve_disable = 1u64 << 28;
        body[TD_ATTRIBUTES..][..8].copy_from_slice(&sept_ve_disable.to_le_bytes());
        body[MRTD..][..48].fill(0xaa);
        body[REPORT_DATA..].copy_from_slice(&BINDING);
        Self { body, status: "UpToDate", evaluation: 17, revoked: None }
    }
}

impl Platform {
    fn with_byte(offset: usize, value: u8) -> Self {
        let mut platform = Self::default();
        platform.body[offset] = value;
        platform
    }

    fn quote(&self, pck: &KeyPair, chain: &str) -> Vec<u8> {
        let signed =
            [&[4, 0, 2, 0, 0x81, 0, 0, 0, 0, 0, 0, 0][..], &INTEL_QE_VENDOR_ID, &[0; 20], &self.body];
        let (signed, key) = (signed.concat(), new_key());
        let point = &key.public_key_raw()[1..];
        let enclave = [&[0; 320][..], &Hex::sha256(&[point, &[0; 32]]).0, &[0; 32]].concat();
        let certification =
            [&enclave[..], &sign(pck, &enclave), &[32, 0], &[0; 32], &[5, 0], &prefixed(chain.as_bytes())];
        let proof = [&sign(&key, &signed)[..], point, &[6, 0], &prefixed(&certification.concat())];
        [&signed[..], &prefixed(&proof.concat())].concat()
    }

    fn tcb_info(&self) -> String {
        let level = |svn: u8, status: &str| {
            let mut tdx = vec![json!({ "svn": 0 }); 16];
            tdx[0] = json!({ "svn": svn });
            let sgx = vec![json!({ "svn": 5 }); 16];
            let tcb = json!({ "sgxtcbcomponents": sgx, "tdxtcbcomponents": tdx, "pcesvn": 5 });
            json!({ "tcb": tcb, "tcbDate": "2020-01-01T00:00:00Z", "tcbStatus": status })
        };
        let info = json!({
            "id": "TDX", "version": 3, "fmspc": "000000000000", "pceId": "0000", "tcbType": 0,
            "issueDate": "2020-01-01T00:00:00Z", "nextUpdate": "2030-01-01T00:00:00Z",
            "tcbEvaluationDataNumber": self.evaluation,
            "tdxModule": { "mrsigner": Hex([0; 48]), "attributes": Hex([0; 8]), "attributesMask": Hex([0; 8]) },
            "tcbLevels": [level(5, self.status), level(2, "OutOfDate")],
        });
        info.to_string()
    }

    fn qe_identity(&self) -> String {
        let identity = json!({
            "id": "TD_QE", "version": 2, "mrsigner": Hex([0; 32]), "isvprodid": 0,
            "issueDate": "2020-01-01T00:00:00Z", "nextUpdate": "2030-01-01T00:00:00Z",
            "tcbEvaluationDataNumber": self.evaluation,
            "miscselect": "00000000", "miscselectMask": "00000000",
            "attributes": Hex([0; 16]), "attributesMask": Hex([0; 16]),
            "tcbLevels": [{ "tcb": { "isvsvn": 0 }, "tcbDate": "2020-01-01T00:00:00Z", "tcbStatus": "UpToDate" }],
        });
        identity.to_string()
    }

    /// Returns its evidence, and the root that this leads to.
    fn attest(&self) -> (Vec<u8>, Roots) {
        let [root, ca, signer, pck] = [(); 4].map(|()| new_key());
        let root = Authority::self_signed(params("Root", 1, true), root).unwrap();
        let ca = Authority::signed_by(params("Platform CA", 2, true), ca, &root).unwrap();
        let signer_chain = params("TCB", 3, false).signed_by(&signer, &root).unwrap().pem() + &root.pem();
        let mut leaf = params("PCK", PCK_SERIAL, false);
        leaf.custom_extensions.push(sgx_extension());
        let ca_chain = ca.pem() + &root.pem();
        let quote = self.quote(&pck, &(leaf.signed_by(&pck, &ca).unwrap().pem() + &ca_chain));
        let collateral = QuoteCollateralV3 {
            pck_crl_issuer_chain: ca_chain,
            root_ca_crl: crl(&root, None),
            pck_crl: crl(&ca, self.revoked),
            tcb_info_issuer_chain: signer_chain.clone(),
            tcb_info: self.tcb_info(),
            tcb_info_signature: sign(&signer, self.tcb_info().as_bytes()),
            qe_identity_issuer_chain: signer_chain,
            qe_identity: self.qe_identity(),
            qe_identity_signature: sign(&signer, self.qe_identity().as_bytes()),
            pck_certificate_chain: None,
        };
        let evidence = evidence::wrap(Kind::Tdx, &[&quote, &serde_json::to_vec(&collateral).unwrap()]);
        let intel = super::Root { replacement: Some(root.der().to_vec()) };
        (evidence.unwrap(), Roots { intel, ..Roots::default() })
    }

    fn verify(&self) -> Result<Claims, EvidenceError> {
        let (evidence, roots) = self.attest();
        evidence::verify_under(&roots, &evidence, &BINDING, year(2025))
    }
}

#[test]
fn a_rule_accepts_its_software_on_its_firmware_or_newer() {
    let rules: [Rule; 1] = [Platform::default().verify().unwrap().to_rule()];
    for platform in [Platform::with_byte(TEE_TCB_SVN, 7), Platform { evaluation: 18, ..Platform::default() }]
    {
        assert_eq!(platform.verify().unwrap().check(&rules), Ok(()));
    }
    let rated = |status| Platform { status, ..Platform::default() };
    for (platform, reason) in [
        (Platform::with_byte(MRTD, 0xbb), "mrtd is bbaa"),
        (Platform::with_byte(MRCONFIGID, 1), "mrconfigid is 01"),
        (Platform::with_byte(RTMR0, 1), "rtmr0 is 01"),
        (Platform::with_byte(RTMR0 + 48, 1), "rtmr1 is 01"),
        (Platform::with_byte(RTMR0 + 96, 1), "rtmr2 is 01"),
        (Platform::with_byte(RTMR0 + 144, 1), "rtmr3 is 01"),
        (Platform::with_byte(TEE_TCB_SVN, 5), "tee_tcb_svn is 05"),
        (Platform { evaluation: 16, ..Platform::default() }, "tcb_evaluation is 16, expected at least 17"),
        (rated("ConfigurationNeeded"), "is ConfigurationNeeded"),
        (rated("SWHardeningNeeded"), "is SWHardeningNeeded"),
        (rated("ConfigurationAndSWHardeningNeeded"), "UpToDate; the TCB status"),
    ] {
        let claims = platform.verify().unwrap();
        assert_refused(claims.check(&rules), reason);
        assert_eq!(claims.check(&[rules[0].clone(), claims.to_rule()]), Ok(()));
    }
}

#[test]
fn refuses_these_quotes_however_well_signed() {
    for (platform, reason) in [
        (Platform::with_byte(TD_ATTRIBUTES, 1), "Debug"),
        (Platform::with_byte(TD_ATTRIBUTES + 3, 0x30), "migration"),
        (Platform::with_byte(REPORT_DATA + 63, 0), "another session"),
        (Platform::with_byte(TEE_TCB_SVN, 4), "Intel rates it OutOfDate"),
        (Platform::with_byte(TEE_TCB_SVN, 1), "older than any that Intel rates"),
        (Platform { status: "Revoked", ..Platform::default() }, "Revoked"),
        (Platform { revoked: Some(PCK_SERIAL), ..Platform::default() }, "CertRevoked"),
    ] {
        assert_refused(platform.verify(), reason);
    }
}

#[test]
fn refuses_expired_collateral_and_any_root_but_intels() {
    let (evidence, roots) = Platform::default().attest();
    // First the TCB info runs out, and then the revocation lists.
    for now in [year(2031), year(2041)] {
        assert_refused(evidence::verify_under(&roots, &evidence, &BINDING, now), "`collateral` has expired");
    }
    assert_refused(crate::verify(&evidence, &BINDING, year(2025)), "root CA");
}

#[test]
fn damaged_evidence_never_changes_the_claims() {
    let (evidence, roots) = Platform::default().attest();
    let verify = |mutant: &[u8]| evidence::verify_under(&roots, mutant, &BINDING, year(2025));
    never_changes_claims(&evidence, 400, verify);
}

#[test]
fn names_a_file_that_is_not_collateral() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let attester = AttesterConfig::Tdx { collateral: file.path().into() }.attester();
    assert_refused(attester.evidence(&BINDING), &format!("{} is not TDX collateral", file.path().display()));
}
