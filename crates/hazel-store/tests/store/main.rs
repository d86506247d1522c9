//! The store through its public interface, one request at a time.

mod aged;
mod ahead;
mod format_1;
mod inline;
mod label;
mod listing;
mod migration;
mod rig;
mod salvage;
mod space;
mod table;

use std::collections::BTreeMap;

use hazel_core::Protection::{self, Freshness, Integrity};
use hazel_core::{IoError, Layout, MAX_SECTORS, SealedDevice, WriterId};
use hazel_store::{DiskMismatch, OpenError};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use rig::Read::{Refused, Value};
use rig::{Rig, spans};

const UNLIMITED: u64 = u64::MAX;

fn one_volume(layout: Layout) -> Rig {
    Rig::new(layout, UNLIMITED, &[(MAX_SECTORS, Freshness)])
}

/// Opens the disk, expecting a refusal that changes neither it nor the anchor.
fn refusal(rig: &Rig) -> DiskMismatch {
    let snapshot = || (rig.media.blocks.borrow().clone(), rig.media.anchor.borrow().clone());
    let before = snapshot();
    let Err(OpenError::Refused(refusal)) = rig::open(&rig.media) else { panic!("the disk was not refused") };
    assert!(snapshot() == before, "a refused disk was modified");
    refusal
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 32, rng_seed: RngSeed::Fixed(1), failure_persistence: None, max_shrink_iters: 200, ..ProptestConfig::default()
    })]

    #[test]
    fn many_volumes_match_a_model_across_kills_and_restarts(
        steps in prop::collection::vec((0..20u8, 0..3usize, 0..600u64, 1..=32u64), 100..250),
        layout in prop::sample::select(&Layout::ALL),
    ) {
        let (_, page) = spans(layout);
        let mut rig = Rig::new(layout, UNLIMITED, &[Freshness, Integrity, Protection::None].map(|level| (2 * page, level)));
        let mut model = BTreeMap::new();
        for (value, (kind, volume, first, count)) in (1..).zip(steps) {
            let first = page - 300 + first;
            match kind {
                0 => rig.reopen(),
                1 => {
                    rig.restart();
                    rig.audit();
                }
                2 => drop(rig.run(rig.volume(volume).flush()).unwrap()),
                3..6 => {
                    let sectors = first..first + count * count / 2 + 1;
                    rig.run(rig.volume(volume).deallocate(sectors.clone())).unwrap();
                    model.retain(|(of, sector), _| *of != volume || !sectors.contains(sector));
                }
                6..14 => {
                    rig.write(volume, first..first + count, value).unwrap();
                    model.extend((first..first + count).map(|sector| ((volume, sector), value)));
                }
                _ => {}
            }
            let expected = (first..first + 32).map(|sector| Value(model.get(&(volume, sector)).copied().unwrap_or(0)));
            prop_assert_eq!(rig.read(volume, first..first + 32), expected.collect::<Vec<_>>());
        }
    }
}

#[test]
fn a_rolled_back_disk_is_refused_after_a_checkpoint_or_a_flush() {
    for layout in Layout::ALL {
        let mut rig = one_volume(layout);
        rig.write(0, 0..1, 1).unwrap();
        rig.restart();
        rig.write(0, 1..2, 1).unwrap();
        rig.run(rig.volume(0).flush()).unwrap();
        let old = rig.media.blocks.borrow().clone();
        rig.write(0, 0..1, 2).unwrap();
        rig.run(rig.volume(0).flush()).unwrap();
        let new = rig.media.blocks.replace(old.clone());
        assert!(matches!(refusal(&rig), DiskMismatch::JournalShort { end, anchored } if anchored == end + 1));

        rig.media.blocks.replace(new);
        rig.reopen();
        assert_eq!(rig.read(0, 0..1), [Value(2)]);
        rig.media.blocks.replace(old);
        assert_eq!(refusal(&rig), DiskMismatch::WrongRoot);
    }
}

#[test]
fn blank_foreign_and_truncated_disks_are_refused_by_name() {
    for layout in Layout::ALL {
        let rig = one_volume(layout);
        rig.write(0, 0..1, 1).unwrap();
        let own = rig.media.blocks.take();
        assert_eq!(refusal(&rig), DiskMismatch::Blank);
        rig.media.blocks.replace(one_volume(layout).media.blocks.take());
        assert!(matches!(refusal(&rig), DiskMismatch::Foreign { .. }));
        rig.media.blocks.replace(own);
        rig.media.length.set(600);
        assert!(matches!(refusal(&rig), DiskMismatch::Truncated { .. }));
    }
}

#[test]
fn a_damaged_set_sector_loses_only_its_set_and_heals_when_rewritten() {
    for layout in Layout::ALL {
        let (set, _) = spans(layout);
        let mut rig = one_volume(layout);
        rig.write(0, set - 2..set, 1).unwrap();
        rig.restart();
        rig.flip(&rig.live(b"HazelSet"));
        rig.write(0, set - 1..set + 1, 2).unwrap();
        for _ in 0..2 {
            assert_eq!(rig.read(0, set - 3..set + 2), [Refused, Refused, Value(2), Value(2), Value(0)]);
            rig.restart();
        }
        rig.run(rig.volume(0).deallocate(set - 3..set - 2)).unwrap();
        rig.write(0, set - 2..set - 1, 3).unwrap();
        assert_eq!(rig.read(0, set - 3..set - 1), [Value(0), Value(3)]);
    }
}

