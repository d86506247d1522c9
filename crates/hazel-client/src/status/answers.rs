//! Asks a gateway and a server, and lays what they say over the broker's view.

use std::collections::{BTreeMap, BTreeSet};

use futures_lite::future::zip;
use hazel_catalog::View;
use hazel_control::admin::{
    CopyProgress, CopyStatus, DiskStatus, GatewayStatus, RefusedRead, ServerStatus, VolumeStatus,
};
use hazel_control::{Fingerprint, Role};
use hazel_core::{DeviceId, Layout, SECTOR_SIZE, VolumeId};

use super::{Disk, DiskCopy, OfflineDisk, Pass, Refused, Service, Sources, State, Volume};
use crate::{CallError, Client, format_time, machine_name};

/// What the gateway and the server say, where there is one to ask.
pub(super) struct Answers {
    gateway: Option<Result<GatewayStatus, CallError>>,
    pub(super) gateway_key: Option<Fingerprint>,
    server: Option<Result<ServerStatus, CallError>>,
    server_key: Option<Fingerprint>,
    offline_disks: BTreeMap<Option<DeviceId>, OfflineDisk>,
    broker_silence: Option<String>,
}

impl Answers {
    pub(super) async fn gather(Sources { gateway, server, offline_disks, broker_silence }: Sources) -> Self {
        let ask_gateway =
            async { Some(zip(gateway.as_ref()?.status(false), gateway.as_ref()?.attest()).await) };
        let (asked, answer) = zip(ask_gateway, async { Some(server.as_ref()?.0.status().await) }).await;
        let (status, peer) = asked.unzip();
        let gateway_key =
            peer.and_then(Result::ok).map(|peer| peer.key()).or(gateway.and_then(|it| it.key_here));
        Self {
            gateway: status,
            gateway_key,
            server: answer,
            server_key: server.and_then(|(_, key)| key),
            offline_disks,
            broker_silence,
        }
    }

