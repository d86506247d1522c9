//! Reading the anchored checkpoint back: header, directory and leaf pages.

use std::cell::RefCell;

use futures_util::{StreamExt, TryStreamExt, stream};
use hazel_core::DeviceId;
use hazel_hmt::Tree;

use crate::format::anchor::Checkpoint;
use crate::format::directory::{self, Chunk, Directory, PageEntry};
use crate::format::geometry::{Cell, Geometry, HEADER_BLOCKS};
use crate::format::leaf_page::LeafPage;
use crate::format::{Keys, header};
use crate::media::{Mirrored, check_layout, confirm_unreadable, read_mirrored};
use crate::memory::{Page, Shards};
use crate::{Disk, OpenError, Refusal};

const PAGES_AT_ONCE: usize = 32;

/// The ID that a disk carries, if it is one of Hazel's. Nothing vouches for it until the disk is opened.
pub async fn device_of(disk: &impl Disk) -> std::io::Result<Option<DeviceId>> {
    Ok(read_mirrored(disk, HEADER_BLOCKS, header::claimed_device).await?.map(|found| found.value))
}

pub(super) async fn header(disk: &impl Disk, keys: &Keys, device: DeviceId) -> Result<Geometry, OpenError> {
    let refusal = RefCell::new(Refusal::Blank);
    let check = |block: &_| match header::decode(keys, device, block) {
        Ok(geometry) => Some(geometry),
        Err(Refusal::Blank) => None,
        Err(other) => {
            refusal.replace(other);
            None
        }
    };
    let found = read_mirrored(disk, HEADER_BLOCKS, check).await.map_err(OpenError::Disk)?;
    let geometry = found.ok_or_else(|| refusal.into_inner())?.value;
    check_layout(disk, geometry.layout).map(|()| geometry)
}

/// Reads the bytes of a checkpoint's directory, from blocks that name its root.
pub(crate) async fn read_directory(
    disk: &impl Disk,
    keys: &Keys,
    geometry: Geometry,
    checkpoint: Checkpoint,
) -> Result<Mirrored<Vec<u8>>, OpenError> {
    let (mut bytes, mut degraded) = (Vec::new(), false);
    let (mut next, mut index) = (Some(Cell::FIRST), 0);
    while let Some(cell) = next {
        let check = |block: &_| {
            Chunk::check(keys, block).filter(|chunk| (chunk.root, chunk.index) == (checkpoint.root, index))
        };
        let found = read_mirrored(disk, geometry.mirrors(cell, checkpoint.slot), check).await;
        let found = found.map_err(OpenError::Disk)?.ok_or(Refusal::WrongRoot)?;
        bytes.extend(found.value.bytes);
        degraded |= found.degraded;
        (next, index) = (found.value.next, index + 1);
    }
    Ok(Mirrored { value: bytes, degraded })
}

/// Reads the directory, grafts its pages into `tree`, and compares the result with the anchored root.
pub(super) async fn directory(
    disk: &impl Disk,
    keys: &Keys,
    geometry: Geometry,
    tree: &Tree,
    checkpoint: Checkpoint,
) -> Result<Mirrored<Directory>, OpenError> {
    let Mirrored { value: bytes, degraded } = read_directory(disk, keys, geometry, checkpoint).await?;
    let value = Directory::decode(geometry.layout, &bytes).ok_or(Refusal::WrongRoot)?;
    value.pages.iter().for_each(|page| tree.graft(page.cell.number(), page.digest));
    if directory::root(keys, tree.settle().await, &bytes) != checkpoint.root {
        return Err(Refusal::WrongRoot.into());
    }
    Ok(Mirrored { value, degraded })
}

/// Loads every leaf page into `shards` and `tree`, and returns how many were damaged.
pub(super) async fn pages(
    disk: &impl Disk,
    geometry: Geometry,
    tree: &Tree,
    entries: &[PageEntry],
    shards: &Shards,
) -> Result<usize, OpenError> {
    let load = |&PageEntry { key, cell, slot, digest }: &PageEntry| async move {
        let read = || {
            read_mirrored(disk, geometry.mirrors(cell, slot), |block| {
                LeafPage::check(key.layout, tree, digest, block)
            })
        };
        let found = match read().await {
            Err(_) => confirm_unreadable(disk, read()).await,
            found => found,
        };
        if let Some(Mirrored { value, degraded }) = found.map_err(OpenError::Disk)? {
            shards.insert(key, Page::loaded(key.layout, cell, slot, &value, degraded, tree));
            return Ok(0);
        }
        let sectors = key.clip(&(0..u64::MAX));
        tracing::error!(
            volume = key.volume,
            ?sectors,
            "a leaf page is damaged: its sectors are refused until rewritten"
        );
        shards.insert(key, Page::damaged(key.layout, cell, slot));
        Ok(1)
    };
    stream::iter(entries)
        .map(load)
        .buffer_unordered(PAGES_AT_ONCE)
        .try_fold(0, async |sum, damaged| Ok(sum + damaged))
        .await
}
