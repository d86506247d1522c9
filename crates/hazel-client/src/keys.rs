//! The generations of a volume's key.

use std::time::Duration;

use hazel_catalog::{Attachment, Change, Refusal, Volume};
use hazel_control::admin::ResealRequest;
use hazel_core::VolumeId;
use hazel_service::Failure;

use crate::call::{CallError, WHILE_ALIVE, answer};
use crate::{AttestedGateway, Client};

/// A gateway fetches new keys in the background, and says that it is busy until it has them.
const ATTEMPTS: u32 = 100;
const RETRY: Duration = Duration::from_millis(100);

impl Client {
    /// Gives a volume a new key, which its gateways use once its disks have it. A repeat with the same `volume` is refused
    /// as a [conflict](hazel_service::Code::Conflict), so it never adds a second one.
    pub async fn rotate_key(&mut self, volume: &Volume) -> Result<(), Failure> {
        self.apply([Change::RotateKey { volume: volume.id, revision: volume.keys.revision }]).await
    }

    /// Seals all that a volume holds under its newest key while it is in use, and destroys the older ones.
    ///
    /// `progress` hears of the bytes that are done, and of how many there are. Returns the bytes that were sealed again, or
    /// nothing if there was no older key.
    pub async fn reseal(
        &mut self,
        id: VolumeId,
        progress: impl FnMut(u64, u64),
    ) -> Result<Option<u64>, Failure> {
        let mut attested = self.attest().await?;
        let volume = attested.client.volume_by_id(id)?;
        if volume.keys.generations.len() < 2 {
            return Ok(None);
        }
        if volume.attachments.iter().any(|attachment| attachment.shared) {
            let cause = format!(
                "volume {:?} is shared, and a re-seal must be its only writer; detach it first",
                volume.name
            );
            return Err(Refusal::in_use(cause).into());
        }
        let resealed = attested.while_attached(&volume, async |attested, attachment, _| {
            let volume = attested.once_labelled(id).await?;
            let resealed = attested.reseal_all(&volume, attachment, progress).await;
            let resealed = resealed
                .map_err(|failure| failure.context("the re-seal has stopped, and the old keys stay"))?;
            let (revision, attachment) = (volume.keys.revision, attachment.id);
            attested
                .client
                .apply([Change::RetireKeys { volume: id, revision, attachment }])
                .await
                .map(|()| resealed)
        });
        let resealed = resealed.await?;
        self.enforce().await.map(|_| Some(resealed))
    }
}

impl AttestedGateway<'_> {
    /// The volume as it is once its newest key is the current one, and its gateway knows that.
    async fn once_labelled(&mut self, id: VolumeId) -> Result<Volume, Failure> {
        for _ in 0..ATTEMPTS {
            self.client.refresh().await?;
            let volume = self
                .client
                .volume_by_id(id)
                .map_err(|_| Refusal::conflict("the volume was deleted meanwhile"))?;
            if !volume.keys.is_rotating() {
                self.gateway.refresh().await?;
                return Ok(volume);
            }
            tokio::time::sleep(RETRY).await;
        }
        let cause = "the new key has not reached the labels of all its disks; run `hazelctl status`, and then `volume reseal`";
        Err(Refusal::unavailable(cause).into())
    }

    async fn reseal_all(
        &self,
        volume: &Volume,
        attachment: &Attachment,
        mut progress: impl FnMut(u64, u64),
    ) -> Result<u64, Failure> {
        let allocated = self.gateway.status_of(volume, false).await?.map_or(0, |status| status.allocated);
        let (mut next, mut passed, mut resealed, mut attempts) = (Some(0), 0, 0, 0);
        while let Some(offset) = next {
            let (volume_id, key_revision) = (volume.id.to_string(), volume.keys.revision);
            let request = ResealRequest { volume_id, offset, key_revision, attachment: attachment.id };
            match answer(WHILE_ALIVE, self.gateway.client().reseal(request)).await {
                Err(CallError::Busy(_)) if attempts < ATTEMPTS => {
                    attempts += 1;
                    tokio::time::sleep(RETRY).await;
                }
                step => {
                    let step = step?;
                    (next, passed, resealed) =
                        (step.next_offset, passed + step.passed, resealed + step.resealed);
                    progress(passed, allocated);
                }
            }
        }
        Ok(resealed)
    }
}
