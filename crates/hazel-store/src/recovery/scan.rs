//! Reads the journal on the disk.

use hazel_buf::Buf;
use hazel_core::SECTOR_SIZE;

use crate::Disk;
use crate::format::MacKey;
use crate::format::journal::{AuthenticBlock, Point};
use crate::media::{Media, read_blocks, read_checked};

const READ_AHEAD: usize = 64;

/// Follows its chain.
pub(crate) struct Scan<'a, D> {
    media: &'a Media<D>,
    key: &'a MacKey,
    /// Consecutive blocks that count in place of the disk's.
    kept: &'a [AuthenticBlock],
    /// The point after the last block returned.
    pub(crate) at: Point,
    ahead: Buf,
    taken: usize,
}

impl<'a, D: Disk> Scan<'a, D> {
    pub(crate) fn new(media: &'a Media<D>, from: Point, kept: &'a [AuthenticBlock]) -> Self {
        Self { media, key: &media.keys.journal, kept, at: from, ahead: Buf::default(), taken: 0 }
    }

    /// One of a journal whose blocks are under another key.
    pub(crate) fn under(self, key: &'a MacKey) -> Self {
        Self { key, ..self }
    }

    /// The block that continues the chain, if there is one.
    pub(crate) async fn next(&mut self) -> std::io::Result<Option<AuthenticBlock>> {
        let kept = self.kept.binary_search_by_key(&self.at.position, |block| block.before.position).ok();
        let block = match kept.map(|index| &self.kept[index]).filter(|block| block.before == self.at) {
            Some(block) => Some(block.clone()),
            None => self.read().await?,
        };
        self.taken += usize::from(block.is_some());
        self.at = block.as_ref().map_or(self.at, |block| block.after);
        Ok(block)
    }

    async fn read(&mut self) -> std::io::Result<Option<AuthenticBlock>> {
        let (disk, run) = (&self.media.disk, self.media.geometry.journal_run(self.at.position));
        if self.taken * SECTOR_SIZE >= self.ahead.len() {
            // An error here may concern only a later block, so it just means reading them one by one.
            self.ahead =
                read_blocks(disk, run.start, run.clone().take(READ_AHEAD).count()).await.unwrap_or_default();
            self.taken = 0;
        }
        let check =
            |bytes: &_| AuthenticBlock::check(self.key, bytes).filter(|block| block.before == self.at);
        match self.ahead.as_chunks().0.get(self.taken).and_then(check) {
            Some(block) => Ok(Some(block)),
            None => read_checked(disk, run.start, check).await,
        }
    }
}

/// Visits each of these blocks that can be read.
pub(crate) async fn for_each_readable(
    disk: &impl Disk,
    blocks: std::ops::Range<u64>,
    mut visit: impl FnMut(u64, &crate::format::Block),
) {
    for start in blocks.clone().step_by(READ_AHEAD) {
        let run = (start..blocks.end).take(READ_AHEAD);
        let ahead = read_blocks(disk, start, run.clone().count()).await.unwrap_or_default();
        for (index, at) in run.enumerate() {
            match ahead.as_chunks().0.get(index) {
                Some(bytes) => visit(at, bytes),
                None => read_checked(disk, at, |bytes| Some(*bytes))
                    .await
                    .iter()
                    .flatten()
                    .for_each(|it| visit(at, it)),
            }
        }
        // On a disk that never makes us wait, the thread's other tasks would otherwise starve.
        futures_lite::future::yield_now().await;
    }
}

/// Visits every journal block that is authentic under `key`, chained or not.
pub(crate) async fn for_each_block(
    media: &Media<impl Disk>,
    key: &MacKey,
    mut visit: impl FnMut(AuthenticBlock),
) {
    let geometry = media.geometry;
    for_each_readable(&media.disk, geometry.journal_run(0), |at, bytes| {
        let is_in_place = |block: &AuthenticBlock| geometry.journal_run(block.before.position).start == at;
        AuthenticBlock::check(key, bytes).filter(is_in_place).into_iter().for_each(&mut visit);
    })
    .await;
}

/// The journal's authentic blocks, for a salvage, which has no chain to go by.
#[derive(Default)]
pub(crate) struct Strays {
    /// The epoch of each, by its position.
    epochs: std::collections::BTreeMap<u64, u64>,
}

impl Strays {
    pub(crate) async fn find(media: &Media<impl Disk>, key: &MacKey) -> Self {
        let mut strays = Self::default();
        for_each_block(media, key, |block| _ = strays.epochs.insert(block.before.position, block.epoch))
            .await;
        strays
    }

    pub(crate) fn newest_epoch(&self) -> u64 {
        self.epochs.values().copied().max().unwrap_or(0)
    }

    /// The position after the last.
    pub(crate) fn end(&self) -> u64 {
        self.epochs.last_key_value().map_or(0, |(position, _)| position + 1)
    }

    /// Whether they show that the disk has been used since an anchor of this `epoch`, whose replay starts at `start`.
    /// Blocks that merely continue its journal do not count, since a recovery replays them all.
    pub(crate) fn are_ahead_of(&self, media: &Media<impl Disk>, epoch: u64, start: u64) -> bool {
        self.newest_epoch() > epoch || self.end() > start.saturating_add(media.geometry.journal_blocks())
    }

    /// The positions to replay after a checkpoint of `epoch`. A block from before the last restart, past where that
    /// restart found the end, never took effect.
    pub(crate) fn positions(&self, mut epoch: u64, start: u64) -> Vec<u64> {
        let has_taken_effect = |&(_, &written_in): &(&u64, &u64)| {
            epoch = epoch.max(written_in);
            written_in == epoch
        };
        self.epochs
            .iter()
            .filter(has_taken_effect)
            .map(|(position, _)| *position)
            .filter(|&it| it >= start)
            .collect()
    }
}

/// Reads one of those again.
pub(crate) async fn read_stray(
    media: &Media<impl Disk>,
    key: &MacKey,
    position: u64,
) -> std::io::Result<Option<AuthenticBlock>> {
    let (disk, at) = (&media.disk, media.geometry.journal_run(position).start);
    let check =
        |bytes: &_| AuthenticBlock::check(key, bytes).filter(|block| block.before.position == position);
    crate::media::or_give_up(disk, async || read_checked(disk, at, check).await).await
}
