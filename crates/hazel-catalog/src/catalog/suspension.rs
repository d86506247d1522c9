//! What a catalog does when it may lack a revocation or a denial that no label can bring back.
//!
//! That is so after a restore, if the change was made while no server ran, or if a disk had to be salvaged and so may
//! have an old label. Until an admin confirms, only the first tenant and its own machine are served.

use hazel_hosts::HostRule;
use hazel_trust::{Fingerprint, Role};

use super::Catalog;
use crate::{Name, Refusal, Volume};

/// Stands for a restriction that there may or may not have been.
const UNKNOWN: u64 = u64::MAX;

/// Why a suspended catalog refuses a caller.
pub const SUSPENDED: &str = "the catalog was restored, and may lack a revocation or a denial, so other tenants, \
    other gateways and all listed hosts have to wait; if the disks' labels do not bring it once the servers run, repeat \
    it and run `hazelctl tenant confirm`";

fn takes_hosts_away(old: &Volume, new: &Volume) -> bool {
    let is_lost =
        |(host, rule): (_, &HostRule)| *rule != HostRule::Denied && new.hosts.get(host) != Some(rule);
    let is_shut_out =
        |(host, rule): (_, &HostRule)| *rule == HostRule::Denied && old.hosts.get(host) != Some(rule);
    old.hosts.iter().any(is_lost) || new.hosts.iter().any(is_shut_out)
}

impl Catalog {
    /// Whether it may lack a revocation or a denial.
    pub fn is_suspended(&self) -> bool {
        self.awaited_restriction.is_some()
    }

    /// Dates this edition if it takes away anyone's access, or ends a suspension.
    pub(super) fn note_restriction(&mut self, old: &Self) {
        let [changed, _] = self.volumes.differences(&old.volumes);
        // Tenants are only ever added at the end.
        let is_restricted =
            self.trust() != old.trust()
                || self.tenants.iter().zip(old.tenants.iter()).any(|(new, old)| {
                    (new.key, new.revoked, &new.policy) != (old.key, old.revoked, &old.policy)
                })
                || changed
                    .iter()
                    .any(|old| self.volumes.get(&old.id).is_some_and(|new| takes_hosts_away(old, new)));
        if !self.is_suspended() && (is_restricted || old.is_suspended()) {
            // A confirmation makes up for what was awaited, whatever the clock says.
            self.last_restriction =
                self.serial.max(old.awaited_restriction.filter(|&it| it != UNKNOWN).unwrap_or(0));
        }
    }

    /// Takes note that some copy of it had a restriction with this serial.
    pub fn await_restriction(&mut self, serial: u64) {
        if serial > self.last_restriction {
            self.awaited_restriction = self.awaited_restriction.max(Some(serial));
        }
    }

    /// Takes note that a label which it is about to learn from has no anchor to vouch for it.
    pub fn doubt_label(&mut self) {
        self.awaited_restriction = Some(UNKNOWN);
    }

    /// Takes note that it has merged all restrictions up to this serial.
    pub(super) fn learn_restrictions(&mut self, serial: u64) {
        self.last_restriction = self.last_restriction.max(serial);
        self.awaited_restriction.take_if(|awaited| *awaited <= serial);
    }

    /// A mere doubt needs no confirmation if the labels have brought nobody to suspend.
    pub(super) fn dismiss_idle_doubt(&mut self) {
        let machines = |role| self.machines.iter().filter(|it| it.role == role && !it.revoked).count();
        let has_others = self.tenants.iter().skip(1).any(|tenant| !tenant.revoked)
            || machines(Role::Local) > 1
            || machines(Role::Admin) > 1
            || self.volumes.iter().flat_map(|it| it.hosts.values()).any(|rule| *rule != HostRule::Denied);
        self.awaited_restriction.take_if(|awaited| *awaited == UNKNOWN && !has_others);
    }

    fn check_first<T: PartialEq>(&self, own: T, first: Option<T>) -> Result<(), Refusal> {
        if self.is_suspended() && Some(own) != first { Err(Refusal::unavailable(SUSPENDED)) } else { Ok(()) }
    }

    pub(super) fn check_tenant_unsuspended(&self, name: &Name) -> Result<(), Refusal> {
        self.check_first(name, self.tenants.first().map(|tenant| &tenant.name))
    }

    pub(super) fn check_gateway_unsuspended(&self, key: Fingerprint) -> Result<(), Refusal> {
        self.check_first(key, self.machines.iter().find(|it| it.role == Role::Local).map(|it| it.key))
    }
}
