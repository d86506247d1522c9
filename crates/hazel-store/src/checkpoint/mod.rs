//! Checkpoints: folding the changes up to one journal position into a new tree, and anchoring its root.
//!
//! A checkpoint runs beside the traffic, and holds exactly the records before its position: one that was replayed
//! twice would free a block twice. It writes only what has changed, and only to free blocks. Those that it replaces
//! are free once it is anchored.

mod comparison;
mod fold;
mod index;
mod inheritance;
mod snapshots;
mod stored_tree;
pub(crate) mod tree;
mod writer;

use std::cell::Cell;
use std::collections::BTreeSet;

pub(crate) use comparison::{Blocks, Comparison};
use fold::{Fold, fold};
use futures_util::future::join_all;
use index::Replaced;
pub(crate) use index::{Flaws, Index, READS_AT_ONCE, height_for};
use inheritance::Inheritance;
use snapshots::NewSnapshots;
pub(crate) use stored_tree::{StoredTree, read_leaves};
use writer::{BATCH, Writer};
use zerocopy::FromZeros;

use self::tree::Tree;
use crate::format::Block;
use crate::format::anchor::{AnchorState, Checkpoint};
use crate::format::geometry::{PageKey, SetKey};
use crate::format::journal::Point;
use crate::format::leaf_page::{Leaf, StoredSet};
use crate::format::tree::{Pointer, Root, TABLE_ROWS, VolumeEntry};
use crate::health::Health;
use crate::map::{Cost, Page};
use crate::media::finish_all;
use crate::space::Class;
use crate::{Anchor, Disk, Fault, Store};

const BATCHES_AT_ONCE: usize = 2;
/// How many leaf pages are folded before they are written. It bounds the lists that a checkpoint makes.
const PAGES_AT_ONCE: usize = 256;

/// Why a checkpoint is written.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Occasion {
    Routine,
    /// The disk has been idle for long, so it gives back all the space that it can spare.
    Idle,
    /// It ends a recovery, and starts a new epoch with a chain that no old journal block continues.
    Restart,
    /// The same for a salvage, whose free map already leaves out the data that a fold replaces.
    Salvage,
}

/// A checkpoint that was abandoned has taken frozen changes with it, and may have writes in flight.
struct StopOnDrop<'a>(&'a Health);

impl Drop for StopOnDrop<'_> {
    fn drop(&mut self) {
        self.0.stop(Fault::Abandoned);
    }
}

/// One checkpoint while it is written.
struct Draft<'a, D, A> {
    store: &'a Store<D, A>,
    writer: Writer<'a, D>,
    occasion: Occasion,
    /// It holds the records before this.
    point: Point,
    leaks: Cell<u64>,
}

pub(crate) async fn run<D: Disk, A: Anchor>(
    store: &Store<D, A>,
    tree: &mut Tree,
    occasion: Occasion,
) -> Result<(), Fault> {
    let Store { media, journal, map, allocator, table, .. } = store;
    media.health.check()?;
    let unfinished = StopOnDrop(&media.health);
    let snapshots = NewSnapshots::list(store);
    let (end, pages, volumes) = {
        let _no_change = store.freezing.write();
        allocator.lock().freeze();
        (journal.freeze(), map.freeze(), table.entries())
    };
    snapshots.note_frozen(store);
    let point = journal.settle_frozen(media, end).await?;
    let writer = Writer { media, allocator, is_listed: true };
    let draft = Draft { store, writer, occasion, point, leaks: tree.leaks.into() };
    for pages in pages.chunk_by(|one, other| one.volume == other.volume) {
        let volume = table.numbered(pages[0].volume).expect("a volume with changes stays");
        let parent = StoredTree::parent_of(table, tree, &volume);
        draft.write_volume(tree.indexes.entry(volume.number).or_default(), parent, pages).await?;
    }
    snapshots.link(tree);
    tree.leaks = draft.leaks.get();
    draft.write_table(tree, volumes).await?;
    allocator.lock().retire(occasion == Occasion::Idle);
    Draft { writer: Writer { is_listed: false, ..draft.writer }, ..draft }.finish(tree).await?;
    snapshots.open(store);
    journal.free_until(end.position);
    allocator.release().await;
    std::mem::forget(unfinished);
    Ok(())
}

