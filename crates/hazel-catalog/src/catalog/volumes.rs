//! Changes to volumes: their creation and deletion, hosts, attachments and key generations.

use std::collections::BTreeMap;

use hazel_core::{DeviceId, KeyDomain, MAX_SECTORS, Protection, SECTOR_SIZE, VolumeId, VolumeKeys};
use hazel_hosts::{HostRule, Nqn};
use hazel_trust::Role;

use super::placing::check_count;
use super::{Catalog, KeySource, Member};
use crate::secret::Secret;
use crate::{Attachment, Hosts, KeyState, Limits, Name, Refusal, Settings, Volume};

/// These two are for each tenant. A disk's own table has as many volumes and snapshots.
pub(super) const MAX_VOLUMES: usize = 4096;
pub(super) const MAX_HOSTS: usize = 8192;

const MAX_SERVERS: usize = 32;

pub(super) fn check_size(size: u64) -> Result<(), Refusal> {
    let sector = SECTOR_SIZE as u64;
    let fits = (sector..=MAX_SECTORS * sector).contains(&size) && size.is_multiple_of(sector);
    if fits {
        Ok(())
    } else {
        Err(Refusal::invalid("a volume has from 4K to 1P, in whole sectors of 4096 bytes"))
    }
}

pub(super) fn check_detached(volume: &Volume) -> Result<(), Refusal> {
    if volume.attachments.is_empty() {
        Ok(())
    } else {
        Err(Refusal::in_use(format!("{} {:?} is attached; detach it first", volume.kind(), volume.name)))
    }
}

fn check_revision(volume: &Volume, revision: u64) -> Result<(), Refusal> {
    let is_same = volume.keys.revision == revision;
    if is_same {
        Ok(())
    } else {
        Err(Refusal::conflict(format!("the keys of volume {:?} have changed meanwhile", volume.name)))
    }
}

/// Nobody may write under a key until it is in the labels, and everyone who might read that has it.
pub(super) fn promote_if_held(volume: &mut Volume) {
    let keys = &mut volume.keys;
    if let Some(&newest) = keys.generations.last()
        && keys.is_rotating()
        && keys.unlabelled.is_empty()
        && volume.attachments.iter().all(|it| !it.shared || it.keys_held == keys.revision)
    {
        (keys.current, keys.revision) = (newest, keys.revision + 1);
    }
}

impl Catalog {
    /// One that the caller may not change looks like one that does not exist.
    pub(super) fn volume_mut(
        &mut self,
        id: VolumeId,
        may: impl Fn(&Volume) -> bool,
    ) -> Result<&mut Volume, Refusal> {
        let found = self.volumes.get_mut(&id).filter(|volume| may(volume));
        found.ok_or_else(|| {
            Refusal::not_found(format!("there is no volume {id} that this credential may change"))
        })
    }

    /// It refuses a snapshot.
    pub(super) fn own_volume(&mut self, tenant: &Member, id: VolumeId) -> Result<&mut Volume, Refusal> {
        match self.volume_mut(id, |volume| tenant.owns(volume))? {
            Volume { name, snapshot: Some(_), .. } => {
                Err(Refusal::invalid(format!("{name:?} is a snapshot, which never changes")))
            }
            volume => Ok(volume),
        }
    }

    /// A tenant's volume or snapshot.
    pub(super) fn named(&self, tenant: &Member, name: &Name) -> Option<&Volume> {
        self.volumes.iter().find(|volume| tenant.owns(volume) && volume.name == *name)
    }

    /// Whether this very volume was made already. It refuses a name that is taken, and a tenant that has too many.
    pub(super) fn is_repeated(&self, tenant: &Member, id: VolumeId, name: &Name) -> Result<bool, Refusal> {
        match self.named(tenant, name) {
            Some(same) if same.id == id => Ok(true),
            Some(other) => Err(Refusal::exists(format!("there is a {} {name:?} already", other.kind()))),
            None if self.volumes.iter().filter(|it| tenant.owns(it) && it.snapshot.is_none()).count()
                >= MAX_VOLUMES =>
            {
                Err(Refusal::no_space(format!(
                    "the tenant has {MAX_VOLUMES} volumes already, which is the limit"
                )))
            }
            None => Ok(false),
        }
    }

    pub(super) fn check_new_id(&self, id: VolumeId) -> Result<(), Refusal> {
        let is_used = |it: &Volume| {
            [Some(it.id), it.known_as, it.origin, it.snapshot.map(|it| it.of)].contains(&Some(id))
        };
        match self.volumes.iter().any(is_used) || self.is_deleted(id) || id.to_bytes() == [0; 16] {
            true => Err(Refusal::exists(format!("the ID {id} is taken"))),
            false => Ok(()),
        }
    }

