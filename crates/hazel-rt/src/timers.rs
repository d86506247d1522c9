//! One thread's timers, in order of their deadlines.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::task::Waker;
use std::time::{Duration, Instant};

/// A deadline, and a serial number to tell equal ones apart.
pub(crate) type Key = (Instant, u64);

pub(crate) struct Timers {
    pub(crate) now: Cell<Instant>,
    pub(crate) next_serial: Cell<u64>,
    pub(crate) waiting: RefCell<BTreeMap<Key, Waker>>,
}

impl Timers {
    pub(crate) fn new() -> Self {
        Self { now: Cell::new(Instant::now()), next_serial: Cell::new(0), waiting: RefCell::default() }
    }

    pub(crate) fn now(&self) -> Instant {
        self.now.get()
    }

    pub(crate) fn until_next(&self) -> Option<Duration> {
        let waiting = self.waiting.borrow();
        let ((deadline, _), _) = waiting.first_key_value()?;
        Some(deadline.saturating_duration_since(Instant::now()))
    }

    /// Reads the clock and wakes the timers that are due, earliest first.
    pub(crate) fn advance(&self) {
        self.now.set(Instant::now());
        while let Some(waker) = self.pop_due() {
            waker.wake();
        }
    }

    fn pop_due(&self) -> Option<Waker> {
        let mut waiting = self.waiting.borrow_mut();
        let first = waiting.first_entry()?;
        (first.key().0 <= self.now.get()).then(|| first.remove())
    }
}
