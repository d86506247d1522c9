//! Who a caller is to the catalog, and which secrets it gets.

use std::collections::BTreeMap;

use hazel_core::{DeviceId, VolumeId, VolumeKeys};
use hazel_service::Causes;
use hazel_trust::{Fingerprint, Peer, PublicKey, Role, Subject, Trust};

use super::Catalog;
use crate::{Change, KeyState, Name, Refusal, Volume};

/// A caller that is enrolled, is not revoked, and passes the deployment's policy.
pub struct Member<'a> {
    /// What it is enrolled as.
    pub name: Name,
    /// For a tenant, what its snapshots hold alone. Only disks know that, so the broker fills it in.
    pub snapshot_bytes: u64,
    /// The free bytes of the disks whose servers have said, or zero for one that is down. The broker fills it in too.
    pub room: BTreeMap<DeviceId, u64>,
    pub(super) peer: &'a Peer,
}

impl Member<'_> {
    /// What its certificate says that it is.
    pub fn role(&self) -> Role {
        self.peer.role()
    }

    /// Who it is.
    pub fn key(&self) -> Fingerprint {
        self.peer.key()
    }

    /// Whether it is an admin, the volume's tenant, or a gateway that the volume is attached to.
    pub fn deals_with(&self, volume: &Volume) -> bool {
        self.role() == Role::Admin || self.owns(volume) || volume.attachment_to(self.key()).is_some()
    }

    /// Refuses it unless it has one of these roles.
    pub fn require(&self, roles: &[Role]) -> Result<(), Refusal> {
        if roles.contains(&self.role()) {
            Ok(())
        } else {
            Err(Refusal::denied(format!("the {} role may not do that", self.role())))
        }
    }

    pub(crate) fn owns(&self, volume: &Volume) -> bool {
        self.role() == Role::Tenant && volume.tenant == self.name
    }
}

impl Catalog {
    pub(crate) fn trust(&self) -> Trust {
        let revoked = self.machines.iter().filter(|machine| machine.revoked).map(|machine| machine.key);
        Trust { policy: self.policy.clone(), revoked: revoked.collect() }
    }

    /// The name of whoever has this key, revoked or not.
    pub fn name_of(&self, key: Fingerprint) -> Option<&Name> {
        let machine = self.machines.get(&key).map(|machine| &machine.name);
        machine.or_else(|| self.tenants.iter().find(|tenant| tenant.key == key).map(|tenant| &tenant.name))
    }

    /// A key's name, role and attestation key.
    fn standing(&self, key: Fingerprint) -> Result<(&Name, Role, Option<Fingerprint>), Refusal> {
        if let Some(tenant) = self.tenants.iter().find(|tenant| tenant.key == key) {
            let standing = (!tenant.revoked).then_some((&tenant.name, Role::Tenant, None));
            return standing.ok_or_else(|| Refusal::denied(format!("tenant {:?} is revoked", tenant.name)));
        }
        match self.machines.get(&key) {
            None => Err(Refusal::denied(format!("the key {key:.16} is not enrolled"))),
            Some(machine) if machine.revoked => {
                Err(Refusal::denied(format!("machine {:?} is revoked", machine.name)))
            }
            Some(machine) => Ok((&machine.name, machine.role, machine.attestation_key)),
        }
    }

