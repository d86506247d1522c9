//! An old anchor, or an old server, never passes for the latest, and stays refused until somebody accepts it.

use hazel_tests::{Deployment, Hazel, Mode, Service, wait_for};

use crate::ctl::{ctl, json, ok, open, shell};

fn write_and_stop(deployment: &Deployment, sectors: std::ops::Range<u64>, stamp: u64) {
    let hazel = deployment.start(Mode::Up);
    hazel.connect().write(sectors, stamp).expect("a write");
    hazel.stop();
}

#[test]
fn a_disk_that_is_ahead_of_its_anchor_is_refused_and_salvaged_whole() {
    let deployment = Deployment::init(&["--size", "16M"]);
    write_and_stop(&deployment, 0..64, 1);
    shell(&deployment, "cp -a hazel/trusted old; cp -a state old-state");
    write_and_stop(&deployment, 1000..1064, 2);
    shell(&deployment, "rm -r hazel/trusted state; mv old hazel/trusted; mv old-state state");
    for service in [Service::Up, Service::Remote] {
        let mut process = deployment.only_noted(|| {
            let mut process = deployment.spawn(service);
            wait_for("its verdict", || !process.is_running() || process.is_ready());
            assert!(!process.is_running(), "it serves the disk");
            process
        });
        process.wait().failure(3, &["newer than its anchor"]);
    }
    ctl(&deployment, "status").failure(3, &[]);

    assert!(ok(&deployment, "salvage --yes").contains("its anchor is an older copy"));
    let hazel = deployment.start(Mode::Up);
    hazel.connect().assert_holds(0..64, 1);
    hazel.connect().assert_holds(1000..1064, 2);
}

/// Leaves a gateway running that has flushed stamp 2, and has seen the server come back with stamp 1.
fn roll_the_server_back(deployment: &Deployment) -> Hazel<'_> {
    let mut hazel = deployment.start(Mode::Daemons);
    let client = hazel.connect();
    for (stamp, copy) in [(1, "old"), (2, "new")] {
        client.write(0..8, stamp).and_then(|()| client.flush()).expect("a write");
        [Service::Remote, Service::Kbs].into_iter().for_each(|service| hazel.terminate(service));
        shell(deployment, &format!("mkdir {copy}; cp -a hazel state {copy}"));
        if stamp == 2 {
            put_back(deployment, "old");
        }
        [Service::Kbs, Service::Remote].into_iter().for_each(|service| hazel.start(service));
    }
    client.read(0..8).expect_err("the old data is served");
    hazel
}

fn put_back(deployment: &Deployment, copy: &str) {
    let parts = "hazel/disk.img hazel/trusted/anchor hazel/trusted/kbs state";
    shell(deployment, &format!("for part in {parts}; do rm -r $part; cp -a {copy}/$part $part; done"));
}

#[test]
fn a_rollback_that_a_gateway_has_seen_is_refused_until_it_is_salvaged() {
    let deployment = Deployment::init(&["--size", "4M"]);
    let mut hazel = roll_the_server_back(&deployment);
    for line in ["volume export default out.img", "attach default", "status", "scrub"] {
        ctl(&deployment, line).failure(3, &[]);
    }

    // The server remembers it without the gateway.
    hazel.process(Service::Remote).wait().failure(3, &["rolled back together with its anchor"]);
    hazel.terminate(Service::Local);
    deployment.spawn(Service::Remote).wait().failure(3, &["rolled back together with its anchor"]);

    // And the gateway without the server.
    hazel.terminate(Service::Kbs);
    put_back(&deployment, "old");
    [Service::Kbs, Service::Local].into_iter().for_each(|service| hazel.start(service));
    assert_eq!(json(&deployment, "status")["volumes"][0]["state"], "refused");
    deployment.spawn(Service::Remote).wait().failure(3, &["rolled back together with its anchor"]);

    ok(&deployment, "salvage --yes");
    hazel.start(Service::Remote);
    open(&deployment, "default").assert_holds(0..8, 1);
    ok(&deployment, "status");
    assert!(!hazel.log().contains("taken the volume over"), "{}", hazel.log());
}

#[test]
fn putting_the_latest_copy_back_ends_a_rollback() {
    let deployment = Deployment::init(&["--size", "4M"]);
    let mut hazel = roll_the_server_back(&deployment);
    hazel.process(Service::Remote).wait().failure(3, &[]);
    hazel.terminate(Service::Kbs);
    put_back(&deployment, "new");
    [Service::Kbs, Service::Remote].into_iter().for_each(|service| hazel.start(service));
    open(&deployment, "default").assert_holds(0..8, 2);
}

#[test]
fn a_connected_host_gets_its_volume_back_after_a_salvage() {
    let deployment = Deployment::init(&["--size", "4M"]);
    let mut hazel = deployment.start(Mode::Daemons);
    let client = hazel.connect();
    client.write(0..8, 1).and_then(|()| client.flush()).unwrap();
    hazel.terminate(Service::Remote);
    shell(&deployment, "rm hazel/trusted/anchor");
    ok(&deployment, "salvage --yes");
    hazel.start(Service::Remote);
    client.assert_holds(0..8, 1);
    client.write(0..8, 2).and_then(|()| client.flush()).unwrap();
    assert!(!hazel.log().contains("taken the volume over"), "{}", hazel.log());
}
