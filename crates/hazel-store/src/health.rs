//! Whether a store still runs. Every wait in it ends when it stops.

use std::io;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use hazel_core::Clock;
use tokio::sync::Notify;

use crate::Fault;

#[derive(Default)]
pub(crate) struct Health {
    fault: OnceLock<Fault>,
    stopped: Notify,
    may_have_lost_cache: AtomicBool,
}

impl Health {
    /// Fails all waiting and later requests. The first fault is the one that is kept.
    pub(crate) fn stop(&self, fault: Fault) -> Fault {
        let fault = self.fault.get_or_init(|| fault).clone();
        self.stopped.notify_waiters();
        fault
    }

    #[inline]
    pub(crate) fn check(&self) -> Result<(), Fault> {
        self.fault.get().map_or(Ok(()), |fault| Err(fault.clone()))
    }

    /// Stops the store if this failed: after such an error, nobody knows what the disk holds.
    pub(crate) fn vital<T>(&self, action: &'static str, result: io::Result<T>) -> Result<T, Fault> {
        result.map_err(|error| self.stop(Fault::Io { action, error: Arc::new(error) }))
    }

    /// The same for an error that may have cost earlier writes: of a flush, of the journal, or of a disk that is away.
    pub(crate) fn vital_to_cache<T>(&self, action: &'static str, result: io::Result<T>) -> Result<T, Fault> {
        self.vital(action, result.inspect_err(|_| self.may_have_lost_cache.store(true, Ordering::SeqCst)))
    }

    pub(crate) fn may_have_lost_cache(&self) -> bool {
        self.may_have_lost_cache.load(Ordering::SeqCst)
    }

    /// Waits for `ready`, which is asked again whenever `signal` wakes its waiters, unless the store stops first.
    pub(crate) async fn until<T>(
        &self,
        signal: &Notify,
        mut ready: impl FnMut() -> Option<T>,
    ) -> Result<T, Fault> {
        loop {
            let (signalled, stopped) = (signal.notified(), self.stopped.notified());
            self.check()?;
            match ready() {
                Some(value) => return Ok(value),
                None => futures_lite::future::or(signalled, stopped).await,
            }
        }
    }

    pub(crate) async fn stopped(&self) -> Fault {
        let Err(fault) = self.until::<std::convert::Infallible>(&self.stopped, || None).await;
        fault
    }

    /// Waits for `time` to pass, unless the store stops first.
    pub(crate) async fn sleep(&self, clock: &impl Clock, time: Duration) -> Result<(), Fault> {
        clock.timeout(time, self.stopped()).await.map_or(Ok(()), Err)
    }
}
