//! Heartbeats, and what reads and scrubs have found.
//!
//! Neither is in the catalog. They arrive unasked, and an old copy of a catalog can take only so many changes before the
//! disks' labels no longer show that it is old.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use hazel_catalog::{Catalog, Device, Member, Refusal, Volume};
use hazel_control::{
    BrokerError, Caller, DamageReport, Finding, Fingerprint, HEARTBEAT_INTERVAL, Health, Heartbeat,
    Integrity, MachineHealth, Role, SnapshotSize,
};
use hazel_core::{DeviceId, VolumeId};
use hazel_service::unix_time;
use serde::{Deserialize, Serialize};

use crate::event::Event;
use crate::store::{MAX_RECORD_LEN, Table};
use crate::{Kbs, StoreError};

/// A machine counts as silent after this long. One heartbeat may be lost, and the next held up by a disk that hangs.
const SILENCE: Duration = HEARTBEAT_INTERVAL.saturating_mul(3);
/// Even if JSON escapes each character, a record then fits its place.
const MAX_CAUSE_LEN: usize = 100;

#[derive(Serialize, Deserialize)]
struct StoredHeartbeat {
    time: u64,
    heartbeat: Heartbeat,
}

#[derive(Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
struct Findings {
    last_scrub: Option<u64>,
    damage: Option<DamageReport>,
    /// When damage was last found, and by which gateway.
    last_found: Option<(u64, Fingerprint)>,
}

impl Findings {
    /// A record that cannot be read may have told of damage, so it counts as such.
    fn decode(record: &[u8]) -> Self {
        if record.is_empty() {
            return Self::default();
        }
        serde_json::from_slice(record).unwrap_or_else(|_| Self {
            last_scrub: None,
            last_found: None,
            damage: Some(DamageReport {
                time: 0,
                offset: None,
                cause: "the broker's record of it is unreadable".into(),
            }),
        })
    }

    /// Padded, since it is rewritten in place.
    fn encode(&self) -> serde_json::Result<Vec<u8>> {
        let mut record = serde_json::to_vec(self)?;
        record.resize(MAX_RECORD_LEN, b' ');
        Ok(record)
    }

    fn with(self, finding: Finding, author: Fingerprint, now: u64) -> Self {
        let shorten = |damage: DamageReport| {
            let cause = damage.cause[..damage.cause.floor_char_boundary(MAX_CAUSE_LEN)]
                .replace(char::is_control, " ");
            DamageReport { cause, ..damage }
        };
        match finding {
            Finding::Damaged(damage) => Self {
                last_found: self.last_found.max(Some((damage.time, author))),
                damage: self.damage.or(Some(shorten(damage))),
                ..self
            },
            Finding::Scrubbed { damage: Some(damage), .. } => {
                Self { last_scrub: Some(now), damage: None, ..self }.with(
                    Finding::Damaged(damage),
                    author,
                    now,
                )
            }
            // A gateway accounts for its own reads during a scrub, but knows nothing of another's.
            Finding::Scrubbed { began, .. }
                if self.last_found.is_some_and(|(time, by)| by != author && time >= began) =>
            {
                Self { last_scrub: Some(now), ..self }
            }
            Finding::Scrubbed { .. } => Self { last_scrub: Some(now), ..Self::default() },
            Finding::Cleared => Self { last_scrub: self.last_scrub, ..Self::default() },
        }
    }
}

impl Kbs {
    pub(crate) fn note_heartbeat(&self, member: &Member, heartbeat: Heartbeat) -> Result<(), BrokerError> {
        member.require(&[Role::Local, Role::Remote])?;
        let record = serde_json::to_vec(&StoredHeartbeat { time: unix_time(), heartbeat })
            .map_err(std::io::Error::from);
        let stored = record.and_then(|record| self.store.put_heartbeat(member.key(), record));
        Ok(stored.map_err(|error| self.store.failed(error))?)
    }

    pub(crate) fn note_finding(
        &self,
        caller: &Caller,
        (catalog, member): (&Catalog, &Member),
        volume: VolumeId,
        finding: &Finding,
    ) -> Result<(), BrokerError> {
        member.require(if *finding == Finding::Cleared {
            &[Role::Tenant, Role::Admin]
        } else {
            &[Role::Local]
        })?;
        if !catalog.volumes.get(&volume).is_some_and(|it| member.deals_with(it)) {
            return Err(Refusal::not_found(format!("there is no volume {volume} for this credential")).into());
        }
        let (mut old, mut new) = <(Findings, Findings)>::default();
        let updated = self.store.update_record(Table::Findings, &volume.to_string(), &mut |record| {
            old = Findings::decode(record);
            new = old.clone().with(finding.clone(), member.key(), unix_time());
            Ok(new.encode()?)
        });
        updated.map_err(|error| self.store.failed(error))?;
        match (finding, new.damage) {
            (Finding::Scrubbed { .. }, damage) => self.note(caller, Event::Scrubbed { volume, damage }),
            (_, damage) if damage == old.damage => {}
            (_, Some(damage)) => self.note(caller, Event::DamageFound { volume, damage }),
            (_, None) => self.note(caller, Event::DamageCleared { volume }),
        }
        Ok(())
    }

    /// A record that stays behind is never shown, so a failure does no harm.
    pub(crate) fn forget_findings(&self, deleted: VolumeId) {
        if let Err(error) = self.store.remove_record(Table::Findings, &deleted.to_string()) {
            tracing::warn!(%error, volume = %deleted, "cannot remove a deleted volume's findings");
        }
    }

