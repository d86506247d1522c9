//! Control connections to a peer that is slow, and to one that has stopped.

use std::fs;
use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::thread;
use std::time::Duration;

use hazel_tests::{Deployment, Mode, Port, Process, Service};
use nix::sys::signal::SIGSTOP;

use crate::ctl::{AS_TENANT, ctl, ok, typed};

/// A MiB takes some twenty seconds.
const BYTES_PER_STEP: usize = 1024;
const STEP: Duration = Duration::from_millis(20);

/// Passes connections on at a trickle, until the tests end. What is waiting stays in the sockets' buffers.
pub(crate) fn slow_link_to(server: SocketAddr) -> SocketAddr {
    let listener = TcpListener::bind("127.0.0.1:0").expect("a free port");
    let address = listener.local_addr().expect("it is bound");
    let trickle = |mut from: TcpStream, mut to: TcpStream| {
        let mut buffer = [0; BYTES_PER_STEP];
        while let Ok(len @ 1..) = from.read(&mut buffer)
            && to.write_all(&buffer[..len]).is_ok()
        {
            thread::sleep(STEP);
        }
        drop(to.shutdown(std::net::Shutdown::Both));
    };
    thread::spawn(move || -> io::Result<()> {
        loop {
            let (client, server) = (listener.accept()?.0, TcpStream::connect(server)?);
            for (from, to) in [(client.try_clone()?, server.try_clone()?), (server, client)] {
                thread::spawn(move || trickle(from, to));
            }
        }
    });
    address
}

#[test]
fn calls_over_a_slow_link_take_as_long_as_they_need() {
    let control = Port::free();
    let deployment = Deployment::init(&["--size", "1M", "--control", &control.to_string()]);
    let image: Vec<_> = std::iter::repeat_with(|| fastrand::u8(..)).take(1 << 20).collect();
    fs::write(deployment.root().join("image"), &image).unwrap();
    let trail = deployment.dir.join("trusted/kbs/audit");
    fs::write(&trail, [vec![b' '; 1 << 20], fs::read(&trail).unwrap()].concat()).unwrap();
    let _hazel = deployment.start(Mode::Daemons);
    ok(&deployment, "volume import source image");

    let [broker, gateway] = [&deployment.kbs, &control].map(|port| slow_link_to(port.address()));
    let commands = [
        format!("--broker {broker} audit"),
        format!("{AS_TENANT} --gateway {gateway} volume import default image --yes"),
        format!("{AS_TENANT} --gateway {gateway} volume export source exported"),
    ];
    let running = commands.map(|line| Process::spawn(&mut typed(&deployment, &line)));
    let [audit, ..] = running.map(|mut process| process.wait().success());
    assert!(audit.stdout.contains("volume_created"));
    ok(&deployment, "volume export default imported");
    for copy in ["imported", "exported"] {
        assert!(fs::read(deployment.root().join(copy)).unwrap() == image, "{copy}");
    }
}

#[test]
fn a_broker_that_stops_answering_is_given_up() {
    let deployment = Deployment::init(&["--size", "4M"]);
    let mut hazel = deployment.start(Mode::Daemons);
    hazel.process(Service::Kbs).signal(SIGSTOP);
    let line = format!("--broker {} tenant list", deployment.kbs);
    ctl(&deployment, &line).failure(1, &["unreachable", "no answer for 10s"]);
    hazel.gateway().wait_log(&["cannot take hold", "no answer for 8s"]);
}
