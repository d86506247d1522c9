//! `volume create --reserve`.

use std::os::unix::fs::MetadataExt;

use hazel_tests::{Deployment, Mode, Tmpfs, isolated, wait_for};
use serde_json::json;

use crate::ctl::{column, ctl, json, ok, open};

#[test]
fn a_reserved_volume_can_be_filled_on_a_file_system_that_others_have_filled() {
    isolated(|| {
        for mode in Mode::ALL {
            let (tmpfs, deployment) = (Tmpfs::mount("256M"), Deployment::planned());
            let disk = tmpfs.path().join("disk");
            deployment.try_init(&["--size", "1G", "--disk", &disk.display().to_string()]).success();
            let (hazel, taken) = (deployment.start(mode), || disk.metadata().unwrap().blocks() * 512);
            ctl(&deployment, "volume create big --size 1G --reserve --json")
                .failure(1, &["no_space", "has no room"]);
            assert_eq!(column(&json(&deployment, "volume list")["volumes"], "name"), json!(["default"]));

            let before = taken();
            ok(&deployment, "volume create kept --size 32M --reserve");
            ok(&deployment, "volume resize kept --size 64M");
            ctl(&deployment, "volume resize kept --size 1G").failure(1, &["has no room"]);
            assert!(taken() >= 64 << 20 && taken() - before < 128 << 20, "{before}, {}", taken());
            wait_for("its old size to be kept", || json(&deployment, "volume show kept")["reserved"] == true);
            assert_eq!(json(&deployment, "volume show kept")["size"], 64 << 20);
            hazel.stop();

            let (hazel, _filler) = (deployment.start(mode), tmpfs.fill("filler"));
            let (thin, kept) = (hazel.connect(), open(&deployment, "kept"));
            assert!((0..1 << 18).step_by(32).any(|first| thin.write(first..first + 32, 1).is_err()));
            for stamp in [2, 3] {
                (0..16_384).step_by(32).for_each(|first| kept.write(first..first + 32, stamp).unwrap());
            }
            kept.flush().unwrap();
            kept.assert_holds(16_352..16_384, 3);
        }
    });
}

#[test]
fn a_reservation_needs_its_server_counts_against_the_quota_and_goes_with_its_volume() {
    let deployment = Deployment::init(&["--size", "4M"]);
    ctl(&deployment, "volume create kept --size 4M --reserve").failure(1, &["server must be running"]);
    let (_hazel, disk) = (deployment.start(Mode::Up), deployment.dir.join("disk.img"));
    let taken = || disk.metadata().unwrap().blocks() * 512;
    let before = taken();
    ok(&deployment, "tenant set default --quota 300M");
    ok(&deployment, "volume create kept --size 256M --reserve");
    assert!(taken() > 256 << 20);
    ctl(&deployment, "volume resize kept --size 512M").failure(1, &["quota"]);
    ok(&deployment, "volume delete kept --yes");
    wait_for("the file to shrink", || taken() < before + (32 << 20));
}
