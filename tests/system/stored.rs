//! Deployments as a release has left them, which every later one must open. `tests/stored` is only ever added to.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use hazel_tests::{Deployment, Hazel, Mode, Process, Service, isolated, repository};
use serde_json::json;

use crate::ctl::{attach, column, ctl, json, ok, open, shell, typed, with_passphrase};
use crate::mirrors::await_states;
use crate::snapshots::{after, stamps};

const KINDS: [(&str, &str); 4] =
    [("plain", "stopped"), ("plain", "killed"), ("inline", "stopped"), ("inline", "killed")];
const ALICE: &str = "--credential alice.pem small --host nqn.2026-01.test:alice";

pub(crate) fn archives() -> PathBuf {
    repository().join("tests/stored")
}

/// The ports in the stored settings are free, since each test has a network of its own.
pub(crate) fn unpack(archive: &Path) -> Deployment {
    let deployment = Deployment::planned();
    shell(&deployment, &format!("tar --extract --no-same-owner --file {archive:?}"));
    deployment.set("local.toml", "listen", vec![deployment.listen.to_string()]);
    if deployment.state().exists() {
        ok(&deployment, "move-keys");
    }
    deployment
}

fn assert_whole(deployment: &Deployment, hazel: &Hazel) {
    assert_eq!(hazel.connect().read(0..5).expect("a read"), [1, 2, 0, 1, 0]);
    assert_eq!(open(deployment, "wide").read(62..67).expect("a read"), [0, 3, 3, 4, 0]);
    assert_eq!(json(deployment, "volume show small")["sector_size"], 512);
    assert_eq!(
        column(&json(deployment, "--credential alice.pem host list")["hosts"], "rule"),
        json!(["authenticated"])
    );
    let generations = |name| json(deployment, &format!("volume show {name}"))["key_generations"].clone();
    assert_eq!(["default", "wide", "small"].map(generations), [2, 1, 1]);
    ok(deployment, "scrub");
}

/// What deployments hold since 0.2.0: a mirror, its snapshot, a clone of that, a schedule and an archive.
fn add_relatives(deployment: &Deployment) {
    ok(deployment, "volume create twin --size 64K --copies 2");
    open(deployment, "twin").write(0..4, 6).expect("a write");
    for line in [
        "snapshot create twin@first",
        "volume clone twin@first child",
        "archive push twin@first archive",
        "schedule set twin --every 24h",
    ] {
        ok(deployment, line);
    }
}

fn assert_relatives(deployment: &Deployment) {
    assert_eq!(open(deployment, "twin").read(0..5).expect("a read"), [6, 7, 6, 6, 0]);
    assert_eq!(open(deployment, "child").read(0..5).expect("a read"), [6, 6, 8, 6, 0]);
    await_states(deployment, "twin", &["current", "current"]);
    assert!(ok(deployment, "schedule list").contains("twin"));
    assert_eq!(stamps(deployment, "twin@first"), after(16, &[(0..4, 6)]));
    ok(deployment, "archive verify archive");
}

/// Stores this version's deployments, with `cargo test --workspace --test system -- --ignored store_this_version`.
#[test]
#[ignore = "it writes to the repository, once for each release that changes a format"]
fn store_this_version() {
    for (layout, end) in KINDS {
        let archive = archives().join(format!("{}-{layout}-{end}.tar.gz", env!("CARGO_PKG_VERSION")));
        assert!(!archive.exists(), "{archive:?} is never replaced");
        let emulate = if layout == "inline" { "--emulate-metadata" } else { "" };
        let deployment =
            Deployment::init(&format!("--size 4M {emulate}").split_whitespace().collect::<Vec<_>>());
        // So that they open for as long as there are tests.
        deployment.set("kbs.toml", "certificate_seconds", i64::from(u32::MAX));
        for line in ["renew", &format!("disk add hazel/more.img --size 4M {emulate}"), "tenant create alice"]
        {
            ok(&deployment, line);
        }
        ok(&deployment, "volume create wide --size 1T --protection integrity --disks disk0,disk1");
        ok(&deployment, "--credential alice.pem volume create small --size 1M --sector-size 512");
        let hazel = deployment.start(Mode::Daemons);
        hazel.connect().write(0..4, 1).unwrap();
        open(&deployment, "wide").write(63..65, 3).unwrap();
        drop(attach(&deployment, ALICE));
        add_relatives(&deployment);
        hazel.stop();
        ok(&deployment, "volume rotate default");
        with_passphrase(&deployment, "backup saved");
        let hazel = deployment.start(Mode::Daemons);
        let client = hazel.connect();
        client.write(1..2, 2).and_then(|()| client.flush()).and_then(|()| client.trim(2..3)).unwrap();
        open(&deployment, "wide").write(65..66, 4).unwrap();
        open(&deployment, "twin").write(1..2, 7).unwrap();
        open(&deployment, "child").write(2..3, 8).unwrap();
        if end == "stopped" {
            drop(hazel.stop())
        } else {
            drop(hazel)
        }
        shell(
            &deployment,
            &format!(
                "tar --create --gzip --sparse --owner 0 --group 0 --file {archive:?} hazel state alice.pem saved archive"
            ),
        );
    }
}

