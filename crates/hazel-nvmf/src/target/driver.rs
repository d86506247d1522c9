//! Runs one queue of any transport.
//!
//! Four tasks share it: one receives and starts commands, one polls the commands that had to wait, one sends,
//! and one watches the clock and the controller. So all the commands that arrive together start before any of them
//! is polled again, and one send carries the replies of a whole tick. A transport supplies the first and the third.

use std::cell::{Cell, RefCell};
use std::future::{pending, poll_fn};
use std::net::SocketAddr;
use std::rc::Rc;
use std::sync::Arc;
use std::task::Poll;
use std::time::{Duration, Instant};

use futures_lite::FutureExt;
use hazel_rt::serve::Signal;
use hazel_rt::{before_sleep, now, sleep, sleep_until, spawn, wake_next_tick};

use super::job::Job;
use super::port::Port;
use super::queue::Queue;
use super::registry::Registry;

/// How long a closing connection waits for the host to take its last replies.
pub(super) const LINGER: Duration = Duration::from_secs(1);
/// If this thread was held up, what is overdue may have arrived already.
const GRACE: Duration = Duration::from_millis(50);
/// How often a connection looks again for memory that only other connections can give back.
const RETRY_INTERVAL: Duration = Duration::from_millis(20);

/// A transport's state for one queue, free of I/O.
pub(super) trait Carrier {
    fn queue(&self) -> &Queue;
    fn queue_mut(&mut self) -> &mut Queue;
    /// Polls the commands that have been woken. Returns whether it has left any for the next tick.
    fn poll_commands(&mut self) -> bool;
    fn has_output(&self) -> bool;
    /// The commands that are next, and wait for memory, for the throttle or for another controller.
    fn waiting(&self) -> impl Iterator<Item = &Job>;
    /// Whether the connection has failed or been told to close.
    fn is_closed(&self) -> bool;
    /// Whether no more output will come.
    fn is_finished(&self) -> bool;
    /// Gives up on the host. Commands that have started still need to be polled to their end.
    fn close(&mut self);
    /// Catches up with the controller, the target and the budget. Due after a change to any of them, and at
    /// [`Self::next_review`].
    fn review(&mut self, now: Instant);
    /// The next time by which the host must have done something, and what that is.
    fn deadline(&self) -> Option<(Instant, &'static str)>;

    /// Closes the connection of a host that is overdue.
    fn cut_off(&mut self) {
        self.close();
    }

    fn next_review(&self, now: Instant) -> Instant {
        let retries = self.waiting().map(|job| job.turn.retry_time(now).unwrap_or(now + RETRY_INTERVAL));
        let next = retries.fold(self.queue().next_tidying, Instant::min);
        self.deadline().map_or(next, |(deadline, _)| deadline.min(next))
    }

    fn is_overdue(&self, now: Instant) -> bool {
        self.deadline().is_some_and(|(deadline, _)| deadline <= now)
    }

    /// Closes the connection if its host was overdue at `now`.
    fn expire(&mut self, now: Instant) {
        if let Some((deadline, task)) = self.deadline()
            && deadline <= now
            && !self.is_closed()
        {
            self.queue().log(format_args!("closed a connection: the host did not {task} in time"));
            self.cut_off();
        }
    }
}

pub(super) struct Driver<C> {
    pub(super) registry: Arc<Registry>,
    pub(super) connection: RefCell<C>,
    pub(super) may_have_room: Signal,
    has_output: Signal,
    needs_review: Signal,
    /// When the next review is due anyway, and whether it watches the controller.
    planned_review: Cell<(Instant, bool)>,
}

/// Returns once `transport` has, and the last command has finished.
pub(super) async fn serve<C: Carrier + 'static>(
    (registry, port, peer): (Arc<Registry>, Port, SocketAddr),
    carry: impl FnOnce(Queue) -> C,
    transport: impl AsyncFnOnce(Rc<Driver<C>>) + 'static,
) {
    let waker = poll_fn(|cx| Poll::Ready(cx.waker().clone())).await;
    let driver = Rc::new(Driver {
        connection: RefCell::new(carry(Queue::new(registry.clone(), port, peer, waker, now()))),
        registry,
        may_have_room: Signal::default(),
        has_output: Signal::default(),
        needs_review: Signal::default(),
        planned_review: Cell::new((now(), false)),
    });
    let shared = driver.clone();
    let transport = spawn(async move { transport(shared).await });
    poll_fn(|cx| {
        if driver.update(C::poll_commands) {
            wake_next_tick(cx.waker());
        }
        Poll::Pending
    })
    .or(transport)
    .await;
    poll_fn(|_| {
        let mut connection = driver.connection.borrow_mut();
        while connection.poll_commands() {}
        connection.queue_mut().retire_replies();
        if connection.queue().running() == 0 { Poll::Ready(()) } else { Poll::Pending }
    })
    .await;
}

impl<C: Carrier> Driver<C> {
    /// Changes the connection, and wakes the tasks that this concerns.
    pub(super) fn update<T>(&self, change: impl FnOnce(&mut C) -> T) -> T {
        let mut connection = self.connection.borrow_mut();
        let output = change(&mut connection);
        if connection.has_output() {
            self.has_output.raise();
        }
        let (planned, watches_controller) = self.planned_review.get();
        if connection.is_finished()
            || connection.next_review(now()) < planned
            || connection.queue().controller().is_some() != watches_controller
        {
            self.needs_review.raise();
        }
        output
    }

    /// Waits for the end of a tick that has left something to send. Returns false if no more will come.
    pub(super) async fn output(&self) -> bool {
        while !self.connection.borrow().has_output() {
            if self.connection.borrow().is_finished() {
                return false;
            }
            self.has_output.wait().await;
        }
        before_sleep().await;
        true
    }

    /// Watches the connection until it is finished, and returns how long its last replies may take.
    pub(super) async fn supervise(&self) -> Duration {
        while !self.review().await {}
        self.has_output.raise();
        self.may_have_room.raise();
        if self.connection.borrow().is_closed() { LINGER } else { self.registry.limits.send_time }
    }

    /// Reviews the connection, and says whether it is finished. If not, waits until another review is due.
    async fn review(&self) -> bool {
        let controller = self.connection.borrow().queue().controller().cloned();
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
}
