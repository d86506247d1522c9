//! Where a target is reached.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::{fmt, io};

/// A way to carry NVMe over a network.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Transport {
    /// NVMe/TCP.
    Tcp,
    /// NVMe/RDMA, over RoCE or InfiniBand. It works only with the `rdma` feature.
    Rdma,
}

impl Transport {
    /// Fails if this build or this machine lacks the transport.
    pub fn check(self) -> io::Result<()> {
        match self {
            Self::Tcp => Ok(()),
            #[cfg(feature = "rdma")]
            Self::Rdma => hazel_verbs::check_device(),
            #[cfg(not(feature = "rdma"))]
            Self::Rdma => Err(no_rdma()),
        }
    }

    /// Its number in the discovery log.
    pub(crate) fn code(self) -> u8 {
        match self {
            Self::Tcp => 3,
            Self::Rdma => 1,
        }
    }
}

#[cfg(not(feature = "rdma"))]
pub(crate) fn no_rdma() -> io::Error {
    io::Error::new(io::ErrorKind::Unsupported, "this build has no RDMA")
}

/// As `nvme connect -t` names it.
impl fmt::Display for Transport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Tcp => "tcp",
            Self::Rdma => "rdma",
        })
    }
}

/// An address on a transport. A plain socket address stands for TCP.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Endpoint {
    /// How it is reached.
    pub transport: Transport,
    /// Where.
    pub address: SocketAddr,
}

impl Endpoint {
    /// Whether only this machine can reach it. RDMA has no such address.
    pub fn is_loopback(self) -> bool {
        self.transport == Transport::Tcp && self.address.ip().to_canonical().is_loopback()
    }

    /// A wildcard cannot be dialled, so this picks an address that it includes: loopback for TCP, and that of a
    /// device for RDMA, if there is one.
    #[must_use]
    pub fn dialable(mut self) -> Self {
        let ip = self.address.ip();
        self.address.set_ip(match self.transport {
            _ if !ip.is_unspecified() => ip,
            Transport::Tcp if ip.is_ipv4() => Ipv4Addr::LOCALHOST.into(),
            Transport::Tcp => Ipv6Addr::LOCALHOST.into(),
            #[cfg(feature = "rdma")]
            Transport::Rdma => hazel_verbs::local_address(ip).unwrap_or(ip),
            #[cfg(not(feature = "rdma"))]
            Transport::Rdma => ip,
        });
        self
    }
}

impl From<SocketAddr> for Endpoint {
    fn from(address: SocketAddr) -> Self {
        Self { transport: Transport::Tcp, address }
    }
}

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.transport {
            Transport::Tcp => self.address.fmt(f),
            Transport::Rdma => write!(f, "rdma://{}", self.address),
        }
    }
}
