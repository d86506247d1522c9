//! What the broker keeps, apart from its secrets, and the changes that it takes.

mod change;
pub(crate) mod hosts;
mod name;
mod placement;
mod volume;

pub use change::Change;
use hazel_core::{DeviceId, SECTOR_SIZE, VolumeId};
use hazel_service::Address;
use hazel_trust::{Distrust, Fingerprint, Peer, Policy, Role, Trust};
pub use hosts::Hosts;
pub use name::{BadName, Name};
pub use placement::Placement;
use serde::{Deserialize, Serialize};
pub use volume::{Attachment, KeyState, Limits, Settings, Volume};

/// Someone who owns volumes.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Tenant {
    /// No other has it.
    pub name: Name,
    /// The key of its credential.
    pub key: Fingerprint,
    /// Whether that no longer counts.
    pub revoked: bool,
    /// What it asks of the services, on top of what the deployment does.
    pub policy: Policy,
    /// What its new volumes get.
    pub limits: Limits,
    /// The most bytes that its volumes' sizes may add up to.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub quota: Option<u64>,
}

impl Tenant {
    /// The sum of the sizes of those of these volumes that are its own.
    pub fn provisioned(&self, volumes: &[Volume]) -> u64 {
        volumes
            .iter()
            .filter(|volume| volume.tenant == self.name)
            .map(|it| it.size)
            .fold(0, u64::saturating_add)
    }
}

/// A service on one machine, or an admin.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Machine {
    /// Only revoked ones can have it too.
    pub name: Name,
    /// What it is.
    pub role: Role,
    /// What it proves that with.
    pub key: Fingerprint,
    /// The key that its TPM quotes with.
    pub attestation_key: Option<Fingerprint>,
    /// Whether it is shut out, which is for good.
    pub revoked: bool,
    /// Where a storage server says that it can be reached.
    pub address: Option<Address>,
}

/// A formatted disk.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Device {
    /// What its anchor says.
    pub id: DeviceId,
    /// No other has it.
    pub name: Name,
    /// The storage server that has it.
    pub server: Fingerprint,
    /// Deleted volumes whose space it has yet to free. A server frees no others, since a catalog may be an old copy.
    pub deleted: Vec<VolumeId>,
}

/// As much of the catalog as one caller may see.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct View {
    /// Differs after each change, and on each connection. It has no order.
    pub revision: u64,
    /// How long a new certificate lasts.
    pub certificate_seconds: u64,
    /// What the deployment asks of its machines.
    pub trust: Trust,
    /// The caller's own, or those whose volumes it has.
    pub tenants: Vec<Tenant>,
    /// The caller, and those that have its volumes.
    pub machines: Vec<Machine>,
    /// Those that hold its volumes, or that it serves. People see all.
    pub devices: Vec<Device>,
    /// Oldest first.
    pub volumes: Vec<Volume>,
    /// For a gateway, why it is not given volumes that are attached to it.
    pub withheld: Vec<String>,
    /// Rises with each change, unless the store goes back to an old copy.
    pub serial: u64,
    /// Whether the catalog may be old, and waits for the labels of some disks.
    pub is_recovering: bool,
    /// Whether it may lack a revocation or a denial. No host that has a rule may connect meanwhile.
    pub is_suspended: bool,
}

impl View {
    /// Looks one up.
    pub fn volume(&self, id: VolumeId) -> Option<&Volume> {
        self.volumes.iter().find(|volume| volume.id == id)
    }

    /// Looks one up.
    pub fn device(&self, id: DeviceId) -> Option<&Device> {
        self.devices.iter().find(|device| device.id == id)
    }

    /// Looks one up.
    pub fn machine(&self, key: Fingerprint) -> Option<&Machine> {
        self.machines.iter().find(|machine| machine.key == key)
    }

    /// The bytes that a disk would hold if every volume in this view were full.
    pub fn provisioned(&self, device: DeviceId) -> u64 {
        let parts = self.volumes.iter().filter(|volume| volume.placement.uses(device));
        parts.map(|volume| volume.sectors_per_device() * SECTOR_SIZE as u64).fold(0, u64::saturating_add)
    }

    /// A volume's owner.
    pub fn tenant_of(&self, volume: &Volume) -> Option<&Tenant> {
        self.tenants.iter().find(|tenant| tenant.name == volume.tenant)
    }

    /// Checks a peer that serves a tenant, by the deployment's rules and then by that tenant's.
    pub fn admit_for(&self, tenant: &Tenant, peer: &Peer) -> Result<(), Distrust> {
        self.trust.admit(peer).and_then(|()| tenant.policy.admit(peer))
    }
}
