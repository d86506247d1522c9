//! Reservations: a tenant asks for a volume's room, and each of its disks says whether it keeps that.

use hazel_core::{DeviceId, VolumeId};

use super::volumes::check_size;
use super::{Catalog, Member};
use crate::{Refusal, Reservation};

impl Catalog {
    pub(super) fn reserve(&mut self, tenant: &Member, id: VolumeId, size: u64) -> Result<(), Refusal> {
        let volume = self.own_volume(tenant, id)?;
        check_size(size)?;
        if size < volume.size {
            return Err(Refusal::invalid(format!(
                "volume {:?} has {} bytes, and cannot reserve fewer",
                volume.name, volume.size
            )));
        }
        if volume.reservation.as_ref().is_none_or(|old| old.size != size || !old.refused.is_empty()) {
            volume.reservation = Some(Reservation::of(size, &volume.placement));
        }
        Ok(())
    }

    /// A report on a volume that is gone, or on another size than it asks for by now, changes nothing.
    pub(super) fn report_reservation(&mut self, device: DeviceId, id: VolumeId, size: u64, is_kept: bool) {
        let volume = self.volumes.get_mut(&id).filter(|volume| volume.placement.uses(device));
        if let Some(Reservation { awaited, refused, .. }) =
            volume.and_then(|it| it.reservation.as_mut()).filter(|it| it.size == size)
        {
            awaited.retain(|other| *other != device);
            refused.retain(|other| *other != device);
            refused.extend((!is_kept).then_some(device));
        }
    }
}
