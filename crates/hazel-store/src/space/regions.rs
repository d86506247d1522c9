//! The free map: a bit for each block, with no I/O and no policy.
//!
//! A block is *stored* if the newest checkpoint needs it, even one that is still being written. It is *taken* from
//! its allocation until a checkpoint stores it, and *freeing* from the fold that replaces it until that checkpoint is
//! anchored. It is free if it is none of these, and its region is *backed*, so that writing it cannot run out of space.

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::ops::Range;

use zerocopy::FromZeros;

use crate::format::geometry::{Geometry, MAX_REGION_BLOCKS};
use crate::format::tree::{MAP_PAGE_REGIONS, MapPage};

const WORDS: usize = (MAX_REGION_BLOCKS / 64) as usize;
/// One region in this many is for metadata. That is room for all set sectors twice, as a checkpoint may need.
const METADATA_EVERY: usize = 40;

/// A bit for each block of a region.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct Bits([u64; WORDS]);

#[expect(clippy::cast_possible_truncation, reason = "each number is at most the size of a region")]
impl Bits {
    /// The first `count`.
    fn prefix(count: u64) -> Self {
        let word = |index: usize| count.saturating_sub(64 * index as u64).min(64);
        Self(std::array::from_fn(|index| u64::MAX.unbounded_shr(64 - word(index) as u32)))
    }

    fn with(self, other: Self, join: impl Fn(u64, u64) -> u64) -> Self {
        Self(std::array::from_fn(|index| join(self.0[index], other.0[index])))
    }

    fn without(self, other: Self) -> Self {
        self.with(other, |own, other| own & !other)
    }

    fn count(self) -> u64 {
        self.0.iter().map(|word| u64::from(word.count_ones())).sum()
    }

    /// Returns what the bit was.
    pub(super) fn put(&mut self, index: u64, value: bool) -> bool {
        let (word, mask) = (&mut self.0[index as usize % (64 * WORDS) / 64], 1 << (index % 64));
        std::mem::replace(word, if value { *word | mask } else { *word & !mask }) & mask != 0
    }

    /// The first bit from `start` on that has `value`, or else the number of bits.
    fn find(&self, start: u64, value: bool) -> u64 {
        let word = |(index, &word): (u64, &u64)| {
            let wanted = if value { word } else { !word } & u64::MAX << start.saturating_sub(64 * index);
            (wanted != 0).then(|| 64 * index + u64::from(wanted.trailing_zeros()))
        };
        (0..).zip(&self.0).skip(start as usize / 64).find_map(word).unwrap_or(MAX_REGION_BLOCKS)
    }

    /// The stretches of ones from `start` on.
    fn stretches(self, mut start: u64) -> impl Iterator<Item = Range<u64>> {
        std::iter::from_fn(move || {
            let first = self.find(start, true);
            start = self.find(first, false);
            (first < start).then_some(first..start)
        })
    }
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum Backing {
    #[default]
    Unbacked,
    Backed,
    /// It holds nothing, and is unbacked once it has been discarded.
    Retired,
}

/// What a region's free blocks are kept for. Anything may take them when there are no others.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Pool {
    Data,
    /// Metadata is replaced far sooner than data, so by itself it leaves long free stretches even on a full disk.
    Metadata,
    /// Runs of adjacent blocks. A compaction empties these regions.
    Runs,
}

#[derive(Default, PartialEq)]
struct Held {
    taken: Bits,
    freeing: Bits,
}

struct Bitmaps {
    stored: Bits,
    held: Option<Box<Held>>,
}

#[derive(Default)]
struct Region {
    /// Absent if nothing is held and the first `stored_count` blocks are stored, as in a region that is empty or full.
    bitmaps: Option<Box<Bitmaps>>,
    stored_count: u16,
    free: u16,
    backing: Backing,
    is_dirty: bool,
    is_freeing: bool,
    is_for_runs: bool,
}

impl Region {
    fn stored(&self) -> Bits {
        self.bitmaps.as_ref().map_or_else(|| Bits::prefix(self.stored_count.into()), |it| it.stored)
    }

