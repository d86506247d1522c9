//! Commands that issue credentials, when they fail half-way.

use std::fs;

use hazel_tests::{Deployment, Mode, Process, wait_for};
use nix::sys::signal::SIGKILL;

use crate::ctl::{ctl, ok, shell, typed};

#[test]
fn a_recovery_that_fails_leaves_no_file_and_the_old_credential() {
    let deployment = Deployment::init(&["--size", "4M"]);
    ok(&deployment, "tenant create alice");
    let hazel = deployment.start(Mode::Up);
    let exit = ctl(&deployment, "tenant recover alice --out new.pem");
    assert!(!deployment.root().join("new.pem").exists());
    exit.failure(1, &["has to be stopped"]);
    ok(&deployment, "--credential alice.pem volume list");
    hazel.stop();
    ok(&deployment, "tenant recover alice --out new.pem");
    ok(&deployment, "--credential new.pem volume list");
}

#[test]
fn a_command_that_was_killed_is_finished_by_the_same_command() {
    let deployment = Deployment::init(&["--size", "4M"]);
    let (store, path) =
        (fs::File::open(deployment.dir.join("trusted/kbs")).unwrap(), deployment.root().join("alice.pem"));
    store.lock().unwrap();
    let mut create = Process::spawn(&mut typed(&deployment, "tenant create alice"));
    wait_for("the key", || fs::read_to_string(&path).is_ok_and(|text| text.contains("END PRIVATE KEY")));
    create.signal(SIGKILL);
    create.wait();
    drop(store);
    let unfinished = fs::read(&path).unwrap();
    ok(&deployment, "tenant create alice");

    // The same again, as if it had been killed after the broker took the key.
    fs::write(&path, unfinished).unwrap();
    deployment
        .only_recorded(|| ctl(&deployment, "tenant create bob --out alice.pem"))
        .failure(1, &["belongs to"]);
    ok(&deployment, "tenant create alice");
    ok(&deployment, "--credential alice.pem volume list");

    shell(&deployment, "umask 077; sed -n '/BEGIN PRIVATE/,/END PRIVATE/p' alice.pem >bare.pem");
    for finished_or_foreign in ["alice.pem", "bare.pem"] {
        let line = format!("tenant create bob --out {finished_or_foreign}");
        deployment.unchanged_by(|| ctl(&deployment, &line)).failure(1, &["exists"]);
    }
}
