//! The table of volumes, and changes to it.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicI64, AtomicU32};

use hazel_core::{Access, IoError, Layout, MAX_SECTORS, VolumeId};
use parking_lot::RwLock;

use crate::checkpoint::Occasion;
use crate::format::tree::{MAX_VOLUMES, TABLE_ROWS, VolumeEntry};
use crate::label::LABEL;
use crate::space::{Allocator, Demand, UnusedReservations};
use crate::volume::VolumeState;
use crate::volume::deallocate::deallocate;
use crate::write::admission;
use crate::{Anchor, Disk, Fault, Store, VolumeSpec, checkpoint, reservation};

pub(crate) struct Table {
    /// In order of their numbers.
    volumes: RwLock<Vec<Arc<VolumeState>>>,
    next_number: AtomicU32,
    /// The sectors that the leaves of all volumes count.
    folded: AtomicI64,
    pub(crate) unused_reservations: UnusedReservations,
    /// Held while deleted volumes are emptied.
    purging: tokio::sync::Mutex<()>,
}

impl Table {
    pub(crate) fn new(layout: Layout, entries: &[VolumeEntry], next_number: u32) -> Self {
        let unused_reservations = UnusedReservations::default();
        let volumes = RwLock::new(
            entries
                .iter()
                .map(|entry| VolumeState::new(layout, entry, unused_reservations.clone()))
                .collect(),
        );
        Self {
            volumes,
            next_number: next_number.into(),
            folded: 0.into(),
            unused_reservations,
            purging: Default::default(),
        }
    }

    pub(crate) fn all(&self) -> Vec<Arc<VolumeState>> {
        self.volumes.read().clone()
    }

    pub(crate) fn entries(&self) -> Vec<VolumeEntry> {
        self.volumes.read().iter().map(|volume| volume.entry()).collect()
    }

    pub(crate) fn next_number(&self) -> u32 {
        self.next_number.load(SeqCst)
    }

    pub(crate) fn numbered(&self, number: u32) -> Option<Arc<VolumeState>> {
        let volumes = self.volumes.read();
        volumes.get(volumes.binary_search_by_key(&number, |volume| volume.number).ok()?).cloned()
    }

    pub(crate) fn open(&self, id: VolumeId) -> Option<Arc<VolumeState>> {
        self.volumes.read().iter().find(|volume| volume.id == id && volume.check_open().is_ok()).cloned()
    }

    /// Notes that a volume has more sectors `allocated`, and that its leaves count more as `folded`.
    pub(crate) fn count(&self, volume: u32, allocated: i64, folded: i64) {
        self.numbered(volume).inspect(|volume| volume.add_allocated(allocated));
        self.folded.fetch_add(folded, Relaxed);
    }

    /// About how many more sectors the volumes will have once all changes are folded.
    pub(crate) fn unfolded(&self) -> i64 {
        let allocated: u64 = self.volumes.read().iter().map(|volume| volume.allocated()).sum();
        allocated.cast_signed() - self.folded.load(Relaxed)
    }

    /// Finds a volume, or adds it as closed.
    fn list(&self, layout: Layout, allocator: &Allocator, spec: &VolumeSpec) -> Option<Arc<VolumeState>> {
        if !(1..=MAX_SECTORS).contains(&spec.sectors) {
            return None;
        }
        let mut volumes = self.volumes.write();
        if let Some(volume) =
            volumes.iter().find(|volume| volume.id == spec.id && !volume.is_deleted.load(SeqCst))
        {
            let is_alike = volume.protection == spec.protection;
            return is_alike.then(|| volume.list_at_least(spec.sectors)).map(|()| volume.clone());
        }
        let tenants = || volumes.iter().filter(|volume| volume.id != LABEL.id).count();
        if spec.id != LABEL.id && tenants() >= MAX_VOLUMES - 1
            || !allocator.lock().list_volumes(volumes.len() + 1)
        {
            return None;
        }
        let number = self.next_number.fetch_update(SeqCst, SeqCst, |number| number.checked_add(1)).ok()?;
        let volume =
            VolumeState::new(layout, &VolumeEntry::blank(number, *spec), self.unused_reservations.clone());
        volume.close();
        Some(volumes.push_mut(volume).clone())
    }
}

