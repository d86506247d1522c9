//! Filling a volume from an image, so that it ends up with all of that or as it was.
//!
//! The image goes into a volume of its own, which no host can reach. One change of the catalog then gives that the
//! name, and deletes the volume that had it. If this process dies first, the gateway has the unfinished one deleted.

use std::time::Duration;

use futures_lite::future::or;
use hazel_catalog::{Change, Name, Refusal, Volume};
use hazel_control::admin::{DetachRequest, Extent, ImportRequest, KeepImportRequest};
use hazel_core::{SECTOR_SIZE, VolumeId};
use hazel_service::{Failure, OrLog};

use crate::call::{WHILE_ALIVE, answer};
use crate::volumes::attach_automatically;
use crate::{AttestedGateway, Gateway, NewVolume};

const KEEP_ALIVE_INTERVAL: Duration = Duration::from_millis(250);

/// Where an image goes.
pub enum ImportTarget {
    /// Into a new volume, which is cut down to the image's length in the end.
    New(NewVolume),
    /// In place of what a volume holds.
    Existing(Box<Replaced>),
}

/// A volume that no host used, as it was when it was [looked at](AttestedGateway::inspect).
pub struct Replaced {
    volume: Volume,
    /// Changes when a host connects.
    visit: u64,
    /// Whether what it holds may go. If not, it must still be blank when the import ends.
    pub may_lose_data: bool,
}

/// Takes the data of an import.
pub struct ImportWriter {
    gateway: Gateway,
    volume: VolumeId,
    visit: u64,
}

impl ImportWriter {
    /// Writes whole sectors. Those that are never written read as zeroes.
    pub async fn write(&self, extents: Vec<Extent>) -> Result<(), Failure> {
        self.send(extents, false).await
    }

    async fn send(&self, extents: Vec<Extent>, flush: bool) -> Result<(), Failure> {
        let request = ImportRequest { volume_id: self.volume.to_string(), visit: self.visit, extents, flush };
        Ok(answer(WHILE_ALIVE, self.gateway.client().import(request)).await.map(drop)?)
    }

    /// Keeps the gateway from giving the import up, however slow its source is.
    async fn keep_alive<T>(&self) -> T {
        loop {
            let request = KeepImportRequest { volume_id: self.volume.to_string() };
            answer(WHILE_ALIVE, self.gateway.client().keep_import(request))
                .await
                .or_log("keep an import alive");
            tokio::time::sleep(KEEP_ALIVE_INTERVAL).await;
        }
    }
}

impl ImportTarget {
    fn name(&self) -> &Name {
        match self {
            Self::New(new) => &new.name,
            Self::Existing(old) => &old.volume.name,
        }
    }
}

