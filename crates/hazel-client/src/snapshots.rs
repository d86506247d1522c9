//! Taking, listing, cloning and deleting snapshots, and rolling back to one.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use hazel_catalog::{Change, Name, Refusal, Volume};
use hazel_control::Fingerprint;
use hazel_control::admin::{MeasureSnapshotsResponse, TakeSnapshotsRequest};
use hazel_core::VolumeId;
use hazel_service::{Code, Failure, OrLog};
use serde::Serialize;

use crate::call::{WHILE_ALIVE, answer};
use crate::volumes::attach_automatically;
use crate::{AttestedGateway, Client, format_time};

/// A restart of a server, or a change of a volume's size or keys, abandons an attempt.
const ATTEMPTS: u32 = 3;

/// A snapshot to take.
#[derive(Clone, Debug)]
pub struct NewSnapshot {
    /// Of which volume.
    pub volume: VolumeId,
    /// What follows the `@`.
    pub name: Name,
}

/// Snapshots that were taken at one instant.
#[derive(Clone, Debug)]
pub struct Taken {
    /// In the order that they were asked for.
    pub snapshots: Vec<Volume>,
    /// How long writes were held.
    pub held: Duration,
}

/// A snapshot, as `hazelctl snapshot list --json` shows it.
#[derive(Debug, Serialize)]
pub struct ListedSnapshot {
    /// `VOLUME@NAME`.
    pub name: Name,
    /// Its ID.
    pub id: VolumeId,
    /// Its owner.
    pub tenant: Name,
    /// When it was taken. One without was never finished, and cannot be used.
    pub time: Option<String>,
    /// Its volume's at the time.
    pub size: u64,
    /// The data that deleting it would free.
    pub used: u64,
    /// Whether a schedule has taken it, and may delete it.
    pub scheduled: bool,
    /// The volumes that began as copies of it.
    pub clones: Vec<Name>,
}

impl Client {
    /// The finished snapshot with this name or ID.
    pub fn snapshot(&self, name: &Name) -> Result<Volume, Failure> {
        let found = self.any_snapshot(name)?;
        Ok(found.check_finished().map(|()| found)?)
    }

    /// The same, finished or not.
    pub fn any_snapshot(&self, name: &Name) -> Result<Volume, Failure> {
        match self.volume(name) {
            Ok(found) if found.snapshot.is_some() => Ok(found),
            Ok(_) => Err(Failure::usage(format!("{name:?} is a volume; a snapshot is named VOLUME@NAME"))),
            Err(failure) if failure.code() == Code::NotFound => {
                Err(Failure::usage(Refusal::not_found(format!("there is no snapshot {name:?}"))))
            }
            Err(failure) => Err(failure),
        }
    }

    /// Takes snapshots at one instant, or none. Each volume must be attached to this client's gateway, or to none.
    ///
    /// A repeat is refused, since the name [exists](Code::Exists).
    pub async fn create_snapshots(&mut self, wanted: &[NewSnapshot]) -> Result<Taken, Failure> {
        self.attest().await?.take(wanted, false).await
    }

    /// One volume's snapshots, or all, oldest first. `measured` is what a server has [just said](crate::Server::measure_snapshots).
    /// Other sizes are as of the last heartbeats.
    pub async fn list_snapshots(
        &self,
        of: Option<&Volume>,
        measured: &MeasureSnapshotsResponse,
    ) -> Result<Vec<ListedSnapshot>, Failure> {
        let heard: BTreeMap<_, _> =
            self.health().await?.snapshots.into_iter().map(|it| (it.id, it.bytes)).collect();
        let mut clones = BTreeMap::<_, Vec<_>>::new();
        for volume in self.view.volumes.iter() {
            volume.origin.inspect(|origin| clones.entry(*origin).or_default().push(volume));
        }
        let listed = |it: &Volume| {
            let is_measured =
                it.placement.current().all(|disk| measured.disk_ids.contains(&disk.to_string()));
            let used = if is_measured { measured.bytes.get(&it.id.to_string()) } else { heard.get(&it.id) };
            let clones = clones.get(&it.id).into_iter().flatten().filter(|clone| !it.is_snapshot_of(clone));
            Some(ListedSnapshot {
                name: it.name.clone(),
                id: it.id,
                tenant: it.tenant.clone(),
                time: it.taken_at().map(format_time),
                size: it.size,
                used: used.copied().unwrap_or(0),
                scheduled: it.snapshot?.is_scheduled,
                clones: clones.map(|clone| clone.name.clone()).collect(),
            })
        };
        Ok(self
            .view
            .volumes
            .iter()
            .filter(|it| of.is_none_or(|of| it.is_snapshot_of(of)))
            .filter_map(listed)
            .collect())
    }

