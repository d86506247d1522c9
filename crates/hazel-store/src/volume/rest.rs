//! Records that a volume becomes active, or comes to rest.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use super::VolumeState;
use crate::format::journal::Record;
use crate::{Anchor, Disk, Fault, Store, changes};

/// Anchors a volume as active. The caller holds the lock on some of its sectors, so it cannot be put to rest meanwhile.
pub(super) async fn wake<D: Disk, A: Anchor>(store: &Store<D, A>, volume: &VolumeState) -> Result<(), Fault> {
    if !volume.activity.is_recorded() {
        changes::make(store, Some(volume), Record::Activity { volume: volume.number, is_active: true }, None)
            .await?;
        store.woken.notify_waiters();
    }
    store.flusher.flush_and_anchor(&store.media, &store.journal).await?;
    volume.activity.is_anchored.store(true, SeqCst);
    Ok(())
}

/// Puts a volume to rest, unless it was changed since the last call.
pub(crate) async fn try_rest<D: Disk, A>(store: &Store<D, A>, volume: &VolumeState) -> Result<(), Fault> {
    if volume.activity.is_recorded() && !volume.activity.was_changed.swap(false, Relaxed) {
        let admission = store.journal.admit(&store.media.health, false).await?;
        if let Some(_no_change) = store.map.try_lock_changes(volume.number) {
            let record = Record::Activity { volume: volume.number, is_active: false };
            changes::log(store, admission, None, std::iter::once((Some(volume), record)));
        }
    }
    Ok(())
}
