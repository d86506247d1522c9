//! Starts sessions with `hazel-remote` over NVMe/TCP or NVMe/RDMA.

use std::sync::Arc;
use std::time::Duration;

use hazel_control::Role;
use hazel_core::DeviceId;
use hazel_link::{ClientTunnel, Hello, SECURITY_CHUNK, SECURITY_PROTOCOL};
use hazel_nvmf::host::{self, Controller, IoQueue, Options};
use hazel_nvmf::{Digests, Endpoint};
use hazel_service::{Address, Causes, WorkerCount};
use rustls::ClientConfig;

use crate::ports::transport_of;
use crate::{Config, DialError, Dialed, Dialer, Ticket};

/// How long a silent peer keeps a session, or an attempt at one. Tenants can wait out a few of these.
const SILENCE: Duration = Duration::from_secs(5);

pub(crate) struct NvmeDialer {
    address: Address,
    tls: Arc<ClientConfig>,
    device: DeviceId,
}

fn unreachable(error: impl std::error::Error + 'static) -> DialError {
    DialError::Unreachable(Causes(&error).to_string())
}

impl NvmeDialer {
    pub(crate) fn new(config: &Config, tls: Arc<ClientConfig>, device: DeviceId) -> Self {
        Self { address: config.remote.clone(), tls, device }
    }

    async fn connect(&self) -> Result<Controller, DialError> {
        // A new host name each time: sessions do the fencing, so the target need not wait for the last host.
        let options = Options {
            digests: Digests::ALL,
            keep_alive_timeout: SILENCE,
            connect_timeout: SILENCE,
            io_queues: u16::try_from(WorkerCount::MAX + 1).map_err(unreachable)?,
            ..Options::new(hazel_link::subsystem(self.device))
        };
        let mut outcome = Err(DialError::Unreachable(format!("{} has no address", self.address)));
        for address in self.address.resolve().await.map_err(unreachable)? {
            let address = Endpoint { transport: transport_of(&self.address), address };
            outcome = Controller::connect(address, options.clone()).await.map_err(|error| match error {
                host::Error::Refused(status) if !status.is_retryable() => DialError::Unreachable(format!(
                    "{address} does not serve device {}: {status}",
                    self.device
                )),
                other => DialError::Unreachable(format!("{address}: {other}")),
            });
            if outcome.is_ok() {
                break;
            }
        }
        outcome
    }
}

impl Dialer for NvmeDialer {
    type Connection = Controller;
    type Ticket = host::Ticket;

    async fn dial(&self, hello: Hello) -> Result<Dialed<Self>, DialError> {
        let controller = self.connect().await?;
        let mut tunnel =
            ClientTunnel::new(self.tls.clone(), Role::Remote.server_name(), hello).map_err(unreachable)?;
        let welcome = loop {
            let output = tunnel.take_output().map_err(unreachable)?;
            if !output.is_empty() {
                controller.security_send(SECURITY_PROTOCOL, 0, &output).await.map_err(unreachable)?;
                continue;
            }
            let input = controller
                .security_receive(SECURITY_PROTOCOL, 0, SECURITY_CHUNK)
                .await
                .map_err(unreachable)?;
            if input.is_empty() {
                return Err(DialError::Unreachable("the handshake has stalled".into()));
            }
            if let Some(answer) = tunnel.receive(&input).map_err(unreachable)? {
                break answer?;
            }
        };
        let secret = tunnel.secret().map_err(unreachable)?;
        Ok(Dialed { ticket: controller.ticket(), connection: controller, secret, welcome })
    }
}

impl Ticket for host::Ticket {
    type Transport = IoQueue;

    async fn open(&self, queue: u16) -> Result<IoQueue, host::Error> {
        host::Ticket::open(self, queue).await
    }

    async fn closed(&self) -> host::Error {
        host::Ticket::closed(self).await
    }
}
