//! The catalog as separate records, so that a store can write only those that a change has touched.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use hazel_core::{DeviceId, VolumeId};
use hazel_trust::{Authority, Policy, SecretBuffer};
use imbl::OrdMap;
use serde::{Deserialize, Serialize};

use super::history::{Age, History};
use super::keys::KeySource;
use super::recovery::Recovery;
use super::{Catalog, Edition};
use crate::records::table::changes;
use crate::sealed_keys::SealedKeys;
use crate::secret::Secret;
use crate::{Device, Machine, Name, Position, Tenant, Volume};

/// One record, or its removal.
#[derive(Serialize, Deserialize)]
pub struct StoredRecord(Kind);

/// In those with two fields, the first tells the records of that kind apart, and the second is absent for a removal.
#[derive(PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case", deny_unknown_fields)]
#[expect(clippy::large_enum_variant, reason = "most records are volumes, which are the largest")]
enum Kind {
    Deployment {
        authority: Authority,
        anchor_secret: Secret,
        policy: Policy,
    },
    Edition {
        serial: u64,
        revision: u64,
        history: Option<(u64, VecDeque<Edition>)>,
        last_restriction: u64,
        awaited_restriction: Option<u64>,
    },
    Recovery {
        recovery: Option<Recovery>,
        unopened: BTreeMap<DeviceId, Vec<SealedKeys>>,
        unlisted: BTreeSet<VolumeId>,
    },
    Machine(Position, Option<Machine>),
    Tenant(Position, Option<Tenant>),
    Device(Position, Option<Device>),
    Volume(Position, Option<Volume>),
    TenantSecret(Name, Option<Secret>),
    Keys(VolumeId, Option<Vec<KeySource>>),
    Age(String, Option<Age>),
    MergedLabel(DeviceId, Option<Edition>),
}

impl StoredRecord {
    /// It replaces any earlier record of this name.
    pub fn name(&self) -> String {
        match &self.0 {
            Kind::Deployment { .. } => "deployment".into(),
            Kind::Edition { .. } => "edition".into(),
            Kind::Recovery { .. } => "recovery".into(),
            Kind::Machine(position, _) => format!("machine {position}"),
            Kind::Tenant(position, _) => format!("tenant {position}"),
            Kind::Device(position, _) => format!("device {position}"),
            Kind::Volume(position, _) => format!("volume {position}"),
            Kind::TenantSecret(tenant, _) => format!("secret {}", tenant.as_str()),
            Kind::Keys(volume, _) => format!("keys {volume}"),
            Kind::Age(name, _) => format!("age {name}"),
            Kind::MergedLabel(device, _) => format!("label {device}"),
        }
    }

    /// Whether it only says that the record of its name is gone.
    pub fn is_removal(&self) -> bool {
        use Kind::{Age, Device, Keys, Machine, MergedLabel, Tenant, TenantSecret, Volume};
        matches!(
            self.0,
            Machine(_, None)
                | Tenant(_, None)
                | Device(_, None)
                | Volume(_, None)
                | TenantSecret(_, None)
                | Keys(_, None)
                | Age(_, None)
                | MergedLabel(_, None)
        )
    }

    /// Whether it has keys that a change may destroy, so that it must be erased once it is replaced.
    pub fn holds_keys(&self) -> bool {
        matches!(
            self.0,
            Kind::Keys(_, Some(_))
                | Kind::TenantSecret(_, Some(_))
                | Kind::Recovery { recovery: Some(_), .. }
        )
    }

    /// Its stored form, with its secrets.
    pub fn encode(&self) -> SecretBuffer {
        SecretBuffer::json(self)
    }

    /// The parser's error is left out, as it may quote a secret.
    pub fn decode(bytes: &[u8]) -> Option<Self> {
        serde_json::from_slice(bytes).ok()
    }
}

fn put<K: Ord + Clone, V: Clone>(map: &mut OrdMap<K, V>, key: K, value: Option<V>) {
    match value {
        Some(value) => map.insert(key, value),
        None => map.remove(&key),
    };
}

