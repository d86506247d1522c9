//! Attestation: evidence of what a machine runs, and rules that accept it.
//!
//! An [`Attester`] makes evidence for one TLS session. At the other end, [`verify`] turns genuine evidence
//! for that session into [`Claims`], and [`Claims::check`] compares those with a list of [`Rule`]s. Neither
//! side goes on the network.
//!
//! | [`Kind`] | Evidence | Genuine because |
//! |---|---|---|
//! | `certificate` | None: the peer is unattested | |
//! | `tpm` | A quote over chosen PCRs | The caller has enrolled its [`Claims::attestation_key`] |
//! | `sev-snp` | A report, with its certificates | They lead to one of AMD's roots |
//! | `tdx` | A quote, with its collateral | They lead to Intel's root |

mod attester;
mod claims;
mod config;
mod error;
mod evidence;
mod hex;
mod kind;
mod mismatch;
mod snp;
mod tdx;
#[cfg(test)]
mod testing;
mod tpm;
mod tsm;
mod wire;

pub use attester::Attester;
pub use claims::{Claims, Rule};
pub use config::AttesterConfig;
pub use error::{AttestError, EvidenceError, MAX_EVIDENCE_LEN, ParseError};
pub use evidence::{Binding, verify};
pub use kind::Kind;
pub use mismatch::Mismatch;
pub use snp::SnpRule;
pub use tdx::TdxRule;
pub use tpm::{Pcrs, Tpm, TpmRule};
