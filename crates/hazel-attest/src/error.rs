//! What can go wrong in making evidence, and in verifying it.

use std::fmt::Display;
use std::io;
use std::path::{Path, PathBuf};

/// Text that is not a valid setting.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct ParseError(pub(crate) String);

/// Why this machine could not make evidence, or seal or unseal a secret.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum AttestError {
    /// A device, socket or file failed.
    #[error("cannot use {}: {cause}", path.display())]
    Io {
        /// Where it is.
        path: PathBuf,
        /// What the system said.
        cause: io::Error,
    },
    /// The TPM refused a command.
    #[error("the TPM refused {command} with code {code:#x}{}", crate::tpm::explain(*code))]
    TpmRefused {
        /// The command's name.
        command: &'static str,
        /// The `TPM_RC`.
        code: u32,
    },
    /// The hardware, or what goes with its evidence, is not as it must be.
    #[error("{0}")]
    Unusable(String),
    /// The blob is not one that this version's `seal` made.
    #[error("the sealed secret is damaged, or from another version of Hazel")]
    DamagedBlob,
    /// The blob was sealed under another storage key.
    #[error("the secret was sealed by another TPM, or this one has been cleared since")]
    AnotherTpm,
    /// PCRs no longer have the values that the blob was sealed to.
    #[error("the boot has changed since the secret was sealed: {0}")]
    PcrsChanged(crate::Mismatch),
}

impl AttestError {
    pub(crate) fn at(path: &Path) -> impl FnOnce(io::Error) -> Self {
        move |cause| Self::Io { path: path.to_owned(), cause }
    }
}

/// Why a peer's evidence is refused, whatever the rules.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum EvidenceError {
    /// It is longer than [`MAX_EVIDENCE_LEN`].
    #[error("the evidence is longer than {MAX_EVIDENCE_LEN} bytes")]
    TooLong,
    /// The named part of it cannot be parsed.
    #[error("the evidence has a malformed {0}")]
    Malformed(&'static str),
    /// It is in a format that this version does not know.
    #[error("the evidence is in format {0}, which this version of Hazel does not know")]
    UnknownVersion(u8),
    /// It was made for another binding.
    #[error("the evidence was made for another session")]
    AnotherSession,
    /// A signature, a certificate or the state of the machine is unacceptable.
    #[error("the evidence is not trustworthy: {0}")]
    Untrusted(String),
}

impl EvidenceError {
    /// A parser's complaint can quote the peer and ends up in logs, so it is cut to one short, plain line.
    pub(crate) fn untrusted(reason: impl Display) -> Self {
        let plain = |c: char| if c.is_ascii_graphic() { c } else { ' ' };
        Self::Untrusted(format!("{reason:#}").chars().take(400).map(plain).collect())
    }
}

/// The length of the longest evidence that is made or verified.
pub const MAX_EVIDENCE_LEN: usize = 128 << 10;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_peer_cannot_forge_or_flood_the_log() {
        let text = EvidenceError::untrusted("a\nb\x1b".repeat(10_000)).to_string();
        assert!(text.len() < 500 && !text.contains(char::is_control), "{text}");
    }
}
