//! The end of a queue that checks commands and signs replies.

use std::cell::RefCell;

use hazel_buf::Buf;
use hazel_core::link::{AuthError, Body, Receiver, Request};
use hazel_core::{Inspect, IoError, Key, MAX_TRANSFER, Seal, SealedDevice};
use hazel_nvmf::target::Reply;
use hazel_nvmf::{Command, Payload, Status};
use zerocopy::IntoBytes;

use crate::wire;

/// A command that `hazel-local` did not send. It was not executed, and its session must end.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Violation {
    /// It failed its check.
    #[error("a command was refused: {0}")]
    Auth(#[from] AuthError),
    /// It could not even be checked.
    #[error("a command is malformed")]
    Malformed,
}

/// One queue of a session. There must be only one for a secret and queue number.
pub struct Server(RefCell<Receiver>);

impl Server {
    /// Queue number `queue` of the session with this secret.
    pub fn new(secret: &Key, queue: u16) -> Self {
        Self(Receiver::new(secret, queue).into())
    }

    /// Executes a command on `device` if it is authentic and new, and signs the outcome.
    pub async fn execute(
        &self,
        device: &(impl SealedDevice + Inspect),
        command: &Command,
        payload: Payload,
    ) -> Result<Reply, Violation> {
        let (request, signature) = wire::decode(command);
        let mut seals = [Seal::LOST; MAX_TRANSFER];
        let count =
            if matches!(request.opcode, wire::READ | wire::WRITE) { request.count as usize } else { 0 };
        let seals = seals.get_mut(..count).ok_or(Violation::Malformed)?;
        let mut body = Body::default();
        if request.opcode == wire::WRITE {
            wire::unpack_seals(&payload.metadata, seals).ok_or(Violation::Malformed)?;
            body = Body { fields: seals.as_bytes(), sectors: &payload.data };
        }
        let admitted = self.0.borrow_mut().admit(request, body, signature)?;

        let (status, payload) = match run(device, request, payload.data, seals).await {
            Ok(payload) => (Status::SUCCESS, payload),
            Err(error) => (wire::status_of(error), Payload::default()),
        };
        let body = if request.opcode == wire::READ && status.is_success() {
            Body { fields: seals.as_bytes(), sectors: &payload.data }
        } else {
            Body::of_fields(&payload.data)
        };
        let result = self.0.borrow().sign_reply(admitted, status.bits(), body)?;
        Ok(Reply { status, result, payload: payload.into() })
    }
}

async fn run(
    device: &(impl SealedDevice + Inspect),
    request: Request,
    data: Buf,
    seals: &mut [Seal],
) -> Result<Payload, IoError> {
    let Request { first, count, .. } = request;
    let mut reply = Payload::default();
    match (request.opcode, request.flags) {
        (wire::READ, 0) => {
            reply = Payload { data: device.read(first, seals).await?, metadata: wire::pack_seals(seals) }
        }
        (wire::WRITE, _) => device.write(first, data.freeze(), seals).await?,
        (wire::DEALLOCATE, _) => device.deallocate(first..first.saturating_add(count.into())).await?,
        (wire::FLUSH, 0) => reply.data = Buf::copy_from(&device.flush().await?.0.to_le_bytes()),
        (wire::INSPECT, _) => {
            reply.data = Box::pin(device.inspect(wire::query_of(request).ok_or(IoError::OutOfRange)?)).await?
        }
        _ => return Err(IoError::OutOfRange),
    }
    Ok(reply)
}
