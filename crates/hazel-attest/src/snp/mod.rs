//! AMD SEV-SNP. The evidence is a report, the certificate of the key that signed it, and that of its issuer.

mod attester;
mod rule;
#[cfg(test)]
mod tests;
mod verify;

pub(crate) use attester::SnpAttester;
pub(crate) use rule::SnpClaims;
pub use rule::SnpRule;
pub(crate) use verify::{Roots, verify};
