//! TPM 2.0: quotes, secrets sealed to PCRs, and counters. Structures are those of the TPM 2.0 Library, parts 2 and 3.

mod codes;
mod commands;
mod connection;
mod counter;
mod device;
mod driver;
mod pcrs;
mod quote;
mod response;
mod rule;
mod seal;
mod templates;
#[cfg(test)]
mod tests;

pub(crate) use codes::explain;
pub use device::Tpm;
pub use pcrs::Pcrs;
pub(crate) use quote::{TpmAttester, verify};
pub(crate) use rule::TpmClaims;
pub use rule::TpmRule;

/// How often to start over when a PCR is extended in the middle of an operation.
const ATTEMPTS: usize = 8;
