//! What an adversary with the disk can do to snapshots, and how they come back after a loss.

use hazel_tests::{Block, Deployment, Mode, Service};
use serde_json::json;

use super::{after, stamps};
use crate::ctl::{column, ctl, json, ok, open, shell, with_passphrase};

#[test]
fn a_damaged_sector_that_is_shared_is_reported_once_with_all_that_it_affects_and_is_never_pushed() {
    let deployment = Deployment::init(&["--size", "1M"]);
    let hazel = deployment.start(Mode::Up);
    let client = hazel.connect();
    ok(&deployment, "snapshot create default@before");
    let (block, _) = deployment.disk().written_by(|| client.write(5..6, 1).unwrap()).remove(0);
    ["snapshot create default@a", "snapshot create default@b", "volume clone default@a copy"]
        .iter()
        .for_each(|line| drop(ok(&deployment, line)));
    client.write(5..6, 2).unwrap();
    deployment.disk().put(block, &[7; 4096]);

    ctl(&deployment, "scrub").failure(3, &[]);
    let scrubbed = json(&deployment, "scrub")["volumes"].take();
    let found = scrubbed.as_array().unwrap().iter().filter(|it| it["damaged"] != json!([]));
    let [found] = found.collect::<Vec<_>>()[..] else { panic!("{scrubbed}") };
    assert_eq!(
        (&found["name"], column(&found["damaged"], "offset")),
        (&json!("default@b"), json!([5 * 4096]))
    );
    assert_eq!(found["damaged"][0]["also"], json!(["default@a", "copy"]));
    ok(&deployment, "scrub default@before");
    ctl(&deployment, "scrub default@a").failure(3, &[]);

    ctl(&deployment, "archive push default@a place").failure(3, &["damaged at byte 20480"]);
    ctl(&deployment, "archive pull place default@a back").failure(1, &["has not finished"]);
}

#[test]
fn a_scrub_mends_one_mirror_of_a_snapshots_leaf_page() {
    let deployment = Deployment::init(&["--size", "1M"]);
    let (hazel, disk) = (deployment.start(Mode::Up), deployment.disk());
    let (client, before) = (hazel.connect(), disk.blocks());
    client.write(0..8, 1).unwrap();
    ok(&deployment, "snapshot create default@a");
    // Byte 12 is the number of a page's volume, and the disk's label has the number 0.
    let is_page = |(at, block): &(u64, Block)| {
        block.starts_with(b"HazelLef") && block[12] == 1 && before.get(at) != Some(block)
    };
    let pages = Vec::from_iter(disk.blocks().into_iter().filter(is_page));
    let [(first, _), (second, _)] = pages[..] else { panic!("{} pages", pages.len()) };
    client.write(0..8, 2).unwrap();
    ok(&deployment, "snapshot create default@b");
    for mirror in [first, second] {
        disk.put(mirror, &[7; 4096]);
        ctl(&deployment, "scrub default@a").failure(3, &[]);
        ok(&deployment, "scrub");
    }
    assert!(stamps(&deployment, "default@a") == after(256, &[(0..8, 1)]));
}

#[test]
fn no_snapshot_passes_for_another_or_for_its_volume() {
    let deployment = Deployment::init(&["--size", "1M"]);
    let hazel = deployment.start(Mode::Daemons);
    let client = hazel.connect();
    let versions = [1, 2, 3].map(|stamp| {
        let written = deployment.disk().written_by(|| client.write(0..1, stamp).unwrap()).remove(0);
        (stamp < 3).then(|| ok(&deployment, &format!("snapshot create default@{stamp}")));
        written
    });
    for (index, (block, _)) in versions.iter().enumerate() {
        deployment.disk().put(*block, &versions[(index + 1) % 3].1[..]);
    }
    client.read(0..1).unwrap_err();
    for snapshot in ["default@1", "default@2"] {
        ctl(&deployment, &format!("volume export {snapshot} image")).failure(3, &[]);
    }
}

#[test]
fn a_salvage_brings_back_the_snapshots_that_an_old_disk_has_and_names_the_others() {
    let deployment = Deployment::init(&["--size", "1M"]);
    let write_and_take = |stamp| {
        let hazel = deployment.start(Mode::Up);
        hazel.connect().write(0..8, stamp).unwrap();
        ok(&deployment, &format!("snapshot create default@{stamp}"));
        hazel.connect().write(0..4, stamp + 10).unwrap();
        hazel.stop();
        deployment.disk().blocks()
    };
    let [old, _] = [1, 2].map(write_and_take);
    deployment.disk().restore(&old);
    deployment.spawn(Service::Up).wait().failure(3, &["rolled back"]);
    assert_eq!(column(&json(&deployment, "salvage --yes")["snapshots"], "found"), json!([true, false]));

    let _hazel = deployment.start(Mode::Up);
    assert!(stamps(&deployment, "default@1") == after(256, &[(0..8, 1)]));
    assert!(!ctl(&deployment, "volume export default@2 image").status.success());
    assert!(!ctl(&deployment, "snapshot rollback default@2 --yes").status.success());
    assert_eq!(open(&deployment, "default").read(3..5).unwrap(), [11, 1]);
    ok(&deployment, "snapshot delete default@2 --yes");
    ok(&deployment, "scrub");
}

#[test]
fn the_disk_and_a_backup_from_before_them_bring_snapshots_and_clones_back_on_a_new_machine() {
    let mut deployment = Deployment::init(&["--size", "1M"]);
    with_passphrase(&deployment, "backup saved");
    let hazel = deployment.start(Mode::Up);
    hazel.connect().write(0..8, 1).unwrap();
    ok(&deployment, "snapshot create default@a");
    ok(&deployment, "volume clone default@a copy");
    open(&deployment, "copy").write(0..2, 2).unwrap();
    hazel.connect().write(0..8, 3).unwrap();
    hazel.stop();

    std::fs::remove_dir_all(deployment.state()).unwrap();
    deployment.dir = deployment.root().join("new");
    with_passphrase(&deployment, "restore saved");
    shell(&deployment, "mv hazel/disk.img new/; rm -r hazel");
    ok(&deployment, "salvage --yes");
    let hazel = deployment.start(Mode::Daemons);
    hazel.connect().assert_holds(0..8, 3);
    assert_eq!(open(&deployment, "copy").read(1..3).unwrap(), [2, 1]);
    assert!(stamps(&deployment, "default@a") == after(256, &[(0..8, 1)]));
}
