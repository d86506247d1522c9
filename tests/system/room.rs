//! An operator can still act when others have taken all space, or all file descriptors.

use std::io::Read;
use std::net::TcpStream;
use std::process::Command;

use hazel_tests::{Deployment, Hazel, PATIENCE, Port, Process, Service};

use crate::ctl::ok;

#[test]
fn hosts_and_strangers_leave_descriptors_for_the_operator() {
    let [nbd, control] = [Port::free(), Port::free()];
    let deployment =
        Deployment::init(&["--size", "4M", "--nbd", &nbd.to_string(), "--control", &control.to_string()]);
    deployment.set("local.toml", "workers", 2);
    let (up, mut hazel) = (deployment.command(Service::Up), Hazel::stopped(&deployment));
    let mut limited = Command::new("prlimit");
    limited.arg("--nofile=256:256").arg(up.get_program()).args(up.get_args());
    hazel.adopt(Service::Up, Process::spawn(&mut limited)).wait_ready();
    let client = hazel.connect();
    client.write(0..1, 1).unwrap();

    let greeted = || {
        let mut stream = TcpStream::connect(nbd.address()).unwrap();
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        (stream.read(&mut [0; 8]).expect("a greeting, or a refusal") > 0).then_some(stream)
    };
    let hosts: Vec<_> = std::iter::from_fn(greeted).collect();
    assert!(hosts.len() > 100, "only {} were served", hosts.len());
    let _strangers: Vec<_> = (0..200).map(|_| TcpStream::connect(control.address()).unwrap()).collect();

    ok(&deployment, "status");
    ok(&deployment, &format!("--gateway {control} status"));
    ok(&deployment, "host deny nqn.2026-01.test:host");
    client.write(0..1, 2).and_then(|()| client.flush()).unwrap();
    let log = hazel.stop();
    assert!(log.contains("ulimit -n") && !log.contains("Too many open files"), "{log}");
}
