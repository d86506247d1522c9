//! The `inline` layout: each clause of the stamp rule, the refresher, and what reads and writes cost.

use std::ops::Range;
use std::time::Duration;

use futures_lite::future::{block_on, poll_once, yield_now};
use hazel_core::Protection::{Freshness, Integrity};
use hazel_core::{Inspect, IoError, Key, Layout, Query, SECTOR_SIZE, Seal, SealedDevice, Usage};
use hazel_store::{OpenError, Salvage};

use crate::rig::Read::{self, Refused, Value};
use crate::rig::{self, BUDGETS, DEVICE_SECRET, Ram, Rig, seal_of, volume_id};
use crate::{UNLIMITED, one_volume};

const SET: u64 = Layout::Inline.set_sectors() as u64;

/// Sectors 0 and 1 hold the value 1, and nothing is pending or cached.
fn written() -> Rig {
    let mut rig = one_volume(Layout::Inline);
    rig.write(0, 0..2, 1).expect("the disk works");
    rig.restart();
    rig
}

impl Rig {
    fn trim(&self, volume: usize, sectors: Range<u64>) {
        self.run(self.volume(volume).deallocate(sectors)).expect("the disk works");
    }

    /// The block that the last write of one sector went to, and the bytes that it carried.
    fn last_offered(&self) -> (u64, Vec<u8>) {
        self.media.offered.borrow().last().cloned().expect("something was written")
    }

    fn put(&self, (block, bytes): (u64, Vec<u8>)) {
        self.media.blocks.borrow_mut().insert(block, bytes);
    }

    /// Checkpoints, empties the cache, puts an old sector back, and reads.
    fn read_replayed(&mut self, old: (u64, Vec<u8>), sector: u64) -> Read {
        self.restart();
        self.put(old);
        self.read(0, sector..sector + 1)[0]
    }

    fn fast_and_slow(&self) -> (u64, u64) {
        let usage: Usage = self.run(self.volume(0).ask(Query::Usage)).expect("the store runs");
        (usage.fast_reads.get(), usage.slow_reads.get())
    }

    /// Lets the refresher work.
    fn idle(&self) {
        (0..200).for_each(|_| self.run(yield_now()));
    }
}

#[test]
fn data_that_was_written_once_costs_one_read_after_any_number_of_crashes() {
    let mut rig = one_volume(Layout::Inline);
    for round in 0..3 {
        (0..20).for_each(|set| rig.write(0, set * SET + round..set * SET + round + 1, 7).unwrap());
        if round == 0 { rig.restart() } else { rig.reopen() }
    }
    for _ in 0..140 {
        rig.write(0, 20 * SET..20 * SET + 1, 8).unwrap();
        rig.reopen();
    }
    rig.media.blocks_read.take();
    (0..20).for_each(|set| assert_eq!(rig.read(0, set * SET..set * SET + 1), [Value(7)]));
    assert_eq!((rig.media.blocks_read.get(), rig.fast_and_slow()), (20, (20, 0)));
}

#[test]
fn an_overwrite_slows_only_the_older_sectors_of_its_set() {
    let mut rig = written();
    rig.write(0, SET..SET + 1, 2).unwrap();
    for value in [3, 4] {
        (1..4).for_each(|sector| rig.write(0, sector..sector + 1, value).unwrap());
    }
    rig.restart();
    assert_eq!((rig.read(0, 1..4), rig.read(0, SET..SET + 1)), (vec![Value(4); 3], vec![Value(2)]));
    assert_eq!(rig.fast_and_slow(), (2, 0));
    assert_eq!(rig.read(0, 0..1), [Value(1)]);
    assert_eq!(rig.fast_and_slow(), (2, 1));
}

#[test]
fn a_pending_change_comes_before_any_stamp() {
    for (trimmed, expected) in [(false, Refused), (true, Value(0))] {
        let rig = written();
        let old = rig.last_offered();
        if trimmed {
            rig.trim(0, 1..2)
        } else {
            rig.write(0, 1..2, 2).unwrap()
        }
        rig.put(old);
        assert_eq!(rig.read(0, 0..2), [Value(1), expected]);
    }
}

