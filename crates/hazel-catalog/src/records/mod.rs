//! What the broker keeps, apart from its secrets, and the changes that it takes.

mod change;
pub(crate) mod hosts;
mod name;
mod placement;
mod schedule;
pub(crate) mod table;
mod view;
mod volume;

pub use change::Change;
use hazel_core::{ArchiveId, DeviceId, VolumeId};
use hazel_service::Address;
use hazel_trust::{Fingerprint, Policy, Role};
pub use hosts::Hosts;
pub use name::{BadName, Name};
pub use placement::{CopyState, DiskCopy, MAX_COPIES, Placement};
pub use schedule::{Retention, Schedule, ScheduleState};
use serde::{Deserialize, Serialize};
pub use table::{Position, Row, RowChange, Table};
pub use view::{View, ViewUpdate};
pub use volume::{Attachment, KeyState, Limits, Reservation, Settings, Snapshot, Volume};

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
    /// The most bytes that its volumes' sizes, and what its snapshots hold alone, may add up to.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub quota: Option<u64>,
    /// The newest state of each of its archives. Services do not see them.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub archives: Vec<ArchiveRecord>,
}

/// The newest manifest of an archive, so that no older one can pass for it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ArchiveRecord {
    /// Which archive.
    pub id: ArchiveId,
    /// A hash of where it was last written to.
    pub place: String,
    /// The manifest's number.
    pub sequence: u64,
    /// A hash of the manifest.
    pub digest: String,
}

impl Tenant {
    /// The sum of the sizes of those of these volumes that are its own.
    pub fn provisioned(&self, volumes: &Table<Volume>) -> u64 {
        volumes
            .iter()
            .filter(|volume| volume.tenant == self.name && volume.snapshot.is_none())
            .map(|it| it.reservation.as_ref().map_or(it.size, |reservation| reservation.size))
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
    /// Volumes that have moved away, and whose copies it has yet to free.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub vacated: Vec<VolumeId>,
    /// Whether it is being emptied, or was, and so gets no new copy.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_draining: bool,
    /// Why it was refused before it was taken back unaided, until someone clears that.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub alarm: Option<String>,
}

impl Row for Tenant {
    type Key = Name;

    fn primary_key(&self) -> Name {
        self.name.clone()
    }
}

impl Row for Machine {
    type Key = Fingerprint;

    fn primary_key(&self) -> Fingerprint {
        self.key
    }
}

impl Row for Device {
    type Key = DeviceId;

    fn primary_key(&self) -> DeviceId {
        self.id
    }
}

impl Row for Volume {
    type Key = VolumeId;

    fn primary_key(&self) -> VolumeId {
        self.id
    }
}
