//! The host's end of one connection, free of I/O: commands and bytes go in, bytes and completions come out.

use std::collections::VecDeque;
use std::mem;
use std::task::{Poll, Waker};
use std::time::Instant;

use hazel_buf::SharedBuf;
use hazel_rt::serve::Sink;

use super::{Completion, Error};
use crate::payload::{Assembler, Layout};
use crate::spec::command::{Direction, Sgl};
use crate::spec::wire_len;
use crate::tcp::decode::{Decoder, Event};
use crate::tcp::encode::Encoder;
use crate::tcp::pdu::{Extent, Handshake, Pdu};
use crate::{Command, Digests, Payload, ProtocolError, Status};

/// The low bits of a command ID are its slot. The rest count the slot's uses, which exposes a stale reply.
const SLOT_BITS: u16 = 10;
/// One less than the bits allow, since ID 0xFFFF is reserved.
pub(super) const MAX_DEPTH: u16 = (1 << SLOT_BITS) - 1;

/// A command with its data, whose lengths `layout` describes.
pub(super) struct Request {
    pub(super) command: Command,
    pub(super) layout: Layout,
    /// Empty unless data moves to the target.
    pub(super) payload: Payload<SharedBuf>,
    pub(super) in_capsule: bool,
}

enum Data {
    None,
    Outgoing { payload: Payload<SharedBuf>, layout: Layout, requested: usize },
    Incoming { assembler: Assembler, damaged: bool },
}

struct InFlight {
    data: Data,
    submitted: Instant,
    /// The batch of output that holds its capsule.
    batch: u64,
    /// `None` once nobody waits for it.
    waker: Option<Waker>,
}

enum State {
    Free,
    InFlight(InFlight),
    Done(Result<Completion, Error>),
}

struct Slot {
    id: u16,
    state: State,
}

pub(super) struct Exchange<S> {
    digests: Digests,
    decoder: Decoder,
    encoder: Encoder,
    /// The most data in one PDU. Zero until the handshake is done.
    max_data_len: usize,
    output: S,
    batch: u64,
    slots: Vec<Slot>,
    free: Vec<usize>,
    /// Those who wait for a slot, in order of their numbers.
    line: VecDeque<(u64, Waker)>,
    next_in_line: u64,
    /// The slot whose data is arriving, and whether that completes it.
    receiving: Option<(usize, bool)>,
    failure: Option<Error>,
}

impl<S: Sink> Exchange<S> {
    /// Begins the handshake. No slot is free until that is done.
    pub(super) fn new(mut output: S, digests: Digests, depth: u16) -> Self {
        Encoder::INITIAL.put(&mut output, &Pdu::IcRequest(Handshake::new(digests, 0)));
        Self {
            digests,
            decoder: Decoder::new(),
            encoder: Encoder::INITIAL,
            max_data_len: 0,
            output,
            batch: 0,
            slots: (0..depth.min(MAX_DEPTH)).map(|id| Slot { id, state: State::Free }).collect(),
            free: Vec::new(),
            line: VecDeque::new(),
            next_in_line: 0,
            receiving: None,
            failure: None,
        }
    }

    pub(super) fn output(&self) -> &S {
        &self.output
    }

    pub(super) fn take_output(&mut self, empty: S) -> S {
        self.batch += 1;
        mem::replace(&mut self.output, empty)
    }

    pub(super) fn failure(&self) -> Option<&Error> {
        self.failure.as_ref()
    }

    /// Fails every command that is outstanding, and all later ones. The first error stands.
    pub(super) fn fail(&mut self, error: Error) {
        let error = self.failure.get_or_insert(error).clone();
        self.line.drain(..).for_each(|(_, waker)| waker.wake());
        self.receiving = None;
        for index in 0..self.slots.len() {
            if matches!(self.slots[index].state, State::InFlight(_)) {
                self.settle(index, Err(error.clone()));
            }
        }
    }

    /// When the oldest outstanding command was submitted.
    pub(super) fn oldest(&self) -> Option<Instant> {
        let submitted = |slot: &Slot| match &slot.state {
            State::InFlight(command) => Some(command.submitted),
            _ => None,
        };
        self.slots.iter().filter_map(submitted).min()
    }

