//! The NBD front door.

mod address;
mod export;
mod tls;

use std::net::{SocketAddr, TcpListener};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use hazel_control::Volume;
use hazel_core::{Inspect, SECTOR_SIZE, SealedDevice};
use hazel_nbd::{Limits, Server};
use hazel_rt::WorkerHandle;
use hazel_service::{Failure, SocketFile};
use rustls::ServerConfig;

use self::address::Kind;
pub use self::address::{NbdAddress, NbdAddressError};
use self::export::NbdExport;
use crate::export::reachable;
use crate::gateway::Stack;

/// An open port, on which clients wait until the door opens.
pub(crate) struct NbdPort {
    listener: Listener,
    file: Option<SocketFile>,
    tls: Option<Arc<ServerConfig>>,
}

enum Listener {
    Tcp(TcpListener),
    Unix(UnixListener, PathBuf),
}

impl NbdPort {
    pub(crate) fn open(address: &NbdAddress, certificates: Option<&Path>) -> Result<Self, Failure> {
        let tls = certificates.map(tls::server_config).transpose()?;
        Ok(match &address.0 {
            Kind::Tcp(address) => {
                Self { listener: Listener::Tcp(hazel_service::bind(address)?), file: None, tls }
            }
            Kind::Unix(path) => {
                let (file, listener) = SocketFile::bind(path)?;
                Self { listener: Listener::Unix(listener, std::path::absolute(path)?), file: Some(file), tls }
            }
        })
    }
}

/// Serves volumes on a port, if there is one. Dropping it removes a Unix socket.
pub(crate) struct NbdDoor<D> {
    server: Server<NbdExport<D>>,
    listener: Option<Listener>,
    has_tls: bool,
    _file: Option<SocketFile>,
}

impl<D: SealedDevice + Inspect + 'static> NbdDoor<D> {
    pub(crate) fn new(port: Option<NbdPort>, workers: &[WorkerHandle]) -> Result<Self, Failure> {
        let tls = port.as_ref().and_then(|port| port.tls.clone());
        let has_tls = tls.is_some();
        let (listener, file) = port.map(|port| (port.listener, port.file)).unzip();
        Ok(Self {
            server: Server::new(Limits::default(), tls, workers)?,
            listener,
            has_tls,
            _file: file.flatten(),
        })
    }

    /// The first volume that is added also answers to the empty name.
    pub(crate) fn add(&self, volume: &Volume, stack: Stack<D>) -> Result<(), Failure> {
        Ok(self.server.add(&volume.name, volume.size / SECTOR_SIZE as u64, NbdExport(stack))?)
    }

    /// Starts serving, and returns the lines to append to the `ready` message.
    pub(crate) fn open(&mut self, volumes: &[Volume]) -> Result<String, Failure> {
        let scheme = if self.has_tls { "nbds" } else { "nbd" };
        let (before_name, mut after_name, note) = match self.listener.take() {
            None => return Ok(String::new()),
            Some(Listener::Tcp(listener)) => {
                let address = listener.local_addr()?;
                self.server.listen_tcp(listener)?;
                let who = if self.has_tls {
                    "only clients with a certificate are served"
                } else if address.ip().to_canonical().is_loopback() {
                    "any local user can read and write the volume"
                } else {
                    "any host can read and write the volume, and the link carries plaintext"
                };
                let dialled = SocketAddr::new(reachable(address.ip()), address.port());
                (format!("{scheme}://{dialled}/"), String::new(), format!("on {address}, {who}"))
            }
            Some(Listener::Unix(listener, path)) => {
                self.server.listen_unix(listener)?;
                let query = format!("?socket={}", escape(path.as_os_str().as_bytes()));
                (
                    format!("{scheme}+unix:///"),
                    query,
                    format!("only this user and root can connect to {path:?}"),
                )
            }
        };
        if self.has_tls {
            after_name.push(if after_name.is_empty() { '?' } else { '&' });
            after_name.push_str("tls-certificates=CLIENT_DIR");
        }
        let line = |volume: &Volume| {
            format!("nbdinfo '{before_name}{}{after_name}'\n", escape(volume.name.as_bytes()))
        };
        let lines: String = volumes.iter().map(line).collect();
        Ok(format!(
            "\nNBD needs no root. Give its URI to QEMU, nbdcopy or fio, or try it with\n{lines}note: {note}"
        ))
    }

    pub(crate) async fn shutdown(&self) {
        self.server.shutdown().await;
    }
}

/// Leaves nothing that means something in a URI, or inside a shell's quotes.
fn escape(text: &[u8]) -> String {
    let escaped = |&byte: &u8| match byte {
        b'-' | b'.' | b'_' | b'/' => char::from(byte).into(),
        _ if byte.is_ascii_alphanumeric() => char::from(byte).into(),
        _ => format!("%{byte:02X}"),
    };
    text.iter().map(escaped).collect()
}
