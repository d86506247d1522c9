//! Making, changing and deleting volumes.

use hazel_catalog::{Attachment, Change, Limits, Name, Refusal, Settings, Volume};
use hazel_control::Fingerprint;
use hazel_core::VolumeId;
use hazel_service::Failure;

use crate::{CallError, Client, Gateway, machine_name};

/// What a volume is made with.
#[derive(Clone, Debug)]
pub struct NewVolume {
    /// It tells a repeated request from another one for the same name.
    pub id: VolumeId,
    /// No other volume of the tenant may have it.
    pub name: Name,
    /// In bytes, as a multiple of 4096.
    pub size: u64,
    /// How it behaves.
    pub settings: Settings,
    /// The disks to stripe it over, where each `copies` in a row mirror one stripe. With none, the broker picks them.
    pub disks: Vec<Name>,
    /// From 1 to 3.
    pub copies: u8,
    /// A gateway that is to serve it at once.
    pub gateway: Option<Fingerprint>,
    /// Whether its disks keep room for all of it. If they cannot, it is not made.
    pub reserve: bool,
}

impl NewVolume {
    /// One with full protection and a new ID, which is not attached.
    pub fn new(name: Name, size: u64) -> Self {
        Self {
            id: VolumeId::random(),
            name,
            size,
            settings: Settings::default(),
            disks: Vec::new(),
            copies: 1,
            gateway: None,
            reserve: false,
        }
    }

    pub(crate) fn creation(&self) -> Change {
        let Self { id, name, size, settings, disks, copies, .. } = self.clone();
        Change::CreateVolume { id, name, size, settings, disks, copies }
    }
}

/// An attachment that comes with a volume, and gives way to any command that needs the volume detached.
pub(crate) fn attach_automatically(volume: VolumeId, gateway: Fingerprint) -> Change {
    let attachment = Attachment { automatic: true, ..Attachment::new(gateway, false, Vec::new()) };
    Change::Attach { volume, attachment, takeover: false }
}

/// An automatic attachment that no host uses, with its gateway if that runs.
struct Idle(Attachment, Option<Gateway>);

impl Client {
    /// Makes a volume.
    pub async fn create_volume(&mut self, new: &NewVolume) -> Result<Volume, Failure> {
        let attachment = new.gateway.map(|gateway| attach_automatically(new.id, gateway));
        if new.reserve {
            self.refresh().await?;
        }
        // Only a volume that this very call has made is sure to hold nothing, and may be deleted again.
        let is_new = self.view.volume(new.id).is_none();
        if new.reserve && self.view.volume(new.id).is_none_or(|it| it.size == new.size) {
            self.apply([new.creation()]).await?;
            if let Err(failure) = self.reserve(new.id, new.size).await {
                if is_new {
                    let deleted = self.apply([Change::DeleteVolume { volume: new.id }]).await;
                    deleted
                        .map_err(|left| left.context(format!("{failure}, and the volume is left behind")))?;
                }
                return Err(failure);
            }
        }
        self.apply([new.creation()].into_iter().chain(attachment).collect::<Vec<_>>()).await?;
        Ok(self.volume_by_id(new.id)?)
    }

    /// Makes a volume larger, also while it is in use. One that is reserved grows only if its disks keep the room.
    pub async fn resize_volume(&mut self, volume: VolumeId, size: u64) -> Result<(), Failure> {
        self.refresh().await?;
        let old = self.volume_by_id(volume)?;
        if old.reservation.is_some()
            && size > old.size
            && let Err(failure) = self.reserve(volume, size).await
        {
            self.apply([Change::Reserve { volume, size: old.size }]).await?;
            return Err(failure);
        }
        self.apply_now(Change::GrowVolume { volume, size }).await
    }

    /// Limits what a volume may take of each gateway, also while it is in use. Its tenant may only lower the limits.
    pub async fn limit_volume(&mut self, volume: VolumeId, limits: Limits) -> Result<(), Failure> {
        self.apply_now(Change::SetLimits { volume, limits }).await
    }

    /// Changes a volume's settings. `read_only` changes only while no host uses it.
    pub async fn configure_volume(
        &mut self,
        id: VolumeId,
        strict: bool,
        read_only: bool,
    ) -> Result<(), Failure> {
        self.refresh().await?;
        let (volume, change) =
            (self.volume_by_id(id)?, Change::SetSettings { volume: id, strict, read_only });
        match volume.settings.read_only == read_only {
            true => self.apply_now(change).await,
            false => self.apply_while_unused(&volume, change, id).await,
        }
    }

