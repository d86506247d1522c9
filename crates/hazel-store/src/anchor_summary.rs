//! What an anchor says of its disk, for those who do not open that.

use hazel_core::DeviceId;

use crate::OpenError;
use crate::format::anchor::{AnchorState, Salvages};

/// What an anchor says, without its secret.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct AnchorSummary {
    /// Its disk.
    pub device: DeviceId,
    /// Rises at every start.
    pub epoch: u64,
    /// The journal position of the last flush. It never falls within an epoch.
    pub position: u64,
    /// Its record of salvages.
    pub salvages: Salvages,
}

impl AnchorSummary {
    /// Reads an anchor's bytes, of any version that this release opens.
    pub fn of(bytes: &[u8]) -> Result<Self, OpenError> {
        let AnchorState { device, epoch, flushed, salvages, .. } = crate::migration::decode_anchor(bytes)?;
        Ok(Self { device, epoch, position: flushed.position, salvages })
    }
}
