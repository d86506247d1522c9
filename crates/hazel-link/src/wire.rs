//! How requests, seals and errors sit in NVMe commands.
//!
//! | Dwords | Holds |
//! |---|---|
//! | 1 | The [session and its queue](crate::QueueName) |
//! | 2-3 | The counter |
//! | 4-5 and 14-15 | The MAC |
//! | 10-11 | The first sector |
//! | 12 | The flags, and for Read and Write the count less one, as usual |
//! | 13 | For other commands, the count |
//!
//! The flags of a change are its [`Round`]. Each sector's metadata is its seal and then zeroes. A reply's MAC is its result.

use hazel_buf::Buf;
use hazel_core::link::{Request, Signature};
use hazel_core::{Damage, IoError, MAX_SECTORS, Query, Relative, Seal, SealSource, ShortId, SnapshotStep};
use hazel_nvmf::target::NAMESPACE_ID;
use hazel_nvmf::{Command, Status, opcode};
use zerocopy::{FromBytes, IntoBytes};

/// Bytes of metadata after each sector.
pub const METADATA_SIZE: u16 = 64;
const METADATA_LEN: usize = METADATA_SIZE as usize;

pub(crate) const READ: u8 = opcode::READ;
pub(crate) const WRITE: u8 = opcode::WRITE;
/// Vendor-specific, with no data.
pub(crate) const DEALLOCATE: u8 = 0x80;
/// Vendor-specific. It returns the volume's flush mark.
pub(crate) const FLUSH: u8 = 0x82;
/// Vendor-specific. Its flags say which [`Query`] it is, and it returns the answer.
pub(crate) const INSPECT: u8 = 0x86;

/// Counts the [conflicts](IoError::Conflict) of a session, from 0. A change that was refused in one round is sent
/// again in the next.
pub type Round = u16;

/// The round of a change. It means nothing until the command has passed its check.
pub fn round_of(command: &Command) -> Round {
    decode(command).0.flags
}

/// Whether a command that has passed its check is a flush.
pub fn is_flush(command: &Command) -> bool {
    decode(command).0.opcode == FLUSH
}

const SOURCES: [SealSource; 3] = [SealSource::Stored, SealSource::Previous, SealSource::Journal];

const STEPS: [SnapshotStep; 3] = [SnapshotStep::Prepare, SnapshotStep::Freeze, SnapshotStep::Commit];

/// The low byte of the flags says which query it is, and the high byte has a detail.
pub(crate) fn request_of(query: Query) -> Request {
    let (kind, detail, first, count) = match query {
        Query::Usage => (0, 0, 0, 0),
        Query::NextSet(from) => (1, 0, from, 0),
        Query::Metadata => (2, 0, 0, 0),
        Query::OlderSeals { first, count, source } => (3, source as u8, first, count.into()),
        Query::NextChange { from, since } => {
            let [a, b, c, d, high, ..] = from.min(MAX_SECTORS).to_le_bytes();
            (if since.by_block { 8 } else { 4 }, high, since.id.0, u32::from_le_bytes([a, b, c, d]))
        }
        Query::Snapshot(step, id) => (5, step as u8, id.0, 0),
        Query::Digests(from) => (6, 0, from, 0),
        Query::Versions(first) => (7, 0, first, 0),
        Query::StartRound(number) => (9, 0, number, 0),
        Query::Dirty(from) => (10, 0, from, 0),
        Query::CheckSet(first) => (11, 0, first, 0),
    };
    Request { opcode: INSPECT, flags: u16::from_le_bytes([kind, detail]), first, count }
}

pub(crate) fn query_of(Request { flags, first, count, .. }: Request) -> Option<Query> {
    let [kind, detail] = flags.to_le_bytes();
    Some(match kind {
        0 => Query::Usage,
        1 => Query::NextSet(first),
        2 => Query::Metadata,
        3 => Query::OlderSeals {
            first,
            count: count.try_into().ok()?,
            source: *SOURCES.get(usize::from(detail))?,
        },
        4 | 8 => Query::NextChange {
            from: u64::from(detail) << 32 | u64::from(count),
            since: Relative { id: ShortId(first), by_block: kind == 8 },
        },
        5 => Query::Snapshot(*STEPS.get(usize::from(detail))?, ShortId(first)),
        6 => Query::Digests(first),
        7 => Query::Versions(first),
        9 => Query::StartRound(first),
        10 => Query::Dirty(first),
        11 => Query::CheckSet(first),
        _ => return None,
    })
}

