//! Adding copies to a volume, and taking them away. A volume and its snapshots always have the same disks.
//!
//! A copy is only ever marked as leaving here. Its gateway removes it, once it has checked those that stay.

use hazel_core::{DeviceId, VolumeId};

use super::currency::advance;
use super::placing::check_count;
use super::volumes::MAX_VOLUMES;
use super::{Catalog, Member};
use crate::{CopyState, DiskCopy, Name, Refusal, Volume};

/// Copies that are leaving count too.
const MAX_COPIES_OF_STRIPE: usize = 8;

impl Catalog {
    fn listed(&self, id: VolumeId) -> Result<Volume, Refusal> {
        self.volumes.get(&id).cloned().ok_or_else(|| Refusal::not_found(format!("there is no volume {id}")))
    }

    /// A volume's ID, and those of its snapshots.
    fn family(&self, volume: &Volume) -> Vec<VolumeId> {
        self.volumes.keys_where(|it| it.id == volume.id || it.is_snapshot_of(volume))
    }

    /// Changes the copies of a volume and its snapshots, in a new epoch.
    fn change_family(&mut self, volume: &Volume, change: impl Fn(&mut Volume)) {
        for id in self.family(volume) {
            if let Some(member) = self.volumes.get_mut(&id) {
                change(member);
                advance(member);
            }
        }
    }

    fn add_copy(&mut self, id: VolumeId, stripe: u8, disk: DeviceId) -> Result<(), Refusal> {
        let (volume, device) = (self.listed(id)?, self.device(disk)?);
        let (name, disk_name, family) = (&volume.name, &device.name, self.family(&volume));
        if volume.attachments.iter().any(|it| it.shared) {
            return Err(Refusal::invalid(format!(
                "volume {name:?} is shared, and its copies can be kept alike only by a sole gateway; attach it without --shared"
            )));
        }
        if !family
            .iter()
            .filter_map(|id| self.volumes.get(id))
            .all(|it| it.placement.has_disks_of(&volume.placement))
        {
            return Err(Refusal::invalid(format!(
                "volume {name:?} has a snapshot on other disks; delete that first"
            )));
        }
        if volume.placement.uses(disk) {
            return Err(Refusal::invalid(format!(
                "disk {disk_name:?} has a copy of volume {name:?} already"
            )));
        }
        if family.iter().any(|id| device.vacated.contains(id)) {
            return Err(Refusal::unavailable(format!(
                "disk {disk_name:?} has yet to free its last copy of volume {name:?}"
            )));
        }
        if self.volumes_on(Some(disk)).count() + family.len() > MAX_VOLUMES {
            return Err(Refusal::no_space(format!("disk {disk_name:?} has all the volumes it can")));
        }
        if volume.placement.of_stripe(stripe).count() >= MAX_COPIES_OF_STRIPE {
            return Err(Refusal::unavailable(format!("volume {name:?} has yet to finish its earlier moves")));
        }
        let copy = DiskCopy { disk, stripe, state: CopyState::New, is_leaving: false, added: self.serial };
        self.change_family(&volume, |member| {
            let copies = &mut member.placement.copies;
            copies.insert(copies.partition_point(|other| other.stripe <= stripe), copy);
            member.reservation.iter_mut().for_each(|reservation| reservation.awaited.push(disk));
        });
        Ok(())
    }

    fn mark_leaving(&mut self, volume: &Volume, disk: DeviceId) {
        self.change_family(volume, |member| {
            member.placement.copy_on_mut(disk).into_iter().for_each(|copy| copy.is_leaving = true);
        });
    }

