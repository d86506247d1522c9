//! Has a volume's disks keep room for all of it.

use std::time::{Duration, Instant};

use hazel_catalog::{Change, Refusal};
use hazel_core::{DeviceId, VolumeId};
use hazel_service::{Failure, Size};

use crate::Client;

const POLL_INTERVAL: Duration = Duration::from_millis(100);
/// How long the disks may take to answer. A file gets a second more for each GiB that it has to grow by.
const ANSWER_TIME: Duration = Duration::from_secs(15);

impl Client {
    /// Returns once each of its disks keeps its part of `size` bytes. After a failure the request still stands.
    pub(crate) async fn reserve(&mut self, id: VolumeId, size: u64) -> Result<(), Failure> {
        self.apply([Change::Reserve { volume: id, size }]).await?;
        let deadline = Instant::now() + ANSWER_TIME + Duration::from_secs(size >> 30);
        loop {
            let reservation = self.volume_by_id(id)?.reservation.filter(|it| it.size == size);
            let reservation =
                reservation.ok_or_else(|| Refusal::conflict("the volume's size was changed meanwhile"))?;
            let name = |id: DeviceId| {
                self.view.device(id).map_or_else(|| id.to_string(), |it| format!("{:?}", it.name))
            };
            match (reservation.refused.first(), reservation.awaited.first()) {
                (Some(&disk), _) => {
                    return Err(Refusal::no_space(format!(
                        "disk {} has no room to reserve for {}",
                        name(disk),
                        Size::new(size)
                    ))
                    .into());
                }
                (None, None) => return Ok(()),
                (None, Some(&disk)) if Instant::now() >= deadline => {
                    return Err(Refusal::unavailable(format!(
                        "disk {} has not said whether it has the room; its server must be running",
                        name(disk)
                    ))
                    .into());
                }
                (None, Some(_)) => tokio::time::sleep(POLL_INTERVAL).await,
            }
            self.refresh().await?;
        }
    }
}