    pub(super) fn is_deleted(&self, id: VolumeId) -> bool {
        self.devices.iter().any(|device| device.deleted.contains(&id))
    }

    pub(super) fn create_volume(
        &mut self,
        tenant: &Member,
        id: VolumeId,
        name: &Name,
        size: u64,
        settings: Settings,
        (disks, copies): (&[Name], u8),
    ) -> Result<(), Refusal> {
        if self.is_repeated(tenant, id, name)? {
            return Ok(());
        }
        self.check_new_id(id)?;
        check_size(size)?;
        check_count(copies, settings.protection)?;
        let placement = self.place(tenant, disks, copies, size)?;
        self.volumes.insert(Volume {
            id,
            name: name.clone(),
            tenant: tenant.name.clone(),
            key_domain: KeyDomain::of(placement.copies[0].disk),
            placement,
            size,
            settings,
            limits: self.tenant(&tenant.name)?.limits,
            keys: KeyState { revision: 1, generations: vec![0], ..KeyState::default() },
            attachments: Vec::new(),
            hosts: Hosts::new(),
            importing: false,
            resumable: false,
            known_as: None,
            reservation: None,
            snapshot: None,
            origin: None,
            schedule: None,
        });
        self.salts.insert(id, vec![KeySource::Salt(Secret::random())]);
        Ok(())
    }

    pub(super) fn grow_volume(&mut self, tenant: &Member, id: VolumeId, size: u64) -> Result<(), Refusal> {
        let volume = self.own_volume(tenant, id)?;
        if size < volume.size {
            return Err(Refusal::invalid(format!(
                "volume {:?} has {} bytes, and shrinking it would lose data",
                volume.name, volume.size
            )));
        }
        if size > volume.size && volume.reservation.as_ref().is_some_and(|it| size > it.size || !it.is_kept())
        {
            return Err(Refusal::conflict(format!(
                "volume {:?} is reserved, and its disks do not keep the room for that size",
                volume.name
            )));
        }
        check_size(size).map(|()| volume.size = size)
    }

    pub(super) fn set_settings(
        &mut self,
        tenant: &Member,
        id: VolumeId,
        strict: bool,
        read_only: bool,
    ) -> Result<(), Refusal> {
        let volume = self.own_volume(tenant, id)?;
        if read_only != volume.settings.read_only {
            check_detached(volume)?;
        }
        volume.settings = Settings { strict, read_only, ..volume.settings };
        Ok(())
    }

    pub(super) fn set_limits(
        &mut self,
        author: &Member,
        id: VolumeId,
        limits: Limits,
    ) -> Result<(), Refusal> {
        let is_admin = author.role() == Role::Admin;
        let volume = self.volume_mut(id, |it| is_admin || author.owns(it))?;
        if !is_admin && limits.within(volume.limits) != limits {
            return Err(Refusal::denied("only an admin may raise a volume's limits"));
        }
        volume.limits = limits;
        Ok(())
    }

    /// NBD clients know a volume by its name, so none may have it meanwhile.
    pub(super) fn rename_volume(
        &mut self,
        tenant: &Member,
        id: VolumeId,
        name: &Name,
    ) -> Result<(), Refusal> {
        let is_taken = self.volumes.iter().any(|it| tenant.owns(it) && it.name == *name);
        match self.own_volume(tenant, id)? {
            volume if volume.name == *name => Ok(()),
            _ if is_taken => Err(Refusal::exists(format!("there is a volume {name:?} already"))),
            volume => {
                check_detached(volume)?;
                volume.name = name.clone();
                let renamed = volume.clone();
                self.rename_snapshots(tenant, &renamed)
            }
        }
    }

    pub(super) fn delete_volume(&mut self, author: &Member, id: VolumeId) -> Result<(), Refusal> {
        if self.is_deleted(id) {
            return Ok(());
        }
        let orphaning: Vec<_> =
            self.tenants.iter().filter(|it| it.revoked).map(|it| it.name.clone()).collect();
        let may =
            |it: &Volume| author.owns(it) || author.role() == Role::Admin && orphaning.contains(&it.tenant);
        let volume = self.volume_mut(id, may)?.clone();
        if volume.snapshot.is_none() || !volume.is_private() {
            check_detached(&volume)?;
        }
        volume.check_no_snapshots(self.volumes.iter())?;
        self.destroy(&volume);
        Ok(())
    }

