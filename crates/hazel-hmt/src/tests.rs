//! How much hashing is done, and when. What comes out is tested through the public interface, in `tests/`.

use std::thread;
use std::time::{Duration, Instant};

use futures_lite::future::block_on;

use crate::dimensions::{PAGES_PER_WAKE, ROOT_LEVEL};
use crate::{Hash, PAGE_LEAVES, Tree};

const LEAF: Hash = Hash::from_bytes([1; 16]);
const PATH: usize = ROOT_LEVEL as usize;

fn nodes_hashed_for(hashers: usize, positions: impl Iterator<Item = u64>) -> usize {
    let tree = Tree::new(&[7; 32], hashers).unwrap();
    positions.for_each(|position| tree.set_leaf(position, LEAF));
    block_on(tree.settle());
    tree.nodes_hashed()
}

#[test]
fn a_batch_under_one_parent_hashes_it_once() {
    for hashers in [0, 1, 4] {
        assert_eq!(nodes_hashed_for(hashers, (0..16).cycle().take(1000)), PATH);
        assert_eq!(nodes_hashed_for(hashers, 0..PAGE_LEAVES), 16 + (PATH - 1));
    }
}

#[test]
fn hashers_that_share_a_pass_hash_common_ancestors_once() {
    for hashers in [0, 1, 4] {
        // 128 separate paths up to level 4, under 8 nodes of level 5 and one path from level 6.
        assert_eq!(nodes_hashed_for(hashers, (0..128).map(|path| path << 16)), 128 * 4 + 8 + (PATH - 5));
    }
}

#[test]
fn unchanged_paths_are_not_hashed_again() {
    let tree = Tree::new(&[7; 32], 0).unwrap();
    (0..1000).for_each(|position| tree.set_leaf(position * 100, LEAF));
    block_on(tree.settle());
    let before = tree.nodes_hashed();
    tree.set_leaf(1, LEAF);
    block_on(tree.settle());
    assert_eq!(tree.nodes_hashed() - before, PATH);
}

#[test]
fn a_full_batch_is_hashed_unasked_and_shows_only_after_a_settle() {
    let tree = Tree::new(&[7; 32], 1).unwrap();
    tree.set_leaf(1, LEAF);
    block_on(tree.settle());
    let settled = tree.page_digest(0);

    (0..PAGES_PER_WAKE as u64).for_each(|page| tree.set_leaf(page * PAGE_LEAVES, LEAF));
    let deadline = Instant::now() + Duration::from_secs(120);
    while tree.nodes_hashed() < 2 * PAGES_PER_WAKE {
        assert!(Instant::now() < deadline, "no hasher woke");
        thread::sleep(Duration::from_millis(1));
    }
    assert_eq!((tree.page_digest(0), tree.page_digest(1)), (settled, Hash::EMPTY));

    block_on(tree.settle());
    assert_ne!(tree.page_digest(0), settled);
    assert_ne!(tree.page_digest(1), Hash::EMPTY);
}
