//! Serves 512-byte sectors from an application's 4096-byte blocks.
//!
//! The parts of a command run together, and all are awaited even if one fails, as the application was promised.

use std::sync::Arc;

use futures_lite::future::zip;
use hazel_buf::Buf;
use hazel_rt::serve::Throttle;

use super::BLOCK_SIZE;
use super::block::{BlockQueue, BlockService, PER_BLOCK, SECTOR_SIZE, sectors_into_block};
use super::controller::ControllerHandle;
use crate::Status;
use crate::spec::wire_len;

static ZEROES: [u8; BLOCK_SIZE] = [0; _];

/// A service or a queue whose addresses and counts are in sectors. It is a type of its own so that its larger
/// futures cost other namespaces nothing.
pub(super) struct Sectors<T> {
    pub(super) blocks: T,
    /// The most blocks in one read of `blocks`.
    pub(super) transfer_blocks: u32,
}

/// A range of sectors, as a part of a block, whole blocks, and a part of a block. Any of them may be empty.
struct Cut {
    head_block: u64,
    head_at: usize,
    head_len: usize,
    first_whole: u64,
    whole_count: u32,
    tail_len: usize,
}

impl Cut {
    fn new(sector: u64, count: u32) -> Self {
        let (head_block, skipped) = (sector / u64::from(PER_BLOCK), sectors_into_block(sector));
        let head = count.min((PER_BLOCK - skipped) % PER_BLOCK);
        Self {
            head_block,
            head_at: len_of(skipped),
            head_len: len_of(head),
            first_whole: sector.div_ceil(PER_BLOCK.into()),
            whole_count: (count - head) / PER_BLOCK,
            tail_len: len_of((count - head) % PER_BLOCK),
        }
    }

    fn is_aligned(&self) -> bool {
        self.head_len == 0 && self.tail_len == 0
    }
}

fn len_of(sectors: u32) -> usize {
    sectors as usize * SECTOR_SIZE
}

impl<S: BlockService> BlockService for Sectors<S> {
    type Queue = Sectors<S::Queue>;

    fn open_queue(&self, controller: &ControllerHandle) -> Result<Self::Queue, Status> {
        Ok(Sectors { blocks: self.blocks.open_queue(controller)?, transfer_blocks: self.transfer_blocks })
    }

    fn is_busy(&self) -> bool {
        self.blocks.is_busy()
    }

    fn listing(&self) -> Arc<super::Listing> {
        self.blocks.listing()
    }

    fn throttle(&self) -> Arc<Throttle> {
        self.blocks.throttle()
    }
}

impl<Q: BlockQueue> BlockQueue for Sectors<Q> {
    async fn read(&self, sector: u64, count: u32) -> Result<Buf, Status> {
        let cut = Cut::new(sector, count);
        if cut.is_aligned() {
            return self.blocks.read(cut.first_whole, cut.whole_count).await;
        }
        // The largest transfer touches one block more than one read may have.
        let touched = wire_len((cut.head_at + len_of(count)).div_ceil(BLOCK_SIZE));
        let most = touched.min(self.transfer_blocks);
        let (front, back) = zip(
            self.read_exactly(cut.head_block, most),
            self.read_exactly(cut.head_block + u64::from(most), touched - most),
        )
        .await;
        let (front, back, mut data) = (front?, back?, Buf::recycled(len_of(count)));
        let (start, end) = data.split_at_mut(len_of(count).min(front.len() - cut.head_at));
        start.copy_from_slice(&front[cut.head_at..][..start.len()]);
        end.copy_from_slice(&back[..end.len()]);
        Ok(data)
    }

    async fn write(&self, sector: u64, data: Buf, fua: bool) -> Result<(), Status> {
        let cut = Cut::new(sector, wire_len(data.len() / SECTOR_SIZE));
        if cut.is_aligned() {
            return self.blocks.write(cut.first_whole, data, fua).await;
        }
        let (head, rest) = data.split_at(cut.head_len);
        let (whole, tail) = rest.split_at(rest.len() - cut.tail_len);
        let write_whole = async || self.blocks.write(cut.first_whole, Buf::copy_from(whole), fua).await;
        self.change(&cut, head, write_whole, tail, fua).await
    }

    async fn flush(&self) -> Result<(), Status> {
        self.blocks.flush().await
    }

    /// Parts of blocks are zeroed too: Write Zeroes comes here, and Identify promises the same of a deallocation.
    async fn deallocate(&self, sector: u64, count: u32) -> Result<(), Status> {
        let cut = Cut::new(sector, count);
        let deallocate_whole = async || self.blocks.deallocate(cut.first_whole, cut.whole_count).await;
        self.change(&cut, &ZEROES[..cut.head_len], deallocate_whole, &ZEROES[..cut.tail_len], false).await
    }
}

impl<Q: BlockQueue> Sectors<Q> {
    async fn read_exactly(&self, lba: u64, count: u32) -> Result<Buf, Status> {
        let data = if count == 0 { Buf::default() } else { self.blocks.read(lba, count).await? };
        if data.len() != count as usize * BLOCK_SIZE {
            tracing::error!(lba, count, ?data, "a handler's reply does not fit its read");
            return Err(Status::INTERNAL_ERROR);
        }
        Ok(data)
    }

    async fn change(
        &self,
        cut: &Cut,
        head: &[u8],
        change_whole: impl AsyncFnOnce() -> Result<(), Status>,
        tail: &[u8],
        fua: bool,
    ) -> Result<(), Status> {
        let patch = async |lba, at, bytes: &[u8]| {
            if bytes.is_empty() { Ok(()) } else { self.blocks.patch(lba, at, bytes, fua).await }
        };
        let tail_block = cut.first_whole + u64::from(cut.whole_count);
        let ends = zip(patch(cut.head_block, cut.head_at, head), patch(tail_block, 0, tail));
        let whole = async { if cut.whole_count == 0 { Ok(()) } else { change_whole().await } };
        let ((head, tail), whole) = zip(ends, whole).await;
        head.and(whole).and(tail)
    }
}
