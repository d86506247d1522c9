//! The tree as its users see it.

use std::sync::Arc;
use std::{fmt, io};

use crate::hash::{Hash, Keys};
use crate::hashers::Hashers;
use crate::page::Page;
use crate::position::{FAN_OUT, GROUP_LEVEL, PAGE_LEVEL, Position};
use crate::sync::thread;

/// A sparse Merkle tree over [`LEAF_POSITIONS`](crate::LEAF_POSITIONS) leaves, shared between threads.
///
/// Memory grows with the positions that were ever set. Dropping the tree frees it, stops and joins the
/// hashers, and wipes the keys.
pub struct Tree {
    hashers: Arc<Hashers>,
    threads: Vec<thread::JoinHandle<()>>,
}

impl Tree {
    /// An empty tree with `hashers` threads, which sleep while they have no work. With none,
    /// [`Tree::settle`] does all the hashing itself, deterministically.
    ///
    /// # Errors
    ///
    /// If a thread cannot be started.
    pub fn new(key: &[u8; 32], hashers: usize) -> io::Result<Self> {
        let mut tree = Self { hashers: Arc::new(Hashers::new(Keys::derive(key), hashers)), threads: vec![] };
        for number in 0..hashers {
            let shared = Arc::clone(&tree.hashers);
            let builder = thread::Builder::new().name(format!("hazel-hasher-{number}"));
            tree.threads.push(builder.spawn(move || shared.work_until_stopped())?);
        }
        Ok(tree)
    }

    /// The leaf value of a block.
    pub fn hash_block(&self, block: &[u8; 4096]) -> Hash {
        self.hash_bytes(block)
    }

    /// The leaf value of data of any length.
    pub fn hash_bytes(&self, data: &[u8]) -> Hash {
        self.hashers.keys.hash_leaf(data)
    }

    /// Sets a leaf, or clears it with [`Hash::EMPTY`], and drops its page's graft. [`Tree::leaf`] sees the
    /// change at once, and the nodes above follow later. A position must have one writer at a time.
    ///
    /// # Panics
    ///
    /// If `position` is not below [`LEAF_POSITIONS`](crate::LEAF_POSITIONS).
    pub fn set_leaf(&self, position: u64, hash: Hash) {
        let position = Position::new(position).expect("the position lies beyond the tree");
        if hash != Hash::EMPTY || self.hashers.root.page(position).is_some() {
            self.change_page(position, |page| page.set_leaf(position, hash));
        }
    }

    /// The value last set at `position`, or [`Hash::EMPTY`]. Never waits for a hasher.
    pub fn leaf(&self, position: u64) -> Hash {
        Position::new(position)
            .and_then(|position| Some(self.hashers.root.page(position)?.leaf(position)))
            .unwrap_or(Hash::EMPTY)
    }

    /// Lets `digest` stand in for a page whose leaves are not loaded, until the first [`Tree::set_leaf`] in
    /// that page. It changes no leaf. A page must have one grafter at a time.
    ///
    /// # Panics
    ///
    /// If the page's positions are not below [`LEAF_POSITIONS`](crate::LEAF_POSITIONS).
    pub fn graft(&self, page: u64, digest: Hash) {
        let position = Position::first_in_page(page).expect("the page lies beyond the tree");
        if digest != Hash::EMPTY || self.hashers.root.page(position).is_some() {
            self.change_page(position, |page| page.graft(digest));
        }
    }

    /// The root, once every change that returned before this call has reached it. Works on any executor.
    ///
    /// A change that runs meanwhile may be included wholly, partly or not at all, so store a root only if
    /// none did. The next settle includes it whole.
    pub async fn settle(&self) -> Hash {
        self.hashers.settle().await
    }

    /// The node above the leaves of `page` as of the last settle, whatever has changed since.
    pub fn page_digest(&self, page: u64) -> Hash {
        Position::first_in_page(page)
            .and_then(|position| self.hashers.root.page(position))
            .map_or(Hash::EMPTY, |page| page.settled_digest(self.hashers.settles()))
    }

    /// What [`Tree::page_digest`] would be for a page of these 256 leaves.
    pub fn digest_of(&self, leaves: &[Hash; FAN_OUT * FAN_OUT]) -> Hash {
        let keys = &self.hashers.keys;
        keys.hash_node(PAGE_LEVEL, |group| keys.hash_node(GROUP_LEVEL, |slot| leaves[group * FAN_OUT + slot]))
    }

    fn change_page(&self, position: Position, change: impl FnOnce(&Page)) {
        if self.hashers.root.change_page(position, change) {
            self.hashers.page_marked();
        }
    }

    #[cfg(test)]
    pub(crate) fn nodes_hashed(&self) -> usize {
        self.hashers.keys.nodes_hashed.load(std::sync::atomic::Ordering::Relaxed)
    }
}

impl fmt::Debug for Tree {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Tree").field("hashers", &self.threads.len()).finish_non_exhaustive()
    }
}

impl Drop for Tree {
    fn drop(&mut self) {
        self.hashers.stop();
        // A waker can own the tree and so drop it on a hasher, which cannot join itself.
        let current = thread::current().id();
        for hasher in self.threads.drain(..).filter(|hasher| hasher.thread().id() != current) {
            // A hasher's panic was reported when it happened; a second one here could abort the process.
            let _ = hasher.join();
        }
    }
}
