//! Answers operators and monitors about the disks.

use std::sync::Arc;

use futures_util::future::join_all;
use hazel_control::admin::{
    self, DiskStatus, GetStatusRequest, MeasureSnapshotsRequest, MeasureSnapshotsResponse, RescanRequest,
    Server, ServerStatus,
};
use hazel_control::monitor::Report;
use hazel_control::{DiskHealth, Heartbeat};
use hazel_core::SECTOR_SIZE;
use hazel_service::OrLog;
use tonic::{Request, Response, Status};

use crate::DiskPool;
use crate::disk_task::{DiskTask, State};

/// A disk that holds a status up for this long has stopped answering.
const PROBE_TIME: std::time::Duration = std::time::Duration::from_secs(3);

impl DiskPool {
    async fn status(&self) -> ServerStatus {
        let watcher = &self.context.watcher;
        let disks = join_all(self.tasks().iter().map(|task| self.disk_status(task))).await;
        let broker_problem = watcher.problem().map(|problem| problem.to_string());
        ServerStatus { broker_problem, disks, attestation: watcher.identity().attestation() }
    }

    async fn disk_status(&self, task: &DiskTask) -> DiskStatus {
        let (watcher, state) = (&self.context.watcher, task.state());
        let id = task.device();
        let name = watcher.view().zip(id).and_then(|(view, id)| Some(view.device(id)?.name.as_str().into()));
        let mut status = DiskStatus {
            id: id.map(|id| id.to_string()).unwrap_or_default(),
            name: name.unwrap_or_default(),
            path: task.place().disk.display().to_string(),
            provisioned: watcher.view().zip(id).map_or(0, |(view, id)| view.provisioned(id)),
            is_opening: matches!(state, State::Opening),
            ..DiskStatus::default()
        };
        match state {
            State::Opening | State::Closed => status.problem = Some("it is being opened or closed".into()),
            State::Failed { cause, is_refused, .. } => {
                (status.problem, status.is_refused) = (Some(cause), is_refused)
            }
            State::Open(device) => {
                let (store, unwitnessed) = (device.supervisor.store(), device.unwitnessed.lock().clone());
                status.is_witnessed = device.is_witnessed();
                let probed = device.clone();
                let probe = device.worker.spawn(async move || {
                    let (size, misplaced, path) = {
                        let (disk, seen) = &mut *probed.disk.lock();
                        (disk.measure(), seen.problem(), seen.path.clone())
                    };
                    let used = match store {
                        Some(store) if store.catch_up().await.is_ok() => Some(store.used_blocks()),
                        _ => None,
                    };
                    (size, misplaced, path, used)
                });
                let Ok(Ok((size, misplaced, path, used))) = tokio::time::timeout(PROBE_TIME, probe).await
                else {
                    return DiskStatus { problem: Some("it does not answer".into()), ..status };
                };
                status.path = path.display().to_string();
                status.used = used.unwrap_or(0) * SECTOR_SIZE as u64;
                status.capacity = size.as_ref().ok().and_then(|blocks| Some((*blocks)? * SECTOR_SIZE as u64));
                status.problem = unwitnessed
                    .filter(|_| !status.is_witnessed)
                    .map(|cause| format!("it is not witnessed: {cause}"))
                    .or(misplaced.map(String::from))
                    .or(size.err().map(|error| error.to_string()))
                    .or(used.is_none().then(|| "it has failed, and is recovering".into()));
            }
        }
        status
    }

    pub(crate) async fn heartbeat(&self) -> Heartbeat {
        let health = |DiskStatus { id, problem, is_refused, used, capacity, .. }| {
            let id = id.parse().ok()?;
            let snapshots = match self.state_of(id) {
                Some(State::Open(device)) => device.snapshot_sizes.lock().clone(),
                _ => Vec::new(),
            };
            Some(DiskHealth { id, problem, is_refused, used, capacity, snapshots })
        };
        let mut disks: Vec<_> = self.status().await.disks.into_iter().filter_map(health).collect();
        let view = self.context.watcher.view().unwrap_or_default();
        for id in view.devices.iter().map(|device| device.id) {
            if disks.iter().all(|disk| disk.id != id) {
                let problem = Some("its server has not opened it; run `hazelctl status` there".into());
                disks.push(DiskHealth {
                    id,
                    problem,
                    is_refused: false,
                    used: 0,
                    capacity: None,
                    snapshots: Vec::new(),
                });
            }
        }
        Heartbeat { disks, volumes: Vec::new(), serial: view.serial }
    }

