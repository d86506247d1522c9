//! The disk's header. It says whose disk this is, its layout, and how large the journal and the regions are.

use hazel_core::{DeviceId, Layout, SECTOR_SIZE};
use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use super::geometry::{Geometry, MAX_REGION_BLOCKS};
use super::{Block, Keys, Mac, VERSION};
use crate::DiskMismatch;

const MAGIC: [u8; 8] = *b"HazelDsk";

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
struct Stored {
    mac: Mac,
    magic: [u8; 8],
    version: U32,
    layout: U32,
    device: [u8; 16],
    journal_blocks: U64,
    /// How often the usual size of a region is halved.
    region_shift: u8,
    reserved: [u8; SECTOR_SIZE - 57],
}

/// An authentic header. Those of all versions have the same fields.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Header {
    pub(crate) version: u32,
    pub(crate) geometry: Geometry,
}

pub(crate) fn encode(keys: &Keys, device: DeviceId, geometry: Geometry) -> Block {
    let [region_shift, ..] = (MAX_REGION_BLOCKS / geometry.region_blocks()).ilog2().to_le_bytes();
    let mut block: Block = zerocopy::transmute!(Stored {
        mac: Mac::default(),
        magic: MAGIC,
        version: VERSION.into(),
        layout: u32::from(geometry.layout.code()).into(),
        device: device.to_bytes(),
        journal_blocks: geometry.journal_blocks().into(),
        region_shift,
        reserved: [0; _],
    });
    keys.header.sign(&mut block);
    block
}

/// Whose header a block claims to be. Only that disk's secret could prove it.
pub(crate) fn claimed_device(block: &Block) -> Option<DeviceId> {
    let header: &Stored = zerocopy::transmute_ref!(block);
    (header.magic == MAGIC).then(|| DeviceId::from_bytes(header.device))
}

pub(crate) fn decode(keys: &Keys, device: DeviceId, block: &Block) -> Result<Header, DiskMismatch> {
    let header: &Stored = zerocopy::transmute_ref!(block);
    if block.iter().all(|&byte| byte == 0) {
        return Err(DiskMismatch::Blank);
    }
    if let Some(found) = claimed_device(block).filter(|&found| found != device) {
        return Err(DiskMismatch::Foreign { found, expected: device });
    }
    let parse = || {
        let layout = Layout::from_code(u8::try_from(header.layout.get()).ok()?)?;
        let region_blocks = MAX_REGION_BLOCKS.checked_shr(header.region_shift.into())?;
        let geometry = Geometry::new(layout, header.journal_blocks.get(), region_blocks)?;
        Some(Header { version: header.version.get(), geometry })
    };
    parse()
        .filter(|_| keys.header.verify(block))
        .ok_or_else(|| claimed_device(block).map_or(DiskMismatch::NoHeader, |_| DiskMismatch::BadHeader))
}
