//! The gateway as a daemon of its own.

use std::sync::Arc;

use hazel_control::{Broker, Identity, Role, Volume};
use hazel_core::WriterId;
use hazel_rt::Worker;
use hazel_service::{Failure, Shutdown, WorkerClock};

use crate::dial::NvmeDialer;
use crate::ports::transport_of;
use crate::{Config, Gateway, Ports, Resending, Uplink};

/// Waits for the other two services, prints `ready`, and serves until `shutdown`. It needs a tokio runtime.
pub async fn run(config: &Config, shutdown: &Shutdown) -> Result<(), Failure> {
    config.kbs.check_tcp().and(config.remote.check_transport()).map_err(Failure::usage)?;
    let unusable = |error| Failure::new(error).context(format!("cannot use {}", config.remote));
    transport_of(&config.remote).check().map_err(unusable)?;
    let identity = Identity::load(&config.identity, Role::Local)?;
    let ports = Ports::open(config)?;
    let broker = Broker::remote(&config.kbs, &identity)?;
    // A thread of its own, so that handshakes and resends never hold up a tenant's keep-alives.
    let link_thread = Worker::start("hazel-link")?;
    let writer = WriterId::random();

    let connect = async |volume: &Volume, facts| {
        let budget = usize::try_from(config.resend_budget.bytes()).unwrap_or(usize::MAX);
        let uplink = Arc::new(Uplink::new(volume.id, facts, writer, budget, config.patience()));
        let dialer = NvmeDialer::new(config, identity.client_config(Role::Remote), volume.device);
        let (maintained, name) = (uplink.clone(), volume.name.clone());
        drop(link_thread.handle().spawn(|| async move {
            let failure = maintained.maintain(&dialer, &WorkerClock).await;
            tracing::error!(volume = ?name, "the volume has failed, and serves nothing until hazel-local restarts: {failure}");
        }));
        uplink.connected().await.map_err(|failure| {
            Failure::new(failure).context(format!("cannot serve volume {:?}", volume.name))
        })?;
        Ok(move || Resending::new(uplink.clone(), WorkerClock))
    };
    Gateway::new(config, broker).serve(ports, connect, shutdown).await
}
