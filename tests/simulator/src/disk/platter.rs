//! What a disk holds: for each block, what is durable and what a power cut may still take away.

use std::collections::BTreeMap;
use std::ops::Range;
use std::rc::Rc;

use hazel_core::{SECTOR_SIZE, Seal};

use crate::checker::Role;
use crate::random::Random;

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
    /// Whether both are one sealed sector, whatever their stamps.
    pub(super) fn is_restamped(&self, other: &[u8]) -> bool {
        const SEALED: usize = SECTOR_SIZE + size_of::<Seal>();
        matches!(self, Self::Data(bytes) if bytes.len() > SECTOR_SIZE && bytes.get(..SEALED) == other.get(..SEALED))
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

    /// Leaves each block with any one of its versions. Returns the roles of those that lost their newest.
    pub(super) fn lose_cache(&mut self, random: &Random) -> Vec<Option<Role>> {
        let (mut lost, kept_percent) = (Vec::new(), random.pick(&[0, 20, 50, 90]));
        for at in self.dirty.drain(..) {
            let block = self.blocks.entry(at).or_default();
            let count = block.cached.len();
            if count > 0 && random.within(0..100) >= kept_percent {
                let newest = block.current().clone();
                block.cached.truncate(random.index(count));
                // Losing only a refresh excuses nothing.
                if !matches!(newest, Bytes::Data(newest) if block.current().is_restamped(&newest)) {
                    lost.push(block.role);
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
