//! The side that makes evidence, and its configuration.

use std::fmt::Debug;

use crate::{AttestError, Binding};

/// Makes evidence of what this machine runs.
pub trait Attester: Debug + Send + Sync {
    /// Makes evidence that is good only for `binding`. This may block.
    fn evidence(&self, binding: &Binding) -> Result<Vec<u8>, AttestError>;
}
