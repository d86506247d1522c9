//! Asks the kernel whether a client on this machine has closed its socket.
//!
//! Reading cannot tell in time: the end of a stream waits behind all that the client had sent before it.

use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::sync::Arc;

use hazel_rt::net::Stream;
use nix::errno::Errno;
use nix::sys::socket::{self, AddressFamily, MsgFlags, SockFlag, SockProtocol, SockType};
use parking_lot::Mutex;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, big_endian};

use crate::server::Peer;

// From <linux/netlink.h>, <linux/sock_diag.h> and <linux/inet_diag.h>.
const NLMSG_ERROR: u16 = 2;
const NLM_F_REQUEST: u16 = 1;
const SOCK_DIAG_BY_FAMILY: u16 = 20;
const INET_DIAG_SHUTDOWN: u16 = 8;
const INET_DIAG_NOCOOKIE: [u32; 2] = [u32::MAX; 2];
const TCP_LISTEN: u8 = 10;
const BOTH_DIRECTIONS: u8 = 3;

/// The way to one client's socket.
pub(crate) enum Witness {
    /// This end of the connection.
    Unix(Arc<dyn AsFd + Send + Sync>),
    Tcp(Arc<Diagnostics>, Question),
}

impl Witness {
    /// Returns `None` for a client that is elsewhere, or that the kernel will not talk about.
    pub(crate) fn of(stream: &Stream, peer: Peer, diagnostics: Option<&Arc<Diagnostics>>) -> Option<Self> {
        match peer {
            Peer::Unix => Some(Self::Unix(stream.descriptor())),
            Peer::Tcp(client) if client.ip().to_canonical().is_loopback() => {
                let (diagnostics, mut question) =
                    (diagnostics?, Question::new(client, stream.local_addr().ok()?));
                // From now on, a later socket with the same addresses is not mistaken for this one.
                question.socket.cookie = diagnostics.find(&question).ok()??.cookie;
                Some(Self::Tcp(diagnostics.clone(), question))
            }
            Peer::Tcp(_) => None,
        }
    }

    /// A client that has only finished sending may still wait for its replies, and so has not closed.
    pub(crate) fn has_closed(&self) -> bool {
        match self {
            Self::Unix(socket) => {
                let flags = MsgFlags::MSG_DONTWAIT | MsgFlags::MSG_NOSIGNAL;
                socket::send(socket.as_fd().as_raw_fd(), &[], flags) == Err(Errno::EPIPE)
            }
            // In doubt the connection ends, which loses nothing that was acknowledged.
            Self::Tcp(diagnostics, question) => {
                !matches!(diagnostics.find(question), Ok(Some(Found { is_open: true, .. })))
            }
        }
    }
}

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
struct Header {
    len: u32,
    kind: u16,
    flags: u16,
    sequence: u32,
    sender: u32,
}

/// `struct inet_diag_sockid`.
#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
struct SocketId {
    ports: [big_endian::U16; 2],
    addresses: [[u8; 16]; 2],
    interface: u32,
    cookie: [u32; 2],
}

/// A header and a `struct inet_diag_req_v2`.
#[derive(IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct Question {
    header: Header,
    family: u8,
    protocol: u8,
    extensions: [u8; 2],
    states: u32,
    socket: SocketId,
}

/// `struct inet_diag_msg`. Attributes follow it.
#[derive(FromBytes, Immutable, KnownLayout)]
#[repr(C)]
struct Answer {
    _family: u8,
    state: u8,
    _timer: [u8; 2],
    socket: SocketId,
    _counters: [u32; 4],
    /// Zero once no process has the socket open.
    inode: u32,
}

struct Found {
    cookie: [u32; 2],
    is_open: bool,
}

