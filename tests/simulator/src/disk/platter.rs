//! What a disk holds: for each block, what is durable and what a power cut may still take away.

use std::collections::BTreeMap;
use std::ops::Range;
use std::rc::Rc;

use hazel_core::{SECTOR_SIZE, Seal};
use hazel_store::Metadata;

use crate::checker::Role;
use crate::executor::Sim;
use crate::random::Random;
use crate::totals::Event;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) enum Bytes {
    /// Zeroes that take no space.
    #[default]
    Hole,
    /// A block, and then its metadata if it was written with any.
    Data(Rc<[u8]>),
    Unreadable,
}

impl Bytes {
    /// Returns whether it can be read.
    pub(super) fn copy_to(&self, data: &mut [u8], metadata: Option<&mut Metadata>) -> bool {
        let (bytes, rest) = match self {
            Self::Hole => (&[0; SECTOR_SIZE][..], &[][..]),
            Self::Data(bytes) => bytes.split_at(SECTOR_SIZE),
            Self::Unreadable => return false,
        };
        data.copy_from_slice(bytes);
        metadata.into_iter().for_each(|metadata| *metadata = rest.try_into().unwrap_or([0; _]));
        true
    }

    /// Takes each 512 bytes from this or from `newer`.
    fn torn(&self, newer: &Self, random: &Random) -> Option<Self> {
        let (mut bytes, mut new) = ([0; SECTOR_SIZE], [0; SECTOR_SIZE]);
        (self.copy_to(&mut bytes, None) && newer.copy_to(&mut new, None)).then_some(())?;
        let parts = bytes.chunks_mut(512).zip(new.chunks(512)).filter(|_| random.one_in(2));
        parts.for_each(|(old, new)| old.copy_from_slice(new));
        Some(Self::Data(bytes.into()))
    }

    /// Whether both are one sealed sector, whatever their stamps.
    pub(super) fn is_restamped(&self, other: &[u8]) -> bool {
        const SEALED: usize = SECTOR_SIZE + size_of::<Seal>();
        matches!(self, Self::Data(bytes) if bytes.iter().take(SEALED).eq(other.iter().take(SEALED)))
    }
}

#[derive(Clone, Default)]
pub(super) struct Version {
    pub(super) bytes: Bytes,
    /// What the adversary replaced, if this is its work.
    pub(super) genuine: Option<Bytes>,
}

#[derive(Default)]
pub(super) struct Block {
    pub(super) role: Option<Role>,
    pub(super) durable: Version,
    /// Completed changes, oldest first, each with the tick of its completion.
    pub(super) cached: Vec<(u64, Bytes)>,
    /// All that was ever written here, for the adversary to replay.
    pub(super) history: Vec<Bytes>,
    pub(super) failed_reads: u8,
}

impl Block {
    pub(super) fn current(&self) -> &Bytes {
        self.cached.last().map_or(&self.durable.bytes, |(_, bytes)| bytes)
    }

    /// Makes the oldest `count` cached changes durable.
    pub(super) fn persist(&mut self, count: usize) {
        if let Some((_, bytes)) = self.cached.drain(..count).next_back() {
            self.durable = Version { bytes, genuine: None };
        }
    }
}

#[derive(Default)]
pub(super) struct Platter {
    pub(super) blocks: BTreeMap<u64, Block>,
    /// The blocks that may have cached changes.
    dirty: Vec<u64>,
    pub(super) length: u64,
    durable_length: u64,
    /// Where the adversary has cut it off, until the rest is put back.
    pub(super) truncated: Option<u64>,
    /// Each with the tick at which it was made.
    reservations: Vec<(u64, Range<u64>)>,
    /// Changes that completed before this tick are durable.
    flushed: u64,
}

impl Platter {
    pub(super) fn new(length: u64) -> Self {
        Self { length, durable_length: length, ..Self::default() }
    }

    pub(super) fn resize(&mut self, length: u64) {
        (self.length, self.durable_length) = (length, length);
    }

    pub(super) fn change(&mut self, at: u64, bytes: Bytes, now: u64) -> &mut Block {
        let block = self.blocks.entry(at).or_default();
        if block.cached.is_empty() {
            self.dirty.push(at);
        }
        block.cached.push((now, bytes));
        block
    }

    /// The blocks of a range that are not holes.
    pub(super) fn occupied(&self, range: Range<u64>) -> Vec<u64> {
        self.blocks.range(range).filter(|(_, it)| *it.current() != Bytes::Hole).map(|(at, _)| *at).collect()
    }

    pub(super) fn reserve(&mut self, blocks: Range<u64>, now: u64) {
        self.reservations.push((now, blocks));
    }

    /// Gives up the reservations of these blocks.
    pub(super) fn release(&mut self, blocks: &Range<u64>) {
        let rest = |(made, held): (u64, Range<u64>)| {
            [(made, held.start..held.end.min(blocks.start)), (made, held.start.max(blocks.end)..held.end)]
        };
        self.reservations =
            self.reservations.drain(..).flat_map(rest).filter(|(_, it)| !it.is_empty()).collect();
    }

    pub(super) fn has_space(&self, at: u64) -> bool {
        self.reservations.iter().any(|(_, blocks)| blocks.contains(&at))
            || self.blocks.get(&at).is_some_and(|block| *block.current() != Bytes::Hole)
    }

    /// Completes a flush that began at the tick `began`, when the disk was `length` long.
    pub(super) fn flush(&mut self, began: u64, length: u64) {
        self.dirty.retain(|at| {
            let block = self.blocks.entry(*at).or_default();
            block.persist(block.cached.partition_point(|(completed, _)| *completed < began));
            !block.cached.is_empty()
        });
        self.flushed = self.flushed.max(began);
        self.durable_length = self.durable_length.max(length);
    }

    /// Leaves each block with any one of its versions, or torn. Returns the roles of those that lost their newest.
    pub(super) fn lose_cache(
        &mut self,
        sim: &Sim,
        may_tear: impl Fn(Option<Role>) -> bool,
    ) -> Vec<Option<Role>> {
        let random = &sim.random;
        let (mut lost, kept_percent) = (Vec::new(), random.pick(&[0, 20, 50, 90]));
        for at in self.dirty.drain(..) {
            let block = self.blocks.entry(at).or_default();
            let count = block.cached.len();
            if count > 0 && random.within(0..100) >= kept_percent {
                let newest = block.current().clone();
                block.cached.truncate(random.index(count));
                lost.push(block.role);
                if may_tear(block.role)
                    && random.one_in(3)
                    && let Some(torn) = block.current().torn(&newest, random)
                {
                    sim.count(Event::BlockTorn);
                    block.cached.push((0, torn));
                }
            }
            block.persist(block.cached.len());
        }
        lost
    }

    /// Perhaps undoes the growth and the reservations that no flush covers.
    pub(super) fn lose_growth(&mut self, random: &Random) {
        self.reservations.retain(|(made, _)| *made < self.flushed || random.one_in(2));
        self.length = random.pick(&[self.durable_length, self.length]);
        self.durable_length = self.length;
        self.blocks.split_off(&self.length);
    }
}
