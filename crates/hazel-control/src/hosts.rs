//! The hosts that the broker knows for each volume, and their form on the wire.

use std::collections::BTreeMap;
use std::fmt;

use hazel_core::VolumeId;
use hazel_nvmf::target::HostRule;
use hazel_nvmf::{Credentials, Nqn};
use zeroize::Zeroize;

use crate::wire::{self, Malformed, pb};

/// The rules of one volume, by host name.
pub type Hosts = BTreeMap<Nqn, HostRule>;

/// The rules of every volume.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct HostLists {
    /// Differs after each change, and after a restart of the broker. It has no order.
    pub revision: u64,
    /// A volume without rules may be missing.
    pub by_volume: BTreeMap<VolumeId, Hosts>,
}

/// No rule stands for a host that is to be forgotten.
pub(crate) fn message(volume: VolumeId, name: &Nqn, rule: Option<&HostRule>) -> pb::Host {
    let kind = match rule {
        None => pb::HostRule::Unlisted,
        Some(HostRule::Denied) => pb::HostRule::Denied,
        Some(HostRule::Named) => pb::HostRule::Named,
        Some(HostRule::Authenticated(_)) => pb::HostRule::Authenticated,
    };
    let secrets = rule.and_then(HostRule::credentials).map(|credentials| pb::HostSecrets {
        host: credentials.host().expose().as_str().into(),
        controller: credentials.controller().expose().as_str().into(),
    });
    pb::Host { volume_id: volume.to_bytes().into(), nqn: name.as_str().into(), rule: kind.into(), secrets }
}

pub(crate) fn host(message: &pb::Host) -> Result<(VolumeId, Nqn, Option<HostRule>), Malformed> {
    let credentials = |secrets: &pb::HostSecrets| {
        Credentials::new(secrets.host.parse().ok()?, secrets.controller.parse().ok()?).ok()
    };
    let rule = match (message.rule(), &message.secrets) {
        (pb::HostRule::Unlisted, None) => None,
        (pb::HostRule::Denied, None) => Some(HostRule::Denied),
        (pb::HostRule::Named, None) => Some(HostRule::Named),
        (pb::HostRule::Authenticated, Some(secrets)) => {
            Some(HostRule::Authenticated(credentials(secrets).ok_or(Malformed("host secret"))?))
        }
        _ => return Err(Malformed("host rule")),
    };
    Ok((wire::volume_id(&message.volume_id)?, message.nqn.parse().map_err(|_| Malformed("host name"))?, rule))
}

impl From<HostLists> for pb::HostLists {
    fn from(lists: HostLists) -> Self {
        let hosts = lists.by_volume.iter().flat_map(|(&volume, hosts)| {
            hosts.iter().map(move |(name, rule)| message(volume, name, Some(rule)))
        });
        Self { revision: lists.revision, hosts: hosts.collect() }
    }
}

pub(crate) fn lists(message: &pb::HostLists) -> Result<HostLists, Malformed> {
    let mut lists = HostLists { revision: message.revision, ..HostLists::default() };
    for entry in &message.hosts {
        let (volume, name, rule) = host(entry)?;
        lists.by_volume.entry(volume).or_default().insert(name, rule.ok_or(Malformed("host rule"))?);
    }
    Ok(lists)
}

impl Drop for pb::HostSecrets {
    fn drop(&mut self) {
        self.host.zeroize();
        self.controller.zeroize();
    }
}

impl fmt::Debug for pb::HostSecrets {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("HostSecrets").finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests {
    use hazel_nvmf::Secret;

    use super::*;

    fn authenticated() -> pb::Host {
        let rule = HostRule::Authenticated(Credentials::new(Secret::random(), Secret::random()).unwrap());
        message(VolumeId::random(), &"nqn.a".parse().unwrap(), Some(&rule))
    }

    #[test]
    fn secrets_do_not_print() {
        assert!(!format!("{:?}", authenticated()).contains("DHHC"));
    }

    #[test]
    fn a_damaged_rule_never_passes_for_a_laxer_one() {
        for rule in [0, 1, 2, 3, 5, -1] {
            assert_eq!(host(&pb::Host { rule, ..authenticated() }), Err(Malformed("host rule")));
        }
        for rule in [0, 4, 5] {
            assert_eq!(
                host(&pb::Host { rule, secrets: None, ..authenticated() }),
                Err(Malformed("host rule"))
            );
        }
        let secrets = Some(pb::HostSecrets::default());
        assert_eq!(host(&pb::Host { secrets, ..authenticated() }), Err(Malformed("host secret")));
    }
}
