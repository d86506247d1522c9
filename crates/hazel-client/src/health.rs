//! What the broker knows of a deployment's health.

use hazel_control::{Finding, Health};
use hazel_core::VolumeId;
use hazel_service::Failure;

use crate::Client;

impl Client {
    /// What reads and scrubs have found in this credential's volumes. An admin also learns what each machine last said.
    pub async fn health(&self) -> Result<Health, Failure> {
        Ok(self.broker.health().await?)
    }

    /// Forgets the damage that was found in a volume. A sector that is still damaged is reported again when it is read.
    pub async fn clear_damage(&self, volume: VolumeId) -> Result<(), Failure> {
        Ok(self.broker.report_finding(volume, Finding::Cleared).await?)
    }
}
