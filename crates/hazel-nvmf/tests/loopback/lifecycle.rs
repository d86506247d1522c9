//! Discovery, access, fencing and shutdown.

use std::net::TcpListener;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use futures_lite::future::{poll_once, zip};
use hazel_buf::SharedBuf;
use hazel_nvmf::host::{Controller, Error, IoQueue, Options};
use hazel_nvmf::target::{Access, BLOCK_SIZE, Limits, Subsystem};
use hazel_nvmf::{Command, Status};
use hazel_rt::timeout;

use crate::support::*;

/// Long enough for something that should not happen to happen.
const A_WHILE: Duration = Duration::from_millis(300);

/// Starts a write that stays in the handler until it is released.
async fn hold_a_write(fixture: &Fixture, queue: &IoQueue) -> impl Future<Output = Result<(), Error>> {
    let mut write = Box::pin(queue.write(HELD_LBA, pattern(1, BLOCK_SIZE), false));
    assert!(poll_once(&mut write).await.is_none());
    until(|| fixture.ram.held.load(SeqCst) == 1).await;
    write
}

#[test]
fn a_host_discovers_and_reaches_only_its_own_subsystems() {
    let mut fixture = Fixture::new(Limits::default());
    let add = |name: &str, host| fixture.target.add_subsystem(nqn(name), Access::only([nqn(host)])).unwrap();
    add("theirs", "them").serve_blocks(namespace(0), RamService::default()).unwrap();
    let ours: Vec<_> = (0..5).map(|index| add(&format!("ours-{index}"), "us")).collect();
    let second_port = fixture.target.listen(TcpListener::bind("127.0.0.1:0").unwrap()).unwrap();
    fixture.options.host_nqn = nqn("us");
    run(async {
        let options = Options { host_nqn: nqn("us"), ..Options::discovery() };
        let entries = Controller::connect(second_port, options).await.unwrap().discover().await.unwrap();
        let expected = (ours.iter().chain([&fixture.subsystem]))
            .flat_map(|subsystem| [fixture.address, second_port].map(|port| (subsystem.nqn(), port)));
        assert!(entries.iter().map(|entry| (&entry.subsystem, entry.address)).eq(expected));

        for (name, status) in [
            ("theirs", Status::HOST_NOT_ALLOWED),
            ("nowhere", Status::INVALID_CONNECT_PARAMETERS),
            ("ours-0", Status::CONTROLLER_BUSY),
        ] {
            fixture.options.subsystem = nqn(name);
            assert_eq!(refusal(fixture.connect().await), status);
        }
        ours[0].serve_blocks(namespace(0), RamService::default()).unwrap();
        assert_eq!(fixture.connect().await.unwrap().namespace().uuid, namespace(0).uuid);
    });
}

#[test]
fn a_persistent_discovery_controller_hears_of_each_addition_and_removal() {
    let fixture = Fixture::new(Limits::default());
    run(async {
        let controller = Controller::connect(fixture.address, Options::discovery()).await.unwrap();
        let admin = |command| controller.submit(command, SharedBuf::default(), 0);
        admin(Command::new(0x09, 0).with_dword(10, 0x0b).with_dword(11, 1 << 31)).await.unwrap();
        let mut added: Option<Subsystem> = None;
        for listed in [2, 1, 2] {
            let mut event = Box::pin(admin(Command::new(0x0c, 0)));
            assert!(poll_once(&mut event).await.is_none());
            // Once a later command has been answered, the target is holding the request.
            identify(&controller, 0x01).await;
            assert!(poll_once(&mut event).await.is_none());
            match added.take() {
                None => added = Some(fixture.target.add_subsystem(nqn("new"), Access::ANY_HOST).unwrap()),
                Some(subsystem) => subsystem.remove().await,
            }
            assert_eq!(event.await.unwrap().result, 0x0070_f002);
            assert_eq!(controller.discover().await.unwrap().len(), listed);
        }
    });
}

#[test]
fn a_thousand_subsystems_are_discovered() {
    let fixture = Fixture::new(Limits::default());
    let names: Vec<_> = (0..1000).map(|index| nqn(&format!("{index:04}"))).collect();
    for name in &names {
        fixture.target.add_subsystem(name.clone(), Access::ANY_HOST).unwrap();
    }
    run(async {
        let controller = Controller::connect(fixture.address, Options::discovery()).await.unwrap();
        let entries = controller.discover().await.unwrap();
        assert!(entries.iter().map(|entry| &entry.subsystem).eq(names.iter().chain([&nqn("ram")])));
        let whole = controller.log_page(0x70, 0, 4096).await.unwrap();
        assert_eq!(*controller.log_page(0x70, 1284, 1024).await.unwrap(), whole[1284..2308]);
        assert_eq!(*controller.log_page(0x70, u64::MAX - 3, 8).await.unwrap(), [0; 8]);
    });
}

