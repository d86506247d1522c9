//! The directory: the volumes, the void ranges, and where each leaf page is. Every checkpoint writes it whole.
//!
//! It is a list of blocks that starts in the fixed cells and spills into the first cell of each extent of
//! leaf pages. Such an extent has room for far more entries than it has pages, so a checkpoint never needs
//! space for it.

use std::collections::BTreeSet;

use hazel_core::{FlushMark, Layout, MAX_SECTORS, Protection, SECTOR_SIZE, VolumeId, WriterId};
use hazel_hmt::Hash;
use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, KnownLayout, Unaligned};

use super::geometry::{Cell, Extent, FIXED_CELLS, PageKey, Slot};
use super::voids::{MAX_VOIDS, Voids};
use super::{Keys, Mac, VERSION};
use crate::VolumeSpec;

/// As many as the fixed cells are sure to hold. One of them is the label's.
pub(crate) const MAX_VOLUMES: usize = 4097;
const _: () = assert!(
    (size_of::<Head>() + MAX_VOLUMES * size_of::<StoredVolume>() + MAX_VOIDS * size_of::<StoredVoid>())
        as u64
        <= FIXED_CELLS * PAYLOAD as u64
);

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Directory {
    /// Where replay starts. The anchor says so too; this is for when it cannot.
    pub(crate) position: u64,
    /// How many extents the disk has grown to hold.
    pub(crate) extents: u32,
    /// The number for the next volume. Numbers are never reused.
    pub(crate) next_volume: u32,
    pub(crate) volumes: Vec<VolumeEntry>,
    pub(crate) voids: Voids,
    pub(crate) pages: Vec<PageEntry>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct VolumeEntry {
    /// Stands for the volume everywhere else on the disk.
    pub(crate) number: u32,
    pub(crate) spec: VolumeSpec,
    pub(crate) writer: Option<WriterId>,
    pub(crate) mark: FlushMark,
    /// Whether the disk may have lost writes that were acknowledged to that writer.
    pub(crate) may_lack_writes: bool,
}

impl VolumeEntry {
    pub(crate) fn blank(number: u32, spec: VolumeSpec) -> Self {
        Self { number, spec, writer: None, mark: FlushMark::default(), may_lack_writes: false }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct PageEntry {
    pub(crate) key: PageKey,
    pub(crate) cell: Cell,
    pub(crate) slot: Slot,
    pub(crate) digest: Hash,
}

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
struct Head {
    extents: U32,
    next_volume: U32,
    volumes: U32,
    position: U64,
    voids: U32,
    reserved: [u8; 40],
}

/// A start and an end.
type StoredVoid = [U64; 2];

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
struct StoredVolume {
    id: [u8; 16],
    writer: [u8; 16],
    sectors: U64,
    mark: U64,
    number: U32,
    protection: u8,
    has_writer: u8,
    may_lack_writes: u8,
    reserved: [u8; 9],
}

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
struct StoredPage {
    digest: [u8; 16],
    index: U64,
    cell: U64,
    volume: U32,
    slot: u8,
}

impl Directory {
    pub(crate) fn encode(&self) -> Vec<u8> {
        let head = Head {
            position: self.position.into(),
            extents: self.extents.into(),
            next_volume: self.next_volume.into(),
            volumes: u32::try_from(self.volumes.len()).expect("there are at most MAX_VOLUMES").into(),
            voids: u32::try_from(self.voids.ranges().len()).expect("there are at most MAX_VOIDS").into(),
            reserved: [0; _],
        };
        let mut bytes = head.as_bytes().to_vec();
        for volume in &self.volumes {
            let stored = StoredVolume {
                id: volume.spec.id.to_bytes(),
                writer: volume.writer.map_or([0; 16], WriterId::to_bytes),
                sectors: volume.spec.sectors.into(),
                mark: volume.mark.0.into(),
                number: volume.number.into(),
                protection: volume.spec.protection.code(),
                has_writer: volume.writer.is_some().into(),
                may_lack_writes: volume.may_lack_writes.into(),
                reserved: [0; _],
            };
            bytes.extend_from_slice(stored.as_bytes());
        }
        for void in self.voids.ranges() {
            let stored: StoredVoid = [void.start.into(), void.end.into()];
            bytes.extend_from_slice(stored.as_bytes());
        }
        for page in &self.pages {
            let stored = StoredPage {
                digest: page.digest.to_bytes(),
                index: page.key.index.into(),
                cell: page.cell.number().into(),
                volume: page.key.volume.into(),
                slot: page.slot as u8,
            };
            bytes.extend_from_slice(stored.as_bytes());
        }
        bytes
    }

    pub(crate) fn decode(layout: Layout, bytes: &[u8]) -> Option<Self> {
        let (head, rest) = Head::ref_from_prefix(bytes).ok()?;
        let (volumes, rest) =
            <[StoredVolume]>::ref_from_prefix_with_elems(rest, head.volumes.get() as usize).ok()?;
        let (voids, rest) =
            <[StoredVoid]>::ref_from_prefix_with_elems(rest, head.voids.get() as usize).ok()?;
        let volume = |stored: &StoredVolume| {
            let spec = VolumeSpec {
                id: VolumeId::from_bytes(stored.id),
                sectors: Some(stored.sectors.get()).filter(|&sectors| sectors <= MAX_SECTORS)?,
                protection: Protection::from_code(stored.protection)?,
            };
            let writer = (stored.has_writer != 0).then(|| WriterId::from_bytes(stored.writer));
            Some(VolumeEntry {
                number: stored.number.get(),
                spec,
                writer,
                mark: FlushMark(stored.mark.get()),
                may_lack_writes: stored.may_lack_writes != 0,
            })
        };
        let page = |stored: &StoredPage| {
            Some(PageEntry {
                key: PageKey { volume: stored.volume.get(), index: stored.index.get(), layout },
                cell: Cell::new(stored.cell.get())?,
                slot: Slot::from_code(stored.slot)?,
                digest: Hash::from_bytes(stored.digest),
            })
        };
        Some(Self {
            position: head.position.get(),
            extents: head.extents.get(),
            next_volume: head.next_volume.get(),
            volumes: volumes.iter().map(volume).collect::<Option<_>>()?,
            voids: Voids::new(voids.iter().map(|[start, end]| start.get()..end.get()).collect())?,
            pages: <[StoredPage]>::ref_from_bytes(rest).ok()?.iter().map(page).collect::<Option<_>>()?,
        })
    }

    /// Cuts the encoded directory into blocks, each with the cell that it goes in.
    pub(crate) fn blocks(&self, keys: &Keys, root: Mac, encoded: &[u8]) -> Vec<(Cell, Block)> {
        let extents: BTreeSet<_> = self.pages.iter().filter_map(|page| page.cell.extent()).collect();
        let mut cells = Cell::fixed().chain(extents.into_iter().map(Extent::directory_cell)).peekable();
        let count = encoded.len().div_ceil(PAYLOAD);
        let block = |(index, chunk): (usize, &[u8])| {
            let cell = cells.next().expect("every extent of pages brings a cell that can list them all");
            let next = cells.peek().filter(|_| index + 1 < count).map_or(LAST, |next| next.number());
            let mut block = Block::new_zeroed();
            block.version.set(VERSION);
            block.len.set(u32::try_from(chunk.len()).expect("a chunk fits a block"));
            block.root = root;
            block.index.set(index as u64);
            block.next.set(next);
            block.payload[..chunk.len()].copy_from_slice(chunk);
            keys.directory.sign(block.as_mut_bytes());
            (cell, block)
        };
        encoded.chunks(PAYLOAD).enumerate().map(block).collect()
    }
}

/// The value that the anchor keeps for a checkpoint.
pub(crate) fn root(keys: &Keys, tree_root: Hash, encoded: &[u8]) -> Mac {
    keys.root.mac(&[tree_root.to_bytes(), keys.root.mac(encoded)].concat())
}

const PAYLOAD: usize = SECTOR_SIZE - 56;
const LAST: u64 = u64::MAX;

/// It names its root under a MAC, so a reader can pick the good mirror block by block.
#[derive(FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub(crate) struct Block {
    mac: Mac,
    version: U32,
    len: U32,
    root: Mac,
    index: U64,
    next: U64,
    payload: [u8; PAYLOAD],
}

/// A directory block that this store wrote, at some time.
pub(crate) struct Chunk {
    pub(crate) root: Mac,
    pub(crate) index: u64,
    pub(crate) next: Option<Cell>,
    pub(crate) bytes: Vec<u8>,
}

impl Chunk {
    pub(crate) fn check(keys: &Keys, bytes: &[u8; SECTOR_SIZE]) -> Option<Self> {
        let block: &Block = zerocopy::transmute_ref!(bytes);
        let payload = block.payload.get(..block.len.get() as usize)?;
        (keys.directory.verify(bytes) && block.version == VERSION).then(|| Self {
            root: block.root,
            index: block.index.get(),
            next: Cell::new(block.next.get()),
            bytes: payload.to_vec(),
        })
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use proptest::prelude::*;

    use super::*;
    use crate::format::test_keys;

    fn directory(volumes: u32, pages: usize) -> Directory {
        let volume = |number: u32| VolumeEntry {
            may_lack_writes: number.is_multiple_of(3),
            number,
            spec: VolumeSpec {
                id: VolumeId::from_bytes([1; 16]),
                sectors: 99,
                protection: Protection::Integrity,
            },
            writer: (number % 2 == 1).then_some(WriterId::from_bytes([0; 16])),
            mark: FlushMark(number.into()),
        };
        let page = |cell: Cell| PageEntry {
            key: PageKey { volume: 0, index: cell.number(), layout: Layout::Inline },
            cell,
            slot: Slot::B,
            digest: Hash::from_bytes([2; 16]),
        };
        Directory {
            position: 77,
            extents: 5,
            next_volume: volumes,
            volumes: (0..volumes).map(volume).collect(),
            voids: Voids::new((0..MAX_VOIDS as u64).take(pages).map(|at| 3 * at..3 * at + 2).collect())
                .unwrap(),
            pages: (0..).map(Extent).flat_map(Extent::page_cells).take(pages).map(page).collect(),
        }
    }

    #[test]
    fn the_largest_volume_table_and_many_pages_spill_over_and_read_back() {
        let (keys, directory) = (test_keys(), directory(u32::try_from(MAX_VOLUMES).unwrap(), 20_000));
        let blocks = BTreeMap::from_iter(directory.blocks(&keys, [4; 16], &directory.encode()));
        assert!(blocks.len() as u64 > FIXED_CELLS);
        let (mut next, mut bytes) = (Some(Cell::FIRST), Vec::new());
        while let Some(cell) = next {
            let chunk = Chunk::check(&keys, zerocopy::transmute_ref!(&blocks[&cell])).unwrap();
            bytes.extend(chunk.bytes);
            next = chunk.next;
        }
        assert_eq!(Directory::decode(Layout::Inline, &bytes), Some(directory));
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_changed_byte_changes_the_root_and_never_panics(volumes in 0..4u32, pages in 0..9usize, at: prop::sample::Index, flip in 1..=255u8) {
            let (keys, directory) = (test_keys(), directory(volumes, pages));
            let mut bytes = directory.encode();
            prop_assert_eq!(Directory::decode(Layout::Inline, &bytes), Some(directory));
            let before = root(&keys, Hash::EMPTY, &bytes);
            *at.get_mut(&mut bytes) ^= flip;
            prop_assert_ne!(root(&keys, Hash::EMPTY, &bytes), before);
            prop_assert!(Directory::decode(Layout::Inline, &bytes).is_none_or(|read| read.encode().len() == bytes.len()));
        }
    }
}
