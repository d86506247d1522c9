//! The allocator: who may have how many blocks, which ones, and how much of the disk is used for that.

mod compaction;
mod cursors;
pub(crate) mod growth;
mod ledger;
mod regions;

use std::collections::BTreeSet;
use std::ops::Range;

pub(crate) use cursors::Class;
use cursors::Cursors;
use ledger::Ledger;
pub(crate) use ledger::{Demand, Remedy, UnusedReservations};
use parking_lot::MappedMutexGuard;
use regions::{Backing, Bits, Pool, Regions};
use tokio::sync::Notify;

use crate::format::Address;
use crate::format::geometry::Geometry;
use crate::format::tree::{FAN_OUT, MAP_PAGE_REGIONS, MapPage, TABLE_ROWS};

/// Room for two of the largest changes.
const LEAST_RESERVE: u64 = 112;
/// How many regions a file may have beyond its share for what it stores.
const SLACK_REGIONS: u64 = 12;
/// The most regions to back at once, and the free ones to have at hand.
const STEP_REGIONS: u64 = 8;
const SPARE_REGIONS: u64 = 2;

pub(crate) struct Allocator {
    space: crate::counted::CountedMutex<Space>,
    /// Wakes when a promise ends.
    pub(crate) settled: Notify,
    /// Wakes when there are regions to back or to discard.
    chores: Notify,
    /// Held while the disk is asked to back or to discard any.
    pub(crate) resizing: tokio::sync::Mutex<()>,
}

pub(crate) struct Space {
    regions: Regions,
    cursors: Cursors,
    ledger: Ledger,
    pub(crate) unused_reservations: UnusedReservations,
    is_device: bool,
    /// The disk's capacity when it was last asked.
    capacity: u64,
    volumes: usize,
    /// Whether the last writes found little room, or only scattered room.
    wants_growth: bool,
    /// Whether the disk has refused to grow since the last checkpoint.
    cannot_grow: bool,
    /// Regions that were backed since the last freeze. A replay would back them again, so they cannot be retired.
    fresh: BTreeSet<usize>,
    /// Regions that the checkpoint under way retires, and those that may be discarded.
    retiring: Vec<usize>,
    retired: BTreeSet<usize>,
    /// Blocks that were deallocated, and whose worth in regions has not been retired yet.
    credit: u64,
    /// The regions of [`Pool::Runs`].
    for_runs: Vec<usize>,
    /// During a census, the blocks that something is known to name.
    seen: Option<Vec<Bits>>,
}

/// Room for one change. Dropping it gives back the blocks that it has taken.
#[must_use]
pub(crate) struct Promise<'a> {
    allocator: &'a Allocator,
    demand: Demand,
    total: u64,
    left: u64,
    blocks: Vec<Range<u64>>,
}

impl Promise<'_> {
    /// Takes blocks for data.
    pub(crate) fn take(&mut self, class: Class, count: u64) -> &[Range<u64>] {
        let mut space = self.allocator.lock();
        self.blocks = space.take(class, count);
        self.spend(&mut space, count);
        &self.blocks
    }

    /// Takes adjacent blocks, if there are any, and returns the first.
    pub(crate) fn take_run(&mut self, count: u64) -> Option<u64> {
        let mut space = self.allocator.lock();
        // The regions for metadata are the last resort of a disk that cannot grow.
        let pools = [Pool::Runs, Pool::Data, Pool::Metadata];
        let pools = if space.headroom() > 0 { &pools[..2] } else { &pools };
        let Space { regions, cursors, .. } = &mut *space;
        let first = cursors.take_run(regions, pools, count);
        self.spend(&mut space, first.map_or(0, |_| count));
        self.adopt(first?..first? + count);
        first
    }

    fn spend(&mut self, space: &mut Space, count: u64) {
        self.left -= count;
        space.ledger.promised -= count;
        if !space.wants_growth && space.is_cramped() && space.headroom() > 0 {
            space.wants_growth = true;
            self.allocator.chores.notify_waiters();
        }
    }

    /// Takes charge of blocks that were taken under another promise.
    pub(crate) fn adopt(&mut self, blocks: Range<u64>) {
        self.blocks.push(blocks);
    }

    pub(crate) fn blocks(&self) -> &[Range<u64>] {
        &self.blocks
    }

    /// Ends it, and leaves the blocks that it has taken to the caller.
    pub(crate) fn detach(mut self) {
        self.blocks.clear();
    }

    /// Ends it for a change that was made, and returns whether space asks for a checkpoint.
    pub(crate) fn keep(mut self, owed: u64, deallocated: u64) -> bool {
        let (taken, mut space) =
            (self.blocks.drain(..).map(|it| it.end - it.start).sum(), self.allocator.lock());
        space.ledger.add(self.demand, taken, owed, deallocated);
        space.ledger.end(std::mem::take(&mut self.total), std::mem::take(&mut self.left), self.demand);
        space.is_checkpoint_due()
    }
}

