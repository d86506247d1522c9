//! The state of the sets of one leaf page.
//!
//! A sector's entry is its live change if it has one, then its frozen one, and otherwise comes from the set's leaf.
//! Everything here happens under the page's lock, so a set's leaf and its changes are replaced together.

use std::ops::AddAssign;

use hazel_core::{Layout, Seal};
use zerocopy::FromZeros;

use super::pending::{Changes, Pending};
use super::rank_map::{Bits, RankMap};
use crate::format::geometry::{PageKey, Piece, SetKey, page_sets, set_sectors};
use crate::format::leaf_page::{self, Kind, Leaf, Run, StoredSet};
use crate::format::set_sector::{Entry, SetSector};
use crate::format::{Address, Block};

#[derive(Default)]
pub(crate) struct Page {
    leaves: RankMap<Leaf>,
    live: Option<Box<Changes>>,
    /// Those that a checkpoint is folding.
    frozen: Option<Box<Changes>>,
    cache: RankMap<Cached>,
    fast_path: Option<Box<FastPath>>,
    /// Whether it only stands in for a page that could not be read, and has not changed since.
    is_stand_in: bool,
}

#[derive(Default)]
struct FastPath {
    /// Those of the sets that are whole.
    runs: RankMap<Run>,
    /// For other sets, the reads that a run would have spared their set sectors, since they last changed.
    slow_reads: RankMap<u8>,
}

struct Cached {
    sector: Box<SetSector>,
    is_referenced: bool,
    /// Whether it is the only good copy, until a checkpoint has written it again.
    is_pinned: bool,
}

/// What a change has added.
#[derive(Clone, Copy, Default)]
pub(crate) struct Cost {
    pub(crate) memory: isize,
    /// Sets and pages that the next checkpoint has to write.
    pub(crate) sets: u64,
    pub(crate) pages: u64,
    /// Sectors that are not unwritten. Until a fold, an overwrite in a set that has some unwritten ones counts too.
    pub(crate) allocated: i64,
}

impl AddAssign for Cost {
    fn add_assign(&mut self, other: Self) {
        self.memory += other.memory;
        self.sets += other.sets;
        self.pages += other.pages;
        self.allocated += other.allocated;
    }
}

/// The set sector that a lookup needs.
#[derive(Clone, Copy)]
pub(crate) struct Missing {
    pub(crate) stored: StoredSet,
    /// The set's run, if its stamps would do instead.
    pub(crate) run: Option<Run>,
}

/// What a checkpoint has made of a set.
#[derive(Default)]
pub(crate) struct Folded {
    pub(crate) leaf: Option<Leaf>,
    pub(crate) sector: Option<Box<SetSector>>,
    pub(crate) run: Option<Run>,
}

/// A set as a checkpoint finds it.
pub(crate) struct Frozen {
    pub(crate) changes: Pending,
    /// What the last checkpoint made of it, with the set sector only if that is cached.
    pub(crate) old: Folded,
}

/// The entry of a sector of a set that has no set sector.
pub(crate) fn implied_entry(leaf: Option<Leaf>, sector: usize) -> Entry {
    match leaf.as_ref().map(Leaf::kind) {
        None => Entry::UNWRITTEN,
        Some(Kind::InPlace(start)) => {
            Entry::unchecked(Seal::new_zeroed(), Address::new(start + sector as u64))
        }
        Some(Kind::Lost | Kind::Stored(_)) => Entry::LOST,
    }
}

/// The blocks of a set that is kept in place.
pub(crate) fn blocks_in_place(layout: Layout, leaf: Option<Leaf>) -> std::ops::Range<u64> {
    match leaf.as_ref().map(Leaf::kind) {
        Some(Kind::InPlace(start)) => start..start + set_sectors(layout),
        _ => 0..0,
    }
}

/// Loading it, and looking things up.
impl Page {
    pub(crate) fn loaded(layout: Layout, block: &Block) -> Self {
        let mut page = Self::default();
        for (entry, leaf, run) in leaf_page::decode(layout, block) {
            page.leaves.insert(entry, leaf);
            page.set_run(entry, run);
        }
        page.leaves.shrink();
        page
    }

