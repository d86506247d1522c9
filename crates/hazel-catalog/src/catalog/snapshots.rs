//! Snapshots, clones and rollbacks.
//!
//! A snapshot is a record like a volume's, with copies of that volume's keys, so a key lives for as long as anything needs
//! it. A rollback makes a new volume, which takes the old one's name and NQN: no history ever goes back.

use hazel_core::{Protection, VolumeId, VolumeKeys};
use hazel_hosts::HostRule;
use hazel_trust::{Fingerprint, Role};

use super::imports::succeed;
use super::keys::KeySource;
use super::volumes::{MAX_VOLUMES, check_detached};
use super::{Catalog, Member};
use crate::secret::Secret;
use crate::{Attachment, Hosts, KeyState, Name, Refusal, Settings, Snapshot, Volume};

/// For each tenant.
const MAX_SNAPSHOTS: usize = 16384;

pub(super) fn check_supported(volume: &Volume) -> Result<(), Refusal> {
    let (name, protection) = (&volume.name, volume.settings.protection);
    if protection != Protection::Freshness {
        return Err(Refusal::invalid(format!(
            "volume {name:?} has protection {protection}, which lets a disk overwrite it in place; snapshots need protection freshness"
        )));
    }
    match volume.importing {
        true => Err(Refusal::in_use(format!("volume {name:?} holds an import that has not finished"))),
        false => Ok(()),
    }
}

fn full_name(volume: &Name, snapshot: &str) -> Result<Name, Refusal> {
    if snapshot.contains('@') {
        return Err(Refusal::invalid("a snapshot's own name has no @"));
    }
    let name = format!("{}@{snapshot}", volume.as_str());
    name.parse().map_err(|_| Refusal::invalid("a snapshot's name, with its volume's, has at most 255 bytes"))
}

impl Catalog {
    /// A snapshot that is finished.
    fn own_snapshot(&self, tenant: &Member, id: VolumeId) -> Result<Volume, Refusal> {
        let found = self.volumes.get(&id).filter(|it| tenant.owns(it) && it.snapshot.is_some());
        let snapshot = found
            .ok_or_else(|| Refusal::not_found(format!("there is no snapshot {id} for this credential")))?;
        snapshot.check_finished().map(|()| snapshot.clone())
    }

    /// A record that starts as what `old` holds, on its disks and with its keys up to the current one.
    fn derive(&mut self, tenant: &Member, old: &Volume, id: VolumeId, name: Name) -> Result<Volume, Refusal> {
        self.check_new_id(id)?;
        if self.volumes.iter().any(|it| tenant.owns(it) && it.id.short() == id.short()) {
            return Err(Refusal::exists(format!("the first half of the ID {id} is taken")));
        }
        let is_full = |device: &_| self.volumes_on(Some(*device)).count() >= MAX_VOLUMES;
        if let Some(device) = old.placement.devices().find(is_full) {
            let name = &self.device(device)?.name;
            return Err(Refusal::no_space(format!(
                "disk {name:?} has {MAX_VOLUMES} volumes and snapshots, which is the limit"
            )));
        }
        let count =
            old.keys.generations.iter().position(|&it| it == old.keys.current).map_or(0, |index| index + 1);
        let sources = self.sources(old).iter().take(count).map(|source| self.copy_of(old, source)).collect();
        self.salts.insert(id, sources);
        let (makers, generations) = old.key_names().take(count).unzip();
        let keys = KeyState {
            revision: old.keys.revision,
            generations,
            current: old.keys.current,
            makers,
            ..KeyState::default()
        };
        Ok(Volume {
            id,
            name,
            keys,
            placement: old.placement.inherited(),
            attachments: Vec::new(),
            hosts: Hosts::new(),
            known_as: None,
            reservation: None,
            snapshot: None,
            origin: None,
            schedule: None,
            ..old.clone()
        })
    }

