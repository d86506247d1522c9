//! Who has made a call.

use std::net::SocketAddr;

use hazel_core::random_bytes;
use tonic::{Request, Status};

use crate::Peer;

/// Who makes a call.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Caller {
    /// What it has proved.
    pub peer: Peer,
    /// Absent for a caller on the same machine that used no port.
    pub address: Option<SocketAddr>,
    /// Random for each connection, and so for each piece of evidence.
    pub connection: u64,
}

impl Caller {
    /// A caller on a new connection.
    pub fn new(peer: Peer, address: Option<SocketAddr>) -> Self {
        Self { peer, address, connection: u64::from_le_bytes(random_bytes()) }
    }
}

/// Who made a request.
pub fn caller<T>(request: &Request<T>) -> Result<&Caller, Status> {
    request.extensions().get().ok_or_else(|| Status::unauthenticated("the caller has no identity"))
}
