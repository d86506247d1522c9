//! The changes to a set that are in the journal, but not yet in its set sector.

use super::rank_map::RankMap;
use crate::format::leaf_page::{Leaf, Run};
use crate::format::set_sector::Entry;

/// What the fold of a set that starts afresh counts as, in bytes. It has to read the set sector to free the set's
/// blocks, and this bounds how many of those one checkpoint does.
const RESET_COST: usize = 4096;

#[derive(Clone, Default)]
pub(crate) struct Pending {
    /// What takes the place of all that the set had before, if anything does: another leaf, or none.
    pub(crate) reset: Option<Option<Leaf>>,
    /// The newest change to each sector since then.
    pub(crate) entries: RankMap<Entry, 4>,
    /// The set's run and how many sectors were offered in it, if each of those is current.
    pub(crate) run: Option<(Run, usize)>,
}

impl Pending {
    /// What it counts for in the memory budget.
    pub(crate) fn cost(&self) -> usize {
        size_of::<Self>() + self.entries.heap_bytes() + if self.reset.is_some() { RESET_COST } else { 0 }
    }

    pub(crate) fn changes_nothing(&self) -> bool {
        self.reset.is_none() && self.entries.is_empty()
    }
}

/// The changes to a leaf page's sets between two checkpoints.
#[derive(Default)]
pub(crate) struct Changes {
    pub(crate) sets: RankMap<Pending>,
    /// Blocks of writes that later ones have replaced. A recovery may still need them.
    pub(crate) superseded: Vec<u64>,
}

impl Changes {
    /// What it counts for in the memory budget, apart from its sets.
    pub(crate) fn cost(&self) -> usize {
        size_of::<Self>() + size_of_val(&self.superseded[..])
    }
}
