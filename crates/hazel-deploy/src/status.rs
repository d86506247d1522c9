//! What this machine can add to a status: its own services' answers, and what its anchors say while nothing runs.

use hazel_client::status::{OfflineDisk, Sources, Status};
use hazel_control::{Identity, Role};
use hazel_remote::DiskPaths;
use hazel_service::Failure;

use crate::session::{ASKERS, Session, Target, key_here, server_here};

impl Target {
    /// Connects as whoever may see the most.
    pub async fn status_session(&self) -> Result<Session, Failure> {
        self.session(ASKERS).await
    }

    /// The status of all that a session's view has.
    pub async fn status_of(&self, session: &Session) -> Result<Status, Failure> {
        self.gather(Ok(session)).await
    }

    /// The status of the deployment. A broker that cannot be asked is a part of it, and no failure.
    pub async fn status(&self) -> Result<Status, Failure> {
        match self.session_as(self.identity(ASKERS)?).await {
            Err(failure) if failure.status() == 2 => Err(failure),
            session => self.gather(session.as_ref().map_err(Failure::to_string)).await,
        }
    }

    async fn gather(&self, session: Result<&Session, String>) -> Result<Status, Failure> {
        let broker_silence = session.as_ref().ok().and_then(|session| session.silence.clone());
        let (deployment, mut sources) =
            (self.optional_deployment()?, Sources { broker_silence, ..Sources::default() });
        if self.gateway.is_some() || deployment.is_some_and(|it| it.has(Role::Local)) {
            sources.gateway = self.find_gateway(&self.operator(Role::Local)?)?;
        }
        if let Some(config) = deployment.map(|it| it.remote()).transpose()?.flatten() {
            let identity = self.operator(Role::Remote)?;
            if identity.role() != Role::Tenant {
                sources.server = Some((server_here(&config, &identity)?, key_here(self, Role::Remote)?));
            }
            if let Ok(own) = Identity::load(&config.identity, Role::Remote) {
                sources.offline_disks = DiskPaths::all(&config)?
                    .iter()
                    .map(|place| (place.device(&own), offline(place, &own)))
                    .collect();
            }
        }
        Status::gather(session.map(|session| &**session), sources).await
    }
}

fn offline(place: &DiskPaths, server: &Identity) -> OfflineDisk {
    OfflineDisk {
        path: place.disk.display().to_string(),
        salvages: place
            .summary(server)
            .map(|it| (it.salvages.count, it.salvages.last))
            .map_err(|it| it.to_string()),
        outage: place
            .outage()
            .map(|it| (format!("as of {}: {}", hazel_client::format_time(it.time), it.cause), it.is_refused)),
    }
}
