//! The void ranges: journal positions that stamps may name although no recovery has seen their records.

use std::ops::Range;

pub(crate) const MAX_VOIDS: usize = 128;

/// In order, and with gaps between them. A position that is void stays so.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Voids(Vec<Range<u64>>);

impl Voids {
    pub(crate) fn new(ranges: Vec<Range<u64>>) -> Option<Self> {
        let ordered = ranges.iter().flat_map(|range| [range.start, range.end]).is_sorted_by(|a, b| a < b);
        (ordered && ranges.len() <= MAX_VOIDS).then_some(Self(ranges))
    }

    pub(crate) fn ranges(&self) -> &[Range<u64>] {
        &self.0
    }

    pub(crate) fn contains(&self, position: u64) -> bool {
        let next = self.0.partition_point(|range| range.end <= position);
        self.0.get(next).is_some_and(|range| range.start <= position)
    }

    /// Adds a range that reaches the newest position. If that makes too many, the narrowest gap closes, which
    /// takes the fewest writes off the fast path.
    pub(crate) fn add(&mut self, mut newest: Range<u64>) {
        if newest.is_empty() {
            return;
        }
        while let Some(touched) = self.0.pop_if(|last| last.end >= newest.start) {
            newest = touched.start.min(newest.start)..touched.end.max(newest.end);
        }
        self.0.push(newest);
        if self.0.len() > MAX_VOIDS
            && let Some(after) = (1..self.0.len()).min_by_key(|&at| self.0[at].start - self.0[at - 1].end)
        {
            self.0[after - 1].end = self.0.remove(after).end;
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { cases: 32, ..crate::seeded() })]

        #[test]
        fn the_list_is_bounded_forgets_nothing_and_spares_the_busiest_run(runs in prop::collection::vec((0..4u64, 1..4u64), 0..400)) {
            let (mut voids, mut added, mut end) = (Voids::default(), Vec::new(), 0);
            for (written, void) in [(0, 1), (1000, 1)].into_iter().chain(runs) {
                added.push(end + written..end + written + void);
                voids.add(end + written..end + written + void);
                end += written + void;
            }
            prop_assert_eq!(Voids::new(voids.ranges().to_vec()), Some(voids.clone()));
            prop_assert!(added.into_iter().flatten().all(|position| voids.contains(position)));
            prop_assert!((1..1001).chain([end]).all(|position| !voids.contains(position)));
        }
    }
}
