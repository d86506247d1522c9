//! The store's way to its disk: reads that are checked and tried again, and what an error means.
//!
//! A disk that has gone away or shrunk stops the store, so that requests wait for its recovery. Only one that
//! still answers can be said to have a bad sector, or no room.

use std::io;
use std::ops::Range;

use futures_util::future::join_all;
use futures_util::{StreamExt, stream};
use hazel_buf::Buf;
use hazel_core::{Damage, IoError, Layout, SECTOR_SIZE};

use crate::format::geometry::{Geometry, HEADER_BLOCKS};
use crate::format::leaf_page::StoredSet;
use crate::format::set_sector::SetSector;
use crate::format::tree::Pointer;
use crate::format::{Block, Keys};
use crate::health::Health;
use crate::{Disk, Metadata};

/// How often to ask the disk before a decision that cannot be taken back, such as giving up on a set.
const READ_ATTEMPTS: usize = 3;

pub(crate) struct Media<D> {
    pub(crate) disk: D,
    pub(crate) keys: Keys,
    pub(crate) geometry: Geometry,
    pub(crate) health: Health,
}

/// A block that was found in one of two mirrors.
pub(crate) struct Mirrored<T> {
    pub(crate) value: T,
    /// Whether the other mirror is bad, and should be written again.
    pub(crate) degraded: bool,
}

/// The blocks of some sectors, in their order. Zero stands for a sector that has none.
pub(crate) type Addresses = [u64];

/// The stretches of `blocks` that lie side by side on the disk, by their indices.
pub(crate) fn stretches(blocks: &Addresses) -> impl Iterator<Item = Range<usize>> + Clone {
    let mut next = 0;
    blocks.chunk_by(|before, after| *before != 0 && before + 1 == *after).filter_map(move |stretch| {
        next += stretch.len();
        (stretch[0] != 0).then(|| next - stretch.len()..next)
    })
}

/// The bytes of these sectors, in a buffer of whole sectors.
pub(crate) fn bytes(sectors: Range<usize>) -> Range<usize> {
    sectors.start * SECTOR_SIZE..sectors.end * SECTOR_SIZE
}

pub(crate) fn is_out_of_space(error: &io::Error) -> bool {
    use io::ErrorKind::{FileTooLarge, QuotaExceeded, StorageFull};
    matches!(error.kind(), StorageFull | QuotaExceeded | FileTooLarge)
}

/// Runs some writes side by side and returns the first error, but only after all have ended: one that was
/// abandoned could land on top of what recovery writes.
pub(crate) async fn finish_all<E>(
    writes: impl Iterator<Item = impl Future<Output = Result<(), E>>>,
    at_once: usize,
) -> Result<(), E> {
    stream::iter(writes).buffer_unordered(at_once).fold(Ok(()), async |first, next| first.and(next)).await
}

pub(crate) async fn read_blocks(disk: &impl Disk, block: u64, count: usize) -> io::Result<Buf> {
    let (result, buf) = disk.read(block, Buf::recycled(count * SECTOR_SIZE), bytes(0..count), &mut []).await;
    result.map(|()| buf)
}

/// Reads a block, and its `metadata` unless that is empty, until `check` accepts them. `Ok(None)` means that the disk
/// answered, but wrongly.
async fn read_with<T>(
    disk: &impl Disk,
    block: u64,
    metadata: &mut [Metadata],
    check: impl Fn(&Block, Option<&Metadata>) -> Option<T>,
) -> io::Result<Option<T>> {
    let mut outcome = Ok(None);
    for _ in 0..READ_ATTEMPTS {
        let (result, buf) = disk.read(block, Buf::recycled(SECTOR_SIZE), bytes(0..1), metadata).await;
        outcome = result.map(|()| check(buf.first_chunk()?, metadata.first()));
        if matches!(outcome, Ok(Some(_))) {
            break;
        }
    }
    outcome
}

/// Reads a block until `check` accepts it. `Ok(None)` means that the disk answered, but wrongly.
pub(crate) async fn read_checked<T>(
    disk: &impl Disk,
    block: u64,
    check: impl Fn(&Block) -> Option<T>,
) -> io::Result<Option<T>> {
    read_with(disk, block, &mut [], |block, _| check(block)).await
}

