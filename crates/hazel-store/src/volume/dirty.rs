//! The sectors of a mirrored volume that were changed lately. After a gateway's crash, its copies can differ only there.
//!
//! The gateway starts a new round whenever all that came before the last one is on every copy. So the last two rounds are
//! enough. They are kept only in memory, and a store that was opened since then knows nothing.

use std::ops::Range;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;

use hazel_core::{CHUNK_SECTORS, DirtyRanges, MAX_SECTORS};
use parking_lot::Mutex;
use rangemap::RangeSet;

/// Past this many in a round, ranges are widened until they join.
const MAX_RANGES: usize = 8192;

struct Round {
    sectors: RangeSet<u64>,
    /// What its ranges are rounded to.
    unit: u64,
}

impl Round {
    fn new() -> Self {
        Self { sectors: RangeSet::new(), unit: CHUNK_SECTORS }
    }

    fn widened(&self, sectors: &Range<u64>) -> Range<u64> {
        sectors.start / self.unit * self.unit..sectors.end.next_multiple_of(self.unit)
    }

    fn insert(&mut self, sectors: &Range<u64>) {
        self.sectors.insert(self.widened(sectors));
        while self.sectors.len() > MAX_RANGES {
            self.unit *= 4;
            self.sectors = self.sectors.iter().map(|it| self.widened(it)).collect();
        }
    }
}

struct Rounds {
    number: u64,
    current: Round,
    previous: Option<Round>,
}

#[derive(Default)]
pub(crate) struct Dirty {
    /// Spares a volume with one copy the lock.
    is_tracked: AtomicBool,
    rounds: Mutex<Option<Rounds>>,
}

impl Dirty {
    pub(super) fn note(&self, sectors: &Range<u64>) {
        if self.is_tracked.load(SeqCst)
            && !sectors.is_empty()
            && let Some(rounds) = &mut *self.rounds.lock()
        {
            rounds.current.insert(sectors);
        }
    }

    /// A number that does not follow the last one starts afresh, and one that is repeated changes nothing.
    pub(super) fn start_round(&self, number: u64) {
        let mut rounds = self.rounds.lock();
        self.is_tracked.store(true, SeqCst);
        if rounds.as_ref().is_none_or(|it| it.number != number) {
            let previous =
                rounds.take().filter(|it| it.number.wrapping_add(1) == number).map(|it| it.current);
            *rounds = Some(Rounds { number, current: Round::new(), previous });
        }
    }

    pub(super) fn ranges(&self, from: u64) -> DirtyRanges {
        let wanted = from..MAX_SECTORS;
        match &*self.rounds.lock() {
            _ if wanted.is_empty() => DirtyRanges::of([]),
            Some(Rounds { current, previous: Some(previous), .. }) => {
                // Whatever this leaves out of either round comes after the ranges that fit an answer.
                let [one, other] =
                    [current, previous].map(|it| it.sectors.overlapping(&wanted).take(DirtyRanges::CAPACITY));
                let mut both: Vec<_> = one.chain(other).map(|it| it.start.max(from)..it.end).collect();
                both.sort_by_key(|it| it.start);
                DirtyRanges::of(both)
            }
            _ => DirtyRanges::of([wanted]),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn all(dirty: &Dirty) -> RangeSet<u64> {
        let (mut found, mut next) = (RangeSet::new(), Some(0));
        while let Some(from) = next {
            let answer = dirty.ranges(from);
            found.extend(answer.ranges());
            next = answer.next(from);
        }
        found
    }

    #[test]
    fn only_two_rounds_in_a_row_say_anything() {
        let (dirty, only) = (Dirty::default(), |sectors| RangeSet::from([sectors]));
        for (round, written, expected) in [
            (7, 0..1, 0..MAX_SECTORS),
            (8, 70..71, 0..128),
            (8, 130..131, 0..192),
            (9, 130..131, 64..192),
            (11, 0..1, 0..MAX_SECTORS),
        ] {
            dirty.start_round(round);
            dirty.note(&written);
            assert_eq!(all(&dirty), only(expected));
        }
    }

    #[test]
    fn many_scattered_changes_are_all_covered_in_bounded_memory() {
        let (dirty, mut written) = (Dirty::default(), Vec::new());
        for (round, count) in [(1, 30_000), (2, 700)] {
            dirty.start_round(round);
            for sector in (0..count).map(|it: u64| (it + round).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32) {
                dirty.note(&(sector..sector + 1));
                written.push(sector);
            }
        }
        let found = all(&dirty);
        assert!(written.iter().all(|sector| found.contains(sector)));
        assert!(found.len() <= 2 * MAX_RANGES && !found.contains(&(1 << 33)));
    }
}
