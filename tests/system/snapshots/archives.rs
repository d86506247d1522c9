//! Archives in a directory.

use std::fs;
use std::path::PathBuf;

use hazel_tests::{Deployment, Hazel, MARKER, Mode, Process, wait_for};

use serde_json::json;

use super::{after, stamps};
use crate::contains;
use crate::ctl::{column, ctl, json, ok, open, shell, typed, with_passphrase};

const MIB: u64 = 1 << 20;

fn files(deployment: &Deployment, dir: &str) -> Vec<PathBuf> {
    let found = shell(deployment, &format!("[[ ! -e {dir} ]] || find {dir} -type f ! -name '*#*'"));
    found.lines().map(|path| deployment.root().join(path)).collect()
}

fn stored(deployment: &Deployment) -> u64 {
    files(deployment, "place").iter().map(|file| file.metadata().expect("it is there").len()).sum()
}

fn volume_names(deployment: &Deployment) -> serde_json::Value {
    column(&json(deployment, "volume list")["volumes"], "name")
}

/// The volume `default` has the snapshots `1` and `2`, which are both in `place`.
fn with_two_pushes(deployment: &Deployment) -> Hazel<'_> {
    let hazel = deployment.start(Mode::Up);
    for stamp in 1..3 {
        hazel.connect().write(0..64 / stamp, stamp).expect("a write");
        ok(deployment, &format!("snapshot create default@{stamp}"));
        ok(deployment, &format!("archive push default@{stamp} place"));
    }
    hazel
}

#[test]
fn a_push_sends_only_what_has_changed_and_a_backup_from_before_the_volume_pulls_it_elsewhere() {
    for mode in Mode::ALL {
        let deployment = Deployment::init(&["--size", "1M"]);
        with_passphrase(&deployment, "backup saved");
        let hazel = deployment.start(mode);
        ok(&deployment, "volume create ledger --size 40M --sector-size 4096");
        open(&deployment, "ledger").write(0..9000, 1).unwrap();
        ok(&deployment, "snapshot create ledger@monday");
        assert_eq!(json(&deployment, "archive push ledger@monday place")["read"], 9000 * 4096);
        hazel.stop();

        let _hazel = deployment.start(mode);
        let client = open(&deployment, "ledger");
        client.write(4090..4100, 2).and_then(|()| client.trim(8000..8500)).unwrap();
        ok(&deployment, "snapshot create ledger@tuesday");
        let pushed = json(&deployment, "archive push ledger@tuesday place");
        assert_eq!((&pushed["base"], &pushed["read"]), (&json!("ledger@monday"), &json!(10 * 4096)));
        assert!(pushed["sent"].as_u64() < Some(64 << 10), "{pushed}");
        assert!(ok(&deployment, "archive push ledger@tuesday place").contains("already"));
        assert_eq!(json(&deployment, "archive verify place")["proved_latest"], true);
        for file in files(&deployment, "place") {
            let bytes = [file.as_os_str().as_encoded_bytes(), &fs::read(&file).unwrap()].concat();
            assert!([&MARKER[..], b"ledger", b"monday"].iter().all(|it| !contains(&bytes, it)), "{file:?}");
        }

        let other = Deployment::init(&["--size", "1M"]);
        let (_other, from) = (other.start(mode), deployment.root().display());
        let pull = format!("archive pull {from}/place ledger@tuesday back");
        ctl(&other, &pull).failure(1, &["another deployment's", "--backup"]);
        let said = ok(&other, &format!("{pull} --backup {from}/saved --passphrase-file {from}/passphrase"));
        assert!(said.contains("can prove that it is the latest"), "{said}");
        assert!(stamps(&other, "back") == after(10240, &[(0..9000, 1), (4090..4100, 2), (8000..8500, 0)]));
    }
}

