//! Where secrets are kept, and how they travel.

mod directory;
mod source;
pub(crate) mod wrap;

pub use directory::{KeyDirectory, Progress, Record};
pub use source::{KeySource, KeySourceError};
