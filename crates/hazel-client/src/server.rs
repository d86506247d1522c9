//! A connection to one server.

use std::time::Duration;

use hazel_control::admin::{
    Channel, DiskStatus, GetStatusRequest, MeasureSnapshotsRequest, MeasureSnapshotsResponse, RescanRequest,
    ServerClient, ServerStatus,
};
use hazel_core::DeviceId;
use hazel_service::Failure;

use crate::call::{CallError, STATUS_TIME, WHILE_ALIVE, answer};

const POLL_INTERVAL: Duration = Duration::from_millis(250);

/// A `hazel-remote`. It answers only on its own machine.
pub struct Server(ServerClient);

impl Server {
    /// The one at the other end of this channel.
    pub fn over(channel: Channel) -> Self {
        Self(ServerClient::new(channel))
    }

    /// How it and its disks are.
    pub async fn status(&self) -> Result<ServerStatus, CallError> {
        answer(STATUS_TIME, self.0.clone().get_status(GetStatusRequest { is_brief: false, volume_id: None }))
            .await
    }

    /// What deleting each snapshot would free on its disks now.
    pub async fn measure_snapshots(&self) -> Result<MeasureSnapshotsResponse, CallError> {
        answer(WHILE_ALIVE, self.0.clone().measure_snapshots(MeasureSnapshotsRequest {})).await
    }

    /// Has it open each listed disk and close each other one. Absent if it is not running, and so will when it starts.
    pub async fn rescan(&self) -> Result<Option<ServerStatus>, Failure> {
        match answer(WHILE_ALIVE, self.0.clone().rescan(RescanRequest {})).await {
            Err(CallError::NotRunning) => Ok(None),
            outcome => outcome
                .map(Some)
                .map_err(|cause| Failure::new(cause).context("the server cannot look at its disks")),
        }
    }

    /// The same, and waits until it serves this disk.
    pub async fn open_disk(&self, id: DeviceId) -> Result<Option<DiskStatus>, Failure> {
        let Some(mut status) = self.rescan().await? else { return Ok(None) };
        loop {
            let disk = status.disks.into_iter().find(|disk| disk.id == id.to_string());
            let disk = disk.ok_or_else(|| Failure::new("the server does not list the disk"))?;
            match disk.problem {
                None => return Ok(Some(disk)),
                // Its recovery may take long.
                Some(_) if disk.is_opening => tokio::time::sleep(POLL_INTERVAL).await,
                Some(problem) => {
                    let failure = if disk.is_refused { Failure::tampering } else { Failure::new };
                    return Err(failure(problem).context("the server cannot serve the disk"));
                }
            }
            status = self.status().await?;
        }
    }
}
