//! The client's half: a channel that connects when it is used, and again after every loss.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use hazel_service::{Address, ResolveError};
use hyper::Uri;
use hyper_util::rt::TokioIo;
use rustls::ClientConfig;
use tokio::io::AsyncBufReadExt;
use tokio::net::TcpStream;
use tokio::time::timeout;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;
use tonic::codegen::{BoxFuture, Service};
use tonic::transport::{Channel, Endpoint};

use super::{ALPN_HTTP2, HANDSHAKE_TIMEOUT, Stream};
use crate::{Identity, Role};

/// For each of a name's addresses, so that a silent one leaves time for the next.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);
/// While a call is open, this much silence earns a ping, and as much again ends the connection.
const SILENCE: Duration = Duration::from_secs(4);

#[derive(Debug, thiserror::Error)]
pub(crate) enum DialError {
    #[error(transparent)]
    Resolve(#[from] ResolveError),
    #[error(transparent)]
    Connect(io::Error),
    #[error("the TLS handshake failed")]
    Handshake(#[source] io::Error),
    #[error("its certificate is not this deployment's {0} certificate")]
    Untrusted(Role, #[source] io::Error),
    #[error("it does not accept this program's certificate")]
    Rejected(#[source] io::Error),
}

#[derive(Clone)]
pub(crate) enum Peer {
    /// Each connection looks the name up afresh.
    Tcp(Address),
    Unix(std::os::unix::net::SocketAddr),
}

impl Peer {
    async fn connect(&self) -> Result<Stream, DialError> {
        let mut outcome: io::Result<Stream> = Err(io::ErrorKind::AddrNotAvailable.into());
        match self {
            Self::Unix(address) => outcome = connect_unix(address),
            Self::Tcp(address) => {
                for candidate in address.resolve().await? {
                    outcome = connect_tcp(candidate).await;
                    if outcome.is_ok() {
                        break;
                    }
                }
            }
        }
        outcome.map_err(DialError::Connect)
    }
}

pub(crate) fn channel(peer: Peer, identity: &Identity, expected: Role) -> Channel {
    let mut tls = ClientConfig::clone(&identity.client_config(expected));
    tls.alpn_protocols = vec![ALPN_HTTP2.to_vec()];
    let connector = Connector { peer, expected, tls: Arc::new(tls).into() };
    // The URI only fills HTTP's headers: the connector decides where to go, and adds TLS.
    Endpoint::from_static("http://hazel.invalid")
        .http2_keep_alive_interval(SILENCE)
        .keep_alive_timeout(SILENCE)
        .connect_with_connector_lazy(connector)
}

#[derive(Clone)]
struct Connector {
    peer: Peer,
    expected: Role,
    tls: TlsConnector,
}

impl Connector {
    async fn connect(self) -> Result<TokioIo<TlsStream<Stream>>, DialError> {
        let handshake = self.handshake(self.peer.connect().await?);
        let outcome = timeout(HANDSHAKE_TIMEOUT, handshake).await.unwrap_or_else(|late| Err(late.into()));
        outcome.map(TokioIo::new).map_err(|error| self.explain(error))
    }

    async fn handshake(&self, stream: Stream) -> io::Result<TlsStream<Stream>> {
        let mut stream = self.tls.connect(self.expected.server_name(), stream).await?;
        // In TLS 1.3 the client finishes before the server has judged it. The verdict is an alert or
        // the server's HTTP/2 settings, and waiting for it here tells a refusal from a lost connection.
        stream.fill_buf().await?;
        Ok(stream)
    }

    fn explain(&self, error: io::Error) -> DialError {
        match error.get_ref().and_then(|inner| inner.downcast_ref()) {
            Some(rustls::Error::InvalidCertificate(_)) => DialError::Untrusted(self.expected, error),
            Some(rustls::Error::AlertReceived(_)) => DialError::Rejected(error),
            _ => DialError::Handshake(error),
        }
    }
}

async fn connect_tcp(address: SocketAddr) -> io::Result<Stream> {
    let tcp = timeout(CONNECT_TIMEOUT, TcpStream::connect(address)).await??;
    tcp.set_nodelay(true)?;
    Ok(Box::new(tcp))
}

fn connect_unix(address: &std::os::unix::net::SocketAddr) -> io::Result<Stream> {
    let stream = std::os::unix::net::UnixStream::connect_addr(address)?;
    stream.set_nonblocking(true)?;
    Ok(Box::new(tokio::net::UnixStream::from_std(stream)?))
}

impl Service<Uri> for Connector {
    type Response = TokioIo<TlsStream<Stream>>;
    type Error = DialError;
    type Future = BoxFuture<Self::Response, DialError>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), DialError>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, _: Uri) -> Self::Future {
        Box::pin(self.clone().connect())
    }
}
