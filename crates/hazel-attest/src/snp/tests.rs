//! Tests with reports that are signed under a root of their own.

use std::fs;
use std::sync::LazyLock;
use std::time::SystemTime;

use aws_lc_rs::rand::SystemRandom;
use aws_lc_rs::signature::{ECDSA_P384_SHA384_FIXED_SIGNING, EcdsaKeyPair, RSA_PSS_SHA384, RsaKeyPair};
use rcgen::{CertificateParams, CustomExtension, DnType, Issuer, KeyPair, date_time_ymd};
use x509_cert::Certificate;
use x509_cert::der::asn1::BitString;
use x509_cert::der::pem::LineEnding;
use x509_cert::der::{Decode, Encode, EncodePem};

use super::attester::{ASK, VCEK, from_file, from_host};
use super::rule::Processor;
use crate::evidence::{self, Roots};
use crate::testing::{assert_refused, never_changes_claims, year};
use crate::{Binding, Claims, EvidenceError, Kind, Rule};

const BINDING: Binding = [7; 64];

// Offsets in a report, from the SEV-SNP firmware ABI.
const POLICY: usize = 0x08;
const VMPL: usize = 0x30;
const REPORT_DATA: usize = 0x50;
const MEASUREMENT: usize = 0x90;
const HOST_DATA: usize = 0xc0;
const REPORTED_TCB: usize = 0x180;
const CPUID: usize = 0x188;
const LAUNCH_TCB: usize = 0x1f0;
const SIGNATURE: usize = 0x2a0;

struct Vendor {
    ark: Certificate,
    ask: Certificate,
    vcek: Certificate,
    key: EcdsaKeyPair,
}

static VENDOR: LazyLock<Vendor> = LazyLock::new(Vendor::new);

fn params(name: &str) -> CertificateParams {
    let mut params = CertificateParams::default();
    params.distinguished_name.push(DnType::CommonName, name);
    (params.not_before, params.not_after) = (date_time_ymd(2020, 1, 1), date_time_ymd(2030, 1, 1));
    params
}

/// rcgen cannot sign with RSA-PSS, so its signature is replaced.
fn issue(params: &CertificateParams, key: &KeyPair, issuer: &str, issuer_key: &KeyPair) -> Certificate {
    let draft = params.signed_by(key, &Issuer::new(self::params(issuer), issuer_key)).unwrap();
    let mut certificate = Certificate::from_der(draft.der()).unwrap();
    certificate.signature_algorithm.oid = "1.2.840.113549.1.1.10".parse().unwrap();
    certificate.tbs_certificate.signature = certificate.signature_algorithm.clone();
    let signer = RsaKeyPair::from_pkcs8(issuer_key.serialized_der()).unwrap();
    let mut signature = vec![0; signer.public_modulus_len()];
    let signed = certificate.tbs_certificate.to_der().unwrap();
    signer.sign(&RSA_PSS_SHA384, &SystemRandom::new(), &signed, &mut signature).unwrap();
    certificate.signature = BitString::from_bytes(&signature).unwrap();
    certificate
}

impl Vendor {
    fn new() -> Self {
        let [ark, ask] = [(); 2].map(|()| KeyPair::generate_for(&rcgen::PKCS_RSA_SHA384).unwrap());
        let key = KeyPair::generate_for(&rcgen::PKCS_ECDSA_P384_SHA384).unwrap();
        let mut vcek = params("SEV-VCEK");
        for (arc, level) in [(1, 3u8), (2, 1), (3, 20), (8, 200)] {
            let oid = [1, 3, 6, 1, 4, 1, 3704, 1, 3, arc];
            vcek.custom_extensions.push(CustomExtension::from_oid_content(&oid, level.to_der().unwrap()));
        }
        Self {
            ark: issue(&params("ARK-Milan"), &ark, "ARK-Milan", &ark),
            ask: issue(&params("SEV-Milan"), &ask, "ARK-Milan", &ark),
            vcek: issue(&vcek, &key, "SEV-Milan", &ask),
            key: EcdsaKeyPair::from_pkcs8(&ECDSA_P384_SHA384_FIXED_SIGNING, key.serialized_der()).unwrap(),
        }
    }

    fn report(&self, change: impl FnOnce(&mut [u8])) -> Vec<u8> {
        let mut report = vec![0; 1184];
        let tcb = [3, 1, 0, 0, 0, 0, 20, 200];
        let fields: [(usize, &[u8]); 7] = [
            (0, &[3]),
            (POLICY, &[0, 0, 3]),
            (REPORT_DATA, &BINDING),
            (MEASUREMENT, &[0xaa; 48]),
            (REPORTED_TCB, &tcb),
            (CPUID, &[0x19, 1, 1]),
            (LAUNCH_TCB, &tcb),
        ];
        for (offset, value) in fields {
            report[offset..][..value.len()].copy_from_slice(value);
        }
        change(&mut report);
        let signature = self.key.sign(&SystemRandom::new(), &report[..SIGNATURE]).unwrap();
        for (field, number) in report[SIGNATURE..].chunks_mut(72).zip(signature.as_ref().chunks(48)) {
            field[..48].copy_from_slice(number);
            field[..48].reverse();
        }
        report
    }
}

fn wrap(report: &[u8], vcek: &Certificate, ask: &Certificate) -> Vec<u8> {
    evidence::wrap(Kind::SevSnp, &[report, &vcek.to_der().unwrap(), &ask.to_der().unwrap()]).unwrap()
}