impl Drop for Promise<'_> {
    fn drop(&mut self) {
        if self.total > 0 || !self.blocks.is_empty() {
            let mut space = self.allocator.lock();
            space.ledger.end(self.total, self.left, self.demand);
            space.give_back(self.blocks.drain(..).flatten());
        }
        self.allocator.settled.notify_waiters();
    }
}

impl Allocator {
    /// One whose regions up to the block `end` are empty and unbacked.
    pub(crate) fn new(geometry: Geometry, end: u64, is_device: bool, capacity: u64) -> Self {
        let (cursors, ledger, fresh, retiring, retired, seen) = Default::default();
        let mut space = Space {
            regions: Regions::new(geometry),
            cursors,
            ledger,
            unused_reservations: UnusedReservations::default(),
            is_device,
            capacity: capacity.min(Address::LIMIT),
            volumes: 0,
            wants_growth: false,
            cannot_grow: false,
            fresh,
            retiring,
            retired,
            credit: 0,
            for_runs: Vec::new(),
            seen,
        };
        space.extend(end);
        Self {
            space: space.into(),
            settled: Notify::new(),
            chores: Notify::new(),
            resizing: Default::default(),
        }
    }

    pub(crate) fn locks(&self) -> u64 {
        self.space.count()
    }

    pub(crate) fn lock(&self) -> MappedMutexGuard<'_, Space> {
        self.space.lock()
    }

    pub(crate) fn try_promise(&self, blocks: u64, demand: Demand) -> Option<Promise<'_>> {
        let mut space = self.lock();
        space.ledger.fits(space.regions.free, space.reserve(), blocks, demand).then(|| {
            space.ledger.begin(blocks, demand);
            Promise { allocator: self, demand, total: blocks, left: blocks, blocks: Vec::new() }
        })
    }

    /// Frees what the checkpoint that was just anchored has replaced.
    pub(crate) async fn release(&self) {
        const REGIONS_AT_ONCE: usize = 256;
        while self.lock().release_some(REGIONS_AT_ONCE) {
            futures_lite::future::yield_now().await;
        }
        self.chores.notify_waiters();
    }
}

/// What admission and writes ask of it.
impl Space {
    /// What a change that may need more space for good must leave free.
    fn reserve(&self) -> u64 {
        (self.regions.backed / 64).max(LEAST_RESERVE) + self.unused_reservations.blocks()
    }

    /// Whether a disk of this capacity has so many blocks that nothing is stored in or kept for.
    pub(crate) fn could_hold(&self, blocks: u64, capacity: u64) -> bool {
        self.regions.stored + self.unused_reservations.blocks() + blocks
            <= capacity.min(Address::LIMIT) + self.ledger.live.deallocated
    }

    fn spare(&self) -> u64 {
        self.regions.free.saturating_sub(self.ledger.floor())
    }

    /// What is spare in the pool for data, given that a checkpoint takes from the pool for metadata first.
    fn spare_for_data(&self) -> u64 {
        let [data, metadata] = [Pool::Data, Pool::Metadata].map(|pool| self.regions.free_in_pool(pool));
        (data + metadata).saturating_sub(self.ledger.floor()).min(data)
    }

    /// How many more blocks it may back unasked. A file stays within one and a half times its data.
    fn headroom(&self) -> u64 {
        let Regions { stored, backed, size, end, .. } = self.regions;
        let has_unbacked = self.regions.unbacked().next().is_some();
        let possible = self.capacity.saturating_sub(end).max(u64::from(has_unbacked) * STEP_REGIONS * size);
        let allowed =
            (stored + stored * 15 / 32 + SLACK_REGIONS * size + self.unused_reservations.blocks() * 65 / 64)
                .saturating_sub(backed);
        match (self.cannot_grow, self.is_device) {
            (true, _) => 0,
            (false, true) => possible,
            (false, false) => possible.min(allowed / size * size),
        }
    }

    /// A file puts up with shorter stretches before it grows, since its space is not the store's alone.
    fn is_cramped(&self) -> bool {
        let size = self.regions.size;
        let wanted = if self.is_device { size - size / 64 } else { self.regions.mostly_empty() };
        self.spare_for_data() < self.reserve() + SPARE_REGIONS * size
            || self.regions.emptiest(Pool::Data).next().is_none_or(|(_, free)| free < wanted)
    }

    /// A checkpoint starts while the writes that come during it still have as much room as those before it took.
    pub(crate) fn is_checkpoint_due(&self) -> bool {
        let outstanding = self.ledger.live.taken + self.ledger.live.owed;
        let spare = self.spare().saturating_sub(self.regions.free_in_pool(Pool::Runs));
        outstanding > 0 && outstanding >= spare + self.headroom()
    }

