//! The I/O queues of a shared controller, and one session's way through them.
//!
//! Each thread opens a few, and gives each new session the one with the fewest. A session may fill only a part of its
//! queue, and flushes, which may wait for the broker, leave room for the rest. So one volume in trouble stalls no other.

use std::cell::{Cell, OnceCell, RefCell};
use std::rc::{Rc, Weak};
use std::sync::atomic::{AtomicU16, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use futures_lite::future::{or, pending};
use hazel_buf::SharedBuf;
use hazel_link::{BYTES_PER_SLOT, QUEUES_PER_THREAD, QueueName, SESSION_DEPTH, SessionNumber, Transport};
use hazel_nvmf::host::{self, Completion, IoQueue};
use hazel_nvmf::{Command, Payload, opcode};
use hazel_service::Shutdown;
use tokio::sync::{Notify, Semaphore};

use crate::Ticket;
use crate::per_thread::PerThread;

/// How long a silent server keeps a connection, or an attempt at one. Tenants can wait out a few of these.
pub(super) const SILENCE: Duration = Duration::from_secs(5);
/// What the longest command takes of its session's slots.
const MOST_SLOTS: u16 = 4;

/// What all threads share of a controller.
pub(super) struct Queues {
    ticket: host::Ticket,
    last_id: AtomicU16,
    opened: PerThread<RefCell<Vec<Weak<SharedQueue>>>>,
    /// A controller that loses one queue takes no more I/O on any.
    failure: OnceLock<host::Error>,
    failed: Shutdown,
}

struct SharedQueue {
    /// Set once it is open.
    io: OnceCell<IoQueue>,
    opened: Shutdown,
    flushes: Semaphore,
    completions: Cell<u64>,
    /// Tells its task that a command was given up on.
    doubted: Notify,
    controller: Arc<Queues>,
}

impl Queues {
    pub(super) fn new(ticket: host::Ticket) -> Arc<Self> {
        let opened = PerThread::new(RefCell::default);
        Arc::new(Self {
            ticket,
            last_id: 0.into(),
            opened,
            failure: OnceLock::new(),
            failed: Shutdown::new(),
        })
    }

    /// Has the controller closed. The first cause stands.
    pub(super) fn fail(&self, cause: host::Error) {
        self.failure.get_or_init(|| cause);
        self.failed.request();
    }

    pub(super) fn has_failed(&self) -> bool {
        self.failure.get().is_some()
    }

    /// Resolves with the cause once it has failed or was closed.
    pub(super) async fn closed(&self) -> host::Error {
        let failed = async {
            self.failed.requested().await;
            self.failure.get().cloned().unwrap_or(host::Error::Closed)
        };
        or(failed, self.ticket.closed()).await
    }

    /// This thread's queue with the fewest sessions, or a new one if all have some.
    fn least_used(self: &Arc<Self>) -> Rc<SharedQueue> {
        let opened = self.opened.get();
        let mut opened = opened.borrow_mut();
        let may_open = opened.len() < QUEUES_PER_THREAD.into();
        // The task that watches a queue holds it too.
        let least = opened
            .iter()
            .min_by_key(|queue| queue.strong_count())
            .filter(|it| it.strong_count() == 1 || !may_open);
        least.and_then(Weak::upgrade).unwrap_or_else(|| {
            let queue = self.open();
            opened.push(Rc::downgrade(&queue));
            queue
        })
    }

    /// A task opens it, since a queue that is dropped half open takes its controller with it.
    fn open(self: &Arc<Self>) -> Rc<SharedQueue> {
        let queue = Rc::new(SharedQueue {
            io: OnceCell::new(),
            opened: Shutdown::new(),
            flushes: Semaphore::new(usize::from(self.ticket.info().queue_depth).div_ceil(4) * 3),
            completions: 0.into(),
            doubted: Notify::new(),
            controller: self.clone(),
        });
        let (watched, id) = (queue.clone(), self.last_id.fetch_add(1, Ordering::SeqCst).wrapping_add(1));
        hazel_rt::spawn(async move {
            let cause = match watched.controller.ticket.open(id).await {
                Ok(io) => {
                    let io = watched.io.get_or_init(|| io);
                    watched.opened.request();
                    or(io.closed(), watched.found_dead()).await
                }
                Err(cause) => cause,
            };
            watched.controller.fail(cause);
        })
        .detach();
        queue
    }
}

impl SharedQueue {
    async fn submit(
        &self,
        command: Command,
        payload: Payload<SharedBuf>,
        expected_len: usize,
    ) -> Result<Completion, host::Error> {
        let completion =
            self.io.get().ok_or(host::Error::Closed)?.submit(command, payload, expected_len).await;
        self.completions.update(|count| count + 1);
        completion
    }

    /// Finds out whether a command went unanswered because of its volume, or because this queue's connection is dead.
    async fn found_dead(&self) -> host::Error {
        loop {
            self.doubted.notified().await;
            // It names no session, so the server refuses it at once.
            let (before, probe) =
                (self.completions.get(), self.submit(Command::new(opcode::FLUSH, 0), Payload::default(), 0));
            if hazel_rt::timeout(SILENCE, probe).await.is_err() && self.completions.get() == before {
                return host::Error::TimedOut;
            }
        }
    }
}

/// Lets any thread open a queue of one session.
#[derive(Clone)]
pub(crate) struct SessionTicket {
    pub(super) queues: Arc<Queues>,
    pub(super) session: SessionNumber,
    pub(super) ended: Shutdown,
}

impl Ticket for SessionTicket {
    type Transport = SessionQueue;

    async fn open(&self, queue: u16) -> Result<SessionQueue, host::Error> {
        let shared = self.queues.least_used();
        let opened = async {
            shared.opened.requested().await;
            Ok(())
        };
        or(opened, async { Err(self.closed().await) }).await?;
        let depth = self.queues.ticket.info().queue_depth;
        let slots = Semaphore::new(SESSION_DEPTH.min(depth / 2).max(MOST_SLOTS).into());
        let (flushes, ended) = (Semaphore::new(depth.div_ceil(16).into()), Rc::new(Semaphore::new(0)));
        let (ticket, closed) = (self.clone(), ended.clone());
        let watcher = hazel_rt::spawn(async move {
            ticket.ended.requested().await;
            closed.close();
        });
        Ok(SessionQueue {
            shared,
            name: QueueName { session: self.session, queue },
            slots,
            flushes,
            ended,
            _watcher: watcher,
        })
    }

    async fn closed(&self) -> host::Error {
        let ended = async {
            self.ended.requested().await;
            host::Error::Closed
        };
        or(self.queues.closed(), ended).await
    }
}

/// One session's part of a shared queue.
pub(crate) struct SessionQueue {
    shared: Rc<SharedQueue>,
    name: QueueName,
    slots: Semaphore,
    /// Its share of the queue's flushes.
    flushes: Semaphore,
    /// It has no permits, and is closed when the session ends. Each thread has its own, since every command waits on it.
    ended: Rc<Semaphore>,
    _watcher: hazel_rt::Task<()>,
}

impl SessionQueue {
    async fn unless_ended<T>(
        &self,
        work: impl Future<Output = Result<T, host::Error>>,
    ) -> Result<T, host::Error> {
        if self.ended.is_closed() {
            return Err(host::Error::Closed);
        }
        let ended = async {
            match self.ended.acquire().await {
                Ok(_) => pending().await,
                Err(_) => Err(host::Error::Closed),
            }
        };
        or(work, ended).await
    }
}

struct ProbeOnDrop<'a>(&'a SharedQueue);

impl Drop for ProbeOnDrop<'_> {
    fn drop(&mut self) {
        self.0.doubted.notify_one();
    }
}

impl Transport for SessionQueue {
    async fn wait_for_room(&self, bytes: usize, is_flush: bool) -> impl Sized {
        let flush = async { Ok((self.flushes.acquire().await, self.shared.flushes.acquire().await)) };
        let flush = if is_flush { Box::pin(self.unless_ended(flush)).await.ok() } else { None };
        let slots = u16::try_from(bytes.div_ceil(BYTES_PER_SLOT)).unwrap_or(u16::MAX).clamp(1, MOST_SLOTS);
        (self.slots.acquire_many(slots.into()).await, flush)
    }

    async fn submit(
        &self,
        command: Command,
        payload: Payload<SharedBuf>,
        expected_len: usize,
    ) -> Result<Completion, host::Error> {
        let given_up = ProbeOnDrop(&self.shared);
        let submitted = std::pin::pin!(self.shared.submit(self.name.address(command), payload, expected_len));
        let completion = self.unless_ended(submitted).await;
        std::mem::forget(given_up);
        completion
    }
}
