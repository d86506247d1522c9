//! What a record does to the state in memory. A running store and a recovery go through the same steps.

use std::sync::atomic::Ordering::SeqCst;

use crate::checkpoint::height_for;
use crate::format::geometry::{PageKey, Piece};
use crate::format::journal::Record;
use crate::format::leaf_page::Leaf;
use crate::journal::{Admission, Ticket};
use crate::map::{Cost, Page};
use crate::space::{Demand, Promise};
use crate::volume::VolumeState;
use crate::{Disk, Fault, Store};

/// What some changes leave for a checkpoint to do.
#[derive(Clone, Copy, Default)]
pub(crate) struct Debt {
    memory: isize,
    /// Blocks that it may need.
    blocks: u64,
    /// About how many sectors they have deallocated.
    deallocated: u64,
}

/// The most blocks that a checkpoint needs for a leaf page of this volume: two mirrors of it, of the nodes above it,
/// and of those that a higher index adds.
pub(crate) fn page_blocks(layout: hazel_core::Layout, volume: &VolumeState) -> u64 {
    2 + 4 * u64::from(height_for(PageKey::of(layout, volume.number, volume.listed_sectors()).index))
}

impl Debt {
    /// Runs `change` on a page of `volume`, and adds what that costs.
    pub(crate) fn incur<D, A>(
        &mut self,
        store: &Store<D, A>,
        volume: &VolumeState,
        key: PageKey,
        change: impl FnOnce(&mut Page) -> Cost,
    ) {
        let cost = store.map.change(key, change);
        volume.add_allocated(cost.allocated);
        self.memory += cost.memory;
        self.blocks += cost.sets + if cost.pages > 0 { page_blocks(key.layout, volume) } else { 0 };
        self.deallocated += cost.allocated.min(0).unsigned_abs();
    }

    /// Applies a record of `volume`, or of none, and adds what that costs.
    pub(crate) fn apply<D, A>(
        &mut self,
        store: &Store<D, A>,
        volume: Option<&VolumeState>,
        record: &Record<'_>,
    ) {
        let layout = store.media.geometry.layout;
        match (record, volume) {
            (Record::Backed { blocks }, _) => store.allocator.lock().back(blocks),
            (_, None) => {}
            (&Record::Write { first, entries, .. }, Some(volume)) => {
                let Piece { set, within } =
                    Piece::starting_at(layout, volume.number, first, entries.len() as u64);
                self.incur(store, volume, set.page, |page| {
                    page.write(set, within.zip(entries.iter().copied()))
                });
            }
            (&Record::Place { first, start, .. }, Some(volume)) => {
                let set = Piece::starting_at(layout, volume.number, first, 1).set;
                self.incur(store, volume, set.page, |page| page.reset(set, Some(Leaf::in_place(start))));
            }
            (Record::Deallocate { sectors, .. }, Some(volume)) => {
                let key = PageKey::of(layout, volume.number, sectors.start);
                for piece in key.pieces(sectors) {
                    self.incur(store, volume, key, |page| page.deallocate(&piece));
                }
                // Only its fold shows how much a part of a set has given back.
                self.deallocated += 1;
            }
            (&Record::Writer { writer, keeps_loss, .. }, Some(volume)) => {
                volume.set_writer(Some(writer), keeps_loss)
            }
            (&Record::Activity { is_active, .. }, Some(volume)) => volume.activity.record(is_active),
        }
    }

    /// Books it. Without a promise, whoever calls has to make sure that there is room for a checkpoint.
    pub(crate) fn book<D, A>(self, store: &Store<D, A>, promise: Option<Promise<'_>>) {
        let is_space_short = match promise {
            Some(promise) => promise.keep(self.blocks, self.deallocated),
            None if self.blocks > 0 => {
                store.allocator.lock().owe(self.blocks, self.deallocated);
                false
            }
            None => false,
        };
        if store.journal.add_pending(self.memory) || is_space_short {
            store.checkpoint_due.notify_waiters();
        }
    }
}

/// Appends records and applies them, in one step that a checkpoint sees whole or not at all.
pub(crate) fn log<'a, D, A>(
    store: &Store<D, A>,
    admission: Admission<'_>,
    promise: Option<Promise<'_>>,
    records: impl Iterator<Item = (Option<&'a VolumeState>, Record<'a>)> + Clone,
) -> Ticket {
    let (_unfrozen, mut debt) = (store.freezing.read(), Debt::default());
    let ticket = admission.append(records.clone(), |volume, record, position| {
        volume.filter(|_| record.is_tenants()).inspect(|volume| volume.note(position));
    });
    records.for_each(|(volume, record)| debt.apply(store, volume, &record));
    debt.book(store, promise);
    ticket
}

/// Waits for room in the journal, and logs one record.
pub(crate) async fn make<D: Disk, A>(
    store: &Store<D, A>,
    volume: Option<&VolumeState>,
    record: Record<'_>,
    promise: Option<Promise<'_>>,
) -> Result<Ticket, Fault> {
    let admission =
        store.journal.admit(&store.media.health, matches!(record, Record::Deallocate { .. })).await?;
    Ok(log(store, admission, promise, std::iter::once((volume, record))))
}

/// Changes one set of a page in a way that needs no record, since a crash may undo it. It does nothing if the disk has
/// no room for that, or the volume takes no more changes.
pub(crate) fn try_unlogged<D, A>(
    store: &Store<D, A>,
    volume: &VolumeState,
    key: PageKey,
    change: impl FnOnce(&mut Page) -> Cost,
) {
    if let Some(promise) = store.allocator.try_promise(1 + page_blocks(key.layout, volume), Demand::Neutral) {
        let (_unfrozen, mut debt) = (store.freezing.read(), Debt::default());
        if volume.frozen().is_none() && !volume.is_deleted.load(SeqCst) {
            debt.incur(store, volume, key, change);
        }
        debt.book(store, Some(promise));
    }
}
