//! The Hazel Merkle Tree: keyed BLAKE3, 16-byte hashes, fan-out 16, sparse and in memory.
//!
//! A writer stores a leaf and marks its path. Hasher threads later carry all marked paths to the root in
//! one *pass*, which hashes each changed node once, however many leaves changed beneath it. Leaves are read
//! and written throughout. No node has a lock: one mutex starts and ends passes and lets idle hashers
//! sleep, and nothing is hashed under it.
//!
//! # Format
//!
//! Level 0 holds the leaves, level 2 the pages and level 12 the root. Each level has its own key, the keyed
//! BLAKE3 hash of the level's number (one byte) under the tree's secret. A leaf is the first 16 bytes of
//! the keyed hash of its data, and a node the same of its 16 children in order. A node whose children are
//! all [`Hash::EMPTY`] is itself empty, so the root depends on the leaves and not on their history.
//!
//! ```
//! use futures_lite::future::block_on;
//! use hazel_hmt::{Hash, Tree};
//!
//! let tree = Tree::new(&[7; 32], 2)?;
//! tree.set_leaf(1000, tree.hash_block(&[1; 4096]));
//! assert_ne!(block_on(tree.settle()), Hash::EMPTY);
//!
//! tree.set_leaf(1000, Hash::EMPTY);
//! assert_eq!(block_on(tree.settle()), Hash::EMPTY);
//! # Ok::<(), std::io::Error>(())
//! ```

#![forbid(unsafe_code)]

// The models in `tests/loom` compile these same files against their own `dimensions` and `sync`.
mod branch;
mod cell;
mod dimensions;
mod hash;
mod hashers;
mod page;
mod pass;
mod position;
mod sync;
#[cfg(test)]
mod tests;
mod tree;

pub use hash::Hash;
pub use position::{LEAF_POSITIONS, PAGE_LEAVES};
pub use tree::Tree;
