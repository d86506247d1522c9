//! What can go wrong for a host.

use std::io;
use std::sync::Arc;

use crate::tcp::pdu::fatal;
use crate::{ProtocolError, Status};

/// Why a connection or a command failed.
///
/// After `Failed`, `DataDigest` and `InvalidRequest` the queue is still usable. Any other error from a command
/// means that its queue is closed, and that the command may or may not have been executed.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The target answered with an error.
    #[error("the command failed: {0}")]
    Failed(Status),
    /// The target answered Connect with an error. [`Status::is_retryable`] says whether to try again.
    #[error("the target refused to connect: {0}")]
    Refused(Status),
    /// One end did not prove itself to the other, for the reason that is named.
    #[error("authentication failed: {0}")]
    Authentication(&'static str),
    /// The target refused an RDMA connection, for the reason that is named.
    #[error("the target refused the connection: {0}")]
    Rejected(&'static str),
    /// The target answered a keep-alive with an error, which ends the controller.
    #[error("the target refused a keep-alive: {0}")]
    KeepAliveRefused(Status),
    /// The data of a reply was damaged on the way.
    #[error("the data of a reply failed its digest")]
    DataDigest,
    /// The command was not sent, because it breaks the rule that is named.
    #[error("invalid request: {0}")]
    InvalidRequest(&'static str),
    /// The socket or the RDMA device failed.
    #[error("{0}")]
    Io(Arc<io::Error>),
    /// The target closed the connection.
    #[error("the target closed the connection")]
    Disconnected,
    /// The target sent a termination request with this fatal error status.
    #[error("the target ended the connection: {}", fatal::name(*.0))]
    Terminated(u16),
    /// The target broke the protocol.
    #[error("the target sent {0}")]
    Protocol(#[from] ProtocolError),
    /// The target works in a way, which is named, that this host cannot use.
    #[error("unsupported target: {0}")]
    Unsupported(&'static str),
    /// Connecting, a command or a keep-alive took too long.
    #[error("the target did not answer in time")]
    TimedOut,
    /// This end closed the queue or its controller.
    #[error("the queue was closed")]
    Closed,
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        Self::Io(Arc::new(error))
    }
}

impl From<hazel_rt::Elapsed> for Error {
    fn from(_: hazel_rt::Elapsed) -> Self {
        Self::TimedOut
    }
}
