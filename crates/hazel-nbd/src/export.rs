//! What an application provides.

use std::ops::{ControlFlow, Range};
use std::sync::Arc;

use hazel_buf::Buf;
use hazel_rt::serve::Throttle;

use crate::Client;

/// The bytes in each block of every export.
pub const BLOCK_SIZE: usize = 4096;
/// The most blocks in one read or write of an export.
pub const MAX_TRANSFER: usize = 32;

/// Why an export failed a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The client gets `EIO`.
    #[error("the export failed the request")]
    Io,
    /// The client gets `ENOSPC`.
    #[error("no space is left")]
    NoSpace,
}

/// What is known about a run of blocks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Allocation {
    /// It certainly reads as zeroes. Clients that copy an export do not read it at all.
    Hole,
    /// It has data, or nothing is known.
    Data,
}

/// A disk that clients can choose by name.
pub trait Export: Send + Sync + 'static {
    /// What executes the requests of one connection.
    type Blocks: Blocks;

    /// Called for each connection that chooses the export, on its worker.
    ///
    /// No change may land on top of a later one, and none may start once `client` [has left](Client::has_left).
    fn open(&self, client: Arc<Client>) -> Self::Blocks;

    /// What each call waits for before it gets any memory. It is asked for once.
    fn throttle(&self) -> Arc<Throttle> {
        Arc::default()
    }
}

/// The blocks of an export, as one connection reaches them.
///
/// Every range lies inside the export and is not empty. Many calls run at a time, and none of their futures is
/// dropped before it finishes. A change that has completed must be visible on every connection.
pub trait Blocks: 'static {
    /// Returns exactly `count` blocks.
    async fn read(&self, first: u64, count: usize) -> Result<Buf, Error>;

    /// Writes whole blocks.
    async fn write(&self, first: u64, data: Buf) -> Result<(), Error>;

    /// Writes `bytes` into one block from its byte `at` on, and leaves the rest as it is. No other change to the
    /// block, from anywhere, may be undone by that.
    async fn patch(&self, block: u64, at: usize, bytes: &[u8]) -> Result<(), Error>;

    /// Makes at most 1 GiB of blocks read as zeroes, and may release their space.
    async fn deallocate(&self, blocks: Range<u64>) -> Result<(), Error>;

    /// Makes every change durable that has completed, on any connection.
    async fn flush(&self) -> Result<(), Error>;

    /// Tells `note` the length and state of consecutive runs of blocks, until it breaks. The last may reach past
    /// the range. Stopping early is fine too: the client asks again.
    async fn map(
        &self,
        blocks: Range<u64>,
        note: impl FnMut(u64, Allocation) -> ControlFlow<()>,
    ) -> Result<(), Error>;
}
