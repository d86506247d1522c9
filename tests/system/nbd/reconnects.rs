//! Clients that wait out an outage, or give up and connect again.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::os::unix::net::UnixStream;
use std::process::Command;
use std::time::Duration;

use hazel_tests::{Deployment, Mode, Port, Process, Service, TIME_LIMIT, isolated, wait_for};
use serde_json::json;

use super::{qemu_io, tool, uri, with_nbd};
use crate::ctl::{ctl, json, ok};

const PIECE: usize = 64 << 10;

/// Stock clients wait for their replies before they close, so this one is by hand.
struct Raw<S>(S);

impl<S: Read + Write> Raw<S> {
    fn greet(mut stream: S) -> Self {
        stream.read_exact(&mut [0; 18]).expect("a greeting");
        let choice = [&3u32.to_be_bytes()[..], b"IHAVEOPT", &1u32.to_be_bytes(), &[0; 4]].concat();
        stream.write_all(&choice).and_then(|()| stream.read_exact(&mut [0; 10])).expect("an export");
        Self(stream)
    }

    fn send_write(&mut self, piece: u64, byte: u8) -> std::io::Result<()> {
        let (magic, write, len) = (0x2560_9513u32, 1u32, u32::try_from(PIECE).expect("it is small"));
        let (cookie, offset) = ([0; 8], (piece * PIECE as u64).to_be_bytes());
        let header = [&magic.to_be_bytes()[..], &write.to_be_bytes(), &cookie, &offset, &len.to_be_bytes()];
        self.0.write_all(&[header.concat(), vec![byte; PIECE]].concat())
    }

    /// Fails if the connection ends instead.
    fn await_success(&mut self) -> std::io::Result<()> {
        let mut reply = [0; 16];
        self.0.read_exact(&mut reply).map(|()| assert_eq!(reply[4..8], [0; 4], "an error"))
    }

    fn write(&mut self, piece: u64, byte: u8) -> std::io::Result<()> {
        self.send_write(piece, byte).and_then(|()| self.await_success())
    }
}

fn over_tcp(address: &str) -> TcpStream {
    let stream = TcpStream::connect(address).expect("it listens");
    stream.set_read_timeout(Some(TIME_LIMIT)).expect("a socket");
    stream
}

/// `connect` gives a stream, whose writes time out if it is asked for that.
fn closed_backlog_is_dropped<S: Read + Write + Send>(
    deployment: &Deployment,
    connect: impl Fn(Option<Duration>) -> S,
) {
    let mut hazel = deployment.start(Mode::Daemons);
    for is_standing_by in [false, true] {
        let mut old = Raw::greet(connect(Some(Duration::from_millis(500))));
        let standby = is_standing_by.then(|| Raw::greet(connect(None)));
        hazel.kill(Service::Remote);
        let last = (0..).take_while(|&piece| old.send_write(piece, 1).is_ok()).last().expect("some room");
        drop(old);
        let mut new = standby.unwrap_or_else(|| Raw::greet(connect(None)));
        // Some of these are in the old connection's socket still, and the rest have been read from it.
        let pieces = last - 99..=last;
        std::thread::scope(|scope| {
            scope.spawn(|| pieces.clone().for_each(|piece| new.send_write(piece, 2).expect("a connection")));
            std::thread::sleep(Duration::from_millis(500));
            hazel.start(Service::Remote);
        });
        pieces.clone().for_each(|_| new.await_success().expect("a reply"));
        wait_for("the old connection to end", || {
            json(deployment, "volume show default")["hosts"] == json!(["nbd"])
        });
        qemu_io(&uri(&hazel), &[&format!("read -P 2 {} {}", pieces.start() * PIECE as u64, 100 * PIECE)])
            .success();
    }
}

#[test]
fn the_backlog_of_a_closed_tcp_connection_never_lands_on_newer_data() {
    let address = Port::free();
    let deployment = Deployment::init(&["--size", "128M", "--nbd", &address.to_string()]);
    closed_backlog_is_dropped(&deployment, |timeout| {
        let stream = over_tcp(&address.to_string());
        stream.set_write_timeout(timeout).unwrap();
        stream
    });
}

