//! The envelope around evidence of every kind: `HZEV`, a version, the kind, and then that kind's parts.

use std::time::{Duration, SystemTime};

use crate::claims::Measured;
use crate::error::MAX_EVIDENCE_LEN;
use crate::{AttestError, Claims, EvidenceError, Kind, snp, tdx, tpm, wire};

/// A value that both ends export from their TLS session, and that no other session has.
///
/// Each direction needs its own, or a peer could pass by sending back the evidence that it was sent.
pub type Binding = [u8; 64];

const MAGIC: &[u8] = b"HZEV";
const VERSION: u8 = 1;

fn tag(kind: Kind) -> u8 {
    match kind {
        Kind::Certificate => 0,
        Kind::Tpm => 1,
        Kind::SevSnp => 2,
        Kind::Tdx => 3,
    }
}

pub(crate) fn wrap(kind: Kind, parts: &[&[u8]]) -> Result<Vec<u8>, AttestError> {
    let evidence = wire::join(&[MAGIC, &[VERSION, tag(kind)]].concat(), parts);
    if evidence.len() > MAX_EVIDENCE_LEN {
        return Err(AttestError::Unusable(format!("the evidence is longer than {MAX_EVIDENCE_LEN} bytes")));
    }
    Ok(evidence)
}

/// The vendors' roots. Only tests have any but the default.
#[derive(Default)]
pub(crate) struct Roots {
    pub(crate) amd: snp::Roots,
    pub(crate) intel: tdx::Root,
}

/// Checks that `evidence` is genuine and was made for `binding`, and returns what it shows.
///
/// Anyone can make a key that looks like a TPM's. A TPM's claims mean something only once
/// [`Claims::attestation_key`] is known to be enrolled.
pub fn verify(evidence: &[u8], binding: &Binding, now: SystemTime) -> Result<Claims, EvidenceError> {
    verify_under(&Roots::default(), evidence, binding, now)
}

pub(crate) fn verify_under(
    roots: &Roots,
    evidence: &[u8],
    binding: &Binding,
    now: SystemTime,
) -> Result<Claims, EvidenceError> {
    if evidence.len() > MAX_EVIDENCE_LEN {
        return Err(EvidenceError::TooLong);
    }
    let Some([version, kind, body @ ..]) = evidence.strip_prefix(MAGIC) else {
        return Err(EvidenceError::Malformed("header"));
    };
    if *version != VERSION {
        return Err(EvidenceError::UnknownVersion(*version));
    }
    let kind = Kind::ALL.into_iter().find(|known| tag(*known) == *kind);
    let now = now.duration_since(SystemTime::UNIX_EPOCH).unwrap_or(Duration::ZERO);
    Ok(Claims(match kind.ok_or(EvidenceError::Malformed("kind"))? {
        Kind::Certificate if parts(body)? == [binding] => Measured::Nothing,
        Kind::Certificate => return Err(EvidenceError::AnotherSession),
        Kind::Tpm => Measured::Tpm(tpm::verify(parts(body)?, binding)?),
        Kind::SevSnp => Measured::SevSnp(snp::verify(&roots.amd, parts(body)?, binding, now)?),
        Kind::Tdx => Measured::Tdx(Box::new(tdx::verify(&roots.intel, parts(body)?, binding, now)?)),
    }))
}

fn parts<const N: usize>(body: &[u8]) -> Result<[&[u8]; N], EvidenceError> {
    wire::split(body).ok_or(EvidenceError::Malformed("list of parts"))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{AttesterConfig, testing};

    #[test]
    fn unattested_evidence_is_good_for_one_session() {
        let evidence = AttesterConfig::default().attester().evidence(&[1; 64]).unwrap();
        let check = |evidence: &[u8], binding| verify(evidence, &[binding; 64], SystemTime::now());
        assert_eq!(check(&evidence, 1), Ok(Claims::unattested()));
        assert_eq!(check(&evidence, 2), Err(EvidenceError::AnotherSession));
        assert_eq!(check(b"HZEV\x02\x00", 1), Err(EvidenceError::UnknownVersion(2)));
        assert_eq!(check(&vec![0; MAX_EVIDENCE_LEN + 1], 1), Err(EvidenceError::TooLong));
        testing::never_changes_claims(&evidence, 2000, |mutant| check(mutant, 1));
    }

    #[test]
    fn evidence_that_no_verifier_would_take_is_not_made() {
        assert!(wrap(Kind::Tdx, &[&vec![0; MAX_EVIDENCE_LEN]]).is_err());
    }
}
