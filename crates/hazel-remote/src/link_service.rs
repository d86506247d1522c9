//! Serves sessions as NVMe controllers.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use hazel_buf::Buf;
use hazel_core::Key;
use hazel_link::{Hello, Refusal, SECURITY_PROTOCOL, Server, ServerTunnel, TunnelError};
use hazel_nvmf::target::{self, ControllerHandle, Handler, Reply, Service};
use hazel_nvmf::{Command, Payload, Status};
use hazel_service::RateLimit;
use rustls::ServerConfig;
use tokio::sync::Mutex;

use crate::anchor_file::AnchorFile;
use crate::disk_file::DiskFile;
use crate::{Arrival, Session, Sessions};

/// How long a controller may exist without a session.
const HANDSHAKE_TIME: Duration = Duration::from_secs(30);

static REFUSALS: RateLimit = RateLimit::new();

fn log_refusal(cause: &dyn std::fmt::Display) {
    if let Some(suppressed) = REFUSALS.admit() {
        tracing::warn!(suppressed, "refusing a peer: {cause}");
    }
}

pub(crate) struct LinkService {
    pub(crate) sessions: Arc<Sessions<DiskFile, AnchorFile>>,
    pub(crate) tls: Arc<ServerConfig>,
}

type Established = Arc<(Session<DiskFile, AnchorFile>, Key)>;

pub(crate) struct Controller {
    handle: ControllerHandle,
    sessions: Arc<Sessions<DiskFile, AnchorFile>>,
    arrival: Arrival,
    tunnel: Mutex<ServerTunnel>,
    established: Arc<OnceLock<Established>>,
}

impl Service for LinkService {
    type Session = Controller;

    fn open_session(&self, handle: ControllerHandle) -> Result<Controller, Status> {
        let tunnel = ServerTunnel::new(self.tls.clone()).map_err(|_| Status::INTERNAL_ERROR)?;
        let established = Arc::<OnceLock<_>>::default();
        let (watched, progress) = (handle.clone(), Arc::downgrade(&established));
        hazel_rt::spawn(async move {
            let overdue = hazel_rt::timeout(HANDSHAKE_TIME, watched.ended()).await.is_err();
            if overdue && progress.upgrade().is_some_and(|established| established.get().is_none()) {
                log_refusal(&"it did not start a session in time");
                watched.end();
            }
        })
        .detach();
        Ok(Controller {
            handle,
            arrival: self.sessions.arrival(),
            sessions: self.sessions.clone(),
            tunnel: Mutex::new(tunnel),
            established,
        })
    }
}

impl Controller {
    async fn greet(
        &self,
        tunnel: &mut ServerTunnel,
        hello: Result<Hello, Refusal>,
    ) -> Result<(), TunnelError> {
        match async { self.sessions.admit(self.arrival, hello?).await }.await {
            Ok((session, welcome)) => {
                let secret = tunnel.answer(Ok(welcome))?;
                self.established.get_or_init(|| Arc::new((session, secret)));
            }
            Err(refusal) => {
                log_refusal(&format_args!("it asked this server for a session, but {refusal}"));
                tunnel.answer(Err(refusal))?;
            }
        }
        Ok(())
    }
}

fn check_protocol(command: &Command) -> Result<(), Status> {
    if command.dword(10).to_be_bytes()[0] == SECURITY_PROTOCOL { Ok(()) } else { Err(Status::INVALID_FIELD) }
}

fn deny(error: TunnelError) -> Status {
    log_refusal(&error);
    Status::ACCESS_DENIED
}

impl target::Session for Controller {
    type Handler = Queue;

    /// The target opens each queue ID once, so no replay window ever starts afresh under the same key.
    fn open_queue(self: &Arc<Self>, queue_id: u16) -> Result<Queue, Status> {
        let established = self.established.get().ok_or(Status::COMMAND_SEQUENCE_ERROR)?.clone();
        Ok(Queue { server: Server::new(&established.1, queue_id), handle: self.handle.clone(), established })
    }

    async fn security_send(&self, command: &Command, data: Buf) -> Result<(), Status> {
        check_protocol(command)?;
        let mut tunnel = self.tunnel.lock().await;
        match tunnel.receive(&data).map_err(deny)? {
            Some(hello) => self.greet(&mut tunnel, hello).await.map_err(deny),
            None => Ok(()),
        }
    }

    async fn security_receive(&self, command: &Command, max_len: usize) -> Result<Buf, Status> {
        check_protocol(command)?;
        Ok(Buf::copy_from(&self.tunnel.lock().await.take_output(max_len).map_err(deny)?))
    }
}

pub(crate) struct Queue {
    server: Server,
    handle: ControllerHandle,
    established: Established,
}

impl Handler for Queue {
    async fn execute(&self, command: &Command, payload: Payload) -> Reply {
        self.established.0.execute(&self.server, command, payload).await.unwrap_or_else(|violation| {
            log_refusal(&violation);
            self.handle.end();
            Status::ACCESS_DENIED.into()
        })
    }
}
