//! The room that changes need besides their data, with no I/O.
//!
//! A change is admitted only if the free blocks cover the worst that folding it can cost, so a full disk can refuse a
//! tenant but never a checkpoint or a recovery. One that may need more space for good must also leave the *reserve*,
//! which lets overwrites and deallocations go on.

use std::sync::Arc;
use std::sync::atomic::AtomicI64;
use std::sync::atomic::Ordering::Relaxed;

/// What a change does to the space that is used once it has been folded.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Demand {
    /// It may add to it, as any write may that has not looked.
    MayGrow,
    /// It gives back all that it takes.
    Neutral,
    /// It may add to it, out of the room that is kept for its volume.
    Reserved,
}

/// The blocks that a disk keeps for reserved volumes, and that those have not taken yet. Its clones share the count.
#[derive(Clone, Default)]
pub(crate) struct UnusedReservations(Arc<AtomicI64>);

impl UnusedReservations {
    pub(crate) fn add(&self, blocks: i64) {
        self.0.fetch_add(blocks, Relaxed);
    }

    /// An overwrite may count as taking some until its checkpoint, which frees as many.
    pub(crate) fn blocks(&self) -> u64 {
        self.0.load(Relaxed).try_into().unwrap_or(0)
    }
}

/// The changes between two checkpoints.
#[derive(Clone, Copy, Default)]
pub(super) struct Generation {
    /// Blocks that their checkpoint may need.
    pub(super) owed: u64,
    /// Blocks that they have taken.
    pub(super) taken: u64,
    /// How many of both are sure to come back.
    returning: u64,
    /// Whether more than that may come back.
    is_uncertain: bool,
    /// About how many sectors they have deallocated.
    pub(super) deallocated: u64,
}

/// What may help a change that finds no room.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Remedy {
    /// It fits now.
    Retry,
    Checkpoint,
    /// Waiting for the changes in flight.
    Wait,
    /// Only more space.
    Grow,
}

#[derive(Default)]
pub(super) struct Ledger {
    pub(super) live: Generation,
    /// Those that a checkpoint is folding.
    pub(super) frozen: Generation,
    /// Blocks that changes in flight may still take or owe.
    pub(super) promised: u64,
    /// All that such changes were promised, by their demand.
    in_flight: [u64; 3],
    /// What any checkpoint may need for the root, the table and the free map.
    pub(super) fixed: u64,
}

impl Ledger {
    /// The blocks that must stay free: for the checkpoint that may be running, and for the next.
    pub(super) fn floor(&self) -> u64 {
        self.live.owed + self.frozen.owed + self.promised + 2 * self.fixed
    }

    fn leaves_reserve(&self, free: u64, reserve: u64, blocks: u64, demand: Demand) -> bool {
        let returning =
            self.live.returning + self.frozen.returning + self.in_flight[Demand::Neutral as usize];
        demand != Demand::MayGrow || free + returning >= self.floor() + blocks + reserve
    }

    pub(super) fn fits(&self, free: u64, reserve: u64, blocks: u64, demand: Demand) -> bool {
        free >= self.floor() + blocks && self.leaves_reserve(free, reserve, blocks, demand)
    }

    /// No checkpoint may be running.
    pub(super) fn remedy(&self, free: u64, reserve: u64, blocks: u64, demand: Demand) -> Remedy {
        let (may_gain, in_flight) = match self.leaves_reserve(free, reserve, blocks, demand) {
            true if free >= self.floor() + blocks => return Remedy::Retry,
            true => (self.live.owed + self.live.taken > 0, self.in_flight.iter().sum()),
            false => (
                self.live.is_uncertain,
                self.in_flight[Demand::MayGrow as usize] + self.in_flight[Demand::Reserved as usize],
            ),
        };
        match (may_gain, in_flight) {
            (true, _) => Remedy::Checkpoint,
            (false, 0) => Remedy::Grow,
            (false, _) => Remedy::Wait,
        }
    }

    pub(super) fn begin(&mut self, blocks: u64, demand: Demand) {
        self.promised += blocks;
        self.in_flight[demand as usize] += blocks;
    }

    /// Ends a promise of `blocks`, of which `left` were not taken.
    pub(super) fn end(&mut self, blocks: u64, left: u64, demand: Demand) {
        self.promised -= left;
        self.in_flight[demand as usize] -= blocks;
    }

    /// Notes a change that has been made.
    pub(super) fn add(&mut self, demand: Demand, taken: u64, owed: u64, deallocated: u64) {
        let live = &mut self.live;
        (live.taken, live.owed, live.deallocated) =
            (live.taken + taken, live.owed + owed, live.deallocated + deallocated);
        live.returning += if demand == Demand::Neutral { taken + owed } else { 0 };
        live.is_uncertain |= demand != Demand::Neutral || deallocated > 0;
    }
}
