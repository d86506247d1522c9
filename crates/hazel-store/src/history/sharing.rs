//! Whether a change would leave a snapshot holding what it replaces, and so take new space.
//!
//! These read the snapshot's metadata. What cannot be read counts as shared.

use crate::checkpoint::{StoredTree, read_leaves};
use crate::format::Address;
use crate::format::geometry::{PageKey, Piece};
use crate::format::leaf_page::Leaf;
use crate::format::set_sector::Entry;
use crate::map::RankMap;
use crate::volume::VolumeState;
use crate::{Disk, Store};

/// Whether a volume may share anything.
pub(crate) fn is_possible<D, A>(store: &Store<D, A>, volume: &VolumeState) -> bool {
    store.snapshots.concerns(volume) || volume.parent().is_some()
}

/// Runs `judge` on the parent's leaves of a page, with no checkpoint under way.
async fn with_parent<D: Disk, A>(
    store: &Store<D, A>,
    volume: &VolumeState,
    key: PageKey,
    judge: impl AsyncFnOnce(RankMap<Leaf>) -> Option<bool>,
) -> bool {
    let shares = async {
        let (media, tree) = (&store.media, store.tree.lock().await);
        let pointer = StoredTree::parent_of(&store.table, &tree, volume).pointer(media, (0, key.index)).await;
        judge(read_leaves(media, pointer.ok()?).await.ok()??).await
    };
    is_possible(store, volume) && Box::pin(shares).await.unwrap_or(true)
}

/// Whether the parent has the block of any of a piece's `entries`.
pub(crate) async fn shares_data<D: Disk, A>(
    store: &Store<D, A>,
    volume: &VolumeState,
    piece: &Piece,
    entries: &[Entry],
) -> bool {
    let judge = async |leaves: RankMap<Leaf>| {
        let Some(stored) = leaves.get(piece.set.entry).and_then(Leaf::stored_set) else { return Some(false) };
        let (theirs, layout) = (store.media.read_set(stored).await.ok()??, piece.set.page.layout);
        let mut addresses = piece.within.clone().zip(entries).map(|(index, entry)| (index, entry.address));
        Some(addresses.any(|(index, own)| own != Address::NONE && theirs.get(layout, index).address == own))
    };
    with_parent(store, volume, piece.set.page, judge).await
}

/// Whether deallocating these pieces of one page would copy a set sector or the page, and free neither.
pub(crate) async fn trim_copies<D: Disk, A>(
    store: &Store<D, A>,
    volume: &VolumeState,
    key: PageKey,
    pieces: &[Piece],
) -> bool {
    let judge = async |leaves: RankMap<Leaf>| {
        store.map.with(key, |page| {
            let is_shared = |piece: &&Piece| {
                page.sole_leaf(piece.set.entry) == Some(leaves.get(piece.set.entry).copied())
            };
            pieces.iter().all(|it| is_shared(&it))
                || pieces.iter().filter(is_shared).any(|it| *it != it.set.whole())
        })
    };
    with_parent(store, volume, key, judge).await
}
