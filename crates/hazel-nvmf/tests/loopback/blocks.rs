//! The block level.

use std::collections::HashSet;
use std::sync::atomic::Ordering::SeqCst;

use futures_lite::future::poll_once;
use futures_util::future::join_all;
use hazel_buf::SharedBuf;
use hazel_nvmf::host::{Controller, Error, IoQueue, Options};
use hazel_nvmf::target::{BLOCK_SIZE, Limits, Presentation};
use hazel_nvmf::{Command, Digests, Payload, Status, opcode};

use crate::support::*;

/// Writes and reads back 30 ranges of different sizes at once.
pub(crate) async fn exercise(queue: &IoQueue) {
    join_all((0..30u32).map(async |index| {
        let (lba, count) = (u64::from(index) * 32, 32 - index);
        let data = pattern(lba, count as usize * BLOCK_SIZE).freeze();
        queue.write(lba, data.clone(), false).await.expect("a write");
        assert!(*queue.read(lba, count).await.expect("a read") == *data);
    }))
    .await;
}

#[test]
fn data_survives_every_way_of_sending_it() {
    for in_capsule_bytes in [0, 64 << 10, 128 << 10] {
        for (header, data) in [(false, false), (true, false), (false, true), (true, true)] {
            let mut fixture = Fixture::new(Limits { in_capsule_bytes, ..Limits::default() });
            fixture.options.digests = Digests { header, data };
            run(async {
                let (controller, queue) = fixture.open().await;
                assert_eq!(controller.info().in_capsule_bytes, in_capsule_bytes);
                exercise(&queue).await;
                controller.shutdown().await.unwrap();
            });
        }
    }
}

#[test]
fn deallocated_and_zeroed_blocks_read_as_zeroes_and_fua_is_honoured() {
    let fixture = Fixture::new(Limits::default());
    run(async {
        let (_controller, queue) = fixture.open().await;
        let mut expected = pattern(1, 8 * BLOCK_SIZE);
        queue.write(0, pattern(1, 8 * BLOCK_SIZE), true).await.unwrap();
        queue.deallocate(1, 2).await.unwrap();
        queue.write_zeroes(4, 1, false).await.unwrap();
        assert_eq!(fixture.ram.flushes.load(SeqCst), 1);
        queue.write_zeroes(5, 1, true).await.unwrap();
        queue.flush().await.unwrap();
        assert_eq!(fixture.ram.flushes.load(SeqCst), 3);
        expected[BLOCK_SIZE..3 * BLOCK_SIZE].fill(0);
        expected[4 * BLOCK_SIZE..6 * BLOCK_SIZE].fill(0);
        assert!(*queue.read(0, 8).await.unwrap() == *expected);
    });
}

#[test]
fn bad_commands_are_refused_and_the_queue_goes_on() {
    let fixture = Fixture::new(Limits::default());
    run(async {
        let (_controller, queue) = fixture.open().await;
        assert_eq!(refusal(queue.read(BLOCKS - 1, 2).await), Status::LBA_OUT_OF_RANGE);
        assert_eq!(
            refusal(queue.write(u64::MAX, pattern(0, BLOCK_SIZE), false).await),
            Status::LBA_OUT_OF_RANGE
        );
        assert_eq!(refusal(queue.deallocate(1, u32::MAX).await), Status::LBA_OUT_OF_RANGE);
        assert_eq!(refusal(queue.write_zeroes(BLOCKS, 1, false).await), Status::LBA_OUT_OF_RANGE);
        for (command, status) in [
            (Command::new(0x80, 1), Status::INVALID_OPCODE),
            (Command::new(opcode::FLUSH, 2), Status::INVALID_NAMESPACE),
            (Command::new(opcode::DATASET_MANAGEMENT, 1), Status::INVALID_DATA_LENGTH),
        ] {
            assert_eq!(queue.submit(command, Payload::default(), 0).await.unwrap().status, status);
        }
        assert!(matches!(queue.read(0, 33).await, Err(Error::InvalidRequest(_))));
        assert!(matches!(queue.read(0, 0).await, Err(Error::InvalidRequest(_))));
        assert!(matches!(queue.write(0, pattern(0, 5000), false).await, Err(Error::InvalidRequest(_))));
        queue.read(BLOCKS - 1, 1).await.unwrap();
    });
}

#[test]
fn a_write_protected_namespace_says_so_and_refuses_every_change() {
    let fixture =
        Fixture::presenting(Limits::default(), Presentation { read_only: true, ..Presentation::default() });
    fixture.ram.with(0, BLOCK_SIZE, |bytes| bytes.fill(7));
    run(async {
        let (controller, queue) = fixture.open().await;
        assert!(queue.namespace().read_only);
        assert_eq!(identify(&controller, 0x00).await[99], 1);
        for change in [
            queue.write(0, pattern(1, BLOCK_SIZE), false).await,
            queue.write_zeroes(0, 1, false).await,
            queue.deallocate(0, 1).await,
        ] {
            assert_eq!(refusal(change).bits(), 0x4020);
        }
        queue.flush().await.unwrap();
        assert!(*queue.read(0, 1).await.unwrap() == [7; BLOCK_SIZE]);
    });
}

