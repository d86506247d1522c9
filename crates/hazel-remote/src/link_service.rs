//! Serves sessions as NVMe controllers.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use futures_lite::future::or;
use hazel_buf::Buf;
use hazel_control::{CatalogWatcher, Peer, Role, Side};
use hazel_core::MAX_SECTORS;
use hazel_link::{Greeting, Hello, SECURITY_PROTOCOL, Server, ServerTunnel};
use hazel_nvmf::target::{
    self, Access, ControllerHandle, Handler, Namespace, Reply, Service, Subsystem, Target,
};
use hazel_nvmf::{Command, Payload, Status, Uuid};
use hazel_service::Failure;
use rustls::ServerConfig;
use tokio::sync::Mutex;

use crate::Arrival;
use crate::authorizer::{Authorizer, Requester};
use crate::device::Device;
use crate::permits::Permits;

/// How long a controller may exist without a session.
const HANDSHAKE_TIME: Duration = Duration::from_secs(30);

/// Where gateways reach the disks.
pub(crate) struct Link {
    pub(crate) target: Target,
    pub(crate) watcher: Arc<CatalogWatcher>,
}

/// One disk's subsystem there.
pub(crate) struct LinkDoor {
    subsystem: Subsystem,
    guard: Arc<Authorizer>,
}

impl Link {
    pub(crate) fn open(&self, device: &Arc<Device>, permits: Permits) -> Result<LinkDoor, Failure> {
        let guard = Arc::new(Authorizer::new(device.clone(), self.watcher.clone(), permits));
        // Host names prove nothing here: a session needs a certificate. Each has a size of its own.
        let subsystem = self.target.add_subsystem(hazel_link::subsystem(device.id), Access::ANY_HOST)?;
        let uuid = Uuid::from_bytes(device.id.to_bytes());
        let namespace = Namespace { uuid, blocks: MAX_SECTORS, metadata_size: hazel_link::METADATA_SIZE };
        let tls = self.watcher.identity().server_config(&[Role::Local]);
        subsystem.serve(namespace, LinkService { guard: guard.clone(), tls })?;
        Ok(LinkDoor { subsystem, guard })
    }
}

impl LinkDoor {
    /// Ends sessions as the broker takes them back, for ever.
    pub(crate) async fn guard<T>(&self) -> T {
        let enforcing = async {
            let mut views = self.guard.watcher.subscribe();
            loop {
                drop(views.changed().await);
                self.guard.enforce(None).await;
            }
        };
        // Neither waits for the other, since a session's last command and the anchor can both be slow.
        let saving = async {
            let mut views = self.guard.watcher.subscribe();
            loop {
                let view = views.borrow_and_update().clone();
                if let Some(view) = view {
                    self.guard.permits.save(&view).await;
                }
                drop(views.changed().await);
            }
        };
        or(enforcing, saving).await
    }

    pub(crate) fn close(self) {
        drop(self.subsystem.remove());
    }
}

struct LinkService {
    guard: Arc<Authorizer>,
    tls: Arc<ServerConfig>,
}

struct Controller {
    handle: ControllerHandle,
    guard: Arc<Authorizer>,
    arrival: Arrival,
    tunnel: Mutex<ServerTunnel>,
    established: Arc<OnceLock<Arc<Requester>>>,
}

impl Service for LinkService {
    type Session = Controller;

    fn open_session(&self, handle: ControllerHandle) -> Result<Controller, Status> {
        let tunnel = ServerTunnel::new(self.tls.clone()).map_err(|_| Status::INTERNAL_ERROR)?;
        let established = Arc::<OnceLock<_>>::default();
        let (watched, progress, guard) = (handle.clone(), Arc::downgrade(&established), self.guard.clone());
        hazel_rt::spawn(async move {
            let overdue = hazel_rt::timeout(HANDSHAKE_TIME, watched.ended()).await.is_err();
            if overdue && progress.upgrade().is_some_and(|established| established.get().is_none()) {
                guard.log_refusal("it did not start a session in time");
                watched.end();
            }
        })
        .detach();
        let (arrival, guard) = (self.guard.sessions.arrival(), self.guard.clone());
        Ok(Controller { handle, arrival, guard, tunnel: Mutex::new(tunnel), established })
    }
}