#[test]
fn a_stamp_is_stale_once_it_is_replaced_whether_pending_or_folded() {
    for folded in [false, true] {
        for (trimmed, expected) in [(false, Refused), (true, Value(0))] {
            let mut rig = written();
            rig.write(0, 2..3, 2).unwrap();
            let old = rig.last_offered();
            if folded {
                rig.restart();
            }
            if trimmed {
                rig.trim(0, 2..3)
            } else {
                rig.write(0, 2..3, 3).unwrap()
            }
            assert_eq!(rig.read_replayed(old, 2), expected);
        }
    }
}

#[test]
fn the_stamp_of_a_failed_write_never_counts() {
    for crash in [false, true] {
        let mut rig = written();
        rig.media.full.set(true);
        assert_eq!(rig.write(0, 2..4, 2), Err(IoError::NoSpace));
        rig.media.full.set(false);
        if crash {
            rig.reopen();
        }
        assert_eq!(rig.read_replayed(rig.last_offered(), 3), Value(0));
    }
}

#[test]
fn the_stamp_of_a_write_that_recovery_did_not_find_never_counts() {
    let mut rig = written();
    rig.write(0, 2..3, 2).unwrap();
    let lost = rig.last_offered();
    rig.media.blocks.borrow_mut().remove(&lost.0);
    rig.reopen();
    assert_eq!(rig.read_replayed(lost, 2), Value(0));
}

#[test]
fn the_stamp_of_a_write_whose_record_was_hidden_is_void() {
    let mut rig = written();
    let before = rig.media.blocks.borrow().clone();
    rig.write(0, 2..3, 2).unwrap();
    let hidden = rig.last_offered();
    rig.media.blocks.replace(before);
    rig.reopen();
    rig.write(0, 2..3, 3).unwrap();
    assert_eq!(rig.read_replayed(hidden, 2), Refused);
}

#[test]
fn the_stamps_of_a_history_that_a_restore_gave_up_are_void() {
    for clock in [Duration::from_secs(1_800_000_000), Duration::MAX] {
        let mut rig = written();
        let (disk, anchor) = (rig.media.blocks.borrow().clone(), rig.media.anchor.borrow().clone());
        rig.media.now.set(Duration::from_secs(1_799_999_999));
        (0..3).for_each(|_| rig.restart());
        rig.write(0, 2..3, 2).unwrap();
        let given_up = rig.last_offered();

        rig.media.blocks.replace(disk);
        rig.media.anchor.replace(anchor);
        rig.media.now.set(clock);
        rig.reopen();
        rig.write(0, 2..3, 3).unwrap();
        rig.restart();
        assert_eq!((rig.read(0, 0..3), rig.fast_and_slow()), (vec![Value(1), Value(1), Value(3)], (1, 0)));
        rig.put(given_up);
        assert_eq!(rig.read(0, 2..3), [Refused]);
    }
}

#[test]
fn damaged_metadata_takes_its_stamps_with_it() {
    for magic in [b"HazelSet", b"HazelLef"] {
        let mut rig = written();
        let (_, old) = rig.last_offered();
        rig.flip(&rig.blocks_starting_with(magic));
        rig.reopen();
        rig.write(0, 1..2, 2).unwrap();
        assert_eq!(rig.read_replayed((rig.last_offered().0, old), 1), Refused);
    }
}

#[test]
fn a_set_that_gave_up_its_extent_keeps_its_floor() {
    for anchored in [false, true] {
        let mut rig = written();
        let (first_block, old) = rig.last_offered();
        rig.trim(0, 0..SET);
        rig.run(rig.volume(0).flush()).unwrap();
        if anchored {
            rig.restart();
        }
        let store = rig.store.clone();
        let mut closing = Box::pin(store.close());
        if !anchored {
            // The set moves during a checkpoint that never ends.
            rig.media.anchor_hangs.set(true);
            (0..50).for_each(|_| assert!(block_on(poll_once(&mut closing)).is_none()));
        }
        rig.write(0, 0..1, 2).unwrap();
        let (block, _) = rig.last_offered();
        assert_eq!(block + 1 == first_block, anchored);
        rig.media.anchor_hangs.set(false);
        rig.reopen();
        assert_eq!(rig.read_replayed((block + 1, old), 1), Value(0));
    }
}

