//! SIGKILL in the middle of writes loses nothing that was acknowledged, and never looks like tampering.

use std::fs;
use std::thread::sleep;
use std::time::Duration;

use hazel_nvmf::host::Error;
use hazel_tests::{Deployment, Mix, Mode, Model, Service, refusal};

/// Each round kills the next group of `victims` with 32 writes in flight.
fn survives_kills(mode: Mode, victims: &[&[Service]], rounds: usize, options: &[&str]) {
    let deployment = Deployment::init(&[&["--size", "16M"], options].concat());
    // Small enough that kills meet checkpoints and new leases.
    deployment.set("remote.toml", "pending_budget", "128K");
    deployment.set("kbs.toml", "lease_size", 1000);
    let (model, mut rng) = (Model::new(rounds as u64, 2048), fastrand::Rng::with_seed(1));
    let mut hazel = deployment.start(mode);
    let mut client = hazel.connect();
    for &group in victims.iter().cycle().take(rounds) {
        let load = model.load(&client, Mix::Writes);
        load.advance(rng.u64(1..400));
        group.iter().for_each(|&service| hazel.kill(service));
        for &service in group {
            if rng.u8(..4) == 0 {
                // Again, somewhere in its start.
                hazel.adopt(service, deployment.spawn(service));
                sleep(Duration::from_micros(rng.u64(..30_000)));
                hazel.kill(service);
            }
            hazel.start(service);
        }
        if group.contains(&Service::Up) || group.contains(&Service::Local) {
            let errors = load.finish();
            assert!(!errors.iter().any(|error| matches!(error, Error::Failed(_))), "{errors:?}");
            client = hazel.connect();
        } else {
            load.advance(100);
            load.finish_without_errors();
        }
        model.check(&client);
    }
    let log = hazel.stop();
    assert!(!log.contains("ERROR"), "a false alarm:\n{log}");
}

#[test]
fn up_survives_40_kills() {
    survives_kills(Mode::Up, &[&[Service::Up]], 40, &[]);
}

#[test]
fn the_daemons_survive_60_kills() {
    use Service::{Kbs, Local, Remote};
    survives_kills(Mode::Daemons, &[&[Remote], &[Local], &[Kbs], &[Remote], &[Kbs, Remote, Local]], 60, &[]);
}

#[test]
fn the_inline_layout_survives_30_kills() {
    survives_kills(Mode::Up, &[&[Service::Up]], 15, &["--emulate-metadata"]);
    survives_kills(Mode::Daemons, &[&[Service::Remote]], 5, &["--emulate-metadata"]);
    survives_kills(Mode::Up, &[&[Service::Up]], 10, &["--emulate-metadata", "--protection", "integrity"]);
}

#[test]
fn kills_among_trims_and_flushes_lose_nothing() {
    let (deployment, model) = (Deployment::init(&["--size", "16M"]), Model::new(1, 4096));
    let mut hazel = deployment.start(Mode::Up);
    for round in 1..=15 {
        let client = hazel.connect();
        model.check(&client);
        let load = model.load(&client, Mix::Everything);
        load.advance(round * 50);
        hazel.kill(Service::Up);
        load.finish();
        hazel.start(Service::Up);
    }
    model.check(&hazel.connect());
}

#[test]
fn unflushed_changes_that_are_undone_on_the_disk_come_back() {
    let deployment = Deployment::init(&["--size", "4M"]);
    let anchor = || fs::read(deployment.dir.join("trusted/anchor")).unwrap();
    let (mut hazel, disk) = (deployment.start(Mode::Daemons), deployment.disk());
    let (client, mut undone) = (hazel.connect(), 0);
    for stamp in (1..200).step_by(2) {
        client.write(0..64, stamp).and_then(|()| client.flush()).unwrap();
        let (old, anchored) = (disk.blocks(), anchor());
        client.write(0..40, stamp + 1).and_then(|()| client.trim(32..48)).unwrap();
        hazel.kill(Service::Remote);
        // hazel-local flushes by itself each second, and undoing that would be a plain rollback.
        if anchor() == anchored {
            disk.restore(&old);
            undone += 1;
        }
        let early = client.spawn(async |connection| connection.read(0..1).await);
        hazel.start(Service::Remote);
        assert_eq!(early().unwrap(), [stamp + 1]);
        client.assert_holds(0..32, stamp + 1);
        client.assert_holds(32..48, 0);
        client.assert_holds(48..64, stamp);
        if undone == 5 {
            return;
        }
    }
    panic!("only {undone} rounds came before a flush");
}

#[test]
fn a_strict_volume_lets_no_acknowledged_write_be_undone() {
    let deployment = Deployment::init(&["--size", "4M", "--strict"]);
    let (mut hazel, disk) = (deployment.start(Mode::Daemons), deployment.disk());
    let client = hazel.connect();
    client.write(0..8, 1).unwrap();
    let old = disk.blocks();
    client.write(0..8, 2).unwrap();
    hazel.kill(Service::Local);
    hazel.kill(Service::Remote);
    disk.restore(&old);
    deployment.spawn(Service::Remote).wait().failure(3, &["rolled back"]);
}

#[test]
fn a_server_that_is_restored_whole_is_caught_by_its_record_or_the_broker_or_else_by_the_gateway() {
    let deployment = Deployment::init(&["--size", "4M"]);
    let anchor = deployment.dir.join("trusted/anchor");
    let (mut hazel, disk) = (deployment.start(Mode::Daemons), deployment.disk());
    let client = hazel.connect();
    client.write(0..8, 1).unwrap();
    hazel.terminate(Service::Remote);
    crate::ctl::shell(&deployment, "cp -a state old-state");
    let backup = (disk.blocks(), fs::read(&anchor).unwrap());
    hazel.start(Service::Remote);
    for stamp in 2..5 {
        client.write(0..8, stamp).and_then(|()| client.flush()).unwrap();
    }
    hazel.terminate(Service::Remote);

    disk.restore(&backup.0);
    fs::write(anchor, backup.1).unwrap();
    deployment.spawn(Service::Remote).wait().failure(3, &["the key directory has a record"]);
    crate::ctl::shell(&deployment, "rm -r state; mv old-state state");
    deployment.spawn(Service::Remote).wait().failure(3, &["restored to an older copy"]);
    fs::remove_dir_all(deployment.dir.join("trusted/kbs/witness")).unwrap();
    hazel.start(Service::Remote);
    assert!(!refusal(client.read(0..8)).is_retryable());
    hazel.gateway().wait_log(&["the volume has failed"]);
}