impl Controller {
    async fn greet(&self, tunnel: &mut ServerTunnel, greeting: Greeting<Hello>) -> Result<(), Failure> {
        let peer = Peer::verify(tunnel.tls(), Side::Client, Some(&greeting.evidence))?;
        let evidence = self.guard.watcher.identity().evidence(Side::Server.binding(tunnel.tls())?).await?;
        let admitted = async {
            Ok((greeting.message?, self.guard.admit(self.arrival, &peer, greeting.message?).await?))
        };
        match admitted.await {
            Ok((hello, (session, welcome, witness))) => {
                let (secret, controller) = (tunnel.answer(Ok(welcome), &evidence)?, self.handle.clone());
                let requester = self.established.get_or_init(|| {
                    Arc::new(Requester { session, secret, peer, hello, controller, witness })
                });
                self.guard.watch(requester).await;
            }
            Err(refusal) => drop(tunnel.answer(Err(refusal), &evidence)?),
        }
        Ok(())
    }

    fn deny(&self, cause: impl std::fmt::Display) -> Status {
        self.guard.log_refusal(cause);
        Status::ACCESS_DENIED
    }
}

fn check_protocol(command: &Command) -> Result<(), Status> {
    if command.dword(10).to_be_bytes()[0] == SECURITY_PROTOCOL { Ok(()) } else { Err(Status::INVALID_FIELD) }
}

impl target::Session for Controller {
    type Handler = Queue;

    /// The target opens each queue ID once, so no replay window ever starts afresh under the same key.
    fn open_queue(self: &Arc<Self>, queue_id: u16) -> Result<Queue, Status> {
        let requester = self.established.get().ok_or(Status::COMMAND_SEQUENCE_ERROR)?.clone();
        Ok(Queue { server: Server::new(&requester.secret, queue_id), guard: self.guard.clone(), requester })
    }

    async fn security_send(&self, command: &Command, data: Buf) -> Result<(), Status> {
        check_protocol(command)?;
        let mut tunnel = self.tunnel.lock().await;
        match tunnel.receive(&data).map_err(|cause| self.deny(cause))? {
            Some(greeting) => self.greet(&mut tunnel, greeting).await.map_err(|cause| self.deny(cause)),
            None => Ok(()),
        }
    }

    async fn security_receive(&self, command: &Command, max_len: usize) -> Result<Buf, Status> {
        check_protocol(command)?;
        Ok(Buf::copy_from(&self.tunnel.lock().await.take_output(max_len).map_err(|cause| self.deny(cause))?))
    }
}

struct Queue {
    server: Server,
    guard: Arc<Authorizer>,
    requester: Arc<Requester>,
}

impl Handler for Queue {
    async fn execute(&self, command: &Command, payload: Payload) -> Reply {
        let mut outcome = self.requester.session.execute(&self.server, command, payload).await;
        if let Some(witness) =
            self.requester.witness.as_ref().filter(|_| outcome.is_ok() && hazel_link::is_flush(command))
        {
            let witnessed = async {
                witness.after_flush().await;
                true
            };
            let ended = async {
                self.requester.controller.ended().await;
                false
            };
            if !Box::pin(or(witnessed, ended)).await {
                // Unsigned, in case it is still sent.
                outcome = Ok(Status::COMMAND_SEQUENCE_ERROR.into());
            }
        }
        outcome.unwrap_or_else(|violation| {
            self.guard.log_refusal(violation);
            self.requester.controller.end();
            Status::ACCESS_DENIED.into()
        })
    }
}