impl Question {
    fn new(client: SocketAddr, server: SocketAddr) -> Self {
        let octets = |address: SocketAddr| match address.ip().to_canonical() {
            IpAddr::V4(ip) => zerocopy::transmute!([ip.octets(), [0; 4], [0; 4], [0; 4]]),
            IpAddr::V6(ip) => ip.octets(),
        };
        let family =
            if client.ip().to_canonical().is_ipv4() { AddressFamily::Inet } else { AddressFamily::Inet6 };
        let len = crate::wire::wire_len(size_of::<Self>()).get();
        Self {
            header: Header { len, kind: SOCK_DIAG_BY_FAMILY, flags: NLM_F_REQUEST, sequence: 0, sender: 0 },
            family: family as u8,
            protocol: SockProtocol::Tcp as u8,
            extensions: [0; 2],
            states: u32::MAX,
            socket: SocketId {
                ports: [client.port().into(), server.port().into()],
                addresses: [octets(client), octets(server)],
                interface: 0,
                cookie: INET_DIAG_NOCOOKIE,
            },
        }
    }
}

/// A socket for `sock_diag(7)`. It needs no privilege, and the kernel has answered by the time that a send returns.
pub(crate) struct Diagnostics(Mutex<OwnedFd>);

impl Diagnostics {
    pub(crate) fn open() -> nix::Result<Arc<Self>> {
        let (kind, flags) = (SockType::Datagram, SockFlag::SOCK_CLOEXEC | SockFlag::SOCK_NONBLOCK);
        let socket = socket::socket(AddressFamily::Netlink, kind, flags, SockProtocol::NetlinkSockDiag)?;
        Ok(Arc::new(Self(socket.into())))
    }

    fn find(&self, question: &Question) -> nix::Result<Option<Found>> {
        let (socket, mut bytes) = (self.0.lock(), [0; 512]);
        socket::send(socket.as_raw_fd(), question.as_bytes(), MsgFlags::empty())?;
        let len = socket::recv(socket.as_raw_fd(), &mut bytes, MsgFlags::empty())?;
        Ok(parse(&bytes[..len]))
    }
}

fn parse(bytes: &[u8]) -> Option<Found> {
    let (_, rest) = Header::read_from_prefix(bytes).ok().filter(|(header, _)| header.kind != NLMSG_ERROR)?;
    // Where no connection has the addresses, the kernel answers with a listener that has the first.
    let (answer, mut attributes) =
        Answer::read_from_prefix(rest).ok().filter(|(it, _)| it.state != TCP_LISTEN)?;
    let mut is_shut_down = false;
    while let Ok(([len, kind], value)) = <[u16; 2]>::read_from_prefix(attributes) {
        is_shut_down |= kind == INET_DIAG_SHUTDOWN && value.first() == Some(&BOTH_DIRECTIONS);
        attributes = attributes.get(usize::from(len).max(4).next_multiple_of(4)..).unwrap_or_default();
    }
    Some(Found { cookie: answer.socket.cookie, is_open: answer.inode != 0 && !is_shut_down })
}

#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::net::{Shutdown, TcpListener, TcpStream};
    use std::os::unix::net::UnixStream;

    use super::*;

    fn clog(client: &mut impl Write) {
        while client.write(&[0; 1 << 16]).is_ok() {}
    }

    #[test]
    fn a_tcp_client_is_seen_to_close_behind_a_backlog() {
        for (address, shuts_down) in [("127.0.0.1:0", false), ("127.0.0.2:0", true)] {
            let listener = TcpListener::bind(address).unwrap();
            let mut client = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
            let (stream, peer) = listener.accept().unwrap();
            let stream = Stream::from_tcp(stream).unwrap();
            let witness = Witness::of(&stream, Peer::Tcp(peer), Some(&Diagnostics::open().unwrap())).unwrap();
            client.set_nonblocking(true).unwrap();
            clog(&mut client);
            client.shutdown(Shutdown::Write).unwrap();
            assert!(!witness.has_closed());
            if shuts_down {
                client.shutdown(Shutdown::Both).unwrap()
            } else {
                drop(client)
            }
            assert!(witness.has_closed());
        }
    }

    #[test]
    fn so_is_a_client_of_a_unix_socket() {
        let (mut client, stream) = UnixStream::pair().unwrap();
        let witness = Witness::of(&Stream::from_unix(stream).unwrap(), Peer::Unix, None).unwrap();
        client.set_nonblocking(true).unwrap();
        clog(&mut client);
        client.shutdown(Shutdown::Write).unwrap();
        assert!(!witness.has_closed());
        drop(client);
        assert!(witness.has_closed());
    }
}
