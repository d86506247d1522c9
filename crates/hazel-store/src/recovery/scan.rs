//! Follows the journal's chain on the disk.

use hazel_buf::Buf;
use hazel_core::SECTOR_SIZE;

use crate::Disk;
use crate::format::Keys;
use crate::format::geometry::Geometry;
use crate::format::journal::{AuthenticBlock, Point};
use crate::media::{read_blocks, read_checked};

const READ_AHEAD: usize = 64;

pub(super) struct Scan<'a, D> {
    disk: &'a D,
    keys: &'a Keys,
    geometry: Geometry,
    /// The point after the last block returned.
    pub(super) at: Point,
    ahead: Buf,
    taken: usize,
}

impl<'a, D: Disk> Scan<'a, D> {
    pub(super) fn new(disk: &'a D, keys: &'a Keys, geometry: Geometry, from: Point) -> Self {
        Self { disk, keys, geometry, at: from, ahead: Buf::default(), taken: 0 }
    }

    /// The block that continues the chain, if the disk has it.
    pub(super) async fn next(&mut self) -> std::io::Result<Option<AuthenticBlock>> {
        let run = self.geometry.journal_run(self.at.position);
        if self.taken * SECTOR_SIZE >= self.ahead.len() {
            let count = run.clone().take(READ_AHEAD).count();
            // An error here may concern only a later block, so it just means reading them one by one.
            self.ahead = read_blocks(self.disk, run.start, count).await.unwrap_or_default();
            self.taken = 0;
        }
        let check =
            |bytes: &_| AuthenticBlock::check(self.keys, bytes).filter(|block| block.before == self.at);
        let block = match self.ahead.as_chunks().0.get(self.taken).and_then(check) {
            Some(block) => Some(block),
            None => read_checked(self.disk, run.start, check).await?,
        };
        self.taken += 1;
        self.at = block.as_ref().map_or(self.at, |block| block.after);
        Ok(block)
    }
}
