//! What tenants write. Each sector names its change and its address, so any read can be traced to its origin.

use hazel_core::Protection;
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// Recurs throughout the plaintext of protected volumes, and must be seen nowhere else.
pub(super) const SECRET: [u8; 8] = *b"\xF3Secret\x9C";
const PUBLIC: [u8; 8] = *b"\xF4Public\x9D";

/// Counts the changes of a run, from 1.
pub(crate) type Serial = u32;

#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct Stamp {
    marker: [u8; 8],
    pub(super) serial: Serial,
    volume: u8,
    sector: [u8; 3],
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Content {
    Zeroes,
    Written(Serial),
    /// What a tenant wrote somewhere else.
    Moved,
    Garbage,
}

impl Stamp {
    pub(crate) fn new(protection: Protection, volume: usize, sector: u64, serial: Serial) -> Self {
        let [sector @ .., 0] = u32::try_from(sector).unwrap_or(u32::MAX).to_le_bytes() else {
            panic!("volumes are small")
        };
        Self {
            marker: if protection == Protection::None { PUBLIC } else { SECRET },
            serial,
            volume: volume.try_into().expect("there are few volumes"),
            sector,
        }
    }

    pub(super) fn of(sector: &[u8]) -> Self {
        Self::read_from_prefix(sector).expect("a whole sector").0
    }

    pub(super) fn address(self) -> (usize, u64) {
        let [low, middle, high] = self.sector;
        (self.volume.into(), u32::from_le_bytes([low, middle, high, 0]).into())
    }

    pub(crate) fn fill(self, sector: &mut [u8]) {
        sector.as_chunks_mut::<16>().0.fill(zerocopy::transmute!(self));
    }
}

impl Content {
    pub(crate) fn of(bytes: &[u8], address: (usize, u64)) -> Self {
        let (stamp, period) = (Stamp::of(bytes), size_of::<Stamp>());
        if bytes[period..] != bytes[..bytes.len() - period] {
            Self::Garbage
        } else if stamp.as_bytes() == [0; 16] {
            Self::Zeroes
        } else if stamp.address() == address {
            Self::Written(stamp.serial)
        } else {
            Self::Moved
        }
    }
}
