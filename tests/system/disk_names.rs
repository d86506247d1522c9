//! Disks are known by the IDs that they carry, and one in trouble holds up no other.

use std::fs;

use hazel_tests::{Deployment, Mode, Service, wait_for};
use serde_json::json;

use crate::ctl::{column, ctl, json, ok, open, shell};

/// `default` holds stamp 1 on `disk0`, and `other` holds stamp 2 on `b`.
fn two_disks() -> Deployment {
    let deployment = Deployment::init(&["--size", "4M"]);
    ok(&deployment, "disk add hazel/b.img --name b --size 64M");
    ok(&deployment, "volume create other --size 4M --disks b");
    let hazel = deployment.start(Mode::Up);
    for (name, stamp) in [("default", 1), ("other", 2)] {
        open(&deployment, name).write(0..200, stamp).expect("a write");
    }
    hazel.stop();
    deployment
}

fn assert_whole(deployment: &Deployment) {
    open(deployment, "default").assert_holds(0..200, 1);
    open(deployment, "other").assert_holds(0..200, 2);
    ok(deployment, "status");
}

#[test]
fn disks_that_swap_names_are_served() {
    let deployment = two_disks();
    shell(&deployment, "cd hazel; mv disk.img spare; mv b.img disk.img; mv spare b.img");
    for mode in Mode::ALL {
        let _hazel = deployment.start(mode);
        assert_whole(&deployment);
    }
}

#[test]
fn a_disk_whose_name_has_gone_to_another_is_missing_and_comes_online_at_a_new_path() {
    let deployment = two_disks();
    shell(
        &deployment,
        "mv hazel/disk.img away; mv hazel/b.img hazel/disk.img; echo '# mine' >>hazel/remote.toml",
    );
    let hazel = deployment.start(Mode::Up);
    open(&deployment, "other").assert_holds(0..200, 2);
    assert!(ctl(&deployment, "status").failure(1, &[]).stdout.contains("disk online"));

    let advice = ctl(&deployment, "disk add away").failure(1, &["Hazel's device", "disk online"]).stderr;
    assert!(!advice.contains("erase"), "{advice}");
    deployment.only_recorded(|| {
        ctl(&deployment, "disk online disk0 --path hazel/disk.img").failure(1, &["is disk \"b\""]);
        ctl(&deployment, "disk online disk0 --path hazel/local.toml").failure(1, &["no Hazel disk"]);
        ctl(&deployment, "disk online disk0 --path nowhere").failure(1, &["cannot read"]);
    });
    assert_eq!(json(&deployment, "disk online disk0 --path away")["served"], true);
    ok(&deployment, "disk online b --path hazel/disk.img");
    assert_whole(&deployment);
    hazel.stop();

    assert!(fs::read_to_string(deployment.dir.join("remote.toml")).unwrap().ends_with("# mine\n"));
    shell(&deployment, "mv hazel/disk.img elsewhere");
    assert_eq!(json(&deployment, "disk online b --path elsewhere")["served"], false);
    let _hazel = deployment.start(Mode::Daemons);
    assert_whole(&deployment);
}

#[test]
fn a_link_to_a_disk_is_followed_afresh_each_time() {
    let deployment = two_disks();
    shell(&deployment, "mv hazel/b.img first; ln -s ../first hazel/b.img; mv first second");
    let _hazel = deployment.start(Mode::Up);
    shell(&deployment, "ln -sf ../second hazel/b.img");
    ok(&deployment, "disk online b");
    assert_whole(&deployment);
}

#[test]
fn a_scrub_goes_on_past_a_volume_that_is_down() {
    let deployment = two_disks();
    shell(&deployment, "mv hazel/disk.img away");
    let disk = hazel_tests::Disk::at(deployment.dir.join("b.img"));
    let mut hazel = deployment.start(Mode::Up);
    let found = json(&deployment, "scrub");
    assert_eq!(
        [column(&found["volumes"], "name"), column(&found["skipped"], "name")],
        [json!(["other"]), json!(["default"])]
    );
    ctl(&deployment, "scrub").failure(1, &["cannot scrub volume \"default\""]);

    hazel.terminate(Service::Up);
    let (last, _) = disk.ciphertext().pop_last().unwrap();
    disk.put(last, b"rot");
    hazel.start(Service::Up);
    ctl(&deployment, "scrub").failure(3, &["found damage", "cannot scrub volume \"default\""]);
}

#[test]
fn a_disk_that_shrinks_for_a_moment_is_a_pause() {
    for (protection, mode) in [("freshness", Mode::Up), ("freshness", Mode::Daemons), ("none", Mode::Daemons)]
    {
        let deployment = Deployment::init(&["--size", "4M", "--protection", protection]);
        let hazel = deployment.start(mode);
        let client = hazel.connect();
        client.write(0..8, 1).and_then(|()| client.flush()).unwrap();
        ok(&deployment, "scrub");
        shell(&deployment, "cp hazel/disk.img whole; truncate -s 0 hazel/disk.img");
        let read = client.spawn(async |connection| connection.read(0..8).await);
        wait_for("the store to stop", || hazel.log().contains("it has shrunk"));
        assert_eq!(json(&deployment, "status")["disks"][0]["state"], "down");
        // No recovery may see half of the copy.
        hazel.processes().for_each(|it| drop(shell(&deployment, &format!("kill -STOP {}", it.id()))));
        shell(&deployment, "cp whole hazel/disk.img");
        hazel.processes().for_each(|it| drop(shell(&deployment, &format!("kill -CONT {}", it.id()))));
        assert_eq!(read().unwrap(), [1; 8]);
        wait_for("a healthy status", || ctl(&deployment, "status").status.success());
        assert_eq!(json(&deployment, "status")["volumes"][0]["refused_reads"], 0);
    }
}
