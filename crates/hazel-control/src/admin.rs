//! The API that operators use, and the socket that it is served on.

use std::io;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::{SocketAddr, UnixListener};
use std::path::Path;
use std::sync::Arc;

use hazel_service::Shutdown;
use tonic::transport::Channel;

pub use self::pb::admin_server::Admin;
pub use self::pb::{
    Cause, DamagedRange, GetStatusRequest, GetStatusResponse, RefusedRead, ReloadHostsRequest,
    ReloadHostsResponse, ScrubRequest, ScrubResponse, VolumeStatus,
};
use crate::{BrokerBackend, Identity, Role, server, transport};

#[allow(missing_docs, unreachable_pub, reason = "generated code")]
mod pb {
    tonic::include_proto!("hazel.admin.v1");
}

const MAX_REQUEST_BYTES: usize = 16 << 10;

/// Calls the API.
pub type Client = pb::admin_client::AdminClient<Channel>;

/// Where a service answers operators. A file that only this service has stands for it.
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

    pub(crate) fn address(&self) -> io::Result<SocketAddr> {
        SocketAddr::from_abstract_name(&self.0)
    }

    fn listen(&self) -> io::Result<transport::Listener> {
        let listener = UnixListener::bind_addr(&self.address()?)?;
        listener.set_nonblocking(true)?;
        Ok(transport::Listener::Unix(tokio::net::UnixListener::from_std(listener)?))
    }

    /// Serves the admin role on the current tokio runtime, until `shutdown`.
    pub async fn serve(&self, identity: &Identity, admin: impl Admin, shutdown: &Shutdown) -> io::Result<()> {
        let service = pb::admin_server::AdminServer::new(admin).max_decoding_message_size(MAX_REQUEST_BYTES);
        transport::serve(self.listen()?, identity, &[Role::Admin], service, Arc::new(drop), shutdown).await
    }

    /// The same for the broker's API.
    pub async fn serve_broker(
        &self,
        identity: &Identity,
        backend: Arc<dyn BrokerBackend>,
        shutdown: &Shutdown,
    ) -> io::Result<()> {
        server::serve_on(self.listen()?, identity, &[Role::Admin], backend, shutdown).await
    }

    /// A client that connects at its first call. It needs a tokio runtime.
    pub fn dial(&self, identity: &Identity) -> io::Result<Client> {
        Ok(Client::new(transport::channel(transport::Peer::Unix(self.address()?), identity, Role::Local)))
    }
}
