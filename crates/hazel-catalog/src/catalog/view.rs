//! How much of the catalog each role sees.

use std::cell::LazyCell;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use hazel_core::VolumeId;
use hazel_trust::Role;

use super::{Catalog, Member};
use crate::{Device, Hosts, Machine, Name, Position, Table, Tenant, View, Volume};

/// What every disk's label has of the catalog, whichever volumes the disk holds. It compares cheaply.
#[derive(Clone, PartialEq, Eq)]
pub struct CommonRecords(Table<Machine>, Table<Tenant>, Table<Device>, u64);

impl Catalog {
    /// As much of it as this member may see.
    pub fn view(&self, member: &Member) -> View {
        self.view_after(member, &View::default())
    }

    /// The same. It shares memory with an `earlier` view, which makes it cheap to build and to compare with that.
    pub fn view_after(&self, member: &Member, earlier: &View) -> View {
        self.view_of(member, self.volumes.rows(), matches!(member.role(), Role::Local), earlier)
    }

    /// The same, with only the volumes that have this name, ID or `TENANT/VOLUME`, and only their disks.
    pub fn view_of_volume(&self, member: &Member, name: &Name) -> View {
        let (id, name) = (name.as_str().parse::<VolumeId>().ok(), name.as_str());
        let is_meant = |volume: &Volume| {
            let after_tenant =
                name.strip_prefix(volume.tenant.as_str()).and_then(|rest| rest.strip_prefix('/'));
            [Some(name), after_tenant].contains(&Some(volume.name.as_str()))
                || [Some(volume.id), Some(volume.public_id())].contains(&id)
        };
        self.view_of(member, self.volumes.rows().filter(|(_, it)| is_meant(it)), true, &View::default())
    }

    /// A server has to hear of a change to these, although its view may stay the same.
    pub fn common_records(&self) -> CommonRecords {
        CommonRecords(
            self.machines.clone(),
            self.tenants.clone(),
            self.devices.clone(),
            self.last_restriction,
        )
    }

    fn view_of<'a>(
        &self,
        member: &Member,
        volumes: impl Iterator<Item = (Position, &'a Arc<Volume>)>,
        has_only_used_devices: bool,
        earlier: &View,
    ) -> View {
        let (role, key) = (member.role(), member.key());
        let sees_all = matches!(role, Role::Admin | Role::Kbs);
        let served = self.devices.iter().take_while(|_| role == Role::Remote).filter(|it| it.server == key);
        let (served, mut withheld): (BTreeSet<_>, _) = (served.map(|it| it.id).collect(), Vec::new());
        let attached = LazyCell::new(|| {
            let attached = self.volumes.iter().filter(|volume| volume.attachment_to(key).is_some());
            attached.map(Volume::public_id).collect::<BTreeSet<_>>()
        });
        let is_seen = |(_, volume): &(Position, &Arc<Volume>)| match role {
            Role::Admin | Role::Kbs => true,
            Role::Tenant => member.owns(volume),
            Role::Remote => volume.placement.devices().any(|device| served.contains(&device)),
            Role::Local if volume.attachment_to(key).is_none() => {
                volume.snapshot.is_some_and(|it| attached.contains(&it.of))
                    && self.check_tenants_policy(member, volume).is_ok()
            }
            Role::Local => self
                .check_tenants_policy(member, volume)
                .map_err(|cause| withheld.push(cause.message))
                .is_ok(),
        };
        let shown = |(position, volume)| (position, self.volume_as_seen_by(member, volume));
        let volumes = earlier.volumes.with_rows(volumes.filter(is_seen).map(shown));

        let devices: BTreeMap<_, _> = match has_only_used_devices {
            true => volumes
                .iter()
                .flat_map(|it| it.placement.devices())
                .filter_map(|id| self.devices.row(&id))
                .collect(),
            false => self.devices.rows().collect(),
        };
        let shown = |(position, device): (Position, &Arc<Device>)| match role {
            Role::Remote if device.server != key => None,
            Role::Local | Role::Tenant if !device.deleted.is_empty() || !device.vacated.is_empty() => {
                let (deleted, vacated) = Default::default();
                Some((position, Device { deleted, vacated, ..Device::clone(device) }.into()))
            }
            _ => Some((position, device.clone())),
        };
        let devices = earlier.devices.with_rows(devices.into_iter().filter_map(shown));

        let servers: BTreeSet<_> = devices.iter().map(|device| device.server).chain([key]).collect();
        let machines = self.machines.iter();
        let machines = machines.filter(|it| {
            sees_all || servers.contains(&it.key) || role == Role::Tenant && it.role.is_service()
        });
        let owners: BTreeSet<_> = volumes.iter().map(|volume| &volume.tenant).collect();
        let tenants = self.tenants.iter().filter(|it| sees_all || it.key == key || owners.contains(&it.name));
        let shown = |tenant: &Tenant| match role {
            Role::Local | Role::Remote => Tenant { archives: Vec::new(), ..tenant.clone() },
            _ => tenant.clone(),
        };
        let (machines, tenants) = (machines.cloned().collect(), tenants.map(shown).collect());
        View {
            trust: self.trust(),
            tenants,
            machines,
            devices,
            volumes,
            withheld,
            serial: self.serial,
            is_recovering: self.is_recovering(),
            is_suspended: self.is_suspended(),
            ..View::default()
        }
    }

    fn volume_as_seen_by(&self, member: &Member, volume: &Arc<Volume>) -> Arc<Volume> {
        let (mut shown, missing) = (volume.clone(), self.missing(volume));
        if !volume.hosts.is_empty() && !member.owns(volume) && volume.attachment_to(member.key()).is_none() {
            Arc::make_mut(&mut shown).hosts = Hosts::new();
        }
        if !missing.is_empty() {
            Arc::make_mut(&mut shown).keys.missing = missing;
        }
        shown
    }
}
