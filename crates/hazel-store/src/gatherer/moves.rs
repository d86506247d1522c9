//! Moving sectors to other blocks.
//!
//! The store has no key, and a misread that it copied would replace the only good block. So it moves only sectors whose
//! checksums fit. It journals a move like a write, and a recovery keeps the old block unless the new one is there.

use std::sync::Arc;

use hazel_core::{Access, Layout, MAX_TRANSFER, RangeGuard, Seal};

use crate::format::geometry::{Piece, SetKey};
use crate::format::set_sector::{Entry, checksum};
use crate::format::stamp;
use crate::history::sharing;
use crate::media::{Addresses, bytes, stretches};
use crate::space::Class;
use crate::volume::VolumeState;
use crate::write::{self, Batch, LARGE_SECTORS};
use crate::{Anchor, Disk, Store};

/// Why a set is not in order afterwards.
pub(super) enum Stop {
    /// There are not enough adjacent free blocks.
    NoRun,
    /// Some of it cannot be moved, such as a sector that is damaged.
    Failed,
}

/// Writes a set again in order.
pub(super) async fn gather<D: Disk, A: Anchor>(store: &Store<D, A>, set: SetKey) -> Result<(), Stop> {
    let (volume, is_inline) =
        (tracked_volume(store, set).ok_or(Stop::Failed)?, set.page.layout == Layout::Inline);
    if is_shared(store, &volume, set).await {
        return Err(Stop::Failed);
    }
    if is_inline {
        store.runs.close(store, |open| open == set);
        write::open_run(store, &volume, set).await.then_some(()).ok_or(Stop::NoRun)?;
    }
    let gathering = async {
        let mut left_behind = 0;
        for piece in pieces(set) {
            let locked = Locked::new(store, &volume, piece).await.ok_or(Stop::Failed)?;
            left_behind +=
                if is_inline { locked.move_into_run().await? } else { locked.move_side_by_side().await? };
        }
        if left_behind == 0 { Ok(()) } else { Err(Stop::Failed) }
    };
    let outcome = gathering.await;
    store.runs.close(store, |open| open == set);
    outcome
}

/// Moves a set's scattered sectors out of the regions that are kept for runs, and returns how many there were.
pub(super) async fn evacuate<D: Disk, A: Anchor>(store: &Store<D, A>, set: SetKey) -> u64 {
    let Some(volume) = tracked_volume(store, set) else { return 0 };
    // Most sets of a large disk have nothing there, and need no lock.
    let (seen, mut moved) = (strays(store, &store.map.entries(&store.media, &set.whole()).await), 0);
    if seen.iter().all(|&block| block == 0) || is_shared(store, &volume, set).await {
        return 0;
    }
    for piece in pieces(set).filter(|piece| seen[piece.within.clone()].iter().any(|&block| block != 0)) {
        let Some(locked) = Locked::new(store, &volume, piece).await else { break };
        store.runs.before_change(store, volume.number, &locked.piece.sectors());
        let (now, before) = (blocks_of(&locked.entries), &seen[locked.piece.within.clone()]);
        let unchanged: Vec<_> =
            now.iter().zip(before).map(|(&now, &before)| if now == before { now } else { 0 }).collect();
        for batch in locked.read(&unchanged).await.unwrap_or_default() {
            moved += batch.sectors();
            batch.try_commit(store, Class::Small).await;
        }
    }
    moved
}

fn tracked_volume<D, A>(store: &Store<D, A>, set: SetKey) -> Option<Arc<VolumeState>> {
    store.table.numbered(set.page.volume).filter(|volume| volume.is_tracked && volume.frozen().is_none())
}

/// Moving what a snapshot has too would only copy it.
async fn is_shared<D: Disk, A>(store: &Store<D, A>, volume: &VolumeState, set: SetKey) -> bool {
    sharing::is_possible(store, volume)
        && sharing::shares_data(
            store,
            volume,
            &set.whole(),
            &store.map.entries(&store.media, &set.whole()).await,
        )
        .await
}

fn pieces(set: SetKey) -> impl Iterator<Item = Piece> {
    set.whole()
        .within
        .step_by(MAX_TRANSFER)
        .map(move |first| Piece { set, within: first..first + MAX_TRANSFER })
}

fn blocks_of(entries: &[Entry]) -> Vec<u64> {
    entries.iter().map(|entry| entry.data_block().unwrap_or(0)).collect()
}

/// The blocks of those of a set's entries that are scattered and lie in a region for runs. The others' are zero.
fn strays<D, A>(store: &Store<D, A>, entries: &[Entry]) -> Vec<u64> {
    let (mut strays, space) = (vec![0; entries.len()], store.allocator.lock());
    for (index, block) in
        scattered(&blocks_of(entries)).into_iter().filter(|&(_, block)| space.is_kept_for_runs(block))
    {
        strays[index] = block;
    }
    strays
}

