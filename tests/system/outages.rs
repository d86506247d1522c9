//! While a service is away the tenant sees a pause, and no error however long that lasts.

use std::fs;
use std::process::Command;
use std::time::{Duration, Instant};

use hazel_nvmf::host::Error;
use hazel_nvmf::{Command as NvmeCommand, Status};
use hazel_tests::{Client, Deployment, Mix, Mode, Model, Port, Service, isolated, refusal, run};

const KEEP_ALIVE: u8 = 0x18;

pub(crate) fn assert_answers_keep_alives(client: &Client) {
    for _ in 0..5 {
        let command = NvmeCommand::new(KEEP_ALIVE, 0);
        let answer = client.run(async move |connection| {
            connection.controller.submit(command, Default::default(), 0).await.map(|answer| answer.status)
        });
        assert!(answer.expect("a live controller").is_success());
        std::thread::sleep(Duration::from_millis(50));
    }
}

#[track_caller]
pub(crate) fn assert_unanswered<T: std::fmt::Debug>(outcome: Result<T, Error>) {
    assert!(!matches!(outcome, Ok(_) | Err(Error::Failed(_))), "the host was told {outcome:?}");
}

#[test]
fn restarts_of_the_other_daemons_are_a_pause() {
    let (deployment, model) = (Deployment::init(&["--size", "16M"]), Model::new(1, 4096));
    deployment.set("kbs.toml", "lease_size", 100);
    let mut hazel = deployment.start(Mode::Daemons);
    let client = hazel.connect();
    let load = model.load(&client, Mix::Everything);
    for group in [&[Service::Remote][..], &[Service::Kbs], &[Service::Kbs, Service::Remote]] {
        load.advance(300);
        group.iter().for_each(|&service| hazel.terminate(service));
        assert_answers_keep_alives(&client);
        group.iter().for_each(|&service| hazel.start(service));
    }
    load.advance(300);
    load.finish_without_errors();
    model.check(&client);
}

#[test]
fn past_its_time_limit_a_host_is_dropped_and_told_busy_until_the_server_is_back() {
    let deployment = Deployment::init(&["--size", "4M"]);
    deployment.set("local.toml", "patience_seconds", 2);
    let mut hazel = deployment.start(Mode::Daemons);
    let client = hazel.connect();
    client.write(0..8, 1).unwrap();
    hazel.kill(Service::Remote);

    let start = Instant::now();
    let requests: [Box<dyn FnOnce() -> _>; 4] = [
        Box::new(client.spawn(async |connection| connection.read(0..8).await.map(drop))),
        Box::new(client.spawn(async |connection| connection.write(8..16, 2, false).await)),
        Box::new(client.spawn(async |connection| connection.trim(16..24).await)),
        Box::new(client.spawn(async |connection| connection.queue().flush().await)),
    ];
    for request in requests {
        assert_unanswered(request());
        assert!(start.elapsed() >= Duration::from_millis(1900), "it gave up after {:?}", start.elapsed());
    }
    for _ in 0..3 {
        assert_eq!(refusal(hazel.try_connect()), Status::CONTROLLER_BUSY);
        std::thread::sleep(Duration::from_secs(1));
    }
    hazel.start(Service::Remote);
    assert_eq!(hazel.persist(|client| client.read(0..16)), [[1; 8], [0; 8]].concat());
    hazel.persist(|client| client.write(8..16, 2));
}

#[test]
fn without_the_broker_only_writes_stop_once_the_leases_are_used() {
    let deployment = Deployment::init(&["--size", "4M"]);
    deployment.set("kbs.toml", "lease_size", 64);
    deployment.set("local.toml", "patience_seconds", 2);
    let mut hazel = deployment.start(Mode::Daemons);
    let client = hazel.connect();
    client.write(0..8, 1).unwrap();
    hazel.kill(Service::Kbs);

    assert_unanswered(hazel.connect().write(100..1000, 2));
    assert_eq!(refusal(hazel.try_connect()), Status::CONTROLLER_BUSY);
    client.trim(4..8).and_then(|()| client.flush()).unwrap();
    assert_eq!(client.read(2..6).unwrap(), [1, 1, 0, 0]);
    hazel.start(Service::Kbs);
    hazel.persist(|client| client.write(100..1000, 2));
}

#[test]
fn host_names_are_looked_up_again_at_each_reconnect() {
    isolated(|| {
        let deployment = Deployment::planned();
        let hosts = deployment.root().join("hosts");
        let point_at =
            |ip| fs::write(&hosts, format!("127.0.0.1 gateway.test\n{ip} storage.test\n")).unwrap();
        point_at("127.0.0.2");
        run(Command::new("mount").arg("--bind").arg(&hosts).arg("/etc/hosts")).success();
        let addresses = "--listen gateway.test:1 --kbs-listen storage.test:2 --remote-listen storage.test:3";
        deployment.try_init(&Vec::from_iter(addresses.split(' ').chain(["--size", "4M"]))).success();
        deployment.set("kbs.toml", "lease_size", 64);
        let mut hazel = deployment.start(Mode::Daemons);
        let client = hazel.connect();
        client.write(0..500, 1).unwrap();

        point_at("127.0.0.3");
        for service in [Service::Kbs, Service::Remote] {
            hazel.kill(service);
            hazel.start(service);
            assert!(hazel.process(service).stdout().contains("127.0.0.3"));
        }
        client.write(500..1000, 1).unwrap();
        client.assert_holds(0..1000, 1);
    });
}

#[test]
fn a_second_gateway_takes_over_and_the_first_resends_nothing() {
    let deployment = Deployment::init(&["--size", "4M"]);
    let mut hazel = deployment.start(Mode::Daemons);
    let first = hazel.connect();
    first.write(0..8, 1).unwrap();
    // Frozen, it keeps that write for resending.
    hazel.process(Service::Local).signal(nix::sys::signal::SIGSTOP);

    let (port, mut successor) = (Port::free(), hazel_tests::Hazel::stopped(&deployment));
    deployment.set("local.toml", "listen", vec![port.to_string()]);
    successor.start(Service::Local);
    let second = successor.connect();
    second.write(0..8, 2).unwrap();
    hazel.process(Service::Local).signal(nix::sys::signal::SIGCONT);

    hazel.gateway().wait_log(&["the volume has failed"]);
    assert!(!refusal(first.read(0..8)).is_retryable());
    assert!(!refusal(first.write(0..8, 3)).is_retryable());
    second.assert_holds(0..8, 2);
    hazel.kill(Service::Remote);
    hazel.start(Service::Remote);
    second.assert_holds(0..8, 2);
}
