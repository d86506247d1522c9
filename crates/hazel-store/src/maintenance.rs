//! The work that a store does on its own. It sets no timer while nothing changes.

use std::convert::Infallible;
use std::time::Duration;

use futures_lite::future::zip;
use hazel_core::Clock;

use crate::checkpoint::Occasion;
use crate::gatherer::{IDLE_TIME, keep_gathering};
use crate::history::{pages, purge, take};
use crate::space::growth::keep_resizing;
use crate::{Anchor, Disk, Fault, Store, checkpoint};

/// How long a change may stay unanchored when nobody flushes. It bounds what a rollback can undo unnoticed,
/// and how many sectors recovery has to read.
const ANCHOR_INTERVAL: Duration = Duration::from_secs(1);
/// A volume is put to rest after one or two of these without a change. Its next change then waits for the anchor.
const REST_INTERVAL: Duration = Duration::from_secs(4);
/// Deallocating this many sectors is worth a checkpoint of its own, which frees them.
const WORTH_A_CHECKPOINT: u64 = 256;

/// Returns why the store has stopped, once all of this has.
pub(crate) async fn run<D: Disk, A: Anchor>(store: &Store<D, A>, clock: &impl Clock) -> Fault {
    let timed =
        zip(zip(keep_anchoring(store, clock), keep_resting(store, clock)), keep_gathering(store, clock));
    let history =
        zip(zip(take::keep_taking(store, clock), pages::keep_unloading(store, clock)), purge::run(store));
    let others = zip(timed, zip(keep_resizing(store), history));
    let (Err(fault), _) = zip(keep_checkpointing(store), others).await;
    fault
}

async fn keep_checkpointing<D: Disk, A: Anchor>(store: &Store<D, A>) -> Result<Infallible, Fault> {
    let is_due = || store.journal.add_pending(0) || store.allocator.lock().is_checkpoint_due();
    loop {
        store.media.health.until(&store.checkpoint_due, || is_due().then_some(())).await?;
        let mut tree = store.tree.lock().await;
        // A write that found no room may have run one meanwhile.
        if is_due() {
            checkpoint::run(store, &mut tree, Occasion::Routine).await?;
        }
    }
}

async fn keep_anchoring<D: Disk, A: Anchor>(
    store: &Store<D, A>,
    clock: &impl Clock,
) -> Result<Infallible, Fault> {
    let Store { media, journal, flusher, .. } = store;
    loop {
        journal.grown(&media.health).await?;
        media.health.sleep(clock, ANCHOR_INTERVAL).await?;
        flusher.flush_and_anchor(media, journal).await?;
    }
}

/// Puts volumes to rest, and gives back the space that is no longer used.
async fn keep_resting<D: Disk, A: Anchor>(
    store: &Store<D, A>,
    clock: &impl Clock,
) -> Result<Infallible, Fault> {
    let health = &store.media.health;
    let is_any_active = || store.table.all().iter().any(|volume| volume.activity.is_recorded());
    let woken = || health.until(&store.woken, || is_any_active().then_some(()));
    woken().await?;
    loop {
        while is_any_active() {
            for _ in 0..REST_INTERVAL.as_secs() {
                health.sleep(clock, Duration::from_secs(1)).await?;
                if store.allocator.lock().deallocated() >= WORTH_A_CHECKPOINT {
                    checkpoint::run_alone(store, Occasion::Routine).await?;
                }
            }
            for volume in store.table.all() {
                crate::volume::rest::try_rest(store, &volume).await?;
            }
        }
        store.runs.close_all(store);
        if store.allocator.lock().has_changes() {
            checkpoint::run_alone(store, Occasion::Routine).await?;
        }
        if clock.timeout(IDLE_TIME, woken()).await.is_err() {
            checkpoint::run_alone(store, Occasion::Idle).await?;
        }
        woken().await?;
    }
}
