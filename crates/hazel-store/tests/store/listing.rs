//! Listing a volume's sets, and checking their metadata.

use hazel_core::{Inspect, Layout, Query, SealedDevice, SetReport};
use zerocopy::little_endian::U64;

use crate::one_volume;
use crate::rig::{Rig, spans};

/// Its first set is full, its second has one sector, and nothing is cached.
fn written(layout: Layout) -> (Rig, u64) {
    let (mut rig, (set, _)) = (one_volume(layout), spans(layout));
    (0..set).step_by(32).for_each(|first| rig.write(0, first..first + 32, 1).expect("the disk works"));
    rig.write(0, set + 5..set + 6, 2).expect("the disk works");
    rig.restart();
    rig.media.blocks_read.take();
    (rig, set)
}

fn listed(rig: &Rig, from: u64) -> Vec<u64> {
    let report: SetReport = rig.run(rig.volume(0).ask(Query::NextSet(from))).expect("the store runs");
    report.written_runs().into_iter().flatten().collect()
}

#[test]
fn only_a_set_that_is_not_full_needs_its_set_sector_to_be_listed() {
    for layout in Layout::ALL {
        let (rig, set) = written(layout);
        assert_eq!((listed(&rig, 0), rig.media.blocks_read.get()), (Vec::from_iter(0..set), 0));
        assert_eq!((listed(&rig, set), rig.media.blocks_read.get()), (vec![set + 5], 1));
        rig.run(rig.volume(0).deallocate(1..set)).unwrap();
        assert_eq!(listed(&rig, 0), [0]);
    }
}

#[test]
fn a_damaged_set_sector_counts_at_the_first_sector_of_its_set_alone() {
    for layout in Layout::ALL {
        let (rig, set) = written(layout);
        let check = |first| rig.run(rig.volume(0).ask::<U64>(Query::CheckSet(first))).unwrap().get();
        assert_eq!([0, set].map(check), [0, 0]);
        rig.flip(&rig.live(b"HazelSet"));
        assert_eq!([0, 1, set, set + 5, 2 * set].map(check), [1, 0, 1, 0, 0]);
    }
}
