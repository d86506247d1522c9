//! One connection, free of I/O: bytes and time go in, bytes and deadlines come out.

use std::collections::VecDeque;
use std::mem;
use std::time::Instant;

use hazel_buf::SharedBuf;
use hazel_rt::serve::{self, Sink, Source};

use crate::payload::Assembler;
use crate::spec::command::{CompletionEntry, Direction, Sgl};
use crate::target::driver::Carrier;
use crate::target::job::Job;
use crate::target::queue::{Course, Queue, Replies};
use crate::tcp::decode::{Decoder, Event};
use crate::tcp::encode::Encoder;
use crate::tcp::pdu::{Extent, Handshake, Pdu, fatal};
use crate::{Command, Digests, Payload, ProtocolError, Status};

struct Output<S> {
    encoder: Encoder,
    bytes: S,
    /// What the replies in `bytes` hold of the budget.
    charge: usize,
    /// How much data they have.
    data_len: usize,
    /// Nothing may follow a termination request.
    closed: bool,
}

impl<S: Sink> Replies for Output<S> {
    fn send(&mut self, job: &Job, entry: CompletionEntry, data: Option<&Payload<SharedBuf>>) {
        self.charge += job.charge;
        if self.closed {
            return;
        }
        if let Some(payload) = data {
            // A response always follows, as the success flag has no room for a result.
            let len = job.layout.wire_len();
            self.data_len += len;
            let pdu = Pdu::TargetData {
                extent: Extent::new(job.command.id(), 0, 0, len),
                last: true,
                success: false,
            };
            self.encoder.put_with_data(&mut self.bytes, &pdu, payload, job.layout, 0..len);
        }
        self.encoder.put(&mut self.bytes, &Pdu::Response(entry));
    }

    fn is_full(&self) -> bool {
        self.data_len >= serve::BATCH_LEN
    }
}

/// What the next bytes from the host are for.
enum Intake {
    Handshake,
    NextPdu,
    /// A command that may not start yet. Nothing behind it is read.
    Blocked {
        job: Job,
        since: Instant,
    },
    Capsule(Job, Assembler),
    /// The data of `transfers[_]`.
    Solicited(usize),
    /// No more commands are taken.
    Stopped,
}

impl Intake {
    /// Where the data that is arriving goes. The capsule of a refused command goes nowhere.
    fn assembler<'a>(&'a mut self, transfers: &'a mut VecDeque<Transfer>) -> Option<&'a mut Assembler> {
        match self {
            Self::Capsule(_, assembler) => Some(assembler),
            Self::Solicited(index) => Some(&mut transfers[*index].assembler),
            _ => None,
        }
    }
}

/// A write whose data has been asked for.
struct Transfer {
    job: Job,
    tag: u16,
    assembler: Assembler,
    deadline: Instant,
}

pub(super) struct Connection<S> {
    pub(super) queue: Queue,
    decoder: Decoder,
    output: Output<S>,
    intake: Intake,
    /// Writes whose data cannot be asked for yet.
    unsolicited: VecDeque<Job>,
    transfers: VecDeque<Transfer>,
    next_tag: u16,
    /// The PDU that has begun, and when it must have ended.
    unfinished: Option<(u64, Instant)>,
    /// What the batch being sent holds of the budget, and when it must be gone.
    sending: Option<(usize, Instant)>,
}

impl<S: Sink> Connection<S> {
    pub(super) fn new(queue: Queue, bytes: S) -> Self {
        Self {
            queue,
            decoder: Decoder::new(),
            output: Output { encoder: Encoder::INITIAL, bytes, charge: 0, data_len: 0, closed: false },
            intake: Intake::Handshake,
            unsolicited: VecDeque::new(),
            transfers: VecDeque::new(),
            next_tag: 0,
            unfinished: None,
            sending: None,
        }
    }

    /// Starts the commands in `input`. If that leaves the connection [blocked](Self::is_blocked), this must be
    /// called again later with what remains of `input`, even if nothing does.
    pub(super) fn receive(&mut self, input: &mut &[u8], now: Instant) {
        if let Err(error) = self.decode(input, now) {
            self.queue.log(format_args!("closed a connection: {error}"));
            self.terminate(error.fatal_status());
        }
        self.unfinished = match (self.decoder.unfinished(), self.unfinished) {
            _ if matches!(self.intake, Intake::Stopped) => None,
            (Some(pdu), Some((known, deadline))) if pdu == known => Some((pdu, deadline)),
            (pdu, _) => pdu.map(|pdu| (pdu, now + self.queue.registry.limits.receive_time)),
        };
    }

    /// Takes from `source` the data that the current PDU lacks. [`Self::receive`] must follow, even with no bytes.
    pub(super) fn receive_directly(&mut self, source: &mut impl Source) {
        if let Some(assembler) = self.intake.assembler(&mut self.transfers) {
            self.decoder.bypass(|len| assembler.fill(len, source));
        }
    }