#[test]
fn a_stamp_counts_only_for_its_own_volume() {
    let mut rig = Rig::new(Layout::Inline, UNLIMITED, &[(SET, Freshness); 2]);
    rig.write(1, 1..2, 1).unwrap();
    let old = rig.last_offered();
    rig.trim(1, 0..SET);
    rig.restart();
    rig.write(0, 0..1, 2).unwrap();
    assert_eq!(rig.last_offered().0 + 1, old.0, "the extent has a new owner");
    rig.write(1, 1..2, 3).unwrap();
    let newer = (old.0, rig.last_offered().1);
    for foreign in [old, newer] {
        assert_eq!(rig.read_replayed(foreign, 1), Value(0));
    }
}

#[test]
fn salvage_rescues_a_sector_by_its_own_seal_and_voids_the_history_that_it_gave_up() {
    let mut rig = written();
    let (old_disk, device) = (rig.media.blocks.borrow().clone(), rig.store.device());
    (0..5).for_each(|_| rig.restart());
    rig.write(0, 1..2, 2).unwrap();
    let kept = rig.last_offered();
    rig.write(0, 2..3, 3).unwrap();
    let given_up = rig.last_offered();
    rig.media.blocks.replace(old_disk);
    rig.put(kept);

    let salvaging = async {
        let secret = Key::from_bytes(&DEVICE_SECRET);
        let mut salvage =
            Salvage::examine(Ram(rig.media.clone()), None, device, secret, BUDGETS).await.unwrap();
        let opens = async |_, seal: &Seal, data: &[u8]| *seal == seal_of(data[0].into());
        let found = salvage.check_volume(volume_id(0), opens).await.unwrap();
        assert_eq!((found.authentic, found.rescued.first(), found.lost.len()), (1, Some(&(1..2)), 0));
        salvage.commit(1_800_000_000).await.unwrap()
    };
    rig.media.anchor.replace(block_on(salvaging).to_vec());
    rig.reopen();
    assert_eq!(rig.read(0, 0..3), [Value(1), Value(2), Value(0)]);
    assert_eq!(rig.read_replayed(given_up, 2), Value(0));
}

#[test]
fn damage_to_a_sectors_metadata_costs_at_most_that_sector() {
    for (byte, expected) in [(0, Refused), (16, Value(1)), (28, Value(1)), (63, Value(1))] {
        let rig = written();
        let (block, mut bytes) = rig.last_offered();
        bytes[SECTOR_SIZE + byte] ^= 1;
        rig.put((block, bytes));
        assert_eq!(rig.read(0, 0..2), [Value(1), expected], "byte {byte}");
        rig.write(0, 1..2, 2).unwrap();
        assert_eq!(rig.read(0, 0..2), [Value(1), Value(2)]);
    }
}

/// Sectors 0..80 hold 1, but for a hole at 5 and a 2 at 79, which has pushed the others off the fast path.
fn overwritten() -> Rig {
    let mut rig = one_volume(Layout::Inline);
    [0..5, 6..38, 38..70, 70..80]
        .into_iter()
        .for_each(|sectors| rig.write(0, sectors, 1).expect("the disk works"));
    rig.restart();
    rig.write(0, 79..80, 2).expect("the disk works");
    rig.restart();
    rig
}

fn assert_intact(rig: &Rig, sectors: impl Iterator<Item = u64>) {
    for sector in sectors.filter(|&sector| sector != 5) {
        assert_eq!(rig.read(0, sector..sector + 1), [Value(1 + u64::from(sector == 79))], "sector {sector}");
    }
}

