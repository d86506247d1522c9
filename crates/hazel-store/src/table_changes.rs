//! Adds, grows and deletes volumes.

use std::sync::atomic::Ordering::SeqCst;

use hazel_core::{Access, IoError, MAX_SECTORS, VolumeId};

use crate::checkpoint::Occasion;
use crate::format::tree::TABLE_ROWS;
use crate::space::Demand;
use crate::volume::deallocate::deallocate;
use crate::write::admission;
use crate::{Anchor, Disk, Fault, Store, VolumeSpec, checkpoint, reservation};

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
