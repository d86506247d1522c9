//! Which volumes may have lost acknowledged changes in a power cut.
//!
//! Records wait in a cache like the data, so a lost change leaves no trace. Instead a volume is anchored as *active*
//! before it is changed, and as at rest once it has been left alone for some seconds.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

pub(crate) struct Activity {
    /// What its last record says.
    is_recorded: AtomicBool,
    /// Whether that says "active", and is anchored.
    pub(super) is_anchored: AtomicBool,
    pub(super) was_changed: AtomicBool,
}

impl Activity {
    pub(super) fn new(is_recorded: bool) -> Self {
        Self { is_recorded: is_recorded.into(), is_anchored: false.into(), was_changed: false.into() }
    }

    pub(crate) fn is_recorded(&self) -> bool {
        self.is_recorded.load(SeqCst)
    }

    pub(crate) fn record(&self, is_active: bool) {
        self.is_recorded.store(is_active, SeqCst);
        self.is_anchored.fetch_and(is_active, SeqCst);
    }

    /// Notes a change whose sectors are locked. If this returns false, it has to [`wake`] the volume first.
    #[inline]
    pub(super) fn note_change(&self) -> bool {
        if !self.was_changed.load(Relaxed) {
            self.was_changed.store(true, Relaxed);
        }
        self.is_anchored.load(SeqCst)
    }
}