impl Catalog {
    /// The kinds of which there is one record each. Every field is named, so that a new one cannot be forgotten.
    fn sole_records(&self) -> [Kind; 3] {
        let Self {
            serial,
            revision,
            authority,
            anchor_secret,
            policy,
            history,
            recovery,
            unopened,
            unlisted,
            last_restriction,
            awaited_restriction,
            machines: _,
            tenants: _,
            devices: _,
            volumes: _,
            tenant_secrets: _,
            salts: _,
        } = self.clone();
        let history =
            history.map(|History { complete_until, recent, labels: _, ages: _ }| (complete_until, recent));
        [
            Kind::Deployment { authority, anchor_secret, policy },
            Kind::Edition { serial, revision, history, last_restriction, awaited_restriction },
            Kind::Recovery { recovery, unopened, unlisted },
        ]
    }

    /// The records in which it differs from `old`, or else all.
    pub fn records_since(&self, old: Option<&Self>) -> Vec<StoredRecord> {
        let known = old.map(Self::sole_records);
        let mut records = Vec::from(self.sole_records());
        records.retain(|record| known.as_ref().is_none_or(|known| !known.contains(record)));

        let empty = Self::new(self.authority.clone(), Vec::new());
        let old = old.unwrap_or(&empty);
        let [history, old_history] = [self, old].map(|catalog| catalog.history.clone().unwrap_or_default());
        records.extend(self.machines.changes_since(&old.machines).map(|(at, row)| Kind::Machine(at, row)));
        records.extend(self.tenants.changes_since(&old.tenants).map(|(at, row)| Kind::Tenant(at, row)));
        records.extend(self.devices.changes_since(&old.devices).map(|(at, row)| Kind::Device(at, row)));
        records.extend(self.volumes.changes_since(&old.volumes).map(|(at, row)| Kind::Volume(at, row)));
        records.extend(
            changes(&old.tenant_secrets, &self.tenant_secrets).map(|(key, it)| Kind::TenantSecret(key, it)),
        );
        records.extend(changes(&old.salts, &self.salts).map(|(key, it)| Kind::Keys(key, it)));
        records.extend(changes(&old_history.ages, &history.ages).map(|(key, it)| Kind::Age(key, it)));
        records.extend(
            changes(&old_history.labels, &history.labels).map(|(key, it)| Kind::MergedLabel(key, it)),
        );
        records.into_iter().map(StoredRecord).collect()
    }

    /// The reverse of [`records_since`](Self::records_since). The records may come in any order.
    pub fn from_records(old: Option<&Self>, records: Vec<StoredRecord>) -> Option<Self> {
        let new = |record: &StoredRecord| match &record.0 {
            Kind::Deployment { authority, .. } => Some(Self::new(authority.clone(), Vec::new())),
            _ => None,
        };
        let mut catalog = old.cloned().or_else(|| records.iter().find_map(new))?;
        records.into_iter().for_each(|record| catalog.put(record.0));
        Some(catalog)
    }

    fn put(&mut self, record: Kind) {
        match record {
            Kind::Deployment { authority, anchor_secret, policy } => {
                (self.authority, self.anchor_secret, self.policy) = (authority, anchor_secret, policy);
            }
            Kind::Edition { serial, revision, history, last_restriction, awaited_restriction } => {
                (self.serial, self.revision) = (serial, revision);
                (self.last_restriction, self.awaited_restriction) = (last_restriction, awaited_restriction);
                let rest = self.history.take().unwrap_or_default();
                self.history =
                    history.map(|(complete_until, recent)| History { complete_until, recent, ..rest });
            }
            Kind::Recovery { recovery, unopened, unlisted } => {
                (self.recovery, self.unopened, self.unlisted) = (recovery, unopened, unlisted);
            }
            Kind::Machine(position, row) => self.machines.apply([(position, row)]),
            Kind::Tenant(position, row) => self.tenants.apply([(position, row)]),
            Kind::Device(position, row) => self.devices.apply([(position, row)]),
            Kind::Volume(position, row) => self.volumes.apply([(position, row)]),
            Kind::TenantSecret(tenant, secret) => put(&mut self.tenant_secrets, tenant, secret),
            Kind::Keys(volume, sources) => put(&mut self.salts, volume, sources),
            Kind::Age(name, age) => put(&mut self.history_mut().ages, name, age),
            Kind::MergedLabel(device, edition) => put(&mut self.history_mut().labels, device, edition),
        }
    }
}
