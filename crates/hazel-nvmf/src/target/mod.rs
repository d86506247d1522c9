//! A target: subsystems of one namespace each, served to many hosts.
//!
//! An application plugs in at the block level ([`BlockService`]) or sees whole commands ([`Service`]).
//!
//! # Late writes
//!
//! A host that gives up on a connection sends its writes again elsewhere, so the first copies must not land
//! after that. Once a controller is reset or loses any connection, it starts no more I/O. Its host's other
//! controllers on that subsystem pause until the commands that had started have finished. A new controller also
//! waits until each older one of its host with I/O queues has either ended or shown that it lives, by sending an
//! admin command. A host's second connection therefore starts its I/O after the next keep-alive on the first.
//! A controller whose keep-alive timeout is over 15 s, or off, is not waited for until its loss is noticed.
//! While an older controller has been finishing its commands for seconds, a Connect is answered "busy" instead.
//!
//! That covers one target. For a namespace that [others serve too](Subsystem::share), the application must ask
//! [`ControllerHandle::is_given_up`] before a change takes effect.

mod access;
mod admin;
mod authentication;
mod block;
mod connect;
mod controller;
mod driver;
mod executor;
mod handler;
mod health;
mod identify;
mod job;
mod lease;
mod limits;
mod logs;
mod pacing;
mod port;
mod queue;
mod ration;
#[cfg(feature = "rdma")]
mod rdma;
mod registry;
mod sectors;
mod served;
mod subsystem;
mod tcp;

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::AtomicU16;
use std::sync::atomic::Ordering::SeqCst;

use hazel_rt::WorkerHandle;
use hazel_rt::serve::{Acceptor, UserCheck};

pub use self::access::{Access, HostRule, Others};
pub use self::block::{BlockQueue, BlockService, Listing, Presentation};
pub use self::controller::ControllerHandle;
pub use self::handler::{Handler, Reply, Service, Session};
pub use self::limits::Limits;
use self::port::Kind;
pub use self::port::Listener;
use self::registry::Registry;
pub use self::subsystem::{Namespace, Subsystem};
#[cfg(any(test, fuzzing))]
pub(crate) use self::tcp::fuzz;
use crate::Nqn;

/// The data bytes in each block, as an application sees it. Hosts may be [shown](Presentation) smaller ones.
pub const BLOCK_SIZE: usize = 4096;
/// The ID of each subsystem's only namespace.
pub const NAMESPACE_ID: u32 = 1;
/// 2 GiB.
const MAX_DEALLOCATE_BLOCKS: u32 = 1 << 19;

/// Why a target refused a change to its configuration.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum TargetError {
    /// The limits break the rule that is named.
    #[error("invalid limits: {0}")]
    InvalidLimits(&'static str),
    /// There is no thread to serve on.
    #[error("a target needs at least one worker")]
    NoWorkers,
    /// The namespace breaks the rule that is named.
    #[error("invalid namespace: {0}")]
    InvalidNamespace(&'static str),
    /// Another subsystem, or discovery, has the name.
    #[error("the subsystem name {0:?} is taken")]
    NameTaken(Nqn),
    /// The subsystem has a namespace already.
    #[error("subsystem {0:?} is being served already")]
    AlreadyServed(Nqn),
    /// The subsystem has no namespace yet, or has been removed.
    #[error("subsystem {0:?} is not being served")]
    NotServed(Nqn),
}

/// A target. Any thread may use it, with or without a runtime.
///
/// Dropping it starts a [shutdown](Self::shutdown) without waiting for it.
pub struct Target {
    registry: Arc<Registry>,
    acceptor: Arc<Acceptor>,
    next_port_id: AtomicU16,
    users: Option<UserCheck>,
}

type HostObserver = Box<dyn Fn(std::fmt::Arguments<'_>) + Send + Sync>;

impl Target {
    /// A target that spreads its connections over `workers`, and does not listen yet.
    pub fn new(limits: Limits, workers: &[WorkerHandle]) -> Result<Self, TargetError> {
        limits.check()?;
        let acceptor = Acceptor::new(workers, limits.connections).ok_or(TargetError::NoWorkers)?;
        Ok(Self { registry: Registry::new(limits), acceptor, next_port_id: 1.into(), users: None })
    }

    /// Treats a host on loopback that fails this check as one from elsewhere. It counts for later listeners.
    #[must_use]
    pub fn check_users(mut self, users: Option<UserCheck>) -> Self {
        self.users = users;
        self
    }

    /// Adds a subsystem, which hosts can discover but find busy until it is [served](Subsystem::serve).
    ///
    /// Add the known subsystems before listening: a host that reconnects to an unknown name gives up for good.
    pub fn add_subsystem(&self, nqn: Nqn, access: Access) -> Result<Subsystem, TargetError> {
        Subsystem::add(self.registry.clone(), nqn, access)
    }

    /// Has `observer` hear, in words, of each host that is not allowed or fails to authenticate. It must not block.
    /// Only the first one counts.
    pub fn observe_refused_hosts(&self, observer: impl Fn(std::fmt::Arguments<'_>) + Send + Sync + 'static) {
        self.registry.host_observer.get_or_init(|| Box::new(observer));
    }

    /// Serves discovery and all subsystems on `listener`, and returns its address. May be called repeatedly.
    pub fn listen(&self, listener: impl Into<Listener>) -> io::Result<SocketAddr> {
        let (listener, registry) = (listener.into(), self.registry.clone());
        let port = listener.port(self.next_port_id.fetch_add(1, SeqCst))?;
        self.registry.add_listener(port.listed());
        if port.is_exposed() {
            crate::tls::prepare();
        }
        match listener.0 {
            Kind::Tcp(listener) => {
                tcp::listener::listen(&self.acceptor, registry, listener, port, self.users.clone())?
            }
            #[cfg(feature = "rdma")]
            Kind::Rdma(listener) => rdma::listener::listen(&self.acceptor, registry, listener, port),
        }
        Ok(port.address)
    }

    /// Makes each host that uses TLS connect again, and so agree on new traffic keys.
    pub fn end_tls_controllers(&self) {
        self.registry.end_tls_controllers();
    }

    /// Stops accepting connections and commands, and waits until the commands that had started have finished,
    /// their replies are sent and every connection is closed. Keep-alives are answered meanwhile.
    ///
    /// This takes as long as the slowest handler. It is safe to stop waiting.
    pub async fn shutdown(&self) {
        self.registry.stop();
        self.acceptor.stop();
        self.acceptor.all_closed().await;
    }
}

impl Drop for Target {
    fn drop(&mut self) {
        self.registry.stop();
        self.acceptor.stop();
    }
}
