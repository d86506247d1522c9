//! What an uplink keeps outside its process while its server is away, so that a restart loses no write.
//!
//! ```text
//! writer:u64 resumed_writer:u64 mark:u64 salvaged_at:u64 went_back:u8 change*
//! change = start:u64 end:u64 is_write:u8 [seals data]
//! ```

use std::io;

use hazel_buf::Buf;
use hazel_core::{FlushMark, MAX_TRANSFER, SECTOR_SIZE, Seal};
use hazel_link::{Resume, WriterName};
use zerocopy::little_endian::U64;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::log::{Log, Resend};

/// A place for one uplink's saved state, which the adversary can neither read nor alter.
pub trait LogStorage {
    /// Replaces what it holds, atomically and durably.
    async fn save(&self, bytes: Vec<u8>) -> io::Result<()>;

    /// Durably empties it.
    async fn discard(&self) -> io::Result<()>;
}

/// An uplink's state, as an earlier run saved it.
pub struct Saved {
    pub(super) writer: WriterName,
    pub(super) resume: Resume,
    /// Whether the server had shown a rollback.
    pub(super) went_back: bool,
    pub(super) changes: Vec<Resend>,
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Head {
    writer: U64,
    resumed_writer: U64,
    mark: U64,
    salvaged_at: U64,
    went_back: u8,
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct ChangeHead {
    start: U64,
    end: U64,
    is_write: u8,
}

impl Saved {
    pub(super) fn encode(&self) -> Vec<u8> {
        let head = Head {
            writer: self.writer.0.into(),
            resumed_writer: self.resume.writer.0.into(),
            mark: self.resume.mark.0.into(),
            salvaged_at: self.resume.salvaged_at.into(),
            went_back: self.went_back.into(),
        };
        let mut bytes = head.as_bytes().to_vec();
        for Resend { sectors, write, .. } in &self.changes {
            let (start, end) = (sectors.start.into(), sectors.end.into());
            bytes.extend(ChangeHead { start, end, is_write: write.is_some().into() }.as_bytes());
            if let Some((data, seals)) = write {
                bytes.extend(seals.as_bytes());
                bytes.extend(&data[..]);
            }
        }
        bytes
    }

    /// Reads what was given to [`LogStorage::save`].
    pub fn decode(bytes: &[u8]) -> Option<Self> {
        let ((head, mut rest), mut changes) = (Head::read_from_prefix(bytes).ok()?, Vec::new());
        while !rest.is_empty() {
            let (change, mut write);
            ((change, rest), write) = (ChangeHead::read_from_prefix(rest).ok()?, None);
            let sectors = Some(change.start.get()..change.end.get()).filter(|it| !it.is_empty())?;
            if change.is_write != 0 {
                let count =
                    usize::try_from(sectors.end - sectors.start).ok().filter(|&it| it <= MAX_TRANSFER)?;
                let (mut seals, seal_bytes, data);
                seals = vec![Seal::LOST; count];
                (seal_bytes, rest) = rest.split_at_checked(size_of_val(&seals[..]))?;
                (data, rest) = rest.split_at_checked(count * SECTOR_SIZE)?;
                seals.as_mut_bytes().copy_from_slice(seal_bytes);
                write = Some((Buf::copy_from(data).freeze(), seals));
            }
            changes.push(Resend { index: changes.len() as u64, sectors, write });
        }
        let resume = Resume {
            has_unsent: !changes.is_empty(),
            writer: WriterName(head.resumed_writer.get()),
            mark: FlushMark(head.mark.get()),
            salvaged_at: head.salvaged_at.get(),
        };
        Some(Self { writer: WriterName(head.writer.get()), resume, went_back: head.went_back != 0, changes })
    }

    /// Whether the server had shown a rollback. That counts even if the volume is detached meanwhile.
    pub fn went_back(&self) -> bool {
        self.went_back
    }

    pub(super) fn fill(self, log: &mut Log) {
        for Resend { sectors, write, .. } in self.changes {
            log.push(sectors, write.as_ref().map(|(data, seals)| (data, &seals[..])));
        }
    }
}
