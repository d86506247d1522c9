//! What a scrub, a snapshot, a resync and a status report ask of a store, beyond reading it.

use std::ops::Range;

use hazel_buf::Buf;
use zerocopy::little_endian::U64;
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, Unaligned};

use crate::{Digests, IoError, MAX_TRANSFER, Seal, ShortId, Versions};

/// A question about one volume.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Query {
    /// Answered by a [`Usage`].
    Usage,
    /// Finds the first touched set that ends after this sector. Answered by a [`SetReport`].
    NextSet(u64),
    /// Checks the disk's copy of the metadata of the touched set that starts at this sector, if one does. Answered by the
    /// number of bad blocks.
    CheckSet(u64),
    /// Finds the first set that ends after the sector `from`, and differs from that of a relative: a snapshot or a volume
    /// that shares data with this one. Answered by a [`SetReport`] of only the sectors that differ.
    NextChange {
        /// Where to start.
        from: u64,
        /// The relative.
        since: Relative,
    },
    /// Answered by the [`Digests`] of the first window that ends after this sector, and may hold anything.
    Digests(u64),
    /// Answered by the [`Versions`] of the sectors from this one on. Those past the volume's end are unwritten.
    Versions(u64),
    /// Starts the round of this number, and says that every copy has durably what this one got before the round before.
    /// Answered by that number.
    StartRound(u64),
    /// Answered by the [`DirtyRanges`](crate::DirtyRanges) from this sector on: those that were changed in the last two rounds,
    /// or all if that is not known.
    Dirty(u64),
    /// Takes one step towards a snapshot that the catalog lists. Answered by a [`SnapshotAnswer`].
    Snapshot(SnapshotStep, ShortId),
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

/// A snapshot or a volume that another is compared with.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Relative {
    /// Which one.
    pub id: ShortId,
    /// Whether the same write counts as a difference if it lies in another block, as after it was resent or mended. A scrub
    /// needs that, since either block may be damaged.
    pub by_block: bool,
}

/// The steps in which a disk takes a snapshot, in order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SnapshotStep {
    /// Waits for the checkpoint that is under way, and holds back the next for a moment, so that the next step is quick.
    Prepare,
    /// Fixes what the snapshot holds. No change may be under way, or be sent before the answer.
    Freeze,
    /// Waits until it is anchored.
    Commit,
}

/// How a step of a snapshot has ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable, Unaligned)]
#[repr(C)]
pub struct SnapshotAnswer(U64);

impl SnapshotAnswer {
    /// The next step may follow.
    pub const DONE: Self = Self(U64::new(1));
    /// The server has yet to find this snapshot in the catalog.
    pub const NOT_YET: Self = Self(U64::new(2));
    /// It must be given up, and taken again under a new ID.
    pub const ABANDONED: Self = Self(U64::new(3));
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
    /// The next set from this sector on that is touched, or that differs from a relative's.
    pub fn next(from: u64, since: Option<Relative>) -> Self {
        since.map_or(Self::NextSet(from), |since| Self::NextChange { from, since })
    }

    /// The length of its answer in bytes.
    pub fn answer_len(self) -> usize {
        match self {
            Self::Usage => size_of::<Usage>(),
            Self::NextSet(_) | Self::NextChange { .. } => size_of::<SetReport>(),
            Self::Digests(_) => size_of::<Digests>(),
            Self::Versions(_) => size_of::<Versions>(),
            Self::Snapshot(..) => size_of::<SnapshotAnswer>(),
            Self::Dirty(_) => size_of::<crate::DirtyRanges>(),
            Self::CheckSet(_) | Self::Metadata | Self::StartRound(_) => size_of::<U64>(),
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

/// Which sectors of one set hold anything.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, Unaligned)]
#[repr(C)]
pub struct SetReport {
    /// Its first sector.
    pub first: U64,
    /// How many sectors it has. Zero means that there are no more sets.
    pub sectors: U64,
    /// A bit for each sector that does not simply read as zeroes.
    pub written: [u8; 64],
    /// In a comparison, a bit for each sector that does, unlike the relative's.
    pub trimmed: [u8; 64],
}

impl SetReport {
    /// Each of its sectors, and whether that is written.
    pub fn each_sector(&self) -> impl Iterator<Item = (u64, bool)> + use<'_> {
        self.each_bit(&self.written)
    }

    fn each_bit<'a>(&self, bytes: &'a [u8]) -> impl Iterator<Item = (u64, bool)> + use<'a> {
        let bits = bytes.iter().flat_map(|byte| (0..8).map(move |bit| byte >> bit & 1 == 1));
        (self.first.get()..self.first.get().saturating_add(self.sectors.get())).zip(bits)
    }

    /// Its sectors that are trimmed, in order.
    pub fn trimmed_sectors(&self) -> impl Iterator<Item = u64> + use<'_> {
        self.each_bit(&self.trimmed).filter_map(|(sector, is_trimmed)| is_trimmed.then_some(sector))
    }

    /// The report on only those of its sectors that are among these.
    #[must_use]
    pub fn clip(&self, sectors: &Range<u64>) -> Self {
        let first = self.first.get().max(sectors.start);
        let part = |bytes: &[u8]| {
            let mut part = [0; 64];
            for (index, (_, is_set)) in
                self.each_bit(bytes).filter(|(it, _)| sectors.contains(it)).enumerate()
            {
                part[index / 8] |= u8::from(is_set) << (index % 8);
            }
            part
        };
        Self {
            first: first.into(),
            sectors: self.end().unwrap_or(0).min(sectors.end).saturating_sub(first).into(),
            written: part(&self.written),
            trimmed: part(&self.trimmed),
        }
    }

    /// The next set of a volume, given that of each copy: as far as all are sure of it, with whatever any has written.
    pub fn union(reports: &[Self], from: u64) -> Self {
        let spans = reports
            .iter()
            .filter_map(|it| Some((it.first.get().max(from), it.end().filter(|&end| end > from)?)));
        let Some((first, _)) = spans.clone().min() else { return Self::new_zeroed() };
        let end = spans.map(|(start, end)| if start > first { start } else { end }).min().unwrap_or(first);
        let mut union = Self { first: first.into(), sectors: (end - first).into(), ..Self::new_zeroed() };
        for part in reports.iter().map(|it| it.clip(&(first..end))).filter(|part| part.end().is_some()) {
            union.written.iter_mut().zip(part.written).for_each(|(all, own)| *all |= own);
            union.trimmed.iter_mut().zip(part.trimmed).for_each(|(all, own)| *all |= own);
        }
        union.trimmed.iter_mut().zip(union.written).for_each(|(trimmed, written)| *trimmed &= !written);
        union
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
