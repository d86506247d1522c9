//! The two places where a store keeps things: a disk that it distrusts, and an anchor that it trusts.

use std::io;
use std::ops::Range;

use hazel_buf::{Buf, SharedBuf};
use zeroize::Zeroizing;

/// What some disks keep beside each block.
pub type Metadata = [u8; 64];

/// An array of 4096-byte blocks.
///
/// A write may be lost or torn at a power cut until a later flush completes. One that has completed, with an error
/// or without, must not land later.
pub trait Disk {
    /// How many blocks there are now.
    fn blocks(&self) -> io::Result<u64>;

    /// How many blocks there can be. A file grows; a block device is as large as it is.
    fn capacity(&self) -> io::Result<u64>;

    /// Whether all its space is the store's. A file shares that with others, and so is kept small.
    fn is_device(&self) -> bool;

    /// Whether it keeps [`Metadata`]. If not, it is never given or asked for any.
    fn has_metadata(&self) -> bool;

    /// Fills `buf[part]` from `block` on, and `metadata` unless that is empty. After a write with none, a block's
    /// metadata may be anything.
    ///
    /// Blocks past the end read as zeroes. If the disk has shrunk, those that it had fail with
    /// [`io::ErrorKind::UnexpectedEof`] instead.
    async fn read(
        &self,
        block: u64,
        buf: Buf,
        part: Range<usize>,
        metadata: &mut [Metadata],
    ) -> (io::Result<()>, Buf);

    /// Writes the whole blocks of `parts` side by side, each with its `metadata` unless that is empty.
    async fn write(&self, block: u64, parts: &[SharedBuf], metadata: &[Metadata]) -> io::Result<()>;

    /// Writes blocks that will soon be written again. They have to outlive this process, but need not reach the
    /// device before a flush.
    async fn write_cached(&self, block: u64, data: SharedBuf) -> io::Result<()> {
        self.write(block, &[data], &[]).await
    }

    /// While the disk is short of requests, this gives the time for which a small write should wait for others to share one.
    fn linger(&self) -> Option<impl Future<Output = ()>> {
        None::<std::future::Pending<()>>
    }

    /// Makes every completed change survive a power cut.
    async fn flush(&self) -> io::Result<()>;

    /// Makes the disk at least this long, without taking space.
    async fn grow(&self, blocks: u64) -> io::Result<()>;

    /// Takes the space for these blocks now, so that writing them cannot run out of it.
    async fn reserve(&self, blocks: Range<u64>) -> io::Result<()>;

    /// Makes these blocks and their metadata read as zeroes. They keep their space.
    async fn zero(&self, blocks: Range<u64>) -> io::Result<()>;

    /// Gives up the space of these blocks. They may read as anything afterwards.
    async fn discard(&self, blocks: Range<u64>);
}

/// A few hundred bytes that the adversary can neither read nor alter.
pub trait Anchor {
    /// The bytes that were stored last.
    async fn load(&self) -> io::Result<Zeroizing<Vec<u8>>>;

    /// Replaces the bytes atomically and durably.
    async fn store(&self, bytes: &[u8]) -> io::Result<()>;
}
