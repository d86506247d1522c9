//! Changes to the table of volumes. Each is one checkpoint, and so happens whole or not at all.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use hazel_core::{MAX_SECTORS, VolumeId};

use crate::format::directory::{MAX_VOLUMES, VolumeEntry};
use crate::label::LABEL;
use crate::volume::VolumeState;
use crate::{Anchor, Disk, Fault, Store, VolumeSpec};

impl<D: Disk, A: Anchor> Store<D, A> {
    /// Adds those of these volumes that it lacks, and grows those that are smaller. It leaves out, and returns, any
    /// that is out of bounds, has another protection level by now, or finds the table full.
    ///
    /// Recovery would skip the records of a volume that is not anchored, so none can be used before that.
    pub async fn provide(&self, wanted: &[VolumeSpec]) -> Result<Vec<VolumeId>, Fault> {
        let alone = self.checkpointing.lock().await;
        let (mut changed, mut left_out) = (Vec::new(), Vec::new());
        for spec in wanted {
            match self.list(spec) {
                None => left_out.push(spec.id),
                Some(volume) if volume.spec().sectors < spec.sectors => changed.push(volume),
                Some(_) => {}
            }
        }
        if !changed.is_empty() {
            self.checkpoint_while(&alone, false).await?;
            changed.iter().for_each(|volume| volume.open_as_listed());
        }
        Ok(left_out)
    }

    fn list(&self, spec: &VolumeSpec) -> Option<Arc<VolumeState>> {
        if !(1..=MAX_SECTORS).contains(&spec.sectors) {
            return None;
        }
        let mut volumes = self.volumes.write();
        if let Some(volume) = volumes.iter().find(|volume| volume.id == spec.id) {
            let is_alike = volume.protection == spec.protection;
            return is_alike.then(|| volume.list_at_least(spec.sectors)).map(|()| volume.clone());
        }
        let is_tenants = |id| id != LABEL.id;
        if is_tenants(spec.id)
            && volumes.iter().filter(|volume| is_tenants(volume.id)).count() >= MAX_VOLUMES - 1
        {
            return None;
        }
        let number = self.next_volume.fetch_update(SeqCst, SeqCst, |number| number.checked_add(1)).ok()?;
        let entry = VolumeEntry::blank(number, *spec);
        let volume = VolumeState::new(self.geometry.layout, &entry);
        volume.close();
        Some(volumes.push_mut(volume).clone())
    }

    /// Deletes those of these volumes that it has, and frees their space. Their requests fail from now on.
    pub async fn remove(&self, ids: &[VolumeId]) -> Result<(), Fault> {
        let doomed: Vec<_> =
            self.volumes.read().iter().filter(|volume| ids.contains(&volume.id)).cloned().collect();
        if doomed.is_empty() {
            return self.journal.check();
        }
        let alone = self.checkpointing.lock().await;
        let (mut extents, mut cells) = (Vec::new(), Vec::new());
        for volume in doomed {
            volume.close();
            let _drained = self.shards.lock_volume(self.geometry.layout, volume.number).await;
            self.volumes.write().retain(|other| other.id != volume.id);
            for page in self.shards.take_volume(volume.number) {
                extents.extend(page.extents());
                cells.push(page.cell());
                self.journal.add_pending(page.erase(&self.tree));
            }
        }
        self.checkpoint_while(&alone, false).await?;
        // The lock is kept, since a stopped store counts as drained without it, and its successor reuses these.
        for &extent in &extents {
            self.disk.discard(self.geometry.data(extent)).await;
            // On a disk that never makes us wait, the thread's other tasks would otherwise starve.
            futures_lite::future::yield_now().await;
        }
        let mut space = self.space.lock().await;
        space.release(extents);
        space.release_cells(cells);
        Ok(())
    }
}
