//! The numbers and fixed headers of the protocol, as the NBD project's `doc/proto.md` defines them.

use zerocopy::big_endian::{U16, U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// The longest read or write.
pub(crate) const MAX_PAYLOAD: u32 = 32 << 20;
/// The longest name or message.
pub(crate) const MAX_STRING: usize = 4096;
pub(crate) const ALLOCATION_CONTEXT: &[u8] = b"base:allocation";
/// The server chooses this.
pub(crate) const ALLOCATION_CONTEXT_ID: u32 = 1;

pub(crate) mod magic {
    pub(crate) const GREETING: u64 = u64::from_be_bytes(*b"NBDMAGIC");
    pub(crate) const OPTION: u64 = u64::from_be_bytes(*b"IHAVEOPT");
    pub(crate) const OPTION_REPLY: u64 = 0x0003_e889_0455_65a9;
    pub(crate) const REQUEST: u32 = 0x2560_9513;
    pub(crate) const SIMPLE_REPLY: u32 = 0x6744_6698;
    pub(crate) const CHUNK: u32 = 0x668e_33ef;
}

/// The server offers these in 16 bits, and the client accepts them in 32.
pub(crate) mod handshake_flag {
    pub(crate) const FIXED_NEWSTYLE: u16 = 1 << 0;
    pub(crate) const NO_ZEROES: u16 = 1 << 1;
}

pub(crate) mod export_flag {
    pub(crate) const HAS_FLAGS: u16 = 1 << 0;
    pub(crate) const READ_ONLY: u16 = 1 << 1;
    pub(crate) const SEND_FLUSH: u16 = 1 << 2;
    pub(crate) const SEND_FUA: u16 = 1 << 3;
    pub(crate) const SEND_TRIM: u16 = 1 << 5;
    pub(crate) const SEND_WRITE_ZEROES: u16 = 1 << 6;
    pub(crate) const CAN_MULTI_CONN: u16 = 1 << 8;
}

pub(crate) mod option {
    pub(crate) const EXPORT_NAME: u32 = 1;
    pub(crate) const ABORT: u32 = 2;
    pub(crate) const LIST: u32 = 3;
    pub(crate) const START_TLS: u32 = 5;
    pub(crate) const INFO: u32 = 6;
    pub(crate) const GO: u32 = 7;
    pub(crate) const STRUCTURED_REPLY: u32 = 8;
    pub(crate) const LIST_META_CONTEXT: u32 = 9;
    pub(crate) const SET_META_CONTEXT: u32 = 10;
}

pub(crate) mod option_reply {
    pub(crate) const ACK: u32 = 1;
    pub(crate) const SERVER: u32 = 2;
    pub(crate) const INFO: u32 = 3;
    pub(crate) const META_CONTEXT: u32 = 4;
    pub(crate) const UNSUPPORTED: u32 = (1 << 31) + 1;
    pub(crate) const INVALID: u32 = (1 << 31) + 3;
    pub(crate) const TLS_REQUIRED: u32 = (1 << 31) + 5;
    pub(crate) const UNKNOWN: u32 = (1 << 31) + 6;
    pub(crate) const TOO_BIG: u32 = (1 << 31) + 9;
}

pub(crate) mod info {
    pub(crate) const EXPORT: u16 = 0;
    pub(crate) const NAME: u16 = 1;
    pub(crate) const BLOCK_SIZE: u16 = 3;
}

pub(crate) mod command {
    pub(crate) const READ: u16 = 0;
    pub(crate) const WRITE: u16 = 1;
    pub(crate) const DISCONNECT: u16 = 2;
    pub(crate) const FLUSH: u16 = 3;
    pub(crate) const TRIM: u16 = 4;
    pub(crate) const WRITE_ZEROES: u16 = 6;
    pub(crate) const BLOCK_STATUS: u16 = 7;
}

pub(crate) mod command_flag {
    pub(crate) const FUA: u16 = 1 << 0;
    pub(crate) const NO_HOLE: u16 = 1 << 1;
    pub(crate) const REQ_ONE: u16 = 1 << 3;
}

pub(crate) mod chunk {
    /// The only flag. The rest are types.
    pub(crate) const DONE: u16 = 1 << 0;
    pub(crate) const OFFSET_DATA: u16 = 1;
    pub(crate) const BLOCK_STATUS: u16 = 5;
    pub(crate) const ERROR: u16 = (1 << 15) + 1;
}

pub(crate) mod state {
    pub(crate) const HOLE: u32 = 1 << 0;
    pub(crate) const ZERO: u32 = 1 << 1;
}

pub(crate) mod errno {
    pub(crate) const NOT_PERMITTED: u32 = 1;
    pub(crate) const IO: u32 = 5;
    pub(crate) const INVALID: u32 = 22;
    pub(crate) const NO_SPACE: u32 = 28;
}

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct OptionHeader {
    pub(crate) magic: U64,
    pub(crate) option: U32,
    pub(crate) len: U32,
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct OptionReply {
    pub(crate) magic: U64,
    pub(crate) option: U32,
    pub(crate) kind: U32,
    pub(crate) len: U32,
}

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct RequestHeader {
    pub(crate) magic: U32,
    pub(crate) flags: U16,
    pub(crate) command: U16,
    pub(crate) cookie: U64,
    pub(crate) offset: U64,
    pub(crate) len: U32,
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct SimpleReply {
    pub(crate) magic: U32,
    pub(crate) error: U32,
    pub(crate) cookie: U64,
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct ChunkHeader {
    pub(crate) magic: U32,
    pub(crate) flags: U16,
    pub(crate) kind: U16,
    pub(crate) cookie: U64,
    pub(crate) len: U32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct Extent {
    pub(crate) len: U32,
    pub(crate) state: U32,
}

/// Why a connection is cut off. The protocol has no way to tell the client.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub(crate) enum Violation {
    #[error("the client's flags {0:#x} are unknown; is it an NBD client?")]
    ClientFlags(u32),
    #[error("an option or a request starts with the wrong magic number")]
    Magic,
    #[error("the client chose an export that does not exist")]
    UnknownExport,
    #[error("the client went on without TLS")]
    Plaintext,
    #[error("a write of {0} bytes is longer than 32 MiB")]
    WriteTooLong(u32),
    #[error("the client did not finish its handshake in time")]
    SlowHandshake,
    #[error("the client did not finish a request in time")]
    SlowRequest,
    #[error("the client did not take its replies in time")]
    SlowReader,
}

/// The length of something that the server made, as a header holds it.
pub(crate) fn wire_len(len: usize) -> U32 {
    u32::try_from(len).expect("no reply comes near 4 GiB").into()
}

/// Splits off the start of `input`: `most` bytes, or all if there are fewer.
#[inline]
pub(crate) fn take<'a>(input: &mut &'a [u8], most: usize) -> &'a [u8] {
    let (taken, rest) = input.split_at(most.min(input.len()));
    *input = rest;
    taken
}

/// Moves bytes from `input` into `target[*filled..]`, and says whether that is now full.
#[inline]
pub(crate) fn fill(target: &mut [u8], filled: &mut usize, input: &mut &[u8]) -> bool {
    let bytes = take(input, target.len() - *filled);
    target[*filled..][..bytes.len()].copy_from_slice(bytes);
    *filled += bytes.len();
    *filled == target.len()
}

/// A header that arrives in pieces.
pub(crate) struct Partial<T> {
    value: T,
    filled: usize,
}

impl<T: Copy + FromBytes + IntoBytes> Partial<T> {
    pub(crate) fn new() -> Self {
        Self { value: T::new_zeroed(), filled: 0 }
    }

    pub(crate) fn has_begun(&self) -> bool {
        self.filled > 0
    }

    /// Returns the header once it is whole, and is then ready for the next.
    pub(crate) fn gather(&mut self, input: &mut &[u8]) -> Option<T> {
        fill(self.value.as_mut_bytes(), &mut self.filled, input).then(|| {
            self.filled = 0;
            self.value
        })
    }
}
