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
//!
//! The queues of one disk draw through a [share](Pool::share), for which those fractions are of what is still free.
//! So a disk whose commands all wait holds at most half of the pool, the next such disk half of the rest, and so on.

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
    /// The pool that this is a share of.
    whole: Option<Arc<Pool>>,
}

impl Pool {
    /// A pool of `limit` bytes.
    pub fn new(limit: usize) -> Arc<Self> {
        Arc::new(Self { limit, taken: AtomicUsize::new(0), whole: None })
    }

    /// A share of this pool, which always leaves room for the others.
    pub fn share(self: &Arc<Self>) -> Arc<Self> {
        Arc::new(Self { limit: self.limit, taken: AtomicUsize::new(0), whole: Some(self.clone()) })
    }

    /// Takes memory that is nice to have, if there is plenty.
    pub fn borrow(self: &Arc<Self>, bytes: usize) -> Option<Loan> {
        self.take(bytes, Reach::Half).then(|| Loan { pool: self.clone(), bytes })
    }

    fn take(&self, bytes: usize, reach: Reach) -> bool {
        let Some(whole) = &self.whole else {
            let add = |taken: usize| Some(taken + bytes).filter(|&total| total <= reach.of(self.limit));
            return self.taken.fetch_update(Relaxed, Relaxed, add).is_ok();
        };
        let wanted = self.taken.load(Relaxed) + bytes;
        let add =
            |taken: usize| (wanted <= reach.of(self.limit.saturating_sub(taken))).then_some(taken + bytes);
        let is_granted = whole.taken.fetch_update(Relaxed, Relaxed, add).is_ok();
        if is_granted {
            self.taken.fetch_add(bytes, Relaxed);
        }
        is_granted
    }

    fn release(&self, bytes: usize) {
        self.taken.fetch_sub(bytes, Relaxed);
        self.whole.as_ref().inspect(|whole| whole.release(bytes));
    }
}

/// How much of a pool a request may use up.
#[derive(Clone, Copy)]
enum Reach {
    Half,
    ThreeQuarters,
    All,
    Unbounded,
}

impl Reach {
    fn of(self, bytes: usize) -> usize {
        match self {
            Self::Half => bytes / 2,
            Self::ThreeQuarters => bytes / 4 * 3,
            Self::All => bytes,
            Self::Unbounded => usize::MAX,
        }
    }
}

/// Memory that returns to its pool when this is dropped.
pub struct Loan {
    pool: Arc<Pool>,
    bytes: usize,
}

impl Drop for Loan {
    fn drop(&mut self) {
        self.pool.release(self.bytes);
    }
}

/// What one queue holds of the pool.
pub struct Budget {
    pool: Arc<Pool>,
    limit: usize,
    drawn: usize,
    used: usize,
    /// The part of `used` that waits for data from the host.
    solicited: usize,
}

impl Budget {
    /// A budget that holds nothing yet. It passes `limit` only for a single command.
    pub fn new(pool: Arc<Pool>, limit: usize) -> Self {
        Self { pool, limit, drawn: 0, used: 0, solicited: 0 }
    }

    /// Draws through `share` from now on, and counts what it holds there.
    pub fn move_to(&mut self, share: Arc<Pool>) {
        share.take(self.drawn, Reach::Unbounded);
        std::mem::replace(&mut self.pool, share).release(self.drawn);
    }

    /// [Borrows](Pool::borrow) from where it draws.
    pub fn borrow(&self, bytes: usize) -> Option<Loan> {
        self.pool.borrow(bytes)
    }

    /// Takes room for a command that needs nothing from later PDUs.
    pub fn take(&mut self, bytes: usize) -> bool {
        self.grant(bytes, self.used - self.solicited, Reach::All)
    }

    /// As [`take`](Self::take), for a command so large that a few of them could empty the pool. It leaves the
    /// last quarter alone.
    pub fn take_large(&mut self, bytes: usize) -> bool {
        self.grant(bytes, self.used - self.solicited, Reach::ThreeQuarters)
    }

    /// Takes room for a write whose data is about to be asked for.
    pub fn take_solicited(&mut self, bytes: usize) -> bool {
        let granted = self.grant(bytes, self.used, Reach::ThreeQuarters);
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
            self.pool.release(spare);
            self.drawn = self.used;
        }
    }

    fn grant(&mut self, bytes: usize, held: usize, last_resort: Reach) -> bool {
        let wanted = self.used + bytes;
        let missing = wanted.saturating_sub(self.drawn);
        // A queue with a single command draws no more than it needs, in case it stalls.
        let ample = if self.used == 0 { missing } else { missing.max(STEP) };
        let granted = wanted <= self.limit && (missing == 0 || self.draw(ample, Reach::Half))
            || held + bytes <= ALWAYS_GRANTED && self.draw(missing, Reach::Unbounded)
            || held <= NEXT_TO_NOTHING && self.draw(missing, last_resort);
        if granted {
            self.used = wanted;
        }
        granted
    }

    fn draw(&mut self, bytes: usize, reach: Reach) -> bool {
        let drawn = self.pool.take(bytes, reach);
        self.drawn += if drawn { bytes } else { 0 };
        drawn
    }
}

impl Drop for Budget {
    fn drop(&mut self) {
        self.pool.release(self.drawn);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn disks_whose_commands_all_wait_leave_a_deep_queue_to_another() {
        let (pool, command) = (Pool::new(128 << 20), 128 << 10);
        let filled = |share: &Arc<Pool>| {
            let mut budget = Budget::new(pool.clone(), 8 << 20);
            budget.move_to(share.clone());
            while budget.take(command) {}
            budget
        };
        let shares = [pool.share(), pool.share()];
        let stalled: Vec<_> = shares.iter().flat_map(|share| (0..2000).map(|_| filled(share))).collect();
        assert_eq!(filled(&pool.share()).used, 8 << 20);
        drop(stalled);
        assert_eq!([&pool, &shares[0], &shares[1]].map(|it| it.taken.load(Relaxed)), [0; 3]);
    }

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