    /// Stands in for a page that could not be read. The stored one stays until one of its sets changes, so a fault
    /// that passes costs nothing.
    pub(crate) fn damaged(layout: Layout) -> Self {
        let mut page = Self { is_stand_in: true, ..Self::default() };
        (0..page_sets(layout)).for_each(|entry| _ = page.leaves.insert(entry, Leaf::LOST));
        page
    }

    pub(crate) fn is_stand_in(&self) -> bool {
        self.is_stand_in
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.leaves.is_empty() && self.live.is_none() && self.frozen.is_none()
    }

    /// Those of the newest checkpoint.
    pub(crate) fn leaves(&self) -> impl Iterator<Item = (usize, Leaf)> {
        self.leaves.iter().map(|(entry, leaf)| (entry, *leaf))
    }

    pub(crate) fn leaf(&self, entry: usize) -> Option<Leaf> {
        self.leaves.get(entry).copied()
    }

    pub(crate) fn live(&self, entry: usize) -> Option<&Pending> {
        self.live.as_ref()?.sets.get(entry)
    }

    /// The leaf that a set starts from, and the changes that count on top of it, the newest first.
    #[inline]
    fn layers(&self, entry: usize) -> (Option<Leaf>, [Option<&Pending>; 2]) {
        let (live, frozen) = (self.live(entry), self.frozen.as_ref().and_then(|it| it.sets.get(entry)));
        match (live.and_then(|it| it.reset), frozen.and_then(|it| it.reset)) {
            (Some(leaf), _) => (leaf, [live, None]),
            (None, Some(leaf)) => (leaf, [live, frozen]),
            (None, None) => (self.leaf(entry), [live, frozen]),
        }
    }

    /// The leaf that says all there is to say about a set, unless it has changes to single sectors.
    pub(crate) fn sole_leaf(&self, entry: usize) -> Option<Option<Leaf>> {
        let (leaf, lists) = self.layers(entry);
        lists.iter().flatten().all(|list| list.entries.is_empty()).then_some(leaf)
    }

    pub(crate) fn is_blank(&self, entry: usize) -> bool {
        self.sole_leaf(entry) == Some(None)
    }

    /// Whether a set's leaf alone shows that none of its sectors is unwritten.
    pub(crate) fn is_full(&self, SetKey { page: PageKey { layout, .. }, entry }: SetKey) -> bool {
        let leaf = self.sole_leaf(entry).flatten();
        leaf.is_some_and(|leaf| leaf.stored_set().is_some() && leaf.sectors(layout) == layout.set_sectors())
    }

    /// At most how many sectors of a set are not unwritten.
    pub(crate) fn allocated(&self, layout: Layout, entry: usize) -> i64 {
        let (leaf, lists) = self.layers(entry);
        let changed: usize = lists.iter().flatten().map(|list| list.entries.len()).sum();
        (leaf.map_or(0, |leaf| leaf.sectors(layout)) + changed).min(layout.set_sectors()).cast_signed() as i64
    }

    /// Gives `put` the index in `piece` and the current entry of each of its sectors. `loaded` is a set sector that the
    /// caller has read, or has found damaged, in which case its sectors count as lost.
    #[inline]
    pub(crate) fn find(
        &mut self,
        piece: &Piece,
        loaded: Option<(StoredSet, Option<&SetSector>)>,
        mut put: impl FnMut(usize, Entry),
    ) -> Result<(), Missing> {
        let SetKey { page: PageKey { layout, .. }, entry } = piece.set;
        if let Some(cached) = self.cache.get_mut(entry) {
            cached.is_referenced = true;
        }
        let (leaf, lists) = self.layers(entry);
        let changed = |sector| lists.iter().flatten().find_map(|list| list.entries.get(sector).copied());
        let sector = match (leaf.and_then(|leaf| leaf.stored_set()), self.cache.get(entry), loaded) {
            (None, ..) => None,
            (Some(_), Some(cached), _) => Some(&*cached.sector),
            (Some(stored), None, Some((which, sector))) if which == stored => sector,
            (Some(_), ..) if piece.within.clone().all(|sector| changed(sector).is_some()) => None,
            (Some(stored), ..) => {
                let is_unchanged = piece.within.clone().all(|sector| changed(sector).is_none());
                return Err(Missing { stored, run: self.run(entry).filter(|_| is_unchanged) });
            }
        };
        for (index, at) in piece.within.clone().enumerate() {
            let base = || sector.map_or_else(|| implied_entry(leaf, at), |sector| sector.get(layout, at));
            put(index, changed(at).unwrap_or_else(base));
        }
        Ok(())
    }

