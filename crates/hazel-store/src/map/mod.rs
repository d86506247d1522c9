//! The map from sectors to their entries: leaf pages in memory, a cache of set sectors, and the changes that await a
//! checkpoint. It is sharded, along with the locks on sectors, so that workers seldom meet.

mod cache;
mod page;
mod pending;
mod rank_map;

use std::collections::BTreeMap;
use std::ops::Range;

use cache::CacheClock;
use hazel_core::{Access, Layout, MAX_SECTORS, RangeGuard, RangeLocks};
pub(crate) use page::{Cost, Folded, Frozen, Missing, Page, blocks_in_place, implied_entry};
use parking_lot::Mutex;
pub(crate) use rank_map::{Bits, RankMap};

use crate::Disk;
use crate::format::geometry::{PageKey, Piece, SetKey, page_sets};
use crate::format::leaf_page::StoredSet;
use crate::format::set_sector::{Entry, SetSector};
use crate::media::Media;

const SHARDS: u64 = 64;

#[derive(Default)]
struct Pages {
    all: BTreeMap<PageKey, Page>,
    /// Those with live changes.
    changed: Vec<PageKey>,
}

/// Aligned so that two shards never share a cache line.
#[derive(Default)]
#[repr(align(128))]
struct Shard {
    pages: Mutex<Pages>,
    locks: RangeLocks,
    /// On sets whose set sectors are being read. They are taken under the others, so must not queue behind a drain.
    loading: RangeLocks,
}

pub(crate) struct Map {
    shards: Box<[Shard]>,
    cache: CacheClock,
}

impl Map {
    pub(crate) fn new(cache_bytes: usize) -> Self {
        Self { shards: (0..SHARDS).map(|_| Shard::default()).collect(), cache: CacheClock::new(cache_bytes) }
    }

    fn shard(&self, key: PageKey) -> &Shard {
        &self.shards[((key.index + u64::from(key.volume) * 7) % SHARDS) as usize]
    }

    /// Runs `action` on a page, if it exists.
    #[inline]
    pub(crate) fn with<T>(&self, key: PageKey, action: impl FnOnce(&mut Page) -> T) -> Option<T> {
        self.shard(key).pages.lock().all.get_mut(&key).map(action)
    }

    /// Runs `change` on a page, which is made if it has to be.
    pub(crate) fn change(&self, key: PageKey, change: impl FnOnce(&mut Page) -> Cost) -> Cost {
        let mut pages = self.shard(key).pages.lock();
        let page = pages.all.entry(key).or_default();
        let cost = change(page);
        if cost.pages > 0 {
            pages.changed.push(key);
        } else if page.is_empty() {
            pages.all.remove(&key);
        }
        cost
    }

    pub(crate) fn insert(&self, key: PageKey, page: Page) {
        self.shard(key).pages.lock().all.insert(key, page);
    }

    /// Drops the pages of a volume that has no changes.
    pub(crate) fn remove_volume(&self, layout: Layout, volume: u32) {
        let all = PageKey::of(layout, volume, 0)..=PageKey::of(layout, volume, MAX_SECTORS);
        self.shards
            .iter()
            .for_each(|shard| shard.pages.lock().all.extract_if(all.clone(), |_, _| true).for_each(drop));
    }

    /// Sets the changes so far apart for a checkpoint, and returns their pages in order.
    pub(crate) fn freeze(&self) -> Vec<PageKey> {
        let mut keys = Vec::new();
        for shard in &self.shards {
            let Pages { all, changed } = &mut *shard.pages.lock();
            changed.iter().for_each(|key| all.get_mut(key).into_iter().for_each(Page::freeze));
            keys.append(changed);
        }
        keys.sort_unstable();
        keys
    }

    /// The pages that exist for a non-empty range of sectors, in order. Untouched parts cost nothing.
    pub(crate) fn pages_in(&self, layout: Layout, volume: u32, sectors: &Range<u64>) -> Vec<PageKey> {
        let (first, last) =
            (PageKey::of(layout, volume, sectors.start), PageKey::of(layout, volume, sectors.end - 1));
        let mut keys = Vec::new();
        for index in first.index..=last.index.min(first.index + SHARDS - 1) {
            let pages = self.shard(PageKey { index, ..first }).pages.lock();
            keys.extend(pages.all.range(first..=last).map(|(key, _)| *key));
        }
        keys.sort_unstable();
        keys
    }

    /// The first page of its volume that exists, from this one on.
    pub(crate) fn next_page(&self, from: PageKey) -> Option<PageKey> {
        let rest = from..=PageKey { index: u64::MAX, ..from };
        let first = |shard: &Shard| shard.pages.lock().all.range(rest.clone()).next().map(|(key, _)| *key);
        self.with(from, |_| from).or_else(|| self.shards.iter().filter_map(first).min())
    }

    /// Every page, in order.
    pub(crate) fn pages(&self) -> Vec<PageKey> {
        let mut keys = Vec::new();
        self.shards.iter().for_each(|shard| keys.extend(shard.pages.lock().all.keys()));
        keys.sort_unstable();
        keys
    }

