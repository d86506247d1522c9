//! Changes to machines, tenants, policies and devices.

use std::collections::BTreeSet;

use hazel_core::{DeviceId, VolumeId};
use hazel_service::{Address, Size};
use hazel_trust::{Fingerprint, Policy, Role};

use super::{Catalog, Member};
use crate::secret::Secret;
use crate::{Device, Limits, Machine, Name, Refusal, Table, Tenant, Volume};

const MAX_DEVICES: usize = 1 << 16;
/// How many of the volumes that are in the way a refusal names.
const MAX_NAMED: usize = 8;
/// As JSON. Policies are in every view, so no tenant may make them huge.
const MAX_POLICY_LEN: usize = 64 << 10;

impl Catalog {
    fn check_unused(&self, key: Fingerprint) -> Result<(), Refusal> {
        self.name_of(key)
            .map_or(Ok(()), |name| Err(Refusal::exists(format!("that key belongs to {name:?} already"))))
    }

    /// A tenant may keep as much as it had `before`, even if its quota has been lowered since. It then gets no further
    /// snapshot.
    pub(super) fn check_quota(
        &self,
        author: &Member,
        before: &Table<Volume>,
        adds_snapshot: bool,
    ) -> Result<(), Refusal> {
        let (name, tenant) = (&author.name, self.tenant(&author.name)?);
        let Some(quota) = tenant.quota else { return Ok(()) };
        let after = tenant.provisioned(&self.volumes);
        if after.saturating_add(author.snapshot_bytes) <= quota
            || after <= tenant.provisioned(before) && !adds_snapshot
        {
            return Ok(());
        }
        let snapshots = match author.snapshot_bytes {
            0 => String::new(),
            bytes => format!(" its snapshots hold {} more,", Size::new(bytes)),
        };
        Err(Refusal::no_space(format!(
            "the volumes of tenant {name:?} would have {} in all,{snapshots} and its quota is {}",
            Size::new(after),
            Size::new(quota)
        )))
    }

    pub(super) fn tenant_mut(&mut self, name: &Name) -> Result<&mut Tenant, Refusal> {
        self.tenants.get_mut(name).ok_or_else(|| Refusal::not_found(format!("there is no tenant {name:?}")))
    }

    pub(super) fn enrol(&mut self, new: &Machine) -> Result<(), Refusal> {
        if new.role == Role::Tenant || new.revoked {
            return Err(Refusal::invalid("only a service or an admin that is not revoked can be enrolled"));
        }
        let namesake = self.machines.keys_where(|it| it.name == new.name && !it.revoked).pop();
        if let Some(old) = namesake.and_then(|key| self.machines.get_mut(&key)) {
            if (old.key, old.role) != (new.key, new.role) {
                return Err(Refusal::exists(format!("there is a machine {:?} already", new.name)));
            }
            old.attestation_key = new.attestation_key;
            return Ok(());
        }
        self.check_unused(new.key)?;
        if new.role == Role::Remote {
            let earlier = self.machines.keys_where(|it| it.name == new.name);
            self.devices.update_where(|it| earlier.contains(&it.server), |it| it.server = new.key);
        }
        self.machines.insert(new.clone());
        Ok(())
    }

    /// Its attachments stay, so that their successors are takeovers.
    pub(super) fn revoke_machine(&mut self, author: &Member, name: &Name) -> Result<(), Refusal> {
        if *name == author.name {
            return Err(Refusal::denied("an admin cannot revoke itself; enrol another, and use that"));
        }
        let newest = self.machines.keys_where(|machine| machine.name == *name).pop();
        newest
            .and_then(|key| self.machines.get_mut(&key))
            .map(|machine| machine.revoked = true)
            .ok_or_else(|| Refusal::not_found(format!("there is no machine {name:?}")))
    }

    pub(super) fn advertise(&mut self, server: &Member, address: Option<&Address>) {
        self.machines.get_mut(&server.key()).into_iter().for_each(|it| it.address = address.cloned());
    }

    pub(super) fn create_tenant(
        &mut self,
        name: &Name,
        key: Fingerprint,
        limits: Limits,
    ) -> Result<(), Refusal> {
        match self.tenant(name) {
            Ok(tenant) if tenant.key == key && !tenant.revoked => return Ok(()),
            // One that is revoked and has nothing left, as after an `init` that failed, gives up its name.
            Ok(tenant)
                if tenant.revoked
                    && tenant.key != key
                    && tenant.archives.is_empty()
                    && self.volumes.iter().all(|it| it.tenant != *name) =>
            {
                self.recover_tenant(name, key)?;
                return self
                    .tenant_mut(name)
                    .map(|it| (it.policy, it.limits, it.quota) = (Policy::default(), limits, None));
            }
            Ok(_) => return Err(Refusal::exists(format!("there is a tenant {name:?} already"))),
            Err(_) => self.check_unused(key)?,
        }
        let policy = Policy::default();
        let (revoked, quota, archives) = Default::default();
        self.tenants.insert(Tenant { name: name.clone(), key, revoked, policy, limits, quota, archives });
        self.tenant_secrets.insert(name.clone(), Secret::random());
        Ok(())
    }

