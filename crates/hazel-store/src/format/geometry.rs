//! Where things are, on the disk and in a volume.
//!
//! ```text
//! | header x2 | first directory cells | progress x2 | journal | group 0 | group 1 | ...
//! group:  | two set-sector slots for each of 64 extents | 64 extents of one set each |
//! ```
//!
//! An extent holds the data of one set, or 36 cells. A cell holds one block of metadata four times over: in
//! two slots, so that a checkpoint never overwrites the last one, and each slot in two mirrors. Nothing
//! depends on the size of the disk or of a volume, so either can grow.

use std::ops::Range;

use hazel_core::Layout;

use super::stamp::Address;

pub(crate) const HEADER_BLOCKS: [u64; 2] = [0, 8];
const FIXED_CELLS_START: u64 = 16;
pub(crate) const PROGRESS_BLOCKS: [u64; 2] = [384, 448];
const JOURNAL_START: u64 = 512;
/// Journals are a multiple of this, which keeps extents aligned to 64 KiB.
const JOURNAL_UNIT: u64 = 16;

pub(crate) const GROUP_EXTENTS: u32 = 64;
const GROUP_SLOT_BLOCKS: u64 = 2 * GROUP_EXTENTS as u64;

const EXTENT_CELLS: u64 = 36;
/// What those cells take. It fits an extent of either layout.
const CELL_BLOCKS: u64 = 4 * EXTENT_CELLS;
/// The cells before the journal, where the directory starts.
pub(crate) const FIXED_CELLS: u64 = 2 * EXTENT_CELLS;

/// Sets that one leaf page describes. On the `inline` layout, their floors need room too.
pub(crate) const fn page_sets(layout: Layout) -> usize {
    match layout {
        Layout::Plain => 192,
        Layout::Inline => 128,
    }
}

const fn set_sectors(layout: Layout) -> u64 {
    layout.set_sectors() as u64
}

const fn page_sectors(layout: Layout) -> u64 {
    page_sets(layout) as u64 * set_sectors(layout)
}

/// The number of an extent.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Extent(pub(crate) u32);

impl Extent {
    /// The cell that the directory may spill into.
    pub(crate) fn directory_cell(self) -> Cell {
        Cell(FIXED_CELLS + u64::from(self.0) * EXTENT_CELLS)
    }

    /// The other cells, for leaf pages.
    pub(crate) fn page_cells(self) -> impl Iterator<Item = Cell> {
        let first = self.directory_cell().0;
        (first + 1..first + EXTENT_CELLS).map(Cell)
    }
}

/// The number of a cell.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Cell(u64);

impl Cell {
    pub(crate) const FIRST: Self = Self(0);

    pub(crate) fn new(number: u64) -> Option<Self> {
        (number < FIXED_CELLS + (EXTENT_CELLS << u32::BITS)).then_some(Self(number))
    }

    pub(crate) fn fixed() -> impl Iterator<Item = Self> {
        (0..FIXED_CELLS).map(Self)
    }

    pub(crate) fn number(self) -> u64 {
        self.0
    }

    /// The extent that holds it, unless it is a fixed cell.
    pub(crate) fn extent(self) -> Option<Extent> {
        u32::try_from(self.0.checked_sub(FIXED_CELLS)? / EXTENT_CELLS).ok().map(Extent)
    }

    /// The tree position of entry `index` of the leaf page in this cell.
    pub(crate) fn leaf(self, index: usize) -> u64 {
        self.0 * hazel_hmt::PAGE_LEAVES + index as u64
    }
}

/// One of the two places that checkpoints write in turn.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Slot {
    A = 0,
    B = 1,
}

impl Slot {
    pub(crate) fn from_code(code: u8) -> Option<Self> {
        [Self::A, Self::B].get(usize::from(code)).copied()
    }

    /// The slot that is free while the last checkpoint uses `used`.
    pub(crate) fn after(used: Option<Self>) -> Self {
        if used == Some(Self::A) { Self::B } else { Self::A }
    }
}

