//! Where a leaf or a node sits in the tree.

use crate::dimensions::{LEVEL_BITS, ROOT_LEVEL};

pub(crate) const FAN_OUT: usize = 1 << LEVEL_BITS;
pub(crate) const LEAF_LEVEL: u8 = 0;
pub(crate) const GROUP_LEVEL: u8 = 1;
pub(crate) const PAGE_LEVEL: u8 = 2;

/// The number of leaf positions in a page: 256.
pub const PAGE_LEAVES: u64 = 1 << (LEVEL_BITS * PAGE_LEVEL);

/// The number of leaf positions in a tree: 2^48.
pub const LEAF_POSITIONS: u64 = 1 << (LEVEL_BITS * ROOT_LEVEL);

/// A leaf position that is known to lie within the tree.
#[derive(Clone, Copy)]
pub(crate) struct Position(u64);

impl Position {
    pub(crate) const FIRST: Self = Self(0);

    pub(crate) fn new(position: u64) -> Option<Self> {
        (position < LEAF_POSITIONS).then_some(Self(position))
    }

    pub(crate) fn first_in_page(page: u64) -> Option<Self> {
        Self::new(page.checked_mul(PAGE_LEAVES)?)
    }

    /// Which child of the node at `level` leads here.
    #[expect(clippy::cast_possible_truncation, reason = "only the lowest bits are wanted")]
    pub(crate) fn slot(self, level: u8) -> usize {
        (self.0 >> (LEVEL_BITS * (level - 1))) as usize % FAN_OUT
    }

    /// The first position under child `slot` of the node at `level` that starts here.
    pub(crate) fn first_in_child(self, level: u8, slot: usize) -> Self {
        Self(self.0 | (slot as u64) << (LEVEL_BITS * (level - 1)))
    }
}
