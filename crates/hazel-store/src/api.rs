//! What a server may ask of an open disk.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use hazel_core::{Access, Clock, DeviceId, IoError, VolumeId};

use crate::checkpoint::Occasion;
use crate::history::{self, take::ExpectedSnapshot};
use crate::label::LABEL;
use crate::store::{Budgets, Store};
use crate::{
    Acknowledged, Anchor, Disk, Fault, LastRun, OpenError, StoredLabel, Volume, VolumeSpec, label,
    maintenance,
};

impl<D: Disk, A: Anchor> Store<D, A> {
    /// Checks and recovers a disk, and migrates one of an earlier release. The caller has made sure that nothing else
    /// writes to it.
    ///
    /// It reads the tree above the set sectors, the journal, and only the data of writes that were never anchored.
    /// `entropy` must be random.
    pub async fn open(
        disk: D,
        anchor: A,
        budgets: Budgets,
        last_run: LastRun<'_>,
        entropy: u64,
    ) -> Result<Self, OpenError> {
        Box::pin(crate::open::open(disk, anchor, budgets, last_run, entropy)).await
    }

    /// Runs checkpoints, anchors idle changes, gathers sets and sizes a file until the store stops, and returns why.
    pub async fn maintain(&self, clock: &impl Clock) -> Fault {
        Box::pin(maintenance::run(self, clock)).await
    }

    /// Flushes, checkpoints and stops, so that the next start has nothing to replay. Once the flush is
    /// done, giving up on the rest loses nothing.
    pub async fn close(&self) -> Result<(), Fault> {
        self.flusher.flush(&self.media, &self.journal).await?;
        self.flusher.flush_and_anchor(&self.media, &self.journal).await?;
        self.runs.close_all(self);
        crate::checkpoint::run_alone(self, Occasion::Routine).await?;
        self.media.health.stop(Fault::Closed);
        Ok(())
    }

    /// How often the locks that all its writers share have been taken. With many cores, those set the pace.
    pub fn shared_locks(&self) -> u64 {
        self.journal.locks() + self.allocator.locks() + self.groups.locks()
    }

    /// Returns as soon as it stops, while some of its I/O may still be under way.
    pub async fn stopped(&self) {
        self.media.health.stopped().await;
    }

    /// Waits until a store that has stopped touches the disk no more. Pass the result to [`Store::open`].
    pub async fn drained(&self) -> Acknowledged {
        self.map.drain(None, Access::Shared).await;
        drop((
            self.tree.lock().await,
            self.allocator.resizing.lock().await,
            self.flusher.round(&self.media).await,
        ));
        self.journal.drained().await
    }

    /// Waits for the changes that are under way, which shows whether the disk still answers.
    pub async fn catch_up(&self) -> Result<(), Fault> {
        self.map.drain(None, Access::Shared).await;
        self.journal.catch_up(&self.media).await
    }

    /// The ID that the disk got when it was formatted.
    pub fn device(&self) -> DeviceId {
        self.device
    }

    /// Whether it has failed or was closed, and so will never serve again.
    pub fn is_stopped(&self) -> bool {
        self.media.health.check().is_err()
    }

    /// Whether the disk has failed a flush or gone away, and so may have dropped writes that it had taken.
    pub fn may_have_lost_cache(&self) -> bool {
        self.media.health.may_have_lost_cache()
    }

    /// When it was last salvaged, in seconds since 1970, or zero. Each salvage has a later time than the one before.
    pub fn salvaged_at(&self) -> u64 {
        self.salvages.last
    }

    /// How many of the disk's blocks are needed, by the journal and metadata too, or are kept for a volume.
    pub fn used_blocks(&self) -> u64 {
        let stored = self.allocator.lock().stored();
        self.media.geometry.regions_start()
            + stored.saturating_add_signed(self.table.unfolded())
            + self.table.unused_reservations.blocks()
    }

    /// A handle on one volume.
    pub fn volume(self: &Arc<Self>, id: VolumeId) -> Option<Volume<D, A>> {
        Some(Volume::new(Arc::clone(self), self.table.open(id)?))
    }

    /// The volumes and snapshots that it holds.
    pub fn volume_ids(&self) -> Vec<VolumeId> {
        self.table
            .all()
            .iter()
            .filter(|it| it.id != LABEL.id && !it.is_deleted.load(SeqCst))
            .map(|it| it.id)
            .collect()
    }

    /// Adds those of these volumes that it lacks, and grows those that are smaller. It leaves out, and returns, any
    /// that is out of bounds, has another protection level by now, or finds no room in the table.
    pub async fn provide(&self, wanted: &[VolumeSpec]) -> Result<Vec<VolumeId>, Fault> {
        Box::pin(crate::table_changes::provide(self, wanted)).await
    }

    /// Keeps room for a volume's first `sectors`, which may be more than it has yet, in place of what was kept so far.
    /// A file grows at once. Calls must not overlap.
    pub async fn reserve(&self, id: VolumeId, sectors: u64) -> Result<(), IoError> {
        Box::pin(crate::reservation::reserve(self, id, sectors)).await
    }

    /// How many of a volume's sectors it holds, or keeps room for.
    pub fn sectors_with_room(&self, id: VolumeId) -> u64 {
        self.table.open(id).map_or(0, |volume| volume.reserved_sectors().max(volume.unshared()))
    }

    /// Adds a volume that starts as a copy of a snapshot, unless it has that. Returns whether it has it now: the snapshot
    /// may be missing or damaged, or the table full.
    pub async fn provide_clone(&self, spec: VolumeSpec, snapshot: VolumeId) -> Result<bool, Fault> {
        Box::pin(history::pages::clone(self, spec, snapshot)).await
    }

    /// Lets these snapshots be [taken](hazel_core::Query::Snapshot), and no others. Calls must not overlap.
    pub async fn expect_snapshots(&self, expected: &[ExpectedSnapshot]) -> Result<(), IoError> {
        Box::pin(history::take::expect(self, expected)).await
    }

    /// For each snapshot, how many blocks deleting it would have freed at the last checkpoint.
    pub async fn snapshot_sizes(&self) -> Result<Vec<(VolumeId, u64)>, Fault> {
        Box::pin(history::sizes::of_all(self)).await
    }

    /// Runs a checkpoint, if anything has changed since the last.
    pub async fn checkpoint(&self) -> Result<(), Fault> {
        let has_changes = self.allocator.lock().has_changes();
        if has_changes { crate::checkpoint::run_alone(self, Occasion::Routine).await } else { Ok(()) }
    }

    /// Durably deletes those of these volumes and snapshots that it has. Their requests fail from now on, and the next
    /// [removal](Self::remove) or start frees their space.
    pub async fn mark_deleted(&self, ids: &[VolumeId]) -> Result<(), Fault> {
        Box::pin(crate::table_changes::mark_deleted(self, ids)).await
    }

    /// The same, and frees all that only deleted ones hold.
    pub async fn remove(&self, ids: &[VolumeId]) -> Result<(), Fault> {
        self.mark_deleted(ids).await?;
        Box::pin(history::purge::run(self)).await
    }

    /// Reads the label.
    pub async fn label(self: &Arc<Self>) -> Result<StoredLabel, IoError> {
        label::read(self).await
    }

    /// Replaces the label, atomically and durably. Calls must not overlap.
    pub async fn set_label(self: &Arc<Self>, bytes: &[u8]) -> Result<(), IoError> {
        label::write(self, bytes).await
    }
}
