//! Backing regions before they are used, and discarding those that were retired.

use std::convert::Infallible;
use std::io;
use std::ops::Range;

use hazel_core::IoError;

use super::regions::Backing;
use super::{STEP_REGIONS, Space};
use crate::format::Address;
use crate::format::journal::Record;
use crate::media::is_out_of_space;
use crate::{Anchor, Disk, Fault, Store};

/// A file system holds up the file's other I/O while it punches a hole.
const DISCARD_REGIONS: usize = 16;

impl Space {
    /// Up to `most` adjacent regions that are not backed: the lowest that there are, or else new ones.
    fn next_to_back(&self, most: u64) -> Option<Range<u64>> {
        let regions = &self.regions;
        if let Some(first) = regions.unbacked().next() {
            let adjacent = (first..).zip(regions.unbacked()).take_while(|(wanted, found)| wanted == found);
            let (last, _) = adjacent.zip(0..most).last()?.0;
            return Some(regions.blocks_of(first).start..regions.blocks_of(last).end);
        }
        let short = regions.len().checked_sub(1).map(|last| regions.blocks_of(last));
        let start = short.filter(|it| it.end - it.start < regions.size).map_or(regions.end, |it| it.start);
        Some(start..self.capacity.min(start + most * regions.size)).filter(|blocks| blocks.end > regions.end)
    }

    /// Adjacent retired regions.
    fn next_to_discard(&mut self) -> Option<Range<usize>> {
        let first = self.retired.pop_first()?;
        let more = (first + 1..first + DISCARD_REGIONS).take_while(|index| self.retired.remove(index));
        Some(first..first + 1 + more.count())
    }
}

/// Reserves the space for more regions, and returns their blocks. `is_needed` lets a file outgrow its share.
pub(crate) async fn reserve_more<D: Disk, A>(
    store: &Store<D, A>,
    is_needed: bool,
) -> io::Result<Option<Range<u64>>> {
    let (disk, allocator) = (&store.media.disk, &store.allocator);
    let capacity = disk.capacity()?.min(Address::LIMIT);
    let step = {
        let mut space = allocator.lock();
        space.capacity = capacity;
        let allowed = if is_needed { u64::MAX } else { space.headroom().div_ceil(space.regions.size) };
        (space.regions.backed / space.regions.size / 4).clamp(1, STEP_REGIONS).min(allowed)
    };
    for most in [step, 1].into_iter().take(step.min(2) as usize) {
        let Some(blocks) = allocator.lock().next_to_back(most) else { break };
        let reserved = async {
            disk.grow(blocks.end).await?;
            disk.reserve(blocks.clone()).await
        };
        match reserved.await {
            Ok(()) => return Ok(Some(blocks)),
            // A file system keeps what it has managed to reserve, which is all that it had left.
            Err(error) if is_out_of_space(&error) => {
                let unused = blocks.start.max(allocator.lock().end())..blocks.end;
                if !unused.is_empty() {
                    disk.discard(unused).await;
                }
            }
            Err(error) => return Err(error),
        }
    }
    Ok(None)
}

/// Backs more regions, unless `is_enough` finds that another caller has. Returns whether it is worth looking again.
pub(crate) async fn grow<D: Disk, A: Anchor>(
    store: &Store<D, A>,
    is_needed: bool,
    is_enough: impl Fn(&Space) -> bool,
) -> Result<bool, IoError> {
    let allocator = &store.allocator;
    if !is_needed && allocator.lock().headroom() == 0 {
        return Ok(false);
    }
    let _alone = allocator.resizing.lock().await;
    store.media.health.check()?;
    if is_enough(&allocator.lock()) {
        return Ok(true);
    }
    while is_needed && discard_next(store).await {}
    let blocks = match reserve_more(store, is_needed).await {
        Ok(Some(blocks)) => blocks,
        refused => {
            allocator.lock().cannot_grow = true;
            return store.media.check_change(refused.map(drop)).await.map(|()| false);
        }
    };
    // Nothing that uses them can be journalled before this, so it needs no commit of its own.
    crate::changes::make(store, None, Record::Backed { blocks }, None).await?;
    Ok(true)
}

/// Returns whether there were any. The caller holds the lock for resizing.
async fn discard_next<D: Disk, A>(store: &Store<D, A>) -> bool {
    let allocator = &store.allocator;
    let Some(regions) = allocator.lock().next_to_discard() else { return false };
    let [first, last] =
        [regions.start, regions.end - 1].map(|index| allocator.lock().regions.blocks_of(index));
    store.media.disk.discard(first.start..last.end).await;
    regions.for_each(|index| allocator.lock().regions.set_backing(index, Backing::Unbacked));
    true
}

/// Backs regions before writes have to wait for them, and discards those that were retired.
pub(crate) async fn keep_resizing<D: Disk, A: Anchor>(store: &Store<D, A>) -> Result<Infallible, Fault> {
    let (allocator, health) = (&store.allocator, &store.media.health);
    loop {
        let has_work =
            || Some(allocator.lock()).filter(|it| it.wants_growth || !it.retired.is_empty()).map(drop);
        health.until(&allocator.chores, has_work).await?;
        if std::mem::take(&mut allocator.lock().wants_growth) {
            // Whoever then needs the space hears of the error.
            let _ = grow(store, false, |space| !space.is_cramped()).await;
        }
        let alone = allocator.resizing.lock().await;
        health.check()?;
        discard_next(store).await;
        drop(alone);
        // On a disk that never makes us wait, the thread's other tasks would otherwise starve.
        futures_lite::future::yield_now().await;
    }
}
