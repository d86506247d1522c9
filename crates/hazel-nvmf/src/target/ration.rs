//! Bounds the time that strangers can make the workers spend on Diffie-Hellman.

use std::time::{Duration, Instant};

use parking_lot::Mutex;

/// An exchange takes a worker a few milliseconds.
const INTERVAL: Duration = Duration::from_millis(50);
/// Enough for a host with the most queues, twice.
const BURST: u32 = 130;

/// When all that was granted will have been paid off.
#[derive(Default)]
pub(super) struct Ration(Mutex<Option<Instant>>);

impl Ration {
    pub(super) fn take(&self, now: Instant) -> bool {
        let mut paid_off = self.0.lock();
        let next = paid_off.map_or(now, |time| time.max(now)) + INTERVAL;
        let is_granted = next <= now + BURST * INTERVAL;
        if is_granted {
            *paid_off = Some(next);
        }
        is_granted
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_burst_is_granted_and_then_twenty_a_second() {
        let (ration, start) = (Ration::default(), Instant::now());
        let granted =
            |seconds| (0..1000).filter(|_| ration.take(start + Duration::from_secs(seconds))).count();
        assert_eq!([0, 0, 1, 3600].map(granted), [130, 0, 20, 130]);
    }
}
