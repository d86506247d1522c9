//! Runs a [`Connection`] on a socket.
//!
//! Four tasks share it: one receives and starts commands, one polls the commands that had to wait, one sends,
//! and one watches the clock and the controller. So all the commands of one receive start before any of them is
//! polled again, and one send carries the replies of a whole tick.

use std::cell::{Cell, RefCell};
use std::future::{pending, poll_fn};
use std::net::SocketAddr;
use std::rc::Rc;
use std::sync::Arc;
use std::task::Poll;
use std::time::{Duration, Instant};

use futures_lite::FutureExt;
use hazel_rt::net::{SendBatch, Stream};
use hazel_rt::serve::{self, BURST_LEN, Signal};
use hazel_rt::{before_sleep, now, sleep, sleep_until, spawn, timeout};

use super::connection::Connection;
use crate::target::logs::Port;
use crate::target::queue::Queue;
use crate::target::registry::Registry;

/// How long a closing connection waits for the host to close too. Closing a socket with unread bytes resets it,
/// which could destroy the last replies.
const LINGER: Duration = Duration::from_secs(1);
/// If this thread was held up, what is overdue may already be waiting in the socket.
const GRACE: Duration = Duration::from_millis(50);

struct Driver {
    registry: Arc<Registry>,
    stream: Stream,
    connection: RefCell<Connection<SendBatch>>,
    has_output: Signal,
    may_have_room: Signal,
    needs_review: Signal,
    /// When the next review is due anyway, and whether it watches the controller.
    planned_review: Cell<(Instant, bool)>,
}

/// Returns once the socket is closed and the last command has finished.
pub(super) async fn serve(registry: Arc<Registry>, stream: Stream, port: Port, peer: SocketAddr) {
    let waker = poll_fn(|cx| Poll::Ready(cx.waker().clone())).await;
    let queue = Queue::new(registry.clone(), port, peer, waker, now());
    let driver = Rc::new(Driver {
        registry,
        stream,
        connection: RefCell::new(Connection::new(queue, SendBatch::new(), now())),
        has_output: Signal::default(),
        may_have_room: Signal::default(),
        needs_review: Signal::default(),
        planned_review: Cell::new((now(), false)),
    });
    let socket = spawn(driver.clone().run_socket());
    poll_fn(|_| {
        driver.update(Connection::poll_commands);
        Poll::Pending
    })
    .or(socket)
    .await;
    poll_fn(|_| {
        let mut connection = driver.connection.borrow_mut();
        connection.poll_commands();
        connection.queue.retire_replies();
        if connection.queue.running() == 0 { Poll::Ready(()) } else { Poll::Pending }
    })
    .await;
}

impl Driver {
    /// Changes the connection, and wakes the tasks that this concerns.
    fn update<T>(&self, change: impl FnOnce(&mut Connection<SendBatch>) -> T) -> T {
        let mut connection = self.connection.borrow_mut();
        let output = change(&mut connection);
        if !connection.output().is_empty() {
            self.has_output.raise();
        }
        let (planned, watches_controller) = self.planned_review.get();
        if connection.is_finished()
            || connection.next_review(now()) < planned
            || connection.queue.controller().is_some() != watches_controller
        {
            self.needs_review.raise();
        }
        output
    }

    async fn run_socket(self: Rc<Self>) {
        let mut receiver = spawn(self.clone().receive());
        let mut sender = spawn(self.clone().send());
        while !self.review().await {}

        self.has_output.raise();
        self.may_have_room.raise();
        let patience =
            if self.connection.borrow().is_closed() { LINGER } else { self.registry.limits.send_time };
        if timeout(patience, &mut sender).await.is_ok() {
            serve::finish_sending(&self.stream);
            let _ = timeout(LINGER, &mut receiver).await;
        }
        self.stream.shutdown();
        self.connection.borrow_mut().close();
        receiver.cancel().await;
        sender.cancel().await;
    }

    /// Reviews the connection, and says whether it is finished. If not, waits until another review is due.
    async fn review(&self) -> bool {
        let controller = self.connection.borrow().queue.controller().cloned();
        let controller_changed = controller.as_ref().map(|controller| controller.changed.notified());
        let target_stopped = self.registry.stopped.notified();
        let time = now();
        self.update(|connection| {
            connection.review(time);
            self.planned_review.set((connection.next_review(time), controller.is_some()));
        });
        self.may_have_room.raise();
        if self.connection.borrow().is_finished() {
            return true;
        }
        if self.connection.borrow().is_overdue(time) {
            sleep(GRACE).await;
            self.update(|connection| connection.expire(time));
            return false;
        }
        let controller_changed = async {
            match controller_changed {
                Some(changed) => changed.await,
                None => pending().await,
            }
        };
        let due = sleep_until(self.planned_review.get().0);
        self.needs_review.wait().or(due).or(controller_changed).or(target_stopped).await;
        false
    }

    async fn receive(self: Rc<Self>) {
        let consume = async |mut input: &[u8]| {
            while self.update(|connection| {
                connection.receive(&mut input, now());
                connection.is_blocked()
            }) {
                self.may_have_room.wait().await;
            }
        };
        if let Err(error) =
            serve::receive(&self.stream, || self.registry.pool.borrow(BURST_LEN), consume).await
        {
            tracing::debug!(peer = %self.connection.borrow().queue.peer, %error, "lost a connection");
        }
        self.update(Connection::close);
    }

    /// Returns once everything is sent and no more will come, or sending has failed.
    async fn send(self: Rc<Self>) {
        let mut batch = SendBatch::new();
        loop {
            while self.connection.borrow().output().is_empty() {
                if self.connection.borrow().is_finished() {
                    return;
                }
                self.has_output.wait().await;
            }
            before_sleep().await;
            let result;
            let full = self.connection.borrow_mut().take_output(batch, now());
            (result, batch) = self.stream.send_all(full).await;
            self.update(|connection| connection.sent(now()));
            self.may_have_room.raise();
            if result.is_err() {
                return self.update(Connection::close);
            }
        }
    }
}