impl<D: Disk, A: Anchor> Draft<'_, D, A> {
    fn with_page<T>(&self, key: PageKey, action: impl FnOnce(&mut Page) -> T) -> T {
        self.store.map.with(key, action).expect("a page with frozen changes stays")
    }

    async fn write_volume(
        &self,
        index: &mut Index,
        mut parent: StoredTree,
        pages: &[PageKey],
    ) -> Result<(), Fault> {
        let media = &self.store.media;
        for pages in pages.chunks(PAGES_AT_ONCE) {
            let inheritance = media
                .health
                .vital("reading a snapshot", Inheritance::read(media, &mut parent, index, pages).await)?;
            let were_damaged: Vec<_> =
                pages.iter().map(|&key| self.with_page(key, |page| page.is_stand_in())).collect();
            let sets_of = |&page: &PageKey| {
                self.with_page(page, |it| it.frozen_sets()).iter().map(move |entry| SetKey { page, entry })
            };
            let sets: Vec<_> = pages.iter().flat_map(sets_of).collect();
            finish_all(sets.chunks(BATCH).map(|sets| self.write_sets(sets, &inheritance)), BATCHES_AT_ONCE)
                .await?;
            let finish = |(&key, was_damaged): (&PageKey, bool)| {
                Some((key.index, self.finish_page(key, was_damaged)?))
            };
            let blocks = pages.iter().zip(were_damaged).filter_map(finish).collect();
            self.free_unshared(&mut parent, index.write_level(&self.writer, 0, blocks).await?).await?;
        }
        let replaced = index.write_nodes(&self.writer, pages.iter().map(|key| key.index).collect()).await?;
        self.free_unshared(&mut parent, replaced).await
    }

    /// Frees those of these leaf pages and nodes that the parent does not have.
    async fn free_unshared(&self, parent: &mut StoredTree, replaced: Vec<Replaced>) -> Result<(), Fault> {
        let media = &self.store.media;
        for (place, old) in replaced {
            match media.health.vital("reading a snapshot", parent.pointer(media, place).await)? {
                Some(theirs) if theirs == old => {}
                Some(_) => self.writer.free(old),
                None => self.leaks.update(|count| count + 1),
            }
        }
        Ok(())
    }

    async fn fold(&self, set: SetKey, inheritance: &Inheritance) -> Result<Fold, Fault> {
        let (media, mut frozen) =
            (&self.store.media, self.with_page(set.page, |page| page.frozen(set.entry)));
        let frees_nothing = frozen.changes.reset.is_some() && inheritance.has_leaf(set, frozen.old.leaf);
        let stored = frozen.old.leaf.and_then(|leaf| leaf.stored_set());
        if let Some(stored) = stored.filter(|_| frozen.old.sector.is_none() && !frees_nothing) {
            frozen.old.sector = media.health.vital("reading a set sector", media.read_set(stored).await)?;
            if frozen.old.sector.is_none() && frozen.changes.reset.is_none() {
                let (volume, sectors) = (set.page.volume, set.whole().sectors());
                tracing::error!(
                    volume,
                    ?sectors,
                    "a set sector is damaged: its sectors are lost until rewritten"
                );
            }
        }
        let shared = inheritance.mark(media, set, frozen.old.leaf, frozen.old.sector.as_deref_mut()).await;
        Ok(fold(set, frozen, media.health.vital("reading a snapshot", shared)?, self.point.position))
    }

    async fn write_sets(&self, sets: &[SetKey], inheritance: &Inheritance) -> Result<(), Fault> {
        let Store { media, map, allocator, .. } = self.store;
        let folds = join_all(sets.iter().map(|&set| self.fold(set, inheritance)))
            .await
            .into_iter()
            .collect::<Result<Vec<_>, _>>()?;
        let blocks: Vec<_> =
            folds.iter().filter_map(|fold| Some(fold.new.sector.as_ref()?.as_block())).collect();
        let mut addresses = self.writer.write(Class::Metadata, &blocks).await?.into_iter();
        for (&set, Fold { mut new, gained, lost, replaced, leaks, disinherited }) in sets.iter().zip(folds) {
            let layout = set.page.layout;
            let stored = new.sector.as_ref().and_then(|sector| {
                let stored =
                    StoredSet { block: addresses.next()?, hash: media.keys.tree.mac(sector.as_block()) };
                new.leaf = Some(Leaf::stored(
                    stored,
                    sector.entries(layout).filter(|it| !it.is_unwritten()).count(),
                ));
                Some(stored)
            });
            let mut space = allocator.lock();
            gained.into_iter().for_each(|block| _ = space.store(block));
            let lost = lost.into_iter().filter(|_| self.occasion != Occasion::Salvage);
            lost.chain(replaced).for_each(|block| space.free(block));
            drop(space);
            self.leaks.update(|count| count + u64::from(leaks));

            let (old, cost) =
                self.with_page(set.page, |page| (page.leaf(set.entry), page.install(set, &new)));
            let [before, after] =
                [old, new.leaf].map(|leaf| leaf.map_or(0, |it| it.sectors(layout)).cast_signed() as i64);
            self.store.table.count(set.page.volume, cost.allocated, after - before);
            self.store.journal.add_pending(cost.memory);
            if let Some(volume) =
                (disinherited > 0).then(|| self.store.table.numbered(set.page.volume)).flatten()
            {
                volume.set_inherited(volume.inherited().saturating_sub(disinherited));
            }
            // What was written lately tends to be read soon, but is not worth an eviction.
            if let Some((stored, sector)) = stored.zip(new.sector) {
                self.store.gatherer.consider_when_idle(set, &sector, new.run.is_some());
                map.cache(set, stored, sector, false);
            }
        }
        Ok(())
    }

    /// Returns the page's new block, or none if it is empty. The result is absent if the stored page is to stay.
    fn finish_page(&self, key: PageKey, was_damaged: bool) -> Option<Option<Box<Block>>> {
        let (changes, block) =
            self.with_page(key, |page| (page.thaw(), (!page.is_stand_in()).then(|| page.encode(key))));
        self.store.map.change(key, |_| Cost::default());
        self.store.journal.add_pending(-changes.cost().cast_signed());
        self.leaks.update(|count| count + u64::from(was_damaged && block.is_some()));
        if self.occasion != Occasion::Salvage {
            let mut space = self.store.allocator.lock();
            changes.superseded.iter().for_each(|&block| space.free(block));
        }
        block
    }

    async fn write_table(&self, tree: &mut Tree, mut volumes: Vec<VolumeEntry>) -> Result<(), Fault> {
        let numbers: BTreeSet<_> = volumes.iter().map(|volume| volume.number).collect();
        tree.indexes.retain(|number, _| numbers.contains(number));
        for volume in &mut volumes {
            let (table, number) = (&self.store.table, volume.number);
            volume.index =
                table.frozen_index(number).or(tree.indexes.get(&number).map(Index::top)).unwrap_or_default();
            volume.lineage = table.numbered(number).map(|it| it.lineage()).unwrap_or_default();
        }
        let blocks: Vec<_> = volumes.chunks(TABLE_ROWS).map(VolumeEntry::encode_all).collect();
        tree.table.drain(blocks.len().min(tree.table.len())..).for_each(|(old, _)| self.writer.free(old));
        tree.table.resize(blocks.len(), (Pointer::NONE, None));
        let (slots, blocks): (Vec<_>, Vec<_>) =
            tree.table.iter_mut().zip(blocks).filter(|((_, old), new)| old.as_ref() != Some(new)).unzip();
        for ((slot, pointer), block) in
            slots.into_iter().zip(self.writer.write_mirrored(&blocks).await?).zip(blocks)
        {
            self.writer.free(std::mem::replace(slot, (pointer, Some(block))).0);
        }
        Ok(())
    }

    /// Writes the free map and the root, and anchors them.
    async fn finish(&self, tree: &mut Tree) -> Result<(), Fault> {
        let Store { media, journal, allocator, .. } = self.store;
        let dirty = allocator.lock().dirty_pages();
        let mut replaced = Vec::new();
        for numbers in dirty.chunks(BATCH) {
            let save = |&number: &u64| (number, Some(allocator.lock().save_page(number).encode(number)));
            replaced.extend(
                tree.free_map.write_level(&self.writer, 0, numbers.iter().map(save).collect()).await?,
            );
        }
        replaced.extend(tree.free_map.write_nodes(&self.writer, dirty.into_iter().collect()).await?);
        replaced.into_iter().for_each(|(_, old)| self.writer.free(old));

        let mut root = Root {
            end: allocator.lock().end().into(),
            next_volume: self.store.table.next_number().into(),
            has_leaks: (tree.leaks > 0).into(),
            free_map: tree.free_map.top(),
            migration: tree.migration.unwrap_or([0; _]),
            ..Root::new_zeroed()
        };
        root.table.iter_mut().zip(&tree.table).for_each(|(slot, (pointer, _))| *slot = *pointer);
        let sequence = self.store.flusher.round(media).await.anchored().checkpoint.sequence + 1;
        let root = self.writer.write_mirrored(&[root.encode(sequence)]).await?[0];
        self.writer.free(std::mem::replace(&mut tree.root, root));

        let mut round = self.store.flusher.round(media).await;
        let old = round.anchored().clone();
        if matches!(self.occasion, Occasion::Restart | Occasion::Salvage) {
            let epoch = old.epoch + 1;
            let start = Point::restart(&media.keys, epoch, root.hash, self.point.position);
            round.flush().await?;
            let checkpoint = Checkpoint { sequence, root, replay_from: start };
            round.store(AnchorState { epoch, checkpoint, flushed: start, ..old }).await?;
            journal.restart(epoch, start);
        } else {
            let checkpoint = Checkpoint { sequence, root, replay_from: self.point };
            round.advance(journal, AnchorState { checkpoint, ..old }).await?;
        }
        round.record_in_ring().await
    }
}

/// Waits for any checkpoint that is under way, and then runs one.
pub(crate) async fn run_alone<D: Disk, A: Anchor>(
    store: &Store<D, A>,
    occasion: Occasion,
) -> Result<(), Fault> {
    Box::pin(run(store, &mut *store.tree.lock().await, occasion)).await
}
