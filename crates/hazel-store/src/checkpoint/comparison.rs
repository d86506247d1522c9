//! Finds the blocks that a volume has, and that its parent and its child have not. It skips each subtree that is shared.

use std::io;

use futures_util::{StreamExt, stream};

use super::index::READS_AT_ONCE;
use super::stored_tree::{Place, StoredTree, first_page, read_leaves};
use super::tree::Tree;
use crate::Disk;
use crate::format::leaf_page::Leaf;
use crate::format::tree::{FAN_OUT, Pointer, Top};
use crate::map::blocks_in_place;
use crate::media::Media;
use crate::table::Table;
use crate::volume::VolumeState;

/// Blocks that a volume names.
#[derive(Default)]
pub(crate) struct Blocks {
    /// Those that the others do not.
    pub(crate) own: Vec<u64>,
    /// Those that the others' damaged metadata may name too.
    pub(crate) doubtful: Vec<u64>,
    /// Those of all these that are damaged metadata, and so may name any others.
    pub(crate) unreadable: Vec<u64>,
}

impl Blocks {
    fn add(&mut self, blocks: impl IntoIterator<Item = u64>, is_doubtful: bool) {
        if is_doubtful { &mut self.doubtful } else { &mut self.own }.extend(blocks);
    }

    pub(crate) fn append(&mut self, mut other: Self) {
        self.own.append(&mut other.own);
        self.doubtful.append(&mut other.doubtful);
        self.unreadable.append(&mut other.unreadable);
    }

    pub(crate) fn named(&self) -> impl Iterator<Item = u64> {
        self.own.iter().chain(&self.doubtful).copied()
    }

    /// Whether `own` has all that only this volume names.
    pub(crate) fn is_exact(&self) -> bool {
        self.doubtful.is_empty() && self.unreadable.is_empty()
    }
}

/// The part of a volume's index that is not shared.
#[derive(Default)]
pub(crate) struct Outline {
    /// The numbers of those leaf pages, in order.
    pub(crate) pages: Vec<u64>,
    pub(crate) nodes: Blocks,
    /// The pointers to both.
    pub(crate) pointers: Vec<Pointer>,
}

/// It is valid for as long as the [`Tree`] is held. After that, it has to be updated.
#[derive(Default)]
pub(crate) struct Comparison {
    own: StoredTree,
    others: [StoredTree; 2],
}

impl Comparison {
    /// Has it compare a volume with the volumes that have these numbers.
    pub(crate) fn update(
        &mut self,
        table: &Table,
        tree: &Tree,
        volume: &VolumeState,
        others: [Option<u32>; 2],
    ) -> &mut Self {
        self.own.update(table, tree, Some(volume.number));
        self.others.iter_mut().zip(others).for_each(|(other, number)| other.update(table, tree, number));
        self
    }

    /// The same, with its parent alone. Doing so for every volume of a disk finds each block once.
    pub(crate) fn against_parent(&mut self, table: &Table, tree: &Tree, volume: &VolumeState) -> &mut Self {
        self.update(table, tree, volume, [volume.parent(), None])
    }

    /// The indexes that it compares with.
    pub(crate) fn others(&self) -> [Top; 2] {
        self.others.each_ref().map(StoredTree::top)
    }

    async fn their_pointers(
        &mut self,
        media: &Media<impl Disk>,
        place: Place,
    ) -> io::Result<[Option<Pointer>; 2]> {
        let [first, second] = &mut self.others;
        Ok([first.pointer(media, place).await?, second.pointer(media, place).await?])
    }

