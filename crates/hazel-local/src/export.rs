//! How a volume appears to hosts, which of them get in, and what people are told about it.

use hazel_control::Volume;
use hazel_core::Protection;
use hazel_nvmf::target::{Access, HostRule, Others};
use hazel_nvmf::{Endpoint, Nqn, Transport, Uuid};
use hazel_service::Size;
use std::net::SocketAddr;

use crate::Config;

pub(crate) fn uuid(volume: &Volume) -> Uuid {
    Uuid::from_bytes(volume.public_id().to_bytes())
}

pub(crate) fn nqn(volume: &Volume) -> Nqn {
    Nqn::from_uuid(uuid(volume))
}

/// The settings count only for a tenant that is at home here, and the tenant's own rule for a host comes first.
pub(crate) fn access(config: &Config, volume: &Volume, is_at_home: bool) -> Access {
    if volume.importing {
        return Access::only([]);
    }
    let mut access =
        Access::only(config.allowed_hosts.iter().filter(|_| is_at_home).map(|host| host.nqn().clone()));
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
    let (name, size, protection) = (&volume.name, Size::new(volume.size), volume.traits.protection);
    format!("ready: volume {name:?}, {size}, protection {protection}. Connect to it, as root, with")
}

/// With these, Linux holds a volume's I/O for as long as it is away, and is back soon after it.
const RECONNECT_OPTIONS: &str = "--ctrl-loss-tmo=-1 --reconnect-delay=2";

/// A command to paste for each address, on this machine or else on the `reader`'s.
pub(crate) fn commands(volume: &Volume, endpoints: &[Endpoint], reader: Option<SocketAddr>) -> Vec<String> {
    let command = |&endpoint: &Endpoint| {
        let (transport, host, port) =
            (endpoint.transport, crate::reach::host(endpoint, reader), endpoint.address.port());
        format!("nvme connect -t {transport} -a {host} -s {port} {RECONNECT_OPTIONS} -n {}", nqn(volume))
    };
    endpoints.iter().map(command).collect()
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
        let is_local =
            endpoint.transport == Transport::Tcp && endpoint.address.ip().to_canonical().is_loopback();
        let who = match access.others {
            Others::Served | Others::OnLoopback if is_local => crate::users::in_words(config),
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
    (volume.traits.protection == Protection::None)
        .then_some(warning)
        .into_iter()
        .chain(endpoints.iter().map(note))
        .collect()
}
