//! The state of one open disk.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};

use hazel_core::{DeviceId, VolumeId};
use hazel_hmt::Tree;
use parking_lot::RwLock;
use tokio::sync::Mutex;

use crate::flush::Rounds;
use crate::format::Keys;
use crate::format::geometry::Geometry;
use crate::format::journal::Record;
use crate::format::voids::Voids;
use crate::journal::{Admission, Durable, Journal};
use crate::memory::{CacheClock, Shards};
use crate::refresher::{Refresh, Refresher};
use crate::space::Space;
use crate::volume::VolumeState;
use crate::{Anchor, Disk, Fault, Volume};

/// How much memory and how many threads a store may use. The tree comes on top.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Budgets {
    /// Bytes of cached set sectors.
    pub cache: usize,
    /// Bytes of pending lists. A checkpoint starts at half, and writers wait at the whole.
    pub pending: usize,
    /// Threads that carry changes up the tree. With none, the checkpoint does it itself.
    pub hashers: usize,
    /// The refresher of the `inline` layout, if it is to run.
    pub refresh: Option<Refresh>,
}

/// A disk that has passed its check against the anchor. [`Store::open`] makes one, and
/// [`Store::maintain`] must run for as long as it is used.
pub struct Store<D, A> {
    pub(crate) disk: D,
    pub(crate) anchor: A,
    pub(crate) device: DeviceId,
    pub(crate) salvaged_at: u64,
    pub(crate) keys: Keys,
    pub(crate) geometry: Geometry,
    /// In order of their numbers.
    pub(crate) volumes: RwLock<Vec<Arc<VolumeState>>>,
    pub(crate) next_volume: AtomicU32,
    pub(crate) voids: Voids,
    pub(crate) refresher: Refresher,
    pub(crate) tree: Tree,
    pub(crate) shards: Shards,
    pub(crate) cache: CacheClock,
    pub(crate) journal: Journal,
    /// Whether a checkpoint might find extents to release.
    pub(crate) reclaimable: AtomicBool,
    pub(crate) rounds_started: AtomicU64,
    // Whoever holds one of these three may take a later one, never an earlier one.
    pub(crate) checkpointing: Mutex<()>,
    pub(crate) space: Mutex<Space>,
    pub(crate) rounds: Mutex<Rounds>,
}

impl<D: Disk, A: Anchor> Store<D, A> {
    /// The ID that the disk got when it was formatted.
    pub fn device(&self) -> DeviceId {
        self.device
    }

    /// Whether it has failed or was closed, and so will never serve again.
    pub fn is_stopped(&self) -> bool {
        self.journal.check().is_err()
    }

    /// Whether the disk has failed a flush or gone away, and so may have dropped writes that it had taken.
    pub fn may_have_lost_cache(&self) -> bool {
        self.journal.may_have_lost_cache()
    }

    /// When it was last salvaged, in seconds since 1970, or zero. Each salvage has a later time than the one before.
    pub fn salvaged_at(&self) -> u64 {
        self.salvaged_at
    }

    /// Waits for the changes that are under way, which shows whether the disk still answers.
    pub async fn catch_up(&self) -> Result<(), Fault> {
        self.journal.catch_up().await
    }

    /// A handle on one volume.
    pub fn volume(self: &Arc<Self>, id: VolumeId) -> Option<Volume<D, A>> {
        Some(Volume::new(Arc::clone(self), self.state_of(id)?))
    }

    pub(crate) fn state_of(&self, id: VolumeId) -> Option<Arc<VolumeState>> {
        self.volumes.read().iter().find(|volume| volume.id == id && volume.check_open().is_ok()).cloned()
    }

    /// Appends a record and waits until it is durable.
    pub(crate) fn log(
        &self,
        admission: &Admission<'_>,
        record: &Record<'_>,
    ) -> impl Future<Output = Result<Durable, Fault>> + use<'_, D, A> {
        self.journal.commit(&self.disk, &self.keys, self.journal.append(admission, record))
    }
}
