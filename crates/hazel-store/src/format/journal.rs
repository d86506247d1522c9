//! Journal blocks and the records in them.
//!
//! Each block names its epoch, its position and the MAC of the block before it, under a MAC of its own. So
//! the MAC of one block, kept in the anchor, vouches for all that came before.

use std::ops::Range;

use hazel_core::{Layout, MAX_SECTORS, MAX_TRANSFER, SECTOR_SIZE, Seal, WriterId};
use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use super::geometry::{Cell, Extent, Piece};
use super::{Keys, Mac, VERSION};

/// A place between two journal blocks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Point {
    /// Counts blocks since the disk was formatted.
    pub(crate) position: u64,
    /// The MAC that the next block must name.
    pub(crate) chain: Mac,
}

impl Point {
    /// Where the chain of a new epoch starts.
    pub(crate) fn restart(keys: &Keys, epoch: u64, root: Mac, position: u64) -> Self {
        Self { position, chain: keys.restart.mac(&[&epoch.to_le_bytes()[..], &root].concat()) }
    }
}

/// Names a record by its block and its place there.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct RecordId {
    pub(crate) position: u64,
    pub(crate) index: u8,
}

/// So that one bit for each record of a block fits a `u128`.
const MAX_RECORDS: u8 = 128;

/// One sector of a write.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub(crate) struct WriteEntry {
    pub(crate) seal: Seal,
    /// The start of the ciphertext, which tells recovery whether the data reached the disk.
    pub(crate) prefix: [u8; 8],
}

impl WriteEntry {
    pub(crate) fn matches(&self, sector: &[u8]) -> bool {
        sector.starts_with(&self.prefix)
    }
}

/// Where a set is. Every write repeats it, so no write depends on an earlier record.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Placement {
    pub(crate) extent: Extent,
    /// The cell of the set's leaf page.
    pub(crate) cell: Cell,
    /// Whether the set's other sectors are lost, rather than unwritten, if this placement is new.
    pub(crate) lost: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Record<'a> {
    /// A write within one set. With no entries, it only records the placement.
    Write {
        volume: u32,
        first: u64,
        placement: Placement,
        entries: &'a [WriteEntry],
    },
    Deallocate {
        volume: u32,
        sectors: Range<u64>,
    },
    /// The sectors of an earlier write, one bit each, that the disk did not take.
    Cancel {
        write: RecordId,
        sectors: u32,
    },
    /// The volume has a new writer.
    Writer {
        volume: u32,
        writer: WriterId,
        /// Whether it is the same one under a new name, and still has lost writes to resend.
        keeps_loss: bool,
    },
}

const WRITE: u8 = 1;
const DEALLOCATE: u8 = 2;
const CANCEL: u8 = 3;
const WRITER: u8 = 4;
const RENAMED_WRITER: u8 = 5;

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
struct WriteHead {
    count: u8,
    lost: u8,
    volume: U32,
    first: U64,
    extent: U32,
    cell: U64,
}

impl<'a> Record<'a> {
    pub(crate) fn volume(&self) -> Option<u32> {
        match *self {
            Self::Write { volume, .. } | Self::Deallocate { volume, .. } | Self::Writer { volume, .. } => {
                Some(volume)
            }
            Self::Cancel { .. } => None,
        }
    }

    /// Hands the encoded record to `put`, in parts.
    fn encode(&self, mut put: impl FnMut(&[&[u8]]) -> Option<()>) -> Option<()> {
        match *self {
            Self::Write { volume, first, placement, entries } => {
                let head = WriteHead {
                    count: u8::try_from(entries.len()).ok()?,
                    lost: placement.lost.into(),
                    volume: volume.into(),
                    first: first.into(),
                    extent: placement.extent.0.into(),
                    cell: placement.cell.number().into(),
                };
                put(&[&[WRITE], head.as_bytes(), entries.as_bytes()])
            }
            Self::Deallocate { volume, sectors: Range { start, end } } => {
                put(&[&[DEALLOCATE], &volume.to_le_bytes(), &start.to_le_bytes(), &end.to_le_bytes()])
            }
            Self::Cancel { write, sectors } => {
                put(&[&[CANCEL, write.index], &write.position.to_le_bytes(), &sectors.to_le_bytes()])
            }
            Self::Writer { volume, writer, keeps_loss } => {
                let kind = if keeps_loss { RENAMED_WRITER } else { WRITER };
                put(&[&[kind], &volume.to_le_bytes(), &writer.to_bytes()])
            }
        }
    }

