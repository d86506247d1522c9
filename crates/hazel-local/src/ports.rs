//! What the gateway takes from the machine before it serves.

use std::net::TcpListener;

use hazel_buf::Arena;
use hazel_nvmf::Transport;
use hazel_nvmf::target::Listener;
use hazel_rt::Workers;
use hazel_service::{Address, BindError, Failure};

use crate::Config;
use crate::nbd::NbdPort;

/// The gateway's ports and threads, which nobody is served on yet.
pub struct Ports {
    pub(crate) listeners: Vec<Listener>,
    pub(crate) nbd: Option<NbdPort>,
    pub(crate) control: Option<TcpListener>,
    pub(crate) metrics: Option<TcpListener>,
    pub(crate) workers: Workers,
}

impl Ports {
    /// Starts the workers and opens the ports, waiting up to 5 s for one that is taken. It changes nothing.
    pub fn open(config: &Config) -> Result<Self, Failure> {
        config.check_listeners()?;
        let workers = config.workers.unwrap_or_default().start()?;
        Ok(Self {
            listeners: config.listen.iter().map(listen).collect::<Result<_, _>>()?,
            nbd: config
                .nbd
                .as_ref()
                .map(|address| NbdPort::open(address, config.nbd_tls.as_deref()))
                .transpose()?,
            control: hazel_service::bind_optional(config.control.as_ref())?,
            metrics: hazel_service::bind_optional(config.metrics.as_ref())?,
            workers,
        })
    }
}

fn listen(address: &Address) -> Result<Listener, BindError> {
    if !address.is_rdma() {
        return hazel_service::bind_held(address).map(Listener::from);
    }
    // With an arena, the device moves a tenant's data straight to and from the buffers that are sealed and opened.
    hazel_service::bind_with(address, Listener::rdma).inspect(|_| _ = Arena::reserve())
}

pub(crate) fn transport_of(address: &Address) -> Transport {
    if address.is_rdma() { Transport::Rdma } else { Transport::Tcp }
}
