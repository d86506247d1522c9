//! The storage server as a daemon of its own.

use std::sync::Arc;
use std::time::Duration;

use hazel_control::{Identity, Role};
use hazel_core::MAX_SECTORS;
use hazel_nvmf::target::{Access, Limits, Listener, Namespace, Target};
use hazel_nvmf::{Endpoint, Transport, Uuid};
use hazel_service::{Failure, Shutdown, WorkerCount};

use crate::link_service::LinkService;
use crate::{Config, LockedDevice, Sessions};

/// How long a stop waits for commands in flight.
const DRAIN_TIME: Duration = Duration::from_secs(2);

/// Opens the port and the disk, prints `ready`, and serves until `shutdown`. It needs a tokio runtime.
pub async fn run(config: &Config, shutdown: &Shutdown) -> Result<(), Failure> {
    config.listen.check_transport().map_err(Failure::usage)?;
    let tls = Identity::load(&config.identity, Role::Remote)?.server_config(&[Role::Local]);
    let workers = config.workers.unwrap_or_default().start()?;
    let locked = LockedDevice::lock(config)?;
    // Opening the store starts a new epoch, so it comes last: a start that fails changes nothing.
    let (transport, listener) = match config.listen.is_rdma() {
        true => (Transport::Rdma, hazel_service::bind_with(&config.listen, Listener::rdma)?),
        false => (Transport::Tcp, hazel_service::bind(&config.listen)?.into()),
    };
    locked
        .serve(async |device| {
            // A queue for each of the peer's workers, and one for resending.
            let io_queues = u16::try_from(WorkerCount::MAX + 1)?;
            let target = Target::new(Limits { io_queues, ..Limits::default() }, workers.handles())?;
            // Host names prove nothing here: a session needs a certificate. Each has a size of its own.
            let uuid = Uuid::from_bytes(device.id.to_bytes());
            let namespace = Namespace { uuid, blocks: MAX_SECTORS, metadata_size: hazel_link::METADATA_SIZE };
            let service = LinkService { sessions: Arc::new(Sessions::new(device.keeper.clone())), tls };
            target
                .add_subsystem(hazel_link::subsystem(device.id), Access::ANY_HOST)?
                .serve(namespace, service)?;
            let address = Endpoint { transport, address: target.listen(listener)? };
            hazel_service::announce(format_args!(
                "ready: hazel-remote serves device {} on {address}",
                device.id
            ));

            shutdown.requested().await;
            let _ = tokio::time::timeout(DRAIN_TIME, target.shutdown()).await;
            Ok(())
        })
        .await
}