/// As [`Store::provide`]. Recovery would skip the records of a volume that is not anchored, so none can be used before.
pub(crate) async fn provide<D: Disk, A: Anchor>(
    store: &Store<D, A>,
    wanted: &[VolumeSpec],
) -> Result<Vec<VolumeId>, Fault> {
    // A young file has yet to grow enough for a long table.
    drop(admission::try_promise(store, 4 * (wanted.len() / TABLE_ROWS) as u64, Demand::MayGrow).await);
    let mut tree = store.tree.lock().await;
    let (mut changed, mut left_out) = (Vec::new(), Vec::new());
    for spec in wanted {
        match store.table.list(store.media.layout(), &store.allocator, spec) {
            None => left_out.push(spec.id),
            Some(volume) if volume.spec().sectors < spec.sectors => changed.push(volume),
            Some(_) => {}
        }
    }
    if !changed.is_empty() {
        checkpoint::run(store, &mut tree, Occasion::Routine).await?;
        changed.iter().for_each(|volume| volume.open_as_listed());
    }
    Ok(left_out)
}

/// As [`Store::remove`]. A volume is anchored as deleted first, so that no crash leaves it half empty and open.
pub(crate) async fn remove<D: Disk, A: Anchor>(store: &Store<D, A>, ids: &[VolumeId]) -> Result<(), Fault> {
    let mut tree = store.tree.lock().await;
    let (mut has_any, mut had_reservation) = (false, false);
    for volume in store.table.all().iter().filter(|volume| ids.contains(&volume.id)) {
        volume.close();
        had_reservation |= volume.reserved_sectors() > 0;
        reservation::set(store, volume, 0);
        has_any |= !volume.is_deleted.swap(true, SeqCst);
    }
    if has_any {
        checkpoint::run(store, &mut tree, Occasion::Routine).await?;
    }
    if had_reservation {
        checkpoint::run(store, &mut tree, Occasion::Idle).await?;
    }
    drop(tree);
    purge(store).await
}

/// Deallocates all that the deleted volumes hold, a page at a time and beside other requests, and then drops them.
pub(crate) async fn purge<D: Disk, A: Anchor>(store: &Store<D, A>) -> Result<(), Fault> {
    let (Store { media, map, table, .. }, _alone) = (store, store.table.purging.lock().await);
    let deleted: Vec<_> = {
        // A flag that was set under this lock is anchored by now.
        let _no_checkpoint = store.tree.lock().await;
        table.all().into_iter().filter(|volume| volume.is_deleted.load(SeqCst)).collect()
    };
    for volume in &deleted {
        map.drain(Some(volume.number), Access::Exclusive).await;
        store.runs.close(store, |set| set.page.volume == volume.number);
        for page in map.pages_in(media.layout(), volume.number, &(0..MAX_SECTORS)) {
            let _lock = map.lock(page, page.sectors(), Access::Exclusive).await;
            if let Err(error @ (IoError::NoSpace | IoError::WriteFailed)) =
                deallocate(store, volume, page, page.sectors()).await
            {
                tracing::warn!(%error, "a deleted volume keeps its space until the next start");
                return Ok(());
            }
            media.health.check()?;
        }
    }
    if !deleted.is_empty() {
        let mut tree = store.tree.lock().await;
        checkpoint::run(store, &mut tree, Occasion::Routine).await?;
        table.volumes.write().retain(|volume| deleted.iter().all(|gone| gone.number != volume.number));
        let count = table.volumes.read().len();
        store.allocator.lock().set_volumes(count);
        checkpoint::run(store, &mut tree, Occasion::Routine).await?;
    }
    media.health.check()
}
