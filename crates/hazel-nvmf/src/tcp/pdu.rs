//! The headers of NVMe/TCP's protocol data units.

use zerocopy::little_endian::{U16, U32};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use crate::spec::command::{Command, CompletionEntry};
use crate::spec::wire_len;

pub(crate) const DIGEST_LEN: usize = 4;

pub(crate) mod kind {
    pub(crate) const IC_REQUEST: u8 = 0x00;
    pub(crate) const IC_RESPONSE: u8 = 0x01;
    pub(crate) const HOST_TERMINATE: u8 = 0x02;
    pub(crate) const TARGET_TERMINATE: u8 = 0x03;
    pub(crate) const COMMAND: u8 = 0x04;
    pub(crate) const RESPONSE: u8 = 0x05;
    pub(crate) const HOST_DATA: u8 = 0x06;
    pub(crate) const TARGET_DATA: u8 = 0x07;
    pub(crate) const READY_TO_TRANSFER: u8 = 0x09;
}

pub(crate) mod flag {
    pub(crate) const HEADER_DIGEST: u8 = 1;
    pub(crate) const DATA_DIGEST: u8 = 2;
    pub(crate) const LAST: u8 = 4;
    pub(crate) const SUCCESS: u8 = 8;
}

/// Which CRC32C digests a connection uses.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Digests {
    /// One after each header.
    pub header: bool,
    /// One after each run of data.
    pub data: bool,
}

impl Digests {
    /// Both digests.
    pub const ALL: Self = Self { header: true, data: true };

    /// The handshake and the flags of a PDU use the same two bits.
    pub(crate) fn bits(self) -> u8 {
        (u8::from(self.header) * flag::HEADER_DIGEST) | (u8::from(self.data) * flag::DATA_DIGEST)
    }

    pub(crate) fn from_bits(bits: u8) -> Self {
        Self { header: bits & flag::HEADER_DIGEST != 0, data: bits & flag::DATA_DIGEST != 0 }
    }

    /// The digests that one PDU carries. Those that open and end a connection have none.
    pub(crate) fn of_pdu(self, kind: u8, has_data: bool) -> Self {
        let covered = kind >= kind::COMMAND;
        Self { header: self.header && covered, data: self.data && covered && has_data }
    }
}

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub(crate) struct CommonHeader {
    pub(crate) kind: u8,
    pub(crate) flags: u8,
    pub(crate) header_len: u8,
    pub(crate) data_offset: u8,
    pub(crate) total_len: U32,
}

/// The start of ICReq and of ICResp. The rest of them is reserved.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub(crate) struct Handshake {
    pub(crate) version: U16,
    /// The alignment that the sender wants for the data it receives, in dwords, less one.
    pub(crate) alignment: u8,
    pub(crate) digests: u8,
    /// From a host, the R2Ts it allows per command, less one. From a target, the most data in one PDU.
    pub(crate) limit: U32,
}

impl Handshake {
    pub(crate) fn new(digests: Digests, limit: usize) -> Self {
        Self { version: U16::ZERO, alignment: 0, digests: digests.bits(), limit: wire_len(limit).into() }
    }

    pub(crate) fn is_supported(&self) -> bool {
        self.version == 0 && self.alignment < 32
    }
}

/// The part of a command's data that a PDU carries or asks for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub(crate) struct Extent {
    pub(crate) command_id: U16,
    pub(crate) tag: U16,
    offset: U32,
    len: U32,
}

impl Extent {
    pub(crate) fn new(command_id: u16, tag: u16, offset: usize, len: usize) -> Self {
        let (offset, len) = (wire_len(offset).into(), wire_len(len).into());
        Self { command_id: command_id.into(), tag: tag.into(), offset, len }
    }

    pub(crate) fn offset(&self) -> usize {
        self.offset.get() as usize
    }

    pub(crate) fn len(&self) -> usize {
        self.len.get() as usize
    }
}

/// A PDU without its data.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Pdu {
    IcRequest(Handshake),
    IcResponse(Handshake),
    HostTerminate(U16),
    TargetTerminate(U16),
    Command(Command),
    Response(CompletionEntry),
    HostData { extent: Extent, last: bool },
    TargetData { extent: Extent, last: bool, success: bool },
    ReadyToTransfer(Extent),
}

/// The length of the header of a kind of PDU, and whether data may follow it.
pub(crate) fn shape(kind: u8) -> Option<(u8, bool)> {
    match kind {
        kind::IC_REQUEST | kind::IC_RESPONSE => Some((128, false)),
        kind::COMMAND => Some((72, true)),
        kind::RESPONSE | kind::READY_TO_TRANSFER => Some((24, false)),
        kind::HOST_TERMINATE | kind::TARGET_TERMINATE | kind::HOST_DATA | kind::TARGET_DATA => {
            Some((24, true))
        }
        _ => None,
    }
}

