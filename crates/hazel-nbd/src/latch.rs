//! An event that happens once, and that any thread can wait for.

use std::future::poll_fn;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::task::{Poll, Waker};

use parking_lot::Mutex;
use slab::Slab;

#[derive(Default)]
pub(crate) struct Latch {
    is_set: AtomicBool,
    waiters: Mutex<Slab<Waker>>,
}

impl Latch {
    pub(crate) fn set(&self) {
        self.is_set.store(true, SeqCst);
        let waiters = self.waiters.lock().clone();
        waiters.into_iter().for_each(|(_, waker)| waker.wake());
    }

    pub(crate) fn is_set(&self) -> bool {
        self.is_set.load(SeqCst)
    }

    pub(crate) async fn wait(&self) {
        let place = WaitSlot { latch: self, key: self.waiters.lock().insert(Waker::noop().clone()) };
        poll_fn(|cx| {
            self.waiters.lock()[place.key].clone_from(cx.waker());
            if self.is_set() { Poll::Ready(()) } else { Poll::Pending }
        })
        .await;
    }
}

/// Keeps waits that were given up from piling up.
struct WaitSlot<'a> {
    latch: &'a Latch,
    key: usize,
}

impl Drop for WaitSlot<'_> {
    fn drop(&mut self) {
        self.latch.waiters.lock().remove(self.key);
    }
}
