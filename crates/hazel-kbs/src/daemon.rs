//! The broker as a daemon of its own.

use std::sync::Arc;

use futures_lite::future::or;
use hazel_control::{Identity, Role, serve_broker};
use hazel_service::{Failure, Shutdown};

use crate::{Config, Kbs};

/// Opens the port and the store, prints `ready`, and serves on the current tokio runtime until `shutdown`.
pub async fn run(config: &Config, shutdown: &Shutdown) -> Result<(), Failure> {
    config.listen.check_tcp().map_err(Failure::usage)?;
    let identity = Identity::load(&config.identity, Role::Kbs)?;
    // Opening the store retires its leases, so it comes last: a start that fails changes nothing.
    let listener = hazel_service::bind(&config.listen)?;
    let address = listener.local_addr()?;
    let kbs = Arc::new(Kbs::open(config)?);
    let operators = kbs.clone().serve_operators(&identity, shutdown);
    let services = async {
        hazel_service::announce(format_args!("ready: hazel-kbs listens on {address}"));
        serve_broker(listener, &identity, kbs.clone(), shutdown).await
    };
    Ok(or(operators, services).await?)
}
