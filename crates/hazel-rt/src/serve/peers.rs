//! Asks the kernel about the socket of a client on this machine: whose it is, and whether it is still open.

use std::io;
use std::net::{IpAddr, SocketAddr, TcpStream};
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::Arc;

use nix::sys::socket::{self, AddressFamily, MsgFlags, SockFlag, SockProtocol, SockType};
use nix::unistd::Uid;
use parking_lot::Mutex;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, big_endian};

// From <linux/netlink.h>, <linux/sock_diag.h> and <linux/inet_diag.h>.
const NLMSG_ERROR: u16 = 2;
const NLM_F_REQUEST: u16 = 1;
const SOCK_DIAG_BY_FAMILY: u16 = 20;
const INET_DIAG_SHUTDOWN: u16 = 8;
const INET_DIAG_NOCOOKIE: [u32; 2] = [u32::MAX; 2];
const TCP_LISTEN: u8 = 10;
const BOTH_DIRECTIONS: u8 = 3;

/// Says whether a new connection comes from a user who is trusted for being on this machine. It must not block.
pub type UserCheck = Arc<dyn Fn(&TcpStream) -> bool + Send + Sync>;

/// One client's socket.
pub struct PeerSocket {
    diagnostics: Arc<Diagnostics>,
    question: Question,
    owner: Option<Uid>,
}

impl PeerSocket {
    /// Whether the client can still receive. In doubt, it cannot.
    pub fn is_open(&self) -> bool {
        let found = self.diagnostics.find(&self.question);
        matches!(found, Ok(Some(Found { owner: Some(_), is_shut_down: false, .. })))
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
struct Question {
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
    _counters: [u32; 3],
    /// Zero, as for root, once no process has the socket open.
    uid: u32,
    /// Zero once no process has the socket open.
    inode: u32,
}

struct Found {
    cookie: [u32; 2],
    owner: Option<Uid>,
    is_shut_down: bool,
}

impl Question {
    fn new(client: SocketAddr, server: SocketAddr) -> Self {
        let octets = |address: SocketAddr| match address.ip().to_canonical() {
            IpAddr::V4(ip) => zerocopy::transmute!([ip.octets(), [0; 4], [0; 4], [0; 4]]),
            IpAddr::V6(ip) => ip.octets(),
        };
        let family =
            if client.ip().to_canonical().is_ipv4() { AddressFamily::Inet } else { AddressFamily::Inet6 };
        let len = u32::try_from(size_of::<Self>()).expect("it is small");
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
pub struct Diagnostics(Mutex<OwnedFd>);

impl Diagnostics {
    /// Opens one.
    pub fn open() -> io::Result<Arc<Self>> {
        let (kind, flags) = (SockType::Datagram, SockFlag::SOCK_CLOEXEC | SockFlag::SOCK_NONBLOCK);
        let socket = socket::socket(AddressFamily::Netlink, kind, flags, SockProtocol::NetlinkSockDiag)?;
        Ok(Arc::new(Self(socket.into())))
    }

    /// The client's end of a TCP connection, if that is on this machine and the kernel has `tcp_diag`.
    pub fn peer(self: &Arc<Self>, client: SocketAddr, server: SocketAddr) -> Option<PeerSocket> {
        let mut question = Question::new(client, server);
        let Found { cookie, owner, .. } = self.find(&question).ok()??;
        // From now on, a later socket with the same addresses is not mistaken for this one.
        question.socket.cookie = cookie;
        Some(PeerSocket { diagnostics: self.clone(), question, owner })
    }

    /// Who has the other end of `stream` open. The kernel's own sockets belong to whoever had it make them.
    pub fn owner(self: &Arc<Self>, stream: &TcpStream) -> Option<Uid> {
        let owner = self.peer(stream.peer_addr().ok()?, stream.local_addr().ok()?)?.owner;
        // After a reset, the addresses could have been another connection's.
        stream.peer_addr().ok().and(owner)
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
    let owner = (answer.inode != 0).then_some(Uid::from_raw(answer.uid));
    Some(Found { cookie: answer.socket.cookie, owner, is_shut_down })
}

#[cfg(test)]
mod tests {
    use std::net::TcpListener;

    use super::*;

    #[test]
    fn a_socket_that_was_closed_does_not_pass_for_roots() {
        let (listener, diagnostics) =
            (TcpListener::bind("127.0.0.1:0").unwrap(), Diagnostics::open().unwrap());
        let client = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        let (stream, _) = listener.accept().unwrap();
        assert_eq!(diagnostics.owner(&stream), Some(Uid::effective()));
        drop(client);
        assert_eq!(diagnostics.owner(&stream), None);
    }
}
