//! Adds, grows and deletes volumes.

use std::sync::atomic::Ordering::SeqCst;

use hazel_core::VolumeId;

use crate::checkpoint::Occasion;
use crate::format::tree::TABLE_ROWS;
use crate::space::Demand;

use crate::write::admission;
use crate::{Anchor, Disk, Fault, Store, VolumeSpec, checkpoint, reservation};

/// As [`Store::provide`]. Recovery would skip the records of a volume that is not anchored, so none can be used before.
pub(crate) async fn provide<D: Disk, A: Anchor>(
    store: &Store<D, A>,
    wanted: &[VolumeSpec],
) -> Result<Vec<VolumeId>, Fault> {
    let _alone = store.table.changing.lock().await;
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

/// As [`Store::mark_deleted`]. That is anchored before anything is freed, so no crash leaves a volume half empty and open.
pub(crate) async fn mark_deleted<D: Disk, A: Anchor>(
    store: &Store<D, A>,
    ids: &[VolumeId],
) -> Result<(), Fault> {
    let _alone = store.table.changing.lock().await;
    let mut tree = store.tree.lock().await;
    store.snapshots.retain(|id| !ids.contains(&id));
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
    store.media.health.check()
}
