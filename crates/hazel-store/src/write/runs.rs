//! The open runs of the `inline` layout, which let a sector prove by itself that it is the latest.
//!
//! A set that is being filled in order gets a *run*: adjacent blocks, under an ID that no other run has had. Each
//! sector is offered to the disk at most once under that ID, with a stamp over the ID, its number and its seal. A disk
//! is assumed to keep all that it was ever offered.
//!
//! A run that is closed with every offered sector still current makes its set *whole*: any valid stamp is then of the
//! current version. Any other change to those sectors ends that, and so does a failed write or a restart while it is open.

use std::ops::Range;
use std::sync::Arc;

use hazel_core::{Access, Layout, RangeGuard};

use super::open_runs::{Open, Runs};
use crate::format::Address;
use crate::format::geometry::{Piece, SetKey, set_sectors};
use crate::format::leaf_page::Run;
use crate::map::{Bits, lock_range};
use crate::volume::VolumeState;
use crate::{Store, changes};

/// As many streams can be written in order at once.
const MAX_OPEN: usize = 16;
const SET_SECTORS: usize = Layout::Inline.set_sectors();

impl Open {
    fn blocks(&self, within: Range<usize>) -> Range<u64> {
        let start = self.run.start.block().unwrap_or(0);
        start + within.start as u64..start + within.end as u64
    }

    /// Gives back the blocks that were never offered. `may_be_whole` is false if an offered sector is about to change.
    fn close<D, A>(self, store: &Store<D, A>, may_be_whole: bool) {
        let unused = (0..SET_SECTORS).filter(|&index| !self.offered.contains(index));
        store.allocator.lock().give_back(unused.flat_map(|index| self.blocks(index..index + 1)));
        if may_be_whole && self.current > 0 && self.current == self.offered.len() {
            changes::try_unlogged(store, &self.volume, self.set.page, |page| {
                page.make_whole(self.set, self.run, self.current)
            });
        }
    }
}

/// A run is closed under the lock, so that no change can come between that and its set becoming whole.
impl Runs {
    /// A write locks its set exclusively to open a run, and otherwise only to wait for that.
    pub(super) async fn lock(&self, set: SetKey, access: Access) -> RangeGuard<'_> {
        self.opening.lock(lock_range(set.page.volume, set.number()..set.number() + 1), access).await
    }

    pub(crate) fn is_open(&self, volume: u32, sector: u64) -> bool {
        let set = Piece::starting_at(Layout::Inline, volume, sector, 1).set;
        self.state.lock().open.iter().any(|open| open.set == set)
    }

    /// Starts a run in the blocks from `start` on, which have been taken for it.
    pub(crate) fn open<D, A>(&self, store: &Store<D, A>, volume: &Arc<VolumeState>, set: SetKey, start: u64) {
        let mut state = self.state.lock();
        // Another write may have opened one meanwhile.
        if state.open.iter().any(|open| open.set == set) {
            return store.allocator.lock().give_back(start..start + set_sectors(Layout::Inline));
        }
        if state.open.len() == MAX_OPEN {
            state.open.remove(0).close(store, true);
        }
        state.next_id = state.next_id.wrapping_add(1);
        let run = Run { id: state.next_id.into(), start: Address::new(start) };
        state.open.push(Open { volume: volume.clone(), set, run, offered: Bits::default(), current: 0 });
    }

    /// Hands out the blocks for a piece, if its set has a run in which none of its sectors has been offered. The caller
    /// holds the lock on those.
    pub(crate) fn offer<D, A>(&self, store: &Store<D, A>, piece: &Piece) -> Option<(Run, Range<u64>)> {
        self.before_change(store, piece.set.page.volume, &piece.sectors());
        let mut state = self.state.lock();
        let open = state.open.iter_mut().find(|open| open.set == piece.set)?;
        piece.within.clone().for_each(|index| open.offered.insert(index));
        Some((open.run, open.blocks(piece.within.clone())))
    }

    /// Ends the runs in which any of these sectors were offered. The caller holds the lock on those.
    pub(crate) fn before_change<D, A>(&self, store: &Store<D, A>, volume: u32, sectors: &Range<u64>) {
        let is_changed = |open: &mut Open| {
            let first = open.set.whole().sectors().start;
            open.set.page.volume == volume
                && first < sectors.end
                && sectors.start < first + set_sectors(Layout::Inline)
                && open.offered.iter().any(|index| sectors.contains(&(first + index as u64)))
        };
        self.state.lock().open.extract_if(.., is_changed).for_each(|open| open.close(store, false));
    }

    /// Notes how the write of `count` offered sectors has ended.
    pub(crate) fn finish<D, A>(&self, store: &Store<D, A>, run: Run, count: usize, is_written: bool) {
        let is_over = |open: &mut Open| {
            open.current += if open.run == run && is_written { count } else { 0 };
            open.run == run && (open.current == SET_SECTORS || !is_written)
        };
        self.state.lock().open.extract_if(.., is_over).for_each(|open| open.close(store, true));
    }

    pub(crate) fn close<D, A>(&self, store: &Store<D, A>, is_due: impl Fn(SetKey) -> bool) {
        self.state
            .lock()
            .open
            .extract_if(.., |open| is_due(open.set))
            .for_each(|open| open.close(store, true));
    }

    pub(crate) fn close_all<D, A>(&self, store: &Store<D, A>) {
        self.close(store, |_| true);
    }
}
