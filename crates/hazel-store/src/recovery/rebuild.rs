//! The part of a salvage that finds anew which blocks are used.
//!
//! What freed a block may be missing from a salvaged state, so two sectors may name the same one. The claim that has
//! been checked wins: metadata by its hash, then a replayed or rescued sector. The other sector is lost.

use std::io;

use crate::changes::Debt;
use crate::format::geometry::SetKey;
use crate::format::leaf_page::Leaf;
use crate::format::set_sector::Entry;
use crate::map::Page;
use crate::{Disk, Store};

pub(super) async fn free_map<D: Disk, A>(store: &Store<D, A>) -> io::Result<()> {
    let Store { media, map, allocator, .. } = store;
    let (mut tree, mut debt, pages) = (store.tree.lock().await, Debt::default(), map.pages());
    let mut change = |set: SetKey, change: &dyn Fn(&mut Page) -> _| {
        store.table.numbered(set.page.volume).inspect(|volume| debt.incur(store, volume, set.page, change));
    };
    tree.leaks = 0;
    tree.listed_blocks().for_each(|block| _ = allocator.lock().store(block));
    for &page in &pages {
        let leaves: Vec<(usize, Leaf)> = map.with(page, |page| page.leaves().collect()).unwrap_or_default();
        for (entry, stored) in
            leaves.into_iter().filter_map(|(entry, leaf)| Some((entry, leaf.stored_set()?)))
        {
            let set = SetKey { page, entry };
            if media.read_set(stored).await?.is_none() || !allocator.lock().store(stored.block) {
                change(set, &|page| page.give_up(set));
            }
        }
    }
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
                if changed.contains(index) == is_changed
                    && entry.address.block().is_some_and(|it| !allocator.lock().store(it))
                {
                    change(set, &|page| page.write(set, std::iter::once((index, Entry::LOST))));
                }
            }
        }
    }
    debt.book(store, None);
    Ok(())
}
