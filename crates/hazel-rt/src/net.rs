//! TCP and Unix stream sockets.

use nix::sys::socket::{self, MsgFlags};
use std::cell::Cell;
use std::io::{self, IoSliceMut};
use std::net::{Shutdown, SocketAddr};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::os::unix::net as unix;
use std::sync::Arc;
use std::time::Duration;

use hazel_buf::Buf;
use socket2::{Domain, SockAddr, Socket, Type};

pub use crate::SendBatch;
use crate::relay;
use crate::ring::ops;

/// Some kernels answer a non-blocking socket with `EAGAIN` instead of letting the ring wait for it.
fn adopt(socket: impl Into<Socket>) -> io::Result<Arc<Socket>> {
    let socket = socket.into();
    socket.set_nonblocking(false)?;
    Ok(Arc::new(socket))
}

fn is_passing(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::WouldBlock | io::ErrorKind::Interrupted)
}

/// The length of a receive that does not wait.
fn arrived_len(result: io::Result<usize>) -> io::Result<usize> {
    result.or_else(|error| if is_passing(&error) { Ok(0) } else { Err(error) })
}

fn ip_address(address: &SockAddr) -> io::Result<SocketAddr> {
    address
        .as_socket()
        .ok_or_else(|| io::Error::new(io::ErrorKind::Unsupported, "a Unix socket has no IP address"))
}

/// Accepts TCP connections.
#[derive(Debug)]
pub struct TcpListener(Arc<Socket>);

impl TcpListener {
    /// Takes over a listening socket.
    pub fn from_std(listener: std::net::TcpListener) -> io::Result<Self> {
        adopt(listener).map(Self)
    }

    /// Waits for a connection, which any thread can turn into a [`Stream`].
    /// Dropping the future closes a connection that it had accepted but not yet returned.
    pub async fn accept(&self) -> io::Result<std::net::TcpStream> {
        ops::accept(&self.0).await.map(Into::into)
    }
}

/// Accepts Unix stream connections.
#[derive(Debug)]
pub struct UnixListener(Arc<Socket>);

impl UnixListener {
    /// Takes over a listening socket.
    pub fn from_std(listener: unix::UnixListener) -> io::Result<Self> {
        adopt(listener).map(Self)
    }

    /// As [`TcpListener::accept`].
    pub async fn accept(&self) -> io::Result<unix::UnixStream> {
        ops::accept(&self.0).await.map(Into::into)
    }
}

/// A TCP or Unix connection. One task may receive while another sends.
#[derive(Debug)]
pub struct Stream {
    socket: Arc<Socket>,
    stall_timeout: Cell<Option<Duration>>,
    is_relayed: Cell<bool>,
}

impl Stream {
    fn new(socket: impl Into<Socket>) -> io::Result<Self> {
        Ok(Self { socket: adopt(socket)?, stall_timeout: Cell::new(None), is_relayed: Cell::new(false) })
    }

    /// Takes over a TCP connection and sets `TCP_NODELAY`.
    pub fn from_tcp(stream: std::net::TcpStream) -> io::Result<Self> {
        stream.set_nodelay(true)?;
        Self::new(stream)
    }

    /// Takes over a Unix connection.
    pub fn from_unix(stream: unix::UnixStream) -> io::Result<Self> {
        Self::new(stream)
    }

    /// Opens a TCP connection with `TCP_NODELAY` set.
    pub async fn connect(address: SocketAddr) -> io::Result<Self> {
        let stream = Self::from_tcp(Socket::new(Domain::for_address(address), Type::STREAM, None)?.into())?;
        ops::connect(&stream.socket, address.into()).await?;
        Ok(stream)
    }

    /// This end's address. Fails for a Unix connection.
    pub fn local_addr(&self) -> io::Result<SocketAddr> {
        ip_address(&self.socket.local_addr()?)
    }

    /// The other end's address. Fails for a Unix connection.
    pub fn peer_addr(&self) -> io::Result<SocketAddr> {
        ip_address(&self.socket.peer_addr()?)
    }

    /// Ends both directions: a waiting receive sees the end of the stream, and a waiting send fails.
    pub fn shutdown(&self) {
        // This fails only if the connection has ended already.
        let _ = self.socket.shutdown(Shutdown::Both);
    }

    /// The socket, for questions about it from any thread. It stays open for as long as this is kept.
    pub fn descriptor(&self) -> Arc<dyn AsFd + Send + Sync> {
        self.socket.clone()
    }

    /// Makes [`send_all`](Self::send_all) fail with [`io::ErrorKind::TimedOut`] once the socket has taken no
    /// byte for `limit`. Without this, it waits for ever.
    pub fn set_stall_timeout(&self, limit: Duration) {
        self.stall_timeout.set(Some(limit));
    }

