//! Damage to one copy, and disks that are rolled back.

use hazel_tests::{Deployment, Disk, Mode, SECTOR, wait_for};

use super::{await_states, copies, impatient, keep_only, start_mirrored};
use crate::ctl::{ctl, events, json, ok, open};
use crate::snapshots::{after, stamps};

/// Makes a write, and returns the blocks that have its ciphertext on each disk.
fn locate(disks: &[Disk; 2], write: impl FnOnce()) -> [Vec<u64>; 2] {
    let mut on_second = Vec::new();
    let on_first = disks[0].written_by(|| on_second = disks[1].written_by(write));
    let shared = |own: &[(u64, Vec<u8>)], other: &[(u64, Vec<u8>)]| {
        own.iter()
            .filter(|(_, block)| other.iter().any(|(_, same)| same == block))
            .map(|(at, _)| *at)
            .collect()
    };
    [shared(&on_first, &on_second), shared(&on_second, &on_first)]
}

fn mended(deployment: &Deployment) -> Vec<u64> {
    serde_json::from_value(copies(deployment, "m", "mended")).expect("numbers")
}

#[test]
fn copies_that_are_damaged_in_different_sectors_mend_each_other() {
    for mode in Mode::ALL {
        let deployment = impatient();
        let (_hazel, disks, client) = start_mirrored(&deployment, mode);
        let write = |sector| {
            locate(&disks, || client.write(sector..sector + 1, 1).and_then(|()| client.flush()).unwrap())
        };
        let places = [0, 1, 2, 100, 200].map(write);
        for (disk, sector) in [(0, 0), (1, 1), (0, 3), (0, 4), (1, 4)] {
            disks[disk].put(places[sector][disk][0], &[7; SECTOR]);
        }
        client.assert_holds(0..3, 1);
        assert_eq!(mended(&deployment), [4096, 4096]);

        // Nothing can mend a sector that is damaged in both.
        client.read(200..201).unwrap_err();
        let scrubbed = json(&deployment, "scrub m");
        assert_eq!(scrubbed["volumes"][0]["damaged"].as_array().map(Vec::len), Some(1), "{scrubbed}");
        assert_eq!(mended(&deployment), [8192, 4096]);
        assert!(ok(&deployment, "status").contains("copy on \"a\": current; 8.00 KiB mended"));
        keep_only(&deployment, "m", "a");
        client.assert_holds(0..3, 1);
        client.assert_holds(100..101, 1);
    }
}

#[test]
fn a_scrub_mends_a_snapshot_and_a_copy_that_leaves_mends_those_that_stay() {
    let deployment = impatient();
    let (_hazel, disks, client) = start_mirrored(&deployment, Mode::Up);
    let write = |sector| {
        locate(&disks, || client.write(sector..sector + 1, 1).and_then(|()| client.flush()).unwrap())
    };
    let places = [0, 1].map(write);
    ok(&deployment, "snapshot create m@one");
    disks[0].put(places[0][0][0], &[7; SECTOR]);
    ok(&deployment, "scrub");
    assert_eq!(disks[0].blocks()[&places[0][0][0]], disks[1].blocks()[&places[0][1][0]]);

    disks[0].put(places[1][0][0], &[7; SECTOR]);
    keep_only(&deployment, "m", "a");
    assert_eq!(stamps(&deployment, "m@one"), after(4096, &[(0..2, 1)]));
    ok(&deployment, "scrub");
}

#[test]
fn a_disk_that_was_rolled_back_is_taken_back_with_its_snapshots_and_keeps_an_alarm() {
    for (mode, is_clean) in [(Mode::Up, true), (Mode::Daemons, false)] {
        let deployment = impatient();
        let (hazel, disks, client) = start_mirrored(&deployment, mode);
        client.write(0..4096, 1).unwrap();
        ok(&deployment, "snapshot create m@old");
        hazel.stop();
        let old = disks[0].blocks();

        let hazel = deployment.start(mode);
        let client = open(&deployment, "m");
        client.write(100..120, 2).unwrap();
        ok(&deployment, "snapshot create m@new");
        client.write(110..130, 3).and_then(|()| client.trim(0..8)).and_then(|()| client.flush()).unwrap();
        if is_clean {
            drop(hazel.stop())
        } else {
            drop(hazel)
        }
        disks[0].restore(&old);

        let _hazel = deployment.start(mode);
        wait_for("a salvage", || !events(&deployment, "salvaged").is_empty());
        await_states(&deployment, "m", &["current"; 2]);
        let resynced = copies(&deployment, "m", "resynced")[0].as_u64().unwrap();
        assert!((1..=(16 << 20) * 3 / 100).contains(&resynced), "{resynced}");
        assert!(ok(&deployment, "status").contains("ALARM"));
        ok(&deployment, "disk clear a");
        assert!(!ok(&deployment, "status").contains("ALARM"));

        keep_only(&deployment, "m", "a");
        assert_eq!(stamps(&deployment, "m@old"), after(4096, &[(0..4096, 1)]));
        assert_eq!(stamps(&deployment, "m@new"), after(4096, &[(0..4096, 1), (100..120, 2)]));
        let expected = after(4096, &[(8..4096, 1), (100..120, 2), (110..130, 3)]);
        assert_eq!(open(&deployment, "m").read(0..4096).unwrap(), expected);
    }
}

#[test]
fn a_refused_disk_that_has_an_only_copy_waits_for_the_operator_and_its_mirrors_are_not_believed() {
    let deployment = impatient();
    let (hazel, disks, client) = start_mirrored(&deployment, Mode::Up);
    ok(&deployment, "volume create lone --size 4M --disks a");
    client.write(0..8, 1).unwrap();
    hazel.stop();
    let old = disks[0].blocks();
    let hazel = deployment.start(Mode::Up);
    open(&deployment, "m").write(0..8, 2).unwrap();
    hazel.stop();
    disks[0].restore(&old);

    let hazel = deployment.start(Mode::Up);
    await_states(&deployment, "m", &["stale", "current"]);
    ctl(&deployment, "status").failure(3, &["refused"]);
    assert!(events(&deployment, "salvaged").is_empty());
    hazel.stop();
    ok(&deployment, "salvage --disk a --yes");
    let _hazel = deployment.start(Mode::Up);
    await_states(&deployment, "m", &["current"; 2]);
    keep_only(&deployment, "m", "a");
    open(&deployment, "m").assert_holds(0..8, 2);
}
