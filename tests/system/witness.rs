//! A machine that trusts none of its disks, with its broker elsewhere.

use std::process::Command;
use std::time::Duration;
use std::{fs, thread};

use hazel_tests::{Client, Deployment, Exit, Hazel, Mode, Process, Service, command, run, wait_for};
use nix::sys::signal::Signal;

use crate::attestation::Swtpm;
use crate::ctl::{column, ctl, json, ok, open, shell, with_passphrase};
use crate::outages::assert_unanswered;

fn broker() -> (Deployment, Process) {
    let deployment = Deployment::init(&["--size", "4M"]);
    let mut kbs = deployment.spawn(Service::Kbs);
    kbs.wait_ready();
    (deployment, kbs)
}

fn as_admin(hazelctl: &mut Command, broker: &Deployment) -> Exit {
    run(hazelctl.arg("--credential").arg(broker.dir.join("trusted/admin.pem")))
}

fn try_join(machine: &Deployment, broker: &Deployment, options: &[&str]) -> Exit {
    let mut init = command("hazelctl");
    init.env("XDG_STATE_HOME", machine.state())
        .arg("init")
        .arg(&machine.dir)
        .args(["--size", "4M", "--broker", &broker.kbs.to_string()])
        .args(options);
    as_admin(
        init.args(["--listen", &machine.listen.to_string(), "--remote-listen", &machine.remote.to_string()]),
        broker,
    )
}

fn write_and_stop(machine: &Deployment, stamp: u64) {
    let hazel = machine.start(Mode::Up);
    hazel.connect().write(0..8, stamp).expect("a write");
    hazel.stop();
}

#[test]
fn a_server_that_is_restored_whole_ends_in_exit_3() {
    let ((broker, _kbs), tpm, machine) = (broker(), Swtpm::start(), Deployment::planned());
    try_join(&machine, &broker, &["--tpm", &tpm.socket(), "--attestation", "tpm"]).success();
    assert_eq!(
        shell(&machine, "grep -rl 'PRIVATE KEY' hazel || true; ls hazel"),
        "disk.img\nlocal.toml\nremote.toml\ntrusted\n"
    );
    write_and_stop(&machine, 1);
    shell(&machine, "cp -a hazel old");
    write_and_stop(&machine, 2);
    shell(&machine, "rm -r hazel; mv old hazel");
    for service in [Service::Up, Service::Remote] {
        machine.only_noted(|| machine.spawn(service).wait()).failure(3, &["restored to an older copy"]);
        assert!(ctl(&machine, "status").failure(3, &[]).stdout.contains("restored to an older copy"));
    }
    assert!(ctl(&machine, "salvage").failure(3, &[]).stdout.contains("together with its anchor"));
    ctl(&machine, "salvage --yes").failure(2, &["admin role"]);
    as_admin(&mut crate::ctl::typed(&machine, "salvage --yes"), &broker).success();
    let hazel = machine.start(Mode::Up);
    hazel.connect().assert_holds(0..8, 1);
    assert!(ok(&machine, "status").contains("salvaged 1 time"));
    hazel.stop();

    tpm.extend(7);
    machine.spawn(Service::Up).wait().failure(1, &["machine.key", "PCR"]);
}

#[test]
fn an_old_copy_of_the_policy_is_refused_where_the_tpm_counts_them() {
    let ((broker, _kbs), tpm, machine) = (broker(), Swtpm::start(), Deployment::planned());
    try_join(&machine, &broker, &["--tpm", &tpm.socket()]).success();
    shell(&machine, "cp hazel/trusted/local.trust old");
    for line in ["machine enrol spare --role admin --out spare.pem", "machine revoke spare"] {
        ok(&broker, line);
    }
    write_and_stop(&machine, 1);
    shell(&machine, "! cmp old hazel/trusted/local.trust && cp old hazel/trusted/local.trust");
    machine.spawn(Service::Up).wait().failure(3, &["old copy of the policy", "machine update"]);
    as_admin(&mut crate::ctl::typed(&machine, "machine update"), &broker).success();
    machine.start(Mode::Up).connect().assert_holds(0..8, 1);
}

#[test]
fn an_old_copy_that_starts_while_the_broker_is_away_serves_nothing_and_is_then_caught() {
    let ((broker, kbs), machine) = (broker(), Deployment::planned());
    try_join(&machine, &broker, &["--no-seal"]).success();
    shell(&machine, "mkdir old; cp -a hazel state old");
    write_and_stop(&machine, 1);
    shell(&machine, "rm -r hazel state; mv old/* .");
    drop(kbs);
    let mut up = machine.spawn(Service::Up);
    up.wait_log(&["waiting for the broker"]);
    let _kbs = broker.spawn(Service::Kbs);
    let exit = up.wait().failure(3, &["restored to an older copy"]);
    assert!(!exit.stdout.contains("nvme connect"));
}

