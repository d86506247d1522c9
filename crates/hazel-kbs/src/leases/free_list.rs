//! The counters under one key ID that nobody holds or has used.

use std::collections::BTreeMap;

use hazel_core::{COUNTER_LIMIT, CounterRange};

/// Past this, the shortest range is burnt. Wasting counters is always safe.
const MAX_RANGES: usize = 1024;

/// Disjoint ranges, handed out upwards from an origin and then from zero.
#[derive(Debug)]
pub(super) struct FreeList {
    origin: u64,
    ends_by_start: BTreeMap<u64, u64>,
}

impl FreeList {
    /// All counters, with the first range at `origin`.
    pub(super) fn new(origin: u64) -> Self {
        let ranges = [(0, origin), (origin, COUNTER_LIMIT)];
        Self { origin, ends_by_start: ranges.into_iter().filter(|(start, end)| start < end).collect() }
    }

    /// Removes the first run of `count` counters. Shorter ranges wait to merge with their neighbours.
    pub(super) fn take(&mut self, count: u64) -> Option<CounterRange> {
        let mut in_order =
            self.ends_by_start.range(self.origin..).chain(self.ends_by_start.range(..self.origin));
        let (&start, &end) = in_order.find(|&(start, end)| end - start >= count)?;
        self.ends_by_start.remove(&start);
        if start + count < end {
            self.ends_by_start.insert(start + count, end);
        }
        CounterRange::new(start, start + count)
    }

    /// Puts back counters that were taken and not used.
    pub(super) fn put(&mut self, range: CounterRange) {
        if range.is_empty() {
            return;
        }
        let (mut start, mut end) = (range.start(), range.end());
        // Nothing merges across the origin, or the next lease would start at zero and not at a random place.
        if start != self.origin
            && let Some((&before, &before_end)) = self.ends_by_start.range(..start).next_back()
            && before_end == start
        {
            start = before;
        }
        if end != self.origin
            && let Some(after_end) = self.ends_by_start.remove(&end)
        {
            end = after_end;
        }
        self.ends_by_start.insert(start, end);
        if self.ends_by_start.len() > MAX_RANGES
            && let Some((&shortest, _)) = self.ends_by_start.iter().min_by_key(|&(start, end)| end - start)
        {
            self.ends_by_start.remove(&shortest);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn range(start: u64, end: u64) -> CounterRange {
        CounterRange::new(start, end).unwrap()
    }

    #[test]
    fn returns_merge_on_both_sides_but_not_across_the_origin() {
        let mut free = FreeList::new(100);
        let [first, second, third] = [(); 3].map(|()| free.take(10).unwrap());
        [first, third, second].into_iter().for_each(|range| free.put(range));
        assert_eq!(free.ends_by_start, FreeList::new(100).ends_by_start);
        assert_eq!(free.take(10), Some(range(100, 110)));
    }

    #[test]
    fn counters_wrap_around_and_then_run_out() {
        let origin = COUNTER_LIMIT - 15;
        let mut free = FreeList::new(origin);
        assert_eq!(free.take(10), Some(range(origin, origin + 10)));
        assert_eq!(free.take(10), Some(range(0, 10)));
        assert_eq!(free.take(origin - 10), Some(range(10, origin)));
        assert_eq!(free.take(10), None);
    }

    #[test]
    fn scraps_do_not_pile_up() {
        let mut free = FreeList::new(0);
        for _ in 0..MAX_RANGES + 50 {
            let lease = free.take(10).unwrap();
            free.put(range(lease.start() + 1, lease.start() + 2));
        }
        assert_eq!(free.ends_by_start.len(), MAX_RANGES);
        assert!(free.take(1 << 57).is_some());
    }
}
