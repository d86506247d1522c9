//! Follows the journal's chain on the disk.

use hazel_buf::Buf;
use hazel_core::SECTOR_SIZE;

use crate::Disk;
use crate::format::Keys;
use crate::format::geometry::Geometry;
use crate::format::journal::{AuthenticBlock, Point};
use crate::media::{read_blocks, read_checked};

const READ_AHEAD: usize = 64;

pub(crate) struct Scan<'a, D> {
    disk: &'a D,
    keys: &'a Keys,
    geometry: Geometry,
    /// The point after the last block returned.
    pub(crate) at: Point,
    ahead: Buf,
    taken: usize,
}

impl<'a, D: Disk> Scan<'a, D> {
    pub(crate) fn new(disk: &'a D, keys: &'a Keys, geometry: Geometry, from: Point) -> Self {
        Self { disk, keys, geometry, at: from, ahead: Buf::default(), taken: 0 }
    }

    /// The block that continues the chain, if the disk has it.
    pub(crate) async fn next(&mut self) -> std::io::Result<Option<AuthenticBlock>> {
        let run = self.geometry.journal_run(self.at.position);
        if self.taken * SECTOR_SIZE >= self.ahead.len() {
            let count = run.clone().take(READ_AHEAD).count();
            // An error here may concern only a later block, so it just means reading them one by one.
            self.ahead = read_blocks(self.disk, run.start, count).await.unwrap_or_default();
            self.taken = 0;
        }
        let authentic = |bytes: &_| AuthenticBlock::check(self.keys, self.geometry.layout, bytes);
        let check = |bytes: &_| authentic(bytes).filter(|block| block.before == self.at);
        let block = match self.ahead.as_chunks().0.get(self.taken).and_then(check) {
            Some(block) => Some(block),
            None => read_checked(self.disk, run.start, check).await?,
        };
        self.taken += 1;
        self.at = block.as_ref().map_or(self.at, |block| block.after);
        Ok(block)
    }
}

/// Visits every authentic block in the ring, chained or not, of a journal that has had `written` blocks.
pub(crate) async fn for_each_block(
    disk: &impl Disk,
    keys: &Keys,
    geometry: Geometry,
    written: u64,
    mut visit: impl FnMut(AuthenticBlock),
) {
    let ring = geometry.journal_run(0);
    let ring = ring.start..ring.end.min(ring.start.saturating_add(written));
    for start in ring.clone().step_by(READ_AHEAD) {
        let run = (start..ring.end).take(READ_AHEAD);
        let ahead = read_blocks(disk, start, run.clone().count()).await.unwrap_or_default();
        for (index, at) in run.enumerate() {
            let check = |bytes: &_| {
                AuthenticBlock::check(keys, geometry.layout, bytes)
                    .filter(|block| geometry.journal_run(block.before.position).start == at)
            };
            let block = match ahead.as_chunks().0.get(index) {
                Some(bytes) => check(bytes),
                None => read_checked(disk, at, check).await.unwrap_or(None),
            };
            block.into_iter().for_each(&mut visit);
        }
        // On a disk that never makes us wait, the thread's other tasks would otherwise starve.
        futures_lite::future::yield_now().await;
    }
}