#[test]
fn each_stored_deployment_and_its_backup_open_whole() {
    isolated(|| {
        let archives: Vec<_> = fs::read_dir(archives()).unwrap().map(|entry| entry.unwrap().path()).collect();
        assert!(archives.len() >= KINDS.len());
        for archive in archives {
            println!("{archive:?}");
            let deployment = unpack(&archive);
            let is_first_release = archive.file_name().unwrap().to_str().unwrap().starts_with("0.1.0-");
            let check = |hazel: &Hazel| {
                assert_whole(&deployment, hazel);
                let volumes = json(&deployment, "volume list")["volumes"].as_array().unwrap().len();
                assert_eq!(volumes, if is_first_release { 3 } else { 5 });
                if !is_first_release {
                    assert_relatives(&deployment);
                }
            };
            let hazel = deployment.start(Mode::Up);
            check(&hazel);
            hazel.connect().write(100..200, 5).unwrap();
            hazel.stop();
            shell(&deployment, "rm -rf hazel/trusted/kbs hazel/trusted/store.key state");
            with_passphrase(&deployment, "restore saved");
            let hazel = deployment.start(Mode::Daemons);
            check(&hazel);
            if !is_first_release {
                ok(&deployment, "archive pull archive twin@first pulled");
                assert_eq!(stamps(&deployment, "pulled"), stamps(&deployment, "twin@first"));
            }
        }
    });
}

#[test]
fn the_keys_of_the_first_release_move_out_wherever_that_is_killed() {
    isolated(|| {
        for ((layout, end), step) in KINDS.into_iter().zip([3, 7, 13, 29]) {
            let deployment = unpack(&archives().join(format!("0.1.0-{layout}-{end}.tar.gz")));
            assert!(ctl(&deployment, "doctor").stdout.contains("move-keys"));
            for time_limit in (0..).step_by(step) {
                let mut process = Process::spawn(&mut typed(&deployment, "move-keys"));
                std::thread::sleep(Duration::from_millis(time_limit));
                if !process.is_running() {
                    process.wait().success();
                    break;
                }
            }
            assert_eq!(
                shell(&deployment, "grep -rl 'PRIVATE KEY' hazel || true; find hazel -name store.key"),
                ""
            );
            assert!(!ctl(&deployment, "doctor").stdout.contains(" move-keys`"));
            assert_whole(&deployment, &deployment.start(Mode::Up));

            shell(&deployment, "rm -r hazel/trusted/kbs state");
            with_passphrase(&deployment, "restore saved");
            assert_whole(&deployment, &deployment.start(Mode::Daemons));
        }
    });
}

/// Raises a record's version at `version`, and mends the checksum that covers the other bytes.
fn make_newer(record: &mut [u8], version: usize, checksum: std::ops::Range<usize>) {
    record[version] += 1;
    let sum = blake3::hash(&[&record[..checksum.start], &record[checksum.end..]].concat());
    record[checksum].copy_from_slice(sum.as_bytes());
}

#[test]
fn a_newer_version_of_any_file_is_refused_by_name_and_left_alone() {
    let deployment = Deployment::init(&["--size", "4M"]);
    deployment.start(Mode::Up).stop();
    with_passphrase(&deployment, "backup saved");
    let envelope = |bytes: &mut Vec<u8>| {
        let len = bytes.len();
        make_newer(bytes, 8, len - 32..len);
    };
    let text = |from: &'static str, to: &'static str| {
        move |bytes: &mut Vec<u8>| *bytes = String::from_utf8_lossy(bytes).replace(from, to).into()
    };
    let trust = deployment.keys().join("local.trust");
    type Change<'a> = &'a dyn Fn(&mut Vec<u8>);
    let cases: [(&str, Change, i32); 4] = [
        ("hazel/trusted/kbs/catalog", &|bytes| make_newer(&mut bytes[..52], 8, 20..52), 1),
        (
            "hazel/trusted/anchor",
            &|bytes| bytes.chunks_mut(4096).for_each(|slot| make_newer(&mut slot[..512], 32, 0..32)),
            1,
        ),
        (trust.to_str().unwrap(), &envelope, 1),
        ("hazel/remote.toml", &text("version = 1", "version = 2"), 2),
    ];
    for (name, change, status) in cases {
        let path = deployment.root().join(name);
        let (good, mut newer) = (fs::read(&path).unwrap(), fs::read(&path).unwrap());
        change(&mut newer);
        fs::write(&path, newer).unwrap();
        let file = name.rsplit('/').next().unwrap();
        deployment.only_recorded(|| deployment.spawn(Service::Up).wait()).failure(
            status,
            &[file, if ["anchor", "catalog"].contains(&file) { "version 3" } else { "version 2" }, "newer"],
        );
        fs::write(&path, good).unwrap();
    }
    let mut backup = fs::read(deployment.root().join("saved")).unwrap();
    envelope(&mut backup);
    fs::write(deployment.root().join("saved"), backup).unwrap();
    ctl(&deployment, "restore saved --passphrase-file passphrase").failure(1, &["version 2", "upgrade"]);
}