/// The choices that are made at format time.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Geometry {
    pub(crate) layout: Layout,
    journal_blocks: u64,
}

impl Geometry {
    /// Rounds down to a whole unit. Returns `None` under 64 KiB and over 16 GiB.
    pub(crate) fn new(layout: Layout, journal_blocks: u64) -> Option<Self> {
        let journal_blocks = journal_blocks / JOURNAL_UNIT * JOURNAL_UNIT;
        (JOURNAL_UNIT..=1 << 22).contains(&journal_blocks).then_some(Self { layout, journal_blocks })
    }

    pub(crate) fn journal_blocks(self) -> u64 {
        self.journal_blocks
    }

    /// The blocks from a journal position to the end of the ring.
    pub(crate) fn journal_run(self, position: u64) -> Range<u64> {
        JOURNAL_START + position % self.journal_blocks..self.heap_start()
    }

    fn heap_start(self) -> u64 {
        JOURNAL_START + self.journal_blocks
    }

    /// The set-sector slots of the whole group that `extent` is in.
    pub(crate) fn group_slots(self, extent: Extent) -> Range<u64> {
        let group_blocks = GROUP_SLOT_BLOCKS + u64::from(GROUP_EXTENTS) * set_sectors(self.layout);
        let start = self.heap_start() + u64::from(extent.0 / GROUP_EXTENTS) * group_blocks;
        start..start + GROUP_SLOT_BLOCKS
    }

    pub(crate) fn set_sector(self, extent: Extent, slot: Slot) -> u64 {
        self.group_slots(extent).start + u64::from(slot as u32 * GROUP_EXTENTS + extent.0 % GROUP_EXTENTS)
    }

    pub(crate) fn data(self, extent: Extent) -> Range<u64> {
        let start =
            self.group_slots(extent).end + u64::from(extent.0 % GROUP_EXTENTS) * set_sectors(self.layout);
        start..start + set_sectors(self.layout)
    }

    /// The blocks of a piece of the set that is placed at `extent`.
    pub(crate) fn blocks(self, extent: Extent, piece: &Piece) -> Range<u64> {
        let start = self.data(extent).start;
        start + piece.within.start as u64..start + piece.within.end as u64
    }

    /// How long a disk must be to hold the first `extents` extents.
    pub(crate) fn end_of(self, extents: u32) -> u64 {
        extents.checked_sub(1).map_or(self.heap_start(), |last| self.data(Extent(last)).end)
    }

    pub(crate) fn mirrors(self, cell: Cell, slot: Slot) -> [u64; 2] {
        let start = match cell.extent() {
            Some(extent) => self.data(extent).start,
            None => FIXED_CELLS_START + cell.0 / EXTENT_CELLS * CELL_BLOCKS,
        };
        let first = start + cell.0 % EXTENT_CELLS * 2 + slot as u64;
        [first, first + CELL_BLOCKS / 2]
    }
}

/// Names a leaf page by what it describes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct PageKey {
    pub(crate) volume: u32,
    pub(crate) index: u64,
    /// Says which sectors that is.
    pub(crate) layout: Layout,
}

impl PageKey {
    pub(crate) fn of(layout: Layout, volume: u32, sector: u64) -> Self {
        Piece::starting_at(layout, volume, sector, 0).set.page
    }

    /// The part of `sectors` that this page describes.
    pub(crate) fn clip(self, sectors: &Range<u64>) -> Range<u64> {
        let span = page_sectors(self.layout);
        sectors.start.max(self.index * span)..sectors.end.min((self.index + 1) * span)
    }

    /// That part, set by set.
    pub(crate) fn pieces(self, sectors: &Range<u64>) -> impl Iterator<Item = Piece> + use<> {
        Piece::split(self.layout, self.volume, self.clip(sectors))
    }
}

/// Names a set by its page and its entry there.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct SetKey {
    pub(crate) page: PageKey,
    pub(crate) entry: usize,
}

impl SetKey {
    /// Its number within the volume.
    pub(crate) fn number(self) -> u64 {
        self.page.index * page_sets(self.page.layout) as u64 + self.entry as u64
    }

