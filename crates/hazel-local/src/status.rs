//! What the gateway says of itself and its volumes, to people and to the broker.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use futures_lite::future::zip;
use futures_util::future::join_all;
use hazel_catalog::{DiskCopy, Volume};
use hazel_control::admin::{CopyProgress, CopyStatus, GatewayStatus, VolumeStatus};
use hazel_control::{Heartbeat, VolumeHealth};
use hazel_core::{Layout, SECTOR_SIZE};
use tokio::time::timeout;

use crate::meter::{Meter, Operation};
use crate::stack::Part;
use crate::volumes::{Entry, Volumes};
use crate::{CopyReport, Problem, Progress};

/// How long a status waits for another service before it says that there is no answer.
const PROBE_TIME: Duration = Duration::from_secs(3);

impl<D: Part> Volumes<D> {
    /// Unless it is brief, it asks the other services, so that none is called well that does not answer.
    pub(crate) async fn status(&self, is_brief: bool, entries: Vec<Arc<Entry<D>>>) -> GatewayStatus {
        let watcher = &self.watcher;
        let broker = async {
            let is_silent = !is_brief && timeout(PROBE_TIME, watcher.refresh()).await.is_err();
            watcher.problem().map(|it| it.to_string()).or(is_silent.then(|| "it does not answer".into()))
        };

        let (broker_problem, volumes) =
            zip(broker, join_all(entries.iter().map(|it| self.volume_status(it, is_brief)))).await;
        GatewayStatus {
            broker_problem,
            volumes,
            attestation: watcher.identity().attestation(),
            broker_attestation: watcher.broker().peer().map(|peer| peer.attestation()),
            withheld: watcher.view().unwrap_or_default().withheld.clone(),
        }
    }

    fn copy_statuses(&self, entry: &Entry<D>, volume: &Volume) -> Vec<CopyStatus> {
        let has_several = volume.placement.is_mirrored() && !entry.is_standby();
        let Some(served) = entry.layers.lock().clone().filter(|_| has_several) else { return Vec::new() };
        let (view, bytes) = (self.watcher.view().unwrap_or_default(), |sectors: u64| {
            sectors.saturating_mul(SECTOR_SIZE as u64)
        });
        let describe = |Progress { is_check, done, total, elapsed }| CopyProgress {
            done: bytes(done),
            total: bytes(total.max(done)),
            seconds_left: (elapsed.as_millis() * u128::from(total.saturating_sub(done)))
                .checked_div(u128::from(done) * 1000)
                .and_then(|seconds| seconds.try_into().ok()),
            is_check,
        };
        let status = |copy: &DiskCopy| {
            let CopyReport { problem, mended, resynced, progress } = served.copies.report(copy.disk);
            CopyStatus {
                disk_id: copy.disk.to_string(),
                disk: view.device(copy.disk).map(|it| it.name.as_str().into()).unwrap_or_default(),
                is_current: copy.is_current(),
                problem,
                mended: bytes(mended),
                resynced: bytes(resynced),
                progress: progress.map(describe),
            }
        };
        volume.placement.copies.iter().map(status).collect()
    }

    async fn volume_status(&self, entry: &Entry<D>, is_brief: bool) -> VolumeStatus {
        let volume = entry.volume();
        let copies = self.copy_statuses(entry, &volume);
        let mut status = VolumeStatus {
            id: volume.id.to_string(),
            name: volume.name.into(),
            tenant: volume.tenant.into(),
            size: volume.size,
            is_snapshot: volume.snapshot.is_some(),
            hosts: entry.hosts(),
            is_refused: entry.problem() == Some(Problem::WentBack),
            is_standby: entry.is_standby(),
            copies,
            ..VolumeStatus::default()
        };
        let served = match entry.served() {
            Ok(served) => served,
            Err(cause) => {
                return VolumeStatus { problem: Some(cause).filter(|_| !status.is_standby), ..status };
            }
        };
        let (common, meters) = (&served.common, served.common.meters.lock().clone());
        let traffic = |operation| Some(Meter::sum(meters.iter().map(|meter| &**meter), operation));
        [status.reads, status.writes, status.flushes] =
            [Operation::Read, Operation::Write, Operation::Flush].map(traffic);
        (status.refused_reads, status.last_refused) = common.refusals.lock().clone();
        status.failed_requests = common.failures.load(Ordering::Relaxed);
        status.throttled_nanoseconds =
            common.throttle.time_throttled().as_nanos().try_into().unwrap_or(u64::MAX);
        status.scrubbed = common.findings.scrubbed_bytes();
        status.problem = served.problem().map(|problem| problem.to_string());
        if is_brief || status.problem.is_some() {
            return status;
        }
        match timeout(PROBE_TIME, self.usage(&served)).await {
            Ok(Ok(usage)) => {
                status.allocated = volume.size.min(usage.allocated.get().saturating_mul(SECTOR_SIZE as u64));
                (status.salvages, status.last_salvage) = (usage.salvages.get(), usage.salvaged_at.get());
                (status.fast_reads, status.slow_reads) = (usage.fast_reads.get(), usage.slow_reads.get());
                status.layout = Layout::from_code(usage.layout).map(|it| it.to_string()).unwrap_or_default();
            }

            Ok(Err(failure)) => status.problem = Some(failure.to_string()),
            Err(_) => {
                status.problem =
                    Some(served.problem().map_or("its server does not answer".into(), |it| it.to_string()))
            }
        }
        status
    }

    pub(crate) fn heartbeat(&self) -> Heartbeat {
        let mut groups = BTreeMap::<_, Vec<_>>::new();
        for entry in self.all().iter().filter(|entry| !entry.stop.is_requested()) {
            groups.entry(entry.problem()).or_default().push(entry.volume.borrow().id);
        }
        let health = |(problem, ids): (Option<Problem>, _)| VolumeHealth {
            ids,
            is_refused: problem == Some(Problem::WentBack),
            problem: problem.map(|problem| problem.to_string()),
        };
        let serial = self.watcher.view().unwrap_or_default().serial;
        Heartbeat { serial, volumes: groups.into_iter().map(health).collect(), disks: Vec::new() }
    }
}
