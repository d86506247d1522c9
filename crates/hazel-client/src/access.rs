//! Who may do what: tenants, machines, hosts and policies.

use hazel_catalog::{Change, Limits, Name, Volume};
use hazel_control::{Peer, Policy};
use hazel_core::{DeviceId, VolumeId};
use hazel_hosts::{HostRule, Nqn};
use hazel_service::{Causes, Failure, OrLog};

use crate::Client;

impl Client {
    /// Sets the limits that a tenant's new volumes get, and the most that its volumes' sizes may add up to.
    pub async fn set_tenant(
        &mut self,
        name: &Name,
        limits: Limits,
        quota: Option<u64>,
    ) -> Result<(), Failure> {
        self.apply([Change::SetTenant { name: name.clone(), limits, quota }]).await
    }

    /// Shuts a tenant out and detaches its volumes, whose data stays.
    pub async fn revoke_tenant(&mut self, name: &Name) -> Result<(), Failure> {
        self.apply_now(Change::RevokeTenant { name: name.clone() }).await
    }

    /// After a restore, says that each tenant, machine and host that the catalog lets in may come.
    pub async fn confirm_access(&mut self) -> Result<(), Failure> {
        self.apply_now(Change::ConfirmAccess {}).await
    }

    /// Shuts a service or an admin out for good.
    pub async fn revoke_machine(&mut self, name: &Name) -> Result<(), Failure> {
        self.apply_to_machines(Change::RevokeMachine { name: name.clone() }).await
    }

    /// Replaces the deployment's policy, or a tenant's own.
    pub async fn set_policy(&mut self, policy: Policy) -> Result<(), Failure> {
        self.apply_to_machines(Change::SetPolicy { policy }).await
    }

    /// Refuses a policy that would shut out the broker, or one of these `services`. Services that refuse their broker
    /// would never hear of a correction.
    pub fn check_policy(&self, policy: &Policy, services: &[Peer]) -> Result<(), Failure> {
        self.broker.peer().iter().chain(services).try_for_each(|peer| {
            policy.admit(peer).map_err(|cause| {
                Failure::new(format!(
                    "that would shut out the {:#}: {}; give --force if you mean it",
                    peer.role(),
                    Causes(&cause)
                ))
            })
        })
    }

    /// Takes a disk that holds no volume out of the catalog. This is for admins, and for its server.
    pub async fn remove_disk(&mut self, id: DeviceId) -> Result<(), Failure> {
        self.apply([Change::RemoveDevice { id }]).await
    }

    /// The gateway may fail to apply such a change just because that shuts it out.
    async fn apply_to_machines(&mut self, change: Change) -> Result<(), Failure> {
        self.apply([change]).await?;
        self.enforce().await.or_log("have the gateway apply a change");
        Ok(())
    }

    /// Gives a host a rule on each of these volumes, or takes it off their lists. [`enforce`](Self::enforce) waits until
    /// the gateway has cut off whoever that shuts out.
    pub async fn set_host(
        &mut self,
        volumes: &[VolumeId],
        host: &Nqn,
        rule: Option<&HostRule>,
    ) -> Result<(), Failure> {
        let change = |&volume| Change::SetHost { volume, host: host.clone(), rule: rule.cloned() };
        self.apply(volumes.iter().map(change).collect::<Vec<_>>()).await
    }

    /// The volumes on which a host must be denied, so that it can reach none of this tenant's data.
    pub fn volumes_to_deny(&self) -> impl Iterator<Item = &Volume> {
        // A snapshot gets its volume's denials when it is attached.
        self.view
            .volumes
            .iter()
            .filter(|it| it.snapshot.is_none() || !it.is_private() || !it.hosts.is_empty())
    }
}
