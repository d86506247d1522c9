//! Secrets that only one TPM gives back, and only while its PCRs are unchanged.
//!
//! A blob is `HZSL`, a version, and four parts: the SHA-256 of the storage key's public area, the PCRs'
//! values, and the sealed object's private and public areas. The first two only serve to explain a failure.

use zeroize::Zeroizing;

use super::codes::{RC_PCR_CHANGED, RC_POLICY_FAIL};
use super::commands::{OWNER, pcr_policy};
use super::connection::Connection;
use super::pcrs::PcrValues;
use super::{ATTEMPTS, Pcrs, Tpm, templates};
use crate::hex::Hex;
use crate::{AttestError, wire};

pub(super) const HEADER: &[u8] = b"HZSL\x01";
const MAX_BLOB_LEN: usize = 2048;

impl Tpm {
    /// Seals `secret` to this TPM, and to the present values of `pcrs`. Nothing else unseals it.
    pub fn seal(&self, pcrs: &Pcrs, secret: &[u8; 32]) -> Result<Vec<u8>, AttestError> {
        let mut tpm = Connection::open(self)?;
        let parent = tpm.create_primary(OWNER, &templates::storage_key())?;
        let values = tpm.read_pcrs(pcrs)?;
        let template = templates::sealed_secret(pcr_policy(&values));
        let [private, public] = tpm.create(parent.handle, &template, secret)?;
        Ok(wire::join(HEADER, &[&Hex::sha256(&[&parent.public]).0, &values.encode(), &private, &public]))
    }

    /// Gives back the secret in a blob from [`Tpm::seal`].
    pub fn unseal(&self, blob: &[u8]) -> Result<Zeroizing<[u8; 32]>, AttestError> {
        let parts = blob.strip_prefix(HEADER).filter(|_| blob.len() <= MAX_BLOB_LEN).and_then(wire::split);
        let [sealer, values, private, public] = parts.ok_or(AttestError::DamagedBlob)?;
        let sealed_to = PcrValues::decode(values).ok_or(AttestError::DamagedBlob)?;
        let pcrs = sealed_to.pcrs();

        let mut tpm = Connection::open(self)?;
        let parent = tpm.create_primary(OWNER, &templates::storage_key())?;
        if sealer != Hex::sha256(&[&parent.public]).0 {
            return Err(AttestError::AnotherTpm);
        }
        let object = tpm.load(parent.handle, private, public).map_err(|error| match error {
            AttestError::TpmRefused { code, .. } if blames_a_parameter(code) => AttestError::DamagedBlob,
            error => error,
        })?;
        let mut attempts = 0;
        loop {
            attempts += 1;
            let session = tpm.start_pcr_policy(&pcrs)?;
            match tpm.unseal(object, session) {
                // Extending any PCR spoils the session, even one outside the policy.
                Err(AttestError::TpmRefused { code: RC_PCR_CHANGED, .. }) if attempts < ATTEMPTS => {
                    tpm.flush(session)?;
                }
                Err(refusal @ AttestError::TpmRefused { code: RC_POLICY_FAIL, .. }) => {
                    tpm.read_pcrs(&pcrs)?.compare(&sealed_to).finish().map_err(AttestError::PcrsChanged)?;
                    return Err(refusal);
                }
                outcome => return outcome,
            }
        }
    }
}

fn blames_a_parameter(code: u32) -> bool {
    const FORMAT_1_AND_PARAMETER: u32 = 0x80 | 0x40;
    code & FORMAT_1_AND_PARAMETER == FORMAT_1_AND_PARAMETER
}
