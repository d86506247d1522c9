//! One queue of any transport: from a command and its data to a completion.

use std::fmt::Display;
use std::net::SocketAddr;
use std::ops::ControlFlow;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::task::Waker;
use std::time::Instant;

use hazel_buf::{Buf, SharedBuf};
use hazel_rt::serve::{Budget, Loan, Turn};

use super::admin::Admin;
use super::authentication::Authentication;
use super::connect::{ConnectError, ConnectRequest};
use super::controller::{Association, Controller, Stage};
use super::executor::Executor;
use super::health::Tally;
use super::job::Job;
use super::lease::RENEWAL_INTERVAL;
use super::pacing::Pace;
use super::port::Port;
use super::registry::{Membership, Registry};
use super::served::Served;
use super::{BLOCK_SIZE, Reply};
use crate::payload::Layout;
use crate::spec::command::{CompletionEntry, Direction};
use crate::spec::fabrics::{CONNECT, MUST_AUTHENTICATE};
use crate::spec::{ADMIN_CAPSULE_DATA, admin_opcode};
use crate::tls::Peer;
use crate::{Command, Credentials, Payload, ProtocolError, Status, Transport};

/// The memory of a command's bookkeeping and of its reply's headers.
const COMMAND_OVERHEAD: usize = 256;
/// How many commands a peer may send without managing to connect.
const CONNECT_ATTEMPTS: u16 = 4;

/// Where a transport takes completions.
pub(super) trait Replies {
    /// Sends `data`, which `job.layout` describes, and then `entry`. Once that is done, the transport must
    /// give `job.charge` back to the budget.
    fn send(&mut self, job: &Job, entry: CompletionEntry, data: Option<&Payload<SharedBuf>>);

    /// Whether so much waits to be sent that it should go before more is made.
    fn is_full(&self) -> bool {
        false
    }
}

/// What a queue should be doing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Course {
    Serve,
    /// Take no more commands, but send the replies of those that have started.
    Finish,
    Close,
}

/// The part of a queue that completing a command changes.
#[derive(Default)]
struct Ring {
    id: u16,
    depth: u16,
    head: u16,
    /// Commands whose completions the host cannot have seen yet.
    outstanding: u16,
    /// Those of them that are complete.
    unsent: u16,
    /// Only on an I/O queue.
    served: Option<Arc<Served>>,
    /// Likewise.
    controller: Option<Arc<Controller>>,
    tally: Tally,
}

pub(super) struct Queue {
    pub(super) registry: Arc<Registry>,
    pub(super) peer: SocketAddr,
    pub(super) budget: Budget,
    /// When a review is due for housekeeping.
    pub(super) next_tidying: Instant,
    port: Port,
    waker: Waker,
    accepted: Instant,
    ring: Ring,
    had_commands: bool,
    /// Only on an I/O queue.
    pace: Option<Pace>,
    /// Whom TLS has proved the host to be.
    proved: Option<Box<Peer>>,
    authentication: Option<Box<Authentication>>,
    admin: Option<Box<Admin>>,
    executor: Option<Box<dyn Executor>>,
    /// Last, so that the handler is dropped before the controller learns that the queue is gone.
    membership: Option<Membership>,
}

impl Queue {
    /// `waker` is woken whenever [`Self::poll_commands`] has work.
    pub(super) fn new(
        registry: Arc<Registry>,
        port: Port,
        peer: SocketAddr,
        waker: Waker,
        now: Instant,
    ) -> Self {
        Self {
            budget: Budget::new(registry.pool.clone(), registry.limits.queue_buffered_bytes),
            registry,
            peer,
            port,
            waker,
            next_tidying: now,
            accepted: now,
            ring: Ring { depth: u16::MAX, ..Ring::default() },
            had_commands: false,
            pace: None,
            proved: None,
            authentication: None,
            admin: None,
            executor: None,
            membership: None,
        }
    }

    pub(super) fn controller(&self) -> Option<&Arc<Controller>> {
        self.membership.as_ref().map(|membership| &membership.controller)
    }

    /// Notes the end of a TLS handshake, which comes before any command.
    pub(super) fn secure(&mut self, peer: Peer) {
        (self.port.uses_tls, self.proved) = (true, Some(peer.into()));
    }