    /// Its disks add a new volume only once it is in their labels, so the key can be current at once.
    fn add_own_key(&mut self, volume: &mut Volume) -> Result<(), Refusal> {
        let next = (volume.keys.current + 1) % VolumeKeys::GENERATIONS;
        if volume.keys.generations.contains(&next) {
            return Err(Refusal::no_space(
                "the snapshot has all the key generations it can; re-seal its volume, and use a later snapshot",
            ));
        }
        volume.keys.generations.push(next);
        volume.keys.current = next;
        self.salts.entry(volume.id).or_default().push(KeySource::Salt(Secret::random()));
        Ok(())
    }

    /// It takes the place of an unfinished one of its name.
    pub(super) fn create_snapshot(
        &mut self,
        tenant: &Member,
        id: VolumeId,
        source: VolumeId,
        name: &Name,
        is_scheduled: bool,
    ) -> Result<(), Refusal> {
        let volume = self.own_volume(tenant, source)?.clone();
        check_supported(&volume)?;
        let name = full_name(&volume.name, name.as_str())?;
        match self.named(tenant, &name).cloned() {
            Some(same) if same.id == id => return Ok(()),
            Some(other) if other.check_finished().is_err() => self.destroy(&other),
            Some(other) => {
                return Err(Refusal::exists(format!("there is a {} {name:?} already", other.kind())));
            }
            None => {}
        }
        if self.volumes.iter().filter(|it| tenant.owns(it) && it.snapshot.is_some()).count() >= MAX_SNAPSHOTS
        {
            return Err(Refusal::no_space(format!(
                "the tenant has {MAX_SNAPSHOTS} snapshots already, which is the limit"
            )));
        }
        let snapshot = Some(Snapshot { of: volume.public_id(), source, time: None, is_scheduled });
        let settings = Settings { read_only: true, strict: false, ..volume.settings };
        let record = Volume { snapshot, settings, ..self.derive(tenant, &volume, id, name)? };
        self.volumes.insert(record);
        Ok(())
    }

    pub(super) fn confirm_snapshot(
        &mut self,
        gateway: &Member,
        id: VolumeId,
        time: u64,
    ) -> Result<(), Refusal> {
        let gone = || Refusal::conflict("the snapshot, or its volume's attachment, was deleted meanwhile");
        let record = self.volumes.get(&id).ok_or_else(gone)?;
        let snapshot = record.snapshot.ok_or_else(gone)?;
        let volume = self.volumes.get(&snapshot.source).filter(|it| it.is_served_by(gateway.key()));
        let volume = volume.ok_or_else(gone)?;
        if snapshot.time.is_some() {
            return Ok(());
        }
        // A disk that was dropped meanwhile may have frozen it at another instant.
        let state = |it: &Volume| (it.size, it.keys.revision, it.placement.epoch);
        if state(volume) != state(record) {
            return Err(Refusal::conflict(format!(
                "the size, the keys or the copies of volume {:?} have changed meanwhile",
                volume.name
            )));
        }
        self.volume_mut(id, |_| true)?.snapshot = Some(Snapshot { time: Some(time), ..snapshot });
        if snapshot.is_scheduled
            && let Some(schedule) = &mut self.volume_mut(snapshot.source, |_| true)?.schedule
        {
            (schedule.state.last_snapshot, schedule.state.snapshot_failure) = (Some(time), None);
        }
        Ok(())
    }

    pub(super) fn clone_snapshot(
        &mut self,
        tenant: &Member,
        id: VolumeId,
        origin: VolumeId,
        name: &Name,
    ) -> Result<(), Refusal> {
        if self.is_repeated(tenant, id, name)? {
            return Ok(());
        }
        let snapshot = self.own_snapshot(tenant, origin)?;
        let is_strict = self.volumes.iter().any(|it| snapshot.is_snapshot_of(it) && it.settings.strict);
        let mut clone = Volume {
            origin: Some(origin),
            settings: Settings { read_only: false, strict: is_strict, ..snapshot.settings },
            limits: self.tenant(&tenant.name)?.limits,
            ..self.derive(tenant, &snapshot, id, name.clone())?
        };
        self.add_own_key(&mut clone)?;
        self.volumes.insert(clone);
        Ok(())
    }

