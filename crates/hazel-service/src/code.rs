//! The kinds of failure that a program can tell apart.

use serde::{Deserialize, Serialize};

/// A kind of failure. An error declares its kind by having one as its [source](std::error::Error::source).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[serde(rename_all = "snake_case")]
#[error("{self:?}")]
pub enum Code {
    /// There is no such thing, or none that the caller may know of.
    NotFound,
    /// The name or the ID is taken.
    Exists,
    /// A host, a gateway or a volume still uses it.
    InUse,
    /// A quota or a limit is reached, or a disk is full.
    NoSpace,
    /// The caller may not do that.
    Denied,
    /// A service cannot be reached, or is not ready. Trying again may work.
    Unavailable,
    /// Something that the request relied on has changed meanwhile.
    Conflict,
    /// An argument or a setting is wrong.
    Invalid,
    /// Tampering or a rollback was found.
    Tampering,
    /// Anything else.
    Failed,
}