    /// Whether it has been connected as an I/O queue.
    pub(super) fn is_io(&self) -> bool {
        self.ring.served.is_some()
    }

    fn awaits_connect(&self) -> bool {
        self.membership.is_none() && self.authentication.is_none()
    }

    /// Warns about the peer, at a limited rate.
    pub(super) fn log(&self, reason: impl Display) {
        self.registry.refusals.warn(self.peer, reason);
    }

    pub(super) fn report_host(&self, reason: impl Display) {
        self.registry
            .host_observer
            .get()
            .inspect(|observer| observer(format_args!("{}: {reason}", self.peer)));
    }

    pub(super) fn in_capsule_len(&self) -> usize {
        match &self.ring.served {
            Some(served) => {
                self.registry.limits.in_capsule_len(self.port.transport, served.metadata_size.into())
            }
            None => ADMIN_CAPSULE_DATA,
        }
    }

    /// Takes a command off the submission queue, and works out its transfer.
    pub(super) fn accept(&mut self, command: Command) -> Result<Job, ProtocolError> {
        // Linux fills its queues to their first depth, even if it was advised a smaller one when it reconnected.
        let is_lenient = self.is_io() && self.port.transport == Transport::Tcp;
        if self.ring.outstanding
            >= if is_lenient { self.registry.limits.queue_depth } else { self.ring.depth }
        {
            return Err(ProtocolError::QueueOverflow);
        }
        if self.awaits_connect() && self.ring.head >= CONNECT_ATTEMPTS {
            return Err(ProtocolError::OutOfSequence);
        }
        let ring = &mut self.ring;
        ring.outstanding += 1;
        ring.head = if ring.head + 1 >= ring.depth { 0 } else { ring.head + 1 };
        self.had_commands = true;
        let planned = self.plan(&command);
        let layout = planned.unwrap_or_default();
        let slot_size = self.executor.as_ref().map_or(0, |executor| executor.slot_size());
        let charge =
            COMMAND_OVERHEAD + slot_size + footprint(layout.data_len()) + footprint(layout.metadata_len());
        Ok(Job { command, layout, charge, refusal: planned.err(), turn: Turn::default() })
    }

    fn plan(&self, command: &Command) -> Result<Layout, Status> {
        let (len, direction) = (command.transfer_len(), command.direction());
        if command.is_fused() || direction == Direction::Both && len > 0 {
            return Err(Status::INVALID_FIELD);
        }
        let limits = &self.registry.limits;
        let (layout, max_len) = match (&self.ring.served, command.fabrics_kind()) {
            (_, kind) if self.awaits_connect() != (kind == Some(CONNECT)) => {
                return Err(Status::COMMAND_SEQUENCE_ERROR);
            }
            (_, Some(CONNECT)) => (Layout::plain(len), ADMIN_CAPSULE_DATA),
            (_, Some(_)) if command.is_authentication() => (Layout::plain(len), ADMIN_CAPSULE_DATA),
            _ if self.membership.is_none() => return Err(Status::AUTHENTICATION_REQUIRED),
            (Some(_), Some(_)) => return Err(Status::INVALID_OPCODE),
            (Some(served), None) => {
                let (lba_size, metadata_size) = (served.presentation.lba_size(), served.metadata_size.into());
                let layout = match command.moves_blocks() {
                    true => Layout::blocks(command.block_count() as usize, lba_size, metadata_size),
                    false => Layout::plain(len),
                };
                (layout, limits.transfer_len(metadata_size))
            }
            (None, _) if command.opcode() == admin_opcode::GET_LOG_PAGE => {
                (Layout::plain(len), limits.transfer_bytes)
            }
            (None, _) => (Layout::plain(len), ADMIN_CAPSULE_DATA),
        };
        if len > max_len {
            Err(Status::INVALID_FIELD)
        } else if len != layout.wire_len() || direction == Direction::None && len > 0 {
            Err(Status::INVALID_DATA_LENGTH)
        } else {
            Ok(layout)
        }
    }

    /// Whether commands must wait, because another controller of the same host may still be writing.
    pub(super) fn is_paused(&self) -> bool {
        self.ring.controller.as_ref().is_some_and(|controller| controller.paused.load(SeqCst))
    }