    pub(super) fn roll_back(
        &mut self,
        tenant: &Member,
        id: VolumeId,
        origin: VolumeId,
        replaces: VolumeId,
    ) -> Result<(), Refusal> {
        if self.volumes.get(&id).is_some_and(|done| tenant.owns(done) && done.origin == Some(origin)) {
            return Ok(());
        }
        let (snapshot, old) =
            (self.own_snapshot(tenant, origin)?, self.own_volume(tenant, replaces)?.clone());
        if !snapshot.is_snapshot_of(&old) {
            return Err(Refusal::invalid(format!(
                "{:?} is no snapshot of volume {:?}",
                snapshot.name, old.name
            )));
        }
        if old.settings.read_only {
            return Err(Refusal::invalid(format!("volume {:?} is read-only", old.name)));
        }
        check_detached(&old)?;
        let derived = self.derive(tenant, &snapshot, id, old.name.clone())?;
        let mut new = Volume { origin: Some(origin), settings: old.settings, ..derived };
        // A key that the volume has left behind must not come back into use.
        let newest_key = |it: &Volume| self.sources(it).last().map(|source| self.fingerprint_of(it, source));
        if newest_key(&old) != newest_key(&snapshot) {
            self.add_own_key(&mut new)?;
        }
        self.volumes.insert_for(&replaces, succeed(&old, None, new)?);
        self.destroy(&old);
        Ok(())
    }

    /// Gives a volume's snapshots its new name.
    pub(super) fn rename_snapshots(&mut self, tenant: &Member, volume: &Volume) -> Result<(), Refusal> {
        for id in self.volumes.keys_where(|it| it.is_snapshot_of(volume)) {
            let old = self.volume_mut(id, |_| true)?.clone();
            let name = full_name(&volume.name, old.name.as_str().rsplit('@').next().unwrap_or_default())?;
            if self.named(tenant, &name).is_some() {
                return Err(Refusal::exists(format!("there is a volume {name:?} already")));
            }
            if !old.is_private() {
                check_detached(&old)?;
            }
            self.volume_mut(id, |_| true)?.name = name;
        }
        Ok(())
    }

    /// Whether an admin or a gateway may attach this snapshot there for a scrub, or detach it again. The gateway has the
    /// volume anyway, and serves the snapshot to no host.
    pub(super) fn may_inspect(&self, author: &Member, id: VolumeId, attachment: &Attachment) -> bool {
        let has_volume = |snapshot: &Volume| {
            self.volumes.iter().any(|it| snapshot.is_snapshot_of(it) && it.is_served_by(attachment.machine))
        };
        (author.role() == Role::Admin || author.role() == Role::Local && author.key() == attachment.machine)
            && attachment.automatic
            && self.volumes.get(&id).is_some_and(|it| it.is_private() && has_volume(it))
    }

    /// A command that was killed may have left snapshots attached, and with them the keys of a volume that is detached.
    pub(super) fn detach_snapshots(&mut self, volume: &Volume, is_meant: impl Fn(Fingerprint) -> bool) {
        let ends = |it: &Attachment| it.automatic && is_meant(it.machine);
        self.volumes.update_where(
            |it| it.is_snapshot_of(volume) && it.attachments.iter().any(ends),
            |snapshot| snapshot.attachments.retain(|it| !ends(it)),
        );
    }

    /// Keeps the hosts that a volume denies out of its snapshot too.
    pub(super) fn inherit_denials(&mut self, id: VolumeId) {
        let Some(snapshot) = self.volumes.get(&id).filter(|it| it.snapshot.is_some() && !it.is_private())
        else {
            return;
        };
        let hosts =
            self.volumes.iter().filter(|it| snapshot.is_snapshot_of(it)).flat_map(|it| it.hosts.clone());
        let denied: Vec<_> = hosts.filter(|(_, rule)| *rule == HostRule::Denied).collect();
        if let Some(snapshot) = self.volumes.get_mut(&id) {
            denied.into_iter().for_each(|(host, rule)| _ = snapshot.hosts.entry(host).or_insert(rule));
        }
    }
}