/// The written sectors that are in short stretches, each with its index. Moving the others would scatter them.
///
/// A stretch goes on past unwritten sectors, whether or not blocks were left for them. Otherwise a compaction would undo
/// the gathering of a set with holes, and an idle disk would be rewritten for ever.
fn scattered(blocks: &Addresses) -> Vec<(usize, u64)> {
    let written: Vec<_> = blocks.iter().copied().enumerate().filter(|&(_, block)| block != 0).collect();
    let stretches = written.chunk_by(|&(index, block), &(next_index, next_block)| {
        [1, (next_index - index) as u64].contains(&next_block.wrapping_sub(block))
    });
    stretches.filter(|stretch| stretch.len() < LARGE_SECTORS).flatten().copied().collect()
}

/// A piece that nothing else reads or changes.
struct Locked<'a, D, A> {
    store: &'a Store<D, A>,
    volume: &'a Arc<VolumeState>,
    piece: Piece,
    entries: Vec<Entry>,
    _lock: RangeGuard<'a>,
}

impl<'a, D: Disk, A: Anchor> Locked<'a, D, A> {
    async fn new(store: &'a Store<D, A>, volume: &'a Arc<VolumeState>, piece: Piece) -> Option<Self> {
        let lock = store.map.lock(piece.set.page, piece.sectors(), Access::Exclusive).await;
        store.media.health.check().ok().and(volume.check_open().ok())?;
        let entries = store.map.entries(&store.media, &piece).await;
        Some(Self { store, volume, piece, entries, _lock: lock })
    }

    /// Returns how many sectors were not sound, and so stay where they are.
    async fn move_into_run(&self) -> Result<u64, Stop> {
        let store = self.store;
        store
            .runs
            .is_open(self.volume.number, self.piece.sectors().start)
            .then_some(())
            .ok_or(Stop::Failed)?;
        let batches = self.read(&blocks_of(&self.entries)).await.ok_or(Stop::Failed)?;
        let left_behind = self.left_out_of(&batches);
        for batch in batches {
            batch.commit_in_run(store).await.ok().and_then(Result::ok).ok_or(Stop::Failed)?;
        }
        Ok(left_behind)
    }

    /// Returns the same.
    async fn move_side_by_side(&self) -> Result<u64, Stop> {
        let (store, blocks) = (self.store, blocks_of(&self.entries));
        if stretches(&blocks).count() == blocks.split(|&block| block == 0).filter(|it| !it.is_empty()).count()
        {
            return Ok(0);
        }
        let batches = self.read(&blocks).await.ok_or(Stop::Failed)?;
        let left_behind = self.left_out_of(&batches);
        for batch in batches {
            let run = write::take_run(store, batch.sectors(), batch.blocks() - batch.sectors()).await;
            batch.commit(store, run.ok_or(Stop::NoRun)?.0, None).await.map_err(|_| Stop::Failed)?;
        }
        Ok(left_behind)
    }

    fn left_out_of(&self, batches: &[Batch]) -> u64 {
        let written = self.entries.iter().filter_map(Entry::data_block).count();
        written as u64 - batches.iter().map(Batch::sectors).sum::<u64>()
    }

    /// Reads the sectors that have a place in `blocks`, and returns a move for each series of sound ones.
    async fn read(&self, blocks: &Addresses) -> Option<Vec<Batch>> {
        let media = &self.store.media;
        let (data, metadata) = media.try_read_data(blocks).await?;
        // A sector from before there were checksums has to read the same twice.
        let needs_second =
            self.entries.iter().zip(blocks).any(|(entry, &block)| block != 0 && entry.checksum().is_none());
        let second = if needs_second { Some(media.try_read_data(blocks).await?) } else { None };
        let sound_seal = |(index, entry): (usize, &Entry)| {
            let (sector, own) = (bytes(index..index + 1), metadata.get(index));
            let seal = own.map_or(entry.seal, stamp::own_seal);
            let fits = || match (entry.checksum(), &second) {
                (Some(stored), _) => {
                    own.map_or(stored, stamp::own_checksum) == checksum(&seal, &data[sector])
                }
                (None, Some((again, its_metadata))) => {
                    again[sector.clone()] == data[sector] && its_metadata.get(index) == own
                }
                (None, None) => false,
            };
            (blocks[index] != 0 && seal.untagged() == entry.seal.untagged() && fits()).then_some(seal)
        };
        let seals: Vec<Option<Seal>> = self.entries.iter().enumerate().map(sound_seal).collect();
        let (data, mut done) = (data.freeze(), 0);
        let batch = |part: &[Option<Seal>]| {
            let start = done;
            done += part.len();
            let seals = part.iter().copied().collect::<Option<Vec<_>>>()?;
            let piece = self.piece.part(start, seals.len());
            let mut batch = Batch::of(self.volume, &piece, &data.slice(bytes(start..done)), &seals);
            batch.is_move = true;
            Some(batch)
        };
        Some(seals.chunk_by(|one, other| one.is_some() == other.is_some()).filter_map(batch).collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_gathered_set_with_holes_is_not_scattered() {
        let with_holes = |block_of: fn(u64) -> u64| -> Vec<_> {
            (0..224).map(|index| if index % 5 < 3 { block_of(index) } else { 0 }).collect()
        };
        assert_eq!(scattered(&with_holes(|index| 1000 + index)), []);
        assert_eq!(scattered(&with_holes(|index| 1000 + index / 5 * 3 + index % 5)), []);
        assert_eq!(scattered(&with_holes(|index| 1000 + 7 * index)).len(), 135);
    }
}
