//! Filling a volume from an image, so that it ends up with all of that or as it was.
//!
//! The image goes into a volume of its own, which no host can reach. One change of the catalog then gives that the
//! name, and deletes the volume that had it. If this process dies first, the gateway has the unfinished one deleted,
//! unless that is to be resumed.

use std::ops::Range;
use std::time::Duration;

use futures_lite::future::or;
use futures_util::{StreamExt, TryStreamExt, stream};
use hazel_catalog::{Change, Name, Refusal, Volume};
use hazel_control::admin::{DetachRequest, Extent, ImportRequest, KeepImportRequest, ScrubRequest};
use hazel_core::{SECTOR_SIZE, VolumeId};
use hazel_service::{Code, Failure, OrLog};

use crate::call::{WHILE_ALIVE, answer};
use crate::volumes::attach_automatically;
use crate::{AttestedGateway, Gateway, NewVolume};

const KEEP_ALIVE_INTERVAL: Duration = Duration::from_millis(250);
/// For a much larger message, a gateway would map new memory, and then have to fault that in.
const MESSAGE_BYTES: usize = 128 << 10;
const MESSAGES_PER_STEP: usize = 8;
const STEPS_AT_ONCE: usize = 2;

/// Where an image goes.
pub enum ImportTarget {
    /// Into a new volume, which is cut down to the image's length in the end.
    New(NewVolume),
    /// The same, from the snapshot with this ID. That never changes, so an import that is cut stays, and the next one goes on.
    Resumable(NewVolume, VolumeId),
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
    is_resumed: bool,
}

impl ImportWriter {
    /// How many of these bytes an earlier import has written, if all of those are whole.
    pub(crate) async fn found_in(&self, range: Range<u64>) -> Result<u64, Failure> {
        let (volume_id, end) = (self.volume.to_string(), Some(range.end));
        let (mut next, mut found) = (self.is_resumed.then_some(range.start), 0);
        while let Some(offset) = next {
            let request =
                ScrubRequest { volume_id: volume_id.clone(), offset, end, ..ScrubRequest::default() };
            let step = self.gateway.scrub_step(request).await?;
            if !step.damaged.is_empty() {
                return Ok(0);
            }
            (next, found) = (step.next_offset, found + step.checked);
        }
        Ok(found)
    }

    /// Writes whole sectors, in extents that do not overlap. Sectors that are never written read as zeroes.
    pub async fn write(&self, extents: Vec<Extent>) -> Result<(), Failure> {
        let messages = into_messages(extents);
        let steps = stream::iter(messages.chunks(MESSAGES_PER_STEP)).map(|step| self.send(step, false));
        steps.buffer_unordered(STEPS_AT_ONCE).try_collect().await
    }

