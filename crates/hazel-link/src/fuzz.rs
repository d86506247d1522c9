//! The entry point for the fuzzer: a client and a server, with a network between them that does what the input
//! says.

use std::cell::{Cell, RefCell};
use std::ops::Range;

use arbitrary::{Result, Unstructured};
use futures_lite::future::block_on;
use hazel_buf::{Buf, SharedBuf};
use hazel_core::link::{Body, Request, Sender};
use hazel_core::{
    Damage, FlushMark, Inspect, IoError, Key, MAX_TRANSFER, Query, SECTOR_SIZE, Seal, SealedDevice,
};
use hazel_nvmf::host::{self, Completion};
use hazel_nvmf::{Command, Payload, Status};
use zerocopy::{FromZeros, IntoBytes};

use crate::greeting::{decode_answer, encode_answer};
use crate::{Client, Hello, Server, Transport, wire};

/// The device must see only what the client sent, and that once. The client must hear what the device answered,
/// or that the link is broken.
pub fn link(input: &[u8]) {
    let script = &mut Unstructured::new(input);
    let secret = Key::from_bytes(&[9; 32]);
    let run = match script.arbitrary::<u8>() {
        Ok(0..240) => session(script, &secret),
        Ok(240..248) => signed_nonsense(script, &secret),
        _ => greetings(script),
    };
    run.expect("any input is a script");
}

#[derive(Clone, Debug, PartialEq)]
enum Call {
    Read(u64, usize),
    Write(u64, Vec<Seal>, Vec<u8>),
    Deallocate(Range<u64>),
    Flush,
    Inspect(Query),
}

/// The seals and then the data of a read, the mark of a flush, or the answer to a query.
type Answer = Result<Vec<u8>, IoError>;

/// Keeps each call with its answer, which is never the same as an earlier one.
#[derive(Default)]
struct Recorder {
    calls: RefCell<Vec<(Call, Answer)>>,
    error: Cell<Option<IoError>>,
}

impl Recorder {
    fn answer(&self, call: Call, bytes: &mut [u8]) -> Result<(), IoError> {
        let mut calls = self.calls.borrow_mut();
        bytes.fill(calls.len().to_le_bytes()[0]);
        let outcome = self.error.get().map_or(Ok(()), Err);
        calls.push((call, outcome.map(|()| bytes.to_vec())));
        outcome
    }
}

impl SealedDevice for Recorder {
    async fn read(&self, first: u64, seals: &mut [Seal]) -> Result<Buf, IoError> {
        let mut answer = vec![0; size_of_val(seals) + seals.len() * SECTOR_SIZE];
        self.answer(Call::Read(first, seals.len()), &mut answer)?;
        let (seal_bytes, data) = answer.split_at(size_of_val(seals));
        seals.as_mut_bytes().copy_from_slice(seal_bytes);
        Ok(Buf::copy_from(data))
    }

    async fn write(&self, first: u64, data: SharedBuf, seals: &[Seal]) -> Result<(), IoError> {
        self.answer(Call::Write(first, seals.to_vec(), data.to_vec()), &mut [])
    }

    async fn deallocate(&self, sectors: Range<u64>) -> Result<(), IoError> {
        self.answer(Call::Deallocate(sectors), &mut [])
    }

    async fn flush(&self) -> Result<FlushMark, IoError> {
        let mut mark = [0; 8];
        self.answer(Call::Flush, &mut mark).map(|()| FlushMark(u64::from_le_bytes(mark)))
    }
}

impl Inspect for Recorder {
    async fn inspect(&self, query: Query) -> Result<Buf, IoError> {
        let mut answer = Buf::zeroed(query.answer_len());
        self.answer(Call::Inspect(query), &mut answer).map(|()| answer)
    }
}

/// A command, or the status and result of a reply, with its payload.
#[derive(Clone, Default, PartialEq)]
struct Message {
    head: Vec<u8>,
    data: Vec<u8>,
    metadata: Vec<u8>,
}

impl Message {
    fn new(head: &[u8], payload: &Payload<SharedBuf>) -> Self {
        Self { head: head.to_vec(), data: payload.data.to_vec(), metadata: payload.metadata.to_vec() }
    }

    fn payload(&self) -> Payload {
        Payload { data: Buf::copy_from(&self.data), metadata: Buf::copy_from(&self.metadata) }
    }
}