    fn decode(layout: Layout, bytes: &mut &'a [u8]) -> Option<Self> {
        match take::<u8>(bytes)? {
            WRITE => Self::decode_write(layout, bytes),
            DEALLOCATE => {
                let volume = take::<U32>(bytes)?.get();
                let [start, end] = take::<[U64; 2]>(bytes)?.map(U64::get);
                (start < end && end <= MAX_SECTORS)
                    .then_some(Self::Deallocate { volume, sectors: start..end })
            }
            CANCEL => {
                let write = RecordId { index: take(bytes)?, position: take::<U64>(bytes)?.get() };
                Some(Self::Cancel { write, sectors: take::<U32>(bytes)?.get() })
            }
            kind @ (WRITER | RENAMED_WRITER) => {
                let volume = take::<U32>(bytes)?.get();
                Some(Self::Writer {
                    volume,
                    writer: WriterId::from_bytes(take(bytes)?),
                    keeps_loss: kind == RENAMED_WRITER,
                })
            }
            _ => None,
        }
    }

    fn decode_write(layout: Layout, bytes: &mut &'a [u8]) -> Option<Self> {
        let head: WriteHead = take(bytes)?;
        let (volume, first, count) = (head.volume.get(), head.first.get(), usize::from(head.count));
        let in_one_set = || Piece::starting_at(layout, volume, first, count as u64).within.len() == count;
        if count > MAX_TRANSFER || first >= MAX_SECTORS || !in_one_set() {
            return None;
        }
        let entries;
        (entries, *bytes) = <[WriteEntry]>::ref_from_prefix_with_elems(bytes, count).ok()?;
        let cell = Cell::new(head.cell.get())?;
        let placement = Placement { extent: Extent(head.extent.get()), cell, lost: head.lost != 0 };
        Some(Self::Write { volume, first, placement, entries })
    }
}

fn take<T: FromBytes>(bytes: &mut &[u8]) -> Option<T> {
    let value;
    (value, *bytes) = T::read_from_prefix(bytes).ok()?;
    Some(value)
}

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub(crate) struct Block {
    /// Covers the rest of the header and the records, but not the padding: small groups stay cheap.
    mac: Mac,
    previous: Mac,
    epoch: U64,
    position: U64,
    version: U32,
    len: U16,
    count: u8,
    reserved: u8,
    records: [u8; SECTOR_SIZE - BLOCK_HEADER],
}

const BLOCK_HEADER: usize = 56;

impl Block {
    /// Adds a record to a block that started as zeroes, and returns its index, if there is room.
    pub(crate) fn push(&mut self, record: &Record<'_>) -> Option<u8> {
        let index = Some(self.count).filter(|&count| count < MAX_RECORDS)?;
        record.encode(|parts| {
            let start = usize::from(self.len.get());
            let end = start + parts.iter().map(|part| part.len()).sum::<usize>();
            let mut room = self.records.get_mut(start..end)?;
            for part in parts {
                room.split_off_mut(..part.len())?.copy_from_slice(part);
            }
            self.len.set(u16::try_from(end).ok()?);
            Some(())
        })?;
        self.count += 1;
        Some(index)
    }

    /// Chains the block on at `at`, and returns the point after it.
    pub(crate) fn seal(&mut self, keys: &Keys, epoch: u64, at: Point) -> Point {
        self.previous = at.chain;
        self.epoch.set(epoch);
        self.position.set(at.position);
        self.version.set(VERSION);
        let covered = BLOCK_HEADER + usize::from(self.len.get());
        Point { position: at.position + 1, chain: keys.journal.sign(&mut self.as_mut_bytes()[..covered]) }
    }
}

/// A journal block that this store wrote, at some time.
#[derive(Debug)]
pub(crate) struct AuthenticBlock {
    pub(crate) epoch: u64,
    pub(crate) before: Point,
    pub(crate) after: Point,
    layout: Layout,
    /// Known to parse.
    records: Vec<u8>,
}

