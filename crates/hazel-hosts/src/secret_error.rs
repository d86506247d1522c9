//! Why a host's secret is refused.

/// Why a secret cannot be used. No message quotes any of it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum SecretError {
    /// It is some other text.
    #[error("a secret looks like DHHC-1:00:BASE64: and comes from `nvme gen-dhchap-key`")]
    Form,
    /// It is too short or too long.
    #[error("a secret has 32, 48 or 64 bytes")]
    Length,
    /// It has been altered.
    #[error("the secret fails its checksum, so it was not copied correctly")]
    Checksum,
    /// Each end could then pass for the other.
    #[error("the host and the controller must not have the same secret")]
    Shared,
}
