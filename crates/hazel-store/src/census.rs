//! Finding every block that the newest checkpoint names.
//!
//! Metadata that cannot be read holds on to all that it might name, even once it has been replaced. Only a census that
//! meets no such metadata can take those blocks back.

use std::io;

use futures_util::{StreamExt, stream};

use crate::checkpoint::tree::Tree;
use crate::checkpoint::{Occasion, READS_AT_ONCE};
use crate::format::geometry::PageKey;
use crate::format::leaf_page::Leaf;
use crate::map::blocks_in_place;
use crate::space::growth;
use crate::{Anchor, Disk, Fault, Store, checkpoint};

/// The blocks that a page's leaves name, and whether those are all. No checkpoint may run meanwhile.
pub(crate) async fn page_blocks<D: Disk, A>(
    store: &Store<D, A>,
    key: PageKey,
) -> io::Result<(Vec<u64>, bool)> {
    let found = store.map.with(key, |page| (page.leaves().collect::<Vec<_>>(), !page.is_stand_in()));
    let (leaves, mut is_complete) = found.unwrap_or((Vec::new(), true));
    let mut blocks: Vec<_> =
        leaves.iter().flat_map(|(_, leaf)| blocks_in_place(key.layout, Some(*leaf))).collect();
    let read = async |(entry, leaf): (usize, Leaf)| {
        let stored = leaf.stored_set()?;
        Some(match store.map.with(key, |page| page.cached(entry)).flatten() {
            Some(cached) => (stored.block, Ok(Some(cached))),
            None => (stored.block, store.media.read_set(stored).await),
        })
    };
    let mut sets = stream::iter(leaves).map(read).buffered(READS_AT_ONCE);
    while let Some(set) = sets.next().await {
        let Some((block, sector)) = set else { continue };
        blocks.push(block);
        match sector? {
            Some(sector) => {
                blocks.extend(sector.entries(key.layout).filter_map(|entry| entry.address.block()))
            }
            None => is_complete = false,
        }
    }
    Ok((blocks, is_complete))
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
    let (Store { media, allocator, .. }, _alone) = (store, store.counting.lock().await);
    let (leaks, pages) = {
        let tree = store.tree.lock().await;
        if tree.leaks == 0 {
            return Ok(());
        }
        // From now on, whatever a checkpoint stores counts as seen.
        allocator.lock().set_counting(true);
        (tree.leaks, store.map.pages())
    };
    let mut is_complete = true;
    for key in pages {
        let _no_checkpoint = store.tree.lock().await;
        let (blocks, has_all) = media.health.vital("reading a set sector", page_blocks(store, key).await)?;
        let mut space = allocator.lock();
        blocks.into_iter().for_each(|block| space.see(block));
        is_complete &= has_all;
    }
    let mut tree = store.tree.lock().await;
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