    fn decode(&mut self, input: &mut &[u8], now: Instant) -> Result<(), ProtocolError> {
        self.unblock(now);
        while !matches!(self.intake, Intake::Blocked { .. } | Intake::Stopped) {
            match self.decoder.next(input)? {
                Some(Event::Pdu { pdu, data_len }) => self.on_pdu(pdu, data_len, now)?,
                Some(Event::Data(bytes)) => self.on_data(bytes),
                Some(Event::DataEnd { intact }) => self.on_data_end(intact, now),
                None => break,
            }
        }
        Ok(())
    }

    fn on_pdu(&mut self, pdu: Pdu, data_len: usize, now: Instant) -> Result<(), ProtocolError> {
        match (pdu, &self.intake) {
            (Pdu::IcRequest(handshake), Intake::Handshake) => self.on_handshake(&handshake),
            (Pdu::Command(command), Intake::NextPdu) => self.on_command(command, data_len, now),
            (Pdu::HostData { extent, .. }, Intake::NextPdu) => self.on_host_data(&extent),
            (Pdu::HostTerminate(status), _) => {
                let reason = format_args!("the host ended a connection: {}", fatal::name(status.get()));
                self.queue.log(reason);
                self.close();
                Ok(())
            }
            _ => Err(ProtocolError::OutOfSequence),
        }
    }

    fn on_handshake(&mut self, request: &Handshake) -> Result<(), ProtocolError> {
        if !request.is_supported() {
            return Err(ProtocolError::UnsupportedParameters);
        }
        let digests = Digests::from_bits(request.digests);
        // Twice the limit leaves room for metadata, so that any write can come in one PDU.
        let response = Handshake::new(digests, 2 * self.queue.registry.limits.transfer_bytes);
        self.output.encoder.put(&mut self.output.bytes, &Pdu::IcResponse(response));
        self.output.encoder = Encoder::for_peer(request);
        self.decoder.expect_digests(digests);
        self.intake = Intake::NextPdu;
        Ok(())
    }

    fn on_command(&mut self, command: Command, data_len: usize, now: Instant) -> Result<(), ProtocolError> {
        if data_len > self.queue.in_capsule_len() {
            return Err(ProtocolError::CapsuleTooLarge);
        }
        let mut job = self.queue.accept(command)?;
        job.refusal = job.refusal.or(command.check_sgl(data_len, &[Sgl::TRANSPORT]).err());
        let sends_data = job.refusal.is_none() && command.direction() == Direction::ToTarget;
        if sends_data && data_len < job.layout.wire_len() {
            self.unsolicited.push_back(job);
            self.solicit(now);
        } else if !self.admit(&mut job, now) {
            self.intake = Intake::Blocked { job, since: now };
        }
        Ok(())
    }

    /// Starts a command, or prepares for the data in its capsule, if it need not wait.
    fn admit(&mut self, job: &mut Job, now: Instant) -> bool {
        if !self.queue.may_start(job, now) || !self.queue.budget.take(job.charge) {
            return false;
        }
        self.intake = Intake::NextPdu;
        if job.refusal.is_none()
            && job.command.direction() == Direction::ToTarget
            && job.layout.wire_len() > 0
        {
            self.intake = Intake::Capsule(*job, Assembler::new(job.layout));
        } else {
            self.queue.start(job, Payload::default(), now, &mut self.output);
        }
        true
    }

    fn unblock(&mut self, now: Instant) {
        let Intake::Blocked { mut job, since } = self.intake else { return };
        if !self.admit(&mut job, now) {
            self.intake = Intake::Blocked { job, since };
        } else {
            // The host is not to blame for the time in which nothing was read.
            let waited = now - since;
            self.transfers.iter_mut().for_each(|transfer| transfer.deadline += waited);
            self.unfinished.iter_mut().for_each(|(_, deadline)| *deadline += waited);
        }
    }

    fn solicit(&mut self, now: Instant) {
        while let Some(job) = self.unsolicited.pop_front_if(|job| {
            self.queue.may_start(job, now) && self.queue.budget.take_solicited(job.charge)
        }) {
            let tag = self.next_tag;
            self.next_tag = tag.wrapping_add(1);
            let extent = Extent::new(job.command.id(), tag, 0, job.layout.wire_len());
            self.output.encoder.put(&mut self.output.bytes, &Pdu::ReadyToTransfer(extent));
            let deadline = now + self.queue.registry.limits.receive_time;
            self.transfers.push_back(Transfer { job, tag, assembler: Assembler::new(job.layout), deadline });
        }
    }

