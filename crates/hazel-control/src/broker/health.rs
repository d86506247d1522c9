//! What services tell the broker of their health, and what it passes on. Times are in seconds since 1970.

use std::time::Duration;

use hazel_core::{DeviceId, VolumeId};
use serde::{Deserialize, Serialize};

use crate::Fingerprint;

/// The longest pause between two heartbeats of a service that runs.
pub const HEARTBEAT_INTERVAL: Duration = Duration::from_secs(4);

/// What a gateway or a server says of itself.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Heartbeat {
    /// A server's.
    pub disks: Vec<DiskHealth>,
    /// A gateway's.
    pub volumes: Vec<VolumeHealth>,
    /// That of the view that it follows.
    pub serial: u64,
}

/// The state of a disk.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct DiskHealth {
    /// Which.
    pub id: DeviceId,
    /// Why it is not served, if so.
    pub problem: Option<String>,
    /// Whether that is tampering or a rollback.
    pub is_refused: bool,
    /// In bytes.
    pub used: u64,
    /// Absent for a file, which grows on demand.
    pub capacity: Option<u64>,
    /// As they were last measured.
    pub snapshots: Vec<SnapshotSize>,
}

/// What deleting a snapshot would free. One that holds nothing alone is left out.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SnapshotSize {
    /// Which.
    pub id: VolumeId,
    /// Data and metadata.
    pub bytes: u64,
}

/// A state, and all the volumes that are in it. One disk's failure thus takes one text, however many volumes it has.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct VolumeHealth {
    /// Which.
    pub ids: Vec<VolumeId>,
    /// Why they are not served, if so.
    pub problem: Option<String>,
    /// Whether that is a rollback.
    pub is_refused: bool,
}

/// What the broker has heard of a gateway or a server.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct MachineHealth {
    /// Which.
    pub key: Fingerprint,
    /// Absent if this broker knows of no heartbeat.
    pub last_heard: Option<u64>,
    /// Whether a heartbeat is overdue.
    pub is_silent: bool,
    /// The last one.
    pub heartbeat: Heartbeat,
}

/// The first fault that a read or a scrub has found in a volume.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct DamageReport {
    /// When it was found.
    pub time: u64,
    /// In bytes. Absent for damage to its disk's metadata.
    pub offset: Option<u64>,
    /// What is wrong.
    pub cause: String,
}

/// News of a volume's integrity.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Finding {
    /// From its gateway: a read has failed its check.
    Damaged(DamageReport),
    /// From its gateway: a scrub has read all of it, so this replaces what was known.
    Scrubbed {
        /// What another gateway has found since then stays.
        began: u64,
        /// The first that it met.
        damage: Option<DamageReport>,
    },
    /// From its tenant or an admin: the damage has been dealt with.
    Cleared,
}

/// What is known of a volume's integrity.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Integrity {
    /// Which.
    pub volume: VolumeId,
    /// When a scrub last got to its end.
    pub last_scrub: Option<u64>,
    /// What has been neither mended nor cleared.
    pub damage: Option<DamageReport>,
}

/// A deployment's health, as far as one caller may see it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Health {
    /// What keeps the broker from doing all of its work.
    pub problems: Vec<String>,
    /// For an admin, the leases of this broker's run that were not returned.
    pub open_leases: Option<u64>,
    /// For an admin, each gateway and server that is not revoked.
    pub machines: Vec<MachineHealth>,
    /// Of those of the caller's volumes that were scrubbed or found damaged.
    pub integrity: Vec<Integrity>,
    /// Of the caller's snapshots, on all their disks.
    pub snapshots: Vec<SnapshotSize>,
}

impl Heartbeat {
    /// Whether all that it lists is served.
    pub fn is_healthy(&self) -> bool {
        self.disks
            .iter()
            .map(|it| &it.problem)
            .chain(self.volumes.iter().map(|it| &it.problem))
            .all(Option::is_none)
    }
}
