//! Format 1, as far as it has to be read. It overwrote each sector in place.
//!
//! ```text
//! | header x2 | first directory cells | journal | group 0 | group 1 | ...
//! group:  | two set-sector slots for each of 64 extents | 64 extents of one set each |
//! ```
//!
//! An extent holds the data of one set, or 36 cells. A cell holds a leaf page or a block of the directory four times
//! over: in two slots that checkpoints wrote in turn, each with two mirrors.

use std::ops::Range;

use hazel_core::{
    DeviceId, FlushMark, Key, Layout, MAX_SECTORS, Protection, Seal, Untagged, VolumeId, WriterId,
};
use hazel_hmt::{Hash, Tree};
use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use crate::VolumeSpec;
use crate::format::geometry::Geometry;
use crate::format::journal::Point;
use crate::format::tree::VolumeEntry;
use crate::format::{Block, Mac, MacKey, take};

pub(super) const VERSION: u32 = 1;
pub(super) const GROUP_EXTENTS: u32 = 64;
const EXTENT_CELLS: u64 = 36;
const FIXED_CELLS: u64 = 2 * EXTENT_CELLS;
const PAGE_ENTRIES: usize = 192;
/// The bytes of a leaf page that say where its sets are.
const PAGE_MAP: usize = 1024;

pub(super) struct Keys {
    pub(super) journal: MacKey,
    directory: MacKey,
    root: MacKey,
    pub(super) tree: Tree,
}

impl Keys {
    pub(super) fn derive(secret: &Key) -> Self {
        let [journal, directory, root, tree] =
            ["journal", "directory", "root", "tree"].map(|it| MacKey::derive(secret, it));
        Self { journal, directory, root, tree: Tree::new(tree.0.expose(), 0).expect("it starts no thread") }
    }

    /// The value that an anchor had for a directory. It can be asked once.
    pub(super) async fn root_of(&self, directory: &Directory, bytes: &[u8]) -> Mac {
        directory
            .pages
            .iter()
            .for_each(|page| self.tree.graft(page.cell.get(), Hash::from_bytes(page.digest)));
        self.root.mac(&[self.tree.settle().await.to_bytes(), self.root.mac(bytes)].concat())
    }
}

/// Where things were.
#[derive(Clone, Copy)]
pub(super) struct Places(pub(super) Geometry);

impl Places {
    pub(super) fn set_sectors(self) -> usize {
        if self.0.layout == Layout::Plain { 144 } else { 336 }
    }

    pub(super) fn page_sets(self) -> usize {
        if self.0.layout == Layout::Plain { PAGE_ENTRIES } else { 128 }
    }

    pub(super) fn slot(self, extent: u32, slot: u8) -> u64 {
        let group_blocks = u64::from(GROUP_EXTENTS) * (2 + self.set_sectors() as u64);
        let group = self.0.regions_start() + u64::from(extent / GROUP_EXTENTS) * group_blocks;
        group + u64::from(u32::from(slot) * GROUP_EXTENTS + extent % GROUP_EXTENTS)
    }

    pub(super) fn data(self, extent: u32) -> Range<u64> {
        let (within, size) = (extent % GROUP_EXTENTS, self.set_sectors() as u64);
        let start = self.slot(extent - within, 2) + u64::from(within) * size;
        start..start + size
    }

    /// How long a disk had to be to hold this many extents.
    pub(super) fn end_of(self, extents: u32) -> u64 {
        extents.checked_sub(1).map_or(self.0.regions_start(), |last| self.data(last).end)
    }

    /// The extent that holds a cell, unless that is a fixed one.
    pub(super) fn extent_of(cell: u64) -> Option<u32> {
        u32::try_from(cell.checked_sub(FIXED_CELLS)? / EXTENT_CELLS).ok()
    }

    /// The cells of an extent that were for leaf pages. Its first was the directory's.
    pub(super) fn page_cells(extent: u32) -> Range<u64> {
        let first = FIXED_CELLS + u64::from(extent) * EXTENT_CELLS;
        first + 1..first + EXTENT_CELLS
    }

    pub(super) fn mirrors(self, cell: u64, slot: u8) -> [u64; 2] {
        let start = Self::extent_of(cell)
            .map_or(16 + cell / EXTENT_CELLS * 4 * EXTENT_CELLS, |it| self.data(it).start);
        let first = start + cell % EXTENT_CELLS * 2 + u64::from(slot & 1);
        [first, first + 2 * EXTENT_CELLS]
    }
}

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub(super) struct StoredPoint {
    pub(super) position: U64,
    chain: Mac,
}

