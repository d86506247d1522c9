//! Namespaces of 512-byte blocks.

use std::sync::atomic::Ordering::SeqCst;

use hazel_nvmf::Status;
use hazel_nvmf::target::{BLOCK_SIZE, Limits, Presentation};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

use crate::support::*;

const SECTOR: usize = 512;
const MODELLED_LEN: usize = 48 * BLOCK_SIZE;

fn fixture() -> Fixture {
    Fixture::presenting(Limits::default(), Presentation { small_blocks: true, ..Presentation::default() })
}

#[test]
fn identify_gives_small_logical_blocks_in_large_physical_ones() {
    let fixture = fixture();
    run(async {
        let (controller, queue) = fixture.open().await;
        let namespace = queue.namespace();
        assert_eq!(
            (namespace.block_size, namespace.blocks, namespace.transfer_blocks),
            (512, 8 * BLOCKS, 256)
        );
        let page = identify(&controller, 0x00).await;
        assert_eq!((page[24], page[42], page[99]), (0b1_0010, 0, 0));
        assert_eq!([34, 36, 40, 44, 64, 66, 68, 70, 72].map(|offset| page[offset]), [7; 9]);
        // Write Zeroes may cover 65,536 blocks, and a deallocation 2 GiB.
        assert_eq!(identify(&controller, 0x06).await[..8], [0, 13, 0, 255, 0, 0, 0x40, 0]);
    });
}

#[test]
fn the_end_and_the_smart_log_are_counted_in_small_blocks() {
    let fixture = fixture();
    run(async {
        let (controller, queue) = fixture.open().await;
        for _ in 0..4 {
            queue.write(8 * BLOCKS - 251, pattern(1, 251 * SECTOR), false).await.unwrap();
        }
        assert_eq!(controller.log_page(0x02, 48, 4).await.unwrap()[0], 2);
        assert_eq!(refusal(queue.read(8 * BLOCKS - 1, 2).await), Status::LBA_OUT_OF_RANGE);
        fixture.subsystem.grow(BLOCKS + 1).unwrap();
        assert_eq!(fixture.connect().await.unwrap().namespace().blocks, 8 * BLOCKS + 8);
    });
}

#[test]
fn a_failed_part_fails_its_command_once_the_others_have_finished() {
    let fixture = fixture();
    run(async {
        let (_controller, queue) = fixture.open().await;
        let write = queue.write(8 * BAD_LBA + 7, pattern(1, 10 * SECTOR), false).await;
        assert_eq!((refusal(write), fixture.ram.patches.load(SeqCst)), (Status::UNRECOVERED_READ_ERROR, 1));
        assert_eq!(refusal(queue.read(8 * (BAD_LBA - 32) + 1, 256).await), Status::UNRECOVERED_READ_ERROR);
    });
}

#[test]
fn fua_reaches_every_part_of_a_write() {
    let fixture = fixture();
    run(async {
        let (_controller, queue) = fixture.open().await;
        for (fua, flushes) in [(false, 0), (true, 3)] {
            queue.write(7, pattern(1, 10 * SECTOR), fua).await.unwrap();
            assert_eq!(fixture.ram.flushes.load(SeqCst), flushes);
        }
    });
}

fn seeded() -> Config {
    Config { cases: 32, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn any_commands_act_as_on_an_array_of_bytes(
        commands in vec((0..5u8, 0..128u16, prop_oneof![1..20u16, 1..=256u16, 248..=256u16]), 1..60),
    ) {
        let (fixture, mut model) = (fixture(), pattern(0, MODELLED_LEN));
        fixture.ram.with(0, MODELLED_LEN, |bytes| bytes.copy_from_slice(&model));
        run(async {
            let (_controller, queue) = fixture.open().await;
            for (seed, (kind, first, count)) in (1..).zip(commands) {
                let bytes = &mut model[usize::from(first) * SECTOR..][..usize::from(count) * SECTOR];
                let is_aligned = first % 8 == 0 && count % 8 == 0;
                let (first, count) = (first.into(), count.into());
                match kind {
                    0 => assert!(*queue.read(first, count).await.unwrap() == *bytes),
                    1 => queue.write_zeroes(first, count, false).await.map(|()| bytes.fill(0)).unwrap(),
                    2 => queue.deallocate(first, count).await.map(|()| bytes.fill(0)).unwrap(),
                    _ => {
                        bytes.copy_from_slice(&pattern(seed, bytes.len()));
                        queue.write(first, pattern(seed, bytes.len()), false).await.unwrap();
                    }
                }
                assert!(fixture.ram.patches.swap(0, SeqCst) <= if is_aligned { 0 } else { 2 });
                assert!(fixture.ram.with(0, MODELLED_LEN, |stored| *stored == *model));
            }
        });
    }
}
