//! What the services, disks and volumes of a deployment answer now.

mod answers;
mod cluster;
mod records;

use std::collections::BTreeMap;

use answers::Answers;
use cluster::Cluster;
use hazel_catalog::View;
use hazel_control::{Fingerprint, Health, Role};
use hazel_core::DeviceId;
use hazel_service::Failure;
pub use records::{Damage, Disk, DiskCopy, Machine, Pass, Refused, Schedule, Service, State, Status, Volume};

use crate::{Client, Gateway, Server};

/// What can be asked besides the broker.
#[derive(Default)]
pub struct Sources {
    /// A gateway.
    pub gateway: Option<Gateway>,
    /// A server, with its key.
    pub server: Option<(Server, Option<Fingerprint>)>,
    /// That server's disks. An anchor that cannot be read may leave its device unknown.
    pub offline_disks: BTreeMap<Option<DeviceId>, OfflineDisk>,
    /// Why the broker does not answer, if the client has opened its store instead.
    pub broker_silence: Option<String>,
}

/// What a disk's anchor says while nothing runs.
pub struct OfflineDisk {
    /// Where the disk is said to be.
    pub path: String,
    /// How often it was salvaged and when it last was, or why its anchor cannot be read.
    pub salvages: Result<(u64, u64), String>,
    /// Why it last failed, and whether it was refused.
    pub outage: Option<(String, bool)>,
}

impl Status {
    /// Fails unless all is well, and as tampering if a disk or a volume is refused.
    pub fn check(&self) -> Result<(), Failure> {
        if self.disks.iter().any(|disk| disk.state == State::Refused) {
            Err(Failure::tampering("a disk is refused"))
        } else if self.volumes.iter().any(|volume| volume.state == State::Refused) {
            Err(Failure::tampering("a volume was rolled back"))
        } else if self.healthy {
            Ok(())
        } else if let Some(volume) =
            self.volumes.iter().find(|it| it.state != State::Down && it.has_failing_schedule())
        {
            Err(Failure::new(format!("the schedule of volume {:?} needs attention", volume.name)))
        } else if let Some(volume) = self.volumes.iter().find(|it| it.state == State::Degraded) {
            Err(Failure::new(format!("volume {:?} is degraded", volume.name)))
        } else {
            Err(Failure::new("the deployment is not fully up"))
        }
    }

    /// Asks a client's broker and these sources. Without a client, `session` says why there is none.
    pub async fn gather(session: Result<&Client, String>, sources: Sources) -> Result<Self, Failure> {
        let (answers, empty) = (Answers::gather(sources).await, View::default());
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
        let listed = view.volumes.iter().filter(|it| it.snapshot.is_some());
        let is_private: BTreeMap<_, _> = listed.map(|it| (it.id.to_string(), it.is_private())).collect();
        let snapshots = volumes.extract_if(.., |it| is_private.contains_key(&it.id));
        let snapshots: Vec<_> = snapshots.filter(|it| !is_private[&it.id] || it.damage.is_some()).collect();
        let problems = services.iter().map(|it| &it.problem).chain(disks.iter().map(|it| &it.problem));
        let healthy =
            problems.chain(volumes.iter().chain(&snapshots).map(|it| &it.problem)).all(Option::is_none)
                && !volumes.iter().any(|it| it.has_failing_schedule() || it.state == State::Degraded);
        Ok(Self {
            healthy,
            services,
            machines: cluster.machines(),
            open_leases: health.open_leases,
            disks,
            volumes,
            snapshots,
        })
    }
}

impl Volume {
    /// Whether it has a schedule that fails, or is behind.
    pub fn has_failing_schedule(&self) -> bool {
        self.schedule.as_ref().is_some_and(|schedule| schedule.problem.is_some())
    }
}

impl Client {
    /// How the deployment is, as the broker and this client's gateway see it.
    pub async fn status(&mut self) -> Result<Status, Failure> {
        self.refresh().await?;
        Status::gather(Ok(self), Sources { gateway: self.gateway()?, ..Sources::default() }).await
    }
}
