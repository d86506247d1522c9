//! Network addresses as people type them.

use std::fmt;
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs};
use std::str::FromStr;

use serde::{Deserialize, Serialize};
use tokio::sync::oneshot;

const RDMA_PREFIX: &str = "rdma://";
const MAX_NAME_LEN: usize = 253;

/// `HOST:PORT` for TCP, or `rdma://HOST:PORT`. The host is a name, an IPv4 address or `[IPv6]`.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Address {
    transport: Transport,
    host: Host,
    port: u16,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Transport {
    Tcp,
    Rdma,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
enum Host {
    Ip(IpAddr),
    /// A link-local address and its interface, as in `fe80::1%eth0`.
    Zoned(Ipv6Addr, String),
    Name(String),
}

/// Why a text is not an [`Address`].
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum AddressError {
    /// It starts with a scheme other than `rdma://`.
    #[error("unknown transport {0:?}; write HOST:PORT for TCP, or rdma://HOST:PORT")]
    UnknownTransport(String),
    /// The port is left out.
    #[error("{0:?} has no port; write HOST:PORT, as in 127.0.0.1:4420")]
    NoPort(String),
    /// The host is left out.
    #[error("the address has no host; write HOST:PORT, as in 127.0.0.1:4420")]
    NoHost,
    /// The port is not a 16-bit number.
    #[error("port {0:?} is not a number from 0 to 65535")]
    BadPort(String),
    /// An IPv6 address lacks its brackets.
    #[error("{0:?} has several colons; an IPv6 address goes in brackets, as in [::1]:4420")]
    BareIpv6(String),
    /// The host is malformed.
    #[error("{0:?} is neither an IP address nor a host name")]
    BadHost(String),
}

/// Why an [`Address`] cannot be used.
#[derive(Debug, thiserror::Error)]
pub enum ResolveError {
    /// It is an RDMA address, and the `rdma` feature is off. Trying again will not help.
    #[error(
        "cannot use {0}: this build has no RDMA; build with `--features rdma`, or write HOST:PORT for TCP"
    )]
    NoRdma(Address),
    /// It is an RDMA address, for something that does not carry NVMe.
    #[error("cannot use {0}: the broker and NBD speak only TCP; write HOST:PORT")]
    TcpOnly(Address),
    /// Its name was not found.
    #[error("cannot look up {0}")]
    Lookup(Address, #[source] io::Error),
}

impl Address {
    /// The host, without brackets.
    pub fn host(&self) -> String {
        match &self.host {
            Host::Ip(ip) => ip.to_string(),
            Host::Zoned(ip, zone) => format!("{ip}%{zone}"),
            Host::Name(name) => name.clone(),
        }
    }

    /// The port.
    pub fn port(&self) -> u16 {
        self.port
    }

    /// Whether only this machine can reach the address. If so, it resolves to nothing else.
    pub fn is_loopback(&self) -> bool {
        match &self.host {
            Host::Ip(ip) => ip.to_canonical().is_loopback(),
            Host::Zoned(..) => false,
            Host::Name(name) => name == "localhost",
        }
    }

    /// Whether it is an `rdma://` address.
    pub fn is_rdma(&self) -> bool {
        self.transport == Transport::Rdma
    }

    /// Fails if this build lacks the address's transport.
    pub fn check_transport(&self) -> Result<(), ResolveError> {
        if self.is_rdma() && !cfg!(feature = "rdma") {
            Err(ResolveError::NoRdma(self.clone()))
        } else {
            Ok(())
        }
    }

    /// Fails unless it is a TCP address.
    pub fn check_tcp(&self) -> Result<(), ResolveError> {
        if self.is_rdma() { Err(ResolveError::TcpOnly(self.clone())) } else { Ok(()) }
    }

    /// Looks the host up afresh, and gives at least one socket address. Works on any executor.
    pub async fn resolve(&self) -> Result<Vec<SocketAddr>, ResolveError> {
        if matches!(self.host, Host::Ip(_)) {
            return self.resolve_blocking();
        }
        let (reply, answer) = oneshot::channel();
        let address = self.clone();
        std::thread::Builder::new()
            .name("hazel-resolve".into())
            .spawn(move || drop(reply.send(address.resolve_blocking())))
            .map_err(|error| self.lookup_failed(error))?;
        answer.await.map_err(|error| self.lookup_failed(io::Error::other(error)))?
    }

    pub(crate) fn resolve_blocking(&self) -> Result<Vec<SocketAddr>, ResolveError> {
        self.check_transport()?;
        let mut found: Vec<_> = (self.host(), self.port)
            .to_socket_addrs()
            .map_err(|error| self.lookup_failed(error))?
            // Access rules trust `is_loopback`, whatever a resolver says about "localhost".
            .filter(|found| !self.is_loopback() || found.ip().to_canonical().is_loopback())
            .collect();
        // A listener takes the first, so the family must not depend on the resolver's order.
        found.sort_by_key(SocketAddr::is_ipv6);
        if found.is_empty() {
            return Err(self.lookup_failed(io::Error::other("the name has no usable address")));
        }
        Ok(found)
    }

    fn lookup_failed(&self, error: io::Error) -> ResolveError {
        ResolveError::Lookup(self.clone(), error)
    }
}

impl FromStr for Address {
    type Err = AddressError;

