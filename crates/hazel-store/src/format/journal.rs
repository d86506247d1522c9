//! Journal blocks and the records in them.
//!
//! Each block names its epoch, its position and the MAC of the block before it, under a MAC of its own. So
//! the MAC of one block, kept in the anchor, vouches for all that came before.

use std::ops::Range;

use hazel_core::{Layout, MAX_SECTORS, MAX_TRANSFER, SECTOR_SIZE, WriterId};
use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use super::geometry::{PageKey, Piece};
use super::set_sector::Entry;
use super::{Address, Block, Keys, Mac, VERSION, take};

/// The most bytes of records in a block.
pub(crate) const ROOM: usize = SECTOR_SIZE - size_of::<Head>();

/// A place between two journal blocks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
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

/// Each follows the completion of whatever it names on the disk.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Record<'a> {
    /// Sectors of one set have new blocks.
    Write {
        volume: u32,
        first: u64,
        entries: &'a [Entry],
        /// Whether the gatherer has only moved what they held.
        is_move: bool,
    },
    /// The set that starts at `first` is kept in place from now on, in zeroed blocks.
    Place { volume: u32, first: u64, start: u64 },
    /// Sectors of one leaf page are unwritten.
    Deallocate { volume: u32, sectors: Range<u64> },
    /// The volume has a new writer.
    Writer {
        volume: u32,
        writer: WriterId,
        /// Whether it is the same one under a new name, and still has lost writes to resend.
        keeps_loss: bool,
    },
    /// The volume is about to be changed, or has not been for a while.
    Activity { volume: u32, is_active: bool },
    /// The space for these blocks is reserved.
    Backed { blocks: Range<u64> },
}

const WRITE: u8 = 1;
const PLACE: u8 = 2;
const DEALLOCATE: u8 = 3;
const WRITER: u8 = 4;
const ACTIVITY: u8 = 5;
const BACKED: u8 = 6;

/// Starts every record. A write's entries and a writer's ID follow it.
#[derive(FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
struct Fields {
    kind: u8,
    flag: u8,
    volume: U32,
    numbers: [Address; 2],
}

impl<'a> Record<'a> {
    pub(crate) fn volume(&self) -> Option<u32> {
        match *self {
            Self::Write { volume, .. }
            | Self::Place { volume, .. }
            | Self::Deallocate { volume, .. }
            | Self::Writer { volume, .. }
            | Self::Activity { volume, .. } => Some(volume),
            Self::Backed { .. } => None,
        }
    }

    /// Whether it is a step in its volume's history, as a gateway sees that.
    pub(crate) fn is_tenants(&self) -> bool {
        !matches!(self, Self::Write { is_move: true, .. } | Self::Activity { .. } | Self::Backed { .. })
    }

    /// Adds it to the records of a block, if there is room.
    pub(crate) fn push_to(&self, records: &mut Vec<u8>) -> bool {
        let (kind, flag, numbers, rest): (_, _, _, &[u8]) = match self {
            Self::Write { first, entries, is_move, .. } => {
                (WRITE, *is_move, [*first, entries.len() as u64], entries.as_bytes())
            }
            Self::Place { first, start, .. } => (PLACE, false, [*first, *start], &[]),
            Self::Deallocate { sectors, .. } => (DEALLOCATE, false, [sectors.start, sectors.end], &[]),
            Self::Writer { writer, keeps_loss, .. } => (WRITER, *keeps_loss, [0; 2], &writer.to_bytes()),
            Self::Activity { is_active, .. } => (ACTIVITY, *is_active, [0; 2], &[]),
            Self::Backed { blocks } => (BACKED, false, [blocks.start, blocks.end - blocks.start], &[]),
        };
        let volume = self.volume().unwrap_or(0).into();
        let fields = Fields { kind, flag: flag.into(), volume, numbers: numbers.map(Address::new) };
        let fits = records.len() + size_of::<Fields>() + rest.len() <= ROOM;
        if fits {
            records.extend_from_slice(fields.as_bytes());
            records.extend_from_slice(rest);
        }
        fits
    }

