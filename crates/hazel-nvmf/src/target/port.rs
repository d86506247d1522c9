//! The places where a target listens.

use std::io;
use std::net::{SocketAddr, TcpListener};

use crate::{Endpoint, Transport};

/// An open port, which nobody is served on until it is given to [`Target::listen`](super::Target::listen).
pub struct Listener(pub(super) Kind);

pub(super) enum Kind {
    Tcp(TcpListener),
    #[cfg(feature = "rdma")]
    Rdma(hazel_verbs::Listener),
}

impl Listener {
    /// Opens an RDMA port. It never counts as loopback.
    #[cfg_attr(not(feature = "rdma"), expect(unused_variables, reason = "nothing can be opened"))]
    pub fn rdma(address: SocketAddr) -> io::Result<Self> {
        #[cfg(feature = "rdma")]
        return Ok(Self(Kind::Rdma(hazel_verbs::Listener::bind(address)?)));
        #[cfg(not(feature = "rdma"))]
        Err(crate::endpoint::no_rdma())
    }

    pub(super) fn port(&self, id: u16) -> io::Result<Port> {
        let (transport, address) = match &self.0 {
            Kind::Tcp(listener) => (Transport::Tcp, listener.local_addr()?),
            #[cfg(feature = "rdma")]
            Kind::Rdma(listener) => (Transport::Rdma, listener.address()),
        };
        let is_loopback = Endpoint { transport, address }.is_loopback();
        Ok(Port { transport, id, address, is_loopback, uses_tls: false })
    }
}

impl From<TcpListener> for Listener {
    fn from(listener: TcpListener) -> Self {
        Self(Kind::Tcp(listener))
    }
}

/// A listener, or the address of it that a host has reached.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Port {
    pub(super) transport: Transport,
    pub(super) id: u16,
    pub(super) address: SocketAddr,
    /// Whether its listener can be reached from this machine alone, and the host's user is trusted for being on it.
    pub(super) is_loopback: bool,
    /// Whether the host has come over TLS, or in discovery's list, has to.
    pub(super) uses_tls: bool,
}

impl Port {
    /// Whether others on the network could read what passes.
    pub(super) fn is_exposed(self) -> bool {
        !self.uses_tls && !Endpoint { transport: self.transport, address: self.address }.is_loopback()
    }

    /// The listener as discovery keeps it. A host's way to a TCP port says nothing of where the RDMA devices are.
    pub(super) fn listed(self) -> Self {
        let Self { transport, address, .. } = self;
        match transport {
            Transport::Tcp => self,
            Transport::Rdma => Self { address: Endpoint { transport, address }.dialable().address, ..self },
        }
    }

    /// Where a host that has reached `reached` can dial this listener, if it can.
    pub(super) fn seen_from(mut self, reached: Self) -> Option<Self> {
        let (own, known) = (self.address.ip(), reached.address.ip());
        if self.id == reached.id {
            return Some(reached);
        }
        if own.is_unspecified() && own.is_ipv4() == known.is_ipv4() && self.transport == Transport::Tcp {
            self.address.set_ip(known);
        }
        (!self.address.ip().is_unspecified() && (reached.is_loopback || !self.is_loopback)).then_some(self)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn port(id: u16, transport: Transport, address: &str) -> Port {
        let address: SocketAddr = address.parse().unwrap();
        Port { transport, id, address, is_loopback: address.ip().is_loopback(), uses_tls: false }
    }

    #[test]
    fn a_host_is_told_only_of_addresses_that_it_can_dial() {
        use Transport::{Rdma, Tcp};
        let listeners = [
            port(1, Tcp, "0.0.0.0:1"),
            port(2, Tcp, "127.0.0.1:2"),
            port(3, Tcp, "[::]:3"),
            port(4, Rdma, "192.0.2.9:4"),
            port(5, Rdma, "0.0.0.0:5"),
            port(6, Tcp, "0.0.0.0:6"),
        ];
        let seen = |reached| {
            let seen = listeners.iter().filter_map(|listener| listener.seen_from(reached));
            seen.map(|port| port.address.to_string()).collect::<Vec<_>>()
        };
        assert_eq!(seen(port(1, Tcp, "192.0.2.1:1")), ["192.0.2.1:1", "192.0.2.9:4", "192.0.2.1:6"]);
        assert_eq!(seen(listeners[1]), ["127.0.0.1:1", "127.0.0.1:2", "192.0.2.9:4", "127.0.0.1:6"]);
    }
}
