//! Disks whose data and free space have been scattered by random overwrites.

#![allow(clippy::unwrap_used, reason = "its helpers are tests too")]

use std::num::NonZero;

use futures_lite::future::{block_on, yield_now};
use hazel_core::Protection::Freshness;
use hazel_core::{Layout, SECTOR_SIZE, Seal, SealedDevice};
use hazel_store::{Budgets, Gather};

use crate::UNLIMITED;
use crate::rig::{REGIONS_START, Rig, seal_of};

/// A volume that was filled, and then overwritten twice at random. It comes with the value of each sector.
fn aged(layout: Layout, capacity: u64, sectors: u64) -> (Rig, Vec<u64>) {
    let mut rig = Rig::new(layout, capacity, &[(sectors, Freshness)]);
    let gather = Some(Gather { slow_reads: u8::MAX, rate: NonZero::<u64>::MAX });
    rig.media.budgets.set(Some(Budgets { cache: 1 << 24, pending: 1 << 24, gather }));
    rig.restart();
    (0..sectors).step_by(32).for_each(|first| rig.write(0, first..first + 32, 1).unwrap());
    let (mut values, mut random) = ((0..sectors).map(|_| 1).collect::<Vec<_>>(), fastrand::Rng::with_seed(1));
    for value in 2..2 * sectors {
        let sector = random.usize(..values.len());
        values[sector] = value;
        rig.write(0, sector as u64..sector as u64 + 1, value).unwrap();
    }
    (rig, values)
}

/// Checks all of a volume in order, and returns how many reads of the disk that took for each 32 sectors.
fn read_in_order(rig: &Rig, values: &[u64]) -> f64 {
    let mut reads = 0;
    for (first, values) in (0..).step_by(32).zip(values.chunks(32)) {
        let (volume, mut seals) = (rig.volume(0), [Seal::LOST; 32]);
        rig.media.reads.take();
        // Without the store's maintenance, whose reads would count too.
        let data = block_on(volume.read(first, &mut seals)).unwrap();
        reads += rig.media.reads.take();
        assert!(seals.into_iter().eq(values.iter().copied().map(seal_of)));
        assert!(
            data.chunks(SECTOR_SIZE)
                .zip(values)
                .all(|(sector, value)| sector.ends_with(&value.to_le_bytes()))
        );
    }
    reads as f64 / (values.len() / 32) as f64
}

#[test]
fn scattered_data_is_gathered_although_the_free_space_is_scattered_too() {
    const SECTORS: u64 = 96 * 224;
    for layout in Layout::ALL {
        for capacity in [UNLIMITED, REGIONS_START + SECTORS * 5 / 4] {
            let (mut rig, values) = aged(layout, capacity, SECTORS);
            let length = rig.media.length.get();
            assert!(read_in_order(&rig, &values) > 25.0);
            (0..50_000).for_each(|_| rig.run(yield_now()));
            let reads = read_in_order(&rig, &values);
            assert!(reads < 2.0, "{layout}, {capacity} blocks: {reads} reads for 32 sectors");
            assert!(rig.media.length.get() <= length + 512);
            rig.reopen();
            read_in_order(&rig, &values);
            rig.audit();
        }
    }
}
