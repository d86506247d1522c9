//! Takes snapshots of several volumes, and of all their stripes, at one instant.
//!
//! Writes are held only while each disk fixes what its snapshot holds, which needs no I/O.

use std::pin::pin;
use std::time::Duration;

use futures_util::future::join_all;
use hazel_core::{
    Cipher, Clock, Inspect, IoError, MAX_SECTORS, Query, SealedDevice, SnapshotAnswer, SnapshotStep, VolumeId,
};

use crate::{Sealing, VolumeHandle};

/// How long the servers may take to find a snapshot in the catalog, and to put it into their disks' labels.
const LISTING_TIME: Duration = Duration::from_secs(15);
const FIRST_RETRY: Duration = Duration::from_millis(1);
const LAST_RETRY: Duration = Duration::from_millis(100);
/// One volume's outage must not hold the writes of the others for longer.
const LONGEST_HOLD: Duration = Duration::from_secs(5);

/// Why snapshots were not taken. Their IDs must never be tried again, since some disks may have their parts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum SnapshotError {
    /// A disk has not heard of them.
    #[error("a disk's server has not put it into the disk's label; see `hazelctl status`")]
    Unlisted,
    /// New ones may well succeed.
    #[error("a disk's server has restarted meanwhile")]
    Abandoned,
    /// A disk has refused, or does not answer.
    #[error(transparent)]
    Io(#[from] IoError),
}

/// A volume, and the ID of its snapshot.
type Part<'a, D> = (&'a VolumeHandle<D>, VolumeId);

/// Takes these snapshots, and returns how long writes were held. Every caller lists the
/// volumes in the same order, and each only once.
pub async fn take_snapshots<D: SealedDevice + Inspect, C: Cipher + Clone, K: Clock>(
    parts: &[Part<'_, Sealing<D, C, K>>],
    clock: &K,
) -> Result<Duration, SnapshotError> {
    let step = async |step| {
        let asked = parts.iter().map(|(volume, id)| volume.ask(Query::Snapshot(step, id.short())));
        match combine(join_all(asked).await)? {
            SnapshotAnswer::DONE => Ok(()),
            SnapshotAnswer::NOT_YET => Err(SnapshotError::Unlisted),
            _ => Err(SnapshotError::Abandoned),
        }
    };
    let (deadline, mut pause) = (clock.now() + LISTING_TIME, FIRST_RETRY);
    loop {
        match step(SnapshotStep::Prepare).await {
            Err(SnapshotError::Unlisted) if clock.now() < deadline => clock.sleep(pause).await,
            outcome => break outcome?,
        }
        pause = LAST_RETRY.min(pause + pause / 4);
    }

    let (began, mut holds) = (clock.now(), Vec::new());
    let holding = async {
        for (volume, _) in parts {
            holds.push(volume.common.locks.exclude(0..MAX_SECTORS).await);
        }
    };
    clock.timeout(LONGEST_HOLD, holding).await.map_err(|_| IoError::Unavailable)?;
    let mut freezing = pin!(step(SnapshotStep::Freeze));
    let frozen = clock.timeout(LONGEST_HOLD, &mut freezing).await;
    drop(holds);
    // A worker's clock stands still until it has waited.
    clock.sleep(Duration::ZERO).await;
    let held = clock.now().saturating_sub(began);
    match frozen {
        Ok(frozen) => frozen?,
        // A request must run to its end, but what it freezes now may have later writes.
        Err(_) => return freezing.await.and(Err(IoError::Unavailable.into())),
    }
    step(SnapshotStep::Commit).await.map(|()| held)
}

/// The answer of several disks: the worst of theirs.
pub(crate) fn combine(answers: Vec<Result<SnapshotAnswer, IoError>>) -> Result<SnapshotAnswer, IoError> {
    let answers = answers.into_iter().collect::<Result<Vec<_>, _>>()?;
    let rank =
        |answer: &SnapshotAnswer| (*answer != SnapshotAnswer::DONE, *answer != SnapshotAnswer::NOT_YET);
    Ok(answers.into_iter().max_by_key(rank).unwrap_or(SnapshotAnswer::DONE))
}
