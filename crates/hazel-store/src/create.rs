//! Formatting a disk.

use hazel_core::{DeviceId, Key, Layout, SECTOR_SIZE};

use crate::format::anchor::{AnchorState, Checkpoint, Salvages};
use crate::format::geometry::{Geometry, HEADER_BLOCKS, MAX_REGION_BLOCKS};
use crate::format::journal::Point;
use crate::format::ring::{self, RingEntry};
use crate::format::tree::Pointer;
use crate::format::{Keys, header};
use crate::media::write_fixed;
use crate::{Anchor, Disk, OpenError};

/// The reserve, the smallest tree, and some data.
const LEAST_REGION_BLOCKS: u64 = 192;

/// How a new disk is to be laid out.
#[derive(Debug)]
pub struct Blueprint {
    /// A new, random ID.
    pub device: DeviceId,
    /// A secret for this disk alone, which keys the journal and the tree. With a copy, a lost anchor can be salvaged.
    pub secret: Key,
    /// [`Layout::Inline`] needs a disk that [has metadata](Disk::has_metadata).
    pub layout: Layout,
    /// The journal's length, from 16 to 2^22 blocks.
    pub journal_blocks: u64,
    /// A power of two from 64 to 1024. Only tests gain from less than that.
    pub region_blocks: u64,
}

impl Blueprint {
    /// The usual one for a disk that is to hold this many blocks. Its journal is a 32nd of that, from 1 to 256 MiB.
    pub fn new(device: DeviceId, secret: Key, layout: Layout, blocks: u64) -> Self {
        Self {
            device,
            secret,
            layout,
            journal_blocks: (blocks / 32).clamp(256, 65536),
            region_blocks: MAX_REGION_BLOCKS,
        }
    }
}

pub(crate) fn check_layout(disk: &impl Disk, layout: Layout) -> Result<(), OpenError> {
    if layout == Layout::Inline && !disk.has_metadata() { Err(OpenError::NoMetadata) } else { Ok(()) }
}

/// Formats a disk and its anchor, overwriting both. It writes only to the first 2 MiB.
pub async fn create(disk: &impl Disk, anchor: &impl Anchor, blueprint: Blueprint) -> Result<(), OpenError> {
    let Blueprint { device, secret, layout, journal_blocks, region_blocks } = blueprint;
    let geometry = Geometry::new(layout, journal_blocks, region_blocks).ok_or(OpenError::BadBlueprint)?;
    check_layout(disk, layout)?;
    let (found, needed) =
        (disk.capacity().map_err(OpenError::Disk)?, geometry.regions_start() + LEAST_REGION_BLOCKS);
    if found < needed {
        let [found, needed] = [found, needed].map(|blocks| blocks * SECTOR_SIZE as u64);
        return Err(OpenError::TooSmall { found, needed });
    }

    let keys = Keys::derive(&secret);
    let start = Point::restart(&keys, 0, Pointer::NONE.hash, 0);
    let checkpoint = Checkpoint { sequence: 0, root: Pointer::NONE, replay_from: start };
    let state =
        AnchorState { device, secret, epoch: 0, checkpoint, flushed: start, salvages: Salvages::default() };
    // The first start needs a region.
    let end = found.min(geometry.regions_start() + region_blocks);
    let write = async {
        disk.grow(end).await?;
        disk.reserve(0..end).await?;
        write_fixed(disk, &ring::mirrors(0), &RingEntry::of(&state).encode(&keys)).await?;
        write_fixed(disk, &HEADER_BLOCKS, &header::encode(&keys, device, geometry)).await?;
        disk.flush().await
    };
    write.await.map_err(OpenError::Disk)?;
    anchor.store(&state.encode()).await.map_err(OpenError::Anchor)
}
