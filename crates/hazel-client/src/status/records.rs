//! A status as data. Its JSON is that of `hazelctl status --json`, with sizes in bytes and times in RFC 3339 form.

use std::fmt;

use hazel_catalog::{CopyState, Limits, Retention};
use hazel_control::Role;
use serde::Serialize;

/// A deployment.
#[derive(Debug, Serialize)]
pub struct Status {
    /// Whether no service, disk, volume or schedule has a problem, and no volume is degraded.
    pub healthy: bool,
    /// Those that were asked.
    pub services: Vec<Service>,
    /// Its gateways and servers, for an admin.
    pub machines: Vec<Machine>,
    /// The leases of nonces that gateways hold, for an admin.
    pub open_leases: Option<u64>,
    /// Its disks.
    pub disks: Vec<Disk>,
    /// Its volumes.
    pub volumes: Vec<Volume>,
    /// Those of their snapshots that somebody has attached, or that are damaged.
    pub snapshots: Vec<Volume>,
}

/// A program that was asked.
#[derive(Debug, Serialize)]
pub struct Service {
    /// Such as `hazel-local`.
    pub name: &'static str,
    /// What that program is.
    #[serde(skip)]
    pub role: Role,
    /// Why it is not well.
    pub problem: Option<String>,
    /// The kind of evidence that it has shown.
    pub attestation: Option<String>,
}

/// A gateway or a server, as the broker has heard of it.
#[derive(Debug, Serialize)]
pub struct Machine {
    /// What it was enrolled as.
    pub name: String,
    /// Which of the two it is.
    pub role: Role,
    /// The time of its last heartbeat.
    pub last_heard: Option<String>,
    /// Whether that is too long ago.
    pub silent: bool,
}

/// How a disk or a volume is. The first four are in order of gravity.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum State {
    /// It is served.
    Online,
    /// It is served, but has fewer current copies than it is to have.
    Degraded,
    /// It should be served, and is not.
    #[default]
    Down,
    /// It was tampered with or rolled back.
    Refused,
    /// It is another machine's, and nothing is known of its health.
    Elsewhere,
    /// No gateway is to serve it.
    Detached,
}

impl State {
    pub(super) fn of(problem: Option<&String>, is_refused: bool) -> Self {
        match (problem, is_refused) {
            (None, _) => Self::Online,
            (_, true) => Self::Refused,
            _ => Self::Down,
        }
    }
}

impl fmt::Display for State {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Online => "online",
            Self::Degraded => "DEGRADED",
            Self::Down => "DOWN",
            Self::Refused => "REFUSED",
            Self::Elsewhere => "elsewhere",
            Self::Detached => "detached",
        })
    }
}

/// A disk.
#[derive(Debug, Default, Serialize)]
pub struct Disk {
    /// Its name in the catalog.
    pub name: String,
    /// Its device's ID.
    pub id: String,
    /// Its server's name.
    pub machine: String,
    /// How it is.
    pub state: State,
    /// Why it is not online.
    pub problem: Option<String>,
    /// Known only on its own machine.
    pub path: Option<String>,
    /// Absent for a file, which grows on demand.
    pub capacity: Option<u64>,
    /// What it holds, or keeps for reserved volumes.
    pub used: Option<u64>,
    /// What it would hold if all its volumes were full.
    #[serde(rename = "promised")]
    pub provisioned: u64,
    /// Whether it is being emptied, or was, and so takes no new copy.
    pub draining: bool,
    /// Why it was refused before it was taken back unaided, until someone clears that.
    pub alarm: Option<String>,
}

