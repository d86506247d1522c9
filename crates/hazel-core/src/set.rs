//! The set sector of the `plain` layout: the seals of a run of data sectors.

use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use crate::{SECTOR_SIZE, Seal};

/// Data sectors in a set. 146 seals would fit; 144 keeps sets aligned to 64 KiB and leaves room for a header.
pub const SET_SECTORS: usize = 144;

const MAGIC: [u8; 8] = *b"HazelSet";
const FORMAT_VERSION: u32 = 1;

/// A set sector as stored. Its leaf in the tree covers every byte, so it needs no parser of its own.
#[derive(Clone, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub struct SetSector {
    magic: [u8; 8],
    version: U32,
    volume: U32,
    set: U64,
    reserved: [u8; 40],
    /// One for each data sector, in order.
    pub seals: [Seal; SET_SECTORS],
}

const _: () = assert!(size_of::<SetSector>() == SECTOR_SIZE);

impl SetSector {
    /// Set number `set` of the disk's volume number `volume`, with every sector sealed as `fill`.
    pub fn new(volume: u32, set: u64, fill: Seal) -> Self {
        Self {
            magic: MAGIC,
            version: FORMAT_VERSION.into(),
            volume: volume.into(),
            set: set.into(),
            reserved: [0; 40],
            seals: [fill; SET_SECTORS],
        }
    }

    /// The stored form, whole, as the tree hashes it.
    pub fn as_block(&self) -> &[u8; SECTOR_SIZE] {
        zerocopy::transmute_ref!(self)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn each_field_is_stored_in_its_place(volume: u32, set: u64, at in 0..SET_SECTORS, seal: [u8; 28]) {
            let mut sector = SetSector::new(volume, set, Seal::UNWRITTEN);
            sector.seals[at] = zerocopy::transmute!(seal);
            let head = [&b"HazelSet\x01\0\0\0"[..], &volume.to_le_bytes(), &set.to_le_bytes(), &[0; 40]].concat();
            prop_assert!(sector.as_block().starts_with(&head));
            prop_assert_eq!(&sector.as_block()[64 + 28 * at..][..28], seal);
        }
    }
}