#[test]
fn the_refresher_brings_a_set_back_and_its_stamps_go_stale_like_any_other() {
    for folded in [false, true] {
        let mut rig = overwritten();
        assert_intact(&rig, 0..1);
        rig.idle();
        let refreshed = rig.last_offered();
        if folded {
            rig.restart();
            assert_intact(&rig, 0..80);
            assert_eq!(rig.fast_and_slow(), (79, 0));
        }
        rig.write(0, 79..80, 3).unwrap();
        assert_eq!(rig.read_replayed(refreshed, 79), Refused);
        assert_eq!(rig.read(0, 5..6), [Value(0)]);
    }
}

#[test]
fn a_refresh_that_fails_misreads_or_is_cut_short_loses_nothing() {
    for steps in 0..12 {
        for (full, misreads) in [(false, false), (true, false), (false, true)] {
            let mut rig = overwritten();
            let offered = rig.media.offered.borrow().len();
            assert_intact(&rig, 0..1);
            rig.media.full.set(full);
            rig.media.misreads.set(misreads);
            (0..steps).for_each(|_| rig.run(yield_now()));
            assert!(steps < 3 || rig.media.offered.borrow().len() > offered, "the refresher has started");
            rig.media.full.set(false);
            rig.media.misreads.set(false);
            rig.reopen();
            assert_intact(&rig, 0..80);
        }
    }
}

#[test]
fn the_refresher_leaves_a_disk_alone_once_it_has_refused_a_write() {
    let rig = overwritten();
    let offered = || rig.media.offered.borrow().len();
    let before = offered();
    assert_intact(&rig, 0..1);
    rig.media.full.set(true);
    rig.idle();
    assert_eq!(offered() - before, 3 * 5, "three attempts at the first run");
    rig.media.full.set(false);
    assert_intact(&rig, 0..80);
    rig.idle();
    assert_eq!(offered() - before, 3 * 5);
}

#[test]
fn the_refresher_does_not_stamp_a_stale_sector_afresh() {
    let mut rig = overwritten();
    let (block, _) = rig.last_offered();
    rig.put(rig.media.offered.borrow().iter().find(|(at, _)| *at == block).cloned().unwrap());
    assert_intact(&rig, 0..1);
    rig.idle();
    rig.restart();
    assert_intact(&rig, 0..79);
    assert_eq!((rig.fast_and_slow(), rig.read(0, 79..80)), ((78, 0), vec![Refused]));
}

#[test]
fn an_integrity_write_is_one_block_and_nothing_else() {
    let mut rig = Rig::new(Layout::Inline, UNLIMITED, &[(SET, Integrity)]);
    rig.write(0, 0..1, 1).unwrap();
    let before = rig.media.blocks.borrow().clone();
    rig.media.blocks_read.take();
    rig.write(0, 1..2, 2).unwrap();
    rig.run(rig.volume(0).flush()).unwrap();
    let changed =
        rig.media.blocks.borrow().iter().filter(|(at, bytes)| before.get(at) != Some(bytes)).count();
    assert_eq!((changed, rig.media.blocks_read.get()), (1, 0));
    rig.restart();
    assert_eq!(rig.read(0, 0..3), [Value(1), Value(2), Value(0)]);
    assert!(rig.blocks_starting_with(b"HazelSet").is_empty());

    let (block, mut bytes) = rig.last_offered();
    bytes[SECTOR_SIZE..].fill(0);
    rig.put((block, bytes));
    assert_eq!(rig.read(0, 1..2), [Refused], "only a sector that is all zeroes passes for unwritten");

    rig.flip(&rig.blocks_starting_with(b"HazelLef"));
    rig.reopen();
    rig.write(0, 1..2, 3).unwrap();
    rig.trim(0, 2..3);
    assert_eq!(rig.read(0, 0..3), [Refused, Value(3), Value(0)], "a lost set does not turn into zeroes");
}

#[test]
fn a_disk_that_no_longer_gives_metadata_is_named() {
    let rig = written();
    rig.media.has_metadata.set(false);
    assert!(matches!(rig::open(&rig.media), Err(OpenError::NoMetadata)));
}
