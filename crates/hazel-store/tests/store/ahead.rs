//! An anchor that is older than its disk, and writes that went with the disk's cache.

#![allow(clippy::unwrap_used, reason = "its helpers are tests too")]

use futures_lite::future::block_on;
use hazel_core::Protection::Freshness;
use hazel_core::{Key, Layout, Seal, SealedDevice, WriterId};
use hazel_store::{Refusal, Salvage, Verdict, VolumeSpec};

use crate::rig::Read::Value;
use crate::rig::{BUDGETS, DEVICE_SECRET, Ram, Rig, seal_of, volume_id};
use crate::{one_volume, refusal};

const PROGRESS_BLOCKS: [u64; 2] = [384, 448];

/// Takes a copy of the anchor, has `go_on` write 2 to the first sector of some volume, and puts the copy back.
fn is_refused_and_salvaged(volume: usize, go_on: impl Fn(&mut Rig)) {
    for layout in Layout::ALL {
        let mut rig = one_volume(layout);
        rig.write(0, 0..1, 1).unwrap();
        rig.restart();
        let old = rig.media.anchor.borrow().clone();
        go_on(&mut rig);
        rig.media.anchor.replace(old.clone());
        assert_eq!(refusal(&rig), Refusal::Ahead, "{layout}");

        let salvaging = async {
            let (disk, secret) = (Ram(rig.media.clone()), Key::from_bytes(&DEVICE_SECRET));
            let mut salvage = Salvage::examine(disk, Some(&old), rig.store.device(), secret, BUDGETS).await?;
            assert_eq!(*salvage.verdict(), Verdict::AnchorIsOlder);
            let opens = async |_, seal: &Seal, data: &[u8]| *seal == seal_of(data[0].into());
            assert_eq!(salvage.check_volume(volume_id(volume), opens).await.unwrap().lost, []);
            salvage.commit(1_800_000_000).await
        };
        rig.media.anchor.replace(block_on(salvaging).unwrap().to_vec());
        rig.reopen();
        assert_eq!(rig.read(volume, 0..1), [Value(2)], "{layout}");
    }
}

fn lap_the_journal(rig: &mut Rig) {
    (0..40).for_each(|_| rig.write(0, 0..1, 2).unwrap());
}

#[test]
fn an_anchor_from_an_earlier_run_is_noticed() {
    is_refused_and_salvaged(0, |rig| {
        rig.reopen();
        rig.write(0, 0..1, 2).unwrap();
    });
}

#[test]
fn an_anchor_from_an_earlier_checkpoint_is_noticed() {
    is_refused_and_salvaged(0, lap_the_journal);
}

#[test]
fn an_anchor_from_before_a_volume_was_made_is_noticed() {
    is_refused_and_salvaged(1, |rig| {
        rig.run(rig.store.provide(&[VolumeSpec { id: volume_id(1), sectors: 8, protection: Freshness }]))
            .unwrap();
        rig.write(1, 0..1, 2).unwrap();
    });
}

#[test]
fn without_a_progress_block_the_journal_shows_an_old_anchor() {
    for restarts in [false, true] {
        is_refused_and_salvaged(0, |rig| {
            if restarts {
                rig.reopen();
                rig.write(0, 0..1, 2).unwrap();
            } else {
                lap_the_journal(rig);
            }
            rig.flip(&PROGRESS_BLOCKS);
        });
    }
}

#[test]
fn a_lost_write_is_remembered_until_the_volume_has_a_new_writer() {
    for (layout, is_overwritten) in
        Layout::ALL.into_iter().flat_map(|layout| [(layout, false), (layout, true)])
    {
        let mut rig = one_volume(layout);
        rig.write(0, 0..1, 1).unwrap();
        rig.run(rig.volume(0).flush()).unwrap();
        let [block] = rig.blocks_starting_with(&1u64.to_le_bytes())[..] else { panic!("one data block") };
        let old = rig.media.blocks.borrow()[&block].clone();
        rig.write(0, 0..1, 2).unwrap();
        rig.media.blocks.borrow_mut().insert(block, old);
        if is_overwritten {
            rig.write(0, 0..1, 3).unwrap();
        }
        rig.media.lost_power.set(true);
        for _ in 0..2 {
            rig.reopen();
            assert_eq!(rig.volume(0).may_lack_writes(), !is_overwritten, "{layout}");
        }
        rig.run(rig.volume(0).claim(WriterId::random())).unwrap();
        rig.reopen();
        assert!(!rig.volume(0).may_lack_writes(), "{layout}");
    }
}
