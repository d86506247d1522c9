//! Asks this machine's services, and lays what they say over the broker's view.

use std::collections::{BTreeMap, BTreeSet};

use futures_lite::future::zip;
use hazel_catalog::View;
use hazel_client::{CallError, machine_name};
use hazel_control::admin::{DiskStatus, GatewayStatus, RefusedRead, ServerStatus, VolumeStatus};
use hazel_control::{Fingerprint, Identity, Role};
use hazel_core::{DeviceId, Layout, SECTOR_SIZE, VolumeId};
use hazel_remote::{DiskPaths, Outage};
use hazel_service::Failure;

use super::{Disk, Refused, Service, State, Volume};
use crate::report;
use crate::services::{Server, find_gateway};
use crate::session::{Session, Target, key_here};

/// What the gateway and the server say, where there is one to ask.
pub(super) struct Answers {
    gateway: Option<Result<GatewayStatus, CallError>>,
    pub(super) gateway_key: Option<Fingerprint>,
    server: Option<Result<ServerStatus, CallError>>,
    server_key: Option<Fingerprint>,
    /// This machine's disks, by their anchors, which can be read while nothing runs.
    /// An anchor that cannot be read may leave its device unknown.
    places: BTreeMap<Option<DeviceId>, (DiskPaths, Result<hazel_store::Salvages, Failure>)>,
}

impl Answers {
    pub(super) async fn gather(target: &Target) -> Result<Self, Failure> {
        let (mut gateway, mut server, mut places) = (None, None, BTreeMap::new());
        let deployment = target.optional_deployment()?;
        if target.gateway.is_some() || deployment.is_some_and(|it| it.has(Role::Local)) {
            gateway = find_gateway(target, &target.operator(Role::Local)?)?;
        }
        if let Some(config) = deployment.map(|it| it.remote()).transpose()?.flatten() {
            let identity = target.operator(Role::Remote)?;
            server =
                (identity.role() != Role::Tenant).then(|| Server::here(&config, &identity)).transpose()?;
            if let Ok(own) = Identity::load(&config.identity, Role::Remote) {
                let known = |place: DiskPaths| {
                    (place.device(&own), (place.clone(), place.summary(&own).map(|it| it.salvages)))
                };
                places.extend(DiskPaths::all(&config)?.into_iter().map(known));
            }
        }
        let ask_gateway =
            async { Some(zip(gateway.as_ref()?.status(false), gateway.as_ref()?.attest()).await) };
        let (asked, server) = zip(ask_gateway, async { Some(server?.status().await) }).await;
        let (gateway, peer) = asked.unzip();
        let here = key_here(target, Role::Local)?.filter(|_| target.gateway.is_none());
        let gateway_key = peer.and_then(Result::ok).map(|peer| peer.key()).or(here);
        let server_key = key_here(target, Role::Remote)?.filter(|_| server.is_some());
        Ok(Self { gateway, gateway_key, server, server_key, places })
    }

    pub(super) fn services(
        &self,
        session: Result<&Session, String>,
        broker_problems: &[String],
    ) -> Vec<Service> {
        let mut broker = Service {
            name: "hazel-kbs",
            problem: session.clone().map_or_else(Some, |session| session.silence.clone()),
            attestation: session
                .ok()
                .and_then(|session| session.broker.peer())
                .map(|peer| peer.attestation()),
        };
        let broker_is_up = broker.problem.is_none();
        broker.problem =
            broker.problem.or_else(|| (!broker_problems.is_empty()).then(|| broker_problems.join("; ")));
        let service = |name, answer: Result<(&String, &Option<String>, &[String]), &CallError>| match answer {
            Err(cause) => Service { name, problem: Some(cause.to_string()), attestation: None },
            Ok((attestation, broker_problem, withheld)) => {
                // Its own trouble with a broker that answers others is its fault, and not the broker's.
                let problem = broker_problem.clone().filter(|_| broker_is_up).or(withheld.first().cloned());
                Service { name, problem, attestation: Some(attestation.clone()) }
            }
        };
        let gateway = self
            .gateway
            .as_ref()
            .map(|answer| answer.as_ref().map(|it| (&it.attestation, &it.broker_problem, &it.withheld[..])));
        let server = self
            .server
            .as_ref()
            .map(|answer| answer.as_ref().map(|it| (&it.attestation, &it.broker_problem, &[][..])));
        let others =
            [gateway.map(|it| service("hazel-local", it)), server.map(|it| service("hazel-remote", it))];
        others.into_iter().flatten().chain([broker]).collect()
    }

    pub(super) fn disks(&self, view: &View, sees_all: bool) -> Vec<Disk> {
        let mut served =
            self.server.iter().flatten().flat_map(|status| status.disks.clone()).collect::<Vec<_>>();
        let mut disks = Vec::new();
        for device in view.devices.iter() {
            let (id, is_here, promised) =
                (device.id.to_string(), Some(device.server) == self.server_key, view.provisioned(device.id));
            let mut disk = match served.extract_if(.., |disk| disk.id == id).next() {
                Some(status) => Disk::served(status),
                None if is_here => self.unserved(device.id),
                None if sees_all || promised > 0 || self.server_key.is_none() => {
                    Disk { state: State::Elsewhere, ..Disk::default() }
                }
                None => continue,
            };
            (disk.name, disk.id, disk.promised) = (device.name.as_str().into(), id, promised);
            disks.push(Disk { machine: machine_name(view, device.server), ..disk });
        }
        disks.extend(served.into_iter().map(Disk::served));
        disks
    }

