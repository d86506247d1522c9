//! Accepts connections and deals them out to the workers.

use std::io;
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicU16, AtomicUsize};
use std::time::Duration;

use futures_lite::FutureExt;
use hazel_rt::net::Stream;
use hazel_rt::{WorkerHandle, now, sleep};
use nix::sys::socket::{self, MsgFlags};
use tokio::sync::Notify;

use super::driver;
use crate::spec::fabrics::DiscoveryRecord;
use crate::target::logs::Port;
use crate::target::registry::Registry;
use crate::tcp::encode::Encoder;
use crate::tcp::pdu::{Pdu, fatal};

/// An error such as running out of descriptors lasts a while.
const ACCEPT_BACKOFF: Duration = Duration::from_millis(100);

pub(in crate::target) struct Listeners {
    registry: Arc<Registry>,
    workers: Vec<WorkerHandle>,
    next_worker: AtomicUsize,
    next_port_id: AtomicU16,
    listeners: Arc<Census>,
    connections: Arc<Census>,
}

/// Counts the sockets of one kind.
#[derive(Default)]
struct Census {
    open: AtomicUsize,
    emptied: Notify,
}

struct Counted(Arc<Census>);

impl Census {
    fn enter(self: &Arc<Self>, limit: usize) -> Option<Counted> {
        self.open.fetch_update(SeqCst, SeqCst, |open| (open < limit).then(|| open + 1)).ok()?;
        Some(Counted(self.clone()))
    }

    async fn empty(&self) {
        loop {
            let emptied = self.emptied.notified();
            if self.open.load(SeqCst) == 0 {
                return;
            }
            emptied.await;
        }
    }
}

impl Drop for Counted {
    fn drop(&mut self) {
        if self.0.open.fetch_sub(1, SeqCst) == 1 {
            self.0.emptied.notify_waiters();
        }
    }
}

impl Listeners {
    pub(in crate::target) fn new(registry: Arc<Registry>, workers: Vec<WorkerHandle>) -> Arc<Self> {
        Arc::new(Self {
            registry,
            workers,
            next_worker: 0.into(),
            next_port_id: 1.into(),
            listeners: Arc::default(),
            connections: Arc::default(),
        })
    }

    pub(in crate::target) fn add(self: &Arc<Self>, listener: TcpListener) -> io::Result<SocketAddr> {
        let address = listener.local_addr()?;
        let listener = hazel_rt::net::TcpListener::from_std(listener)?;
        let (this, counted) = (self.clone(), self.listeners.enter(usize::MAX));
        let port_id = self.next_port_id.fetch_add(1, SeqCst);
        self.workers[0].spawn(move || async move {
            let stopped = this.registry.stopped.notified();
            if !this.registry.is_stopping() {
                stopped.or(this.accept(listener, address, port_id)).await;
            }
            drop(counted);
        });
        Ok(address)
    }

    pub(in crate::target) async fn all_closed(&self) {
        self.listeners.empty().await;
        self.connections.empty().await;
    }

    async fn accept(&self, listener: hazel_rt::net::TcpListener, address: SocketAddr, port_id: u16) {
        loop {
            match listener.accept().await {
                Ok(stream) => {
                    if let Err(error) = self.deal(stream, address, port_id) {
                        tracing::debug!(%address, %error, "lost a connection while accepting it");
                    }
                }
                Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => {}
                Err(error) => {
                    if self.registry.refusals.permit(now()).is_some() {
                        tracing::warn!(%address, %error, "cannot accept a connection");
                    }
                    sleep(ACCEPT_BACKOFF).await;
                }
            }
        }
    }

    fn deal(&self, stream: TcpStream, listener: SocketAddr, port_id: u16) -> io::Result<()> {
        let peer = stream.peer_addr()?;
        let limit = self.registry.limits.connections;
        let Some(counted) = self.connections.enter(limit) else {
            self.registry.refusals.log(
                now(),
                peer,
                format_args!("refused a connection: {limit} are open already"),
            );
            let mut refusal = Vec::new();
            Encoder::INITIAL.put(&mut refusal, &Pdu::TargetTerminate(fatal::LIMIT_EXCEEDED.into()));
            socket::send(stream.as_raw_fd(), &refusal, MsgFlags::MSG_DONTWAIT | MsgFlags::MSG_NOSIGNAL)?;
            return Ok(());
        };
        // The connection's own address, since the listener's may be a wildcard.
        let port = Port {
            transport: DiscoveryRecord::TCP,
            id: port_id,
            address: stream.local_addr()?,
            is_loopback: listener.ip().to_canonical().is_loopback(),
        };
        let registry = self.registry.clone();
        let worker = &self.workers[self.next_worker.fetch_add(1, SeqCst) % self.workers.len()];
        worker.spawn(move || async move {
            if let Ok(stream) = Stream::from_tcp(stream) {
                driver::serve(registry, stream, port, peer).await;
            }
            drop(counted);
        });
        Ok(())
    }
}
