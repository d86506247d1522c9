//! Volumes for an orchestrator, which says how things are to be and repeats itself until they are.
//!
//! It knows a volume by the [ID that hosts see](Volume::public_id), which stays through rollbacks and imports. It must make
//! one call at a time for each volume.

mod creation;
mod publishing;

use futures_util::future::join_all;
use hazel_catalog::{Name, Refusal, Tenant, Volume};
use hazel_control::Fingerprint;
use hazel_core::{MAX_SECTORS, SECTOR_SIZE, VolumeId};
use hazel_service::{Failure, OrLog};

pub use self::creation::{Source, WantedVolume};
pub use self::publishing::Publication;
use crate::{Client, DetachOptions, Gateway, NewSnapshot, machine_name};

/// A tenant's client, with all the gateways that may serve its volumes.
pub struct Provisioner {
    client: Client,
    tenant: Tenant,
    gateways: Vec<Gateway>,
}

/// What is wrong with a volume.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Trouble {
    /// It has fewer current copies than it should.
    Degraded,
    /// Its gateway cannot serve it, for this cause.
    Unserved(String),
    /// A read or a scrub has found this.
    Damaged(String),
}

/// The gateways that have answered, in their order.
struct Reached {
    gateways: Vec<(Fingerprint, Gateway)>,
    /// Why one has not, if so.
    silence: Option<String>,
}

impl Reached {
    fn get(&self, key: Fingerprint) -> Option<&Gateway> {
        self.gateways.iter().find(|(own, _)| *own == key).map(|(_, gateway)| gateway)
    }

    /// The one that serves a volume.
    fn serving(&self, volume: &Volume) -> Option<&(Fingerprint, Gateway)> {
        self.gateways.iter().find(|(key, _)| volume.is_served_by(*key))
    }

    /// That one, or else the first.
    fn best_for(&self, volume: &Volume) -> Result<&(Fingerprint, Gateway), Refusal> {
        self.serving(volume).or(self.gateways.first()).ok_or_else(|| {
            Refusal::unavailable(format!(
                "no gateway answers: {}",
                self.silence.as_deref().unwrap_or("there is none")
            ))
        })
    }
}

impl Provisioner {
    /// The first of the `gateways` that answers serves a volume, and the next is its standby.
    pub fn new(client: Client, gateways: Vec<Gateway>) -> Result<Self, Failure> {
        let tenant =
            client.tenant().cloned().ok_or_else(|| Refusal::denied("the credential is not a tenant's"))?;
        Ok(Self { client, tenant, gateways })
    }

    /// In whose name it acts.
    pub fn tenant(&self) -> &Name {
        &self.tenant.name
    }

    /// The volumes that hosts can use.
    pub fn volumes(&self) -> impl Iterator<Item = &Volume> {
        self.client.view.volumes.iter().filter(|it| it.snapshot.is_none() && !it.importing)
    }

    /// The snapshots that are finished.
    pub fn snapshots(&self) -> impl Iterator<Item = &Volume> {
        self.client.view.volumes.iter().filter(|it| it.taken_at().is_some())
    }

    /// One of its [volumes](Self::volumes).
    pub fn volume(&self, id: VolumeId) -> Result<Volume, Refusal> {
        let found = self.volumes().find(|it| it.public_id() == id).cloned();
        found.ok_or_else(|| Refusal::not_found(format!("there is no volume {id}")))
    }

    fn snapshot(&self, id: VolumeId) -> Result<Volume, Refusal> {
        let found = self.snapshots().find(|it| it.id == id).cloned();
        found.ok_or_else(|| Refusal::not_found(format!("there is no snapshot {id}")))
    }

    /// The bytes that the quota leaves for new volumes. Those are thin, so without one it is the size of the largest.
    pub async fn room(&self) -> Result<u64, Failure> {
        let Some(quota) = self.tenant.quota else { return Ok(MAX_SECTORS * SECTOR_SIZE as u64) };
        let in_snapshots = self.client.health().await?.snapshots.iter().map(|it| it.bytes).sum();
        Ok(quota
            .saturating_sub(self.tenant.provisioned(&self.client.view.volumes))
            .saturating_sub(in_snapshots))
    }

    async fn reach(&self) -> Reached {
        let mut reached = Reached { gateways: Vec::new(), silence: None };
        for (gateway, answer) in
            self.gateways.iter().zip(join_all(self.gateways.iter().map(Gateway::attest)).await)
        {
            match answer {
                Ok(peer) => reached.gateways.push((peer.key(), gateway.clone())),
                Err(cause) => reached.silence = Some(cause.to_string()),
            }
        }
        reached
    }

