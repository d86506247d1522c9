//! The blocks above the leaf pages, and the pages of the free map.
//!
//! ```text
//! root -+- table of volumes --- index nodes --- leaf pages --- set sectors --- data
//!       +- index nodes --- pages of the free map
//! ```
//!
//! Each block holds the addresses and the hashes of its children, so the root's hash vouches for them all. Each volume
//! has an index of its own, whose shape follows from its sectors' numbers alone. A snapshot is a volume that is frozen.

use hazel_core::{FlushMark, MAX_SECTORS, Protection, VolumeId, WriterId};
use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use super::geometry::MAX_REGION_BLOCKS;
use super::{Address, Block, Heading, Mac};
use crate::VolumeSpec;

/// Children of an index node.
pub(crate) const FAN_OUT: u64 = 128;
/// Enough for any volume and any disk.
pub(crate) const MAX_HEIGHT: usize = 5;
/// Snapshots count too, and one is the label's.
pub(crate) const MAX_VOLUMES: usize = 4097;
pub(crate) const TABLE_ROWS: usize = (size_of::<Block>() - size_of::<Heading>()) / size_of::<Row>();
const TABLE_BLOCKS: usize = MAX_VOLUMES.div_ceil(TABLE_ROWS);
pub(crate) const MAP_PAGE_REGIONS: usize = 31;

/// Where the two mirrors of a block are, and what they must hash to.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned,
)]
#[repr(C)]
pub(crate) struct Pointer {
    mirrors: [Address; 2],
    pub(crate) hash: Mac,
}

impl Pointer {
    pub(crate) const NONE: Self = Self { mirrors: [Address::NONE; 2], hash: [0; 16] };
    /// To a leaf page that a salvage could not find.
    pub(crate) const LOST: Self = Self { mirrors: [Address::NONE; 2], hash: [0xff; 16] };

    pub(crate) fn new(mirrors: [u64; 2], hash: Mac) -> Self {
        Self { mirrors: mirrors.map(Address::new), hash }
    }

    pub(crate) fn mirrors(&self) -> Option<[u64; 2]> {
        self.mirrors[0].block().zip(self.mirrors[1].block()).map(Into::into)
    }

    pub(crate) fn blocks(&self) -> impl Iterator<Item = u64> + use<> {
        self.mirrors().into_iter().flatten()
    }
}

/// The top of an index. At height 0 it has no nodes, and points to its only page.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned,
)]
#[repr(C)]
pub(crate) struct Top {
    pub(crate) height: u8,
    pub(crate) pointer: Pointer,
}

#[expect(clippy::cast_possible_truncation, reason = "it is small")]
pub(crate) type Children = [Pointer; FAN_OUT as usize];

pub(crate) fn encode_node(index: u64, children: &Children) -> Box<Block> {
    Heading::new(*b"HazelNod", 0, index).block(&[children.as_bytes()])
}

pub(crate) fn decode_node(block: &Block) -> Children {
    body(block)
}

fn body<T: FromBytes>(block: &Block) -> T {
    const { assert!(size_of::<Heading>() + size_of::<T>() <= size_of::<Block>()) };
    T::read_from_prefix(Heading::split(block).1).unwrap_or_else(|_| unreachable!("it fits")).0
}

/// What an unfinished migration needs in order to go on. It is zeroes otherwise.
pub(crate) type Migration = [u8; 128];

#[derive(Clone, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub(crate) struct Root {
    /// The block after the last region.
    pub(crate) end: U64,
    /// The number for the next volume. Numbers are never reused.
    pub(crate) next_volume: U32,
    /// Whether the free map may hold blocks that nothing names.
    pub(crate) has_leaks: u8,
    pub(crate) free_map: Top,
    pub(crate) migration: Migration,
    pub(crate) table: [Pointer; TABLE_BLOCKS],
}

impl Root {
    pub(crate) fn encode(&self, sequence: u64) -> Box<Block> {
        Heading::new(*b"HazelTop", 0, sequence).block(&[self.as_bytes()])
    }

    pub(crate) fn decode(block: &Block) -> Self {
        body(block)
    }
}

