//! What the audit trail records. No event has room for a secret.

use hazel_catalog::{Attachment, Change, Limits, Name, Settings};
use hazel_control::{DamageReport, Fingerprint, Policy, Role};
use hazel_core::ArchiveId;
use hazel_core::{DeviceId, KeyDomain, LeaseId, VolumeId};
use hazel_hosts::HostRule;
use hazel_service::Address;
use serde::Serialize;

#[derive(Clone, Serialize)]
#[serde(tag = "event", rename_all = "snake_case")]
pub(crate) enum Event {
    Created,
    Started,
    BackedUp {
        file: String,
    },
    Restored,
    RecordsLost {
        count: u64,
    },
    RecordsDropped {
        count: u64,
    },
    Refused {
        action: &'static str,
        cause: String,
        suppressed: u64,
    },
    Certified {
        subject: Fingerprint,
    },
    KeysReleased {
        volume: VolumeId,
    },
    AnchorSecretReleased {
        device: DeviceId,
    },
    Leased {
        #[serde(rename = "device")]
        domain: KeyDomain,
        lease: LeaseId,
        counters: u64,
    },
    LeaseReturned {
        lease: LeaseId,
        counters: u64,
    },
    Salvaged {
        device: DeviceId,
    },
    Scrubbed {
        volume: VolumeId,
        damage: Option<DamageReport>,
    },
    DamageFound {
        volume: VolumeId,
        damage: DamageReport,
    },
    DamageCleared {
        volume: VolumeId,
    },
    Enrolled {
        machine: Name,
        machine_role: Role,
        subject: Fingerprint,
        attestation_key: Option<Fingerprint>,
    },
    MachineRevoked {
        machine: Name,
    },
    Advertised {
        server: Option<Address>,
    },
    TenantCreated {
        tenant: Name,
        subject: Fingerprint,
    },
    TenantChanged {
        tenant: Name,
        limits: Limits,
        quota: Option<u64>,
    },
    TenantRevoked {
        tenant: Name,
    },
    TenantRecovered {
        tenant: Name,
        subject: Fingerprint,
    },
    AccessConfirmed,
    PolicyChanged {
        policy: Policy,
    },
    DiskAdded {
        device: DeviceId,
    },
    DiskRemoved {
        device: DeviceId,
    },
    DiskDraining {
        device: DeviceId,
        onto: Option<DeviceId>,
    },
    DiskCleared {
        device: DeviceId,
    },
    CopiesAbandoned {
        device: DeviceId,
    },
    CopiesAsked {
        volume: VolumeId,
        copies: u8,
    },
    CopiesListed {
        volume: VolumeId,
        current: Vec<DeviceId>,
    },
    CopiesClosed {
        volume: VolumeId,
    },
    SnapshotCopied {
        snapshot: VolumeId,
        device: DeviceId,
    },
    CopyReplaced {
        volume: VolumeId,
        device: DeviceId,
    },
    CopyRemoved {
        volume: VolumeId,
        device: DeviceId,
    },
    CopyPromoted {
        volume: VolumeId,
        device: DeviceId,
    },
    TakenOver {
        volume: VolumeId,
    },
    SpaceFreed {
        device: DeviceId,
        volumes: usize,
    },
    VolumeCreated {
        volume: VolumeId,
        volume_name: Name,
        size: u64,
        #[serde(rename = "traits")]
        settings: Settings,
    },
    ReservationAsked {
        volume: VolumeId,
        size: u64,
    },
    ReservationAnswered {
        volume: VolumeId,
        device: DeviceId,
        is_kept: bool,
    },
    VolumeRenamed {
        volume: VolumeId,
        volume_name: Name,
    },
    VolumeGrown {
        volume: VolumeId,
        size: u64,
    },
    TraitsChanged {
        volume: VolumeId,
        strict: bool,
        read_only: bool,
    },
    LimitsChanged {
        volume: VolumeId,
        limits: Limits,
    },
    VolumeDeleted {
        volume: VolumeId,
    },
    SnapshotAsked {
        volume: VolumeId,
        snapshot: VolumeId,
        snapshot_name: Name,
    },
    SnapshotTaken {
        snapshot: VolumeId,
    },
    Cloned {
        volume: VolumeId,
        volume_name: Name,
        snapshot: VolumeId,
    },
    RolledBack {
        volume: VolumeId,
        snapshot: VolumeId,
        replaces: VolumeId,
    },
    ScheduleChanged {
        volume: VolumeId,
        every: Option<u64>,
    },
    ScheduleReported {
        volume: VolumeId,
        has_failed: bool,
    },
    ArchiveKeyReleased {
        archive: ArchiveId,
    },
    ArchiveChanged {
        archive: ArchiveId,
        sequence: u64,
    },
    ImportBegun {
        volume: VolumeId,
    },
    ImportFinished {
        volume: VolumeId,
        volume_name: Name,
        size: u64,
        replaces: Option<VolumeId>,
    },
    ImportAbandoned {
        volume: VolumeId,
    },
    HostChanged {
        volume: VolumeId,
        host: String,
        rule: &'static str,
    },
    Attached {
        volume: VolumeId,
        gateway: Fingerprint,
        shared: bool,
        takeover: bool,
        #[serde(skip_serializing_if = "std::ops::Not::not")]
        standby: bool,
    },
    Detached {
        volume: VolumeId,
    },
    KeyRotated {
        volume: VolumeId,
    },
    KeysConfirmed {
        volume: VolumeId,
    },
    KeysRetired {
        volume: VolumeId,
    },
    KeysLabelled {
        device: DeviceId,
    },
    KeyReturned,
    LabelRead {
        device: DeviceId,
        was_ahead: bool,
    },
}