/// [`read_checked`] on both mirrors. It fails only if neither is good and one could not be read.
pub(crate) async fn read_mirrored<T>(
    disk: &impl Disk,
    [first, second]: [u64; 2],
    check: impl Fn(&Block) -> Option<T>,
) -> io::Result<Option<Mirrored<T>>> {
    match (read_checked(disk, first, &check).await, read_checked(disk, second, &check).await) {
        (Ok(Some(value)), Ok(Some(_))) => Ok(Some(Mirrored { value, degraded: false })),
        (Ok(Some(value)), _) | (_, Ok(Some(value))) => Ok(Some(Mirrored { value, degraded: true })),
        (Err(error), _) | (_, Err(error)) => Err(error),
        (Ok(None), Ok(None)) => Ok(None),
    }
}

/// Writes a block to each of some fixed places.
pub(crate) async fn write_fixed(disk: &impl Disk, places: &[u64], block: &Block) -> io::Result<()> {
    let block = [Buf::copy_from(block).freeze()];
    finish_all(places.iter().map(|&at| disk.write(at, &block, &[])), places.len()).await
}

/// Tells a disk that has shrunk or gone away from one that has merely failed a request with this `error`.
async fn check_presence(disk: &impl Disk, error: &io::Error) -> io::Result<()> {
    if error.kind() == io::ErrorKind::UnexpectedEof {
        return Err(io::Error::new(error.kind(), error.to_string()));
    }
    read_mirrored(disk, HEADER_BLOCKS, |_| Some(())).await.map(drop)
}

/// Runs a `read` on which a decision rests that cannot be taken back. A block is bad, and this gives `None`, only if
/// it fails again while the header can be read. Otherwise the whole disk is away, and nothing may be given up.
pub(crate) async fn or_give_up<T>(
    disk: &impl Disk,
    mut read: impl AsyncFnMut() -> io::Result<Option<T>>,
) -> io::Result<Option<T>> {
    if let found @ Ok(_) = read().await {
        return found;
    }
    let again = async {
        read_mirrored(disk, HEADER_BLOCKS, |_| Some(())).await?;
        match read().await {
            Err(error) => check_presence(disk, &error).await.map(|()| None),
            found => found,
        }
    };
    Box::pin(again).await
}

impl<D: Disk> Media<D> {
    pub(crate) fn layout(&self) -> Layout {
        self.geometry.layout
    }

    /// Room for the metadata of this many sectors, if the layout has any.
    pub(crate) fn metadata(&self, count: usize) -> Vec<Metadata> {
        if self.layout() == Layout::Inline { vec![[0; _]; count] } else { Vec::new() }
    }

    /// Reads a block of the tree. It is `None` if both mirrors are bad, and fails only if the whole disk does.
    pub(crate) async fn follow(&self, pointer: Pointer) -> io::Result<Option<Mirrored<Box<Block>>>> {
        let Some(mirrors) = pointer.mirrors() else { return Ok(None) };
        let check = |block: &Block| self.check(pointer, block);
        or_give_up(&self.disk, async || read_mirrored(&self.disk, mirrors, check).await).await
    }

    /// The same, but it reads the second mirror only if the first is bad.
    pub(crate) async fn fetch(&self, pointer: Pointer) -> io::Result<Option<Box<Block>>> {
        let Some([first, _]) = pointer.mirrors() else { return Ok(None) };
        match read_checked(&self.disk, first, |block| self.check(pointer, block)).await {
            Ok(Some(block)) => Ok(Some(block)),
            _ => Ok(self.follow(pointer).await?.map(|found| found.value)),
        }
    }

    /// A copy of a block, if it is the one that a pointer vouches for.
    pub(crate) fn check(&self, pointer: Pointer, block: &Block) -> Option<Box<Block>> {
        (self.keys.tree.mac(block) == pointer.hash).then(|| Box::new(*block))
    }

    /// The same for a set sector, which has no mirror.
    pub(crate) async fn read_set(&self, stored: StoredSet) -> io::Result<Option<Box<SetSector>>> {
        let check = |block: &Block| {
            (self.keys.tree.mac(block) == stored.hash).then(|| Box::new(SetSector::view(block).clone()))
        };
        or_give_up(&self.disk, async || read_checked(&self.disk, stored.block, check).await).await
    }