    /// Renames a volume that no host uses. Its ID and its NQN stay.
    pub async fn rename_volume(&mut self, id: VolumeId, name: &Name) -> Result<(), Failure> {
        self.refresh().await?;
        // Found out only by the broker, this would have paused the volume for nothing.
        if self.view.volumes.iter().any(|other| other.name == *name && other.id != id) {
            return Err(Refusal::exists(format!("there is a volume {name:?} already")).into());
        }
        match self.volume_by_id(id)? {
            volume if volume.name == *name => Ok(()),
            volume => {
                self.apply_while_unused(&volume, Change::RenameVolume { volume: id, name: name.clone() }, id)
                    .await
            }
        }
    }

    /// Deletes a snapshot, or a volume that has none and that no host uses. That frees what it alone holds, and destroys the keys
    /// that [nothing else needs](Self::key_holders). One that is not there is no error.
    pub async fn delete_volume(&mut self, id: VolumeId) -> Result<(), Failure> {
        self.delete(id, false).await
    }

    /// The same for a volume together with all its snapshots.
    pub async fn delete_with_snapshots(&mut self, id: VolumeId) -> Result<(), Failure> {
        self.delete(id, true).await
    }

    async fn delete(&mut self, id: VolumeId, with_snapshots: bool) -> Result<(), Failure> {
        self.refresh().await?;
        let Some(volume) = self.view.volume(id).cloned() else { return Ok(()) };
        self.check_deletable(&volume, with_snapshots)?;
        let idle = if volume.snapshot.is_none() { self.idle_attachment(&volume).await? } else { None };
        let doomed = self.view.snapshots_of(&volume).chain([&volume]);
        let changes = doomed.map(|it| Change::DeleteVolume { volume: it.id }).collect();
        self.apply_detached(&volume, idle.as_ref(), true, changes).await
    }

    /// Refuses what only the broker would otherwise refuse, after the volume was paused for it.
    pub fn check_deletable(&self, volume: &Volume, with_snapshots: bool) -> Result<(), Refusal> {
        if !with_snapshots {
            volume.check_no_snapshots(self.view.volumes.iter())?;
        }
        match self
            .view
            .snapshots_of(volume)
            .chain([volume])
            .find(|it| it.snapshot.is_some() && !it.is_private())
        {
            Some(Volume { name, .. }) => {
                Err(Refusal::in_use(format!("snapshot {name:?} is attached; run `hazelctl detach` first")))
            }
            None => Ok(()),
        }
    }

    /// Refuses a volume that somebody has attached, or that a host uses.
    pub async fn check_unused(&self, volume: &Volume) -> Result<(), Failure> {
        self.idle_attachment(volume).await.map(drop)
    }

    /// `id` is the volume's after the change.
    pub(crate) async fn apply_while_unused(
        &mut self,
        volume: &Volume,
        change: Change,
        id: VolumeId,
    ) -> Result<(), Failure> {
        let idle = self.idle_attachment(volume).await?;
        let again = idle.as_ref().map(|Idle(attachment, _)| attach_automatically(id, attachment.machine));
        self.apply_detached(volume, idle.as_ref(), false, [change].into_iter().chain(again).collect())
            .await?;
        self.enforce().await.map(drop)
    }

    async fn apply_detached(
        &mut self,
        volume: &Volume,
        idle: Option<&Idle>,
        force: bool,
        mut changes: Vec<Change>,
    ) -> Result<(), Failure> {
        if let Some(Idle(attachment, Some(gateway))) = idle {
            return self.end_attachment(gateway, volume, attachment, force, changes).await.map(drop);
        }
        changes.splice(..0, idle.map(|idle| Change::Detach { volume: volume.id, attachment: idle.0.id }));
        self.apply(changes).await
    }

    async fn idle_attachment(&self, volume: &Volume) -> Result<Option<Idle>, Failure> {
        let Some(attachment) = volume.attachments.first().cloned() else { return Ok(None) };
        let (name, here) = (&volume.name, self.gateway()?.and_then(|gateway| gateway.key_here));
        if let Some(other) = volume.attachments.iter().find(|it| !it.automatic || Some(it.machine) != here) {
            let machine = machine_name(&self.view, other.machine);
            let cause =
                format!("volume {name:?} is attached to machine {machine:?}; run `hazelctl detach` first");
            return Err(Refusal::in_use(cause).into());
        }
        let gateway = self.needed_gateway()?;
        match gateway.host_of(volume).await {
            Ok(None) => Ok(Some(Idle(attachment, Some(gateway)))),
            Ok(Some(host)) => {
                let cause = format!(
                    "volume {name:?} is attached, and in use by host {host:?}; disconnect that first"
                );
                Err(Refusal::in_use(cause).into())
            }
            Err(CallError::NotRunning) => Ok(Some(Idle(attachment, None))),
            Err(cause) => Err(Failure::new(cause)
                .context(format!("volume {name:?} is attached, and the gateway cannot be asked about it"))),
        }
    }
}
