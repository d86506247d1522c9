//! The levels above the pages. Nodes are allocated on first use and live as long as the tree, so any thread
//! may follow a pointer at any time.

use crate::cell::{HashCell, Marks};
use crate::hash::{Hash, Keys};
use crate::page::Page;
use crate::position::{FAN_OUT, PAGE_LEVEL, Position};
use crate::sync::OnceBox;

pub(crate) struct Branch {
    level: u8,
    marks: Marks,
    /// Only hashers touch it, and a pass gives each node to one of them.
    digest: HashCell,
    children: Children,
}

enum Children {
    Branches([OnceBox<Branch>; FAN_OUT]),
    Pages([OnceBox<Page>; FAN_OUT]),
}

impl Branch {
    pub(crate) fn new(level: u8) -> Self {
        let children = if level == PAGE_LEVEL + 1 {
            Children::Pages(Default::default())
        } else {
            Children::Branches(Default::default())
        };
        Self { level, marks: Marks::default(), digest: HashCell::default(), children }
    }

    pub(crate) fn digest(&self) -> Hash {
        self.digest.load()
    }

    /// The branch at `level` on the way to `position`.
    pub(crate) fn descend(&self, level: u8, position: Position) -> Option<&Self> {
        let mut branch = self;
        while branch.level > level
            && let Children::Branches(branches) = &branch.children
        {
            branch = branches[position.slot(branch.level)].get()?;
        }
        Some(branch)
    }

    pub(crate) fn page(&self, position: Position) -> Option<&Page> {
        let slot = position.slot(self.level);
        match &self.children {
            Children::Branches(branches) => branches[slot].get()?.page(position),
            Children::Pages(pages) => pages[slot].get(),
        }
    }

    /// Applies `change` to the page of `position` and marks its path. Returns whether the page was unmarked.
    pub(crate) fn change_page(&self, position: Position, change: impl FnOnce(&Page)) -> bool {
        let slot = position.slot(self.level);
        match &self.children {
            Children::Branches(branches) => {
                let child = branches[slot].get_or_init(|| Box::new(Self::new(self.level - 1)));
                let was_unmarked = child.change_page(position, change);
                // Even above a path that was marked already: its writer may not have got this far, and a
                // settle must find this change as soon as the call returns.
                self.marks.mark(slot);
                was_unmarked
            }
            Children::Pages(pages) => {
                change(pages[slot].get_or_init(Box::default));
                self.marks.mark(slot)
            }
        }
    }

    /// The caller must refresh the children in these slots, and then rehash this branch.
    pub(crate) fn take_marks(&self) -> impl Iterator<Item = usize> + use<> {
        self.marks.take()
    }

    /// Hashes everything that is marked beneath this branch, and then the branch.
    pub(crate) fn refresh(&self, keys: &Keys, settles: u64) {
        let marked = self.take_marks();
        match &self.children {
            Children::Branches(branches) => {
                marked.filter_map(|slot| branches[slot].get()).for_each(|child| child.refresh(keys, settles));
            }
            Children::Pages(pages) => {
                marked.filter_map(|slot| pages[slot].get()).for_each(|page| page.refresh(keys, settles));
            }
        }
        self.rehash(keys);
    }

    pub(crate) fn rehash(&self, keys: &Keys) {
        self.digest.store(keys.hash_node(self.level, |slot| match &self.children {
            Children::Branches(branches) => branches[slot].get().map_or(Hash::EMPTY, Self::digest),
            Children::Pages(pages) => pages[slot].get().map_or(Hash::EMPTY, Page::newest_digest),
        }));
    }
}