impl From<StoredPoint> for Point {
    fn from(StoredPoint { position, chain }: StoredPoint) -> Self {
        Self { position: position.get(), chain }
    }
}

/// What follows an anchor's version. The secret comes last.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub(super) struct AnchorFields {
    pub(super) slot: u8,
    reserved: [u8; 2],
    /// Only this release's salvage sets it. The journal's chain is then not followed, and no writer counts.
    pub(super) is_salvaged: u8,
    pub(super) device: [u8; 16],
    pub(super) epoch: U64,
    pub(super) root: Mac,
    pub(super) replay_from: StoredPoint,
    pub(super) flushed: StoredPoint,
    pub(super) salvages: U64,
    pub(super) last_salvage: U64,
}

impl AnchorFields {
    pub(super) fn device(&self) -> DeviceId {
        DeviceId::from_bytes(self.device)
    }
}

/// A block of a directory.
pub(super) struct Chunk {
    pub(super) root: Mac,
    pub(super) index: u64,
    /// The cell of the next.
    pub(super) next: Option<u64>,
    pub(super) bytes: Vec<u8>,
}

impl Chunk {
    pub(super) fn check(keys: &Keys, block: &Block) -> Option<Self> {
        let mut rest = &block[size_of::<Mac>()..];
        let ([_, len], root, [index, next]) =
            (take::<[U32; 2]>(&mut rest)?, take(&mut rest)?, take::<[U64; 2]>(&mut rest)?);
        let (next, bytes) =
            (Some(next.get()).filter(|&next| next != u64::MAX), rest.get(..len.get() as usize)?);
        keys.directory.verify(block).then(|| Self { root, index: index.get(), next, bytes: bytes.into() })
    }
}

#[derive(Clone, Copy, FromBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub(super) struct PageEntry {
    digest: [u8; 16],
    pub(super) index: U64,
    pub(super) cell: U64,
    pub(super) volume: U32,
    pub(super) slot: u8,
}

pub(super) struct Directory {
    /// Where replay starts.
    pub(super) position: u64,
    pub(super) extents: u32,
    pub(super) next_volume: u32,
    pub(super) volumes: Vec<VolumeEntry>,
    pub(super) pages: Vec<PageEntry>,
}

impl Directory {
    pub(super) fn decode(mut bytes: &[u8]) -> Option<Self> {
        let bytes = &mut bytes;
        let [extents, next_volume, volumes] = take::<[U32; 3]>(bytes)?.map(U32::get);
        let (position, voids, _) =
            (take::<U64>(bytes)?.get(), take::<U32>(bytes)?.get(), take::<[u8; 40]>(bytes)?);
        let volumes = (0..volumes).map(|_| decode_volume(bytes)).collect::<Option<_>>()?;
        let pages = <[PageEntry]>::ref_from_bytes(bytes.get(16 * voids as usize..)?).ok()?.to_vec();
        let is_sound = pages.iter().all(|page| page.cell < 1 << 38);
        is_sound.then_some(Self { position, extents, next_volume, volumes, pages })
    }
}

fn decode_volume(bytes: &mut &[u8]) -> Option<VolumeEntry> {
    let ([id, writer], [sectors, mark], number) =
        (take::<[[u8; 16]; 2]>(bytes)?, take::<[U64; 2]>(bytes)?, take::<U32>(bytes)?);
    let [protection, has_writer, may_lack_writes, ..] = take::<[u8; 12]>(bytes)?;
    let sectors = Some(sectors.get()).filter(|sectors| (1..=MAX_SECTORS).contains(sectors))?;
    let spec =
        VolumeSpec { id: VolumeId::from_bytes(id), sectors, protection: Protection::from_code(protection)? };
    Some(VolumeEntry {
        writer: (has_writer != 0).then(|| WriterId::from_bytes(writer)),
        mark: FlushMark(mark.get()),
        may_lack_writes: may_lack_writes != 0,
        ..VolumeEntry::blank(number.get(), spec)
    })
}

/// What a set's sectors were, apart from the journal's changes.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Base {
    /// All were unwritten, or in a volume whose seals were not tracked, all had data.
    Blank,
    /// Its set sector is in this slot, and has this hash.
    Stored(u8, Hash),
    Lost,
}

