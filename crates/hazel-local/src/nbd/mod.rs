//! The NBD front end.

mod address;
mod export;
mod tls;

use std::net::{SocketAddr, TcpListener};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use hazel_catalog::Volume;
use hazel_nbd::{Limits, Server, Writers};
use hazel_rt::WorkerHandle;
use hazel_rt::serve::{Throttle, UserCheck};
use hazel_service::{Failure, SocketFile};
use parking_lot::Mutex;
use rustls::ServerConfig;

use self::address::Kind;
pub use self::address::{NbdAddress, NbdAddressError};
use self::export::NbdExport;
use crate::Config;
use crate::stack::{Part, Stack};

/// An open port, on which clients wait until the server starts.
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
                Self { listener: Listener::Tcp(hazel_service::bind_held(address)?), file: None, tls }
            }
            Kind::Unix(path) => {
                let (file, listener) = SocketFile::bind(path)?;
                Self { listener: Listener::Unix(listener, std::path::absolute(path)?), file: Some(file), tls }
            }
        })
    }
}

/// Serves volumes on a port, if there is one. Dropping it removes a Unix socket.
pub(crate) struct NbdFrontEnd<D: Part> {
    server: Server<NbdExport<D>>,
    listener: Mutex<Option<Listener>>,
    users: Option<UserCheck>,
    directions: Option<Directions>,
    _file: Option<SocketFile>,
}

/// How clients get there.
struct Directions {
    scheme: &'static str,
    /// `None` for a Unix socket.
    address: Option<SocketAddr>,
    after_name: String,
    note: String,
}

impl Directions {
    fn to(NbdPort { listener, tls, .. }: &NbdPort, config: &Config) -> std::io::Result<Self> {
        let scheme = if tls.is_some() { "nbds" } else { "nbd" };
        let (address, mut after_name, note) = match listener {
            Listener::Tcp(listener) => {
                let address = listener.local_addr()?;
                let who = if tls.is_some() {
                    "only clients with a certificate are served"
                } else if address.ip().to_canonical().is_loopback() {
                    crate::users::in_words(config)
                } else {
                    "any host can read and write the volume, and the link carries plaintext"
                };
                (Some(address), String::new(), format!("on {address}, {who}"))
            }
            Listener::Unix(_, path) => {
                let query = format!("?socket={}", escape(path.as_os_str().as_bytes()));
                (None, query, format!("only this user and root can connect to {path:?}"))
            }
        };
        if tls.is_some() {
            after_name.push(if after_name.is_empty() { '?' } else { '&' });
            after_name.push_str("tls-certificates=CLIENT_DIR");
        }
        Ok(Self { scheme, address, after_name, note })
    }
}

impl<D: Part> NbdFrontEnd<D> {
    pub(crate) fn new(
        port: Option<NbdPort>,
        config: &Config,
        users: Option<UserCheck>,
        workers: &[WorkerHandle],
    ) -> Result<Self, Failure> {
        let writers = match config.nbd_multi_conn {
            None => Writers::ManyIfLocal,
            Some(true) => Writers::Many,
            Some(false) => Writers::One,
        };
        let (tls, directions) = (
            port.as_ref().and_then(|it| it.tls.clone()),
            port.as_ref().map(|port| Directions::to(port, config)).transpose()?,
        );
        let connection_buffered_bytes =
            hazel_service::plaintext_budget(Limits::default().connection_buffered_bytes);
        let (listener, file) = port.map(|port| (port.listener, port.file)).unzip();
        Ok(Self {
            // A certificate admits any user.
            users: users.filter(|_| tls.is_none()),
            server: Server::new(
                Limits { writers, connection_buffered_bytes, ..Limits::default() },
                tls,
                workers,
            )?,
            listener: listener.into(),
            directions,
            _file: file.flatten(),
        })
    }

    /// Returns whether the volume is offered now. The default one also answers to the empty name.
    pub(crate) fn add(
        &self,
        volume: &Volume,
        stack: Stack<D>,
        throttle: Arc<Throttle>,
        is_default: bool,
    ) -> bool {
        let (name, add) = (
            volume.name.as_str(),
            if volume.settings.read_only { Server::add_read_only } else { Server::add },
        );
        let added = || {
            add(&self.server, name, volume.sectors(), NbdExport(stack, throttle))?;
            if is_default { self.server.set_default(name) } else { Ok(()) }
        };
        self.directions.is_some()
            && added().inspect_err(|error| tracing::warn!(%error, "a volume is not offered over NBD")).is_ok()
    }

    /// Clients that connect from now on are judged by what this directory has now.
    pub(crate) fn reload_certificates(&self, dir: &Path) -> Result<(), Failure> {
        tls::server_config(dir).map(|config| self.server.replace_tls(config))
    }

    /// Absent unless the volume is offered.
    pub(crate) fn fence(&self, volume: &Volume) -> Option<hazel_nbd::Fence> {
        self.server.fence(volume.name.as_str())
    }

    pub(crate) fn grow(&self, volume: &Volume) -> Result<(), Failure> {
        Ok(self.server.grow(volume.name.as_str(), volume.sectors())?)
    }

    pub(crate) fn remove(&self, volume: &Volume) -> impl Future<Output = ()> + use<D> {
        self.server.remove(volume.name.as_str())
    }

    /// Lets in the clients that have waited so far.
    pub(crate) fn open(&self) -> std::io::Result<()> {
        match self.listener.lock().take() {
            None => Ok(()),
            Some(Listener::Tcp(listener)) => self.server.listen_tcp(listener, self.users.clone()),
            Some(Listener::Unix(listener, _)) => self.server.listen_unix(listener),
        }
    }

    /// What people are told about a volume that is offered.
    pub(crate) fn describe(&self, volume: &Volume, reader: Option<SocketAddr>) -> Vec<String> {
        let Some(Directions { scheme, address, after_name, note }) = &self.directions else {
            return Vec::new();
        };
        let address = address.map(|address| crate::reach::address(address.into(), reader).address);
        let before_name = match address.map(|address| (crate::reach::host(address), address.port())) {
            Some((host, port)) if host.contains(':') => {
                format!("{scheme}://[{}]:{port}/", host.replace('%', "%25"))
            }
            Some((host, port)) => format!("{scheme}://{host}:{port}/"),
            None => format!("{scheme}+unix:///"),
        };
        vec![
            "NBD needs no root. Give its URI to QEMU, nbdcopy or fio, or try it with".into(),
            format!("nbdinfo '{before_name}{}{after_name}'", escape(volume.name.as_str().as_bytes())),
            format!("note: {note}"),
        ]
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