#[test]
fn queues_are_opened_from_any_thread_and_spread_over_the_workers() {
    let mut fixture = Fixture::new(Limits { io_queues: 6, queue_depth: 4, ..Limits::default() });
    fixture.options.io_queues = 100;
    run(async {
        let controller = fixture.connect().await.unwrap();
        assert_eq!((controller.info().io_queues, controller.info().queue_depth), (6, 3));
        let users = (1..=6).zip(fixture.workers.handles().iter().cycle()).map(|(id, worker)| {
            let ticket = controller.ticket();
            worker.spawn(move || async move {
                let queue = ticket.open(id).await.unwrap();
                exercise(&queue).await;
                hazel_rt::spawn(async move { queue.closed().await }).detach();
            })
        });
        join_all(users).await.into_iter().for_each(Result::unwrap);
        assert_eq!(fixture.ram.threads.lock().iter().collect::<HashSet<_>>().len(), 2);
        assert_eq!(refusal(controller.ticket().open(3).await), Status::INVALID_CONNECT_PARAMETERS);
    });
}

#[test]
fn abandoned_commands_give_their_slots_back() {
    let mut fixture = Fixture::new(Limits::default());
    fixture.options.queue_depth = 2;
    run(async {
        let (_controller, queue) = fixture.open().await;
        let mut reads: Vec<_> = (0..10).map(|lba| Box::pin(queue.read(lba, 1))).collect();
        for read in &mut reads {
            assert!(poll_once(read).await.is_none());
        }
        let last = reads.pop().unwrap();
        drop(reads);
        last.await.unwrap();
        exercise(&queue).await;
    });
}

#[test]
fn smart_and_the_error_log_tell_what_happened() {
    let fixture = Fixture::new(Limits::default());
    run(async {
        let (controller, queue) = fixture.open().await;
        for _ in 0..4 {
            queue.write(0, pattern(0, 32 * BLOCK_SIZE), false).await.unwrap();
        }
        queue.read(0, 1).await.unwrap();
        assert_eq!(refusal(queue.read(BAD_LBA, 1).await), Status::UNRECOVERED_READ_ERROR);
        let smart = controller.log_page(0x02, 0, 512).await.unwrap();
        assert_eq!([32, 48, 64, 80, 160, 176].map(|offset| smart[offset]), [1, 2, 1, 4, 1, 1]);
        assert_eq!(*controller.log_page(0x01, 16, 8).await.unwrap(), BAD_LBA.to_le_bytes());
    });
}

#[test]
fn media_errors_of_all_controllers_are_counted_and_no_other_errors() {
    let fixture = Fixture::new(Limits::default());
    run(async {
        for count in 1..=3 {
            let controller = Controller::connect(fixture.address, Options::new(nqn("ram"))).await.unwrap();
            let queue = controller.ticket().open(1).await.unwrap();
            assert_eq!(refusal(queue.read(BAD_LBA, 2).await), Status::UNRECOVERED_READ_ERROR);
            assert_eq!(refusal(queue.read(BLOCKS, 1).await), Status::LBA_OUT_OF_RANGE);
            let smart = controller.log_page(0x02, 0, 512).await.unwrap();
            assert_eq!([smart[160], smart[176]], [count, 2 * count]);
        }
    });
}

#[test]
fn a_grown_namespace_is_announced_and_usable() {
    let fixture = Fixture::new(Limits::default());
    run(async {
        let (controller, queue) = fixture.open().await;
        let admin = |command| controller.submit(command, SharedBuf::default(), 0);
        admin(Command::new(0x09, 0).with_dword(10, 0x0b).with_dword(11, 1 << 8)).await.unwrap();
        let mut event = Box::pin(admin(Command::new(0x0c, 0)));
        assert!(poll_once(&mut event).await.is_none());
        assert_eq!(*controller.log_page(0x04, 0, 4).await.unwrap(), [0; 4]);
        assert_eq!(refusal(queue.deallocate(BLOCKS + 1, 0).await), Status::LBA_OUT_OF_RANGE);
        fixture.subsystem.grow(BLOCKS + 1).unwrap();
        assert_eq!(event.await.unwrap().result, 0x0004_0002);
        assert_eq!(*controller.log_page(0x04, 0, 4).await.unwrap(), [1, 0, 0, 0]);
        queue.deallocate(BLOCKS + 1, 0).await.unwrap();
    });
}
