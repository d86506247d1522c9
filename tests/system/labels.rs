//! The disks and any one backup bring back every volume, and a restore never makes things worse.

use std::fs;

use hazel_tests::{Deployment, Mode, Service, isolated, wait_for};
use serde_json::json;

use crate::ctl::{attach, column, ctl, json, ok, open, shell, with_passphrase};

fn lose_the_store(deployment: &Deployment, backup: &str) {
    shell(deployment, "rm -r hazel/trusted/kbs");
    with_passphrase(deployment, &format!("restore {backup}"));
}

fn await_health(deployment: &Deployment) {
    wait_for("a healthy status", || ctl(deployment, "status").status.success());
}

#[test]
fn all_that_came_after_the_only_backup_comes_back() {
    for mode in Mode::ALL {
        let deployment = Deployment::init(&["--size", "4M"]);
        ok(&deployment, "volume create data --size 4M");
        with_passphrase(&deployment, "backup old");
        let hazel = deployment.start(mode);
        hazel.connect().write(0..8, 1).unwrap();
        for line in [
            "disk add hazel/b.img --name b --size 16M",
            "volume delete data --yes",
            "volume create data --size 4M --disks b,disk0",
            "volume resize default --size 8M",
            "volume rotate default --reseal",
            "tenant create alice",
            "--credential alice.pem volume create books --size 4M --disks b",
        ] {
            ok(&deployment, line);
        }
        assert_eq!(json(&deployment, "volume show data")["needs_backup"], false);
        let books = "--credential alice.pem books --host nqn.2026-01.test:alice";
        attach(&deployment, books).write(0..8, 3).unwrap();
        open(&deployment, "data").write(0..200, 2).unwrap();
        // Nothing may depend on a clean stop.
        drop(hazel);

        lose_the_store(&deployment, "old");
        let hazel = deployment.start(mode);
        await_health(&deployment);
        assert_eq!(
            column(&json(&deployment, "volume list")["volumes"], "name"),
            json!(["default", "data", "books"])
        );
        assert_eq!(json(&deployment, "volume show default")["size"], 8 << 20);
        open(&deployment, "default").assert_holds(0..8, 1);
        open(&deployment, "data").assert_holds(0..200, 2);
        attach(&deployment, books).assert_holds(0..8, 3);
        drop(hazel);
    }
}

#[test]
fn a_restore_lets_no_revoked_tenant_or_denied_host_back_in() {
    let deployment = Deployment::init(&["--size", "4M"]);
    ok(&deployment, "tenant create alice");
    ok(&deployment, "--credential alice.pem volume create books --size 4M");
    let hazel = deployment.start(Mode::Up);
    with_passphrase(&deployment, "backup old");
    ok(&deployment, "tenant revoke alice");
    ok(&deployment, "host deny nqn.2026-01.test:thief");
    ok(&deployment, "status");
    hazel.stop();

    lose_the_store(&deployment, "old");
    ctl(&deployment, "--credential alice.pem volume delete books --yes").failure(1, &["label"]);
    let _hazel = deployment.start(Mode::Up);
    ctl(&deployment, "--credential alice.pem volume list").failure(1, &["revoked"]);
    assert_eq!(column(&json(&deployment, "host list")["hosts"], "rule"), json!(["denied"]));
}

#[test]
fn a_revocation_that_reached_no_disk_suspends_the_others_until_an_admin_confirms() {
    let deployment = Deployment::init(&["--size", "4M"]);
    for line in
        ["tenant create alice", "tenant create bob", "--credential bob.pem volume create books --size 4M"]
    {
        ok(&deployment, line);
    }
    deployment.start(Mode::Up).connect().write(0..8, 1).unwrap();
    with_passphrase(&deployment, "backup old");
    ok(&deployment, "tenant revoke alice");

    lose_the_store(&deployment, "old");
    let hazel = deployment.start(Mode::Up);
    hazel.connect().assert_holds(0..8, 1);
    let list = |tenant: &str| ctl(&deployment, &format!("--credential {tenant}.pem volume list"));
    ["alice", "bob"].into_iter().for_each(|tenant| drop(list(tenant).failure(1, &["tenant confirm"])));
    ok(&deployment, "tenant revoke alice");
    ok(&deployment, "tenant confirm");
    hazel.stop();

    let _hazel = deployment.start(Mode::Up);
    list("alice").failure(1, &["revoked"]);
    list("bob").success();
}

