//! What a catalog knows of its own past, so that it can tell an ancestor from a copy that has come further.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use hazel_core::{DeviceId, random_bytes};
use hazel_trust::Policy;
use imbl::OrdMap;
use serde::{Deserialize, Serialize};

use super::Catalog;
use crate::{Device, Machine, Tenant, Volume};

/// How many changes an old copy can take before a disk's label no longer shows that it is old.
const RECENT: usize = 64;

/// Names one state of the catalog.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Edition {
    pub(crate) serial: u64,
    revision: u64,
}

/// The serials at which a record was made and last changed. Both are zero if that was before histories were kept.
#[derive(Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Age {
    pub(super) made: u64,
    pub(super) changed: u64,
}

/// By the names of the records. That of a disk stays when the disk is removed, to show that it was.
pub(super) type Ages = OrdMap<String, Age>;

#[derive(Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct History {
    /// No edition up to this serial has anything to add.
    pub(super) complete_until: u64,
    /// Nor has any of these later ones.
    pub(super) recent: VecDeque<Edition>,
    /// The last label of each disk that was merged. It had only that disk's part of its edition.
    pub(super) labels: OrdMap<DeviceId, Edition>,
    pub(super) ages: Ages,
}

/// A part of the catalog that is merged as a whole.
pub(super) trait Record: Clone + PartialEq {
    fn name(&self) -> String;

    fn is_same(&self, other: &Self) -> bool {
        self == other
    }
}

impl Record for Policy {
    fn name(&self) -> String {
        "policy".into()
    }
}

impl Record for Machine {
    fn name(&self) -> String {
        format!("machine {}", self.key)
    }
}

impl Record for Tenant {
    fn name(&self) -> String {
        format!("tenant {}", self.name.as_str())
    }
}

pub(super) const DEVICE: &str = "device ";

impl Record for Device {
    fn name(&self) -> String {
        format!("{DEVICE}{}", self.id)
    }

    /// Lists of deleted and vacated volumes are joined, whichever is newer.
    fn is_same(&self, other: &Self) -> bool {
        (&self.name, self.server, self.is_draining, &self.alarm)
            == (&other.name, other.server, other.is_draining, &other.alarm)
    }
}

pub(super) const VOLUME: &str = "volume ";

impl Record for Volume {
    fn name(&self) -> String {
        format!("{VOLUME}{}", self.id)
    }
}

fn note_changes<R: Record>(ages: &mut Ages, [old, new]: [Vec<&R>; 2], serial: u64) {
    let mut old: BTreeMap<_, _> = old.into_iter().map(|record| (record.name(), record)).collect();
    for (name, record) in new.into_iter().map(|record| (record.name(), record)) {
        match old.remove(&name) {
            Some(old) if old.is_same(record) => {}
            Some(_) => ages.entry(name).or_default().changed = serial,
            None => drop(ages.insert(name, Age { made: serial, changed: serial })),
        }
    }
    old.into_keys().for_each(|name| ages.entry(name).or_default().changed = serial);
}

impl Catalog {
    /// Names its present state.
    pub fn edition(&self) -> Edition {
        Edition { serial: self.serial, revision: self.revision }
    }

    pub(super) fn history_mut(&mut self) -> &mut History {
        self.history.get_or_insert_with(|| History { complete_until: self.serial, ..History::default() })
    }

    pub(super) fn age_of(&self, name: &str) -> Option<Age> {
        self.history.as_ref()?.ages.get(name).copied()
    }

    /// Whether it has all that was in that edition, or has done away with it.
    pub fn contains(&self, edition: Edition) -> bool {
        match &self.history {
            None => edition.serial <= self.serial,
            Some(history) => edition.serial <= history.complete_until || history.recent.contains(&edition),
        }
    }

    /// Notes the merge of a disk's label, or else of a whole catalog.
    pub(super) fn note_merged(&mut self, edition: Edition, label_of: Option<DeviceId>) {
        match label_of {
            Some(device) => drop(self.history_mut().labels.insert(device, edition)),
            None => self.history_mut().recent.push_back(edition),
        }
        self.serial = self.serial.max(edition.serial);
    }

    /// Makes it a new edition, and dates the records in which it differs from `old`.
    pub fn count_change(&mut self, old: &Self, now_micros: u64) {
        self.count_merge(now_micros);
        self.note_restriction(old);
        let Self { history: Some(History { ages, .. }), serial, .. } = self else { return };
        note_changes(ages, [vec![&old.policy], vec![&self.policy]], *serial);
        note_changes(ages, self.machines.differences(&old.machines), *serial);
        note_changes(ages, self.tenants.differences(&old.tenants), *serial);
        note_changes(ages, self.devices.differences(&old.devices), *serial);
        let volumes = self.volumes.differences(&old.volumes);
        note_changes(ages, volumes.clone(), *serial);
        for deleted in volumes[0].iter().filter(|volume| self.volumes.get(&volume.id).is_none()) {
            ages.remove(&deleted.name());
        }
    }

    /// Makes it a new edition whose records keep their ages.
    ///
    /// The serial follows the clock, so that a change after a restore counts as later than those that were lost.
    pub fn count_merge(&mut self, now_micros: u64) {
        let is_recovering = self.recovery.is_some();
        self.history_mut();
        self.serial = self.serial.saturating_add(1).max(now_micros);
        self.revision = u64::from_le_bytes(random_bytes());
        let (edition, history) = (self.edition(), self.history_mut());
        history.recent.push_back(edition);
        for dropped in history.recent.drain(..history.recent.len().saturating_sub(RECENT)) {
            if !is_recovering {
                history.complete_until = history.complete_until.max(dropped.serial);
            }
        }
    }

    pub(super) fn forget_deleted_volumes(&mut self) {
        let listed: BTreeSet<_> = self.volumes.iter().map(Record::name).collect();
        let ages = &mut self.history_mut().ages;
        for name in ages.clone().keys().filter(|name| name.starts_with(VOLUME) && !listed.contains(*name)) {
            ages.remove(name);
        }
    }
}