    /// Whether a command may take its memory. It must wait out a pause, and then for its turn at the throttle.
    pub(super) fn may_start(&mut self, job: &mut Job, now: Instant) -> bool {
        if self.is_paused() {
            return false;
        }
        let Some((served, pace)) = self.ring.served.as_ref().zip(self.pace.as_mut()) else {
            return true;
        };
        // A part of a block is as much work as all of it.
        let bytes =
            if job.command.moves_blocks() { job.layout.data_len().next_multiple_of(BLOCK_SIZE) } else { 0 };
        pace.lets_pass(&served.pacing, &mut job.turn, now, bytes)
    }

    /// Memory for receiving faster. A limited queue gets none, as it would hold that while it waits.
    pub(super) fn borrow(&self, bytes: usize) -> Option<Loan> {
        let is_limited = self.ring.served.as_ref().is_some_and(|served| served.pacing.throttle.is_limited());
        if is_limited { None } else { self.budget.borrow(bytes) }
    }

    /// Executes a command that has its share of the budget and all its data.
    pub(super) fn start(&mut self, job: &Job, payload: Payload, now: Instant, replies: &mut impl Replies) {
        let reply = match job.refusal {
            Some(status) => {
                let opcode = job.command.opcode();
                self.log(format_args!("refused command {opcode:#x}: {status}"));
                Some(status.into())
            }
            None => self.dispatch(job, payload, now),
        };
        if let Some(reply) = reply {
            self.ring.complete(job, reply, replies);
        }
        self.report_events(replies);
    }

    fn dispatch(&mut self, job: &Job, payload: Payload, now: Instant) -> Option<Reply> {
        let is_admission = job.command.is_authentication() || job.command.fabrics_kind() == Some(CONNECT);
        let Some(Membership { controller, .. }) = self.membership.as_ref().filter(|_| !is_admission) else {
            return Some(self.admit(&job.command, &payload.data, now).unwrap_or_else(|error| {
                self.log(format_args!("refused a Connect: {error}"));
                if matches!(error, ConnectError::HostNotAllowed { .. } | ConnectError::Plaintext(_)) {
                    self.report_host(&error);
                }
                error.reply()
            }));
        };
        if let Some(admin) = &mut self.admin {
            admin.heard(now);
            let is_security =
                matches!(job.command.opcode(), admin_opcode::SECURITY_SEND | admin_opcode::SECURITY_RECEIVE);
            if !(is_security && admin.is_ready() && self.executor.is_some()) {
                return admin.execute(job, &payload.data);
            }
        }
        match &mut self.executor {
            Some(executor) if !controller.is_fenced() => executor.start(job, payload),
            // The connection is about to close, and that is what makes a host retry elsewhere.
            _ if self.admin.is_none() => None,
            _ => Some(Status::COMMAND_SEQUENCE_ERROR.into()),
        }
    }

    /// Executes the commands by which a host gets in.
    fn admit(&mut self, command: &Command, data: &[u8], now: Instant) -> Result<Reply, ConnectError> {
        if command.is_authentication() {
            return self.authenticate(command, data, now);
        }
        // Several may have been accepted before the first was executed.
        if !self.awaits_connect() {
            return Ok(Status::COMMAND_SEQUENCE_ERROR.into());
        }
        let mut request = ConnectRequest::parse(command, data, &self.registry.limits)?;
        let proof = self.proof_by_tls(&request.association)?;
        let credentials = self.registry.greet(&mut request, self.port)?;
        let ConnectRequest { controller_id, queue_id, depth, .. } = request;
        let mut result = u64::from(controller_id);
        match credentials {
            Some(credentials) if proof.is_none() => {
                result |= MUST_AUTHENTICATE;
                let association = request.association.clone();
                self.authentication = Some(Authentication::new(association, credentials, Some(request)));
            }
            _ => self.join(&request, proof.as_ref(), now)?,
        }
        (self.ring.id, self.ring.depth, self.ring.head) = (queue_id, depth, 1);
        Ok(Reply::value(result))
    }

    /// A key is good only for the host and the subsystem that it was derived for.
    fn proof_by_tls(
        &self,
        Association { host, subsystem, .. }: &Association,
    ) -> Result<Option<Credentials>, ConnectError> {
        match self.proved.as_deref() {
            Some(peer) if (&peer.host, &peer.subsystem) != (host, subsystem) => {
                Err(ConnectError::HostNotAllowed { host: host.clone(), subsystem: subsystem.clone() })
            }
            peer => Ok(peer.map(|peer| peer.credentials.clone())),
        }
    }