impl AuthenticBlock {
    pub(crate) fn check(keys: &Keys, layout: Layout, bytes: &[u8; SECTOR_SIZE]) -> Option<Self> {
        let block: &Block = zerocopy::transmute_ref!(bytes);
        let covered = bytes.get(..BLOCK_HEADER + usize::from(block.len.get()))?;
        if !keys.journal.verify(covered) || block.version != VERSION || block.count > MAX_RECORDS {
            return None;
        }
        let position = block.position.get();
        let checked = Self {
            epoch: block.epoch.get(),
            before: Point { position, chain: block.previous },
            after: Point { position: position.checked_add(1)?, chain: block.mac },
            layout,
            records: covered[BLOCK_HEADER..].to_vec(),
        };
        (checked.records().count() == usize::from(block.count)).then_some(checked)
    }

    pub(crate) fn records(&self) -> impl Iterator<Item = (RecordId, Record<'_>)> {
        let (mut rest, position) = (&self.records[..], self.before.position);
        (0..MAX_RECORDS).map_while(move |index| {
            Some((RecordId { position, index }, Record::decode(self.layout, &mut rest)?))
        })
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use zerocopy::FromZeros;

    use super::*;
    use crate::format::test_keys;

    const START: Point = Point { position: 9, chain: [3; 16] };

    fn record<'a>(kind: u8, number: u32, entries: &'a [WriteEntry]) -> Record<'a> {
        let (volume, wide) = (number / 3, u64::from(number));
        match kind {
            WRITE => {
                let placement = Placement {
                    extent: Extent(number),
                    cell: Cell::new(wide).unwrap(),
                    lost: number % 2 == 1,
                };
                Record::Write {
                    volume,
                    first: wide / 144 * 144,
                    placement,
                    entries: &entries[..number as usize % 33],
                }
            }
            DEALLOCATE => Record::Deallocate { volume, sectors: wide..2 * wide + 1 },
            CANCEL => Record::Cancel { write: RecordId { position: wide, index: kind }, sectors: number },
            _ => Record::Writer {
                volume,
                writer: WriterId::from_bytes([kind; 16]),
                keeps_loss: number % 2 == 1,
            },
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_block_gives_back_the_records_that_fitted_unless_a_bit_changed(
            wanted in prop::collection::vec((1..=4u8, any::<u32>()), 1..200),
            flipped: prop::sample::Index,
        ) {
            let (keys, entries) = (test_keys(), [WriteEntry { seal: Seal::LOST, prefix: [6; 8] }; 32]);
            let mut block = Block::new_zeroed();
            let records = wanted.into_iter().map(|(kind, number)| record(kind, number, &entries));
            let fitted: Vec<_> = records.filter(|record| block.push(record).is_some()).collect();
            let after = block.seal(&keys, 4, START);
            let bit = flipped.index((BLOCK_HEADER + usize::from(block.len.get())) * 8);

            let mut bytes: [u8; SECTOR_SIZE] = zerocopy::transmute!(block);
            let read = AuthenticBlock::check(&keys, Layout::Plain, &bytes).unwrap();
            prop_assert_eq!((read.epoch, read.before, read.after), (4, START, after));
            prop_assert_eq!(read.records().map(|(_, record)| record).collect::<Vec<_>>(), fitted);
            bytes[bit / 8] ^= 1 << (bit % 8);
            prop_assert!(AuthenticBlock::check(&keys, Layout::Plain, &bytes).is_none());
        }

        #[test]
        fn whatever_parses_as_a_write_lies_in_one_set(kind in 0..6u8, count in 0..40u8, first in 0..1000u64, fill: u8) {
            let mut bytes = [fill; 1500];
            (bytes[0], bytes[1]) = (kind, count);
            bytes[7..15].copy_from_slice(&first.to_le_bytes());
            bytes[23..27].fill(0);
            for layout in Layout::ALL {
                if let Some(Record::Write { first, entries, .. }) = Record::decode(layout, &mut &bytes[..]) {
                    let set = layout.set_sectors() as u64;
                    prop_assert!(first % set + entries.len() as u64 <= set && entries.len() <= MAX_TRANSFER);
                }
            }
        }
    }
}