    fn decode(layout: Layout, bytes: &mut &'a [u8]) -> Option<Self> {
        let Fields { kind, flag, volume, numbers } = take(bytes)?;
        let (flag, volume, [first, second]) =
            (flag != 0, volume.get(), numbers.map(|it| it.block().unwrap_or(0)));
        let piece = (first < MAX_SECTORS).then(|| Piece::starting_at(layout, volume, first, second));
        match kind {
            WRITE => {
                let count = piece?.within.len();
                let entries;
                (entries, *bytes) = <[Entry]>::ref_from_prefix_with_elems(bytes, count).ok()?;
                let is_sound = count as u64 == second && (1..=MAX_TRANSFER).contains(&count);
                is_sound.then_some(Self::Write { volume, first, entries, is_move: flag })
            }
            PLACE => (piece?.within.start == 0).then_some(Self::Place { volume, first, start: second }),
            DEALLOCATE => {
                let (sectors, page) = (first..second, PageKey::of(layout, volume, piece?.sectors().start));
                (first < second && page.clip(&sectors) == sectors)
                    .then_some(Self::Deallocate { volume, sectors })
            }
            WRITER => {
                Some(Self::Writer { volume, writer: WriterId::from_bytes(take(bytes)?), keeps_loss: flag })
            }
            ACTIVITY => Some(Self::Activity { volume, is_active: flag }),
            BACKED => Some(Self::Backed { blocks: first..first + second }),
            _ => None,
        }
    }
}

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
struct Head {
    /// Covers the rest of the head and the records, but not the padding: small groups stay cheap.
    mac: Mac,
    previous: Mac,
    epoch: U64,
    position: U64,
    version: U32,
    len: U16,
    reserved: [u8; 2],
}

/// Fills `block`, which is to be chained on at `at`, and returns the point after it.
pub(crate) fn seal(keys: &Keys, epoch: u64, at: Point, records: &[u8], block: &mut [u8]) -> Point {
    let head = Head {
        mac: Mac::default(),
        previous: at.chain,
        epoch: epoch.into(),
        position: at.position.into(),
        version: VERSION.into(),
        len: u16::try_from(records.len()).expect("they fit a block").into(),
        reserved: [0; _],
    };
    let (covered, padding) = block.split_at_mut(size_of::<Head>() + records.len());
    covered[..size_of::<Head>()].copy_from_slice(head.as_bytes());
    covered[size_of::<Head>()..].copy_from_slice(records);
    // The buffer may have held plaintext.
    padding.fill(0);
    Point { position: at.position + 1, chain: keys.journal.sign(covered) }
}

/// A journal block that this store wrote, at some time.
#[derive(Clone, Debug)]
pub(crate) struct AuthenticBlock {
    pub(crate) epoch: u64,
    pub(crate) before: Point,
    pub(crate) after: Point,
    pub(crate) bytes: Vec<u8>,
}

impl AuthenticBlock {
    pub(crate) fn check(key: &super::MacKey, block: &Block) -> Option<Self> {
        let (head, _) = Head::ref_from_prefix(block).ok()?;
        let covered =
            block.get(..size_of::<Head>() + usize::from(head.len.get())).filter(|it| key.verify(it))?;
        let position = head.position.get();
        Some(Self {
            epoch: head.epoch.get(),
            before: Point { position, chain: head.previous },
            after: Point { position: position.checked_add(1)?, chain: head.mac },
            bytes: covered[size_of::<Head>()..].to_vec(),
        })
    }

    pub(crate) fn records(&self, layout: Layout) -> impl Iterator<Item = Record<'_>> {
        let mut rest = &self.bytes[..];
        std::iter::from_fn(move || Record::decode(layout, &mut rest)).fuse()
    }
}

#[cfg(test)]
mod tests {
    use hazel_core::{Key, Seal};
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn records_come_back_as_they_were_unless_a_bit_has_changed(
            (volume, flag, bit) in (any::<u32>(), any::<bool>(), 0..200 * 8usize),
            (set, count) in (0..MAX_SECTORS / 96, 1..=MAX_TRANSFER),
        ) {
            let (keys, first, entries) = (Keys::derive(&Key::from_bytes(&[1; 32])), 96 * set, [Entry::of(Seal::LOST, b"x"); 32]);
            let records = [
                Record::Write { volume, first, entries: &entries[..count], is_move: flag },
                Record::Place { volume, first, start: set + 1 },
                Record::Deallocate { volume, sectors: first..first + 96 },
                Record::Writer { volume, writer: WriterId::from_bytes([3; 16]), keeps_loss: flag },
                Record::Activity { volume, is_active: flag },
                Record::Backed { blocks: set..set + 9 },
            ];
            let (mut bytes, mut block) = (Vec::new(), [1; SECTOR_SIZE]);
            prop_assert!(records.iter().all(|record| record.push_to(&mut bytes)));
            let after = seal(&keys, 7, Point::default(), &bytes, &mut block);
            let found = AuthenticBlock::check(&keys.journal, &block).unwrap();
            prop_assert_eq!((found.after, found.records(Layout::Plain).collect::<Vec<_>>()), (after, records.to_vec()));
            block[bit / 8] ^= 1 << (bit % 8);
            prop_assert!(AuthenticBlock::check(&keys.journal, &block).is_none());
        }
    }
}
