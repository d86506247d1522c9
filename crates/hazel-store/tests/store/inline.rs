//! The `inline` layout: when a stamp counts, the gatherer, and what reads and writes cost.

use std::ops::Range;

use futures_lite::future::{block_on, yield_now};
use futures_util::{StreamExt, stream};
use hazel_buf::Buf;
use hazel_core::Protection::{Freshness, Integrity};
use hazel_core::{Inspect, IoError, Key, Layout, Query, SECTOR_SIZE, Seal, SealedDevice, Usage};
use hazel_store::{OpenError, Salvage};

use crate::rig::Read::{self, Refused, Value};
use crate::rig::{self, BUDGETS, DEVICE_SECRET, Ram, Rig, seal_of, volume_id};
use crate::{UNLIMITED, one_volume};

const SET: u64 = Layout::Inline.set_sectors() as u64;

/// Sectors 0..16 hold the value 1 in a whole set, and nothing is pending or cached.
fn written() -> Rig {
    let mut rig = one_volume(Layout::Inline);
    rig.write(0, 0..16, 1).expect("the disk works");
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

    /// Lets the gatherer work.
    fn idle(&self) {
        (0..200).for_each(|_| self.run(yield_now()));
    }
}

#[test]
fn data_that_was_written_in_order_costs_one_read_after_any_number_of_crashes() {
    let mut rig = one_volume(Layout::Inline);
    (0..4 * SET).step_by(32).for_each(|first| rig.write(0, first..first + 32, 7).unwrap());
    rig.restart();
    for _ in 0..20 {
        rig.write(0, 20 * SET..20 * SET + 1, 8).unwrap();
        rig.reopen();
    }
    rig.media.blocks_read.take();
    (0..4).for_each(|set| assert_eq!(rig.read(0, set * SET + 9..set * SET + 10), [Value(7)]));
    assert_eq!((rig.media.blocks_read.get(), rig.fast_and_slow()), (4, (4, 0)));
}

#[test]
fn writes_that_are_sent_together_make_whole_sets_while_the_disk_grows() {
    const SETS: u64 = 40;
    let mut rig = one_volume(Layout::Inline);
    let (volume, seals) = (rig.volume(0), [seal_of(7); 32]);
    let data = Buf::copy_from(&7u64.to_le_bytes().repeat(32 * SECTOR_SIZE / 8)).freeze();
    let writes = (0..SETS * SET).step_by(32).map(|first| volume.write(first, data.clone(), &seals));
    assert!(rig.run(stream::iter(writes).buffered(8).all(async |outcome| outcome.is_ok())));
    rig.restart();
    (0..SETS).for_each(|set| assert_eq!(rig.read(0, set * SET + 99..set * SET + 100), [Value(7)]));
    assert_eq!(rig.fast_and_slow(), (SETS, 0));
}

#[test]
fn an_overwrite_slows_only_its_own_set() {
    let mut rig = written();
    rig.write(0, SET..SET + 16, 2).unwrap();
    rig.write(0, 1..2, 3).unwrap();
    rig.restart();
    assert_eq!((rig.read(0, SET..SET + 1), rig.fast_and_slow()), (vec![Value(2)], (1, 0)));
    assert_eq!((rig.read(0, 0..2), rig.fast_and_slow()), (vec![Value(1), Value(3)], (1, 1)));
}

#[test]
fn a_stamp_is_stale_once_its_sector_changes_whether_its_run_is_open_or_closed() {
    for (is_closed, is_trim) in [(false, false), (false, true), (true, false), (true, true)] {
        let mut rig = one_volume(Layout::Inline);
        rig.write(0, 0..16, 1).unwrap();
        let old = rig.last_offered();
        if is_closed {
            rig.restart();
        }
        if is_trim {
            rig.trim(0, 15..16)
        } else {
            rig.write(0, 15..16, 2).unwrap()
        }
        let expected = Value(if is_trim { 0 } else { 2 });
        assert_eq!((rig.read(0, 15..16)[0], rig.read_replayed(old, 15)), (expected, expected));
    }
}

#[test]
fn the_stamp_of_a_failed_write_never_counts() {
    for crash in [false, true] {
        let mut rig = one_volume(Layout::Inline);
        rig.write(0, 0..16, 1).unwrap();
        rig.media.full.set(true);
        assert_eq!(rig.write(0, 16..17, 2), Err(IoError::NoSpace));
        rig.media.full.set(false);
        if crash {
            rig.reopen();
        }
        let failed = rig.media.offered.borrow()[16].clone();
        assert_eq!(rig.read_replayed(failed, 16), Value(0));
    }
}

#[test]
fn a_stamp_counts_only_in_its_own_run_even_after_a_restore() {
    let mut rig = one_volume(Layout::Inline);
    let (disk, anchor) = (rig.media.blocks.borrow().clone(), rig.media.anchor.borrow().clone());
    rig.write(0, 0..16, 2).unwrap();
    let (_, given_up) = rig.last_offered();
    rig.media.blocks.replace(disk);
    rig.media.anchor.replace(anchor);
    rig.reopen();
    rig.write(0, 0..16, 3).unwrap();
    assert_eq!(rig.read_replayed((rig.last_offered().0, given_up), 15), Refused);
}

