//! A volume's limits on requests and bytes. No I/O: the time is passed in.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use hazel_control::Limits;
use parking_lot::Mutex;

/// How far a volume that was idle may run ahead of its rates.
const BURST: Duration = Duration::from_millis(100);

#[derive(Default)]
pub(crate) struct Throttle {
    /// Spares volumes without limits the lock.
    is_limited: AtomicBool,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    limits: Limits,
    /// When all that was admitted so far is paid for, under each limit.
    paid: [Option<Instant>; 2],
}

impl Throttle {
    pub(crate) fn set(&self, limits: Limits) {
        let mut state = self.state.lock();
        if state.limits != limits {
            *state = State { limits, ..State::default() };
            self.is_limited.store(limits != Limits::default(), Ordering::Relaxed);
        }
    }

    pub(crate) fn is_limited(&self) -> bool {
        self.is_limited.load(Ordering::Relaxed)
    }

    /// How long a request must wait. One that would wait longer than `patience` is not admitted, and costs nothing.
    pub(crate) fn admit(&self, now: Instant, bytes: usize, patience: Duration) -> Option<Duration> {
        let mut state = self.state.lock();
        let start = state.paid.map(|paid| paid.unwrap_or(now).max(now));
        let wait = (start[0].max(start[1]) - now).saturating_sub(BURST);
        let cost =
            |amount: u64, rate| Duration::from_nanos((amount * 1_000_000_000).checked_div(rate).unwrap_or(0));
        let paid =
            [start[0] + cost(1, state.limits.iops), start[1] + cost(bytes as u64, state.limits.bandwidth)];
        (wait <= patience).then(|| state.paid = paid.map(Some)).map(|()| wait)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// How many requests a host that waits for each gets in ten seconds.
    fn admitted(iops: u64, bandwidth: u64, bytes: usize) -> usize {
        let (throttle, start) = (Throttle::default(), Instant::now());
        throttle.set(Limits { iops, bandwidth });
        let times =
            std::iter::successors(Some(start), |&now| Some(now + throttle.admit(now, bytes, Duration::MAX)?));
        times.skip(1).take_while(|&now| now < start + Duration::from_secs(10)).count()
    }

    #[test]
    fn the_tighter_limit_holds_with_a_tenth_of_a_second_to_spare() {
        assert_eq!([admitted(100, 0, 4096), admitted(100, 1 << 30, 4096)], [1010; 2]);
        assert_eq!([admitted(0, 40_960, 4096), admitted(100, 40_960, 4096)], [101; 2]);
    }

    #[test]
    fn a_request_that_would_wait_too_long_costs_nothing() {
        let (throttle, now, patience) = (Throttle::default(), Instant::now(), Duration::from_secs(2));
        throttle.set(Limits { iops: 1, bandwidth: 0 });
        assert_eq!((0..100).filter_map(|_| throttle.admit(now, 0, patience)).count(), 3);
        assert_eq!(throttle.admit(now + Duration::from_secs(3), 0, patience), Some(Duration::ZERO));
    }
}
