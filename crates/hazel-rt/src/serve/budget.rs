//! Bounds the memory that commands hold.
//!
//! A queue that is refused stops reading, and tries again when one of its own commands gives memory back.
//! Three rules keep that from deadlocking or starving anyone:
//!
//! - Only the first half of the pool is open to all. The second half serves queues that hold nothing, one
//!   command each, so it takes hundreds of stalled queues to use it up, and only until they time out.
//! - A write whose data has yet to be asked for may depend on bytes behind a command that is waiting. So such
//!   writes never count against that command, and they leave the last quarter of the pool alone.
//! - A small amount is always granted, which is enough for admin queues.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

const ALWAYS_GRANTED: usize = 16 << 10;
/// What an admin queue holds for its parked event requests, which may never complete.
const NEXT_TO_NOTHING: usize = 4 << 10;
/// Queues draw from the pool in steps, so that most commands touch nothing shared.
const STEP: usize = 256 << 10;

/// The memory of all the queues of a server. A queue is one connection's stream of commands.
pub struct Pool {
    limit: usize,
    taken: AtomicUsize,
}

impl Pool {
    /// A pool of `limit` bytes.
    pub fn new(limit: usize) -> Arc<Self> {
        Arc::new(Self { limit, taken: AtomicUsize::new(0) })
    }

    /// Takes memory that is nice to have, if there is plenty.
    pub fn borrow(&self, bytes: usize) -> Option<Loan<'_>> {
        self.take(bytes, self.limit / 2).then(|| Loan { pool: self, bytes })
    }

    fn take(&self, bytes: usize, ceiling: usize) -> bool {
        let add = |taken: usize| Some(taken + bytes).filter(|&total| total <= ceiling);
        self.taken.fetch_update(Relaxed, Relaxed, add).is_ok()
    }
}

/// Memory that returns to its pool when this is dropped.
pub struct Loan<'a> {
    pool: &'a Pool,
    bytes: usize,
}

impl Drop for Loan<'_> {
    fn drop(&mut self) {
        self.pool.taken.fetch_sub(self.bytes, Relaxed);
    }
}

/// One queue's share of the pool.
pub struct Budget {
    pool: Arc<Pool>,
    limit: usize,
    drawn: usize,
    used: usize,
    /// The part of `used` that waits for data from the host.
    solicited: usize,
}

impl Budget {
    /// A share that holds nothing yet. It passes `limit` only for a single command.
    pub fn new(pool: Arc<Pool>, limit: usize) -> Self {
        Self { pool, limit, drawn: 0, used: 0, solicited: 0 }
    }

    /// Takes room for a command that needs nothing from later PDUs.
    pub fn take(&mut self, bytes: usize) -> bool {
        self.grant(bytes, self.used - self.solicited, self.pool.limit)
    }

    /// As [`take`](Self::take), for a command so large that a few of them could empty the pool. It leaves the
    /// last quarter alone.
    pub fn take_large(&mut self, bytes: usize) -> bool {
        self.grant(bytes, self.used - self.solicited, self.pool.limit / 4 * 3)
    }

    /// Takes room for a write whose data is about to be asked for.
    pub fn take_solicited(&mut self, bytes: usize) -> bool {
        let granted = self.grant(bytes, self.used, self.pool.limit / 4 * 3);
        self.solicited += if granted { bytes } else { 0 };
        granted
    }

    /// Notes that such a write has its data.
    pub fn solicited_arrived(&mut self, bytes: usize) {
        self.solicited -= bytes;
    }

    /// Returns room that was taken.
    pub fn give_back(&mut self, bytes: usize) {
        self.used -= bytes;
        let spare = self.drawn - self.used;
        if self.used == self.solicited || spare > 2 * STEP {
            self.pool.taken.fetch_sub(spare, Relaxed);
            self.drawn = self.used;
        }
    }

    fn grant(&mut self, bytes: usize, held: usize, last_resort: usize) -> bool {
        let wanted = self.used + bytes;
        let missing = wanted.saturating_sub(self.drawn);
        // A queue with a single command draws no more than it needs, in case it stalls.
        let ample = if self.used == 0 { missing } else { missing.max(STEP) };
        let granted = wanted <= self.limit && (missing == 0 || self.draw(ample, self.pool.limit / 2))
            || held + bytes <= ALWAYS_GRANTED && self.draw(missing, usize::MAX)
            || held <= NEXT_TO_NOTHING && self.draw(missing, last_resort);
        if granted {
            self.used = wanted;
        }
        granted
    }

    fn draw(&mut self, bytes: usize, ceiling: usize) -> bool {
        let drawn = self.pool.take(bytes, ceiling);
        self.drawn += if drawn { bytes } else { 0 };
        drawn
    }
}

impl Drop for Budget {
    fn drop(&mut self) {
        self.pool.taken.fetch_sub(self.drawn, Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LARGE: usize = 128 << 10;

    fn fill(budget: &mut Budget, take: fn(&mut Budget, usize) -> bool) -> usize {
        std::iter::from_fn(|| take(budget, LARGE).then_some(())).count()
    }

    #[test]
    fn a_queue_stops_at_its_own_limit_and_returns_everything() {
        let pool = Pool::new(64 * LARGE);
        let mut budget = Budget::new(pool.clone(), 4 * LARGE);
        assert_eq!(fill(&mut budget, Budget::take), 4);
        budget.give_back(4 * LARGE);
        assert_eq!(pool.taken.load(Relaxed), 0);
        assert!(budget.take(LARGE));
        drop(budget);
        assert_eq!(pool.taken.load(Relaxed), 0);
    }

    #[test]
    fn a_greedy_queue_leaves_one_command_each_for_many_others() {
        let pool = Pool::new(64 * LARGE);
        let mut queues: Vec<_> = (0..40).map(|_| Budget::new(pool.clone(), usize::MAX)).collect();
        let granted: Vec<_> = queues.iter_mut().map(|queue| fill(queue, Budget::take)).collect();
        assert!(granted[0] <= 32 && granted[1..=32].iter().all(|&commands| commands == 1));
        assert_eq!((granted[39], pool.taken.load(Relaxed)), (0, 64 * LARGE));
        assert!(queues[39].take(8192));
    }

    #[test]
    fn writes_that_wait_for_data_cannot_block_the_command_ahead_of_that_data() {
        let pool = Pool::new(16 * LARGE);
        let mut queues: Vec<_> = (0..20).map(|_| Budget::new(pool.clone(), 4 * LARGE)).collect();
        queues.iter_mut().for_each(|queue| _ = fill(queue, Budget::take_solicited));
        for queue in &mut queues {
            assert!(queue.take(LARGE));
            queue.give_back(LARGE);
        }
    }
}
