//! The metadata of a data sector on the `inline` layout.

use crc_fast::CrcAlgorithm;
use hazel_core::Seal;
use subtle::ConstantTimeEq;
use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, KnownLayout, Unaligned};

use super::{Keys, Mac};
use crate::Metadata;

/// A sector of a volume, by their numbers.
#[derive(Clone, Copy)]
pub(crate) struct Address {
    pub(crate) volume: u32,
    pub(crate) sector: u64,
}

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
struct Claim {
    seal: Seal,
    /// The journal position of the record that the sector was written under.
    sequence: U64,
    /// Of the ciphertext. The refresher has no key, and must not write back what it has misread.
    checksum: U64,
    reserved: [u8; 4],
}

/// What the stamp is the MAC of. Its key belongs to one disk, whose volume numbers are never reused.
#[derive(IntoBytes, Immutable)]
#[repr(C)]
struct Signed {
    volume: U32,
    sector: U64,
    claim: Claim,
}

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
struct Stored {
    claim: Claim,
    stamp: Mac,
}

fn stamp(keys: &Keys, at: Address, claim: Claim) -> Mac {
    keys.stamp.mac(Signed { volume: at.volume.into(), sector: at.sector.into(), claim }.as_bytes())
}

fn checksum(data: &[u8]) -> u64 {
    crc_fast::checksum(CrcAlgorithm::Crc64Nvme, data)
}

/// The metadata of a sector that is written under the record at position `sequence`.
pub(crate) fn stamped(keys: &Keys, at: Address, seal: Seal, sequence: u64, data: &[u8]) -> Metadata {
    let claim = Claim { seal, sequence: sequence.into(), checksum: checksum(data).into(), reserved: [0; _] };
    zerocopy::transmute!(Stored { claim, stamp: stamp(keys, at, claim) })
}

/// The metadata of a sector whose freshness nobody asks about.
pub(crate) fn unstamped(seal: Seal) -> Metadata {
    let mut stored = Stored::new_zeroed();
    stored.claim.seal = seal;
    zerocopy::transmute!(stored)
}

/// The seal that a sector gives for itself. Nothing is checked.
pub(crate) fn own_seal(metadata: &Metadata) -> Seal {
    let stored: &Stored = zerocopy::transmute_ref!(metadata);
    stored.claim.seal
}

/// The seal of a sector that has only its metadata to speak for it. Anybody can set a flag there, so only a
/// sector that is zeroes throughout counts as unwritten.
pub(crate) fn unproved_seal(metadata: &Metadata, data: &[u8]) -> Seal {
    if *metadata == [0; _] && data.iter().fold(0, |any, byte| any | byte) == 0 {
        return Seal::UNWRITTEN;
    }
    Some(own_seal(metadata)).filter(Seal::has_data).unwrap_or(Seal::LOST)
}

/// Metadata that this store made for this sector, at some time.
pub(crate) struct Authentic(Claim);

impl Authentic {
    pub(crate) fn check(keys: &Keys, at: Address, metadata: &Metadata) -> Option<Self> {
        let stored: &Stored = zerocopy::transmute_ref!(metadata);
        bool::from(stamp(keys, at, stored.claim).ct_eq(&stored.stamp)).then_some(Self(stored.claim))
    }

    pub(crate) fn seal(&self) -> Seal {
        self.0.seal
    }

    pub(crate) fn sequence(&self) -> u64 {
        self.0.sequence.get()
    }

    pub(crate) fn has_version_of(&self, seal: &Seal) -> bool {
        self.0.seal.untagged() == seal.untagged()
    }

    /// Whether it was made for this ciphertext, barring an adversary, who could as well damage the sector later.
    pub(crate) fn fits(&self, data: &[u8]) -> bool {
        self.0.checksum == checksum(data)
    }
}

#[cfg(test)]
mod tests {
    use hazel_core::SECTOR_SIZE;
    use proptest::prelude::*;

    use super::*;
    use crate::format::test_keys;

    #[test]
    fn no_flag_makes_a_sector_unwritten() {
        let zeroes = [0; SECTOR_SIZE];
        assert_eq!(unproved_seal(&[0; _], &zeroes), Seal::UNWRITTEN);
        assert_eq!(unproved_seal(&unstamped(Seal::UNWRITTEN), &zeroes), Seal::LOST);
        assert!(unproved_seal(&[0; _], &[1; SECTOR_SIZE]).has_data());
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_stamp_covers_every_bit_and_the_address(volume: u32, sector: u64, seal: [u8; 28], sequence: u64, bit in 0..512usize) {
            let (keys, at, data) = (test_keys(), Address { volume, sector }, [3; SECTOR_SIZE]);
            let mut metadata = stamped(&keys, at, zerocopy::transmute!(seal), sequence, &data);
            prop_assert!(metadata.starts_with(&seal));
            let read = Authentic::check(&keys, at, &metadata).unwrap();
            prop_assert_eq!((read.seal(), read.sequence()), (own_seal(&metadata), sequence));
            prop_assert!(read.fits(&data) && !read.fits(&[4; SECTOR_SIZE]));
            for elsewhere in [Address { volume: volume ^ 1, ..at }, Address { sector: sector ^ 1, ..at }] {
                prop_assert!(Authentic::check(&keys, elsewhere, &metadata).is_none());
            }
            metadata[bit / 8] ^= 1 << (bit % 8);
            prop_assert!(Authentic::check(&keys, at, &metadata).is_none());
        }
    }
}
