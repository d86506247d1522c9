//! The state of the sets of one leaf page.
//!
//! A sector's seal is its pending change if it has one, and otherwise comes from the set's base. Everything
//! here happens under the page's lock, so a set's leaf, its floor and its pending list change together.

use hazel_core::{Layout, Seal, SetSector};
use hazel_hmt::{Hash, Tree};

use super::Pending;
use super::floors::{Floors, Reads};
use super::rank_map::{Bits, RankMap};
use crate::format::geometry::{Cell, Extent, PageKey, Piece, Slot, page_sets};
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
    /// Only on the `inline` layout.
    floors: Option<Box<Floors>>,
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
    pub(crate) fn new(layout: Layout, cell: Cell) -> Self {
        let (places, pending, cache) = Default::default();
        let floors = (layout == Layout::Inline).then(|| Floors::new([0; _]));
        Self { cell, slot: None, changed: true, stand_in: false, places, pending, cache, floors }
    }

    /// Takes in a page that matched its digest, and puts its leaves in the tree.
    pub(crate) fn loaded(
        layout: Layout,
        cell: Cell,
        slot: Slot,
        stored: &LeafPage,
        degraded: bool,
        tree: &Tree,
    ) -> Self {
        let floors = (layout == Layout::Inline).then(|| Floors::new(stored.floors()));
        let mut page = Self { slot: Some(slot), changed: degraded, floors, ..Self::new(layout, cell) };
        for (entry, place, leaf) in stored.sets(layout) {
            page.places.insert(entry, place);
            tree.set_leaf(cell.leaf(entry), leaf);
        }
        tree.set_leaf(cell.leaf(MAP_LEAF), stored.map_leaf(layout, tree));
        page
    }

    /// Stands in for a page that could not be read. Nothing overwrites the stored one until one of its sets
    /// changes, so a fault that passes costs nothing.
    pub(crate) fn damaged(layout: Layout, cell: Cell, slot: Slot) -> Self {
        let mut page = Self { slot: Some(slot), changed: false, stand_in: true, ..Self::new(layout, cell) };
        for entry in 0..page_sets(layout) {
            page.places.insert(entry, Place::Lost(None));
        }
        page
    }

    /// Takes its leaves out of the tree, and returns how much the pending cost grew.
    pub(crate) fn erase(self, tree: &Tree) -> isize {
        (0..=MAP_LEAF).for_each(|index| tree.set_leaf(self.cell.leaf(index), Hash::EMPTY));
        let lists = self.pending_sets().iter().filter_map(|entry| self.pending.get(entry));
        -lists.map(Pending::cost).sum::<usize>().cast_signed()
    }

    fn layout(&self) -> Layout {
        if self.floors.is_some() { Layout::Inline } else { Layout::Plain }
    }

    /// A floor may be raised only along with a change to its set, which makes a checkpoint store it.
    pub(crate) fn floors(&mut self) -> Option<&mut Floors> {
        self.floors.as_deref_mut()
    }

    pub(crate) fn reads(&self) -> Reads {
        self.floors.as_ref().map(|floors| floors.reads).unwrap_or_default()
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
        let Some(cached) = self.cache.get(entry).map(|cached| cached.sector.clone()) else { return 0 };
        self.change(entry, |pending, _| {
            for (sector, seal) in cached.seals().enumerate() {
                // They are still the base's too, so a fold sees to their stamps and they need no position.
                if pending.get(sector).is_none() {
                    pending.write(sector, seal, 0);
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
            Base::Cached(sector) => sector.copy_seals(piece.within.clone(), seals),
            Base::OnDisk(stored) => match loaded.filter(|(which, _)| *which == stored) {
                Some((_, Some(sector))) => sector.copy_seals(piece.within.clone(), seals),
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

    /// The seal that a sector's pending change gives it.
    pub(crate) fn pending_seal(&self, entry: usize, sector: usize) -> Option<Seal> {
        self.pending.get(entry)?.get(sector)
    }

    /// Changes a set's pending list, and returns how much its cost grew.
    fn change(&mut self, entry: usize, change: impl FnOnce(&mut Pending, Option<&mut Floors>)) -> isize {
        let layout = self.layout();
        let pending = match self.pending.get_mut(entry) {
            Some(pending) => pending,
            None => self.pending.insert(entry, Pending::new(layout)),
        };
        let before = pending.cost();
        change(pending, self.floors.as_deref_mut());
        pending.cost().cast_signed() - before.cast_signed()
    }

    /// Notes a write that is in the journal at `position`. `missing` has a bit for each of its sectors that did
    /// not reach the disk.
    pub(crate) fn write(
        &mut self,
        piece: &Piece,
        position: u64,
        seals: impl Iterator<Item = Seal>,
        missing: u32,
    ) -> isize {
        let entry = piece.set.entry;
        self.change(entry, |pending, mut floors| {
            pending.journal_end = pending.journal_end.max(position + 1);
            for (index, (sector, seal)) in piece.within.clone().zip(seals).enumerate() {
                let landed = missing >> index & 1 == 0;
                if let Some(floors) = &mut floors {
                    match pending.superseded_by(sector, &seal) {
                        _ if !landed => floors.cancel(entry, position),
                        Some(older) => floors.supersede(entry, older),
                        None => {}
                    }
                }
                if landed {
                    pending.write(sector, seal, position);
                }
            }
        })
    }

    pub(crate) fn deallocate(&mut self, piece: &Piece, position: u64) -> isize {
        let entry = piece.set.entry;
        if self.place(entry).is_none() {
            return 0;
        }
        self.change(entry, |pending, floors| {
            pending.journal_end = pending.journal_end.max(position + 1);
            if let Some(floors) = floors {
                let older = piece.within.clone().filter_map(|at| pending.superseded_by(at, &Seal::UNWRITTEN));
                older.for_each(|older| floors.supersede(entry, older));
            }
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
        self.pending.get(entry).cloned().unwrap_or_else(|| Pending::new(self.layout()))
    }

    /// Makes the result of folding `changes` the set's base, along with the floor that it needs. Returns how much
    /// the pending cost grew.
    pub(crate) fn install(
        &mut self,
        entry: usize,
        changes: &Pending,
        folded: &Folded,
        floor: u64,
        tree: &Tree,
    ) -> isize {
        let growth = self.change(entry, |pending, floors| {
            pending.forget(changes);
            floors.into_iter().for_each(|floors| floors.raise(entry, floor));
        });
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
        let stored = LeafPage::new(key, sets, self.floors.as_deref().map_or(&[], Floors::all));
        tree.set_leaf(self.cell.leaf(MAP_LEAF), stored.map_leaf(key.layout, tree));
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
