//! Which peers are accepted.

use std::collections::BTreeSet;

use hazel_attest::{Kind, Rule};
use serde::{Deserialize, Serialize};

use super::{Fingerprint, Peer, Role};
use crate::distrust::Distrust;

/// The evidence that is accepted of each service. One rule is enough, and a role with none needs only its certificate.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Policy {
    #[serde(skip_serializing_if = "Vec::is_empty")]
    kbs: Vec<Rule>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    local: Vec<Rule>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    remote: Vec<Rule>,
}

impl Policy {
    fn rules(&self, role: Role) -> &[Rule] {
        match role {
            Role::Kbs => &self.kbs,
            Role::Local => &self.local,
            Role::Remote => &self.remote,
            Role::Admin | Role::Tenant => &[],
        }
    }

    /// Accepts one more thing of a service.
    pub fn add(&mut self, role: Role, rule: Rule) {
        match role {
            Role::Kbs => self.kbs.push(rule),
            Role::Local => self.local.push(rule),
            Role::Remote => self.remote.push(rule),
            Role::Admin | Role::Tenant => {}
        }
    }

    /// Whether a certificate alone is enough for this role.
    pub fn accepts_unattested(&self, role: Role) -> bool {
        self.rules(role).is_empty() || self.rules(role).iter().any(|rule| rule.kind() == Kind::Certificate)
    }

    /// Checks a peer's claims.
    pub fn admit(&self, peer: &Peer) -> Result<(), Distrust> {
        match self.rules(peer.role()) {
            [] => Ok(()),
            rules => peer.claims().check(rules).map_err(|mismatch| Distrust::Policy(peer.role(), mismatch)),
        }
    }
}

/// What a deployment asks of its machines.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Trust {
    /// What they must run.
    pub policy: Policy,
    /// Those that no longer belong.
    pub revoked: BTreeSet<Fingerprint>,
}

impl Trust {
    /// Checks a peer.
    pub fn admit(&self, peer: &Peer) -> Result<(), Distrust> {
        if self.revoked.contains(&peer.key()) { Err(Distrust::Revoked) } else { self.policy.admit(peer) }
    }
}