#[test]
fn a_stamp_counts_only_for_its_own_volume_and_sector() {
    let mut rig = Rig::new(Layout::Inline, UNLIMITED, &[(SET, Freshness); 2]);
    rig.write(1, 0..16, 1).unwrap();
    let (_, foreign) = rig.last_offered();
    rig.write(0, 0..16, 2).unwrap();
    let last = rig.last_offered();
    rig.write(0, 16..17, 3).unwrap();
    assert_eq!(rig.read_replayed((last.0, foreign), 15), Refused);
    assert_eq!(rig.read_replayed((last.0 + 1, last.1), 16), Refused);
}

#[test]
fn salvage_rescues_a_sector_by_its_own_seal() {
    let rig = written();
    let (block, _) = rig.last_offered();
    rig.write(0, 15..16, 2).unwrap();
    let (_, newer) = rig.last_offered();
    let mut other = written();
    other.put((block, newer));
    let salvaging = async {
        let (disk, secret) = (Ram(other.media.clone()), Key::from_bytes(&DEVICE_SECRET));
        let mut salvage = Salvage::examine(disk, None, other.store.device(), secret, BUDGETS).await.unwrap();
        let opens = async |_, seal: &Seal, data: &[u8]| *seal == seal_of(data[0].into());
        let found = salvage.check_volume(volume_id(0), opens).await.unwrap();
        assert_eq!((found.authentic, found.rescued.first(), found.lost.len()), (15, Some(&(15..16)), 0));
        salvage.commit(1_800_000_000).await.unwrap()
    };
    other.media.anchor.replace(block_on(salvaging).to_vec());
    other.reopen();
    assert_eq!(other.read(0, 14..17), [Value(1), Value(2), Value(0)]);
}

#[test]
fn damage_to_a_sectors_metadata_costs_at_most_that_sector() {
    for (byte, expected) in [(0, Refused), (16, Value(1)), (28, Value(1)), (63, Value(1))] {
        let rig = written();
        let (block, mut bytes) = rig.last_offered();
        bytes[SECTOR_SIZE + byte] ^= 1;
        rig.put((block, bytes));
        assert_eq!(rig.read(0, 14..16), [Value(1), expected], "byte {byte}");
        rig.write(0, 15..16, 2).unwrap();
        assert_eq!(rig.read(0, 14..16), [Value(1), Value(2)]);
    }
}

/// Sectors 0..80 hold 1, but for a hole at 5 and a 2 at 79, which has taken its set off the fast path.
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
fn the_gatherer_makes_a_set_whole_and_its_stamps_go_stale_like_any_other() {
    let mut rig = overwritten();
    assert_intact(&rig, 0..1);
    rig.idle();
    let gathered = rig.last_offered();
    rig.restart();
    assert_intact(&rig, 0..80);
    assert_eq!(rig.fast_and_slow(), (79, 0));
    rig.write(0, 79..80, 3).unwrap();
    assert_eq!(rig.read_replayed(gathered, 79), Value(3));
    assert_eq!(rig.read(0, 5..6), [Value(0)]);
}

#[test]
fn a_gathering_that_fails_misreads_or_is_cut_short_loses_nothing() {
    for steps in 0..12 {
        for (full, misreads) in [(false, false), (true, false), (false, true)] {
            let mut rig = overwritten();
            let offered = rig.media.offered.borrow().len();
            assert_intact(&rig, 0..1);
            rig.media.full.set(full);
            rig.media.misreads.set(misreads);
            (0..steps).for_each(|_| rig.run(yield_now()));
            assert!(steps < 8 || rig.media.offered.borrow().len() > offered, "the gatherer has started");
            rig.media.full.set(false);
            rig.media.misreads.set(false);
            rig.reopen();
            assert_intact(&rig, 0..80);
        }
    }
}

#[test]
fn the_gatherer_does_not_stamp_a_stale_sector_afresh() {
    let mut rig = overwritten();
    let stale = rig.media.offered.borrow().iter().rev().nth(1).cloned().unwrap().1;
    rig.put((rig.last_offered().0, stale));
    assert_intact(&rig, 0..1);
    rig.idle();
    rig.restart();
    assert_intact(&rig, 0..79);
    assert_eq!(rig.read(0, 79..80), [Refused]);
}

#[test]
fn an_integrity_write_is_one_block_and_nothing_else() {
    let mut rig = Rig::new(Layout::Inline, UNLIMITED, &[(SET, Integrity)]);
    rig.write(0, 0..1, 1).unwrap();
    rig.run(rig.volume(0).flush()).unwrap();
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

    rig.flip(&rig.live(b"HazelLef"));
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
