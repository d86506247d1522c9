//! What a server's connections share.

use std::fmt::{self, Display};
use std::net::SocketAddr;
use std::sync::atomic::AtomicU64;
use std::sync::{Arc, OnceLock};

use hazel_rt::RateLimit;
use hazel_rt::serve::{Acceptor, Diagnostics, Pool};
use parking_lot::{Mutex, RwLock};
use rustls::ServerConfig;

use crate::Limits;
use crate::handshake::Listing;
use crate::offered::Offered;

pub(crate) struct Shared<E> {
    pub(crate) limits: Limits,
    pub(crate) tls: Option<Mutex<Arc<ServerConfig>>>,
    pub(crate) exports: RwLock<Vec<Listing<Arc<Offered<E>>>>>,
    pub(crate) pool: Arc<Pool>,
    /// Only once it listens on TCP.
    pub(crate) diagnostics: OnceLock<Arc<Diagnostics>>,
    pub(crate) accepted: Arc<AtomicU64>,
    pub(crate) acceptor: Arc<Acceptor>,
    pub(crate) refusals: RateLimit,
}

impl<E> Shared<E> {
    pub(crate) fn warn(&self, peer: Peer, reason: impl Display) {
        self.refusals.warn(peer, reason);
    }
}

#[derive(Clone, Copy)]
pub(crate) enum Peer {
    Tcp(SocketAddr),
    Unix,
}

impl Display for Peer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Tcp(address) => address.fmt(f),
            Self::Unix => f.write_str("unix"),
        }
    }
}
