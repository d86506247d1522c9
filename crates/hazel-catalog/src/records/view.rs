//! The part of the catalog that one caller sees, and how a service keeps its copy of that up to date.

use hazel_core::{DeviceId, SECTOR_SIZE, VolumeId};
use hazel_trust::{Distrust, Fingerprint, Peer, Trust};

use super::{Device, Machine, RowChange, Table, Tenant, Volume};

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
    pub devices: Table<Device>,
    /// Oldest first.
    pub volumes: Table<Volume>,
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
        self.volumes.get(&id)
    }

    /// Looks one up.
    pub fn device(&self, id: DeviceId) -> Option<&Device> {
        self.devices.get(&id)
    }

    /// Looks one up.
    pub fn machine(&self, key: Fingerprint) -> Option<&Machine> {
        self.machines.iter().find(|machine| machine.key == key)
    }

    /// The bytes that a disk would hold if every volume in this view were full.
    pub fn provisioned(&self, device: DeviceId) -> u64 {
        let parts =
            self.volumes.iter().filter(|volume| volume.placement.uses(device) && volume.snapshot.is_none());
        parts.map(|volume| volume.sectors_per_device() * SECTOR_SIZE as u64).fold(0, u64::saturating_add)
    }

    /// A volume's snapshots, oldest first.
    pub fn snapshots_of<'a>(
        &'a self,
        volume: &'a Volume,
    ) -> impl DoubleEndedIterator<Item = &'a Volume> + Clone {
        self.volumes.iter().filter(|it| it.is_snapshot_of(volume))
    }

    /// The volume that a snapshot is of.
    pub fn volume_of(&self, snapshot: &Volume) -> Option<&Volume> {
        self.volumes.iter().find(|volume| snapshot.is_snapshot_of(volume))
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

/// A view, with only those of its disks and volumes that differ from an earlier one's.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ViewUpdate {
    /// The revision of the earlier view. Without one, it lists everything.
    pub base: Option<u64>,
    /// The view, with no disks and no volumes.
    pub rest: View,
    /// What has changed among its disks.
    pub devices: Vec<RowChange<Device>>,
    /// What has changed among its volumes.
    pub volumes: Vec<RowChange<Volume>>,
}

impl ViewUpdate {
    /// What turns `old` into `new`.
    pub fn between(old: Option<&View>, new: &View) -> Self {
        let (base, empty) = (old.map(|old| old.revision), View::default());
        let old = old.unwrap_or(&empty);
        Self {
            base,
            rest: View { devices: Table::default(), volumes: Table::default(), ..new.clone() },
            devices: new.devices.changes_since(&old.devices).collect(),
            volumes: new.volumes.changes_since(&old.volumes).collect(),
        }
    }

    /// The new view. It is absent if this was made for another one than `known`.
    pub fn apply_to(self, known: Option<&View>) -> Option<View> {
        let View { mut devices, mut volumes, .. } = match self.base {
            None => View::default(),
            Some(base) => known.filter(|known| known.revision == base)?.clone(),
        };
        devices.apply(self.devices);
        volumes.apply(self.volumes);
        Some(View { devices, volumes, ..self.rest })
    }
}
