//! gRPC over mutual TLS, for any generated service. Both halves need a tokio runtime.

mod dial;
mod serve;

use std::time::Duration;

pub(crate) use dial::{DialError, Peer, channel};
pub(crate) use serve::{Listener, serve};

const ALPN_HTTP2: &[u8] = b"h2";
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);

/// A TCP or Unix connection.
type Stream = Box<dyn Duplex>;

trait Duplex: tokio::io::AsyncRead + tokio::io::AsyncWrite + Send + Unpin {}

impl<T: tokio::io::AsyncRead + tokio::io::AsyncWrite + Send + Unpin> Duplex for T {}