    /// Checks that a peer belongs to the deployment.
    pub fn admit<'a>(&self, peer: &'a Peer) -> Result<Member<'a>, Refusal> {
        let (name, role, attestation_key) = self.standing(peer.key())?;
        if role != peer.role() {
            return Err(Refusal::denied(format!(
                "{name:?} is enrolled for the {role} role, not for {}",
                peer.role()
            )));
        }
        if peer
            .claims()
            .attestation_key()
            .is_some_and(|quoting| Some(Fingerprint(quoting)) != attestation_key)
        {
            return Err(Refusal::denied(format!("the TPM of machine {name:?} is not the enrolled one")));
        }
        if role == Role::Tenant {
            self.check_tenant_unsuspended(name)?;
        }
        // No connection is accepted from this role. It stands for a program that has opened the store itself.
        if role != Role::Kbs {
            self.policy
                .admit(peer)
                .map_err(|cause| Refusal::denied(format!("machine {name:?}: {}", Causes(&cause))))?;
        }
        Ok(Member { name: name.clone(), snapshot_bytes: 0, room: BTreeMap::new(), peer })
    }

    /// What the certificate of an enrolled key says.
    pub fn subject(&self, key: PublicKey) -> Result<Subject, Refusal> {
        let (_, role, attestation_key) = self.standing(key.fingerprint())?;
        Ok(Subject { key, role, attestation_key })
    }

    pub(super) fn check_tenants_policy(&self, gateway: &Member, volume: &Volume) -> Result<(), Refusal> {
        let admitted = self.tenant(&volume.tenant)?.policy.admit(gateway.peer);
        admitted.map_err(|cause| {
            Refusal::denied(format!("volume {} is withheld by its tenant: {}", volume.id, Causes(&cause)))
        })
    }

    /// A volume's keys, if this gateway may have them now.
    pub fn keys_for(&self, gateway: &Member, id: VolumeId) -> Result<(KeyState, VolumeKeys), Refusal> {
        gateway.require(&[Role::Local])?;
        let volume = self.volumes.get(&id).filter(|it| it.is_served_by(gateway.key()));
        let volume = volume.ok_or_else(|| {
            Refusal::not_found(format!("no volume {id} is attached to machine {:?}", gateway.name))
        })?;
        self.check_tenants_policy(gateway, volume)?;
        self.check_heard(volume)?;
        self.check_tenant_unsuspended(&volume.tenant)?;
        self.check_gateway_unsuspended(gateway.key())?;
        self.keys(volume).ok_or_else(|| Refusal::unavailable(format!("it has lost the current key of volume {:?}: run `hazelctl restore` with a backup, or go on without what that key sealed by `hazelctl volume rotate`", volume.name)))
    }

    /// Refuses anyone but the server that has this device.
    pub fn check_server(&self, server: &Member, device: DeviceId) -> Result<(), Refusal> {
        server.require(&[Role::Remote])?;
        let is_its_own = self.device(device)?.server == server.key();
        if is_its_own {
            Ok(())
        } else {
            Err(Refusal::denied(format!("device {device} belongs to another server")))
        }
    }

    /// Makes a change, if its author may. After a refusal, this copy must be thrown away.
    pub fn apply(&mut self, author: &Member, change: &Change) -> Result<(), Refusal> {
        if author.role() != Role::Tenant {
            return self.dispatch(author, change);
        }
        self.check_not_blind()?;
        let before = self.volumes.clone();
        self.dispatch(author, change)?;
        self.check_quota(author, &before, matches!(change, Change::CreateSnapshot { .. }))
    }

    fn dispatch(&mut self, author: &Member, change: &Change) -> Result<(), Refusal> {
        use Role::{Admin, Kbs, Local, Remote, Tenant};
        let by = |roles: &[Role]| author.require(roles);
        match change {
            Change::ReturnKey { key } => by(&[Local]).map(|()| self.return_key(key)),
            // Whoever has a broker's certificate can give gateways any view, and any lease.
            Change::Enrol { machine } if machine.role == Kbs => by(&[Kbs]).and_then(|()| self.enrol(machine)),
            Change::Enrol { machine } => by(&[Admin]).and_then(|()| self.enrol(machine)),
            Change::RevokeMachine { name } => by(&[Admin]).and_then(|()| self.revoke_machine(author, name)),
            Change::Advertise { address } => by(&[Remote]).map(|()| self.advertise(author, address.as_ref())),
            Change::CreateTenant { name, key, limits } => {
                by(&[Admin]).and_then(|()| self.create_tenant(name, *key, *limits))
            }
            Change::SetTenant { name, limits, quota } => by(&[Admin])
                .and_then(|()| self.tenant_mut(name))
                .map(|it| (it.limits, it.quota) = (*limits, *quota)),
            Change::RevokeTenant { name } => by(&[Admin]).and_then(|()| self.revoke_tenant(name)),
            Change::RecoverTenant { name, key } => by(&[Kbs]).and_then(|()| self.recover_tenant(name, *key)),
            Change::ConfirmAccess {} => by(&[Admin]).map(|()| self.awaited_restriction = None),
            Change::SetPolicy { policy } => {
                by(&[Admin, Tenant]).and_then(|()| self.set_policy(author, policy))
            }
            Change::AddDevice { id, name } => {
                by(&[Remote]).and_then(|()| self.add_device(author, *id, name.as_ref()))
            }
            Change::RemoveDevice { id } => {
                by(&[Admin, Remote]).and_then(|()| self.remove_device(author, *id))
            }
            Change::ConfirmFreed { device, volumes } => {
                self.check_server(author, *device).map(|()| self.confirm_freed(*device, volumes))
            }
            Change::CreateVolume { id, name, size, settings, disks, copies } => by(&[Tenant])
                .and_then(|()| self.create_volume(author, *id, name, *size, *settings, (disks, *copies))),
            Change::SetCopies { volume, copies, disks } => self.set_copies(author, *volume, *copies, disks),
            Change::DrainDevice { id, onto } => self.drain_device(author, *id, *onto),
            Change::ClearDevice { id } => {
                self.device_for_operator(author, *id).map(|it| (it.is_draining, it.alarm) = (false, None))
            }
            Change::AbandonCopies { device, cause } => self.abandon_copies(author, *device, cause),
            Change::SetCurrent { volume, epoch, writer, current } => {
                self.set_current(author, *volume, (*epoch, *writer), current)
            }
            Change::CloseCopies { volume, writer } => self.close_copies(author, *volume, *writer),
            Change::ConfirmCopy { snapshot, device } => {
                by(&[Local, Remote]).and_then(|()| self.confirm_copy(author, *snapshot, *device))
            }
            Change::ReplaceCopy { volume, device, bytes } => {
                self.served_volume(author, *volume)?;
                self.replace_copy(author, *volume, *device, (None, *bytes))
            }
            Change::RemoveCopy { volume, epoch, device } => {
                self.remove_copy(author, *volume, *epoch, *device)
            }
            Change::PromoteCopy { volume, device } => self.promote_copy(author, *volume, *device),
            Change::TakeOver { volume, from } => self.take_over(author, *volume, *from),
            Change::GrowVolume { volume, size } => self.grow_volume(author, *volume, *size),
            Change::Reserve { volume, size } => self.reserve(author, *volume, *size),
            Change::ReportReservation { device, volume, size, is_kept } => self
                .check_server(author, *device)
                .map(|()| self.report_reservation(*device, *volume, *size, *is_kept)),
            Change::RenameVolume { volume, name } => self.rename_volume(author, *volume, name),
            Change::SetSettings { volume, strict, read_only } => {
                self.set_settings(author, *volume, *strict, *read_only)
            }
            Change::SetLimits { volume, limits } => {
                by(&[Admin, Tenant]).and_then(|()| self.set_limits(author, *volume, *limits))
            }
            Change::DeleteVolume { volume } => {
                by(&[Admin, Tenant]).and_then(|()| self.delete_volume(author, *volume))
            }
            Change::CreateSnapshot { id, volume, name, is_scheduled } => {
                self.create_snapshot(author, *id, *volume, name, *is_scheduled)
            }
            Change::ConfirmSnapshot { id, time } => {
                by(&[Local]).and_then(|()| self.confirm_snapshot(author, *id, *time))
            }
            Change::CloneSnapshot { id, snapshot, name } => self.clone_snapshot(author, *id, *snapshot, name),
            Change::RollBack { id, snapshot, replaces } => self.roll_back(author, *id, *snapshot, *replaces),
            Change::SetSchedule { volume, schedule } => self.set_schedule(author, *volume, schedule.as_ref()),
            Change::ReportSnapshotFailure { volume, failure } => {
                self.report_snapshot_failure(author, *volume, failure.as_ref())
            }
            Change::ReportPush { volume, pushed, failure } => {
                self.report_push(author, *volume, *pushed, failure.as_ref())
            }
            Change::RecordArchive { archive, after } => {
                by(&[Tenant]).and_then(|()| self.record_archive(author, archive, after.as_ref()))
            }
            Change::BeginImport { volume, replaces, resumable } => {
                self.begin_import(author, *volume, *replaces, *resumable)
            }
            Change::FinishImport { volume, name, size, replaces, attachment } => {
                self.finish_import(author, *volume, name, *size, replaces.map(|id| (id, *attachment)))
            }
            Change::AbandonImport { volume } => {
                by(&[Local, Tenant]).and_then(|()| self.abandon_import(author, *volume))
            }
            Change::SetHost { volume, host, rule } => self.set_host(author, *volume, host, rule.as_ref()),
            Change::Attach { volume, attachment, takeover } => {
                self.attach(author, *volume, attachment, *takeover)
            }
            Change::Detach { volume, attachment } => self.detach(author, *volume, *attachment),
            Change::RotateKey { volume, revision } => self.rotate_key(author, *volume, *revision),
            Change::ConfirmKeys { volume, revision } => {
                by(&[Local]).and_then(|()| self.confirm_keys(author, *volume, *revision))
            }
            Change::RetireKeys { volume, revision, attachment } => {
                self.retire_keys(author, *volume, *revision, *attachment)
            }
        }
    }
}
