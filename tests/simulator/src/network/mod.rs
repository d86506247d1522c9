//! The network between `hazel-local` and `hazel-remote`, at the level of NVMe commands and completions.
//!
//! The handshake stands in for TLS: its messages can be lost or delayed, but not forged or repeated.

mod attacks;
mod controller;

use std::cell::{Cell, RefCell};
use std::rc::{Rc, Weak};
use std::time::Duration;

use attacks::Recorded;
pub(crate) use controller::Controllers;
use futures_lite::future::or;
use hazel_buf::SharedBuf;
use hazel_core::Key;
use hazel_link::{Hello, Transport};
use hazel_local::{DialError, Dialed, Dialer, Ticket};
use hazel_nvmf::host::{self, Completion};
use hazel_nvmf::{Command, Payload, opcode};
use tokio::sync::{Notify, Semaphore, mpsc, oneshot};

use crate::disk::Trouble;
use crate::executor::{Owner, note};
use crate::totals::Event;
use crate::world::World;

/// How long it takes at most to notice that the other end is gone.
const SILENCE: Duration = Duration::from_secs(5);
pub(crate) const LONGEST_DELAY: Duration = Duration::from_secs(30);
/// The queue that an uplink opens first, and resends on.
const RESEND_QUEUE: u16 = 1;

#[derive(Default)]
pub(crate) struct Network {
    pub(crate) losses: Trouble,
    pub(crate) attacks: Trouble,
    connections: RefCell<Vec<Weak<Connection>>>,
    recorded: RefCell<Recorded>,
}

/// One NVMe controller, as the host and the network see it.
struct Connection {
    id: u64,
    volume: usize,
    /// Whether it carries nothing any more.
    severed: Cell<bool>,
    /// Whether the host knows that it is over.
    closed: Cell<bool>,
    on_close: Notify,
}

impl Connection {
    fn close(&self) {
        self.closed.set(true);
        self.on_close.notify_waiters();
    }

    async fn closed(&self) -> host::Error {
        if !self.closed.get() {
            self.on_close.notified().await;
        }
        host::Error::Disconnected
    }

    /// Waits for an answer, which may never come, or for the connection to close.
    async fn answer<T>(&self, answer: impl Future<Output = Option<T>>) -> Result<T, host::Error> {
        let answer = async {
            match answer.await {
                Some(answer) => Ok(answer),
                None => std::future::pending().await,
            }
        };
        or(async { Err(self.closed().await) }, answer).await
    }
}

/// A command on its way, with the way back.
#[derive(Clone)]
struct Capsule {
    connection: Rc<Connection>,
    queue: u16,
    command: Command,
    payload: Payload<SharedBuf>,

    replies: mpsc::UnboundedSender<Completion>,
}

impl World {
    /// Runs `arrive` at the other end, late or never.
    fn carry(self: &Rc<Self>, connection: &Rc<Connection>, arrive: impl FnOnce(&Rc<Self>) + 'static) {
        let random = &self.sim.random;
        let mut delay = random.duration(self.plan.network_latency);
        if connection.severed.get() {
            return;
        }
        if self.network.losses.strikes(&self.sim) {
            note!(self.sim, "network: mistreats a message of connection {}", connection.id);
            match random.within(0..6) {
                0 => return self.sim.count(Event::Dropped),
                1 => return self.cut(connection),
                // The host gives up on the connection while the message is still on its way.
                2 | 3 => self.hang_up(connection),
                _ => {}
            }
            self.sim.count(Event::Delayed);
            delay = self.long_delay();
        }
        self.after(delay, arrive);
    }

    fn long_delay(&self) -> Duration {
        LONGEST_DELAY / (1 << self.sim.random.within(0..16))
    }

    fn after(self: &Rc<Self>, delay: Duration, action: impl FnOnce(&Rc<Self>) + 'static) {
        self.spawn(Owner::Nobody, async move |world| {
            world.sim.sleep(delay).await;
            action(world);
        });
    }

    /// Lets the host find out, sooner or later, that a connection is over.
    fn hang_up(self: &Rc<Self>, connection: &Rc<Connection>) {
        let most = if self.sim.random.one_in(4) { SILENCE } else { self.plan.network_latency };
        let connection = connection.clone();
        self.after(self.sim.random.duration(most), move |_| connection.close());
    }

    fn cut(self: &Rc<Self>, connection: &Rc<Connection>) {
        note!(self.sim, "network: cuts connection {}", connection.id);
        self.sim.count(Event::Cut);
        connection.severed.set(true);
        self.hang_up(connection);
    }