    fn held(&self) -> Option<&Held> {
        self.bitmaps.as_ref()?.held.as_deref()
    }

    fn in_use(&self) -> Bits {
        let held = self.held().map(|held| held.taken.with(held.freeing, |one, other| one | other));
        self.stored().with(held.unwrap_or_default(), |one, other| one | other)
    }

    fn bitmaps_mut(&mut self) -> &mut Bitmaps {
        let count = self.stored_count.into();
        self.bitmaps.get_or_insert_with(|| Bitmaps { stored: Bits::prefix(count), held: None }.into())
    }

    fn held_mut(&mut self) -> &mut Held {
        self.bitmaps_mut().held.get_or_insert_default()
    }

    /// Drops the bitmaps that say nothing.
    fn shrink(&mut self) {
        self.bitmaps.take_if(|bitmaps| {
            bitmaps.held.take_if(|held| **held == Held::default());
            bitmaps.held.is_none() && bitmaps.stored == Bits::prefix(self.stored_count.into())
        });
    }
}

#[derive(Default)]
pub(super) struct Regions {
    start: u64,
    /// Blocks in a region.
    pub(super) size: u64,
    /// The block after the last region, which may be a short one.
    pub(super) end: u64,
    regions: Vec<Region>,
    /// For each pool, those with free blocks, from the fullest to the emptiest.
    by_free: [BTreeSet<(u16, Reverse<usize>)>; 3],
    /// How many of the free blocks each pool has.
    free_in_pool: [u64; 3],
    unbacked: BTreeSet<usize>,
    freeing: Vec<usize>,
    /// Pages of the stored map that have changed.
    pub(super) dirty: BTreeSet<u64>,
    pub(super) free: u64,
    pub(super) stored: u64,
    pub(super) backed: u64,
}

impl Regions {
    pub(super) fn new(geometry: Geometry) -> Self {
        let start = geometry.regions_start();
        Self { start, size: geometry.region_blocks(), end: start, ..Self::default() }
    }

    pub(super) fn len(&self) -> usize {
        self.regions.len()
    }

    /// Even a few used blocks cut a region into short stretches. One with this many free blocks still has long ones.
    pub(super) fn mostly_empty(&self) -> u64 {
        self.size - self.size / 8
    }

    /// The region of a block, and its place there.
    pub(super) fn locate(&self, block: u64) -> Option<(usize, u64)> {
        let offset = block.checked_sub(self.start).filter(|_| block < self.end)?;
        Some((usize::try_from(offset >> self.size.trailing_zeros()).ok()?, offset & (self.size - 1)))
    }

    pub(super) fn blocks_of(&self, region: usize) -> Range<u64> {
        let start = self.start + region as u64 * self.size;
        start..self.end.min(start + self.size)
    }

    fn size_of(&self, region: usize) -> u64 {
        let Range { start, end } = self.blocks_of(region);
        end - start
    }

    fn free_bits(&self, index: usize) -> Bits {
        let region = &self.regions[index];
        let usable = if region.backing == Backing::Backed { self.size_of(index) } else { 0 };
        Bits::prefix(usable).without(region.in_use())
    }

    pub(super) fn pool(&self, index: usize) -> Pool {
        match self.regions[index].is_for_runs {
            true => Pool::Runs,
            false if index.is_multiple_of(METADATA_EVERY) => Pool::Metadata,
            false => Pool::Data,
        }
    }

    pub(super) fn set_for_runs(&mut self, index: usize, is_for_runs: bool) {
        self.list(index, 0);
        self.regions[index].is_for_runs = is_for_runs;
        self.recount(index);
    }

    /// Lists a region in its pool as having this many free blocks.
    fn list(&mut self, index: usize, free: u16) {
        let (pool, before) =
            (self.pool(index) as usize, std::mem::replace(&mut self.regions[index].free, free));
        if before != free {
            self.by_free[pool].remove(&(before, Reverse(index)));
            self.by_free[pool].extend((free > 0).then_some((free, Reverse(index))));
            for total in [&mut self.free, &mut self.free_in_pool[pool]] {
                *total = *total - u64::from(before) + u64::from(free);
            }
        }
    }

