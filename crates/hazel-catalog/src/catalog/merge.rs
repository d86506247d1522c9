//! Adding the records of a label or a backup to a catalog.
//!
//! Of two records of one thing, the later counts. Whatever their ages, a revocation or a denial stays, a volume
//! never shrinks, and a key that is at hand is not forgotten.

use std::collections::{BTreeMap, BTreeSet};

use hazel_core::{DeviceId, VolumeId};
use hazel_hosts::HostRule;
use hazel_trust::Policy;
use serde::{Deserialize, Serialize};

use super::history::{Ages, DEVICE, Record};
use super::keys::{KeySource, has_keys};
use super::{Catalog, Secret};
use crate::{Device, Machine, Name, Tenant, Volume};

/// A catalog without its keys, and perhaps without the volumes of other disks.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Records {
    policy: Policy,
    machines: Vec<Machine>,
    tenants: Vec<Tenant>,
    devices: Vec<Device>,
    pub(super) volumes: Vec<Volume>,
    /// Those of each volume's keys, in the order of the generations.
    fingerprints: BTreeMap<VolumeId, Vec<String>>,
    ages: Ages,
    last_restriction: u64,
}

struct Merge<'a> {
    ours: &'a mut Ages,
    theirs: &'a Ages,
    /// Records from before histories were kept all have the same age.
    theirs_win_ties: bool,
}

impl Merge<'_> {
    fn is_theirs_later(&self, name: &str) -> bool {
        let [ours, theirs] =
            [&*self.ours, self.theirs].map(|ages| ages.get(name).map_or(0, |age| age.changed));
        theirs > ours || theirs == ours && self.theirs_win_ties
    }

    fn take_age(&mut self, name: String) {
        self.ours.extend(self.theirs.get(&name).map(|&age| (name, age)));
    }

    /// `keep` carries over to the later record what must not be lost with the earlier.
    fn lists<R: Record>(&mut self, ours: &mut Vec<R>, theirs: Vec<R>, keep: impl Fn(&mut R, R)) {
        let places: BTreeMap<_, _> = ours.iter().map(Record::name).zip(0..).collect();
        for mut record in theirs {
            let name = record.name();
            match places.get(&name) {
                Some(&place) => {
                    if self.is_theirs_later(&name) {
                        std::mem::swap(&mut ours[place], &mut record);
                        self.take_age(name);
                    }
                    keep(&mut ours[place], record);
                }
                // It is a disk that was removed.
                None if self.ours.contains_key(&name) && !self.is_theirs_later(&name) => {}
                None => {
                    ours.push(record);
                    self.take_age(name);
                }
            }
        }
    }
}

/// A name for the older of two things that have the same one.
fn set_apart(name: &Name, id: impl std::fmt::Display) -> Name {
    let name = name.as_str();
    format!("{}.{id}", &name[..name.floor_char_boundary(200)]).parse().expect("it is short and printable")
}

impl Catalog {
    pub(super) fn volumes_on(&self, device: Option<DeviceId>) -> impl Iterator<Item = &Volume> {
        self.volumes.iter().filter(move |volume| device.is_none_or(|device| volume.placement.uses(device)))
    }

    /// With the volumes on one device, or on all.
    pub fn records(&self, device: Option<DeviceId>) -> Records {
        let volumes: Vec<_> = self.volumes_on(device).cloned().collect();
        let fingerprints =
            |volume: &Volume| self.sources(volume).iter().map(|it| self.fingerprint_of(volume, it)).collect();
        let listed: BTreeSet<_> = volumes.iter().map(Record::name).collect();
        let mut ages = self.history.as_ref().map(|history| history.ages.clone()).unwrap_or_default();
        ages.retain(|name, _| !name.starts_with("volume ") || listed.contains(name));
        Records {
            policy: self.policy.clone(),
            machines: self.machines.clone(),
            tenants: self.tenants.clone(),
            devices: self.devices.clone(),
            fingerprints: volumes.iter().map(|volume| (volume.id, fingerprints(volume))).collect(),
            volumes,
            ages,
            last_restriction: self.last_restriction,
        }
    }