    pub(crate) fn remedy(&self, blocks: u64, demand: Demand) -> Remedy {
        self.ledger.remedy(self.regions.free, self.reserve(), blocks, demand)
    }

    pub(crate) fn take(&mut self, class: Class, count: u64) -> Vec<Range<u64>> {
        self.cursors.take(&mut self.regions, class, count)
    }

    /// For blocks that were taken, and that no record names.
    pub(crate) fn give_back(&mut self, blocks: impl Iterator<Item = u64>) {
        self.regions.set_taken(blocks, false);
    }

    /// How many sectors were deallocated since the last freeze.
    pub(crate) fn deallocated(&self) -> u64 {
        self.ledger.live.deallocated
    }

    pub(crate) fn has_changes(&self) -> bool {
        self.ledger.live.owed > 0
    }

    /// How many blocks the newest checkpoint needs.
    pub(crate) fn stored(&self) -> u64 {
        self.regions.stored
    }

    /// Makes room for a table of this many volumes, if there is any.
    pub(crate) fn list_volumes(&mut self, count: usize) -> bool {
        let before = std::mem::replace(&mut self.volumes, count);
        let growth = self.fixed_blocks().saturating_sub(self.ledger.fixed);
        let fits = growth == 0 || self.spare() >= 2 * growth;
        self.volumes = if fits { count } else { before };
        self.ledger.fixed = self.fixed_blocks();
        fits
    }

    /// Two mirrors each of the root, the table, and the whole free map with its index.
    fn fixed_blocks(&self) -> u64 {
        let pages = self.regions.len().div_ceil(MAP_PAGE_REGIONS) as u64;
        let map = std::iter::successors(Some(pages), |&count| (count > 1).then(|| count.div_ceil(FAN_OUT)));
        2 * (1 + self.volumes.div_ceil(TABLE_ROWS).max(1) as u64 + map.sum::<u64>())
    }
}

/// What a checkpoint asks of it.
impl Space {
    pub(crate) fn freeze(&mut self) {
        self.ledger.frozen = std::mem::take(&mut self.ledger.live);
        self.fresh.clear();
    }

    /// Takes blocks for the checkpoint's own use, which were set aside when its changes were admitted.
    pub(crate) fn take_owed(&mut self, class: Class, count: u64) -> Vec<Range<u64>> {
        self.ledger.frozen.owed = self.ledger.frozen.owed.saturating_sub(count);
        self.take(class, count)
    }

    /// Puts a block into the checkpoint. Returns whether it exists, and was not there yet.
    pub(crate) fn store(&mut self, block: u64) -> bool {
        self.see(block);
        self.regions.store(block)
    }

    /// Frees a block once the checkpoint is anchored.
    pub(crate) fn free(&mut self, block: u64) {
        self.regions.free(block);
    }

    /// Gives up regions that the checkpoint leaves empty: as many as were deallocated, or `all` that can be spared.
    /// Their space goes back only once it is anchored, since the one before counts on that.
    pub(crate) fn retire(&mut self, all: bool) {
        let (regions, size) = (&self.regions, self.regions.size);
        let freeing = || regions.freeing().filter(|&(index, _)| regions.backing(index) == Backing::Backed);
        let mut spare = self.spare() + freeing().map(|(_, count)| count).sum::<u64>();
        self.credit += self.ledger.frozen.deallocated;
        if self.credit < size && !all {
            return;
        }
        let empty = |pool| regions.emptiest(pool).take_while(|&(_, free)| free == size);
        let empty = [Pool::Data, Pool::Metadata, Pool::Runs].into_iter().flat_map(empty);
        let vacated = empty.chain(freeing()).map(|(index, _)| index);
        let vacated: BTreeSet<_> =
            vacated.filter(|it| regions.is_vacated(*it) && !self.fresh.contains(it)).collect();
        // Metadata that goes with the data is worth a few more.
        let mut wanted = if all { u64::MAX } else { std::mem::take(&mut self.credit) / size * 33 / 32 + 1 };
        for index in vacated.into_iter().rev() {
            if wanted == 0 || spare < self.reserve() + (SPARE_REGIONS + 1) * size {
                break;
            }
            if self.spare() >= self.regions.free_in(index) {
                self.regions.set_backing(index, Backing::Retired);
                self.retiring.push(index);
                (wanted, spare) = (wanted - 1, spare - size);
            }
        }
    }

    /// The pages of the free map that have changed.
    pub(crate) fn dirty_pages(&self) -> Vec<u64> {
        self.regions.dirty.iter().copied().collect()
    }

