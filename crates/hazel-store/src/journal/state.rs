//! The journal's bookkeeping, with no I/O and no waiting.
//!
//! ```text
//! start         settled            durable           next
//!   | data written | data in flight   | being committed |
//! ```

use std::collections::{BTreeSet, VecDeque};

use hazel_buf::Buf;
use hazel_core::SECTOR_SIZE;
use zerocopy::{FromBytes, FromZeros};

use crate::format::geometry::Geometry;
use crate::format::journal::{Block, Point, Record, RecordId};
use crate::format::{Keys, Mac};

/// The most blocks in one journal write.
const BATCH_BLOCKS: usize = 16;
/// A change may need one block for its record and one to cancel it.
const BLOCKS_PER_CHANGE: u64 = 2;

/// Consecutive blocks that go to the disk in one write.
pub(super) struct Batch {
    buf: Buf,
    len: usize,
    room: usize,
}

impl Batch {
    fn blocks(&mut self) -> &mut [Block] {
        let bytes = &mut self.buf[..self.len * SECTOR_SIZE];
        <[Block]>::mut_from_bytes(bytes).unwrap_or_else(|_| unreachable!("a block is one unaligned sector"))
    }

    /// Chains the blocks on at `at`. Returns their bytes and the MAC of each.
    pub(super) fn seal(mut self, keys: &Keys, epoch: u64, mut at: Point) -> (Buf, Chains) {
        let mut chains = Chains { macs: Default::default(), len: self.len };
        for (block, chain) in self.blocks().iter_mut().zip(&mut chains.macs) {
            at = block.seal(keys, epoch, at);
            *chain = at.chain;
        }
        self.buf.truncate(self.len * SECTOR_SIZE);
        (self.buf, chains)
    }
}

pub(super) struct Chains {
    macs: [Mac; BATCH_BLOCKS],
    len: usize,
}

#[derive(Default)]
struct BlockProgress {
    /// One bit for each record whose change is not complete.
    unfinished: u128,
    /// The position just past the last record that cancels one of this block's.
    cancelled_until: u64,
    chain: Mac,
}

/// What a stopped store had acknowledged, flushed or not. Opening it again with this keeps all of that, so a
/// write that the disk dropped fails its reads and does not quietly go back to its old value.
#[derive(Clone, Debug)]
pub struct Acknowledged {
    pub(crate) epoch: u64,
    pub(crate) until: Point,
    pub(crate) except: BTreeSet<RecordId>,
}

pub(super) struct State {
    geometry: Geometry,
    /// Blocks before this are free.
    start: u64,
    /// The latest point that may be anchored: all changes before it are complete, and none is cancelled after it.
    pub(super) settled: Point,
    /// The first block that is not both durable and finished. `blocks` starts here.
    scanned: u64,
    /// No point before this can be settled.
    cancelled_until: u64,
    pub(super) durable: Point,
    blocks: VecDeque<BlockProgress>,
    batches: VecDeque<Batch>,
    /// Blocks promised to changes in flight.
    reserved: u64,
    /// Signed, since a checkpoint may fold a change before that change reports its cost.
    pending_bytes: isize,
    pending_budget: isize,
    /// How many blocks may be used or reserved. It is less than all of them during a checkpoint.
    limit: u64,
}

impl State {
    pub(super) fn new(geometry: Geometry, at: Point, pending_budget: usize) -> Self {
        Self {
            geometry,
            start: at.position,
            settled: at,
            scanned: at.position,
            cancelled_until: 0,
            durable: at,
            blocks: VecDeque::new(),
            batches: VecDeque::new(),
            reserved: 0,
            pending_bytes: 0,
            pending_budget: isize::try_from(pending_budget).unwrap_or(isize::MAX).max(2),
            limit: geometry.journal_blocks(),
        }
    }

    pub(super) fn next(&self) -> u64 {
        self.scanned + self.blocks.len() as u64
    }

    pub(super) fn used(&self) -> u64 {
        self.next() - self.start
    }

    pub(super) fn has_uncommitted(&self) -> bool {
        self.next() > self.durable.position
    }

    pub(super) fn has_room(&self) -> bool {
        self.used() + self.reserved + BLOCKS_PER_CHANGE <= self.limit
            && self.pending_bytes < self.pending_budget
    }

    pub(super) fn reserve(&mut self) {
        self.reserved += BLOCKS_PER_CHANGE;
    }

    pub(super) fn unreserve(&mut self) {
        self.reserved -= BLOCKS_PER_CHANGE;
    }

    pub(super) fn is_idle(&self) -> bool {
        self.reserved == 0
    }

    pub(super) fn add_pending(&mut self, bytes: isize) {
        self.pending_bytes += bytes;
    }

    pub(super) fn checkpoint_due(&self) -> bool {
        self.used() >= self.geometry.journal_blocks() / 2 || self.pending_bytes >= self.pending_budget / 2
    }