    /// Volumes that are only in `self` stay. Call [`tidy`](Self::tidy) afterwards.
    pub(super) fn merge(&mut self, theirs: Records, theirs_win_ties: bool) {
        let keys = self.merge_keys(&theirs);
        self.learn_restrictions(theirs.last_restriction);
        let mut ages = std::mem::take(&mut self.history_mut().ages);
        let mut merge = Merge { ours: &mut ages, theirs: &theirs.ages, theirs_win_ties };

        let mut policies = vec![self.policy.clone()];
        merge.lists(&mut policies, vec![theirs.policy], |_, _| {});
        self.policy = policies.remove(0);
        merge.lists(&mut self.machines, theirs.machines, |later, earlier| later.revoked |= earlier.revoked);
        // Recovering a tenant gives it a new key.
        merge.lists(&mut self.tenants, theirs.tenants, |later, earlier| {
            later.revoked |= earlier.revoked && earlier.key == later.key
        });

        let listed: BTreeSet<_> = theirs.devices.iter().map(Record::name).collect();
        for name in theirs.ages.keys().filter(|name| name.starts_with(DEVICE) && !listed.contains(*name)) {
            if merge.is_theirs_later(name) {
                self.devices.retain(|device| device.name() != *name);
                merge.take_age(name.clone());
            }
        }
        merge.lists(&mut self.devices, theirs.devices, |later, earlier| {
            let both: BTreeSet<_> = later.deleted.drain(..).chain(earlier.deleted).collect();
            later.deleted.extend(both);
        });

        merge.lists(&mut self.volumes, theirs.volumes, |later, earlier| {
            later.size = later.size.max(earlier.size);
            later.hosts.extend(earlier.hosts.into_iter().filter(|(_, rule)| *rule == HostRule::Denied));
        });
        for volume in &mut self.volumes {
            keys.get(&volume.id).into_iter().for_each(|state| volume.keys.clone_from(state));
        }
        self.history_mut().ages = ages;
    }

    /// Settles the keys of each volume in `theirs`, and returns their states.
    ///
    /// A new key is used only once it is in the labels. So if the two have gone separate ways, the higher revision is
    /// the one that data was written under.
    fn merge_keys(&mut self, theirs: &Records) -> BTreeMap<VolumeId, crate::KeyState> {
        let ours: BTreeMap<_, _> = self.volumes.iter().map(|volume| (volume.id, volume)).collect();
        let (mut states, mut replaced) = (BTreeMap::new(), Vec::new());
        for volume in &theirs.volumes {
            let ours = ours.get(&volume.id).copied();
            if let Some(ours) = ours.filter(|ours| ours.keys.revision > volume.keys.revision) {
                states.insert(volume.id, ours.keys.clone());
                continue;
            }
            let source = |fingerprint: &String| {
                let is_it = |ours, source: &&KeySource| self.fingerprint_of(ours, source) == *fingerprint;
                match ours.and_then(|ours| self.sources(ours).iter().find(|source| is_it(ours, source))) {
                    Some(source) => source.clone(),
                    None if has_keys(volume) => {
                        KeySource::Recovered { fingerprint: fingerprint.clone(), key: None }
                    }
                    None => KeySource::Salt(Secret::random()),
                }
            };
            replaced.push((
                volume.id,
                theirs.fingerprints.get(&volume.id).into_iter().flatten().map(source).collect(),
            ));
            states.insert(volume.id, volume.keys.clone());
        }
        self.salts.extend(replaced);
        states
    }

    /// Brings back the rules that every change keeps, and a merge may break.
    pub(super) fn tidy(&mut self) {
        let devices: BTreeSet<_> = self.devices.iter().map(|device| device.id).collect();
        let deleted: BTreeSet<_> = self.devices.iter().flat_map(|device| &device.deleted).collect();
        self.volumes.retain(|it| {
            !deleted.contains(&it.id) && it.placement.devices().iter().all(|it| devices.contains(it))
        });
        let listed: BTreeSet<_> = self.volumes.iter().map(|volume| volume.id).collect();
        self.salts.retain(|id, _| listed.contains(id));
        self.forget_deleted_volumes();

        for tenant in &self.tenants {
            self.tenant_secrets.entry(tenant.name.clone()).or_insert_with(Secret::random);
            let own = self.volumes.iter_mut().filter(|volume| tenant.revoked && volume.tenant == tenant.name);
            own.for_each(|volume| volume.attachments.clear());
        }

        let ages = self.history_mut().ages.clone();
        let made = |name: String| ages.get(&name).map_or(0, |age| age.made);
        let mut volumes: Vec<_> = self.volumes.iter_mut().collect();
        volumes.sort_by_cached_key(|volume| made(Record::name(&**volume)));
        let mut taken = BTreeSet::new();
        for volume in volumes.into_iter().rev() {
            if !taken.insert((volume.tenant.clone(), volume.name.clone())) {
                volume.name = set_apart(&volume.name, volume.id);
            }
        }
        let mut taken = BTreeSet::new();
        for device in self.devices.iter_mut().filter(|device| !taken.insert(device.name.clone())) {
            device.name = set_apart(&device.name, device.id);
        }
    }
}
