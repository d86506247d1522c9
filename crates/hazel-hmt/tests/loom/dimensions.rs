//! The smallest tree that has every kind of node: two branches of two pages of two groups of two leaves.

pub(crate) const LEVEL_BITS: u8 = 1;
pub(crate) const ROOT_LEVEL: u8 = 4;
pub(crate) const PAGES_PER_WAKE: usize = 3;
pub(crate) const SUBTREES_PER_HASHER: usize = 1;