    pub(super) fn services(
        &self,
        session: Result<&Client, String>,
        broker_problems: &[String],
    ) -> Vec<Service> {
        let mut broker = Service {
            name: "hazel-kbs",
            role: Role::Kbs,
            problem: session.clone().map_or_else(Some, |_| self.broker_silence.clone()),
            attestation: session
                .ok()
                .and_then(|session| session.broker.peer())
                .map(|peer| peer.attestation()),
        };
        let broker_is_up = broker.problem.is_none();
        broker.problem =
            broker.problem.or_else(|| (!broker_problems.is_empty()).then(|| broker_problems.join("; ")));
        let service =
            |name, role, answer: Result<(&String, &Option<String>, &[String]), &CallError>| match answer {
                Err(cause) => Service { name, role, problem: Some(cause.to_string()), attestation: None },
                Ok((attestation, broker_problem, withheld)) => {
                    // Its own trouble with a broker that answers others is its fault, and not the broker's.
                    let problem =
                        broker_problem.clone().filter(|_| broker_is_up).or(withheld.first().cloned());
                    Service { name, role, problem, attestation: Some(attestation.clone()) }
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
        let others = [
            gateway.map(|it| service("hazel-local", Role::Local, it)),
            server.map(|it| service("hazel-remote", Role::Remote, it)),
        ];
        others.into_iter().flatten().chain([broker]).collect()
    }

    pub(super) fn disks(&self, view: &View, sees_all: bool) -> Vec<Disk> {
        let mut served =
            self.server.iter().flatten().flat_map(|status| status.disks.clone()).collect::<Vec<_>>();
        let mut disks = Vec::new();
        for device in view.devices.iter() {
            let (id, is_here, provisioned) =
                (device.id.to_string(), Some(device.server) == self.server_key, view.provisioned(device.id));
            let mut disk = match served.extract_if(.., |disk| disk.id == id).next() {
                Some(status) => Disk::served(status),
                None if is_here => self.unserved(device.id),
                None if sees_all || provisioned > 0 || self.server_key.is_none() => {
                    Disk { state: State::Elsewhere, ..Disk::default() }
                }
                None => continue,
            };
            (disk.name, disk.id, disk.provisioned) = (device.name.as_str().into(), id, provisioned);
            (disk.draining, disk.alarm) = (device.is_draining, device.alarm.clone());
            disks.push(Disk { machine: machine_name(view, device.server), ..disk });
        }
        disks.extend(served.into_iter().map(Disk::served));
        disks
    }

    /// A disk of this machine that no server has told of.
    fn unserved(&self, id: DeviceId) -> Disk {
        let known = self.offline_disks.get(&Some(id));

        let unreadable = known.or(self.offline_disks.get(&None)).and_then(|it| it.salvages.as_ref().err());
        let (state, problem) = match (&self.server, unreadable, known.and_then(|it| it.outage.clone())) {
            (Some(Ok(_)), ..) => {
                (State::Down, "its server has no path for it; remove it, or salvage it with --path".into())
            }
            (_, Some(failure), _) => (State::Down, failure.clone()),
            (.., Some((cause, is_refused))) => (State::of(Some(&cause), is_refused), cause),
            _ => (State::Down, "nothing serves it".into()),
        };
        let path = known.map(|it| it.path.clone());
        Disk { state, problem: Some(problem), path, ..Disk::default() }
    }

    pub(super) fn volumes(&self, view: &View, unsaved: Option<&BTreeSet<VolumeId>>) -> Vec<Volume> {
        let served = self.gateway.iter().flatten().flat_map(|status| &status.volumes);
        let mut served: BTreeMap<_, _> = served.map(|status| (status.id.clone(), status.clone())).collect();
        let (mut volumes, mut snapshots) = (Vec::new(), BTreeMap::<_, usize>::new());
        for snapshot in view.volumes.iter().filter_map(|it| it.snapshot).filter(|it| it.time.is_some()) {
            *snapshots.entry(snapshot.of).or_default() += 1;
        }
        for listed in view.volumes.iter() {
            let mut volume = Volume {
                snapshots: snapshots.get(&listed.public_id()).copied().unwrap_or(0),
                needs_backup: unsaved.map(|it| it.contains(&listed.id)),
                ..Volume::listed(listed, view)
            };
            let is_here = self.gateway_key.is_some_and(|key| listed.is_served_by(key));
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
                    .current()
                    .filter(|_| !listed.placement.is_mirrored())
                    .filter_map(|device| self.offline_disks.get(&Some(device))?.salvages.clone().ok());
                volume.salvages = records.clone().map(|(count, _)| count).sum();
                volume.last_salvage =
                    records.filter(|(count, _)| *count > 0).map(|(_, last)| last).max().map(format_time);
            }
            volumes.push(volume);
        }
        // Without the broker, the gateway is all that knows of them.
        for status in served.into_values().filter(|it| unsaved.is_none() && !it.is_snapshot) {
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
        let disk = |id| view.device(id).map_or_else(|| id.to_string(), |device| device.name.as_str().into());
        let copy = |copy: &hazel_catalog::DiskCopy| DiskCopy {
            disk: disk(copy.disk),
            stripe: copy.stripe,
            state: copy.state,
            leaving: copy.is_leaving,
            problem: None,
            mended: 0,
            resynced: 0,
            resync: None,
            check: None,
        };
        let standby = volume.attachments.iter().filter(|it| it.standby);
        Self {
            name: volume.name.as_str().into(),
            id: volume.id.to_string(),
            nqn: crate::nqn(volume).to_string(),
            tenant: volume.tenant.as_str().into(),
            size: volume.size,
            reserved: volume.reservation.as_ref().map(hazel_catalog::Reservation::is_kept),
            protection: volume.settings.protection.to_string(),
            strict: volume.settings.strict,
            read_only: volume.settings.read_only,
            sector_size: if volume.settings.small_sectors { 512 } else { SECTOR_SIZE },
            limits: volume.limits,
            key_generations: volume.keys.generations.len(),
            disks: volume.placement.devices().map(disk).collect(),
            wanted_copies: volume.placement.wanted,
            copies: volume.placement.copies.iter().map(copy).collect(),
            standby: standby.map(|it| machine_name(view, it.machine)).collect(),
            attached_to: volume.attachments.iter().map(|it| machine_name(view, it.machine)).collect(),
            shared: volume.attachments.iter().any(|it| it.shared),
            schedule: volume.schedule.as_ref().map(Into::into),
            ..Self::default()
        }
    }

    fn note(&mut self, status: VolumeStatus) {
        let refused =
            |RefusedRead { offset, cause, time }| Refused { offset, cause, time: format_time(time) };
        (self.refused_reads, self.last_refused) = (status.refused_reads, status.last_refused.map(refused));
        (self.hosts, self.problem) = (status.hosts, status.problem);
        for CopyStatus { disk, problem, mended, resynced, progress, .. } in status.copies {
            let Some(copy) = self.copies.iter_mut().find(|copy| copy.disk == disk) else { continue };
            let pass = |is_check| {
                let CopyProgress { done, total, seconds_left, .. } =
                    progress.filter(|it| it.is_check == is_check)?;
                Some(Pass { done, total, seconds_left })
            };
            (copy.problem, copy.mended, copy.resynced) = (problem, mended, resynced);
            (copy.resync, copy.check) = (pass(false), pass(true));
        }
        if status.is_refused {
            self.state = State::Refused;
        } else if self.problem.is_none() {
            let is_inline = status.layout == Layout::Inline.to_string();
            (self.fast_reads, self.slow_reads) =
                is_inline.then_some((status.fast_reads, status.slow_reads)).unzip();
            (self.state, self.layout, self.allocated) =
                (State::Online, Some(status.layout), Some(status.allocated));
            (self.salvages, self.last_salvage) =
                (status.salvages, (status.salvages > 0).then(|| format_time(status.last_salvage)));
        }
    }
}
