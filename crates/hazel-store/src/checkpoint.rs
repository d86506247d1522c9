//! Checkpoints: folding the pending lists into set sectors, and anchoring the new root.
//!
//! A checkpoint runs beside the traffic. It holds every record before its starting point, and whichever later
//! ones it happens to meet. That is sound because it anchors those later records too, and replaying a record
//! that a checkpoint already holds changes nothing. It writes only slots that the last checkpoint does not use.

use std::cell::{Cell, RefCell};
use std::io;
use std::sync::atomic::Ordering;

use futures_util::{StreamExt, stream};
use hazel_buf::Buf;
use hazel_core::{Layout, Seal, SetSector};
use tokio::sync::MutexGuard;
use zerocopy::IntoBytes;

use crate::format::directory::{self, Directory, PageEntry};
use crate::format::geometry::{Extent, Geometry, PageKey, SetKey, Slot};
use crate::format::journal::Point;
use crate::format::leaf_page::Place;
use crate::format::{Keys, Mac};
use crate::journal::Journal;
use crate::media::write_mirrored;
use crate::memory::{Base, Folded, Page, Pending, StoredSet, floors};
use crate::{Anchor, Disk, Fault, Store};

const PAGES_AT_ONCE: usize = 8;
const SETS_AT_ONCE: usize = 8;

/// A checkpoint that is written, but not flushed or anchored.
pub(crate) struct Written {
    pub(crate) root: Mac,
    pub(crate) slot: Slot,
    /// Extents that are free once it is anchored.
    pub(crate) released: Vec<Extent>,
}

/// A checkpoint that was abandoned has used up the spare slots, so another would overwrite the anchored ones.
struct StopOnDrop<'a>(&'a Journal);

impl Drop for StopOnDrop<'_> {
    fn drop(&mut self) {
        self.0.stop(Fault::Abandoned);
    }
}

impl<D: Disk, A: Anchor> Store<D, A> {
    /// With `repair`, the directory is written even if nothing changed.
    pub(crate) async fn checkpoint(&self, repair: bool) -> Result<(), Fault> {
        self.checkpoint_while(&self.checkpointing.lock().await, repair).await
    }

    pub(crate) async fn checkpoint_while(
        &self,
        _alone: &MutexGuard<'_, ()>,
        repair: bool,
    ) -> Result<(), Fault> {
        let unfinished = StopOnDrop(&self.journal);
        self.reclaimable.store(false, Ordering::SeqCst);
        let replay_from = self.journal.settle().await?;
        let Written { root, slot, released } = self.write_checkpoint(replay_from, repair).await?;
        let mut rounds = self.rounds.lock().await;
        let checkpoint = rounds.anchored.checkpoint.next(root, slot, replay_from);
        self.run_round(&mut rounds, checkpoint).await?;
        self.record_progress(&mut rounds).await?;
        drop(rounds);
        self.journal.free_until(replay_from.position);
        self.space.lock().await.release(released);
        std::mem::forget(unfinished);
        Ok(())
    }

    /// Writes all that changed. An unchanged directory is written only to `repair` a mirror.
    pub(crate) async fn write_checkpoint(&self, replay_from: Point, repair: bool) -> Result<Written, Fault> {
        let (mut pages, mut steps) = (Vec::new(), 0);
        self.shards.for_each(|key, page| {
            if page.needs_checkpoint() {
                pages.push(key);
                steps += page.pending_sets().len() as u64;
            }
        });
        pages.sort_unstable();
        let (pace, done, released) = (self.journal.pace(steps), Cell::new(0), RefCell::default());
        let after_set = |extent: Option<Extent>| {
            Vec::extend(&mut released.borrow_mut(), extent);
            done.set(steps.min(done.get() + 1));
            pace(done.get());
        };
        let write_page = |key| self.write_page(key, replay_from.position, &after_set);
        finish_all(pages.into_iter().map(write_page), PAGES_AT_ONCE).await?;

        let tree_root = self.tree.settle().await;
        let directory = self.directory(replay_from.position).await;
        let root = directory::root(&self.keys, tree_root, &directory.encode());
        let last = self.rounds.lock().await.anchored.checkpoint;
        let mut slot = last.slot;
        if root != last.root || repair {
            slot = Slot::after(Some(slot));
            let written =
                write_directory(&self.disk, &self.keys, self.geometry, &directory, root, slot).await;
            self.journal.vital("writing the directory", written)?;
        }
        Ok(Written { root, slot, released: released.take() })
    }

