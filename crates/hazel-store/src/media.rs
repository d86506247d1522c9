//! The two places where a store keeps things: a disk that it distrusts, and an anchor that it trusts.

use std::io;
use std::ops::Range;

use hazel_buf::{Buf, SharedBuf};
use hazel_core::{Layout, SECTOR_SIZE};
use zeroize::Zeroizing;

use crate::OpenError;
use crate::format::geometry::HEADER_BLOCKS;

/// What some disks keep beside each block, and write atomically with it.
pub type Metadata = [u8; 64];

/// An array of 4096-byte blocks, each of which is written atomically.
///
/// A write may be lost at a power cut until a later flush completes. One that has completed, with an error
/// or without, must not land later.
pub trait Disk {
    /// How many blocks there are now.
    fn blocks(&self) -> io::Result<u64>;

    /// How many blocks there can be. A file grows; a block device is as large as it is.
    fn capacity(&self) -> io::Result<u64>;

    /// Fills `buf[part]` from `block` on. Blocks past the end read as zeroes. If the disk has shrunk, those
    /// that it had fail with [`io::ErrorKind::UnexpectedEof`] instead.
    async fn read(&self, block: u64, buf: Buf, part: Range<usize>) -> (io::Result<()>, Buf);

    /// Writes whole blocks.
    async fn write(&self, block: u64, data: SharedBuf) -> io::Result<()>;

    /// Writes whole blocks, which survive a power cut once this returns.
    async fn write_durably(&self, block: u64, data: SharedBuf) -> io::Result<()>;

    /// Whether it keeps [`Metadata`]. If not, the next two are never called.
    fn has_metadata(&self) -> bool;

    /// As [`read`](Self::read), with the metadata of each block. After a write with none, that may be anything.
    async fn read_with_metadata(
        &self,
        block: u64,
        buf: Buf,
        part: Range<usize>,
        metadata: &mut [Metadata],
    ) -> (io::Result<()>, Buf);

    /// As [`write`](Self::write), with the metadata of each block.
    async fn write_with_metadata(&self, block: u64, data: SharedBuf, metadata: &[Metadata])
    -> io::Result<()>;

    /// Makes every completed change survive a power cut.
    async fn flush(&self) -> io::Result<()>;

    /// Makes the disk at least this long, without taking space.
    async fn grow(&self, blocks: u64) -> io::Result<()>;

    /// Takes the space for these blocks now, so that writing them cannot run out of it.
    async fn reserve(&self, blocks: Range<u64>) -> io::Result<()>;

    /// Makes these blocks and their metadata read as zeroes, releasing their space where possible.
    async fn zero(&self, blocks: Range<u64>) -> io::Result<()>;

    /// Says that these blocks are no longer needed. They may read as anything afterwards.
    async fn discard(&self, blocks: Range<u64>);
}

/// A few hundred bytes that the adversary can neither read nor alter.
pub trait Anchor {
    /// The bytes that were stored last.
    async fn load(&self) -> io::Result<Zeroizing<Vec<u8>>>;

    /// Replaces the bytes atomically and durably.
    async fn store(&self, bytes: &[u8]) -> io::Result<()>;
}

/// How often to ask the disk before a decision that cannot be taken back, such as giving up on a set.
pub(crate) const READ_ATTEMPTS: usize = 3;

pub(crate) fn check_layout(disk: &impl Disk, layout: Layout) -> Result<(), OpenError> {
    if layout == Layout::Inline && !disk.has_metadata() { Err(OpenError::NoMetadata) } else { Ok(()) }
}

pub(crate) fn is_out_of_space(error: &io::Error) -> bool {
    use io::ErrorKind::{FileTooLarge, QuotaExceeded, StorageFull};
    matches!(error.kind(), StorageFull | QuotaExceeded | FileTooLarge)
}

/// Tells a disk that has shrunk or gone away from one that has merely failed a request with this `error`.
pub(crate) async fn check_presence(disk: &impl Disk, error: &io::Error) -> io::Result<()> {
    if error.kind() == io::ErrorKind::UnexpectedEof {
        return Err(io::Error::new(error.kind(), error.to_string()));
    }
    read_mirrored(disk, HEADER_BLOCKS, |_| Some(())).await.map(drop)
}

