//! The time for which a controller is sure that its host has not given it up.
//!
//! A host that can reach a namespace through another target repeats its commands there once a keep-alive goes
//! unanswered. A target that has stood still meanwhile finds old commands and keep-alives in its sockets, and the
//! end of the connection only behind them. So a lease that has run out is never renewed.

use std::time::{Duration, Instant};

use parking_lot::Mutex;

/// How often the admin queue renews the lease, whatever the keep-alive timeout.
pub(super) const RENEWAL_INTERVAL: Duration = Duration::from_secs(1);
/// A host with a long keep-alive timeout gives up when a command times out, so a standstill counts by itself.
const LONGEST_TERM: Duration = Duration::from_secs(5);

/// When it runs out. `None` once it has.
pub(super) struct Lease(Mutex<Option<Instant>>);

impl Lease {
    pub(super) fn new(now: Instant) -> Self {
        Self(Some(now + LONGEST_TERM).into())
    }

    pub(super) fn holds(&self, now: Instant) -> bool {
        let mut end = self.0.lock();
        *end = end.filter(|&end| now < end);
        end.is_some()
    }

    /// Makes it last until `expiry`, when the next keep-alive is due. Returns false if it has run out.
    pub(super) fn renew(&self, now: Instant, expiry: Instant) -> bool {
        let mut end = self.0.lock();
        *end = end.filter(|&end| now < end).map(|_| expiry.min(now + LONGEST_TERM));
        end.is_some()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_ends_at_a_missed_keep_alive_or_a_standstill_and_for_good() {
        let start = Instant::now();
        let at = |seconds| start + Duration::from_secs(seconds);
        for (expiry, end) in [(3, 3), (120, 6)] {
            let lease = Lease::new(start);
            assert!(lease.renew(at(1), at(expiry)) && lease.holds(at(end - 1)));
            assert!(!lease.renew(at(end), at(200)) && !lease.holds(at(end)));
        }
    }
}
