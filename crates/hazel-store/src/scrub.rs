//! The store's side of a scrub: checking metadata on the disk against memory, and repairing it from there.

use hazel_core::{IoError, Layout, SECTOR_SIZE, Seal, SealSource};

use crate::checkpoint::tree::Tree;
use crate::checkpoint::{Comparison, Index, Occasion};
use crate::format::geometry::{HEADER_BLOCKS, PageKey, Piece, SetKey};
use crate::format::journal::Record;
use crate::format::set_sector::SetSector;
use crate::format::tree::Pointer;
use crate::format::{Block, header, set_sector, stamp};
use crate::map::Page;
use crate::media::{read_checked, read_mirrored, write_fixed};
use crate::recovery::{Scan, for_each_block};
use crate::volume::VolumeState;
use crate::{Anchor, Disk, Store, census, changes, checkpoint};

/// Returns whether the disk's copy is good. A bad one is rewritten at the next checkpoint, if it is cached.
pub(crate) async fn set_sector<D: Disk, A>(store: &Store<D, A>, volume: &VolumeState, set: SetKey) -> bool {
    let current = || store.map.with(set.page, |page| page.leaf(set.entry)?.stored_set()).flatten();
    while let Some(stored) = current() {
        if store.media.scrubbed(store.media.read_set(stored).await).await.is_some() {
            break;
        }
        // Otherwise a checkpoint has just replaced it.
        if current() == Some(stored) {
            changes::try_unlogged(store, volume, set.page, |page| page.rescue(set));
            return false;
        }
    }
    true
}

async fn is_whole<D: Disk, A>(store: &Store<D, A>, pointer: Pointer) -> bool {
    pointer.mirrors().is_none()
        || store.media.scrubbed(store.media.follow(pointer).await).await.is_some_and(|it| !it.degraded)
}

/// Returns whether both mirrors are good. If not, the next checkpoint rewrites them from memory.
pub(crate) async fn leaf_page<D: Disk, A>(store: &Store<D, A>, volume: &VolumeState, key: PageKey) -> bool {
    let tree = store.tree.lock().await;
    let is_whole =
        is_whole(store, tree.indexes.get(&key.volume).and_then(|it| it.page(key.index)).unwrap_or_default())
            .await;
    if !is_whole {
        changes::try_unlogged(store, volume, key, Page::touch);
    }
    is_whole
}

/// The pages of an index that have to be written again, so that all its nodes are good.
async fn pages_below_bad_nodes<D: Disk, A>(store: &Store<D, A>, index: &Index) -> Vec<u64> {
    let found = store.media.scrubbed(Index::load(&store.media, index.top()).await.map(Some)).await;
    let Some((_, flaws)) = found else { return Vec::new() };
    let is_lost = |number: &u64| flaws.lost.iter().any(|pages| pages.contains(number));
    index.pages().map(|(number, _)| number).filter(is_lost).chain(flaws.degraded.iter().copied()).collect()
}

/// Checks all above the leaf pages, and returns whether it is good. The next checkpoint rewrites what is not.
async fn upper_tree<D: Disk, A>(store: &Store<D, A>, tree: &mut Tree) -> bool {
    let mut is_good = is_whole(store, tree.root).await;
    for (pointer, contents) in &mut tree.table {
        if !is_whole(store, *pointer).await {
            (is_good, *contents) = (false, None);
        }
    }
    for volume in store.table.all() {
        let Some(index) = tree.indexes.get(&volume.number) else { continue };
        for index in pages_below_bad_nodes(store, index).await {
            let key = PageKey { volume: volume.number, index, layout: store.media.layout() };
            changes::try_unlogged(store, &volume, key, Page::touch);
            is_good = false;
        }
    }
    let mut bad = pages_below_bad_nodes(store, &tree.free_map).await;
    for (number, pointer) in tree.free_map.pages() {
        bad.extend((!is_whole(store, pointer).await).then_some(number));
    }
    bad.iter().for_each(|&number| store.allocator.lock().rewrite_page(number));
    is_good && bad.is_empty()
}

