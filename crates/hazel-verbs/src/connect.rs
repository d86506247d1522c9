//! The end that dials.

use std::io;
use std::net::SocketAddr;
use std::ptr;
use std::sync::Arc;

use rdma_sys::rdma_cm_event_type::*;
use rdma_sys::{rdma_conn_param, rdma_connect, rdma_resolve_addr, rdma_resolve_route};
use socket2::SockAddr;

use crate::cm::{self, Id};
use crate::domain::Side;
use crate::listener::MOST_READS;
use crate::{QueuePair, Shape, check, check_device};

const RESOLVE_MS: i32 = 5000;
/// The reason that the fabric gives when the listener itself refuses.
const CONSUMER_REJECT: i32 = 28;

/// Why there is no connection.
#[derive(Debug)]
pub enum ConnectError {
    /// The listener refused, with this private data.
    Rejected(Vec<u8>),
    /// The listener was not reached.
    Io(io::Error),
}

impl From<io::Error> for ConnectError {
    fn from(error: io::Error) -> Self {
        Self::Io(error)
    }
}

/// Connects to a listener, and returns its private data too. The peer can read and write what this end exposes.
pub async fn connect(
    address: SocketAddr,
    shape: Shape,
    private_data: &[u8],
) -> Result<(QueuePair, Vec<u8>), ConnectError> {
    let id = Arc::new(Id::new().or_else(|error| check_device().and(Err(error)))?);
    let address = SockAddr::from(address);
    // SAFETY: the identifier is valid, and the address is only read.
    check("find an RDMA route", unsafe {
        rdma_resolve_addr(id.raw(), ptr::null_mut(), address.as_ptr().cast_mut().cast(), RESOLVE_MS)
    })?;
    expect(&id, RDMA_CM_EVENT_ADDR_RESOLVED).await?;
    // SAFETY: the identifier is valid.
    check("find an RDMA route", unsafe { rdma_resolve_route(id.raw(), RESOLVE_MS) })?;
    expect(&id, RDMA_CM_EVENT_ROUTE_RESOLVED).await?;

    let queue_pair = QueuePair::new(&id, Side::Dialling, shape)?;
    let mut parameters = rdma_conn_param { responder_resources: MOST_READS, ..cm::parameters(private_data)? };
    // SAFETY: the identifier has a queue pair, and the parameters are valid during the call.
    check("connect", unsafe { rdma_connect(id.raw(), &raw mut parameters) })?;
    Ok((queue_pair, expect(&id, RDMA_CM_EVENT_ESTABLISHED).await?))
}

async fn expect(id: &Arc<Id>, kind: Type) -> Result<Vec<u8>, ConnectError> {
    let event = id.next_event().await?;
    match (event.kind, event.status) {
        _ if event.kind == kind => Ok(event.private_data),
        (RDMA_CM_EVENT_REJECTED, CONSUMER_REJECT) => Err(ConnectError::Rejected(event.private_data)),
        (RDMA_CM_EVENT_REJECTED, reason) => {
            let message = format!("connection refused (RDMA reason {reason})");
            Err(io::Error::new(io::ErrorKind::ConnectionRefused, message).into())
        }
        _ => Err(event.unexpected().into()),
    }
}