/// A volume.
#[derive(Debug, Default, Serialize)]
pub struct Volume {
    /// Its name.
    pub name: String,
    /// Its ID.
    pub id: String,
    /// What hosts connect to.
    pub nqn: String,
    /// Its owner.
    pub tenant: String,
    /// What hosts see.
    pub size: u64,
    /// Whether its disks keep room for all of it. Absent for a thin volume.
    pub reserved: Option<bool>,
    /// Its level of protection.
    pub protection: String,
    /// Whether every write is durable at once.
    pub strict: bool,
    /// Whether hosts may only read it.
    pub read_only: bool,
    /// As hosts see it.
    pub sector_size: usize,
    /// What it may take of each gateway.
    pub limits: Limits,
    /// How many keys it has.
    pub key_generations: usize,
    /// Those that have a part of it, stripe by stripe.
    pub disks: Vec<String>,
    /// How many copies it is to have.
    pub wanted_copies: u8,
    /// How it is on each of those disks.
    pub copies: Vec<DiskCopy>,
    /// The names of its gateways.
    pub attached_to: Vec<String>,
    /// Those among them that only wait to take over.
    pub standby: Vec<String>,
    /// Whether several may write.
    pub shared: bool,
    /// How it is.
    pub state: State,
    /// Why it is not online.
    pub problem: Option<String>,
    /// Those that are connected now.
    pub hosts: Vec<String>,
    /// What was written, and not trimmed since.
    pub allocated: Option<u64>,
    /// That of its disks.
    pub layout: Option<String>,
    /// On the `inline` layout, the reads that needed no metadata from the disk.
    pub fast_reads: Option<u64>,
    /// The others there.
    pub slow_reads: Option<u64>,
    /// The reads that met damage since its gateway began to serve it.
    pub refused_reads: u64,
    /// The last of those.
    pub last_refused: Option<Refused>,
    /// What a read or a scrub has found, until it is mended or cleared.
    pub damage: Option<Damage>,
    /// When the last whole scrub began.
    pub last_scrub: Option<String>,
    /// How often its disks were salvaged.
    pub salvages: u64,
    /// When one last was.
    pub last_salvage: Option<String>,
    /// Whether it has a key that is in no backup. Unknown while the broker does not answer.
    pub needs_backup: Option<bool>,
    /// How many snapshots it has.
    pub snapshots: usize,
    /// When they are taken.
    pub schedule: Option<Schedule>,
}

/// One copy of one stripe of a volume.
#[derive(Debug, Serialize)]
pub struct DiskCopy {
    /// Its disk's name.
    pub disk: String,
    /// From 0.
    pub stripe: u8,
    /// Whether it has every write.
    pub state: CopyState,
    /// Whether it goes once the others are current.
    pub leaving: bool,
    /// Why it is not in use, or is not being brought up to date. This and the rest are known only at its gateway.
    pub problem: Option<String>,
    /// The bytes that were damaged there and were mended from another copy, since its gateway began to serve it.
    pub mended: u64,
    /// Those that resyncs have written there in that time.
    pub resynced: u64,
    /// Its resync, if one is under way.
    pub resync: Option<Pass>,
    /// The check of the other copies that comes before it is dropped by choice.
    pub check: Option<Pass>,
}

/// How far a resync or a check has come. With snapshots, it has a pass for each.
#[derive(Debug, Serialize)]
pub struct Pass {
    /// The bytes that it has compared.
    pub done: u64,
    /// About how many there are.
    pub total: u64,
    /// At its pace so far.
    pub seconds_left: Option<u64>,
}

/// A volume's schedule.
#[derive(Debug, Serialize)]
pub struct Schedule {
    /// The seconds between two snapshots.
    pub every: u64,
    /// Which of them stay.
    pub keep: Retention,
    /// The place that they are pushed to.
    pub archive: Option<String>,
    /// When it last took one.
    pub last_snapshot: Option<String>,
    /// When the newest one that the archive has was taken.
    pub last_pushed: Option<String>,
    /// Why it fails, or how far it is behind.
    pub problem: Option<String>,
}

impl From<&hazel_catalog::Schedule> for Schedule {
    fn from(schedule: &hazel_catalog::Schedule) -> Self {
        Self {
            every: schedule.every,
            keep: schedule.keep,
            archive: schedule.archive.clone(),
            last_snapshot: schedule.state.last_snapshot.map(crate::format_time),
            last_pushed: schedule.state.last_pushed.map(crate::format_time),
            problem: schedule.problem(hazel_service::unix_time()),
        }
    }
}

/// A read that met damage.
#[derive(Debug, Serialize)]
pub struct Refused {
    /// Where in the volume.
    pub offset: u64,
    /// What was wrong.
    pub cause: String,
    /// When.
    pub time: String,
}

/// Damage that the broker keeps a record of.
#[derive(Debug, Serialize)]
pub struct Damage {
    /// When it was found.
    pub time: String,
    /// Where in the volume, unless it is in a disk's metadata.
    pub offset: Option<u64>,
    /// What was wrong.
    pub cause: String,
}
