//! The shared words that nodes are made of.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use crate::hash::Hash;
use crate::position::FAN_OUT;
use crate::sync::{AtomicU16, AtomicU32, AtomicU64, fence, thread};

/// A hash in two words. A load that races a store may mix two values, unless both go through a [`Sequence`].
#[derive(Default)]
pub(crate) struct HashCell {
    low: AtomicU64,
    high: AtomicU64,
}

impl HashCell {
    pub(crate) fn load(&self) -> Hash {
        let value = u128::from(self.low.load(Relaxed)) | u128::from(self.high.load(Relaxed)) << 64;
        Hash::from_bytes(value.to_le_bytes())
    }

    #[expect(clippy::cast_possible_truncation, reason = "each word takes one half")]
    pub(crate) fn store(&self, hash: Hash) {
        let value = u128::from_le_bytes(hash.to_bytes());
        self.low.store(value as u64, Relaxed);
        self.high.store((value >> 64) as u64, Relaxed);
    }
}

/// Makes a reader try again if it overlapped a write. Writers never wait, and may overlap each other as
/// long as they store to different cells.
#[derive(Default)]
pub(crate) struct Sequence {
    begun: AtomicU32,
    ended: AtomicU32,
}

impl Sequence {
    pub(crate) fn write(&self, stores: impl FnOnce()) {
        self.begun.fetch_add(1, Relaxed);
        // A reader that sees any of the stores must also see that they began.
        fence(Release);
        stores();
        self.ended.fetch_add(1, Release);
    }

    pub(crate) fn read<T>(&self, loads: impl Fn() -> T) -> T {
        loop {
            let ended = self.ended.load(Acquire);
            let value = loads();
            fence(Acquire);
            if self.begun.load(Relaxed) == ended {
                return value;
            }
            // A write is only a few stores long, but its thread may have lost the processor.
            thread::yield_now();
        }
    }
}

/// Which children of a node have changed since it was hashed.
///
/// Writers mark from the leaf upwards after they store, and hashers take marks from the root downwards
/// before they load. So a change is either seen by the running pass or still marked for the next.
#[derive(Default)]
pub(crate) struct Marks(AtomicU16);

impl Marks {
    /// Returns whether the child was unmarked.
    pub(crate) fn mark(&self, slot: usize) -> bool {
        self.0.fetch_or(1 << slot, Release) & (1 << slot) == 0
    }

    /// Clears the marks and yields their slots.
    pub(crate) fn take(&self) -> impl Iterator<Item = usize> + use<> {
        let marks = self.0.swap(0, Acquire);
        (0..FAN_OUT).filter(move |slot| marks & (1 << slot) != 0)
    }
}