    /// Makes a volume at least this large, and returns its size.
    pub async fn grow(&mut self, id: VolumeId, size: u64) -> Result<u64, Failure> {
        let volume = self.volume(id)?;
        if size > volume.size {
            self.client.resize_volume(volume.id, size).await?;
        }
        Ok(size.max(volume.size))
    }

    /// Takes a snapshot, unless the volume has one of this name. It refuses a name that another volume's has.
    pub async fn ensure_snapshot(&mut self, id: VolumeId, name: &Name) -> Result<Volume, Failure> {
        let (volume, ending) = (self.volume(id)?, format!("@{}", name.as_str()));
        match self.snapshots().find(|it| it.name.as_str().ends_with(&ending)) {
            Some(same) if same.is_snapshot_of(&volume) => return Ok(same.clone()),
            Some(other) => {
                return Err(
                    Refusal::exists(format!("snapshot {:?} has that name already", other.name)).into()
                );
            }
            None => {}
        }
        let reached = self.reach().await;
        let wanted = [NewSnapshot { volume: volume.id, name: name.clone() }];
        let taken = self.client.through(&reached.best_for(&volume)?.1).create_snapshots(&wanted).await?;
        Ok(taken.snapshots.into_iter().next().expect("one was asked for"))
    }

    /// Deletes a snapshot, if it is there.
    pub async fn delete_snapshot(&mut self, id: VolumeId) -> Result<(), Failure> {
        if self.snapshot(id).is_ok() { self.client.delete_volume(id).await } else { Ok(()) }
    }

    /// Detaches and deletes a volume, if it is there. It refuses one that is published or has snapshots.
    pub async fn delete(&mut self, id: VolumeId) -> Result<(), Failure> {
        let Ok(volume) = self.volume(id) else { return Ok(()) };
        publishing::check_no_other_host(&volume, None)?;
        self.delete_leftover_snapshots(&volume).await?;
        self.client.check_deletable(&volume, false)?;
        if !volume.attachments.is_empty() {
            let reached = self.reach().await;
            self.check_own_gateway(&volume, &reached)?;
            let mut attachments = volume.attachments.clone();
            attachments.sort_by_key(|it| !it.standby);
            for attachment in attachments {
                let gateway = reached.get(attachment.machine);
                let machine = Some(machine_name(&self.client.view, attachment.machine).parse()?);
                let options = DetachOptions { force: gateway.is_none(), machine };
                self.client.set_gateway(gateway.cloned());
                self.client.detach(volume.id, &options).await?;
            }
        }
        self.client.delete_volume(volume.id).await
    }

    /// Refuses a volume that somebody has attached to a gateway which is surely none of these.
    fn check_own_gateway(&self, volume: &Volume, reached: &Reached) -> Result<(), Refusal> {
        match volume.active_attachments().find(|it| reached.get(it.machine).is_none()) {
            Some(other) if reached.silence.is_none() => Err(Refusal::in_use(format!(
                "volume {:?} is attached to machine {:?}, which is none of the gateways that were given",
                volume.name,
                machine_name(&self.client.view, other.machine)
            ))),
            _ => Ok(()),
        }
    }

    /// All that is wrong with a volume now.
    pub async fn troubles(&self, id: VolumeId) -> Result<Vec<Trouble>, Failure> {
        let (volume, health) = (self.volume(id)?, self.client.health().await?);
        let damage = health.integrity.into_iter().find(|it| it.volume == volume.id).and_then(|it| it.damage);
        let mut problem = None;
        if volume.active_attachments().next().is_some() {
            let reached = self.reach().await;
            problem = match reached.serving(&volume) {
                Some((_, gateway)) => {
                    gateway.status_of(&volume, false).await.or_log("ask a gateway").flatten().map_or_else(
                        || Some("its gateway says nothing of it".into()),
                        |status| status.problem,
                    )
                }
                None => reached.silence.map(|cause| format!("its gateway does not answer: {cause}")),
            };
        }
        let troubles = [
            damage.map(|it| Trouble::Damaged(it.cause)),
            problem.map(Trouble::Unserved),
            volume.placement.is_degraded().then_some(Trouble::Degraded),
        ];
        Ok(troubles.into_iter().flatten().collect())
    }
}
