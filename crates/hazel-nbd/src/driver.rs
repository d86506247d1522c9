//! Runs the two phases of a connection on a socket.
//!
//! Four tasks share the transmission phase: one receives and starts jobs, one polls the jobs that had to wait,
//! one sends, and one watches the clock. So all the requests of one receive start before any of them is polled
//! again, and one send carries the replies of a whole tick.

use std::cell::{Cell, RefCell};
use std::future::{pending, poll_fn};
use std::io;
use std::ops::ControlFlow;
use std::rc::Rc;
use std::sync::{Arc, Weak};
use std::task::{Poll, Waker};
use std::time::Duration;

use futures_lite::FutureExt;
use hazel_buf::Buf;
use hazel_rt::net::{SendBatch, Stream};
use hazel_rt::serve::{self, BATCH_LEN, BURST_LEN, Budget, Signal, Slots, Turn};
use hazel_rt::{before_sleep, now, sleep, spawn, timeout, wake_next_tick};

use crate::channel::Channel;
use crate::handshake::{Conclusion, Handshake, Terms, Tls};
use crate::offered::Offered;
use crate::shared::{Peer, Shared};
use crate::transmission::{Done, Job, Ticket, Transmission};
use crate::wire::Violation;
use crate::witness::Witness;
use crate::{BLOCK_SIZE, Client, Error, Export, Writers};

/// How often a busy connection is reviewed. Time is counted in these steps, so that a client is not blamed for a
/// pause of this process.
const PATROL: Duration = Duration::from_millis(50);
/// How long a closing connection waits for the client to close too. Closing a socket with unread bytes resets
/// it, which could destroy the last replies.
const LINGER: Duration = Duration::from_millis(500);

const REPLACED: &str = "closed an NBD connection that makes changes, since a newer one does too";