    fn run(&self, entry: usize) -> Option<Run> {
        self.fast_path.as_ref()?.runs.get(entry).copied()
    }

    fn set_run(&mut self, entry: usize, run: Option<Run>) {
        if let Some(run) = run {
            self.fast_path.get_or_insert_default().runs.insert(entry, run);
        } else if let Some(fast_path) = &mut self.fast_path {
            fast_path.runs.remove(entry);
        }
    }

    /// Notes a read that a run would have spared its set sector, and returns how many there were.
    pub(crate) fn count_slow_read(&mut self, entry: usize) -> u8 {
        let slow_reads = &mut self.fast_path.get_or_insert_default().slow_reads;
        let count = slow_reads.get(entry).map_or(1, |count| count.saturating_add(1));
        *slow_reads.insert(entry, count)
    }
}

/// Changing it.
impl Page {
    /// Has the next checkpoint write it, and the nodes above it.
    pub(crate) fn touch(&mut self) -> Cost {
        let is_new = self.live.is_none();
        let memory = self.live.get_or_insert_default().cost().cast_signed();
        Cost { memory: if is_new { memory } else { 0 }, pages: is_new.into(), ..Cost::default() }
    }

    fn change(&mut self, set: SetKey, change: impl FnOnce(&mut Pending, &mut Vec<u64>)) -> Cost {
        let (mut cost, allocated) = (self.touch(), self.allocated(set.page.layout, set.entry));
        // Gathering a set that keeps changing would be in vain.
        self.fast_path.iter_mut().for_each(|it| _ = it.slow_reads.remove(set.entry));
        let changes = self.live.get_or_insert_default();
        let before = changes.cost() + changes.sets.get(set.entry).map_or(0, Pending::cost);
        let pending = match changes.sets.get_mut(set.entry) {
            Some(pending) => pending,
            None => {
                cost.sets += 1;
                changes.sets.insert(set.entry, Pending::default())
            }
        };
        change(pending, &mut changes.superseded);
        cost.memory += pending.cost().cast_signed() + changes.cost().cast_signed() - before.cast_signed();
        cost.allocated = self.allocated(set.page.layout, set.entry) - allocated;
        cost
    }

    /// Gives some sectors of a set new entries.
    pub(crate) fn write(&mut self, set: SetKey, entries: impl Iterator<Item = (usize, Entry)>) -> Cost {
        self.change(set, |pending, superseded| {
            pending.run = None;
            for (sector, entry) in entries {
                superseded.extend(pending.entries.get(sector).and_then(|old| old.address.block()));
                pending.entries.insert(sector, entry);
            }
        })
    }

    /// Makes a set hold only what `leaf` says.
    pub(crate) fn reset(&mut self, set: SetKey, leaf: Option<Leaf>) -> Cost {
        self.change(set, |pending, superseded| {
            let old = std::mem::replace(pending, Pending { reset: Some(leaf), ..Pending::default() });
            superseded.extend(old.entries.iter().filter_map(|(_, entry)| entry.address.block()));
            superseded.extend(blocks_in_place(set.page.layout, old.reset.flatten()));
        })
    }

    pub(crate) fn deallocate(&mut self, piece: &Piece) -> Cost {
        match *piece == piece.set.whole() {
            _ if self.is_blank(piece.set.entry) => Cost::default(),
            true => self.reset(piece.set, None),
            // Those have been zeroed where they are.
            false if self.start_in_place(piece.set.entry).is_some() => Cost::default(),
            false => self.write(piece.set, piece.within.clone().map(|sector| (sector, Entry::UNWRITTEN))),
        }
    }

    /// Where a set starts, if it is kept in place.
    pub(crate) fn start_in_place(&self, entry: usize) -> Option<u64> {
        if let Kind::InPlace(start) = self.sole_leaf(entry)??.kind() { Some(start) } else { None }
    }

    /// Notes that a run is closed, and that each of the `offered` sectors is current.
    pub(crate) fn make_whole(&mut self, set: SetKey, run: Run, offered: usize) -> Cost {
        self.change(set, |pending, _| pending.run = Some((run, offered)))
    }