impl From<Change> for Event {
    fn from(change: Change) -> Self {
        match change {
            Change::Enrol { machine } => Self::Enrolled {
                machine: machine.name,
                machine_role: machine.role,
                subject: machine.key,
                attestation_key: machine.attestation_key,
            },
            Change::RevokeMachine { name } => Self::MachineRevoked { machine: name },
            Change::Advertise { address } => Self::Advertised { server: address },
            Change::CreateTenant { name, key, .. } => Self::TenantCreated { tenant: name, subject: key },
            Change::SetTenant { name, limits, quota } => Self::TenantChanged { tenant: name, limits, quota },
            Change::Reserve { volume, size } => Self::ReservationAsked { volume, size },
            Change::ReportReservation { device, volume, is_kept, .. } => {
                Self::ReservationAnswered { volume, device, is_kept }
            }
            Change::RenameVolume { volume, name } => Self::VolumeRenamed { volume, volume_name: name },
            Change::RevokeTenant { name } => Self::TenantRevoked { tenant: name },
            Change::RecoverTenant { name, key } => Self::TenantRecovered { tenant: name, subject: key },
            Change::ConfirmAccess {} => Self::AccessConfirmed,
            Change::SetPolicy { policy } => Self::PolicyChanged { policy },
            Change::AddDevice { id, .. } => Self::DiskAdded { device: id },
            Change::RemoveDevice { id } => Self::DiskRemoved { device: id },
            Change::DrainDevice { id, onto } => Self::DiskDraining { device: id, onto },
            Change::ClearDevice { id } => Self::DiskCleared { device: id },
            Change::AbandonCopies { device, .. } => Self::CopiesAbandoned { device },
            Change::SetCopies { volume, copies, .. } => Self::CopiesAsked { volume, copies },
            Change::SetCurrent { volume, current, .. } => Self::CopiesListed { volume, current },
            Change::CloseCopies { volume, .. } => Self::CopiesClosed { volume },
            Change::ConfirmCopy { snapshot, device } => Self::SnapshotCopied { snapshot, device },
            Change::ReplaceCopy { volume, device, .. } => Self::CopyReplaced { volume, device },
            Change::RemoveCopy { volume, device, .. } => Self::CopyRemoved { volume, device },
            Change::PromoteCopy { volume, device } => Self::CopyPromoted { volume, device },
            Change::TakeOver { volume, .. } => Self::TakenOver { volume },
            Change::ConfirmFreed { device, volumes } => Self::SpaceFreed { device, volumes: volumes.len() },
            Change::CreateVolume { id, name, size, settings, .. } => {
                Self::VolumeCreated { volume: id, volume_name: name, size, settings }
            }
            Change::GrowVolume { volume, size } => Self::VolumeGrown { volume, size },
            Change::SetSettings { volume, strict, read_only } => {
                Self::TraitsChanged { volume, strict, read_only }
            }
            Change::SetLimits { volume, limits } => Self::LimitsChanged { volume, limits },
            Change::DeleteVolume { volume } => Self::VolumeDeleted { volume },
            Change::CreateSnapshot { id, volume, name, .. } => {
                Self::SnapshotAsked { volume, snapshot: id, snapshot_name: name }
            }
            Change::ConfirmSnapshot { id, .. } => Self::SnapshotTaken { snapshot: id },
            Change::CloneSnapshot { id, snapshot, name } => {
                Self::Cloned { volume: id, volume_name: name, snapshot }
            }
            Change::RollBack { id, snapshot, replaces } => {
                Self::RolledBack { volume: id, snapshot, replaces }
            }
            Change::SetSchedule { volume, schedule } => {
                Self::ScheduleChanged { volume, every: schedule.map(|it| it.every) }
            }
            Change::ReportSnapshotFailure { volume, failure }
            | Change::ReportPush { volume, failure, .. } => {
                Self::ScheduleReported { volume, has_failed: failure.is_some() }
            }
            Change::RecordArchive { archive, .. } => {
                Self::ArchiveChanged { archive: archive.id, sequence: archive.sequence }
            }
            Change::BeginImport { volume, .. } => Self::ImportBegun { volume },
            Change::FinishImport { volume, name, size, replaces, .. } => {
                Self::ImportFinished { volume, volume_name: name, size, replaces }
            }
            Change::AbandonImport { volume } => Self::ImportAbandoned { volume },
            Change::SetHost { volume, host, rule } => Self::HostChanged {
                volume,
                host: host.to_string(),
                rule: rule.as_ref().map_or("unlisted", HostRule::name),
            },
            Change::Attach { volume, attachment, takeover } => {
                let Attachment { machine: gateway, shared, standby, .. } = attachment;
                Self::Attached { volume, gateway, shared, takeover, standby }
            }
            Change::Detach { volume, .. } => Self::Detached { volume },
            Change::RotateKey { volume, .. } => Self::KeyRotated { volume },
            Change::ConfirmKeys { volume, .. } => Self::KeysConfirmed { volume },
            Change::ReturnKey { .. } => Self::KeyReturned,
            Change::RetireKeys { volume, .. } => Self::KeysRetired { volume },
        }
    }
}
