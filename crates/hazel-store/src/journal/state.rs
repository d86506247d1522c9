//! The journal's bookkeeping, with no I/O and no waiting.
//!
//! ```text
//! start               anchored                               next
//!   | only on the disk   | kept: written | kept: being written |
//! ```

use std::collections::VecDeque;

use crate::format::Mac;
use crate::format::geometry::Geometry;
use crate::format::journal::{AuthenticBlock, Point, ROOM, Record};

/// The most blocks in one journal write.
const BATCH_BLOCKS: usize = 16;
/// What the records of the largest group of writes may need.
pub(super) const BLOCKS_PER_ADMISSION: u64 = 3;

/// A block that is not anchored yet.
struct Kept {
    records: Vec<u8>,
    /// How many bytes of them the disk has been given, and the MAC that the block had then.
    written: usize,
    mac: Mac,
}

/// The end of a record: the position of its block, and its offset there.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Ticket(pub(crate) u64, usize);

/// What a stopped store had acknowledged since it last anchored. Opening it again with this keeps all of that, so a
/// write that the disk dropped fails its reads and does not quietly go back to its old value.
#[derive(Clone, Debug)]
pub struct Acknowledged {
    pub(crate) epoch: u64,
    pub(crate) blocks: Vec<AuthenticBlock>,
}

pub(super) struct State {
    geometry: Geometry,
    pub(super) epoch: u64,
    /// Blocks before this are free.
    start: u64,
    anchored: Point,
    kept: VecDeque<Kept>,
    /// Where the newest checkpoint has frozen it, and the point there once that is anchored.
    frozen: (u64, Option<Point>),
    /// Whether the last of them still takes records.
    is_open: bool,
    /// All records up to here have been written.
    written: Ticket,
    pub(super) is_writing: bool,
    /// Blocks promised to changes in flight.
    pub(super) reserved: u64,
    pub(super) pending_bytes: isize,
    pending_budget: isize,
}

impl State {
    pub(super) fn new(geometry: Geometry, epoch: u64, at: Point, pending_budget: usize) -> Self {
        Self {
            geometry,
            epoch,
            start: at.position,
            anchored: at,
            kept: VecDeque::new(),
            frozen: (at.position, Some(at)),
            is_open: false,
            written: Ticket(at.position, 0),
            is_writing: false,
            reserved: 0,
            pending_bytes: 0,
            pending_budget: isize::try_from(pending_budget).unwrap_or(isize::MAX).max(2),
        }
    }

    /// Goes on in a new epoch, with a new chain from the same position.
    pub(super) fn restart(&mut self, epoch: u64, at: Point) {
        (self.epoch, self.anchored) = (epoch, at);
    }

    pub(super) fn next(&self) -> u64 {
        self.anchored.position + self.kept.len() as u64
    }

    pub(super) fn is_anchored(&self) -> bool {
        self.kept.is_empty()
    }

    /// Deallocations only get what writes can spare, so that a large one stalls nobody else.
    pub(super) fn has_room(&self, is_deallocation: bool) -> bool {
        self.next() - self.start + self.reserved + BLOCKS_PER_ADMISSION <= self.geometry.journal_blocks()
            && self.pending_bytes < self.pending_budget
            && !(is_deallocation && self.is_half_full())
    }

    pub(super) fn is_half_full(&self) -> bool {
        self.next() - self.start >= self.geometry.journal_blocks() / 2
            || self.pending_bytes >= self.pending_budget / 2
    }

    pub(super) fn free_until(&mut self, position: u64) {
        self.start = position;
    }

    /// The caller holds a reservation, so there is room.
    pub(super) fn append(&mut self, record: &Record<'_>) -> Ticket {
        if !(self.is_open && self.kept.back_mut().is_some_and(|last| record.push_to(&mut last.records))) {
            assert!(
                self.next() - self.start < self.geometry.journal_blocks(),
                "the journal would overwrite itself"
            );
            let mut records = Vec::with_capacity(ROOM);
            assert!(record.push_to(&mut records), "any record fits an empty block");
            self.kept.push_back(Kept { records, written: 0, mac: Mac::default() });
            self.is_open = true;
        }
        self.end()
    }

    /// The ticket of the last record.
    pub(super) fn end(&self) -> Ticket {
        self.kept.back().map_or(self.written, |last| Ticket(self.next() - 1, last.records.len()))
    }

    /// Lets no more records join the last block. A block that may be anchored is never written again, so cannot tear.
    pub(super) fn close(&mut self) {
        self.is_open = false;
    }

    pub(super) fn is_written(&self, ticket: Ticket) -> bool {
        ticket <= self.written
    }

    fn index(&self, position: u64) -> usize {
        usize::try_from(position.saturating_sub(self.anchored.position)).unwrap_or(usize::MAX)
    }

    /// The point before the block at `position`. The blocks before must be written, and that one not anchored.
    pub(super) fn point_at(&self, position: u64) -> Point {
        let before = self.index(position).checked_sub(1);
        before.map_or(self.anchored, |before| Point { position, chain: self.kept[before].mac })
    }

    /// The records of the next blocks that have any to write, and where those start.
    pub(super) fn batch(&self) -> (Point, Vec<Vec<u8>>) {
        let last = self.index(self.written.0);
        let first = last + usize::from(self.kept[last].written == self.kept[last].records.len());
        let at = self.point_at(self.anchored.position + first as u64);
        let blocks = self.kept.range(first..).zip(self.geometry.journal_run(at.position)).take(BATCH_BLOCKS);
        (at, blocks.map(|(block, _)| block.records.clone()).collect())
    }

    /// Notes that the block before `after` was written with `len` bytes of records.
    pub(super) fn wrote(&mut self, after: Point, len: usize) {
        let index = self.index(after.position - 1);
        (self.kept[index].written, self.kept[index].mac) = (len, after.chain);
        self.written = Ticket(after.position - 1, len);
    }

    pub(super) fn freeze(&mut self) {
        self.frozen = (self.next(), None);
    }

    /// The blocks before it must be written.
    pub(super) fn frozen_point(&self) -> Point {
        self.frozen.1.unwrap_or_else(|| self.point_at(self.frozen.0))
    }

    pub(super) fn anchor(&mut self, at: Point) {
        if self.frozen.0 <= at.position {
            self.frozen.1 = Some(self.frozen_point());
        }
        self.kept.drain(..self.index(at.position));
        self.anchored = at;
    }

    pub(super) fn acknowledged(&self) -> Acknowledged {
        let block = |(position, kept): (u64, &Kept)| AuthenticBlock {
            epoch: self.epoch,
            before: self.point_at(position),
            after: self.point_at(position + 1),
            bytes: kept.records[..kept.written].to_vec(),
        };
        let written = (self.anchored.position..).zip(&self.kept).take_while(|(_, kept)| kept.written > 0);
        Acknowledged { epoch: self.epoch, blocks: written.map(block).collect() }
    }
}