pub(crate) async fn read_blocks(disk: &impl Disk, block: u64, count: usize) -> io::Result<Buf> {
    let len = count * SECTOR_SIZE;
    let (result, buf) = disk.read(block, Buf::recycled(len), 0..len).await;
    result.map(|()| buf)
}

/// Reads data sectors, and their metadata if the layout has any.
pub(crate) async fn read_sectors(
    disk: &impl Disk,
    layout: Layout,
    block: u64,
    count: usize,
) -> io::Result<(Buf, Vec<Metadata>)> {
    if layout == Layout::Plain {
        return Ok((read_blocks(disk, block, count).await?, Vec::new()));
    }
    let (len, mut metadata) = (count * SECTOR_SIZE, vec![[0; _]; count]);
    let (result, buf) = disk.read_with_metadata(block, Buf::recycled(len), 0..len, &mut metadata).await;
    result.map(|()| (buf, metadata))
}

/// Reads a block until `check` accepts it. `Ok(None)` means that the disk answered, but wrongly.
pub(crate) async fn read_checked<T>(
    disk: &impl Disk,
    block: u64,
    check: impl Fn(&[u8; SECTOR_SIZE]) -> Option<T>,
) -> io::Result<Option<T>> {
    let mut outcome = Ok(None);
    for _ in 0..READ_ATTEMPTS {
        outcome = read_blocks(disk, block, 1).await.map(|buf| buf.first_chunk().and_then(&check));
        if matches!(outcome, Ok(Some(_))) {
            break;
        }
    }
    outcome
}

/// Judges a block that could not be read. It is bad, and this gives `None`, only if it still fails while the
/// header can be read. Otherwise the whole disk is away, and nothing may be given up on its account.
pub(crate) async fn confirm_unreadable<T>(
    disk: &impl Disk,
    retry: impl Future<Output = io::Result<Option<T>>>,
) -> io::Result<Option<T>> {
    read_mirrored(disk, HEADER_BLOCKS, |_| Some(())).await?;
    match retry.await {
        Err(error) => check_presence(disk, &error).await.map(|()| None),
        found => found,
    }
}

/// [`read_checked`] for a decision that cannot be taken back. It fails only while the whole disk does.
pub(crate) async fn read_or_give_up<T>(
    disk: &impl Disk,
    block: u64,
    check: impl Fn(&[u8; SECTOR_SIZE]) -> Option<T>,
) -> io::Result<Option<T>> {
    match read_checked(disk, block, &check).await {
        Err(_) => Box::pin(confirm_unreadable(disk, read_checked(disk, block, &check))).await,
        found => found,
    }
}

/// A block that was found in one of two mirrors.
pub(crate) struct Mirrored<T> {
    pub(crate) value: T,
    /// Whether the other mirror is bad, and should be written again.
    pub(crate) degraded: bool,
}

/// [`read_checked`] on both mirrors. It fails only if neither is good and one could not be read.
pub(crate) async fn read_mirrored<T>(
    disk: &impl Disk,
    [first, second]: [u64; 2],
    check: impl Fn(&[u8; SECTOR_SIZE]) -> Option<T>,
) -> io::Result<Option<Mirrored<T>>> {
    match (read_checked(disk, first, &check).await, read_checked(disk, second, &check).await) {
        (Ok(Some(value)), Ok(Some(_))) => Ok(Some(Mirrored { value, degraded: false })),
        (Ok(Some(value)), _) | (_, Ok(Some(value))) => Ok(Some(Mirrored { value, degraded: true })),
        (Err(error), _) | (_, Err(error)) => Err(error),
        (Ok(None), Ok(None)) => Ok(None),
    }
}

pub(crate) async fn write_mirrored(disk: &impl Disk, mirrors: [u64; 2], block: &[u8]) -> io::Result<()> {
    let block = Buf::copy_from(block).freeze();
    let [first, second] = mirrors.map(|at| disk.write(at, block.clone()));
    let (first, second) = futures_lite::future::zip(first, second).await;
    first.and(second)
}
