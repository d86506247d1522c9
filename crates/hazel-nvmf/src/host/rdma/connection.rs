//! The host's end of one connection, free of I/O: commands and replies go in, and work for the device and
//! completions come out.

use std::collections::VecDeque;
use std::mem;
use std::time::Instant;

use hazel_buf::SharedBuf;
use uuid::Uuid;
use zerocopy::FromBytes;

use crate::host::table::{Exchange, Request, Table};
use crate::host::{Completion, Error};
use crate::payload::Layout;
use crate::rdma::CAPSULE_DATA;
use crate::spec::command::{CompletionEntry, Direction};
use crate::{Command, Payload, ProtocolError, Status};

/// Random bytes that end the room for a command's data until the target writes over them. Nothing else tells a
/// host that data is missing.
#[derive(Clone, Copy)]
pub(super) struct Mark([u8; 8]);

pub(super) enum Data {
    None,
    InCapsule(Layout, Payload<SharedBuf>),
    /// To be exposed for the target to read.
    Outgoing(Layout, Payload<SharedBuf>),
    /// Room to be exposed for the target to write.
    Incoming(Layout, Mark),
}

impl Data {
    /// Writes all of `room`, which must be as long as the layout.
    pub(super) fn fill(&self, room: &mut [u8]) {
        match self {
            Self::None => {}
            Self::InCapsule(layout, payload) | Self::Outgoing(layout, payload) => layout.weave(payload, room),
            Self::Incoming(_, mark) => {
                // What the target leaves out must not read as an earlier command's data.
                room.fill(0);
                room.last_chunk_mut().into_iter().for_each(|end| *end = mark.0);
            }
        }
    }
}

/// What the device is to do, in order.
pub(super) enum Work {
    Send {
        slot: usize,
        command: Command,
        data: Data,
    },
    /// End the slot's exposure. [`Connection::withdrawn`] must follow, unless it has been called already.
    Withdraw(usize),
}

/// What is left to do for the command in a slot.
#[derive(Default)]
enum Transfer {
    /// There is no command, or the target cannot have seen it.
    #[default]
    Unsent,
    /// The target can reach its memory, which is to hold data of this layout if there is one.
    Exposed { incoming: Option<Layout>, reply: Option<CompletionEntry> },
    /// Only the reply is missing. So is the payload, if the target did not write it.
    Private(Option<Payload>),
}

pub(super) struct Connection {
    table: Table,
    /// One for each slot.
    transfers: Vec<Transfer>,
    work: VecDeque<Work>,
    is_io: bool,
    mark: Mark,
}

impl Connection {
    pub(super) fn new(depth: u16, is_io: bool) -> Self {
        let mut table = Table::new(depth);
        table.open();
        let (high, low) = Uuid::new_v4().as_u64_pair();
        let transfers = (0..depth).map(|_| Transfer::Unsent).collect();
        Self { table, transfers, work: VecDeque::new(), is_io, mark: Mark((high ^ low).to_le_bytes()) }
    }

    pub(super) fn has_work(&self) -> bool {
        !self.work.is_empty()
    }

    /// Takes the next piece of work, which the device must get.
    pub(super) fn next_work(&mut self) -> Option<Work> {
        let work = self.work.pop_front()?;
        if let Work::Send { slot, data, .. } = &work {
            self.transfers[*slot] = match data {
                Data::None | Data::InCapsule(..) => Transfer::Private(Some(Payload::default())),
                Data::Outgoing(..) => Transfer::Exposed { incoming: None, reply: None },
                Data::Incoming(layout, _) => Transfer::Exposed { incoming: Some(*layout), reply: None },
            };
        }
        Some(work)
    }

    pub(super) fn receive(&mut self, reply: &[u8]) -> Result<(), ProtocolError> {
        let entry = CompletionEntry::read_from_bytes(reply).map_err(|_| ProtocolError::BadLength)?;
        let unknown = ProtocolError::UnknownCommand(entry.command_id.get());
        let slot = self.table.find(entry.command_id.get()).ok_or(unknown)?;
        match mem::take(&mut self.transfers[slot]) {
            Transfer::Private(payload) => self.complete(slot, entry, payload),
            Transfer::Exposed { incoming, reply: None } => {
                self.transfers[slot] = Transfer::Exposed { incoming, reply: Some(entry) };
                self.work.push_back(Work::Withdraw(slot));
                Ok(())
            }
            Transfer::Unsent | Transfer::Exposed { .. } => Err(unknown),
        }
    }

    /// Takes the memory of a slot's command, which the target can no longer reach.
    pub(super) fn withdrawn(&mut self, slot: usize, bytes: &[u8]) -> Result<(), ProtocolError> {
        let Some(&mut Transfer::Exposed { incoming, reply }) = self.transfers.get_mut(slot) else {
            return Ok(());
        };
        let payload = match incoming {
            Some(_) if bytes.ends_with(&self.mark.0) => None,
            Some(layout) => layout.split(bytes),
            None => Some(Payload::default()),
        };
        match reply {
            Some(entry) => self.complete(slot, entry, payload),
            None => {
                self.transfers[slot] = Transfer::Private(payload);
                Ok(())
            }
        }
    }

    fn complete(
        &mut self,
        slot: usize,
        entry: CompletionEntry,
        payload: Option<Payload>,
    ) -> Result<(), ProtocolError> {
        self.transfers[slot] = Transfer::Unsent;
        let status = Status::from_wire(entry.status.get());
        let payload = match status.is_success() {
            true => payload.ok_or(ProtocolError::ShortTransfer)?,
            false => Payload::default(),
        };
        self.table.settle(slot, Ok(Completion { status, result: entry.result.get(), payload }));
        Ok(())
    }
}

impl Exchange for Connection {
    fn table(&mut self) -> &mut Table {
        &mut self.table
    }

    fn submit(&mut self, slot: usize, request: Request, now: Instant) {
        let direction = request.direction();
        let Request { command, layout, payload, in_capsule } = request;
        // A target promises room only for the commands of a connected I/O queue.
        let has_room = self.is_io && command.fabrics_kind().is_none() && layout.wire_len() <= CAPSULE_DATA;
        let data = match direction {
            Direction::ToTarget if in_capsule && has_room => Data::InCapsule(layout, payload),
            Direction::ToTarget => Data::Outgoing(layout, payload),
            Direction::ToHost => Data::Incoming(layout, self.mark),
            Direction::None | Direction::Both => Data::None,
        };
        self.work.push_back(Work::Send { slot, command: command.with_id(self.table.begin(slot, now)), data });
    }

    fn fail(&mut self, error: Error) {
        self.table.fail(error);
        self.work.clear();
        self.transfers.fill_with(Transfer::default);
    }
}
