//! Clones and rollbacks.

use hazel_tests::{Deployment, Mode, Service, wait_for};
use serde_json::json;

use super::{after, listed, stamps, used_on_disk};
use crate::ctl::{ctl, events, json, ok, open};
use crate::volumes::wait_until_unused;

#[test]
fn clones_share_their_data_and_outlive_their_origin_whose_key_lives_as_long_as_they_do() {
    for mode in Mode::ALL {
        let deployment = Deployment::init(&["--size", "1M"]);
        let hazel = deployment.start(mode);
        let empty = used_on_disk(&deployment);
        ok(&deployment, "volume create image --size 16M");
        open(&deployment, "image").write(0..4096, 1).unwrap();
        ok(&deployment, "snapshot create image@gold");
        for clone in 2..5 {
            ok(&deployment, &format!("volume clone image@gold vm{clone}"));
            open(&deployment, &format!("vm{clone}")).write(clone..100, clone).unwrap();
        }
        assert!(used_on_disk(&deployment) < empty + (20 << 20));
        assert_eq!(listed(&deployment, "clones"), json!([["vm2", "vm3", "vm4"]]));

        wait_until_unused(&deployment, "image");
        let deleted = json(&deployment, "volume delete image --with-snapshots --yes");
        assert_eq!(deleted["keys_kept_by"], json!(["vm2", "vm3", "vm4"]));
        drop(hazel);
        let _hazel = deployment.start(mode);
        for clone in 2..5 {
            let name = format!("vm{clone}");
            assert!(stamps(&deployment, &name) == after(4096, &[(0..4096, 1), (clone..100, clone as u64)]));
            let said = ok(&deployment, &format!("volume delete {name} --yes"));
            assert_eq!(said.contains("destroyed its key"), clone == 4, "{said}");
        }
        wait_for("all the space", || used_on_disk(&deployment) <= empty + (64 << 10));
    }
}

#[test]
fn a_reseal_names_the_snapshots_that_keep_the_old_key_and_they_still_read() {
    let deployment = Deployment::init(&["--size", "1M"]);
    let hazel = deployment.start(Mode::Up);
    hazel.connect().write(0..64, 1).unwrap();
    ok(&deployment, "snapshot create default@old");
    let said = ok(&deployment, "volume rotate default --reseal");
    assert!(said.contains("default@old"), "{said}");
    hazel.connect().write(0..8, 2).unwrap();
    assert!(stamps(&deployment, "default@old") == after(256, &[(0..64, 1)]));
    wait_until_unused(&deployment, "default");
    ok(&deployment, "snapshot rollback default@old --yes");
    open(&deployment, "default").assert_holds(0..64, 1);
}

#[test]
fn a_rollback_asks_first_keeps_every_snapshot_and_cannot_be_undone_by_the_disk() {
    for mode in Mode::ALL {
        let deployment = Deployment::init(&["--size", "1M"]);
        let hazel = deployment.start(mode);
        let client = hazel.connect();
        for stamp in 1..3 {
            client.write(0..8 * stamp, stamp).unwrap();
            ok(&deployment, &format!("snapshot create default@{stamp}"));
        }
        client.write(0..32, 3).unwrap();
        ctl(&deployment, "snapshot rollback default@1 --yes").failure(1, &["in use"]);
        drop(client);
        hazel.stop();
        let before = deployment.disk().blocks();

        let hazel = deployment.start(mode);
        ctl(&deployment, "snapshot rollback default@1").failure(1, &["nothing was rolled back", "--yes"]);
        ok(&deployment, "snapshot rollback default@1 --yes");
        assert_eq!(events(&deployment, "rolled_back").len(), 1);
        let client = hazel.connect();
        assert_eq!(client.read(7..9).unwrap(), [1, 0]);
        client.write(0..1, 4).unwrap();
        drop(client);
        assert!(stamps(&deployment, "default@1") == after(256, &[(0..8, 1)]));
        wait_until_unused(&deployment, "default");
        ok(&deployment, "snapshot rollback default@2 --yes");
        drop(hazel);

        let hazel = deployment.start(mode);
        assert!(stamps(&deployment, "default") == after(256, &[(0..16, 2)]));
        assert_eq!(listed(&deployment, "name"), json!(["default@1", "default@2"]));
        hazel.stop();
        deployment.disk().restore(&before);
        deployment.spawn(Service::Up).wait().failure(3, &["rolled back"]);
    }
}

#[test]
fn a_clone_and_a_rollback_that_are_asked_for_just_before_a_crash_are_finished_afterwards() {
    let deployment = Deployment::init(&["--size", "1M"]);
    let mut hazel = deployment.start(Mode::Daemons);
    hazel.connect().write(0..8, 1).unwrap();
    ok(&deployment, "snapshot create default@a");
    hazel.kill(Service::Remote);
    ok(&deployment, "volume clone default@a copy --detached");
    ok(&deployment, "snapshot delete default@a --yes");
    hazel.start(Service::Remote);
    assert!(stamps(&deployment, "copy") == after(256, &[(0..8, 1)]));
}
