//! A disk that changes under a running Hazel: each read is right or refused.

use std::collections::BTreeMap;
use std::ops::Range;

use hazel_nvmf::Status;
use hazel_tests::{
    Block, Client, Deployment, Disk, Hazel, Mode, SECTOR, Service, Stamp, is_ciphertext, refusal, wait_for,
};

/// Sectors in a set.
const SET: u64 = 96;

/// The number of the set that a block describes, if it is a set sector.
fn described_set(block: &Block) -> Option<u64> {
    block.starts_with(b"HazelSet").then(|| u64::from_le_bytes(*block[16..].first_chunk().expect("a block")))
}

/// Whether it is a set sector or a leaf page of the disk's label, the first volume that a new disk gets.
pub(crate) fn is_of_label(block: &Block) -> bool {
    [b"HazelSet", b"HazelLef"].iter().any(|magic| block.starts_with(*magic)) && block[12..16] == [0; 4]
}

fn flipped(block: &Block, byte: usize) -> Block {
    let mut block = block.clone();
    block[byte] ^= 0x10;
    block
}

/// Writes a sector, and finds its place and its ciphertext by what changes on the disk.
pub(crate) fn watch_write(client: &Client, disk: &Disk, sector: u64, stamp: Stamp) -> (u64, Block) {
    let mut changed = disk.written_by(|| {
        client.write(sector..sector + 1, stamp).and_then(|()| client.flush()).expect("a write")
    });
    assert_eq!(changed.len(), 1, "a sector is written once");
    changed.remove(0)
}

#[track_caller]
fn assert_refused(client: &Client, sectors: Range<u64>) {
    let status = refusal(client.read(sectors));
    assert!(status == Status::UNRECOVERED_READ_ERROR && !status.is_retryable(), "{status}");
}

/// Returns how many sectors were refused.
#[track_caller]
fn assert_right_or_refused(client: &Client, sectors: Range<u64>, stamp: Stamp) -> usize {
    let is_refused = |&sector: &u64| match client.read(sector..sector + 1) {
        Ok(found) => {
            assert_eq!(found, [stamp], "sector {sector}");
            false
        }
        refused => {
            assert_eq!(refusal(refused), Status::UNRECOVERED_READ_ERROR);
            true
        }
    };
    sectors.filter(is_refused).count()
}

/// Flips sector 10, moves 21 onto 20, zeroes 30 and, if asked, replays 40.
fn damaged_sectors_are_refused_until_rewritten(mode: Mode, protection: &str, victims: &[u64]) {
    let deployment = Deployment::init(&["--size", "4M", "--protection", protection]);
    let (hazel, disk) = (deployment.start(mode), deployment.disk());
    let client = hazel.connect();
    let old = watch_write(&client, &disk, 40, 1);
    client.write(0..SET, 2).expect("a write");
    let [flip, onto, moved, zero, replay] =
        [10, 20, 21, 30, 40].map(|sector| watch_write(&client, &disk, sector, 2));
    disk.put(flip.0, &flipped(&flip.1, SECTOR - 1));
    disk.put(onto.0, &moved.1);
    disk.put(zero.0, &[0; SECTOR]);
    if victims.contains(&40) {
        disk.put(replay.0, &old.1);
    }

    let check = |hazel: &Hazel| {
        let client = hazel.connect();
        for &sector in victims {
            assert_refused(&client, sector..sector + 1);
            hazel.gateway().wait_log(&[&format!("sector {sector} is refused"), "forged, moved or stale"]);
        }
        assert_refused(&client, 0..16);
        assert_eq!(assert_right_or_refused(&client, 0..SET, 2), victims.len());
    };
    check(&hazel);
    hazel.stop();
    let hazel = deployment.start(mode);
    check(&hazel);

    let client = hazel.connect();
    victims.iter().for_each(|&sector| client.write(sector..sector + 1, 2).expect("a write"));
    client.assert_holds(0..SET, 2);
}

#[test]
fn up_refuses_flipped_moved_zeroed_and_replayed_sectors() {
    damaged_sectors_are_refused_until_rewritten(Mode::Up, "freshness", &[10, 20, 30, 40]);
}

#[test]
fn the_daemons_refuse_flipped_moved_zeroed_and_replayed_sectors() {
    damaged_sectors_are_refused_until_rewritten(Mode::Daemons, "freshness", &[10, 20, 30, 40]);
}

#[test]
fn integrity_refuses_flipped_moved_and_zeroed_sectors() {
    damaged_sectors_are_refused_until_rewritten(Mode::Up, "integrity", &[10, 20, 30]);
}

#[test]
fn a_trimmed_sector_cannot_be_brought_back() {
    let deployment = Deployment::init(&["--size", "4M"]);
    let (hazel, disk) = (deployment.start(Mode::Up), deployment.disk());
    let client = hazel.connect();
    let (place, ciphertext) = watch_write(&client, &disk, 7, 1);
    client.trim(7..8).and_then(|()| client.flush()).unwrap();
    hazel.stop();
    let hazel = deployment.start(Mode::Up);
    disk.put(place, &ciphertext);
    hazel.connect().assert_holds(0..SET, 0);
}

#[derive(Clone, Copy, Debug)]
enum Attack {
    Flip,
    Move,
    Zero,
    /// Of the set sector together with its data, which agree with each other.
    Replay,
}

