//! Telling a restart of the machine from one of the process.

use crate::Failure;

const SOURCE: &str = "/proc/sys/kernel/random/boot_id";

/// A random number that the kernel draws at each boot.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BootId(pub [u8; 16]);

impl BootId {
    /// That of this boot.
    pub fn current() -> Result<Self, Failure> {
        let read = || Ok(uuid::Uuid::try_parse(std::fs::read_to_string(SOURCE)?.trim())?);
        let id = read().map_err(|failure: Failure| failure.context(format!("cannot read {SOURCE}")))?;
        Ok(Self(id.into_bytes()))
    }
}
