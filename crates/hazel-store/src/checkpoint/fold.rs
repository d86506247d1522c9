//! Folding a set's frozen changes into its set sector, with no I/O.

use super::inheritance::Shared;
use hazel_core::Layout;

use crate::format::geometry::SetKey;
use crate::format::leaf_page::{Kind, Leaf, Run};
use crate::format::set_sector::{Entry, SetSector};
use crate::map::{Folded, Frozen, blocks_in_place, implied_entry};

/// A set's new state, and what that does to the free map.
#[derive(Default)]
pub(super) struct Fold {
    /// If it has a set sector, it gets its leaf once that has been written.
    pub(super) new: Folded,
    /// Blocks of data that it has gained, and that it has lost. One may be both.
    pub(super) gained: Vec<u64>,
    pub(super) lost: Vec<u64>,
    /// The block of the set sector that it replaces.
    pub(super) replaced: Option<u64>,
    /// Whether it has lost blocks that nothing can name any more.
    pub(super) leaks: bool,
    /// How many sectors it no longer shares with its volume's parent.
    pub(super) disinherited: u64,
}

impl Fold {
    fn lose(&mut self, entry: Entry) {
        match entry.is_inherited() {
            true => self.disinherited += 1,
            false => self.lost.extend(entry.address.block()),
        }
    }
}

fn blocks_of(layout: Layout, sector: &SetSector) -> impl Iterator<Item = u64> {
    sector.entries(layout).filter_map(|entry| entry.address.block())
}

/// `old` lacks its set sector only if that is damaged, or is the parent's and is dropped whole. `position` is the
/// checkpoint's.
pub(super) fn fold(set: SetKey, Frozen { changes, old }: Frozen, shared: Shared, position: u64) -> Fold {
    let layout = set.page.layout;
    let stored = old.leaf.and_then(|leaf| leaf.stored_set());
    let is_damaged = stored.is_some() && old.sector.is_none();
    if changes.changes_nothing() && old.sector.is_none() {
        return Fold { new: old, ..Fold::default() };
    }
    let mut fold = Fold {
        replaced: stored.map(|it| it.block).filter(|_| !shared.has_sector),
        leaks: is_damaged && !shared.has_sector || shared.is_guessed(),
        disinherited: old
            .leaf
            .filter(|_| is_damaged && shared.has_sector)
            .map_or(0, |it| it.sectors(layout) as u64),
        ..Fold::default()
    };
    let (start, sector) = match changes.reset {
        None => (old.leaf, old.sector),
        Some(leaf) => {
            old.sector.iter().flat_map(|sector| sector.entries(layout)).for_each(|entry| fold.lose(entry));
            fold.lost.extend(blocks_in_place(layout, old.leaf));
            fold.gained.extend(blocks_in_place(layout, leaf));
            (leaf, None)
        }
    };
    if changes.entries.is_empty() && sector.is_none() {
        fold.new.leaf = start;
        return fold;
    }
    let mut sector = sector.unwrap_or_else(|| implied_sector(set, start));
    for (index, entry) in changes.entries.iter() {
        fold.lose(sector.get(layout, index));
        fold.gained.extend(entry.address.block());
        sector.set(layout, index, *entry);
    }
    (sector.heading.position, sector.heading.previous) =
        (position.into(), crate::format::Address::new(stored.map_or(0, |it| it.block)));
    (sector.heading.volume, sector.heading.parent) = (set.page.volume.into(), shared.parent.into());
    // Stamps would be right even if the set had sectors outside its run, but their reads would cost more.
    let is_whole = |&(_, offered): &(Run, usize)| blocks_of(layout, &sector).count() == offered;
    fold.new.run =
        changes.run.filter(is_whole).map(|(run, _)| run).or(old.run.filter(|_| changes.changes_nothing()));
    fold.new.sector = Some(sector).filter(|sector| sector.entries(layout).any(|entry| !entry.is_unwritten()));
    fold
}

fn implied_sector(set: SetKey, leaf: Option<Leaf>) -> Box<SetSector> {
    let mut sector = SetSector::new(set, implied_entry(leaf, 0));
    if let Some(Kind::InPlace(_)) = leaf.as_ref().map(Leaf::kind) {
        set.whole().within.for_each(|index| sector.set(set.page.layout, index, implied_entry(leaf, index)));
    }
    sector
}
