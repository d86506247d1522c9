//! Why a server refuses a request of its owner.

/// Why a server refused a change to its configuration.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum ServerError {
    /// The limits break the rule that is named.
    #[error("invalid limits: {0}")]
    InvalidLimits(&'static str),
    /// There is no thread to serve on.
    #[error("a server needs at least one worker")]
    NoWorkers,
    /// The protocol cannot carry the name.
    #[error("the export name {0:?} must have 1 to 4096 bytes, none of them zero")]
    InvalidName(String),
    /// Another export has the name.
    #[error("the export name {0:?} is taken")]
    NameTaken(String),
    /// The name was never added, or has been removed.
    #[error("no export has the name {0:?}")]
    UnknownName(String),
    /// Clients keep offsets in signed 64-bit numbers.
    #[error("an export of {0} blocks is too large")]
    TooLarge(u64),
}
