//! A host that gives up on one gateway of a shared volume, and goes on through another.

use std::time::Duration;

use hazel_nvmf::host::Options;
use hazel_tests::{Client, Deployment, Mode, Service, wait_for};
use nix::sys::signal::Signal;

use crate::ctl::{AS_TENANT, another, attach, connect, host_options, json, ok};
use crate::outages::assert_unanswered;

#[test]
fn a_write_in_the_socket_of_a_gateway_that_stood_still_never_lands() {
    let deployment = Deployment::init(&["--size", "4M"]);
    let mut hazel = deployment.start(Mode::Daemons);
    let _second = another(&deployment, "second", "local");
    let attached = json(&deployment, "attach default --shared");
    let there = attach(&deployment, &format!("--dir second {AS_TENANT} default --shared"));
    let first = connect(&attached).unwrap();
    first.write(0..8, 1).unwrap();

    hazel.process(Service::Local).signal(Signal::SIGSTOP);
    let late = first.spawn(async |connection| connection.write(0..8, 2, false).await);
    std::thread::sleep(Duration::from_secs(6));
    there.write(0..8, 3).unwrap();
    hazel.process(Service::Local).signal(Signal::SIGCONT);
    assert_unanswered(late());
    assert_eq!(hazel.persist(|client| client.read(0..8)), [3; 8]);
}

#[test]
fn nor_does_one_that_is_held_up_on_the_link() {
    let deployment = Deployment::init(&["--size", "4M"]);
    let _hazel = deployment.start(Mode::Daemons);
    let _second = another(&deployment, "second", "local");
    let relay = crate::relay::Relay::to(deployment.remote.address());
    ok(&deployment, "detach default");
    let attached = json(&deployment, &format!("attach default --shared --server {}", relay.port));
    let there = attach(&deployment, &format!("--dir second {AS_TENANT} default --shared"));
    let hosts = || json(&deployment, "volume show default")["hosts"].as_array().map_or(0, Vec::len);
    for gives_up in [true, false] {
        let (address, options) = host_options(&attached);
        let first = Client::connect(address, Options { io_queues: 1, ..options }).unwrap();
        first.write(0..8, 1).unwrap();

        let late = relay.hold(|| first.spawn(async |connection| connection.write(0..8, 2, false).await));
        if gives_up {
            drop(first);
            wait_for("the controller to end", || hosts() == 0);
            there.write(0..8, 3).unwrap();
            relay.release();
            // This waits for the late write, which has the lock of that sector.
            connect(&attached).unwrap().write(0..1, 3).unwrap();
            there.assert_holds(0..8, 3);
        } else {
            there.write(0..8, 3).unwrap();
            relay.release();
            late().unwrap();
            there.assert_holds(0..8, 2);
        }
    }
}

#[test]
fn two_gateways_give_out_different_controller_ids() {
    let deployment = Deployment::init(&["--size", "4M"]);
    let _hazel = deployment.start(Mode::Daemons);
    let _second = another(&deployment, "second", "local");
    let gateways = ["", &format!("--dir second {AS_TENANT}")]
        .map(|gateway| json(&deployment, &format!("{gateway} attach default --shared")));
    let clients: Vec<_> = gateways.iter().cycle().take(8).map(|gateway| connect(gateway).unwrap()).collect();
    let ids = clients.iter().map(|client| client.run(async |connection| connection.controller.info().id));
    assert_eq!(ids.collect::<std::collections::BTreeSet<_>>().len(), clients.len());
}