    pub(crate) fn rewrite_page(&mut self, number: u64) {
        self.regions.dirty.insert(number);
    }

    pub(crate) fn save_page(&mut self, number: u64) -> MapPage {
        self.regions.save_page(number)
    }

    /// The block after the last region.
    pub(crate) fn end(&self) -> u64 {
        self.regions.end
    }

    /// Returns whether there is more.
    fn release_some(&mut self, regions: usize) -> bool {
        for _ in 0..regions {
            let Some(index) = self.regions.release_next() else {
                self.retired.extend(self.retiring.drain(..));
                (self.ledger.frozen, self.cannot_grow) = Default::default();
                return false;
            };
            self.retire_if_unbacked(index);
        }
        true
    }

    /// An unbacked region may still have space on the disk, which is discarded once it holds nothing. One that is
    /// being backed at this moment is sorted out when the discard is due.
    fn retire_if_unbacked(&mut self, index: usize) {
        if self.regions.backing(index) == Backing::Unbacked && self.regions.is_vacated(index) {
            self.regions.set_backing(index, Backing::Retired);
            self.retired.insert(index);
        }
    }
}

/// What recovery asks of it.
impl Space {
    pub(crate) fn extend(&mut self, end: u64) {
        self.regions.extend(end);
        self.ledger.fixed = self.fixed_blocks();
    }

    pub(crate) fn load_page(&mut self, number: u64, page: &MapPage) {
        self.regions.load_page(number, page);
    }

    pub(crate) fn set_volumes(&mut self, count: usize) {
        self.volumes = count;
        self.ledger.fixed = self.fixed_blocks();
    }

    /// For blocks that are in use, although the stored map does not say so.
    pub(crate) fn hold(&mut self, blocks: impl Iterator<Item = u64>) {
        self.regions.set_taken(blocks, true);
    }

    /// Notes that the space for these blocks is reserved.
    pub(crate) fn back(&mut self, blocks: &Range<u64>) {
        self.extend(blocks.end);
        if let Some(((first, _), (last, _))) =
            self.regions.locate(blocks.start).zip(self.regions.locate(blocks.end - 1))
        {
            for index in first..=last {
                self.regions.set_backing(index, Backing::Backed);
                self.retired.remove(&index);
                self.fresh.insert(index);
            }
        }
    }

    /// Makes every region backed and full, apart from the blocks in `free`.
    pub(crate) fn fill(&mut self, free: impl Iterator<Item = u64>) {
        (0..self.regions.len()).for_each(|index| self.regions.restore(index, None));
        (0..self.regions.len()).for_each(|index| self.regions.set_backing(index, Backing::Backed));
        free.for_each(|block| self.regions.free(block));
        while self.regions.release_next().is_some() {}
    }

    /// Notes what changes that were never admitted will cost a checkpoint.
    pub(crate) fn owe(&mut self, blocks: u64, deallocated: u64) {
        self.ledger.add(Demand::MayGrow, 0, blocks, deallocated);
    }

    /// Whether a checkpoint is sure to find room.
    pub(crate) fn can_checkpoint(&self) -> bool {
        self.regions.free >= self.ledger.live.owed + self.ledger.fixed
    }

    /// A crash may have come between retiring a region and discarding it.
    pub(crate) fn retire_unbacked(&mut self) {
        self.regions
            .unbacked()
            .collect::<Vec<_>>()
            .into_iter()
            .for_each(|index| self.retire_if_unbacked(index));
    }
}

/// What a census asks of it.
impl Space {
    pub(crate) fn set_counting(&mut self, is_counting: bool) {
        self.seen = is_counting.then(|| vec![Bits::default(); self.regions.len()]);
    }

    /// Notes that something names this block.
    pub(crate) fn see(&mut self, block: u64) {
        if let Some((index, offset)) = self.regions.locate(block)
            && let Some(bits) = self.seen.as_mut().and_then(|seen| seen.get_mut(index))
        {
            bits.put(offset, true);
        }
    }

    /// The blocks of a region, and those of them that are stored although they were not seen. It is absent for a region
    /// that the census does not cover.
    pub(crate) fn unseen(&self, index: usize) -> Option<(Range<u64>, Vec<u64>)> {
        let seen = *self.seen.as_ref()?.get(index)?;
        Some((self.regions.blocks_of(index), self.regions.stored_in(index, seen).collect()))
    }

    /// Stops counting on the space of a region, if enough is left without it.
    pub(crate) fn try_unback(&mut self, index: usize) -> bool {
        let can_spare =
            self.spare() >= self.reserve() + self.regions.free_in(index) && !self.fresh.contains(&index);
        if can_spare && self.regions.backing(index) == Backing::Backed {
            self.regions.set_backing(index, Backing::Unbacked);
        }
        can_spare
    }
}
