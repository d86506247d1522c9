//! A file system that fills up.

use std::fs;

use hazel_nvmf::Status;
use hazel_tests::{Client, Deployment, Mode, Tmpfs, isolated, refusal, wait_for};

const CHUNK: u64 = 16;
/// More than the file system has.
const SECTORS: u64 = 16_384;

/// Writes from `first` on until Hazel says that there is no space, and returns where that was.
fn write_until_full(client: &Client, first: u64) -> u64 {
    for sector in (first..SECTORS).step_by(16) {
        if let error @ Err(_) = client.write(sector..sector + CHUNK, 1) {
            assert_eq!(refusal(error), Status::CAPACITY_EXCEEDED);
            return sector;
        }
    }
    panic!("the file system never filled up");
}

/// The room that has come back may take a moment to be noticed.
fn write_when_there_is_room(client: &Client, first: u64, count: u64) {
    wait_for("writes to work again", || match client.write(first..first + count, 2) {
        Ok(()) => true,
        error => {
            assert_eq!(refusal(error), Status::CAPACITY_EXCEEDED);
            false
        }
    });
    client.flush().expect("a flush");
    client.assert_holds(first..first + count, 2);
}

fn rides_out_a_full_file_system(deployment: &Deployment, tmpfs: &Tmpfs, mode: Mode) {
    let ballast = tmpfs.path().join("ballast");
    fs::write(&ballast, vec![1; 8 << 20]).expect("room for ballast");
    let hazel = deployment.start(mode);
    let client = hazel.connect();
    let end = write_until_full(&client, 0);
    assert!(end > 2000, "it was full after {end} sectors");
    client.flush().expect("a flush needs no space");
    client.assert_holds(0..end, 1);
    let refused = client.read(end..end + CHUNK).expect("a refused write damages nothing");
    assert!(refused.iter().all(|&stamp| stamp <= 1));
    drop((client, hazel));

    // A start after a crash, and then one after a stop, with not a byte free.
    for (round, trimmed) in [0..CHUNK, 0..2 * CHUNK].into_iter().enumerate() {
        tmpfs.fill(&format!("filler {round}"));
        let hazel = deployment.start(mode);
        let client = hazel.connect();
        client.assert_holds(trimmed.end..end, 1);
        let taken = write_until_full(&client, end);
        client.write(end - CHUNK..end, 1).expect("an overwrite needs no space");
        client.trim(end..taken + CHUNK).expect("a trim needs no space");
        client.trim(trimmed.clone()).and_then(|()| client.flush()).expect("a trim needs no space");
        client.assert_holds(trimmed, 0);
        hazel.stop();
    }

    tmpfs.fill("last filler");
    let hazel = deployment.start(mode);
    let client = hazel.connect();
    fs::remove_file(ballast).expect("the ballast exists");
    write_when_there_is_room(&client, end, 1000);

    // The tenant can make room too.
    let second_end = write_until_full(&client, end + 1000);
    client.trim(0..2000).and_then(|()| client.flush()).expect("a trim needs no space");
    write_when_there_is_room(&client, second_end, 1000);
    hazel.stop();

    let hazel = deployment.start(mode);
    let client = hazel.connect();
    for (sectors, stamp) in [(0..2000, 0), (2000..end, 1), (end..end + 1000, 2), (end + 1000..second_end, 1)]
    {
        client.assert_holds(sectors, stamp);
    }
}

#[test]
fn the_disk_alone_is_on_a_full_file_system() {
    isolated(|| {
        for mode in Mode::ALL {
            let tmpfs = Tmpfs::mount("32M");
            let disk = tmpfs.path().join("disk");
            let deployment = Deployment::init(&["--size", "64M", "--disk", disk.to_str().unwrap()]);
            rides_out_a_full_file_system(&deployment, &tmpfs, mode);
        }
    });
}

#[test]
fn the_whole_deployment_is_on_a_full_file_system() {
    isolated(|| {
        for mode in Mode::ALL {
            let (tmpfs, mut deployment) = (Tmpfs::mount("32M"), Deployment::planned());
            deployment.dir = tmpfs.path().join("hazel");
            deployment.try_init(&["--size", "64M"]).success();
            rides_out_a_full_file_system(&deployment, &tmpfs, mode);
        }
    });
}

#[test]
fn an_init_without_room_says_so_and_leaves_nothing() {
    isolated(|| {
        for size in ["8K", "44K", "1M"] {
            let (tmpfs, mut deployment) = (Tmpfs::mount(size), Deployment::planned());
            deployment.dir = tmpfs.path().join("hazel");
            deployment.try_init(&[]).failure(1, &["No space left"]);
            assert_eq!(fs::read_dir(tmpfs.path()).unwrap().count(), 0);
        }
    });
}