    fn on_host_data(&mut self, extent: &Extent) -> Result<(), ProtocolError> {
        let id = extent.command_id.get();
        let is_meant = |transfer: &Transfer| extent.tag == transfer.tag && id == transfer.job.command.id();
        let index = self.transfers.iter().position(is_meant).ok_or(ProtocolError::UnknownCommand(id))?;
        let assembler = &self.transfers[index].assembler;
        if extent.offset() != assembler.received() || extent.len() > assembler.missing() {
            return Err(ProtocolError::DataOutOfRange);
        }
        self.intake = Intake::Solicited(index);
        Ok(())
    }

    fn on_data(&mut self, bytes: &[u8]) {
        if let Some(assembler) = self.intake.assembler(&mut self.transfers) {
            assembler.append(bytes);
        }
    }

    fn on_data_end(&mut self, intact: bool, now: Instant) {
        let damage = (!intact).then_some(Status::TRANSIENT_TRANSPORT_ERROR);
        let (job, assembler) = match mem::replace(&mut self.intake, Intake::NextPdu) {
            Intake::Capsule(job, assembler) => (Job { refusal: damage, ..job }, assembler),
            Intake::Solicited(index) => {
                let transfer = &mut self.transfers[index];
                transfer.job.refusal = transfer.job.refusal.or(damage);
                let is_complete = transfer.assembler.missing() == 0;
                let Some(transfer) = is_complete.then(|| self.transfers.remove(index)).flatten() else {
                    return;
                };
                self.queue.budget.solicited_arrived(transfer.job.charge);
                (transfer.job, transfer.assembler)
            }
            _ => return,
        };
        if let Some(payload) = assembler.finish() {
            self.queue.start(&job, payload, now, &mut self.output);
        }
    }

    /// Swaps the bytes to send for an empty sink. [`Self::sent`] must follow before the next call.
    pub(super) fn take_output(&mut self, empty: S, now: Instant) -> S {
        self.queue.retire_replies();
        self.output.data_len = 0;
        self.sending = Some((mem::take(&mut self.output.charge), now + self.queue.registry.limits.send_time));
        mem::replace(&mut self.output.bytes, empty)
    }

    pub(super) fn sent(&mut self, now: Instant) {
        if let Some((charge, _)) = self.sending.take() {
            self.queue.budget.give_back(charge);
        }
        self.solicit(now);
    }

    pub(super) fn is_blocked(&self) -> bool {
        matches!(self.intake, Intake::Blocked { .. })
    }

    fn stop(&mut self) {
        self.intake = Intake::Stopped;
        self.unsolicited.clear();
        self.transfers.clear();
        self.unfinished = None;
    }

    fn terminate(&mut self, status: u16) {
        if !self.is_closed() {
            self.output.encoder.put(&mut self.output.bytes, &Pdu::TargetTerminate(status.into()));
        }
        self.close();
    }
}

impl<S: Sink> Carrier for Connection<S> {
    fn queue(&self) -> &Queue {
        &self.queue
    }

    fn queue_mut(&mut self) -> &mut Queue {
        &mut self.queue
    }

    fn poll_commands(&mut self) -> bool {
        self.queue.poll_commands(&mut self.output)
    }

    fn has_output(&self) -> bool {
        !self.output.bytes.is_empty()
    }

    fn waiting(&self) -> impl Iterator<Item = &Job> {
        let blocked = if let Intake::Blocked { job, .. } = &self.intake { Some(job) } else { None };
        blocked.into_iter().chain(self.unsolicited.front())
    }

    fn is_closed(&self) -> bool {
        self.output.closed
    }

    fn is_finished(&self) -> bool {
        self.is_closed() || matches!(self.intake, Intake::Stopped) && self.queue.running() == 0
    }

    fn close(&mut self) {
        if !mem::replace(&mut self.output.closed, true) {
            self.stop();
            self.queue.report_lost();
        }
    }

    fn review(&mut self, now: Instant) {
        match self.queue.review(now, &mut self.output) {
            Course::Serve => self.solicit(now),
            Course::Finish => self.stop(),
            Course::Close => self.close(),
        }
    }

    fn deadline(&self) -> Option<(Instant, &'static str)> {
        let receiving = [
            self.unfinished.map(|(_, deadline)| (deadline, "finish a PDU")),
            self.transfers.front().map(|transfer| (transfer.deadline, "send the data of a write")),
        ];
        let others =
            [self.sending.map(|(_, deadline)| (deadline, "read its replies")), self.queue.deadline()];
        let deadlines = receiving.into_iter().filter(|_| !self.is_blocked()).chain(others);
        deadlines.flatten().min_by_key(|&(deadline, _)| deadline)
    }

    fn cut_off(&mut self) {
        self.terminate(fatal::SEQUENCE_ERROR);
    }
}