    fn authenticate(&mut self, command: &Command, data: &[u8], now: Instant) -> Result<Reply, ConnectError> {
        let again = |controller: &Arc<Controller>| {
            Some(Authentication::new(controller.association.clone(), controller.proof.clone()?, None))
        };
        let Some(mut authentication) = self.authentication.take().or_else(|| again(self.controller()?))
        else {
            return Ok(Status::INVALID_OPCODE.into());
        };
        let had_failed = authentication.exchange.fault().is_some();
        let reply = authentication.execute(command, data, || self.registry.ration.take(now));
        let Authentication { association: Association { host, subsystem, .. }, connect, exchange } =
            &*authentication;
        if let Some(proof) = exchange.proof() {
            let joined = connect.as_ref().map_or(Ok(()), |request| self.join(request, Some(proof), now));
            if joined.is_err() {
                // The host may still report the failure, and waits for that to be answered.
                authentication.exchange.abandon();
                self.authentication = Some(authentication);
            }
            return joined.map(|()| reply);
        }
        if let Some(fault) = exchange.fault().filter(|_| !had_failed) {
            self.log(format_args!("refused host {host:?} on {subsystem:?}: {fault}"));
            self.report_host(format_args!("host {host:?} on {subsystem:?}: {fault}"));
            self.controller().inspect(|controller| self.registry.advance(controller, Stage::Ended));
        }
        self.authentication = Some(authentication);
        Ok(reply)
    }

    fn join(
        &mut self,
        request: &ConnectRequest,
        proof: Option<&Credentials>,
        now: Instant,
    ) -> Result<(), ConnectError> {
        let waker = self.waker.clone();
        self.membership = Some(if request.queue_id == 0 {
            let (membership, session) = self.registry.connect_admin(request, self.port, proof, now)?;
            self.next_tidying = now;
            self.executor = session.map(|session| session.admin_executor(waker));
            self.admin = Some(Box::new(Admin::new(&membership, self.port, request.keep_alive_ms, now)));
            membership
        } else {
            let (membership, session) = self.registry.connect_io(request, self.port, proof)?;
            self.executor =
                Some(session.io_executor(request.queue_id, waker).map_err(ConnectError::Refused)?);
            self.ring.served.clone_from(&membership.controller.served);
            self.ring.controller = Some(membership.controller.clone());
            self.pace = Some(Pace::new(membership.controller.start, &self.registry.limits, now));
            if let Some(served) = &self.ring.served {
                self.budget.move_to(served.memory.clone());
            }
            membership
        });
        Ok(())
    }

