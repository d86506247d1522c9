//! Intel TDX. The evidence is a quote, and Intel's collateral for the platform as JSON.

mod attester;
mod rule;
#[cfg(test)]
mod tests;
mod verify;

pub(crate) use attester::TdxAttester;
pub(crate) use rule::TdxClaims;
pub use rule::TdxRule;
pub(crate) use verify::{Root, verify};
