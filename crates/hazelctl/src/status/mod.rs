//! `hazelctl status`: what the services, disks and volumes answer now.

mod answers;
mod cluster;
mod text;

use answers::Answers;
use cluster::{Cluster, Damage, Machine};
use hazel_catalog::{Limits, View};
use hazel_control::{Health, Role};
use hazel_service::Failure;
use serde::Serialize;

use crate::output;
use crate::session::{ASKERS, Session, Target};

#[derive(Serialize)]
pub(crate) struct Status {
    healthy: bool,
    services: Vec<Service>,
    /// These two are known only to an admin.
    machines: Vec<Machine>,
    open_leases: Option<u64>,
    pub(crate) disks: Vec<Disk>,
    pub(crate) volumes: Vec<Volume>,
}

#[derive(Serialize)]
struct Service {
    name: &'static str,
    problem: Option<String>,
    attestation: Option<String>,
}

/// The first three are in order of gravity.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum State {
    Online,
    #[default]
    Down,
    /// It was tampered with or rolled back.
    Refused,
    /// It is another machine's, and nothing is known of its health.
    Elsewhere,
    Detached,
}

impl State {
    fn of(problem: Option<&String>, is_refused: bool) -> Self {
        match (problem, is_refused) {
            (None, _) => Self::Online,
            (_, true) => Self::Refused,
            _ => Self::Down,
        }
    }
}

#[derive(Default, Serialize)]
pub(crate) struct Disk {
    pub(crate) name: String,
    id: String,
    pub(crate) machine: String,
    pub(crate) state: State,
    problem: Option<String>,
    pub(crate) path: Option<String>,
    /// Absent for a file, which grows on demand.
    pub(crate) capacity: Option<u64>,
    pub(crate) used: Option<u64>,
    pub(crate) promised: u64,
}

#[derive(Default, Serialize)]
pub(crate) struct Volume {
    pub(crate) name: String,
    id: String,
    nqn: String,
    pub(crate) tenant: String,
    pub(crate) size: u64,
    pub(crate) protection: String,
    strict: bool,
    read_only: bool,
    sector_size: usize,
    limits: Limits,
    key_generations: usize,
    pub(crate) disks: Vec<String>,
    attached_to: Vec<String>,
    shared: bool,
    pub(crate) state: State,
    problem: Option<String>,
    /// Those that are connected now.
    hosts: Vec<String>,
    pub(crate) allocated: Option<u64>,
    layout: Option<String>,
    /// These two are counted only on the `inline` layout.
    fast_reads: Option<u64>,
    slow_reads: Option<u64>,
    refused_reads: u64,
    last_refused: Option<Refused>,
    /// What a read or a scrub has found, until it is mended or cleared.
    damage: Option<Damage>,
    last_scrub: Option<String>,
    salvages: u64,
    last_salvage: Option<String>,
    /// Unknown while the broker does not answer.
    needs_backup: Option<bool>,
}

#[derive(Serialize)]
struct Refused {
    offset: u64,
    cause: String,
    time: String,
}

impl Status {
    pub(crate) async fn session(target: &Target) -> Result<Session, Failure> {
        target.session(ASKERS).await
    }

    pub(crate) async fn of(target: &Target, session: &Session) -> Result<Self, Failure> {
        Self::gather(target, Ok(session)).await
    }

    async fn gather(target: &Target, session: Result<&Session, String>) -> Result<Self, Failure> {
        let (answers, empty) = (Answers::gather(target).await?, View::default());
        let (view, unsaved, sees_all) = match &session {
            Ok(session) => (
                &session.view,
                Some(session.broker.unsaved_volumes().await?),
                session.identity.role() == Role::Admin,
            ),
            Err(_) => (&empty, None, false),
        };
        let health = match &session {
            Ok(session) => session.health().await?,
            Err(_) => Health::default(),
        };
        let services = answers.services(session, &health.problems);
        let (mut disks, mut volumes) =
            (answers.disks(view, sees_all), answers.volumes(view, unsaved.as_ref()));
        let cluster = Cluster { view, health: &health, is_admin: sees_all, asked: answers.gateway_key };
        cluster.complete_disks(&mut disks);
        cluster.complete_volumes(&mut volumes);
        let problems = services.iter().map(|it| &it.problem).chain(disks.iter().map(|it| &it.problem));
        let healthy = problems.chain(volumes.iter().map(|it| &it.problem)).all(Option::is_none);
        Ok(Self {
            healthy,
            services,
            machines: cluster.machines(),
            open_leases: health.open_leases,
            disks,
            volumes,
        })
    }
}

pub(crate) async fn run(target: &Target) -> Result<(), Failure> {
    let session = match target.session_as(target.identity(ASKERS)?).await {
        Err(failure) if failure.status() == 2 => return Err(failure),
        outcome => outcome.map_err(|failure| failure.to_string()),
    };
    let status = Status::gather(target, session.as_ref().map_err(String::clone)).await?;
    if output::is_json() {
        output::print_json(&status)?
    } else {
        status.print()
    }
    match status.disks.iter().any(|disk| disk.state == State::Refused) {
        true => Err(Failure::tampering("a disk is refused")),
        false if status.volumes.iter().any(|volume| volume.state == State::Refused) => {
            Err(Failure::tampering("a volume was rolled back"))
        }
        false if status.healthy => Ok(()),
        false => Err(Failure::new("the deployment is not fully up")),
    }
}