    /// The sets of a page that may hold anything.
    pub(crate) fn sets_of(&self, key: PageKey) -> Vec<SetKey> {
        let sets = (0..page_sets(key.layout)).map(|entry| SetKey { page: key, entry });
        self.with(key, |page| sets.filter(|set| !page.is_blank(set.entry)).collect()).unwrap_or_default()
    }

    /// The first such set of a volume that has sectors in `from..end`.
    pub(crate) fn next_set(&self, layout: Layout, volume: u32, mut from: u64, end: u64) -> Option<SetKey> {
        while from < end {
            let wanted = Piece::starting_at(layout, volume, from, 1).set;
            let key = self.next_page(wanted.page)?;
            if let Some(set) = self.sets_of(key).into_iter().find(|set| *set >= wanted) {
                return Some(set).filter(|set| set.whole().sectors().start < end);
            }
            from = key.sectors().end;
        }
        None
    }

    /// Gives `put` the index in `piece` and the entry of each of its sectors, if memory has them.
    #[inline]
    pub(crate) fn find(&self, piece: &Piece, put: impl FnMut(usize, Entry)) -> Result<(), Missing> {
        self.find_with(piece, None, put)
    }

    #[inline]
    fn find_with(
        &self,
        piece: &Piece,
        loaded: Option<(StoredSet, Option<&SetSector>)>,
        mut put: impl FnMut(usize, Entry),
    ) -> Result<(), Missing> {
        self.with(piece.set.page, |page| page.find(piece, loaded, &mut put)).unwrap_or_else(|| {
            (0..piece.within.len()).for_each(|index| put(index, Entry::UNWRITTEN));
            Ok(())
        })
    }

    /// The same, with the set sector from the disk if need be. Once the store has stopped, the caller must drop
    /// whatever this finds.
    pub(crate) async fn load(
        &self,
        media: &Media<impl Disk>,
        piece: &Piece,
        mut put: impl FnMut(usize, Entry),
    ) {
        // One reader loads it while the others wait.
        let set = lock_range(piece.set.page.volume, piece.set.number()..piece.set.number() + 1);
        let _loading = self.shard(piece.set.page).loading.lock(set, Access::Exclusive).await;
        let mut loaded: Option<(StoredSet, Option<Box<SetSector>>)> = None;
        // A checkpoint may replace the set sector, and reuse its block, while it is being read. That shows as another
        // one being needed, and so is never taken for damage.
        while let Err(Missing { stored, .. }) = self.find_with(
            piece,
            loaded.as_ref().map(|(stored, sector)| (*stored, sector.as_deref())),
            &mut put,
        ) {
            let read = media.health.vital_to_cache("reading a set sector", media.read_set(stored).await);
            loaded = Some((stored, read.unwrap_or(None)));
        }
        // Only now, since the cache may evict it at once.
        if let Some((stored, Some(sector))) = loaded {
            self.cache(piece.set, stored, sector, true);
        }
    }

    /// The entries of a piece, as [`load`](Self::load) finds them.
    pub(crate) async fn entries(&self, media: &Media<impl Disk>, piece: &Piece) -> Vec<Entry> {
        let mut entries = vec![Entry::LOST; piece.within.len()];
        self.load(media, piece, |index, entry| entries[index] = entry).await;
        entries
    }

    pub(crate) fn cache(&self, set: SetKey, stored: StoredSet, sector: Box<SetSector>, may_evict: bool) {
        if (self.cache.has_room() || may_evict && self.cache.is_enabled())
            && self.with(set.page, |page| page.cache(set.entry, stored, sector)) == Some(true)
        {
            self.cache.admit(set, self);
        }
    }

    /// Locks sectors of one page. A change holds them until its record is committed, and a read until it has its data.
    /// So no block is replaced, let alone used again, while it is being read.
    pub(crate) async fn lock(&self, page: PageKey, sectors: Range<u64>, access: Access) -> RangeGuard<'_> {
        self.shard(page).locks.lock(lock_range(page.volume, sectors), access).await
    }

    /// Keeps all changes out of a volume, if none is under way.
    pub(crate) fn try_lock_changes(&self, volume: u32) -> Option<Vec<RangeGuard<'_>>> {
        self.shards
            .iter()
            .map(|shard| shard.locks.try_lock(lock_range(volume, 0..MAX_SECTORS), Access::Shared))
            .collect()
    }

    /// Waits for the requests that are under way, in one volume or in all.
    pub(crate) async fn drain(&self, volume: Option<u32>, access: Access) {
        for shard in &self.shards {
            drop(
                shard
                    .locks
                    .lock(volume.map_or(0..u64::MAX, |it| lock_range(it, 0..MAX_SECTORS)), access)
                    .await,
            );
        }
    }
}

/// Gives each volume a stretch of its own. Two that share one, 2^24 numbers apart, only wait needlessly.
pub(crate) fn lock_range(volume: u32, sectors: Range<u64>) -> Range<u64> {
    let base = u64::from(volume).wrapping_mul(4 * MAX_SECTORS);
    base + sectors.start..base + sectors.end
}
