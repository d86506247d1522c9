//! Serves each disk as an NVMe subsystem, on whose controllers gateways start a session for each volume.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};
use std::time::Duration;

use futures_lite::future::or;
use hazel_buf::Buf;
use hazel_control::{CatalogWatcher, Peer, Role, Side};
use hazel_core::MAX_SECTORS;
use hazel_link::{
    Greeting, HANDSHAKES, Hello, QueueName, SECURITY_PROTOCOL, Server, ServerTunnel, SessionNumber,
};
use hazel_nvmf::target::{
    self, Access, ControllerHandle, Handler, Namespace, Reply, Service, Subsystem, Target,
};
use hazel_nvmf::{Command, Payload, Status, Uuid};
use hazel_service::Failure;
use parking_lot::Mutex;
use rustls::ServerConfig;

use crate::Arrival;
use crate::authorizer::{Authorizer, GatewaySession};
use crate::device::Device;
use crate::permits::Permits;

/// How long a controller may exist without having had a session.
const HANDSHAKE_TIME: Duration = Duration::from_secs(30);

/// Where gateways reach the disks.
pub(crate) struct Link {
    pub(crate) target: Target,
    pub(crate) watcher: Arc<CatalogWatcher>,
}

/// One disk's subsystem there.
pub(crate) struct DiskSubsystem {
    subsystem: Subsystem,
    authorizer: Arc<Authorizer>,
}

impl Link {
    pub(crate) fn open(&self, device: &Arc<Device>, permits: Permits) -> Result<DiskSubsystem, Failure> {
        let authorizer = Arc::new(Authorizer::new(device.clone(), self.watcher.clone(), permits));
        // Host names prove nothing here: a session needs a certificate. Each has a size of its own.
        let subsystem = self.target.add_subsystem(hazel_link::subsystem(device.id), Access::ANY_HOST)?;
        let uuid = Uuid::from_bytes(device.id.to_bytes());
        let namespace = Namespace { uuid, blocks: MAX_SECTORS, metadata_size: hazel_link::METADATA_SIZE };
        let tls = self.watcher.identity().server_config(&[Role::Local]);
        subsystem.serve(namespace, LinkService { authorizer: authorizer.clone(), tls })?;
        Ok(DiskSubsystem { subsystem, authorizer })
    }
}

impl DiskSubsystem {
    /// Ends sessions as the broker takes them back, for ever.
    pub(crate) async fn follow_catalog<T>(&self) -> T {
        self.authorizer.follow_catalog().await
    }

    pub(crate) fn close(self) {
        // This only starts the removal. Closing the store waits for the commands that still run.
        drop(self.subsystem.remove());
    }
}

struct LinkService {
    authorizer: Arc<Authorizer>,
    tls: Arc<ServerConfig>,
}

struct Handshake {
    arrival: Arrival,
    tunnel: tokio::sync::Mutex<ServerTunnel>,
}

/// One connection of a gateway, or of a stranger.
struct Controller {
    handle: ControllerHandle,
    authorizer: Arc<Authorizer>,
    tls: Arc<ServerConfig>,
    handshakes: Mutex<BTreeMap<SessionNumber, Arc<Handshake>>>,
    is_authenticated: AtomicBool,
    has_had_session: Arc<AtomicBool>,
    /// A task holds each until it ends.
    sessions: Mutex<BTreeMap<SessionNumber, Weak<GatewaySession>>>,
}

impl Service for LinkService {
    type Session = Controller;

    fn open_session(&self, handle: ControllerHandle) -> Result<Controller, Status> {
        let has_had_session = Arc::<AtomicBool>::default();
        let (watched, progress, authorizer) =
            (handle.clone(), has_had_session.clone(), self.authorizer.clone());
        hazel_rt::spawn(async move {
            if hazel_rt::timeout(HANDSHAKE_TIME, watched.ended()).await.is_err()
                && !progress.load(Ordering::SeqCst)
            {
                authorizer.log_refusal("it did not start a session in time");
                watched.end();
            }
        })
        .detach();
        let (authorizer, tls, (handshakes, is_authenticated, sessions)) =
            (self.authorizer.clone(), self.tls.clone(), Default::default());
        Ok(Controller { handle, authorizer, tls, handshakes, is_authenticated, has_had_session, sessions })
    }
}

impl Controller {
    /// The handshake with this number, or a new one. The oldest makes way, since its gateway may have given it up.
    fn handshake(&self, number: SessionNumber) -> Result<Arc<Handshake>, Status> {
        let mut handshakes = self.handshakes.lock();
        if let Some(known) = handshakes.get(&number) {
            return Ok(known.clone());
        }
        if handshakes.len() >= HANDSHAKES[usize::from(self.is_authenticated.load(Ordering::SeqCst))] {
            let oldest = handshakes.values().map(|handshake| handshake.arrival).min();
            handshakes.retain(|_, handshake| Some(handshake.arrival) != oldest);
        }
        let tunnel = ServerTunnel::new(self.tls.clone()).map_err(|_| Status::INTERNAL_ERROR)?.into();
        let handshake = Handshake { arrival: self.authorizer.sessions.arrival(), tunnel };
        Ok(handshakes.entry(number).or_insert(handshake.into()).clone())
    }