    pub(crate) fn whole(self) -> Piece {
        Piece { set: self, within: 0..self.page.layout.set_sectors() }
    }
}

/// Sectors that lie in one set.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Piece {
    pub(crate) set: SetKey,
    pub(crate) within: Range<usize>,
}

impl Piece {
    /// The sectors from `first` on, as far as `count` and the set reach.
    pub(crate) fn starting_at(layout: Layout, volume: u32, first: u64, count: u64) -> Self {
        #[expect(clippy::cast_possible_truncation, reason = "each is below the size of a set or of a page")]
        let locate = |layout| {
            let (index, size) = (first / page_sectors(layout), set_sectors(layout));
            let (entry, start) = ((first % page_sectors(layout) / size) as usize, first % size);
            let within = start as usize..size.min(start + count.min(size)) as usize;
            Self { set: SetKey { page: PageKey { volume, index, layout }, entry }, within }
        };
        // Each arm divides by constants, which is several times as fast.
        match layout {
            Layout::Plain => locate(Layout::Plain),
            Layout::Inline => locate(Layout::Inline),
        }
    }

    /// Cuts a range at the borders of sets.
    pub(crate) fn split(layout: Layout, volume: u32, mut sectors: Range<u64>) -> impl Iterator<Item = Self> {
        std::iter::from_fn(move || {
            let piece = (!sectors.is_empty())
                .then(|| Self::starting_at(layout, volume, sectors.start, sectors.end - sectors.start))?;
            sectors.start = piece.sectors().end;
            Some(piece)
        })
    }

    /// `count` of its sectors, after the first `skipped`.
    pub(crate) fn part(&self, skipped: usize, count: usize) -> Self {
        let start = self.within.start + skipped;
        Self { set: self.set, within: start..start + count }
    }

    /// The address of one of its sectors.
    pub(crate) fn address(&self, index: usize) -> Address {
        Address { volume: self.set.page.volume, sector: self.sectors().start + index as u64 }
    }

    pub(crate) fn sectors(&self) -> Range<u64> {
        let start = self.set.number() * set_sectors(self.set.page.layout);
        start + self.within.start as u64..start + self.within.end as u64
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use proptest::prelude::*;

    use super::*;

    #[test]
    fn nothing_overlaps() {
        Layout::ALL.into_iter().for_each(|layout| assert_disjoint(Geometry::new(layout, 48).unwrap()));
    }

    fn assert_disjoint(geometry: Geometry) {
        let slots = [Slot::A, Slot::B];
        let of_cell = |cell| slots.into_iter().flat_map(move |slot| geometry.mirrors(cell, slot));
        let mut blocks = Vec::from(HEADER_BLOCKS);
        blocks.extend(Cell::fixed().flat_map(of_cell));
        blocks.extend((100..148).map(|position| geometry.journal_run(position).start));
        for extent in (0..130).map(Extent) {
            blocks.extend(slots.map(|slot| geometry.set_sector(extent, slot)));
            if extent.0 % 2 == 0 {
                blocks.extend(geometry.data(extent));
            } else {
                blocks.extend(extent.page_cells().chain([extent.directory_cell()]).flat_map(of_cell));
            }
        }
        let distinct = BTreeSet::from_iter(&blocks);
        assert_eq!(distinct.len(), blocks.len());
        assert!(**distinct.last().unwrap() < geometry.end_of(130));
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn pieces_tile_their_range(first in 0..hazel_core::MAX_SECTORS, count in 0..2000u64, layout in prop::sample::select(&Layout::ALL)) {
            let mut next = first;
            for piece in Piece::split(layout, 3, first..first + count) {
                prop_assert!(!piece.within.is_empty() && piece.set.entry < page_sets(layout));
                prop_assert_eq!(piece.sectors().start, next);
                prop_assert_eq!(piece.set.page.clip(&piece.sectors()), piece.sectors());
                next = piece.sectors().end;
            }
            prop_assert_eq!(next, first + count);
        }
    }
}
