//! One connected queue, admin or I/O, of any transport.

use std::cell::RefCell;
use std::future::poll_fn;
use std::rc::Rc;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use hazel_buf::SharedBuf;
use hazel_rt::serve::Signal;
use hazel_rt::{Task, now, sleep_until, spawn};
use tokio::sync::Notify;

use super::table::{Exchange, Request};
use super::{Completion, Error};
use crate::payload::Layout;
use crate::spec::command::Direction;
use crate::{Command, Payload};

/// The end of a queue, which any thread can wait for.
#[derive(Default)]
pub(super) struct Fate {
    cause: OnceLock<Error>,
    sealed: Notify,
}

impl Fate {
    pub(super) fn cause(&self) -> Option<Error> {
        self.cause.get().cloned()
    }

    pub(super) async fn wait(&self) -> Error {
        loop {
            let sealed = self.sealed.notified();
            if let Some(cause) = self.cause() {
                return cause;
            }
            sealed.await;
        }
    }
}

pub(super) struct Link<E: ?Sized = dyn Exchange> {
    pub(super) has_output: Signal,
    pub(super) fate: Arc<Fate>,
    /// Stops the transport's traffic.
    hang_up: Box<dyn Fn()>,
    pub(super) exchange: RefCell<E>,
}

/// A [`Link`] and its tasks. Dropping it closes the link.
pub(super) struct OwnedLink {
    pub(super) link: Rc<Link>,
    tasks: Vec<Task<()>>,
}

impl OwnedLink {
    pub(super) fn new(link: Rc<Link>, tasks: Vec<Task<()>>) -> Self {
        Self { link, tasks }
    }

    /// Closes the link with the error that `watch` returns, if it ever does.
    pub(super) fn guard(&mut self, watch: impl AsyncFnOnce(&Link) -> Error + 'static) {
        let link = self.link.clone();
        self.tasks.push(spawn(async move { link.close(watch(&link).await) }));
    }
}

impl Drop for OwnedLink {
    fn drop(&mut self) {
        self.link.close(Error::Closed);
    }
}

/// Undoes whatever a dropped [`Link::submit`] had got to.
struct Submission<'a> {
    exchange: &'a RefCell<dyn Exchange>,
    place: Option<u64>,
    slot: Option<usize>,
}

impl Drop for Submission<'_> {
    fn drop(&mut self) {
        let mut exchange = self.exchange.borrow_mut();
        exchange.table().leave_line(self.place);
        if let Some(slot) = self.slot {
            exchange.table().abandon(slot);
        }
    }
}

/// Checks that a command's opcode agrees with the data that it sends and expects.
pub(super) fn check_direction(command: &Command, sends: bool, expects: bool) -> Result<(), Error> {
    match (command.direction(), sends, expects) {
        (_, false, false) | (Direction::ToTarget, true, false) | (Direction::ToHost, false, true) => Ok(()),
        _ => Err(Error::InvalidRequest("data must move the way that the opcode says")),
    }
}

impl<E: Exchange> Link<E> {
    pub(super) fn new(exchange: E, hang_up: impl Fn() + 'static) -> Rc<Self> {
        let (has_output, fate) = Default::default();
        Rc::new(Self { has_output, fate, hang_up: Box::new(hang_up), exchange: RefCell::new(exchange) })
    }
}

impl<E: Exchange + ?Sized> Link<E> {
    pub(super) fn close(&self, error: Error) {
        self.exchange.borrow_mut().fail(error.clone());
        if self.fate.cause.set(error).is_ok() {
            (self.hang_up)();
            self.fate.sealed.notify_waiters();
        }
    }
}

impl Link {
    pub(super) async fn submit(&self, request: Request) -> Result<Completion, Error> {
        let mut submission = Submission { exchange: &self.exchange, place: None, slot: None };
        let slot =
            poll_fn(|cx| self.exchange.borrow_mut().table().poll_slot(&mut submission.place, cx.waker()))
                .await?;
        submission.slot = Some(slot);
        self.exchange.borrow_mut().submit(slot, request, now());
        self.has_output.raise();
        let outcome =
            poll_fn(|cx| self.exchange.borrow_mut().table().poll_completion(slot, cx.waker())).await;
        submission.slot = None;
        outcome
    }

    /// For admin and Fabrics commands, whose data travels in the capsule if the transport allows it.
    pub(super) async fn submit_admin(
        &self,
        command: Command,
        data: SharedBuf,
        expected_len: usize,
    ) -> Result<Completion, Error> {
        check_direction(&command, !data.is_empty(), expected_len > 0)?;
        let layout = Layout::plain(data.len() + expected_len);
        self.submit(Request { command, layout, payload: Payload::from(data), in_capsule: true }).await
    }

    /// Returns once a command has been outstanding for `limit`.
    pub(super) async fn overdue(&self, limit: Duration) -> Error {
        loop {
            let oldest = self.exchange.borrow_mut().table().oldest();
            match oldest.unwrap_or_else(now).checked_add(limit) {
                Some(deadline) if oldest.is_some() && deadline <= now() => return Error::TimedOut,
                Some(deadline) => sleep_until(deadline).await,
                None => std::future::pending().await,
            }
        }
    }
}
