//! The raw level: an application that sees whole commands.

use std::sync::Arc;

use hazel_buf::{Buf, SharedBuf};

use super::controller::ControllerHandle;
use crate::{Command, Payload, Status};

/// What serves one subsystem.
pub trait Service: Send + Sync + 'static {
    /// The state of one controller.
    type Session: Session;

    /// Called for each admin Connect. An error refuses it; [`Status::CONTROLLER_BUSY`] makes a host try again.
    fn open_session(&self, controller: ControllerHandle) -> Result<Self::Session, Status>;
}

/// The application's state for one controller. The target lets go of it once the controller has ended and its
/// last command has finished.
///
/// No future of this trait is dropped before it finishes. One that may wait for the host must therefore also
/// wait for [`ControllerHandle::ended`].
pub trait Session: Send + Sync + 'static {
    /// What executes the commands of one I/O queue.
    type Handler: Handler;

    /// Called for each I/O Connect, on the queue's worker. An error refuses it. A controller opens each queue
    /// ID at most once.
    fn open_queue(self: &Arc<Self>, queue_id: u16) -> Result<Self::Handler, Status>;

    /// Takes the data of a Security Send, which is at most 8 KiB.
    async fn security_send(&self, _command: &Command, _data: Buf) -> Result<(), Status> {
        Err(Status::INVALID_OPCODE)
    }

    /// Answers a Security Receive with up to `max_len` bytes, which is at most 8 KiB. The host gets them
    /// padded with zeroes, and their number as the command's result.
    async fn security_receive(&self, _command: &Command, _max_len: usize) -> Result<Buf, Status> {
        Err(Status::INVALID_OPCODE)
    }
}

/// Executes the commands of one I/O queue, many at a time.
pub trait Handler: 'static {
    /// Executes any I/O command. The future is first polled as soon as the command has arrived, and is never
    /// dropped before it finishes.
    ///
    /// The target has checked only the transfer: it is within the limit, and for a Read or Write it is as long
    /// as the command's blocks. The opcode, the namespace ID and the range are the handler's to check.
    async fn execute(&self, command: &Command, payload: Payload) -> Reply;
}

/// The answer to a command.
#[derive(Debug)]
pub struct Reply {
    /// How it ended.
    pub status: Status,
    /// Dwords 0 and 1 of the completion, which reach the host whatever the status.
    pub result: u64,
    /// Sent only on success. A Read must fill its blocks exactly. Other data is padded with zeroes to the
    /// length that the host asked for.
    pub payload: Payload<SharedBuf>,
}

impl Reply {
    /// A successful reply with data.
    pub fn data(payload: impl Into<Payload<SharedBuf>>) -> Self {
        Self { status: Status::SUCCESS, result: 0, payload: payload.into() }
    }

    /// Sets the result.
    #[must_use]
    pub fn with_result(self, result: u64) -> Self {
        Self { result, ..self }
    }

    pub(super) fn value(result: impl Into<u64>) -> Self {
        Self::from(Status::SUCCESS).with_result(result.into())
    }
}

impl From<Status> for Reply {
    #[inline]
    fn from(status: Status) -> Self {
        Self { status, result: 0, payload: Payload::default() }
    }
}

impl From<Result<(), Status>> for Reply {
    #[inline]
    fn from(outcome: Result<(), Status>) -> Self {
        outcome.err().unwrap_or(Status::SUCCESS).into()
    }
}
