//! Why a peer is refused.

use hazel_attest::{EvidenceError, Mismatch};

use crate::{Fingerprint, Role};

/// Why a peer is refused.
#[derive(Debug, thiserror::Error)]
pub enum Distrust {
    /// Its handshake is not over, or its certificate makes no sense.
    #[error("it has proved no identity")]
    NoIdentity,
    /// Its evidence is forged, or of another session.
    #[error("its evidence is refused")]
    Evidence(#[source] EvidenceError),
    /// Its evidence is of another machine.
    #[error("its quote is signed by the attestation key {0}, which was not enrolled for it")]
    OtherTpm(Fingerprint),
    /// An admin has revoked it.
    #[error("it is revoked")]
    Revoked,
    /// It runs something that is not listed.
    #[error("the policy for the {0} role refuses it")]
    Policy(Role, #[source] Mismatch),
}
