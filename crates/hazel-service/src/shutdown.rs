//! Telling every part of a service to stop.

use tokio::sync::watch;

/// A request to stop, shared by all its clones. It needs no runtime.
#[derive(Clone, Debug, Default)]
pub struct Shutdown(watch::Sender<bool>);

impl Shutdown {
    /// One that only [`request`](Self::request) triggers. Signals trigger the one from
    /// [`run_main`](crate::run_main).
    pub fn new() -> Self {
        Self::default()
    }

    /// Asks every holder to stop.
    pub fn request(&self) {
        self.0.send_replace(true);
    }

    /// Whether a stop was requested.
    pub fn is_requested(&self) -> bool {
        *self.0.borrow()
    }

    /// Completes once a stop was requested. Works on any executor.
    pub async fn requested(&self) {
        // This fails only when every sender is gone, and `self` is one.
        let _ = self.0.subscribe().wait_for(|&requested| requested).await;
    }
}

/// Waits for a channel's next value. Once its sender is gone there is none, so a loop on this does not spin.
pub async fn changed<T>(receiver: &mut watch::Receiver<T>) {
    if receiver.changed().await.is_err() {
        std::future::pending().await
    }
}

#[cfg(test)]
mod tests {
    use futures_lite::future::{block_on, poll_once};

    use super::*;

    #[test]
    fn a_request_reaches_early_and_late_waiters() {
        let shutdown = Shutdown::new();
        let mut early = Box::pin(shutdown.requested());
        assert!(block_on(poll_once(&mut early)).is_none());
        let clone = shutdown.clone();
        std::thread::spawn(move || clone.request());
        block_on(early);
        block_on(shutdown.requested());
        assert!(shutdown.is_requested());
    }
}