/// Why a connection ends early.
#[derive(Debug, thiserror::Error)]
enum Loss {
    #[error(transparent)]
    Socket(#[from] io::Error),
    #[error(transparent)]
    Violation(#[from] Violation),
    #[error("TLS failed: {0}")]
    Tls(#[from] rustls::Error),
}

impl Loss {
    fn report<E>(self, server: &Shared<E>, peer: Peer) {
        match self {
            Self::Socket(error) => tracing::debug!(%peer, %error, "lost an NBD connection"),
            cause => server.warn(peer, format_args!("closed an NBD connection: {cause}")),
        }
    }
}

/// Returns once the socket is closed and the last job has finished.
pub(crate) async fn serve<E: Export>(server: Arc<Shared<E>>, stream: Stream, peer: Peer, number: u64) {
    let witness = Witness::of(&stream, peer, server.diagnostics.get());
    let is_replaceable = match server.limits.writers {
        Writers::One => true,
        Writers::ManyIfLocal => witness.is_none(),
        Writers::Many => false,
    };
    let client = Client::new(number, is_replaceable, witness);
    let mut channel = Channel::new(stream);
    let negotiated = async {
        let limited =
            timeout(server.limits.handshake_time, negotiate(&server, &mut channel, is_replaceable)).await;
        limited.unwrap_or(Err(Violation::SlowHandshake.into()))
    };
    let stopped = async {
        server.acceptor.stopped().await;
        Ok(None)
    };
    let outcome = stopped.or(negotiated).await;
    match outcome {
        Ok(Some(Choice { export, terms, early_bytes })) => {
            let Some(export) = export.upgrade().filter(|export| !export.removed.is_set()) else { return };
            let (_enrolment, opened) =
                (export.roster.enrol(client.clone()), Rc::new(export.open(client.clone())));
            let run = move |job: Job| {
                let opened = opened.clone();
                async move { job.run(&opened.blocks).await }
            };
            transmit(server, export.clone(), (channel, peer, client), terms, early_bytes, run).await;
        }
        Ok(None) => {}
        Err(loss) => loss.report(&server, peer),
    }
}

struct Choice<E> {
    /// Weak, so that a client which does not take its last reply cannot hold up a removal.
    export: Weak<Offered<E>>,
    terms: Terms,
    /// What the client has sent after its choice.
    early_bytes: Vec<u8>,
}

async fn negotiate<E>(
    server: &Shared<E>,
    channel: &mut Channel,
    is_replaceable: bool,
) -> Result<Option<Choice<E>>, Loss> {
    let send = async |channel: &Channel, output: &mut Vec<u8>| {
        let mut batch = SendBatch::new();
        batch.push_bytes(&std::mem::take(output));
        channel.send(batch).await.map(drop)
    };
    let (mut output, mut buf) = (Vec::new(), Buf::recycled(BLOCK_SIZE));
    let mut handshake =
        Handshake::new(if server.tls.is_some() { Tls::Due } else { Tls::Unavailable }, &mut output);
    if is_replaceable {
        handshake.forbid_multi_conn();
    }
    send(channel, &mut output).await?;
    loop {
        let received;
        (received, buf) = channel.stream.recv(buf, 0).await;
        let (mut arrived, mut opened) = (&buf[..received?], Vec::new());
        if arrived.is_empty() {
            return Ok(None);
        }
        while !arrived.is_empty() {
            let outcome = channel.open(&mut arrived);
            // TLS has messages of its own to send, among them the reason for a refusal.
            let sent = send(channel, &mut output).await;
            opened.extend_from_slice(&outcome?);
            sent?;
        }
        let mut input = &opened[..];
        while !input.is_empty() {
            let (conclusion, export) = {
                let exports = server.exports.read();
                match handshake.receive(&mut input, &exports, &mut output)? {
                    chose @ Some(Conclusion::Chose(index, _)) => {
                        (chose, Arc::downgrade(&exports[index].export))
                    }
                    other => (other, Weak::new()),
                }
            };
            send(channel, &mut output).await?;
            match (conclusion, &server.tls.as_ref().map(|tls| tls.lock().clone())) {
                (Some(Conclusion::Chose(_, terms)), _) => {
                    return Ok(Some(Choice { export, terms, early_bytes: input.to_vec() }));
                }
                (Some(Conclusion::StartTls), Some(config)) => channel.start_tls(config.clone())?,
                (Some(_), _) => {
                    channel.say_goodbye().await;
                    return Ok(None);
                }
                (None, _) => {}
            }
        }
    }
}

struct Driver<E, R, F> {
    server: Arc<Shared<E>>,
    export: Arc<Offered<E>>,
    channel: Channel,
    peer: Peer,
    client: Arc<Client>,
    run: R,
    slots: RefCell<Slots<Ticket, F>>,
    transmission: RefCell<Transmission<SendBatch>>,
    /// Once this is set, no job starts and nothing more is sent.
    is_closed: Cell<bool>,
    has_output: Signal,
    may_have_room: Signal,
    active: Signal,
}

async fn transmit<E: 'static, F: Future<Output = Result<Done, Error>> + 'static>(
    server: Arc<Shared<E>>,
    export: Arc<Offered<E>>,
    (channel, peer, client): (Channel, Peer, Arc<Client>),
    terms: Terms,
    early_bytes: Vec<u8>,
    run: impl Fn(Job) -> F + 'static,
) {
    let slots = Slots::new(poll_fn(|cx| Poll::Ready(cx.waker().clone())).await);
    let budget = Budget::new(export.memory.clone(), server.limits.connection_buffered_bytes);
    // The patrol asks again for a job that waits. The throttle makes up for a start that is late by so little.
    let (throttle, mut turn) = (export.throttle.clone(), Turn::default());
    let gate = move |bytes| {
        let has_passed = throttle.lets_pass(&mut turn, now(), bytes);
        if has_passed {
            turn = Turn::default();
        }
        has_passed
    };
    let driver = Rc::new(Driver {
        server,
        export,
        channel,
        peer,
        client,
        run,
        transmission: RefCell::new(Transmission::new(terms, budget, slots.slot_size()).behind(gate)),
        slots: RefCell::new(slots),
        is_closed: Cell::new(false),
        has_output: Signal::default(),
        may_have_room: Signal::default(),
        active: Signal::default(),
    });
    let socket = spawn(driver.clone().run_socket(early_bytes));
    poll_fn(|cx| {
        driver.poll_jobs(cx.waker());
        Poll::Pending
    })
    .or(socket)
    .await;
    poll_fn(|cx| {
        driver.poll_jobs(cx.waker());
        if driver.slots.borrow().running() == 0 { Poll::Ready(()) } else { Poll::Pending }
    })
    .await;
}

impl<E: 'static, R: Fn(Job) -> F + 'static, F: Future<Output = Result<Done, Error>> + 'static>
    Driver<E, R, F>
{
    /// Starts every job that can start, and wakes the tasks that this concerns.
    fn advance(&self, input: &mut &[u8]) {
        let (mut transmission, mut slots) = (self.transmission.borrow_mut(), self.slots.borrow_mut());
        if self.export.removed.is_set() || self.client.left.is_set() {
            self.close();
        }
        while !self.is_closed.get() {
            match transmission.next_job(input) {
                Ok(Some((ticket, job))) => {
                    if job.is_change() && self.export.roster.note_change(&self.client) > 0 {
                        self.server.warn(self.peer, REPLACED);
                    }
                    if self.client.left.is_set() {
                        return self.close();
                    }
                    if let Some(outcome) = slots.start(&ticket, || (self.run)(job)) {
                        transmission.complete(&ticket, outcome);
                    }
                }
                Ok(None) => break,
                Err(violation) => self.lose(violation),
            }
        }
        if transmission.has_output() {
            self.has_output.raise();
        } else if transmission.has_ended() && transmission.is_idle() {
            self.close();
        }
    }

    /// Goes on with whatever was waiting for memory.
    fn resume(&self) {
        self.advance(&mut &[][..]);
        self.may_have_room.raise();
    }

    /// `waker` is that of the task which calls this.
    fn poll_jobs(&self, waker: &Waker) {
        let complete = |ticket: &Ticket, outcome| {
            let mut transmission = self.transmission.borrow_mut();
            transmission.complete(ticket, outcome);
            if transmission.output().len() < BATCH_LEN {
                ControlFlow::Continue(())
            } else {
                ControlFlow::Break(())
            }
        };
        if self.slots.borrow_mut().poll_woken(complete).is_break() {
            wake_next_tick(waker);
        }
        self.resume();
    }

    fn close(&self) {
        if !self.is_closed.replace(true) {
            self.client.left.set();
        }
    }

    fn end_of_input(&self) {
        // A client that has said goodbye may still be reading.
        if !self.transmission.borrow().has_ended() {
            self.close();
        }
    }

    fn lose(&self, loss: impl Into<Loss>) {
        loss.into().report(&self.server, self.peer);
        self.close();
    }

    async fn run_socket(self: Rc<Self>, early_bytes: Vec<u8>) {
        let mut receiver = spawn(self.clone().receive(early_bytes));
        let sender = spawn(self.clone().send());
        let stop = async {
            self.server.acceptor.stopped().await;
            self.transmission.borrow_mut().stop();
            self.resume();
            pending().await
        };
        self.client.left.wait().or(self.export.removed.wait()).or(stop).or(self.patrol()).await;
        self.close();
        sender.cancel().await;
        self.may_have_room.raise();
        let linger = async {
            let _ = timeout(LINGER, self.channel.say_goodbye()).await;
            serve::finish_sending(&self.channel.stream);
            let _ = timeout(LINGER, &mut receiver).await;
        };
        linger.or(self.export.removed.wait()).await;
        self.channel.stream.shutdown();
        receiver.cancel().await;
    }

    async fn patrol(&self) {
        loop {
            self.active.wait().await;
            let mut quiet_rounds = 0;
            // A slot is freed only after a whole round without use.
            while quiet_rounds < 2 {
                sleep(PATROL).await;
                let verdict = self.transmission.borrow_mut().pass_time(PATROL, &self.server.limits);
                if let Err(violation) = verdict {
                    self.lose(violation);
                }
                self.slots.borrow_mut().trim();
                // A connection that reads no further would not see its end.
                if self.client.has_left() {
                    self.close();
                }
                // Other connections may have given memory back.
                self.resume();
                quiet_rounds = if self.transmission.borrow().is_idle() { quiet_rounds + 1 } else { 0 };
            }
        }
    }

    async fn receive(self: Rc<Self>, early_bytes: Vec<u8>) {
        let consume = async |mut input: &[u8]| loop {
            self.active.raise();
            self.advance(&mut input);
            if input.is_empty() || self.is_closed.get() {
                break;
            }
            self.may_have_room.wait().await;
        };
        self.export.roster.drained().or(self.client.left.wait()).await;
        consume(&early_bytes).await;
        drop(early_bytes);
        let open = async |mut arrived: &[u8]| {
            while !arrived.is_empty() && !self.is_closed.get() {
                match self.channel.open(&mut arrived) {
                    Ok(input) => consume(&input).await,
                    Err(error) => self.lose(error),
                }
            }
            if self.channel.has_ended() {
                self.end_of_input();
            }
        };
        // A limited connection would hold the loan while it waits.
        let borrow =
            || (!self.export.throttle.is_limited()).then(|| self.export.memory.borrow(BURST_LEN)).flatten();
        // Taking payloads directly makes large writes slower on a Unix socket.
        match serve::receive(&self.channel.stream, borrow, |_| (), open).await {
            Ok(()) => self.end_of_input(),
            Err(error) => self.lose(error),
        }
    }

    async fn send(self: Rc<Self>) {
        loop {
            while !self.transmission.borrow().has_output() {
                self.has_output.wait().await;
            }
            before_sleep().await;
            // Its jobs fail once it has left, which it must not take for the export's answer.
            if self.client.left.is_set() {
                return;
            }
            let full = self.transmission.borrow_mut().take_output();
            match self.channel.send(full).await {
                Ok(emptied) => self.transmission.borrow_mut().sent(emptied),
                Err(error) => return self.lose(error),
            }
            self.resume();
        }
    }
}
