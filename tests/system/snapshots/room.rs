//! Snapshots on a disk that is short of room.

use hazel_tests::{Deployment, Mode, Tmpfs, isolated, wait_for};
use serde_json::json;

use super::{after, listed, stamps};
use crate::ctl::{ctl, ok, open};

fn on_small_disk(test: impl FnOnce(&Deployment, &Tmpfs)) {
    isolated(|| {
        let (tmpfs, deployment) = (Tmpfs::mount("192M"), Deployment::planned());
        let disk = tmpfs.path().join("disk").display().to_string();
        deployment.try_init(&["--size", "1G", "--disk", &disk]).success();
        let _hazel = deployment.start(Mode::Up);
        test(&deployment, &tmpfs);
    });
}

#[test]
fn a_full_disk_refuses_to_overwrite_what_a_snapshot_holds_until_that_is_deleted() {
    on_small_disk(|deployment, tmpfs| {
        ok(deployment, "volume create data --size 32M");
        let (data, other) = (open(deployment, "data"), open(deployment, "default"));
        data.write(0..8192, 1).unwrap();
        ok(deployment, "snapshot create data@a");
        tmpfs.fill("filler");
        other.write(0..1 << 18, 1).unwrap_err();
        data.write(0..8192, 2).unwrap_err();
        data.flush().unwrap();
        assert!(stamps(deployment, "data@a") == after(8192, &[(0..8192, 1)]));

        ok(deployment, "snapshot delete data@a --yes");
        wait_for("overwrites to work", || data.write(0..8192, 3).is_ok());
        data.assert_holds(0..8192, 3);
    });
}

#[test]
fn a_reserved_volume_gets_a_snapshot_only_with_room_to_overwrite_all_of_it() {
    on_small_disk(|deployment, tmpfs| {
        ok(deployment, "volume create kept --size 48M --reserve");
        let (kept, other) = (open(deployment, "kept"), open(deployment, "default"));
        kept.write(0..12288, 1).unwrap();
        ok(deployment, "snapshot create kept@a");
        tmpfs.fill("filler");
        other.write(0..1 << 18, 1).unwrap_err();
        kept.write(0..12288, 2).and_then(|()| kept.flush()).unwrap();
        ctl(deployment, "snapshot create kept@b").failure(1, &["no room"]);
        assert_eq!(listed(deployment, "name"), json!(["kept@a"]));
        kept.write(0..12288, 3).unwrap();
    });
}