    /// `names` are the disks that are to get a copy or to lose theirs, stripe by stripe.
    pub(super) fn set_copies(
        &mut self,
        tenant: &Member,
        id: VolumeId,
        wanted: u8,
        names: &[Name],
    ) -> Result<(), Refusal> {
        let volume = self.own_volume(tenant, id)?.clone();
        self.check_heard(&volume)?;
        check_count(wanted, volume.settings.protection)?;
        let (placement, steps) = (&volume.placement, usize::from(wanted.abs_diff(volume.placement.wanted)));
        if steps == 0 {
            return Ok(());
        }
        let count = steps * (usize::from(placement.last_stripe()) + 1);
        if !names.is_empty() && names.len() != count {
            let verb = if wanted > placement.wanted { "adds" } else { "drops" };
            return Err(Refusal::invalid(format!(
                "that {verb} {count} disk(s), but {} are given",
                names.len()
            )));
        }
        self.change_family(&volume, |member| member.placement.wanted = wanted);
        let mut given =
            if wanted > placement.wanted { self.named_disks(names)? } else { Vec::new() }.into_iter();
        for stripe in (0..=placement.last_stripe()).flat_map(|stripe| std::iter::repeat_n(stripe, steps)) {
            let now = self.listed(id)?;
            if wanted > placement.wanted {
                let disk = given.next().map_or_else(|| self.choose_disk_for(tenant, &now, stripe, 0), Ok)?;
                self.add_copy(id, stripe, disk)?;
            } else {
                let is_named = |copy: &&DiskCopy| {
                    names.is_empty() || self.device(copy.disk).is_ok_and(|it| names.contains(&it.name))
                };
                let staying = now.placement.of_stripe(stripe).filter(|copy| !copy.is_leaving);
                let worst = staying.filter(is_named).max_by_key(|copy| copy.state).ok_or_else(|| {
                    Refusal::invalid(format!("name {steps} of the disks that each stripe of the volume has"))
                })?;
                self.mark_leaving(&now, worst.disk);
            }
        }
        Ok(())
    }

    /// Starts to move a copy, unless it is leaving already. It is known to hold `bytes`.
    pub(super) fn replace_copy(
        &mut self,
        author: &Member,
        id: VolumeId,
        disk: DeviceId,
        (onto, bytes): (Option<DeviceId>, u64),
    ) -> Result<(), Refusal> {
        let volume = self.listed(id)?;
        let Some(copy) = volume.placement.copy_on(disk).filter(|copy| !copy.is_leaving) else {
            return Ok(());
        };
        self.check_heard(&volume)?;
        self.mark_leaving(&volume, disk);
        let onto =
            onto.map_or_else(|| self.choose_disk_for(author, &self.listed(id)?, copy.stripe, bytes), Ok)?;
        self.add_copy(id, copy.stripe, onto)
    }

    pub(super) fn drain_device(
        &mut self,
        author: &Member,
        id: DeviceId,
        onto: Option<DeviceId>,
    ) -> Result<(), Refusal> {
        self.device_for_operator(author, id)?.is_draining = true;
        for volume in self.volumes.keys_where(|it| it.snapshot.is_none() && it.placement.uses(id)) {
            self.replace_copy(author, volume, id, (onto, 0))?;
        }
        Ok(())
    }

    /// Takes away a copy that is leaving, and that its gateway has dropped.
    pub(super) fn remove_copy(
        &mut self,
        gateway: &Member,
        id: VolumeId,
        epoch: u64,
        disk: DeviceId,
    ) -> Result<(), Refusal> {
        let volume = self.served_volume(gateway, id)?.clone();
        let Some(copy) = volume.placement.copy_on(disk) else { return Ok(()) };
        let family = self.family(&volume);
        let is_needed = |id: &VolumeId| {
            self.volumes.get(id).is_some_and(|it| !it.placement.beside(disk).any(DiskCopy::is_current))
        };
        if !copy.is_leaving
            || copy.is_current()
            || (volume.placement.epoch, volume.placement.unlabelled.len()) != (epoch, 0)
            || family.iter().any(is_needed)
        {
            return Err(Refusal::conflict(format!("volume {:?} still needs that copy", volume.name)));
        }
        self.change_family(&volume, |member| {
            member.placement.copies.retain(|copy| copy.disk != disk);
            if let Some(reservation) = &mut member.reservation {
                reservation.awaited.retain(|other| *other != disk);
                reservation.refused.retain(|other| *other != disk);
            }
        });
        self.devices.get_mut(&disk).into_iter().for_each(|device| device.vacated.extend(&family));
        Ok(())
    }
}
