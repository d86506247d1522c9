//! Keeps peers from flooding the log.

use std::fmt::Display;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

const WINDOW: Duration = Duration::from_secs(10);
const LINES_PER_WINDOW: u32 = 10;

/// Lets ten log lines through every ten seconds, and counts the others.
///
/// ```
/// static REFUSALS: hazel_rt::RateLimit = hazel_rt::RateLimit::new();
/// if let Some(suppressed) = REFUSALS.admit() {
///     tracing::warn!(suppressed, "refused a connection");
/// }
/// ```
#[derive(Debug)]
pub struct RateLimit(Mutex<Window>);

#[derive(Debug)]
struct Window {
    length: Duration,
    opened: Option<Instant>,
    admitted: u32,
    suppressed: u64,
}

impl RateLimit {
    /// A limit that has let nothing through yet.
    pub const fn new() -> Self {
        Self::per(WINDOW)
    }

    /// One whose ten lines are for another length of time.
    pub const fn per(length: Duration) -> Self {
        Self(Mutex::new(Window { length, opened: None, admitted: 0, suppressed: 0 }))
    }

    /// If a line may be logged now, the number of lines suppressed since the last one.
    pub fn admit(&self) -> Option<u64> {
        self.0.lock().admit(Instant::now())
    }

    /// Logs a warning about a peer, unless there have been too many.
    pub fn warn(&self, peer: impl Display, reason: impl Display) {
        if let Some(suppressed) = self.admit() {
            tracing::warn!(%peer, suppressed = (suppressed > 0).then_some(suppressed), "{reason}");
        }
    }
}

impl Default for RateLimit {
    fn default() -> Self {
        Self::new()
    }
}

impl Window {
    fn admit(&mut self, now: Instant) -> Option<u64> {
        if self.opened.is_none_or(|opened| now - opened >= self.length) {
            self.opened = Some(now);
            self.admitted = 0;
        }
        if self.admitted == LINES_PER_WINDOW {
            self.suppressed += 1;
            return None;
        }
        self.admitted += 1;
        Some(std::mem::take(&mut self.suppressed))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_is_cut_and_counted() {
        let (mut window, start) = (RateLimit::new().0.into_inner(), Instant::now());
        assert_eq!((0..25).filter_map(|_| window.admit(start)).count(), 10);
        assert_eq!(window.admit(start + WINDOW), Some(15));
        assert_eq!(window.admit(start + WINDOW), Some(0));
    }
}
