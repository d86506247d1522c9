//! The memory that all of a gateway's uplinks share for changes that are not flushed yet.

use std::sync::atomic::{AtomicUsize, Ordering};

/// A log may grow while it is smaller than what is free. So none takes more than half, and one whose server is
/// away leaves room for the others.
#[derive(Debug)]
pub struct ResendBudget {
    limit: usize,
    /// Bytes of changes that may have to be resent.
    pub(super) kept: AtomicUsize,
    /// Those, and flushed ones whose buffers are not dropped yet.
    pub(super) held: AtomicUsize,
}

impl ResendBudget {
    /// One of about this many bytes.
    pub fn new(limit: usize) -> Self {
        Self { limit, kept: 0.into(), held: 0.into() }
    }

    pub(super) fn free(&self) -> usize {
        self.limit.saturating_sub(self.kept.load(Ordering::Relaxed))
    }

    pub(super) fn is_overdrawn(&self) -> bool {
        self.held.load(Ordering::Relaxed) > self.limit
    }
}
