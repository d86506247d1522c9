//! A set sector: the seal and the address of each of 96 consecutive sectors of a volume.
//!
//! On the `inline` layout it has 224, since their tags and checksums lie beside their data.

use hazel_core::{Layout, Seal, Untagged};
use zerocopy::little_endian::U32;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use super::geometry::SetKey;
use super::{Address, Block, Heading};

pub(crate) const MAGIC: [u8; 8] = *b"HazelSet";
const HAS_CHECKSUM: u8 = 1;
/// The snapshot that the heading names has the same block.
const IS_INHERITED: u8 = 2;

/// What the store knows of one sector.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub(crate) struct Entry {
    pub(crate) seal: Seal,
    pub(crate) address: Address,
    flags: u8,
    checksum: U32,
}

/// Lets a server, which has no key, tell a sector from one that is torn or misread.
#[inline]
pub(crate) fn checksum(seal: &Seal, data: &[u8]) -> u32 {
    crc_fast::crc32_iscsi(data) ^ crc_fast::crc32_iscsi(seal.as_bytes())
}

impl Entry {
    pub(crate) const UNWRITTEN: Self = Self::unchecked(Seal::UNWRITTEN, Address::NONE);
    pub(crate) const LOST: Self = Self::unchecked(Seal::LOST, Address::NONE);

    /// For data that has no block yet.
    #[inline]
    pub(crate) fn of(seal: Seal, data: &[u8]) -> Self {
        Self { seal, address: Address::NONE, flags: HAS_CHECKSUM, checksum: checksum(&seal, data).into() }
    }

    /// For data that the store has not seen.
    pub(crate) const fn unchecked(seal: Seal, address: Address) -> Self {
        Self { seal, address, flags: 0, checksum: U32::ZERO }
    }

    /// In a set sector of the `inline` layout it is zero, and the true one is in the sector's metadata.
    pub(crate) fn checksum(&self) -> Option<u32> {
        (self.flags & HAS_CHECKSUM != 0).then(|| self.checksum.get())
    }

    /// The block that a read has to fetch.
    #[inline]
    pub(crate) fn data_block(&self) -> Option<u64> {
        self.address.block().filter(|_| self.seal.has_data())
    }

    pub(crate) fn is_inherited(&self) -> bool {
        self.flags & IS_INHERITED != 0
    }

    pub(crate) fn without_inheritance(self) -> Self {
        Self { flags: self.flags & !IS_INHERITED, ..self }
    }

    pub(crate) fn is_unwritten(&self) -> bool {
        self.seal == Seal::UNWRITTEN && self.address == Address::NONE
    }
}

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
struct PlainRow {
    entry: Entry,
    reserved: [u8; 4],
}

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
struct InlineRow {
    version: Untagged,
    address: Address,
    flags: u8,
}

type PlainRows = [PlainRow; Layout::Plain.set_sectors()];
type InlineRows = [InlineRow; Layout::Inline.set_sectors()];

/// Its leaf covers every byte, so it needs no parser.
#[derive(Clone, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub(crate) struct SetSector {
    pub(crate) heading: Heading,
    rows: [u8; size_of::<PlainRows>()],
}

impl SetSector {
    /// One whose entries are all `fill`.
    pub(crate) fn new(set: SetKey, fill: Entry) -> Box<Self> {
        let mut sector =
            Box::new(Self { heading: Heading::new(MAGIC, set.page.volume, set.number()), rows: [0; _] });
        set.whole().within.for_each(|index| sector.set(set.page.layout, index, fill));
        sector
    }

    pub(crate) fn view(block: &Block) -> &Self {
        zerocopy::transmute_ref!(block)
    }

    pub(crate) fn as_block(&self) -> &Block {
        zerocopy::transmute_ref!(self)
    }

    /// A tag that is not kept here reads as zeroes.
    #[inline]
    pub(crate) fn get(&self, layout: Layout, index: usize) -> Entry {
        if layout == Layout::Plain {
            let rows: &PlainRows = zerocopy::transmute_ref!(&self.rows);
            return rows[index].entry;
        }
        let rows: &InlineRows = zerocopy::transmute_ref!(&self.rows);
        let InlineRow { version, address, flags } = rows[index];
        Entry { seal: version.into(), address, flags, checksum: U32::ZERO }
    }

    #[inline]
    pub(crate) fn set(&mut self, layout: Layout, index: usize, entry: Entry) {
        if layout == Layout::Plain {
            let rows: &mut PlainRows = zerocopy::transmute_mut!(&mut self.rows);
            rows[index].entry = entry;
        } else {
            let rows: &mut InlineRows = zerocopy::transmute_mut!(&mut self.rows);
            rows[index] =
                InlineRow { version: entry.seal.untagged(), address: entry.address, flags: entry.flags };
        }
    }

    /// Flags those of its entries with a block that pass the test, and no others.
    pub(crate) fn mark_inherited(&mut self, layout: Layout, test: impl Fn(usize, Address) -> bool) {
        for index in 0..layout.set_sectors() {
            let entry = self.get(layout, index);
            let flag =
                if entry.address != Address::NONE && test(index, entry.address) { IS_INHERITED } else { 0 };
            self.set(layout, index, Entry { flags: entry.without_inheritance().flags | flag, ..entry });
        }
    }

    pub(crate) fn entries(&self, layout: Layout) -> impl Iterator<Item = Entry> {
        (0..layout.set_sectors()).map(move |index| self.get(layout, index))
    }
}