#[test]
fn a_later_disk_alone_and_the_backup_are_enough_on_a_new_machine() {
    let mut deployment = Deployment::init(&["--size", "4M"]);
    with_passphrase(&deployment, "backup old");
    let hazel = deployment.start(Mode::Up);
    ok(&deployment, "disk add b.img --name b --size 16M");
    ok(&deployment, "volume create data --size 4M --disks b");
    open(&deployment, "data").write(0..8, 1).unwrap();
    hazel.stop();

    shell(&deployment, "rm -r hazel");
    deployment.dir = deployment.root().join("new");
    with_passphrase(&deployment, "restore old");
    ctl(&deployment, "salvage --disk b --path b.img").failure(2, &["--yes"]);
    ok(&deployment, "salvage --disk b --path b.img --yes");
    let _hazel = deployment.start(Mode::Up);
    open(&deployment, "data").assert_holds(0..8, 1);
}

#[test]
fn an_old_catalog_serves_nothing_stale_and_a_backup_completes_it() {
    let deployment = Deployment::init(&["--size", "4M"]);
    with_passphrase(&deployment, "backup old");
    ok(&deployment, "volume create gone --size 4M");
    let hazel = deployment.start(Mode::Up);
    open(&deployment, "gone").write(0..8, 1).unwrap();
    shell(&deployment, "cp hazel/trusted/kbs/catalog catalog");
    ok(&deployment, "volume delete gone --yes");
    ok(&deployment, "volume create new --size 4M");
    open(&deployment, "new").write(0..8, 2).unwrap();
    hazel.stop();

    shell(&deployment, "cp catalog hazel/trusted/kbs/catalog");
    let hazel = deployment.start(Mode::Up);
    wait_for("the advice", || ctl(&deployment, "status").stdout.contains("hazelctl restore"));
    assert_eq!(column(&json(&deployment, "volume list")["volumes"], "name"), json!(["default", "new"]));
    hazel.stop();
    with_passphrase(&deployment, "restore old");
    let _hazel = deployment.start(Mode::Up);
    open(&deployment, "new").assert_holds(0..8, 2);
}

/// The first release's backups open no labels, so the running gateway has the last copies.
#[test]
fn a_gateway_hands_back_the_keys_that_a_restored_broker_lacks() {
    isolated(|| {
        let deployment = crate::stored::unpack(&crate::stored::archives().join("0.1.0-plain-stopped.tar.gz"));
        let mut hazel = deployment.start(Mode::Daemons);
        ok(&deployment, "volume rotate default --reseal");
        ok(&deployment, "volume create new --size 4M");
        open(&deployment, "new").write(0..8, 7).unwrap();
        let client = hazel.connect();
        hazel.terminate(Service::Kbs);
        lose_the_store(&deployment, "saved");
        // The gateway sees the old catalog before any label can correct it.
        hazel.terminate(Service::Remote);
        hazel.start(Service::Kbs);
        hazel.gateway().wait_log(&["stopped serving it", "new"]);
        hazel.start(Service::Remote);
        await_health(&deployment);
        client.write(8..16, 8).and_then(|()| client.flush()).unwrap();

        hazel.kill(Service::Local);
        hazel.start(Service::Local);
        assert_eq!(open(&deployment, "default").read(0..2).unwrap(), [1, 2]);
        open(&deployment, "default").assert_holds(8..16, 8);
        open(&deployment, "new").assert_holds(0..8, 7);
    });
}

#[test]
fn a_passphrase_opens_its_backup_however_its_accents_are_encoded() {
    let deployment = Deployment::init(&["--size", "4M"]);
    let forms = [
        "un caf\u{e9} tr\u{e8}s serr\u{e9}",
        "un cafe\u{301} tre\u{300}s serre\u{301}",
        "un cafe\u{301} tr\u{e8}s serr\u{e9}",
    ];
    for (name, form) in ["composed", "decomposed", "mixed"].into_iter().zip(forms) {
        fs::write(deployment.root().join(name), form).unwrap();
    }
    ok(&deployment, "backup saved --passphrase-file mixed");
    for name in ["composed", "decomposed"] {
        ok(&deployment, &format!("restore saved --passphrase-file {name}"));
    }
}
