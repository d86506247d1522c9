//! What the broker knows of a volume, apart from its keys.

use hazel_core::{DeviceId, KeyDomain, Protection, SECTOR_SIZE, VolumeId};
use hazel_service::Address;
use hazel_trust::Fingerprint;
use serde::{Deserialize, Serialize};

use super::{Hosts, Name, Placement, Schedule, hosts};
use crate::Refusal;

/// A volume, or a snapshot of one.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields, remote = "Self")]
pub struct Volume {
    /// Never changes, and is never reused.
    pub id: VolumeId,
    /// No other of its tenant has it. A snapshot's is `VOLUME@NAME`.
    pub name: Name,
    /// Its owner.
    pub tenant: Name,
    /// Its disks.
    #[serde(rename = "devices")]
    pub placement: Placement,
    /// What its keys and leases belong to. It never changes.
    #[serde(default = "unrecorded")]
    pub key_domain: KeyDomain,
    /// In bytes, as the tenant sees it.
    pub size: u64,
    /// How it behaves.
    #[serde(rename = "traits")]
    pub settings: Settings,
    /// What each gateway lets it take.
    pub limits: Limits,
    /// Which keys it has.
    pub keys: KeyState,
    /// The gateways that may serve it.
    pub attachments: Vec<Attachment>,
    /// Empty for those who may not know them.
    #[serde(with = "hosts")]
    pub hosts: Hosts,
    /// Whether an import is still filling it. No host is served until then.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub importing: bool,
    /// Whether that import stays when its importer is gone, so that another can go on with it.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub resumable: bool,
    /// The ID that hosts know it by, if an import or a rollback has put it in another volume's place.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub known_as: Option<VolumeId>,
    /// The room that its disks are to keep for it. Without one, it is thin.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub reservation: Option<Reservation>,
    /// Present if it is a snapshot.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub snapshot: Option<Snapshot>,
    /// The snapshot that it began as a copy of, which may be gone.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub origin: Option<VolumeId>,
    /// When its snapshots are taken.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub schedule: Option<Schedule>,
}

/// What a snapshot is of.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Snapshot {
    /// Its volume's [public ID](Volume::public_id), which stays through rollbacks and imports.
    pub of: VolumeId,
    /// That volume's own ID at the time.
    pub source: VolumeId,
    /// When it was taken, in seconds since 1970. Until all its disks have anchored it, it has none and cannot be used.
    pub time: Option<u64>,
    /// Whether a schedule has taken it, and may delete it.
    pub is_scheduled: bool,
}

/// Room that a volume's disks are asked to keep, and what they have answered.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Reservation {
    /// The size of the volume that it is for. It is larger than the volume while that is about to grow.
    pub size: u64,
    /// The disks that have not answered yet.
    pub awaited: Vec<DeviceId>,
    /// Those that have no room.
    pub refused: Vec<DeviceId>,
}

impl Reservation {
    pub(crate) fn of(size: u64, placement: &Placement) -> Self {
        Self { size, awaited: placement.devices().collect(), refused: Vec::new() }
    }

    /// Whether every disk keeps its part.
    pub fn is_kept(&self) -> bool {
        self.awaited.is_empty() && self.refused.is_empty()
    }
}

fn unrecorded() -> KeyDomain {
    KeyDomain::from_bytes([0; _])
}

impl Serialize for Volume {
    fn serialize<S: serde::Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        Self::serialize(self, out)
    }
}

/// Release 0.1.0 stored no key domain, and derived keys for a volume's first disk.
impl<'a> Deserialize<'a> for Volume {
    fn deserialize<D: serde::Deserializer<'a>>(input: D) -> Result<Self, D::Error> {
        let mut volume = Self::deserialize(input)?;
        if volume.key_domain == unrecorded() {
            volume.key_domain = KeyDomain::of(volume.placement.copies[0].disk);
        }
        Ok(volume)
    }
}

impl Volume {
    /// `TENANT/VOLUME`, as an admin names it.
    pub fn full_name(&self) -> String {
        format!("{}/{}", self.tenant.as_str(), self.name.as_str())
    }

    /// The ID in its NQN and its namespace's UUID.
    pub fn public_id(&self) -> VolumeId {
        self.known_as.unwrap_or(self.id)
    }

