//! Counts a volume's requests. Each thread has a meter of its own, so that none waits for another's cache line.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use hazel_control::admin::Traffic;

#[derive(Clone, Copy)]
pub(crate) enum Operation {
    Read,
    /// Deallocations too, with no bytes.
    Write,
    Flush,
}

#[derive(Default)]
#[repr(align(128))]
pub(crate) struct Meter([[AtomicU64; 3]; 3]);

impl Meter {
    /// Only its own thread may call this.
    pub(crate) fn count(&self, operation: Operation, bytes: usize, started: Instant) {
        let nanoseconds = u64::try_from(started.elapsed().as_nanos()).unwrap_or(0);
        for (counter, amount) in self.0[operation as usize].iter().zip([1, bytes as u64, nanoseconds]) {
            counter.store(counter.load(Relaxed).wrapping_add(amount), Relaxed);
        }
    }

    pub(crate) fn sum<'a>(meters: impl Iterator<Item = &'a Self> + Clone, operation: Operation) -> Traffic {
        let total = |index: usize| {
            meters.clone().map(|it| it.0[operation as usize][index].load(Relaxed)).fold(0, u64::wrapping_add)
        };
        Traffic { requests: total(0), bytes: total(1), nanoseconds: total(2) }
    }
}
