//! The host against a target that sends anything.

use std::task::{Poll, Waker};
use std::time::Instant;

use arbitrary::{Result, Unstructured};
use hazel_buf::Buf;

use super::connection::Connection;
use crate::fuzz::{self, Delivery};
use crate::host::Error;
use crate::host::table::{Exchange, Request};
use crate::payload::Layout;
use crate::tcp::lab::{decode, encode};
use crate::tcp::pdu::{Handshake, Pdu, kind};
use crate::{Command, Digests, Payload, opcode};

/// The IDs of the first two commands in each of three slots.
const IDS: [u16; 6] = [1024, 1025, 1026, 2048, 2049, 2050];

/// All that the host sent, and all that it told its callers.
#[derive(Default, PartialEq)]
pub(crate) struct Transcript {
    sent: Vec<u8>,
    outcomes: Vec<(String, Vec<u8>)>,
}

struct Run {
    exchange: Connection<Vec<u8>>,
    /// Each slot in use, and the data that its command expects.
    waiting: Vec<(usize, Layout)>,
    transcript: Transcript,
}

pub(crate) fn pdus(
    script: &mut Unstructured<'_>,
    digests: Digests,
    delivery: Delivery,
) -> Result<Transcript> {
    let exchange = Connection::new(Vec::new(), digests, 3);
    let mut run = Run { exchange, waiting: Vec::new(), transcript: Transcript::default() };
    if script.arbitrary::<u8>()? < 224 {
        run.exchange.receive(&encode(digests, &Pdu::IcResponse(Handshake::new(digests, 4096)), &[]));
    }
    while !script.is_empty() && run.exchange.table.failure().is_none() {
        match script.arbitrary::<u8>()? {
            0..96 => {
                delivery.soil_buffers();
                run.submit(script)?;
            }
            96..104 => run.waiting.pop().into_iter().for_each(|(slot, _)| run.exchange.table.abandon(slot)),
            _ => {
                let likely = [kind::RESPONSE, kind::TARGET_DATA, kind::READY_TO_TRANSFER];
                let bytes = fuzz::stream(script, digests, &likely, &IDS)?;
                for mut piece in delivery.split(&bytes) {
                    if delivery.is_direct {
                        run.exchange.receive_directly(&mut piece);
                    }
                    run.exchange.receive(piece);
                }
            }
        }
        if script.arbitrary::<u8>()? < 224 {
            run.transcript.sent.extend(run.exchange.take_output(Vec::new()));
        }
        run.collect();
    }
    run.exchange.fail(Error::Closed);
    run.collect();
    assert!(run.waiting.is_empty(), "a command outlives its connection");
    let sent = decode(digests, &run.transcript.sent).expect("the host keeps to the protocol");
    assert!(sent.iter().all(|(_, data)| data.is_some()), "the host's data fails its digest");
    Ok(run.transcript)
}

impl Run {
    fn submit(&mut self, script: &mut Unstructured<'_>) -> Result<()> {
        let mut place = None;
        let Poll::Ready(Ok(slot)) = self.exchange.table.poll_slot(&mut place, Waker::noop()) else {
            self.exchange.table.leave_line(place);
            return Ok(());
        };
        assert!(self.waiting.iter().all(|&(taken, _)| taken != slot), "two commands share a slot");
        let opcode = *script.choose(&[opcode::READ, opcode::WRITE, opcode::FLUSH])?;
        let layout = match opcode {
            opcode::FLUSH => Layout::default(),
            _ => Layout::blocks(script.int_in_range(1..=2)?, 4096, *script.choose(&[0, 64])?),
        };
        let only_for = |wanted| if opcode == wanted { layout } else { Layout::default() };
        let sent = only_for(opcode::WRITE);
        let payload =
            Payload { data: Buf::zeroed(sent.data_len()), metadata: Buf::zeroed(sent.metadata_len()) };
        let (command, in_capsule) = (Command::new(opcode, 1), script.arbitrary()?);
        self.exchange.submit(
            slot,
            Request { command, layout, payload: payload.freeze(), in_capsule },
            Instant::now(),
        );
        self.waiting.push((slot, only_for(opcode::READ)));
        Ok(())
    }

    fn collect(&mut self) {
        self.waiting.retain(|&(slot, expected)| {
            let Poll::Ready(outcome) = self.exchange.table.poll_completion(slot, Waker::noop()) else {
                return true;
            };
            let (text, mut bytes) = (format!("{outcome:?}"), Vec::new());
            if let Ok(completion) = outcome {
                let expected = if completion.status.is_success() { expected } else { Layout::default() };
                let payload = completion.payload.freeze();
                assert!(expected.describes(&payload), "a completion has the wrong amount of data");
                bytes = [&*payload.data, &*payload.metadata].concat();
            }
            self.transcript.outcomes.push((text, bytes));
            false
        });
    }
}
