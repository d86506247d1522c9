//! Attaching and detaching, and several gateways for one volume.

use std::collections::BTreeSet;

use hazel_control::admin::{DetachRequest, GatewayClient, Socket};
use hazel_control::{Identity, IdentityConfig, Role};
use hazel_tests::{Deployment, Mode, Model, Service, wait_for};
use nix::sys::signal::Signal;

use crate::ctl::{AS_TENANT, another, attach, connect, ctl, events, json, ok};

#[test]
fn a_detached_volume_stays_out_of_reach_until_it_is_attached_again() {
    for mode in Mode::ALL {
        let deployment = Deployment::init(&["--size", "4M"]);
        ctl(&deployment, "attach default").failure(1, &["not running"]);
        ctl(&deployment, "detach default").failure(1, &["not running", "--force"]);
        let hazel = deployment.start(mode);
        let attached = json(&deployment, "attach default");
        assert_eq!(attached["attestation"], "unattested");
        let client = connect(&attached).unwrap();
        client.write(0..8, 1).unwrap();
        ctl(&deployment, "detach default").failure(1, &["in use by host", "--force"]);
        client.write(0..8, 1).unwrap();
        assert!(ok(&deployment, "detach default --force").contains("keys are erased"));
        client.read(0..8).unwrap_err();
        assert!(hazel.log().contains("erased its keys"));
        drop(hazel);

        let _hazel = deployment.start(mode);
        connect(&attached).unwrap_err();
        assert_eq!(events(&deployment, "keys_released").len(), 1);
        assert!(ok(&deployment, "status").contains("detached"));
        assert!(ok(&deployment, "attach default").contains("\nnvme connect -t tcp -a 127.0.0.1"));
        connect(&attached).unwrap().assert_holds(0..8, 1);
    }
}

#[test]
fn an_attach_that_cannot_be_served_is_taken_back() {
    let (deployment, nowhere) = (Deployment::init(&["--size", "4M"]), hazel_tests::Port::free());
    let _hazel = deployment.start(Mode::Daemons);
    ok(&deployment, "detach default");
    ctl(&deployment, &format!("attach default --server {nowhere}")).failure(1, &[&nowhere.to_string()]);
    assert_eq!(json(&deployment, "volume show default")["state"], "detached");
}

#[test]
fn a_takeover_fences_the_old_writer_and_says_what_may_be_lost() {
    for server_died_too in [false, true] {
        let deployment = Deployment::init(&["--size", "4M"]);
        deployment.set("local.toml", "patience_seconds", 3);
        let mut hazel = deployment.start(Mode::Daemons);
        let (_second, first) = (another(&deployment, "second", "local"), hazel.connect());
        first.write(0..8, 1).unwrap();
        hazel.process(Service::Local).signal(Signal::SIGSTOP);
        if server_died_too {
            hazel.kill(Service::Remote);
            hazel.start(Service::Remote);
        }
        let line = format!("--dir second {AS_TENANT} attach default");
        ctl(&deployment, &line).failure(1, &["attached to machine \"local\"", "--takeover"]);
        let attached = json(&deployment, &format!("{line} --takeover"));
        assert_eq!(attached["may_have_lost_writes"], server_died_too);
        let second = connect(&attached).unwrap();
        second.assert_holds(0..8, 1);
        second.write(0..8, 2).unwrap();

        hazel.process(Service::Local).signal(Signal::SIGCONT);
        first.write(0..8, 3).unwrap_err();
        hazel.gateway().wait_log(&["erased its keys"]);
        second.assert_holds(0..8, 2);
    }
}

#[test]
fn two_gateways_share_a_volume_with_leases_of_their_own() {
    let deployment = Deployment::init(&["--size", "16M"]);
    deployment.set("kbs.toml", "lease_size", 512);
    let mut hazel = deployment.start(Mode::Daemons);
    let _second = another(&deployment, "second", "local");
    let there = format!("--dir second {AS_TENANT} default --shared");
    ctl(&deployment, &format!("attach {there}")).failure(1, &["--shared on both"]);
    let clients = [attach(&deployment, "default --shared"), attach(&deployment, &there)];
    let model = Model::new(1, 2048);
    for round in 0..4 {
        model.exercise(&clients[round % 2], 100);
        model.check(&clients[1 - round % 2]);
        match round {
            0 => drop(ok(&deployment, "volume rotate default")),
            1 => {
                hazel.kill(Service::Remote);
                hazel.start(Service::Remote);
            }
            _ => {}
        }
    }
    let writers = [(0, 2048..3072), (1, 3072..4096)];
    let waits = writers
        .clone()
        .map(|(index, sectors)| clients[index].spawn(async |it| it.write(sectors, 7, false).await));
    waits.into_iter().for_each(|wait| wait().unwrap());
    writers.into_iter().for_each(|(index, sectors)| clients[1 - index].assert_holds(sectors, 7));

    let leases = events(&deployment, "leased");
    let distinct = |field: &str| leases.iter().map(|it| it[field].to_string()).collect::<BTreeSet<_>>().len();
    assert_eq!((distinct("name"), distinct("lease")), (2, leases.len()));
    ctl(&deployment, "volume reseal default").failure(1, &["is shared"]);
    ctl(&deployment, "volume export default image").failure(1, &["may be writing"]);
}