#[test]
fn a_leaf_page_survives_one_bad_mirror_and_loses_only_its_sets_with_two() {
    for layout in Layout::ALL {
        let (_, page) = spans(layout);
        let mut rig = one_volume(layout);
        rig.write(0, 0..3, 1).unwrap();
        rig.restart();
        let mirrors = rig.live(b"HazelLef");
        rig.write(0, page..page + 1, 2).unwrap();
        rig.restart();

        rig.flip(&mirrors);
        rig.reopen();
        assert_eq!(rig.read(0, page - 1..page + 1), [Refused, Value(2)]);
        assert_eq!(rig.read(0, 0..1), [Refused]);
        rig.write(0, 2 * page..2 * page + 3, 3).unwrap();
        rig.restart();

        rig.flip(&mirrors[1..]);
        rig.reopen();
        assert_eq!(rig.read(0, 0..3), [Value(1); 3], "damage that passes must cost nothing");
    }
}

#[test]
fn a_page_that_is_damaged_on_one_side_of_a_crash_never_reads_as_zeroes() {
    for layout in Layout::ALL {
        for damaged_before in [true, false] {
            let mut rig = one_volume(layout);
            rig.write(0, 0..3, 1).unwrap();
            rig.restart();
            let mirrors = rig.live(b"HazelLef");
            if damaged_before {
                rig.flip(&mirrors);
                rig.reopen();
            }
            rig.write(0, 1..2, 2).unwrap();
            rig.run(rig.volume(0).deallocate(2..3)).unwrap();
            rig.flip(&mirrors);
            rig.reopen();
            assert_eq!(
                rig.read(0, 0..3),
                [if damaged_before { Value(1) } else { Refused }, Value(2), Value(0)]
            );
        }
    }
}

#[test]
fn an_outage_of_any_length_during_a_checkpoint_loses_nothing() {
    for layout in Layout::ALL {
        for failed_reads in 1..20 {
            let mut rig = one_volume(layout);
            rig.write(0, 0..2, 1).unwrap();
            rig.restart();
            rig.write(0, 1..2, 2).unwrap();
            rig.media.outage.set(failed_reads);
            let closed = futures_lite::future::block_on(rig.store.close());
            assert_eq!(closed.is_ok(), failed_reads < 9, "{failed_reads}");
            rig.media.outage.set(0);
            rig.reopen();
            assert_eq!(rig.read(0, 0..2), [Value(1), Value(2)]);
        }
    }
}

#[test]
fn a_failed_write_changes_nothing() {
    for layout in Layout::ALL {
        let mut rig = one_volume(layout);
        rig.write(0, 0..2, 1).unwrap();
        rig.media.full.set(true);
        assert_eq!(rig.write(0, 0..3, 2), Err(IoError::NoSpace));
        rig.media.full.set(false);
        rig.run(rig.volume(0).flush()).unwrap();
        for _ in 0..2 {
            assert_eq!(rig.read(0, 0..3), [Value(1), Value(1), Value(0)]);
            rig.reopen();
        }
    }
}

#[test]
fn the_largest_volume_costs_only_what_was_touched() {
    for layout in Layout::ALL {
        let mut rig = one_volume(layout);
        for (value, at) in (1..).zip([0, MAX_SECTORS / 2, MAX_SECTORS - 1]) {
            rig.write(0, at..at + 1, value).unwrap();
        }
        assert_eq!(rig.write(0, MAX_SECTORS..MAX_SECTORS + 1, 9), Err(IoError::OutOfRange));
        rig.media.blocks_read.take();
        rig.restart();
        let (read, length) = (rig.media.blocks_read.get(), rig.media.length.get());
        // The journal's 32 blocks are read more than once.
        assert!(read < 128 && length < 2000, "{read} blocks were read, and the file has {length}");
        assert_eq!(rig.read(0, MAX_SECTORS - 1..MAX_SECTORS), [Value(3)]);
        rig.run(rig.volume(0).deallocate(0..MAX_SECTORS)).unwrap();
        rig.reopen();
        assert_eq!(rig.read(0, MAX_SECTORS - 1..MAX_SECTORS), [Value(0)]);
    }
}

#[test]
fn the_writer_and_the_mark_outlive_a_crash_and_a_checkpoint() {
    for layout in Layout::ALL {
        let (mut rig, writer) = (one_volume(layout), WriterId::random());
        rig.run(rig.volume(0).claim(writer)).unwrap();
        let claimed = rig.volume(0).history().1;
        rig.write(0, 0..1, 1).unwrap();
        let mark = rig.run(rig.volume(0).flush()).unwrap();
        assert!(mark > claimed);
        for _ in 0..2 {
            rig.reopen();
            assert_eq!(rig.volume(0).history(), (Some(writer), mark));
        }
    }
}
