//! The size of the tree and of its batches.

/// How many bits of a position each level consumes.
pub(crate) const LEVEL_BITS: u8 = 4;

/// The root's height above the leaves.
pub(crate) const ROOT_LEVEL: u8 = 12;

/// How many changed pages are worth a pass that nobody waits for. Hashing them takes far longer than
/// waking a thread does, and they share the upper levels.
pub(crate) const PAGES_PER_WAKE: usize = 256;

/// How finely a pass is divided, so that hashers with uneven subtrees still finish at about the same time.
pub(crate) const SUBTREES_PER_HASHER: usize = 16;
