//! The replay window.

const WORDS: usize = 64;
/// One word is being recycled at any time, so the window is a word short of the bitmap.
const WIDTH: u64 = (WORDS as u64 - 1) * 64;

/// Admits each counter once, in any order that stays within [`WIDTH`] of the highest.
#[derive(Debug)]
pub(super) struct ReplayWindow {
    highest: u64,
    /// A ring of bits, indexed by counter.
    seen: [u64; WORDS],
}

impl ReplayWindow {
    pub(super) fn new() -> Self {
        Self { highest: 0, seen: [0; WORDS] }
    }

    fn word(&mut self, number: u64) -> &mut u64 {
        &mut self.seen[usize::from(number.to_le_bytes()[0]) % WORDS]
    }

    /// Call this only for an authentic counter: a forged one would push the window past the real ones.
    pub(super) fn admit(&mut self, counter: u64) -> bool {
        if counter > self.highest {
            for word in (self.highest / 64 + 1..=counter / 64).take(WORDS) {
                *self.word(word) = 0;
            }
            self.highest = counter;
        } else if self.highest - counter >= WIDTH {
            return false;
        }
        let (word, bit) = (self.word(counter / 64), 1 << (counter % 64));
        let fresh = *word & bit == 0;
        *word |= bit;
        fresh
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn it_matches_a_set_of_all_counters_seen(
            steps in prop::collection::vec(prop_oneof![8 => -70..80i64, 1 => -4200..4200i64, 1 => -9000..9000i64], 0..400),
        ) {
            let (mut window, mut seen, mut counter) = (ReplayWindow::new(), BTreeSet::new(), 0u64);
            for step in steps {
                counter = counter.saturating_add_signed(step);
                let too_old = seen.last().is_some_and(|&highest| counter + WIDTH <= highest);
                prop_assert_eq!(window.admit(counter), !too_old && seen.insert(counter));
            }
        }
    }
}
