//! A hostile network between `hazel-local` and `hazel-remote`.

use hazel_nvmf::host::Error;
use hazel_tests::{Client, Deployment, Mix, Mode, Model, wait_for};

use crate::outages::assert_answers_keep_alives;
use crate::relay::{Fault, Link, Relay, Towards};

fn relayed(protection: &str) -> (Deployment, Relay) {
    let deployment = Deployment::planned();
    let relay = Relay::to(deployment.remote.address());
    let advertised = relay.port.to_string();
    deployment
        .try_init(&["--size", "16M", "--protection", protection, "--remote-advertise", &advertised])
        .success();
    (deployment, relay)
}

#[test]
fn the_link_carries_plaintext_only_without_protection() {
    for protection in ["freshness", "integrity", "none"] {
        let (deployment, relay) = relayed(protection);
        Model::new(1, 2048).exercise(&deployment.start(Mode::Daemons).connect(), 200);
        assert_eq!(relay.saw_plaintext(), protection == "none", "{protection}");
    }
}

#[test]
fn a_broken_or_silent_link_is_a_pause() {
    let ((deployment, relay), model) = (relayed("freshness"), Model::new(2, 4096));
    deployment.set("local.toml", "patience_seconds", 80);
    let hazel = deployment.start(Mode::Daemons);
    let client = hazel.connect();
    let load = model.load(&client, Mix::Everything);
    for link in [Link::Broken, Link::Silent] {
        load.advance(300);
        let connections = relay.connections();
        relay.set(link);
        wait_for("hazel-local to dial again", || relay.connections() > connections);
        assert_answers_keep_alives(&client);
        relay.set(Link::Open);
    }
    load.advance(300);
    load.finish_without_errors();
    model.check(&client);
}

#[test]
fn a_slow_link_keeps_its_session() {
    let (deployment, relay) = relayed("freshness");
    deployment.set("local.toml", "patience_seconds", 2);
    deployment.set("local.toml", "workers", 1);
    let hazel = deployment.start(Mode::Daemons);
    let client = hazel.connect();
    client.write(0..1, 1).unwrap();
    let connections = relay.connections();
    relay.set(Link::Slow);
    let write =
        |index: u64| client.spawn(async move |it| it.write(32 * index..32 * (index + 1), 2, false).await);
    (0..40).map(write).collect::<Vec<_>>().into_iter().for_each(|written| written().unwrap());
    assert_eq!(relay.connections(), connections);
    relay.set(Link::Open);
    client.assert_holds(0..40 * 32, 2);
}

#[test]
fn altered_traffic_costs_no_data_and_service_resumes() {
    use Fault::{Cut, Drop, FlipData, FlipHeader, FlipMetadata, Repeat, Replay, Shorten};
    let ((deployment, relay), model) = (relayed("freshness"), Model::new(3, 4096));
    // Only this ends the wait for a PDU that was dropped.
    deployment.set("local.toml", "patience_seconds", 3);
    let hazel = deployment.start(Mode::Daemons);
    let mut client = hazel.connect();
    let (mut load, mut errors) = (model.load(&client, Mix::Everything), Vec::new());
    let mut advance = |requests| {
        while !load.try_advance(requests) {
            hazel.persist(Client::flush);
            client = hazel.connect();
            errors.extend(std::mem::replace(&mut load, model.load(&client, Mix::Everything)).finish());
        }
    };
    for (fault, times) in [
        (FlipHeader, 12),
        (FlipData, 4),
        (FlipMetadata, 6),
        (Repeat, 2),
        (Replay, 2),
        (Shorten, 1),
        (Drop, 1),
        (Cut, 1),
    ] {
        for towards in [Towards::Remote, Towards::Local].repeat(times) {
            advance(100);
            relay.inject(fault, towards);
        }
    }
    advance(300);
    for error in errors.into_iter().chain(load.finish()) {
        assert!(!matches!(error, Error::Failed(_)), "{error}");
    }
    hazel.persist(Client::flush);
    let client = hazel.connect();
    model.check(&client);
    assert!(!relay.saw_plaintext());
}
