//! Two brokers on one etcd. The broker's own tests lose members of a cluster.

use std::process::Command;

use futures_lite::future::block_on;
use hazel_catalog::{Change, Limits};
use hazel_tests::{Deployment, Mix, Mode, Model, Port, Process, Service, run, wait_for};
use serde_json::Value;

use crate::ctl::{another, broker_for, ctl, events, json, ok, open, with_passphrase};

/// Starts a cluster of one member, on a port for clients and one for peers.
pub(crate) fn etcd(deployment: &Deployment, ports: &[Port; 2], name: &str) -> Process {
    let [clients, peers] = ports.each_ref().map(|port| format!("http://{port}"));
    let options = format!(
        "--data-dir {name} --listen-client-urls {clients} --advertise-client-urls {clients} --listen-peer-urls {peers} \
         --initial-advertise-peer-urls {peers} --initial-cluster default={peers}"
    );
    let etcd =
        Process::spawn(Command::new("etcd").args(options.split_whitespace()).current_dir(deployment.root()));
    wait_for("etcd", || {
        run(Command::new("etcdctl").args(["--endpoints", &clients, "endpoint", "health"])).status.success()
    });
    etcd
}

#[test]
fn the_trail_in_etcd_keeps_its_newest_records_and_counts_the_others() {
    let (deployment, ports) = (Deployment::planned(), [Port::free(), Port::free()]);
    let _cluster = etcd(&deployment, &ports, "data");
    deployment.try_init(&["--size", "4M", "--etcd", &ports[0].to_string()]).success();
    deployment.set("kbs.toml", "audit_budget", "64K");
    let mut broker = deployment.spawn(Service::Kbs);
    broker.wait_ready();
    let trail = || json(&deployment, "audit")["records"].as_array().unwrap().clone();
    let (admin, before) = (broker_for(&deployment, "hazel/trusted/admin.pem"), trail().len());
    let volume = block_on(admin.view()).unwrap().volumes.first().unwrap().id;
    let limit = |iops| Change::SetLimits { volume, limits: Limits { iops, bandwidth: 0 } };

    for round in 0..20 {
        block_on(admin.apply((1..=50).map(|step| limit(round * 50 + step)).collect::<Vec<_>>())).unwrap();
    }
    let count =
        |record: &Value| if record["event"] == "records_dropped" { record["count"].as_u64() } else { None };
    wait_for("a trimmed trail", || {
        let trail = trail();
        trail.len() < 400 && trail.iter().any(|record| count(record).is_some())
    });
    let kept: Vec<_> = events(&deployment, "limits_changed")
        .iter()
        .map(|it| it["limits"]["iops"].as_u64().unwrap())
        .collect();
    assert!(kept.len() >= 100 && kept.iter().copied().eq(kept[0]..=1000), "{kept:?}");
    assert!(trail().iter().filter_map(count).sum::<u64>() < 1000 + before as u64);
}

#[test]
fn services_fail_over_between_brokers_and_a_lost_cluster_is_restored() {
    let (deployment, ports) = (Deployment::planned(), [Port::free(), Port::free()]);
    let cluster = etcd(&deployment, &ports, "first");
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
    let _cluster = etcd(&deployment, &ports, "empty");
    deployment.spawn(Service::Kbs).wait().failure(1, &["hazelctl restore"]);
    with_passphrase(&deployment, "restore saved");
    let hazel = deployment.start(Mode::Up);
    model.check(&hazel.connect());
    open(&deployment, "more").assert_holds(0..8, 1);
}

#[test]
fn a_slow_link_to_etcd_is_no_outage() {
    let (deployment, ports) = (Deployment::planned(), [Port::free(), Port::free()]);
    let _cluster = etcd(&deployment, &ports, "data");
    deployment.try_init(&["--size", "4M", "--etcd", &ports[0].to_string()]).success();
    // One page of the trail, which takes ten seconds to arrive.
    let endpoint = ports[0].to_string();
    for key in 0..5 {
        let put = ["--endpoints", &endpoint, "put", &format!("hazel/audit/0-{key}"), &"x".repeat(100_000)];
        run(Command::new("etcdctl").args(put)).success();
    }
    let (settings, slow) = (deployment.dir.join("kbs.toml"), crate::slow::slow_link_to(ports[0].address()));
    std::fs::write(
        &settings,
        std::fs::read_to_string(&settings).unwrap().replace(&endpoint, &slow.to_string()),
    )
    .unwrap();
    assert_eq!(events(&deployment, "volume_created").len(), 1);
}

#[test]
fn a_second_broker_is_refused_on_the_embedded_store() {
    let deployment = Deployment::init(&["--size", "4M"]);
    let enrol = || ctl(&deployment, "machine enrol second --role kbs --out second --listen 127.0.0.1:9");
    deployment.unchanged_by(enrol).failure(2, &["etcd"]);
}
