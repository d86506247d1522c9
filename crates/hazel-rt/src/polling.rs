//! Decides whether a thread with nothing to do looks again at once, or sleeps.
//!
//! Waking a sleeping thread takes longer than serving a request, so a thread polls for as long as its work keeps
//! arriving within a short window. Between two looks it yields, since whoever is to send the next request may need
//! this core. A thread that has yielded is not woken ahead of others, though, so on a crowded core it sleeps.

use std::time::{Duration, Instant};

const WINDOW: Duration = Duration::from_micros(75);
/// The window while a disk has a request. It covers a deep queue of an SSD, but not one that is held to a rate.
const DISK_WINDOW: Duration = Duration::from_micros(500);
/// After losing its core for a while, a thread does not poll for this many times as long.
const PENALTY: u32 = 10;
const LONGEST_PAUSE: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(crate) struct Polling {
    idle_since: Option<Instant>,
    last_wait: Option<Duration>,
    /// When it last chose to poll, during this wait.
    last_look: Option<Instant>,
    paused_until: Option<Instant>,
}

impl Polling {
    /// The thread has nothing to do. Returns whether it should poll.
    pub(crate) fn idle(&mut self, now: Instant, awaits_disk: bool) -> bool {
        self.pause_if_crowded(now);
        let waited = now - *self.idle_since.get_or_insert(now);
        let window = if awaits_disk { DISK_WINDOW } else { WINDOW };
        let polls = self.last_wait.is_some_and(|last| last.max(waited) < window)
            && self.paused_until.is_none_or(|end| end <= now);
        self.last_look = polls.then_some(now);
        polls
    }

    /// The thread has found work.
    pub(crate) fn busy(&mut self, now: Instant) {
        self.pause_if_crowded(now);
        if let Some(since) = self.idle_since.take() {
            self.last_wait = Some(now - since);
        }
    }

    fn pause_if_crowded(&mut self, now: Instant) {
        if let Some(away) = self.last_look.take().map(|look| now - look).filter(|&away| away > 2 * WINDOW) {
            self.paused_until = Some(now + (away * PENALTY).min(LONGEST_PAUSE));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MICRO: Duration = Duration::from_micros(1);

    /// Waits for work that comes after `gap`, and returns for how long it polled.
    fn wait(polling: &mut Polling, now: &mut Instant, gap: Duration) -> Duration {
        wait_for(polling, now, gap, false)
    }

    fn wait_for(polling: &mut Polling, now: &mut Instant, gap: Duration, is_disk: bool) -> Duration {
        let start = *now;
        while *now < start + gap && polling.idle(*now, is_disk) {
            *now += MICRO;
        }
        let polled = *now - start;
        *now = start + gap;
        polling.busy(*now);
        polled
    }

    #[test]
    fn it_polls_only_while_work_keeps_coming() {
        let (mut polling, mut now) = (Polling::default(), Instant::now());
        let polled = [20, 20, 1000, 1000, 20, 20].map(|gap| wait(&mut polling, &mut now, gap * MICRO));
        assert_eq!(polled, [0, 20, 75, 0, 0, 20].map(|micros| micros * MICRO));
    }

    #[test]
    fn it_polls_for_longer_while_a_fast_disk_is_at_work() {
        let (mut polling, mut now) = (Polling::default(), Instant::now());
        let polled = [200, 200, 900, 900, 200].map(|gap| wait_for(&mut polling, &mut now, gap * MICRO, true));
        assert_eq!(polled, [0, 200, 500, 0, 0].map(|micros| micros * MICRO));
        assert!(wait(&mut polling, &mut now, 200 * MICRO).is_zero());
    }

    #[test]
    fn it_sleeps_for_a_while_after_losing_its_core() {
        let (mut polling, mut now) = (Polling::default(), Instant::now());
        wait(&mut polling, &mut now, 20 * MICRO);
        assert!(polling.idle(now, false));
        now += 3000 * MICRO;
        polling.busy(now);

        let lost_at = now;
        while wait(&mut polling, &mut now, 20 * MICRO).is_zero() {}
        assert_eq!(now - lost_at, 3000 * MICRO * PENALTY + 20 * MICRO);
    }
}