/// A volume's place in its family tree. Relatives share a block only at the same place in their trees, and only if all
/// that lie between them have it too.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Lineage {
    /// The number of its newest snapshot, or else of the one that it was cloned from.
    pub(crate) parent: Option<u32>,
    /// Whether it never changes again: it is a snapshot, or it is being deleted.
    pub(crate) is_frozen: bool,
    /// While it is being deleted, how many of its first leaf pages are freed. Its parent's stand in for those.
    pub(crate) freed_pages: u32,
    /// At least as many sectors as it shares with its parent.
    pub(crate) inherited: u64,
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
    /// Whether it may get changes that a power cut would take away without a trace.
    pub(crate) is_active: bool,
    /// Whether it only stays until its space is free.
    pub(crate) is_deleted: bool,
    /// How many of its first sectors the disk keeps room for.
    pub(crate) reserved_sectors: u64,
    pub(crate) index: Top,
    pub(crate) lineage: Lineage,
}

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
struct Row {
    id: [u8; 16],
    writer: [u8; 16],
    /// Zero in a row that is not used.
    sectors: U64,
    mark: U64,
    number: U32,
    protection: u8,
    has_writer: u8,
    may_lack_writes: u8,
    is_active: u8,
    is_deleted: u8,
    index: Top,
    reserved_sectors: U64,
    /// One more than its number, or zero.
    parent: U32,
    is_frozen: u8,
    freed_pages: U32,
    inherited: U64,
    unused: [u8; 3],
}

impl VolumeEntry {
    pub(crate) fn blank(number: u32, spec: VolumeSpec) -> Self {
        let (writer, mark, may_lack_writes, is_active, is_deleted, index) = Default::default();
        Self {
            number,
            spec,
            writer,
            mark,
            may_lack_writes,
            is_active,
            is_deleted,
            reserved_sectors: 0,
            index,
            lineage: Lineage::default(),
        }
    }

    /// One block of the table, with up to [`TABLE_ROWS`] entries.
    pub(crate) fn encode_all(entries: &[Self]) -> Box<Block> {
        let row = |entry: &Self| Row {
            id: entry.spec.id.to_bytes(),
            writer: entry.writer.map_or([0; 16], WriterId::to_bytes),
            sectors: entry.spec.sectors.into(),
            mark: entry.mark.0.into(),
            number: entry.number.into(),
            protection: entry.spec.protection.code(),
            has_writer: entry.writer.is_some().into(),
            may_lack_writes: entry.may_lack_writes.into(),
            is_active: entry.is_active.into(),
            is_deleted: entry.is_deleted.into(),
            index: entry.index,
            reserved_sectors: entry.reserved_sectors.into(),
            parent: entry.lineage.parent.map_or(0, |number| number + 1).into(),
            is_frozen: entry.lineage.is_frozen.into(),
            freed_pages: entry.lineage.freed_pages.into(),
            inherited: entry.lineage.inherited.into(),
            unused: [0; _],
        };
        Heading::new(*b"HazelTab", 0, 0).block(&[entries.iter().map(row).collect::<Vec<_>>().as_bytes()])
    }

    pub(crate) fn decode_all(block: &Block) -> Option<Vec<Self>> {
        let entry = |row: &Row| {
            let spec = VolumeSpec {
                id: VolumeId::from_bytes(row.id),
                sectors: Some(row.sectors.get()).filter(|&sectors| sectors <= MAX_SECTORS)?,
                protection: Protection::from_code(row.protection)?,
            };
            Some(Self {
                number: row.number.get(),
                spec,
                writer: (row.has_writer != 0).then(|| WriterId::from_bytes(row.writer)),
                mark: FlushMark(row.mark.get()),
                may_lack_writes: row.may_lack_writes != 0,
                is_active: row.is_active != 0,
                is_deleted: row.is_deleted != 0,
                reserved_sectors: Some(row.reserved_sectors.get())
                    .filter(|&sectors| sectors <= MAX_SECTORS)?,
                index: row.index,
                lineage: Lineage {
                    parent: row.parent.get().checked_sub(1),
                    is_frozen: row.is_frozen != 0,
                    freed_pages: row.freed_pages.get(),
                    inherited: Some(row.inherited.get()).filter(|&sectors| sectors <= MAX_SECTORS)?,
                },
            })
        };
        body::<[Row; TABLE_ROWS]>(block).iter().take_while(|row| row.sectors != 0).map(entry).collect()
    }
}

/// A page of the free map.
#[derive(FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub(crate) struct MapPage {
    /// A bit for each region whose space is reserved.
    pub(crate) backed: U32,
    /// A bit for each block that the checkpoint needs, apart from those of its root and its free map.
    pub(crate) regions: [[U64; (MAX_REGION_BLOCKS / 64) as usize]; MAP_PAGE_REGIONS],
}

impl MapPage {
    pub(crate) fn encode(&self, index: u64) -> Box<Block> {
        Heading::new(*b"HazelMap", 0, index).block(&[self.as_bytes()])
    }

    pub(crate) fn decode(block: &Block) -> Self {
        body(block)
    }
}
