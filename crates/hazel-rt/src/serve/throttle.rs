//! Limits on the requests and bytes that connections start in a second. No I/O: the time is passed in.
//!
//! A connection asks before it takes any memory for a request, and reads no further while that request waits. It
//! books a turn only for that one request, so connections are served in rotation, and none is ever refused.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

/// How far connections that were idle may run ahead of the rates. A request that starts late by less than this
/// costs them nothing.
const BURST: Duration = Duration::from_millis(100);
/// Turns that are closer together than this share one wake-up.
const SHORTEST_WAIT: Duration = Duration::from_millis(1);
/// How soon a waiting request notices that the rates have changed.
const LONGEST_WAIT: Duration = Duration::from_secs(1);

/// What a [`Throttle`] allows in a second. Zero means no limit.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Rates {
    /// Requests of any kind.
    pub requests: u64,
    /// The bytes that they move.
    pub bytes: u64,
}

impl Rates {
    /// The time that one request uses up under each limit.
    fn costs(self, bytes: usize) -> [Duration; 2] {
        let cost = |amount: u64, rate| {
            Duration::from_nanos(amount.saturating_mul(1_000_000_000).checked_div(rate).unwrap_or(0))
        };
        [cost(1, self.requests), cost(bytes as u64, self.bytes)]
    }
}

/// The limits that the connections to one disk share, on any threads. It starts with none.
#[derive(Default)]
pub struct Throttle {
    /// Names the rates in force. It is zero without any, which spares such disks the lock.
    edition: AtomicU64,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    rates: Rates,
    editions: u64,
    /// When all that was booked so far is paid for, under each limit.
    paid: [Option<Instant>; 2],
    /// The time in which any request was, or is booked to be, waiting, and when that ends.
    throttled: (Duration, Option<Instant>),
}

/// One request's place in the order of a [`Throttle`].
#[derive(Clone, Copy, Debug, Default)]
pub struct Turn(QueuePosition);

#[derive(Clone, Copy, Debug, Default)]
enum QueuePosition {
    #[default]
    Unbooked,
    Booked {
        start: Instant,
        edition: u64,
    },
    Passed,
}

impl Turn {
    /// When to ask again, if the request is waiting for its turn.
    pub fn retry_time(&self, now: Instant) -> Option<Instant> {
        let QueuePosition::Booked { start, .. } = self.0 else { return None };
        Some(start.clamp(now + SHORTEST_WAIT, now + LONGEST_WAIT))
    }
}

impl Throttle {
    /// Changes the rates. Requests that are waiting book their turns again.
    pub fn set(&self, rates: Rates) {
        let mut state = self.state.lock();
        if state.rates != rates {
            *state =
                State { rates, editions: state.editions + 1, paid: [None; 2], throttled: state.throttled };
            self.edition.store(if rates == Rates::default() { 0 } else { state.editions }, Relaxed);
        }
    }

    /// Whether it has any limit.
    pub fn is_limited(&self) -> bool {
        self.edition.load(Relaxed) != 0
    }

    /// Whether a request that moves `bytes` may start. If not, ask again with the same `turn`.
    #[inline]
    pub fn lets_pass(&self, turn: &mut Turn, now: Instant, bytes: usize) -> bool {
        let edition = self.edition.load(Relaxed);
        let start = match turn.0 {
            QueuePosition::Passed => now,
            _ if edition == 0 => now,
            QueuePosition::Booked { start, edition: booked } if booked == edition => start,
            _ => self.book(now, bytes),
        };
        turn.0 = if start <= now { QueuePosition::Passed } else { QueuePosition::Booked { start, edition } };
        start <= now
    }

    /// Lets a request start at once. Later ones wait until it is paid for.
    pub fn overdraw(&self, turn: &mut Turn, now: Instant, bytes: usize) {
        self.lets_pass(turn, now, bytes);
        turn.0 = QueuePosition::Passed;
    }

    /// How long a request that arrived now would wait.
    pub fn wait(&self, now: Instant) -> Duration {
        self.state.lock().wait(now)
    }

    /// For how long it has held up any request. Waits that overlap count once, and each counts as it begins.
    pub fn time_throttled(&self) -> Duration {
        self.state.lock().throttled.0
    }

    /// The time between two requests that move `bytes` each.
    pub fn interval(&self, bytes: usize) -> Duration {
        let [for_request, for_bytes] = self.state.lock().rates.costs(bytes);
        for_request.max(for_bytes)
    }

    fn book(&self, now: Instant, bytes: usize) -> Instant {
        let mut state = self.state.lock();
        let (start, costs) = (now + state.wait(now), state.rates.costs(bytes));
        let counted_until = state.throttled.1.unwrap_or(now).max(now);
        state.throttled = (
            state.throttled.0 + start.saturating_duration_since(counted_until),
            Some(counted_until.max(start)),
        );
        for (paid, cost) in state.paid.iter_mut().zip(costs) {
            *paid = Some(paid.unwrap_or(now).max(now) + cost);
        }
        start
    }
}

impl State {
    fn wait(&self, now: Instant) -> Duration {
        self.paid[0].max(self.paid[1]).unwrap_or(now).saturating_duration_since(now + BURST)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn limited(requests: u64, bytes: u64) -> Throttle {
        let throttle = Throttle::default();
        throttle.set(Rates { requests, bytes });
        throttle
    }

    /// How many requests one connection starts in ten seconds.
    fn started(throttle: &Throttle, bytes: usize) -> usize {
        let (mut now, mut count, mut turn) = (Instant::now(), 0, Turn::default());
        let end = now + Duration::from_secs(10);
        while now < end {
            if throttle.lets_pass(&mut turn, now, bytes) {
                (count, turn) = (count + 1, Turn::default());
            }
            now = turn.retry_time(now).unwrap_or(now);
        }
        count
    }

    #[test]
    fn the_tighter_limit_holds_with_a_tenth_of_a_second_to_spare() {
        assert_eq!([limited(100, 0), limited(100, 1 << 30)].map(|it| started(&it, 4096)), [1010; 2]);
        assert_eq!([limited(0, 40_960), limited(100, 40_960)].map(|it| started(&it, 4096)), [101; 2]);
    }

    #[test]
    fn asking_again_costs_nothing_and_new_rates_end_the_wait() {
        let (throttle, now, mut turn) = (limited(1, 0), Instant::now(), Turn::default());
        assert!(throttle.lets_pass(&mut Turn::default(), now, 0));
        assert!((0..100).all(|_| !throttle.lets_pass(&mut turn, now, 0)));
        assert_eq!(throttle.wait(now), Duration::from_millis(1900));
        throttle.set(Rates { requests: 2, bytes: 0 });
        assert!(throttle.lets_pass(&mut turn, now, 0));
    }

    #[test]
    fn an_overdraft_is_paid_for_by_later_requests() {
        let (throttle, now) = (limited(10, 0), Instant::now());
        (0..51).for_each(|_| throttle.overdraw(&mut Turn::default(), now, 0));
        assert_eq!(throttle.wait(now), Duration::from_secs(5));
        assert_eq!(throttle.time_throttled(), Duration::from_millis(4900));
    }
}
