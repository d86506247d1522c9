//! The host's end of one connection, free of I/O: commands and bytes go in, bytes and completions come out.

use std::mem;
use std::time::Instant;

use hazel_buf::SharedBuf;
use hazel_rt::serve::{Sink, Source};

use crate::host::table::{Exchange, Request, Table};
use crate::host::{Completion, Error};
use crate::payload::{Assembler, Layout};
use crate::spec::command::{Direction, Sgl};
use crate::spec::wire_len;
use crate::tcp::decode::{Decoder, Event};
use crate::tcp::encode::Encoder;
use crate::tcp::pdu::{Extent, Handshake, Pdu};
use crate::{Digests, Payload, ProtocolError, Status};

#[derive(Default)]
enum Data {
    #[default]
    None,
    Outgoing {
        payload: Payload<SharedBuf>,
        layout: Layout,
        requested: usize,
    },
    Incoming {
        assembler: Assembler,
        damaged: bool,
    },
}

/// What is left to do for the command in a slot.
#[derive(Default)]
struct Transfer {
    data: Data,
    /// The batch of output that holds its capsule.
    batch: u64,
}

pub(super) struct Connection<S> {
    pub(super) table: Table,
    /// One for each slot.
    transfers: Vec<Transfer>,
    digests: Digests,
    decoder: Decoder,
    encoder: Encoder,
    /// The most data in one PDU. Zero until the handshake is done.
    max_data_len: usize,
    output: S,
    batch: u64,
    /// The slot whose data is arriving, and whether that completes it.
    receiving: Option<(usize, bool)>,
}

impl<S: Sink> Connection<S> {
    /// Begins the handshake. No slot is free until that is done.
    pub(super) fn new(mut output: S, digests: Digests, depth: u16) -> Self {
        Encoder::INITIAL.put(&mut output, &Pdu::IcRequest(Handshake::new(digests, 0)));
        Self {
            table: Table::new(depth),
            transfers: (0..depth).map(|_| Transfer::default()).collect(),
            digests,
            decoder: Decoder::new(),
            encoder: Encoder::INITIAL,
            max_data_len: 0,
            output,
            batch: 0,
            receiving: None,
        }
    }

    pub(super) fn output(&self) -> &S {
        &self.output
    }

    pub(super) fn take_output(&mut self, empty: S) -> S {
        self.batch += 1;
        mem::replace(&mut self.output, empty)
    }

    pub(super) fn receive(&mut self, mut input: &[u8]) {
        while self.table.failure().is_none() {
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

    /// Takes from `source` the data that the current PDU lacks. [`Self::receive`] must follow, even with no bytes.
    pub(super) fn receive_directly(&mut self, source: &mut impl Source) {
        if let Some((index, _)) = self.receiving
            && let Data::Incoming { assembler, .. } = &mut self.transfers[index].data
        {
            self.decoder.bypass(|len| assembler.fill(len, source));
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
        self.table.open();
        Ok(())
    }

    /// A target that could answer commands before they leave could make the output grow without bound.
    fn find(&mut self, id: u16) -> Result<(usize, &mut Data), ProtocolError> {
        let index = self.table.find(id).filter(|&index| self.transfers[index].batch < self.batch);
        let index = index.ok_or(ProtocolError::UnknownCommand(id))?;
        Ok((index, &mut self.transfers[index].data))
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
        match &mut self.transfers[self.receiving?.0].data {
            Data::Incoming { assembler, damaged } => Some((assembler, damaged)),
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
        let payload = match mem::take(&mut self.transfers[index].data) {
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
        self.table.settle(index, payload.map(|payload| Completion { status, result, payload }));
        Ok(())
    }
}

impl<S: Sink> Exchange for Connection<S> {
    fn table(&mut self) -> &mut Table {
        &mut self.table
    }

    fn submit(&mut self, index: usize, request: Request, now: Instant) {
        let direction = request.direction();
        let Request { command, layout, payload, in_capsule } = request;
        let (len, in_capsule) = (layout.wire_len(), in_capsule && direction == Direction::ToTarget);
        let sgl = Sgl::new(if in_capsule { Sgl::IN_CAPSULE } else { Sgl::TRANSPORT }, wire_len(len));
        let pdu = Pdu::Command(command.with_id(self.table.begin(index, now)).with_sgl(sgl));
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
        self.transfers[index] = Transfer { data, batch: self.batch };
    }

    fn fail(&mut self, error: Error) {
        self.table.fail(error);
        self.receiving = None;
        self.transfers.fill_with(Transfer::default);
    }
}