    pub(super) fn revoke_tenant(&mut self, name: &Name) -> Result<(), Refusal> {
        self.tenant_mut(name)?.revoked = true;
        self.remove_volumes(|volume| volume.tenant == *name && volume.importing);
        self.volumes.update_where(|volume| volume.tenant == *name, |volume| volume.attachments.clear());
        Ok(())
    }

    pub(super) fn recover_tenant(&mut self, name: &Name, key: Fingerprint) -> Result<(), Refusal> {
        if self.tenant(name)?.key != key {
            self.check_unused(key)?;
        }
        self.tenant_mut(name).map(|tenant| (tenant.key, tenant.revoked) = (key, false))
    }

    pub(super) fn set_policy(&mut self, author: &Member, policy: &Policy) -> Result<(), Refusal> {
        if !serde_json::to_vec(policy).is_ok_and(|text| text.len() <= MAX_POLICY_LEN) {
            return Err(Refusal::invalid("a policy takes at most 64 KiB"));
        }
        let old = if author.role() == Role::Admin {
            &mut self.policy
        } else {
            &mut self.tenant_mut(&author.name)?.policy
        };
        old.clone_from(policy);
        Ok(())
    }

    pub(super) fn add_device(
        &mut self,
        server: &Member,
        id: DeviceId,
        name: Option<&Name>,
    ) -> Result<(), Refusal> {
        if self.devices.get(&id).is_some() {
            return self.check_server(server, id);
        }
        let name = name.cloned().unwrap_or_else(|| self.free_device_name());
        if self.devices.iter().any(|device| device.name == name) {
            return Err(Refusal::exists(format!("there is a disk {name:?} already")));
        }
        if self.devices.len() >= MAX_DEVICES {
            return Err(Refusal::no_space(format!(
                "there are {MAX_DEVICES} disks already, which is the limit"
            )));
        }
        self.devices.insert(Device {
            id,
            name,
            server: server.key(),
            deleted: Vec::new(),
            vacated: Vec::new(),
            is_draining: false,
            alarm: None,
        });
        Ok(())
    }

    fn free_device_name(&self) -> Name {
        let taken: BTreeSet<_> = self.devices.iter().map(|device| &device.name).collect();
        let mut names = (0u32..).filter_map(|number| format!("disk{number}").parse().ok());
        names.find(|name| !taken.contains(name)).expect("there are fewer devices than numbers")
    }

    /// A device, if the author is an admin or its server.
    pub(super) fn device_for_operator(
        &mut self,
        author: &Member,
        id: DeviceId,
    ) -> Result<&mut Device, Refusal> {
        if author.role() != Role::Admin {
            self.check_server(author, id)?;
        }
        self.devices.get_mut(&id).ok_or_else(|| Refusal::not_found(format!("there is no device {id}")))
    }

    pub(super) fn remove_device(&mut self, author: &Member, id: DeviceId) -> Result<(), Refusal> {
        let Ok(device) = self.device(id) else { return Ok(()) };
        if author.role() != Role::Admin {
            self.check_server(author, id)?;
        }
        let held: Vec<_> =
            self.volumes_on(Some(id)).map(|volume| format!("{:?}", volume.full_name())).collect();
        if !held.is_empty() {
            let (name, count, named) =
                (&device.name, held.len(), held[..held.len().min(MAX_NAMED)].join(", "));
            let more = if count > MAX_NAMED { ", and more" } else { "" };
            return Err(Refusal::in_use(format!(
                "disk {name:?} still holds {count} volume(s): {named}{more}"
            )));
        }
        self.devices.remove(&id);
        self.end_recovery_if_done();
        Ok(())
    }

    pub(super) fn confirm_freed(&mut self, device: DeviceId, volumes: &[VolumeId]) {
        let freed: BTreeSet<_> = volumes.iter().collect();
        if let Some(Device { deleted, vacated, .. }) = self.devices.get_mut(&device) {
            deleted.retain(|id| !freed.contains(id));
            vacated.retain(|id| !freed.contains(id));
        }
    }
}
