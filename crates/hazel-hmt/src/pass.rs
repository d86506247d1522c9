//! One sweep of the marked paths, divided among hashers without locks.
//!
//! The marked part of the tree is cut at one level into disjoint subtrees and the *crown* above them.
//! Hashers claim subtrees from a counter, and whichever finishes the last one hashes the crown. So every
//! node has one hasher, and is hashed once, after all of its children.

use std::sync::atomic::Ordering::{AcqRel, Relaxed};

use crate::branch::Branch;
use crate::dimensions::{ROOT_LEVEL, SUBTREES_PER_HASHER};
use crate::hash::{Hash, Keys};
use crate::position::{PAGE_LEVEL, Position};
use crate::sync::AtomicUsize;

/// Names a branch, which a pass cannot borrow because it is handed between threads.
#[derive(Clone, Copy)]
struct Address {
    level: u8,
    first: Position,
}

impl Address {
    const ROOT: Self = Self { level: ROOT_LEVEL, first: Position::FIRST };

    fn resolve(self, root: &Branch) -> &Branch {
        root.descend(self.level, self.first).expect("a branch is allocated before it is marked")
    }

    fn take_marked_children(self, root: &Branch) -> impl Iterator<Item = Self> + use<> {
        let Self { level, first } = self;
        let child = move |slot| Self { level: level - 1, first: first.first_in_child(level, slot) };
        self.resolve(root).take_marks().map(child)
    }
}

pub(crate) struct Pass {
    /// Parents come before their children.
    crown: Vec<Address>,
    /// Never empty, so that some hasher is always the last to finish.
    subtrees: Vec<Address>,
    claimed: AtomicUsize,
    finished: AtomicUsize,
    /// How many settles came before this pass.
    settles: u64,
}

impl Pass {
    /// Takes marks from the root down until there are enough subtrees for `hashers`. The previous pass must
    /// have ended.
    pub(crate) fn plan(root: &Branch, hashers: usize, settles: u64) -> Self {
        let enough = if hashers > 1 { hashers * SUBTREES_PER_HASHER } else { 1 };
        let mut crown = Vec::new();
        let mut subtrees = vec![Address::ROOT];
        while subtrees.len() < enough && subtrees[0].level > PAGE_LEVEL + 1 {
            let children: Vec<_> = subtrees.iter().flat_map(|top| top.take_marked_children(root)).collect();
            if children.is_empty() {
                break;
            }
            crown.append(&mut subtrees);
            subtrees = children;
        }
        Self { crown, subtrees, claimed: AtomicUsize::new(0), finished: AtomicUsize::new(0), settles }
    }

    pub(crate) fn unclaimed(&self) -> usize {
        self.subtrees.len().saturating_sub(self.claimed.load(Relaxed))
    }

    /// Hashes subtrees until none is unclaimed. The one caller that ends the pass gets the root.
    pub(crate) fn work(&self, root: &Branch, keys: &Keys) -> Option<Hash> {
        loop {
            let subtree = self.subtrees.get(self.claimed.fetch_add(1, Relaxed))?;
            subtree.resolve(root).refresh(keys, self.settles);
            // Hands this subtree's digest on to the hasher of the crown.
            if self.finished.fetch_add(1, AcqRel) + 1 == self.subtrees.len() {
                self.crown.iter().rev().for_each(|branch| branch.resolve(root).rehash(keys));
                return Some(root.digest());
            }
        }
    }
}
