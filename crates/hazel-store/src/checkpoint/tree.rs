//! The top of the tree, as the last checkpoint left it.

use std::collections::BTreeMap;

use super::index::Index;
use crate::format::Block;
use crate::format::tree::{Migration, Pointer};

/// The top of the newest checkpoint's tree. Whoever holds it may write the next.
#[derive(Default)]
pub(crate) struct Tree {
    pub(crate) root: Pointer,
    /// The blocks of the table of volumes, each with what it holds unless it is to be written again.
    pub(crate) table: Vec<(Pointer, Option<Box<Block>>)>,
    /// Those of the volumes that are not frozen, by their numbers.
    pub(crate) indexes: BTreeMap<u32, Index>,
    pub(crate) free_map: Index,
    /// Rises whenever blocks may have been left in the free map with nothing to name them. A census resets it.
    pub(crate) leaks: u64,
    pub(crate) migration: Option<Migration>,
}

impl Tree {
    pub(crate) fn table_blocks(&self) -> impl Iterator<Item = u64> {
        self.table.iter().flat_map(|(pointer, _)| pointer.blocks())
    }

    /// Its blocks that the free map lists.
    pub(crate) fn listed_blocks(&self) -> impl Iterator<Item = u64> {
        self.table_blocks().chain(self.indexes.values().flat_map(Index::blocks))
    }

    /// The others.
    pub(crate) fn unlisted_blocks(&self) -> impl Iterator<Item = u64> {
        self.root.blocks().chain(self.free_map.blocks())
    }
}
