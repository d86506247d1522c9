//! The gatherer, which writes a scattered set again in order. On the `inline` layout that also makes it whole.
//!
//! This module decides what is due, and sets the pace. When the disk has no adjacent free blocks left, it compacts.

pub(crate) mod lists;
mod moves;

use std::collections::BTreeSet;
use std::convert::Infallible;
use std::num::NonZero;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use hazel_core::{Clock, SECTOR_SIZE};
use moves::Stop;

use self::lists::MAX_SETS;
use crate::checkpoint::Occasion;
use crate::format::geometry::set_sectors;
use crate::{Anchor, Disk, Fault, Store};

/// How long a disk must have had no request to count as idle.
pub(crate) const IDLE_TIME: Duration = Duration::from_secs(60);
/// Beside requests, it rests this many times as long as it has worked.
const REST_FACTOR: u32 = 3;
/// A compaction reads every set sector, so it starts only once one stored block in this many waits for a run.
const COMPACTION_SHARE: u64 = 64;

pub(crate) async fn keep_gathering<D: Disk, A: Anchor>(
    store: &Store<D, A>,
    clock: &impl Clock,
) -> Result<Infallible, Fault> {
    let (gatherer, set_size) = (&store.gatherer, set_sectors(store.media.layout()));
    let Some(policy) = gatherer.policy else { return Err(store.media.health.stopped().await) };
    let (pace, mut is_idle) = (Pace { store, clock, rate: policy.rate }, false);
    // The sets that found no run, and how many blocks have yet to be gathered for the last compaction to have paid off.
    let (mut deferred, mut expected, mut was_in_vain) = (BTreeSet::new(), 0u64, false);
    // The sets that have failed since the last request. Moving a part of one lists it again, which must not go on for ever.
    let mut failed = BTreeSet::new();
    loop {
        if gatherer.was_busy.swap(false, Relaxed) {
            (is_idle, was_in_vain) = (false, false);
            failed.clear();
        }
        let Some(set) = gatherer.pop(is_idle) else {
            store.allocator.lock().release_runs();
            (expected, is_idle) = (0, gatherer.wait(&store.media.health, clock).await?);
            continue;
        };
        if failed.contains(&set) {
            continue;
        }
        let began = clock.now();
        match moves::gather(store, set).await {
            Ok(()) => expected = expected.saturating_sub(set_size),
            Err(Stop::NoRun) => drop(deferred.insert(set)),
            Err(Stop::Failed) => drop(failed.insert(set)),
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
    crate::checkpoint::run_alone(store, Occasion::Routine).await?;
    let kept = store.allocator.lock().keep_for_runs(wanted);
    if kept > 0 {
        for set in store.map.pages().into_iter().flat_map(|page| store.map.sets_of(page)) {
            let began = pace.clock.now();
            let moved = moves::evacuate(store, set).await;
            pace.rest(began, 1 + moved).await?;
        }
        crate::checkpoint::run_alone(store, Occasion::Routine).await?;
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
