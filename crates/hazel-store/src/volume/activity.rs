//! Which volumes may have lost acknowledged changes in a power cut.
//!
//! Records wait in a cache like the data, so a lost change leaves no trace. Instead a volume is anchored as *active*
//! before it is changed, and as at rest once it has been left alone for some seconds.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use super::VolumeState;
use crate::format::journal::Record;
use crate::{Anchor, Disk, Fault, Store, changes};

pub(crate) struct Activity {
    /// What its last record says.
    is_recorded: AtomicBool,
    /// Whether that says "active", and is anchored.
    is_anchored: AtomicBool,
    was_changed: AtomicBool,
}

impl Activity {
    pub(super) fn new(is_recorded: bool) -> Self {
        Self { is_recorded: is_recorded.into(), is_anchored: false.into(), was_changed: false.into() }
    }

    pub(crate) fn is_recorded(&self) -> bool {
        self.is_recorded.load(SeqCst)
    }

    pub(crate) fn record(&self, is_active: bool) {
        self.is_recorded.store(is_active, SeqCst);
        self.is_anchored.fetch_and(is_active, SeqCst);
    }

    /// Notes a change whose sectors are locked. If this returns false, it has to [`wake`] the volume first.
    #[inline]
    pub(super) fn note_change(&self) -> bool {
        if !self.was_changed.load(Relaxed) {
            self.was_changed.store(true, Relaxed);
        }
        self.is_anchored.load(SeqCst)
    }
}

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
