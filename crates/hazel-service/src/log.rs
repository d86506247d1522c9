//! Logging to standard error, and keeping peers from flooding it.

use std::env::{self, VarError};
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use tracing::level_filters::LevelFilter;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::layer::SubscriberExt;

use crate::Failure;

const WINDOW: Duration = Duration::from_secs(10);
const LINES_PER_WINDOW: u32 = 10;

pub(crate) fn init() -> Result<(), Failure> {
    let level = match env::var("HAZEL_LOG") {
        Err(VarError::NotPresent) => Some(LevelFilter::INFO),
        Ok(text) if text.is_empty() => Some(LevelFilter::INFO),
        text => text.ok().and_then(|text| text.parse().ok()),
    };
    let level =
        level.ok_or_else(|| Failure::usage("HAZEL_LOG must be off, error, warn, info, debug or trace"))?;
    // At their finer levels, libraries may print what they carry, and that includes keys.
    let targets = Targets::new().with_default(level.min(LevelFilter::WARN)).with_target("hazel", level);
    let lines = tracing_subscriber::fmt::layer()
        .with_ansi(false)
        .with_writer(std::io::stderr)
        // Its report of a failed write would panic when standard error is closed or its disk is full.
        .log_internal_errors(false);
    Ok(tracing::subscriber::set_global_default(tracing_subscriber::registry().with(lines).with(targets))?)
}

/// Lets ten log lines through every ten seconds, and counts the others.
///
/// ```
/// static REFUSALS: hazel_service::RateLimit = hazel_service::RateLimit::new();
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
        self.0.lock().unwrap_or_else(PoisonError::into_inner).admit(Instant::now())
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
        let (mut window, start) = (RateLimit::new().0.into_inner().unwrap(), Instant::now());
        assert_eq!((0..25).filter_map(|_| window.admit(start)).count(), 10);
        assert_eq!(window.admit(start + WINDOW), Some(15));
        assert_eq!(window.admit(start + WINDOW), Some(0));
    }
}