    /// Prepares for a peer that may be this kernel's own NVMe/TCP host, whose writes crash Linux before 6.5 if they
    /// are received in the usual way. A container's address looks like any other, so this is for all such peers.
    pub fn expect_kernel_host(&self) -> io::Result<()> {
        if *relay::IS_NEEDED { self.relay() } else { Ok(()) }
    }

    fn relay(&self) -> io::Result<()> {
        // `splice` has no flag that keeps it from waiting for a socket.
        self.socket.set_nonblocking(true)?;
        relay::prepare().map(|()| self.is_relayed.set(true))
    }

    /// Waits, holding no buffer, until [`recv`](Self::recv) has bytes, an error or the end to report.
    /// Dropping the future loses nothing.
    pub async fn readable(&self) -> io::Result<()> {
        ops::readable(&self.socket).await
    }

    /// Receives into `buf[at..]` and returns the number of bytes, which is 0 only at the end of the stream.
    /// Dropping the future may lose bytes that had already arrived.
    pub async fn recv(&self, mut buf: Buf, at: usize) -> (io::Result<usize>, Buf) {
        if at >= buf.len() {
            return (Err(io::Error::new(io::ErrorKind::InvalidInput, "no room to receive into")), buf);
        }
        if !self.is_relayed.get() {
            return ops::recv(&self.socket, buf, at).await;
        }
        loop {
            match self.readable().await.and_then(|()| relay::receive(&self.socket, &mut buf[at..])) {
                Err(error) if is_passing(&error) => {}
                result => return (result, buf),
            }
        }
    }

    /// Receives what has arrived already, which may be nothing.
    pub(crate) fn recv_now(&self, into: &mut [u8]) -> io::Result<usize> {
        arrived_len(match self.is_relayed.get() {
            true => relay::receive(&self.socket, into),
            false => socket::recv(self.socket.as_raw_fd(), into, MsgFlags::MSG_DONTWAIT).map_err(Into::into),
        })
    }

    /// The same into several buffers. This goes past the relay, so it is not for a stream that [has one](Self::is_relayed).
    pub(crate) fn recv_vectored_now(&self, into: &mut [IoSliceMut<'_>]) -> io::Result<usize> {
        let message = socket::recvmsg::<()>(self.socket.as_raw_fd(), into, None, MsgFlags::MSG_DONTWAIT);
        arrived_len(message.map(|message| message.bytes).map_err(Into::into))
    }

    pub(crate) fn is_relayed(&self) -> bool {
        self.is_relayed.get()
    }

    /// Sends all of `batch` and returns it empty, with its capacity, even on failure.
    ///
    /// After a failure, or if the future is dropped, only a part may have been sent. Calls that overlap may
    /// interleave their bytes.
    pub async fn send_all(&self, mut batch: SendBatch) -> (io::Result<()>, SendBatch) {
        while !batch.is_empty() {
            let result;
            (result, batch) = ops::send(&self.socket, batch, self.stall_timeout.get()).await;
            let error = match result {
                Ok(0) => io::ErrorKind::WriteZero.into(),
                Ok(sent) => {
                    batch.advance(sent);
                    continue;
                }
                Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
                // Only where the socket was made non-blocking for the relay.
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                    Box::pin(crate::sleep(Duration::from_millis(1))).await;
                    continue;
                }
                Err(error) => error,
            };
            batch.advance(batch.len());
            return (Err(error), batch);
        }
        (Ok(()), batch)
    }
}

/// For socket options.
impl AsFd for Stream {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

#[cfg(test)]
mod tests {
    use futures_lite::future::zip;

    use super::*;
    use crate::{block_on, serve};

    #[test]
    fn relayed_connections_of_one_thread_each_get_their_own_bytes_and_can_send_more_than_fits() {
        let carry = async |byte: u8| {
            let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
            let client = Stream::connect(listener.local_addr().unwrap()).await.unwrap();
            let server = Stream::from_tcp(listener.accept().unwrap().0).unwrap();
            [&client, &server].into_iter().for_each(|stream| stream.relay().unwrap());
            let (sent, mut received) = (Vec::from_iter(0..byte).repeat(50_000), Vec::new());
            let sending = async {
                let mut batch = SendBatch::new();
                batch.push_bytes(&sent);
                client.send_all(batch).await.0.unwrap();
                serve::finish_sending(&client);
            };
            let receiving =
                serve::receive(&server, || Some(()), |_| (), async |bytes| received.extend_from_slice(bytes));
            zip(sending, receiving).await.1.unwrap();
            assert!(received == sent);
        };
        block_on(zip(carry(251), carry(241))).unwrap();
    }
}
