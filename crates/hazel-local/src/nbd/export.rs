//! A volume as an NBD export.

use std::ops::{ControlFlow, Range};
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use hazel_buf::Buf;
use hazel_core::{Asker, Inspect, IoError, Query, SetReport};
use hazel_nbd::{Allocation, Blocks, Client, Error, Export};
use hazel_rt::serve::Throttle;

use crate::asked::RETRY;
use crate::handle::VolumeHandle;
use crate::stack::{Part, Plain, Stack};

/// Each set costs a read of its metadata, so this bounds the time of one block status request.
const MAX_MAPPED_SETS: usize = 64;

const _: () = assert!(hazel_nbd::BLOCK_SIZE == hazel_core::SECTOR_SIZE);
const _: () = assert!(hazel_nbd::MAX_TRANSFER <= hazel_core::MAX_TRANSFER);

pub(super) struct NbdExport<D: Part>(pub(super) Stack<D>, pub(super) Arc<Throttle>);

pub(super) struct NbdBlocks<D: Part> {
    handle: Rc<VolumeHandle<Plain<D>>>,
    client: Arc<Client>,
}

/// NBD has no error that asks for a retry, so a client waits for as long as it likes.
impl<D: Part> Asker for NbdBlocks<D> {
    fn has_left(&self) -> bool {
        self.client.has_left()
    }

    fn outwaits_outages(&self) -> bool {
        true
    }
}

impl<D: Part> Drop for NbdBlocks<D> {
    fn drop(&mut self) {
        self.handle.common.nbd_clients.fetch_sub(1, Ordering::SeqCst);
    }
}

impl<D: Part> Export for NbdExport<D> {
    type Blocks = NbdBlocks<D>;

    fn open(&self, client: Arc<Client>) -> Self::Blocks {
        let handle = self.0.get();
        handle.common.nbd_clients.fetch_add(1, Ordering::SeqCst);
        handle.common.note_visit();
        NbdBlocks { handle, client }
    }

    fn throttle(&self) -> Arc<Throttle> {
        self.1.clone()
    }
}

impl<D: Part> NbdBlocks<D> {
    async fn next_set(&self, from: u64) -> Result<SetReport, IoError> {
        loop {
            match self.handle.ask(Query::NextSet(from)).await {
                Err(IoError::Unavailable) if !self.has_left() => hazel_rt::sleep(RETRY).await,
                outcome => return outcome,
            }
        }
    }
}

fn error(error: IoError) -> Error {
    if error == IoError::NoSpace { Error::NoSpace } else { Error::Io }
}

impl<D: Part> Blocks for NbdBlocks<D> {
    async fn read(&self, first: u64, count: usize) -> Result<Buf, Error> {
        self.handle.read_for(self, first, count).await.map_err(error)
    }

    async fn write(&self, first: u64, data: Buf) -> Result<(), Error> {
        self.handle.common.usage.note_change();
        self.handle.write_for(self, first, data, false).await.map_err(error)
    }

    async fn patch(&self, block: u64, at: usize, bytes: &[u8]) -> Result<(), Error> {
        self.handle.common.usage.note_change();
        self.handle.patch_for(self, block, at, bytes, false).await.map_err(error)
    }

    async fn deallocate(&self, blocks: Range<u64>) -> Result<(), Error> {
        self.handle.common.usage.note_change();
        self.handle.deallocate_for(self, blocks, false).await.map_err(error)
    }

    async fn flush(&self) -> Result<(), Error> {
        self.handle.flush_for(self).await.map_err(error)
    }

    async fn map(
        &self,
        blocks: Range<u64>,
        mut note: impl FnMut(u64, Allocation) -> ControlFlow<()>,
    ) -> Result<(), Error> {
        let mut next = blocks.start;
        for _ in 0..MAX_MAPPED_SETS {
            // Boxed, or every read and write would run in a slot with room for this.
            let set = Box::pin(self.next_set(next)).await.map_err(error)?;
            match describe(&set, next..blocks.end, &mut note) {
                ControlFlow::Continue(end) if end < blocks.end => next = end,
                _ => break,
            }
        }
        Ok(())
    }
}

/// Notes `wanted` up to the end of the next set that was ever touched, and returns how far that is.
///
/// The store answers from the same checked metadata as for a read. A sector whose metadata is lost counts as
/// written, so a client that copies the volume reads it and gets the error.
fn describe(
    set: &SetReport,
    wanted: Range<u64>,
    note: &mut impl FnMut(u64, Allocation) -> ControlFlow<()>,
) -> ControlFlow<(), u64> {
    let (first, count) = (set.first.get(), set.sectors.get());
    let touched_from = if count == 0 { wanted.end } else { first.max(wanted.start) };
    note(touched_from - wanted.start, Allocation::Hole)?;
    let mut next = touched_from;
    for (sector, is_written) in set.each_sector() {
        if sector == next {
            note(1, if is_written { Allocation::Data } else { Allocation::Hole })?;
            next += 1;
        }
    }
    ControlFlow::Continue(next)
}
