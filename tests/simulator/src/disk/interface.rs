//! The simulated disk as a store sees it.

use std::io;
use std::ops::Range;

use hazel_buf::{Buf, SharedBuf};
use hazel_core::SECTOR_SIZE;
use hazel_store::{Disk, Metadata};

use super::SimDisk;
use super::platter::Bytes;
use crate::executor::note;
use crate::totals::Event;

impl Disk for SimDisk {
    fn blocks(&self) -> io::Result<u64> {
        let platter = self.platter.borrow();
        Ok(platter.truncated.unwrap_or(platter.length))
    }

    fn capacity(&self) -> io::Result<u64> {
        if self.is_device { self.blocks() } else { Ok(1 << 40) }
    }

    fn is_device(&self) -> bool {
        self.is_device
    }

    fn has_metadata(&self) -> bool {
        self.has_metadata
    }

    async fn read(
        &self,
        block: u64,
        mut buf: Buf,
        part: Range<usize>,
        metadata: &mut [Metadata],
    ) -> (io::Result<()>, Buf) {
        // The bytes may be as old as the request, or as new as its completion.
        let early = self.sim.random.one_in(2).then(|| self.copy_out(block, &mut buf[part.clone()], metadata));
        self.delay().await;
        if early.unwrap_or_else(|| self.copy_out(block, &mut buf[part], metadata)) {
            return (Ok(()), buf);
        }
        note!(self.sim, "disk: fails a read from block {block}");
        self.sim.count(Event::ReadFailed);
        self.checker.glitch(|glitches| glitches.failed_reads += 1);
        (Err(io::Error::other("the disk failed a read")), buf)
    }

    async fn write(&self, block: u64, parts: &[SharedBuf], metadata: &[Metadata]) -> io::Result<()> {
        self.put(block, parts, metadata).await
    }

    fn linger(&self) -> Option<impl Future<Output = ()>> {
        self.is_congested.then_some(async {
            self.sim.count(Event::Linger);
            self.sim.sleep(self.sim.random.duration(2 * self.latency)).await;
        })
    }

    async fn flush(&self) -> io::Result<()> {
        let (began, length) = (self.sim.tick(), self.platter.borrow().length);
        self.sim.count(Event::DiskFlush);
        self.delay().await;
        let mut platter = self.platter.borrow_mut();
        if !self.faults.flushes.strikes(&self.sim) {
            note!(self.sim, "disk: is flushed");
            platter.flush(began, length);
            return Ok(());
        }
        note!(self.sim, "disk: fails a flush");
        self.sim.count(Event::FlushFailed);
        if !self.sim.random.one_in(3) {
            for role in platter.lose_cache(&self.sim, |role| self.may_tear(role)) {
                note!(self.sim, "disk: drops a change to {role:?}");
                self.checker.disk_dropped(role);
                self.has_unrecorded_loss.set(true);
            }
        }
        Err(io::Error::other("the disk failed a flush"))
    }

    async fn grow(&self, blocks: u64) -> io::Result<()> {
        assert!(blocks <= self.capacity()?, "the disk cannot grow that far");
        self.change(|whole| {
            if whole || self.sim.random.one_in(2) {
                let length = &mut self.platter.borrow_mut().length;
                *length = blocks.max(*length);
            }
        })
        .await
    }

    async fn reserve(&self, blocks: Range<u64>) -> io::Result<()> {
        self.change(|_| {}).await?;
        if self.is_full() && !blocks.clone().all(|at| self.platter.borrow().has_space(at)) {
            return Err(self.out_of_space());
        }
        self.platter.borrow_mut().reserve(blocks, self.sim.tick());
        Ok(())
    }

    fn zero(&self, blocks: Range<u64>) -> impl Future<Output = io::Result<()>> {
        self.clear(blocks, Bytes::Hole)
    }

    async fn discard(&self, blocks: Range<u64>) {
        self.platter.borrow_mut().release(&blocks);
        let left = match self.sim.random.within(0..4) {
            0 => return self.delay().await,
            1 => Bytes::Data([0xEE; SECTOR_SIZE].into()),
            _ => Bytes::Hole,
        };
        let _ = self.clear(blocks, left).await;
    }
}
