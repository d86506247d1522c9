//! Keeps a store open: runs its maintenance, and recovers it in place when the disk fails a vital write.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use hazel_core::{Clock, IoError, VolumeId};
use hazel_store::{Acknowledged, Anchor, Disk, Fault, OpenError, Store};
use parking_lot::Mutex;
use tokio::sync::Notify;

const FIRST_RETRY: Duration = Duration::from_millis(100);
const LAST_RETRY: Duration = Duration::from_secs(2);

/// Holds the store that currently serves a disk.
pub struct Keeper<D, A> {
    /// Empty during recovery, so that the stopped store's memory can go.
    current: Mutex<Option<Arc<Store<D, A>>>>,
    reopened: Notify,
    losses: Mutex<Losses>,
}

/// The times that the disk may have dropped acknowledged writes.
#[derive(Default)]
struct Losses {
    count: u64,
    /// The volumes that have heard of the last one.
    told: BTreeSet<VolumeId>,
}

impl<D: Disk, A: Anchor> Keeper<D, A> {
    /// Takes over an open store. [`run`](Self::run) must follow.
    pub fn new(store: Store<D, A>) -> Self {
        Self { current: Mutex::new(Some(Arc::new(store))), reopened: Notify::new(), losses: Mutex::default() }
    }

    /// The store, unless it is stopped.
    pub fn store(&self) -> Option<Arc<Store<D, A>>> {
        self.current.lock().clone().filter(|store| !store.is_stopped())
    }

    /// Waits until there is a store.
    pub(crate) async fn opened(&self) -> Arc<Store<D, A>> {
        loop {
            let reopened = self.reopened.notified();
            match self.store() {
                Some(store) => return store,
                None => reopened.await,
            }
        }
    }

    /// Runs a volume's flush. It fails if it is the first since writes may have been lost, or was under way then.
    pub(crate) async fn flush<T>(
        &self,
        volume: VolumeId,
        flush: impl Future<Output = Result<T, IoError>>,
    ) -> Result<T, IoError> {
        let before = self.losses.lock().count;
        let flushed = flush.await?;
        let mut losses = self.losses.lock();
        let is_news = losses.count > 0 && losses.told.insert(volume);
        if is_news || losses.count != before { Err(IoError::WriteFailed) } else { Ok(flushed) }
    }

    /// Returns when the store was closed, or with the reason why it will never open again.
    pub async fn run(
        &self,
        clock: &impl Clock,
        reopen: impl AsyncFn(&Acknowledged) -> Result<Store<D, A>, OpenError>,
    ) -> Result<(), OpenError> {
        loop {
            let Some(store) = self.current.lock().clone() else { return Ok(()) };
            match store.maintain(clock).await {
                Fault::Closed => {
                    self.current.lock().take();
                    return Ok(());
                }
                Fault::Abandoned => return Err(Fault::Abandoned.into()),
                fault => tracing::error!("the store has stopped and will recover: {fault}"),
            }
            let acknowledged = store.drained().await;
            let mut lossy = store.has_failed_a_flush();
            drop((store, self.current.lock().take()));

            let mut pause = FIRST_RETRY;
            let store = loop {
                clock.sleep(pause).await;
                match reopen(&acknowledged).await {
                    Ok(store) => break store,
                    Err(error @ (OpenError::Disk(_) | OpenError::Anchor(_) | OpenError::Stopped(_))) => {
                        lossy |= !matches!(error, OpenError::Anchor(_));
                        if pause < LAST_RETRY {
                            tracing::error!("cannot recover yet, and will keep trying: {error}");
                        }
                    }
                    Err(error) => return Err(error),
                }
                pause = LAST_RETRY.min(pause * 2);
            };
            if lossy {
                let mut losses = self.losses.lock();
                *losses = Losses { count: losses.count + 1, told: BTreeSet::new() };
            }
            *self.current.lock() = Some(Arc::new(store));
            self.reopened.notify_waiters();
            tracing::info!("the store has recovered");
        }
    }
}
