//! The gatherer, which writes a scattered set again in order. On the `inline` layout that also makes it whole.
//!
//! This module decides what is due, and sets the pace. When the disk has no adjacent free blocks left, it compacts.

mod moves;

use std::collections::BTreeSet;
use std::convert::Infallible;
use std::num::NonZero;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use hazel_core::{Clock, SECTOR_SIZE};
use moves::Stop;
use parking_lot::Mutex;
use tokio::sync::Notify;

use crate::checkpoint::Occasion;
use crate::format::geometry::{SetKey, set_sectors};
use crate::format::set_sector::SetSector;
use crate::health::Health;
use crate::media::stretches;
use crate::{Anchor, Disk, Fault, Store, maintenance};

/// A set that finds its list full is noticed again later.
const MAX_SETS: usize = 1 << 16;
/// How long a disk must have had no request to count as idle.
pub(crate) const IDLE_TIME: Duration = Duration::from_secs(60);
/// Beside requests, it rests this many times as long as it has worked.
const REST_FACTOR: u32 = 3;
/// A compaction reads every set sector, so it starts only once one stored block in this many waits for a run.
const COMPACTION_SHARE: u64 = 64;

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
    policy: Option<Gather>,
    lists: Mutex<Lists>,
    listed: Notify,
    was_busy: AtomicBool,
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
    fn listed(&self, is_idle: bool) -> usize {
        let lists = self.lists.lock();
        lists.wanted.len() + if is_idle { lists.when_idle.len() } else { 0 }
    }

    fn pop(&self, is_idle: bool) -> Option<SetKey> {
        let mut lists = self.lists.lock();
        let set =
            lists.wanted.pop_first().or_else(|| lists.when_idle.first().copied().filter(|_| is_idle))?;
        lists.when_idle.remove(&set);
        Some(set)
    }

    /// Waits until a set may be due, and returns whether that is because the disk may have been idle.
    async fn wait(&self, health: &Health, clock: &impl Clock) -> Result<bool, Fault> {
        let is_due = |is_idle| health.until(&self.listed, move || (self.listed(is_idle) > 0).then_some(()));
        is_due(true).await?;
        clock.timeout(IDLE_TIME, is_due(false)).await.map_or(Ok(true), |due| due.map(|()| false))
    }
}

pub(crate) async fn keep_gathering<D: Disk, A: Anchor>(
    store: &Store<D, A>,
    clock: &impl Clock,
) -> Result<Infallible, Fault> {
    let (gatherer, set_size) = (&store.gatherer, set_sectors(store.media.layout()));
    let Some(policy) = gatherer.policy else { return Err(store.media.health.stopped().await) };
    let (pace, mut is_idle) = (Pace { store, clock, rate: policy.rate }, false);
    // The sets that found no run, and how many blocks have yet to be gathered for the last compaction to have paid off.
    let (mut deferred, mut expected, mut was_in_vain) = (BTreeSet::new(), 0u64, false);
    loop {
        if gatherer.was_busy.swap(false, Relaxed) {
            (is_idle, was_in_vain) = (false, false);
        }
        let Some(set) = gatherer.pop(is_idle) else {
            store.allocator.lock().release_runs();
            (expected, is_idle) = (0, gatherer.wait(&store.media.health, clock).await?);
            continue;
        };
        let began = clock.now();
        match moves::gather(store, set).await {
            Ok(()) => expected = expected.saturating_sub(set_size),
            Err(Stop::NoRun) => drop(deferred.insert(set)),
            Err(Stop::Failed) => {}
        }
        pace.rest(began, set_size).await?;

        let least =
            (store.allocator.lock().stored() / COMPACTION_SHARE / set_size).clamp(1, MAX_SETS as u64 / 2);
        if deferred.len() as u64 >= least {
            let waiting = std::mem::take(&mut deferred);
            was_in_vain |= std::mem::take(&mut expected) > 0;
            if !was_in_vain {
                let wanted = (waiting.len() + gatherer.listed(is_idle)) as u64 * set_size;
                expected = compact(&pace, wanted).await? / 2;
            }
            waiting.into_iter().filter(|_| expected > 0).for_each(|set| gatherer.ask(set));
        }
    }
}

/// Empties regions of up to `wanted` blocks in all, and returns how many blocks that is. Nothing maps a block to its
/// sector, so it goes through all sets.
async fn compact<D: Disk, A: Anchor>(pace: &Pace<'_, D, A, impl Clock>, wanted: u64) -> Result<u64, Fault> {
    let store = pace.store;
    // The blocks that gathering has replaced are free only afterwards.
    maintenance::checkpoint(store, Occasion::Routine).await?;
    let kept = store.allocator.lock().keep_for_runs(wanted);
    if kept > 0 {
        for set in store.map.pages().into_iter().flat_map(|page| store.map.sets_of(page)) {
            let began = pace.clock.now();
            let moved = moves::evacuate(store, set).await;
            pace.rest(began, 1 + moved).await?;
        }
        maintenance::checkpoint(store, Occasion::Routine).await?;
    }
    Ok(kept)
}

struct Pace<'a, D, A, C> {
    store: &'a Store<D, A>,
    clock: &'a C,
    rate: NonZero<u64>,
}

impl<D, A, C: Clock> Pace<'_, D, A, C> {
    /// Waits for as long as is due after going through this many `blocks`.
    async fn rest(&self, began: Duration, blocks: u64) -> Result<(), Fault> {
        let worked = self.clock.now().saturating_sub(began);
        let least =
            if self.store.gatherer.was_busy.load(Relaxed) { REST_FACTOR * worked } else { Duration::ZERO };
        let allowed = Duration::from_nanos(blocks * SECTOR_SIZE as u64 * 1_000_000_000 / self.rate);
        self.store.media.health.sleep(self.clock, allowed.saturating_sub(worked).max(least)).await?;
        // On a disk that never makes us wait, the thread's other tasks would otherwise starve.
        futures_lite::future::yield_now().await;
        Ok(())
    }
}