    pub(crate) async fn report(&self) -> Report {
        let (status, mut report) = (self.status().await, Report::new(self.context.watcher.identity()));
        report.broker(status.broker_problem);
        let view = self.context.watcher.view().unwrap_or_default();
        for DiskStatus { name, path, problem, is_refused, capacity, used, provisioned, .. } in status.disks {
            let labels = &[("disk", &*name), ("path", &*path)];
            let has_alarm = view.devices.iter().any(|it| it.name.as_str() == name && it.alarm.is_some());
            report.gauge(
                "hazel_disk_alarm",
                "Whether it was refused and taken back, until that is cleared.",
                labels,
                has_alarm,
            );
            report.gauge("hazel_disk_up", "Whether the disk is served.", labels, problem.is_none());
            report.gauge(
                "hazel_disk_refused",
                "Whether it was tampered with or rolled back.",
                labels,
                is_refused,
            );
            report.gauge("hazel_disk_used_bytes", "Space taken by data and metadata.", labels, used);
            report.gauge(
                "hazel_disk_provisioned_bytes",
                "What it would hold if its volumes were full.",
                labels,
                provisioned,
            );
            if let Some(capacity) = capacity {
                report.gauge(
                    "hazel_disk_capacity_bytes",
                    "The size of a device. A file has none.",
                    labels,
                    capacity,
                );
            }
            problem.inspect(|cause| report.problem(format_args!("disk {path:?}: {cause}")));
        }
        report
    }

    fn check<T>(&self, request: &Request<T>) -> Result<(), Status> {
        let is_allowed = admin::is_operator(&self.context.watcher, admin::caller(request)?);
        if is_allowed {
            Ok(())
        } else {
            Err(Status::permission_denied("only an admin, or this machine, may ask that"))
        }
    }
}

#[tonic::async_trait]
impl Server for DiskPool {
    async fn get_status(&self, request: Request<GetStatusRequest>) -> Result<Response<ServerStatus>, Status> {
        self.check(&request)?;
        if !request.get_ref().is_brief {
            // A failure shows in the status.
            tokio::time::timeout(PROBE_TIME, self.context.watcher.refresh())
                .await
                .or_log("ask the broker in time");
        }
        Ok(Response::new(self.status().await))
    }

    async fn measure_snapshots(
        &self,
        request: Request<MeasureSnapshotsRequest>,
    ) -> Result<Response<MeasureSnapshotsResponse>, Status> {
        self.check(&request)?;
        let measure = async |task: Arc<DiskTask>| {
            let State::Open(device) = task.state() else { return None };
            let sizes = tokio::time::timeout(PROBE_TIME, device.measure_snapshots(true)).await;
            Some((device.id, sizes.ok()?.or_log("measure the snapshots")?))
        };
        let mut answer = MeasureSnapshotsResponse::default();
        for (disk, sizes) in join_all(self.tasks().into_iter().map(measure)).await.into_iter().flatten() {
            answer.disk_ids.push(disk.to_string());
            sizes
                .into_iter()
                .for_each(|size| *answer.bytes.entry(size.id.to_string()).or_default() += size.bytes);
        }
        Ok(Response::new(answer))
    }

    async fn rescan(&self, request: Request<RescanRequest>) -> Result<Response<ServerStatus>, Status> {
        self.check(&request)?;
        self.context.watcher.refresh().await.or_log("ask the broker");
        DiskPool::rescan(self).await.map_err(|failure| Status::failed_precondition(failure.to_string()))?;
        Ok(Response::new(self.status().await))
    }
}
