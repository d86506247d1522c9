//! How much of the catalog each role sees.

use std::collections::BTreeSet;

use hazel_trust::Role;

use super::{Catalog, Member};
use crate::{Device, Hosts, View, Volume};

impl Catalog {
    /// As much of it as this member may see.
    pub fn view(&self, member: &Member) -> View {
        let (role, key) = (member.role(), member.key());
        let sees_all = matches!(role, Role::Admin | Role::Kbs);
        let served: BTreeSet<_> = self.devices.iter().filter(|it| it.server == key).map(|it| it.id).collect();
        let mut withheld = Vec::new();
        let is_seen = |volume: &&Volume| match role {
            Role::Admin | Role::Kbs => true,
            Role::Tenant => member.owns(volume),
            Role::Remote => volume.placement.devices().iter().any(|device| served.contains(device)),
            Role::Local => {
                volume.attachment_to(key).is_some()
                    && self
                        .check_tenants_policy(member, volume)
                        .map_err(|cause| withheld.push(cause.message))
                        .is_ok()
            }
        };
        let shown = |volume: &Volume| {
            let mut shown = match role {
                Role::Tenant | Role::Local => volume.clone(),
                _ => Volume { hosts: Hosts::new(), ..volume.clone() },
            };
            shown.keys.missing = self.missing(volume);
            shown
        };
        let volumes: Vec<_> = self.volumes.iter().filter(is_seen).map(shown).collect();

        let used: BTreeSet<_> = volumes.iter().flat_map(|volume| volume.placement.devices()).collect();
        let device = |device: &Device| match role {
            Role::Admin | Role::Kbs => Some(device.clone()),
            Role::Remote => (device.server == key).then(|| device.clone()),
            Role::Local if !used.contains(&device.id) => None,
            Role::Local | Role::Tenant => Some(Device { deleted: Vec::new(), ..device.clone() }),
        };
        let devices: Vec<_> = self.devices.iter().filter_map(device).collect();

        let servers: BTreeSet<_> = devices.iter().map(|device| device.server).chain([key]).collect();
        let machines = self.machines.iter();
        let machines = machines.filter(|it| {
            sees_all || servers.contains(&it.key) || role == Role::Tenant && it.role.is_service()
        });
        let owners: BTreeSet<_> = volumes.iter().map(|volume| &volume.tenant).collect();
        let tenants = self.tenants.iter().filter(|it| sees_all || it.key == key || owners.contains(&it.name));
        let (machines, tenants) = (machines.cloned().collect(), tenants.cloned().collect());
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
}
