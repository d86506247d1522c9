//! Verifies a report up to one of AMD's roots. `sev` checks the signatures, and leaves the rest to us.

use std::time::Duration;

use sev::certs::snp::{self as amd, Verifiable, builtin};
use sev::firmware::guest::AttestationReport;
use sev::firmware::host::TcbVersion;
use sev::parser::ByteParser;
use x509_cert::Certificate;
use x509_cert::der::oid::ObjectIdentifier;
use x509_cert::der::{Decode, DecodePem};

use super::rule::{Firmware, Processor, SnpClaims};
use crate::hex::Hex;
use crate::{Binding, EvidenceError};

/// AMD's are under 2 KiB, and the parser takes quadratic time over some structures.
const MAX_CERTIFICATE_LEN: usize = 4096;
const MAX_VMPL: u32 = 3;

const BOOTLOADER_SPL: ObjectIdentifier = ObjectIdentifier::new_unwrap("1.3.6.1.4.1.3704.1.3.1");
const TEE_SPL: ObjectIdentifier = ObjectIdentifier::new_unwrap("1.3.6.1.4.1.3704.1.3.2");
const SNP_SPL: ObjectIdentifier = ObjectIdentifier::new_unwrap("1.3.6.1.4.1.3704.1.3.3");
const MICROCODE_SPL: ObjectIdentifier = ObjectIdentifier::new_unwrap("1.3.6.1.4.1.3704.1.3.8");
const FMC_SPL: ObjectIdentifier = ObjectIdentifier::new_unwrap("1.3.6.1.4.1.3704.1.3.9");

/// AMD's roots, unless a test has put its own in their place.
#[derive(Default)]
pub(crate) struct Roots {
    #[cfg(test)]
    pub(super) replacement: Option<(Processor, Certificate)>,
}

impl Roots {
    pub(super) fn certificates(&self) -> Vec<(Processor, Certificate)> {
        #[cfg(test)]
        if let Some(root) = &self.replacement {
            return vec![root.clone()];
        }
        let roots = [
            (Processor::Milan, builtin::milan::ARK),
            (Processor::Genoa, builtin::genoa::ARK),
            (Processor::Turin, builtin::turin::ARK),
        ];
        roots
            .into_iter()
            .filter_map(|(processor, pem)| Some((processor, Certificate::from_pem(pem).ok()?)))
            .collect()
    }
}

pub(crate) fn verify(
    roots: &Roots,
    [report, key, issuer]: [&[u8]; 3],
    binding: &Binding,
    now: Duration,
) -> Result<SnpClaims, EvidenceError> {
    let report = AttestationReport::from_bytes(report)
        .map_err(|error| EvidenceError::untrusted(format_args!("the report cannot be read: {error}")))?;
    if report.report_data != *binding {
        return Err(EvidenceError::AnotherSession);
    }
    if report.policy.debug_allowed() {
        return Err(EvidenceError::untrusted("the guest's policy lets the host debug it"));
    }
    if report.policy.migrate_ma_allowed() {
        return Err(EvidenceError::untrusted("the guest's policy lets a migration agent read its memory"));
    }
    if report.vmpl > MAX_VMPL {
        return Err(EvidenceError::untrusted("the host asked for the report, not the guest"));
    }

    let (key, issuer) = (parse(key)?, parse(issuer)?);
    // Otherwise a key that leaked from old firmware could sign a report that claims new firmware.
    let reported = firmware(report.reported_tcb);
    if certified_firmware(&key) != Some(reported) {
        return Err(EvidenceError::untrusted("the VCEK or VLEK is for other firmware than the report names"));
    }
    let processor = verify_chain(roots, &key, &issuer, now)?;
    (&amd::Certificate::from(key), &report)
        .verify()
        .map_err(|_| EvidenceError::untrusted("the VCEK or VLEK did not sign the report"))?;

    Ok(SnpClaims {
        measurement: Hex(report.measurement),
        host_data: Hex(report.host_data),
        vmpl: report.vmpl,
        processor,
        // An update under a running guest does not undo what the old firmware may have let in.
        firmware: reported.oldest_parts(firmware(report.launch_tcb)),
    })
}

fn parse(der: &[u8]) -> Result<Certificate, EvidenceError> {
    let certificate = (der.len() <= MAX_CERTIFICATE_LEN).then(|| Certificate::from_der(der).ok());
    certificate.flatten().ok_or(EvidenceError::Malformed("certificate"))
}

fn verify_chain(
    roots: &Roots,
    key: &Certificate,
    issuer: &Certificate,
    now: Duration,
) -> Result<Processor, EvidenceError> {
    for (name, certificate) in [("VCEK or VLEK", key), ("issuer of the VCEK or VLEK", issuer)] {
        let validity = certificate.tbs_certificate.validity;
        let (from, to) = (validity.not_before, validity.not_after);
        if !(from.to_unix_duration()..=to.to_unix_duration()).contains(&now) {
            return Err(EvidenceError::untrusted(format_args!(
                "the {name} is valid only from {from} to {to}"
            )));
        }
    }
    // From the root down, so that no key of the peer's choosing is ever computed with.
    let root = roots.certificates().into_iter().find(|(_, root)| issued(root, issuer));
    let (processor, _) =
        root.ok_or_else(|| EvidenceError::untrusted("the certificates do not lead to a root of AMD's"))?;
    if !issued(issuer, key) {
        return Err(EvidenceError::untrusted("the VCEK or VLEK is not signed by the issuer sent with it"));
    }
    Ok(processor)
}

fn issued(issuer: &Certificate, subject: &Certificate) -> bool {
    issuer.tbs_certificate.subject == subject.tbs_certificate.issuer
        && (&amd::Certificate::from(issuer.clone()), &amd::Certificate::from(subject.clone()))
            .verify()
            .is_ok()
}

fn firmware(tcb: TcbVersion) -> Firmware {
    Firmware {
        fmc: tcb.fmc.unwrap_or(0),
        bootloader: tcb.bootloader.unwrap_or(0),
        tee: tcb.tee,
        snp: tcb.snp,
        microcode: tcb.microcode.unwrap_or(0),
    }
}

fn certified_firmware(key: &Certificate) -> Option<Firmware> {
    let extensions = key.tbs_certificate.extensions.as_ref()?;
    let level = |oid| {
        let extension = extensions.iter().find(|extension| extension.extn_id == oid)?;
        u8::from_der(extension.extn_value.as_bytes()).ok()
    };
    Some(Firmware {
        fmc: level(FMC_SPL).unwrap_or(0),
        bootloader: level(BOOTLOADER_SPL)?,
        tee: level(TEE_SPL)?,
        snp: level(SNP_SPL)?,
        microcode: level(MICROCODE_SPL)?,
    })
}
