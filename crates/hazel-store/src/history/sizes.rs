//! How much space deleting each snapshot would free.

use std::sync::atomic::Ordering::SeqCst;

use hazel_core::VolumeId;

use crate::checkpoint::Comparison;
use crate::volume::VolumeState;
use crate::{Disk, Fault, Store};

/// As [`Store::snapshot_sizes`].
pub(crate) async fn of_all<D: Disk, A>(store: &Store<D, A>) -> Result<Vec<(VolumeId, u64)>, Fault> {
    let mut sizes = Vec::new();
    for snapshot in store.table.all().iter().filter(|volume| volume.frozen().is_some()) {
        let _no_purge = store.counting.lock().await;
        if !snapshot.is_deleted.load(SeqCst) {
            sizes.push((snapshot.id, measure(store, snapshot).await?));
        }
    }
    Ok(sizes)
}

/// It reads only what differs from both of the snapshot's neighbours, and nothing if those have not changed.
async fn measure<D: Disk, A>(store: &Store<D, A>, snapshot: &VolumeState) -> Result<u64, Fault> {
    const ACTION: &str = "reading a snapshot";
    let (Store { media, table, .. }, mut comparison) = (store, Comparison::default());
    let (Some(frozen), tree) = (snapshot.frozen(), store.tree.lock().await) else { return Ok(0) };
    let relatives = || match &table.children_of(snapshot.number)[..] {
        [] => Some([snapshot.parent(), None]),
        [child] => Some([snapshot.parent(), Some(child.number)]),
        _ => None,
    };
    let Some(at_first) = relatives() else { return Ok(0) };
    let others = comparison.update(table, &tree, snapshot, at_first).others();
    if let Some((_, size)) = frozen.size.lock().filter(|(measured, _)| *measured == others) {
        return Ok(size);
    }
    let outline = media.health.vital(ACTION, comparison.outline(media).await)?;
    drop(tree);
    let mut size = outline.nodes.own.len() as u64;
    for page in outline.pages {
        let tree = store.tree.lock().await;
        let Some(relatives) = relatives() else { return Ok(0) };
        let blocks = comparison.update(table, &tree, snapshot, relatives).page(media, page).await;
        size += media.health.vital(ACTION, blocks)?.own.len() as u64;
        drop(tree);
        media.health.check()?;
        futures_lite::future::yield_now().await;
    }
    *frozen.size.lock() = Some((others, size));
    Ok(size)
}