    fn recount(&mut self, index: usize) {
        self.regions[index].shrink();
        self.list(index, u16::try_from(self.free_bits(index).count()).expect("a region is that small"));
    }

    pub(super) fn touch(&mut self, index: usize) {
        if !std::mem::replace(&mut self.regions[index].is_dirty, true) {
            self.dirty.insert((index / MAP_PAGE_REGIONS) as u64);
        }
    }

    /// Adds unbacked regions up to the block `end`. A short last region is unbacked too, if that makes it longer.
    pub(super) fn extend(&mut self, end: u64) {
        if end > self.end {
            let old = self.len();
            if old > 0 && self.size_of(old - 1) < self.size && self.backing(old - 1) == Backing::Backed {
                self.set_backing(old - 1, Backing::Unbacked);
            }
            self.end = end;
            let count = self.locate(end - 1).map_or(old, |(last, _)| last + 1);
            self.regions.resize_with(count, Region::default);
            self.unbacked.extend(old..count);
        }
    }

    pub(super) fn backing(&self, index: usize) -> Backing {
        self.regions[index].backing
    }

    pub(super) fn set_backing(&mut self, index: usize, backing: Backing) {
        let (before, size) =
            (std::mem::replace(&mut self.regions[index].backing, backing), self.size_of(index));
        self.backed = self.backed + size * u64::from(backing == Backing::Backed)
            - size * u64::from(before == Backing::Backed);
        self.unbacked.remove(&index);
        self.unbacked.extend((backing == Backing::Unbacked).then_some(index));
        if (before == Backing::Backed) != (backing == Backing::Backed) {
            self.touch(index);
        }
        self.recount(index);
    }

    pub(super) fn unbacked(&self) -> impl Iterator<Item = usize> {
        self.unbacked.iter().copied()
    }

    /// A pool's regions with free blocks and how many, the emptiest first.
    pub(super) fn emptiest(&self, pool: Pool) -> impl Iterator<Item = (usize, u64)> {
        self.by_free[pool as usize].iter().rev().map(|&(free, Reverse(index))| (index, free.into()))
    }

    pub(super) fn free_in_pool(&self, pool: Pool) -> u64 {
        self.free_in_pool[pool as usize]
    }

    pub(super) fn free_in(&self, index: usize) -> u64 {
        self.regions[index].free.into()
    }

    /// Whether it will hold nothing once the checkpoint that is being written is anchored.
    pub(super) fn is_vacated(&self, index: usize) -> bool {
        let region = &self.regions[index];
        region.stored_count == 0 && region.held().is_none_or(|held| held.taken == Bits::default())
    }

    /// The free stretches of a region, from its block `offset` on.
    pub(super) fn free_stretches(
        &self,
        index: usize,
        offset: u64,
    ) -> impl Iterator<Item = Range<u64>> + use<> {
        let start = self.blocks_of(index).start;
        self.free_bits(index).stretches(offset).map(move |stretch| start + stretch.start..start + stretch.end)
    }

    /// Marks blocks as taken, or takes that back.
    pub(super) fn set_taken(&mut self, blocks: impl Iterator<Item = u64>, is_taken: bool) {
        let mut last = None;
        for block in blocks {
            let Some((index, offset)) = self.locate(block) else { continue };
            self.regions[index].held_mut().taken.put(offset, is_taken);
            last.replace(index).filter(|&last| last != index).into_iter().for_each(|last| self.recount(last));
        }
        last.into_iter().for_each(|last| self.recount(last));
    }

    /// Returns whether that has changed anything.
    fn set_stored(&mut self, index: usize, offset: u64, is_stored: bool) -> bool {
        let region = &mut self.regions[index];
        if region.bitmaps_mut().stored.put(offset, is_stored) == is_stored {
            return false;
        }
        let step = if is_stored { 1 } else { -1 };
        region.stored_count = region.stored_count.wrapping_add_signed(step);
        self.stored = self.stored.wrapping_add_signed(step.into());
        self.touch(index);
        true
    }

