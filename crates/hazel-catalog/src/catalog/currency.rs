//! Which copies of a volume are current, and which gateway may say so. `tests/model/mirrors.pml` checks these rules.

use hazel_core::{DeviceId, VolumeId};
use hazel_trust::Role;

use super::volumes::promote_if_held;
use super::{Catalog, Member};
use crate::{CopyState, DiskCopy, Refusal, Volume};

const MAX_CAUSE_LEN: usize = 300;

/// Starts a new epoch, after a change of a volume's copies.
pub(super) fn advance(volume: &mut Volume) {
    let placement = &mut volume.placement;
    placement.epoch = placement.epoch.saturating_add(1);
    // No copy of a snapshot can miss a write, so nobody waits for its labels.
    placement.unlabelled = placement.current().filter(|_| volume.snapshot.is_none()).collect();
    if !placement.is_mirrored() {
        placement.writer = None;
    }
    volume.keys.unlabelled.retain(|&disk| placement.is_current_on(disk));
    promote_if_held(volume);
}

/// Starts an epoch above any that a lost catalog has given out, as the catalog's `serial` follows the clock. Gateways
/// may have seen those, and the label of a disk that comes back may have one.
pub(super) fn outrank_lost_epochs(volume: &mut Volume, serial: u64) {
    volume.placement.epoch = volume.placement.epoch.max(serial);
    advance(volume);
}

impl DiskCopy {
    fn set_current(&mut self, is_current: bool) {
        self.state = if is_current { CopyState::Current } else { self.state.max(CopyState::Stale) };
    }
}

impl Catalog {
    /// A volume whose disks this gateway may use now.
    pub(super) fn served_volume(&mut self, gateway: &Member, id: VolumeId) -> Result<&mut Volume, Refusal> {
        self.volumes.get(&id).map_or(Ok(()), |volume| self.check_heard(volume))?;
        self.volume_mut(id, |volume| volume.snapshot.is_none() && volume.is_served_by(gateway.key()))
    }

    pub(super) fn set_current(
        &mut self,
        gateway: &Member,
        id: VolumeId,
        (epoch, writer): (u64, u64),
        current: &[DeviceId],
    ) -> Result<(), Refusal> {
        let old = self.served_volume(gateway, id)?.clone();
        if old.placement.epoch != epoch {
            return Err(Refusal::conflict(format!(
                "the copies of volume {:?} have changed meanwhile",
                old.name
            )));
        }
        // A copy gets snapshots only while it is not current.
        let mut joining = current.iter().filter(|&&disk| !old.placement.is_current_on(disk));
        if joining.any(|&disk| {
            !old.placement.uses(disk) || old.snapshots_lacking(self.volumes.iter(), disk).next().is_some()
        }) {
            return Err(Refusal::conflict(format!("a copy of volume {:?} lacks a snapshot", old.name)));
        }
        let volume = self.served_volume(gateway, id)?;
        volume.placement.copies.iter_mut().for_each(|copy| copy.set_current(current.contains(&copy.disk)));
        volume.placement.writer = Some(writer);
        advance(volume);
        match volume.placement.is_valid() {
            true => Ok(()),
            false => Err(Refusal::invalid("the last current copy of a stripe is never dropped")),
        }
    }

    pub(super) fn close_copies(
        &mut self,
        gateway: &Member,
        id: VolumeId,
        writer: u64,
    ) -> Result<(), Refusal> {
        self.served_volume(gateway, id)?.placement.writer.take_if(|open| *open == writer);
        Ok(())
    }

    /// Notes that a disk has got a snapshot.
    pub(super) fn confirm_copy(
        &mut self,
        author: &Member,
        id: VolumeId,
        disk: DeviceId,
    ) -> Result<(), Refusal> {
        let Some(snapshot) = self.volumes.get(&id).filter(|it| it.taken_at().is_some()) else {
            return Ok(());
        };
        if !self.volumes.iter().any(|it| snapshot.is_snapshot_of(it) && it.is_served_by(author.key())) {
            self.check_server(author, disk)?;
        }
        let snapshot = self.volume_mut(id, |_| true)?;
        if let Some(copy) = snapshot.placement.copy_on_mut(disk).filter(|copy| !copy.is_current()) {
            copy.set_current(true);
            advance(snapshot);
        }
        Ok(())
    }

