//! Where things are, on the disk and in a volume.
//!
//! ```text
//! | header x2 | ring x2 | journal | region 0 | region 1 | ...
//! ```
//!
//! Data and metadata go to whichever blocks of the regions are free. Nothing depends on the size of the disk or of a
//! volume, so either can grow.

use std::ops::Range;

use hazel_core::Layout;

pub(crate) const HEADER_BLOCKS: [u64; 2] = [0, 8];
const JOURNAL_START: u64 = 512;
/// Journals are a multiple of this, which keeps regions aligned to 64 KiB.
const JOURNAL_UNIT: u64 = 16;
/// The usual size of a region too.
pub(crate) const MAX_REGION_BLOCKS: u64 = 1024;

/// Sets that one leaf page describes. On the `inline` layout, their runs need room too.
pub(crate) const fn page_sets(layout: Layout) -> usize {
    match layout {
        Layout::Plain => 176,
        Layout::Inline => 112,
    }
}

pub(crate) const fn set_sectors(layout: Layout) -> u64 {
    layout.set_sectors() as u64
}

pub(crate) const fn page_sectors(layout: Layout) -> u64 {
    page_sets(layout) as u64 * set_sectors(layout)
}

/// The choices that are made at format time.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Geometry {
    pub(crate) layout: Layout,
    journal_blocks: u64,
    region_blocks: u64,
}

impl Geometry {
    /// Rounds the journal down to a whole unit. Returns `None` if either size is out of bounds.
    pub(crate) fn new(layout: Layout, journal_blocks: u64, region_blocks: u64) -> Option<Self> {
        let journal_blocks = journal_blocks / JOURNAL_UNIT * JOURNAL_UNIT;
        let is_sound = (JOURNAL_UNIT..=1 << 22).contains(&journal_blocks)
            && (64..=MAX_REGION_BLOCKS).contains(&region_blocks)
            && region_blocks.is_power_of_two();
        is_sound.then_some(Self { layout, journal_blocks, region_blocks })
    }

    pub(crate) fn journal_blocks(self) -> u64 {
        self.journal_blocks
    }

    pub(crate) fn region_blocks(self) -> u64 {
        self.region_blocks
    }

    /// The blocks from a journal position to the end of the journal, where it wraps.
    pub(crate) fn journal_run(self, position: u64) -> Range<u64> {
        JOURNAL_START + position % self.journal_blocks..self.regions_start()
    }

    pub(crate) fn regions_start(self) -> u64 {
        JOURNAL_START + self.journal_blocks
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

    pub(crate) fn sectors(self) -> Range<u64> {
        self.clip(&(0..u64::MAX))
    }

    /// That part, set by set.
    pub(crate) fn pieces(self, sectors: &Range<u64>) -> impl Iterator<Item = Piece> + use<> {
        Piece::split(self.layout, self.volume, self.clip(sectors))
    }
}

/// Names a set by its page and its entry there.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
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

    pub(crate) fn sectors(&self) -> Range<u64> {
        let start = self.set.number() * set_sectors(self.set.page.layout);
        start + self.within.start as u64..start + self.within.end as u64
    }
}

/// The most blocks that a volume's first `sectors` take: their data, their set sectors, and two mirrors of their leaf
/// pages and of the index above those. A last set that is kept in place takes all its blocks.
pub(crate) fn blocks_for(layout: Layout, sectors: u64) -> u64 {
    let sets = sectors.div_ceil(set_sectors(layout));
    sets * (set_sectors(layout) + 1) + 6 * sectors.div_ceil(page_sectors(layout))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn pieces_cover_their_range_and_stay_in_their_pages(
            layout in prop::sample::select(&Layout::ALL),
            first in 0..hazel_core::MAX_SECTORS,
            count in 1..1000u64,
        ) {
            let mut next = first;
            for piece in Piece::split(layout, 3, first..first + count) {
                prop_assert_eq!(piece.sectors().start, next);
                prop_assert_eq!(piece.set.page.clip(&piece.sectors()), piece.sectors());
                next = piece.sectors().end;
            }
            prop_assert_eq!(next, first + count);
        }
    }
}
