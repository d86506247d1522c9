//! How a catalog that may be old catches up: from backups, and from the label of each disk.

use std::collections::BTreeSet;

use hazel_core::{DeviceId, VolumeId};
use serde::{Deserialize, Serialize};

use super::currency::outrank_lost_epochs;
use super::history::{DEVICE, Record};
use super::{Catalog, Edition};
use crate::label::Body;
use crate::sealed_keys::SealedKeys;
use crate::secret::{Keyring, Secret};
use crate::{Device, Refusal, Volume};

/// It lasts until every disk has shown its label, or was removed.
#[derive(Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Recovery {
    /// The disks that have.
    heard: BTreeSet<DeviceId>,
    /// Set from a restore until the first label, while nothing shows which tenants have been revoked.
    is_blind: bool,
    /// The private keys of the backups that were restored. They open the keys in labels, and go when this ends.
    backup_keys: Vec<Secret>,
    /// The keys of volumes that a label has shown to be gone. Another label may yet show that they have only moved.
    #[serde(default, skip_serializing_if = "Keyring::is_empty")]
    spare_keys: Keyring,
    /// The volumes whose tenants have said which copy is current.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    vouched: BTreeSet<VolumeId>,
}

impl Catalog {
    pub(crate) fn is_recovering(&self) -> bool {
        self.recovery.is_some()
    }

    /// The disks whose labels may hold what it lacks.
    pub fn awaited(&self) -> impl Iterator<Item = &Device> {
        self.recovery
            .iter()
            .flat_map(|recovery| self.devices.iter().filter(|device| !recovery.heard.contains(&device.id)))
    }

    /// A mirrored volume waits for every disk, since any may have the label which shows that the others were dropped.
    pub(super) fn awaited_for(&self, volume: &Volume) -> Option<&Device> {
        let is_vouched = self.recovery.as_ref()?.vouched.contains(&volume.id);
        let needs_all = volume.placement.is_mirrored() && volume.snapshot.is_none() && !is_vouched;
        self.awaited().find(|device| needs_all || volume.placement.is_current_on(device.id))
    }

    pub(super) fn check_heard(&self, volume: &Volume) -> Result<(), Refusal> {
        let Some(Device { name, .. }) = self.awaited_for(volume) else { return Ok(()) };
        let way_out = match volume.placement.is_mirrored() {
            true => "; if that is gone for good, `hazelctl volume promote` says which copy to serve",
            false => "",
        };
        Err(Refusal::unavailable(format!(
            "the catalog may be old, and waits for the label of disk {name:?}{way_out}"
        )))
    }

    pub(super) fn vouch_for(&mut self, volume: VolumeId) {
        self.recovery.iter_mut().for_each(|recovery| _ = recovery.vouched.insert(volume));
    }

    /// Sets the keys of the volumes aside that a merge has removed from `before`, and gives back those that it has added.
    fn keep_spare_keys(&mut self, before: &Self) {
        let gone = before.keyring_of(before.volumes.iter().filter(|it| self.volumes.get(&it.id).is_none()));
        let Some(recovery) = &mut self.recovery else { return };
        recovery.spare_keys.extend(gone);
        let spare = recovery.spare_keys.clone();
        if !spare.is_empty() {
            self.fill_in(&spare);
        }
    }

    pub(super) fn check_not_blind(&self) -> Result<(), Refusal> {
        match self.recovery.as_ref().is_some_and(|recovery| recovery.is_blind) {
            true => Err(Refusal::unavailable(
                "the catalog was restored, and waits for a disk's label; start a storage server",
            )),
            false => Ok(()),
        }
    }

    /// Whether a label of this device and edition may add anything.
    pub fn is_news(&self, device: DeviceId, edition: Edition) -> bool {
        let was_ever_listed =
            self.device(device).is_ok() || self.age_of(&format!("{DEVICE}{device}")).is_some();
        let was_merged = self.history.as_ref().is_some_and(|it| it.labels.get(&device) == Some(&edition));
        !(self.contains(edition) || was_merged) || !was_ever_listed
    }

    /// The sealed keys that its next label must carry on, since it lacks some of them.
    pub(crate) fn unopened(&self, device: DeviceId) -> &[SealedKeys] {
        self.unopened.get(&device).map_or(&[], Vec::as_slice)
    }

