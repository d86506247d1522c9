//! What leaves cost. There is one test here, because the heap is counted for the whole process.

#[path = "support/heap.rs"]
mod heap;

use futures_lite::future::block_on;
use hazel_hmt::{Hash, PAGE_LEAVES, Tree};

const LEAF: Hash = Hash::from_bytes([1; 16]);
const PAGES: u16 = 1024;

fn bytes_per_page(fill: impl Fn(&Tree, u64)) -> usize {
    let tree = Tree::new(&[7; 32], 0).expect("no thread is started");
    let before = heap::bytes_in_use();
    (0..PAGES).for_each(|page| fill(&tree, page.into()));
    block_on(tree.settle());
    heap::bytes_in_use().saturating_sub(before) / usize::from(PAGES)
}

fn set(tree: &Tree, page: u64, slots: impl IntoIterator<Item = u64>, hash: Hash) {
    slots.into_iter().for_each(|slot| tree.set_leaf(page * PAGE_LEAVES + slot, hash));
}

#[test]
fn memory_follows_the_leaves_that_are_set() {
    let full = bytes_per_page(|tree, page| set(tree, page, 0..256, LEAF));
    assert!((16 * 256..18 * 256).contains(&full), "{full} bytes for 256 leaves");

    let store_page = bytes_per_page(|tree, page| set(tree, page, (0..192).chain([255]), LEAF));
    assert!(store_page < 20 * 193, "{store_page} bytes for 193 leaves");

    let single = bytes_per_page(|tree, page| set(tree, page, [0], LEAF));
    assert!(single < 512, "{single} bytes for a page with one leaf");

    let isolated = bytes_per_page(|tree, page| set(tree, page << 30, [0], LEAF));
    assert!(isolated < 1792, "{isolated} bytes for a leaf with a path of its own");

    let grafted = bytes_per_page(|tree, page| tree.graft(page, LEAF));
    assert!(grafted < 256, "{grafted} bytes for a graft");

    assert_eq!(bytes_per_page(|tree, page| set(tree, page, 0..256, Hash::EMPTY)), 0);
    println!(
        "bytes a page: {full} full, {store_page} with 193, {single} with 1, {isolated} isolated, {grafted} grafted"
    );
}
