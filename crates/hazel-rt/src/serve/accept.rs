//! Accepts connections and deals them out to the workers.

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::Duration;

use futures_lite::FutureExt;
use tokio::sync::Notify;

use super::Claimant;
use crate::{RateLimit, WorkerHandle, sleep};

/// An error such as running out of descriptors lasts a while.
const BACKOFF: Duration = Duration::from_millis(100);

/// The listeners and connections of one server.
pub struct Acceptor {
    workers: Vec<WorkerHandle>,
    next_worker: AtomicUsize,
    connection_limit: usize,
    listeners: Arc<Census>,
    connections: Arc<Census>,
    failures: RateLimit,
    stopping: AtomicBool,
    stopped: Notify,
}

/// Room for one connection, on the worker whose turn it is.
pub struct Seat<'a> {
    worker: &'a WorkerHandle,
    counted: Counted,
}

impl Acceptor {
    /// An acceptor that listens nowhere yet, or `None` if there are no workers.
    pub fn new(workers: &[WorkerHandle], connection_limit: usize) -> Option<Arc<Self>> {
        (!workers.is_empty()).then(|| {
            Arc::new(Self {
                workers: workers.to_vec(),
                next_worker: 0.into(),
                connection_limit,
                listeners: Arc::default(),
                connections: Arc::default(),
                failures: RateLimit::default(),
                stopping: false.into(),
                stopped: Notify::new(),
            })
        })
    }

    /// Until [`stop`](Self::stop), gives `deal` each connection that `accept` returns, and a seat unless the
    /// limit is reached or descriptors are short.
    pub fn listen<S>(
        self: &Arc<Self>,
        accept: impl AsyncFn() -> io::Result<S> + Send + 'static,
        deal: impl Fn(S, Result<Seat<'_>, NoSeat>) -> io::Result<()> + Send + 'static,
    ) {
        let (this, counted) = (self.clone(), self.listeners.enter(usize::MAX));
        self.workers[0].spawn(move || async move {
            this.stopped().or(this.accept_all(accept, deal)).await;
            drop(counted);
        });
    }

    async fn accept_all<S>(
        &self,
        accept: impl AsyncFn() -> io::Result<S>,
        deal: impl Fn(S, Result<Seat<'_>, NoSeat>) -> io::Result<()>,
    ) {
        loop {
            match accept().await {
                Ok(stream) => {
                    if let Err(error) = deal(stream, self.seat()) {
                        tracing::debug!(%error, "lost a connection while accepting it");
                    }
                }
                Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => {}
                Err(error) => {
                    if self.failures.admit().is_some() {
                        tracing::warn!(%error, "cannot accept a connection");
                    }
                    sleep(BACKOFF).await;
                }
            }
        }
    }

    fn seat(&self) -> Result<Seat<'_>, NoSeat> {
        if !Claimant::Data.has_room() {
            if self.failures.admit().is_some() {
                tracing::warn!(
                    "too few file descriptors are left for a connection; raise `ulimit -n` or LimitNOFILE="
                );
            }
            return Err(NoSeat::Descriptors);
        }
        let counted =
            self.connections.enter(self.connection_limit).ok_or(NoSeat::Limit(self.connection_limit))?;
        let worker = &self.workers[self.next_worker.fetch_add(1, SeqCst) % self.workers.len()];
        Ok(Seat { worker, counted })
    }

    /// Closes the listeners. The connections have to end by themselves.
    pub fn stop(&self) {
        self.stopping.store(true, SeqCst);
        self.stopped.notify_waiters();
    }

    /// Resolves once [`stop`](Self::stop) has been called.
    pub async fn stopped(&self) {
        let stopped = self.stopped.notified();
        if !self.stopping.load(SeqCst) {
            stopped.await;
        }
    }

    /// Resolves once no listener or connection is left.
    pub async fn all_closed(&self) {
        self.listeners.empty().await;
        self.connections.empty().await;
    }
}

impl Seat<'_> {
    /// Runs a connection on the worker. The seat is free again when it ends.
    pub fn spawn<F: Future<Output = ()> + 'static>(self, serve: impl FnOnce() -> F + Send + 'static) {
        let Self { worker, counted } = self;
        worker.spawn(move || async move {
            serve().await;
            drop(counted);
        });
    }
}

/// Counts the sockets of one kind.
#[derive(Default)]
struct Census {
    open: AtomicUsize,
    emptied: Notify,
}

struct Counted(Arc<Census>);

impl Census {
    fn enter(self: &Arc<Self>, limit: usize) -> Option<Counted> {
        self.open.fetch_update(SeqCst, SeqCst, |open| (open < limit).then(|| open + 1)).ok()?;
        Some(Counted(self.clone()))
    }

    async fn empty(&self) {
        loop {
            let emptied = self.emptied.notified();
            if self.open.load(SeqCst) == 0 {
                return;
            }
            emptied.await;
        }
    }
}

impl Drop for Counted {
    fn drop(&mut self) {
        if self.0.open.fetch_sub(1, SeqCst) == 1 {
            self.0.emptied.notify_waiters();
        }
    }
}

/// Why a connection is not served.
#[derive(Clone, Copy, Debug, thiserror::Error)]
pub enum NoSeat {
    /// As many as may be are open.
    #[error("{0} are open already")]
    Limit(usize),
    /// The process is close to its limit on open files.
    #[error("too few file descriptors are left")]
    Descriptors,
}
