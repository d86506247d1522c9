//! A service's process when it gets stray signals, is started by the wrong user, or finds no deployment.

use std::fs;
use std::process::Command;

use hazel_tests::{Deployment, Mode, Process, Service, binaries, repository, run, wait_for};
use nix::sys::signal::{SIGCONT, SIGHUP, SIGSTOP, SIGUSR1, SIGUSR2};

use crate::ctl::{events, typed};

#[test]
fn a_starting_broker_waits_for_a_command_that_has_its_store() {
    let deployment = Deployment::init(&["--size", "4M"]);
    let store = fs::File::open(deployment.dir.join("trusted/kbs")).unwrap();
    store.lock().unwrap();
    let mut broker = deployment.spawn(Service::Kbs);
    wait_for("it to wait", || !broker.is_running() || broker.log().contains("waiting"));
    drop(store);
    broker.wait_ready();
}

#[test]
fn a_command_that_began_on_the_store_goes_on_with_the_broker() {
    let deployment = Deployment::init(&["--size", "4M"]);
    let store = fs::File::open(deployment.dir.join("trusted/kbs")).unwrap();
    store.lock().unwrap();
    let mut create = Process::spawn(&mut typed(&deployment, "tenant create alice"));
    wait_for("its first step", || deployment.root().join("alice.pem").exists());
    create.signal(SIGSTOP);
    drop(store);
    let mut broker = deployment.spawn(Service::Kbs);
    broker.wait_ready();
    create.signal(SIGCONT);
    create.wait().success();
    assert_eq!(events(&deployment, "tenant_created").len(), 2);
}

#[test]
fn a_change_that_loses_its_broker_half_way_leaves_the_volume_served() {
    let deployment = Deployment::init(&["--size", "4M"]);
    let mut hazel = deployment.start(Mode::Daemons);
    // The command then waits between reading the catalog and changing it.
    hazel.process(Service::Local).signal(SIGSTOP);
    let line = format!("--broker {} volume set default --read-only on", deployment.kbs);
    let mut command = Process::spawn(&mut typed(&deployment, &line));
    std::thread::sleep(std::time::Duration::from_secs(2));
    hazel.kill(Service::Kbs);
    hazel.process(Service::Local).signal(SIGCONT);
    command.wait().failure(1, &["unreachable"]);
    hazel.start(Service::Kbs);
    crate::ctl::open(&deployment, "default").write(0..1, 1).unwrap();
    assert_eq!(crate::ctl::json(&deployment, "volume show default")["read_only"], false);
}

#[test]
fn a_reload_or_a_closed_terminal_stops_no_service() {
    let deployment = Deployment::init(&["--size", "4M"]);
    for mode in Mode::ALL {
        let mut hazel = deployment.start(mode);
        let client = hazel.connect();
        for &service in mode.services() {
            for signal in [SIGHUP, SIGUSR1, SIGUSR2] {
                hazel.process(service).signal(signal);
                client.write(0..1, 1).unwrap();
                hazel.process(service).wait_log(&["still serving", signal.as_str()]);
            }
        }
        hazel.stop();
    }
}

#[test]
fn no_unit_makes_a_deployment_in_an_empty_directory() {
    let deployment = Deployment::planned();
    fs::create_dir(&deployment.dir).unwrap();
    for unit in ["hazel", "hazel-kbs", "hazel-remote", "hazel-local"] {
        let text = fs::read_to_string(repository().join(format!("deploy/{unit}.service"))).unwrap();
        let line = text.lines().find_map(|line| line.strip_prefix("ExecStart=/usr/bin/")).unwrap();
        let mut words = line.split(' ').map(|word| word.replace("/var/lib/", ""));
        let mut start = Command::new(binaries().join(words.next().unwrap()));
        start.args(words).current_dir(deployment.root());
        let cause = if unit == "hazel" { "holds no deployment" } else { "No such file" };
        deployment.unchanged_by(|| run(&mut start)).failure(2, &[cause]);
    }
}
