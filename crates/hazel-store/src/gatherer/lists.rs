//! Which sets are to be gathered, and how fast.

use std::collections::BTreeSet;
use std::num::NonZero;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use hazel_core::Clock;
use parking_lot::Mutex;
use tokio::sync::Notify;

use super::IDLE_TIME;
use crate::Fault;
use crate::format::geometry::SetKey;
use crate::format::set_sector::SetSector;
use crate::health::Health;
use crate::media::stretches;

/// A set that finds its list full is noticed again later.
pub(super) const MAX_SETS: usize = 1 << 16;

/// When and how fast sets are gathered.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Gather {
    /// On the `inline` layout, a set is due after this many reads of its set sector with no change in between.
    pub slow_reads: u8,
    /// The most bytes of sets to go through in a second.
    pub rate: NonZero<u64>,
}

impl Gather {
    /// The usual policy: a set is due once its slow reads have cost about as many I/Os as gathering it does.
    pub fn at(rate: NonZero<u64>) -> Self {
        Self { slow_reads: 32, rate }
    }
}

pub(crate) struct Gatherer {
    pub(super) policy: Option<Gather>,
    lists: Mutex<Lists>,
    listed: Notify,
    pub(super) was_busy: AtomicBool,
}

#[derive(Default)]
struct Lists {
    /// Those that reads have asked for.
    wanted: BTreeSet<SetKey>,
    when_idle: BTreeSet<SetKey>,
}

/// Whether reading this many sectors in order takes so many I/Os that it is worth avoiding.
pub(crate) fn is_scattered(stretches: usize, sectors: usize) -> bool {
    stretches > 1 + sectors / 16
}

impl Gatherer {
    pub(crate) fn new(policy: Option<Gather>) -> Self {
        Self { policy, lists: Mutex::default(), listed: Notify::new(), was_busy: false.into() }
    }

    #[inline]
    pub(crate) fn note_request(&self) {
        if !self.was_busy.load(Relaxed) {
            self.was_busy.store(true, Relaxed);
        }
    }

    fn list(&self, set: SetKey, choose: impl FnOnce(&mut Lists) -> &mut BTreeSet<SetKey>) {
        let mut lists = self.lists.lock();
        let list = choose(&mut lists);
        if self.policy.is_some() && list.len() < MAX_SETS && list.insert(set) {
            self.listed.notify_waiters();
        }
    }

    pub(crate) fn ask(&self, set: SetKey) {
        self.list(set, |lists| &mut lists.wanted);
    }

    pub(crate) fn ask_after_slow_reads(&self, set: SetKey, count: u8) {
        if self.policy.is_some_and(|policy| count >= policy.slow_reads) {
            self.ask(set);
        }
    }

    /// Looks at a set that has just been folded. One that is mostly unwritten is seldom read in order.
    pub(crate) fn consider_when_idle(&self, set: SetKey, sector: &SetSector, is_whole: bool) {
        if self.policy.is_some() && !is_whole {
            let blocks: Vec<_> =
                sector.entries(set.page.layout).filter_map(|entry| entry.data_block()).collect();
            if 2 * blocks.len() > set.page.layout.set_sectors()
                && is_scattered(stretches(&blocks).count(), blocks.len())
            {
                self.list(set, |lists| &mut lists.when_idle);
            }
        }
    }

    /// How many sets are due.
    pub(super) fn listed(&self, is_idle: bool) -> usize {
        let lists = self.lists.lock();
        lists.wanted.len() + if is_idle { lists.when_idle.len() } else { 0 }
    }

    pub(super) fn pop(&self, is_idle: bool) -> Option<SetKey> {
        let mut lists = self.lists.lock();
        let set =
            lists.wanted.pop_first().or_else(|| lists.when_idle.first().copied().filter(|_| is_idle))?;
        lists.when_idle.remove(&set);
        Some(set)
    }

    /// Waits until a set may be due, and returns whether that is because the disk may have been idle.
    pub(super) async fn wait(&self, health: &Health, clock: &impl Clock) -> Result<bool, Fault> {
        let is_due = |is_idle| health.until(&self.listed, move || (self.listed(is_idle) > 0).then_some(()));
        is_due(true).await?;
        clock.timeout(IDLE_TIME, is_due(false)).await.map_or(Ok(true), |due| due.map(|()| false))
    }
}
