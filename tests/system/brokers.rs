//! Two brokers on one etcd. The broker's own tests lose members of a cluster.

use std::process::Command;

use hazel_tests::{Deployment, Mix, Mode, Model, Port, Process, Service, run, wait_for};

use crate::ctl::{another, ctl, events, ok, open, with_passphrase};

#[test]
fn services_fail_over_between_brokers_and_a_lost_cluster_is_restored() {
    let (deployment, ports) = (Deployment::planned(), [Port::free(), Port::free()]);
    let [clients, peers] = ports.each_ref().map(|port| format!("http://{port}"));
    let etcd = |name: &str| {
        let options = format!(
            "--data-dir {name} --listen-client-urls {clients} --advertise-client-urls {clients} --listen-peer-urls {peers} \
             --initial-advertise-peer-urls {peers} --initial-cluster default={peers}"
        );
        let etcd = Process::spawn(
            Command::new("etcd").args(options.split_whitespace()).current_dir(deployment.root()),
        );
        wait_for("etcd", || {
            run(Command::new("etcdctl").args(["--endpoints", &clients, "endpoint", "health"]))
                .status
                .success()
        });
        etcd
    };
    let cluster = etcd("first");
    deployment.try_init(&["--size", "16M", "--etcd", &ports[0].to_string()]).success();
    deployment.set("kbs.toml", "lease_size", 500);
    let (second, port) = another(&deployment, "second", "kbs");
    for file in ["local.toml", "remote.toml"] {
        deployment.set(file, "kbs", vec![deployment.kbs.to_string(), port.to_string()]);
    }
    let (mut hazel, model) = (deployment.start(Mode::Daemons), Model::new(1, 2048));
    let client = hazel.connect();
    let load = model.load(&client, Mix::Everything);
    load.advance(300);
    hazel.kill(Service::Kbs);
    load.advance(1000);
    ok(&deployment, &format!("--broker {port} volume create more --size 4M"));
    open(&deployment, "more").write(0..8, 1).unwrap();
    hazel.start(Service::Kbs);
    drop(second);
    load.advance(1000);
    load.finish_without_errors();
    assert_eq!(events(&deployment, "volume_created").len(), 2);
    with_passphrase(&deployment, "backup saved");
    hazel.stop();

    drop(cluster);
    let _cluster = etcd("empty");
    deployment.spawn(Service::Kbs).wait().failure(1, &["hazelctl restore"]);
    with_passphrase(&deployment, "restore saved");
    let hazel = deployment.start(Mode::Up);
    model.check(&hazel.connect());
    open(&deployment, "more").assert_holds(0..8, 1);
}

#[test]
fn a_second_broker_is_refused_on_the_embedded_store() {
    let deployment = Deployment::init(&["--size", "4M"]);
    let enrol = || ctl(&deployment, "machine enrol second --role kbs --out second --listen 127.0.0.1:9");
    deployment.unchanged_by(enrol).failure(2, &["etcd"]);
}
