//! SIGHUP has each service take what it can of its settings, while hosts stay connected.

use std::fs;

use hazel_tests::{Deployment, Hazel, Mode, Service, wait_for};
use nix::sys::signal::SIGHUP;

use crate::ctl::{broker_for, column, json};

fn reload(hazel: &mut Hazel<'_>, mode: Mode, service: Service, words: &[&str]) {
    let process = hazel.process(if mode == Mode::Up { Service::Up } else { service });
    process.signal(SIGHUP);
    process.wait_log(words);
}

#[test]
fn a_gateway_takes_new_rules_for_hosts_and_keeps_its_settings_if_the_file_is_broken() {
    for mode in Mode::ALL {
        let deployment = Deployment::init(&["--size", "4M"]);
        let mut hazel = deployment.start(mode);
        let (client, file) = (hazel.connect(), deployment.dir.join("local.toml"));
        let settings = fs::read(&file).unwrap();
        fs::write(&file, "open_on_loopback = false\nlisten = [").unwrap();
        reload(&mut hazel, mode, Service::Local, &["gateway keeps its settings", "local.toml"]);
        client.write(0..1, 1).unwrap();

        fs::write(&file, settings).unwrap();
        deployment.set("local.toml", "patience_seconds", 7);
        reload(&mut hazel, mode, Service::Local, &["gateway has reloaded", "restart for: patience_seconds"]);
        client.assert_holds(0..1, 1);

        deployment.set("local.toml", "patience_seconds", 25);
        deployment.set("local.toml", "open_on_loopback", false);
        reload(&mut hazel, mode, Service::Local, &["INFO", "gateway has reloaded"]);
        client.write(0..1, 2).unwrap_err();
    }
}

#[test]
fn a_server_takes_a_new_address_and_a_broker_a_new_lifetime() {
    let deployment = Deployment::init(&["--size", "4M"]);
    let mut hazel = deployment.start(Mode::Daemons);
    let client = hazel.connect();
    deployment.set("remote.toml", "advertise", "127.0.0.1:9");
    reload(&mut hazel, Mode::Daemons, Service::Remote, &["INFO", "server has reloaded"]);
    let addresses = || column(&json(&deployment, "machine list")["machines"], "address").to_string();
    wait_for("the new address", || addresses().contains("\"127.0.0.1:9\""));

    deployment.set("kbs.toml", "certificate_seconds", 400 * 86_400);
    reload(&mut hazel, Mode::Daemons, Service::Kbs, &["INFO", "broker has reloaded"]);
    let view = futures_lite::future::block_on(broker_for(&deployment, "hazel/trusted/tenant.pem").view());
    assert_eq!(view.unwrap().certificate_seconds, 400 * 86_400);
    client.write(0..1, 1).unwrap();
}
