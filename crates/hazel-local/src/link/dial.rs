//! Starts sessions with a storage server over NVMe/TCP or NVMe/RDMA.

use std::rc::Rc;
use std::sync::Arc;

use hazel_catalog::View;
use hazel_control::{CatalogWatcher, Peer, Role, Side};
use hazel_core::{DeviceId, VolumeId};
use hazel_link::{
    ClientTunnel, Greeting, Hello, SECURITY_CHUNK, SECURITY_PROTOCOL, SessionNumber, SessionRefusal, Welcome,
};
use hazel_nvmf::Status;
use hazel_nvmf::host::{self, Controller};
use hazel_service::{Address, Causes, Shutdown};

use super::connection::{Connection, Connections};
use super::queues::SessionTicket;
use crate::policy::PolicyCheck;
use crate::{DialError, Dialed, Dialer};

#[derive(Clone)]
pub(crate) struct NvmeDialer {
    pub(crate) watcher: Arc<CatalogWatcher>,
    pub(crate) configured: Option<Address>,
    pub(crate) device: DeviceId,
    pub(crate) connections: Rc<Connections>,
}

/// A session, which ends when this is dropped.
pub(crate) struct SessionGuard {
    ended: Shutdown,
    _connection: Rc<Connection>,
    _trust_check: hazel_rt::Task<()>,
}

impl Drop for SessionGuard {
    fn drop(&mut self) {
        self.ended.request();
    }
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

    /// Runs a session's TLS handshake, and says `hello` inside it.
    async fn handshake(
        &self,
        controller: &Controller,
        session: SessionNumber,
        hello: Hello,
    ) -> Result<(ClientTunnel, Greeting<Welcome>), DialError> {
        let (identity, mut unsaid) = (self.watcher.identity(), Some(hello));
        let mut tunnel = ClientTunnel::new(identity.client_config(Role::Remote), Role::Remote.server_name())
            .map_err(unreachable)?;
        loop {
            if let Some(hello) = unsaid.take_if(|_| !tunnel.tls().is_handshaking()) {
                let binding = Side::Client.binding(tunnel.tls()).map_err(unreachable)?;
                tunnel
                    .greet(hello, &identity.evidence(binding).await.map_err(unreachable)?)
                    .map_err(unreachable)?;
            }
            let output = tunnel.take_output().map_err(unreachable)?;
            if !output.is_empty() {
                match controller.security_send(SECURITY_PROTOCOL, session, &output).await {
                    Err(host::Error::Failed(Status::INVALID_FIELD)) => {
                        return Err(SessionRefusal::Version.into());
                    }
                    sent => sent.map_err(unreachable)?,
                }
                continue;
            }
            let input = controller
                .security_receive(SECURITY_PROTOCOL, session, SECURITY_CHUNK)
                .await
                .map_err(unreachable)?;
            if input.is_empty() {
                return Err(DialError::Unreachable("the handshake has stalled".into()));
            }
            if let Some(answer) = tunnel.receive(&input).map_err(unreachable)? {
                return Ok((tunnel, answer));
            }
        }
    }

    /// Checks that a peer is the disk's own server, and runs what both the deployment and the tenant accept. What it returns
    /// completes once that is no longer so.
    fn check(&self, server: Peer, volume: VolumeId) -> Result<impl Future<Output = ()> + use<>, DialError> {
        let (mut views, device, key) = (self.watcher.subscribe(), self.device, server.key());
        let view = views.current().unwrap_or_default();
        let tenant = view
            .volume(volume)
            .and_then(|volume| view.tenant_of(volume))
            .filter(|_| view.device(device).is_some());
        let tenant =
            tenant.ok_or_else(|| DialError::Unreachable("the volume is no longer attached".into()))?;
        let not_its_own = format!("refusing {server}: device {device} is not its own");
        let policy =
            PolicyCheck { watcher: self.watcher.clone(), tenant: tenant.name.clone(), peers: vec![server] };
        let refusal = move |view: &View| match view.device(device) {
            Some(listed) if listed.server != key => Some(not_its_own.clone()),
            _ => policy.refusal(view),
        };
        if let Some(refusal) = refusal(&view) {
            self.watcher.broker().report_refusal(&refusal);
            return Err(DialError::Unreachable(refusal));
        }
        Ok(views.until(move |view| refusal(view).is_some()))
    }
}

impl Dialer for NvmeDialer {
    type Connection = SessionGuard;
    type Ticket = SessionTicket;

    async fn dial(&self, hello: Hello) -> Result<Dialed<Self>, DialError> {
        let servers = self.addresses(hello.volume);
        let (connection, session) =
            self.connections.join(self.device, &servers).await.map_err(DialError::Unreachable)?;
        let turn = connection.handshakes.acquire().await;
        let (tunnel, answer) = self.handshake(&connection.controller, session, hello).await?;
        connection.note_answer();
        drop(turn);

        let server = Peer::verify(tunnel.tls(), Side::Server, Some(&answer.evidence)).map_err(unreachable)?;
        let distrusted = self.check(server, hello.volume)?;
        let (welcome, secret) = (answer.message?, tunnel.secret().map_err(unreachable)?);
        let ticket = SessionTicket { queues: connection.queues.clone(), session, ended: Shutdown::new() };
        let ended = ticket.ended.clone();
        let trust_check = hazel_rt::spawn(async move {
            distrusted.await;
            ended.request();
        });
        let connection =
            SessionGuard { ended: ticket.ended.clone(), _connection: connection, _trust_check: trust_check };
        Ok(Dialed { ticket, connection, secret, welcome })
    }
}
