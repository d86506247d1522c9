//! All that the broker knows of a deployment, with the secrets behind every key. No I/O.
//!
//! It is stored as JSON in an envelope, whose version covers these fields.

mod admit;
mod imports;
mod members;
#[cfg(test)]
mod tests;
mod view;
mod volumes;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use hazel_control::{
    Authority, Device, KeyState, Machine, Name, Policy, SecretBuffer, Tenant, Volume, stored_key,
};
use hazel_core::{DeviceId, Key, Protection, VolumeId, VolumeKeys, random_bytes};
use serde::{Deserialize, Serialize};

pub(crate) use self::admit::Member;

/// Why a change or a call is refused, in words that the caller may see.
pub(crate) type Objection = String;

#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Catalog {
    /// Counts its changes.
    pub(crate) serial: u64,
    /// Random for each change, so that it differs after a restore too.
    pub(crate) revision: u64,
    pub(crate) authority: Authority,
    anchor_secret: Secret,
    policy: Policy,
    pub(crate) machines: Vec<Machine>,
    pub(crate) tenants: Vec<Tenant>,
    pub(crate) devices: Vec<Device>,
    pub(crate) volumes: Vec<Volume>,
    tenant_secrets: BTreeMap<Name, Secret>,
    /// The random part of each generation's key, in the order of the generations.
    salts: BTreeMap<VolumeId, Vec<Secret>>,
}

/// Copies of a catalog share it, since each key takes locked memory.
#[derive(Clone, PartialEq, Eq)]
struct Secret(Arc<Key>);

impl Secret {
    fn random() -> Self {
        Self(Key::random().into())
    }
}

impl Serialize for Secret {
    fn serialize<S: serde::Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        stored_key::serialize(&self.0, out)
    }
}

impl<'a> Deserialize<'a> for Secret {
    fn deserialize<D: serde::Deserializer<'a>>(input: D) -> Result<Self, D::Error> {
        stored_key::deserialize(input).map(|key| Self(key.into()))
    }
}

impl Catalog {
    pub(crate) fn new(authority: Authority, machines: Vec<Machine>) -> Self {
        Self {
            serial: 0,
            revision: 0,
            authority,
            anchor_secret: Secret::random(),
            policy: Policy::default(),
            machines,
            tenants: Vec::new(),
            devices: Vec::new(),
            volumes: Vec::new(),
            tenant_secrets: BTreeMap::new(),
            salts: BTreeMap::new(),
        }
    }

    pub(crate) fn count_change(&mut self) {
        (self.serial, self.revision) = (self.serial.saturating_add(1), u64::from_le_bytes(random_bytes()));
    }

    pub(crate) fn device(&self, id: DeviceId) -> Result<&Device, Objection> {
        self.devices.iter().find(|device| device.id == id).ok_or_else(|| format!("there is no device {id}"))
    }

    fn tenant(&self, name: &Name) -> Result<&Tenant, Objection> {
        self.tenants
            .iter()
            .find(|tenant| tenant.name == *name)
            .ok_or_else(|| format!("there is no tenant {name:?}"))
    }

    fn keys(&self, volume: &Volume) -> Option<(KeyState, VolumeKeys)> {
        let device_key = self.tenant_secrets.get(&volume.tenant)?.0.for_device(*volume.devices.first()?);
        let keys = self.salts.get(&volume.id)?.iter().map(|salt| device_key.for_volume(volume.id, &salt.0));
        let numbered = volume.keys.generations.iter().copied().zip(keys).collect();
        Some((volume.keys.clone(), VolumeKeys::new(volume.keys.current, numbered)?))
    }

    pub(crate) fn keys_of(&self, id: VolumeId) -> Option<VolumeKeys> {
        Some(self.keys(self.volumes.iter().find(|volume| volume.id == id)?)?.1)
    }

    pub(crate) fn anchor_secret(&self, device: DeviceId) -> Key {
        self.anchor_secret.0.for_device(device)
    }

    /// A name for each key of each volume, from which nothing follows about it.
    pub(crate) fn fingerprints(&self) -> impl Iterator<Item = (VolumeId, String)> {
        let name = |salt: &Secret| {
            base16ct::lower::encode_string(&salt.0.derive(&[b"hazel fingerprint"]).expose()[..16])
        };
        self.salts.iter().flat_map(move |(volume, salts)| salts.iter().map(move |salt| (*volume, name(salt))))
    }

    /// The volumes that need a key whose fingerprint is not among these.
    pub(crate) fn unsaved(&self, saved: &BTreeSet<String>) -> impl Iterator<Item = &Volume> + use<'_> {
        let lacking: BTreeSet<_> =
            self.fingerprints().filter(|(_, name)| !saved.contains(name)).map(|(id, _)| id).collect();
        self.volumes
            .iter()
            .filter(move |it| it.traits.protection != Protection::None && lacking.contains(&it.id))
    }

    pub(crate) fn encode(&self) -> SecretBuffer {
        SecretBuffer::json(self)
    }

    /// The parser's error is left out, as it may quote a secret.
    pub(crate) fn decode(bytes: &[u8]) -> Option<Self> {
        serde_json::from_slice(bytes).ok()
    }
}