    /// Makes one copy the only current one of its stripe, on its tenant's word.
    pub(super) fn promote_copy(
        &mut self,
        tenant: &Member,
        id: VolumeId,
        disk: DeviceId,
    ) -> Result<(), Refusal> {
        let (serial, disk_name) = (self.serial, self.device(disk)?.name.clone());
        let volume = self.own_volume(tenant, id)?;
        let stripe = match volume.placement.copy_on(disk) {
            Some(copy) if copy.state != CopyState::New => copy.stripe,
            _ => {
                let name = &volume.name;
                return Err(Refusal::invalid(format!(
                    "disk {disk_name:?} has never held all of volume {name:?}"
                )));
            }
        };
        let placement = &mut volume.placement;
        let of_stripe = placement.copies.iter_mut().filter(|copy| copy.stripe == stripe);
        of_stripe.for_each(|copy| copy.set_current(copy.disk == disk));

        placement.writer = Some(0);
        // Gateways open it anew, and cut off the hosts that have seen newer data.
        volume.attachments.iter_mut().for_each(|it| it.id = it.id.wrapping_add(1));
        outrank_lost_epochs(volume, serial);
        self.vouch_for(id);
        Ok(())
    }

    /// Drops the copies on a disk that is about to be salvaged, wherever another one is current.
    pub fn drop_copies_on(&mut self, disk: DeviceId) -> Result<(), Refusal> {
        let is_concerned = |it: &Volume| it.placement.is_mirrored() && it.placement.is_current_on(disk);
        let is_dropped =
            |it: &Volume| is_concerned(it) && it.placement.beside(disk).any(DiskCopy::is_current);
        self.volumes.iter().filter(|it| is_dropped(it)).try_for_each(|it| self.check_heard(it))?;
        if let Some(volume) = self.volumes.iter().find(|it| it.is_open_on(disk)) {
            return Err(Refusal::in_use(format!(
                "the gateway of volume {:?} has yet to drop its copy on this disk; wait for that, or run `hazelctl detach --force`",
                volume.full_name()
            )));
        }
        self.volumes.update_where(is_dropped, |volume| {
            volume.placement.copy_on_mut(disk).into_iter().for_each(|copy| copy.set_current(false));
            advance(volume);
        });
        Ok(())
    }

    /// Whether nothing depends on what a disk holds, and disks that work have recorded that.
    pub fn can_do_without(&self, disk: DeviceId) -> bool {
        let is_elsewhere =
            |it: &Volume| it.placement.is_behind_on(disk) && it.placement.unlabelled.is_empty();
        let mut held = self.volumes_on(Some(disk)).peekable();
        !self.is_recovering() && held.peek().is_some() && held.all(is_elsewhere)
    }

    /// The first step in taking back a disk that is refused.
    pub(super) fn abandon_copies(
        &mut self,
        server: &Member,
        disk: DeviceId,
        cause: &str,
    ) -> Result<(), Refusal> {
        self.check_server(server, disk)?;
        self.drop_copies_on(disk)?;
        if let Some(volume) = self.volumes.iter().find(|it| it.placement.is_current_on(disk)) {
            return Err(Refusal::in_use(format!("it has the only current copy of {:?}", volume.full_name())));
        }
        self.device_for_operator(server, disk)?.alarm =
            Some(cause[..cause.floor_char_boundary(MAX_CAUSE_LEN)].into());
        Ok(())
    }

    /// Swaps a standby gateway and the active one, if that still has the attachment `from`.
    pub(super) fn take_over(
        &mut self,
        gateway: &Member,
        id: VolumeId,
        from: Option<u64>,
    ) -> Result<(), Refusal> {
        gateway.require(&[Role::Local])?;
        let volume = self.volume_mut(id, |it| it.attachment_to(gateway.key()).is_some())?;
        if volume.is_served_by(gateway.key()) {
            return Ok(());
        }
        if !volume.active_attachments().map(|it| it.id).eq(from) {
            return Err(Refusal::conflict(format!("volume {:?} has changed hands meanwhile", volume.name)));
        }
        for attachment in &mut volume.attachments {
            if !attachment.standby {
                // Under a new ID, the gateway that is replaced lets go of all that it has.
                attachment.id = attachment.id.wrapping_add(1);
            }
            attachment.standby = attachment.machine != gateway.key();
        }
        let volume = volume.clone();
        self.detach_snapshots(&volume, |machine| machine != gateway.key());
        Ok(())
    }
}
