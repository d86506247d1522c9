//! The exports and listeners of a server.

use std::io;
use std::net::TcpListener;
use std::os::unix::net::UnixListener;
use std::sync::atomic::Ordering;
use std::sync::{Arc, OnceLock};

use hazel_rt::net::{self, Stream};
use hazel_rt::serve::{Acceptor, Diagnostics, NoSeat, Pool, Seat, UserCheck};
use hazel_rt::{RateLimit, WorkerHandle};
use parking_lot::{Mutex, RwLock};
use rustls::ServerConfig;

use crate::error::ServerError;
use crate::handshake::Listing;
use crate::offered::Offered;
use crate::shared::{Peer, Shared};
use crate::wire::MAX_STRING;
use crate::{BLOCK_SIZE, Export, Fence, Limits, driver};

/// An NBD server. Any thread may use it, with or without a runtime. Without TLS, it serves whoever can connect.
///
/// Dropping it starts a [shutdown](Self::shutdown) without waiting for it.
pub struct Server<E>(Arc<Shared<E>>);

impl<E: Export> Server<E> {
    /// A server that spreads its connections over `workers`, and does not listen yet.
    ///
    /// With `tls`, it tells a client nothing until that has completed a handshake under this configuration.
    pub fn new(
        limits: Limits,
        tls: Option<Arc<ServerConfig>>,
        workers: &[WorkerHandle],
    ) -> Result<Self, ServerError> {
        limits.check()?;
        Ok(Self(Arc::new(Shared {
            acceptor: Acceptor::new(workers, limits.connections).ok_or(ServerError::NoWorkers)?,
            pool: Pool::new(limits.buffered_bytes),
            diagnostics: OnceLock::new(),
            accepted: Arc::default(),
            exports: RwLock::default(),
            refusals: RateLimit::default(),
            limits,
            tls: tls.map(Mutex::new),
        })))
    }

    /// Offers an export of `blocks` blocks, at once.
    pub fn add(&self, name: &str, blocks: u64, export: E) -> Result<(), ServerError> {
        self.list(name, blocks, export, false)
    }

    /// The same for an export that only sees reads, maps and flushes. Clients are told so, and a change gets `EPERM`.
    pub fn add_read_only(&self, name: &str, blocks: u64, export: E) -> Result<(), ServerError> {
        self.list(name, blocks, export, true)
    }

    fn list(&self, name: &str, blocks: u64, export: E, is_read_only: bool) -> Result<(), ServerError> {
        if !(1..=MAX_STRING).contains(&name.len()) || name.contains('\0') {
            return Err(ServerError::InvalidName(name.into()));
        }
        let size = size_of_export(blocks)?;
        let mut exports = self.0.exports.write();
        if position(&exports, name).is_ok() {
            return Err(ServerError::NameTaken(name.into()));
        }
        exports.push(Listing {
            name: name.into(),
            size,
            is_read_only,
            is_default: false,
            export: Offered::new(export, self.0.pool.share()),
        });
        Ok(())
    }

    /// Has later handshakes use this configuration. A server that was made without TLS stays so.
    pub fn replace_tls(&self, config: Arc<ServerConfig>) {
        if let Some(tls) = &self.0.tls {
            *tls.lock() = config;
        }
    }

    /// Makes this export, and no other, answer to the empty name too. Once it is removed none does, not even a
    /// later one of the same name.
    pub fn set_default(&self, name: &str) -> Result<(), ServerError> {
        let mut exports = self.0.exports.write();
        position(&exports, name)?;
        exports.iter_mut().for_each(|listing| listing.is_default = listing.name == name);
        Ok(())
    }

    /// Makes an export `blocks` long for new connections, unless it is longer already. The protocol cannot tell
    /// the others, so they keep their size.
    pub fn grow(&self, name: &str, blocks: u64) -> Result<(), ServerError> {
        let mut exports = self.0.exports.write();
        let index = position(&exports, name)?;
        exports[index].size = exports[index].size.max(size_of_export(blocks)?);
        Ok(())
    }

