//! Frees what deleted volumes and snapshots hold alone, a leaf page at a time and beside other requests.
//!
//! It needs no free space. Each checkpoint stores how far it has come along with the blocks that it has freed. A deleted
//! snapshot with several children stays, unseen, until one is left.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use hazel_core::Access;

use super::pages;
use crate::checkpoint::tree::Tree;
use crate::checkpoint::{Blocks, Comparison, Occasion};
use crate::volume::VolumeState;
use crate::{Anchor, Disk, Fault, Store, checkpoint};

/// Freeing this many blocks is worth a checkpoint, after which they can be used.
const WORTH_A_CHECKPOINT: u64 = 1 << 16;

pub(crate) async fn run<D: Disk, A: Anchor>(store: &Store<D, A>) -> Result<(), Fault> {
    let (_alone, mut has_purged) = (store.table.purging.lock().await, false);
    while let Some(volume) = next(store).await? {
        let _no_census = store.counting.lock().await;
        close(store, &volume).await?;
        purge(store, &volume).await?;
        has_purged = true;
    }
    if has_purged {
        checkpoint::run_alone(store, Occasion::Routine).await?;
    }
    Ok(())
}

/// One that was begun comes first, since its parent stands in for its freed pages and must stay whole.
async fn next<D, A>(store: &Store<D, A>) -> Result<Option<Arc<VolumeState>>, Fault> {
    // A flag that was set under this lock is anchored by now.
    let _no_checkpoint = store.tree.lock().await;
    store.media.health.check()?;
    let (all, mut children) = (store.table.all(), BTreeMap::<u32, usize>::new());
    all.iter()
        .filter_map(|volume| volume.parent())
        .for_each(|parent| *children.entry(parent).or_default() += 1);
    let due = all.into_iter().filter(|it| it.is_deleted.load(SeqCst) && children.get(&it.number) < Some(&2));
    Ok(due.max_by_key(|it| (it.lineage().freed_pages, it.frozen().is_none(), it.number)))
}

/// Waits for its last requests, and leaves it frozen and unloaded.
async fn close<D: Disk, A: Anchor>(store: &Store<D, A>, volume: &VolumeState) -> Result<(), Fault> {
    if let Some(frozen) = volume.frozen() {
        let mut is_loaded = frozen.is_loaded.write().await;
        *is_loaded = false;
        pages::unload(store, volume);
        return Ok(());
    }
    store.map.drain(Some(volume.number), Access::Exclusive).await;
    store.runs.close(store, |set| set.page.volume == volume.number);
    let mut tree = store.tree.lock().await;
    checkpoint::run(store, &mut tree, Occasion::Routine).await?;
    volume.freeze(tree.indexes.remove(&volume.number).map(|index| index.top()).unwrap_or_default());
    pages::unload(store, volume);
    Ok(())
}

async fn purge<D: Disk, A: Anchor>(store: &Store<D, A>, volume: &VolumeState) -> Result<(), Fault> {
    const ACTION: &str = "reading a deleted volume";
    let (Store { media, table, .. }, mut comparison) = (store, Comparison::default());
    let relatives = || [volume.parent(), table.children_of(volume.number).first().map(|child| child.number)];
    // The child may change meanwhile, so each page is compared with that only when its turn has come.
    let outline = {
        let tree = store.tree.lock().await;
        media.health.vital(ACTION, comparison.against_parent(table, &tree, volume).outline(media).await)?
    };
    for page in outline.pages {
        let mut tree = store.tree.lock().await;
        let blocks = comparison.update(table, &tree, volume, relatives()).page(media, page).await;
        free(store, &mut tree, &media.health.vital(ACTION, blocks)?)?;
        volume
            .frozen()
            .inspect(|it| it.freed_pages.store(u32::try_from(page + 1).unwrap_or(u32::MAX), SeqCst));
        if store.allocator.lock().deallocated() >= WORTH_A_CHECKPOINT {
            checkpoint::run(store, &mut tree, Occasion::Routine).await?;
        }
        drop(tree);
        // On a disk that never makes us wait, the thread's other tasks would otherwise starve.
        futures_lite::future::yield_now().await;
    }

    let mut tree = store.tree.lock().await;
    let rest = comparison.update(table, &tree, volume, relatives()).outline(media).await;
    free(store, &mut tree, &media.health.vital(ACTION, rest)?.nodes)?;
    tree.leaks += u64::from(!outline.nodes.is_exact());
    table.children_of(volume.number).iter().for_each(|child| child.set_parent(volume.parent()));
    table.volumes.write().retain(|other| other.number != volume.number);
    let count = table.volumes.read().len();
    store.allocator.lock().set_volumes(count);
    Ok(())
}

/// What damaged metadata may name stays until a census.
fn free<D, A>(store: &Store<D, A>, tree: &mut Tree, blocks: &Blocks) -> Result<(), Fault> {
    store.media.health.check()?;
    let mut space = store.allocator.lock();
    blocks.own.iter().for_each(|&block| space.free(block));
    space.owe(0, blocks.own.len() as u64);
    tree.leaks += u64::from(!blocks.is_exact());
    Ok(())
}
