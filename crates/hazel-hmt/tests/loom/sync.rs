//! The tree's concurrency primitives, as `loom` can watch them.

use std::sync::OnceLock;
use std::sync::atomic::Ordering::{AcqRel, Acquire};

pub(crate) use loom::sync::atomic::{AtomicBool, AtomicU16, AtomicU32, AtomicU64, AtomicUsize, fence};
pub(crate) use loom::sync::{Condvar, Mutex, MutexGuard};
pub(crate) use loom::thread;

/// A pointer that is set by one compare-and-swap, with `published` in the pointer's role.
pub(crate) struct OnceBox<T> {
    published: AtomicBool,
    value: OnceLock<Box<T>>,
}

impl<T> Default for OnceBox<T> {
    fn default() -> Self {
        Self { published: AtomicBool::new(false), value: OnceLock::new() }
    }
}

impl<T> OnceBox<T> {
    pub(crate) fn get(&self) -> Option<&T> {
        self.published.load(Acquire).then(|| &**self.value.get().expect("it was published"))
    }

    pub(crate) fn get_or_init(&self, make: impl FnOnce() -> Box<T>) -> &T {
        self.get().unwrap_or_else(|| {
            let made = make();
            // Threads switch only before an atomic operation, so its winner also fills `value`.
            let _ = self.published.compare_exchange(false, true, AcqRel, Acquire);
            self.value.get_or_init(|| made)
        })
    }
}
