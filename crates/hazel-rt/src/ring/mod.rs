//! One thread's io_uring, and the rule that makes it safe: whatever an operation points to lives until its
//! completion has been seen.
#![allow(unsafe_code)]

pub(crate) mod ops;
pub(crate) mod passthrough;

use std::cell::{Cell, RefCell};
use std::io;
use std::pin::Pin;
use std::rc::Rc;
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use io_uring::types::{SubmitArgs, Timespec};
use io_uring::{EnterFlags, IoUring, cqueue, opcode, squeue};
use slab::Slab;

use crate::StartError;

/// Neither size limits the operations in flight: a full submission queue is submitted early, and the kernel
/// holds back the completions that do not fit.
const SUBMISSION_ENTRIES: u32 = 256;
const COMPLETION_ENTRIES: u32 = 2048;
/// The most kernel threads for requests that block on a disk. By default there are four for each processor, which one
/// stalled disk would take from all others. A thread starts only when all others are blocked.
const KERNEL_THREADS: u32 = 1 << 16;

/// Smaller transfers gain more from sharing a system call than from an early start.
const LARGE_TRANSFER: u32 = 64 << 10;
/// Several times what a submission costs.
const TRANSFER_DELAY: Duration = Duration::from_micros(40);

/// The user data of cancellations, whose own results tell nothing that their targets' will not.
const UNTRACKED: u64 = u64::MAX;

/// The size of a ring's entries.
pub(crate) trait Entries: 'static {
    type Submission: squeue::EntryMarker;
    type Completion: cqueue::EntryMarker;
}

pub(crate) struct Ordinary;

impl Entries for Ordinary {
    type Submission = squeue::Entry;
    type Completion = cqueue::Entry;
}

pub(crate) struct Ring<E: Entries = Ordinary> {
    uring: RefCell<IoUring<E::Submission, E::Completion>>,
    /// Indexed by an operation's user data.
    slots: RefCell<Slab<Slot>>,
    /// How many operations on files there are, whose futures still exist.
    disk_operations: Cell<usize>,
    /// Of the first large transfer that has yet to be submitted.
    transfer_queued_at: Cell<Option<Instant>>,
}

enum Slot {
    InFlight(Option<Waker>),
    /// In flight with its future gone. The closure owns the resources, and disposes of the result.
    Abandoned(Box<dyn FnOnce(i32)>),
    Done(i32),
}

impl Ring {
    pub(crate) fn new() -> Result<Self, StartError> {
        let mut plain = IoUring::builder();
        plain.setup_cqsize(COMPLETION_ENTRIES);
        let mut tuned = plain.clone();
        tuned.setup_submit_all().setup_single_issuer().setup_defer_taskrun().setup_coop_taskrun();
        let uring = match tuned.build(SUBMISSION_ENTRIES) {
            Err(error) if error.raw_os_error() == Some(libc::EINVAL) => plain.build(SUBMISSION_ENTRIES),
            built => built,
        };
        let uring = uring.map_err(StartError::from_ring_setup)?;
        if !(uring.params().is_feature_nodrop() && uring.params().is_feature_ext_arg()) {
            return Err(StartError::KernelTooOld);
        }
        uring
            .submitter()
            .register_iowq_max_workers(&mut [KERNEL_THREADS, 0])
            .map_err(StartError::from_ring_setup)?;
        Ok(Self {
            uring: RefCell::new(uring),
            slots: RefCell::default(),
            disk_operations: Cell::new(0),
            transfer_queued_at: Cell::new(None),
        })
    }
}

impl<E: Entries> Ring<E> {
    /// Submits what is queued, and waits up to `limit` (`None`: for ever) for a completion or a signal.
    pub(crate) fn enter(&self, limit: Option<Duration>) {
        self.transfer_queued_at.set(None);
        let mut uring = self.uring.borrow_mut();
        let queued = u32::try_from(uring.submission().len()).unwrap_or(SUBMISSION_ENTRIES);
        let wanted = u32::from(limit != Some(Duration::ZERO));
        let timespec = limit.map(Timespec::from);
        let args = match &timespec {
            Some(limit) => SubmitArgs::new().timespec(limit),
            None => SubmitArgs::new(),
        };
        // Deferred and overflowed completions are posted only under GETEVENTS, so it is set even with no wait.
        let mut flags = EnterFlags::GETEVENTS | EnterFlags::EXT_ARG;
        // Otherwise an idle thread would show as waiting for a disk.
        flags.set(EnterFlags::NO_IOWAIT, uring.params().is_feature_no_iowait());
        // SAFETY: `SubmitArgs` is the structure that EXT_ARG calls for, and its timespec outlives the call.
        // The queued entries are valid by the contract of `Op::start`.
        let result = unsafe { uring.submitter().enter(queued, wanted, flags.bits(), Some(&args)) };
        if let Err(error) = result {
            // After each of these, entries that were not taken stay queued for the next call.
            let passing = [libc::ETIME, libc::EINTR, libc::EBUSY, libc::EAGAIN, libc::ENOMEM];
            assert!(passing.map(Some).contains(&error.raw_os_error()), "io_uring_enter failed: {error}");
        }
    }

    pub(crate) fn awaits_disk(&self) -> bool {
        self.disk_operations.get() > 0
    }

    /// Hands each posted completion to its operation.
    pub(crate) fn reap(&self) {
        while let Some((user_data, result)) = self.next_completion() {
            let Ok(key) = usize::try_from(user_data) else { continue };
            let previous =
                self.slots.borrow_mut().get_mut(key).map(|slot| std::mem::replace(slot, Slot::Done(result)));
            match previous {
                Some(Slot::InFlight(Some(waker))) => waker.wake(),
                Some(Slot::Abandoned(release)) => {
                    self.slots.borrow_mut().remove(key);
                    release(result);
                }
                _ => {}
            }
        }
    }

