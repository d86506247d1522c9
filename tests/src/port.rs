//! Loopback ports that no other test takes, even while the service that uses one is down.

use std::fmt;
use std::net::{Ipv4Addr, SocketAddr, TcpListener};
use std::ops::Range;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{self, UnixDatagram};

/// Below the ports that `hazelctl init` picks, and those of outgoing connections.
const PORTS: Range<u16> = 10_000..20_000;

/// A free port on 127.0.0.1, which displays as `HOST:PORT`.
pub struct Port {
    address: SocketAddr,
    /// An abstract socket named after the port. Other test processes see it, and it cannot go stale.
    _claim: UnixDatagram,
}

impl Port {
    /// Claims one until it is dropped.
    pub fn free() -> Self {
        let claim = |port| {
            let name = net::SocketAddr::from_abstract_name(format!("hazel-test-port-{port}")).ok()?;
            let (claim, address) = (UnixDatagram::bind_addr(&name).ok()?, (Ipv4Addr::LOCALHOST, port).into());
            TcpListener::bind(address).ok().map(|_| Self { address, _claim: claim })
        };
        std::iter::repeat_with(|| fastrand::u16(PORTS)).take(1000).find_map(claim).expect("a free port")
    }

    /// Where to listen or connect.
    pub fn address(&self) -> SocketAddr {
        self.address
    }
}

impl fmt::Display for Port {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.address.fmt(f)
    }
}