    /// Has the next checkpoint write a set sector again from the cache, if it is there.
    pub(crate) fn rescue(&mut self, set: SetKey) -> Cost {
        let Some(cached) = self.cache.get_mut(set.entry) else { return Cost::default() };
        cached.is_pinned = true;
        self.change(set, |_, _| {})
    }

    /// Forgets a set sector for good, along with the blocks that it names. Only a salvage may, which finds anew which
    /// blocks are free.
    pub(crate) fn give_up(&mut self, set: SetKey) -> Cost {
        let allocated = self.allocated(set.page.layout, set.entry);
        self.leaves.insert(set.entry, Leaf::LOST);
        self.set_run(set.entry, None);
        self.cache.remove(set.entry);
        let cost = self.change(set, |_, _| {});
        Cost { allocated: self.allocated(set.page.layout, set.entry) - allocated, ..cost }
    }
}

/// Folding it.
impl Page {
    pub(super) fn freeze(&mut self) {
        self.frozen = self.live.take();
    }

    pub(crate) fn frozen_sets(&self) -> Bits {
        self.frozen.as_ref().map(|changes| changes.sets.keys()).unwrap_or_default()
    }

    pub(crate) fn frozen(&self, entry: usize) -> Frozen {
        let changes = self.frozen.as_ref().and_then(|it| it.sets.get(entry)).cloned().unwrap_or_default();
        Frozen {
            changes,
            old: Folded { leaf: self.leaf(entry), sector: self.cached(entry), run: self.run(entry) },
        }
    }

    /// Puts the result of a fold in the place of a set's leaf and its frozen changes.
    pub(crate) fn install(&mut self, set: SetKey, folded: &Folded) -> Cost {
        let (SetKey { page: PageKey { layout, .. }, entry }, mut cost) = (set, Cost::default());
        cost.allocated -= self.allocated(layout, entry);
        cost.memory -=
            self.frozen.as_mut().and_then(|it| it.sets.remove(entry)).map_or(0, |it| it.cost().cast_signed());
        self.is_stand_in &= self.leaf(entry) == folded.leaf;
        match folded.leaf {
            Some(leaf) => drop(self.leaves.insert(entry, leaf)),
            None => drop(self.leaves.remove(entry)),
        }
        self.set_run(entry, folded.run);
        match (self.cache.get_mut(entry), &folded.sector) {
            (Some(cached), Some(sector)) => {
                cached.sector.clone_from(sector);
                cached.is_pinned = false;
            }
            _ => drop(self.cache.remove(entry)),
        }
        cost.allocated += self.allocated(layout, entry);
        cost
    }

    /// Ends the fold of its sets, and returns what is left of their changes.
    pub(crate) fn thaw(&mut self) -> Box<Changes> {
        self.leaves.shrink();
        self.frozen.take().unwrap_or_default()
    }

    /// As a checkpoint stores it, unless it has no leaves.
    pub(crate) fn encode(&self, key: PageKey) -> Option<Box<Block>> {
        let sets = self.leaves().map(|(entry, leaf)| (entry, leaf, self.run(entry)));
        (!self.leaves.is_empty()).then(|| leaf_page::encode(key, sets))
    }
}

/// Its share of the cache.
impl Page {
    pub(crate) fn cached(&self, entry: usize) -> Option<Box<SetSector>> {
        self.cache.get(entry).map(|cached| cached.sector.clone())
    }

    /// Caches a set sector, if it is still the current one and is not cached yet.
    pub(super) fn cache(&mut self, entry: usize, stored: StoredSet, sector: Box<SetSector>) -> bool {
        let is_wanted = self.leaf(entry).and_then(|it| it.stored_set()) == Some(stored)
            && self.cache.get(entry).is_none();
        if is_wanted {
            self.cache.insert(entry, Cached { sector, is_referenced: false, is_pinned: false });
        }
        is_wanted
    }

    /// Drops a cached set sector, unless it was used since the last try. Returns whether it is gone, or has to stay
    /// regardless.
    pub(super) fn try_evict(&mut self, entry: usize, force: bool) -> bool {
        let Some(cached) = self.cache.get_mut(entry).filter(|cached| !cached.is_pinned) else { return true };
        let is_spared = std::mem::take(&mut cached.is_referenced) && !force;
        if !is_spared {
            self.cache.remove(entry);
        }
        !is_spared
    }
}
