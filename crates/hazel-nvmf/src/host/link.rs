//! One connected queue, admin or I/O, of any transport.

use std::cell::RefCell;
use std::future::poll_fn;
use std::rc::Rc;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use hazel_buf::{Buf, SharedBuf};
use hazel_rt::serve::Signal;
use hazel_rt::{Task, now, sleep_until, spawn};
use tokio::sync::Notify;
use zerocopy::{FromZeros, IntoBytes};

use super::authentication::authenticate;
use super::table::{Exchange, Request};
use super::{Completion, Error, Options, tcp};
use crate::payload::Layout;
use crate::spec::command::Direction;
use crate::spec::fabrics::{CONNECT, ConnectData};
use crate::{Command, Endpoint, Payload, Transport};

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

    /// Connects queue `queue_id` of `controller_id`, for `depth` outstanding commands. Returns Connect's result.
    pub(super) async fn connect(
        Endpoint { transport, address }: Endpoint,
        options: &Options,
        (controller_id, queue_id): (u16, u16),
        depth: u16,
    ) -> Result<(Self, u64), Error> {
        let owned = match transport {
            Transport::Tcp => tcp::dial(address, options, depth).await?,
            Transport::Rdma if options.tls.is_some() => return Err(Error::InvalidRequest("RDMA has no TLS")),
            #[cfg(feature = "rdma")]
            Transport::Rdma => super::rdma::dial(address, options, (controller_id, queue_id), depth).await?,
            #[cfg(not(feature = "rdma"))]
            Transport::Rdma => return Err(crate::endpoint::no_rdma().into()),
        };
        let mut data = ConnectData::new_zeroed();
        data.host_id = options.host_id.into_bytes();
        data.controller_id = controller_id.into();
        data.subsystem_nqn = options.subsystem.to_field();
        data.host_nqn = options.host_nqn.to_field();
        let keep_alive_ms = u32::try_from(options.keep_alive_timeout.as_millis()).unwrap_or(u32::MAX);
        // A queue has one entry more than it can hold commands, and its size is given less one.
        let command = Command::fabrics(CONNECT)
            .with_dword(10, u32::from(queue_id) << 16)
            .with_dword(11, depth.into())
            .with_dword(12, if queue_id == 0 { keep_alive_ms } else { 0 });
        let completion =
            owned.link.submit_admin(command, Buf::copy_from(data.as_bytes()).freeze(), 0).await?;
        if !completion.status.is_success() {
            return Err(Error::Refused(completion.status));
        }
        let result = authenticate(&owned.link, options, completion.result).await?;
        Ok((owned, result))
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
