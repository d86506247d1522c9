//! Calls to whichever of several equal servers answers, on a thread of their own.

use std::error::Error;
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use hazel_service::config::BadSetting;
use hazel_service::{ResolveError, Shutdown};
use tokio::runtime::{Builder, Handle};
use tokio::task::coop::unconstrained;
use tonic::{Code, Response, Status};

use super::{Channel, while_progressing};

/// Why a client was not made.
#[derive(Debug, thiserror::Error)]
pub enum StartError {
    /// It has nowhere to connect to.
    #[error("{0}")]
    NoAddress(#[source] BadSetting),
    /// An address can never be reached by this build.
    #[error(transparent)]
    Address(#[from] ResolveError),
    /// The system has no thread or file descriptor left.
    #[error("cannot start the thread that makes calls")]
    Thread(#[from] io::Error),
}

/// Whether a call failed on its way, or at a server that cannot serve now, so that another might take it.
pub(crate) fn is_unreachable(status: &Status) -> bool {
    // The last two also stand for a reply that was cut short.
    status.source().is_some()
        || crate::refusal_in(status).is_none()
            && matches!(
                status.code(),
                Code::Unavailable | Code::Cancelled | Code::DeadlineExceeded | Code::Unknown | Code::Internal
            )
}

/// Calls may be awaited on any executor, and do not depend on another runtime making progress.
pub(crate) struct Failover {
    servers: Vec<(String, Channel)>,
    current: AtomicUsize,
    /// How long a server may make no progress. The last one that a call tries gets twice as long.
    time_limit: Duration,
    runtime: Handle,
    stop: Shutdown,
}

impl Failover {
    /// `key` is the setting that lists the servers.
    pub(crate) fn start(
        key: &'static str,
        servers: Vec<(String, Channel)>,
        time_limit: Duration,
    ) -> Result<Arc<Self>, StartError> {
        if servers.is_empty() {
            return Err(StartError::NoAddress(BadSetting { key, problem: "has no address".into() }));
        }
        let stop = Shutdown::new();
        let stopped = stop.clone();
        let (started, outcome) = std::sync::mpsc::channel();
        // Built on its thread, since a runtime must not be dropped inside another, as it could be on failure.
        std::thread::Builder::new().name("hazel-calls".into()).spawn(move || {
            match Builder::new_current_thread().enable_all().thread_name("hazel-calls-io").build() {
                Ok(runtime) => {
                    drop(started.send(Ok(runtime.handle().clone())));
                    runtime.block_on(stopped.requested());
                }
                Err(error) => drop(started.send(Err(error))),
            }
        })?;
        let runtime = outcome.recv().map_err(io::Error::other)??;
        Ok(Arc::new(Self { servers, current: 0.into(), time_limit, runtime, stop }))
    }

    /// The server that the next call tries first.
    pub(crate) fn current(&self) -> &(String, Channel) {
        &self.servers[self.current.load(Ordering::Relaxed)]
    }

    /// Tries each server once, so a call may take effect more than once. An error comes with its server's name.
    pub(crate) async fn call<T, F>(&self, call: impl Fn(Channel) -> F) -> Result<T, (&str, Status)>
    where
        T: Send + 'static,
        F: Future<Output = Result<Response<T>, Status>> + Send + 'static,
    {
        let (first, count) = (self.current.load(Ordering::Relaxed), self.servers.len());
        let (mut tried, mut explained) = (0, None);
        loop {
            let index = (first + tried) % count;
            let (name, channel) = &self.servers[index];
            let time_limit = if tried + 1 == count { 2 * self.time_limit } else { self.time_limit };
            let call = while_progressing(time_limit, call(channel.clone()));
            // Tokio makes a task yield after 128 steps. One that blocks on this call cannot, and would wait for ever.
            let outcome = match unconstrained(self.runtime.spawn(call)).await {
                Ok(Ok(outcome)) => outcome.map(Response::into_inner),
                Ok(Err(stalled)) => {
                    channel.hang_up();
                    Err(Status::unavailable(stalled.to_string()))
                }
                Err(error) => Err(Status::unavailable(error.to_string())),
            };
            tried += 1;
            let failed = outcome.as_ref().is_err_and(is_unreachable);
            self.current.store((index + usize::from(failed)) % count, Ordering::Relaxed);
            match outcome.map_err(|status| (name.as_str(), status)) {
                outcome if !failed => return outcome,
                outcome if tried == count => return explained.map_or(outcome, Err),
                // A server that says why it has failed tells more than a later one that cannot be reached.
                outcome => {
                    explained = explained.or(outcome.err().filter(|(_, status)| status.source().is_none()))
                }
            }
        }
    }

    /// Runs a task that nobody waits for.
    pub(crate) fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        self.runtime.spawn(task);
    }
}

impl Drop for Failover {
    fn drop(&mut self) {
        self.stop.request();
    }
}
