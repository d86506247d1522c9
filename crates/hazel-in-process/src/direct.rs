//! What stands in for the link between a gateway and a server.

use std::sync::Arc;
use std::time::Duration;

use hazel_catalog::Volume;
use hazel_control::{Fingerprint, Peer};
use hazel_core::{DeviceId, Inspect, SealedDevice, random_bytes};
use hazel_link::{Hello, Hosts, SessionRefusal, VolumeFacts, WriterName};
use hazel_local::{Connected, Connector, Problem, VolumeFailure};
use hazel_remote::{DeviceVolume, DiskPool, Unserved};
use hazel_service::{Failure, Shutdown};

const RETRY: Duration = Duration::from_millis(250);

/// From the gateway straight to the disks.
pub(crate) struct Direct<'a, D> {
    pub(crate) pool: &'a Arc<DiskPool>,
    /// The gateway's key.
    pub(crate) machine: Fingerprint,
    pub(crate) colocated: &'a [Peer],
    pub(crate) time_limit: Duration,
    /// It gives a name to the type of a handle.
    pub(crate) attach: fn(&DeviceVolume, Duration) -> D,
}

/// A part of a volume, whose requests fail once this is dropped.
struct Part {
    volume: DeviceVolume,
    pool: Arc<DiskPool>,
    device: DeviceId,
}

impl Part {
    fn problem(&self) -> Option<Problem> {
        self.volume.problem().map(|refusal| match refusal {
            SessionRefusal::Recovering => Problem::Waiting(self.pool.outage(self.device)),
            other => VolumeFailure::Refused(other).into(),
        })
    }
}

impl Drop for Part {
    fn drop(&mut self) {
        self.volume.end();
    }
}

impl<D: SealedDevice + Inspect + 'static> Connector for Direct<'_, D> {
    type Device = D;

    async fn connect(
        &self,
        volume: &Volume,
        expected: VolumeFacts,
        hosts: &dyn Fn() -> Hosts,
        waiting: &dyn Fn(Problem),
    ) -> Result<Connected<D>, Failure> {
        let writer = WriterName(u64::from_le_bytes(random_bytes()));
        let shared = volume.attachment_to(self.machine).is_some_and(|attachment| attachment.shared);
        let (taken, welcome) = loop {
            // No other gateway reaches these disks, so none can have changed the list.
            let hosts = hosts().checked_against(volume.placement.is_behind_on(expected.device));
            let hello = Hello { volume: volume.id, writer, resume: None, shared, hosts, is_probe: false };
            match self.pool.take(volume, expected.device, self.machine, hello).await {
                Ok(taken) => break taken,
                Err(Unserved::Refused(SessionRefusal::LostWrites)) => waiting(Problem::LostWrites),
                Err(Unserved::Refused(refusal)) => waiting(Problem::Waiting(refusal.to_string())),
                Err(Unserved::Disk(cause)) => waiting(Problem::Waiting(cause)),
            }
            tokio::time::sleep(RETRY).await;
        };
        let part = Part { volume: taken.clone(), pool: self.pool.clone(), device: expected.device };
        if !welcome.facts.satisfies(expected) {
            return Err(VolumeFailure::Mismatch { expected, found: welcome.facts }.into());
        }
        // Nothing is resent within one process, so nothing has to be saved.
        let (released, attach, time_limit) = (Shutdown::new(), self.attach, self.time_limit);
        released.request();
        Ok(Connected {
            open: Arc::new(move || attach(&taken, time_limit)),
            problem: Box::new(move || part.problem()),
            released,
            kept_all: welcome.kept_all,
        })
    }

    async fn probe(&self, _: &Volume, _: DeviceId, _: Hosts) -> Result<(), Failure> {
        Err(Failure::new("under `hazelctl up`, no other gateway reaches its disks; run the three daemons"))
    }

    fn colocated(&self) -> &[Peer] {
        self.colocated
    }
}
