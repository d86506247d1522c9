//! The part of a salvage that finds anew which blocks are used.
//!
//! What freed a block may be missing from a salvaged state, so two sectors may name the same one. A snapshot's claim
//! stands, since it cannot be changed. Of the rest, the claim that has been checked wins: metadata by its hash, then a
//! replayed or rescued sector. The other sector gets a copy if its data is there, and is lost otherwise.

use std::collections::BTreeSet;
use std::io;

use hazel_buf::Buf;

use crate::changes::Debt;
use crate::checkpoint::Comparison;
use crate::checkpoint::tree::Tree;
use crate::format::geometry::SetKey;
use crate::format::leaf_page::Leaf;
use crate::format::set_sector::{Entry, checksum};
use crate::format::{Address, stamp};
use crate::map::Page;
use crate::space::{Class, growth};
use crate::{Disk, Store};

/// Claims the blocks of all snapshots, and returns those that hold damaged metadata.
async fn claim_snapshots<D: Disk, A>(store: &Store<D, A>, tree: &Tree) -> io::Result<BTreeSet<u64>> {
    let mut unreadable = BTreeSet::new();
    for snapshot in store.table.all().iter().filter(|volume| volume.frozen().is_some()) {
        let mut comparison = Comparison::default();
        let claimed =
            comparison.against_parent(&store.table, tree, snapshot).for_each(&store.media, |blocks| {
                blocks.named().for_each(|block| _ = store.allocator.lock().store(block));
                unreadable.extend(blocks.unreadable);
            });
        claimed.await?;
    }
    Ok(unreadable)
}

pub(super) async fn free_map<D: Disk, A>(store: &Store<D, A>) -> io::Result<()> {
    let Store { media, map, allocator, table, .. } = store;
    let (mut tree, mut debt, pages) = (store.tree.lock().await, Debt::default(), map.pages());
    let mut change = |set: SetKey, change: &dyn Fn(&mut Page) -> _| {
        table.numbered(set.page.volume).inspect(|volume| debt.incur(store, volume, set.page, change));
    };
    // What the checkpoint gives a volume with a parent may well have been claimed for that.
    let has_parent = |set: SetKey| table.numbered(set.page.volume).is_some_and(|it| it.parent().is_some());
    tree.leaks = 0;
    tree.listed_blocks().for_each(|block| _ = allocator.lock().store(block));
    let mut unreadable = claim_snapshots(store, &tree).await?;
    for &page in &pages {
        let leaves: Vec<(usize, Leaf)> = map.with(page, |page| page.leaves().collect()).unwrap_or_default();
        for (entry, stored) in
            leaves.into_iter().filter_map(|(entry, leaf)| Some((entry, leaf.stored_set()?)))
        {
            let set = SetKey { page, entry };
            if media.read_set(stored).await?.is_none()
                || !allocator.lock().store(stored.block) && !has_parent(set)
            {
                change(set, &|page| page.give_up(set));
            }
        }
    }
    let (mut replayed, mut losers) = (BTreeSet::new(), Vec::new());
    for is_changed in [true, false] {
        for set in pages.iter().flat_map(|&page| map.sets_of(page)) {
            let changed = map
                .with(set.page, |page| Some(page.live(set.entry)?.entries.keys()))
                .flatten()
                .unwrap_or_default();
            if is_changed && changed.len() == 0 {
                continue;
            }
            for (index, entry) in map.entries(media, &set.whole()).await.into_iter().enumerate() {
                let Some(block) = entry.address.block().filter(|_| changed.contains(index) == is_changed)
                else {
                    continue;
                };
                match (allocator.lock().store(block), is_changed) {
                    (true, true) => drop(replayed.insert(block)),
                    (true, false) => {}
                    (false, false) if has_parent(set) && !replayed.contains(&block) => {}
                    (false, _) => losers.push((set, index, entry)),
                }
            }
        }
    }
    for (set, index, entry) in losers {
        unreadable.remove(&entry.address.block().unwrap_or(0));
        let entry = copy(store, entry).await?.unwrap_or(Entry::LOST);
        change(set, &|page| page.write(set, std::iter::once((index, entry))));
    }
    // All that they name is free now, so a fault that passes must not bring them back.
    for block in unreadable {
        if let Err(error) = media.disk.zero(block..block + 1).await {
            tracing::warn!(%error, block, "cannot erase a snapshot's damaged metadata");
        }
    }
    debt.book(store, None);
    Ok(())
}

/// Writes a sector to a block of its own, if the block that it names holds its data.
async fn copy<D: Disk, A>(store: &Store<D, A>, mut entry: Entry) -> io::Result<Option<Entry>> {
    let Store { media, allocator, .. } = store;
    let Some(old) = entry.data_block().filter(|&block| block < allocator.lock().end()) else {
        return Ok(None);
    };
    let found = media.read_sector(old, |data, metadata| {
        let fits = entry.checksum() == Some(checksum(&metadata.map_or(entry.seal, stamp::own_seal), data));
        fits.then(|| (Buf::copy_from(data).freeze(), metadata.copied()))
    });
    let Some((data, metadata)) = found.await? else { return Ok(None) };
    let block = loop {
        if let Some(blocks) = allocator.lock().take(Class::Small, 1).pop() {
            break blocks.start;
        }
        let Some(blocks) = growth::reserve_more(store, true).await? else { return Ok(None) };
        allocator.lock().back(&blocks);
    };
    media.disk.write(block, &[data], metadata.as_slice()).await?;
    allocator.lock().store(block);
    entry.address = Address::new(block);
    Ok(Some(entry.without_inheritance()))
}
