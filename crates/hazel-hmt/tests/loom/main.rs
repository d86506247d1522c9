//! Runs the tree's own source under `loom`, which tries the interleavings and stale loads that the memory
//! model allows. Only `sync` and `dimensions` are replaced. `LOOM_MAX_PREEMPTIONS` sets the search's depth.

#![expect(dead_code, unreachable_pub, reason = "the library's modules are private here, and partly used")]

#[path = "../../src/branch.rs"]
mod branch;
#[path = "../../src/cell.rs"]
mod cell;
mod dimensions;
#[path = "../../src/hash.rs"]
mod hash;
#[path = "../../src/hashers.rs"]
mod hashers;
#[path = "../../src/page.rs"]
mod page;
#[path = "../../src/pass.rs"]
mod pass;
#[path = "../../src/position.rs"]
mod position;
mod sync;
#[path = "../../src/tree.rs"]
mod tree;

use std::sync::{Arc, OnceLock};

use hash::Hash;
use loom::future::block_on;
use loom::thread::{self, JoinHandle};
use position::PAGE_LEAVES;
use tree::Tree;

const OLD: Hash = Hash::from_bytes([1; 16]);
const NEW: Hash = Hash::from_bytes([2; 16]);

/// The first position under the root's second child.
const FAR: u64 = 2 * PAGE_LEAVES;

fn explore(preemptions: usize, model: impl Fn() + Send + Sync + 'static) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound.get_or_insert(preemptions);
    builder.check(model);
}

fn tree_with(hashers: usize, leaves: &[(u64, Hash)]) -> Arc<Tree> {
    let tree = Tree::new(&[7; 32], hashers).expect("a model thread always starts");
    leaves.iter().for_each(|&(position, hash)| tree.set_leaf(position, hash));
    Arc::new(tree)
}

/// The root that one thread alone computes.
fn root_of(leaves: &'static [(u64, Hash)]) -> Hash {
    let root = Arc::new(OnceLock::new());
    let result = Arc::clone(&root);
    loom::model(move || {
        result.get_or_init(|| block_on(tree_with(0, leaves).settle()));
    });
    *root.get().expect("the model ran")
}

fn spawn<T: 'static>(tree: &Arc<Tree>, job: impl FnOnce(&Tree) -> T + 'static) -> JoinHandle<T> {
    let tree = Arc::clone(tree);
    thread::spawn(move || job(&tree))
}

#[test]
fn a_leaf_is_never_torn() {
    explore(4, || {
        let tree = tree_with(0, &[(0, OLD)]);
        let writer = spawn(&tree, |tree| tree.set_leaf(0, NEW));
        let reader = spawn(&tree, |tree| tree.leaf(0));
        assert!([OLD, NEW].contains(&reader.join().unwrap()));
        writer.join().unwrap();
        assert_eq!(tree.leaf(0), NEW);
    });
}

#[test]
fn a_neighbours_write_does_not_hide_a_tear() {
    explore(2, || {
        let tree = tree_with(0, &[(0, OLD)]);
        let writer = spawn(&tree, |tree| tree.set_leaf(0, NEW));
        tree.set_leaf(1, NEW);
        assert!([OLD, NEW].contains(&tree.leaf(0)));
        writer.join().unwrap();
    });
}

#[test]
fn a_page_digest_is_never_torn() {
    explore(3, || {
        let tree = tree_with(0, &[]);
        tree.graft(0, OLD);
        block_on(tree.settle());
        tree.graft(0, NEW);
        let reader = spawn(&tree, |tree| tree.page_digest(0));
        block_on(tree.settle());
        assert!([OLD, NEW].contains(&reader.join().unwrap()));
    });
}

#[test]
fn a_write_that_races_a_pass_reaches_the_next_root() {
    let expected = root_of(&[(0, OLD), (1, NEW)]);
    explore(3, move || {
        let tree = tree_with(0, &[(0, OLD)]);
        let writer = spawn(&tree, |tree| tree.set_leaf(1, NEW));
        block_on(tree.settle());
        writer.join().unwrap();
        assert_eq!(block_on(tree.settle()), expected);
    });
}

#[test]
fn a_settle_finds_its_write_on_a_path_that_another_has_half_marked() {
    explore(3, || {
        let tree = tree_with(0, &[]);
        let neighbour = spawn(&tree, |tree| tree.set_leaf(1, OLD));
        tree.set_leaf(0, NEW);
        block_on(tree.settle());
        assert_ne!(tree.page_digest(0), Hash::EMPTY);
        neighbour.join().unwrap();
    });
}

#[test]
fn a_graft_dropped_during_a_pass_stays_dropped() {
    let expected = root_of(&[(0, NEW)]);
    explore(3, move || {
        let tree = tree_with(0, &[]);
        tree.graft(0, OLD);
        let loader = spawn(&tree, |tree| tree.set_leaf(0, NEW));
        block_on(tree.settle());
        loader.join().unwrap();
        assert_eq!(block_on(tree.settle()), expected);
    });
}

#[test]
fn two_hashers_share_a_pass_and_hash_each_node_once() {
    const LEAVES: &[(u64, Hash)] = &[(0, OLD), (FAR, NEW)];
    let expected = root_of(LEAVES);
    explore(2, move || {
        let tree = tree_with(2, LEAVES);
        assert_eq!(block_on(tree.settle()), expected);
        assert_eq!(tree.nodes_hashed(), 2 * 3 + 1);
    });
}

#[test]
fn a_settle_is_not_served_by_a_pass_that_began_before_it() {
    const LEAVES: &[(u64, Hash)] = &[(0, OLD), (PAGE_LEAVES, OLD), (FAR, OLD), (0, NEW)];
    let expected = root_of(LEAVES);
    explore(2, move || {
        // The third page wakes the hasher, which then races the fourth write.
        let tree = tree_with(1, LEAVES);
        assert_eq!(block_on(tree.settle()), expected);
    });
}

#[test]
fn concurrent_settles_are_all_served() {
    let expected = root_of(&[(0, NEW)]);
    for hashers in [0, 1] {
        explore(2, move || {
            let tree = tree_with(hashers, &[(0, NEW)]);
            let other = spawn(&tree, |tree| block_on(tree.settle()));
            assert_eq!(block_on(tree.settle()), expected);
            assert_eq!(other.join().unwrap(), expected);
        });
    }
}
