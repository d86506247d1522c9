//! The APIs that operators and tenants use, and the places that they are served at.

use std::io;
use std::net::TcpListener;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::{SocketAddr, UnixListener};
use std::path::Path;
use std::sync::Arc;

use hazel_service::{Address, Shutdown};

pub use self::pb::gateway_server::Gateway;
pub use self::pb::server_server::Server;
pub use self::pb::*;
use crate::broker::server;
pub use crate::caller::caller;
pub use crate::transport::Channel;
use crate::transport::{DialTarget, Listener};
use crate::{BrokerBackend, Caller, CatalogWatcher, Identity, RefusedCall, Role, transport};

#[allow(missing_docs, unreachable_pub, reason = "generated code")]
mod pb {
    tonic::include_proto!("hazel.admin.v1");
}

const MAX_REQUEST_BYTES: usize = 256 << 10;

/// Calls `hazel-local`.
pub type GatewayClient = gateway_client::GatewayClient<Channel>;
/// Calls `hazel-remote`.
pub type ServerClient = server_client::ServerClient<Channel>;

impl Cause {
    /// As the manual has it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Forged => "forged",
            Self::Stale => "stale",
            Self::Unreadable => "unreadable",
            Self::Lost => "lost",
            Self::NoKey => "keyless",
            Self::Unspecified => "unknown",
        }
    }
}

/// A way to the program of the `expected` role at an address. It connects at its first call, on a tokio runtime.
pub fn dial(address: &Address, identity: &Identity, expected: Role) -> Channel {
    Channel::attested(DialTarget::Tcp(address.clone()), identity, expected)
}

/// Where a service answers on its own machine. A file or directory that only this service has stands for it.
///
/// It is an abstract Unix socket, which takes no port and leaves no file behind. Anyone on the machine can
/// reach it or take its name, so both ends still prove who they are.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Socket(String);

impl Socket {
    /// Named after the file and its directory's inode, so it survives an edit or a move, and differs for a copy.
    pub fn of(file: &Path) -> io::Result<Self> {
        let file = file.canonicalize()?;
        let directory = file.parent().unwrap_or(&file).metadata()?;
        let name: String =
            file.file_name().unwrap_or_default().to_string_lossy().escape_default().take(40).collect();
        Ok(Self(format!("hazel/{}/{}/{name}", directory.dev(), directory.ino())))
    }

    pub(crate) fn place(&self) -> io::Result<DialTarget> {
        SocketAddr::from_abstract_name(&self.0).map(DialTarget::Unix)
    }

    /// A way to the program of the `expected` role there. It connects at its first call, on a tokio runtime.
    pub fn dial(&self, identity: &Identity, expected: Role) -> io::Result<Channel> {
        Ok(Channel::attested(self.place()?, identity, expected))
    }
}

/// Where to serve an API, on the current tokio runtime.
pub enum ApiListener<'a> {
    /// For this machine.
    Socket(&'a Socket),
    /// For others.
    Port(TcpListener),
}

impl ApiListener<'_> {
    fn listen(self) -> io::Result<Listener> {
        match self {
            Self::Port(listener) => Listener::tcp(listener),
            Self::Socket(Socket(name)) => {
                let listener = UnixListener::bind_addr(&SocketAddr::from_abstract_name(name)?)?;
                listener.set_nonblocking(true)?;
                Ok(Listener::Unix(tokio::net::UnixListener::from_std(listener)?))
            }
        }
    }

    /// Serves `hazel-local`'s API until `shutdown`.
    pub async fn serve_gateway(
        self,
        own: &CatalogWatcher,
        api: Arc<impl Gateway>,
        shutdown: &Shutdown,
    ) -> io::Result<()> {
        let service =
            gateway_server::GatewayServer::from_arc(api).max_decoding_message_size(MAX_REQUEST_BYTES);
        let roles = [Role::Admin, Role::Tenant, Role::Local];
        transport::serve(self.listen()?, own.identity(), &roles, |_| service.clone(), reporter(own), shutdown)
            .await
    }

    /// Serves `hazel-remote`'s API until `shutdown`.
    pub async fn serve_server(
        self,
        own: &CatalogWatcher,
        api: Arc<impl Server>,
        shutdown: &Shutdown,
    ) -> io::Result<()> {
        let service = server_server::ServerServer::from_arc(api).max_decoding_message_size(MAX_REQUEST_BYTES);
        let roles = [Role::Admin, Role::Remote];
        transport::serve(self.listen()?, own.identity(), &roles, |_| service.clone(), reporter(own), shutdown)
            .await
    }

    /// Serves the broker's API until `shutdown`.
    pub async fn serve_broker(
        self,
        identity: &Identity,
        backend: Arc<dyn BrokerBackend>,
        shutdown: &Shutdown,
    ) -> io::Result<()> {
        server::serve_on(self.listen()?, identity, backend, shutdown).await
    }
}

fn reporter(own: &CatalogWatcher) -> Arc<dyn Fn(RefusedCall) + Send + Sync> {
    let broker = own.broker().clone();
    Arc::new(move |RefusedCall { address, cause, .. }| {
        let place = address.map_or("this machine".into(), |address| address.to_string());
        broker.report_refusal(format_args!("a control connection from {place}: {cause}"));
    })
}

/// Whether a caller is an admin who is not revoked, or the service's own identity.
pub fn is_operator(own: &CatalogWatcher, Caller { peer, .. }: &Caller) -> bool {
    peer.key() == own.key() || (peer.role() == Role::Admin && own.identity().trust().admit(peer).is_ok())
}