    pub(super) fn remove_volumes(&mut self, is_meant: impl Fn(&Volume) -> bool) {
        for volume in self.volumes.clone().iter().filter(|volume| is_meant(volume)) {
            self.destroy(volume);
        }
    }

    /// Destroys a volume's keys, and has its disks free its space.
    pub(super) fn destroy(&mut self, Volume { id, placement, .. }: &Volume) {
        for device in placement.devices() {
            self.devices.get_mut(&device).into_iter().for_each(|it| it.deleted.push(*id));
        }
        self.volumes.remove(id);
        self.salts.remove(id);
        self.remove_volumes(|it| it.snapshot.is_some_and(|it| it.source == *id && it.time.is_none()));
    }

    pub(super) fn set_host(
        &mut self,
        tenant: &Member,
        id: VolumeId,
        host: &Nqn,
        rule: Option<&HostRule>,
    ) -> Result<(), Refusal> {
        let listed: usize = self.volumes.iter().filter(|it| tenant.owns(it)).map(|it| it.hosts.len()).sum();
        let hosts = &mut self.volume_mut(id, |it| tenant.owns(it))?.hosts;
        match rule {
            Some(_) if listed >= MAX_HOSTS && !hosts.contains_key(host) => {
                return Err(Refusal::no_space(format!(
                    "the tenant lists {MAX_HOSTS} hosts already, which is the limit"
                )));
            }
            Some(rule) => hosts.insert(host.clone(), rule.clone()),
            None => hosts.remove(host),
        };
        Ok(())
    }

    pub(super) fn attach(
        &mut self,
        tenant: &Member,
        id: VolumeId,
        new: &Attachment,
        takeover: bool,
    ) -> Result<(), Refusal> {
        let is_for_scrub = !takeover && new.servers.is_empty() && self.may_inspect(tenant, id, new);
        if takeover && let Some(volume) = self.volumes.get(&id).filter(|it| tenant.owns(it)).cloned() {
            self.detach_snapshots(&volume, |machine| machine != new.machine);
        }
        let volume = self.volume_mut(id, |it| tenant.owns(it) || is_for_scrub)?;
        volume.check_finished()?;
        if volume.importing && !(new.automatic && volume.attachments.iter().all(|it| it.id == new.id)) {
            return Err(Refusal::in_use(format!(
                "volume {:?} holds an import that has not finished",
                volume.name
            )));
        }
        if new.shared && volume.settings.small_sectors && !volume.settings.read_only {
            return Err(Refusal::invalid("a volume with 512-byte sectors cannot have several writers"));
        }
        if new.shared && volume.snapshot.is_none() && volume.placement.is_mirrored() {
            return Err(Refusal::invalid(format!(
                "volume {:?} has several copies, which only a sole gateway can keep alike; give --standby instead of --shared",
                volume.name
            )));
        }
        if new.standby
            && (new.shared || takeover || volume.snapshot.is_some() || volume.is_served_by(new.machine))
        {
            return Err(Refusal::invalid(
                "a standby is another gateway than the active one, of a volume that is not shared and no snapshot",
            ));
        }
        if new.servers.len() > MAX_SERVERS {
            return Err(Refusal::invalid(format!("an attachment names at most {MAX_SERVERS} servers")));
        }
        volume
            .attachments
            .retain(|old| if old.machine == new.machine { old.shared == new.shared } else { !takeover });
        let get_along =
            |old: &Attachment| old.shared == new.shared && (old.shared || old.standby || new.standby);
        let rival = volume.attachments.iter().find(|old| old.machine != new.machine && !get_along(old));
        if let Some(machine) = rival.map(|rival| rival.machine) {
            return Err(Refusal::in_use(format!(
                "the volume is attached to machine {:?}; detach it there, or give --takeover if that is dead, or attach it with --standby here, or with --shared on both",
                self.name_of(machine).map_or("?", Name::as_str)
            )));
        }
        match volume.attachments.iter_mut().find(|old| old.machine == new.machine) {
            Some(old) => {
                (old.servers, old.standby) = (new.servers.clone(), new.standby);
                old.automatic &= new.automatic;
            }
            None => volume.attachments.push(Attachment { keys_held: 0, ..new.clone() }),
        }
        promote_if_held(volume);
        self.inherit_denials(id);
        match self.machines.get(&new.machine).filter(|it| it.role == Role::Local) {
            None => Err(Refusal::invalid(format!("{:.16} is no gateway", new.machine))),
            Some(gateway) if gateway.revoked => {
                Err(Refusal::invalid(format!("gateway {:?} is revoked", gateway.name)))
            }
            Some(_) => Ok(()),
        }
    }

