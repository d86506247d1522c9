//! Chooses the disks for new volumes and copies.

use std::collections::BTreeMap;

use hazel_core::{DeviceId, Protection, SECTOR_SIZE};

use super::volumes::MAX_VOLUMES;
use super::{Catalog, Member};
use crate::{Device, MAX_COPIES, Name, Placement, Refusal};

const MAX_STRIPES: usize = 32;

pub(super) fn check_count(copies: u8, protection: Protection) -> Result<(), Refusal> {
    if !(1..=MAX_COPIES).contains(&copies) {
        return Err(Refusal::invalid(format!("a volume has 1 to {MAX_COPIES} copies")));
    }
    if copies > 1 && protection != Protection::Freshness {
        return Err(Refusal::invalid(format!(
            "with protection {protection}, nothing shows which copy is right; copies need protection freshness"
        )));
    }
    Ok(())
}

/// What a new copy needs of its disk.
pub(super) struct Needs<'a> {
    /// The disks that its volume has already.
    pub(super) taken: &'a [DeviceId],
    /// Those among them that hold the same stripe.
    pub(super) beside: &'a [DeviceId],
    /// What it is known to hold.
    pub(super) bytes: u64,
    /// What it may come to hold.
    pub(super) size: u64,
}

impl Catalog {
    /// For each of these disks, the sectors that are provisioned on it, and its volumes and snapshots.
    fn loads(&self, is_wanted: impl Fn(DeviceId) -> bool) -> BTreeMap<DeviceId, (u64, usize)> {
        let mut loads = BTreeMap::<_, (u64, usize)>::new();
        let parts = self.volumes.iter().flat_map(|it| it.placement.devices().map(move |device| (it, device)));
        for (volume, device) in parts.filter(|(_, device)| is_wanted(*device)) {
            let (sectors, count) = loads.entry(device).or_default();
            (*sectors, *count) =
                (*sectors + volume.snapshot.map_or(volume.sectors_per_device(), |_| 0), *count + 1);
        }
        loads
    }

    /// The best disk for a copy: on another server than the rest of its stripe, with room, and with the least provisioned.
    pub(super) fn choose_disk(&self, author: &Member, needs: &Needs<'_>) -> Result<DeviceId, Refusal> {
        let (loads, revoked) = (self.loads(|_| true), self.trust().revoked);
        let load = |device: &Device| loads.get(&device.id).copied().unwrap_or_default();
        let room = |device: &Device| author.room.get(&device.id).copied().unwrap_or(u64::MAX);
        let servers: Vec<_> =
            needs.beside.iter().filter_map(|id| Some(self.devices.get(id)?.server)).collect();
        let usable = self.devices.iter().filter(|it| {
            !revoked.contains(&it.server)
                && !it.is_draining
                && !needs.taken.contains(&it.id)
                && load(it).1 < MAX_VOLUMES
                && room(it) > needs.bytes
        });
        let rank =
            |it: &&Device| (servers.contains(&it.server), needs.size.saturating_sub(room(it)), load(it));
        usable.min_by_key(rank).map(|device| device.id).ok_or_else(|| {
            Refusal::no_space(match needs.taken {
                [] => "no disk can take a volume; `hazelctl disk add` adds one",
                _ => {
                    "each copy needs a disk of its own that works and has room; `hazelctl disk add` adds one"
                }
            })
        })
    }

    /// The disks of these names, if each can take a copy.
    pub(super) fn named_disks(&self, names: &[Name]) -> Result<Vec<DeviceId>, Refusal> {
        let named = self.devices.keys_where(|device| names.contains(&device.name));
        let loads = self.loads(|device| named.contains(&device));
        let find =
            |(index, name): (usize, &Name)| match self.devices.iter().find(|device| device.name == *name) {
                None => Err(Refusal::not_found(format!("there is no disk {name:?}"))),
                Some(_) if names[..index].contains(name) => {
                    Err(Refusal::invalid(format!("the disk {name:?} is given twice")))
                }
                Some(device) if device.is_draining => Err(Refusal::invalid(format!(
                    "disk {name:?} is drained; `hazelctl disk clear` lets it take volumes again"
                ))),
                Some(device) if loads.get(&device.id).is_some_and(|load| load.1 >= MAX_VOLUMES) => {
                    Err(Refusal::no_space(format!("disk {name:?} has all the volumes it can")))
                }
                Some(device) => Ok(device.id),
            };
        names.iter().enumerate().map(find).collect()
    }

    /// Where a new volume goes: on the disks of these names, or else on the best.
    pub(super) fn place(
        &self,
        author: &Member,
        names: &[Name],
        copies: u8,
        size: u64,
    ) -> Result<Placement, Refusal> {
        if !names.len().is_multiple_of(copies.into()) {
            return Err(Refusal::invalid(format!(
                "{copies} copies need {copies} disks for each stripe, but {} are given",
                names.len()
            )));
        }
        if names.len() > MAX_STRIPES * usize::from(copies) {
            return Err(Refusal::invalid(format!("a volume is striped over at most {MAX_STRIPES} disks")));
        }
        let mut disks = if names.is_empty() { Vec::new() } else { self.named_disks(names)? };
        while disks.len() < copies.into() {
            disks.push(self.choose_disk(author, &Needs { taken: &disks, beside: &disks, bytes: 0, size })?);
        }
        Ok(Placement::over(&disks, copies))
    }

    /// The best disk for one more copy of a volume's stripe.
    pub(super) fn choose_disk_for(
        &self,
        author: &Member,
        volume: &crate::Volume,
        stripe: u8,
        bytes: u64,
    ) -> Result<DeviceId, Refusal> {
        let is_being_freed = |device: &Device| device.vacated.contains(&volume.id);
        let taken: Vec<_> =
            volume.placement.devices().chain(self.devices.keys_where(is_being_freed)).collect();
        let staying = volume.placement.of_stripe(stripe).filter(|copy| !copy.is_leaving);
        let (beside, size) = (
            staying.map(|copy| copy.disk).collect::<Vec<_>>(),
            volume.sectors_per_device() * SECTOR_SIZE as u64,
        );
        self.choose_disk(author, &Needs { taken: &taken, beside: &beside, bytes, size })
            .map_err(|refusal| Refusal::no_space(format!("volume {:?}: {refusal}", volume.name)))
    }
}
