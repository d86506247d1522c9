//! The metadata of a data sector on the `inline` layout.

use hazel_core::Seal;
use subtle::ConstantTimeEq;
use zerocopy::little_endian::U32;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use super::leaf_page::Run;
use super::{Keys, Mac};
use crate::Metadata;

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
struct Stored {
    seal: Seal,
    checksum: U32,
    reserved: [u8; 16],
    /// Zeroes outside a run.
    stamp: Mac,
}

/// Says that a sector was offered to the disk with this seal, in this run.
pub(crate) fn stamp(keys: &Keys, run: Run, sector: u64, seal: &Seal) -> Mac {
    let mut signed = [0; 16 + size_of::<Seal>()];
    signed[..8].copy_from_slice(run.id.as_bytes());
    signed[8..16].copy_from_slice(&sector.to_le_bytes());
    signed[16..].copy_from_slice(seal.as_bytes());
    keys.stamp.mac(&signed)
}

pub(crate) fn encode(seal: Seal, checksum: u32, stamp: Mac) -> Metadata {
    zerocopy::transmute!(Stored { seal, checksum: checksum.into(), reserved: [0; _], stamp })
}

fn view(metadata: &Metadata) -> &Stored {
    zerocopy::transmute_ref!(metadata)
}

/// The seal that a sector gives for itself. Nothing is checked.
pub(crate) fn own_seal(metadata: &Metadata) -> Seal {
    view(metadata).seal
}

pub(crate) fn own_checksum(metadata: &Metadata) -> u32 {
    view(metadata).checksum.get()
}

/// The seal of a sector, if its stamp shows that it was offered in this run.
pub(crate) fn stamped_seal(keys: &Keys, run: Run, sector: u64, metadata: &Metadata) -> Option<Seal> {
    let stored = view(metadata);
    bool::from(stamp(keys, run, sector, &stored.seal).ct_eq(&stored.stamp)).then_some(stored.seal)
}

/// The seal of a sector that has only its metadata to speak for it. Anybody can set a flag there, so only a
/// sector that is zeroes throughout counts as unwritten.
pub(crate) fn unproved_seal(metadata: &Metadata, data: &[u8]) -> Seal {
    if *metadata == [0; _] && data.iter().fold(0, |any, byte| any | byte) == 0 {
        return Seal::UNWRITTEN;
    }
    Some(own_seal(metadata)).filter(Seal::has_data).unwrap_or(Seal::LOST)
}
