//! Logging to standard error.

use std::env::{self, VarError};

use tracing::level_filters::LevelFilter;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::layer::SubscriberExt;

use crate::Failure;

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

/// For a step whose failure changes nothing that follows.
pub trait OrLog<T> {
    /// Logs a failure at the debug level. `attempt` says what was tried, as in "remove a draft".
    fn or_log(self, attempt: &str) -> Option<T>;
}

impl<T, E: std::fmt::Display> OrLog<T> for Result<T, E> {
    fn or_log(self, attempt: &str) -> Option<T> {
        self.inspect_err(|error| tracing::debug!(%error, "cannot {attempt}")).ok()
    }
}