impl Pdu {
    /// The kind, the flags, and the bytes after the common header, which zeroes complete.
    pub(crate) fn parts(&self) -> (u8, u8, &[u8]) {
        match self {
            Self::IcRequest(handshake) => (kind::IC_REQUEST, 0, handshake.as_bytes()),
            Self::IcResponse(handshake) => (kind::IC_RESPONSE, 0, handshake.as_bytes()),
            Self::HostTerminate(status) => (kind::HOST_TERMINATE, 0, status.as_bytes()),
            Self::TargetTerminate(status) => (kind::TARGET_TERMINATE, 0, status.as_bytes()),
            Self::Command(command) => (kind::COMMAND, 0, command.as_bytes()),
            Self::Response(entry) => (kind::RESPONSE, 0, entry.as_bytes()),
            Self::HostData { extent, last } => {
                (kind::HOST_DATA, u8::from(*last) * flag::LAST, extent.as_bytes())
            }
            Self::TargetData { extent, last, success } => {
                let flags = (u8::from(*last) * flag::LAST) | (u8::from(*success) * flag::SUCCESS);
                (kind::TARGET_DATA, flags, extent.as_bytes())
            }
            Self::ReadyToTransfer(extent) => (kind::READY_TO_TRANSFER, 0, extent.as_bytes()),
        }
    }

    pub(crate) fn from_parts(kind: u8, flags: u8, body: &[u8]) -> Option<Self> {
        fn read<T: FromBytes>(body: &[u8]) -> Option<T> {
            T::read_from_prefix(body).ok().map(|(value, _)| value)
        }
        let (last, success) = (flags & flag::LAST != 0, flags & flag::SUCCESS != 0);
        Some(match kind {
            kind::IC_REQUEST => Self::IcRequest(read(body)?),
            kind::IC_RESPONSE => Self::IcResponse(read(body)?),
            kind::HOST_TERMINATE => Self::HostTerminate(read(body)?),
            kind::TARGET_TERMINATE => Self::TargetTerminate(read(body)?),
            kind::COMMAND => Self::Command(read(body)?),
            kind::RESPONSE => Self::Response(read(body)?),
            kind::HOST_DATA => Self::HostData { extent: read(body)?, last },
            kind::TARGET_DATA => Self::TargetData { extent: read(body)?, last, success },
            kind::READY_TO_TRANSFER => Self::ReadyToTransfer(read(body)?),
            _ => return None,
        })
    }
}

/// How a peer broke the rules of its transport. Each of these ends the connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum ProtocolError {
    /// The bytes are not NVMe/TCP.
    #[error("unknown PDU type {0:#x}")]
    UnknownPdu(u8),
    /// A header's lengths disagree with its type or with each other.
    #[error("a message with impossible lengths")]
    BadLength,
    /// A PDU's digest flags are not those agreed.
    #[error("a PDU without the agreed digests")]
    WrongDigests,
    /// A header was damaged.
    #[error("a header that fails its digest")]
    HeaderDigest,
    /// A PDU came at the wrong time or from the wrong side.
    #[error("a PDU out of sequence")]
    OutOfSequence,
    /// The handshake names a version, alignment or size that cannot be used.
    #[error("unsupported connection parameters")]
    UnsupportedParameters,
    /// A PDU refers to a command that is not waiting for it.
    #[error("a message for unknown command {0:#x}")]
    UnknownCommand(u16),
    /// Data, or a request for it, is out of order or outside its command.
    #[error("data outside the expected range")]
    DataOutOfRange,
    /// A capsule holds more data than was advertised.
    #[error("too much data in a capsule")]
    CapsuleTooLarge,
    /// More commands are outstanding than the queue has room for.
    #[error("more commands than the queue is deep")]
    QueueOverflow,
    /// A command succeeded before all its data had moved.
    #[error("success reported for an incomplete transfer")]
    ShortTransfer,
}

/// The reasons that a termination request can give.
pub(crate) mod fatal {
    pub(crate) const INVALID_HEADER: u16 = 1;
    pub(crate) const SEQUENCE_ERROR: u16 = 2;
    pub(crate) const HEADER_DIGEST: u16 = 3;
    pub(crate) const OUT_OF_RANGE: u16 = 4;
    pub(crate) const LIMIT_EXCEEDED: u16 = 5;
    pub(crate) const UNSUPPORTED: u16 = 6;

    pub(crate) fn name(status: u16) -> &'static str {
        match status {
            INVALID_HEADER => "invalid PDU header",
            SEQUENCE_ERROR => "PDU out of sequence or overdue",
            HEADER_DIGEST => "header digest error",
            OUT_OF_RANGE => "data out of range",
            LIMIT_EXCEEDED => "limit exceeded",
            UNSUPPORTED => "unsupported parameter",
            _ => "unknown reason",
        }
    }
}

impl ProtocolError {
    pub(crate) fn fatal_status(self) -> u16 {
        match self {
            Self::UnknownPdu(_) | Self::BadLength | Self::WrongDigests | Self::UnknownCommand(_) => {
                fatal::INVALID_HEADER
            }
            Self::OutOfSequence | Self::ShortTransfer => fatal::SEQUENCE_ERROR,
            Self::HeaderDigest => fatal::HEADER_DIGEST,
            Self::DataOutOfRange => fatal::OUT_OF_RANGE,
            Self::CapsuleTooLarge | Self::QueueOverflow => fatal::LIMIT_EXCEEDED,
            Self::UnsupportedParameters => fatal::UNSUPPORTED,
        }
    }
}
