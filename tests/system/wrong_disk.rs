//! A disk that is not the one Hazel left is refused by name, and left alone.

use std::fs;

use hazel_tests::{Deployment, Hazel, Mode, Service};

use crate::ctl::ctl;

fn write(deployment: &Deployment, stamp: u64) -> Hazel<'_> {
    let hazel = deployment.start(Mode::Up);
    let client = hazel.connect();
    client.write(0..200, stamp).and_then(|()| client.flush()).expect("a write");
    hazel
}

/// Lets `swap` replace a disk whose sectors hold stamp 2, and afterwards puts the right one back.
#[track_caller]
fn is_refused(deployment: &Deployment, code: i32, cause: &str, swap: impl FnOnce(&std::path::Path)) {
    let (disk, right) = (deployment.disk(), deployment.root().join("right.img"));
    fs::copy(disk.path(), &right).expect("a copy");
    swap(disk.path());
    for service in [Service::Up, Service::Remote] {
        let exit =
            deployment.only_noted(|| deployment.spawn(service).wait()).failure(code, &["disk.img", cause]);
        assert_eq!(exit.stdout, "");
        let shown = ctl(deployment, "status").failure(code, &[]).stdout;
        assert!(shown.contains(cause), "{shown}");
    }
    fs::rename(right, disk.path()).expect("a move");
    deployment.start(Mode::Daemons).connect().assert_holds(0..200, 2);
    let shown = ctl(deployment, "status").failure(1, &[]).stdout;
    assert!(shown.contains("\"disk0\": DOWN: nothing serves it"), "{shown}");
}

fn used_deployment() -> Deployment {
    let deployment = Deployment::init(&["--size", "4M"]);
    write(&deployment, 2).stop();
    deployment
}

fn resize(path: &std::path::Path, len: u64) {
    fs::File::options().write(true).open(path).and_then(|file| file.set_len(len)).expect("a writable disk");
}

#[test]
fn a_disk_from_an_earlier_run_is_refused() {
    let deployment = Deployment::init(&["--size", "4M"]);
    write(&deployment, 1).stop();
    let old = deployment.disk().blocks();
    write(&deployment, 2).stop();
    is_refused(&deployment, 3, "rolled back", |_| deployment.disk().restore(&old));
}

#[test]
fn a_disk_from_before_the_last_flush_is_refused() {
    let deployment = Deployment::init(&["--size", "4M"]);
    let mut hazel = write(&deployment, 1);
    let (client, old) = (hazel.connect(), deployment.disk().blocks());
    client.write(0..200, 2).and_then(|()| client.flush()).unwrap();
    hazel.kill(Service::Up);
    is_refused(&deployment, 3, "rolled back", |_| deployment.disk().restore(&old));
}

#[test]
fn a_blank_disk_is_refused() {
    is_refused(&used_deployment(), 3, "blank", |path| {
        let len = path.metadata().unwrap().len();
        resize(path, 0);
        resize(path, len);
    });
}

#[test]
fn an_empty_file_is_refused() {
    is_refused(&used_deployment(), 3, "refusing the disk", |path| resize(path, 0));
}

#[test]
fn a_truncated_disk_is_refused() {
    is_refused(&used_deployment(), 3, "truncated", |path| resize(path, path.metadata().unwrap().len() / 2));
}

#[test]
fn a_foreign_disk_is_refused() {
    let other = used_deployment();
    is_refused(&used_deployment(), 3, "foreign", |path| fs::rename(other.disk().path(), path).unwrap());
}

#[test]
fn a_missing_disk_is_not_made_again() {
    is_refused(&used_deployment(), 1, "missing", |path| fs::remove_file(path).unwrap());
}

#[test]
fn a_missing_anchor_or_key_store_is_not_made_again() {
    let deployment = used_deployment();
    for (part, daemon) in [("trusted/anchor", Service::Remote), ("trusted/kbs", Service::Kbs)] {
        let (place, aside) = (deployment.dir.join(part), deployment.root().join("aside"));
        fs::rename(&place, &aside).unwrap();
        for service in [Service::Up, daemon] {
            deployment.only_recorded(|| deployment.spawn(service).wait()).failure(1, &[part, "missing"]);
        }
        fs::rename(aside, place).unwrap();
    }
    deployment.start(Mode::Up).connect().assert_holds(0..200, 2);
}

#[test]
fn status_names_an_anchor_that_is_gone() {
    let deployment = used_deployment();
    fs::remove_file(deployment.dir.join("trusted/anchor")).unwrap();
    let shown = ctl(&deployment, "status").failure(1, &[]).stdout;
    assert!(shown.contains("\"disk0\": DOWN: cannot use the anchor"), "{shown}");
}
