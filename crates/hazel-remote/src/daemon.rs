//! The storage server as a daemon of its own.

use std::sync::Arc;
use std::time::Duration;

use hazel_control::{Broker, CatalogWatcher, Identity, Role};
use hazel_link::{BYTES_PER_SLOT, QUEUES_PER_THREAD, SESSION_DEPTH, SHARED_QUEUE_DEPTH};
use hazel_nvmf::target::{Limits, Listener, Target};
use hazel_nvmf::{Endpoint, Transport};
use hazel_service::{Failure, OrLog, Shutdown, WorkerCount};

use crate::link_service::Link;
use crate::{Config, DiskPool};

/// How long a stop waits for commands in flight.
const DRAIN_TIME: Duration = Duration::from_secs(2);
/// Each gateway takes one for each disk, and a few more for each of its threads.
const MAX_CONNECTIONS: usize = 1 << 15;

/// Opens the port and the disks, prints `ready`, and serves until `shutdown`. It needs a tokio runtime.
pub async fn run(config: &Config, shutdown: &Shutdown) -> Result<(), Failure> {
    config.listen.check_transport().map_err(Failure::usage)?;
    let identity = Identity::load(&config.identity, Role::Remote)?;
    identity.check_usable()?;
    let watcher =
        CatalogWatcher::new(Broker::remote(&config.kbs, &identity).map_err(Failure::usage)?, identity);
    let workers = config.workers.unwrap_or_default().start()?;
    // Opening a store starts a new epoch, so it comes last: a start that fails changes nothing.
    let (transport, listener) = match config.listen.is_rdma() {
        true => (Transport::Rdma, hazel_service::bind_with(&config.listen, Listener::rdma)?),
        false => (Transport::Tcp, hazel_service::bind(&config.listen)?.into()),
    };
    let io_queues = WorkerCount::link_threads() * QUEUES_PER_THREAD;
    let queue_depth = if transport == Transport::Rdma { SESSION_DEPTH } else { SHARED_QUEUE_DEPTH };
    let buffered_bytes = hazel_service::affordable(Limits::default().buffered_bytes);
    hazel_service::prepare_for_write_back();
    let target = Target::new(
        Limits {
            io_queues,
            queue_depth,
            queue_buffered_bytes: usize::from(SHARED_QUEUE_DEPTH) * BYTES_PER_SLOT,
            connections: MAX_CONNECTIONS,
            buffered_bytes,
            ..Limits::default()
        },
        workers.handles(),
    )?;
    let link = Arc::new(Link { target, watcher: watcher.clone() });
    let serve = async |pool: &Arc<DiskPool>| {
        let address = Endpoint { transport, address: link.target.listen(listener)? };
        let (count, attestation) = (
            pool.tasks().len(),
            watcher.identity().hardware_evidence().map(|kind| format!(", {kind}")).unwrap_or_default(),
        );
        hazel_service::announce(format_args!(
            "ready: the server has {count} disk(s) on {address}{attestation}"
        ));
        shutdown.requested().await;
        tokio::time::timeout(DRAIN_TIME, link.target.shutdown())
            .await
            .or_log("finish the commands in flight");
        Ok(())
    };
    DiskPool::serve_over(config, watcher.clone(), Some(link.clone()), shutdown, serve).await
}
