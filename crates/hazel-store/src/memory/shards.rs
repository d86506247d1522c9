//! The table of pages and the locks on their sectors, sharded so that workers seldom meet.

use std::collections::BTreeMap;
use std::ops::Range;

use hazel_core::{Access, Layout, MAX_SECTORS, RangeGuard, RangeLocks};
use parking_lot::Mutex;

use super::Page;
use crate::format::geometry::{Cell, PageKey, SetKey};

const SHARDS: u64 = 64;

/// Aligned so that two shards never share a cache line.
#[derive(Default)]
#[repr(align(128))]
struct Shard {
    pages: Mutex<BTreeMap<PageKey, Page>>,
    locks: RangeLocks,
}

pub(crate) struct Shards(Box<[Shard]>);

impl Shards {
    pub(crate) fn new() -> Self {
        Self((0..SHARDS).map(|_| Shard::default()).collect())
    }

    fn shard(&self, key: PageKey) -> &Shard {
        &self.0[((key.index + u64::from(key.volume) * 7) % SHARDS) as usize]
    }

    /// Runs `action` on a page, if it exists.
    pub(crate) fn with<T>(&self, key: PageKey, action: impl FnOnce(&mut Page) -> T) -> Option<T> {
        self.shard(key).pages.lock().get_mut(&key).map(action)
    }

    /// Runs `action` on a page, which is made in `cell` if it does not exist.
    pub(crate) fn with_new<T>(&self, key: PageKey, cell: Cell, action: impl FnOnce(&mut Page) -> T) -> T {
        action(self.shard(key).pages.lock().entry(key).or_insert_with(|| Page::new(key.layout, cell)))
    }

    pub(crate) fn insert(&self, key: PageKey, page: Page) {
        self.shard(key).pages.lock().insert(key, page);
    }

    pub(crate) fn take(&self, key: PageKey) -> Option<Page> {
        self.shard(key).pages.lock().remove(&key)
    }

    /// Removes all pages of a volume.
    pub(crate) fn take_volume(&self, volume: u32) -> Vec<Page> {
        let mut taken = Vec::new();
        for shard in &self.0 {
            taken.extend(
                shard.pages.lock().extract_if(.., |key, _| key.volume == volume).map(|(_, page)| page),
            );
        }
        taken
    }

    /// Visits every page, in no useful order.
    pub(crate) fn for_each(&self, mut visit: impl FnMut(PageKey, &Page)) {
        for shard in &self.0 {
            shard.pages.lock().iter().for_each(|(key, page)| visit(*key, page));
        }
    }

    /// The pages that exist for a non-empty range of sectors, in order. Untouched parts cost nothing.
    pub(crate) fn pages_in(&self, layout: Layout, volume: u32, sectors: &Range<u64>) -> Vec<PageKey> {
        let (first, last) =
            (PageKey::of(layout, volume, sectors.start), PageKey::of(layout, volume, sectors.end - 1));
        let mut keys = Vec::new();
        for index in first.index..=last.index.min(first.index + SHARDS - 1) {
            let pages = self.shard(PageKey { index, ..first }).pages.lock();
            keys.extend(pages.range(first..=last).map(|(key, _)| *key));
        }
        keys.sort_unstable();
        keys
    }

    /// The first page of the same volume that exists at or after `key`.
    pub(crate) fn first_page_from(&self, key: PageKey) -> Option<PageKey> {
        let rest = key..=PageKey { index: u64::MAX, ..key };
        self.with(key, |_| key).or_else(|| {
            self.0
                .iter()
                .filter_map(|shard| shard.pages.lock().range(rest.clone()).next().map(|(key, _)| *key))
                .min()
        })
    }

    /// Locks sectors of one page.
    pub(crate) async fn lock(&self, page: PageKey, sectors: Range<u64>, access: Access) -> RangeGuard<'_> {
        self.shard(page).locks.lock(lock_range(page, sectors), access).await
    }

    /// Locks every sector of a volume.
    pub(crate) async fn lock_volume(&self, layout: Layout, volume: u32) -> Vec<RangeGuard<'_>> {
        let mut locks = Vec::new();
        for index in 0..SHARDS {
            locks.push(self.lock(PageKey { volume, index, layout }, 0..MAX_SECTORS, Access::Exclusive).await);
        }
        locks
    }

    pub(crate) fn try_lock_set(&self, set: SetKey) -> Option<RangeGuard<'_>> {
        self.shard(set.page).locks.try_lock(lock_range(set.page, set.whole().sectors()), Access::Exclusive)
    }

    /// Lets one reader load a set sector while the others wait. It locks a sector past the end of any volume.
    pub(crate) async fn lock_loading(&self, set: SetKey) -> RangeGuard<'_> {
        let stand_in = 2 * MAX_SECTORS + set.number();
        self.lock(set.page, stand_in..stand_in + 1, Access::Exclusive).await
    }
}

/// Gives each volume a stretch of its own. Two that share one, 2^24 numbers apart, only wait needlessly.
fn lock_range(page: PageKey, sectors: Range<u64>) -> Range<u64> {
    let base = u64::from(page.volume).wrapping_mul(4 * MAX_SECTORS);
    base + sectors.start..base + sectors.end
}
