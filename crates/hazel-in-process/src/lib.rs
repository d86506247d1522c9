//! A gateway and a server in one process, as `hazelctl up` runs them.
//!
//! This is a crate of its own so that the data path is compiled here, fully optimised, and the commands need not be.

mod direct;

use std::sync::Arc;

use futures_util::future::LocalBoxFuture;
use hazel_control::{CatalogWatcher, Peer};
use hazel_local::Ports;
use hazel_remote::{DeviceVolume, DiskPool};
use hazel_service::{Failure, Shutdown};

use crate::direct::Direct;

/// What the two services start from.
pub struct InProcess<'a> {
    /// The server's settings.
    pub remote: &'a hazel_remote::Config,
    /// The server's view of the catalog.
    pub server: Arc<CatalogWatcher>,
    /// The gateway's settings.
    pub local: &'a hazel_local::Config,
    /// Reads those again for a reload.
    pub load_config: &'a dyn Fn() -> Result<hazel_local::Config, Failure>,
    /// The gateway's view of the catalog.
    pub gateway: Arc<CatalogWatcher>,
    /// Where the gateway listens.
    pub ports: Ports,
    /// The other services of this process.
    pub colocated: &'a [Peer],
}

impl<'a> InProcess<'a> {
    /// Serves until `shutdown`. The future is boxed, since an `async fn` would be compiled in the crate that polls it.
    #[inline(never)]
    pub fn serve(self, shutdown: &'a Shutdown) -> LocalBoxFuture<'a, Result<(), Failure>> {
        let Self { remote, server, local, load_config, gateway, ports, colocated } = self;
        Box::pin(DiskPool::serve(remote, server, shutdown, async move |pool| {
            let (machine, time_limit) = (gateway.key(), local.time_limit());
            let direct = Direct { pool, machine, colocated, time_limit, attach: DeviceVolume::attach };
            hazel_local::serve(local, load_config, gateway, ports, &direct, shutdown).await
        }))
    }
}
