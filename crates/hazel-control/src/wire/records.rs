//! Types that travel as messages. Most have the same fields as theirs.

use std::fmt;

use hazel_catalog::{
    ArchiveRecord, Attachment, Change, Device, DiskCopy, Hosts, KeyState, Limits, Machine, Placement,
    Reservation, Retention, RowChange, Schedule, ScheduleState, Settings, Snapshot, Tenant, View, ViewUpdate,
    Volume,
};
use hazel_core::{CounterRange, KeyId, Lease};
use hazel_hosts::HostRule;
use zeroize::Zeroize;

use super::{Malformed, Wire, convert, pb};
use crate::{
    AnchorMark, DamageReport, DiskHealth, Finding, Health, Heartbeat, Integrity, MachineHealth, SnapshotSize,
    Trust, VolumeHealth,
};

/// Lets a type be a field that must be present.
macro_rules! required {
    ($type:ident) => {
        impl Wire<Option<pb::$type>> for $type {
            fn send(self) -> Option<pb::$type> {
                Some(Wire::<pb::$type>::send(self))
            }

            fn receive(message: Option<pb::$type>) -> Result<Self, Malformed> {
                Wire::<pb::$type>::receive(message.ok_or(Malformed(stringify!($type)))?)
            }
        }
    };
}

macro_rules! records {
    ($($type:ident { $($field:ident),* })*) => {$(
        impl Wire<pb::$type> for $type {
            fn send(self) -> pb::$type {
                pb::$type { $($field: self.$field.send()),* }
            }

            fn receive(message: pb::$type) -> Result<Self, Malformed> {
                Ok(Self { $($field: Wire::receive(message.$field)?),* })
            }
        }
        required!($type);
    )*};
}

records! {
    View { revision, certificate_seconds, trust, tenants, machines, devices, volumes, withheld, serial, is_recovering, is_suspended }
    ViewUpdate { base, rest, devices, volumes }
    Trust { policy, revoked }
    Tenant { name, key, revoked, policy, limits, quota, archives }
    ArchiveRecord { id, place, sequence, digest }
    Machine { name, role, key, attestation_key, revoked, address }
    Device { id, name, server, deleted, vacated, is_draining, alarm }
    DiskCopy { disk, stripe, state, is_leaving, added }
    Volume { id, name, tenant, placement, key_domain, size, settings, limits, keys, attachments, hosts, importing, resumable, known_as, reservation, snapshot, origin, schedule }
    Snapshot { of, source, time, is_scheduled }
    Schedule { every, keep, archive, state }
    Retention { last, hourly, daily, weekly }
    ScheduleState { since, last_snapshot, pushed, last_pushed, snapshot_failure, push_failure }
    Reservation { size, awaited, refused }
    Settings { protection, strict, read_only, small_sectors }
    Limits { iops, bandwidth }
    KeyState { revision, generations, current, unlabelled, missing, makers }
    Attachment { id, machine, shared, servers, keys_held, automatic, standby }
    AnchorMark { run, epoch, position }
    Heartbeat { disks, volumes, serial }
    DiskHealth { id, problem, is_refused, used, capacity, snapshots }
    SnapshotSize { id, bytes }
    VolumeHealth { ids, problem, is_refused }
    MachineHealth { key, last_heard, is_silent, heartbeat }
    DamageReport { time, offset, cause }
    Integrity { volume, last_scrub, damage }
    Health { problems, open_leases, machines, integrity, snapshots }
}

convert!(
    Placement as pb::Placement,
    "placement",
    |Placement { copies, wanted, epoch, writer, unlabelled }| pb::Placement {
        copies: copies.send(),
        wanted: wanted.send(),
        epoch,
        writer,
        unlabelled: unlabelled.send()
    },
    |pb::Placement { copies, wanted, epoch, writer, unlabelled }| Some(Placement {
        copies: Wire::receive(copies).ok()?,
        wanted: Wire::receive(wanted).ok()?,
        epoch,
        writer,
        unlabelled: Wire::receive(unlabelled).ok()?,
    })
    .filter(Placement::is_valid)
);
required!(Placement);

macro_rules! row_changes {
    ($($type:ident as $message:ident),*) => {$(
        convert!(
            RowChange<$type> as pb::$message,
            "row",
            |(position, row)| pb::$message { position, row: row.map(Wire::<pb::$type>::send) },
            |it| Some((it.position, it.row.map($type::receive).transpose().ok()?))
        );
    )*};
}

row_changes!(Device as DeviceRow, Volume as VolumeRow);

impl Wire<pb::Finding> for Finding {
    fn send(self) -> pb::Finding {
        let (kind, damage, began) = match self {
            Self::Damaged(damage) => (pb::FindingKind::Damaged, Some(damage), 0),
            Self::Scrubbed { began, damage } => (pb::FindingKind::Scrubbed, damage, began),
            Self::Cleared => (pb::FindingKind::Cleared, None, 0),
        };
        pb::Finding { kind: kind.into(), damage: damage.send(), began }
    }

