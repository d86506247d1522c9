//! The keys of volumes: where each comes from, which are missing, and which are safe from a loss of the store.

use std::collections::BTreeSet;

use hazel_core::{DeviceId, Key, KeyDomain, Protection, VolumeId, VolumeKeys};
use serde::{Deserialize, Serialize};

use super::Catalog;
use crate::sealed_keys::Recipients;
use crate::secret::{Keyring, Secret};
use crate::{KeyState, Refusal, Volume};

/// What the catalog has of one generation's key.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(untagged, deny_unknown_fields)]
pub(super) enum KeySource {
    /// Its random part. The rest is its tenant's secret.
    Salt(Secret),
    /// The whole key: another volume made it, or a catalog that is lost. Until such a one turns up, only its fingerprint
    /// is known.
    Recovered { fingerprint: String, key: Option<Secret> },
}

/// A name for a secret, from which nothing follows about it.
fn fingerprint(secret: &Key) -> String {
    base16ct::lower::encode_string(&secret.derive(&[b"hazel fingerprint"]).expose()[..16])
}

pub(super) fn has_keys(volume: &Volume) -> bool {
    volume.settings.protection != Protection::None
}

impl Catalog {
    pub(super) fn sources(&self, volume: &Volume) -> &[KeySource] {
        self.salts.get(&volume.id).map_or(&[], Vec::as_slice)
    }

    fn key(&self, volume: &Volume, source: &KeySource) -> Option<Key> {
        match source {
            KeySource::Salt(salt) => {
                let domain_key = self.tenant_secrets.get(&volume.tenant)?.0.for_domain(volume.key_domain);
                Some(domain_key.for_volume(volume.id, &salt.0))
            }
            KeySource::Recovered { key, .. } => key.as_ref().map(|key| Key::clone(&key.0)),
        }
    }

    pub(super) fn fingerprint_of(&self, volume: &Volume, source: &KeySource) -> String {
        match source {
            KeySource::Recovered { fingerprint, .. } => fingerprint.clone(),
            KeySource::Salt(_) => self.key(volume, source).as_ref().map(fingerprint).unwrap_or_default(),
        }
    }

    /// The same key, for a snapshot or a clone of `volume`.
    pub(super) fn copy_of(&self, volume: &Volume, source: &KeySource) -> KeySource {
        let key = self.key(volume, source).map(|key| Secret(key.into()));
        KeySource::Recovered { fingerprint: self.fingerprint_of(volume, source), key }
    }

    /// The generations whose keys it lacks.
    pub(super) fn missing(&self, volume: &Volume) -> Vec<u8> {
        let generations = volume.keys.generations.iter().zip(self.sources(volume));
        generations
            .filter(|(_, it)| matches!(it, KeySource::Recovered { key: None, .. }))
            .map(|(&number, _)| number)
            .collect()
    }

    /// The keys that it has, and which those are. Absent if it lacks the current one.
    pub(super) fn keys(&self, volume: &Volume) -> Option<(KeyState, VolumeKeys)> {
        let generations = volume.keys.generations.iter().zip(self.sources(volume));
        let keys: Vec<_> =
            generations.filter_map(|(&number, it)| Some((number, self.key(volume, it)?))).collect();
        let state =
            KeyState { generations: keys.iter().map(|(number, _)| *number).collect(), ..volume.keys.clone() };
        Some((state, VolumeKeys::new(volume.keys.current, keys)?))
    }

    /// Absent too while a label may still show that they are out of date.
    pub fn keys_of(&self, id: VolumeId) -> Option<VolumeKeys> {
        let volume = self.volumes.get(&id).filter(|volume| self.awaited_for(volume).is_none())?;
        Some(self.keys(volume)?.1)
    }

    /// Refuses a domain that no volume has.
    pub fn check_key_domain(&self, domain: KeyDomain) -> Result<(), Refusal> {
        // The newest are the likeliest to be attached.
        let is_known = self.volumes.iter().rev().any(|volume| volume.key_domain == domain);
        is_known
            .then_some(())
            .ok_or_else(|| Refusal::not_found(format!("no volume has the key domain {domain}")))
    }

    /// Those that it has, of the volumes on one device or on all.
    pub(crate) fn keyring(&self, device: Option<DeviceId>) -> Keyring {
        self.keyring_of(self.volumes_on(device))
    }

    pub(super) fn keyring_of<'a>(&self, volumes: impl Iterator<Item = &'a Volume>) -> Keyring {
        let volumes = volumes.filter(|volume| has_keys(volume));
        let keys =
            volumes.flat_map(|volume| self.sources(volume).iter().filter_map(|it| self.key(volume, it)));
        keys.map(|key| (fingerprint(&key), Secret(key.into()))).collect()
    }

    /// Takes those of these keys that it lacks.
    pub(super) fn fill_in(&mut self, keys: &Keyring) {
        for volume in self.volumes.keys_where(|volume| !self.missing(volume).is_empty()) {
            for source in self.salts.get_mut(&volume).into_iter().flatten() {
                if let KeySource::Recovered { fingerprint, key: key @ None } = source {
                    *key = keys.get(fingerprint).cloned();
                }
            }
        }
        let lacking = self.volumes.iter().filter(|volume| !self.missing(volume).is_empty());
        let devices: BTreeSet<_> = lacking.flat_map(|volume| volume.placement.devices()).collect();
        self.unopened.retain(|device, _| devices.contains(device));
    }

    /// Only a key that the catalog knows by its fingerprint is taken, so the gateway need not be believed.
    pub(super) fn return_key(&mut self, key: &Key) {
        self.fill_in(&[(fingerprint(key), Secret(key.clone().into()))].into());
    }

    /// What a backup's receipts call the keys that it has.
    pub fn fingerprints(&self) -> impl Iterator<Item = (VolumeId, String)> {
        let name = |source: &KeySource| match source {
            KeySource::Salt(salt) => fingerprint(&salt.0),
            KeySource::Recovered { fingerprint, .. } => fingerprint.clone(),
        };
        self.salts.iter().flat_map(move |(volume, sources)| sources.iter().map(move |it| (*volume, name(it))))
    }

    /// The volumes that a loss of the store would cost, given these receipts.
    ///
    /// There are none once a backup can open labels: each key is in it, or was in a label before its first use.
    pub fn unsaved(&self, saved: &BTreeSet<String>) -> impl Iterator<Item = &Volume> + use<'_> {
        let are_labelled = Recipients::from_receipts(&self.label_key(), saved).current().next().is_some();
        let lacking =
            self.fingerprints().take_while(|_| !are_labelled).filter(|(_, name)| !saved.contains(name));
        let lacking: BTreeSet<_> = lacking.map(|(id, _)| id).collect();
        self.volumes
            .iter()
            .filter(move |it| has_keys(it) && it.snapshot.is_none() && lacking.contains(&it.id))
    }
}
