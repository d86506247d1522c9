//! A volume's tree as the disk has it, read on demand. A snapshot has no other.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::io;

use super::tree::Tree;
use crate::Disk;
use crate::format::leaf_page::{self, Leaf};
use crate::format::tree::{self, Children, FAN_OUT, MAX_HEIGHT, Pointer, Top};
use crate::map::RankMap;
use crate::media::Media;
use crate::table::Table;
use crate::volume::VolumeState;

/// A level of an index, counted from the leaf pages, and a number within that.
pub(crate) type Place = (usize, u64);

/// The first leaf page below a place.
pub(super) fn first_page((level, number): Place) -> u64 {
    number * std::iter::repeat_n(FAN_OUT, level).product::<u64>()
}

#[derive(Default)]
struct Nodes {
    /// Whose they are.
    volume: Option<u32>,
    top: Top,
    /// Those that were read. One that is damaged is absent.
    read: BTreeMap<Place, Option<Box<Children>>>,
}

impl Nodes {
    /// Keeps what it has read, if that still holds.
    fn update(&mut self, volume: Option<u32>, top: Top) {
        self.volume = volume;
        if std::mem::replace(&mut self.top, top) != top {
            self.read.clear();
        }
    }

    fn height(&self) -> usize {
        usize::from(self.top.height).min(MAX_HEIGHT)
    }

    async fn pointer(
        &mut self,
        media: &Media<impl Disk>,
        (level, number): Place,
    ) -> io::Result<Option<Pointer>> {
        let above = |higher: usize| number / first_page((higher - level, 1));
        if level > self.height() || above(self.height()) != 0 {
            return Ok(Some(Pointer::NONE));
        }
        let mut pointer = self.top.pointer;
        for higher in (level + 1..=self.height()).rev() {
            if pointer == Pointer::NONE {
                break;
            }
            let node = match self.read.entry((higher, above(higher))) {
                Entry::Occupied(known) => known.into_mut(),
                Entry::Vacant(slot) => {
                    slot.insert(media.fetch(pointer).await?.map(|it| tree::decode_node(&it).into()))
                }
            };
            let Some(children) = node else { return Ok(None) };
            pointer = children[usize::try_from(above(higher - 1) % FAN_OUT).expect("it is below FAN_OUT")];
        }
        Ok(Some(pointer))
    }
}

/// By default it is empty. It is valid for as long as the [`Tree`] is held.
#[derive(Default)]
pub(crate) struct StoredTree {
    own: Nodes,
    /// Its first pages that a deletion has freed, and its parent's tree, which stands in for those.
    pub(super) freed_pages: u64,
    parents: Nodes,
}

impl StoredTree {
    /// That of a volume's parent.
    pub(crate) fn parent_of(table: &Table, tree: &Tree, volume: &VolumeState) -> Self {
        let mut parent = Self::default();
        parent.update(table, tree, volume.parent());
        parent
    }

    /// Makes it that of the volume with this number, as the newest checkpoint has it.
    pub(super) fn update(&mut self, table: &Table, tree: &Tree, volume: Option<u32>) {
        let top = |number: u32| table.frozen_index(number).or_else(|| Some(tree.indexes.get(&number)?.top()));
        let lineage =
            volume.and_then(|number| table.numbered(number)).map(|it| it.lineage()).unwrap_or_default();
        self.own.update(volume, volume.and_then(top).unwrap_or_default());
        self.parents.update(lineage.parent, lineage.parent.and_then(top).unwrap_or_default());
        self.freed_pages = lineage.freed_pages.into();
    }

    pub(crate) fn top(&self) -> Top {
        self.own.top
    }

    pub(super) fn height(&self) -> usize {
        self.own.height()
    }

    /// The volume that this leaf page is taken from.
    pub(super) fn owner_of(&self, page: u64) -> Option<u32> {
        if page < self.freed_pages { self.parents.volume } else { self.own.volume }
    }

    /// Whether the node at a place, or one above it, cannot be read.
    pub(super) async fn is_damaged(
        &mut self,
        media: &Media<impl Disk>,
        (level, number): Place,
    ) -> io::Result<bool> {
        Ok(self.own.pointer(media, (level - 1, number * FAN_OUT)).await?.is_none())
    }

    /// The pointer at a place, unless a node above that is damaged.
    pub(crate) async fn pointer(
        &mut self,
        media: &Media<impl Disk>,
        place: Place,
    ) -> io::Result<Option<Pointer>> {
        let is_freed = matches!(place, (0, page) if page < self.freed_pages);
        if is_freed { &mut self.parents } else { &mut self.own }.pointer(media, place).await
    }
}

/// The leaves of the page behind a pointer, unless that is unknown or the page is damaged.
pub(crate) async fn read_leaves(
    media: &Media<impl Disk>,
    pointer: Option<Pointer>,
) -> io::Result<Option<RankMap<Leaf>>> {
    let (Some(pointer), mut leaves) = (pointer, RankMap::default()) else { return Ok(None) };
    if pointer.mirrors().is_some() {
        let Some(block) = media.fetch(pointer).await? else { return Ok(None) };
        leaf_page::decode(media.layout(), &block).for_each(|(entry, leaf, _)| _ = leaves.insert(entry, leaf));
    }
    Ok(Some(leaves))
}