#[test]
fn the_name_of_a_removed_subsystem_can_be_served_again() {
    let mut fixture = Fixture::new(Limits::default());
    fixture.options.subsystem = nqn("reused");
    run(async {
        for _ in 0..2 {
            let subsystem = fixture.target.add_subsystem(nqn("reused"), Access::ANY_HOST).unwrap();
            subsystem.serve_blocks(namespace(0), RamService::default()).unwrap();
            let (_controller, queue) = fixture.open().await;
            assert!(*queue.read(0, 1).await.unwrap() == [0; BLOCK_SIZE]);
            queue.write(0, pattern(1, BLOCK_SIZE), false).await.unwrap();
            subsystem.remove().await;
        }
    });
}

#[test]
fn a_late_write_cannot_undo_its_successors() {
    let fixture = Fixture::new(Limits::default());
    run(async {
        let (old, old_queue) = fixture.open().await;
        let late = hold_a_write(&fixture, &old_queue).await;
        old.close();
        assert!(matches!(late.await, Err(Error::Closed)));

        let (_new, queue) = fixture.open().await;
        let mut write = Box::pin(queue.write(HELD_LBA, pattern(2, BLOCK_SIZE), false));
        assert!(timeout(A_WHILE, &mut write).await.is_err());
        let stranger = Controller::connect(fixture.address, Options::new(nqn("ram"))).await.unwrap();
        stranger.ticket().open(1).await.unwrap().flush().await.unwrap();
        fixture.ram.release();
        write.await.unwrap();
        assert!(*queue.read(HELD_LBA, 1).await.unwrap() == *pattern(2, BLOCK_SIZE));
    });
}

#[test]
fn a_host_may_connect_twice_and_one_path_waits_for_the_other_to_drain() {
    let mut fixture = Fixture::new(Limits::default());
    fixture.options.io_queues = 2;
    run(async {
        let (first, first_queue) = fixture.open().await;
        let (_second, second_queue) = fixture.open().await;
        second_queue.flush().await.unwrap();
        let spare = first.ticket().open(2).await.unwrap();
        drop(hold_a_write(&fixture, &first_queue).await);

        first_queue.close();
        assert!(matches!(spare.closed().await, Error::Disconnected));
        let mut flush = Box::pin(second_queue.flush());
        assert!(timeout(A_WHILE, &mut flush).await.is_err());
        first.shutdown().await.unwrap();
        fixture.ram.release();
        flush.await.unwrap();
    });
}

#[test]
fn shutdown_lets_started_commands_finish_and_answers_them() {
    let mut fixture = Fixture::new(Limits::default());
    fixture.options.io_queues = 2;
    run(async {
        let (controller, queue) = fixture.open().await;
        let idle = controller.ticket().open(2).await.unwrap();
        let write = hold_a_write(&fixture, &queue).await;
        assert!(timeout(A_WHILE, fixture.target.shutdown()).await.is_err());
        idle.closed().await;
        controller.log_page(0x02, 0, 4).await.unwrap();
        fixture.ram.release();
        zip(write, fixture.target.shutdown()).await.0.unwrap();
        controller.closed().await;
        until(|| TcpListener::bind(fixture.address).is_ok()).await;
    });
}

#[test]
fn removing_a_subsystem_ends_its_controllers_and_waits_for_their_commands() {
    let fixture = Fixture::new(Limits::default());
    run(async move {
        let (controller, queue) = fixture.open().await;
        drop(hold_a_write(&fixture, &queue).await);
        let mut removed = Box::pin(fixture.subsystem.remove());
        controller.closed().await;
        assert!(timeout(A_WHILE, &mut removed).await.is_err());
        fixture.ram.release();
        removed.await;
        let again = Controller::connect(fixture.address, fixture.options).await;
        assert_eq!(refusal(again), Status::INVALID_CONNECT_PARAMETERS);
        drop((fixture.target, fixture.workers));
    });
}

#[test]
fn a_command_that_times_out_closes_its_queue() {
    let mut fixture = Fixture::new(Limits::default());
    fixture.options.command_timeout = Some(A_WHILE);
    run(async {
        let (_controller, queue) = fixture.open().await;
        assert!(matches!(queue.write(HELD_LBA, pattern(1, BLOCK_SIZE), false).await, Err(Error::TimedOut)));
        assert!(matches!(queue.flush().await, Err(Error::TimedOut)));
    });
}
