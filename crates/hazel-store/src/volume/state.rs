//! What a store keeps in memory for a volume as a whole.

use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicI64, AtomicU32, AtomicU64};
use std::sync::{Arc, OnceLock};

use hazel_core::{FlushMark, IoError, Layout, Protection, VolumeId, WriterId};
use parking_lot::Mutex;

use super::activity::Activity;
use super::dirty::Dirty;
use crate::format::geometry::blocks_for;
use crate::format::tree::{Lineage, Top, VolumeEntry};
use crate::space::{Demand, UnusedReservations};
use crate::volume_spec::VolumeSpec;

pub(crate) struct VolumeState {
    pub(crate) number: u32,
    pub(crate) id: VolumeId,
    pub(crate) protection: Protection,
    /// Whether the journal and the set sectors keep track of its sectors' seals.
    pub(crate) is_tracked: bool,
    /// The size that checkpoints store.
    listed_sectors: AtomicU64,
    /// The size that requests may use, which is never more than is anchored. It is zero while the volume is closed.
    open_sectors: AtomicU64,
    pub(crate) is_deleted: AtomicBool,
    writer: Mutex<Option<WriterId>>,
    may_lack_writes: AtomicBool,
    /// The journal position just past the volume's newest record.
    mark: AtomicU64,
    allocated: AtomicI64,
    reserved_sectors: AtomicU64,
    /// The disk's, to which this volume adds its share.
    unused_reservations: UnusedReservations,
    parent: Mutex<Option<u32>>,
    inherited: AtomicU64,
    /// Set once it never changes again.
    frozen: OnceLock<Frozen>,
    /// Each handle on it has a clone.
    pub(crate) handles: Arc<()>,
    pub(crate) activity: Activity,
    pub(super) dirty: Dirty,
    /// On the `inline` layout, all reads, and those that needed a set sector from the disk.
    pub(super) reads: [AtomicU64; 2],
    /// The sector after its last large read.
    pub(super) next_read: AtomicU64,
}

/// All that stays in memory of a snapshot's tree, or of that of a volume which is being deleted.
#[derive(Default)]
pub(crate) struct Frozen {
    pub(crate) index: Top,
    /// As in [`Lineage`].
    pub(crate) freed_pages: AtomicU32,
    /// Whether its leaf pages are in the map. A request shares this lock for as long as it needs them.
    pub(crate) is_loaded: tokio::sync::RwLock<bool>,
    pub(crate) was_used: AtomicBool,
    /// The indexes of its parent and its child when it was last measured, and the blocks that neither had.
    pub(crate) size: Mutex<Option<([Top; 2], u64)>>,
}

impl VolumeState {
    pub(crate) fn new(
        layout: Layout,
        entry: &VolumeEntry,
        unused_reservations: UnusedReservations,
    ) -> Arc<Self> {
        let Lineage { parent, is_frozen, freed_pages, inherited } = entry.lineage;
        if entry.reserved_sectors > 0 {
            unused_reservations.add((blocks_for(layout, entry.reserved_sectors) + inherited).cast_signed());
        }
        let frozen = || Frozen { index: entry.index, freed_pages: freed_pages.into(), ..Frozen::default() };
        Arc::new(Self {
            number: entry.number,
            id: entry.spec.id,
            protection: entry.spec.protection,
            is_tracked: match entry.spec.protection {
                Protection::Freshness => true,
                Protection::Integrity => layout == Layout::Plain,
                Protection::None => false,
            },
            listed_sectors: entry.spec.sectors.into(),
            open_sectors: if entry.is_deleted { 0 } else { entry.spec.sectors }.into(),
            is_deleted: entry.is_deleted.into(),
            writer: Mutex::new(entry.writer),
            may_lack_writes: entry.may_lack_writes.into(),
            mark: entry.mark.0.into(),
            allocated: 0.into(),
            reserved_sectors: entry.reserved_sectors.into(),
            unused_reservations,
            parent: parent.into(),
            inherited: inherited.into(),
            frozen: if is_frozen { frozen().into() } else { OnceLock::new() },
            handles: Arc::default(),
            activity: Activity::new(entry.is_active),
            dirty: Dirty::default(),
            reads: Default::default(),
            next_read: 0.into(),
        })
    }

    pub(crate) fn spec(&self) -> VolumeSpec {
        VolumeSpec { id: self.id, sectors: self.open_sectors.load(SeqCst), protection: self.protection }
    }

    pub(crate) fn listed_sectors(&self) -> u64 {
        self.listed_sectors.load(SeqCst)
    }

    pub(crate) fn list_at_least(&self, sectors: u64) {
        self.listed_sectors.fetch_max(sectors, SeqCst);
    }

    pub(crate) fn open_as_listed(&self) {
        self.open_sectors.store(self.listed_sectors(), SeqCst);
    }

