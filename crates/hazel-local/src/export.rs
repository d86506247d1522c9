//! How a volume appears to hosts, which of them get in, and what people are told about it.

use hazel_catalog::Volume;
use hazel_core::Protection;
use hazel_nvmf::target::{Access, HostRule, Others};
use hazel_nvmf::{Endpoint, Nqn, Transport, Uuid};
use hazel_service::Size;

use crate::Config;

pub(crate) fn uuid(volume: &Volume) -> Uuid {
    Uuid::from_bytes(volume.public_id().to_bytes())
}

pub(crate) fn nqn(volume: &Volume) -> Nqn {
    Nqn::from_uuid(uuid(volume))
}

/// The settings count only for a tenant that is at home here, and the tenant's own rule for a host comes first.
pub(crate) fn access(config: &Config, volume: &Volume, is_at_home: bool, is_suspended: bool) -> Access {
    if volume.is_private() {
        return Access::only([]);
    }
    let mut access =
        Access::only(config.allowed_hosts.iter().filter(|_| is_at_home).map(|host| host.nqn().clone()));
    (access.allows_plaintext, access.is_suspended) = (config.allows_plaintext(is_at_home), is_suspended);
    access.others = match (is_at_home, config.allow_any_host, config.open_on_loopback) {
        (true, true, _) => Others::Served,
        (true, _, true) => Others::OnLoopback,
        _ => Others::Refused,
    };
    access
        .hosts
        .extend(volume.hosts.clone().into_iter().filter(|(_, rule)| is_at_home || *rule != HostRule::Named));
    access
}

pub(crate) fn headline(volume: &Volume) -> String {
    let (name, size, protection) = (&volume.name, Size::new(volume.size), volume.settings.protection);
    format!("ready: volume {name:?}, {size}, protection {protection}. Connect to it, as root, with")
}

/// Who else can use the volume.
pub(crate) fn notes(
    config: &Config,
    volume: &Volume,
    access: &Access,
    endpoints: &[Endpoint],
) -> Vec<String> {
    let has_hosts = access.hosts.values().any(|rule| *rule != HostRule::Denied);
    let note = |endpoint: &Endpoint| {
        let who = match access.others {
            Others::Served | Others::OnLoopback if endpoint.is_loopback() => crate::users::in_words(config),
            _ if has_hosts && endpoint.is_loopback() => "only the allowed hosts are served",
            _ if !access.allows_plaintext && endpoint.transport == Transport::Rdma => {
                "nobody is served without --allow-plaintext, since RDMA has no TLS"
            }
            _ if !access.allows_plaintext && !endpoint.is_loopback() => {
                "a host needs TLS, and `hazelctl attach VOLUME --host NQN` gives it its key; for one that \
     cannot, see --allow-plaintext"
            }
            Others::Served => "any host can read and write the volume, and the link carries plaintext",
            _ if has_hosts => "only the allowed hosts are served, and the link carries plaintext",
            Others::OnLoopback => {
                "no host is allowed yet: use `hazelctl host allow`, --allow-host or --allow-any-host"
            }
            Others::Refused => "no host is allowed yet: use `hazelctl host allow`",
        };
        format!("note: on {endpoint}, {who}")
    };
    let warning = format!("warning: volume {:?} is stored as plaintext, and nothing checks it", volume.name);
    (volume.settings.protection == Protection::None)
        .then_some(warning)
        .into_iter()
        .chain(endpoints.iter().map(note))
        .collect()
}
