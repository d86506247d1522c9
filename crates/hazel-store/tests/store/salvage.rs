//! Salvage from an older checkpoint, and a journal that has given its places to others since.

use std::ops::Range;

use futures_lite::future::block_on;
use hazel_core::Protection::Freshness;
use hazel_core::{Key, Layout, Seal};
use hazel_store::Salvage;

use crate::UNLIMITED;
use crate::rig::Read::Value;
use crate::rig::{BUDGETS, Blocks, DEVICE_SECRET, Ram, Rig, seal_of, spans, volume_id};

/// The blocks between the headers and the journal.
const RING: Range<u64> = 16..512;

/// Undoes the checkpoints since `before`, as far as the ring goes, and salvages without the anchor.
fn salvage_from(rig: &mut Rig, before: &Blocks) {
    rig.media.blocks.borrow_mut().retain(|at, _| !RING.contains(at));
    rig.media.blocks.borrow_mut().extend(before.range(RING).map(|(at, block)| (*at, block.clone())));
    let salvaging = async {
        let (disk, secret) = (Ram(rig.media.clone()), Key::from_bytes(&DEVICE_SECRET));
        let mut salvage = Salvage::examine(disk, None, rig.store.device(), secret, BUDGETS).await?;
        let opens = async |_, seal: &Seal, data: &[u8]| *seal == seal_of(data[0].into());
        let found = salvage.check_volume(volume_id(0), opens).await.expect("the volume is listed");
        assert_eq!((found.rescued, found.lost), (vec![], vec![]));
        salvage.commit(1_800_000_000).await
    };
    rig.media.anchor.replace(block_on(salvaging).expect("the disk can be salvaged").to_vec());
    rig.reopen();
}

#[test]
fn a_volume_whose_deletion_is_lost_does_not_harm_the_heir_to_its_places() {
    for (layout, restarts) in Layout::ALL.into_iter().flat_map(|layout| [(layout, false), (layout, true)]) {
        let (set, page) = spans(layout);
        let mut rig = Rig::new(layout, UNLIMITED, &[(4 * page, Freshness); 2]);
        [0, page].into_iter().for_each(|first| rig.write(1, first..first + 1, 9).unwrap());
        rig.restart();
        let before = rig.media.blocks.borrow().clone();
        rig.run(rig.store.remove(&[volume_id(1)])).unwrap();
        if restarts {
            rig.reopen();
        }
        let written = [(0, 1), (set, 2), (3 * page, 3)];
        written.into_iter().for_each(|(first, value)| rig.write(0, first..first + 2, value).unwrap());

        salvage_from(&mut rig, &before);
        rig.restart();
        for (first, value) in written {
            assert_eq!(rig.read(0, first..first + 3), [Value(value), Value(value), Value(0)], "{layout}");
        }
    }
}
