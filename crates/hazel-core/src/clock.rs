//! Time as a trait, so that a simulator can supply its own.

use std::time::Duration;

/// A monotonic clock.
pub trait Clock {
    /// The time since some fixed moment.
    fn now(&self) -> Duration;

    /// Waits for `duration` to pass.
    async fn sleep(&self, duration: Duration);

    /// Runs `work`, but drops it once `limit` has passed.
    async fn timeout<T>(&self, limit: Duration, work: impl Future<Output = T>) -> Result<T, TimedOut> {
        let expiry = async {
            self.sleep(limit).await;
            Err(TimedOut)
        };
        futures_lite::future::or(async { Ok(work.await) }, expiry).await
    }
}

/// The limit of [`Clock::timeout`] passed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("timed out")]
pub struct TimedOut;
