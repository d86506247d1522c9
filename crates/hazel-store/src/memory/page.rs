//! The state of the sets of one leaf page.
//!
//! A sector's seal is its pending change if it has one, and otherwise comes from the set's base. Everything
//! here happens under the page's lock, so a set's leaf and its pending list change together.

use hazel_core::{Seal, SetSector};
use hazel_hmt::{Hash, Tree};

use super::Pending;
use super::rank_map::{Bits, RankMap};
use crate::format::geometry::{Cell, Extent, PAGE_SETS, PageKey, Piece, Slot};
use crate::format::journal::Placement;
use crate::format::leaf_page::{LeafPage, MAP_LEAF, Place};

pub(crate) struct Page {
    cell: Cell,
    /// The slot that the newest checkpoint wrote it to.
    slot: Option<Slot>,
    /// Whether the next checkpoint must write it, even with nothing pending.
    changed: bool,
    /// Whether it only stands in for a page that could not be read, and has not changed since.
    stand_in: bool,
    places: RankMap<Place>,
    /// An empty list marks a set whose extent may be due for release.
    pending: RankMap<Pending>,
    cache: RankMap<Cached>,
}

struct Cached {
    sector: Box<SetSector>,
    referenced: bool,
}

/// Where a set sector is, and what it must hash to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct StoredSet {
    pub(crate) extent: Extent,
    pub(crate) slot: Slot,
    pub(crate) leaf: Hash,
}

/// A set's seals, pending changes aside.
pub(crate) enum Base<S> {
    Uniform(Seal),
    Cached(S),
    OnDisk(StoredSet),
}

/// What a checkpoint made of a set.
pub(crate) enum Folded {
    /// Every sector is unwritten, so it needs no set sector.
    Unwritten,
    Stored(StoredSet, Box<SetSector>),
    /// Its base stands.
    Unchanged,
}

impl Page {
    pub(crate) fn new(cell: Cell) -> Self {
        let (places, pending, cache) = Default::default();
        Self { cell, slot: None, changed: true, stand_in: false, places, pending, cache }
    }

    /// Takes in a page that matched its digest, and puts its leaves in the tree.
    pub(crate) fn loaded(cell: Cell, slot: Slot, stored: &LeafPage, degraded: bool, tree: &Tree) -> Self {
        let mut page = Self { slot: Some(slot), changed: degraded, ..Self::new(cell) };
        for (entry, place, leaf) in stored.sets() {
            page.places.insert(entry, place);
            tree.set_leaf(cell.leaf(entry), leaf);
        }
        tree.set_leaf(cell.leaf(MAP_LEAF), stored.map_leaf(tree));
        page
    }

    /// Stands in for a page that could not be read. Nothing overwrites the stored one until one of its sets
    /// changes, so a fault that passes costs nothing.
    pub(crate) fn damaged(cell: Cell, slot: Slot) -> Self {
        let mut page = Self { slot: Some(slot), changed: false, stand_in: true, ..Self::new(cell) };
        for entry in 0..PAGE_SETS {
            page.places.insert(entry, Place::Lost(None));
        }
        page
    }

    pub(crate) fn is_stand_in(&self) -> bool {
        self.stand_in
    }

    pub(crate) fn cell(&self) -> Cell {
        self.cell
    }

    pub(crate) fn slot(&self) -> Option<Slot> {
        self.slot
    }

    pub(crate) fn place(&self, entry: usize) -> Option<Place> {
        self.places.get(entry).copied()
    }

    pub(crate) fn placed(&self) -> usize {
        self.places.keys().len()
    }

    pub(crate) fn next_placed(&self, from: usize) -> Option<usize> {
        self.places.keys().iter().find(|&entry| entry >= from)
    }

    pub(crate) fn stored(&self, entry: usize, tree: &Tree) -> Option<StoredSet> {
        let Place::Stored(extent, slot) = self.place(entry)? else { return None };
        Some(StoredSet { extent, slot, leaf: tree.leaf(self.cell.leaf(entry)) })
    }

    /// Has the next checkpoint write the page again, if memory holds anything better than the disk does.
    pub(crate) fn rewrite(&mut self) {
        self.changed |= !self.stand_in;
    }