    /// Takes a free slot, first come first served. `place` is the caller's place in the line, if it has one.
    pub(super) fn poll_slot(&mut self, place: &mut Option<u64>, waker: &Waker) -> Poll<Result<usize, Error>> {
        if let Some(error) = &self.failure {
            return Poll::Ready(Err(error.clone()));
        }
        if self.line.front().map(|&(first, _)| first) == *place
            && let Some(index) = self.free.pop()
        {
            self.leave_line(place.take());
            return Poll::Ready(Ok(index));
        }
        match place.and_then(|place| self.position(place)) {
            Some(position) => self.line[position].1.clone_from(waker),
            None => {
                self.line.push_back((*place.insert(self.next_in_line), waker.clone()));
                self.next_in_line += 1;
            }
        }
        Poll::Pending
    }

    fn position(&self, place: u64) -> Option<usize> {
        self.line.binary_search_by_key(&place, |&(place, _)| place).ok()
    }

    pub(super) fn leave_line(&mut self, place: Option<u64>) {
        if let Some(position) = place.and_then(|place| self.position(place)) {
            self.line.remove(position);
            self.call_next();
        }
    }

    fn call_next(&self) {
        if let Some((_, waker)) = self.line.front().filter(|_| !self.free.is_empty()) {
            waker.wake_by_ref();
        }
    }

    /// Sends a command in a slot that was just taken. [`Self::poll_completion`] or [`Self::abandon`] frees it.
    pub(super) fn submit(&mut self, index: usize, request: Request, now: Instant) {
        let Request { command, layout, payload, in_capsule } = request;
        let slot = &mut self.slots[index];
        slot.id = slot.id.wrapping_add(1 << SLOT_BITS);
        let len = layout.wire_len();
        let direction = if len == 0 { Direction::None } else { command.direction() };
        let in_capsule = in_capsule && direction == Direction::ToTarget;
        let sgl = Sgl::new(if in_capsule { Sgl::IN_CAPSULE } else { Sgl::TRANSPORT }, wire_len(len));
        let pdu = Pdu::Command(command.with_id(slot.id).with_sgl(sgl));
        self.encoder.put_with_data(
            &mut self.output,
            &pdu,
            &payload,
            layout,
            0..if in_capsule { len } else { 0 },
        );
        let data = match direction {
            Direction::ToTarget if !in_capsule => Data::Outgoing { payload, layout, requested: 0 },
            Direction::ToHost => Data::Incoming { assembler: Assembler::new(layout), damaged: false },
            _ => Data::None,
        };
        let waker = Some(Waker::noop().clone());
        slot.state = State::InFlight(InFlight { data, submitted: now, batch: self.batch, waker });
    }

    pub(super) fn poll_completion(&mut self, index: usize, waker: &Waker) -> Poll<Result<Completion, Error>> {
        if let State::InFlight(InFlight { waker: Some(known), .. }) = &mut self.slots[index].state {
            known.clone_from(waker);
            return Poll::Pending;
        }
        match self.release(index) {
            State::Done(outcome) => Poll::Ready(outcome),
            _ => Poll::Ready(Err(Error::Closed)),
        }
    }

    /// The slot stays taken until the target has answered.
    pub(super) fn abandon(&mut self, index: usize) {
        match &mut self.slots[index].state {
            State::InFlight(command) => command.waker = None,
            _ => drop(self.release(index)),
        }
    }

    fn release(&mut self, index: usize) -> State {
        self.free.push(index);
        self.call_next();
        mem::replace(&mut self.slots[index].state, State::Free)
    }

    fn settle(&mut self, index: usize, outcome: Result<Completion, Error>) {
        match mem::replace(&mut self.slots[index].state, State::Done(outcome)) {
            State::InFlight(InFlight { waker: Some(waker), .. }) => waker.wake(),
            _ => drop(self.release(index)),
        }
    }

    pub(super) fn receive(&mut self, mut input: &[u8]) {
        while self.failure.is_none() {
            let outcome = match self.decoder.next(&mut input) {
                Ok(Some(Event::Pdu { pdu, .. })) => self.on_pdu(pdu),
                Ok(Some(Event::Data(bytes))) => {
                    self.incoming().into_iter().for_each(|(assembler, _)| assembler.append(bytes));
                    Ok(())
                }
                Ok(Some(Event::DataEnd { intact })) => self.on_data_end(intact).map_err(Error::from),
                Ok(None) => return,
                Err(error) => Err(error.into()),
            };
            if let Err(error) = outcome {
                self.fail(error);
            }
        }
    }

