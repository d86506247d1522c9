//! The end of a queue that signs commands and checks replies.

use std::cell::RefCell;
use std::ops::Range;

use hazel_buf::{Buf, SharedBuf};
use hazel_core::link::{AuthError, Body, Request, Sender, Signature};
use hazel_core::{FlushMark, Inspect, IoError, Key, MAX_TRANSFER, Query, SECTOR_SIZE, Seal, SealedDevice};
use hazel_nvmf::host::{self, Completion, IoQueue};
use hazel_nvmf::{Command, Payload, Status};
use zerocopy::IntoBytes;

use crate::wire::{self, Round};

/// Carries commands to the other end. It is not trusted.
pub trait Transport {
    /// Waits until a command that moves `bytes` may be sent, and holds its place. A command that waited after it was signed could fall out
    /// of the replay window.
    async fn wait_for_room(&self, _bytes: usize, _is_flush: bool) -> impl Sized {}

    /// Sends a command, which expects `expected_len` bytes of data back.
    async fn submit(
        &self,
        command: Command,
        payload: Payload<SharedBuf>,
        expected_len: usize,
    ) -> Result<Completion, host::Error>;
}

impl Transport for IoQueue {
    fn submit(
        &self,
        command: Command,
        payload: Payload<SharedBuf>,
        expected_len: usize,
    ) -> impl Future<Output = Result<Completion, host::Error>> {
        IoQueue::submit(self, command, payload, expected_len)
    }
}

/// Why a queue can no longer be used.
#[derive(Clone, Debug, thiserror::Error)]
pub enum Broken {
    /// The connection failed.
    #[error(transparent)]
    Transport(#[from] host::Error),
    /// A server cannot sign that it has no such session, so this may be a forgery, which ends the session all the same.
    #[error("the server has ended the session")]
    Ended,
    /// Somebody is altering the traffic.
    #[error("a reply was refused: {0}")]
    Auth(#[from] AuthError),
}

/// One queue of a session.
///
/// [`IoError::Unavailable`] means that the command's fate is unknown. The caller must end the session, and
/// must do so too if it gives up waiting: only that stops the command from landing later.
pub struct Client<T> {
    transport: T,
    sender: RefCell<Sender>,
    broken: RefCell<Option<Broken>>,
}

impl<T: Transport> Client<T> {
    /// Queue number `queue` of the session with this secret.
    pub fn new(transport: T, secret: &Key, queue: u16) -> Self {
        Self { transport, sender: Sender::new(secret, queue).into(), broken: RefCell::default() }
    }

    /// The first thing that went wrong between the two ends, if anything did.
    pub fn broken(&self) -> Option<Broken> {
        self.broken.borrow().clone()
    }

    /// Writes as of `round`, which only matters on a shared volume.
    pub async fn write_in(
        &self,
        round: Round,
        first: u64,
        data: SharedBuf,
        seals: &[Seal],
    ) -> Result<(), IoError> {
        let request = Request { flags: round, ..transfer(wire::WRITE, first, seals)? };
        let payload = Payload { data, metadata: wire::pack_seals(seals).freeze() };
        self.check(&self.call(request, seals.as_bytes(), payload, 0).await?, Body::default())
    }

    /// The same for a deallocation.
    pub async fn deallocate_in(&self, round: Round, sectors: Range<u64>) -> Result<(), IoError> {
        let mut first = sectors.start;
        while first < sectors.end {
            let count = u32::try_from(sectors.end - first).unwrap_or(u32::MAX);
            let request = Request { opcode: wire::DEALLOCATE, flags: round, first, count };
            self.check(&self.call(request, &[], Payload::default(), 0).await?, Body::default())?;
            first += u64::from(count);
        }
        Ok(())
    }

    fn break_with(&self, cause: impl Into<Broken>) -> IoError {
        self.broken.borrow_mut().get_or_insert(cause.into());
        IoError::Unavailable
    }

    async fn call(
        &self,
        request: Request,
        fields: &[u8],
        payload: Payload<SharedBuf>,
        expected_len: usize,
    ) -> Result<Unchecked, IoError> {
        let _place = self
            .transport
            .wait_for_room(payload.data.len() + expected_len, request.opcode == wire::FLUSH)
            .await;
        let body = Body { fields, sectors: &payload.data };
        let command = self.sender.borrow_mut().sign(request, body).map_err(|error| self.break_with(error))?;
        let completion = self.transport.submit(wire::encode(request, command), payload, expected_len).await;
        Ok(Unchecked {
            command,
            first: request.first,
            completion: completion.map_err(|error| self.break_with(error))?,
        })
    }

    /// Checks a reply whose MAC covers `body` if it reports success, and nothing if it reports an error.
    fn check(&self, reply: &Unchecked, body: Body<'_>) -> Result<(), IoError> {
        let Completion { status, result, .. } = reply.completion;
        let body = if status.is_success() { body } else { Body::default() };
        let checked = self.sender.borrow().check_reply(&reply.command, status.bits(), body, result);
        checked.map_err(|error| {
            self.break_with(if status == Status::COMMAND_SEQUENCE_ERROR {
                Broken::Ended
            } else {
                error.into()
            })
        })?;
        if status.is_success() { Ok(()) } else { Err(wire::error_of(status, reply.first)) }
    }
}

struct Unchecked {
    command: Signature,
    first: u64,
    completion: Completion,
}

fn transfer(opcode: u8, first: u64, seals: &[Seal]) -> Result<Request, IoError> {
    let count = u32::try_from(seals.len()).ok().filter(|_| (1..=MAX_TRANSFER).contains(&seals.len()));
    Ok(Request { opcode, flags: 0, first, count: count.ok_or(IoError::OutOfRange)? })
}

impl<T: Transport> SealedDevice for Client<T> {
    async fn read(&self, first: u64, seals: &mut [Seal]) -> Result<Buf, IoError> {
        let len = seals.len() * SECTOR_SIZE;
        let reply = self.call(transfer(wire::READ, first, seals)?, &[], Payload::default(), len).await?;
        let Payload { data, metadata } = &reply.completion.payload;
        let whole = wire::unpack_seals(metadata, seals).is_some() && data.len() == len;
        // No authentic success has an empty body, so a short one fails its MAC.
        self.check(
            &reply,
            if whole { Body { fields: seals.as_bytes(), sectors: data } } else { Body::default() },
        )?;
        Ok(reply.completion.payload.data)
    }

    fn write(
        &self,
        first: u64,
        data: SharedBuf,
        seals: &[Seal],
    ) -> impl Future<Output = Result<(), IoError>> {
        self.write_in(0, first, data, seals)
    }

    fn deallocate(&self, sectors: Range<u64>) -> impl Future<Output = Result<(), IoError>> {
        self.deallocate_in(0, sectors)
    }

    async fn flush(&self) -> Result<FlushMark, IoError> {
        let request = Request { opcode: wire::FLUSH, flags: 0, first: 0, count: 0 };
        let reply = self.call(request, &[], Payload::default(), size_of::<u64>()).await?;
        let mark = reply.completion.payload.data.first_chunk().copied().unwrap_or_default();
        self.check(&reply, Body::of_fields(&mark))?;
        Ok(FlushMark(u64::from_le_bytes(mark)))
    }
}

impl<T: Transport> Inspect for Client<T> {
    async fn inspect(&self, query: Query) -> Result<Buf, IoError> {
        let reply = self.call(wire::request_of(query), &[], Payload::default(), query.answer_len()).await?;
        self.check(&reply, Body::of_fields(&reply.completion.payload.data))?;
        Ok(reply.completion.payload.data)
    }
}
