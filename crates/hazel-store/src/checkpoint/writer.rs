//! Writes a checkpoint's blocks to free space, neighbours in one I/O.

use std::io;

use hazel_buf::Buf;
use hazel_core::SECTOR_SIZE;

use crate::format::Block;
use crate::format::tree::Pointer;
use crate::media::{Media, bytes, finish_all};
use crate::space::{Allocator, Class};
use crate::{Disk, Fault};

/// The most blocks that are prepared and written at once.
pub(super) const BATCH: usize = 32;

pub(super) struct Writer<'a, D> {
    pub(super) media: &'a Media<D>,
    pub(super) allocator: &'a Allocator,
    /// Whether the free map lists these blocks. It leaves out its own, or writing it would change it.
    pub(super) is_listed: bool,
}

impl<D: Disk> Writer<'_, D> {
    /// Writes each block once, and returns where.
    pub(super) async fn write(&self, class: Class, blocks: &[&Block]) -> Result<Vec<u64>, Fault> {
        let Media { disk, health, .. } = self.media;
        health.check()?;
        let stretches = self.allocator.lock().take_owed(class, blocks.len() as u64);
        let addresses: Vec<_> = stretches.iter().cloned().flatten().collect();
        if addresses.len() < blocks.len() {
            return health.vital("making room for a checkpoint", Err(io::ErrorKind::StorageFull.into()));
        }
        let mut data = Buf::recycled(blocks.len() * SECTOR_SIZE);
        data.chunks_mut(SECTOR_SIZE).zip(blocks).for_each(|(to, from)| to.copy_from_slice(*from));
        let (data, mut done) = (data.freeze(), 0);
        let write = |stretch: std::ops::Range<u64>| {
            let (first, start) = (stretch.start, done);
            done += stretch.count();
            let part = [data.slice(bytes(start..done))];
            async move { disk.write(first, &part, &[]).await }
        };
        health.vital("writing a checkpoint", finish_all(stretches.into_iter().map(write), BATCH).await)?;
        if self.is_listed {
            let mut space = self.allocator.lock();
            addresses.iter().for_each(|&block| _ = space.store(block));
        }
        // On a disk that never makes us wait, the thread's other tasks would otherwise starve.
        futures_lite::future::yield_now().await;
        Ok(addresses)
    }

    /// Writes two mirrors of each block.
    pub(super) async fn write_mirrored(&self, blocks: &[Box<Block>]) -> Result<Vec<Pointer>, Fault> {
        let mut pointers = Vec::new();
        for batch in blocks.chunks(BATCH) {
            let batch: Vec<_> = batch.iter().map(|block| &**block).collect();
            let [first, second] = [Class::Metadata, Class::Mirror].map(|class| self.write(class, &batch));
            let (first, second) = futures_lite::future::zip(first, second).await;
            let pointer = |(block, mirrors): (&Block, (u64, u64))| {
                Pointer::new(mirrors.into(), self.media.keys.tree.mac(block))
            };
            pointers.extend(batch.into_iter().zip(first?.into_iter().zip(second?)).map(pointer));
        }
        Ok(pointers)
    }

    /// Frees a block that the checkpoint has replaced.
    pub(super) fn free(&self, pointer: Pointer) {
        let mut space = self.allocator.lock();
        pointer.blocks().for_each(|block| space.free(block));
    }
}
