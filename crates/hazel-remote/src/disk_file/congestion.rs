//! Tells a disk that is held to a number of requests a second.
//!
//! Such a disk answers at once until it has used up its share of some period, and then not at all. So its queue never shows
//! that larger requests would pay, but its stalls do.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

/// A write that takes this long has stalled.
const STALL: Duration = Duration::from_millis(10);
/// How long a stall counts. Larger requests end the stalls, so each end of this costs one more.
const MEMORY: Duration = Duration::from_secs(2);
/// How long a write waits at most for others to share its request.
pub(super) const LINGER: Duration = Duration::from_millis(1);

pub(super) struct Congestion {
    start: Instant,
    /// When the last stall stops counting, in milliseconds from the start.
    until: AtomicU64,
}

impl Congestion {
    pub(super) fn new(start: Instant) -> Self {
        Self { start, until: 0.into() }
    }

    pub(super) fn note_write(&self, began: Instant, ended: Instant) {
        if ended - began >= STALL {
            self.until.store(self.millis(ended + MEMORY), Relaxed);
        }
    }

    pub(super) fn is_present(&self, now: Instant) -> bool {
        self.millis(now) < self.until.load(Relaxed)
    }

    fn millis(&self, time: Instant) -> u64 {
        (time - self.start).as_millis().try_into().unwrap_or(u64::MAX)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_stall_counts_and_only_for_a_while() {
        let start = Instant::now();
        let (congestion, at) = (Congestion::new(start), |millis| start + Duration::from_millis(millis));
        congestion.note_write(at(0), at(9));
        assert!(!congestion.is_present(at(9)));
        congestion.note_write(at(10), at(20));
        assert_eq!([20, 2019, 2020].map(|millis| congestion.is_present(at(millis))), [true, true, false]);
    }
}
