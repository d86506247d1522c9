//! Runs the futures of one queue in reusable, pinned slots.

use std::pin::Pin;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{AcqRel, Acquire};
use std::task::{Context, Poll, Wake, Waker};

use super::handler::{Handler, Reply};
use super::queue::Job;
use crate::{Command, Payload};

/// As many as the deepest queue has commands.
const MAX_SLOTS: usize = 1024;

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

/// A bit for each slot that wants to be polled. Wakers may be called from any thread.
struct Woken {
    bits: [AtomicU64; MAX_SLOTS / 64],
    queue: Waker,
}

struct SlotWaker {
    index: usize,
    woken: Arc<Woken>,
}

impl Wake for SlotWaker {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        if self.woken.bits[self.index / 64].fetch_or(1 << (self.index % 64), AcqRel) == 0 {
            self.woken.queue.wake_by_ref();
        }
    }
}

struct Slot<F> {
    future: Pin<Box<Option<F>>>,
    job: Option<Job>,
    waker: Waker,
}

impl<F: Future<Output = Reply>> Slot<F> {
    fn poll(&mut self) -> Option<Reply> {
        let future = self.future.as_mut().as_pin_mut()?;
        let Poll::Ready(reply) = future.poll(&mut Context::from_waker(&self.waker)) else { return None };
        self.future.set(None);
        Some(reply)
    }
}

pub(super) struct Slots<M, F> {
    make_future: M,
    slots: Vec<Slot<F>>,
    /// A bit for each slot in use. Taking the lowest free one keeps the end of `slots` idle, and so trimmable.
    busy: [u64; MAX_SLOTS / 64],
    running: usize,
    recently_used: usize,
    woken: Arc<Woken>,
}

impl Slots<(), ()> {
    /// `queue` is woken whenever [`Executor::poll_woken`] has work.
    pub(super) fn boxed<H: Handler>(handler: H, queue: Waker) -> Box<dyn Executor> {
        let handler = Rc::new(handler);
        let make_future = move |command: Command, payload: Payload| {
            let handler = handler.clone();
            async move { handler.execute(&command, payload).await }
        };
        let woken = Arc::new(Woken { bits: Default::default(), queue });
        Box::new(Slots { make_future, slots: Vec::new(), busy: [0; _], running: 0, recently_used: 0, woken })
    }
}

impl<M, F> Slots<M, F> {
    fn free_slot(&mut self) -> usize {
        let full_words = self.busy.iter().take_while(|&&word| word == u64::MAX).count();
        let index = full_words * 64 + self.busy[full_words].trailing_ones() as usize;
        if index == self.slots.len() {
            let waker = Arc::new(SlotWaker { index, woken: self.woken.clone() }).into();
            self.slots.push(Slot { future: Box::pin(None), job: None, waker });
        }
        self.recently_used = self.recently_used.max(index + 1);
        index
    }
}

impl<M: Fn(Command, Payload) -> F, F: Future<Output = Reply>> Executor for Slots<M, F> {
    fn start(&mut self, job: &Job, payload: Payload) -> Option<Reply> {
        let index = self.free_slot();
        let slot = &mut self.slots[index];
        slot.future.set(Some((self.make_future)(job.command, payload)));
        let reply = slot.poll();
        if reply.is_none() {
            slot.job = Some(*job);
            self.busy[index / 64] |= 1 << (index % 64);
            self.running += 1;
        }
        reply
    }

    fn poll_woken(&mut self, finished: &mut dyn FnMut(&Job, Reply)) {
        for (word, woken) in self.woken.bits.iter().enumerate() {
            let mut bits = if woken.load(Acquire) == 0 { 0 } else { woken.swap(0, AcqRel) & self.busy[word] };
            while bits != 0 {
                let bit = bits.trailing_zeros() as usize;
                bits &= bits - 1;
                let slot = &mut self.slots[word * 64 + bit];
                if let Some(reply) = slot.poll()
                    && let Some(job) = slot.job.take()
                {
                    self.busy[word] &= !(1 << bit);
                    self.running -= 1;
                    finished(&job, reply);
                }
            }
        }
    }

    fn running(&self) -> usize {
        self.running
    }

    fn slot_size(&self) -> usize {
        size_of::<F>() + size_of::<Slot<F>>()
    }

    fn trim(&mut self) {
        let busy = self.slots.iter().rposition(|slot| slot.job.is_some()).map_or(0, |last| last + 1);
        self.slots.truncate(busy.max(std::mem::take(&mut self.recently_used)));
    }
}
