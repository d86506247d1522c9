//! An import fills a volume of its own, which one change then turns into an ordinary one or swaps in for another.

use hazel_core::VolumeId;

use super::volumes::check_size;
use super::{Catalog, Member};
use crate::{Attachment, DiskCopy, Name, Placement, Refusal, Reservation, Settings, Volume};

impl Catalog {
    pub(super) fn begin_import(
        &mut self,
        tenant: &Member,
        id: VolumeId,
        replaces: Option<VolumeId>,
        resumable: bool,
    ) -> Result<(), Refusal> {
        let old = replaces.map(|old| self.own_volume(tenant, old).cloned()).transpose()?;
        let volume = self.own_volume(tenant, id)?;
        if volume.known_as.is_some() || volume.origin.is_some() {
            return Err(Refusal::invalid("only a new volume can take an import"));
        }
        if !volume.importing && !volume.attachments.is_empty() {
            return Err(Refusal::in_use(format!("volume {:?} is attached; detach it first", volume.name)));
        }
        if let Some(old) = old {
            let is_among_its_copies =
                |it: &DiskCopy| old.placement.copy_on(it.disk).is_some_and(|own| own.stripe == it.stripe);
            // It is to have the copies that the old volume's snapshots have.
            if !volume.importing && volume.placement.copies.iter().all(is_among_its_copies) {
                let writer = old.placement.is_mirrored().then_some(0);
                volume.placement = Placement { writer, ..old.placement.inherited() };
            }
            volume.limits = old.limits;
        }
        (volume.importing, volume.resumable) = (true, resumable);
        Ok(())
    }

    /// `replaces` is a volume, and the attachment under which its gateway has found it unused.
    pub(super) fn finish_import(
        &mut self,
        tenant: &Member,
        id: VolumeId,
        name: &Name,
        size: u64,
        replaces: Option<(VolumeId, Option<u64>)>,
    ) -> Result<(), Refusal> {
        let filled = self
            .own_volume(tenant, id)
            .map_err(|_| Refusal::conflict("the import was abandoned meanwhile"))?
            .clone();
        if !filled.importing {
            return if filled.name == *name {
                Ok(())
            } else {
                Err(Refusal::invalid(format!("volume {:?} holds no import", filled.name)))
            };
        }
        check_size(size)?;
        let mut finished = Volume {
            name: name.clone(),
            size,
            attachments: Vec::new(),
            importing: false,
            resumable: false,
            ..filled
        };
        let mut place = id;
        if let Some((old, attachment)) = replaces {
            let gone = |_| Refusal::conflict(format!("volume {name:?} was deleted or replaced meanwhile"));
            finished = succeed(self.own_volume(tenant, old).map_err(gone)?, attachment, finished)?;
            place = old;
        }
        if self.volumes.iter().any(|it| tenant.owns(it) && it.name == *name && it.id != place) {
            return Err(Refusal::conflict(format!("a volume {name:?} was made meanwhile")));
        }
        // It takes the old one's place in the list too, which is oldest first.
        let old = self.own_volume(tenant, place)?.clone();
        self.volumes.insert_for(&place, finished);
        if old.id != id {
            self.destroy(&old);
        }
        Ok(())
    }

    pub(super) fn abandon_import(&mut self, author: &Member, id: VolumeId) -> Result<(), Refusal> {
        let may = |it: &Volume| author.owns(it) || it.attachment_to(author.key()).is_some();
        if !self.is_deleted(id) {
            self.volume_mut(id, may)?;
        }
        self.remove_volumes(|it| it.id == id && it.importing);
        Ok(())
    }
}

/// `new`, with all that hosts and people know of `old`.
pub(super) fn succeed(old: &Volume, attachment: Option<u64>, new: Volume) -> Result<Volume, Refusal> {
    if !old.active_attachments().map(|it| it.id).eq(attachment) {
        return Err(Refusal::conflict(format!("volume {:?} was attached or detached meanwhile", old.name)));
    }
    if old.importing || old.settings != (Settings { strict: old.settings.strict, ..new.settings }) {
        return Err(Refusal::conflict(format!(
            "the settings of volume {:?} have changed meanwhile",
            old.name
        )));
    }
    if old.placement.epoch > 0 && !old.placement.has_disks_of(&new.placement) {
        return Err(Refusal::conflict(format!("the disks of volume {:?} have changed meanwhile", old.name)));
    }
    Ok(Volume {
        size: new.size.max(old.size),
        settings: old.settings,
        limits: old.limits,
        attachments: old.attachments.iter().map(|it| Attachment { keys_held: 0, ..it.clone() }).collect(),
        hosts: old.hosts.clone(),
        known_as: Some(old.public_id()),
        schedule: old.schedule.clone(),
        reservation: old
            .reservation
            .as_ref()
            .map(|_| Reservation::of(new.size.max(old.size), &new.placement)),
        ..new
    })
}
