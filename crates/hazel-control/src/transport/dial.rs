//! Making one connection.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use hazel_service::Address;
use rustls::ClientConfig;
use tokio::net::TcpStream;
use tokio::time::timeout;
use tokio_rustls::TlsConnector;

use super::dial_error::DialError;
use super::{ALPN_ATTESTED, HANDSHAKE_TIME_LIMIT, Progress, Stream, attest};
use crate::{Identity, Peer, Role};

/// For each of a name's addresses, so that a silent one leaves time for the next.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);

#[derive(Clone)]
pub(crate) enum DialTarget {
    /// Each connection looks the name up afresh.
    Tcp(Address),
    Unix(std::os::unix::net::SocketAddr),
}

impl DialTarget {
    pub(crate) async fn connect(&self) -> Result<Stream, DialError> {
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

pub(crate) async fn dial_attested(
    place: DialTarget,
    identity: Identity,
    expected: Role,
    progress: Progress,
) -> Result<(Stream, Peer), DialError> {
    let mut tls = ClientConfig::clone(&identity.client_config(expected));
    tls.alpn_protocols = vec![ALPN_ATTESTED.to_vec()];
    let stream = progress.watch(place.connect().await?);
    let handshake = async {
        let mut stream = TlsConnector::from(Arc::new(tls)).connect(expected.server_name(), stream).await?;
        let peer = attest::as_client(&mut stream, &identity).await?;
        Ok((Box::new(stream) as Stream, peer))
    };
    progress.while_heard(HANDSHAKE_TIME_LIMIT, handshake).await.map_err(io::Error::from)?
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