    async fn send(&self, messages: &[Vec<Extent>], flush: bool) -> Result<(), Failure> {
        let request = |extents: &Vec<_>| ImportRequest {
            volume_id: self.volume.to_string(),
            visit: self.visit,
            extents: extents.clone(),
            flush,
        };
        let requests = stream::iter(Vec::from_iter(messages.iter().map(request)));
        Ok(answer(WHILE_ALIVE, self.gateway.client().import(requests)).await.map(drop)?)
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

/// Cuts and groups extents, so that each message but the last has [`MESSAGE_BYTES`].
fn into_messages(extents: Vec<Extent>) -> Vec<Vec<Extent>> {
    let (mut messages, mut message, mut room) = (Vec::new(), Vec::new(), MESSAGE_BYTES);
    for Extent { mut offset, mut data } in extents {
        while !data.is_empty() {
            let len = room.min(data.len());
            message.push(Extent { offset, data: data.split_to(len) });
            (offset, room) = (offset.saturating_add(len as u64), room - len);
            if room == 0 {
                messages.push(std::mem::take(&mut message));
                room = MESSAGE_BYTES;
            }
        }
    }
    messages.extend((!message.is_empty()).then_some(message));
    messages
}

impl ImportTarget {
    fn name(&self) -> &Name {
        match self {
            Self::New(new) | Self::Resumable(new, _) => &new.name,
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
        let resumable = matches!(target, ImportTarget::Resumable(..));
        let earlier = self.client.view.volumes.iter().find(|it| it.resumable && it.name == staged.name);
        let (id, is_resumed) = (earlier.map_or(staged.id, |it| it.id), earlier.is_some());
        let filling = async {
            if !is_resumed {
                let begin = Change::BeginImport { volume: id, replaces, resumable };
                self.client.apply([staged.creation(), begin, attach_automatically(id, self.key())]).await?;
            }
            // Whatever a power cut has taken from an earlier import is written again.
            let visit = self.open(&self.client.volume_by_id(id)?, is_resumed).await?.visit;
            let writer = ImportWriter { gateway: self.gateway.clone(), volume: id, visit, is_resumed };
            let filling = async {
                let size = fill(&writer).await?.next_multiple_of(SECTOR_SIZE as u64);
                writer.send(&[Vec::new()], true).await?;
                self.prepare_finish(target, id, size).await
            };
            or(filling, writer.keep_alive()).await
        };
        let changes = match filling.await {
            Ok(changes) => changes,
            Err(failure)
                if resumable
                    && !failure.is_tampering()
                    && failure.code() != Code::Conflict
                    && self.client.view.volume(id).is_some() =>
            {
                let name = &staged.name;
                return Err(failure.context(format!(
                    "it has not finished; run it again to go on, or delete volume {name:?}"
                )));
            }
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
        let suffix = match target {
            ImportTarget::Resumable(_, snapshot) => format!("pull-{snapshot}"),
            _ => format!("import-{:.8}", id.to_string()),
        };
        let name = format!("{}.{suffix}", &stem[..stem.floor_char_boundary(200)]).parse()?;
        Ok(match target {
            ImportTarget::New(new) | ImportTarget::Resumable(new, _) if new.reserve => {
                return Err(Refusal::invalid("make a reserved volume first, and then import into it").into());
            }
            ImportTarget::New(new) | ImportTarget::Resumable(new, _) => {
                (NewVolume { id, name, ..new.clone() }, None)
            }
            ImportTarget::Existing(replaced) => {
                let old = &replaced.volume;
                // The broker adds the old volume's other copies as the import begins.
                let disk = |stripe| {
                    let staying = old.placement.of_stripe(stripe).find(|copy| !copy.is_leaving)?;
                    Some(self.client.view.device(staying.disk)?.name.clone())
                };
                let disks = (0..=old.placement.last_stripe()).filter_map(disk).collect();
                (
                    NewVolume {
                        reserve: false,
                        id,
                        name,
                        size: old.size,
                        settings: old.settings,
                        disks,
                        gateway: None,
                        copies: 1,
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
            ImportTarget::New(new) | ImportTarget::Resumable(new, _) => {
                let attachment = new.gateway.map(|gateway| attach_automatically(volume, gateway));
                return Ok([finish(None, None)].into_iter().chain(attachment).collect());
            }
        };
        self.client.refresh().await?;
        let now = self
            .client
            .volume_by_id(old.id)
            .map_err(|_| Refusal::conflict("the volume was deleted or replaced meanwhile"))?;
        let attachment = old.active_attachments().next().map(|it| it.id);
        if !now.active_attachments().map(|it| it.id).eq(attachment) {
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
        let outcome = if matches!(target, ImportTarget::Existing(_)) { "left as it was" } else { "not made" };
        failure.context(format!("nothing was imported, and volume {:?} was {outcome}", target.name()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn extents_are_cut_where_a_message_is_full() {
        let extent = |offset, kib: usize| Extent { offset, data: vec![1; kib << 10].into() };
        let messages = into_messages(vec![extent(0, 4), extent(8 << 10, 256), extent(1 << 20, 8)]);
        let expected = [
            vec![extent(0, 4), extent(8 << 10, 124)],
            vec![extent(132 << 10, 128)],
            vec![extent(260 << 10, 4), extent(1 << 20, 8)],
        ];
        assert!(messages == expected);
        assert!(into_messages(Vec::new()).is_empty());
    }
}
