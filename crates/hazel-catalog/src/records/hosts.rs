//! The hosts of a volume, and their stored form.

use std::collections::BTreeMap;

use hazel_hosts::{Credentials, HostRule, Nqn};
use serde::de::Error;
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use zeroize::Zeroizing;

/// The rules of one volume, by host name.
pub type Hosts = BTreeMap<Nqn, HostRule>;

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "lowercase", deny_unknown_fields)]
enum Stored {
    Denied,
    Named,
    Authenticated { host: Zeroizing<String>, controller: Zeroizing<String> },
}

/// The rule for a host with these two secrets, in their text form.
pub fn authenticated(host: &str, controller: &str) -> Option<HostRule> {
    Credentials::new(host.parse().ok()?, controller.parse().ok()?).ok().map(HostRule::Authenticated)
}

pub(super) fn serialize<S: Serializer>(hosts: &Hosts, out: S) -> Result<S::Ok, S::Error> {
    let stored = |rule: &HostRule| match rule {
        HostRule::Denied => Stored::Denied,
        HostRule::Named => Stored::Named,
        HostRule::Authenticated(secrets) => {
            Stored::Authenticated { host: secrets.host().expose(), controller: secrets.controller().expose() }
        }
    };
    out.collect_map(hosts.iter().map(|(name, rule)| (name.as_str(), stored(rule))))
}

pub(super) fn deserialize<'a, D: Deserializer<'a>>(input: D) -> Result<Hosts, D::Error> {
    let host = |(name, stored): (String, Stored)| {
        let rule = match stored {
            Stored::Denied => HostRule::Denied,
            Stored::Named => HostRule::Named,
            Stored::Authenticated { host, controller } => authenticated(&host, &controller)?,
        };
        Some((name.parse().ok()?, rule))
    };
    let hosts: Option<_> = BTreeMap::deserialize(input)?.into_iter().map(host).collect();
    hosts.ok_or_else(|| D::Error::custom("not a host"))
}