    pub(crate) async fn outline(&mut self, media: &Media<impl Disk>) -> io::Result<Outline> {
        let (mut outline, mut places) = (Outline::default(), vec![(self.own.height(), 0)]);
        while let Some(place @ (level, number)) = places.pop() {
            let is_freed = level == 0 && number < self.own.freed_pages;
            let pointer = if is_freed { None } else { self.own.pointer(media, place).await? };
            let Some(pointer) = pointer.filter(|pointer| pointer.mirrors().is_some()) else { continue };
            let theirs = self.their_pointers(media, place).await?;
            // A node that a deletion has passed no longer stands for the pages below it.
            let shares_all = |(their, other): (&Option<Pointer>, &StoredTree)| {
                *their == Some(pointer) && (level == 0 || first_page(place) >= other.freed_pages)
            };
            if theirs.iter().zip(&self.others).any(shares_all) {
                continue;
            }
            outline.pointers.push(pointer);
            if level == 0 {
                outline.pages.push(number);
                continue;
            }
            if !theirs.contains(&Some(pointer)) {
                outline.nodes.add(pointer.blocks(), theirs.contains(&None));
            }
            if self.own.is_damaged(media, place).await? {
                outline.nodes.unreadable.extend(pointer.blocks());
            }
            places.extend((number * FAN_OUT..(number + 1) * FAN_OUT).rev().map(|child| (level - 1, child)));
        }
        Ok(outline)
    }

    /// The blocks of one leaf page, and all below it.
    pub(crate) async fn page(&mut self, media: &Media<impl Disk>, number: u64) -> io::Result<Blocks> {
        let (own, theirs) =
            (self.own.pointer(media, (0, number)).await?, self.their_pointers(media, (0, number)).await?);
        let mut found = Blocks::default();
        let Some(pointer) = own else {
            // The outline has found this page, so a node above it has been damaged since.
            found.unreadable.extend(self.own.top().pointer.blocks());
            return Ok(found);
        };
        if theirs.contains(&own) {
            return Ok(found);
        }
        found.add(pointer.blocks(), theirs.contains(&None));
        let Some(leaves) = read_leaves(media, own).await? else {
            found.unreadable.extend(pointer.blocks());
            return Ok(found);
        };
        let theirs = [read_leaves(media, theirs[0]).await?, read_leaves(media, theirs[1]).await?];
        let compare = |(entry, leaf): (usize, &Leaf)| {
            set(media, *leaf, theirs.each_ref().map(|leaves| Some(leaves.as_ref()?.get(entry).copied())))
        };
        let mut sets = stream::iter(leaves.iter()).map(compare).buffered(READS_AT_ONCE);
        while let Some(blocks) = sets.next().await {
            found.append(blocks?);
        }
        Ok(found)
    }

    /// All that it finds in the whole volume.
    pub(crate) async fn for_each(
        &mut self,
        media: &Media<impl Disk>,
        mut take: impl FnMut(Blocks),
    ) -> io::Result<()> {
        let Outline { pages, nodes, .. } = self.outline(media).await?;
        take(nodes);
        for page in pages {
            take(self.page(media, page).await?);
        }
        Ok(())
    }
}

/// The blocks of one set. Each of `theirs` is absent if its leaf page is damaged.
async fn set(media: &Media<impl Disk>, leaf: Leaf, theirs: [Option<Option<Leaf>>; 2]) -> io::Result<Blocks> {
    let (mut found, mut is_doubtful, layout) = (Blocks::default(), theirs.contains(&None), media.layout());
    if theirs.contains(&Some(Some(leaf))) {
        return Ok(found);
    }
    found.add(blocks_in_place(layout, Some(leaf)), is_doubtful);
    let Some(stored) = leaf.stored_set() else { return Ok(found) };
    found.add([stored.block], is_doubtful);
    let Some(sector) = media.read_set(stored).await? else {
        found.unreadable.push(stored.block);
        return Ok(found);
    };
    let mut others = Vec::new();
    for stored in theirs.into_iter().filter_map(|leaf| leaf??.stored_set()) {
        match media.read_set(stored).await? {
            Some(other) => others.push(other),
            None => is_doubtful = true,
        }
    }
    let addresses = sector.entries(layout).map(|entry| entry.address).enumerate();
    let unshared =
        addresses.filter(|&(index, own)| others.iter().all(|it| it.get(layout, index).address != own));
    found.add(unshared.filter_map(|(_, address)| address.block()), is_doubtful);
    Ok(found)
}
