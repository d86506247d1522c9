//! The pending list of a set: its changes that are in the journal, but not yet in its set sector.

use std::ops::Range;

use hazel_core::{SET_SECTORS, Seal};

use super::rank_map::{Bits, RankMap};

/// The newest change to each sector. No sector is both written and deallocated.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Pending {
    written: RankMap<Seal>,
    deallocated: Bits,
    /// The journal position just past the set's newest record.
    pub(super) journal_end: u64,
}

impl Pending {
    pub(super) fn get(&self, sector: usize) -> Option<Seal> {
        self.written.get(sector).copied().or(self.deallocated.contains(sector).then_some(Seal::UNWRITTEN))
    }

    pub(super) fn write(&mut self, sector: usize, seal: Seal) {
        self.deallocated.remove(sector);
        self.written.insert(sector, seal);
    }

    pub(super) fn deallocate(&mut self, sectors: Range<usize>) {
        self.written.remove_range(sectors.clone());
        sectors.for_each(|sector| self.deallocated.insert(sector));
    }

    fn len(&self) -> usize {
        self.written.keys().len() + self.deallocated.len()
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Whether the old set sector no longer matters.
    pub(crate) fn covers_set(&self) -> bool {
        self.len() == SET_SECTORS
    }

    pub(crate) fn apply_to(&self, seals: &mut [Seal; SET_SECTORS]) {
        self.deallocated.iter().for_each(|sector| seals[sector] = Seal::UNWRITTEN);
        self.written.iter().for_each(|(sector, seal)| seals[sector] = *seal);
    }

    /// Drops what a checkpoint has folded, keeping whatever changed since it took its copy.
    pub(super) fn forget(&mut self, folded: &Self) {
        let mut kept = RankMap::default();
        for (sector, seal) in self.written.iter().filter(|&(at, seal)| folded.written.get(at) != Some(seal)) {
            kept.insert(sector, *seal);
        }
        self.written = kept;
        folded.deallocated.iter().for_each(|sector| self.deallocated.remove(sector));
    }

    /// What it counts for in the memory budget. Once a checkpoint has emptied it, that is nothing.
    pub(super) fn cost(&self) -> usize {
        if self.is_empty() { 0 } else { size_of::<Self>() + self.written.heap_bytes() }
    }
}
