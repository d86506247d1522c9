//! Counters in a TPM's own memory, which never go back: one that is deleted and made again starts above all others.

use super::Tpm;
use super::commands::{OWNER, PASSWORD};
use super::connection::{Command, Connection};
use super::templates::{ALG_SHA256, words};
use crate::AttestError;
use crate::wire::sized;

const NV_DEFINE_SPACE: Command = Command { name: "TPM2_NV_DefineSpace", code: 0x12a, loads: false };
const NV_INCREMENT: Command = Command { name: "TPM2_NV_Increment", code: 0x134, loads: false };
const NV_READ: Command = Command { name: "TPM2_NV_Read", code: 0x14e, loads: false };
const NV_READ_PUBLIC: Command = Command { name: "TPM2_NV_ReadPublic", code: 0x169, loads: false };
/// The first handle names nothing.
const RC_HANDLE: u32 = 0x18b;

/// The indices that are left to a TPM's owner.
const FIRST_INDEX: u32 = 0x0180_0000;
const INDICES: u32 = 0x0040_0000;
/// A counter that its own, empty password reads and raises, and that never locks the TPM out.
const ATTRIBUTES: u32 = 1 << 4 | 1 << 18 | 1 << 2 | 1 << 25;
const WRITTEN: u32 = 1 << 29;

fn index_of(name: u32) -> u32 {
    FIRST_INDEX + name % INDICES
}

impl Connection<'_> {
    /// Whether a counter has a value. Absent if there is no such counter.
    fn is_written(&mut self, index: u32) -> Result<Option<bool>, AttestError> {
        let attributes = match self.run(NV_READ_PUBLIC, &[index], None, &[]) {
            Err(AttestError::TpmRefused { code: RC_HANDLE, .. }) => return Ok(None),
            // They follow the size, the index and the hash.
            answer => answer?.parse(|answer| answer.bytes(2 + 4 + 2).and_then(|_| answer.u32()))?,
        };
        // Anything else could be given any value.
        if attributes & !WRITTEN != ATTRIBUTES {
            return Err(AttestError::Unusable(format!("the TPM's index {index:#x} is not Hazel's counter")));
        }
        Ok(Some(attributes & WRITTEN != 0))
    }

    fn read_counter(&mut self, index: u32) -> Result<u64, AttestError> {
        let answer = self.run(NV_READ, &[index, index], Some(PASSWORD), &[&words(&[8, 0])])?;
        answer.parse(|answer| answer.sized()?.try_into().ok().map(u64::from_be_bytes))
    }
}

impl Tpm {
    /// The value of the counter with this name, which should be random, unless that was never raised.
    pub fn counter(&self, name: u32) -> Result<Option<u64>, AttestError> {
        let (mut tpm, index) = (Connection::open(self)?, index_of(name));
        tpm.is_written(index)?.unwrap_or(false).then(|| tpm.read_counter(index)).transpose()
    }

    /// Raises it by one, and returns its value. A new one starts anywhere above zero.
    pub fn raise_counter(&self, name: u32) -> Result<u64, AttestError> {
        let (mut tpm, index) = (Connection::open(self)?, index_of(name));
        if tpm.is_written(index)?.is_none() {
            let no_policy_and_size = words(&[0, 8]);
            let public = [
                &index.to_be_bytes()[..],
                &words(&[ALG_SHA256]),
                &ATTRIBUTES.to_be_bytes(),
                &no_policy_and_size,
            ];
            tpm.run(NV_DEFINE_SPACE, &[OWNER], Some(PASSWORD), &[&sized(&[]), &sized(&public.concat())])?;
        }
        tpm.run(NV_INCREMENT, &[index, index], Some(PASSWORD), &[])?;
        tpm.read_counter(index)
    }
}
