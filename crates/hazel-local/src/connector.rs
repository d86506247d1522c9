//! How the gateway reaches the disks: over the network, or in its own process.

use std::sync::Arc;

use hazel_control::{Peer, Volume};
use hazel_core::{Inspect, SealedDevice};
use hazel_link::VolumeFacts;
use hazel_service::{Failure, Shutdown};

/// Reaches the parts of volumes.
pub trait Connector {
    /// One thread's handle on a part.
    type Device: SealedDevice + Inspect + 'static;

    /// Waits until a volume's part on one disk is served and [satisfies](VolumeFacts::satisfies) the `expected` facts.
    /// Meanwhile it tells `waiting` why.
    async fn connect(
        &self,
        volume: &Volume,
        expected: VolumeFacts,
        waiting: &dyn Fn(String),
    ) -> Result<Connected<Self::Device>, Failure>;

    /// The other services in the gateway's process. No session with them could be ended, so a volume is served only
    /// while the deployment and its tenant accept them all.
    fn housemates(&self) -> &[Peer] {
        &[]
    }
}

/// A part that is served, until this is dropped.
pub struct Connected<D> {
    /// Makes a handle for the calling worker thread.
    pub open: Arc<dyn Fn() -> D + Send + Sync>,
    /// Why requests would wait or fail now, if so.
    pub problem: Box<dyn Fn() -> Option<String> + Send + Sync>,
    /// Tells when it has failed for good.
    pub failed: Shutdown,
    /// Whether its server is sure to have all that it acknowledged to the gateway before this one.
    pub kept_all: bool,
}