fn evidence(change: impl FnOnce(&mut [u8])) -> Vec<u8> {
    wrap(&VENDOR.report(change), &VENDOR.vcek, &VENDOR.ask)
}

fn check_at(evidence: &[u8], now: SystemTime) -> Result<Claims, EvidenceError> {
    let amd = super::Roots { replacement: Some((Processor::Milan, VENDOR.ark.clone())) };
    evidence::verify_under(&Roots { amd, ..Roots::default() }, evidence, &BINDING, now)
}

fn check(evidence: &[u8]) -> Result<Claims, EvidenceError> {
    check_at(evidence, year(2025))
}

fn rule(processor: &str, snp: u8) -> Rule {
    let text = format!(
        "kind = 'sev-snp'\nmeasurement = '{}'\nhost_data = '{}'\nprocessor = '{processor}'\n\
         min_firmware = {{ bootloader = 3, tee = 1, snp = {snp}, microcode = 200 }}",
        "aa".repeat(48),
        "00".repeat(32)
    );
    toml::from_str(&text).unwrap()
}

#[test]
fn a_rule_accepts_its_software_on_its_firmware_or_newer() {
    let claims = check(&evidence(|_| {})).unwrap();
    assert_eq!(claims.to_rule(), rule("milan", 20));
    assert_eq!(claims.check(&[rule("milan", 19)]), Ok(()));
    assert_refused(claims.check(&[rule("milan", 21)]), "firmware snp is 20, expected at least 21");
    assert_refused(claims.check(&[rule("genoa", 20)]), "processor is milan, expected genoa");
    for (offset, value, reason) in [
        (MEASUREMENT, 0xbb, "measurement is bbaa"),
        (HOST_DATA, 1, "host_data is 0100"),
        (VMPL, 1, "vmpl is 1, expected 0"),
        (LAUNCH_TCB, 2, "firmware bootloader is 2"),
        (LAUNCH_TCB + 1, 0, "firmware tee is 0"),
        (LAUNCH_TCB + 7, 199, "firmware microcode is 199"),
    ] {
        let claims = check(&evidence(|report| report[offset] = value)).unwrap();
        assert_refused(claims.check(&[rule("milan", 20)]), reason);
    }
}

#[test]
fn refuses_these_reports_however_well_signed() {
    for (offset, value, reason) in [
        (POLICY + 2, 3 | 8, "debug"),
        (POLICY + 2, 3 | 4, "migration agent"),
        (VMPL, 0xff, "the host asked"),
        (REPORT_DATA + 63, 0, "another session"),
        (REPORTED_TCB + 6, 21, "other firmware"),
    ] {
        assert_refused(check(&evidence(|report| report[offset] = value)), reason);
    }
}

#[test]
fn refuses_a_break_anywhere_in_the_chain() {
    let (genuine, other) = (evidence(|_| {}), Vendor::new());
    let report = other.report(|_| {});
    assert_refused(check(&wrap(&report, &VENDOR.vcek, &VENDOR.ask)), "did not sign the report");
    assert_refused(check(&wrap(&report, &other.vcek, &VENDOR.ask)), "not signed by the issuer");
    assert_refused(check(&wrap(&report, &other.vcek, &other.ask)), "root of AMD's");
    assert_refused(check_at(&genuine, year(2019)), "valid only from");
    assert_refused(check_at(&genuine, year(2031)), "valid only from");
}

#[test]
fn the_public_verifier_trusts_only_amd() {
    assert_refused(crate::verify(&evidence(|_| {}), &BINDING, year(2025)), "root of AMD's");
    let roots = super::Roots::default().certificates();
    assert_eq!(roots.len(), 3);
    for (processor, root) in roots {
        assert!(root.tbs_certificate.subject.to_string().contains(&format!("ARK-{processor:?}")));
    }
}

#[test]
fn damaged_evidence_never_changes_the_claims() {
    never_changes_claims(&evidence(|_| {}), 150, check);
}

#[test]
fn takes_certificates_from_a_file() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let chain = [&VENDOR.vcek, &VENDOR.ask, &VENDOR.ark].map(|link| link.to_pem(LineEnding::LF).unwrap());
    fs::write(&file, chain.join("\n")).unwrap();
    assert_eq!(
        from_file(file.path()).unwrap(),
        [VENDOR.vcek.to_der().unwrap(), VENDOR.ask.to_der().unwrap()]
    );
    for too_little in ["", &chain[0]] {
        fs::write(&file, too_little).unwrap();
        assert_refused(from_file(file.path()), "and then its issuer");
    }
}

#[test]
fn takes_certificates_from_the_host_within_the_tables_bounds() {
    let entry = |guid: u128, offset: u32, len: u32| {
        [&guid.to_be_bytes()[..], &offset.to_le_bytes(), &len.to_le_bytes()].concat()
    };
    let table = |len| [entry(ASK, 72, 3), entry(VCEK, 75, len), entry(0, 0, 0), b"askvcek".to_vec()].concat();
    assert_eq!(from_host(&table(4)).unwrap(), [&b"vcek"[..], b"ask"]);
    for unusable in [table(5), table(u32::MAX), Vec::new(), vec![0; 4096]] {
        assert_refused(from_host(&unusable), "name a file");
    }
}
