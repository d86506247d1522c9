//! Adding, dropping and moving the copies of volumes. Their gateways do the work, so it goes on without this client.

use std::time::Duration;

use hazel_catalog::{Change, Name, Refusal, Volume};
use hazel_core::{DeviceId, VolumeId};
use hazel_service::Failure;

use crate::{CallError, Client};

const POLL_INTERVAL: Duration = Duration::from_millis(100);

/// How far the copies of some volumes have come.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct CopyingProgress {
    /// The volumes that are not finished.
    pub volumes: usize,
    /// The bytes that their passes under way have compared, as far as this client's gateway serves them.
    pub done: u64,
    /// About how many those have to.
    pub total: u64,
    /// What holds any of them up.
    pub problems: Vec<String>,
}

fn check_attached(volume: &Volume) -> Result<(), Refusal> {
    volume.active_attachments().next().map(drop).ok_or_else(|| {
        let name = volume.full_name();
        Refusal::unavailable(format!(
            "volume {name:?} is not attached, and only a gateway can verify what it copies; attach it first"
        ))
    })
}

impl Client {
    /// Gives an attached volume this many copies, also while it is in use, and waits until it has. `disks` are those that are
    /// to get a copy or to lose theirs. With none, the broker chooses.
    pub async fn set_copies(
        &mut self,
        id: VolumeId,
        copies: u8,
        disks: Vec<Name>,
        progress: impl FnMut(&CopyingProgress),
    ) -> Result<(), Failure> {
        self.refresh().await?;
        let volume = self.volume_by_id(id)?;
        if volume.placement.wanted != copies {
            check_attached(&volume)?;
        }
        self.apply([Change::SetCopies { volume: id, copies, disks }]).await?;
        self.await_copies(|it| it.id == id && !it.placement.is_complete(), progress).await
    }

    /// Moves every copy off a disk, `onto` another or wherever there is room, and waits until it holds none. This is for
    /// admins, and for its server.
    pub async fn drain_disk(
        &mut self,
        id: DeviceId,
        onto: Option<DeviceId>,
        progress: impl FnMut(&CopyingProgress),
    ) -> Result<(), Failure> {
        self.check_drainable(id).await?;
        self.apply([Change::DrainDevice { id, onto }]).await?;
        self.await_copies(|it| it.snapshot.is_none() && it.placement.uses(id), progress).await
    }

    /// Refuses a disk with a volume that no gateway could move.
    pub async fn check_drainable(&mut self, id: DeviceId) -> Result<(), Failure> {
        self.refresh().await?;
        let mut held = self.view.volumes.iter().filter(|it| it.snapshot.is_none() && it.placement.uses(id));
        Ok(held.try_for_each(check_attached)?)
    }

    /// Clears a disk's alarm, and lets it take copies again after a drain.
    pub async fn clear_disk(&mut self, id: DeviceId) -> Result<(), Failure> {
        self.apply([Change::ClearDevice { id }]).await
    }

    /// Serves a volume's copy on this disk as the current one, and gives up every write that it lacks. Hosts are cut off.
    pub async fn promote_copy(&mut self, volume: VolumeId, device: DeviceId) -> Result<(), Failure> {
        self.apply_now(Change::PromoteCopy { volume, device }).await
    }

    async fn await_copies(
        &mut self,
        is_pending: impl Fn(&Volume) -> bool,
        mut show: impl FnMut(&CopyingProgress),
    ) -> Result<(), Failure> {
        let gateway = self.gateway()?;
        loop {
            let pending: Vec<_> = self.view.volumes.iter().filter(|it| is_pending(it)).collect();
            if pending.is_empty() {
                return Ok(());
            }
            pending.iter().try_for_each(|volume| check_attached(volume))?;
            let mut progress = CopyingProgress { volumes: pending.len(), ..CopyingProgress::default() };
            if let Some(gateway) = &gateway {
                let is_here = |it: &&Volume| gateway.key_here.is_some_and(|key| it.is_served_by(key));
                let served = match gateway.status(true).await {
                    Err(CallError::NotRunning) if pending.iter().any(is_here) => {
                        let cause = "the change is stored, and is carried out once the gateway runs";
                        return Err(Refusal::unavailable(cause).into());
                    }
                    status => status.map(|status| status.volumes).unwrap_or_default(),
                };
                for volume in
                    served.into_iter().filter(|it| pending.iter().any(|own| own.id.to_string() == it.id))
                {
                    for copy in volume.copies {
                        let pass = copy.progress.unwrap_or_default();
                        (progress.done, progress.total) =
                            (progress.done + pass.done, progress.total + pass.total);
                        let describe =
                            |cause| format!("volume {:?} on disk {:?}: {cause}", volume.name, copy.disk);
                        progress.problems.extend(copy.problem.map(describe));
                    }
                }
            }
            show(&progress);
            tokio::time::sleep(POLL_INTERVAL).await;
            self.refresh().await?;
        }
    }
}
