//! What the gateway takes from the machine before it serves.

use std::net::TcpListener;

use hazel_rt::Workers;
use hazel_service::Failure;

use crate::Config;
use crate::nbd::NbdPort;

/// The gateway's ports and threads, which nobody is served on yet.
pub struct Ports {
    pub(crate) listeners: Vec<TcpListener>,
    pub(crate) nbd: Option<NbdPort>,
    pub(crate) workers: Workers,
}

impl Ports {
    /// Starts the workers and opens the ports, waiting up to 5 s for one that is taken. It changes nothing.
    pub fn open(config: &Config) -> Result<Self, Failure> {
        config.check_listeners()?;
        let workers = config.workers.unwrap_or_default().start()?;
        Ok(Self {
            listeners: config.listen.iter().map(hazel_service::bind).collect::<Result<_, _>>()?,
            nbd: config.nbd.as_ref().map(NbdPort::open).transpose()?,
            workers,
        })
    }
}
