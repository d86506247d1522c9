//! The I/O queues of a host.

use std::sync::Arc;

use hazel_buf::{Buf, SharedBuf};
use hazel_rt::timeout;
use zerocopy::IntoBytes;

use super::link::{Fate, OwnedLink, check_direction};
use super::table::Request;
use super::{Completion, ControllerInfo, Error, NamespaceInfo, Options};
use crate::payload::Layout;
use crate::spec::command::{DEALLOCATE, DatasetRange};
use crate::spec::wire_len;
use crate::{Command, Endpoint, Payload, opcode};

/// Lets any thread open I/O queues of a [`Controller`](super::Controller), for as long as that lives.
#[derive(Clone)]
pub struct Ticket(Arc<Terms>);

struct Terms {
    endpoint: Endpoint,
    options: Options,
    controller: ControllerInfo,
    namespace: NamespaceInfo,
    fate: Arc<Fate>,
}

impl Ticket {
    pub(super) fn new(
        endpoint: Endpoint,
        options: Options,
        controller: ControllerInfo,
        namespace: NamespaceInfo,
        fate: Arc<Fate>,
    ) -> Self {
        Self(Arc::new(Terms { endpoint, options, controller, namespace, fate }))
    }

    /// The controller's identity and limits.
    pub fn info(&self) -> &ControllerInfo {
        &self.0.controller
    }

    /// The namespace that the queues use.
    pub fn namespace(&self) -> &NamespaceInfo {
        &self.0.namespace
    }

    /// As [`Controller::closed`](super::Controller::closed).
    pub async fn closed(&self) -> Error {
        self.0.fate.wait().await
    }

    /// Opens a queue on this thread. IDs run from 1 to [`ControllerInfo::io_queues`], and each works once.
    pub async fn open(&self, queue_id: u16) -> Result<IoQueue, Error> {
        let Terms { endpoint, options, controller, fate, .. } = &*self.0;
        if !(1..=controller.io_queues).contains(&queue_id) {
            return Err(Error::InvalidRequest("the queue ID is not among those granted"));
        }
        if let Some(cause) = fate.cause() {
            return Err(cause);
        }
        let connect =
            OwnedLink::connect(*endpoint, options, (controller.id, queue_id), controller.queue_depth);
        let (mut link, _) = timeout(options.connect_timeout, connect).await??;
        let fate = fate.clone();
        link.guard(async move |_| fate.wait().await);
        if let Some(limit) = options.command_timeout {
            link.guard(async move |link| link.overdue(limit).await);
        }
        Ok(IoQueue { link, ticket: self.clone() })
    }
}

/// One I/O queue, for any number of tasks on the thread that opened it. Commands submitted in one tick leave in
/// one send.
///
/// Dropping the future of a command is safe, but does not stop the command. Closing or dropping a queue makes
/// this crate's target stop the I/O of the whole controller, so keep every queue until all are done.
pub struct IoQueue {
    link: OwnedLink,
    ticket: Ticket,
}

impl IoQueue {
    /// The namespace that this queue uses.
    pub fn namespace(&self) -> &NamespaceInfo {
        self.ticket.namespace()
    }

    /// Submits any command once a slot is free, and returns its completion, whatever the status.
    ///
    /// A command either sends `payload` or expects `expected_len` bytes of data, as its opcode says. For a Read
    /// that length does not count the metadata, which comes too.
    pub async fn submit(
        &self,
        command: Command,
        payload: Payload<SharedBuf>,
        expected_len: usize,
    ) -> Result<Completion, Error> {
        let layout = self.layout(&command, &payload, expected_len)?;
        let in_capsule = layout.wire_len() <= self.ticket.info().in_capsule_bytes;
        self.link.link.submit(Request { command, layout, payload, in_capsule }).await
    }

    fn layout(
        &self,
        command: &Command,
        payload: &Payload<SharedBuf>,
        expected_len: usize,
    ) -> Result<Layout, Error> {
        let sends = !payload.data.is_empty() || !payload.metadata.is_empty();
        check_direction(command, sends, expected_len > 0)?;
        let (namespace, data_len) = (self.namespace(), payload.data.len().max(expected_len));
        let (layout, fits) = if command.moves_blocks() {
            let layout =
                Layout::blocks(command.block_count() as usize, namespace.block_size, namespace.metadata_size);
            (layout, command.block_count() <= namespace.transfer_blocks)
        } else {
            (Layout::plain(data_len), data_len <= self.ticket.info().transfer_bytes)
        };
        if !fits {
            Err(Error::InvalidRequest("the transfer is larger than the target allows"))
        } else if data_len != layout.data_len() || sends && !layout.describes(payload) {
            Err(Error::InvalidRequest("the data and metadata must be as long as the command's blocks"))
        } else {
            Ok(layout)
        }
    }

    fn command(&self, opcode: u8, lba: u64, count: u32) -> Result<Command, Error> {
        if !(1..=1 << 16).contains(&count) {
            return Err(Error::InvalidRequest("a command covers from 1 to 65,536 blocks"));
        }
        Ok(Command::new(opcode, self.namespace().id).with_blocks(lba, count))
    }

    async fn call(&self, command: Command, payload: Payload<SharedBuf>) -> Result<(), Error> {
        self.submit(command, payload, 0).await?.into_success().map(drop)
    }

    /// Reads the data of up to [`NamespaceInfo::transfer_blocks`] blocks.
    pub async fn read(&self, lba: u64, count: u32) -> Result<Buf, Error> {
        let command = self.command(opcode::READ, lba, count)?;
        let len = count as usize * self.namespace().block_size;
        Ok(self.submit(command, Payload::default(), len).await?.into_success()?.payload.data)
    }

    /// Writes up to [`NamespaceInfo::transfer_blocks`] blocks: a `Buf`, a `SharedBuf`, or a [`Payload`] if the
    /// namespace has metadata.
    pub async fn write(&self, lba: u64, data: impl Into<Payload<SharedBuf>>, fua: bool) -> Result<(), Error> {
        let payload = data.into();
        let count = wire_len(payload.data.len() / self.namespace().block_size);
        self.call(self.command(opcode::WRITE, lba, count)?.with_fua(fua), payload).await
    }

    /// Makes completed writes durable.
    pub async fn flush(&self) -> Result<(), Error> {
        self.call(Command::new(opcode::FLUSH, self.namespace().id), Payload::default()).await
    }

    /// Deallocates one range.
    pub async fn deallocate(&self, lba: u64, count: u32) -> Result<(), Error> {
        let range = DatasetRange { attributes: 0.into(), count: count.into(), lba: lba.into() };
        let command =
            Command::new(opcode::DATASET_MANAGEMENT, self.namespace().id).with_dword(11, DEALLOCATE);
        self.call(command, Buf::copy_from(range.as_bytes()).into()).await
    }

    /// Zeroes up to 65,536 blocks.
    pub async fn write_zeroes(&self, lba: u64, count: u32, fua: bool) -> Result<(), Error> {
        self.call(self.command(opcode::WRITE_ZEROES, lba, count)?.with_fua(fua), Payload::default()).await
    }

    /// Closes the connection and fails every outstanding command.
    pub fn close(&self) {
        self.link.link.close(Error::Closed);
    }

    /// Resolves with the cause once the queue is closed, from either end.
    pub async fn closed(&self) -> Error {
        self.link.link.fate.wait().await
    }
}
