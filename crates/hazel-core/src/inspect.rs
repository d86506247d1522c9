//! What a scrub and a status report ask of a store, beyond reading it.

use std::ops::Range;

use hazel_buf::Buf;
use zerocopy::little_endian::U64;
use zerocopy::{FromBytes, Immutable, IntoBytes, Unaligned};

use crate::{IoError, MAX_TRANSFER, Seal};

/// A question about one volume.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Query {
    /// Answered by a [`Usage`].
    Usage,
    /// Checks the metadata of the first touched set that ends after this sector. Answered by a [`SetReport`].
    NextSet(u64),
    /// Checks the metadata that belongs to no set, and rewrites whatever a scrub has found damaged and memory
    /// still has. Answered by the number of bad blocks.
    Metadata,
    /// Answered by a seal for each sector: one that it may have had before. These prove nothing, and serve only
    /// to tell a stale sector from a forged one.
    OlderSeals {
        /// The first sector.
        first: u64,
        /// How many, all in one set.
        count: u8,
        /// Where to look.
        source: SealSource,
    },
}

/// Where a disk keeps seals that are no longer current.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SealSource {
    /// The set sector, which a pending change may have outdated. On the `inline` layout, the sector's own metadata.
    Stored,
    /// The set sector before that, unless its block has been used again.
    Previous,
    /// The whole journal, which takes long to read.
    Journal,
}

impl Query {
    /// The length of its answer in bytes.
    pub fn answer_len(self) -> usize {
        match self {
            Self::Usage => size_of::<Usage>(),
            Self::NextSet(_) => size_of::<SetReport>(),
            Self::Metadata => size_of::<U64>(),
            Self::OlderSeals { count, .. } => usize::from(count) * size_of::<Seal>(),
        }
    }
}

/// How much of a volume is in use, and what became of its disk.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, Unaligned)]
#[repr(C)]
pub struct Usage {
    /// The volume's size.
    pub sectors: U64,
    /// Sectors that are not unwritten.
    pub allocated: U64,
    /// How often the disk was salvaged.
    pub salvages: U64,
    /// When it last was, in seconds since 1970.
    pub salvaged_at: U64,
    /// On the `inline` layout, the reads since the store was opened that needed no set sector from the disk.
    pub fast_reads: U64,
    /// Those that did.
    pub slow_reads: U64,
    /// The [code](crate::Layout::code) of the disk's layout.
    pub layout: u8,
}

/// One set, as a scrub finds it.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, Unaligned)]
#[repr(C)]
pub struct SetReport {
    /// Its first sector.
    pub first: U64,
    /// How many sectors it has. Zero means that there are no more sets.
    pub sectors: U64,
    /// How many blocks of its metadata are damaged on the disk.
    pub bad_blocks: U64,
    /// A bit for each sector that does not simply read as zeroes.
    pub written: [u8; 64],
}

impl SetReport {
    /// Each of its sectors, and whether that is written.
    pub fn each_sector(&self) -> impl Iterator<Item = (u64, bool)> + use<'_> {
        let bits = self.written.iter().flat_map(|byte| (0..8).map(move |bit| byte >> bit & 1 == 1));
        (self.first.get()..self.first.get().saturating_add(self.sectors.get())).zip(bits)
    }

    /// The sector after its last, unless there are no more sets.
    pub fn end(&self) -> Option<u64> {
        (self.sectors != 0).then(|| self.first.get().saturating_add(self.sectors.get()))
    }

    /// Its written sectors, in runs that one read can take.
    pub fn written_runs(&self) -> Vec<Range<u64>> {
        let mut runs: Vec<Range<u64>> = Vec::new();
        for (sector, _) in self.each_sector().filter(|(_, is_written)| *is_written) {
            match runs.last_mut() {
                Some(run) if run.end == sector && run.end - run.start < MAX_TRANSFER as u64 => run.end += 1,
                _ => runs.push(sector..sector + 1),
            }
        }
        runs
    }
}

/// A volume that answers queries.
pub trait Inspect {
    /// Returns exactly [`Query::answer_len`] bytes.
    async fn inspect(&self, query: Query) -> Result<Buf, IoError>;

    /// The answer to a query, as its type.
    async fn ask<T: FromBytes>(&self, query: Query) -> Result<T, IoError> {
        T::read_from_bytes(&self.inspect(query).await?).map_err(|_| IoError::OutOfRange)
    }
}
