//! Runs the commands of one queue, whatever the type of its handler.

use std::ops::ControlFlow;
use std::pin::Pin;
use std::rc::Rc;
use std::sync::Arc;
use std::task::Waker;

use hazel_rt::serve::Slots;

use super::controller::ControllerHandle;
use super::handler::{Handler, Reply, Service, Session};
use super::job::Job;
use crate::{Command, Payload, Status};

pub(super) trait Executor {
    /// Starts a command, and returns its reply if it did not have to wait.
    fn start(&mut self, job: &Job, payload: Payload) -> Option<Reply>;
    /// As [`Slots::poll_woken`].
    fn poll_woken(&mut self, finished: &mut dyn FnMut(&Job, Reply) -> ControlFlow<()>) -> ControlFlow<()>;
    fn running(&self) -> usize;
    /// The memory that a running command takes.
    fn slot_size(&self) -> usize;
    /// Frees the slots that have not been used since the last call.
    fn trim(&mut self);
}

/// `queue` is woken whenever [`Executor::poll_woken`] has work.
pub(super) fn boxed<H: Handler>(handler: H, queue: Waker) -> Box<dyn Executor> {
    let handler = Rc::new(handler);
    let make_future = move |command: Command, payload: Payload| {
        let handler = handler.clone();
        async move { handler.execute(&command, payload).await }
    };
    Box::new(Commands { make_future, slots: Slots::new(queue) })
}

struct Commands<M, F> {
    make_future: M,
    slots: Slots<Job, F>,
}

impl<M: Fn(Command, Payload) -> F, F: Future<Output = Reply>> Executor for Commands<M, F> {
    fn start(&mut self, job: &Job, payload: Payload) -> Option<Reply> {
        self.slots.start(job, || (self.make_future)(job.command, payload))
    }

    fn poll_woken(&mut self, finished: &mut dyn FnMut(&Job, Reply) -> ControlFlow<()>) -> ControlFlow<()> {
        self.slots.poll_woken(finished)
    }

    fn running(&self) -> usize {
        self.slots.running()
    }

    fn slot_size(&self) -> usize {
        self.slots.slot_size()
    }

    fn trim(&mut self) {
        self.slots.trim();
    }
}

/// A [`Service`] of any type. Types are hidden only behind a queue's [`Executor`], inside which a handler and
/// its futures are concrete, so that one target can hold subsystems of different kinds.
pub(super) trait AnyService: Send + Sync {
    fn open(&self, controller: ControllerHandle) -> Result<Arc<dyn AnySession>, Status>;
}

pub(super) trait AnySession: Send + Sync {
    fn admin_executor(self: Arc<Self>, waker: Waker) -> Box<dyn Executor>;
    fn io_executor(self: Arc<Self>, queue_id: u16, waker: Waker) -> Result<Box<dyn Executor>, Status>;
}

impl<S: Service> AnyService for S {
    fn open(&self, controller: ControllerHandle) -> Result<Arc<dyn AnySession>, Status> {
        Ok(Arc::new(self.open_session(controller)?))
    }
}

impl<S: Session> AnySession for S {
    fn admin_executor(self: Arc<Self>, waker: Waker) -> Box<dyn Executor> {
        boxed(Security(self), waker)
    }

    fn io_executor(self: Arc<Self>, queue_id: u16, waker: Waker) -> Result<Box<dyn Executor>, Status> {
        Ok(boxed(self.open_queue(queue_id)?, waker))
    }
}

/// Passes Security Send and Security Receive to a session.
struct Security<S>(Arc<S>);

impl<S: Session> Handler for Security<S> {
    async fn execute(&self, command: &Command, payload: Payload) -> Reply {
        // These are rare, and a handshake's future can be large.
        let future: Pin<Box<dyn Future<Output = Reply>>> = Box::pin(async {
            if command.opcode() == crate::spec::admin_opcode::SECURITY_SEND {
                return self.0.security_send(command, payload.data).await.into();
            }
            match self.0.security_receive(command, command.transfer_len()).await {
                Ok(data) => {
                    let len = data.len() as u64;
                    Reply::data(data).with_result(len)
                }
                Err(status) => status.into(),
            }
        });
        future.await
    }
}
