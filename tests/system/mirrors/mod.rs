//! Volumes with several copies.

mod chaos;
mod healing;
mod moves;
mod outages;
mod standby;

use hazel_tests::{Client, Deployment, Disk, Hazel, Mode, Model, Port, Process, wait_for};
use serde_json::{Value, json};

use crate::ctl::{another, attach, column, ctl, json, ok, open};

/// One whose gateway gives up on a copy after a second.
fn impatient() -> Deployment {
    let deployment = Deployment::init(&["--size", "4M"]);
    deployment.set("local.toml", "drop_copy_seconds", 1);
    deployment
}

fn add_disk(deployment: &Deployment, name: &str) -> Disk {
    ok(deployment, &format!("disk add {name}.img --name {name} --size 64M"));
    Disk::at(deployment.root().join(format!("{name}.img")))
}

/// Starts a server of this name, with a disk of this name.
fn add_server(deployment: &Deployment, name: &str) -> (Process, Port) {
    let server = another(deployment, name, "remote");
    ok(deployment, &format!("--dir {name} disk add {name}/disk.img --name {name} --size 64M"));
    server
}

/// Starts a deployment with the volume `m` of 16M on the disks `a` and `b`.
fn start_mirrored(deployment: &Deployment, mode: Mode) -> (Hazel<'_>, [Disk; 2], Client) {
    let hazel = deployment.start(mode);
    let disks = ["a", "b"].map(|name| add_disk(deployment, name));
    ok(deployment, "volume create m --size 16M --copies 2 --disks a,b");
    (hazel, disks, open(deployment, "m"))
}

/// One field of each of a volume's copies.
fn copies(deployment: &Deployment, volume: &str, field: &str) -> Value {
    column(&json(deployment, &format!("volume show {volume}"))["copies"], field)
}

#[track_caller]
pub(crate) fn await_states(deployment: &Deployment, volume: &str, states: &[&str]) {
    wait_for(&format!("copies that are {states:?}"), || copies(deployment, volume, "state") == json!(states));
}

/// Drops every other copy, so that what is read next is this one's.
fn keep_only(deployment: &Deployment, volume: &str, disk: &str) {
    let others: Vec<String> = serde_json::from_value(copies(deployment, volume, "disk")).expect("names");
    let others = Vec::from_iter(others.into_iter().filter(|other| other != disk)).join(",");
    ok(deployment, &format!("volume set {volume} --copies 1 --disks {others}"));
    assert_eq!(copies(deployment, volume, "disk"), json!([disk]));
}

#[test]
fn a_striped_mirror_spreads_over_servers_and_survives_a_crash() {
    let (deployment, model) = (impatient(), Model::new(1, 4096));
    let hazel = deployment.start(Mode::Daemons);
    let _far = add_server(&deployment, "far");
    for name in ["a", "b", "c"] {
        add_disk(&deployment, name);
    }
    ok(&deployment, "volume create chosen --size 4M --copies 2");
    assert!(copies(&deployment, "chosen", "disk").as_array().unwrap().contains(&"far".into()));

    ok(&deployment, "volume create wide --size 16M --copies 2 --disks a,far,b,c");
    assert_eq!(copies(&deployment, "wide", "stripe"), json!([0, 0, 1, 1]));
    let client = attach(&deployment, "wide");
    model.exercise(&client, 2000);
    client.flush().unwrap();
    drop(hazel);
    let _hazel = deployment.start(Mode::Daemons);
    await_states(&deployment, "wide", &["current"; 4]);
    model.check(&open(&deployment, "wide"));
    ok(&deployment, "scrub");
    assert!(ok(&deployment, "status").contains("copy of stripe 1 on \"c\": current"));
}

#[test]
fn what_cannot_be_made_safe_is_refused_by_name() {
    let deployment = impatient();
    let (_hazel, ..) = start_mirrored(&deployment, Mode::Up);
    ok(&deployment, "volume create lone --size 4M --disks a --detached");
    for (line, words) in [
        ("volume create x --size 4M --copies 4", "1 to 3 copies"),
        ("volume create x --size 4M --copies 0", "1 to 3 copies"),
        ("volume create x --size 4M --copies 2 --disks a", "2 disks for each stripe"),
        ("volume create x --size 4M --copies 2 --disks a,a", "given twice"),
        ("volume create x --size 4M --copies 2 --protection integrity", "need protection freshness"),
        ("volume set m --copies 3 --disks a", "has a copy of volume \"m\" already"),
        ("volume set m --copies 1 --disks disk0", "of the disks that each stripe"),
        ("volume set lone --copies 2", "is not attached"),
        ("disk drain a", "is not attached"),
        ("disk remove b", "still holds"),
        ("attach m --standby", "another gateway than the active one"),
    ] {
        let exit = ctl(&deployment, line);
        assert!(!exit.status.success() && exit.stderr.contains(words), "{line}: {exit:?}");
    }
    ok(&deployment, "detach m --force");
    ctl(&deployment, "attach m --shared").failure(1, &["several copies", "--standby"]);
    ok(&deployment, "attach lone --shared");
    ctl(&deployment, "volume set lone --copies 2").failure(1, &["is shared"]);
}