    /// Puts a block into the checkpoint that is being written. Returns whether it was not there yet.
    pub(super) fn store(&mut self, block: u64) -> bool {
        let Some((index, offset)) = self.locate(block) else { return false };
        let held = &mut self.regions[index].bitmaps_mut().held;
        let was_taken = held.as_mut().is_some_and(|held| held.taken.put(offset, false));
        let is_new = self.set_stored(index, offset, true);
        if is_new && !was_taken {
            self.recount(index);
        }
        is_new
    }

    /// Takes a block out of that checkpoint, or gives up one that never got into any.
    pub(super) fn free(&mut self, block: u64) {
        let Some((index, offset)) = self.locate(block) else { return };
        let was_stored = self.set_stored(index, offset, false);
        let region = &mut self.regions[index];
        if region.held_mut().taken.put(offset, false) || was_stored {
            region.held_mut().freeing.put(offset, true);
            if !std::mem::replace(&mut region.is_freeing, true) {
                self.freeing.push(index);
            }
        }
    }

    /// The regions in which that checkpoint frees blocks, and how many.
    pub(super) fn freeing(&self) -> impl Iterator<Item = (usize, u64)> {
        self.freeing
            .iter()
            .map(|&index| (index, self.regions[index].held().map_or(0, |held| held.freeing.count())))
    }

    /// Frees what an anchored checkpoint has replaced in one more region, and returns that region.
    pub(super) fn release_next(&mut self) -> Option<usize> {
        let index = self.freeing.pop()?;
        (self.regions[index].held_mut().freeing, self.regions[index].is_freeing) = (Bits::default(), false);
        self.recount(index);
        Some(index)
    }

    /// The stored blocks of a region that are not among `except`.
    pub(super) fn stored_in(&self, index: usize, except: Bits) -> impl Iterator<Item = u64> + use<> {
        let start = self.blocks_of(index).start;
        self.regions[index].stored().without(except).stretches(0).flatten().map(move |offset| start + offset)
    }

    /// Makes a region hold exactly these blocks.
    pub(super) fn restore(&mut self, index: usize, stored: Option<Bits>) {
        let usable = Bits::prefix(self.size_of(index));
        let stored = stored.unwrap_or(usable).with(usable, |one, other| one & other);
        let region = &mut self.regions[index];
        self.stored = self.stored - u64::from(region.stored_count) + stored.count();
        region.stored_count = u16::try_from(stored.count()).expect("a region is that small");
        region.bitmaps_mut().stored = stored;
        region.shrink();
    }

    fn page_regions(&self, page: u64) -> Range<usize> {
        let first = usize::try_from(page).unwrap_or(usize::MAX).saturating_mul(MAP_PAGE_REGIONS);
        first..self.len().min(first.saturating_add(MAP_PAGE_REGIONS))
    }

    pub(super) fn load_page(&mut self, number: u64, page: &MapPage) {
        for (slot, index) in self.page_regions(number).enumerate() {
            self.restore(index, Some(Bits(page.regions[slot].map(Into::into))));
            if page.backed.get() >> slot & 1 == 1 {
                self.set_backing(index, Backing::Backed);
            }
            self.regions[index].is_dirty = false;
        }
        self.dirty.remove(&number);
    }

    /// A page as a checkpoint stores it. It is clean from now on.
    pub(super) fn save_page(&mut self, number: u64) -> MapPage {
        let mut page = MapPage::new_zeroed();
        for (slot, index) in self.page_regions(number).enumerate() {
            self.regions[index].shrink();
            let stored = self.regions[index].stored();
            self.regions[index].is_dirty = false;
            page.regions[slot] = stored.0.map(Into::into);
            page.backed |= u32::from(self.backing(index) == Backing::Backed) << slot;
        }
        self.dirty.remove(&number);
        page
    }
}
