//! Formatting a disk.

use std::collections::BTreeSet;

use hazel_core::{DeviceId, Key, Layout, MAX_SECTORS, SECTOR_SIZE};
use hazel_hmt::Hash;

use crate::checkpoint::write_directory;
use crate::format::anchor::{AnchorState, Checkpoint, Salvages};
use crate::format::directory::{self, Directory, MAX_VOLUMES, VolumeEntry};
use crate::format::geometry::{Geometry, HEADER_BLOCKS, PROGRESS_BLOCKS, Slot};
use crate::format::journal::Point;
use crate::format::progress::Progress;
use crate::format::voids::Voids;
use crate::format::{Keys, header};
use crate::media::{check_layout, write_mirrored};
use crate::{Anchor, Disk, OpenError, VolumeSpec};

/// What a new disk is to hold.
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
    /// Volumes are thin, so they may add up to more than the disk.
    pub volumes: Vec<VolumeSpec>,
}

impl Blueprint {
    /// The usual journal for a disk of this many blocks: an eighth of it, between 1 and 256 MiB.
    pub fn default_journal_blocks(disk_blocks: u64) -> u64 {
        (disk_blocks / 8).clamp(256, 65536)
    }

    fn check(&self) -> Result<Geometry, &'static str> {
        if self.volumes.len() >= MAX_VOLUMES {
            return Err("a disk holds at most 4096 volumes");
        }
        if self.volumes.iter().map(|volume| volume.id).collect::<BTreeSet<_>>().len() < self.volumes.len() {
            return Err("two volumes have the same ID");
        }
        if self.volumes.iter().any(|volume| !(1..=MAX_SECTORS).contains(&volume.sectors)) {
            return Err("a volume must have from 4 KiB to 1 PiB");
        }
        Geometry::new(self.layout, self.journal_blocks).ok_or("a journal must have from 64 KiB to 16 GiB")
    }
}

/// Formats a disk and its anchor, overwriting both. It takes the same time for volumes of any size.
pub async fn create(disk: &impl Disk, anchor: &impl Anchor, blueprint: Blueprint) -> Result<(), OpenError> {
    let geometry = blueprint.check().map_err(OpenError::BadBlueprint)?;
    check_layout(disk, geometry.layout)?;
    // One extent for leaf pages, and one for data.
    let (found, needed) = (disk.capacity().map_err(OpenError::Disk)?, geometry.end_of(2));
    if found < needed {
        let [found, needed] = [found, needed].map(|blocks| blocks * SECTOR_SIZE as u64);
        return Err(OpenError::TooSmall { found, needed });
    }

    let entry = |(number, &spec)| VolumeEntry::blank(number, spec);
    let volumes: Vec<_> = (0..).zip(&blueprint.volumes).map(entry).collect();
    let next_volume = volumes.last().map_or(0, |last| last.number + 1);
    let directory = Directory {
        position: 0,
        extents: 0,
        next_volume,
        volumes,
        voids: Voids::default(),
        pages: Vec::new(),
    };
    let keys = Keys::derive(&blueprint.secret);
    let (root, slot) = (directory::root(&keys, Hash::EMPTY, &directory.encode()), Slot::A);
    let start = Point::restart(&keys, 0, root, 0);
    let state = AnchorState {
        device: blueprint.device,
        secret: blueprint.secret,
        epoch: 0,
        checkpoint: Checkpoint { root, slot, replay_from: start, repeats: 0 },
        flushed: start,
        salvages: Salvages::default(),
    };
    let write = async {
        disk.grow(geometry.end_of(0)).await?;
        disk.reserve(0..geometry.end_of(0)).await?;
        write_directory(disk, &keys, geometry, &directory, root, slot).await?;
        write_mirrored(disk, PROGRESS_BLOCKS, &Progress::of(&state).encode(&keys)).await?;
        write_mirrored(disk, HEADER_BLOCKS, &header::encode(&keys, blueprint.device, geometry)).await?;
        disk.flush().await
    };
    write.await.map_err(OpenError::Disk)?;
    anchor.store(&state.encode()).await.map_err(OpenError::Anchor)
}
