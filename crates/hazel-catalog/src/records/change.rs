//! The changes that the catalog takes. `change.proto` says who may make each.

use hazel_core::{DeviceId, Key, VolumeId};
use hazel_hosts::{HostRule, Nqn};
use hazel_service::Address;
use hazel_trust::{Fingerprint, Policy};

use super::{ArchiveRecord, Attachment, Limits, Machine, Name, Schedule, Settings};

/// A change. Each may be repeated without harm.
#[derive(Clone, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "change.proto describes each")]
pub enum Change {
    Enrol {
        machine: Machine,
    },
    RevokeMachine {
        name: Name,
    },
    Advertise {
        address: Option<Address>,
    },
    CreateTenant {
        name: Name,
        key: Fingerprint,
        limits: Limits,
    },
    SetTenant {
        name: Name,
        limits: Limits,
        quota: Option<u64>,
    },
    RevokeTenant {
        name: Name,
    },
    RecoverTenant {
        name: Name,
        key: Fingerprint,
    },
    ConfirmAccess {},
    SetPolicy {
        policy: Policy,
    },
    AddDevice {
        id: DeviceId,
        name: Option<Name>,
    },
    RemoveDevice {
        id: DeviceId,
    },
    ConfirmFreed {
        device: DeviceId,
        volumes: Vec<VolumeId>,
    },
    CreateVolume {
        id: VolumeId,
        name: Name,
        size: u64,
        settings: Settings,
        disks: Vec<Name>,
        copies: u8,
    },
    SetCopies {
        volume: VolumeId,
        copies: u8,
        disks: Vec<Name>,
    },
    DrainDevice {
        id: DeviceId,
        onto: Option<DeviceId>,
    },
    ClearDevice {
        id: DeviceId,
    },
    AbandonCopies {
        device: DeviceId,
        cause: String,
    },
    SetCurrent {
        volume: VolumeId,
        epoch: u64,
        writer: u64,
        current: Vec<DeviceId>,
    },
    CloseCopies {
        volume: VolumeId,
        writer: u64,
    },
    ConfirmCopy {
        snapshot: VolumeId,
        device: DeviceId,
    },
    ReplaceCopy {
        volume: VolumeId,
        device: DeviceId,
        bytes: u64,
    },
    RemoveCopy {
        volume: VolumeId,
        epoch: u64,
        device: DeviceId,
    },
    PromoteCopy {
        volume: VolumeId,
        device: DeviceId,
    },
    TakeOver {
        volume: VolumeId,
        from: Option<u64>,
    },
    GrowVolume {
        volume: VolumeId,
        size: u64,
    },
    Reserve {
        volume: VolumeId,
        size: u64,
    },
    ReportReservation {
        device: DeviceId,
        volume: VolumeId,
        size: u64,
        is_kept: bool,
    },
    RenameVolume {
        volume: VolumeId,
        name: Name,
    },
    SetSettings {
        volume: VolumeId,
        strict: bool,
        read_only: bool,
    },
    SetLimits {
        volume: VolumeId,
        limits: Limits,
    },
    DeleteVolume {
        volume: VolumeId,
    },
    CreateSnapshot {
        id: VolumeId,
        volume: VolumeId,
        name: Name,
        is_scheduled: bool,
    },
    ConfirmSnapshot {
        id: VolumeId,
        time: u64,
    },
    CloneSnapshot {
        id: VolumeId,
        snapshot: VolumeId,
        name: Name,
    },
    RollBack {
        id: VolumeId,
        snapshot: VolumeId,
        replaces: VolumeId,
    },
    SetSchedule {
        volume: VolumeId,
        schedule: Option<Schedule>,
    },
    ReportSnapshotFailure {
        volume: VolumeId,
        failure: Option<String>,
    },
    ReportPush {
        volume: VolumeId,
        pushed: Option<VolumeId>,
        failure: Option<String>,
    },
    RecordArchive {
        archive: ArchiveRecord,
        after: Option<String>,
    },
    BeginImport {
        volume: VolumeId,
        replaces: Option<VolumeId>,
        resumable: bool,
    },
    FinishImport {
        volume: VolumeId,
        name: Name,
        size: u64,
        replaces: Option<VolumeId>,
        attachment: Option<u64>,
    },
    AbandonImport {
        volume: VolumeId,
    },
    SetHost {
        volume: VolumeId,
        host: Nqn,
        rule: Option<HostRule>,
    },
    Attach {
        volume: VolumeId,
        attachment: Attachment,
        takeover: bool,
    },
    Detach {
        volume: VolumeId,
        attachment: u64,
    },
    RotateKey {
        volume: VolumeId,
        revision: u64,
    },
    ConfirmKeys {
        volume: VolumeId,
        revision: u64,
    },
    ReturnKey {
        key: Key,
    },
    RetireKeys {
        volume: VolumeId,
        revision: u64,
        attachment: u64,
    },
}

impl Change {
    /// Whether it may choose a disk for a copy, and so needs to know which have room.
    pub fn places_copies(&self) -> bool {
        matches!(
            self,
            Self::CreateVolume { copies: 2.., .. }
                | Self::SetCopies { .. }
                | Self::DrainDevice { .. }
                | Self::ReplaceCopy { .. }
        )
    }
}
