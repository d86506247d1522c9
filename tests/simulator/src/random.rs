//! The one source of chance. It is SplitMix64, written out so that no upgrade changes what a seed means.

use std::cell::Cell;
use std::ops::Range;
use std::time::Duration;

pub(crate) struct Random(Cell<u64>);

/// Spreads every bit of `value` over the result.
pub(crate) fn mix(value: u64) -> u64 {
    let value = (value ^ value >> 30).wrapping_mul(0xBF58_476D_1CE4_E5B9);
    let value = (value ^ value >> 27).wrapping_mul(0x94D0_49BB_1331_11EB);
    value ^ value >> 31
}

impl Random {
    pub(crate) fn new(seed: u64) -> Self {
        Self(mix(seed).into())
    }

    pub(crate) fn next(&self) -> u64 {
        self.0.update(|state| state.wrapping_add(0x9E37_79B9_7F4A_7C15));
        mix(self.0.get())
    }

    pub(crate) fn within(&self, range: Range<u64>) -> u64 {
        range.start + self.next() % (range.end - range.start)
    }

    pub(crate) fn index(&self, len: usize) -> usize {
        usize::try_from(self.within(0..len as u64)).expect("it is below a usize")
    }

    pub(crate) fn one_in(&self, odds: u64) -> bool {
        self.within(0..odds) == 0
    }

    pub(crate) fn pick<T: Clone>(&self, choices: &[T]) -> T {
        choices[self.index(choices.len())].clone()
    }

    pub(crate) fn pick_any<T: Clone>(&self, choices: &[T]) -> Option<T> {
        (!choices.is_empty()).then(|| self.pick(choices))
    }

    /// A number from 1 to `most`, where each order of magnitude is about as likely as the next.
    pub(crate) fn scale(&self, most: u64) -> u64 {
        1 + self.within(0..most >> self.within(0..u64::from(most.ilog2()) + 1))
    }

    pub(crate) fn duration(&self, most: Duration) -> Duration {
        Duration::from_micros(self.scale(u64::try_from(most.as_micros()).expect("a short time")))
    }

    pub(crate) fn bytes<const N: usize>(&self) -> [u8; N] {
        std::array::from_fn(|_| self.next().to_le_bytes()[0])
    }

    pub(crate) fn flip_bit(&self, bytes: &mut [u8]) {
        if !bytes.is_empty() {
            bytes[self.index(bytes.len())] ^= 1 << self.within(0..8);
        }
    }
}
