//! The two traits that the data path is stacked from. Each layer wraps the next.
//!
//! Callers drive every future to its end: one dropped half-way may leave a write that lands later. Forced
//! unit access is a write followed by a flush, so neither trait has a flag for it.

use std::ops::Range;

use hazel_buf::{Buf, SharedBuf};

use crate::{Damage, Seal};

/// Why a request failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum IoError {
    /// A check failed. Trying again will not help; rewriting the sector will.
    #[error("sector {sector} is refused: {cause}")]
    Damaged {
        /// The first such sector of the request.
        sector: u64,
        /// What is wrong with it.
        cause: Damage,
    },
    /// The disk, or the file system under it, is full.
    #[error("no space is left")]
    NoSpace,
    /// The disk refused a write. Each sector holds its old or its new value.
    #[error("the disk failed a write")]
    WriteFailed,
    /// A service is down or recovering. The request may or may not have taken effect, and may be retried.
    #[error("the volume is unavailable for now")]
    Unavailable,
    /// Acknowledged writes may be gone, so the volume serves nothing until an operator restarts it.
    #[error("the volume has failed")]
    VolumeFailed,
    /// Another gateway has changed those sectors of a shared volume lately, so this change was not made. Only the
    /// link sees this, and sends the change again unless its asker has left.
    #[error("another gateway has changed those sectors")]
    Conflict,
    /// The request is empty, too large, or reaches past the end of the volume.
    #[error("the request is out of range")]
    OutOfRange,
}

/// Whoever has made a request.
pub trait Asker {
    /// Whether it has given up, and so may have asked for a newer change elsewhere. Once true, it stays so.
    fn has_left(&self) -> bool;

    /// Whether its request is tried again for as long as the volume is [unavailable](IoError::Unavailable).
    fn outwaits_outages(&self) -> bool {
        false
    }
}

/// An asker that waits for the answer, and takes an error if the volume stays unavailable.
#[derive(Clone, Copy, Debug)]
pub struct FailFast;

impl Asker for FailFast {
    fn has_left(&self) -> bool {
        false
    }
}

/// A volume as its tenant sees it.
pub trait BlockDevice {
    /// Reads up to [`MAX_TRANSFER`](crate::MAX_TRANSFER) sectors.
    async fn read(&self, first: u64, count: usize) -> Result<Buf, IoError>;

    /// Writes up to [`MAX_TRANSFER`](crate::MAX_TRANSFER) whole sectors, each of them atomically.
    async fn write(&self, first: u64, data: Buf) -> Result<(), IoError>;

    /// Makes sectors read as zeroes, and releases their space.
    async fn deallocate(&self, sectors: Range<u64>) -> Result<(), IoError>;

    /// Makes every change that was acknowledged before this call survive a power cut.
    async fn flush(&self) -> Result<(), IoError>;
}

/// How far a volume's history had come at a flush. It never falls, unless the server was restored whole.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct FlushMark(pub u64);

/// A volume of ciphertext, where each sector travels with its [`Seal`].
pub trait SealedDevice {
    /// Reads `seals.len()` sectors and fills in their current seals, which are proved fresh. The data is not
    /// proved at all until it opens under them. Sectors whose seal has no data come back as zeroes.
    async fn read(&self, first: u64, seals: &mut [Seal]) -> Result<Buf, IoError>;

    /// As [`read`](Self::read), where damage is suspected. A device with several copies reads them all, returns for each
    /// sector one that opens, and mends the others. One that wraps another must pass this on.
    fn read_all_copies(&self, first: u64, seals: &mut [Seal]) -> impl Future<Output = Result<Buf, IoError>> {
        self.read(first, seals)
    }

    /// Writes one sector of `data` for each seal.
    async fn write(&self, first: u64, data: SharedBuf, seals: &[Seal]) -> Result<(), IoError>;

    /// Seals sectors as unwritten, and releases their space.
    async fn deallocate(&self, sectors: Range<u64>) -> Result<(), IoError>;

    /// Makes every change that was acknowledged before this call survive a power cut.
    async fn flush(&self) -> Result<FlushMark, IoError>;

    /// As [`write`](Self::write). A device that other gateways can write to as well sends no change, first or again,
    /// once `asker` has left, and fails with [`IoError::Unavailable`]. One that wraps another must pass `asker` on.
    fn write_for(
        &self,
        _asker: &impl Asker,
        first: u64,
        data: SharedBuf,
        seals: &[Seal],
    ) -> impl Future<Output = Result<(), IoError>> {
        self.write(first, data, seals)
    }

    /// The same for [`deallocate`](Self::deallocate).
    fn deallocate_for(
        &self,
        _asker: &impl Asker,
        sectors: Range<u64>,
    ) -> impl Future<Output = Result<(), IoError>> {
        self.deallocate(sectors)
    }
}
