//! Answers operators: the status of each volume, scrubs, and changes of hosts.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use hazel_control::admin::{
    Admin, GetStatusRequest, GetStatusResponse, ReloadHostsRequest, ReloadHostsResponse, ScrubRequest,
    ScrubResponse, VolumeStatus,
};
use hazel_control::{Broker, Volume};
use hazel_core::{Inspect, IoError, Layout, Query, SECTOR_SIZE, SealedDevice, Usage};
use hazel_rt::WorkerHandle;
use parking_lot::Mutex;
use tokio::time::timeout;
use tonic::{Request, Response, Status};

use crate::doorkeeper::Doorkeeper;
use crate::gateway::Stack;

/// How long a status waits for another service before it says that there is no answer.
const PROBE_TIME: Duration = Duration::from_secs(3);

/// The volumes that the broker has listed, each with its stack once it is served.
pub(crate) type Listed<D> = Arc<Mutex<Vec<(Volume, Option<Stack<D>>)>>>;

pub(crate) struct AdminService<D> {
    pub(crate) volumes: Listed<D>,
    pub(crate) broker: Broker,
    pub(crate) doorkeeper: Arc<Doorkeeper>,
    pub(crate) worker: WorkerHandle,
}

impl<D: SealedDevice + Inspect + 'static> AdminService<D> {
    /// Asks the store itself, so that a volume is called online only if it answers.
    async fn volume_status(&self, (volume, stack): (Volume, Option<Stack<D>>)) -> VolumeStatus {
        let mut status = VolumeStatus {
            id: volume.id.to_string(),
            name: volume.name,
            size: volume.size,
            protection: volume.protection.to_string(),
            strict: volume.strict,
            problem: Some("hazel-remote does not answer, or its disk is recovering".into()),
            ..VolumeStatus::default()
        };
        let Some(stack) = stack else { return status };
        let asked = stack.clone();
        let usage =
            self.worker.spawn(|| async move { asked.get().device.device.ask::<Usage>(Query::Usage).await });
        match timeout(PROBE_TIME, usage).await {
            Ok(Ok(Ok(usage))) => {
                status.problem = None;
                status.allocated = status.size.min(usage.allocated.get().saturating_mul(SECTOR_SIZE as u64));
                (status.salvages, status.last_salvage) = (usage.salvages.get(), usage.salvaged_at.get());
                (status.fast_reads, status.slow_reads) = (usage.fast_reads.get(), usage.slow_reads.get());
                status.layout = Layout::from_code(usage.layout).map(|it| it.to_string()).unwrap_or_default();
            }
            Ok(Ok(Err(IoError::VolumeFailed))) => {
                status.problem = Some("it has failed; hazel-local's log says why".into())
            }
            _ => {}
        }
        let refusals = self.worker.spawn(|| async move { stack.get().refusals.lock().clone() });
        (status.refused_reads, status.last_refused) = refusals.await.unwrap_or_default();
        status
    }
}

#[tonic::async_trait]
impl<D: SealedDevice + Inspect + 'static> Admin for AdminService<D> {
    async fn get_status(&self, _: Request<GetStatusRequest>) -> Result<Response<GetStatusResponse>, Status> {
        let listed = self.volumes.lock().clone();
        let volumes = join_all(listed.iter().map(|volume| self.volume_status(volume.clone())));
        let (mut volumes, answer) =
            futures_lite::future::zip(volumes, timeout(PROBE_TIME, self.broker.unsaved_volumes())).await;
        let unsaved =
            answer.map_or(Err("it does not answer".into()), |it| it.map_err(|error| error.to_string()));
        for (status, (volume, _)) in volumes.iter_mut().zip(&listed) {
            status.needs_backup = unsaved.as_ref().ok().map(|unsaved| unsaved.contains(&volume.id));
        }
        let broker_problem = unsaved.err();
        Ok(Response::new(GetStatusResponse { broker_problem, volumes }))
    }

    async fn reload_hosts(
        &self,
        _: Request<ReloadHostsRequest>,
    ) -> Result<Response<ReloadHostsResponse>, Status> {
        self.doorkeeper.reload().await?;
        self.doorkeeper.drained().await;
        Ok(Response::new(ReloadHostsResponse { serves_any_host: self.doorkeeper.serves_any_host() }))
    }

    async fn scrub(&self, request: Request<ScrubRequest>) -> Result<Response<ScrubResponse>, Status> {
        let ScrubRequest { volume_id, offset, journal_searches } = request.into_inner();
        let found = self
            .volumes
            .lock()
            .iter()
            .find(|(volume, _)| volume.id.to_string() == volume_id)
            .map(|(_, stack)| stack.clone());
        let stack = found.ok_or_else(|| Status::not_found("there is no such volume"))?;
        let stack = stack.ok_or_else(|| Status::unavailable("the volume is not being served yet"))?;
        let step = self
            .worker
            .spawn(move || async move { stack.get().device.scrub(offset, journal_searches).await });
        let answer = step.await.unwrap_or(Err(IoError::Unavailable));
        answer.map(Response::new).map_err(|error| Status::unavailable(error.to_string()))
    }
}
