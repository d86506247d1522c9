//! The host against a target that lies, with the test as the device.

use std::task::{Poll, Waker};
use std::time::Instant;

use hazel_buf::Buf;
use zerocopy::{FromZeros, IntoBytes};

use super::connection::{Connection, Data, Work};
use crate::host::Completion;
use crate::host::table::{Exchange, Request};
use crate::payload::Layout;
use crate::spec::command::CompletionEntry;
use crate::spec::fabrics::CONNECT;
use crate::{Command, Payload, ProtocolError, Status, opcode};

/// The ID of the first command on a connection.
const ID: u16 = 1 << 10;

/// A connection with one command, in slot 0, and that command's memory.
struct Lab {
    connection: Connection,
    room: Vec<u8>,
}

impl Lab {
    fn unsent(command: Command, blocks: usize, is_io: bool) -> Self {
        let (mut connection, layout) = (Connection::new(4, is_io), Layout::blocks(blocks, 4096, 64));
        let Poll::Ready(Ok(0)) = connection.table().poll_slot(&mut None, Waker::noop()) else {
            panic!("no slot")
        };
        let payload =
            Payload { data: Buf::zeroed(layout.data_len()), metadata: Buf::zeroed(layout.metadata_len()) };
        connection.submit(
            0,
            Request { command, layout, payload: payload.freeze(), in_capsule: true },
            Instant::now(),
        );
        Self { connection, room: vec![0xee; layout.wire_len()] }
    }

    fn send(&mut self) -> Data {
        let Some(Work::Send { data, .. }) = self.connection.next_work() else { panic!("no command") };
        data.fill(&mut self.room);
        data
    }

    fn reading() -> Self {
        let mut lab = Self::unsent(Command::new(opcode::READ, 1), 2, true);
        lab.send();
        lab
    }

    fn respond(&mut self, id: u16, status: Status) -> Result<(), ProtocolError> {
        let (command_id, status) = (id.into(), status.to_wire().into());
        self.connection
            .receive(CompletionEntry { command_id, status, ..CompletionEntry::new_zeroed() }.as_bytes())
    }

    fn withdraw(&mut self) -> Result<(), ProtocolError> {
        self.connection.withdrawn(0, &self.room)
    }

    fn outcome(&mut self) -> Option<Completion> {
        match self.connection.table().poll_completion(0, Waker::noop()) {
            Poll::Ready(outcome) => Some(outcome.unwrap()),
            Poll::Pending => None,
        }
    }
}

#[test]
fn a_read_completes_only_once_the_target_can_no_longer_write_it() {
    let mut lab = Lab::reading();
    lab.room.fill(1);
    lab.respond(ID, Status::SUCCESS).unwrap();
    assert!(lab.outcome().is_none() && matches!(lab.connection.next_work(), Some(Work::Withdraw(0))));
    lab.room.fill(2);
    lab.withdraw().unwrap();
    let payload = lab.outcome().unwrap().payload;
    assert!(*payload.data == [2; 8192] && *payload.metadata == [2; 128]);
}

#[test]
fn a_reply_that_invalidates_the_key_needs_no_further_work() {
    let mut lab = Lab::reading();
    lab.room.fill(1);
    lab.withdraw().and(lab.respond(ID, Status::SUCCESS)).unwrap();
    assert!(lab.outcome().is_some() && !lab.connection.has_work());
}

#[test]
fn missing_data_is_refused_and_a_gap_holds_nothing_older() {
    for written in [0, 4096, 8300] {
        let mut lab = Lab::reading();
        lab.room[..written].fill(1);
        assert_eq!(lab.withdraw().and(lab.respond(ID, Status::SUCCESS)), Err(ProtocolError::ShortTransfer));
    }
    let mut lab = Lab::reading();
    lab.room[4160..].fill(1);
    lab.withdraw().and(lab.respond(ID, Status::SUCCESS)).unwrap();
    assert_eq!(lab.outcome().unwrap().payload.data[..4096], [0; 4096]);
}

#[test]
fn a_failed_read_needs_no_data_and_gives_none() {
    for written in [0, 8320] {
        let mut lab = Lab::reading();
        lab.room[..written].fill(1);
        lab.respond(ID, Status::NOT_READY).and(lab.withdraw()).unwrap();
        let completion = lab.outcome().unwrap();
        assert_eq!((completion.status, completion.payload.data.len()), (Status::NOT_READY, 0));
    }
}

#[test]
fn each_lie_is_named() {
    use ProtocolError::*;
    assert_eq!(Lab::reading().connection.receive(&[0; 15]), Err(BadLength));
    for id in [0, ID + 1, 0xffff] {
        assert_eq!(Lab::reading().respond(id, Status::SUCCESS), Err(UnknownCommand(id)));
    }
    let mut early = Lab::unsent(Command::new(opcode::READ, 1), 1, true);
    assert_eq!(early.respond(ID, Status::SUCCESS), Err(UnknownCommand(ID)));
    let mut twice = Lab::reading();
    assert_eq!([(); 2].map(|()| twice.respond(ID, Status::SUCCESS)), [Ok(()), Err(UnknownCommand(ID))]);
}

#[test]
fn only_one_block_of_an_io_command_travels_in_its_capsule() {
    let (write, connect) = (Command::new(opcode::WRITE, 1), Command::fabrics(CONNECT));
    assert!(matches!(Lab::unsent(write, 1, true).send(), Data::InCapsule(..)));
    for (command, blocks, is_io) in [(write, 2, true), (write, 1, false), (connect, 1, true)] {
        let mut lab = Lab::unsent(command, blocks, is_io);
        assert!(matches!(lab.send(), Data::Outgoing(..)) && !lab.room.contains(&0xee));
    }
}