    fn receive(message: pb::Finding) -> Result<Self, Malformed> {
        match (message.kind(), Option::<DamageReport>::receive(message.damage)?) {
            (pb::FindingKind::Damaged, Some(damage)) => Ok(Self::Damaged(damage)),
            (pb::FindingKind::Scrubbed, damage) => Ok(Self::Scrubbed { began: message.began, damage }),
            (pb::FindingKind::Cleared, None) => Ok(Self::Cleared),
            _ => Err(Malformed("finding")),
        }
    }
}
required!(Finding);

macro_rules! changes {
    ($($kind:ident { $($field:ident),* })*) => {
        impl Wire<pb::Change> for Change {
            fn send(self) -> pb::Change {
                let kind = match self {
                    $(Self::$kind { $($field),* } => pb::change::Kind::$kind(pb::$kind { $($field: $field.send()),* }),)*
                };
                pb::Change { kind: Some(kind) }
            }

            fn receive(message: pb::Change) -> Result<Self, Malformed> {
                Ok(match message.kind.ok_or(Malformed("change"))? {
                    $(pb::change::Kind::$kind(pb::$kind { $($field),* }) => Self::$kind { $($field: Wire::receive($field)?),* },)*
                })
            }
        }
    };
}

changes! {
    Enrol { machine }
    RevokeMachine { name }
    Advertise { address }
    CreateTenant { name, key, limits }
    SetTenant { name, limits, quota }
    RevokeTenant { name }
    RecoverTenant { name, key }
    ConfirmAccess {}
    SetPolicy { policy }
    AddDevice { id, name }
    RemoveDevice { id }
    ConfirmFreed { device, volumes }
    CreateVolume { id, name, size, settings, disks, copies }
    SetCopies { volume, copies, disks }
    DrainDevice { id, onto }
    ClearDevice { id }
    AbandonCopies { device, cause }
    SetCurrent { volume, epoch, writer, current }
    CloseCopies { volume, writer }
    ConfirmCopy { snapshot, device }
    ReplaceCopy { volume, device, bytes }
    RemoveCopy { volume, epoch, device }
    PromoteCopy { volume, device }
    TakeOver { volume, from }
    GrowVolume { volume, size }
    Reserve { volume, size }
    ReportReservation { device, volume, size, is_kept }
    RenameVolume { volume, name }
    SetSettings { volume, strict, read_only }
    SetLimits { volume, limits }
    DeleteVolume { volume }
    CreateSnapshot { id, volume, name, is_scheduled }
    ConfirmSnapshot { id, time }
    CloneSnapshot { id, snapshot, name }
    RollBack { id, snapshot, replaces }
    SetSchedule { volume, schedule }
    ReportSnapshotFailure { volume, failure }
    ReportPush { volume, pushed, failure }
    RecordArchive { archive, after }
BeginImport { volume, replaces, resumable }
    FinishImport { volume, name, size, replaces, attachment }
    AbandonImport { volume }
    SetHost { volume, host, rule }
    Attach { volume, attachment, takeover }
    Detach { volume, attachment }
    RotateKey { volume, revision }
    ConfirmKeys { volume, revision }
    RetireKeys { volume, revision, attachment }
    ReturnKey { key }
}

convert!(
    Lease as pb::Lease,
    "lease",
    |Lease { id, key_id, counters }| pb::Lease {
        id: id.send(),
        key_id: key_id.0,
        start: counters.start(),
        end: counters.end()
    },
    |it| Some(Lease {
        id: Wire::receive(it.id).ok()?,
        key_id: KeyId(it.key_id),
        counters: CounterRange::new(it.start, it.end)?,
    })
);
required!(Lease);

impl Wire<pb::HostRule> for HostRule {
    fn send(self) -> pb::HostRule {
        let admission = match self {
            Self::Denied => pb::Admission::Denied,
            Self::Named => pb::Admission::Named,
            Self::Authenticated(_) => pb::Admission::Authenticated,
        };
        let secrets = self.credentials().map(|credentials| pb::HostSecrets {
            host: credentials.host().expose().as_str().into(),
            controller: credentials.controller().expose().as_str().into(),
        });
        pb::HostRule { admission: admission.into(), secrets }
    }

    fn receive(message: pb::HostRule) -> Result<Self, Malformed> {
        match (message.admission(), &message.secrets) {
            (pb::Admission::Denied, None) => Ok(Self::Denied),
            (pb::Admission::Named, None) => Ok(Self::Named),
            (pb::Admission::Authenticated, Some(secrets)) => {
                hazel_catalog::authenticated(&secrets.host, &secrets.controller)
                    .ok_or(Malformed("host secret"))
            }
            _ => Err(Malformed("host rule")),
        }
    }
}
required!(HostRule);

impl Wire<Vec<pb::Host>> for Hosts {
    fn send(self) -> Vec<pb::Host> {
        self.into_iter().map(|(nqn, rule)| pb::Host { nqn: nqn.send(), rule: rule.send() }).collect()
    }

    fn receive(messages: Vec<pb::Host>) -> Result<Self, Malformed> {
        messages.into_iter().map(|host| Ok((Wire::receive(host.nqn)?, Wire::receive(host.rule)?))).collect()
    }
}

impl Drop for pb::HostSecrets {
    fn drop(&mut self) {
        self.host.zeroize();
        self.controller.zeroize();
    }
}

impl fmt::Debug for pb::HostSecrets {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("HostSecrets").finish_non_exhaustive()
    }
}
