//! Where a volume's sectors are kept.

use hazel_core::{DeviceId, Stripes};
use serde::{Deserialize, Serialize};

use crate::Refusal;

/// The disks that a volume is striped over, in order. There is at least one.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "Vec<DeviceId>", into = "Vec<DeviceId>")]
pub struct Placement(Vec<DeviceId>);

impl Placement {
    /// All on one disk.
    pub fn on(device: DeviceId) -> Self {
        Self(vec![device])
    }

    /// Each disk that has a part of the volume.
    pub fn devices(&self) -> &[DeviceId] {
        &self.0
    }

    /// Whether this disk has a part of the volume.
    pub fn uses(&self, device: DeviceId) -> bool {
        self.0.contains(&device)
    }

    /// How the sectors are dealt out to [those disks](Self::devices).
    pub fn stripes(&self) -> Stripes {
        Stripes::over(self.0.len())
    }
}

impl TryFrom<Vec<DeviceId>> for Placement {
    type Error = Refusal;

    fn try_from(devices: Vec<DeviceId>) -> Result<Self, Refusal> {
        if devices.is_empty() { Err(Refusal::invalid("a volume needs a disk")) } else { Ok(Self(devices)) }
    }
}

impl From<Placement> for Vec<DeviceId> {
    fn from(placement: Placement) -> Self {
        placement.0
    }
}