    pub(crate) fn cut_any_connection(self: &Rc<Self>) {
        let mut open: Vec<_> = self.network.connections.borrow().iter().filter_map(Weak::upgrade).collect();
        open.retain(|connection| !connection.closed.get());
        if let Some(connection) = self.sim.random.pick_any(&open) {
            self.cut(&connection);
        }
    }

    fn send(self: &Rc<Self>, capsule: Capsule) {
        self.carry(&capsule.connection.clone(), |world| world.receive(capsule));
    }

    fn send_reply(self: &Rc<Self>, capsule: &Capsule, completion: Completion) {
        let replies = capsule.replies.clone();
        self.carry(&capsule.connection, move |_| {
            // The host may have its answer already, or have given up.
            let _ = replies.send(completion);
        });
    }
}

pub(crate) struct SimDialer(pub(crate) Rc<World>);

/// Closes the host's end when dropped. The server's end stays open, as an adversary would keep it.
pub(crate) struct HostEnd(Rc<Connection>);

impl Drop for HostEnd {
    fn drop(&mut self) {
        self.0.close();
    }
}

impl SimDialer {
    /// Runs `serve` at the server, and waits for what it sends back.
    async fn exchange<T: 'static>(
        &self,
        connection: &Rc<Connection>,
        serve: impl AsyncFnOnce(&Rc<World>) -> Option<T> + 'static,
    ) -> Result<T, DialError> {
        let ((sender, receiver), back) = (oneshot::channel(), connection.clone());
        self.0.carry(connection, |world| {
            world.spawn(world.server_owner(), async move |world| match serve(world).await {
                Some(answer) => world.carry(&back, |_| _ = sender.send(answer)),
                None => world.hang_up(&back),
            });
        });
        let answer = connection.answer(async { receiver.await.ok() }).await;
        answer.map_err(|error| DialError::Unreachable(error.to_string()))
    }
}

impl Dialer for SimDialer {
    type Connection = HostEnd;
    type Ticket = SimTicket;

    async fn dial(&self, hello: Hello) -> Result<Dialed<Self>, DialError> {
        let (world, id) = (&self.0, self.0.sim.tick());
        let connection = Rc::new(Connection {
            id,
            volume: hello.volume.to_bytes()[0].into(),
            severed: false.into(),
            closed: false.into(),
            on_close: Notify::new(),
        });
        world.network.connections.borrow_mut().push(Rc::downgrade(&connection));
        let (end, accepted) = (HostEnd(connection.clone()), connection.clone());
        self.exchange(&connection, async move |world| world.accept(accepted)).await?;

        note!(world.sim, "gateway: says {hello:?} on connection {id}");
        let secret = world.sim.random.bytes();
        let welcome =
            self.exchange(&connection, async move |world| world.greet(id, hello, secret).await).await??;
        world.sim.count(Event::Session);
        let ticket = SimTicket { world: world.clone(), connection };
        Ok(Dialed { connection: end, ticket, secret: Key::from_bytes(&secret), welcome })
    }
}

#[derive(Clone)]
pub(crate) struct SimTicket {
    world: Rc<World>,
    connection: Rc<Connection>,
}

impl Ticket for SimTicket {
    type Transport = SimQueue;

    async fn open(&self, queue: u16) -> Result<SimQueue, host::Error> {
        let sim = &self.world.sim;
        let opened = async {
            sim.sleep(sim.random.duration(self.world.plan.network_latency)).await;
            Some(SimQueue { ticket: self.clone(), queue, slots: Semaphore::new(QUEUE_DEPTH) })
        };
        self.connection.answer(opened).await
    }

    fn closed(&self) -> impl Future<Output = host::Error> {
        self.connection.closed()
    }
}

/// A real queue has a depth too. Without one, a burst could be reordered by more than the replay window.
const QUEUE_DEPTH: usize = 1024;

pub(crate) struct SimQueue {
    ticket: SimTicket,
    queue: u16,
    slots: Semaphore,
}

impl Transport for SimQueue {
    async fn wait_for_room(&self, _: usize, _: bool) -> impl Sized {
        self.slots.acquire().await
    }

    async fn submit(
        &self,
        command: Command,
        payload: Payload<SharedBuf>,
        _: usize,
    ) -> Result<Completion, host::Error> {
        let SimTicket { world, connection } = &self.ticket;
        if connection.closed.get() {
            return Err(host::Error::Closed);
        }
        world.inspect(&payload);
        if self.queue == RESEND_QUEUE && command.opcode() == opcode::WRITE {
            world.sim.count(Event::Resend);
        }
        let (replies, mut received) = mpsc::unbounded_channel();
        let queue = self.queue;
        world.intercept(Capsule { connection: connection.clone(), queue, command, payload, replies });
        connection.answer(received.recv()).await
    }
}