    fn from_str(text: &str) -> Result<Self, AddressError> {
        let (transport, rest) = match (text.strip_prefix(RDMA_PREFIX), text.split_once("://")) {
            (Some(rest), _) => (Transport::Rdma, rest),
            (None, Some((scheme, _))) => return Err(AddressError::UnknownTransport(scheme.into())),
            (None, None) => (Transport::Tcp, text),
        };
        let (host, port) = rest
            .rsplit_once(':')
            .filter(|(_, port)| !port.is_empty() && !port.ends_with(']'))
            .ok_or_else(|| AddressError::NoPort(text.into()))?;
        if host.contains(':') && !host.starts_with('[') {
            return Err(AddressError::BareIpv6(text.into()));
        }
        let host = Host::parse(host)?;
        match port.parse() {
            Ok(number) if !port.starts_with('+') => Ok(Self { transport, host, port: number }),
            _ => Err(AddressError::BadPort(port.into())),
        }
    }
}

impl Host {
    fn parse(text: &str) -> Result<Self, AddressError> {
        if text.is_empty() {
            return Err(AddressError::NoHost);
        }
        let host = match text.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')) {
            Some(inner) => Self::parse_ipv6(inner),
            None => match text.parse::<Ipv4Addr>() {
                Ok(ip) => Some(Self::Ip(ip.into())),
                Err(_) => is_name(text).then(|| Self::Name(text.to_ascii_lowercase())),
            },
        };
        host.ok_or_else(|| AddressError::BadHost(text.into()))
    }

    fn parse_ipv6(text: &str) -> Option<Self> {
        match text.split_once('%') {
            None => Some(Self::Ip(IpAddr::V6(text.parse().ok()?))),
            Some((ip, zone)) if zone.len() <= MAX_ZONE_LEN && zone.split('.').all(is_label) => {
                Some(Self::Zoned(ip.parse().ok()?, zone.into()))
            }
            Some(_) => None,
        }
    }
}

/// The longest name that Linux gives a network interface.
const MAX_ZONE_LEN: usize = 127;

/// A numeric last label marks a mistyped IPv4 address, which the C library would read in surprising ways.
fn is_name(text: &str) -> bool {
    let name = text.strip_suffix('.').unwrap_or(text);
    let numeric = name.rsplit('.').next().is_some_and(|last| last.bytes().all(|byte| byte.is_ascii_digit()));
    name.len() <= MAX_NAME_LEN && !numeric && name.split('.').all(is_label)
}

fn is_label(label: &str) -> bool {
    !label.is_empty()
        && !label.starts_with('-')
        && label.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'-' || byte == b'_')
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.is_rdma() {
            f.write_str(RDMA_PREFIX)?;
        }
        match self.host {
            Host::Ip(IpAddr::V6(_)) | Host::Zoned(..) => write!(f, "[{}]:{}", self.host(), self.port),
            _ => write!(f, "{}:{}", self.host(), self.port),
        }
    }
}

impl From<SocketAddr> for Address {
    fn from(socket: SocketAddr) -> Self {
        let host = match socket {
            SocketAddr::V6(v6) if v6.scope_id() != 0 => Host::Zoned(*v6.ip(), v6.scope_id().to_string()),
            _ => Host::Ip(socket.ip()),
        };
        Self { transport: Transport::Tcp, host, port: socket.port() }
    }
}

impl TryFrom<String> for Address {
    type Error = AddressError;

    fn try_from(text: String) -> Result<Self, AddressError> {
        text.parse()
    }
}

impl From<Address> for String {
    fn from(address: Address) -> Self {
        address.to_string()
    }
}

#[cfg(test)]
mod tests {
    use futures_lite::future::block_on;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn address(text: &str) -> Address {
        text.parse().unwrap()
    }

    #[test]
    fn good_addresses_print_as_typed() {
        for text in
            ["10.0.0.1:4420", "[::1]:1", "[fe80::1%eth0.7]:2", "nas-1.example.:65535", "rdma://nas:4420"]
        {
            assert_eq!(address(text).to_string(), text);
        }
    }

    #[test]
    fn bad_addresses_name_their_fault() {
        use AddressError::*;
        for (text, expected) in [
            ("4420", NoPort("4420".into())),
            ("nas:", NoPort("nas:".into())),
            ("[::1]", NoPort("[::1]".into())),
            (":4420", NoHost),
            ("::1:4420", BareIpv6("::1:4420".into())),
            ("nas:65536", BadPort("65536".into())),
            ("nas:+1", BadPort("+1".into())),
            ("http://nas:1", UnknownTransport("http".into())),
            ("127.0.0.256:1", BadHost("127.0.0.256".into())),
            ("127.1:1", BadHost("127.1".into())),
            ("a b;c:1", BadHost("a b;c".into())),
            ("-rf:1", BadHost("-rf".into())),
            ("[nas]:1", BadHost("[nas]".into())),
        ] {
            assert_eq!(text.parse::<Address>(), Err(expected));
        }
    }

    #[test]
    fn loopback_is_known_without_a_lookup() {
        for text in ["127.0.0.9:1", "[::1]:1", "[::ffff:127.0.0.1]:1", "LocalHost:1"] {
            assert!(address(text).is_loopback(), "{text}");
        }
        for text in ["0.0.0.0:1", "[::]:1", "localhost.example:1"] {
            assert!(!address(text).is_loopback(), "{text}");
        }
    }

    #[test]
    fn names_resolve_without_a_runtime() {
        assert_eq!(block_on(address("localhost:7").resolve()).unwrap()[0], "127.0.0.1:7".parse().unwrap());
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(1), failure_persistence: None, cases: 2000, ..ProptestConfig::default()
        })]

        #[test]
        fn whatever_parses_survives_printing(text in r"(rdma://)?\[?[a-cA0-2:.%é-]{0,6}\]?:[0-9]{0,5}") {
            if let Ok(parsed) = text.parse::<Address>() {
                prop_assert_eq!(address(&parsed.to_string()), parsed);
            }
        }
    }
}