    /// Polls the commands that have been woken, until `replies` is full. Returns whether that may have left any.
    pub(super) fn poll_commands(&mut self, replies: &mut impl Replies) -> bool {
        let mut complete = |job: &Job, reply| {
            self.ring.complete(job, reply, replies);
            if replies.is_full() { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
        };
        self.executor.as_mut().is_some_and(|executor| executor.poll_woken(&mut complete).is_break())
    }

    pub(super) fn running(&self) -> usize {
        self.executor.as_ref().map_or(0, |executor| executor.running())
    }

    fn report_events(&mut self, replies: &mut impl Replies) {
        if let Some((job, reply)) = self.admin.as_mut().and_then(|admin| admin.next_event()) {
            self.ring.complete(&job, reply, replies);
        }
    }

    /// Due just before the replies so far are sent: frees their entries, and adds them to the subsystem's
    /// counts, so that SMART is never behind what a host has seen.
    pub(super) fn retire_replies(&mut self) {
        self.ring.outstanding -= std::mem::take(&mut self.ring.unsent);
        if let Some(served) = &self.ring.served {
            served.health.add(std::mem::take(&mut self.ring.tally));
        }
    }

    /// Catches up with changes to the controller and the target.
    pub(super) fn review(&mut self, now: Instant, replies: &mut impl Replies) -> Course {
        let course = self.course(now, replies);
        if now >= self.next_tidying {
            self.tidy(now);
        }
        course
    }

    fn course(&mut self, now: Instant, replies: &mut impl Replies) -> Course {
        self.report_events(replies);
        let stopping = self.registry.is_stopping();
        let Some(Membership { controller, .. }) = &self.membership else {
            return if stopping { Course::Close } else { Course::Serve };
        };
        match &mut self.admin {
            _ if controller.has_ended() => Course::Close,
            Some(_) if stopping && !self.registry.has_open_queues(controller) => Course::Close,
            Some(admin) => {
                admin.observe(now);
                Course::Serve
            }
            // In a shutdown, the first queue to finish fences the controller while the others still owe replies.
            None if stopping => Course::Finish,
            None if controller.is_fenced() => Course::Close,
            None => Course::Serve,
        }
    }

    fn tidy(&mut self, now: Instant) {
        // No deadline can be set and pass between two reviews.
        let limits = &self.registry.limits;
        self.next_tidying = now + limits.receive_time.min(limits.send_time).min(limits.idle_time / 4);
        if self.admin.is_some() && self.controller().is_some_and(|controller| controller.lease.is_some()) {
            self.next_tidying = self.next_tidying.min(now + RENEWAL_INTERVAL);
        }
        if let Some(executor) = &mut self.executor {
            executor.trim();
        }
        if std::mem::take(&mut self.had_commands)
            && let Some(controller) = self.controller()
        {
            controller.busy.store(true, SeqCst);
        }
    }

    /// When the peer's time runs out, and for what.
    pub(super) fn deadline(&self) -> Option<(Instant, &'static str)> {
        match (&self.admin, &self.membership) {
            (Some(admin), _) => Some((admin.expiry(), "send a keep-alive")),
            (None, None) => Some((self.accepted + self.registry.limits.handshake_time, "connect")),
            (None, Some(_)) => None,
        }
    }

    /// Tells the controller that this queue's connection is lost, before its commands have drained.
    pub(super) fn report_lost(&self) {
        if let Some(membership) = &self.membership {
            if let Some((served, pace)) = self.ring.served.as_ref().zip(self.pace.as_ref()) {
                pace.report_lost(&served.pacing, &membership.controller.association.host, hazel_rt::now());
            }
            membership.report_lost();
        } else if let Some(pending) = self.authentication.as_ref().filter(|it| it.exchange.fault().is_none())
        {
            let host = &pending.association.host;
            self.log(format_args!("host {host:?} left without proving itself; does it have its secret?"));
        }
    }
}

/// The memory behind a pooled buffer of `len` bytes.
fn footprint(len: usize) -> usize {
    if len == 0 { 0 } else { len.next_power_of_two().max(hazel_buf::ALIGNMENT) }
}

impl Ring {
    fn complete(&mut self, job: &Job, reply: Reply, replies: &mut impl Replies) {
        let Reply { mut status, result, mut payload } = reply;
        // An error would use up one of the host's few retries, at once. The connection is about to close instead.
        if status.is_retryable() && self.controller.as_ref().is_some_and(|controller| controller.is_fenced())
        {
            return;
        }
        let mut has_data = status.is_success() && job.command.direction() == Direction::ToHost;
        if has_data && !job.layout.describes(&payload) && !self.pad(job, &mut payload) {
            tracing::error!(command = ?job.command, ?payload, "a handler's reply does not fit its command");
            (status, has_data) = (Status::INTERNAL_ERROR, false);
        }
        match &self.served {
            Some(_) if status.is_success() => self.tally.count_success(&job.command),
            Some(served) => served.health.record_error(self.id, &job.command, status),
            None => {}
        }
        self.unsent += 1;
        let entry = CompletionEntry {
            result: result.into(),
            queue_head: self.head.into(),
            queue_id: self.id.into(),
            command_id: job.command.id().into(),
            status: status.to_wire().into(),
        };
        replies.send(job, entry, (has_data && job.layout.wire_len() > 0).then_some(&payload));
    }

    /// Hosts take a short transfer for a fault, so anything but blocks is filled up with zeroes.
    fn pad(&self, job: &Job, payload: &mut Payload<SharedBuf>) -> bool {
        let is_read = self.served.is_some() && job.command.moves_blocks();
        if is_read || !payload.metadata.is_empty() || payload.data.len() > job.layout.data_len() {
            return false;
        }
        let mut padded = Buf::zeroed(job.layout.data_len());
        padded[..payload.data.len()].copy_from_slice(&payload.data);
        payload.data = padded.freeze();
        true
    }
}