#[test]
fn each_object_that_is_changed_cut_swapped_or_missing_ends_in_exit_3_and_makes_no_volume() {
    let deployment = Deployment::init(&["--size", "1M"]);
    let _hazel = with_two_pushes(&deployment);
    let mut needed = files(&deployment, "place/objects");
    needed.extend(files(&deployment, "place/manifests").into_iter().max());
    assert_eq!(needed.len(), 7);
    for (index, file) in needed.iter().enumerate() {
        let genuine = fs::read(file).unwrap();
        let mut flipped = genuine.clone();
        flipped[genuine.len() / 2] ^= 1;
        let other = fs::read(&needed[(index + 1) % needed.len()]).unwrap();
        for forged in [Some(flipped), Some(genuine[..genuine.len() - 1].into()), Some(other), None] {
            forged.map_or_else(|| fs::remove_file(file), |bytes| fs::write(file, bytes)).unwrap();
            ctl(&deployment, "archive verify place").failure(3, &[]);
        }
        let pull = |it| ctl(&deployment, &format!("archive pull place default@{it} back{it} --detached"));
        let codes = [1, 2].map(|it| pull(it).status.code());
        assert!(matches!(codes, [Some(3), Some(0 | 3)] | [Some(0), Some(3)]), "{codes:?}");
        for (name, _) in ["back1", "back2"].iter().zip(codes).filter(|(_, code)| *code == Some(0)) {
            ok(&deployment, &format!("volume delete {name} --yes"));
        }
        assert_eq!(volume_names(&deployment), json!(["default"]));
        fs::write(file, genuine).unwrap();
    }
    ok(&deployment, "archive verify place");
}

#[test]
fn a_full_push_mends_a_damaged_archive() {
    let deployment = Deployment::init(&["--size", "1M"]);
    let _hazel = with_two_pushes(&deployment);
    ok(&deployment, "snapshot create default@3");
    shell(&deployment, "rm -r place/objects");
    ctl(&deployment, "archive push default@3 place").failure(3, &["--full"]);
    (1..4).for_each(|it| drop(ok(&deployment, &format!("archive push default@{it} place --full"))));
    assert_eq!(json(&deployment, "archive verify place")["checked"], 3 * 64 * 4096);
}

#[test]
fn an_archive_that_is_rolled_back_emptied_or_replaced_is_refused_until_that_is_accepted() {
    let deployment = Deployment::init(&["--size", "1M"]);
    let _hazel = with_two_pushes(&deployment);
    ok(&deployment, "snapshot create default@3");
    shell(&deployment, "cp -r place old");
    ok(&deployment, "archive push default@3 place");
    ok(&deployment, "archive push default@1 another");
    for (script, words) in
        [("", "is gone"), ("cp -r another place", "another archive"), ("cp -r old place", "rolled back")]
    {
        shell(&deployment, &format!("rm -rf place; {script}"));
        for line in ["list place", "verify place", "pull place default@1 back", "push default@3 place"] {
            ctl(&deployment, &format!("archive {line}")).failure(3, &[words, "--accept-older"]);
        }
    }
    ok(&deployment, "archive push default@3 place --accept-older");
    ok(&deployment, "archive verify place");
    ctl(&deployment, "archive list old").failure(3, &["rolled back"]);
}

#[test]
fn forgetting_frees_what_no_other_snapshot_needs() {
    let deployment = Deployment::init(&["--size", "1M"]);
    let _hazel = with_two_pushes(&deployment);
    ctl(&deployment, "archive forget place default@1").failure(1, &["nothing was forgotten", "--yes"]);
    ctl(&deployment, "archive forget place default@9 --yes").failure(2, &["no snapshot"]);
    let before = stored(&deployment);
    let freed = json(&deployment, "archive forget place default@1 --yes")["freed"].as_u64().unwrap();
    assert!(freed >= 32 * 4096 && stored(&deployment) == before - freed);
    ok(&deployment, "archive pull place default@2 back");
    assert!(stamps(&deployment, "back") == after(256, &[(0..64, 1), (0..32, 2)]));
    ok(&deployment, "archive forget place default@2 --yes");
    assert_eq!(files(&deployment, "place/objects").len(), 0);
}