    pub(super) fn detach(&mut self, tenant: &Member, id: VolumeId, attachment: u64) -> Result<(), Refusal> {
        let ending = self
            .volumes
            .get(&id)
            .and_then(|it| it.attachments.iter().find(|it| it.id == attachment))
            .cloned();
        let is_for_scrub = ending.as_ref().is_some_and(|ending| self.may_inspect(tenant, id, ending));
        let volume = self.volume_mut(id, |it| tenant.owns(it) || is_for_scrub)?;
        volume.attachments.retain(|it| it.id != attachment);
        promote_if_held(volume);
        let volume = volume.clone();
        if let Some(ended) = ending.filter(|_| volume.snapshot.is_none()) {
            self.detach_snapshots(&volume, |machine| machine == ended.machine);
        }
        // Only its gateway would notice that the import has ended.
        if volume.importing && volume.attachments.is_empty() {
            self.remove_volumes(|it| it.id == id);
        }
        Ok(())
    }

    pub(super) fn rotate_key(&mut self, tenant: &Member, id: VolumeId, revision: u64) -> Result<(), Refusal> {
        let volume = self.own_volume(tenant, id)?;
        check_revision(volume, revision)?;
        let (name, keys) = (&volume.name, &mut volume.keys);
        let next = (keys.current + 1) % VolumeKeys::GENERATIONS;
        if volume.settings.protection == Protection::None {
            return Err(Refusal::invalid(format!("volume {name:?} has no protection, and so no key")));
        }
        if keys.is_rotating() {
            return Err(Refusal::conflict(format!(
                "a disk or a gateway of volume {name:?} has yet to fetch the last new key"
            )));
        }
        if keys.generations.contains(&next) {
            return Err(Refusal::no_space(format!(
                "volume {name:?} has all the key generations it can; re-seal it first"
            )));
        }
        keys.generations.push(next);
        keys.revision += 1;
        keys.unlabelled = volume.placement.current().collect();
        self.salts.entry(id).or_default().push(KeySource::Salt(Secret::random()));
        Ok(())
    }

    /// The volumes whose newest keys or copies wait for this device's label, with the keys' revision and the epoch.
    pub fn awaiting_label(&self, device: DeviceId) -> BTreeMap<VolumeId, (u64, u64)> {
        let waiting = self.volumes.iter().filter(|volume| volume.awaits_label_of(device));
        waiting.map(|volume| (volume.id, (volume.keys.revision, volume.placement.epoch))).collect()
    }

    /// Notes that a device's label has the keys of these revisions, and the copies of these epochs.
    pub fn confirm_label(&mut self, device: DeviceId, labelled: &BTreeMap<VolumeId, (u64, u64)>) {
        self.volumes.update_where(
            |it| labelled.get(&it.id) == Some(&(it.keys.revision, it.placement.epoch)),
            |volume| {
                volume.keys.unlabelled.retain(|other| *other != device);
                volume.placement.unlabelled.retain(|other| *other != device);
                promote_if_held(volume);
            },
        );
    }

    pub(super) fn confirm_keys(
        &mut self,
        gateway: &Member,
        id: VolumeId,
        revision: u64,
    ) -> Result<(), Refusal> {
        let volume = self.volume_mut(id, |volume| volume.attachment_to(gateway.key()).is_some())?;
        if volume.keys.revision == revision {
            volume
                .attachments
                .iter_mut()
                .filter(|it| it.machine == gateway.key())
                .for_each(|it| it.keys_held = revision);
            promote_if_held(volume);
        }
        Ok(())
    }

    pub(super) fn retire_keys(
        &mut self,
        tenant: &Member,
        id: VolumeId,
        revision: u64,
        attachment: u64,
    ) -> Result<(), Refusal> {
        let volume = self.own_volume(tenant, id)?;
        check_revision(volume, revision)?;
        if !volume.active_attachments().map(|it| (it.id, it.shared)).eq([(attachment, false)])
            || volume.keys.is_rotating()
        {
            return Err(Refusal::conflict(format!(
                "volume {:?} was attached anew meanwhile, so its old keys stay",
                volume.name
            )));
        }
        volume.keys = KeyState {
            revision: revision + 1,
            generations: vec![volume.keys.current],
            makers: volume.keys.makers.iter().skip(volume.keys.generations.len() - 1).copied().collect(),
            ..volume.keys.clone()
        };
        self.salts.get_mut(&id).into_iter().for_each(|salts| *salts = salts.pop().into_iter().collect());
        Ok(())
    }
}
