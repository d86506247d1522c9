//! One open disk: its parts, and what a server may ask of them.

use hazel_core::DeviceId;
use parking_lot::RwLock;
use tokio::sync::{Mutex, Notify};

use crate::checkpoint::tree::Tree;
use crate::flush::Flusher;
use crate::format::anchor::AnchorState;
use crate::format::journal::Point;
use crate::gatherer::lists::Gatherer;
use crate::journal::Journal;
use crate::map::Map;
use crate::media::Media;
use crate::snapshot_queue::SnapshotQueue;
use crate::space::Allocator;
use crate::table::Table;
use crate::write::{Groups, Runs};
use crate::{Anchor, Disk, Gather, Salvages};

/// How much memory and background work a store may use. Its leaf pages and its free map come on top.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Budgets {
    /// Bytes of cached set sectors.
    pub cache: usize,
    /// Bytes of changes that await a checkpoint. One starts at half, and writers wait at the whole.
    pub pending: usize,
    /// The gatherer, if it is to run.
    pub gather: Option<Gather>,
}

/// A disk that has passed its check against the anchor. [`Store::open`] makes one, and
/// [`Store::maintain`] must run for as long as it is used.
pub struct Store<D, A> {
    pub(crate) device: DeviceId,
    pub(crate) salvages: Salvages,
    pub(crate) media: Media<D>,
    pub(crate) table: Table,
    pub(crate) map: Map,
    pub(crate) allocator: Allocator,
    pub(crate) journal: Journal,
    pub(crate) flusher: Flusher<A>,
    pub(crate) groups: Groups,
    pub(crate) runs: Runs,
    pub(crate) gatherer: Gatherer,
    /// Whoever holds it may lock the flusher, and no sectors.
    pub(crate) tree: Mutex<Tree>,
    /// Shared while a change is logged, and exclusive while a checkpoint freezes those so far.
    pub(crate) freezing: RwLock<()>,
    pub(crate) snapshots: SnapshotQueue,
    pub(crate) snapshot_loaded: Notify,
    /// Held during a census, and while a snapshot is measured or purged. It is taken before the tree.
    pub(crate) counting: Mutex<()>,
    pub(crate) checkpoint_due: Notify,
    /// Wakes when a volume becomes active.
    pub(crate) woken: Notify,
}

/// What a store is put together from, besides what is on its disk.
pub(crate) struct Setup<A> {
    pub(crate) anchor: A,
    pub(crate) anchored: AnchorState,
    pub(crate) budgets: Budgets,
    pub(crate) entropy: u64,
}

impl<D: Disk, A: Anchor> Store<D, A> {
    /// One whose journal goes on at `end`, with nothing in its map yet.
    pub(crate) fn assemble(
        media: Media<D>,
        setup: Setup<A>,
        table: Table,
        allocator: Allocator,
        end: Point,
    ) -> Self {
        let Setup { anchor, anchored, budgets, entropy } = setup;
        allocator.lock().set_volumes(table.all().len());
        allocator.lock().unused_reservations = table.unused_reservations.clone();
        Self {
            device: anchored.device,
            salvages: anchored.salvages,
            journal: Journal::new(media.geometry, anchored.epoch, end, budgets.pending),
            flusher: Flusher::new(anchor, anchored),
            map: Map::new(budgets.cache),
            groups: Groups::default(),
            runs: Runs::new(entropy),
            gatherer: Gatherer::new(budgets.gather),
            tree: Mutex::default(),
            freezing: RwLock::default(),
            snapshots: SnapshotQueue::default(),
            snapshot_loaded: Notify::new(),
            counting: Mutex::default(),
            checkpoint_due: Notify::new(),
            woken: Notify::new(),
            media,
            table,
            allocator,
        }
    }
}
