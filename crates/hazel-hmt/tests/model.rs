//! The tree beside a naive reference.

#[path = "support/reference.rs"]
mod reference;

use std::array;
use std::collections::BTreeMap;

use futures_lite::future::{block_on, poll_once};
use hazel_hmt::{Hash, LEAF_POSITIONS, PAGE_LEAVES, Tree};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use reference::{KEY, Reference, keyed};

const LEAF: Hash = Hash::from_bytes([1; 16]);

#[derive(Clone, Debug)]
enum Step {
    Set(u64, Hash),
    Graft(u64, Hash),
    Settle,
}

/// Mostly positions that share groups, pages and branches with each other.
fn position() -> impl Strategy<Value = u64> {
    prop_oneof![
        0..4u64,
        0..3 * PAGE_LEAVES,
        (0..3u64, 0..47u32).prop_map(|(digit, shift)| digit << shift),
        LEAF_POSITIONS - 3..LEAF_POSITIONS,
        0..LEAF_POSITIONS,
    ]
}

fn hash() -> impl Strategy<Value = Hash> {
    prop_oneof![1 => Just(Hash::EMPTY), 3 => any::<[u8; 16]>().prop_map(Hash::from_bytes)]
}

fn step() -> impl Strategy<Value = Step> {
    prop_oneof![
        24 => (position(), hash()).prop_map(|(position, hash)| Step::Set(position, hash)),
        4 => (position(), hash()).prop_map(|(position, hash)| Step::Graft(position / PAGE_LEAVES, hash)),
        1 => Just(Step::Settle),
    ]
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 64,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn any_history_matches_the_reference(hashers in 0..4usize, steps in prop::collection::vec(step(), 0..200)) {
        let tree = Tree::new(&KEY, hashers).unwrap();
        let mut reference = Reference::default();
        let mut settled_pages = BTreeMap::new();
        for step in steps.into_iter().chain([Step::Settle]) {
            match step {
                Step::Set(position, hash) => {
                    tree.set_leaf(position, hash);
                    reference.set_leaf(position, hash);
                    prop_assert_eq!(tree.leaf(position), hash);
                    let page = position / PAGE_LEAVES;
                    prop_assert_eq!(tree.page_digest(page), *settled_pages.get(&page).unwrap_or(&Hash::EMPTY));
                }
                Step::Graft(page, digest) => {
                    tree.graft(page, digest);
                    reference.grafts.insert(page, digest);
                }
                Step::Settle => {
                    prop_assert_eq!(block_on(tree.settle()), reference.root());
                    settled_pages = reference.pages();
                    for (&page, &digest) in &settled_pages {
                        prop_assert_eq!(tree.page_digest(page), digest);
                    }
                }
            }
        }
        for (&position, &hash) in &reference.leaves {
            prop_assert_eq!(tree.leaf(position), hash);
        }
    }

    #[test]
    fn grafting_loading_and_clearing_a_page(leaves in prop::collection::btree_map(0..PAGE_LEAVES, hash(), 1..99)) {
        let tree = Tree::new(&KEY, 0).unwrap();
        let digest = tree.digest_of(&array::from_fn(|slot| *leaves.get(&(slot as u64)).unwrap_or(&Hash::EMPTY)));
        tree.graft(5, digest);
        let root = block_on(tree.settle());

        leaves.iter().for_each(|(slot, &hash)| tree.set_leaf(5 * PAGE_LEAVES + slot, hash));
        prop_assert_eq!(block_on(tree.settle()), root);
        prop_assert_eq!(tree.page_digest(5), digest);

        leaves.keys().for_each(|slot| tree.set_leaf(5 * PAGE_LEAVES + slot, Hash::EMPTY));
        prop_assert_eq!(block_on(tree.settle()), Hash::EMPTY);
        prop_assert_eq!(tree.page_digest(5), Hash::EMPTY);
    }
}

#[test]
fn leaves_are_keyed_and_cannot_pass_for_nodes() {
    let tree = Tree::new(&KEY, 0).unwrap();
    assert_eq!(tree.hash_block(&[3; 4096]), keyed(0, &[3; 4096]));
    assert_ne!(tree.hash_block(&[0; 4096]), Hash::EMPTY);
    assert_ne!(tree.hash_bytes(b"set"), Tree::new(&[0; 32], 0).unwrap().hash_bytes(b"set"));

    let group = tree.hash_bytes(&[1; 256]);
    let page = tree.hash_bytes([group.to_bytes(); 16].as_flattened());
    assert_ne!(tree.digest_of(&[LEAF; 256]), page);
}

#[test]
fn without_hashers_the_first_poll_settles() {
    let tree = Tree::new(&KEY, 0).unwrap();
    let mut reference = Reference::default();
    for page in 0..1000 {
        tree.set_leaf(page * PAGE_LEAVES, LEAF);
        reference.set_leaf(page * PAGE_LEAVES, LEAF);
    }
    assert_eq!(block_on(poll_once(tree.settle())), Some(reference.root()));
}

#[test]
fn reads_beyond_the_tree_do_not_wrap() {
    let tree = Tree::new(&KEY, 0).unwrap();
    tree.set_leaf(0, LEAF);
    block_on(tree.settle());
    assert_eq!(tree.leaf(LEAF_POSITIONS), Hash::EMPTY);
    assert_eq!(tree.page_digest(LEAF_POSITIONS / PAGE_LEAVES), Hash::EMPTY);
    assert_eq!(tree.page_digest(1 << 56), Hash::EMPTY);
}

#[test]
#[should_panic(expected = "the position lies beyond the tree")]
fn a_leaf_beyond_the_tree_is_refused() {
    Tree::new(&KEY, 0).unwrap().set_leaf(LEAF_POSITIONS, LEAF);
}

#[test]
#[should_panic(expected = "the page lies beyond the tree")]
fn a_graft_beyond_the_tree_is_refused() {
    Tree::new(&KEY, 0).unwrap().graft(1 << 56, LEAF);
}
