//! What a fold must not free, because its volume's parent has it too.
//!
//! A set sector flags the entries that it shares, and its heading names the snapshot that they were compared with. So
//! the parent's own set sector is read only after the deletion of a snapshot has given the volume another parent.

use std::collections::BTreeMap;
use std::io;

use futures_util::{StreamExt, TryStreamExt, stream};

use super::index::{Index, READS_AT_ONCE};
use super::stored_tree::{StoredTree, read_leaves};
use crate::Disk;
use crate::format::geometry::{PageKey, SetKey};
use crate::format::leaf_page::Leaf;
use crate::format::set_sector::SetSector;
use crate::map::RankMap;
use crate::media::Media;

/// In a heading, says that the flags are too many, since the parent's metadata could not be read.
const UNKNOWN: u32 = u32::MAX;

enum ParentsPage {
    Same,
    Other(RankMap<Leaf>),
    Damaged,
}

/// The parent's side of some leaf pages, each with what a heading calls the snapshot that it is from.
pub(super) struct Inheritance(BTreeMap<u64, (u32, ParentsPage)>);

/// What a set has in common with the parent's, besides the entries that are flagged.
#[derive(Clone, Copy, Default)]
pub(super) struct Shared {
    /// Whether its set sector is the parent's, or may be.
    pub(super) has_sector: bool,
    /// For the heading of its next set sector.
    pub(super) parent: u32,
}

impl Shared {
    /// Whether blocks may be kept that the parent does not have.
    pub(super) fn is_guessed(self) -> bool {
        self.parent == UNKNOWN
    }
}

impl Inheritance {
    pub(super) async fn read(
        media: &Media<impl Disk>,
        parent: &mut StoredTree,
        index: &Index,
        pages: &[PageKey],
    ) -> io::Result<Self> {
        let mut pointers = Vec::new();
        for page in pages.iter().map(|key| key.index) {
            if let Some(owner) = parent.owner_of(page) {
                pointers.push((page, owner + 1, parent.pointer(media, (0, page)).await?));
            }
        }
        let read = async |(page, owner, pointer): (u64, u32, Option<_>)| {
            let found = match pointer.is_some() && pointer == index.page(page) {
                true => ParentsPage::Same,
                false => read_leaves(media, pointer).await?.map_or(ParentsPage::Damaged, ParentsPage::Other),
            };
            Ok((page, (owner, found)))
        };
        stream::iter(pointers).map(read).buffered(READS_AT_ONCE).try_collect().await.map(Self)
    }

    /// The parent's leaf for a set whose own is `leaf`, unless its page is damaged.
    fn leaf(&self, set: SetKey, leaf: Option<Leaf>) -> Option<Option<Leaf>> {
        match self.0.get(&set.page.index) {
            None => Some(None),
            Some((_, ParentsPage::Same)) => Some(leaf),
            Some((_, ParentsPage::Other(leaves))) => Some(leaves.get(set.entry).copied()),
            Some((_, ParentsPage::Damaged)) => None,
        }
    }

    pub(super) fn has_leaf(&self, set: SetKey, leaf: Option<Leaf>) -> bool {
        leaf.is_some() && self.leaf(set, leaf) == Some(leaf)
    }

    /// Brings the flags of a set's `sector` up to date.
    pub(super) async fn mark(
        &self,
        media: &Media<impl Disk>,
        set: SetKey,
        leaf: Option<Leaf>,
        sector: Option<&mut SetSector>,
    ) -> io::Result<Shared> {
        let (layout, parent) = (set.page.layout, self.0.get(&set.page.index).map_or(0, |(owner, _)| *owner));
        let own = Shared { has_sector: false, parent };
        if leaf.and_then(|leaf| leaf.stored_set()).is_none()
            || sector.as_ref().is_some_and(|it| it.heading.parent == parent)
        {
            return Ok(own);
        }
        let (shared, theirs) = match self.leaf(set, leaf) {
            None => (Shared { has_sector: true, parent: UNKNOWN }, None),
            Some(theirs) if theirs == leaf => (Shared { has_sector: true, parent }, None),
            Some(theirs) => match theirs.and_then(|leaf| leaf.stored_set()) {
                None => (own, None),
                Some(stored) => match media.read_set(stored).await? {
                    None => (Shared { parent: UNKNOWN, ..own }, None),
                    found => (own, found),
                },
            },
        };
        if let Some(sector) = sector {
            let has_all = shared.has_sector || shared.is_guessed();
            let is_theirs =
                |index, address| theirs.as_ref().is_some_and(|it| it.get(layout, index).address == address);
            sector.mark_inherited(layout, |index, address| has_all || is_theirs(index, address));
        }
        Ok(shared)
    }
}
