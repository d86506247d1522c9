//! The Connect command, which makes a connection an admin queue or an I/O queue.

use uuid::Uuid;
use zerocopy::FromBytes;

use super::controller::Association;
use super::{Limits, Reply};
use crate::spec::fabrics::{ADMIN_QUEUE_DEPTH, ANY_CONTROLLER, ConnectData};
use crate::spec::halves;
use crate::{Command, Nqn, NqnError, Status};

#[derive(Debug, thiserror::Error)]
pub(super) enum ConnectError {
    #[error("its format is unknown")]
    Format,
    #[error("its data is not 1024 bytes")]
    DataLength,
    #[error("its host name is invalid: {0}")]
    HostName(NqnError),
    #[error("its subsystem name is invalid: {0}")]
    SubsystemName(NqnError),
    #[error("a queue depth of {0} is outside the limit")]
    Depth(u32),
    #[error("queue {0} is outside the limit or has been used")]
    QueueId(u16),
    #[error("the host has no live controller {0}")]
    UnknownController(u16),
    #[error("there is no subsystem {0:?}")]
    UnknownSubsystem(Nqn),
    #[error("host {host:?} is not allowed to use {subsystem:?}")]
    HostNotAllowed { host: Nqn, subsystem: Nqn },
    #[error(
        "host {0:?} has come without TLS; connect it as `hazelctl attach --host` says, or set allow_plaintext in local.toml"
    )]
    Plaintext(Nqn),
    #[error("subsystem {0:?} is not ready")]
    NotReady(Nqn),
    #[error("the host's last controller is still finishing its commands")]
    Draining,
    #[error("the host has run ahead of the subsystem's limits")]
    Overdrawn,
    #[error("all controller IDs are in use")]
    NoControllerId,
    #[error("the application answered {0}")]
    Refused(Status),
}

impl ConnectError {
    pub(super) fn reply(&self) -> Reply {
        // The result points at the offending field: a byte of the command or, with this bit, of its data.
        const IN_DATA: u64 = 1 << 16;
        let invalid = |offset| Reply::from(Status::INVALID_CONNECT_PARAMETERS).with_result(offset);
        match self {
            Self::Format => Status::INCOMPATIBLE_FORMAT.into(),
            Self::DataLength => Status::INVALID_DATA_LENGTH.into(),
            Self::QueueId(_) => invalid(42),
            Self::Depth(_) => invalid(44),
            Self::UnknownController(_) => invalid(IN_DATA | 16),
            Self::SubsystemName(_) | Self::UnknownSubsystem(_) => invalid(IN_DATA | 256),
            Self::HostName(_) => invalid(IN_DATA | 512),
            Self::HostNotAllowed { .. } => Status::HOST_NOT_ALLOWED.into(),
            // It invites a retry: a host that was connected when plaintext was still allowed then keeps its disk, and waits.
            Self::Plaintext(_) => Status::from_bits(Status::HOST_NOT_ALLOWED.code()).into(),
            Self::NotReady(_) | Self::Draining | Self::Overdrawn | Self::NoControllerId => {
                Status::CONTROLLER_BUSY.into()
            }
            Self::Refused(status) if status.is_success() => Status::INTERNAL_ERROR.into(),
            Self::Refused(status) => (*status).into(),
        }
    }
}

pub(super) struct ConnectRequest {
    pub(super) association: Association,
    /// For an admin queue, the target chooses it.
    pub(super) controller_id: u16,
    pub(super) queue_id: u16,
    pub(super) depth: u16,
    pub(super) keep_alive_ms: u32,
}

impl ConnectRequest {
    pub(super) fn parse(command: &Command, data: &[u8], limits: &Limits) -> Result<Self, ConnectError> {
        let (format, queue_id) = halves(command.dword(10));
        if format != 0 {
            return Err(ConnectError::Format);
        }
        let data = ConnectData::ref_from_bytes(data).map_err(|_| ConnectError::DataLength)?;
        let controller_id = data.controller_id.get();
        if queue_id == 0 && controller_id != ANY_CONTROLLER {
            return Err(ConnectError::UnknownController(controller_id));
        }
        let last_entry = halves(command.dword(11)).0;
        let max_depth = limits.queue_depth.max(if queue_id == 0 { ADMIN_QUEUE_DEPTH } else { 0 });
        if !(1..max_depth).contains(&last_entry) {
            return Err(ConnectError::Depth(u32::from(last_entry) + 1));
        }
        let host_id = Uuid::from_bytes(data.host_id);
        // SPDK's tools send no name unless they are given one. A name is only a claim, so the ID does as well.
        let host = match data.host_nqn[0] {
            0 => Nqn::from_uuid(host_id),
            _ => Nqn::from_field(&data.host_nqn).map_err(ConnectError::HostName)?,
        };
        let association = Association {
            host,
            host_id,
            subsystem: Nqn::from_field(&data.subsystem_nqn).map_err(ConnectError::SubsystemName)?,
        };
        Ok(Self {
            association,
            controller_id,
            queue_id,
            depth: last_entry + 1,
            keep_alive_ms: command.dword(12),
        })
    }
}
