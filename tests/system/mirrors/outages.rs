//! Servers that die, freeze or stay away.

use hazel_tests::{Mix, Mode, Model, Service, wait_for};
use nix::sys::signal::Signal;
use serde_json::json;

use super::{add_disk, add_server, await_states, copies, impatient, keep_only};
use crate::ctl::{attach, ctl, daemon, events, json, ok};
use crate::snapshots::stamps;

#[test]
fn a_server_that_dies_or_freezes_costs_no_request_and_catches_up_by_itself() {
    let (deployment, model) = (impatient(), Model::new(3, 4096));
    let _hazel = deployment.start(Mode::Daemons);
    let (mut far, _port) = add_server(&deployment, "far");
    ok(&deployment, "volume create m --size 16M --copies 2 --disks disk0,far");
    let client = attach(&deployment, "m");
    let load = model.load(&client, Mix::Everything);
    load.advance(300);

    far.signal(Signal::SIGSTOP);
    await_states(&deployment, "m", &["current", "stale"]);
    load.advance(300);
    far.signal(Signal::SIGCONT);
    await_states(&deployment, "m", &["current"; 2]);

    far.signal(Signal::SIGKILL);
    far.wait();
    await_states(&deployment, "m", &["current", "stale"]);
    load.advance(300);
    load.finish_without_errors();
    let shown = ctl(&deployment, "status").failure(1, &["degraded"]).stdout;
    assert!(shown.contains("DEGRADED") && shown.contains("copy on \"far\": STALE"), "{shown}");
    let before = client.read(0..4096).unwrap();
    ok(&deployment, "snapshot create m@degraded");
    ok(&deployment, "volume rotate m");

    let load = model.load(&client, Mix::Everything);
    let _far = daemon(&deployment, "far", "remote");
    await_states(&deployment, "m", &["current"; 2]);
    load.finish_without_errors();
    keep_only(&deployment, "m", "far");
    model.check(&client);
    assert_eq!(stamps(&deployment, "m@degraded"), before);
}

#[test]
fn a_copy_that_stays_away_is_rebuilt_on_another_disk() {
    let deployment = impatient();
    deployment.set("local.toml", "rebuild_seconds", 1);
    deployment.set("local.toml", "resync_rate", "8M");
    let _hazel = deployment.start(Mode::Daemons);
    let far = add_server(&deployment, "far");
    ok(&deployment, "volume create m --size 32M --copies 2 --disks disk0,far");
    add_disk(&deployment, "spare");
    let client = attach(&deployment, "m");
    client.write(0..8192, 1).unwrap();
    drop(far);
    wait_for("a resync with a time left", || copies(&deployment, "m", "resync")[2]["seconds_left"].is_u64());
    wait_for("a rebuild", || copies(&deployment, "m", "disk") == json!(["disk0", "spare"]));
    ok(&deployment, "disk remove far");
    keep_only(&deployment, "m", "spare");
    client.assert_holds(0..8192, 1);
}

#[test]
fn a_stale_copy_is_served_only_on_the_operator_s_word() {
    let deployment = impatient();
    let mut hazel = deployment.start(Mode::Daemons);
    let (far, _port) = add_server(&deployment, "far");
    ok(&deployment, "volume create m --size 4M --copies 2 --disks disk0,far");
    let client = attach(&deployment, "m");
    client.write(0..8, 1).and_then(|()| client.flush()).unwrap();
    drop(far);
    client.write(0..8, 2).and_then(|()| client.flush()).unwrap();
    hazel.kill(Service::Remote);
    let _far = daemon(&deployment, "far", "remote");
    wait_for("an outage", || json(&deployment, "volume show m")["state"] == "down");
    assert!(ctl(&deployment, "status").stdout.contains("`hazelctl volume promote`"));

    ctl(&deployment, "volume promote m --disk far").failure(1, &["--yes"]);
    ok(&deployment, "volume promote m --disk far --yes");
    assert_eq!(events(&deployment, "copy_promoted").len(), 1);
    client.read(0..8).unwrap_err();
    let client = attach(&deployment, "m");
    client.assert_holds(0..8, 1);
    hazel.start(Service::Remote);
    await_states(&deployment, "m", &["current"; 2]);
    keep_only(&deployment, "m", "disk0");
    client.assert_holds(0..8, 1);
}

#[test]
fn with_no_broker_a_write_waits_for_the_missing_copy() {
    let deployment = impatient();
    let mut hazel = deployment.start(Mode::Daemons);
    let (far, _port) = add_server(&deployment, "far");
    ok(&deployment, "volume create m --size 4M --copies 2 --disks disk0,far");
    let client = attach(&deployment, "m");
    client.write(0..8, 1).unwrap();
    hazel.kill(Service::Kbs);
    drop(far);
    let is_done = std::sync::Arc::new(std::sync::atomic::AtomicBool::new(false));
    std::thread::scope(|scope| {
        scope.spawn(|| {
            client.write(0..8, 2).unwrap();
            is_done.store(true, std::sync::atomic::Ordering::SeqCst);
        });
        wait_for("its cause", || {
            ctl(&deployment, "status").stdout.contains("cannot go on without one of its copies")
        });
        assert!(!is_done.load(std::sync::atomic::Ordering::SeqCst));
        hazel.start(Service::Kbs);
    });
    await_states(&deployment, "m", &["current", "stale"]);
    client.assert_holds(0..8, 2);
}