    pub(crate) fn close(&self) {
        self.open_sectors.store(0, SeqCst);
    }

    /// A request that waited for its lock while the volume was removed must not give it anything again.
    pub(crate) fn check_open(&self) -> Result<(), IoError> {
        if self.spec().sectors == 0 { Err(IoError::VolumeFailed) } else { Ok(()) }
    }

    pub(crate) fn parent(&self) -> Option<u32> {
        *self.parent.lock()
    }

    /// The caller holds the tree.
    pub(crate) fn set_parent(&self, parent: Option<u32>) {
        *self.parent.lock() = parent;
        if parent.is_none() {
            self.set_inherited(0);
        }
    }

    #[inline]
    pub(crate) fn frozen(&self) -> Option<&Frozen> {
        self.frozen.get()
    }

    pub(crate) fn freeze(&self, index: Top) -> &Frozen {
        self.frozen.get_or_init(|| Frozen { index, ..Frozen::default() })
    }

    pub(crate) fn lineage(&self) -> Lineage {
        Lineage {
            parent: self.parent(),
            is_frozen: self.frozen().is_some(),
            freed_pages: self.frozen().map_or(0, |frozen| frozen.freed_pages.load(SeqCst)),
            inherited: self.inherited(),
        }
    }

    pub(crate) fn inherited(&self) -> u64 {
        self.inherited.load(SeqCst)
    }

    /// Overwriting such a sector frees nothing, so a reservation keeps room for it once more. The caller holds the tree.
    pub(crate) fn set_inherited(&self, sectors: u64) {
        let before = self.inherited.swap(sectors, SeqCst);
        if self.reserved_sectors() > 0 {
            self.unused_reservations.add(sectors.cast_signed() - before.cast_signed());
        }
    }

    /// Those of its sectors that it surely holds alone.
    pub(crate) fn unshared(&self) -> u64 {
        self.allocated().saturating_sub(self.inherited())
    }

    /// Its row of the table. Only one that is frozen knows its index.
    pub(crate) fn entry(&self) -> VolumeEntry {
        VolumeEntry {
            number: self.number,
            spec: VolumeSpec { sectors: self.listed_sectors(), ..self.spec() },
            writer: *self.writer.lock(),
            mark: self.mark(),
            may_lack_writes: self.may_lack_writes(),
            is_active: self.activity.is_recorded(),
            is_deleted: self.is_deleted.load(SeqCst),
            reserved_sectors: self.reserved_sectors(),
            index: self.frozen().map(|frozen| frozen.index).unwrap_or_default(),
            lineage: self.lineage(),
        }
    }

    pub(crate) fn may_lack_writes(&self) -> bool {
        self.may_lack_writes.load(SeqCst)
    }

    pub(crate) fn note_loss(&self) {
        self.may_lack_writes.store(true, SeqCst);
    }

    /// A loss is that of one writer's changes, so it ends with that writer.
    pub(crate) fn set_writer(&self, writer: Option<WriterId>, keeps_loss: bool) {
        *self.writer.lock() = writer;
        self.may_lack_writes.fetch_and(keeps_loss, SeqCst);
    }

    pub(crate) fn mark(&self) -> FlushMark {
        FlushMark(self.mark.load(SeqCst))
    }

    /// Notes a record in the block at `position`.
    pub(crate) fn note(&self, position: u64) {
        self.mark.fetch_max(position + 1, SeqCst);
    }

    /// Its sectors that are not unwritten. Until the next checkpoint, some overwrites may count too.
    pub(crate) fn allocated(&self) -> u64 {
        self.allocated.load(Relaxed).try_into().unwrap_or(0)
    }

    pub(crate) fn add_allocated(&self, sectors: i64) {
        if sectors != 0 {
            self.allocated.fetch_add(sectors, Relaxed);
            if self.reserved_sectors() > 0 {
                self.unused_reservations.add(-sectors);
            }
        }
    }

    pub(crate) fn reserved_sectors(&self) -> u64 {
        self.reserved_sectors.load(SeqCst)
    }

    /// No change may be counted meanwhile.
    pub(crate) fn set_reserved_sectors(&self, layout: Layout, sectors: u64) {
        let unused = |sectors| match sectors {
            0 => 0,
            _ => {
                (blocks_for(layout, sectors) + self.inherited()).cast_signed() - self.allocated.load(Relaxed)
            }
        };
        self.unused_reservations.add(unused(sectors) - unused(self.reserved_sectors.swap(sectors, SeqCst)));
    }

    /// What a write that ends at this sector, and may need more space for good, asks of the disk.
    pub(crate) fn demand(&self, end: u64) -> Demand {
        if end <= self.reserved_sectors() { Demand::Reserved } else { Demand::MayGrow }
    }
}