    /// Makes a backup's catalog that of a store which has none.
    pub fn start_recovery(&mut self, backup_key: Option<&Secret>) {
        if self.recovery.is_none() {
            self.history_mut().complete_until = self.serial;
        }
        let mut backup_keys = self.recovery.take().map(|recovery| recovery.backup_keys).unwrap_or_default();
        backup_keys.extend(backup_key.cloned());
        self.recovery = Some(Recovery { is_blind: true, backup_keys, ..Recovery::default() });
    }

    /// Adds what a backup has and it lacks.
    pub fn merge_backup(&mut self, backup: &Self, backup_key: Option<&Secret>) {
        let (is_news, mut records) = (!self.contains(backup.edition()), backup.records(None));
        // Disks that had no labels yet could not say what they hold.
        let is_wanted = |theirs: &Volume| match self.volumes.get(&theirs.id) {
            Some(ours) => theirs.keys.revision > ours.keys.revision || theirs.size > ours.size,
            None => self.unlisted.contains(&theirs.id),
        };
        records.volumes.retain(|volume| is_news || is_wanted(volume));
        if is_news || !records.volumes.is_empty() {
            self.recovery.get_or_insert_default().heard.clear();
            let before = self.clone();
            self.merge(records, is_news);
            self.note_merged(backup.edition(), None);
            self.tidy();
            self.keep_spare_keys(&before);
            self.unlisted.retain(|id| self.volumes.get(id).is_none());
        }
        if let Some((recovery, key)) = self.recovery.as_mut().zip(backup_key)
            && !recovery.backup_keys.contains(key)
        {
            recovery.backup_keys.push(key.clone());
        }
        self.fill_in(&backup.keyring(None));
        let sealed: Vec<_> =
            self.unopened.values().chain(backup.unopened.values()).flatten().cloned().collect();
        self.open_keys(&sealed, backup_key.cloned().as_slice());
    }

    fn open_keys(&mut self, sealed: &[SealedKeys], backup_keys: &[Secret]) {
        let opened = sealed.iter().filter_map(|sealed| backup_keys.iter().find_map(|key| sealed.open(key)));
        self.fill_in(&opened.flatten().collect());
    }

    /// Takes in what a disk has shown: the volumes that it holds, and its label if that is [news](Self::is_news).
    pub fn hear(&mut self, device: DeviceId, held: &[VolumeId], news: Option<(Edition, Body)>) {
        let held: BTreeSet<_> = held.iter().collect();
        let recovery = self.recovery.get_or_insert_default();
        recovery.heard.insert(device);
        recovery.is_blind = false;
        let backup_keys = recovery.backup_keys.clone();

        if let Some((edition, Body { records, keys })) = news {
            let listed: BTreeSet<_> = records.volumes.iter().map(|volume| volume.id).collect();
            let before = self.clone();
            self.merge(records, true);
            self.note_merged(edition, Some(device));
            // A volume gets onto a disk only after it is in the label. One that is in neither was deleted, unless it
            // is newer than the label, or its copy here is, or it has left this disk.
            let is_deleted = |volume: &&Volume| {
                let made = self.age_of(&volume.name()).unwrap_or_default().made;
                let copy = volume.placement.copy_on(device);
                !listed.contains(&volume.id)
                    && !held.contains(&volume.id)
                    && made <= edition.serial
                    && copy.is_some_and(|copy| copy.is_current() && copy.added < edition.serial)
            };
            let deleted: BTreeSet<_> =
                self.volumes_on(Some(device)).filter(is_deleted).map(|it| it.id).collect();
            self.volumes.retain(|volume| !deleted.contains(&volume.id));
            self.tidy();
            self.keep_spare_keys(&before);

            let carried = self.unopened.entry(device).or_default();
            carried.retain(|sealed| !keys.contains(sealed));
            carried.extend(keys.iter().cloned());
            self.open_keys(&keys, &backup_keys);
        }

        let listed: BTreeSet<_> = self.volumes.iter().map(|volume| volume.id).collect();
        let unlisted = held.into_iter().filter(|id| !listed.contains(id) && !self.is_deleted(**id));
        self.unlisted.extend(unlisted.copied().collect::<Vec<_>>());
        self.end_recovery_if_done();
    }

    pub(super) fn end_recovery_if_done(&mut self) {
        if self.recovery.as_ref().is_some_and(|recovery| !recovery.is_blind)
            && self.awaited().next().is_none()
        {
            self.recovery = None;
            let serial = self.serial;
            self.volumes.update_where(
                |it| it.snapshot.is_none() && it.placement.is_mirrored(),
                |volume| outrank_lost_epochs(volume, serial),
            );
            self.dismiss_idle_doubt();
            self.history_mut().complete_until = self.serial;
        }
    }
}
