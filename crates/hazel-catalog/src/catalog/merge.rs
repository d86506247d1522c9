//! Adding the records of a label or a backup to a catalog.
//!
//! Of two records of one thing, the later counts. Whatever their ages, a revocation or a denial stays, a volume
//! never shrinks, its copies are those of the highest epoch, and a key that is at hand is not forgotten.

use std::collections::{BTreeMap, BTreeSet};

use hazel_core::{DeviceId, VolumeId};
use hazel_hosts::HostRule;
use hazel_trust::Policy;
use serde::{Deserialize, Serialize};

use super::Catalog;
use super::history::{Ages, DEVICE, Record, VOLUME};
use super::keys::{KeySource, has_keys};
use crate::secret::Secret;
use crate::{Device, Machine, Name, Row, Table, Tenant, Volume};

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
    fn tables<R: Record + Row>(&mut self, ours: &mut Table<R>, theirs: Vec<R>, keep: impl Fn(&mut R, R)) {
        for mut record in theirs {
            let name = record.name();
            match ours.get_mut(&record.primary_key()) {
                Some(own) => {
                    if self.is_theirs_later(&name) {
                        std::mem::swap(own, &mut record);
                        self.take_age(name);
                    }
                    keep(own, record);
                }
                // It is a disk that was removed.
                None if self.ours.contains_key(&name) && !self.is_theirs_later(&name) => {}
                None => {
                    ours.insert(record);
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
        let ages = self.history.iter().flat_map(|history| &history.ages);
        let ages = ages.filter(|(name, _)| !name.starts_with(VOLUME) || listed.contains(*name));
        let ages = ages.map(|(name, age)| (name.clone(), *age)).collect();
        Records {
            policy: self.policy.clone(),
            machines: self.machines.iter().cloned().collect(),
            tenants: self.tenants.iter().cloned().collect(),
            devices: self.devices.iter().cloned().collect(),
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

        if merge.is_theirs_later(&self.policy.name()) {
            merge.take_age(self.policy.name());
            self.policy = theirs.policy;
        }
        merge.tables(&mut self.machines, theirs.machines, |later, earlier| later.revoked |= earlier.revoked);
        // Recovering a tenant gives it a new key.
        merge.tables(&mut self.tenants, theirs.tenants, |later, earlier| {
            later.revoked |= earlier.revoked && earlier.key == later.key;
            super::archives::merge(&mut later.archives, earlier.archives);
        });

        let listed: BTreeSet<_> = theirs.devices.iter().map(Record::name).collect();
        for name in theirs.ages.keys().filter(|name| name.starts_with(DEVICE) && !listed.contains(*name)) {
            if merge.is_theirs_later(name) {
                self.devices.retain(|device| device.name() != *name);
                merge.take_age(name.clone());
            }
        }
        merge.tables(&mut self.devices, theirs.devices, |later, earlier| {
            let both: BTreeSet<_> = later.deleted.drain(..).chain(earlier.deleted).collect();
            later.deleted.extend(both);
            let both: BTreeSet<_> = later.vacated.drain(..).chain(earlier.vacated).collect();
            later.vacated.extend(both);
        });

        merge.tables(&mut self.volumes, theirs.volumes, |later, earlier| {
            later.size = later.size.max(earlier.size);
            if earlier.placement.epoch > later.placement.epoch {
                later.placement = earlier.placement;
            }
            later.snapshot = later.snapshot.filter(|it| it.time.is_some()).or(earlier.snapshot);
            later.hosts.extend(earlier.hosts.into_iter().filter(|(_, rule)| *rule == HostRule::Denied));
        });
        for (id, state) in keys {
            self.volumes.get_mut(&id).into_iter().for_each(|volume| volume.keys.clone_from(&state));
        }
        self.history_mut().ages = ages;
    }

    /// Settles the keys of each volume in `theirs`, and returns their states.
    ///
    /// A new key is used only once it is in the labels. So if the two have gone separate ways, the higher revision is
    /// the one that data was written under.
    fn merge_keys(&mut self, theirs: &Records) -> BTreeMap<VolumeId, crate::KeyState> {
        let (mut states, mut replaced) = (BTreeMap::new(), Vec::<(_, Vec<_>)>::new());
        for volume in &theirs.volumes {
            let ours = self.volumes.get(&volume.id);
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
        self.volumes
            .retain(|it| !deleted.contains(&it.id) && it.placement.devices().all(|it| devices.contains(&it)));
        let is_back = |device, id: &_| self.volumes.get(id).is_some_and(|it| it.placement.uses(device));
        self.devices.update_where(
            |it| it.vacated.iter().any(|id| is_back(it.id, id)),
            |Device { id: device, vacated, .. }| vacated.retain(|id| !is_back(*device, id)),
        );
        for id in self.salts.clone().keys().filter(|id| self.volumes.get(id).is_none()) {
            self.salts.remove(id);
        }
        self.forget_deleted_volumes();
        // A relative may have a key that a snapshot or a clone lacks.
        if self.volumes.iter().any(|volume| !self.missing(volume).is_empty()) {
            self.fill_in(&self.keyring(None));
        }

        for tenant in self.tenants.iter() {
            self.tenant_secrets.entry(tenant.name.clone()).or_insert_with(Secret::random);
        }
        let is_orphan =
            |volume: &Volume| self.tenants.get(&volume.tenant).is_some_and(|tenant| tenant.revoked);
        self.volumes.update_where(is_orphan, |volume| volume.attachments.clear());

        let mut volumes: Vec<_> = self.volumes.iter().collect();
        volumes.sort_by_cached_key(|volume| self.age_of(&volume.name()).unwrap_or_default().made);
        let mut taken = BTreeSet::new();
        let older = volumes.into_iter().rev().filter(|volume| !taken.insert((&volume.tenant, &volume.name)));
        let older: BTreeSet<_> = older.map(|volume| volume.id).collect();
        self.volumes.update_where(|it| older.contains(&it.id), |it| it.name = set_apart(&it.name, it.id));

        let mut taken = BTreeSet::new();
        let later: BTreeSet<_> =
            self.devices.iter().filter(|it| !taken.insert(&it.name)).map(|it| it.id).collect();
        self.devices.update_where(|it| later.contains(&it.id), |it| it.name = set_apart(&it.name, it.id));
    }
}
