//! The queue through which other threads wake a runtime's tasks.

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;

use async_task::Runnable;
use hazel_buf::Buf;
use nix::sys::eventfd::{EfdFlags, EventFd};
use parking_lot::Mutex;

use crate::ring::ops;

/// Something that is ready to be polled.
pub(crate) enum Job {
    /// The future that was given to `block_on`.
    Main,
    Task(Runnable),
}

pub(crate) struct Inbox {
    /// One lock covers both fields, so a job cannot slip in between the owner's last look and its sleep.
    state: Mutex<State>,
    doorbell: Arc<EventFd>,
}

#[derive(Default)]
struct State {
    jobs: Vec<Job>,
    owner_asleep: bool,
}

impl Inbox {
    pub(crate) fn new() -> io::Result<Self> {
        Ok(Self { state: Mutex::default(), doorbell: Arc::new(EventFd::from_flags(EfdFlags::EFD_CLOEXEC)?) })
    }

    pub(crate) fn push(&self, job: Job) {
        let mut state = self.state.lock();
        state.jobs.push(job);
        let must_ring = std::mem::take(&mut state.owner_asleep);
        drop(state);
        if must_ring {
            self.doorbell.write(1).expect("an eventfd that is being read has room to count");
        }
    }

    /// Asks for the doorbell to be rung at the next push. Returns false if jobs are already waiting.
    pub(crate) fn try_sleep(&self) -> bool {
        let mut state = self.state.lock();
        state.owner_asleep = state.jobs.is_empty();
        state.owner_asleep
    }

    /// Marks the owner as awake and hands it the waiting jobs.
    pub(crate) fn collect(&self, ready: &mut VecDeque<Job>) {
        let mut state = self.state.lock();
        state.owner_asleep = false;
        ready.extend(state.jobs.drain(..));
    }

    /// Keeps a read of the doorbell in flight, whose completion ends the ring's wait.
    pub(crate) async fn listen(self: Arc<Self>) {
        let mut count = Buf::recycled(size_of::<u64>());
        loop {
            let result;
            (result, count) =
                ops::read(&self.doorbell, count, 0..size_of::<u64>(), 0, ops::Issue::AtOnce).await;
            if let Err(error) = result {
                assert!(error.kind() == io::ErrorKind::Interrupted, "cannot read an eventfd: {error}");
            }
        }
    }
}