    /// Makes a cached set's seals pending, so that they outlive the cache and a checkpoint writes them again.
    /// Returns how much the pending cost grew.
    pub(crate) fn rescue(&mut self, entry: usize) -> isize {
        let Some(seals) = self.cache.get(entry).map(|cached| cached.sector.seals) else { return 0 };
        self.change(entry, |pending| {
            for (sector, seal) in seals.into_iter().enumerate() {
                if pending.get(sector).is_none() {
                    pending.write(sector, seal);
                }
            }
        })
    }

    pub(crate) fn extents(&self) -> impl Iterator<Item = Extent> {
        self.places.iter().filter_map(|(_, place)| place.extent())
    }

    pub(crate) fn placement(&self, entry: usize) -> Option<Placement> {
        let place = self.place(entry)?;
        Some(Placement { extent: place.extent()?, cell: self.cell, lost: matches!(place, Place::Lost(_)) })
    }

    /// Moves a set to a new extent, where nothing that it held before can be found.
    pub(crate) fn set_place(&mut self, entry: usize, place: Place, tree: &Tree) {
        if let Some(Place::Stored(..)) = self.place(entry) {
            tree.set_leaf(self.cell.leaf(entry), Hash::EMPTY);
            self.cache.remove(entry);
        }
        self.places.insert(entry, place);
        self.changed = true;
    }

    pub(crate) fn base(&mut self, entry: usize, tree: &Tree) -> Base<&SetSector> {
        match (self.place(entry), self.cache.get_mut(entry)) {
            (None | Some(Place::Blank(_)), _) => Base::Uniform(Seal::UNWRITTEN),
            (Some(Place::Lost(_)), _) => Base::Uniform(Seal::LOST),
            (Some(Place::Stored(..)), Some(cached)) => {
                cached.referenced = true;
                Base::Cached(&cached.sector)
            }
            (Some(Place::Stored(extent, slot)), None) => {
                Base::OnDisk(StoredSet { extent, slot, leaf: tree.leaf(self.cell.leaf(entry)) })
            }
        }
    }

    /// Fills in the current seals of a piece. `loaded` is a set sector that the caller has read, or has found
    /// damaged, in which case its sectors count as lost.
    ///
    /// # Errors
    /// The set sector that is needed.
    pub(crate) fn seals(
        &mut self,
        piece: &Piece,
        tree: &Tree,
        loaded: Option<(StoredSet, Option<&SetSector>)>,
        seals: &mut [Seal],
    ) -> Result<(), StoredSet> {
        let entry = piece.set.entry;
        let mut missing = None;
        match self.base(entry, tree) {
            Base::Uniform(seal) => seals.fill(seal),
            Base::Cached(sector) => seals.copy_from_slice(&sector.seals[piece.within.clone()]),
            Base::OnDisk(stored) => match loaded.filter(|(which, _)| *which == stored) {
                Some((_, Some(sector))) => seals.copy_from_slice(&sector.seals[piece.within.clone()]),
                Some((_, None)) => seals.fill(Seal::LOST),
                None => missing = Some(stored),
            },
        }
        let pending = self.pending.get(entry);
        for (seal, sector) in seals.iter_mut().zip(piece.within.clone()) {
            match (pending.and_then(|pending| pending.get(sector)), missing) {
                (Some(newer), _) => *seal = newer,
                (None, Some(stored)) => return Err(stored),
                (None, None) => {}
            }
        }
        Ok(())
    }

    /// Changes a set's pending list, and returns how much its cost grew.
    fn change(&mut self, entry: usize, change: impl FnOnce(&mut Pending)) -> isize {
        let pending = match self.pending.get_mut(entry) {
            Some(pending) => pending,
            None => self.pending.insert(entry, Pending::default()),
        };
        let before = pending.cost();
        change(pending);
        pending.cost().cast_signed() - before.cast_signed()
    }