struct Network<'a, 'b> {
    script: RefCell<&'a mut Unstructured<'b>>,
    server: Server,
    device: Recorder,
    commands: RefCell<Vec<Message>>,
    replies: RefCell<Vec<Message>>,
    meddled: Cell<bool>,
}

impl Network<'_, '_> {
    /// Alters a message, or puts parts of earlier ones in its place.
    fn meddle(&self, original: Message, seen: &RefCell<Vec<Message>>) -> Result<Message> {
        let (script, seen) = (&mut *self.script.borrow_mut(), &mut *seen.borrow_mut());
        let mut message = original.clone();
        seen.push(original);
        while let choice @ 160.. = script.arbitrary::<u8>()? {
            let old = script.choose(seen)?;
            let (part, old_part) = match script.int_in_range(0..=2)? {
                0 => (&mut message.head, &old.head),
                1 => (&mut message.metadata, &old.metadata),
                _ => (&mut message.data, &old.data),
            };
            match choice % 4 {
                0 if !part.is_empty() => {
                    let at = script.choose_index(part.len())?;
                    part[at] ^= script.arbitrary::<u8>()?;
                }
                1 => part.resize(script.int_in_range(0..=part.len() + 64)?, 0),
                2 => part.clone_from(old_part),
                _ => message = old.clone(),
            }
            message.head.resize(old.head.len(), 0);
        }
        self.meddled.update(|meddled| meddled || seen.last() != Some(&message));
        Ok(message)
    }
}

impl Transport for &Network<'_, '_> {
    async fn submit(
        &self,
        mut command: Command,
        payload: Payload<SharedBuf>,
        _: usize,
    ) -> Result<Completion, host::Error> {
        let sent = self
            .meddle(Message::new(command.as_bytes(), &payload), &self.commands)
            .expect("any input is a script");
        command.as_mut_bytes().copy_from_slice(&sent.head);
        let reply = match self.server.execute(&self.device, &command, sent.payload()).await {
            Ok(reply) => {
                let head = [reply.result, reply.status.bits().into()];
                Message::new(head.as_bytes(), &reply.payload)
            }
            // The network may still claim success.
            Err(_) => Message { head: vec![0; 16], ..Message::default() },
        };
        let reply = self.meddle(reply, &self.replies).expect("any input is a script");
        let mut head = [0u64; 2];
        head.as_mut_bytes().copy_from_slice(&reply.head);
        Ok(Completion {
            status: Status::from_bits((head[1] & 0xffff) as u16),
            result: head[0],
            payload: reply.payload(),
        })
    }
}

fn session(script: &mut Unstructured<'_>, secret: &Key) -> Result<()> {
    let network = Network {
        script: script.into(),
        server: Server::new(secret, 1),
        device: Recorder::default(),
        commands: RefCell::default(),
        replies: RefCell::default(),
        meddled: false.into(),
    };
    let client = Client::new(&network, secret, 1);
    let (mut undelivered, mut checked) = (Vec::new(), 0);
    while !network.script.borrow().is_empty() && checked + undelivered.len() < 40 {
        let (call, error) = any_call(&mut network.script.borrow_mut())?;
        network.device.error.set(error);
        network.meddled.set(false);
        let heard = block_on(make(&client, &call));
        undelivered.push(call.clone());

        let calls = network.device.calls.borrow();
        let executed = calls.get(checked);
        checked = calls.len();
        if let Some((executed, _)) = executed {
            let sent = undelivered.iter().position(|call| call == executed);
            undelivered.remove(sent.expect("the server executed a forged or repeated command"));
        }
        if heard == Err(IoError::Unavailable) {
            assert!(network.meddled.get() && client.broken().is_some(), "an honest link broke");
        } else {
            assert_eq!(executed, Some(&(call, heard)), "the client believed a forged reply");
        }
    }
    Ok(())
}

