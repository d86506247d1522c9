//! The changes that were acknowledged but not flushed, in the order of their acknowledgement.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use hazel_buf::SharedBuf;
use hazel_core::{SECTOR_SIZE, Seal};

use super::ResendBudget;

/// Counts the changes ever kept.
pub(super) type Index = u64;

struct Change {
    sectors: Range<u64>,
    /// Absent for a deallocation.
    data: Option<SharedBuf>,
}

impl Change {
    fn seal_count(&self) -> usize {
        self.data.as_ref().map_or(0, |data| data.len() / SECTOR_SIZE)
    }

    fn cost(&self) -> usize {
        size_of::<Self>() + self.seal_count() * (SECTOR_SIZE + size_of::<Seal>())
    }
}

/// A part of a kept change that no later one has replaced.
pub(super) struct Resend {
    pub(super) index: Index,
    pub(super) sectors: Range<u64>,
    pub(super) write: Option<(SharedBuf, Vec<Seal>)>,
}

pub(super) struct Log {
    budget: Arc<ResendBudget>,
    /// The first few may be released already. Writers drop those, one for one, so that the buffers return to
    /// the pools of the threads that need them.
    changes: VecDeque<Change>,
    seals: VecDeque<Seal>,
    first: Index,
    released: usize,
    kept_bytes: usize,
}

impl Drop for Log {
    fn drop(&mut self) {
        self.clear();
    }
}

impl Log {
    pub(super) fn new(budget: Arc<ResendBudget>) -> Self {
        Self {
            budget,
            changes: VecDeque::new(),
            seals: VecDeque::new(),
            first: 0,
            released: 0,
            kept_bytes: 0,
        }
    }

    /// Gives up every change.
    pub(super) fn clear(&mut self) {
        self.release(self.end());
        self.sweep(usize::MAX);
    }

    /// Whether it may take another change, if it may go `extra` bytes past its share.
    pub(super) fn has_room(&self, extra: usize) -> bool {
        self.kept_bytes < self.budget.free().saturating_add(extra)
    }

    /// Whether it has half of its share, so that a flush should start.
    pub(super) fn is_due(&self) -> bool {
        self.kept_bytes > 0 && self.kept_bytes >= self.budget.free() / 2
    }

    /// The index that the next change will get.
    pub(super) fn end(&self) -> Index {
        self.first + self.changes.len() as u64
    }

    pub(super) fn kept_bytes(&self) -> usize {
        self.kept_bytes
    }

    pub(super) fn holds_memory(&self) -> bool {
        !self.changes.is_empty()
    }

    pub(super) fn push(&mut self, sectors: Range<u64>, write: Option<(&SharedBuf, &[Seal])>) {
        let change = Change { sectors, data: write.map(|(data, _)| data.clone()) };
        self.sweep(change.cost());
        self.kept_bytes += change.cost();
        self.budget.kept.fetch_add(change.cost(), Relaxed);
        self.budget.held.fetch_add(change.cost(), Relaxed);
        self.changes.push_back(change);
        self.seals.extend(write.map_or(&[][..], |(_, seals)| seals));
    }

    /// Notes that the changes before `end` are flushed.
    pub(super) fn release(&mut self, end: Index) {
        let before = self.kept_bytes;
        while self.first + (self.released as u64) < end {
            self.kept_bytes -= self.changes[self.released].cost();
            self.released += 1;
        }
        self.budget.kept.fetch_sub(before - self.kept_bytes, Relaxed);
        if self.budget.is_overdrawn() {
            self.sweep(usize::MAX);
        }
    }

    /// Drops about `bytes` of released changes.
    pub(super) fn sweep(&mut self, mut bytes: usize) {
        while bytes > 0
            && let Some(change) = self.changes.pop_front_if(|_| self.released > 0)
        {
            self.seals.drain(..change.seal_count());
            (self.first, self.released) = (self.first + 1, self.released - 1);
            bytes = bytes.saturating_sub(change.cost());
            self.budget.held.fetch_sub(change.cost(), Relaxed);
        }
    }

