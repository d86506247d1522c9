//! Asynchronous locks on ranges of sectors.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::ops::Range;
use std::task::{Poll, Waker};

use parking_lot::Mutex;

/// Whether a lock admits others of its kind.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    /// For readers.
    Shared,
    /// For whoever changes the range.
    Exclusive,
}

/// Locks on ranges, granted in order of arrival wherever they conflict.
///
/// A lock costs a scan of the others, which suits the few dozen requests that are in flight at a time.
#[derive(Debug, Default)]
pub struct RangeLocks(Mutex<Queue>);

#[derive(Debug, Default)]
struct Queue {
    /// In order of arrival, and so of ticket.
    claims: VecDeque<Claim>,
    next_ticket: u64,
    blocked: usize,
}

#[derive(Debug)]
struct Claim {
    ticket: u64,
    range: Range<u64>,
    access: Access,
    /// How many earlier claims conflict with this one. It is granted at zero.
    blockers: usize,
    waker: Option<Waker>,
}

impl Claim {
    fn conflicts(&self, range: &Range<u64>, access: Access) -> bool {
        self.range.start < range.end
            && range.start < self.range.end
            && (self.access == Access::Exclusive || access == Access::Exclusive)
    }
}

impl Queue {
    fn index_of(&self, ticket: u64) -> usize {
        self.claims.partition_point(|claim| claim.ticket < ticket)
    }
}

/// Holds a range until it is dropped.
#[derive(Debug)]
#[must_use]
pub struct RangeGuard<'a> {
    locks: &'a RangeLocks,
    ticket: u64,
}

impl RangeLocks {
    /// Waits until no earlier lock conflicts.
    pub async fn lock(&self, range: Range<u64>, access: Access) -> RangeGuard<'_> {
        let (guard, granted) = self.claim(range, access);
        if !granted {
            poll_fn(|context| {
                let mut queue = self.0.lock();
                let index = queue.index_of(guard.ticket);
                let claim = &mut queue.claims[index];
                if claim.blockers == 0 {
                    return Poll::Ready(());
                }
                claim.waker = Some(context.waker().clone());
                Poll::Pending
            })
            .await;
        }
        guard
    }

    /// Takes the lock only if that needs no wait.
    pub fn try_lock(&self, range: Range<u64>, access: Access) -> Option<RangeGuard<'_>> {
        let (guard, granted) = self.claim(range, access);
        granted.then_some(guard)
    }

    fn claim(&self, range: Range<u64>, access: Access) -> (RangeGuard<'_>, bool) {
        let mut queue = self.0.lock();
        let blockers = queue.claims.iter().filter(|claim| claim.conflicts(&range, access)).count();
        let ticket = queue.next_ticket;
        queue.next_ticket += 1;
        queue.blocked += usize::from(blockers > 0);
        queue.claims.push_back(Claim { ticket, range, access, blockers, waker: None });
        (RangeGuard { locks: self, ticket }, blockers == 0)
    }
}

impl Drop for RangeGuard<'_> {
    fn drop(&mut self) {
        let mut granted = Vec::new();
        {
            let queue = &mut *self.locks.0.lock();
            let index = queue.index_of(self.ticket);
            let Some(released) = queue.claims.remove(index) else { return };
            queue.blocked -= usize::from(released.blockers > 0);
            if queue.blocked == 0 {
                return;
            }
            for later in queue.claims.range_mut(index..) {
                if later.conflicts(&released.range, released.access) {
                    later.blockers -= 1;
                    if later.blockers == 0 {
                        queue.blocked -= 1;
                        granted.extend(later.waker.take());
                    }
                }
            }
        }
        granted.into_iter().for_each(Waker::wake);
    }
}

#[cfg(test)]
mod tests {
    use std::pin::pin;

    use futures_lite::future::{block_on, poll_once};

    use super::Access::{Exclusive, Shared};
    use super::*;

    #[test]
    fn only_overlaps_with_a_writer_conflict() {
        let locks = RangeLocks::default();
        let _reader = locks.try_lock(10..20, Shared).unwrap();
        assert!(locks.try_lock(15..25, Shared).is_some());
        assert!(locks.try_lock(20..25, Exclusive).is_some());
        assert!(locks.try_lock(0..10, Exclusive).is_some());
        assert!(locks.try_lock(19..20, Exclusive).is_none());
    }

    #[test]
    fn readers_do_not_overtake_a_waiting_writer() {
        let locks = RangeLocks::default();
        let reader = locks.try_lock(0..8, Shared).unwrap();
        let mut writer = pin!(locks.lock(4..12, Exclusive));
        assert!(block_on(poll_once(&mut writer)).is_none());
        assert!(locks.try_lock(10..11, Shared).is_none());
        drop(reader);
        drop(block_on(writer));
        assert!(locks.try_lock(0..12, Exclusive).is_some());
    }

    #[test]
    fn an_abandoned_wait_unblocks_those_behind_it() {
        let locks = RangeLocks::default();
        let _reader = locks.try_lock(0..1, Shared).unwrap();
        let mut writer = Box::pin(locks.lock(0..2, Exclusive));
        let mut behind = pin!(locks.lock(1..2, Exclusive));
        assert!(block_on(poll_once(&mut writer)).is_none());
        assert!(block_on(poll_once(&mut behind)).is_none());
        drop(writer);
        assert!(block_on(poll_once(&mut behind)).is_some());
    }

    #[test]
    fn writers_on_many_threads_exclude_each_other() {
        let (locks, inside) = (RangeLocks::default(), Mutex::new(()));
        std::thread::scope(|scope| {
            for start in 0..4 {
                let (locks, inside) = (&locks, &inside);
                scope.spawn(move || {
                    for _ in 0..2000 {
                        let _guard = block_on(locks.lock(start..5, Exclusive));
                        assert!(inside.try_lock().is_some());
                    }
                });
            }
        });
    }
}
