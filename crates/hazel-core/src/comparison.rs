//! What two copies of a volume are compared by. No two writes have the same version, so sectors whose versions are equal
//! hold the same. Nothing here depends on a disk's addresses, layout or keys.

use std::ops::Range;

use zerocopy::little_endian::U64;
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, Unaligned};

use crate::{MAX_SECTORS, Seal, SealState, Untagged};

/// The sectors that one digest covers.
pub const CHUNK_SECTORS: u64 = 64;
const CHUNKS: usize = 48;
/// The sectors that one [`Digests`] covers.
pub const WINDOW_SECTORS: u64 = CHUNKS as u64 * CHUNK_SECTORS;

/// The version of each sector of a chunk.
pub type Versions = [Untagged; 64];

/// A hash of [`Versions`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable, Unaligned)]
#[repr(C)]
pub struct Digest([u8; 16]);

impl Digest {
    /// That of a chunk which is unwritten throughout.
    pub const BLANK: Self = Self([0; _]);
    /// That of a chunk with a lost sector. Two of these say nothing of each other.
    pub const UNKNOWN: Self = Self([0xff; _]);

    fn of(versions: &[Untagged]) -> Self {
        let mut states = versions.iter().map(|&version| Seal::from(version).state());
        if states.clone().all(|state| state == SealState::Unwritten) {
            return Self::BLANK;
        }
        if states.any(|state| state == SealState::Lost) {
            return Self::UNKNOWN;
        }
        let hash = blake3::hash(versions.as_bytes());
        Self(std::array::from_fn(|index| hash.as_bytes()[index]))
    }
}

/// The digests of the chunks in one window of a volume.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, Unaligned)]
#[repr(C)]
pub struct Digests {
    /// The sector after its last. Zero means that there are no more windows.
    end: U64,
    /// How many of its sectors are not unwritten.
    pub written: U64,
    /// In order.
    pub chunks: [Digest; CHUNKS],
}

impl Digests {
    /// Those of the window from this sector on.
    pub fn of(first: u64, versions: &[Untagged]) -> Self {
        let written = versions.iter().filter(|&&version| version != Seal::UNWRITTEN.untagged()).count();
        let mut digests = Self {
            end: (first + WINDOW_SECTORS).into(),
            written: (written as u64).into(),
            ..Self::new_zeroed()
        };
        for (digest, chunk) in
            digests.chunks.iter_mut().zip(versions.chunks(size_of::<Versions>() / size_of::<Untagged>()))
        {
            *digest = Digest::of(chunk);
        }
        digests
    }

    /// Its first sector, unless there are no more windows.
    pub fn first(&self) -> Option<u64> {
        self.end.get().checked_sub(WINDOW_SECTORS)
    }
}

/// The first of some ranges of sectors, by their starts. They may overlap.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, Unaligned)]
#[repr(C)]
pub struct DirtyRanges([[U64; 2]; Self::CAPACITY]);

impl DirtyRanges {
    /// How many fit.
    pub const CAPACITY: usize = 48;

    /// As many of these as fit.
    pub fn of(ranges: impl IntoIterator<Item = Range<u64>>) -> Self {
        let mut answer = Self::new_zeroed();
        answer.0.iter_mut().zip(ranges).for_each(|(place, it)| *place = [it.start.into(), it.end.into()]);
        answer
    }

    /// Those that it has.
    pub fn ranges(&self) -> impl Iterator<Item = Range<u64>> {
        self.0.iter().map(|[start, end]| start.get()..end.get().min(MAX_SECTORS)).filter(|it| !it.is_empty())
    }

    /// Where to ask for more, if it answers a question about the sectors `from` one on.
    pub fn next(&self, from: u64) -> Option<u64> {
        self.ranges().nth(Self::CAPACITY - 1).map(|last| last.end).filter(|&end| end > from)
    }
}
