//! What writes cost, and what a full disk still does.

#![allow(clippy::unwrap_used, reason = "its helpers are tests too")]

use futures_lite::future::{yield_now, zip};
use hazel_buf::Buf;
use hazel_core::Protection::Freshness;
use hazel_core::{IoError, Layout, MAX_SECTORS, Protection, SECTOR_SIZE, SealedDevice};

use crate::one_volume;
use crate::rig::Read::Value;
use crate::rig::{REGIONS_START, Rig, seal_of, spans, volume_id};

const ROOM: u64 = 2048;

/// Writes sectors that lie `stride` apart until the device is full, and returns how many.
fn filled(layout: Layout, stride: u64) -> (Rig, u64) {
    let rig = Rig::new(layout, REGIONS_START + ROOM, &[(MAX_SECTORS, Freshness)]);
    let write = |nth: u64| rig.write(0, nth * stride..nth * stride + 1, 1);
    let count = (0..).find(|&nth| write(nth).is_err()).unwrap();
    assert_eq!(write(count), Err(IoError::NoSpace));
    (rig, count)
}

#[test]
fn scattered_data_costs_one_block_and_its_set_sector() {
    for layout in Layout::ALL {
        assert!(filled(layout, 1).1 > ROOM * 9 / 10);
        assert!(filled(layout, spans(layout).0).1 > ROOM * 4 / 10);
    }
}

#[test]
fn a_full_disk_takes_overwrites_and_more_after_a_deallocation_or_once_it_has_grown() {
    for layout in Layout::ALL {
        let (mut rig, count) = filled(layout, 1);
        (0..count - 32).step_by(32).for_each(|first| rig.write(0, first..first + 32, 2).unwrap());
        rig.reopen();
        rig.run(rig.volume(0).deallocate(0..100)).unwrap();
        (count..count + 80).for_each(|sector| rig.write(0, sector..sector + 1, 3).unwrap());
        assert_eq!(rig.write(0, count + 80..count + 112, 4), Err(IoError::NoSpace));
        rig.media.capacity.set(40_000);
        (0..100).for_each(|nth| rig.write(0, count + 80 + nth * 32..count + 112 + nth * 32, 4).unwrap());
        rig.restart();
        assert_eq!(
            [99, 100, count, count + 80].map(|at| rig.read(0, at..at + 1)[0]),
            [0, 2, 3, 4].map(Value)
        );
        rig.audit();
    }
}

#[test]
fn a_reserved_volume_can_be_filled_and_overwritten_however_full_others_have_made_the_disk() {
    const SECTORS: u64 = 1000;
    for (layout, protection) in
        Layout::ALL.into_iter().flat_map(|it| [(it, Freshness), (it, Protection::None)])
    {
        let mut rig =
            Rig::new(layout, REGIONS_START + 2 * ROOM, &[(MAX_SECTORS, Freshness), (SECTORS, protection)]);
        let reserve = |rig: &Rig, index, sectors| rig.run(rig.store.reserve(volume_id(index), sectors));
        let fill = |rig: &Rig, from: u64| (from..).find(|&at| rig.write(0, at..at + 1, 1).is_err()).unwrap();
        assert_eq!(reserve(&rig, 1, 2 * ROOM), Err(IoError::NoSpace));
        reserve(&rig, 1, SECTORS).unwrap();
        rig.restart();
        let mut count = fill(&rig, 0);
        assert!(count > ROOM, "{count}");
        assert_eq!(reserve(&rig, 0, count + 500), Err(IoError::NoSpace));
        for value in [2, 3] {
            for sector in (0..SECTORS).map(|nth| nth * 341 % SECTORS) {
                rig.write(1, sector..sector + 1, value).unwrap();
                count = if sector % 50 == 0 { fill(&rig, count) } else { count };
            }
            rig.reopen();
            assert_eq!(rig.read(1, 0..32), [Value(value); 32]);
            // What it trims stays its own.
            rig.run(rig.volume(1).deallocate(0..SECTORS)).unwrap();
            count = fill(&rig, count);
        }
        rig.run(rig.store.remove(&[volume_id(1)])).unwrap();
        assert!(fill(&rig, count) > count + SECTORS * 9 / 10);
        rig.restart();
        rig.audit();
    }
}

#[test]
fn metadata_comes_back_with_the_data() {
    for layout in Layout::ALL {
        let (mut rig, _) = filled(layout, spans(layout).1);
        rig.run(rig.volume(0).deallocate(0..MAX_SECTORS)).unwrap();
        rig.restart();
        assert_eq!(rig.audit().len(), 2, "only the table of volumes is left");
    }
}

#[test]
fn an_unprotected_volume_that_ends_inside_a_set_gives_all_its_space_back() {
    for layout in Layout::ALL {
        let mut rig = Rig::new(layout, crate::UNLIMITED, &[(250, Protection::None)]);
        rig.write(0, 240..250, 1).unwrap();
        rig.run(rig.volume(0).deallocate(0..250)).unwrap();
        rig.restart();
        assert_eq!(rig.audit().len(), 2, "only the table of volumes is left");
    }
}

#[test]
fn writes_that_come_together_go_out_in_one_request_with_no_flush() {
    for layout in Layout::ALL {
        let rig = one_volume(layout);
        (0..20).for_each(|sector| rig.write(0, sector..sector + 1, 1).unwrap());
        (0..50).for_each(|_| rig.run(yield_now()));
        let (volume, seals) = (rig.volume(0), [seal_of(2)]);
        let data = Buf::copy_from(&2u64.to_le_bytes().repeat(SECTOR_SIZE / 8)).freeze();
        let write = |sector| volume.write(sector, data.clone(), &seals);
        let counters = [&rig.media.writes, &rig.media.flushes, &rig.media.blocks_read];
        counters.iter().for_each(|counter| counter.set(0));
        assert_eq!(rig.run(zip(write(0), zip(write(1000), write(1_000_000)))), (Ok(()), (Ok(()), Ok(()))));
        let costs = counters.map(std::cell::Cell::get);
        assert_eq!(costs, [2, 0, 0], "one write of data, and one of the journal");
        assert_eq!([0, 1000, 1_000_000].map(|at| rig.read(0, at..at + 1)[0]), [Value(2); 3]);
    }
}

#[test]
fn a_checkpoint_costs_what_has_changed_however_much_is_stored() {
    for layout in Layout::ALL {
        let cost = |pages: u64| {
            let (mut rig, page) = (one_volume(layout), spans(layout).1);
            (0..pages).for_each(|nth| rig.write(0, nth * page..nth * page + 1, 1).unwrap());
            rig.restart();
            rig.write(0, 0..1, 2).unwrap();
            rig.media.writes.take();
            rig.run(rig.store.close()).unwrap();
            rig.media.writes.get()
        };
        let (small, large) = (cost(30), cost(300));
        assert!(large <= small + 2, "{layout}: {small} and {large} writes");
    }
}
