//! Checks the store's accounts of its blocks, and that it leaves alone what its anchor needs.

use std::collections::BTreeSet;
use std::io;
use std::ops::Range;

use futures_lite::future::block_on;
use hazel_buf::{Buf, SharedBuf};
use hazel_core::SECTOR_SIZE;
use hazel_store::{Disk, Holdings, Metadata};

use super::SimDisk;
use crate::totals::Event;

/// What the disk would hold after a power cut that kept nothing of its cache. An audit only reads.
struct Durable(SimDisk);

impl Disk for Durable {
    fn blocks(&self) -> io::Result<u64> {
        self.0.blocks()
    }

    fn capacity(&self) -> io::Result<u64> {
        self.0.capacity()
    }

    fn is_device(&self) -> bool {
        self.0.is_device
    }

    fn has_metadata(&self) -> bool {
        self.0.has_metadata
    }

    async fn read(
        &self,
        first: u64,
        mut buf: Buf,
        part: Range<usize>,
        metadata: &mut [Metadata],
    ) -> (io::Result<()>, Buf) {
        let (platter, mut metadata) = (self.0.platter.borrow(), metadata.iter_mut());
        for (at, data) in (first..).zip(buf[part].chunks_mut(SECTOR_SIZE)) {
            platter
                .blocks
                .get(&at)
                .map(|block| block.durable.bytes.clone())
                .unwrap_or_default()
                .copy_to(data, metadata.next());
        }
        (Ok(()), buf)
    }

    async fn write(&self, _: u64, _: &[SharedBuf], _: &[Metadata]) -> io::Result<()> {
        Err(io::ErrorKind::ReadOnlyFilesystem.into())
    }

    async fn flush(&self) -> io::Result<()> {
        Ok(())
    }

    async fn grow(&self, _: u64) -> io::Result<()> {
        Err(io::ErrorKind::ReadOnlyFilesystem.into())
    }

    async fn reserve(&self, _: Range<u64>) -> io::Result<()> {
        Err(io::ErrorKind::ReadOnlyFilesystem.into())
    }

    async fn zero(&self, _: Range<u64>) -> io::Result<()> {
        Err(io::ErrorKind::ReadOnlyFilesystem.into())
    }

    async fn discard(&self, _: Range<u64>) {}
}

impl SimDisk {
    /// Takes note of a new anchor. Only some are audited, since that reads all metadata.
    pub(crate) fn audit(&self, anchor: &[u8]) {
        self.anchored.take();
        if self.keeps_history || !self.sim.random.one_in(4) {
            return;
        }
        self.sim.count(Event::Audit);
        match self.needed_by(anchor) {
            Ok(needed) => drop(self.anchored.replace(needed)),
            Err(finding) => self.sim.fail(format!("a failed audit: {finding}")),
        }
    }

    /// Checks that a disk whose volumes and snapshots are all deleted holds nothing but its empty table.
    pub(crate) fn check_empty(&self, anchor: &[u8]) -> Result<(), String> {
        let Holdings { named, listed, may_leak, .. } =
            block_on(Holdings::of(Durable(self.clone()), anchor)).map_err(|error| error.to_string())?;
        self.sim.count(Event::AllDeleted);
        // An adversary can hide blocks until a scrub.
        match named.len() <= 2 && (listed.len() == named.len() || may_leak && self.keeps_history) {
            true => Ok(()),
            false => Err(format!("all is deleted, yet it names {named:?} and lists {listed:?}")),
        }
    }

    /// The blocks that must not change while `anchor` stands.
    fn needed_by(&self, anchor: &[u8]) -> Result<BTreeSet<u64>, String> {
        let Holdings { named, listed, unlisted, in_place, may_leak } =
            block_on(Holdings::of(Durable(self.clone()), anchor)).map_err(|error| error.to_string())?;
        let (mut needed, listed) = (BTreeSet::new(), BTreeSet::from_iter(listed));
        if let Some(block) = named.into_iter().find(|&block| !needed.insert(block)) {
            return Err(format!("block {block} has two owners"));
        }
        if let Some(block) = needed.difference(&listed).next() {
            return Err(format!("block {block} is in use, and free"));
        }
        if let Some(block) = listed.difference(&needed).next().filter(|_| !may_leak) {
            return Err(format!("block {block} has leaked"));
        }
        needed.extend(unlisted);
        in_place.iter().for_each(|block| _ = needed.remove(block));
        Ok(needed)
    }
}