    /// Notes a write that is in the journal at `position`, for the sectors that reached the disk.
    pub(crate) fn write(
        &mut self,
        entry: usize,
        position: u64,
        seals: impl Iterator<Item = (usize, Seal)>,
    ) -> isize {
        self.change(entry, |pending| {
            pending.journal_end = pending.journal_end.max(position + 1);
            seals.for_each(|(sector, seal)| pending.write(sector, seal));
        })
    }

    pub(crate) fn deallocate(&mut self, piece: &Piece, position: u64) -> isize {
        if self.place(piece.set.entry).is_none() {
            return 0;
        }
        self.change(piece.set.entry, |pending| {
            pending.journal_end = pending.journal_end.max(position + 1);
            pending.deallocate(piece.within.clone());
        })
    }

    pub(crate) fn needs_checkpoint(&self) -> bool {
        self.changed || self.pending.keys().len() > 0
    }

    pub(crate) fn pending_sets(&self) -> Bits {
        self.pending.keys()
    }

    pub(crate) fn pending(&self, entry: usize) -> Pending {
        self.pending.get(entry).cloned().unwrap_or_default()
    }

    /// Makes the result of folding `changes` the set's base, and returns how much the pending cost grew.
    pub(crate) fn install(&mut self, entry: usize, changes: &Pending, folded: &Folded, tree: &Tree) -> isize {
        let growth = self.change(entry, |pending| pending.forget(changes));
        match (folded, self.place(entry).and_then(Place::extent)) {
            (Folded::Stored(stored, sector), _) => {
                self.places.insert(entry, Place::Stored(stored.extent, stored.slot));
                tree.set_leaf(self.cell.leaf(entry), stored.leaf);
                if let Some(cached) = self.cache.get_mut(entry) {
                    cached.sector.clone_from(sector);
                }
            }
            (Folded::Unwritten, Some(extent)) => {
                self.set_place(entry, Place::Blank(extent), tree);
                // The list stays, even if empty, until the extent is released or used again.
                return growth;
            }
            (Folded::Unwritten, None) => drop(self.places.remove(entry)),
            (Folded::Unchanged, _) => {}
        }
        if self.pending.get(entry).is_some_and(Pending::is_empty) {
            self.pending.remove(entry);
        }
        growth
    }

    /// Takes the extent from a set that holds nothing. The caller holds the lock on all of the set's sectors.
    ///
    /// A set with a record that recovery would replay keeps it, since that record names the extent.
    pub(crate) fn release(&mut self, entry: usize, replay_from: u64) -> Option<Extent> {
        let Some(Place::Blank(extent)) = self.place(entry) else { return None };
        self.pending.get(entry).filter(|pending| pending.is_empty() && pending.journal_end <= replay_from)?;
        self.pending.remove(entry);
        self.places.remove(entry);
        Some(extent)
    }

    /// The page as a checkpoint stores it, and the slot for it. The tree covers it from now on.
    pub(crate) fn snapshot(&mut self, key: PageKey, tree: &Tree) -> (LeafPage, Slot) {
        let sets = self.places.iter().map(|(entry, place)| (entry, *place, tree.leaf(self.cell.leaf(entry))));
        let stored = LeafPage::new(key, sets);
        tree.set_leaf(self.cell.leaf(MAP_LEAF), stored.map_leaf(tree));
        (self.changed, self.stand_in) = (false, false);
        (stored, *self.slot.insert(Slot::after(self.slot)))
    }

    /// Caches a set sector, if it is still the current one and is not cached yet.
    pub(crate) fn cache(
        &mut self,
        entry: usize,
        stored: StoredSet,
        sector: Box<SetSector>,
        tree: &Tree,
    ) -> bool {
        let wanted = matches!(self.base(entry, tree), Base::OnDisk(current) if current == stored);
        if wanted {
            self.cache.insert(entry, Cached { sector, referenced: false });
        }
        wanted
    }

    /// Drops a cached set sector, unless it was used since the last try. Returns whether it is gone.
    pub(crate) fn try_evict(&mut self, entry: usize, force: bool) -> bool {
        let spared =
            self.cache.get_mut(entry).is_some_and(|cached| std::mem::take(&mut cached.referenced)) && !force;
        if !spared {
            self.cache.remove(entry);
        }
        !spared
    }
}
