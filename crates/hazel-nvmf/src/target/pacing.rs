//! Keeps a host's commands from timing out for good behind a subsystem's throttle.
//!
//! Linux gives a command 30 s, then connects again and resends it, and without multipath does that only five
//! times. So a limited subsystem advises short queues. A host that still gives up on a backlog, as one that connected
//! before the limit was set may, has that backlog served at once by its next controller. The throttle is overdrawn
//! by that, and the host is told "busy" until it is paid off: a host that is reconnecting counts no timeouts.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use hazel_rt::serve::{Throttle, Turn};
use parking_lot::Mutex;

use super::Limits;
use crate::Nqn;

/// The wait that a host is taken to bear: half of what Linux does.
const BEARABLE_WAIT: Duration = Duration::from_secs(15);
/// A host asks for the depth before it says how many queues it wants. This many are taken to be busy at a time.
const BUSY_QUEUES: u32 = 16;
/// Linux keeps two entries of a queue for itself.
const SMALLEST_DEPTH: u16 = 8;
/// Host names are only claims, so their number needs a bound.
const MAX_OVERRUN_HOSTS: usize = 1024;

/// A subsystem's throttle, and the hosts that have given up behind it.
pub(super) struct Pacing {
    pub(super) throttle: Arc<Throttle>,
    overrun: Mutex<HashSet<Nqn>>,
}

/// How a new controller starts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Start {
    Paced,
    /// Each of its queues may start a queue's worth of commands at once.
    Overdrawing,
}

impl Pacing {
    pub(super) fn new(throttle: Arc<Throttle>) -> Self {
        Self { throttle, overrun: Mutex::default() }
    }

    /// The depth of queues whose commands all start in time.
    pub(super) fn advised_depth(&self, limits: &Limits) -> u16 {
        let round = self.throttle.interval(limits.transfer_bytes) * BUSY_QUEUES;
        let depth = BEARABLE_WAIT.as_nanos().checked_div(round.as_nanos()).and_then(|it| it.try_into().ok());
        depth.unwrap_or(u16::MAX).max(SMALLEST_DEPTH).min(limits.queue_depth)
    }

    /// Returns `None` if `host` has to wait before it gets a controller.
    pub(super) fn start(&self, host: &Nqn, now: Instant) -> Option<Start> {
        let mut overrun = self.overrun.lock();
        if !overrun.contains(host) {
            return Some(Start::Paced);
        }
        (self.throttle.wait(now) < BEARABLE_WAIT && overrun.remove(host)).then_some(Start::Overdrawing)
    }
}

/// One I/O queue's way through the throttle.
pub(super) struct Pace {
    /// How many commands may still start without waiting, and until when.
    overdraft: (u16, Instant),
    is_held_back: bool,
    /// The first and the last time that a command was held back, since the queue last had a rest from that.
    backlog: Option<(Instant, Instant)>,
}

impl Pace {
    /// A queue that is not held back for this long has caught up. One that waits asks every second.
    const REST: Duration = Duration::from_secs(3);

    pub(super) fn new(start: Start, limits: &Limits, now: Instant) -> Self {
        let commands = if start == Start::Overdrawing { limits.queue_depth } else { 0 };
        // Linux gives the backlog of a reconnect as long as a command.
        Self { overdraft: (commands, now + 2 * BEARABLE_WAIT), is_held_back: false, backlog: None }
    }

    pub(super) fn lets_pass(&mut self, pacing: &Pacing, turn: &mut Turn, now: Instant, bytes: usize) -> bool {
        self.is_held_back = false;
        if pacing.throttle.lets_pass(turn, now, bytes) {
            return true;
        }
        if let (commands @ 1.., until) = self.overdraft
            && now < until
        {
            self.overdraft.0 = commands - 1;
            pacing.throttle.overdraw(turn, now, bytes);
            return true;
        }
        self.is_held_back = true;
        self.backlog = Some((self.backlogged_since(now).unwrap_or(now), now));
        false
    }

    fn backlogged_since(&self, now: Instant) -> Option<Instant> {
        self.backlog.filter(|&(_, last)| now < last + Self::REST).map(|(first, _)| first)
    }

    /// Notes that the queue of `host` is lost.
    pub(super) fn report_lost(&self, pacing: &Pacing, host: &Nqn, now: Instant) {
        if self.is_held_back && self.backlogged_since(now).is_some_and(|first| now >= first + BEARABLE_WAIT) {
            let mut overrun = pacing.overrun.lock();
            if overrun.len() < MAX_OVERRUN_HOSTS {
                overrun.insert(host.clone());
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use hazel_rt::serve::Rates;

    use super::*;

    fn pacing(requests: u64, bytes: u64) -> Pacing {
        let pacing = Pacing::new(Arc::default());
        pacing.throttle.set(Rates { requests, bytes });
        pacing
    }

    #[test]
    fn tighter_limits_get_shorter_queues() {
        let rates = [(0, 0), (0, 100 << 20), (100, 0), (0, 2 << 20), (1, 1)];
        let depths = rates.map(|(requests, bytes)| pacing(requests, bytes).advised_depth(&Limits::default()));
        assert_eq!(depths, [128, 128, 93, 15, 8]);
    }

    /// Plays Linux with one full queue, which it fills again after each controller that it gives up.
    #[test]
    fn no_command_times_out_twice_and_the_rate_still_holds() {
        let (pacing, host, limits) = (pacing(1, 0), Nqn::discovery(), Limits::default());
        let (first, second) = (Instant::now(), Duration::from_secs(1));
        let (mut now, mut started) = (first, 0);
        for _ in 0..10 {
            assert_eq!(pacing.start(&host, now), Some(Start::Paced));
            let (mut pace, mut turn, mut left) =
                (Pace::new(Start::Paced, &limits, now), Turn::default(), 127);
            for _ in 0..30 {
                while pace.lets_pass(&pacing, &mut turn, now, 0) {
                    (turn, left) = (Turn::default(), left - 1);
                }
                now += second;
            }
            pace.report_lost(&pacing, &host, now);
            let start = loop {
                match pacing.start(&host, now) {
                    Some(start) => break start,
                    None => now += second,
                }
            };
            let mut pace = Pace::new(start, &limits, now);
            assert!((0..left).all(|_| pace.lets_pass(&pacing, &mut Turn::default(), now, 0)));
            started += 127;
            assert!(started <= (now - first).as_secs() + 127 + BEARABLE_WAIT.as_secs());
        }
    }
}
