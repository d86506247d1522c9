//! The disk's header, which is written once. It says whose disk this is, its layout, and how long the journal is.

use hazel_core::{DeviceId, Layout, SECTOR_SIZE};
use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use super::geometry::Geometry;
use super::{Keys, Mac, VERSION};
use crate::Refusal;

const MAGIC: [u8; 8] = *b"HazelDsk";

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
struct Header {
    mac: Mac,
    magic: [u8; 8],
    version: U32,
    layout: U32,
    device: [u8; 16],
    journal_blocks: U64,
    reserved: [u8; SECTOR_SIZE - 56],
}

pub(crate) fn encode(keys: &Keys, device: DeviceId, geometry: Geometry) -> [u8; SECTOR_SIZE] {
    let mut block: [u8; SECTOR_SIZE] = zerocopy::transmute!(Header {
        mac: Mac::default(),
        magic: MAGIC,
        version: VERSION.into(),
        layout: u32::from(geometry.layout.code()).into(),
        device: device.to_bytes(),
        journal_blocks: geometry.journal_blocks().into(),
        reserved: [0; _],
    });
    keys.header.sign(&mut block);
    block
}

/// Whose header a block claims to be. Only that disk's secret could prove it.
pub(crate) fn claimed_device(block: &[u8; SECTOR_SIZE]) -> Option<DeviceId> {
    let header: &Header = zerocopy::transmute_ref!(block);
    (header.magic == MAGIC).then(|| DeviceId::from_bytes(header.device))
}

pub(crate) fn decode(keys: &Keys, device: DeviceId, block: &[u8; SECTOR_SIZE]) -> Result<Geometry, Refusal> {
    let header: &Header = zerocopy::transmute_ref!(block);

    if block.iter().all(|&byte| byte == 0) {
        Err(Refusal::Blank)
    } else if let Some(found) = claimed_device(block).filter(|&found| found != device) {
        Err(Refusal::Foreign { found, expected: device })
    } else if keys.header.verify(block) && header.version == VERSION {
        let layout = u8::try_from(header.layout.get()).ok().and_then(Layout::from_code);
        layout.and_then(|layout| Geometry::new(layout, header.journal_blocks.get())).ok_or(Refusal::BadHeader)
    } else {
        Err(Refusal::BadHeader)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::format::test_keys;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn it_round_trips_and_no_bit_can_change(units in 1..5000u64, bit in 0..SECTOR_SIZE * 8) {
            let (keys, device) = (test_keys(), DeviceId::from_bytes([1; 16]));
            let geometry = Geometry::new(Layout::ALL[bit % 2], units * 16).unwrap();
            let mut block = encode(&keys, device, geometry);
            prop_assert_eq!(decode(&keys, device, &block), Ok(geometry));
            block[bit / 8] ^= 1 << (bit % 8);
            prop_assert!(decode(&keys, device, &block).is_err());
        }
    }
}
