//! What is kept beside each sector's ciphertext, and the nonce that follows from it.

use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use crate::{COUNTER_LIMIT, KeyId, VolumeKeys};

/// The unit of encryption, of atomic writes and of every address.
pub const SECTOR_SIZE: usize = 4096;
/// A nonce has 38 bits for the sector number, so this is the largest volume: 1 PiB.
pub const MAX_SECTORS: u64 = 1 << 38;
/// The most sectors in one read or write.
pub const MAX_TRANSFER: usize = 32;

const COUNTER_BITS: u32 = COUNTER_LIMIT.trailing_zeros();
const NEVER_WRITTEN: u64 = 1 << 63;
const LOST: u64 = 1 << 62;

/// An AES-GCM authentication tag.
pub type Tag = [u8; 16];

/// An AES-GCM nonce.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Nonce(pub(crate) [u8; 12]);

/// Which key and counter sealed a sector.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Version {
    /// The volume key's generation, below [`VolumeKeys::GENERATIONS`].
    pub generation: u8,
    /// Selects the key within the generation.
    pub key_id: KeyId,
    /// A leased counter, below [`COUNTER_LIMIT`].
    pub counter: u64,
}

impl Version {
    /// The sector number and then the counter. The sector number makes a moved sector fail its tag.
    #[inline]
    pub fn nonce(self, sector: u64) -> Nonce {
        debug_assert!(sector < MAX_SECTORS && self.counter < COUNTER_LIMIT);
        let [_, _, _, _, bytes @ ..] =
            (u128::from(sector) << COUNTER_BITS | u128::from(self.counter)).to_be_bytes();
        Nonce(bytes)
    }
}

/// Why a sector cannot be returned.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, thiserror::Error)]
pub enum Damage {
    /// The disk holds something other than the last write.
    #[error("it fails authentication, so it is forged, moved or stale")]
    Mismatch,
    /// The disk reports an error.
    #[error("the disk cannot read it")]
    Unreadable,
    /// Nothing is left to check the sector against.
    #[error("the metadata that describes it is damaged")]
    Lost,
    /// The sector may be undamaged, but cannot be opened without its key.
    #[error("it is sealed under a key that the broker lacks; restore a later backup of the keys")]
    NoKey,
}

/// A sector's version and tag, in the 28 bytes that disks and links carry.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub struct Seal {
    tag: Tag,
    key_id: U32,
    counter_and_flags: U64,
}

/// The 12 bytes of a [`Seal`] that are not its tag.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub struct Untagged {
    key_id: U32,
    counter_and_flags: U64,
}

/// The tag is zeroes.
impl From<Untagged> for Seal {
    #[inline]
    fn from(Untagged { key_id, counter_and_flags }: Untagged) -> Self {
        Self { tag: Tag::default(), key_id, counter_and_flags }
    }
}

/// What a [`Seal`] says.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SealState {
    /// Never written, or deallocated: it reads as zeroes.
    Unwritten,
    /// Written once perhaps, but its version is gone.
    Lost,
    /// Ciphertext that opens with this version and tag.
    Sealed(Version, Tag),
}

impl Seal {
    /// The seal of a sector that reads as zeroes. It is a set flag, so zeroed metadata never means this.
    pub const UNWRITTEN: Self = Self::flagged(NEVER_WRITTEN);
    /// The seal of a sector whose reads fail until it is rewritten.
    pub const LOST: Self = Self::flagged(LOST);

    const fn flagged(flag: u64) -> Self {
        Self { tag: [0; 16], key_id: U32::ZERO, counter_and_flags: U64::new(flag) }
    }

    /// The seal of ciphertext.
    #[inline]
    pub fn new(version: Version, tag: Tag) -> Self {
        debug_assert!(version.counter < COUNTER_LIMIT && version.generation < VolumeKeys::GENERATIONS);
        let counter_and_flags = u64::from(version.generation) << COUNTER_BITS | version.counter;
        Self { tag, key_id: version.key_id.0.into(), counter_and_flags: counter_and_flags.into() }
    }

    /// Reads the flags. Every bit pattern has a meaning.
    #[inline]
    pub fn state(&self) -> SealState {
        let word = self.counter_and_flags.get();
        if word & LOST != 0 {
            SealState::Lost
        } else if word & NEVER_WRITTEN != 0 {
            SealState::Unwritten
        } else {
            let version = Version {
                generation: (word >> COUNTER_BITS) as u8,
                key_id: KeyId(self.key_id.get()),
                counter: word % COUNTER_LIMIT,
            };
            SealState::Sealed(version, self.tag)
        }
    }

    /// Its version and flags.
    #[inline]
    pub fn untagged(&self) -> Untagged {
        Untagged { key_id: self.key_id, counter_and_flags: self.counter_and_flags }
    }

    /// Its version and flags, with the tag of `other`.
    #[inline]
    pub fn with_tag_of(&self, other: &Self) -> Self {
        Self { tag: other.tag, ..*self }
    }

    /// Whether the disk holds ciphertext for it.
    #[inline]
    pub fn has_data(&self) -> bool {
        matches!(self.state(), SealState::Sealed(..))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use zerocopy::FromZeros;

    use super::*;

    fn version(counter: u64) -> Version {
        Version { generation: 0, key_id: KeyId(0), counter }
    }

    #[test]
    fn the_nonce_is_the_sector_and_then_the_counter() {
        assert_eq!(version(2).nonce(1).0, [0, 0, 0, 0, 4, 0, 0, 0, 0, 0, 0, 2]);
        assert_eq!(version(COUNTER_LIMIT - 1).nonce(MAX_SECTORS - 1).0, [0xFF; 12]);
    }

    #[test]
    fn zeroes_do_not_mean_never_written() {
        assert_eq!(Seal::new_zeroed().state(), SealState::Sealed(version(0), [0; 16]));
        assert_eq!(Seal::UNWRITTEN.state(), SealState::Unwritten);
        assert_eq!(Seal::LOST.state(), SealState::Lost);
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn seals_round_trip(generation in 0..16u8, key_id: u32, counter in 0..COUNTER_LIMIT, tag: Tag) {
            let version = Version { generation, key_id: KeyId(key_id), counter };
            let stored = Seal::read_from_bytes(Seal::new(version, tag).as_bytes()).unwrap();
            prop_assert_eq!(stored.state(), SealState::Sealed(version, tag));
        }

        #[test]
        fn any_bytes_give_a_version_in_range(bytes: [u8; 28]) {
            let seal = Seal::read_from_bytes(&bytes).unwrap();
            if let SealState::Sealed(version, tag) = seal.state() {
                prop_assert_eq!(Seal::new(version, tag), seal);
            }
        }
    }
}
