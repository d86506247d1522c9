//! The controller that a disk's volumes share. All of this lives on the thread that dials.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::rc::{Rc, Weak};
use std::sync::Arc;
use std::time::Instant;

use hazel_core::DeviceId;
use hazel_link::{HANDSHAKES, QUEUES_PER_THREAD, SHARED_QUEUE_DEPTH, SessionNumber};
use hazel_nvmf::host::{self, Controller, Options};
use hazel_nvmf::{Digests, Endpoint};
use hazel_service::{Address, Causes, WorkerCount};
use tokio::sync::{Mutex, Semaphore};

use super::queues::{Queues, SILENCE};
use crate::ports::transport_of;

/// It is closed once no session and no handshake holds it.
pub(super) struct Connection {
    pub(super) controller: Rc<Controller>,
    pub(super) queues: Arc<Queues>,
    /// A place for each handshake that the server runs at once.
    pub(super) handshakes: Semaphore,
    is_authenticated: Cell<bool>,
    last_session: Cell<SessionNumber>,
    _closer: hazel_rt::Task<()>,
}

impl Connection {
    async fn open(device: DeviceId, servers: &[Address]) -> Result<Self, String> {
        // A new host name each time: sessions do the fencing, so the target need not wait for the last host.
        let options = Options {
            // The link's own MACs cover the data.
            digests: Digests { data: false, ..Digests::ALL },
            keep_alive_timeout: SILENCE,
            connect_timeout: SILENCE,
            io_queues: WorkerCount::link_threads() * QUEUES_PER_THREAD,
            queue_depth: SHARED_QUEUE_DEPTH,
            ..Options::new(hazel_link::subsystem(device))
        };
        let mut causes = Vec::new();
        for server in servers {
            let resolved = server.resolve().await.map_err(|error| causes.push(Causes(&error).to_string()));
            for address in resolved.into_iter().flatten() {
                let address = Endpoint { transport: transport_of(server), address };
                causes.push(match Controller::connect(address, options.clone()).await {
                    Ok(controller) => return Ok(Self::over(controller)),
                    Err(host::Error::Refused(status)) if !status.is_retryable() => {
                        format!("{address} does not serve device {device}: {status}")
                    }
                    Err(other) => format!("{address}: {other}"),
                });
            }
        }
        Err(if causes.is_empty() {
            format!("the server of device {device} has no address")
        } else {
            causes.join("; ")
        })
    }

    fn over(controller: Controller) -> Self {
        let (queues, controller) = (Queues::new(controller.ticket()), Rc::new(controller));
        let (watched, closed) = (queues.clone(), controller.clone());
        let closer = hazel_rt::spawn(async move {
            watched.fail(watched.closed().await);
            closed.close();
        });
        let handshakes = Semaphore::new(HANDSHAKES[0]);
        Self {
            controller,
            queues,
            handshakes,
            is_authenticated: false.into(),
            last_session: 0.into(),
            _closer: closer,
        }
    }

    /// Absent if it has failed, or has used all its numbers.
    fn next_session(&self) -> Option<SessionNumber> {
        let number = self.last_session.get().checked_add(1).filter(|_| !self.queues.has_failed())?;
        self.last_session.set(number);
        Some(number)
    }

    /// Notes that the server has answered a hello, and so runs more handshakes at once from now on.
    pub(super) fn note_answer(&self) {
        if !self.is_authenticated.replace(true) {
            self.handshakes.add_permits(HANDSHAKES[1] - HANDSHAKES[0]);
        }
    }
}

#[derive(Default)]
struct Route {
    connection: Weak<Connection>,
    /// When the last attempt failed, and why.
    failure: Option<(Instant, String)>,
}

type Destination = (DeviceId, Vec<String>);

/// By the disk, and the addresses at which it is looked for.
#[derive(Default)]
pub(crate) struct Connections(RefCell<BTreeMap<Destination, Rc<Mutex<Route>>>>);

impl Connections {
    /// A connection to a disk, and the number for a new session there. Those who ask together share one attempt.
    pub(super) async fn join(
        &self,
        device: DeviceId,
        servers: &[Address],
    ) -> Result<(Rc<Connection>, SessionNumber), String> {
        let (asked, route) =
            (Instant::now(), self.route((device, servers.iter().map(Address::to_string).collect())));
        let mut route = route.lock().await;
        let joined =
            |connection: Rc<Connection>| connection.next_session().map(|number| (connection, number));
        if let Some(joined) = route.connection.upgrade().and_then(joined) {
            return Ok(joined);
        }
        if let Some((_, cause)) = route.failure.as_ref().filter(|(failed, _)| *failed > asked) {
            return Err(cause.clone());
        }
        let opened = Connection::open(device, servers).await;
        let connection =
            Rc::new(opened.inspect_err(|cause| route.failure = Some((Instant::now(), cause.clone())))?);
        route.connection = Rc::downgrade(&connection);
        joined(connection).ok_or_else(|| "it has hung up".into())
    }

    fn route(&self, destination: Destination) -> Rc<Mutex<Route>> {
        let mut routes = self.0.borrow_mut();
        let is_used = |route: &Rc<Mutex<Route>>| {
            Rc::strong_count(route) > 1 || route.try_lock().is_ok_and(|it| it.connection.strong_count() > 0)
        };
        routes.retain(|_, route| is_used(route));
        routes.entry(destination).or_default().clone()
    }
}