/// Checks the header, the tree above the leaf pages, and the journal, and counts which of those three are damaged. A
/// checkpoint then replaces the last two, and whatever else was marked for rewriting.
pub(crate) async fn shared_metadata<D: Disk, A: Anchor>(store: &Store<D, A>) -> Result<u64, IoError> {
    let (media, mut tree) = (&store.media, store.tree.lock().await);
    let good_header = header::encode(&media.keys, store.device(), media.geometry);
    let found =
        read_mirrored(&media.disk, HEADER_BLOCKS, |block| (*block == good_header).then_some(())).await;
    let is_header_bad = media.scrubbed(found).await.is_none_or(|found| found.degraded);
    media.health.check()?;
    if is_header_bad {
        write_fixed(&media.disk, &HEADER_BLOCKS, &good_header).await.map_err(|_| IoError::WriteFailed)?;
    }
    let is_tree_bad = !upper_tree(store, &mut tree).await;
    let anchored = store.flusher.round(media).await.anchored().clone();
    let mut scan = Scan::new(media, anchored.checkpoint.replay_from, &[]);
    while scan.at.position < anchored.flushed.position && media.scrubbed(scan.next().await).await.is_some() {}
    let is_journal_bad = scan.at.position < anchored.flushed.position;

    checkpoint::run(store, &mut tree, Occasion::Routine).await?;
    drop(tree);
    census::reclaim(store).await?;
    Ok([is_header_bad, is_tree_bad, is_journal_bad].into_iter().map(u64::from).sum())
}

/// Checks the nodes and leaf pages of a snapshot that its child does not have, and counts those that are damaged. No
/// checkpoint can replace them, so a bad mirror is written again in its place.
pub(crate) async fn snapshot_metadata<D: Disk, A: Anchor>(
    store: &Store<D, A>,
    snapshot: &VolumeState,
) -> Result<u64, IoError> {
    let (Store { media, table, .. }, mut comparison, mut damaged) = (store, Comparison::default(), 0);
    let outline = {
        let tree = store.tree.lock().await;
        let child = table.children_of(snapshot.number).first().map(|child| child.number);
        comparison.update(table, &tree, snapshot, [child, None]).outline(media).await
    };
    for pointer in media.health.vital("reading a snapshot", outline)?.pointers {
        let _no_checkpoint = store.tree.lock().await;
        let found = media.scrubbed(media.follow(pointer).await).await;
        media.health.check()?;
        damaged += u64::from(found.as_ref().is_none_or(|found| found.degraded));
        let Some(found) = found.filter(|found| found.degraded) else { continue };
        for at in pointer.blocks() {
            if !matches!(
                read_checked(&media.disk, at, |block| media.check(pointer, block)).await,
                Ok(Some(_))
            ) {
                write_fixed(&media.disk, &[at], &found.value).await.map_err(|_| IoError::WriteFailed)?;
                store.flusher.round(media).await.flush().await?;
            }
        }
    }
    Ok(damaged)
}

/// Seals that the sectors of a piece may once have had. Nothing here is checked.
pub(crate) async fn older_seals<D: Disk, A>(
    store: &Store<D, A>,
    piece: &Piece,
    source: SealSource,
) -> Vec<Seal> {
    let (media, mut seals) = (&store.media, vec![Seal::LOST; piece.within.len()]);
    let entries = store.map.entries(media, piece).await;
    let Some((data, metadata)) =
        media.try_read_data(&entries.iter().map(|it| it.data_block().unwrap_or(0)).collect::<Vec<_>>()).await
    else {
        return seals;
    };
    let read_set = async |block: Option<u64>| {
        read_checked(&media.disk, block?, |block: &Block| Some(SetSector::view(block).clone())).await.ok()?
    };
    let stored = store.map.with(piece.set.page, |page| page.leaf(piece.set.entry)?.stored_set()).flatten();
    let mut sector = read_set(stored.map(|stored| stored.block)).await;
    match source {
        SealSource::Stored if media.layout() == Layout::Inline => {
            return metadata.iter().map(stamp::own_seal).collect();
        }
        SealSource::Stored => {}
        SealSource::Previous => {
            sector = read_set(sector.and_then(|sector| sector.heading.previous.block())).await
        }
        SealSource::Journal => {
            for_each_block(media, &media.keys.journal, |block| {
                for record in block.records(media.layout()) {
                    let Record::Write { volume, first, entries, .. } = record else { continue };
                    for (entry, sector) in
                        entries.iter().zip(first..).filter(|_| volume == piece.set.page.volume)
                    {
                        let Some(index) = piece.sectors().position(|own| own == sector) else { continue };
                        if entry.checksum()
                            == Some(set_sector::checksum(
                                &entry.seal,
                                &data[index * SECTOR_SIZE..][..SECTOR_SIZE],
                            ))
                        {
                            seals[index] = entry.seal;
                        }
                    }
                }
            })
            .await;
            return seals;
        }
    }
    sector.map_or(seals, |sector| {
        piece.within.clone().map(|index| sector.get(media.layout(), index).seal).collect()
    })
}
