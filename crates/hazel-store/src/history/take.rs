//! The steps in which a gateway has a snapshot taken.

use std::convert::Infallible;
use std::time::Duration;

use hazel_core::{Clock, IoError, ShortId, SnapshotAnswer, SnapshotStep, VolumeId};

use crate::checkpoint::Occasion;
use crate::snapshot_queue::Stage;
use crate::volume::VolumeState;
use crate::{Anchor, Disk, Fault, Store, checkpoint, reservation};

/// How long checkpoints wait for a gateway to hold its writes. One of those may itself be waiting for a checkpoint.
const LONGEST_PAUSE: Duration = Duration::from_millis(200);

/// A snapshot that the catalog lists, and that has not been taken yet.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ExpectedSnapshot {
    /// The ID that it is to have.
    pub id: VolumeId,
    /// The volume that it is to be taken of.
    pub volume: VolumeId,
}

/// As [`Store::expect_snapshots`].
pub(crate) async fn expect<D: Disk, A: Anchor>(
    store: &Store<D, A>,
    expected: &[ExpectedSnapshot],
) -> Result<(), IoError> {
    store.snapshots.retain(|id| expected.iter().any(|it| it.id == id));
    for &ExpectedSnapshot { id, volume } in expected {
        let volume = store.table.open(volume).filter(|it| it.is_tracked && it.frozen().is_none());
        let is_new = !store.snapshots.contains(id) && store.table.open(id).is_none();
        let Some(volume) = volume.filter(|_| is_new) else { continue };
        let more = if volume.reserved_sectors() > 0 { volume.unshared() } else { 0 };
        let stage = match reservation::make_room(store, more).await {
            Err(IoError::NoSpace) => Stage::NoRoom,
            room => room.map(|_| Stage::Expected)?,
        };
        store.snapshots.add(id, volume, stage);
    }
    Ok(())
}

pub(crate) async fn step<D: Disk, A: Anchor>(
    store: &Store<D, A>,
    volume: &VolumeState,
    step: SnapshotStep,
    id: ShortId,
) -> Result<SnapshotAnswer, IoError> {
    let queue = &store.snapshots;
    if let Some((id, _)) = queue.find(volume, id) {
        match step {
            SnapshotStep::Prepare => queue.advance(id, &[Stage::Expected], Stage::Announced),
            SnapshotStep::Freeze => queue.advance(id, &[Stage::Expected, Stage::Announced], Stage::Wanted),
            SnapshotStep::Commit => {}
        }
    }
    let is_taken = || store.table.relative(volume, id).is_some_and(|it| it.frozen().is_some());
    let answer = || match (step, queue.find(volume, id).map(|(_, stage)| stage)) {
        (_, Some(Stage::NoRoom)) => Some(Err(IoError::NoSpace)),
        (SnapshotStep::Prepare, Some(Stage::Announced)) => {
            queue.is_paused().then_some(Ok(SnapshotAnswer::DONE))
        }
        (SnapshotStep::Prepare, Some(Stage::Expected)) | (SnapshotStep::Freeze, Some(Stage::Frozen)) => {
            Some(Ok(SnapshotAnswer::DONE))
        }
        (SnapshotStep::Prepare, None) if !is_taken() => Some(Ok(SnapshotAnswer::NOT_YET)),
        (SnapshotStep::Freeze | SnapshotStep::Commit, None) if is_taken() => Some(Ok(SnapshotAnswer::DONE)),
        (SnapshotStep::Freeze, Some(Stage::Wanted)) | (SnapshotStep::Commit, Some(Stage::Frozen)) => None,
        // An earlier attempt has frozen it at another instant, or a crash has undone this one.
        _ => Some(Ok(SnapshotAnswer::ABANDONED)),
    };
    store.media.health.until(&queue.changed, answer).await?
}

/// Runs the checkpoints that take snapshots. Those that are announced together share one.
pub(crate) async fn keep_taking<D: Disk, A: Anchor>(
    store: &Store<D, A>,
    clock: &impl Clock,
) -> Result<Infallible, Fault> {
    let (queue, health) = (&store.snapshots, &store.media.health);
    loop {
        health
            .until(&queue.changed, || (queue.has(Stage::Announced) || queue.has(Stage::Wanted)).then_some(()))
            .await?;
        let mut tree = store.tree.lock().await;
        queue.pause();
        let all_are_wanted = health.until(&queue.changed, || (!queue.has(Stage::Announced)).then_some(()));
        clock.timeout(LONGEST_PAUSE, all_are_wanted).await.unwrap_or(Ok(()))?;
        queue.resume();
        if queue.has(Stage::Wanted) {
            checkpoint::run(store, &mut tree, Occasion::Routine).await?;
        }
    }
}