/// A call, and how the device is to fail it.
fn any_call(script: &mut Unstructured<'_>) -> Result<(Call, Option<IoError>)> {
    let first = u64::from(script.arbitrary::<u8>()?) << script.int_in_range(0..=48)?;
    let count = *script.choose(&[1, 1, 1, 1, 2, 2, 3, MAX_TRANSFER])?;
    let call = match script.int_in_range(0..=4)? {
        0 => Call::Read(first, count),
        1 => {
            let mut seals = vec![Seal::new_zeroed(); count];
            seals.as_mut_bytes().fill(script.arbitrary()?);
            Call::Write(first, seals, vec![script.arbitrary()?; count * SECTOR_SIZE])
        }
        2 => Call::Deallocate(first..first + script.int_in_range(1..=u64::from(u32::MAX))?),
        3 => Call::Inspect(Query::NextSet(first)),
        _ => Call::Flush,
    };
    let unreadable =
        IoError::Damaged { sector: if call == Call::Flush { 0 } else { first }, cause: Damage::Unreadable };
    let errors = [unreadable, IoError::NoSpace, IoError::WriteFailed, IoError::OutOfRange];
    Ok((call, errors.into_iter().rev().nth(usize::from(!script.arbitrary::<u8>()?) / 8)))
}

async fn make(client: &(impl SealedDevice + Inspect), call: &Call) -> Answer {
    match call {
        &Call::Read(first, count) => {
            let mut seals = vec![Seal::LOST; count];
            let data = client.read(first, &mut seals).await?;
            Ok([seals.as_bytes(), &data].concat())
        }
        Call::Write(first, seals, data) => {
            let data = Buf::copy_from(data).freeze();
            client.write(*first, data, seals).await.map(|()| Vec::new())
        }
        Call::Deallocate(sectors) => client.deallocate(sectors.clone()).await.map(|()| Vec::new()),
        &Call::Inspect(query) => client.inspect(query).await.map(|answer| answer.to_vec()),
        Call::Flush => client.flush().await.map(|mark| mark.0.to_le_bytes().into()),
    }
}

/// A peer that has the key can sign anything. Whatever the server answers must be signed in turn.
fn signed_nonsense(script: &mut Unstructured<'_>, secret: &Key) -> Result<()> {
    let mut command = Command::new(
        *script.choose(&[wire::READ, wire::WRITE, wire::DEALLOCATE, wire::FLUSH, wire::INSPECT, 0])?,
        1,
    );
    for index in 10..14 {
        command = command.with_dword(index, script.arbitrary()?);
    }
    let (request, _) = wire::decode(&command);
    let Request { opcode, flags, count, .. } = request;
    let seals = vec![Seal::LOST; if opcode == wire::WRITE { count.min(32) as usize } else { 0 }];
    let mut sender = Sender::new(secret, 1);
    let signature =
        sender.sign(request, Body::of_fields(seals.as_bytes())).expect("the body is short enough");
    let signed = wire::encode(request, signature);

    let (device, payload) =
        (Recorder::default(), Payload { data: Buf::default(), metadata: wire::pack_seals(&seals) });
    match block_on(Server::new(secret, 1).execute(&device, &signed, payload)) {
        Ok(reply) => {
            let body = device.calls.take().pop().and_then(|(_, answer)| answer.ok());
            assert_eq!(body.is_some(), reply.status.is_success());
            assert!(
                body.is_none()
                    || flags == 0
                    || [wire::INSPECT, wire::WRITE, wire::DEALLOCATE].contains(&opcode),
                "a flag that means nothing was accepted"
            );
            let body = body.unwrap_or_default();
            let (fields, sectors) =
                body.split_at(body.len() - if opcode == wire::READ { reply.payload.data.len() } else { 0 });
            let checked =
                sender.check_reply(&signature, reply.status.bits(), Body { fields, sectors }, reply.result);
            assert_eq!(checked, Ok(()));
        }
        Err(_) => assert!(count as usize > MAX_TRANSFER),
    }
    Ok(())
}

/// Whatever a greeting is taken to say, saying that again means the same.
fn greetings(script: &mut Unstructured<'_>) -> Result<()> {
    let bytes = script.arbitrary()?;
    if let Ok(hello) = Hello::decode(bytes) {
        assert_eq!((Hello::decode(hello.encode()), &hello.encode()[..4]), (Ok(hello), &bytes[..4]));
    }
    let answer = decode_answer(bytes);
    assert_eq!(decode_answer(encode_answer(answer)), answer);
    assert!(answer.is_err() || encode_answer(answer)[..6] == bytes[..6]);
    Ok(())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn link(input in prop::collection::vec(any::<u8>(), 0..300)) {
            super::link(&input);
        }
    }
}
