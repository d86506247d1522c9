//! gRPC over mutual TLS with attestation, for any generated service. Both halves need a tokio runtime.

mod attest;
mod channel;
mod dial;
mod dial_error;
mod failover;
mod progress;
mod serve;

use std::time::Duration;

pub use channel::Channel;
pub(crate) use dial::{DialTarget, dial_attested};
pub use failover::StartError;
pub(crate) use failover::{Failover, is_unreachable};
pub(crate) use progress::Progress;
pub use progress::{Stalled, while_progressing};
pub(crate) use serve::{Listener, serve};

pub(crate) use self::dial_error::DialError;

/// For a client that has no evidence and asks for none, such as any stock gRPC client.
pub(crate) const ALPN_HTTP2: &[u8] = b"h2";
/// HTTP/2 after an exchange of evidence.
const ALPN_ATTESTED: &[u8] = b"hazel-attested/1";
/// How long the other end of a handshake may be silent.
const HANDSHAKE_TIME_LIMIT: Duration = Duration::from_secs(10);
/// A client makes a new connection after this long, and so attests anew. A server waits twice as long for that.
const CONNECTION_LIFE: Duration = Duration::from_secs(300);

/// Each frame costs a system call, and this is as much as the TLS library takes in one.
const MAX_FRAME_BYTES: u32 = 64 << 10;

/// A connection of any kind.
pub(crate) type Stream = Box<dyn Duplex>;

pub(crate) trait Duplex: tokio::io::AsyncRead + tokio::io::AsyncWrite + Send + Unpin {}

impl<T: tokio::io::AsyncRead + tokio::io::AsyncWrite + Send + Unpin> Duplex for T {}