fn attack_set_one(attack: Attack, disk: &Disk, old: &BTreeMap<u64, Block>) {
    let now = disk.blocks();
    let find = |set| old.values().find(|block| described_set(block) == Some(set)).expect("a set sector");
    for (&number, block) in &now {
        match (attack, described_set(block)) {
            (Attack::Flip, Some(1)) => disk.put(number, &flipped(block, 2000)),
            (Attack::Move, Some(1)) => disk.put(number, find(2)),
            (Attack::Zero, Some(1)) => disk.put(number, &[0; SECTOR]),
            (Attack::Replay, Some(1)) => {
                disk.put(number, find(1));
                let data = old
                    .iter()
                    .filter(|(at, block)| is_ciphertext(block) && now.get(at).is_none_or(is_ciphertext));
                data.for_each(|(&at, block)| disk.put(at, block));
            }
            _ => {}
        }
    }
}

fn a_damaged_set_sector_costs_only_its_set(attack: Attack, mode: Mode) {
    let deployment = Deployment::init(&["--size", "4M"]);
    let write_and_stop = |sectors, stamp| {
        let hazel = deployment.start(mode);
        hazel.connect().write(sectors, stamp).expect("a write");
        hazel.stop();
    };
    write_and_stop(0..3 * SET, 1);
    let old = deployment.disk().blocks();
    write_and_stop(SET..2 * SET, 2);

    // After a start nothing is cached, so these reads depend on the disk.
    let hazel = deployment.start(mode);
    attack_set_one(attack, &deployment.disk(), &old);
    let client = hazel.connect();
    assert_refused(&client, SET..SET + 1);
    hazel.gateway().wait_log(&["sector 96 is refused", "the metadata that describes it is damaged"]);
    assert_eq!(assert_right_or_refused(&client, SET..2 * SET, 2), 96);
    client.write(SET..SET + 4, 3).expect("a write");
    hazel.stop();

    let hazel = deployment.start(mode);
    let client = hazel.connect();
    client.assert_holds(0..SET, 1);
    client.assert_holds(SET..SET + 4, 3);
    assert_refused(&client, SET + 4..SET + 5);
    client.assert_holds(2 * SET..3 * SET, 1);
    client.write(SET + 4..2 * SET, 3).expect("a write");
    hazel.stop();
    deployment.start(mode).connect().assert_holds(SET..2 * SET, 3);
}

#[test]
fn a_flipped_set_sector_costs_only_its_set() {
    a_damaged_set_sector_costs_only_its_set(Attack::Flip, Mode::Up);
}

#[test]
fn a_moved_set_sector_costs_only_its_set() {
    a_damaged_set_sector_costs_only_its_set(Attack::Move, Mode::Daemons);
}

#[test]
fn a_zeroed_set_sector_costs_only_its_set() {
    a_damaged_set_sector_costs_only_its_set(Attack::Zero, Mode::Up);
}

#[test]
fn a_set_that_is_replayed_whole_is_refused() {
    for mode in Mode::ALL {
        a_damaged_set_sector_costs_only_its_set(Attack::Replay, mode);
    }
}

#[test]
fn a_disk_that_is_rolled_back_while_it_is_served_shows_no_old_data() {
    let deployment = Deployment::init(&["--size", "4M"]);
    let (mut hazel, disk) = (deployment.start(Mode::Up), deployment.disk());
    let client = hazel.connect();
    client.write(0..2 * SET, 1).and_then(|()| client.flush()).unwrap();
    let old = disk.blocks();
    client.write(0..2 * SET, 2).and_then(|()| client.flush()).unwrap();
    disk.restore(&old);
    assert_eq!(assert_right_or_refused(&client, 0..2 * SET, 2), 192);

    // A stop writes a checkpoint from memory, which leaves the old data as the only trace.
    hazel.terminate(Service::Up);
    hazel.start(Service::Up);
    assert_eq!(assert_right_or_refused(&hazel.connect(), 0..2 * SET, 2), 192);
}

#[test]
fn random_damage_to_metadata_never_shows_wrong_data() {
    let (deployment, mut rng) = (Deployment::init(&["--size", "4M"]), fastrand::Rng::with_seed(1));
    let (mut hazel, disk) = (deployment.start(Mode::Up), deployment.disk());
    let (mut history, mut alarms) = (Vec::new(), 0);
    for stamp in 1..=30 {
        let client = hazel.connect();
        client.write(0..2 * SET, stamp).and_then(|()| client.flush()).unwrap();
        if rng.bool() {
            hazel.kill(Service::Up)
        } else {
            hazel.terminate(Service::Up)
        }

        let intact = disk.blocks();
        history.extend(
            intact.iter().filter(|(_, block)| !is_ciphertext(block)).map(|(&at, block)| (at, block.clone())),
        );
        for _ in 0..history.len().min(40) {
            let (number, old) = &history[rng.usize(..history.len())];
            disk.put(*number, &if rng.bool() { old.clone() } else { flipped(old, rng.usize(..SECTOR)) });
        }
        let process = hazel.adopt(Service::Up, deployment.spawn(Service::Up));
        wait_for("a verdict on the disk", || !process.is_running() || process.is_ready());
        if !process.is_ready() {
            process.wait().failure(3, &["disk.img"]);
            alarms += 1;
            disk.restore(&intact);
            hazel.start(Service::Up);
            hazel.connect().assert_holds(0..2 * SET, stamp);
        }
        alarms += assert_right_or_refused(&hazel.connect(), 0..2 * SET, stamp);
    }
    assert!(alarms > 0, "the damage never reached anything that matters");
}