    /// What people call it: a volume or a snapshot.
    pub fn kind(&self) -> &'static str {
        if self.snapshot.is_some() { "snapshot" } else { "volume" }
    }

    /// When it was taken, if it is a finished snapshot.
    pub fn taken_at(&self) -> Option<u64> {
        self.snapshot?.time
    }

    /// Whether it is a snapshot of this volume.
    pub fn is_snapshot_of(&self, volume: &Self) -> bool {
        self.snapshot.is_some_and(|snapshot| snapshot.of == volume.public_id())
            && self.tenant == volume.tenant
    }

    /// Whether it is attached only for a command's own work, and so is served to no host.
    pub fn is_private(&self) -> bool {
        self.importing || self.snapshot.is_some() && self.attachments.iter().all(|it| it.automatic)
    }

    /// Refuses a snapshot that is listed, but has not been taken.
    pub fn check_finished(&self) -> Result<(), Refusal> {
        match self.snapshot {
            Some(Snapshot { time: None, .. }) => Err(Refusal::in_use(format!(
                "snapshot {:?} is not finished; take it again, or delete it",
                self.name
            ))),
            _ => Ok(()),
        }
    }

    /// Refuses a volume that has a finished snapshot among `listed`.
    pub fn check_no_snapshots<'a>(&self, listed: impl Iterator<Item = &'a Self>) -> Result<(), Refusal> {
        match listed.filter(|it| it.is_snapshot_of(self) && it.taken_at().is_some()).count() {
            0 => Ok(()),
            count => Err(Refusal::in_use(format!(
                "volume {:?} has {count} snapshot(s); delete those first, or give --with-snapshots",
                self.name
            ))),
        }
    }

    /// Those of its finished snapshots among `listed` that have yet to be brought to a disk.
    pub fn snapshots_lacking<'a>(
        &self,
        listed: impl Iterator<Item = &'a Self>,
        disk: DeviceId,
    ) -> impl Iterator<Item = &'a Self> {
        listed.filter(move |it| {
            it.is_snapshot_of(self) && it.taken_at().is_some() && it.placement.is_behind_on(disk)
        })
    }

    /// Names each of its keys by the volume that made it and its generation, oldest first. Relatives share some.
    pub fn key_names(&self) -> impl Iterator<Item = (VolumeId, u8)> {
        let makers = self.keys.makers.iter().copied().chain(std::iter::repeat(self.id));
        makers.zip(self.keys.generations.iter().copied())
    }

    /// Whether a new key, or a change of its copies, waits for this disk's label.
    pub fn awaits_label_of(&self, disk: DeviceId) -> bool {
        self.keys.unlabelled.contains(&disk) || self.placement.unlabelled.contains(&disk)
    }

    /// Its size.
    pub fn sectors(&self) -> u64 {
        self.size / SECTOR_SIZE as u64
    }

    /// The size of its part on each of its devices.
    pub fn sectors_per_device(&self) -> u64 {
        self.placement.stripes().member_sectors(self.sectors())
    }

    /// The attachments whose gateways may use its disks now.
    pub fn active_attachments(&self) -> impl Iterator<Item = &Attachment> + Clone {
        self.attachments.iter().filter(|attachment| !attachment.standby)
    }

    /// Whether a gateway may be reading its copy on this disk beside others.
    pub fn is_open_on(&self, disk: DeviceId) -> bool {
        self.placement.is_current_on(disk)
            && self.placement.writer.is_some()
            && self.active_attachments().next().is_some()
    }

    /// Whether this gateway may use its disks now.
    pub fn is_served_by(&self, machine: Fingerprint) -> bool {
        self.active_attachments().any(|attachment| attachment.machine == machine)
    }

    /// Its attachment to a gateway.
    pub fn attachment_to(&self, machine: Fingerprint) -> Option<&Attachment> {
        self.attachments.iter().find(|attachment| attachment.machine == machine)
    }
}

/// How a volume behaves.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Settings {
    /// What it is protected against.
    pub protection: Protection,
    /// Whether every write is treated as FUA.
    pub strict: bool,
    /// Whether hosts may only read it.
    pub read_only: bool,
    /// Whether hosts see sectors of 512 bytes.
    pub small_sectors: bool,
}

/// The most that a volume may take in a second. Zero is no limit.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Limits {
    /// Requests.
    pub iops: u64,
    /// Bytes, read and written.
    pub bandwidth: u64,
}

impl Limits {
    /// The lower of each.
    #[must_use]
    pub fn within(self, other: Self) -> Self {
        let lower =
            |one: u64, other: u64| if one == 0 || other == 0 { one.max(other) } else { one.min(other) };
        Self { iops: lower(self.iops, other.iops), bandwidth: lower(self.bandwidth, other.bandwidth) }
    }
}

/// The generations of a volume's key.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct KeyState {
    /// Rises with each change.
    pub revision: u64,
    /// Oldest first.
    pub generations: Vec<u8>,
    /// The one that seals new writes. It is the newest, once every gateway and every label has that.
    pub current: u8,
    /// The disks whose labels do not have the newest yet.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub unlabelled: Vec<DeviceId>,
    /// For its oldest generations, which it has inherited, the volume that made each.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub makers: Vec<VolumeId>,
    /// In a view, the generations whose keys the broker has lost.
    #[serde(skip)]
    pub missing: Vec<u8>,
}

impl KeyState {
    /// Whether the newest generation still waits for a gateway or a label.
    pub fn is_rotating(&self) -> bool {
        self.generations.last() != Some(&self.current)
    }
}

/// A tenant's leave for one gateway to serve a volume. It lasts through restarts.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Attachment {
    /// Random.
    pub id: u64,
    /// The gateway.
    pub machine: Fingerprint,
    /// Whether others may write too.
    pub shared: bool,
    /// Where to find the volume's devices. With none, the gateway tries the addresses that it knows.
    pub servers: Vec<Address>,
    /// The revision of the keys that the gateway is known to have.
    pub keys_held: u64,
    /// Whether it came with the volume, and nobody has asked for it since.
    pub automatic: bool,
    /// Whether the gateway leaves the disks alone until it takes over.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub standby: bool,
}

impl Attachment {
    /// A new one.
    pub fn new(machine: Fingerprint, shared: bool, servers: Vec<Address>) -> Self {
        Self {
            id: u64::from_le_bytes(hazel_core::random_bytes()),
            machine,
            shared,
            servers,
            keys_held: 0,
            automatic: false,
            standby: false,
        }
    }
}
