//! Choosing the regions that a compaction empties.
//!
//! Random overwrites leave every region partly used, so a disk that cannot grow runs out of long free stretches. Moving
//! what the emptiest regions hold into the gaps of the others makes new ones.

use super::Space;
use super::regions::Pool;

impl Space {
    /// Keeps other writes out of regions of about `wanted` blocks in all, and returns how many blocks that is. They
    /// take at most a third of the spare room.
    pub(crate) fn keep_for_runs(&mut self, wanted: u64) -> u64 {
        self.release_runs();
        let size = self.regions.size;
        let count = wanted.div_ceil(size).min(self.spare().saturating_sub(self.reserve()) / 3 / size);
        self.for_runs =
            self.regions.emptiest(Pool::Data).zip(0..count).map(|((index, _), _)| index).collect();
        self.for_runs.iter().for_each(|&index| self.regions.set_for_runs(index, true));
        self.cursors = Default::default();
        self.for_runs.len() as u64 * size
    }

    /// Whether a block lies in one of those regions.
    pub(crate) fn is_kept_for_runs(&self, block: u64) -> bool {
        self.regions.locate(block).is_some_and(|(index, _)| self.regions.pool(index) == Pool::Runs)
    }

    /// Lets any write have those regions again.
    pub(crate) fn release_runs(&mut self) {
        self.for_runs.drain(..).for_each(|index| self.regions.set_for_runs(index, false));
    }
}
