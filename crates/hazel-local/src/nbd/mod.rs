//! The NBD front door.

mod address;
mod export;

use std::net::{SocketAddr, TcpListener};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::UnixListener;
use std::path::PathBuf;

use hazel_control::Volume;
use hazel_core::{Inspect, SECTOR_SIZE, SealedDevice};
use hazel_nbd::{Limits, Server};
use hazel_rt::WorkerHandle;
use hazel_service::{Failure, SocketFile};

use self::address::Kind;
pub use self::address::{NbdAddress, NbdAddressError};
use self::export::NbdExport;
use crate::export::reachable;
use crate::gateway::Stack;

/// An open port, on which clients wait until the door opens.
pub(crate) struct NbdPort {
    listener: Listener,
    file: Option<SocketFile>,
}

enum Listener {
    Tcp(TcpListener),
    Unix(UnixListener, PathBuf),
}

impl NbdPort {
    pub(crate) fn open(address: &NbdAddress) -> Result<Self, Failure> {
        Ok(match &address.0 {
            Kind::Tcp(address) => Self { listener: Listener::Tcp(hazel_service::bind(address)?), file: None },
            Kind::Unix(path) => {
                let (file, listener) = SocketFile::bind(path)?;
                Self { listener: Listener::Unix(listener, std::path::absolute(path)?), file: Some(file) }
            }
        })
    }
}

/// Serves volumes on a port, if there is one. Dropping it removes a Unix socket.
pub(crate) struct NbdDoor<D> {
    server: Server<NbdExport<D>>,
    listener: Option<Listener>,
    _file: Option<SocketFile>,
}

impl<D: SealedDevice + Inspect + 'static> NbdDoor<D> {
    pub(crate) fn new(port: Option<NbdPort>, workers: &[WorkerHandle]) -> Result<Self, Failure> {
        let (listener, file) = port.map(|port| (port.listener, port.file)).unzip();
        Ok(Self { server: Server::new(Limits::default(), workers)?, listener, _file: file.flatten() })
    }

    /// The first volume that is added also answers to the empty name.
    pub(crate) fn add(&self, volume: &Volume, stack: Stack<D>) -> Result<(), Failure> {
        Ok(self.server.add(&volume.name, volume.size / SECTOR_SIZE as u64, NbdExport(stack))?)
    }

    /// Starts serving, and returns the lines to append to the `ready` message.
    pub(crate) fn open(&mut self, volumes: &[Volume]) -> Result<String, Failure> {
        let (before_name, after_name, note) = match self.listener.take() {
            None => return Ok(String::new()),
            Some(Listener::Tcp(listener)) => {
                let address = listener.local_addr()?;
                self.server.listen_tcp(listener)?;
                let who = if address.ip().to_canonical().is_loopback() {
                    "any local user can read and write the volume"
                } else {
                    "any host can read and write the volume, and the link carries plaintext"
                };
                let dialled = SocketAddr::new(reachable(address.ip()), address.port());
                (format!("nbd://{dialled}/"), String::new(), format!("on {address}, {who}"))
            }
            Some(Listener::Unix(listener, path)) => {
                self.server.listen_unix(listener)?;
                let query = format!("?socket={}", escape(path.as_os_str().as_bytes()));
                ("nbd+unix:///".into(), query, format!("only this user and root can connect to {path:?}"))
            }
        };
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