    fn on_pdu(&mut self, pdu: Pdu) -> Result<(), Error> {
        Ok(match pdu {
            Pdu::TargetTerminate(status) => return Err(Error::Terminated(status.get())),
            Pdu::IcResponse(response) if self.max_data_len == 0 => self.on_handshake(&response),
            Pdu::Response(entry) => {
                let (index, _) = self.find(entry.command_id.get())?;
                self.complete(index, Status::from_wire(entry.status.get()), entry.result.get())
            }
            Pdu::TargetData { success: true, last: false, .. } => Err(ProtocolError::OutOfSequence),
            Pdu::TargetData { extent, success, .. } => self.on_target_data(&extent, success),
            Pdu::ReadyToTransfer(extent) => self.on_ready_to_transfer(&extent),
            _ => Err(ProtocolError::OutOfSequence),
        }?)
    }

    fn on_handshake(&mut self, response: &Handshake) -> Result<(), ProtocolError> {
        if !response.is_supported() || response.limit < 4096 {
            return Err(ProtocolError::UnsupportedParameters);
        }
        if Digests::from_bits(response.digests) != self.digests {
            return Err(ProtocolError::WrongDigests);
        }
        self.encoder = Encoder::for_peer(response);
        self.decoder.expect_digests(self.digests);
        self.max_data_len = response.limit.get() as usize & !3;
        self.free.extend((0..self.slots.len()).rev());
        self.call_next();
        Ok(())
    }

    /// A target that could answer commands before they leave could make the output grow without bound.
    fn find(&mut self, id: u16) -> Result<(usize, &mut Data), ProtocolError> {
        let index = usize::from(id & MAX_DEPTH);
        match self.slots.get_mut(index) {
            Some(Slot { id: known, state: State::InFlight(command) })
                if *known == id && command.batch < self.batch =>
            {
                Ok((index, &mut command.data))
            }
            _ => Err(ProtocolError::UnknownCommand(id)),
        }
    }

    fn on_target_data(&mut self, extent: &Extent, success: bool) -> Result<(), ProtocolError> {
        match self.find(extent.command_id.get())? {
            (index, Data::Incoming { assembler, .. })
                if extent.offset() == assembler.received() && extent.len() <= assembler.missing() =>
            {
                self.receiving = Some((index, success));
                Ok(())
            }
            _ => Err(ProtocolError::DataOutOfRange),
        }
    }

    fn incoming(&mut self) -> Option<(&mut Assembler, &mut bool)> {
        match &mut self.slots[self.receiving?.0].state {
            State::InFlight(InFlight { data: Data::Incoming { assembler, damaged }, .. }) => {
                Some((assembler, damaged))
            }
            _ => None,
        }
    }

    fn on_data_end(&mut self, intact: bool) -> Result<(), ProtocolError> {
        if let Some((_, damaged)) = self.incoming() {
            *damaged |= !intact;
        }
        match self.receiving.take() {
            Some((index, true)) => self.complete(index, Status::SUCCESS, 0),
            _ => Ok(()),
        }
    }

    fn on_ready_to_transfer(&mut self, extent: &Extent) -> Result<(), ProtocolError> {
        let (id, tag) = (extent.command_id.get(), extent.tag.get());
        let (_, Data::Outgoing { payload, layout, requested }) = self.find(id)? else {
            return Err(ProtocolError::DataOutOfRange);
        };
        let (start, end) = (extent.offset(), extent.offset() + extent.len());
        // Tiny requests would cost far more in headers than the data is worth.
        let is_worthwhile = extent.len() >= 512 || end == layout.wire_len();
        if start != *requested || start == end || end > layout.wire_len() || !is_worthwhile {
            return Err(ProtocolError::DataOutOfRange);
        }
        *requested = end;
        let (payload, layout) = (payload.clone(), *layout);
        for offset in (start..end).step_by(self.max_data_len) {
            let len = self.max_data_len.min(end - offset);
            let pdu = Pdu::HostData { extent: Extent::new(id, tag, offset, len), last: offset + len == end };
            self.encoder.put_with_data(&mut self.output, &pdu, &payload, layout, offset..offset + len);
        }
        Ok(())
    }

    fn complete(&mut self, index: usize, status: Status, result: u64) -> Result<(), ProtocolError> {
        let State::InFlight(command) = &mut self.slots[index].state else { return Ok(()) };
        let payload = match mem::replace(&mut command.data, Data::None) {
            _ if !status.is_success() => Ok(Payload::default()),
            Data::Outgoing { layout, requested, .. } if requested < layout.wire_len() => {
                return Err(ProtocolError::ShortTransfer);
            }
            Data::Incoming { assembler, damaged } => {
                let payload = assembler.finish().ok_or(ProtocolError::ShortTransfer)?;
                if damaged { Err(Error::DataDigest) } else { Ok(payload) }
            }
            _ => Ok(Payload::default()),
        };
        self.settle(index, payload.map(|payload| Completion { status, result, payload }));
        Ok(())
    }
}
