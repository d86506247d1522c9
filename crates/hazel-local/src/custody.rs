//! What a gateway does for a broker that has lost keys which the gateway still holds.

use std::collections::BTreeMap;

use hazel_catalog::{Change, View, Volume};
use hazel_control::{BrokerError, CatalogWatcher};
use hazel_core::{VolumeId, VolumeKeys};

/// Gives the broker those of a volume's keys that it says it lacks.
pub(crate) async fn hand_back(
    watcher: &CatalogWatcher,
    volume: &Volume,
    keys: &VolumeKeys,
) -> Result<(), BrokerError> {
    let lacking = keys.generations().iter().filter(|(number, _)| volume.keys.missing.contains(number));
    let changes: Vec<_> = lacking.map(|(_, key)| Change::ReturnKey { key: key.clone() }).collect();
    if changes.is_empty() { Ok(()) } else { watcher.broker().apply(changes).await }
}

/// The keys of volumes that have left the catalog while that may be an old copy. They may be the last ones.
#[derive(Default)]
pub(crate) struct Custody {
    keys: BTreeMap<VolumeId, VolumeKeys>,
    history: History,
}

/// The latest serial of the views so far.
#[derive(Default)]
pub(crate) struct History(u64);

impl History {
    /// A view with no serial is that of a broker which denies this gateway.
    pub(crate) fn may_be_old(&mut self, view: &View) -> bool {
        self.0 = self.0.max(view.serial);
        view.is_recovering || (1..self.0).contains(&view.serial)
    }
}

impl Custody {
    pub(crate) fn keep_if_in_doubt(&mut self, view: &View, volume: VolumeId, keys: VolumeKeys) {
        if self.history.may_be_old(view) {
            self.keys.insert(volume, keys);
        }
    }

    /// Erases the keys that the catalog has shown to be of no use, now that it is up to date.
    pub(crate) fn follow(&mut self, view: &View) {
        if !self.history.may_be_old(view) {
            self.keys.retain(|&id, _| view.volume(id).is_some_and(|volume| !volume.keys.missing.is_empty()));
        }
    }

    pub(crate) fn keys_of(&self, volume: VolumeId) -> Option<VolumeKeys> {
        self.keys.get(&volume).cloned()
    }
}
