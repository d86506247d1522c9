//! Finding every block that the newest checkpoint names.
//!
//! Metadata that cannot be read holds on to all that it might name, even once it has been replaced. Only a census that
//! meets no such metadata can take those blocks back.

use std::collections::BTreeSet;

use crate::checkpoint::tree::Tree;
use crate::checkpoint::{Blocks, Comparison, Occasion};
use crate::space::growth;
use crate::volume::VolumeState;
use crate::{Anchor, Disk, Fault, Store, checkpoint};

/// Notes the blocks that a volume has and its parent has not, and returns whether all its metadata could be read.
async fn see_volume<D: Disk, A>(store: &Store<D, A>, volume: &VolumeState) -> Result<bool, Fault> {
    const ACTION: &str = "reading metadata";
    let (Store { media, table, allocator, .. }, mut comparison) = (store, Comparison::default());
    let see = |blocks: Blocks| {
        let mut space = allocator.lock();
        blocks.named().for_each(|block| space.see(block));
        blocks.unreadable.is_empty()
    };
    let outline = {
        let tree = store.tree.lock().await;
        media.health.vital(ACTION, comparison.against_parent(table, &tree, volume).outline(media).await)?
    };
    let mut is_complete = see(outline.nodes);
    for page in outline.pages {
        let tree = store.tree.lock().await;
        let blocks = comparison.against_parent(table, &tree, volume).page(media, page).await;
        is_complete &= see(media.health.vital(ACTION, blocks)?);
    }
    Ok(is_complete)
}

/// Takes back the blocks that nothing names, if there may be any.
pub(crate) async fn reclaim<D: Disk, A: Anchor>(store: &Store<D, A>) -> Result<(), Fault> {
    reclaim_then(store, |_| {}).await
}

/// The same, and `finish` may change the tree for the checkpoint that frees them. Others can run between its pages.
pub(crate) async fn reclaim_then<D: Disk, A: Anchor>(
    store: &Store<D, A>,
    finish: impl FnOnce(&mut Tree),
) -> Result<(), Fault> {
    let (allocator, _alone) = (&store.allocator, store.counting.lock().await);
    let leaks = {
        let tree = store.tree.lock().await;
        if tree.leaks == 0 {
            return Ok(());
        }
        // From now on, whatever a checkpoint stores counts as seen.
        allocator.lock().set_counting(true);
        tree.leaks
    };
    let (mut is_complete, mut seen) = (true, BTreeSet::new());
    // A snapshot that is taken meanwhile may keep what its volume has dropped before that was seen.
    let mut tree = loop {
        let tree = store.tree.lock().await;
        let unseen: Vec<_> =
            store.table.all().into_iter().filter(|volume| seen.insert(volume.number)).collect();
        if unseen.is_empty() {
            break tree;
        }
        drop(tree);
        for volume in unseen {
            is_complete &= see_volume(store, &volume).await?;
        }
    };
    tree.listed_blocks().for_each(|block| allocator.lock().see(block));
    if is_complete && free_unseen(store).await {
        tree.leaks -= leaks;
    }
    allocator.lock().set_counting(false);
    finish(&mut tree);
    checkpoint::run(store, &mut tree, Occasion::Routine).await
}

/// Returns whether it has freed them all. In a file they may be holes, so their region must first have its space
/// reserved, or else stop counting as backed. The latter takes no space, but only a disk that can grow can afford it.
async fn free_unseen<D: Disk, A>(store: &Store<D, A>) -> bool {
    let (disk, allocator) = (&store.media.disk, &store.allocator);
    let can_grow = !disk.is_device() && matches!(growth::reserve_more(store, true).await, Ok(Some(_)));
    let mut has_freed_all = true;
    for region in 0.. {
        let Some((blocks, unseen)) = allocator.lock().unseen(region) else { break };
        let is_unbacked = !unseen.is_empty() && can_grow && allocator.lock().try_unback(region);
        if unseen.is_empty() || is_unbacked || disk.reserve(blocks).await.is_ok() {
            unseen.into_iter().for_each(|block| allocator.lock().free(block));
        } else {
            has_freed_all = false;
        }
    }
    has_freed_all
}