    async fn greet(
        &self,
        (number, arrival): (SessionNumber, Arrival),
        tunnel: &mut ServerTunnel,
        greeting: Greeting<Hello>,
    ) -> Result<(), Failure> {
        let peer = Peer::verify(tunnel.tls(), Side::Client, Some(&greeting.evidence))?;
        self.is_authenticated.store(true, Ordering::SeqCst);
        let evidence =
            self.authorizer.watcher.identity().evidence(Side::Server.binding(tunnel.tls())?).await?;
        let admitted = async {
            Ok((greeting.message?, self.authorizer.admit(arrival, &peer, greeting.message?).await?))
        };
        match admitted.await {
            Ok((hello, (session, welcome, witness))) => {
                let (secret, controller, (ended, opened_queues)) =
                    (tunnel.answer(Ok(welcome), &evidence)?, self.handle.clone(), Default::default());
                let session = Arc::new(GatewaySession {
                    session,
                    secret,
                    peer,
                    hello,
                    arrival,
                    controller,
                    witness,
                    ended,
                    opened_queues,
                });
                self.keep(number, session.clone());
                self.authorizer.watch(&session).await;
            }
            Err(refusal) => _ = tunnel.answer(Err(refusal), &evidence)?,
        }
        Ok(())
    }

    /// Holds a session until it or this controller ends.
    fn keep(&self, number: SessionNumber, session: Arc<GatewaySession>) {
        self.has_had_session.store(true, Ordering::SeqCst);
        let mut sessions = self.sessions.lock();
        sessions.retain(|_, session| session.strong_count() > 0);
        sessions.insert(number, Arc::downgrade(&session));
        hazel_rt::spawn(async move {
            // A gateway does not say when it drops a session, which must not keep a stopped store in memory.
            or(or(session.ended.requested(), session.controller.ended()), session.session.outlived()).await;
            session.ended.request();
        })
        .detach();
    }

    fn session_number(&self, command: &Command) -> Result<SessionNumber, Status> {
        match command.dword(10).to_be_bytes() {
            [SECURITY_PROTOCOL, high, low, _] => Ok(SessionNumber::from_be_bytes([high, low])),
            _ => {
                self.authorizer.log_refusal(
                    "it speaks another version of the link protocol; upgrade gateways and servers together",
                );
                Err(Status::INVALID_FIELD)
            }
        }
    }

    fn deny(&self, number: SessionNumber, cause: impl std::fmt::Display) -> Status {
        self.handshakes.lock().remove(&number);
        self.authorizer.log_refusal(cause);
        Status::ACCESS_DENIED
    }
}

impl target::Session for Controller {
    type Handler = Queue;

    fn open_queue(self: &Arc<Self>, _: u16) -> Result<Queue, Status> {
        match self.has_had_session.load(Ordering::SeqCst) {
            true => Ok(Queue { controller: self.clone(), sessions: Rc::default() }),
            false => Err(Status::COMMAND_SEQUENCE_ERROR),
        }
    }

    async fn security_send(&self, command: &Command, data: Buf) -> Result<(), Status> {
        let number = self.session_number(command)?;
        let handshake = self.handshake(number)?;
        let mut tunnel = handshake.tunnel.lock().await;
        match tunnel.receive(&data).map_err(|cause| self.deny(number, cause))? {
            Some(greeting) => self
                .greet((number, handshake.arrival), &mut tunnel, greeting)
                .await
                .map_err(|cause| self.deny(number, cause)),
            None => Ok(()),
        }
    }

    async fn security_receive(&self, command: &Command, max_len: usize) -> Result<Buf, Status> {
        let number = self.session_number(command)?;
        let Some(handshake) = self.handshakes.lock().get(&number).cloned() else { return Ok(Buf::default()) };
        let mut tunnel = handshake.tunnel.lock().await;
        let output = tunnel.take_output(max_len).map_err(|cause| self.deny(number, cause))?;
        if tunnel.is_finished() {
            self.handshakes.lock().remove(&number);
        }
        Ok(Buf::copy_from(&output))
    }
}

/// One NVMe queue, which carries a queue of each session that has used it.
struct Queue {
    controller: Arc<Controller>,
    sessions: Rc<RefCell<BTreeMap<QueueName, Rc<SessionQueue>>>>,
}

struct SessionQueue {
    server: Server,
    gateway: Arc<GatewaySession>,
}

impl Queue {
    fn session_queue(&self, name: QueueName) -> Option<Rc<SessionQueue>> {
        if let Some(known) = self.sessions.borrow().get(&name) {
            return Some(known.clone());
        }
        let gateway = self.controller.sessions.lock().get(&name.session)?.upgrade()?;
        let queue =
            Rc::new(SessionQueue { server: gateway.open_queue(name.queue)?, gateway: gateway.clone() });
        self.sessions.borrow_mut().insert(name, queue.clone());
        let sessions = Rc::downgrade(&self.sessions);
        hazel_rt::spawn(async move {
            gateway.ended.requested().await;
            if let Some(sessions) = sessions.upgrade() {
                sessions.borrow_mut().remove(&name);
            }
        })
        .detach();
        Some(queue)
    }
}

impl Handler for Queue {
    async fn execute(&self, command: &Command, payload: Payload) -> Reply {
        // Unsigned, so the other end gives the session up too.
        let ended = || Status::COMMAND_SEQUENCE_ERROR.into();
        let Some(queue) = self.session_queue(QueueName::of(command)) else { return ended() };
        let SessionQueue { server, gateway } = &*queue;
        let outcome = gateway.session.execute(server, command, payload).await;
        if outcome.is_ok() && hazel_link::is_flush(command) && !gateway.await_witness().await {
            return ended();
        }
        outcome.unwrap_or_else(|violation| {
            self.controller.authorizer.log_refusal(violation);
            self.controller.handle.end();
            Status::ACCESS_DENIED.into()
        })
    }
}