#[derive(Clone, Copy)]
pub(super) struct Location {
    pub(super) extent: Option<u32>,
    pub(super) base: Base,
}

impl PageEntry {
    /// Whether a block is this page.
    pub(super) fn matches(&self, keys: &Keys, places: Places, block: &Block) -> bool {
        let (leaves, floors) = block[PAGE_MAP..].split_at(16 * places.page_sets());
        let mut hashes = std::array::from_fn(|entry| {
            leaves.as_chunks().0.get(entry).copied().map_or(Hash::EMPTY, Hash::from_bytes)
        });
        hashes[255] = keys.tree.hash_bytes(&[&block[..PAGE_MAP], floors].concat());
        keys.tree.digest_of(&hashes) == Hash::from_bytes(self.digest)
    }
}

/// The place of a set of a leaf page, if it was ever touched.
pub(super) fn place_in(page: &Block, entry: usize) -> Option<Location> {
    let extent = Some(u32::from_le_bytes(page[256..].as_chunks().0[entry]));
    let hash = Hash::from_bytes(page[PAGE_MAP..].as_chunks().0[entry]);
    Some(match page[64 + entry] {
        0 => return None,
        1 => Location { extent, base: Base::Blank },
        state @ (2 | 3) => Location { extent, base: Base::Stored(state - 2, hash) },
        state => Location { extent: extent.filter(|_| state == 4), base: Base::Lost },
    })
}

/// The seals in a set sector. On the `inline` layout they have no tags.
pub(super) fn seals_in(layout: Layout, block: &Block) -> Vec<Seal> {
    match layout {
        Layout::Plain => <[Seal]>::ref_from_bytes(&block[64..]).unwrap_or_default().into(),
        Layout::Inline => <[Untagged]>::ref_from_bytes(&block[64..])
            .unwrap_or_default()
            .iter()
            .map(|&it| it.into())
            .collect(),
    }
}

/// One sector of a write.
#[derive(Clone, Copy, FromBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub(super) struct Written {
    pub(super) seal: Seal,
    /// The start of the ciphertext, which tells whether the data reached the disk.
    pub(super) prefix: [u8; 8],
}

/// Each was durable before its change was made.
pub(super) enum Record<'a> {
    /// A write within one set. With no sectors, it only says where the set is.
    Write {
        volume: u32,
        first: u64,
        extent: u32,
        cell: u64,
        is_lost: bool,
        sectors: &'a [Written],
    },
    Deallocate {
        volume: u32,
        sectors: Range<u64>,
    },
    /// The sectors of an earlier write, one bit each, that the disk did not take. That is named by its block and index.
    Cancel {
        write: (u64, usize),
        sectors: u32,
    },
    Writer {
        volume: u32,
        writer: WriterId,
        keeps_loss: bool,
    },
}

pub(super) fn records(mut bytes: &[u8]) -> impl Iterator<Item = Record<'_>> {
    std::iter::from_fn(move || {
        let bytes = &mut bytes;
        Some(match take::<u8>(bytes)? {
            1 => {
                let ([count, is_lost], volume, first) =
                    (take::<[u8; 2]>(bytes)?, take::<U32>(bytes)?.get(), take::<U64>(bytes)?.get());
                let (extent, cell, sectors);
                (extent, cell) = (take::<U32>(bytes)?.get(), take::<U64>(bytes)?.get());
                (sectors, *bytes) =
                    <[Written]>::ref_from_prefix_with_elems(bytes, count.min(32).into()).ok()?;
                Record::Write { volume, first, extent, cell, is_lost: is_lost != 0, sectors }
            }
            2 => {
                let (volume, [start, end]) =
                    (take::<U32>(bytes)?.get(), take::<[U64; 2]>(bytes)?.map(U64::get));
                Record::Deallocate { volume, sectors: start..end }
            }
            3 => {
                let (index, position) = (take::<u8>(bytes)?, take::<U64>(bytes)?.get());
                Record::Cancel { write: (position, index.into()), sectors: take::<U32>(bytes)?.get() }
            }
            kind @ (4 | 5) => Record::Writer {
                volume: take::<U32>(bytes)?.get(),
                writer: WriterId::from_bytes(take(bytes)?),
                keeps_loss: kind == 5,
            },
            _ => return None,
        })
    })
    .fuse()
}
