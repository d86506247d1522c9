//! Time as a trait, so that a simulator can supply its own.

use std::future::poll_fn;
use std::pin::pin;
use std::sync::LazyLock;
use std::task::Poll;
use std::time::{Duration, Instant};

/// A monotonic clock.
pub trait Clock {
    /// The time since some fixed moment.
    fn now(&self) -> Duration;

    /// The time, for code that counts in instants.
    fn instant(&self) -> Instant {
        static START: LazyLock<Instant> = LazyLock::new(Instant::now);
        *START + self.now()
    }

    /// Waits for `duration` to pass.
    async fn sleep(&self, duration: Duration);

    /// Runs `work`, but drops it once `limit` has passed.
    async fn timeout<T>(&self, limit: Duration, work: impl Future<Output = T>) -> Result<T, TimedOut> {
        // Polled by hand: each combinator around a request's future would copy its kilobytes once more.
        let (mut work, mut expiry) = (pin!(work), pin!(self.sleep(limit)));
        poll_fn(|context| match work.as_mut().poll(context) {
            Poll::Ready(done) => Poll::Ready(Ok(done)),
            Poll::Pending => expiry.as_mut().poll(context).map(|()| Err(TimedOut)),
        })
        .await
    }
}

/// The limit of [`Clock::timeout`] passed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("timed out")]
pub struct TimedOut;