impl AttestedGateway<'_> {
    /// Refuses a volume that a host or another gateway could write to. Also returns whether it is blank.
    pub async fn inspect(&mut self, volume: &Volume) -> Result<(Replaced, bool), Failure> {
        self.while_attached(volume, async |this, _, opened| {
            let status = this.gateway.status_of(volume, false).await?;
            if let Some(host) = status.as_ref().and_then(|it| it.hosts.first()) {
                let cause =
                    format!("volume {:?} is in use by host {host:?}; disconnect that first", volume.name);
                return Err(Refusal::in_use(cause).into());
            }
            let is_blank = status.is_some_and(|it| it.problem.is_none() && it.allocated == 0);
            Ok((Replaced { volume: volume.clone(), visit: opened.visit, may_lose_data: false }, is_blank))
        })
        .await
    }

    /// Imports what `fill` writes, and returns the volume's new ID. `fill` returns the image's length.
    pub async fn import(
        &mut self,
        target: &ImportTarget,
        fill: impl AsyncFnOnce(&ImportWriter) -> Result<u64, Failure>,
    ) -> Result<VolumeId, Failure> {
        let (staged, replaces) = self.staging_volume(target)?;
        let id = staged.id;
        let filling = async {
            let begin = Change::BeginImport { volume: id, replaces };
            self.client.apply([staged.creation(), begin, attach_automatically(id, self.key())]).await?;
            let visit = self.open(&self.client.volume_by_id(id)?, false).await?.visit;
            let writer = ImportWriter { gateway: self.gateway.clone(), volume: id, visit };
            let filling = async {
                let size = fill(&writer).await?.next_multiple_of(SECTOR_SIZE as u64);
                writer.send(Vec::new(), true).await?;
                self.prepare_finish(target, id, size).await
            };
            or(filling, writer.keep_alive()).await
        };
        let changes = match filling.await {
            Ok(changes) => changes,
            Err(failure) => return Err(self.abandon(target, id, failure).await),
        };
        if let Err(error) = self.client.broker.apply(changes).await {
            // Only the answer may have been lost. Once the import is abandoned, the catalog shows which.
            let (cause, name) = (error.to_string(), target.name());
            let failure = self.abandon(target, id, error.into()).await;
            match self.client.broker.view().await.map(|view| view.volume(id).map(|it| it.importing)) {
                Ok(Some(false)) => {}
                Ok(None) => return Err(failure),
                _ => {
                    return Err(Refusal::unavailable(format!(
                        "cannot tell whether volume {name:?} holds all of the image or none of it: {cause}; run this again"
                    ))
                    .into());
                }
            }
        }
        Ok(id)
    }

    /// Waits until an imported volume is served, if it is attached here.
    pub async fn await_service(&self, volume: &Volume) -> Result<(), Failure> {
        self.gateway.refresh().await.or_log("refresh the gateway");
        match volume.attachment_to(self.key()) {
            Some(_) => self.open(volume, false).await.map(drop),
            None => Ok(()),
        }
    }

    /// The volume that the image goes into, and the one that it is to replace.
    fn staging_volume(&self, target: &ImportTarget) -> Result<(NewVolume, Option<VolumeId>), Failure> {
        let (id, stem) = (VolumeId::random(), target.name().as_str());
        let name =
            format!("{}.import-{:.8}", &stem[..stem.floor_char_boundary(200)], id.to_string()).parse()?;
        Ok(match target {
            ImportTarget::New(new) if new.reserve => {
                return Err(Refusal::invalid("make a reserved volume first, and then import into it").into());
            }
            ImportTarget::New(new) => (NewVolume { id, name, ..new.clone() }, None),
            ImportTarget::Existing(replaced) => {
                let old = &replaced.volume;
                let disk = |id: &_| Some(self.client.view.device(*id)?.name.clone());
                let disks = old.placement.devices().iter().filter_map(disk).collect();
                (
                    NewVolume {
                        reserve: false,
                        id,
                        name,
                        size: old.size,
                        settings: old.settings,
                        disks,
                        gateway: None,
                    },
                    Some(old.id),
                )
            }
        })
    }

    /// Stops the volume that is replaced, unless it was used meanwhile. Returns the changes that finish the import.
    async fn prepare_finish(
        &mut self,
        target: &ImportTarget,
        volume: VolumeId,
        size: u64,
    ) -> Result<Vec<Change>, Failure> {
        let finish = |replaces, attachment| Change::FinishImport {
            volume,
            name: target.name().clone(),
            size,
            replaces,
            attachment,
        };
        let Replaced { volume: old, visit, may_lose_data } = match target {
            ImportTarget::Existing(old) => &**old,
            ImportTarget::New(new) => {
                let attachment = new.gateway.map(|gateway| attach_automatically(volume, gateway));
                return Ok([finish(None, None)].into_iter().chain(attachment).collect());
            }
        };
        self.client.refresh().await?;
        let now = self
            .client
            .volume_by_id(old.id)
            .map_err(|_| Refusal::conflict("the volume was deleted or replaced meanwhile"))?;
        let attachment = old.attachments.first().map(|it| it.id);
        if !now.attachments.iter().map(|it| it.id).eq(attachment) {
            return Err(Refusal::conflict("the volume was attached or detached meanwhile").into());
        }
        if attachment.is_some() {
            let request = DetachRequest { volume_id: old.id.to_string(), force: false, visit: Some(*visit) };
            answer(WHILE_ALIVE, self.gateway.client().detach(request)).await?;
        } else if !may_lose_data && !self.inspect(&now).await?.1 {
            return Err(Refusal::conflict("the volume was written to meanwhile").into());
        }
        Ok(vec![finish(Some(old.id), attachment)])
    }

    /// Where this fails, the gateway does the same by itself soon afterwards.
    async fn abandon(&self, target: &ImportTarget, id: VolumeId, failure: Failure) -> Failure {
        self.client.broker.apply([Change::AbandonImport { volume: id }]).await.or_log("abandon an import");
        self.gateway.refresh().await.or_log("refresh the gateway");
        let outcome = if matches!(target, ImportTarget::New(_)) { "not made" } else { "left as it was" };
        failure.context(format!("nothing was imported, and volume {:?} was {outcome}", target.name()))
    }
}
