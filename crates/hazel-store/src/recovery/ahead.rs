//! Finding out that a disk has been used since its anchor was written, as when that came back from a backup.

use super::for_each_block;
use crate::Disk;
use crate::format::Keys;
use crate::format::anchor::AnchorState;
use crate::format::geometry::{Geometry, PROGRESS_BLOCKS};
use crate::format::progress::Progress;
use crate::media::read_checked;

/// The newer of the two mirrors, if either is authentic.
pub(super) async fn read_progress(disk: &impl Disk, keys: &Keys) -> Option<Progress> {
    let mut found = Vec::new();
    for mirror in PROGRESS_BLOCKS {
        found.extend(read_checked(disk, mirror, |block| Progress::check(keys, block)).await.unwrap_or(None));
    }
    found.into_iter().max_by_key(|progress| progress.order())
}

/// Records that merely continue the anchored journal do not count, since recovery replays them all.
pub(super) async fn is_ahead(
    disk: &impl Disk,
    keys: &Keys,
    geometry: Geometry,
    anchored: &AnchorState,
) -> bool {
    if let Some(progress) = read_progress(disk, keys).await {
        return progress.order() > Progress::of(anchored).order();
    }
    // A disk that has no progress block yet, or has lost it, still has its journal to show.
    let (mut is_ahead, start) = (false, anchored.checkpoint.replay_from.position);
    for_each_block(disk, keys, geometry, u64::MAX, |block| {
        let has_lapped = block.before.position >= start.saturating_add(geometry.journal_blocks());
        is_ahead |= block.epoch > anchored.epoch || has_lapped;
    })
    .await;
    is_ahead
}
