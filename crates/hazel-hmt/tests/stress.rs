//! Writers, readers, settlers and hashers on real threads.

#[path = "support/reference.rs"]
mod reference;

use std::sync::Barrier;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::{array, thread};

use futures_lite::future::{block_on, poll_once};
use hazel_hmt::{Hash, PAGE_LEAVES, Tree};
use reference::{KEY, Reference};

const WRITERS: u64 = 4;

/// Equal halves give away a value that is mixed from two writes.
fn value(number: u64) -> Hash {
    Hash::from_bytes(array::from_fn(|index| number.to_le_bytes()[index % 8]))
}

/// Writers have a position each in the same groups, and race to allocate them.
fn position(writer: u64, index: u64) -> u64 {
    index * index * 3 * PAGE_LEAVES + writer
}

#[test]
fn racing_threads_tear_nothing_and_lose_nothing() {
    const ROUNDS: u64 = 12;
    const POSITIONS: u64 = 600;
    for hashers in [0, 1, 3] {
        let (tree, done) = (&Tree::new(&KEY, hashers).unwrap(), AtomicBool::new(false));
        let write = |writer| {
            for round in 1..=ROUNDS {
                (0..POSITIONS).for_each(|index| tree.set_leaf(position(writer, index), value(round)));
            }
        };
        thread::scope(|scope| {
            let writers: Vec<_> = (0..WRITERS).map(|writer| scope.spawn(move || write(writer))).collect();
            scope.spawn(|| {
                for index in (0..POSITIONS).cycle().take_while(|_| !done.load(Relaxed)) {
                    let leaf = tree.leaf(position(0, index)).to_bytes();
                    assert_eq!(leaf[..8], leaf[8..]);
                }
            });
            while !writers.iter().all(|writer| writer.is_finished()) {
                block_on(tree.settle());
            }
            done.store(true, Relaxed);
        });

        let mut reference = Reference::default();
        for writer in 0..WRITERS {
            (0..POSITIONS).for_each(|index| reference.set_leaf(position(writer, index), value(ROUNDS)));
        }
        assert_eq!(block_on(tree.settle()), reference.root());
    }
}

#[test]
fn each_settle_covers_its_callers_writes_while_others_write() {
    for hashers in [0, 1, 3] {
        let (tree, start) = (&Tree::new(&KEY, hashers).unwrap(), &Barrier::new(4));
        thread::scope(|scope| {
            for page in [0, 1, 16, 1 << 39] {
                scope.spawn(move || {
                    let mut leaves = [Hash::EMPTY; 256];
                    start.wait();
                    for slot in 0..=u8::MAX {
                        leaves[usize::from(slot)] = value(u64::from(slot) + 1);
                        tree.set_leaf(page * PAGE_LEAVES + u64::from(slot), leaves[usize::from(slot)]);
                        block_on(tree.settle());
                        assert_eq!(tree.page_digest(page), tree.digest_of(&leaves));
                    }
                });
            }
        });
    }
}

#[test]
fn abandoned_settles_do_not_disturb_later_ones() {
    let tree = Tree::new(&KEY, 2).unwrap();
    let mut reference = Reference::default();
    for index in 1..500 {
        tree.set_leaf(position(0, index), value(index));
        reference.set_leaf(position(0, index), value(index));
        block_on(poll_once(tree.settle()));
    }
    assert_eq!(block_on(tree.settle()), reference.root());
}