    /// The newest kept change of each sector, oldest first. Resending an older one too would, for a moment,
    /// undo an acknowledged write, and a crash in that moment would make it last.
    pub(super) fn to_resend(&self) -> Vec<Resend> {
        let (mut resends, mut covered, mut seals_end) = (Vec::new(), Covered::default(), self.seals.len());
        for (offset, change) in self.changes.iter().enumerate().skip(self.released).rev() {
            let seals_start = seals_end - change.seal_count();
            for sectors in covered.add(change.sectors.clone()) {
                let write = change.data.as_ref().map(|data| {
                    let [start, end] =
                        [sectors.start, sectors.end].map(|to| (change.sectors.start..to).count());
                    let seals = self.seals.range(seals_start + start..seals_start + end);
                    (data.slice(start * SECTOR_SIZE..end * SECTOR_SIZE), seals.copied().collect())
                });
                resends.push(Resend { index: self.first + offset as u64, sectors, write });
            }
            seals_end = seals_start;
        }
        resends.reverse();
        resends
    }
}

/// Disjoint ranges, as the end of each by its start.
#[derive(Default)]
struct Covered(BTreeMap<u64, u64>);

impl Covered {
    /// Adds a range, and returns the parts of it that are new.
    fn add(&mut self, range: Range<u64>) -> Vec<Range<u64>> {
        let (mut new, mut merged, mut rest) = (Vec::new(), range.clone(), range.clone());
        while let Some((&start, &end)) =
            self.0.range(..range.end).next_back().filter(|(_, end)| **end > range.start)
        {
            self.0.remove(&start);
            new.push(end..rest.end);
            rest.end = start;
            merged = merged.start.min(start)..merged.end.max(end);
        }
        self.0.insert(merged.start, merged.end);
        new.push(rest);
        new.retain(|part| !part.is_empty());
        new
    }
}

#[cfg(test)]
mod tests {
    use hazel_buf::Buf;
    use hazel_core::{KeyId, Version};
    use proptest::prelude::*;

    use super::*;

    fn seal(sector: u8, value: u8) -> Seal {
        Seal::new(Version { generation: 0, key_id: KeyId(value.into()), counter: sector.into() }, [0; 16])
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn each_sector_is_resent_once_with_its_newest_unflushed_change(
            steps in prop::collection::vec((0..8u8, 0..30u8, 1..9u8), 0..40),
        ) {
            let (mut log, mut newest) = (Log::new(Arc::new(ResendBudget::new(usize::MAX))), BTreeMap::new());
            for (value, (kind, first, count)) in (0..).zip(steps) {
                if kind == 0 {
                    let end = log.end().saturating_sub(count.into());
                    log.release(end);
                    newest.retain(|_, (index, _)| *index >= end);
                    continue;
                }
                let (sectors, index) = (first..first + count, log.end());
                let seals: Vec<_> = sectors.clone().map(|sector| seal(sector, value)).collect();
                let data: Vec<_> = sectors.clone().flat_map(|sector| [sector; SECTOR_SIZE]).collect();
                let data = Buf::copy_from(&data).freeze();
                log.push(first.into()..sectors.end.into(), (kind > 2).then_some((&data, &seals)));
                newest.extend(sectors.map(|sector| (u64::from(sector), (index, (kind > 2).then(|| (sector, seal(sector, value)))))));
            }
            let mut resent = BTreeMap::new();
            let resends = log.to_resend();
            prop_assert!(resends.is_sorted_by_key(|resend| resend.index));
            for Resend { index, sectors, write } in resends {
                for (at, sector) in sectors.enumerate() {
                    let written = write.as_ref().map(|(data, seals)| (data[at * SECTOR_SIZE], seals[at]));
                    prop_assert_eq!(resent.insert(sector, (index, written)), None);
                }
            }
            prop_assert_eq!(resent, newest);
            log.release(log.end());
            log.sweep(usize::MAX);
            prop_assert!(log.kept_bytes() == 0 && !log.holds_memory() && log.seals.is_empty());
        }
    }
}