#[test]
fn nor_does_that_of_a_unix_socket() {
    let deployment = Deployment::planned();
    let path = deployment.root().join("nbd");
    deployment.try_init(&["--size", "128M", "--nbd", &format!("unix:{}", path.display())]).success();
    closed_backlog_is_dropped(&deployment, |timeout| {
        let stream = UnixStream::connect(&path).unwrap();
        stream.set_write_timeout(timeout).and(stream.set_read_timeout(Some(TIME_LIMIT))).unwrap();
        stream
    });
}

#[test]
fn off_loopback_a_new_writer_fences_the_old_unless_several_are_allowed() {
    isolated(|| {
        tool("ip", &["address", "add", "192.0.2.1/32", "dev", "lo"]).success();
        let deployment = Deployment::init(&["--size", "4M", "--nbd", "0.0.0.0:10809", "--allow-any-host"]);
        for (setting, address, is_fenced) in [
            (None, "192.0.2.1:10809", true),
            (None, "127.0.0.1:10809", false),
            (Some(true), "192.0.2.1:10809", false),
            (Some(false), "127.0.0.1:10809", true),
        ] {
            setting.inspect(|&setting| deployment.set("local.toml", "nbd_multi_conn", setting));
            let (_hazel, uri) = (deployment.start(Mode::Up), format!("nbd://{address}"));
            let mut old = Raw::greet(over_tcp(address));
            old.write(0, 1).unwrap();
            assert!(
                tool("nbdinfo", &[&uri])
                    .success()
                    .stdout
                    .contains(&format!("can_multi_conn: {}", !is_fenced))
            );
            old.write(0, 1).expect("a reader fences nobody");
            qemu_io(&uri, &["write -P 2 0 64k"]).success();
            assert_eq!(old.write(0, 1).is_err(), is_fenced, "{setting:?} {address}");
            qemu_io(&uri, &[&format!("read -P {} 0 64k", if is_fenced { 2 } else { 1 })]).success();
        }
    });
}

#[test]
fn a_new_writer_over_nvme_fences_it_too() {
    isolated(|| {
        tool("ip", &["address", "add", "192.0.2.1/32", "dev", "lo"]).success();
        let deployment = Deployment::init(&["--size", "4M", "--nbd", "0.0.0.0:10809", "--allow-any-host"]);
        let hazel = deployment.start(Mode::Up);
        let mut old = Raw::greet(over_tcp("192.0.2.1:10809"));
        old.write(0, 0).unwrap();
        let new = hazel.connect();
        new.read(100..101).unwrap();
        old.write(0, 0).expect("a reader fences nobody");
        new.write(0..1, 2).unwrap();
        old.write(0, 0).unwrap_err();
        new.assert_holds(0..1, 2);
    });
}

#[test]
fn a_client_waits_for_as_long_as_the_server_or_the_broker_is_away() {
    let deployment = with_nbd(&["--size", "4M"]);
    deployment.set("local.toml", "patience_seconds", 1);
    deployment.set("kbs.toml", "lease_size", 64);
    let mut hazel = deployment.start(Mode::Daemons);
    let (uri, write) = (uri(&hazel), ["-f", "raw", "-c", "write -P 7 0 2M"]);
    for service in [Service::Remote, Service::Kbs] {
        hazel.kill(service);
        let mut clients = vec![Process::spawn(Command::new("qemu-io").args(write).arg(&uri))];
        if service == Service::Remote {
            clients.push(Process::spawn(Command::new("nbdcopy").args([&uri, "null:"])));
        }
        std::thread::sleep(Duration::from_secs(3));
        assert!(clients.iter_mut().all(Process::is_running), "a client has been answered");
        hazel.start(service);
        clients.iter_mut().for_each(|client| drop(client.wait().success()));
    }
    qemu_io(&uri, &["read -P 7 0 2M"]).success();
}

#[test]
fn a_detach_is_refused_until_the_client_has_gone() {
    let address = Port::free();
    let deployment = Deployment::init(&["--size", "4M", "--nbd", &address.to_string()]);
    let _hazel = deployment.start(Mode::Up);
    let mut client = Raw::greet(over_tcp(&address.to_string()));
    client.write(0, 1).unwrap();
    ctl(&deployment, "detach default").failure(1, &["in use by host \"nbd\"", "--force"]);
    client.write(1, 1).unwrap();
    drop(client);
    ok(&deployment, "detach default");
}
