//! A host: connects to a subsystem and submits commands, trusting nothing that comes back.
//!
//! A [`Controller`] owns the admin queue and sends keep-alives. Its [`Ticket`] lets any thread open an
//! [`IoQueue`]. All of them need a `hazel-rt` runtime. Nothing here reconnects.

mod authentication;
mod connect;
mod controller;
mod error;
mod info;
mod io_queue;
mod link;
#[cfg(feature = "rdma")]
mod rdma;
mod table;
mod tcp;

use std::time::Duration;

use uuid::Uuid;

pub use self::controller::Controller;
pub use self::error::Error;
pub use self::info::{ControllerInfo, DiscoveryEntry, NamespaceInfo};
pub use self::io_queue::{IoQueue, Ticket};
#[cfg(any(test, fuzzing))]
pub(crate) use self::tcp::fuzz;
use crate::{Credentials, Digests, Nqn, Payload, Psk, Status};

/// How to connect. Start from [`Options::new`] or [`Options::discovery`].
#[derive(Clone, Debug)]
pub struct Options {
    /// The subsystem to connect to.
    pub subsystem: Nqn,
    /// This host's name. Default: a random one.
    pub host_nqn: Nqn,
    /// This host's ID. Default: a random one.
    pub host_id: Uuid,
    /// The secrets for DH-HMAC-CHAP. With them, both ends prove themselves on every queue, and a controller that
    /// does not ask for that is refused. Default: none.
    pub credentials: Option<Credentials>,
    /// The key for TLS, over TCP. With it, both ends prove themselves, and `credentials` are not needed. Default: none.
    pub tls: Option<Psk>,
    /// The digests to ask for over TCP. A target that declines one is refused. Default: none.
    pub digests: Digests,
    /// Whether to expose data over RDMA through memory windows, if the device has them. Otherwise each command's
    /// data is registered by itself, which is far slower. Default: true.
    pub memory_windows: bool,
    /// How long either end waits for a sign of life from the other, at least 100 ms. Default: 15 s.
    pub keep_alive_timeout: Duration,
    /// How many I/O queues to ask for. The target may grant fewer. Default: 1.
    pub io_queues: u16,
    /// Outstanding commands on each I/O queue. The target may allow fewer. Default: 128.
    pub queue_depth: u16,
    /// The time for connecting the controller, and for opening each I/O queue. Default: 15 s.
    pub connect_timeout: Duration,
    /// A command that takes longer than this closes its I/O queue. Default: none.
    pub command_timeout: Option<Duration>,
}

impl Options {
    /// The defaults, for `subsystem`.
    pub fn new(subsystem: Nqn) -> Self {
        let host_id = Uuid::new_v4();
        Self {
            subsystem,
            host_nqn: Nqn::from_uuid(host_id),
            host_id,
            credentials: None,
            tls: None,
            digests: Digests::default(),
            memory_windows: true,
            keep_alive_timeout: Duration::from_secs(15),
            io_queues: 1,
            queue_depth: 128,
            connect_timeout: Duration::from_secs(15),
            command_timeout: None,
        }
    }

    /// The defaults, for a controller that can only [discover](Controller::discover).
    pub fn discovery() -> Self {
        Self::new(Nqn::discovery())
    }
}

/// The target's answer to a command.
#[derive(Debug)]
pub struct Completion {
    /// How it ended.
    pub status: Status,
    /// Dwords 0 and 1 of the completion.
    pub result: u64,
    /// All the data that was expected if the command succeeded, and otherwise none.
    pub payload: Payload,
}

impl Completion {
    /// Turns any status but success into [`Error::Failed`].
    pub fn into_success(self) -> Result<Self, Error> {
        if self.status.is_success() { Ok(self) } else { Err(Error::Failed(self.status)) }
    }
}