    pub(crate) fn integrity(&self, volumes: BTreeSet<VolumeId>) -> Result<Vec<Integrity>, StoreError> {
        let records = self.store.records(Table::Findings).map_err(|error| self.store.failed(error))?;
        let listed = |(name, record): (String, Vec<u8>)| {
            let volume = name.parse().ok().filter(|id| volumes.contains(id))?;
            let Findings { last_scrub, damage, .. } = Findings::decode(&record);
            Some(Integrity { volume, last_scrub, damage })
        };
        Ok(records.into_iter().filter_map(listed).collect())
    }

    pub(crate) fn machines(&self, catalog: &Catalog) -> Result<Vec<MachineHealth>, StoreError> {
        let stored: BTreeMap<_, _> = self.store.heartbeats().map_err(|error| self.store.failed(error))?;
        // Nobody could be heard while no broker ran.
        let has_listened = self.started.elapsed() >= SILENCE;
        let health = |key: Fingerprint| {
            let last = stored
                .get(&key.to_string())
                .and_then(|it| serde_json::from_slice::<StoredHeartbeat>(it).ok());
            let last_heard = last.as_ref().map(|last| last.time);
            let is_recent = last_heard.is_some_and(|time| time.abs_diff(unix_time()) <= SILENCE.as_secs());
            let heartbeat = last.filter(|_| is_recent).map(|last| last.heartbeat).unwrap_or_default();
            MachineHealth { key, last_heard, is_silent: has_listened && !is_recent, heartbeat }
        };
        let services =
            catalog.machines.iter().filter(|it| matches!(it.role, Role::Local | Role::Remote) && !it.revoked);
        Ok(services.map(|machine| health(machine.key)).collect())
    }

    /// The free bytes of each disk that has a size or is down, as far as heartbeats tell.
    pub(crate) fn room_on_disks(&self, catalog: &Catalog) -> Result<BTreeMap<DeviceId, u64>, StoreError> {
        let machines = self.machines(catalog)?;
        let room = |device: &Device| {
            let server = machines.iter().find(|machine| machine.key == device.server)?;
            match server.heartbeat.disks.iter().find(|disk| disk.id == device.id) {
                Some(disk) if disk.problem.is_none() => Some(disk.capacity?.saturating_sub(disk.used)),
                Some(_) => Some(0),
                None => server.is_silent.then_some(0),
            }
        };
        Ok(catalog.devices.iter().filter_map(|device| Some((device.id, room(device)?))).collect())
    }

    /// As their disks' servers have last said, however long ago.
    pub(crate) fn snapshot_sizes(
        &self,
        catalog: &Catalog,
        is_wanted: impl Fn(&Volume) -> bool,
    ) -> Result<Vec<SnapshotSize>, StoreError> {
        let mut sizes = BTreeMap::<_, u64>::new();
        if catalog.volumes.iter().any(|volume| volume.snapshot.is_some() && is_wanted(volume)) {
            for (server, record) in self.store.heartbeats().map_err(|error| self.store.failed(error))? {
                let disks = serde_json::from_slice(&record)
                    .map(|it: StoredHeartbeat| it.heartbeat.disks)
                    .unwrap_or_default();
                for disk in disks
                    .iter()
                    .filter(|it| catalog.device(it.id).is_ok_and(|it| it.server.to_string() == server))
                {
                    let is_there = |it: &Volume| it.placement.uses(disk.id) && is_wanted(it);
                    for part in
                        disk.snapshots.iter().filter(|it| catalog.volumes.get(&it.id).is_some_and(is_there))
                    {
                        let sum = sizes.entry(part.id).or_default();
                        *sum = sum.saturating_add(part.bytes);
                    }
                }
            }
        }
        Ok(sizes.into_iter().map(|(id, bytes)| SnapshotSize { id, bytes }).collect())
    }

    pub(crate) fn open_leases(&self) -> u64 {
        self.leases.as_ref().map_or(0, |leases| leases.lock().open_count() as u64)
    }

    pub(crate) fn health_for(&self, catalog: &Catalog, member: &Member) -> Result<Health, BrokerError> {
        let own = catalog.volumes.iter().filter(|volume| member.deals_with(volume)).map(|volume| volume.id);
        let is_admin = member.role() == Role::Admin;
        Ok(Health {
            problems: self.own_problems(),
            open_leases: is_admin.then(|| self.open_leases()),
            machines: if is_admin { self.machines(catalog)? } else { Vec::new() },
            integrity: self.integrity(own.collect())?,
            snapshots: self.snapshot_sizes(catalog, |snapshot| member.deals_with(snapshot))?,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_clean_scrub_keeps_only_what_another_gateway_has_found_since_it_began() {
        let [reader, other] = [1, 2].map(|byte| Fingerprint([byte; 32]));
        let read_at = |time| Finding::Damaged(DamageReport { time, offset: None, cause: String::new() });
        let found = Findings::default().with(read_at(5), reader, 5).with(read_at(20), reader, 20);
        let stays = |by, began| {
            found.clone().with(Finding::Scrubbed { began, damage: None }, by, 30).damage.is_some()
        };
        assert_eq!([stays(other, 10), stays(other, 21), stays(reader, 10)], [true, false, false]);
    }

    #[test]
    fn the_longest_record_fits_and_one_that_is_unreadable_counts_as_damage() {
        for character in ["\"", "\u{1}", "\u{10ffff}"] {
            let damage =
                DamageReport { time: u64::MAX, offset: Some(u64::MAX), cause: character.repeat(1000) };
            let findings = Findings::default().with(
                Finding::Scrubbed { began: 0, damage: Some(damage) },
                Fingerprint([255; 32]),
                u64::MAX,
            );
            assert!(Findings::decode(&findings.encode().unwrap()) == findings);
        }
        assert!(Findings::decode(&[0; MAX_RECORD_LEN]).damage.is_some());
    }
}
