//! The end that waits for connections.

use std::cell::{Cell, RefCell};
use std::io;
use std::marker::PhantomData;
use std::net::SocketAddr;
use std::sync::Arc;

use rdma_sys::*;

use crate::cm::{self, Id};
use crate::domain::Side;
use crate::{QueuePair, Shape, check, check_device};

const BACKLOG: i32 = 1024;
/// Asks the library for as many RDMA Reads at once as both devices allow.
pub(crate) const MOST_READS: u8 = u8::MAX;

/// A port that takes RDMA connections. It comes back by itself after its device does.
pub struct Listener {
    address: SocketAddr,
    id: RefCell<Option<Arc<Id>>>,
}

impl Listener {
    /// Starts to listen. It needs no runtime.
    pub fn bind(address: SocketAddr) -> io::Result<Self> {
        check_device()?;
        if address.ip().to_canonical().is_loopback() {
            // Linux takes it for a wildcard, which would open the port to the whole network.
            let message = "RDMA has no loopback address; give the address of an RDMA device";
            return Err(io::Error::new(io::ErrorKind::InvalidInput, message));
        }
        let id = listen(address)?;
        Ok(Self { address: id.addresses().0, id: RefCell::new(Some(id)) })
    }

    /// Its address, with the port that was chosen if none was given.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// Waits for a peer. After an error it may be called again. Dropping the future loses nothing.
    pub async fn next_request(&self) -> io::Result<Request> {
        let known = self.id.borrow().clone();
        let id = known.map_or_else(|| listen(self.address), Ok)?;
        self.id.replace(Some(id.clone()));
        let mut event = id.next_event().await?;
        match event.request.take() {
            Some(id) => Ok(Request { id, private_data: event.private_data, not_sync: PhantomData }),
            None => {
                self.id.take();
                Err(event.unexpected())
            }
        }
    }
}

fn listen(address: SocketAddr) -> io::Result<Arc<Id>> {
    let id = Id::new()?;
    id.bind(address)?;
    // SAFETY: the identifier is valid.
    check("listen", unsafe { rdma_listen(id.raw(), BACKLOG) })?;
    Ok(Arc::new(id))
}

/// A peer that wants to connect. It may move to another thread. Dropping it refuses the peer.
pub struct Request {
    id: Id,
    private_data: Vec<u8>,
    not_sync: PhantomData<Cell<()>>,
}

impl Request {
    /// The address that the peer dialled.
    pub fn local_address(&self) -> SocketAddr {
        self.id.addresses().0
    }

    /// The address that the peer says it has.
    pub fn peer_address(&self) -> SocketAddr {
        self.id.addresses().1
    }

    /// What the peer sent along, which the fabric may have padded with zeroes.
    pub fn private_data(&self) -> &[u8] {
        &self.private_data
    }

    /// Refuses the peer, and tells it why.
    pub fn reject(self, private_data: &[u8]) -> io::Result<()> {
        let parameters = cm::parameters(private_data)?;
        // SAFETY: the identifier is valid, and so is the data for that length.
        check("refuse an RDMA connection", unsafe {
            rdma_reject(self.id.raw(), parameters.private_data, parameters.private_data_len)
        })
    }

    /// Makes the connection. This end can read and write what the peer exposes.
    pub fn accept(self, shape: Shape, private_data: &[u8]) -> io::Result<QueuePair> {
        let id = Arc::new(self.id);
        let queue_pair = QueuePair::new(&id, Side::Listening, shape)?;
        let mut parameters = rdma_conn_param { initiator_depth: MOST_READS, ..cm::parameters(private_data)? };
        // SAFETY: the identifier has a queue pair, and the parameters are valid during the call.
        check("accept an RDMA connection", unsafe { rdma_accept(id.raw(), &raw mut parameters) })?;
        Ok(queue_pair)
    }
}
