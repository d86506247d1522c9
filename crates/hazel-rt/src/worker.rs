//! Threads that each run a runtime and take tasks from other threads.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::thread::{self, JoinHandle};

use parking_lot::Mutex;
use tokio::sync::{mpsc, oneshot};

use crate::polling::Polling;
use crate::{StartError, executor, spawn};

/// Spawns a task when it is called on the worker.
type Order = Box<dyn FnOnce() + Send>;

/// A thread with its own runtime, which lasts until this is dropped or one of its tasks panics.
///
/// Dropping it drops the tasks, and blocks until the thread has released what they held.
#[derive(Debug)]
pub struct Worker {
    handle: WorkerHandle,
    thread: Option<JoinHandle<()>>,
}

impl Worker {
    /// Starts a thread called `name` and waits until its runtime is up.
    pub fn start(name: &str) -> Result<Self, StartError> {
        Self::start_with(name, None)
    }

    fn start_with(name: &str, polling: Option<Polling>) -> Result<Self, StartError> {
        let (sender, mut orders) = mpsc::unbounded_channel::<Order>();
        let handle = WorkerHandle { orders: Arc::new(Mutex::new(Some(sender))) };
        let closer = CloseOnDrop(handle.clone());
        let (report, started) = std::sync::mpsc::channel();
        let run = move || {
            let _closer = closer;
            let serve = async {
                let _ = report.send(Ok(()));
                while let Some(order) = orders.recv().await {
                    order();
                }
            };
            let _ = report.send(executor::run(serve, polling));
        };
        let thread = thread::Builder::new().name(name.to_owned()).spawn(run).map_err(StartError::Thread)?;
        let worker = Self { handle, thread: Some(thread) };
        started.recv().expect("a worker reports before it runs any task").map(|()| worker)
    }

    /// A way to give this worker tasks, which does not keep it running.
    pub fn handle(&self) -> WorkerHandle {
        self.handle.clone()
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        self.handle.close();
        // A thread cannot wait for itself: a worker that one of its own tasks drops stops soon afterwards.
        if let Some(thread) =
            self.thread.take().filter(|thread| thread.thread().id() != thread::current().id())
        {
            // A panic has been reported already, by the hook and as `WorkerGone`.
            let _ = thread.join();
        }
    }
}

/// Gives tasks to a [`Worker`], from any thread.
#[derive(Clone, Debug)]
pub struct WorkerHandle {
    /// The only sender. Taking it away stops the worker, and lets no order be left in a dead channel.
    orders: Arc<Mutex<Option<mpsc::UnboundedSender<Order>>>>,
}

impl WorkerHandle {
    /// Calls `make` on the worker and runs its future there. Tasks start in the order they were given.
    pub fn spawn<F>(&self, make: impl FnOnce() -> F + Send + 'static) -> Remote<F::Output>
    where
        F: Future<Output: Send + 'static> + 'static,
    {
        let (reply, output) = oneshot::channel();
        let order: Order = Box::new(move || spawn(async move { drop(reply.send(make().await)) }).detach());
        let orders = self.orders.lock().clone();
        if let Some(orders) = orders {
            // A refused order is dropped with `reply`, which the `Remote` reports.
            let _ = orders.send(order);
        }
        Remote(output)
    }

    fn close(&self) {
        // Dropping the sender may drop orders, whose destructors must not find the lock held.
        let sender = self.orders.lock().take();
        drop(sender);
    }
}

struct CloseOnDrop(WorkerHandle);

impl Drop for CloseOnDrop {
    fn drop(&mut self) {
        self.0.close();
    }
}

/// The output of a task on a worker, to be awaited on any executor. Dropping it leaves the task running.
#[derive(Debug)]
pub struct Remote<T>(oneshot::Receiver<T>);

impl<T> Future for Remote<T> {
    type Output = Result<T, WorkerGone>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        Pin::new(&mut self.0).poll(cx).map_err(|_| WorkerGone)
    }
}

/// The worker was dropped, or one of its tasks panicked.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the worker thread stopped before the task finished")]
pub struct WorkerGone;

/// A pool of [`Worker`]s, which all stop when it is dropped.
#[derive(Debug)]
pub struct Workers {
    handles: Vec<WorkerHandle>,
    _workers: Vec<Worker>,
}

impl Workers {
    /// Starts `count` workers, called `name-0`, `name-1` and so on. Unlike a lone [`Worker`], they poll
    /// between requests that follow each other closely.
    pub fn start(name: &str, count: usize) -> Result<Self, StartError> {
        let workers =
            (0..count).map(|index| Worker::start_with(&format!("{name}-{index}"), Some(Polling::default())));
        let workers = workers.collect::<Result<Vec<_>, _>>()?;
        Ok(Self { handles: workers.iter().map(Worker::handle).collect(), _workers: workers })
    }

    /// One handle for each worker.
    pub fn handles(&self) -> &[WorkerHandle] {
        &self.handles
    }
}

impl Drop for Workers {
    fn drop(&mut self) {
        // All are told before any is joined, so that they wind down together.
        self.handles.iter().for_each(WorkerHandle::close);
    }
}
