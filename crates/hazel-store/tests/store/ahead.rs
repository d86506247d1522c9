//! An anchor that is older than its disk, and writes that went with the disk's cache.

#![allow(clippy::unwrap_used, reason = "its helpers are tests too")]

use futures_lite::future::block_on;
use hazel_core::Protection::Freshness;
use hazel_core::{Key, Layout, Seal, SealedDevice, WriterId};
use hazel_store::{DiskMismatch, Salvage, Verdict, VolumeSpec};

use crate::rig::Read::Value;
use crate::rig::{BUDGETS, DEVICE_SECRET, Ram, Rig, seal_of, volume_id};
use crate::{one_volume, refusal};

const RING: [u64; 8] = [320, 321, 322, 323, 368, 369, 370, 371];

/// Takes a copy of the anchor, has `go_on` write 2 to the first sector of some volume, and puts the copy back.
fn is_refused_and_salvaged(volume: usize, go_on: impl Fn(&mut Rig)) {
    for layout in Layout::ALL {
        let mut rig = one_volume(layout);
        rig.write(0, 0..1, 1).unwrap();
        rig.restart();
        let old = rig.media.anchor.borrow().clone();
        go_on(&mut rig);
        rig.media.anchor.replace(old.clone());
        assert_eq!(refusal(&rig), DiskMismatch::Ahead, "{layout}");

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
    for _ in 0..40 {
        rig.write(0, 0..1, 2).unwrap();
        rig.run(rig.volume(0).flush()).unwrap();
    }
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
fn without_the_ring_the_journal_shows_an_old_anchor() {
    for (layout, restarts) in Layout::ALL.into_iter().flat_map(|layout| [(layout, false), (layout, true)]) {
        let mut rig = one_volume(layout);
        rig.restart();
        let old = rig.media.anchor.borrow().clone();
        if restarts {
            rig.reopen();
            rig.write(0, 0..1, 2).unwrap();
        } else {
            lap_the_journal(&mut rig);
        }
        rig.media.blocks.borrow_mut().retain(|at, _| !RING.contains(at));
        rig.media.anchor.replace(old);
        assert_eq!(refusal(&rig), DiskMismatch::Ahead, "{layout}");
    }
}

#[test]
fn a_lost_write_is_remembered_until_the_volume_has_a_new_writer() {
    for layout in Layout::ALL {
        let mut rig = one_volume(layout);
        rig.write(0, 0..1, 1).unwrap();
        rig.run(rig.volume(0).flush()).unwrap();
        let flushed = rig.media.blocks.borrow().clone();
        rig.write(0, 0..1, 2).unwrap();
        rig.media.blocks.replace(flushed);
        rig.media.lost_power.set(true);
        for _ in 0..2 {
            rig.reopen();
            assert_eq!(
                (rig.volume(0).may_lack_writes(), rig.read(0, 0..1)),
                (true, vec![Value(1)]),
                "{layout}"
            );
        }
        rig.run(rig.volume(0).claim(WriterId::random())).unwrap();
        rig.reopen();
        assert!(!rig.volume(0).may_lack_writes(), "{layout}");
    }
}