pub(crate) fn encode(request: Request, signature: Signature) -> Command {
    let [low, high]: [u64; 2] = zerocopy::transmute!(signature.mac);
    let command = Command::new(request.opcode, NAMESPACE_ID)
        .with_qword(2, signature.counter)
        .with_qword(4, u64::from_le(low))
        .with_qword(14, u64::from_le(high))
        .with_dword(12, u32::from(request.flags) << 16);
    match request.opcode {
        READ | WRITE => command.with_blocks(request.first, request.count),
        _ => command.with_qword(10, request.first).with_dword(13, request.count),
    }
}

pub(crate) fn decode(command: &Command) -> (Request, Signature) {
    let count = match command.opcode() {
        READ | WRITE => command.block_count(),
        _ => command.dword(13),
    };
    let flags = (command.dword(12) >> 16) as u16;
    let mac = zerocopy::transmute!([command.qword(4).to_le(), command.qword(14).to_le()]);
    (
        Request { opcode: command.opcode(), flags, first: command.lba(), count },
        Signature { counter: command.qword(2), mac },
    )
}

pub(crate) fn pack_seals(seals: &[Seal]) -> Buf {
    let mut metadata = Buf::zeroed(seals.len() * METADATA_LEN);
    for (slot, seal) in metadata.as_chunks_mut::<METADATA_LEN>().0.iter_mut().zip(seals) {
        slot[..size_of::<Seal>()].copy_from_slice(seal.as_bytes());
    }
    metadata
}

/// Returns `None` unless there is metadata for exactly that many seals.
pub(crate) fn unpack_seals(metadata: &[u8], seals: &mut [Seal]) -> Option<()> {
    if metadata.len() != seals.len() * METADATA_LEN {
        return None;
    }
    for (slot, seal) in metadata.chunks(METADATA_LEN).zip(seals) {
        *seal = Seal::read_from_prefix(slot).ok()?.0;
    }
    Some(())
}

pub(crate) fn status_of(error: IoError) -> Status {
    match error {
        IoError::Damaged { .. } => Status::UNRECOVERED_READ_ERROR,
        IoError::NoSpace => Status::CAPACITY_EXCEEDED,
        IoError::WriteFailed => Status::WRITE_FAULT,
        IoError::OutOfRange => Status::LBA_OUT_OF_RANGE,
        IoError::Conflict => Status::RESERVATION_CONFLICT,
        IoError::Unavailable | IoError::VolumeFailed => Status::NOT_READY,
    }
}

/// Lost sectors are told by their seals, so the only damage that fails a whole read is the disk's own error.
pub(crate) fn error_of(status: Status, first: u64) -> IoError {
    let unreadable = IoError::Damaged { sector: first, cause: Damage::Unreadable };
    let mut definite =
        [unreadable, IoError::NoSpace, IoError::WriteFailed, IoError::OutOfRange, IoError::Conflict]
            .into_iter();
    definite.find(|&error| status_of(error) == status).unwrap_or(IoError::Unavailable)
}

#[cfg(test)]
mod tests {
    use hazel_core::MAX_TRANSFER;
    use proptest::prelude::*;
    use proptest::sample::select;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn commands_round_trip(
            opcode in select(&[READ, WRITE, DEALLOCATE, FLUSH]), first: u64, count in 1..=65536u32, counter: u64, mac: [u8; 16],
        ) {
            let sent = (Request { opcode, flags: 0, first, count }, Signature { counter, mac });
            prop_assert_eq!(decode(&encode(sent.0, sent.1)), sent);
        }

        #[test]
        fn queries_round_trip(first: u64, count: u8, source in select(&SOURCES), from in 0..=MAX_SECTORS, step in select(&STEPS)) {
            let history = [Query::NextChange { from, since: Relative { id: ShortId(first), by_block: count > 127 } }, Query::Snapshot(step, ShortId(first)), Query::Digests(first), Query::Versions(first), Query::StartRound(first), Query::Dirty(first)];
            for query in [Query::Usage, Query::NextSet(first), Query::CheckSet(first), Query::Metadata, Query::OlderSeals { first, count, source }].into_iter().chain(history) {
                let command = encode(request_of(query), Signature { counter: 0, mac: [0; 16] });
                prop_assert_eq!(query_of(decode(&command).0), Some(query));
            }
        }

        #[test]
        fn seals_round_trip_only_at_their_own_count(seals in prop::collection::vec(any::<[u8; 28]>(), 1..=MAX_TRANSFER)) {
            let seals = <[Seal]>::ref_from_bytes(seals.as_bytes()).unwrap();
            let (metadata, mut read) = (pack_seals(seals), vec![Seal::LOST; seals.len()]);
            prop_assert_eq!(unpack_seals(&metadata, &mut read[1..]), None);
            prop_assert_eq!(unpack_seals(&metadata, &mut read), Some(()));
            prop_assert_eq!(read, seals);
        }
    }
}
