//! gRPC over mutual TLS, for any generated service. Both halves need a tokio runtime.

mod dial;
mod serve;

use std::time::Duration;

pub(crate) use dial::DialError;
pub use dial::dial;
pub use serve::serve;

const ALPN_HTTP2: &[u8] = b"h2";
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
