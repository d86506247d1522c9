//! Runs the commands of one queue, whatever the type of its handler.

use std::rc::Rc;
use std::task::Waker;

use hazel_rt::serve::Slots;

use super::handler::{Handler, Reply};
use super::queue::Job;
use crate::{Command, Payload};

pub(super) trait Executor {
    /// Starts a command, and returns its reply if it did not have to wait.
    fn start(&mut self, job: &Job, payload: Payload) -> Option<Reply>;
    /// Polls each command that has been woken, once.
    fn poll_woken(&mut self, finished: &mut dyn FnMut(&Job, Reply));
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

    fn poll_woken(&mut self, finished: &mut dyn FnMut(&Job, Reply)) {
        self.slots.poll_woken(finished);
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
