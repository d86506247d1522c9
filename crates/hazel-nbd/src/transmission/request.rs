//! Checks a request, and cuts its range into the pieces that an export takes.

use std::ops::Range;

use crate::handshake::Terms;
use crate::wire::{MAX_PAYLOAD, RequestHeader, Violation, command, command_flag, errno, magic};
use crate::{BLOCK_SIZE, Error, MAX_TRANSFER};

pub(super) const BLOCK: u64 = BLOCK_SIZE as u64;
pub(super) const TRANSFER_LEN: usize = MAX_TRANSFER * BLOCK_SIZE;
const MAX_DEALLOCATE_LEN: u64 = 1 << 30;

/// Why a request gets an error. The connection goes on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub(super) enum Failure {
    #[error(transparent)]
    Export(Error),
    #[error("this command is not supported")]
    UnknownCommand,
    #[error("a flag is not supported for this command")]
    UnknownFlag,
    #[error("the request is empty")]
    Empty,
    #[error("the read is longer than 32 MiB")]
    TooLong,
    #[error("the request reaches past the end of the export")]
    PastEnd,
    #[error("the write reaches past the end of the export")]
    WritePastEnd,
    #[error("no metadata context was selected")]
    NoContext,
    #[error("the export is read-only")]
    ReadOnly,
}

impl Failure {
    pub(super) fn errno(self) -> u32 {
        match self {
            Self::Export(Error::Io) => errno::IO,
            Self::Export(Error::NoSpace) | Self::WritePastEnd => errno::NO_SPACE,
            Self::ReadOnly => errno::NOT_PERMITTED,
            _ => errno::INVALID,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Action {
    Read,
    Write,
    /// Zeroes that must take up space.
    WriteZeroes,
    /// Zeroes that need not.
    Deallocate,
    Flush,
    Map {
        only_one: bool,
    },
}

/// What remains to be done for a valid request.
#[derive(Debug, PartialEq, Eq)]
pub(super) struct Work {
    pub(super) action: Action,
    /// Inside the export, and empty only for a flush.
    pub(super) bytes: Range<u64>,
}

#[derive(Debug)]
pub(super) struct Request {
    pub(super) cookie: u64,
    /// The bytes that follow the header, even if the request is invalid.
    pub(super) payload_len: usize,
    pub(super) needs_flush: bool,
    /// `None` if there is nothing to do.
    pub(super) work: Result<Option<Work>, Failure>,
}

impl Request {
    /// Returns `None` if the client says goodbye.
    pub(super) fn parse(header: &RequestHeader, terms: Terms) -> Result<Option<Self>, Violation> {
        let (kind, len) = (header.command.get(), header.len.get());
        match kind {
            _ if header.magic != magic::REQUEST => return Err(Violation::Magic),
            command::WRITE if len > MAX_PAYLOAD => return Err(Violation::WriteTooLong(len)),
            command::DISCONNECT => return Ok(None),
            _ => {}
        }
        let is_change = matches!(kind, command::WRITE | command::TRIM | command::WRITE_ZEROES);
        let is_forbidden = is_change && terms.is_read_only;
        Ok(Some(Self {
            cookie: header.cookie.get(),
            payload_len: if kind == command::WRITE { len as usize } else { 0 },
            needs_flush: is_change && header.flags.get() & command_flag::FUA != 0,
            work: if is_forbidden { Err(Failure::ReadOnly) } else { Work::check(header, terms) },
        }))
    }
}

impl Work {
    fn check(header: &RequestHeader, terms: Terms) -> Result<Option<Self>, Failure> {
        let (kind, offset, len) = (header.command.get(), header.offset.get(), header.len.get());
        // Every command must accept FUA.
        let action = match (kind, header.flags.get() & !command_flag::FUA) {
            (command::FLUSH, 0) => return Ok(Some(Self { action: Action::Flush, bytes: 0..0 })),
            (command::READ, 0) if len > MAX_PAYLOAD => return Err(Failure::TooLong),
            (command::READ, 0) => Action::Read,
            (command::WRITE, 0) => Action::Write,
            (command::TRIM | command::WRITE_ZEROES, 0) => Action::Deallocate,
            (command::WRITE_ZEROES, command_flag::NO_HOLE) => Action::WriteZeroes,
            (command::BLOCK_STATUS, _) if !terms.block_status => return Err(Failure::NoContext),
            (command::BLOCK_STATUS, flags @ (0 | command_flag::REQ_ONE)) => {
                Action::Map { only_one: flags != 0 }
            }
            (_, 0) => return Err(Failure::UnknownCommand),
            _ => return Err(Failure::UnknownFlag),
        };
        let end = offset.checked_add(len.into()).filter(|&end| end <= terms.size);
        let bytes = match (kind, end) {
            _ if len == 0 => return Err(Failure::Empty),
            (command::WRITE | command::WRITE_ZEROES, None) => return Err(Failure::WritePastEnd),
            (_, None) => return Err(Failure::PastEnd),
            // A trim is a hint, so parts of blocks are not worth rewriting.
            (command::TRIM, Some(end)) => offset.next_multiple_of(BLOCK)..end - end % BLOCK,
            (_, Some(end)) => offset..end,
        };
        Ok((!bytes.is_empty()).then_some(Self { action, bytes }))
    }

    /// The bytes of the next job. A change covers either whole blocks or a part of one.
    pub(super) fn next_piece(&self) -> Range<u64> {
        let Range { start, end } = self.bytes;
        let (len, into_block) = (end - start, start % BLOCK);
        let most = match self.action {
            Action::Flush | Action::Map { .. } => len,
            Action::Read => TRANSFER_LEN as u64 - into_block,
            _ if into_block != 0 || len < BLOCK => BLOCK - into_block,
            Action::Write | Action::WriteZeroes => (len - len % BLOCK).min(TRANSFER_LEN as u64),
            Action::Deallocate => (len - len % BLOCK).min(MAX_DEALLOCATE_LEN),
        };
        start..start + len.min(most)
    }
}

/// The blocks that hold any of `bytes`.
pub(super) fn blocks_of(bytes: &Range<u64>) -> Range<u64> {
    bytes.start / BLOCK..bytes.end.div_ceil(BLOCK)
}

/// The length of a part of one request.
pub(super) fn len_of(range: &Range<u64>) -> usize {
    usize::try_from(range.end - range.start).expect("a request's length has 32 bits")
}