    /// For the writers that reach an export's blocks in another way. Absent if no export has the name.
    pub fn fence(&self, name: &str) -> Option<Fence> {
        let exports = self.0.exports.read();
        let roster = exports[position(&exports, name).ok()?].export.roster.clone();
        Some(Fence { roster, accepted: self.0.accepted.clone() })
    }

    /// Takes an export off the list and ends its connections at once. Calls to it that have begun run to their
    /// end, but their requests get no reply.
    ///
    /// The future, which need not be awaited, resolves when those calls have finished and the export and all its
    /// [`Blocks`](crate::Blocks) have been dropped. If no export has the name, it is ready.
    pub fn remove(&self, name: &str) -> impl Future<Output = ()> + Send + 'static + use<E> {
        let mut exports = self.0.exports.write();
        let removed = position(&exports, name).ok().map(|index| exports.remove(index));
        // Dropping an export runs the application's code.
        drop(exports);
        let gone = removed.map(|listing| listing.export.withdraw());
        async move {
            if let Some(gone) = gone {
                gone.wait().await;
            }
        }
    }

    /// Serves all exports on `listener`. It hangs up on a client that fails the check of `users`. May be called repeatedly.
    pub fn listen_tcp(&self, listener: TcpListener, users: Option<UserCheck>) -> io::Result<()> {
        match Diagnostics::open() {
            Ok(diagnostics) => drop(self.0.diagnostics.set(diagnostics)),
            Err(error) => {
                tracing::warn!(%error, "cannot use sock_diag, so NBD clients on loopback count as remote")
            }
        }
        let (listener, server) = (net::TcpListener::from_std(listener)?, self.0.clone());
        self.0.acceptor.listen(
            async move || listener.accept().await,
            move |stream, seat| {
                if users.as_ref().is_none_or(|admits| admits(&stream)) {
                    deal(&server, Peer::Tcp(stream.peer_addr()?), seat, || Stream::from_tcp(stream));
                }
                Ok(())
            },
        );
        Ok(())
    }

    /// The same on a Unix socket.
    pub fn listen_unix(&self, listener: UnixListener) -> io::Result<()> {
        let (listener, server) = (net::UnixListener::from_std(listener)?, self.0.clone());
        self.0.acceptor.listen(
            async move || listener.accept().await,
            move |stream, seat| {
                deal(&server, Peer::Unix, seat, || Stream::from_unix(stream));
                Ok(())
            },
        );
        Ok(())
    }

    /// Stops accepting connections and requests, and waits until the requests that had begun have finished,
    /// their replies are sent and every connection is closed.
    ///
    /// This takes as long as the slowest export or client. It is safe to stop waiting.
    pub async fn shutdown(&self) {
        self.0.acceptor.stop();
        self.0.acceptor.all_closed().await;
    }
}

impl<E> Drop for Server<E> {
    fn drop(&mut self) {
        self.0.acceptor.stop();
    }
}

fn size_of_export(blocks: u64) -> Result<u64, ServerError> {
    let size = blocks.checked_mul(BLOCK_SIZE as u64).filter(|&size| i64::try_from(size).is_ok());
    size.ok_or(ServerError::TooLarge(blocks))
}

fn position<E>(exports: &[Listing<E>], name: &str) -> Result<usize, ServerError> {
    let found = exports.iter().position(|listing| listing.name == name);
    found.ok_or_else(|| ServerError::UnknownName(name.into()))
}

fn deal<E: Export>(
    server: &Arc<Shared<E>>,
    peer: Peer,
    seat: Result<Seat<'_>, NoSeat>,
    adopt: impl FnOnce() -> io::Result<Stream> + Send + 'static,
) {
    let seat = match seat {
        Ok(seat) => seat,
        Err(cause) => return server.warn(peer, format_args!("refused an NBD connection: {cause}")),
    };
    let (server, number) = (server.clone(), server.accepted.fetch_add(1, Ordering::SeqCst));
    seat.spawn(move || async move {
        if let Ok(stream) = adopt() {
            driver::serve(server, stream, peer, number).await;
        }
    });
}
