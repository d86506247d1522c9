//! All that the broker knows of a deployment, with the secrets behind every key. No I/O.
//!
//! A backup has it as one JSON object, and a store as separate [records](StoredRecord).

mod admit;
mod archives;
mod currency;
mod history;
mod imports;
mod keys;
mod members;
mod merge;
mod moves;
mod placing;
mod recovery;
mod reservations;
mod schedules;
mod snapshots;
mod stored;
mod suspension;
#[cfg(test)]
mod tests;
mod view;
mod volumes;

use std::collections::{BTreeMap, BTreeSet};

use hazel_core::{DeviceId, Key, VolumeId};
use hazel_trust::{Authority, Policy};
use imbl::OrdMap;
use serde::{Deserialize, Serialize};

pub use self::admit::Member;
pub use self::history::Edition;
use self::history::History;
use self::keys::KeySource;
pub(crate) use self::merge::Records;
use self::recovery::Recovery;
pub use self::stored::StoredRecord;
pub use self::suspension::SUSPENDED;
pub use self::view::CommonRecords;
use crate::sealed_keys::SealedKeys;
pub(crate) use crate::secret::Keyring;
use crate::secret::Secret;
use crate::{Device, Machine, Name, Refusal, Table, Tenant, Volume};

/// Everything that the broker knows of a deployment. A change is made on a copy, which is cheap, and then takes its place.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Catalog {
    /// Rises with each change.
    pub(crate) serial: u64,
    /// Random for each change, so that it differs after a restore too.
    pub revision: u64,
    /// Signs every certificate of the deployment.
    pub authority: Authority,
    anchor_secret: Secret,
    policy: Policy,
    /// Oldest first.
    pub machines: Table<Machine>,
    /// Oldest first.
    pub tenants: Table<Tenant>,
    /// Oldest first.
    pub devices: Table<Device>,
    /// Oldest first.
    pub volumes: Table<Volume>,
    tenant_secrets: OrdMap<Name, Secret>,
    /// What each generation's key comes from, in the order of the generations.
    salts: OrdMap<VolumeId, Vec<KeySource>>,
    /// Absent until its first change.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    history: Option<History>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    recovery: Option<Recovery>,
    /// Keys from each disk's label that it lacks, and that only a backup can open.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    unopened: BTreeMap<DeviceId, Vec<SealedKeys>>,
    /// Volumes that a disk holds and no label lists. Only a backup from before there were labels knows them.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    unlisted: BTreeSet<VolumeId>,
    /// The serial of the last change that took away anyone's access.
    #[serde(default, skip_serializing_if = "is_zero")]
    pub last_restriction: u64,
    /// That of one which it lacks.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    awaited_restriction: Option<u64>,
}

fn is_zero(serial: &u64) -> bool {
    *serial == 0
}

impl Catalog {
    /// That of a new deployment, which has only these machines.
    pub fn new(authority: Authority, machines: Vec<Machine>) -> Self {
        Self {
            serial: 0,
            revision: 0,
            authority,
            anchor_secret: Secret::random(),
            policy: Policy::default(),
            machines: machines.into_iter().collect(),
            tenants: Table::default(),
            devices: Table::default(),
            volumes: Table::default(),
            tenant_secrets: OrdMap::new(),
            salts: OrdMap::new(),
            history: None,
            recovery: None,
            unopened: BTreeMap::new(),
            unlisted: BTreeSet::new(),
            last_restriction: 0,
            awaited_restriction: None,
        }
    }

    /// Looks one up.
    pub fn device(&self, id: DeviceId) -> Result<&Device, Refusal> {
        self.devices.get(&id).ok_or_else(|| Refusal::not_found(format!("there is no device {id}")))
    }

    fn tenant(&self, name: &Name) -> Result<&Tenant, Refusal> {
        self.tenants.get(name).ok_or_else(|| Refusal::not_found(format!("there is no tenant {name:?}")))
    }

    /// What labels and receipts are made with. A server gets only its devices' secrets, from which this does not follow.
    pub fn label_key(&self) -> Key {
        self.anchor_secret.0.derive(&[b"hazel label"])
    }

    /// The secret in a device's anchor.
    pub fn anchor_secret(&self, device: DeviceId) -> Key {
        self.anchor_secret.0.for_device(device)
    }

    /// Reads it as one JSON object, as format 1 of the store has it. The parser's error is left out, as it may quote a secret.
    pub fn decode(bytes: &[u8]) -> Option<Self> {
        serde_json::from_slice(bytes).ok()
    }
}
