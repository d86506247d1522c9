//! Starts sessions with `hazel-remote` over NVMe/TCP or NVMe/RDMA.

use std::sync::Arc;
use std::time::Duration;

use hazel_catalog::View;
use hazel_control::{CatalogWatcher, Peer, Role, Side};
use hazel_core::{DeviceId, VolumeId};
use hazel_link::{ClientTunnel, Hello, SECURITY_CHUNK, SECURITY_PROTOCOL};
use hazel_nvmf::host::{self, Controller, IoQueue, Options};
use hazel_nvmf::{Digests, Endpoint};
use hazel_service::{Address, Causes, WorkerCount};
use tokio::sync::{Semaphore, watch};

use crate::ports::transport_of;
use crate::{DialError, Dialed, Dialer, Ticket};

/// How long a silent peer keeps a session, or an attempt at one. Tenants can wait out a few of these.
const SILENCE: Duration = Duration::from_secs(5);

/// Lets a few of a disk's volumes dial at a time. A thousand at once would all run out of time.
#[derive(Clone)]
pub(crate) struct Turns(Arc<Semaphore>);

impl Default for Turns {
    fn default() -> Self {
        Self(Semaphore::new(4).into())
    }
}

#[derive(Clone)]
pub(crate) struct NvmeDialer {
    pub(crate) watcher: Arc<CatalogWatcher>,
    pub(crate) configured: Option<Address>,
    pub(crate) device: DeviceId,
    pub(crate) turns: Turns,
}

fn unreachable(error: impl std::error::Error + 'static) -> DialError {
    DialError::Unreachable(Causes(&error).to_string())
}

impl NvmeDialer {
    /// Those that the tenant has named, or else those that are known.
    fn addresses(&self, volume: VolumeId) -> Vec<Address> {
        let view = self.watcher.view().unwrap_or_default();
        let attachment = view.volume(volume).and_then(|volume| volume.attachment_to(self.watcher.key()));
        if let Some(attachment) = attachment.filter(|attachment| !attachment.servers.is_empty()) {
            return attachment.servers.clone();
        }
        let advertised =
            view.device(self.device).and_then(|device| view.machine(device.server)?.address.clone());
        let mut known: Vec<_> = self.configured.iter().cloned().chain(advertised).collect();
        known.dedup();
        known
    }

    async fn connect(&self, volume: VolumeId) -> Result<Controller, DialError> {
        // A new host name each time: sessions do the fencing, so the target need not wait for the last host.
        let options = Options {
            // The link's own MACs cover the data.
            digests: Digests { data: false, ..Digests::ALL },
            keep_alive_timeout: SILENCE,
            connect_timeout: SILENCE,
            io_queues: u16::try_from(WorkerCount::MAX + 1).map_err(unreachable)?,
            ..Options::new(hazel_link::subsystem(self.device))
        };
        let mut causes = Vec::new();
        for server in self.addresses(volume) {
            let resolved = server.resolve().await.map_err(|error| causes.push(Causes(&error).to_string()));
            for address in resolved.into_iter().flatten() {
                let address = Endpoint { transport: transport_of(&server), address };
                causes.push(match Controller::connect(address, options.clone()).await {
                    Ok(controller) => return Ok(controller),
                    Err(host::Error::Refused(status)) if !status.is_retryable() => {
                        format!("{address} does not serve device {}: {status}", self.device)
                    }
                    Err(other) => format!("{address}: {other}"),
                });
            }
        }
        let unknown = || format!("the server of device {} has no address", self.device);
        Err(DialError::Unreachable(if causes.is_empty() { unknown() } else { causes.join("; ") }))
    }

    /// Closes a connection once a view no longer accepts its server. One whose volume is detached stays for its flush.
    async fn hold_while_trusted(
        self,
        _controller: Controller,
        server: Peer,
        volume: VolumeId,
        mut views: watch::Receiver<Option<Arc<View>>>,
    ) {
        while views.changed().await.is_ok() {
            let is_listed = views.borrow().as_ref().is_some_and(|view| view.volume(volume).is_some());
            if is_listed && self.check(&server, volume).is_err() {
                break;
            }
        }
    }

    /// It must be the disk's own server, and run what both the deployment and the tenant accept.
    fn check(&self, server: &Peer, volume: VolumeId) -> Result<(), DialError> {
        let view = self.watcher.view().unwrap_or_default();
        let tenant = view.volume(volume).and_then(|volume| view.tenant_of(volume));
        let cause = match tenant.zip(view.device(self.device)) {
            None => return Err(DialError::Unreachable("the volume is no longer attached".into())),
            Some((_, device)) if device.server != server.key() => {
                format!("device {} is not its own", self.device)
            }
            Some((tenant, _)) => match view.admit_for(tenant, server) {
                Ok(()) => return Ok(()),
                Err(distrust) => Causes(&distrust).to_string(),
            },
        };
        let refusal = format!("refusing {server}: {cause}");
        self.watcher.broker().report_refusal(&refusal);
        Err(DialError::Unreachable(refusal))
    }
}

impl Dialer for NvmeDialer {
    type Connection = hazel_rt::Task<()>;
    type Ticket = host::Ticket;

    async fn dial(&self, hello: Hello) -> Result<Dialed<Self>, DialError> {
        let (_turn, identity) = (self.turns.0.acquire().await, self.watcher.identity());
        let controller = self.connect(hello.volume).await?;
        let mut tunnel = ClientTunnel::new(identity.client_config(Role::Remote), Role::Remote.server_name())
            .map_err(unreachable)?;
        let mut unsaid = Some(hello);
        let answer = loop {
            if let Some(hello) = unsaid.take_if(|_| !tunnel.tls().is_handshaking()) {
                let binding = Side::Client.binding(tunnel.tls()).map_err(unreachable)?;
                tunnel
                    .greet(hello, &identity.evidence(binding).await.map_err(unreachable)?)
                    .map_err(unreachable)?;
            }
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
                break answer;
            }
        };
        let server = Peer::verify(tunnel.tls(), Side::Server, Some(&answer.evidence)).map_err(unreachable)?;
        let views = self.watcher.subscribe();
        self.check(&server, hello.volume)?;
        let (welcome, secret, ticket) =
            (answer.message?, tunnel.secret().map_err(unreachable)?, controller.ticket());
        let connection =
            hazel_rt::spawn(self.clone().hold_while_trusted(controller, server, hello.volume, views));
        Ok(Dialed { ticket, connection, secret, welcome })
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