    async fn directory(&self, position: u64) -> Directory {
        let mut pages = Vec::new();
        self.shards.for_each(|key, page| {
            let cell = page.cell();
            let digest = self.tree.page_digest(cell.number());
            pages.extend(page.slot().map(|slot| PageEntry { key, cell, slot, digest }));
        });
        pages.sort_unstable_by_key(|page| page.key);
        let extents = self.space.lock().await.extents;
        Directory {
            position,
            extents,
            next_volume: self.next_volume.load(Ordering::SeqCst),
            volumes: self.volumes.read().iter().map(|volume| volume.entry()).collect(),
            voids: self.voids.clone(),
            pages,
        }
    }

    fn with_page<T>(&self, key: PageKey, action: impl FnOnce(&mut Page) -> T) -> T {
        self.shards.with(key, action).expect("no page is removed during a checkpoint")
    }

    async fn write_page(
        &self,
        key: PageKey,
        replay_from: u64,
        after_set: &impl Fn(Option<Extent>),
    ) -> Result<(), Fault> {
        self.journal.check()?;
        let sets =
            self.with_page(key, |page| page.pending_sets()).iter().map(|entry| SetKey { page: key, entry });
        let write_set = |set| async move { self.write_set(set, replay_from).await.map(after_set) };
        finish_all(sets.map(write_set), SETS_AT_ONCE).await?;

        let (cell, (stored, slot)) =
            self.with_page(key, |page| (page.cell(), page.snapshot(key, &self.tree)));
        let written = write_mirrored(&self.disk, self.geometry.mirrors(cell, slot), stored.as_bytes()).await;
        // On a disk that never makes us wait, the thread's other tasks would otherwise starve.
        futures_lite::future::yield_now().await;
        self.journal.vital("writing a leaf page", written)
    }

    /// Folds one set, and returns its extent if it no longer needs one.
    async fn write_set(&self, set: SetKey, replay_from: u64) -> Result<Option<Extent>, Fault> {
        self.journal.check()?;
        let (changes, folded, floor) = self.journal.vital("reading a set sector", self.fold(set).await)?;
        if let Folded::Stored(stored, sector) = &folded {
            let block = self.geometry.set_sector(stored.extent, stored.slot);
            let written = self.disk.write(block, Buf::copy_from(sector.as_block()).freeze()).await;
            self.journal.vital("writing a set sector", written)?;
        }
        self.journal.add_pending(
            self.with_page(set.page, |page| page.install(set.entry, &changes, &folded, floor, &self.tree)),
        );
        match folded {
            // What was written lately tends to be read soon, but is not worth an eviction.
            Folded::Stored(stored, sector) if self.cache.has_room() => self.cache_set(set, stored, sector),
            Folded::Unwritten => return Ok(self.release(set, replay_from)),
            Folded::Stored(..) | Folded::Unchanged => {}
        }
        Ok(None)
    }

    /// Frees the extents of deallocated sets, or waits for the checkpoint that is doing so.
    pub(crate) async fn reclaim(&self) -> Result<(), Fault> {
        drop(self.checkpointing.lock().await);
        if self.reclaimable.load(Ordering::SeqCst) {
            return self.checkpoint(false).await;
        }
        // Another writer may have cleared the flag just now, by starting one.
        drop(self.checkpointing.lock().await);
        Ok(())
    }

