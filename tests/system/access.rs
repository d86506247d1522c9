//! Who is served on an address off loopback. Such addresses exist only in a test's own network namespace.

use std::net::SocketAddr;
use std::process::Command;

use hazel_nvmf::host::{Controller, Options};
use hazel_nvmf::{Nqn, Status};
use hazel_tests::{Client, Deployment, Mode, isolated, refusal, run};

const ADDRESS: &str = "192.0.2.1:4420";
const FRIEND: &str = "nqn.2026-01.test:friend";
const STRANGER: &str = "nqn.2026-01.test:stranger";

fn is_served(address: SocketAddr, subsystem: &Nqn, host: &str) -> bool {
    let host_nqn: Nqn = host.parse().expect("a valid name");
    let discovery = Options { host_nqn: host_nqn.clone(), ..Options::discovery() };
    let discover = async { Controller::connect(address, discovery).await?.discover().await };
    let entries = hazel_rt::block_on(discover).expect("io_uring works").expect("discovery is open to all");
    let served = match Client::connect(address, Options { host_nqn, ..Options::new(subsystem.clone()) }) {
        Ok(client) => client.write(0..1, 1).map(|()| true).expect("a write"),
        refused => {
            assert_eq!(refusal(refused), Status::HOST_NOT_ALLOWED);
            false
        }
    };
    assert_eq!(
        entries.iter().any(|entry| entry.subsystem == *subsystem),
        served,
        "discovery lists what is served"
    );
    served
}

fn serves(listen: &str, options: &[&str], note: &str, friend_and_stranger: [bool; 2]) {
    run(Command::new("ip").args(["address", "add", "192.0.2.1/32", "dev", "lo"])).success();
    let deployment = Deployment::init(
        &[&["--size", "4M", "--listen", listen, "--listen", "127.0.0.1:4421"], options].concat(),
    );
    for mode in Mode::ALL {
        let hazel = deployment.start(mode);
        let (_, subsystem) = hazel.export();
        let served = |address: &str, host| is_served(address.parse().expect("an address"), &subsystem, host);
        assert_eq!([served(ADDRESS, FRIEND), served(ADDRESS, STRANGER)], friend_and_stranger);
        assert!(served("127.0.0.1:4421", STRANGER));
        assert!(hazel.gateway().stdout().contains(note), "{}", hazel.gateway().stdout());
        hazel.stop();
    }
}

#[test]
fn off_loopback_nobody_is_served_by_default() {
    isolated(|| serves(ADDRESS, &[], "a host needs TLS", [false, false]));
}

#[test]
fn a_wildcard_address_is_off_loopback() {
    isolated(|| serves("0.0.0.0:4420", &["--allow-plaintext"], "--allow-host", [false, false]));
}

#[test]
fn off_loopback_an_allowed_host_is_served() {
    isolated(|| {
        serves(
            ADDRESS,
            &["--allow-plaintext", "--allow-host", FRIEND],
            "only the allowed hosts",
            [true, false],
        )
    });
}

#[test]
fn off_loopback_any_host_is_served_on_request() {
    isolated(|| serves(ADDRESS, &["--allow-any-host"], "any host can read and write", [true, true]));
}

#[test]
fn an_address_of_another_machine_is_refused_by_name() {
    isolated(|| {
        let deployment = Deployment::planned();
        deployment
            .unchanged_by(|| run(&mut deployment.making("up", &["--listen", ADDRESS])))
            .failure(1, &[ADDRESS]);
    });
}