#[test]
fn a_server_that_starts_without_the_broker_serves_no_shared_volume_until_they_meet() {
    let deployment = Deployment::init(&["--size", "4M"]);
    deployment.set("local.toml", "patience_seconds", 1);
    let mut hazel = deployment.start(Mode::Daemons);
    ok(&deployment, "volume create sole --size 4M");
    let volumes = ["sole", "default --shared"].map(|it| json(&deployment, &format!("attach {it}")));
    let [sole, shared] = volumes.each_ref().map(|it| connect(it).unwrap());
    let is_served =
        |volume| connect(volume).and_then(|client| client.read(0..8)).is_ok_and(|it| it == [1; 8]);
    [&sole, &shared].iter().for_each(|client| client.write(0..8, 1).unwrap());
    hazel.kill(Service::Kbs);
    hazel.kill(Service::Remote);
    hazel.start(Service::Remote);
    wait_for("the sole writer to be served", || is_served(&volumes[0]));
    shared.read(0..8).unwrap_err();
    hazel.start(Service::Kbs);
    wait_for("the shared volume to be served", || is_served(&volumes[1]));
}

#[test]
fn a_revoked_gateway_serves_nothing_and_gets_no_key() {
    let deployment = Deployment::init(&["--size", "4M"]);
    let _hazel = deployment.start(Mode::Daemons);
    let (mut second, _port) = another(&deployment, "second", "local");
    let client = attach(&deployment, &format!("--dir second {AS_TENANT} default --takeover"));
    client.write(0..8, 1).and_then(|()| client.flush()).unwrap();
    ok(&deployment, "machine revoke second");
    wait_for("the gateway to be shut out", || client.read(0..1).is_err());
    second.stop_with(Signal::SIGTERM);
    let config = deployment.root().join("second/local.toml");
    hazel_tests::run(hazel_tests::command("hazel-local").arg("--config").arg(config))
        .failure(1, &["revoked"]);
    assert!(ok(&deployment, "machine list").contains("revoked"));
    attach(&deployment, "default --takeover").assert_holds(0..8, 1);
}

#[test]
fn certificates_renew_while_in_use_and_an_expired_one_is_named_with_its_remedy() {
    let deployment = Deployment::init(&["--size", "4M"]);
    deployment.set("kbs.toml", "certificate_seconds", 8);
    ok(&deployment, "renew");
    let mut hazel = deployment.start(Mode::Daemons);
    let client = hazel.connect();
    std::thread::sleep(std::time::Duration::from_secs(9));
    hazel.kill(Service::Remote);
    hazel.start(Service::Remote);
    client.write(0..8, 1).unwrap();
    // The admin's has lain idle, and is renewed through the store.
    ok(&deployment, "tenant create alice");

    hazel.terminate(Service::Local);
    std::thread::sleep(std::time::Duration::from_secs(9));
    deployment.spawn(Service::Local).wait().failure(1, &["has expired", "hazelctl renew"]);
    ok(&deployment, "renew");
    hazel.start(Service::Local);
    hazel.connect().assert_holds(0..8, 1);
}

#[test]
fn a_detach_claims_no_flush_that_it_has_not_made_and_one_that_is_cut_short_heals() {
    let deployment = Deployment::init(&["--size", "4M"]);
    let mut hazel = deployment.start(Mode::Daemons);
    hazel.kill(Service::Kbs);
    let tenant = IdentityConfig::credential(&deployment.dir.join("trusted/tenant.pem"));
    let volume_id = json(&deployment, "volume show default")["id"].as_str().unwrap().into();
    let socket = Socket::of(&deployment.dir.join("local.toml")).unwrap();
    let mut gateway =
        GatewayClient::new(socket.dial(&Identity::load_any(&tenant).unwrap(), Role::Local).unwrap());
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    assert!(
        runtime
            .block_on(gateway.detach(DetachRequest { volume_id, force: false, visit: None }))
            .unwrap()
            .into_inner()
            .flushed
    );
    hazel.start(Service::Kbs);
    crate::ctl::open(&deployment, "default").write(0..8, 1).unwrap();

    hazel.kill(Service::Local);
    hazel.kill(Service::Remote);
    let gateway = deployment.spawn(Service::Local);
    gateway.wait_log(&["waiting for the server"]);
    assert!(ok(&deployment, "detach default").contains("may be lost"));
}