    fn release(&self, set: SetKey, replay_from: u64) -> Option<Extent> {
        let unused = self.shards.try_lock_set(set);
        let extent =
            unused.and_then(|_lock| self.with_page(set.page, |page| page.release(set.entry, replay_from)));
        if extent.is_none() {
            self.reclaimable.store(true, Ordering::SeqCst);
        }
        extent
    }

    /// Applies a copy of a set's pending list to its base. Also returns the floor that the result needs.
    async fn fold(&self, set: SetKey) -> io::Result<(Pending, Folded, u64)> {
        let layout = self.geometry.layout;
        let uniform = |seal| Box::new(SetSector::new(layout, set.page.volume, set.number(), seal));
        let (changes, place, base) = self.with_page(set.page, |page| {
            let base = match page.base(set.entry, &self.tree) {
                Base::Uniform(Seal::LOST) => Ok(None),
                Base::Uniform(seal) => Ok(Some(uniform(seal))),
                Base::Cached(sector) => Ok(Some(Box::new(sector.clone()))),
                Base::OnDisk(stored) => Err(stored),
            };
            (page.pending(set.entry), page.place(set.entry), base)
        });
        if changes.is_empty() && !matches!(place, Some(Place::Blank(_))) {
            return Ok((changes, Folded::Unchanged, 0));
        }
        let all_new = changes.len() == layout.set_sectors();
        let base = match base {
            Ok(base) => base,
            // On the other layout, the floor still depends on the old set sector.
            Err(_) if all_new && layout == Layout::Plain => None,
            Err(stored) => {
                let base = self.load_set(stored).await?;
                if base.is_none() && !all_new {
                    let (volume, sectors) = (set.page.volume, set.whole().sectors());
                    tracing::error!(
                        volume,
                        ?sectors,
                        "a set sector is damaged: its sectors are lost until rewritten"
                    );
                }
                base
            }
        };
        let lost = base.is_none();
        let mut sector = base.unwrap_or_else(|| uniform(Seal::LOST));
        let floor = match layout {
            Layout::Plain => 0,
            Layout::Inline if lost => floors::fold_lost(&mut sector, self.journal.durable()),
            Layout::Inline => floors::fold(&mut sector, &changes),
        };
        changes.apply_to(&mut sector);
        if sector.seals().all(|seal| seal == Seal::UNWRITTEN) {
            return Ok((changes, Folded::Unwritten, floor));
        }
        let (extent, used) = match place {
            Some(Place::Stored(extent, slot)) => (extent, Some(slot)),
            Some(Place::Blank(extent) | Place::Lost(Some(extent))) => (extent, None),
            // Only recovery gets here, with a deallocation in a damaged page. The set stays lost.
            Some(Place::Lost(None)) | None => return Ok((changes, Folded::Unchanged, floor)),
        };
        let stored =
            StoredSet { extent, slot: Slot::after(used), leaf: self.tree.hash_block(sector.as_block()) };
        Ok((changes, Folded::Stored(stored, sector), floor))
    }
}

pub(crate) async fn write_directory(
    disk: &impl Disk,
    keys: &Keys,
    geometry: Geometry,
    directory: &Directory,
    root: Mac,
    slot: Slot,
) -> io::Result<()> {
    let write = async |(cell, block): (_, directory::Block)| {
        write_mirrored(disk, geometry.mirrors(cell, slot), block.as_bytes()).await
    };
    finish_all(directory.blocks(keys, root, &directory.encode()).into_iter().map(write), PAGES_AT_ONCE).await
}

/// Runs some writes side by side and returns the first error, but only after all have ended: one that was
/// abandoned could land on top of what recovery writes.
async fn finish_all<E>(
    writes: impl Iterator<Item = impl Future<Output = Result<(), E>>>,
    at_once: usize,
) -> Result<(), E> {
    stream::iter(writes).buffer_unordered(at_once).fold(Ok(()), async |first, next| first.and(next)).await
}
