//! A leaf page: the leaves of 176 consecutive sets of a volume. On the `inline` layout it has 112, and their runs.

use hazel_core::Layout;
use zerocopy::little_endian::U64;
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, KnownLayout, Unaligned};

use super::geometry::{PageKey, page_sets};
use super::{Address, Block, Heading, Mac};

const MAGIC: [u8; 8] = *b"HazelLef";
const IN_PLACE: u8 = u8::MAX;

/// What a checkpoint knows of a set. A set with no leaf is unwritten throughout.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub(crate) struct Leaf {
    hash: Mac,
    address: Address,
    /// How many of its sectors are not unwritten, or else [`IN_PLACE`].
    sectors: u8,
}

/// Where a set sector is, and what it must hash to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct StoredSet {
    pub(crate) block: u64,
    pub(crate) hash: Mac,
}

pub(crate) enum Kind {
    Stored(StoredSet),
    /// Its sectors lie side by side from this block on, are overwritten there, and have no set sector.
    InPlace(u64),
    /// Nothing is known of its sectors.
    Lost,
}

impl Leaf {
    pub(crate) const LOST: Self = Self { hash: [0; 16], address: Address::NONE, sectors: IN_PLACE };

    pub(crate) fn stored(StoredSet { block, hash }: StoredSet, sectors: usize) -> Self {
        Self {
            hash,
            address: Address::new(block),
            sectors: u8::try_from(sectors).expect("a set is that small"),
        }
    }

    pub(crate) fn in_place(start: u64) -> Self {
        Self { hash: [0; 16], address: Address::new(start), sectors: IN_PLACE }
    }

    #[inline]
    pub(crate) fn kind(&self) -> Kind {
        match (self.address.block(), self.sectors) {
            (None, _) => Kind::Lost,
            (Some(start), IN_PLACE) => Kind::InPlace(start),
            (Some(block), _) => Kind::Stored(StoredSet { block, hash: self.hash }),
        }
    }

    pub(crate) fn stored_set(&self) -> Option<StoredSet> {
        if let Kind::Stored(stored) = self.kind() { Some(stored) } else { None }
    }

    /// How many of its sectors are not unwritten.
    pub(crate) fn sectors(&self, layout: Layout) -> usize {
        usize::from(self.sectors).min(layout.set_sectors())
    }
}

/// Adjacent blocks for the sectors of one set, under an ID that no other run has had.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub(crate) struct Run {
    pub(crate) id: U64,
    pub(crate) start: Address,
}

/// A page of these sets, each with its run if it is whole.
pub(crate) fn encode(key: PageKey, sets: impl Iterator<Item = (usize, Leaf, Option<Run>)>) -> Box<Block> {
    let count = page_sets(key.layout);
    let (mut leaves, mut runs) = (vec![Leaf::new_zeroed(); count], vec![Run::new_zeroed(); count]);
    for (entry, leaf, run) in sets {
        (leaves[entry], runs[entry]) = (leaf, run.unwrap_or(runs[entry]));
    }
    let runs = if key.layout == Layout::Inline { runs.as_bytes() } else { &[] };
    Heading::new(MAGIC, key.volume, key.index).block(&[leaves.as_bytes(), runs])
}

pub(crate) fn decode(layout: Layout, block: &Block) -> impl Iterator<Item = (usize, Leaf, Option<Run>)> {
    let (leaves, rest) = Heading::split(block).1.split_at(page_sets(layout) * size_of::<Leaf>());
    let run = move |entry: usize| {
        let (run, _) = Run::read_from_prefix(rest.get(entry * size_of::<Run>()..)?).ok()?;
        (layout == Layout::Inline && run.start != Address::NONE).then_some(run)
    };
    let leaves = <[Leaf]>::ref_from_bytes(leaves).unwrap_or_default().iter().enumerate();
    leaves.filter(|(_, leaf)| leaf.sectors != 0).map(move |(entry, leaf)| (entry, *leaf, run(entry)))
}

const _: () =
    assert!(size_of::<Heading>() + page_sets(Layout::Plain) * size_of::<Leaf>() <= size_of::<Block>());
const _: () = assert!(
    size_of::<Heading>() + page_sets(Layout::Inline) * (size_of::<Leaf>() + size_of::<Run>())
        <= size_of::<Block>()
);
