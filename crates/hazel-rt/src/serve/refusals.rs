//! Logs refusals at a rate that a flood of them cannot raise.

use std::fmt::Display;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

const WINDOW: Duration = Duration::from_secs(10);
const LINES_PER_WINDOW: u32 = 10;

/// Lets ten lines through every ten seconds, and counts the others.
#[derive(Default)]
pub struct Refusals(Mutex<Window>);

#[derive(Default)]
struct Window {
    started: Option<Instant>,
    lines: u32,
    suppressed: u64,
}

impl Refusals {
    /// Logs a warning, unless there have been too many.
    pub fn log(&self, now: Instant, peer: impl Display, reason: impl Display) {
        if let Some(suppressed) = self.permit(now) {
            tracing::warn!(%peer, suppressed = (suppressed > 0).then_some(suppressed), "{reason}");
        }
    }

    /// Allows a line, and says how many were left out before it.
    pub(super) fn permit(&self, now: Instant) -> Option<u64> {
        let mut window = self.0.lock();
        if window.started.is_none_or(|started| now >= started + WINDOW) {
            (window.started, window.lines) = (Some(now), 0);
        }
        if window.lines == LINES_PER_WINDOW {
            window.suppressed += 1;
            return None;
        }
        window.lines += 1;
        Some(std::mem::take(&mut window.suppressed))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_is_cut_short_and_counted() {
        let (refusals, now) = (Refusals::default(), Instant::now());
        assert_eq!((0..1000).filter_map(|_| refusals.permit(now)).count(), 10);
        assert_eq!(refusals.permit(now + WINDOW), Some(990));
    }
}
