//! How a volume appears to hosts, and what people are told about it.

use std::fmt::Write;
use std::net::{IpAddr, SocketAddr};

use hazel_control::Volume;
use hazel_core::Protection;
use hazel_nvmf::{Endpoint, Nqn, Transport, Uuid};
use hazel_service::Size;

use crate::Config;
use crate::ports::transport_of;

pub(crate) fn uuid(volume: &Volume) -> Uuid {
    Uuid::from_bytes(volume.id.to_bytes())
}

pub(crate) fn nqn(volume: &Volume) -> Nqn {
    Nqn::from_uuid(uuid(volume))
}

/// The `ready` line, a command to paste for each volume and address, and who else can use them. `addresses`
/// are those that the configured listeners got, in order.
pub(crate) fn ready_message(
    config: &Config,
    volumes: &[Volume],
    addresses: &[SocketAddr],
    has_hosts: bool,
) -> String {
    let transports = config.listen.iter().map(transport_of);
    let endpoints: Vec<_> =
        transports.zip(addresses).map(|(transport, &address)| Endpoint { transport, address }).collect();
    let mut message = String::new();
    let mut line =
        |text: std::fmt::Arguments<'_>| writeln!(message, "{text}").expect("a String takes any text");
    for volume in volumes {
        let (name, size, protection) = (&volume.name, Size::new(volume.size), volume.protection);
        line(format_args!(
            "ready: volume {name:?}, {size}, protection {protection}. Connect to it, as root, with"
        ));
        for Endpoint { transport, address } in endpoints.iter().map(|endpoint| endpoint.dialable()) {
            let (host, port, nqn) = (address.ip(), address.port(), nqn(volume));
            line(format_args!("nvme connect -t {transport} -a {host} -s {port} -n {nqn}"));
        }
        if protection == Protection::None {
            line(format_args!("warning: volume {name:?} is stored as plaintext, and nothing checks it"));
        }
    }
    for endpoint in endpoints {
        let who = match (
            endpoint.transport == Transport::Tcp && endpoint.address.ip().to_canonical().is_loopback(),
            config.allow_any_host,
            has_hosts,
        ) {
            (true, ..) => "any local user can read and write the volume",
            (_, true, _) => "any host can read and write the volume, and the link carries plaintext",
            (.., false) => {
                "no host is allowed yet: use `hazelctl host allow`, --allow-host or --allow-any-host"
            }
            _ => "only the allowed hosts are served, and the link carries plaintext",
        };
        line(format_args!("note: on {endpoint}, {who}"));
    }
    message.trim_end().into()
}

/// A wildcard cannot be dialled, but it includes loopback.
pub(crate) fn reachable(ip: IpAddr) -> IpAddr {
    Endpoint::from(SocketAddr::new(ip, 0)).dialable().address.ip()
}