#[test]
fn a_push_that_is_killed_resumes() {
    let deployment = Deployment::init(&["--size", "96M"]);
    let hazel = deployment.start(Mode::Up);
    hazel.connect().write(0..24576, 1).unwrap();
    ok(&deployment, "volume limit default --bandwidth 16M");
    ok(&deployment, "snapshot create default@a");
    let push = Process::spawn(&mut typed(&deployment, "archive push default@a place"));
    wait_for("a pack and its index", || files(&deployment, "place/objects").len() >= 4);
    drop(push);
    assert_eq!(column(&json(&deployment, "archive list place")["snapshots"], "added"), json!([null]));

    let pushed = json(&deployment, "archive push default@a place");
    let [read, resumed] = ["read", "resumed"].map(|key| pushed[key].as_u64().unwrap() / MIB);
    assert!(resumed >= 16 && read + resumed == 96, "{pushed}");
    ok(&deployment, "archive pull place default@a back");
    open(&deployment, "back").assert_holds(0..24576, 1);
}

#[test]
fn a_pull_that_is_killed_resumes_after_a_crash_or_can_be_deleted() {
    let deployment = Deployment::init(&["--size", "96M"]);
    let hazel = deployment.start(Mode::Daemons);
    hazel.connect().write(0..24576, 1).unwrap();
    ["snapshot create default@a", "archive push default@a place", "tenant set default --bandwidth 32M"]
        .iter()
        .for_each(|line| drop(ok(&deployment, line)));
    let cut = |name: &str, bytes: u64| {
        let _pull = Process::spawn(&mut typed(&deployment, &format!("archive pull place default@a {name}")));
        let mut staged = json!(null);
        wait_for("a part of it", || {
            staged = json(&deployment, "status")["volumes"].as_array().unwrap().last().unwrap().clone();
            staged["name"].as_str().unwrap().starts_with(name) && staged["allocated"].as_u64() >= Some(bytes)
        });
        staged["name"].as_str().unwrap().to_owned()
    };
    ok(&deployment, &format!("volume delete {} --yes", cut("unwanted", 0)));
    assert!(cut("back", 52 * MIB).starts_with("back.pull-"));
    drop(hazel);

    let _hazel = deployment.start(Mode::Daemons);
    assert!(json(&deployment, "archive pull place default@a back")["resumed"].as_u64() >= Some(16 * MIB));
    assert_eq!(volume_names(&deployment), json!(["default", "back"]));
    open(&deployment, "back").assert_holds(0..24576, 1);
}

#[test]
fn pushes_at_once_harm_nothing() {
    let deployment = Deployment::init(&["--size", "20M"]);
    let hazel = deployment.start(Mode::Daemons);
    for stamp in 1..4 {
        hazel.connect().write(0..5120 / stamp, stamp).unwrap();
        ok(&deployment, &format!("snapshot create default@{stamp}"));
    }
    let push = |it| Process::spawn(&mut typed(&deployment, &format!("archive push default@{it} place")));
    [1, 2, 2, 3].map(push).iter_mut().for_each(|push| drop(push.wait().success()));
    ok(&deployment, "archive verify place");
    for snapshot in 1..4 {
        ok(&deployment, &format!("archive pull place default@{snapshot} back{snapshot}"));
        assert!(
            stamps(&deployment, &format!("back{snapshot}"))
                == stamps(&deployment, &format!("default@{snapshot}"))
        );
    }
}

#[test]
fn mistakes_are_named_and_another_tenant_opens_nothing() {
    let deployment = Deployment::init(&["--size", "1M"]);
    let _hazel = with_two_pushes(&deployment);
    ok(&deployment, "tenant create eve");
    for (line, code, words) in [
        ("archive push default place", 2, "is a volume"),
        ("archive push default@1 hazel/local.toml", 2, "no directory"),
        ("archive push default@1 ftp://host/place", 2, "s3://BUCKET/PREFIX"),
        ("archive list nowhere", 1, "no archive"),
        ("archive pull place default@9 back", 2, "no snapshot"),
        ("archive pull place default@1 default", 1, "already"),
        ("--credential eve.pem archive list place", 1, "another tenant's"),
    ] {
        ctl(&deployment, line).failure(code, &[words]);
    }
    ok(&deployment, "snapshot delete default@2 --yes");
    ok(&deployment, "snapshot create default@2");
    ctl(&deployment, "archive push default@2 place").failure(1, &["another snapshot called"]);
}
