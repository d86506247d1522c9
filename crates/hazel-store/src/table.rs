//! The table of volumes, and changes to it.

use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicI64, AtomicU32};

use hazel_core::{Layout, MAX_SECTORS, ShortId, VolumeId};
use parking_lot::RwLock;

use crate::VolumeSpec;
use crate::format::tree::Top;
use crate::format::tree::{MAX_VOLUMES, VolumeEntry};
use crate::label::LABEL;
use crate::space::{Allocator, UnusedReservations};
use crate::volume::VolumeState;

pub(crate) struct Table {
    /// In order of their numbers.
    pub(crate) volumes: RwLock<Vec<Arc<VolumeState>>>,
    next_number: AtomicU32,
    /// The sectors that the leaves of all volumes count.
    folded: AtomicI64,
    pub(crate) unused_reservations: UnusedReservations,
    /// Held while volumes are added or marked as deleted. It is taken before the tree.
    pub(crate) changing: tokio::sync::Mutex<()>,
    /// Held while deleted volumes are emptied.
    pub(crate) purging: tokio::sync::Mutex<()>,
}

impl Table {
    pub(crate) fn new(layout: Layout, entries: &[VolumeEntry], next_number: u32) -> Self {
        let unused_reservations = UnusedReservations::default();
        let volumes = RwLock::new(
            entries
                .iter()
                .map(|entry| VolumeState::new(layout, entry, unused_reservations.clone()))
                .collect(),
        );
        Self {
            volumes,
            next_number: next_number.into(),
            folded: 0.into(),
            unused_reservations,
            changing: Default::default(),
            purging: Default::default(),
        }
    }

    pub(crate) fn all(&self) -> Vec<Arc<VolumeState>> {
        self.volumes.read().clone()
    }

    pub(crate) fn entries(&self) -> Vec<VolumeEntry> {
        self.volumes.read().iter().map(|volume| volume.entry()).collect()
    }

    pub(crate) fn next_number(&self) -> u32 {
        self.next_number.load(SeqCst)
    }

    pub(crate) fn numbered(&self, number: u32) -> Option<Arc<VolumeState>> {
        let volumes = self.volumes.read();
        volumes.get(volumes.binary_search_by_key(&number, |volume| volume.number).ok()?).cloned()
    }

    pub(crate) fn open(&self, id: VolumeId) -> Option<Arc<VolumeState>> {
        self.volumes.read().iter().find(|volume| volume.id == id && volume.check_open().is_ok()).cloned()
    }

    pub(crate) fn children_of(&self, number: u32) -> Vec<Arc<VolumeState>> {
        self.volumes.read().iter().filter(|volume| volume.parent() == Some(number)).cloned().collect()
    }

    /// The open volume with this ID that is in the same family tree as `volume`.
    pub(crate) fn relative(&self, volume: &VolumeState, id: ShortId) -> Option<Arc<VolumeState>> {
        let oldest = |volume: &VolumeState| {
            std::iter::successors(Some(volume.number), |&it| self.numbered(it)?.parent())
                .take(MAX_VOLUMES)
                .last()
        };
        let is_named = |other: &&Arc<VolumeState>| other.id.short() == id && other.check_open().is_ok();
        let named: Vec<_> = self.volumes.read().iter().filter(is_named).cloned().collect();
        named.into_iter().find(|other| other.number != volume.number && oldest(other) == oldest(volume))
    }

    /// The index of a volume that is frozen.
    pub(crate) fn frozen_index(&self, number: u32) -> Option<Top> {
        Some(self.numbered(number)?.frozen()?.index)
    }

    /// Notes that a volume has more sectors `allocated`, and that its leaves count more as `folded`.
    pub(crate) fn count(&self, volume: u32, allocated: i64, folded: i64) {
        self.numbered(volume).inspect(|volume| volume.add_allocated(allocated));
        self.folded.fetch_add(folded, Relaxed);
    }

    /// About how many more sectors the volumes will have once all changes are folded.
    pub(crate) fn unfolded(&self) -> i64 {
        let allocated: u64 = self.volumes.read().iter().map(|volume| volume.allocated()).sum();
        allocated.cast_signed() - self.folded.load(Relaxed)
    }

    /// Finds a volume, or adds it as closed.
    pub(crate) fn list(
        &self,
        layout: Layout,
        allocator: &Allocator,
        spec: &VolumeSpec,
    ) -> Option<Arc<VolumeState>> {
        if !(1..=MAX_SECTORS).contains(&spec.sectors) {
            return None;
        }
        let mut volumes = self.volumes.write();
        if let Some(volume) =
            volumes.iter().find(|volume| volume.id == spec.id && !volume.is_deleted.load(SeqCst))
        {
            let is_alike = volume.protection == spec.protection && volume.frozen().is_none();
            return is_alike.then(|| volume.list_at_least(spec.sectors)).map(|()| volume.clone());
        }
        let tenants = || volumes.iter().filter(|volume| volume.id != LABEL.id).count();
        if spec.id != LABEL.id && tenants() >= MAX_VOLUMES - 1
            || !allocator.lock().list_volumes(volumes.len() + 1)
        {
            return None;
        }
        let number = self.next_number.fetch_update(SeqCst, SeqCst, |number| number.checked_add(1)).ok()?;
        let volume =
            VolumeState::new(layout, &VolumeEntry::blank(number, *spec), self.unused_reservations.clone());
        volume.close();
        Some(volumes.push_mut(volume).clone())
    }
}
