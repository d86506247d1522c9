//! The host against a target that lies.

use std::task::{Poll, Waker};
use std::time::Instant;

use hazel_buf::Buf;
use proptest::collection::vec;
use proptest::prelude::*;

use super::connection::Connection;
use crate::host::table::{Exchange, Request};
use crate::host::{Completion, Error};
use crate::payload::Layout;
use crate::spec::command::CompletionEntry;
use crate::tcp::lab::{decode, encode};
use crate::tcp::pdu::{Extent, Handshake, Pdu};
use crate::tcp::tests::seeded;
use crate::{Command, Digests, Payload, ProtocolError, Status, opcode};

const LEN: usize = 8192;
/// The ID of the first command on a connection.
const ID: u16 = 1 << 10;

/// A connection with one command outstanding, in slot 0.
struct Lab(Connection<Vec<u8>>);

impl Lab {
    fn unsent(opcode: u8) -> Self {
        let mut lab = Self(Connection::new(Vec::new(), Digests::ALL, 4));
        lab.tell(Pdu::IcResponse(Handshake::new(Digests::ALL, 4096)), &[]);
        let Poll::Ready(Ok(0)) = lab.0.table.poll_slot(&mut None, Waker::noop()) else { panic!("no slot") };
        let payload = if opcode == opcode::WRITE { Buf::zeroed(LEN).into() } else { Payload::default() };
        let request = Request {
            command: Command::new(opcode, 1),
            layout: Layout::plain(LEN),
            payload,
            in_capsule: false,
        };
        lab.0.submit(0, request, Instant::now());
        lab
    }

    fn new(opcode: u8) -> Self {
        let mut lab = Self::unsent(opcode);
        lab.0.take_output(Vec::new());
        lab
    }

    fn tell(&mut self, pdu: Pdu, data: &[u8]) -> &mut Self {
        self.0.receive(&encode(Digests::ALL, &pdu, data));
        self
    }

    fn data(&mut self, offset: usize, len: usize, success: bool) -> &mut Self {
        self.tell(
            Pdu::TargetData { extent: Extent::new(ID, 0, offset, len), last: success, success },
            &vec![7; len],
        )
    }

    fn ask(&mut self, offset: usize, len: usize) -> &mut Self {
        self.tell(Pdu::ReadyToTransfer(Extent::new(ID, 5, offset, len)), &[])
    }

    fn respond(&mut self, id: u16, status: Status) -> &mut Self {
        let (command_id, status, zero) = (id.into(), status.to_wire().into(), 0.into());
        let entry =
            CompletionEntry { result: 9.into(), queue_head: zero, queue_id: zero, command_id, status };
        self.tell(Pdu::Response(entry), &[])
    }

    fn outcome(&mut self) -> Result<Completion, Error> {
        let Poll::Ready(outcome) = self.0.table.poll_completion(0, Waker::noop()) else {
            panic!("still outstanding")
        };
        outcome
    }

    fn violation(&mut self) -> ProtocolError {
        let Err(Error::Protocol(error)) = self.outcome() else { panic!("no violation") };
        error
    }
}

#[test]
fn a_read_may_come_in_pieces_and_end_with_the_success_flag() {
    let completion = Lab::new(opcode::READ).data(0, 100, false).data(100, LEN - 100, true).outcome().unwrap();
    assert_eq!(*completion.payload.data, [7; LEN]);
}

#[test]
fn a_failed_read_keeps_its_result_and_loses_its_data() {
    let completion =
        Lab::new(opcode::READ).data(0, 100, false).respond(ID, Status::NOT_READY).outcome().unwrap();
    assert_eq!(
        (completion.status, completion.result, completion.payload.data.len()),
        (Status::NOT_READY, 9, 0)
    );
}

#[test]
fn each_lie_is_named() {
    use ProtocolError::*;
    let (read, write) = (|| Lab::new(opcode::READ), || Lab::new(opcode::WRITE));
    assert_eq!(read().respond(ID, Status::SUCCESS).violation(), ShortTransfer);
    assert_eq!(read().data(0, LEN - 1, true).violation(), ShortTransfer);
    assert_eq!(read().data(0, LEN + 1, true).violation(), DataOutOfRange);
    assert_eq!(read().data(4, 4, false).violation(), DataOutOfRange);
    assert_eq!(read().ask(0, LEN).violation(), DataOutOfRange);
    assert_eq!(read().respond(0, Status::SUCCESS).violation(), UnknownCommand(0));
    assert_eq!(read().respond(0xffff, Status::SUCCESS).violation(), UnknownCommand(0xffff));
    assert_eq!(Lab::unsent(opcode::READ).data(0, LEN, true).violation(), UnknownCommand(ID));
    assert_eq!(write().data(0, LEN, true).violation(), DataOutOfRange);
    assert_eq!(write().ask(0, LEN + 4).violation(), DataOutOfRange);
    assert_eq!(write().ask(0, 4096).ask(0, 4096).violation(), DataOutOfRange);
    assert_eq!(write().ask(0, 4096).respond(ID, Status::SUCCESS).violation(), ShortTransfer);
}

#[test]
fn damaged_data_fails_only_its_command() {
    let pdu = Pdu::TargetData { extent: Extent::new(ID, 0, 0, LEN), last: true, success: true };
    let (mut lab, mut bytes) = (Lab::new(opcode::READ), encode(Digests::ALL, &pdu, &[7; LEN]));
    bytes[1000] ^= 1;
    lab.0.receive(&bytes);
    assert!(matches!(lab.outcome(), Err(Error::DataDigest)) && lab.0.table.failure().is_none());
}

#[test]
fn a_write_is_split_as_the_target_asked() {
    let output = Lab::new(opcode::WRITE).ask(0, LEN).0.take_output(Vec::new());
    let pdus: Vec<_> = decode(Digests::ALL, &output).unwrap().into_iter().map(|(pdu, _)| pdu).collect();
    let part = |offset, last| Pdu::HostData { extent: Extent::new(ID, 5, offset, 4096), last };
    assert_eq!(pdus, [part(0, false), part(4096, true)]);
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn a_read_that_succeeds_holds_only_bytes_that_the_target_sent(steps in vec((0..4, 0..3usize, 1..3usize), 1..5)) {
        drop(Buf::copy_from(&[0xee; LEN]));
        let mut lab = Lab::new(opcode::READ);
        for (kind, offset, len) in steps {
            match kind {
                0 | 1 => lab.data(offset * 4096, len * 4096, kind == 1),
                2 => lab.ask(offset * 4096, len * 4096),
                _ => lab.respond(ID, Status::SUCCESS),
            };
        }
        if let Ok(completion) = lab.respond(ID, Status::SUCCESS).outcome() {
            prop_assert!(*completion.payload.data == [7; LEN]);
        }
    }
}
