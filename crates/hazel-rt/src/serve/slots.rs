//! Runs the futures of one connection in reusable, pinned slots.

use std::ops::ControlFlow;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{AcqRel, Acquire};
use std::task::{Context, Poll, Wake, Waker};

const MAX_SLOTS: usize = 1024;

/// A bit for each slot that wants to be polled. Wakers may be called from any thread.
struct Woken {
    bits: [AtomicU64; MAX_SLOTS / 64],
    owner: Waker,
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
            self.woken.owner.wake_by_ref();
        }
    }
}

struct Slot<J, F> {
    future: Pin<Box<Option<F>>>,
    job: Option<J>,
    waker: Waker,
}

impl<J, F: Future> Slot<J, F> {
    fn poll(&mut self) -> Option<F::Output> {
        let future = self.future.as_mut().as_pin_mut()?;
        let Poll::Ready(output) = future.poll(&mut Context::from_waker(&self.waker)) else { return None };
        self.future.set(None);
        Some(output)
    }
}

/// Up to 1024 futures of type `F`, each for a job that a `J` describes. Once warm, it does not allocate.
pub struct Slots<J, F> {
    slots: Vec<Slot<J, F>>,
    /// A bit for each slot in use. Taking the lowest free one keeps the end of `slots` idle, and so trimmable.
    busy: [u64; MAX_SLOTS / 64],
    /// A bit for each slot that was woken, and that the last call left for the next.
    due: [u64; MAX_SLOTS / 64],
    running: usize,
    recently_used: usize,
    woken: Arc<Woken>,
}

impl<J: Copy, F: Future> Slots<J, F> {
    /// `owner` is woken whenever [`poll_woken`](Self::poll_woken) has work.
    pub fn new(owner: Waker) -> Self {
        let woken = Arc::new(Woken { bits: Default::default(), owner });
        Self { slots: Vec::new(), busy: [0; _], due: [0; _], running: 0, recently_used: 0, woken }
    }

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

    /// Starts a future, and returns its output if it did not have to wait.
    ///
    /// # Panics
    /// If 1024 are running already.
    pub fn start(&mut self, job: &J, make_future: impl FnOnce() -> F) -> Option<F::Output> {
        let index = self.free_slot();
        let slot = &mut self.slots[index];
        slot.future.set(Some(make_future()));
        let output = slot.poll();
        if output.is_none() {
            slot.job = Some(*job);
            self.busy[index / 64] |= 1 << (index % 64);
            self.running += 1;
        }
        output
    }

    /// Polls each future that has been woken, once.
    ///
    /// If `finished` breaks, so does this. The rest then come first at the next call, for which nobody is woken.
    pub fn poll_woken(
        &mut self,
        mut finished: impl FnMut(&J, F::Output) -> ControlFlow<()>,
    ) -> ControlFlow<()> {
        self.poll_due(&mut finished)?;
        for ((due, woken), busy) in self.due.iter_mut().zip(&self.woken.bits).zip(self.busy) {
            *due = if woken.load(Acquire) == 0 { 0 } else { woken.swap(0, AcqRel) & busy };
        }
        self.poll_due(&mut finished)
    }

    fn poll_due(&mut self, finished: &mut impl FnMut(&J, F::Output) -> ControlFlow<()>) -> ControlFlow<()> {
        for (word, due) in self.due.iter_mut().enumerate() {
            while *due != 0 {
                let bit = due.trailing_zeros() as usize;
                *due &= *due - 1;
                let slot = &mut self.slots[word * 64 + bit];
                if let Some(output) = slot.poll()
                    && let Some(job) = slot.job.take()
                {
                    self.busy[word] &= !(1 << bit);
                    self.running -= 1;
                    finished(&job, output)?;
                }
            }
        }
        ControlFlow::Continue(())
    }

    /// The number of futures that have yet to finish.
    pub fn running(&self) -> usize {
        self.running
    }

    /// The memory that a running future takes.
    pub fn slot_size(&self) -> usize {
        size_of::<F>() + size_of::<Slot<J, F>>()
    }

    /// Frees the slots that have not been used since the last call.
    pub fn trim(&mut self) {
        let busy = self.slots.iter().rposition(|slot| slot.job.is_some()).map_or(0, |last| last + 1);
        self.slots.truncate(busy.max(std::mem::take(&mut self.recently_used)));
    }
}
