//! The bottom of the tree: a page, its groups and their leaves.

use std::sync::atomic::Ordering::Relaxed;

use crate::cell::{HashCell, Marks, Sequence};
use crate::hash::{Hash, Keys};
use crate::position::{FAN_OUT, GROUP_LEVEL, PAGE_LEVEL, Position};
use crate::sync::{AtomicBool, AtomicU64, OnceBox};

/// Sibling leaves and the node above them: 17 bytes a leaf.
#[derive(Default)]
struct Group {
    leaves: [HashCell; FAN_OUT],
    digest: HashCell,
}

#[derive(Default)]
pub(crate) struct Page {
    groups: [OnceBox<Group>; FAN_OUT],
    marks: Marks,
    /// Guards the leaves. Hashers never write through it, so they cannot hold up a reader.
    leaf_writes: Sequence,
    grafted: AtomicBool,
    graft: HashCell,
    digest: Digest,
}

impl Page {
    pub(crate) fn leaf(&self, position: Position) -> Hash {
        self.groups[position.slot(PAGE_LEVEL)].get().map_or(Hash::EMPTY, |group| {
            self.leaf_writes.read(|| group.leaves[position.slot(GROUP_LEVEL)].load())
        })
    }

    pub(crate) fn set_leaf(&self, position: Position, hash: Hash) {
        self.grafted.store(false, Relaxed);
        let slot = position.slot(PAGE_LEVEL);
        if hash == Hash::EMPTY && self.groups[slot].get().is_none() {
            return;
        }
        let group = self.groups[slot].get_or_init(Box::default);
        self.leaf_writes.write(|| group.leaves[position.slot(GROUP_LEVEL)].store(hash));
        self.marks.mark(slot);
    }

    pub(crate) fn graft(&self, digest: Hash) {
        self.graft.store(digest);
        self.grafted.store(true, Relaxed);
    }

    /// Brings the digest up to date, in a pass that began after `settles` settles.
    ///
    /// This never waits for a writer. If it catches one halfway, that writer has yet to mark its path, so
    /// the page will be hashed again.
    pub(crate) fn refresh(&self, keys: &Keys, settles: u64) {
        for group in self.marks.take().filter_map(|slot| self.groups[slot].get()) {
            group.digest.store(keys.hash_node(GROUP_LEVEL, |slot| group.leaves[slot].load()));
        }
        let digest = if self.grafted.load(Relaxed) {
            self.graft.load()
        } else {
            keys.hash_node(PAGE_LEVEL, |slot| {
                self.groups[slot].get().map_or(Hash::EMPTY, |group| group.digest.load())
            })
        };
        self.digest.replace(digest, settles);
    }

    /// For the hasher of this page's parent, which no other hasher races.
    pub(crate) fn newest_digest(&self) -> Hash {
        self.digest.newest.load()
    }

    /// The digest as the last of `settles` settles left it.
    pub(crate) fn settled_digest(&self, settles: u64) -> Hash {
        self.digest.settled(settles)
    }
}

/// A page's digest. The first pass to replace it after a settle keeps the old value, so that the passes
/// between two settles, whose timing is chance, do not show.
#[derive(Default)]
struct Digest {
    writes: Sequence,
    newest: HashCell,
    kept: HashCell,
    /// The number of the settle that `kept` belongs to.
    kept_for: AtomicU64,
}

impl Digest {
    fn replace(&self, digest: Hash, settles: u64) {
        self.writes.write(|| {
            if self.kept_for.load(Relaxed) < settles {
                self.kept.store(self.newest.load());
                self.kept_for.store(settles, Relaxed);
            }
            self.newest.store(digest);
        });
    }

    fn settled(&self, settles: u64) -> Hash {
        self.writes.read(|| {
            if self.kept_for.load(Relaxed) < settles { self.newest.load() } else { self.kept.load() }
        })
    }
}
