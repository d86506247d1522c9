//! Volumes that come, grow and go while the store runs.

use std::collections::BTreeMap;

use hazel_core::Protection::{self, Freshness, Integrity};
use hazel_core::{IoError, Layout, Seal, SealedDevice};
use hazel_store::VolumeSpec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use crate::rig::Read::Value;
use crate::rig::{REGIONS_START, Rig, spans, volume_id};

const LEVELS: [Protection; 3] = [Freshness, Integrity, Protection::None];

fn spec(index: usize, sectors: u64) -> VolumeSpec {
    VolumeSpec { id: volume_id(index), sectors, protection: LEVELS[index % 3] }
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 24, rng_seed: RngSeed::Fixed(1), failure_persistence: None, max_shrink_iters: 200, ..ProptestConfig::default()
    })]

    #[test]
    fn no_volume_harms_or_inherits_from_another(
        steps in prop::collection::vec((0..12u8, 0..4usize, 0..6u64), 40..100),
        layout in prop::sample::select(&Layout::ALL),
    ) {
        let stride = spans(layout).1 / 2;
        let mut rig = Rig::new(layout, u64::MAX, &[]);
        let mut model = BTreeMap::<usize, Vec<u64>>::new();
        for (value, (kind, volume, slot)) in (1..).zip(steps) {
            let index = usize::try_from(slot).unwrap();
            match (kind, model.get_mut(&volume).and_then(|values| values.get_mut(index))) {
                (0, _) => rig.reopen(),
                (1, _) => {
                    rig.run(rig.store.remove(&[volume_id(volume)])).unwrap();
                    model.remove(&volume);
                }
                (_, Some(held)) => {
                    rig.write(volume, slot * stride..slot * stride + 1, value).unwrap();
                    *held = value;
                }
                (_, None) => {
                    prop_assert_eq!(rig.run(rig.store.provide(&[spec(volume, (slot + 1) * stride)])).unwrap(), []);
                    model.entry(volume).or_default().resize(index + 1, 0);
                }
            }
            for volume in 0..4 {
                let sectors = rig.store.volume(volume_id(volume)).map(|found| found.spec().sectors);
                prop_assert_eq!(sectors, model.get(&volume).map(|values| values.len() as u64 * stride));
                for (slot, &held) in (0..).zip(model.get(&volume).into_iter().flatten()) {
                    prop_assert_eq!(rig.read(volume, slot * stride..slot * stride + 2), [Value(held), Value(0)]);
                }
            }
        }
    }
}

#[test]
fn a_removed_volume_gives_all_its_space_back_and_fails_its_old_handles() {
    for layout in Layout::ALL {
        let ((set, page), rig) = (spans(layout), Rig::new(layout, u64::MAX, &[]));

        for index in 0..60 {
            rig.run(rig.store.provide(&[spec(index, 2 * page)])).unwrap();
            [0, set, page].into_iter().for_each(|first| rig.write(index, first..first + 1, 1).unwrap());
            let handle = rig.volume(index);
            rig.run(rig.store.remove(&[volume_id(index)])).unwrap();
            assert_eq!(rig.run(handle.read(0, &mut [Seal::LOST])).err(), Some(IoError::OutOfRange));
            assert_eq!(rig.audit(), []);
        }
        assert!(
            rig.media.length.get() <= REGIONS_START + 12 * 256,
            "an empty file has at most its twelve regions of slack"
        );
    }
}

#[test]
fn a_volume_never_shrinks_or_changes_its_protection_and_the_table_has_an_end() {
    let mut rig = Rig::new(Layout::Plain, u64::MAX, &[(100, Freshness)]);
    let odd = [spec(0, 50), VolumeSpec { protection: Integrity, ..spec(0, 200) }, spec(1, 0)];
    assert_eq!(rig.run(rig.store.provide(&odd)).unwrap(), [volume_id(0), volume_id(1)]);
    let many: Vec<_> =
        (0..4096).map(|_| VolumeSpec { id: hazel_core::VolumeId::random(), ..spec(0, 1) }).collect();
    assert_eq!(rig.run(rig.store.provide(&many)).unwrap(), [many[4095].id]);
    rig.reopen();
    assert_eq!(rig.volume(0).spec(), spec(0, 100));
    assert!(rig.store.volume(many[4094].id).is_some());
}
