//! The write path: data goes to free blocks, and then a record makes it current. Nothing is read, nothing is
//! overwritten, and nothing waits for a flush.

pub(crate) mod admission;
mod groups;
mod open_runs;
mod runs;

use std::ops::Range;
use std::sync::Arc;

pub(crate) use groups::Groups;
use hazel_buf::SharedBuf;
use hazel_core::{Access, IoError, Layout, MAX_TRANSFER, SECTOR_SIZE, Seal};

pub(crate) use self::open_runs::Runs;
use crate::format::geometry::{Piece, SetKey, set_sectors};
use crate::format::journal::Record;
use crate::format::leaf_page::Run;
use crate::format::set_sector::Entry;
use crate::format::{Address, stamp};
use crate::history::sharing;
use crate::label::LABEL;
use crate::media::{bytes, finish_all};
use crate::space::{Class, Demand, Promise, growth};
use crate::volume::VolumeState;
use crate::{Anchor, Disk, Metadata, Store, changes};

/// A write of this many sectors goes out alone, into a region for large ones.
pub(crate) const LARGE_SECTORS: usize = 16;

/// Writes that go out together. Their sectors are locked.
#[derive(Default)]
pub(crate) struct Batch {
    writes: Vec<Write>,
    /// Those of all the writes, in order.
    entries: Vec<Entry>,
    /// The most blocks that their checkpoint may need.
    metadata_blocks: u64,
    /// Whether they only move what their sectors hold.
    pub(crate) is_move: bool,
}

struct Write {
    volume: Arc<VolumeState>,
    piece: Piece,
    data: SharedBuf,
    /// Which of the batch's entries are its own.
    entries: Range<usize>,
}

impl Batch {
    fn with_capacity(writes: usize) -> Self {
        Self { writes: Vec::with_capacity(writes), entries: Vec::with_capacity(writes), ..Self::default() }
    }

    pub(crate) fn of(volume: &Arc<VolumeState>, piece: &Piece, data: &SharedBuf, seals: &[Seal]) -> Self {
        let mut batch = Self::default();
        batch.push(volume, piece, data, seals);
        batch
    }

    fn push(&mut self, volume: &Arc<VolumeState>, piece: &Piece, data: &SharedBuf, seals: &[Seal]) {
        let start = self.entries.len();
        self.entries.extend(
            seals.iter().zip(data.chunks(SECTOR_SIZE)).map(|(seal, sector)| Entry::of(*seal, sector)),
        );
        self.metadata_blocks += 1 + changes::page_blocks(piece.set.page.layout, volume);
        let entries = start..self.entries.len();
        self.writes.push(Write { volume: volume.clone(), piece: piece.clone(), data: data.clone(), entries });
    }

    pub(crate) fn sectors(&self) -> u64 {
        self.entries.len() as u64
    }

    /// All that it may need.
    pub(crate) fn blocks(&self) -> u64 {
        self.sectors() + self.metadata_blocks
    }

    /// The data of the sectors that have these places in it.
    fn parts(&self, sectors: Range<usize>) -> Vec<SharedBuf> {
        let later = &self.writes[self.writes.partition_point(|write| write.entries.end <= sectors.start)..];
        let part = |Write { data, entries, .. }: &Write| {
            let (start, end) = (sectors.start.max(entries.start), sectors.end.min(entries.end));
            data.slice(bytes(start - entries.start..end - entries.start))
        };
        later.iter().take_while(|write| write.entries.start < sectors.end).map(part).collect()
    }

    fn metadata<D, A>(&self, store: &Store<D, A>, run: Option<Run>) -> Vec<Metadata> {
        let sectors = self.writes.iter().flat_map(|write| write.piece.sectors());
        let encode = |(entry, sector): (&Entry, u64)| {
            let stamp = run.map(|run| stamp::stamp(&store.media.keys, run, sector, &entry.seal));
            stamp::encode(entry.seal, entry.checksum().unwrap_or(0), stamp.unwrap_or_default())
        };
        self.entries.iter().zip(sectors).map(encode).collect()
    }