    /// The same for a sector of data, with its metadata if the layout has any.
    pub(crate) async fn read_sector<T>(
        &self,
        block: u64,
        check: impl Fn(&Block, Option<&Metadata>) -> Option<T>,
    ) -> io::Result<Option<T>> {
        or_give_up(&self.disk, async || read_with(&self.disk, block, &mut self.metadata(1), &check).await)
            .await
    }

    /// Reads sectors into `buf`, from its sector `at` on, and their `metadata` unless that is empty. An error comes
    /// with the index of the first sector that it may concern.
    pub(crate) async fn read_data(
        &self,
        blocks: &Addresses,
        buf: Buf,
        at: usize,
        metadata: &mut [Metadata],
    ) -> (Result<(), (usize, io::Error)>, Buf) {
        let mut all = stretches(blocks);
        match (all.next(), all.next()) {
            (None, _) => (Ok(()), buf),
            (Some(only), None) => {
                let metadata = metadata.get_mut(only.clone()).unwrap_or_default();
                let part = bytes(at + only.start..at + only.end);
                let (result, buf) = self.disk.read(blocks[only.start], buf, part, metadata).await;
                (result.map_err(|error| (only.start, error)), buf)
            }
            // Boxed, or every read would carry room for several.
            _ => Box::pin(self.read_scattered(blocks, buf, at, metadata)).await,
        }
    }

    async fn read_scattered(
        &self,
        blocks: &Addresses,
        mut buf: Buf,
        at: usize,
        metadata: &mut [Metadata],
    ) -> (Result<(), (usize, io::Error)>, Buf) {
        let has_metadata = !metadata.is_empty();
        let read = async |stretch: Range<usize>| {
            let (whole, mut own) =
                (bytes(0..stretch.len()), self.metadata(stretch.len() * usize::from(has_metadata)));
            let (result, data) =
                self.disk.read(blocks[stretch.start], Buf::recycled(whole.end), whole, &mut own).await;
            (stretch, result, data, own)
        };
        for (stretch, result, data, own) in join_all(stretches(blocks).map(read)).await {
            if let Err(error) = result {
                return (Err((stretch.start, error)), buf);
            }
            buf[bytes(at + stretch.start..at + stretch.end)].copy_from_slice(&data);
            metadata.get_mut(stretch).unwrap_or_default().copy_from_slice(&own);
        }
        (Ok(()), buf)
    }

    /// Reads sectors and any metadata into new buffers, unless the disk fails any of them.
    pub(crate) async fn try_read_data(&self, blocks: &Addresses) -> Option<(Buf, Vec<Metadata>)> {
        let mut metadata = self.metadata(blocks.len());
        let (result, buf) =
            self.read_data(blocks, Buf::recycled(blocks.len() * SECTOR_SIZE), 0, &mut metadata).await;
        result.is_ok().then_some((buf, metadata))
    }

    async fn unless_away(&self, error: &io::Error, verdict: IoError) -> IoError {
        let presence = check_presence(&self.disk, error).await;
        self.health.vital_to_cache("reaching the disk", presence).map_or_else(IoError::from, |()| verdict)
    }

    /// For a failed read of the data from `sector` on.
    pub(crate) async fn read_error(&self, error: &io::Error, sector: u64) -> IoError {
        self.unless_away(error, IoError::Damaged { sector, cause: Damage::Unreadable }).await
    }

    /// What a scrub has read, unless that failed. Its findings count only if the store still runs afterwards.
    pub(crate) async fn scrubbed<T>(&self, read: io::Result<Option<T>>) -> Option<T> {
        if let Err(error) = &read {
            self.unless_away(error, IoError::Unavailable).await;
        }
        read.ok().flatten()
    }

    /// For a step of a write or a deallocation.
    pub(crate) async fn check_change(&self, outcome: io::Result<()>) -> Result<(), IoError> {
        let Err(error) = outcome else { return Ok(()) };
        let verdict = if is_out_of_space(&error) { IoError::NoSpace } else { IoError::WriteFailed };
        // Boxed, or every write would carry room for a read.
        Err(Box::pin(self.unless_away(&error, verdict)).await)
    }
}
