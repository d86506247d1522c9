//! Asks the kernel whether a client on this machine has closed its socket.
//!
//! Reading cannot tell in time: the end of a stream waits behind all that the client had sent before it.

use std::os::fd::{AsFd, AsRawFd};
use std::sync::Arc;

use hazel_rt::net::Stream;
use hazel_rt::serve::{Diagnostics, PeerSocket};
use nix::errno::Errno;
use nix::sys::socket::{self, MsgFlags};

use crate::shared::Peer;

/// The way to one client's socket.
pub(crate) enum Witness {
    /// This end of the connection.
    Unix(Arc<dyn AsFd + Send + Sync>),
    Tcp(PeerSocket),
}

impl Witness {
    /// Returns `None` for a client that is elsewhere, or that the kernel will not talk about.
    pub(crate) fn of(stream: &Stream, peer: Peer, diagnostics: Option<&Arc<Diagnostics>>) -> Option<Self> {
        match peer {
            Peer::Unix => Some(Self::Unix(stream.descriptor())),
            Peer::Tcp(client) if client.ip().to_canonical().is_loopback() => {
                diagnostics?.peer(client, stream.local_addr().ok()?).map(Self::Tcp)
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
            Self::Tcp(socket) => !socket.is_open(),
        }
    }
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