    /// Writes it to the blocks that `promise` holds, and makes it current. If that fails, nothing has changed.
    pub(crate) async fn commit<D: Disk, A>(
        mut self,
        store: &Store<D, A>,
        promise: Promise<'_>,
        run: Option<Run>,
    ) -> Result<(), IoError> {
        let Store { media, journal, .. } = store;
        let admission = journal.admit(&media.health, false).await?;
        for (entry, block) in self.entries.iter_mut().zip(promise.blocks().iter().cloned().flatten()) {
            entry.address = Address::new(block);
        }
        let metadata = if media.layout() == Layout::Inline { self.metadata(store, run) } else { Vec::new() };
        let mut done = 0;
        let write = |blocks: &Range<u64>| {
            let (first, start) = (blocks.start, done);
            done += blocks.clone().count();
            let (parts, metadata) = (self.parts(start..done), metadata.get(start..done).unwrap_or_default());
            async move { media.disk.write(first, &parts, metadata).await }
        };
        let mut writes = promise.blocks().iter().map(write);
        let written = match promise.blocks().len() {
            1 => writes.next().expect("there is one").await,
            _ => Box::pin(finish_all(writes, 2 * MAX_TRANSFER)).await,
        };
        media.check_change(written).await?;

        let record = |write: &'_ Write| Record::Write {
            volume: write.volume.number,
            first: write.piece.sectors().start,
            entries: &self.entries[write.entries.clone()],
            is_move: self.is_move,
        };
        let records = self.writes.iter().map(|write| (Some(&*write.volume), record(write)));
        let ticket = changes::log(store, admission, Some(promise), records);
        // Large writes join no group. Those that end together add their records first, and then share one commit.
        if self.writes.len() == 1 && self.entries.len() >= LARGE_SECTORS {
            futures_lite::future::yield_now().await;
        }
        Ok(journal.commit(media, ticket).await?)
    }

    /// Writes it wherever there is room, unless that is short.
    pub(crate) async fn try_commit<D: Disk, A: Anchor>(self, store: &Store<D, A>, class: Class) -> bool {
        let Some(mut promise) = admission::try_promise(store, self.blocks(), Demand::MayGrow).await else {
            return false;
        };
        promise.take(class, self.sectors());
        self.commit(store, promise, None).await.is_ok()
    }

    /// Writes its only piece into its set's run. It comes back if there is none, or no room.
    pub(crate) async fn commit_in_run<D: Disk, A: Anchor>(
        self,
        store: &Store<D, A>,
    ) -> Result<Result<(), IoError>, Self> {
        let piece = self.writes[0].piece.clone();
        let Some((run, blocks)) = store.runs.offer(store, &piece) else { return Err(self) };
        let Some(mut promise) = admission::try_promise(store, self.metadata_blocks, Demand::MayGrow).await
        else {
            store.runs.finish(store, run, piece.within.len(), false);
            store.allocator.lock().give_back(blocks);
            return Err(self);
        };
        promise.adopt(blocks);
        let outcome = self.commit(store, promise, Some(run)).await;
        store.runs.finish(store, run, piece.within.len(), outcome.is_ok());
        Ok(outcome)
    }
}

/// Takes `count` adjacent blocks under a promise of that many and `more`, if that is possible with no checkpoint.
pub(crate) async fn take_run<D: Disk, A: Anchor>(
    store: &Store<D, A>,
    count: u64,
    more: u64,
) -> Option<(Promise<'_>, u64)> {
    let mut promise = admission::try_promise(store, count + more, Demand::MayGrow).await?;
    if let Some(start) = promise.take_run(count) {
        return Some((promise, start));
    }
    growth::grow(store, false, |_| false).await.ok().filter(|has_grown| *has_grown)?;
    promise.take_run(count).map(|start| (promise, start))
}

/// Gives a set a run, and returns whether there was room for one.
pub(crate) async fn open_run<D: Disk, A: Anchor>(
    store: &Store<D, A>,
    volume: &Arc<VolumeState>,
    set: SetKey,
) -> bool {
    let Some((promise, start)) = take_run(store, set_sectors(Layout::Inline), 0).await else { return false };
    store.runs.open(store, volume, set, start);
    promise.detach();
    true
}

/// Writes a piece, whose sectors the caller has locked. `is_large` is of the request that it is a part of.
pub(crate) async fn write<D: Disk, A: Anchor>(
    store: &Store<D, A>,
    volume: &Arc<VolumeState>,
    piece: &Piece,
    data: &SharedBuf,
    seals: &[Seal],
    is_large: bool,
) -> Result<(), IoError> {
    let alone = || Batch::of(volume, piece, data, seals);
    // Each rare way is boxed, or every write would carry room for it.
    if piece.set.page.layout == Layout::Inline && volume.is_tracked {
        let (number, first) = (volume.number, piece.sectors().start);
        let starts_stream = || is_large || first > 0 && store.runs.is_open(number, first - 1);
        if piece.within.start == 0 && starts_stream() {
            let _opening = store.runs.lock(piece.set, Access::Exclusive).await;
            store.runs.before_change(store, number, &piece.sectors());
            Box::pin(open_run(store, volume, piece.set)).await;
        } else {
            drop(store.runs.lock(piece.set, Access::Shared).await);
        }
        if store.runs.is_open(number, first)
            && let Ok(Ok(())) = Box::pin(alone().commit_in_run(store)).await
        {
            return Ok(());
        }
    }
    let is_written = match is_large {
        true => Box::pin(alone().try_commit(store, Class::Large)).await,
        false => {
            let lead = async |batch: Batch| batch.try_commit(store, Class::Small).await;
            store.groups.join(&store.media.disk, |batch| batch.push(volume, piece, data, seals), lead).await
        }
    };
    if is_written { Ok(()) } else { Box::pin(write_carefully(store, alone())).await }
}

/// The second try of a write that found little room, or whose group has failed. It goes alone, and looks whether it is
/// an overwrite that frees what it replaces, which may use the reserve.
async fn write_carefully<D: Disk, A: Anchor>(store: &Store<D, A>, batch: Batch) -> Result<(), IoError> {
    let Write { volume, piece, .. } = &batch.writes[0];
    let entries = store.map.entries(&store.media, piece).await;
    let is_overwrite = entries.iter().all(|entry| entry.address != Address::NONE)
        && !sharing::shares_data(store, volume, piece, &entries).await;
    let demand = if is_overwrite || volume.id == LABEL.id {
        Demand::Neutral
    } else {
        volume.demand(piece.sectors().end)
    };
    let mut promise = admission::promise(store, batch.blocks(), demand).await?;
    promise
        .take(if piece.within.len() < LARGE_SECTORS { Class::Small } else { Class::Large }, batch.sectors());
    batch.commit(store, promise, None).await
}
