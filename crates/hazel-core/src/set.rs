//! The set sector: the seals of a run of data sectors, which on the `inline` layout come without their tags.

use std::ops::Range;

use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned, transmute_mut, transmute_ref};

use crate::{Layout, SECTOR_SIZE, Seal, Untagged};

/// Data sectors in a set of the `plain` layout.
pub const SET_SECTORS: usize = Layout::Plain.set_sectors();

const MAGIC: [u8; 8] = *b"HazelSet";
const FORMAT_VERSION: u32 = 1;

type Seals = [Seal; SET_SECTORS];
type Versions = [Untagged; Layout::Inline.set_sectors()];

/// A set sector as stored. Its leaf in the tree covers every byte, so it needs no parser of its own.
#[derive(Clone, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub struct SetSector {
    magic: [u8; 8],
    version: U32,
    volume: U32,
    set: U64,
    /// On the `inline` layout, every stamp that was made for one of these versions has a lower sequence number.
    pub newest: U64,
    layout: u8,
    reserved: [u8; 31],
    /// One for each data sector, in order. On the `inline` layout these bytes are [`Versions`].
    seals: Seals,
}

const _: () = assert!(size_of::<SetSector>() == SECTOR_SIZE);

impl SetSector {
    /// Set number `set` of the disk's volume number `volume`, with every sector sealed as `fill`.
    pub fn new(layout: Layout, volume: u32, set: u64, fill: Seal) -> Self {
        let versions: Versions = [fill.untagged(); _];
        Self {
            magic: MAGIC,
            version: FORMAT_VERSION.into(),
            volume: volume.into(),
            set: set.into(),
            newest: U64::ZERO,
            layout: layout.code(),
            reserved: [0; _],
            seals: if layout == Layout::Inline { zerocopy::transmute!(versions) } else { [fill; _] },
        }
    }

    fn is_inline(&self) -> bool {
        self.layout == Layout::Inline.code()
    }

    fn versions(&self) -> &Versions {
        transmute_ref!(&self.seals)
    }

    /// The seal of one sector. A tag that is not kept here reads as zeroes.
    pub fn seal(&self, index: usize) -> Seal {
        if self.is_inline() { self.versions()[index].into() } else { self.seals[index] }
    }

    /// The seals of all its sectors.
    pub fn seals(&self) -> impl Iterator<Item = Seal> {
        let layout = if self.is_inline() { Layout::Inline } else { Layout::Plain };
        (0..layout.set_sectors()).map(|index| self.seal(index))
    }

    /// Fills `seals` with those of the sectors `within`.
    #[inline]
    pub fn copy_seals(&self, within: Range<usize>, seals: &mut [Seal]) {
        if self.is_inline() {
            seals
                .iter_mut()
                .zip(&self.versions()[within])
                .for_each(|(seal, &version)| *seal = version.into());
        } else {
            seals.copy_from_slice(&self.seals[within]);
        }
    }

    /// Replaces the seal of one sector.
    #[inline]
    pub fn set_seal(&mut self, index: usize, seal: Seal) {
        if self.is_inline() {
            let versions: &mut Versions = transmute_mut!(&mut self.seals);
            versions[index] = seal.untagged();
        } else {
            self.seals[index] = seal;
        }
    }

    /// The stored form, whole, as the tree hashes it.
    pub fn as_block(&self) -> &[u8; SECTOR_SIZE] {
        transmute_ref!(self)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn each_field_is_stored_in_its_place(volume: u32, set: u64, newest: u64, at: prop::sample::Index, seal: [u8; 28]) {
            for (layout, kept) in [(Layout::Plain, &seal[..]), (Layout::Inline, &seal[16..])] {
                let (mut sector, at) = (SetSector::new(layout, volume, set, Seal::LOST), at.index(layout.set_sectors()));
                sector.newest.set(newest);
                sector.set_seal(at, zerocopy::transmute!(seal));
                let numbers = [&volume.to_le_bytes()[..], &set.to_le_bytes(), &newest.to_le_bytes()].concat();
                let head = [&b"HazelSet\x01\0\0\0"[..], &numbers, &[layout.code()], &[0; 31]].concat();
                prop_assert!(sector.as_block().starts_with(&head));
                prop_assert_eq!(&sector.as_block()[64 + kept.len() * at..][..kept.len()], kept);
                prop_assert!(sector.seal(at).as_bytes().ends_with(kept));
                prop_assert_eq!(sector.seals().filter(|seal| *seal == Seal::LOST).count(), layout.set_sectors() - 1);
            }
        }
    }
}
