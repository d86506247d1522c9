//! Which hosts may discover and use a subsystem.

use std::collections::BTreeMap;

pub use hazel_hosts::HostRule;

use super::port::Port;
use crate::{Nqn, Transport};

/// Who is served. A host's name is only what it claims to be, unless its rule makes it prove that.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Access {
    /// A rule holds on every listener, loopback included.
    pub hosts: BTreeMap<Nqn, HostRule>,
    /// What becomes of a host that has no rule.
    pub others: Others,
    /// Whether hosts are served without TLS on an address that is not loopback. RDMA has no TLS.
    pub allows_plaintext: bool,
    /// Whether the rules are in doubt. A host that has one is then told "busy", but keeps the controllers that it has.
    pub is_suspended: bool,
}

/// What becomes of all other hosts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Others {
    /// They are refused.
    Refused,
    /// They are served on listeners that are bound to loopback, if their [user](super::Target::check_users) is.
    OnLoopback,
    /// They are served.
    Served,
}

impl Access {
    /// Whoever can connect.
    pub const ANY_HOST: Self =
        Self { hosts: BTreeMap::new(), others: Others::Served, allows_plaintext: true, is_suspended: false };

    /// Hosts with these names, and no others. They need no TLS.
    pub fn only(hosts: impl IntoIterator<Item = Nqn>) -> Self {
        Self {
            hosts: hosts.into_iter().map(|host| (host, HostRule::Named)).collect(),
            others: Others::Refused,
            allows_plaintext: true,
            is_suspended: false,
        }
    }

    /// How a host that is in discovery's list has to reach this port, unless it would be refused there.
    pub(super) fn way_in(&self, host: &Nqn, port: Port) -> Option<Port> {
        match self.rule(host, port.is_loopback) {
            HostRule::Denied => None,
            _ if self.allows_plaintext || !port.is_exposed() => Some(port),
            HostRule::Authenticated(_) if port.transport == Transport::Tcp => {
                Some(Port { uses_tls: true, ..port })
            }
            _ => None,
        }
    }

    pub(super) fn rule(&self, host: &Nqn, is_on_loopback: bool) -> &HostRule {
        self.hosts.get(host).unwrap_or(match self.others {
            Others::Served => &HostRule::Named,
            Others::OnLoopback if is_on_loopback => &HostRule::Named,
            _ => &HostRule::Denied,
        })
    }
}