#[test]
fn a_flush_waits_for_a_witness_that_is_behind_and_a_strict_write_for_any() {
    for mode in [Mode::Up, Mode::Daemons] {
        let ((broker, mut kbs), machine) = (broker(), Deployment::planned());
        try_join(&machine, &broker, &["--no-seal"]).success();

        machine.set("local.toml", "patience_seconds", 2);
        let mut hazel = Hazel::stopped(&machine);
        mode.services().iter().filter(|&&it| it != Service::Kbs).for_each(|&it| hazel.start(it));
        ok(&machine, "volume create strict --size 4M --strict");
        ok(&machine, "volume create other --size 4M");
        let (client, strict, other) = (hazel.connect(), open(&machine, "strict"), open(&machine, "other"));
        client.write(0..1, 1).and_then(|()| client.flush()).and_then(|()| strict.write(0..1, 1)).unwrap();

        kbs.signal(Signal::SIGSTOP);
        // That takes all of the time limit, and so the witness is 2 s behind afterwards.
        assert_unanswered(strict.write(0..1, 2));
        client.write(0..1, 2).unwrap();
        client.assert_holds(0..1, 2);
        assert_unanswered(client.flush());
        // Flushes that are held up share a connection with other volumes' requests, and must not stand in their way.
        other.write(0..1, 2).unwrap();
        other.assert_holds(0..1, 2);

        kbs.signal(Signal::SIGCONT);
        hazel.persist(Client::flush);
        hazel.connect().assert_holds(0..1, 2);
    }
}

#[test]
fn only_a_writer_that_was_still_allowed_comes_back_to_a_server_without_its_broker() {
    let deployment = Deployment::init(&["--size", "4M"]);
    deployment.set("local.toml", "patience_seconds", 2);
    let mut hazel = deployment.start(Mode::Daemons);
    hazel.connect().write(0..1, 1).unwrap();
    let permits = deployment.dir.join("trusted/anchor.permits");
    wait_for("permits", || permits.metadata().is_ok_and(|it| it.len() > 0));
    let allowing = fs::read(&permits).unwrap();
    let restart_without_broker = |hazel: &mut Hazel<'_>| {
        [Service::Kbs, Service::Remote].into_iter().for_each(|service| hazel.terminate(service));
        hazel.start(Service::Remote);
    };
    restart_without_broker(&mut hazel);
    hazel.persist(|client| client.write(0..1, 2));

    hazel.start(Service::Kbs);
    let client = hazel.connect();
    hazel.process(Service::Local).signal(Signal::SIGSTOP);
    ctl(&deployment, "tenant revoke default").failure(1, &["is stored"]);
    wait_for("new permits", || fs::read(&permits).is_ok_and(|now| !now.is_empty() && now != allowing));
    restart_without_broker(&mut hazel);
    hazel.process(Service::Local).signal(Signal::SIGCONT);
    hazel.process(Service::Remote).wait_log(&["when the broker was last heard"]);
    assert_unanswered(client.write(0..1, 3));

    hazel.terminate(Service::Remote);
    fs::write(&permits, allowing).unwrap();
    hazel.start(Service::Remote);

    for _ in 0..3 {
        thread::sleep(Duration::from_secs(2));
        assert!(hazel.try_connect().and_then(|client| client.read(0..1)).is_err());
    }
}

#[test]
fn io_goes_on_without_the_broker_and_a_restore_of_its_store_brings_all_data_back() {
    let ((broker, kbs), machine) = (broker(), Deployment::planned());
    try_join(&machine, &broker, &["--no-seal", "--name", "vm"]).success();
    machine.set("remote.toml", "wait_for_witness", false);
    let hazel = machine.start(Mode::Up);
    ok(&machine, "volume create second --size 4M");
    let clients = [hazel.connect(), open(&machine, "second")];
    clients[0].write(0..1, 1).unwrap();
    with_passphrase(&broker, "backup saved");
    drop(kbs);
    shell(&broker, "rm -r hazel/trusted/kbs state");
    clients.iter().for_each(|client| client.write(0..500, 2).and_then(|()| client.flush()).unwrap());
    assert!(ctl(&machine, "status").failure(1, &[]).stdout.contains("hazel-kbs: DOWN"));
    hazel.stop();

    with_passphrase(&broker, "restore saved");
    let _kbs = broker.spawn(Service::Kbs);
    let _hazel = machine.start(Mode::Up);
    ["default", "second"].iter().for_each(|name| open(&machine, name).assert_holds(0..500, 2));
    wait_for("a healthy status", || ctl(&machine, "status").status.success());
}

#[test]
fn an_init_that_fails_leaves_no_file_and_no_standing_at_the_broker() {
    let ((broker, _kbs), machine) = (broker(), Deployment::planned());
    machine
        .unchanged_by(|| try_join(&machine, &broker, &["--tpm", "/nonexistent"]))
        .failure(1, &["--no-seal"]);
    machine
        .unchanged_by(|| try_join(&machine, &broker, &["--no-seal", "--name", "default"]))
        .failure(1, &["tenant \"default\" already"]);
    let revoked = column(&json(&broker, "machine list")["machines"], "revoked");
    assert_eq!(revoked, serde_json::json!([false, false, false, false, true, true]));
    assert_eq!(column(&json(&broker, "disk list")["disks"], "name"), serde_json::json!(["disk0"]));
}

#[test]
fn an_init_that_fails_late_can_be_repeated_under_its_name() {
    let ((broker, _kbs), machine) = (broker(), Deployment::planned());
    let options = ["--no-seal", "--name", "vm"];
    // The disk is made after the machine and its tenant have been enrolled.
    let disk = ["--disk", "/proc/nonexistent"];
    machine
        .unchanged_by(|| try_join(&machine, &broker, &[&options[..], &disk].concat()))
        .failure(1, &[disk[1]]);
    try_join(&machine, &broker, &options).success();
    write_and_stop(&machine, 1);
}