    fn next_completion(&self) -> Option<(u64, i32)> {
        let entry: cqueue::Entry = self.uring.borrow_mut().completion().next()?.into();
        Some((entry.user_data(), entry.result()))
    }

    /// Cancels every operation in flight and waits until the kernel has let go of them all.
    pub(crate) fn drain(&self) {
        for key in self.in_flight() {
            self.cancel(key);
        }
        while !self.in_flight().is_empty() {
            self.enter(None);
            self.reap();
        }
    }

    fn in_flight(&self) -> Vec<usize> {
        let slots = self.slots.borrow();
        slots.iter().filter(|(_, slot)| !matches!(slot, Slot::Done(_))).map(|(key, _)| key).collect()
    }

    /// The kernel takes entries in order, so this cannot hit a later operation that reuses the key.
    fn cancel(&self, key: usize) {
        // SAFETY: a cancellation points to no memory and names no descriptor.
        unsafe { self.push(&opcode::AsyncCancel::new(key as u64).build().user_data(UNTRACKED).into()) };
    }

    /// # Safety
    /// What `entry` refers to must stay valid until its completion is reaped.
    unsafe fn push(&self, entry: &E::Submission) {
        // SAFETY: the caller's promise is the one that the queue asks for.
        while unsafe { self.uring.borrow_mut().submission().push(entry) }.is_err() {
            self.enter(Some(Duration::ZERO));
            self.reap();
        }
    }
}

/// What an operation needs when its future is dropped early.
#[derive(Clone, Copy)]
enum OnDrop {
    /// It ends soon by itself, as those on files do.
    Finish,
    /// It may wait for a peer for ever.
    Cancel,
    /// As `Cancel`, and the function releases a result that came anyway.
    CancelOrDiscard(fn(i32)),
}

/// An operation that was queued, with the resources that the kernel uses for it.
struct Op<R: 'static, E: Entries = Ordinary> {
    ring: Rc<Ring<E>>,
    key: usize,
    /// `None` once the result has been returned.
    resources: Option<R>,
    on_drop: OnDrop,
}

impl<R, E: Entries> Op<R, E> {
    /// # Safety
    /// As for [`Op::start`].
    unsafe fn start_on(ring: Rc<Ring<E>>, mut entry: E::Submission, resources: R, on_drop: OnDrop) -> Self {
        let key = ring.slots.borrow_mut().insert(Slot::InFlight(None));
        squeue::EntryMarker::set_user_data(&mut entry, key as u64);
        // SAFETY: the resources leave the `Op` only after the completion, or to wait for it in the slot.
        // Leaking the `Op` leaks them too.
        unsafe { ring.push(&entry) };
        ring.disk_operations.update(|count| count + usize::from(matches!(on_drop, OnDrop::Finish)));
        Self { ring, key, resources: Some(resources), on_drop }
    }

    /// Notes that it moves `len` bytes to or from a disk. Large transfers that come with computing in between are
    /// submitted before the tick ends, so that the disk works meanwhile.
    fn transferring(self, len: u32) -> Self {
        if len >= LARGE_TRANSFER {
            let now = Instant::now();
            let since = self.ring.transfer_queued_at.get().unwrap_or(now);
            self.ring.transfer_queued_at.set(Some(since));
            if now - since >= TRANSFER_DELAY {
                self.ring.enter(Some(Duration::ZERO));
            }
        }
        self
    }

    /// Asks the kernel to end the operation early. It still completes, perhaps with success.
    fn cancel(&self) {
        self.ring.cancel(self.key);
    }
}

impl<R: Unpin, E: Entries> Future for Op<R, E> {
    type Output = (io::Result<usize>, R);

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let Self { ring, key, resources, .. } = &mut *self;
        let mut slots = ring.slots.borrow_mut();
        match &mut slots[*key] {
            Slot::InFlight(Some(waker)) => waker.clone_from(cx.waker()),
            Slot::InFlight(none) => *none = Some(cx.waker().clone()),
            Slot::Abandoned(_) => unreachable!("only a dropped operation is abandoned"),
            &mut Slot::Done(result) => {
                let resources = resources.take().expect("an operation is not polled after it is ready");
                slots.remove(*key);
                let result = usize::try_from(result).map_err(|_| io::Error::from_raw_os_error(-result));
                return Poll::Ready((result, resources));
            }
        }
        Poll::Pending
    }
}

impl<R, E: Entries> Drop for Op<R, E> {
    fn drop(&mut self) {
        self.ring.disk_operations.update(|count| count - usize::from(matches!(self.on_drop, OnDrop::Finish)));
        let Some(resources) = self.resources.take() else { return };
        let on_drop = self.on_drop;
        let release = move |result| {
            drop(resources);
            if let OnDrop::CancelOrDiscard(discard) = on_drop {
                discard(result);
            }
        };
        let mut slots = self.ring.slots.borrow_mut();
        if let Slot::Done(result) = slots[self.key] {
            slots.remove(self.key);
            return release(result);
        }
        slots[self.key] = Slot::Abandoned(Box::new(release));
        drop(slots);
        if !matches!(on_drop, OnDrop::Finish) {
            self.cancel();
        }
    }
}

impl<E: Entries> Drop for Ring<E> {
    fn drop(&mut self) {
        // Freeing an abandoned buffer while the kernel may still write to it would corrupt memory.
        self.drain();
    }
}
