//! Whether the services could open their ports.

use std::io::{self, ErrorKind};
use std::net::SocketAddr;

use hazel_service::{Address, Causes};
use socket2::{Domain, Socket, Type};

use super::finding::{Check, Finding};
use super::site::{Listener, Site};

const PORTS: Check = Check("ports");
const DEFAULT_ADDRESS: &str = "127.0.0.1:4420";

pub(super) fn check(site: &Site) -> Vec<Finding> {
    if site.dir.is_none() {
        return vec![default_port()];
    }
    // RDMA has ports of its own, which only its device can tell about.
    let tcp = site.listeners.iter().filter(|listener| !listener.address.is_rdma());
    tcp.map(|listener| port(listener, site.is_running())).collect()
}

fn default_port() -> Finding {
    match try_bind(DEFAULT_ADDRESS.parse().expect("it is an address")) {
        Ok(()) => PORTS.ok(format!("the default, {DEFAULT_ADDRESS}, is free")),
        Err(error) => PORTS.warning(
            format!("the default, {DEFAULT_ADDRESS}, cannot be opened: {error}"),
            "give a new deployment another with --listen",
        ),
    }
}

fn port(Listener { config, address }: &Listener, is_running: bool) -> Finding {
    let (subject, port) = (format!("{address} in {config}"), address.port());
    match try_address(address) {
        Ok(()) => PORTS.ok(format!("{subject} is free")),
        Err(error) => match error.kind() {
            ErrorKind::AddrInUse if is_running => PORTS.ok(format!("{subject} is open, and its service is running")),
            ErrorKind::AddrInUse => PORTS.failed(
                format!("{subject} is in use by another process"),
                format!("stop what `ss -ltnp sport = :{port}` shows, or choose another port"),
            ),
            ErrorKind::PermissionDenied => PORTS.failed(
                format!("{subject} is a port that this user may not open"),
                "choose one from 1024 up, or give the service CAP_NET_BIND_SERVICE",
            ),
            _ => PORTS.failed(
                format!("{subject} cannot be opened: {}", Causes(&error)),
                "use an address that `ip address` shows, or run that service on the machine that has this one",
            ),
        },
    }
}

/// Like a service, it takes the first of a name's addresses that is this machine's.
fn try_address(address: &Address) -> io::Result<()> {
    let candidates = futures_lite::future::block_on(address.resolve()).map_err(io::Error::other)?;
    let is_foreign =
        |outcome: &io::Result<()>| outcome.as_ref().is_err_and(|it| it.kind() == ErrorKind::AddrNotAvailable);
    let outcome = candidates.into_iter().map(try_bind).find(|outcome| !is_foreign(outcome));
    outcome.unwrap_or_else(|| Err(io::Error::other("this machine has no such address")))
}

/// It never listens, so it opens no port, and a service that starts just then still can.
fn try_bind(address: SocketAddr) -> io::Result<()> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
    socket.set_reuse_address(true)?;
    if address.is_ipv6() && address.ip().is_unspecified() {
        socket.set_only_v6(true)?;
    }
    socket.bind(&address.into())
}
