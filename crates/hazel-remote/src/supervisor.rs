//! Keeps a store open: runs its maintenance, and recovers it in place when the disk fails a vital write.

use std::sync::Arc;
use std::time::Duration;

use hazel_core::Clock;
use hazel_store::{Anchor, Disk, Fault, LastRun, OpenError, Store};
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::sync::futures::Notified;

const FIRST_RETRY: Duration = Duration::from_millis(100);
const LAST_RETRY: Duration = Duration::from_secs(2);

/// Holds the store that currently serves a disk. It outlives them all, so that requests can wait for the next.
pub struct Supervisor<D, A> {
    /// Empty during recovery, so that the stopped store's memory can go.
    current: Mutex<Option<Arc<Store<D, A>>>>,
    changed: Notify,
}

impl<D, A> Default for Supervisor<D, A> {
    fn default() -> Self {
        Self { current: Mutex::default(), changed: Notify::new() }
    }
}

impl<D: Disk, A: Anchor> Supervisor<D, A> {
    /// Takes over an open store, after which [`run`](Self::run) must follow, or lets go of the one it has.
    pub fn replace(&self, store: Option<Store<D, A>>) {
        let old = std::mem::replace(&mut *self.current.lock(), store.map(Arc::new));
        drop(old);
        self.changed.notify_waiters();
    }

    /// The store, unless it is stopped.
    pub fn store(&self) -> Option<Arc<Store<D, A>>> {
        self.current.lock().clone().filter(|store| !store.is_stopped())
    }

    /// Resolves at the first replacement after this call.
    pub(crate) fn changed(&self) -> Notified<'_> {
        self.changed.notified()
    }

    /// Waits until there is a store.
    pub(crate) async fn opened(&self) -> Arc<Store<D, A>> {
        loop {
            let changed = self.changed();
            match self.store() {
                Some(store) => return store,
                None => changed.await,
            }
        }
    }

    /// Returns when the store was closed, or with the reason why it will never open again.
    ///
    /// It calls `note_lost_cache` as soon as the disk may have dropped writes, since this process may not live to
    /// see it back.
    pub async fn run(
        &self,
        clock: &impl Clock,
        note_lost_cache: impl AsyncFn(),
        reopen: impl AsyncFn(LastRun<'_>) -> Result<Store<D, A>, OpenError>,
    ) -> Result<(), OpenError> {
        loop {
            let Some(store) = self.current.lock().clone() else { return Ok(()) };
            let mut may_have_lost_cache = false;
            let mut note = async |is_lost: bool| {
                if is_lost && !std::mem::replace(&mut may_have_lost_cache, true) {
                    note_lost_cache().await;
                }
                may_have_lost_cache
            };
            // Maintenance first waits for its I/O, which a failing disk may hold for long.
            let noting = async {
                store.stopped().await;
                note(store.may_have_lost_cache()).await
            };
            match futures_lite::future::zip(store.maintain(clock), noting).await.0 {
                Fault::Closed => return Ok(()),
                Fault::Abandoned => return Err(Fault::Abandoned.into()),
                fault => tracing::error!("the store has stopped and will recover: {fault}"),
            }
            note(store.may_have_lost_cache()).await;
            let acknowledged = store.drained().await;
            let mut is_lost = store.may_have_lost_cache();
            drop(store);
            self.replace(None);

            let mut pause = FIRST_RETRY;
            let store = loop {
                let may_have_lost_cache = note(is_lost).await;
                clock.sleep(pause).await;
                match reopen(LastRun { acknowledged: Some(&acknowledged), may_have_lost_cache }).await {
                    Ok(store) => break store,
                    Err(error @ (OpenError::Disk(_) | OpenError::Anchor(_) | OpenError::Stopped(_))) => {
                        is_lost = !matches!(error, OpenError::Anchor(_));
                        if pause < LAST_RETRY {
                            tracing::error!("cannot recover yet, and will keep trying: {error}");
                        }
                    }
                    Err(error) => return Err(error),
                }
                pause = LAST_RETRY.min(pause * 2);
            };
            self.replace(Some(store));
            tracing::info!("the store has recovered");
        }
    }
}