    /// Hands out the free space in step with a checkpoint, so that traffic slows down instead of stopping.
    /// A quarter is free at once.
    pub(super) fn pace(&mut self, used_at_start: u64, done: u64, total: u64) {
        let free = self.geometry.journal_blocks() - used_at_start;
        self.limit = used_at_start + free * (total + 3 * done) / (4 * total);
    }

    pub(super) fn free_until(&mut self, position: u64) {
        self.start = position;
        self.limit = self.geometry.journal_blocks();
    }

    /// The caller holds a reservation, so there is room.
    pub(super) fn append(&mut self, record: &Record<'_>) -> RecordId {
        let index = self.push(record).unwrap_or_else(|| {
            self.open_block();
            self.push(record).expect("any record fits an empty block")
        });
        if let Some(block) = self.blocks.back_mut() {
            block.unfinished |= 1 << index;
        }
        RecordId { position: self.next() - 1, index }
    }

    fn push(&mut self, record: &Record<'_>) -> Option<u8> {
        self.batches.back_mut()?.blocks().last_mut()?.push(record)
    }

    fn open_block(&mut self) {
        assert!(self.used() < self.geometry.journal_blocks(), "the journal would overwrite itself");
        if self.batches.back().is_none_or(|batch| batch.len == batch.room) {
            let room = self.geometry.journal_run(self.next()).take(BATCH_BLOCKS).count();
            self.batches.push_back(Batch { buf: Buf::recycled(BATCH_BLOCKS * SECTOR_SIZE), len: 0, room });
        }
        if let Some(batch) = self.batches.back_mut() {
            batch.len += 1;
            // The buffer may have held plaintext, and the padding goes to the disk too.
            batch.blocks().last_mut().map(Block::zero);
        }
        self.blocks.push_back(BlockProgress::default());
    }

    /// The blocks that follow `durable`. No more records join them.
    pub(super) fn take_batch(&mut self) -> Option<Batch> {
        self.batches.pop_front()
    }

    pub(super) fn committed(&mut self, chains: &Chains) {
        for &chain in &chains.macs[..chains.len] {
            self.block(self.durable.position).chain = chain;
            self.durable = Point { position: self.durable.position + 1, chain };
        }
    }

    fn block(&mut self, position: u64) -> &mut BlockProgress {
        let index = usize::try_from(position - self.scanned).expect("the journal has at most 2^22 blocks");
        &mut self.blocks[index]
    }

    /// Notes that the change of a durable record is complete, or was cancelled by a later durable record.
    pub(super) fn finish(&mut self, record: RecordId, cancelled_by: Option<RecordId>) {
        for finished in [Some(record), cancelled_by].into_iter().flatten() {
            self.block(finished.position).unfinished &= !(1 << finished.index);
        }
        if let Some(cancel) = cancelled_by {
            let until = &mut self.block(record.position).cancelled_until;
            *until = (*until).max(cancel.position + 1);
        }
        while let Some(block) = self.blocks.pop_front_if(|block| block.unfinished == 0) {
            self.scanned += 1;
            self.cancelled_until = self.cancelled_until.max(block.cancelled_until);
            if self.cancelled_until <= self.scanned {
                self.settled = Point { position: self.scanned, chain: block.chain };
            }
        }
    }

    pub(super) fn acknowledged(&self, epoch: u64) -> Acknowledged {
        let unfinished = |(position, block): (u64, &BlockProgress)| {
            let bits = block.unfinished;
            (0..128)
                .filter(move |index| bits >> index & 1 == 1)
                .map(move |index| RecordId { position, index })
        };
        Acknowledged {
            epoch,
            until: self.durable,
            except: (self.scanned..).zip(&self.blocks).flat_map(unfinished).collect(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::format::test_keys;

    const RECORD: Record<'static> = Record::Deallocate { volume: 0, sectors: 0..1 };

    fn state() -> State {
        State::new(
            Geometry::new(hazel_core::Layout::Plain, 16).unwrap(),
            Point { position: 0, chain: [0; 16] },
            1000,
        )
    }

    fn commit_one(state: &mut State) -> RecordId {
        let record = state.append(&RECORD);
        let (_, chains) = state.take_batch().unwrap().seal(&test_keys(), 1, state.durable);
        state.committed(&chains);
        record
    }

    #[test]
    fn no_point_settles_between_a_write_and_its_cancellation() {
        let mut state = state();
        let [failed, slow, cancel] = [(); 3].map(|()| commit_one(&mut state));
        state.finish(failed, Some(cancel));
        assert_eq!(state.settled.position, 0);
        assert_eq!(state.acknowledged(1).except, [slow].into());
        state.finish(slow, None);
        assert_eq!(state.settled, state.durable);
    }

    #[test]
    fn a_checkpoint_is_due_before_the_room_runs_out() {
        let mut state = state();
        while !state.checkpoint_due() {
            assert!(state.has_room());
            let record = commit_one(&mut state);
            state.finish(record, None);
        }
        state.free_until(state.settled.position);
        assert!(!state.checkpoint_due());
        state.add_pending(999);
        assert!(state.checkpoint_due() && state.has_room());
        state.add_pending(1);
        assert!(!state.has_room());
    }
}
