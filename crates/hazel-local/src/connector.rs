//! How the gateway reaches the disks: over the network, or in its own process.

use std::sync::Arc;

use hazel_catalog::Volume;
use hazel_control::Peer;
use hazel_core::{DeviceId, Inspect, SealedDevice};
use hazel_link::{Hosts, SessionRefusal, VolumeFacts};
use hazel_service::{Failure, Shutdown};

use crate::VolumeFailure;

/// Why a volume's requests would wait or fail now, from the mildest to the gravest.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, thiserror::Error)]
pub enum Problem {
    /// It passes by itself.
    #[error("{0}")]
    Waiting(String),
    /// It lasts until the volume is opened anew.
    #[error("{0}")]
    Failed(String),
    /// It lasts until the tenant accepts that.
    #[error(
        "its disk may have lost writes that were acknowledged but not flushed; disconnect its hosts, run `hazelctl attach VOLUME --accept-loss`, and check its file systems"
    )]
    LostWrites,
    /// It lasts until the right disk is back, or this one is salvaged.
    #[error(
        "it is older than its last flush, so its disk was rolled back; put the latest disk and anchor back, or accept this state with `hazelctl salvage` on the disk's machine"
    )]
    WentBack,
}

impl From<VolumeFailure> for Problem {
    fn from(failure: VolumeFailure) -> Self {
        match failure {
            VolumeFailure::Refused(SessionRefusal::WentBack) => Self::WentBack,
            VolumeFailure::Refused(SessionRefusal::LostWrites) => Self::LostWrites,
            other => Self::Failed(format!("it has failed, since {other}")),
        }
    }
}

/// Reaches the parts of volumes.
pub trait Connector {
    /// One thread's handle on a part.
    type Device: SealedDevice + Inspect + 'static;

    /// Waits until a volume's part on one disk is served and [satisfies](VolumeFacts::satisfies) the `expected` facts.
    /// Meanwhile it tells `waiting` why, and asks `hosts` whether a loss has been accepted.
    async fn connect(
        &self,
        volume: &Volume,
        expected: VolumeFacts,
        hosts: &dyn Fn() -> Hosts,
        waiting: &dyn Fn(Problem),
    ) -> Result<Connected<Self::Device>, Failure>;

    /// Asks whether a volume's part on one disk would take this gateway as its writer now. That disturbs no other.
    async fn probe(&self, volume: &Volume, device: DeviceId, hosts: Hosts) -> Result<(), Failure>;

    /// The other services in the gateway's process. No session with them could be ended, so a volume is served only
    /// while the deployment and its tenant accept them all.
    fn colocated(&self) -> &[Peer] {
        &[]
    }
}

/// A part that is served, until this is dropped.
pub struct Connected<D> {
    /// Makes a handle for the calling worker thread.
    pub open: Arc<dyn Fn() -> D + Send + Sync>,
    /// Why requests would wait or fail now, if so.
    pub problem: Box<dyn Fn() -> Option<Problem> + Send + Sync>,
    /// Tells, once this is dropped, when all that a successor needs has been saved.
    pub released: Shutdown,
    /// Whether its server is sure to have all that it acknowledged to the gateway before this one.
    pub kept_all: bool,
}