    /// A disk of this machine that no server has told of.
    fn unserved(&self, id: DeviceId) -> Disk {
        let known = self.places.get(&Some(id));
        let place = known.map(|(place, _)| place);
        let unreadable = known.or(self.places.get(&None)).and_then(|(_, anchor)| anchor.as_ref().err());
        let (state, problem) = match (&self.server, unreadable, place.and_then(DiskPaths::outage)) {
            (Some(Ok(_)), ..) => {
                (State::Down, "its server has no path for it; remove it, or salvage it with --path".into())
            }
            (_, Some(failure), _) => (State::Down, failure.to_string()),
            (.., Some(Outage { cause, is_refused, time })) => (
                if is_refused { State::Refused } else { State::Down },
                format!("as of {}: {cause}", report::time(time)),
            ),
            _ => (State::Down, "nothing serves it".into()),
        };
        let path = place.map(|place| place.disk.display().to_string());
        Disk { state, problem: Some(problem), path, ..Disk::default() }
    }

    pub(super) fn volumes(&self, view: &View, unsaved: Option<&BTreeSet<VolumeId>>) -> Vec<Volume> {
        let served = self.gateway.iter().flatten().flat_map(|status| &status.volumes);
        let mut served: BTreeMap<_, _> = served.map(|status| (status.id.clone(), status.clone())).collect();
        let mut volumes = Vec::new();
        for listed in view.volumes.iter() {
            let mut volume = Volume {
                needs_backup: unsaved.map(|it| it.contains(&listed.id)),
                ..Volume::listed(listed, view)
            };
            let is_here = self.gateway_key.is_some_and(|key| listed.attachment_to(key).is_some());
            match served.remove(&volume.id) {
                Some(status) if is_here => volume.note(status),
                _ if is_here => volume.problem = Some("nothing serves it".into()),
                _ => {
                    volume.state =
                        if listed.attachments.is_empty() { State::Detached } else { State::Elsewhere }
                }
            }
            if volume.state != State::Online {
                let records = listed
                    .placement
                    .devices()
                    .iter()
                    .filter_map(|device| self.places.get(&Some(*device))?.1.as_ref().ok());
                volume.salvages = records.clone().map(|record| record.count).sum();
                volume.last_salvage =
                    records.filter(|it| it.count > 0).map(|it| it.last).max().map(report::time);
            }
            volumes.push(volume);
        }
        // Without the broker, the gateway is all that knows of them.
        for status in served.into_values().filter(|_| unsaved.is_none()) {
            let (name, id, tenant) = (status.name.clone(), status.id.clone(), status.tenant.clone());
            volumes.push_mut(Volume { name, id, tenant, ..Volume::default() }).note(status);
        }
        volumes
    }
}

impl Disk {
    fn served(DiskStatus { id, name, path, problem, is_refused, capacity, used, .. }: DiskStatus) -> Self {
        let state = State::of(problem.as_ref(), is_refused);
        Self {
            name,
            id,
            state,
            used: problem.is_none().then_some(used),
            problem,
            path: Some(path),
            capacity,
            ..Self::default()
        }
    }
}

impl Volume {
    fn listed(volume: &hazel_catalog::Volume, view: &View) -> Self {
        let disk = |id: &DeviceId| {
            view.device(*id).map_or_else(|| id.to_string(), |device| device.name.as_str().into())
        };
        Self {
            name: volume.name.as_str().into(),
            id: volume.id.to_string(),
            nqn: hazel_client::nqn(volume).to_string(),
            tenant: volume.tenant.as_str().into(),
            size: volume.size,
            protection: volume.settings.protection.to_string(),
            strict: volume.settings.strict,
            read_only: volume.settings.read_only,
            sector_size: if volume.settings.small_sectors { 512 } else { SECTOR_SIZE },
            limits: volume.limits,
            key_generations: volume.keys.generations.len(),
            disks: volume.placement.devices().iter().map(disk).collect(),
            attached_to: volume.attachments.iter().map(|it| machine_name(view, it.machine)).collect(),
            shared: volume.attachments.iter().any(|it| it.shared),
            ..Self::default()
        }
    }

    fn note(&mut self, status: VolumeStatus) {
        let refused =
            |RefusedRead { offset, cause, time }| Refused { offset, cause, time: report::time(time) };
        (self.refused_reads, self.last_refused) = (status.refused_reads, status.last_refused.map(refused));
        (self.hosts, self.problem) = (status.hosts, status.problem);
        if status.is_refused {
            self.state = State::Refused;
        } else if self.problem.is_none() {
            let is_inline = status.layout == Layout::Inline.to_string();
            (self.fast_reads, self.slow_reads) =
                is_inline.then_some((status.fast_reads, status.slow_reads)).unzip();
            (self.state, self.layout, self.allocated) =
                (State::Online, Some(status.layout), Some(status.allocated));
            (self.salvages, self.last_salvage) =
                (status.salvages, (status.salvages > 0).then(|| report::time(status.last_salvage)));
        }
    }
}
