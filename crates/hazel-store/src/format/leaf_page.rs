//! A leaf page: the place and the leaf of each of 192 consecutive sets of a volume. On the `inline` layout it
//! has 128 sets, and their floors take the room of the other leaves.
//!
//! In the tree a page is a run of 256 positions. The first are its sets' leaves, and the last is the hash of
//! all the rest, so the node above them covers the whole page.

use hazel_core::{Layout, SECTOR_SIZE};
use hazel_hmt::{Hash, Tree};
use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, KnownLayout, Unaligned};

use super::VERSION;
use super::geometry::{Extent, PageKey, Slot, page_sets};

const MAGIC: [u8; 8] = *b"HazelLef";
/// The position, within a page's run, of the hash of its map.
pub(crate) const MAP_LEAF: usize = 255;
const PAGE_SETS: usize = page_sets(Layout::Plain);
pub(crate) const FLOORS: usize = page_sets(Layout::Inline);
const _: () = assert!(size_of::<[u64; FLOORS]>() == size_of::<[[u8; 16]; PAGE_SETS - FLOORS]>());

/// What a checkpoint knows of a set. A set with no place was never written.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Place {
    /// It has an extent, and all its sectors are unwritten.
    Blank(Extent),
    /// Its set sector is in this slot of its extent.
    Stored(Extent, Slot),
    /// Its leaf page was damaged, so all its sectors are lost. It gets an extent when it is next written.
    Lost(Option<Extent>),
}

impl Place {
    pub(crate) fn extent(self) -> Option<Extent> {
        match self {
            Self::Blank(extent) | Self::Stored(extent, _) => Some(extent),
            Self::Lost(extent) => extent,
        }
    }

    fn code(self) -> u8 {
        match self {
            Self::Blank(_) => 1,
            Self::Stored(_, Slot::A) => 2,
            Self::Stored(_, Slot::B) => 3,
            Self::Lost(Some(_)) => 4,
            Self::Lost(None) => 5,
        }
    }

    fn from_code(code: u8, extent: Extent) -> Option<Self> {
        match code {
            0 => None,
            1 => Some(Self::Blank(extent)),
            2 => Some(Self::Stored(extent, Slot::A)),
            3 => Some(Self::Stored(extent, Slot::B)),
            4 => Some(Self::Lost(Some(extent))),
            _ => Some(Self::Lost(None)),
        }
    }
}

#[derive(Clone, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
struct Map {
    magic: [u8; 8],
    version: U32,
    volume: U32,
    index: U64,
    reserved: [u8; 40],
    states: [u8; PAGE_SETS],
    extents: [U32; PAGE_SETS],
}

#[derive(Clone, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub(crate) struct LeafPage {
    map: Map,
    leaves: [[u8; 16]; PAGE_SETS],
}

impl LeafPage {
    pub(crate) fn new(
        key: PageKey,
        sets: impl Iterator<Item = (usize, Place, Hash)>,
        floors: &[u64],
    ) -> Self {
        let mut page = Self::new_zeroed();
        for (stored, floor) in
            page.leaves[FLOORS..].as_flattened_mut().as_chunks_mut().0.iter_mut().zip(floors)
        {
            *stored = floor.to_le_bytes();
        }
        page.map.magic = MAGIC;
        page.map.version.set(VERSION);
        page.map.volume.set(key.volume);
        page.map.index.set(key.index);
        for (entry, place, leaf) in sets {
            page.map.states[entry] = place.code();
            page.map.extents[entry].set(place.extent().map_or(0, |extent| extent.0));
            page.leaves[entry] = leaf.to_bytes();
        }
        page
    }

    /// Accepts only the page that has this digest in the tree.
    pub(crate) fn check(
        layout: Layout,
        tree: &Tree,
        digest: Hash,
        block: &[u8; SECTOR_SIZE],
    ) -> Option<Box<Self>> {
        let page: &Self = zerocopy::transmute_ref!(block);
        let mut leaves = std::array::from_fn(|entry| {
            page.leaves[..page_sets(layout)].get(entry).copied().map_or(Hash::EMPTY, Hash::from_bytes)
        });
        leaves[MAP_LEAF] = page.map_leaf(layout, tree);
        (tree.digest_of(&leaves) == digest).then(|| Box::new(page.clone()))
    }

    pub(crate) fn map_leaf(&self, layout: Layout, tree: &Tree) -> Hash {
        tree.hash_bytes(&[self.map.as_bytes(), self.leaves[page_sets(layout)..].as_flattened()].concat())
    }

    /// Meaningful only on the `inline` layout.
    pub(crate) fn floors(&self) -> [u64; FLOORS] {
        let stored = self.leaves[FLOORS..].as_flattened().as_chunks().0;
        std::array::from_fn(|entry| u64::from_le_bytes(stored[entry]))
    }

    pub(crate) fn sets(&self, layout: Layout) -> impl Iterator<Item = (usize, Place, Hash)> {
        (0..page_sets(layout)).filter_map(|entry| {
            let place = Place::from_code(self.map.states[entry], Extent(self.map.extents[entry].get()))?;
            Some((entry, place, Hash::from_bytes(self.leaves[entry])))
        })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { cases: 64, ..crate::seeded() })]

        #[test]
        fn the_digest_in_the_tree_covers_every_bit(
            sets in prop::collection::btree_map(0..PAGE_SETS, (1..=5u8, any::<u32>(), any::<[u8; 16]>()), 0..40),
            bit in 0..SECTOR_SIZE * 8,
            floors in prop::option::of(prop::collection::vec(any::<u64>(), FLOORS)),
        ) {
            let tree = Tree::new(&[1; 32], 0).unwrap();
            let layout = if floors.is_some() { Layout::Inline } else { Layout::Plain };
            let sets: Vec<_> = (sets.into_iter().filter(|(entry, _)| *entry < page_sets(layout)))
                .map(|(entry, (code, extent, leaf))| (entry, Place::from_code(code, Extent(extent)).unwrap(), Hash::from_bytes(leaf)))
                .collect();
            let page = LeafPage::new(PageKey { volume: 1, index: 2, layout }, sets.iter().copied(), floors.as_deref().unwrap_or(&[]));
            sets.iter().for_each(|&(entry, _, leaf)| tree.set_leaf(entry as u64, leaf));
            tree.set_leaf(MAP_LEAF as u64, page.map_leaf(layout, &tree));
            futures_lite::future::block_on(tree.settle());

            let mut block: [u8; SECTOR_SIZE] = zerocopy::transmute!(page);
            let read = LeafPage::check(layout, &tree, tree.page_digest(0), &block).unwrap();
            prop_assert_eq!(read.sets(layout).collect::<Vec<_>>(), sets);
            prop_assert!(floors.is_none_or(|floors| floors == read.floors()));
            block[bit / 8] ^= 1 << (bit % 8);
            prop_assert!(LeafPage::check(layout, &tree, tree.page_digest(0), &block).is_none());
        }
    }
}