    /// Makes a volume with this `id` that starts as the snapshot is. `gateway` is to serve it at once.
    pub async fn clone_snapshot(
        &mut self,
        snapshot: VolumeId,
        id: VolumeId,
        name: &Name,
        gateway: Option<Fingerprint>,
    ) -> Result<Volume, Failure> {
        let attachment = gateway.map(|gateway| attach_automatically(id, gateway));
        let creation = Change::CloneSnapshot { id, snapshot, name: name.clone() };
        self.apply(Vec::from_iter([creation].into_iter().chain(attachment))).await?;
        Ok(self.volume_by_id(id)?)
    }

    /// Puts a volume that no host uses back to one of its snapshots. It keeps its name, NQN, hosts and other snapshots, and
    /// gets this new `id`.
    pub async fn roll_back(&mut self, snapshot: VolumeId, id: VolumeId) -> Result<Volume, Failure> {
        let attested = self.attest().await?;
        if attested.client.view.volume(id).is_none() {
            let snapshot = attested.client.volume_by_id(snapshot)?;
            let volume = attested.client.volume_of(&snapshot)?;
            attested.client.check_unused(&volume).await?;
            // What the volume holds is about to go, so the disks must be known to have what takes its place.
            attested.with_snapshot(&snapshot, async |open| open.export(0, Some(0), None).await).await?;
            let change = Change::RollBack { id, snapshot: snapshot.id, replaces: volume.id };
            attested.client.apply_while_unused(&volume, change, id).await?;
        }
        Ok(self.volume_by_id(id)?)
    }

    /// The volume that a snapshot is of.
    pub fn volume_of(&self, snapshot: &Volume) -> Result<Volume, Refusal> {
        let gone = || Refusal::not_found(format!("the volume of {:?} is gone", snapshot.name));
        self.view.volume_of(snapshot).cloned().ok_or_else(gone)
    }

    /// The volumes and snapshots that need a key which `former`, as it was, has had.
    pub fn key_holders(&self, former: &Volume) -> Vec<Name> {
        let mut keys: BTreeSet<_> = former.key_names().collect();
        self.view
            .volume(former.id)
            .into_iter()
            .flat_map(Volume::key_names)
            .for_each(|kept| _ = keys.remove(&kept));
        let holders = self.view.volumes.iter().filter(|it| it.key_names().any(|key| keys.contains(&key)));
        holders.map(|it| it.name.clone()).collect()
    }
}

impl AttestedGateway<'_> {
    pub(crate) async fn take(
        &mut self,
        wanted: &[NewSnapshot],
        is_scheduled: bool,
    ) -> Result<Taken, Failure> {
        let mut attempts = 1;
        loop {
            let ids = Vec::from_iter(wanted.iter().map(|_| VolumeId::random()));
            let creation = |(new, &id): (&NewSnapshot, _)| Change::CreateSnapshot {
                id,
                volume: new.volume,
                name: new.name.clone(),
                is_scheduled,
            };
            self.client.apply(Vec::from_iter(wanted.iter().zip(&ids).map(creation))).await?;
            let outcome = self.take_listed(wanted, &ids).await;
            self.client.refresh().await?;
            let finished = ids
                .iter()
                .map(|&id| self.client.view.volume(id).filter(|it| it.taken_at().is_some()).cloned());
            // Only the answer may have been lost.
            let failure = match (finished.collect(), outcome) {
                (Some(snapshots), held) => return Ok(Taken { snapshots, held: held.unwrap_or_default() }),
                (None, Ok(_)) => Refusal::conflict("it was deleted meanwhile").into(),
                (None, Err(failure)) => failure,
            };
            let deletions = Vec::from_iter(ids.iter().map(|&volume| Change::DeleteVolume { volume }));
            self.client.apply(deletions).await.or_log("delete unfinished snapshots");
            if failure.code() != Code::Conflict || attempts == ATTEMPTS {
                return Err(failure.context("no snapshot was taken"));
            }
            attempts += 1;
        }
    }

    /// Has the gateway take snapshots that the catalog lists.
    async fn take_listed(&mut self, wanted: &[NewSnapshot], ids: &[VolumeId]) -> Result<Duration, Failure> {
        let mut attached = Vec::new();
        let taking = async {
            for new in wanted {
                let volume = self.client.volume_by_id(new.volume)?;
                if volume.attachment_to(self.key()).is_none() {
                    attached.push((self.attach_for_work(&volume).await?, volume.clone()));
                }
                self.open(&volume, false).await?;
            }
            let request =
                TakeSnapshotsRequest { snapshot_ids: ids.iter().map(VolumeId::to_string).collect() };
            let taken = answer(WHILE_ALIVE, self.gateway.client().take_snapshots(request)).await?;
            Ok(Duration::from_nanos(taken.held_nanoseconds))
        };
        let outcome: Result<_, Failure> = taking.await;
        for (attachment, volume) in attached {
            self.detach_after_work(&volume, &attachment, outcome.is_err()).await.or_log("detach a volume");
        }
        outcome
    }
}
