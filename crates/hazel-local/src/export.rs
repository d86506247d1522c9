//! How a volume appears to hosts, and what people are told about it.

use std::fmt::Write;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use hazel_control::Volume;
use hazel_core::Protection;
use hazel_nvmf::{Nqn, Uuid};
use hazel_service::Size;

use crate::Config;

pub(crate) fn uuid(volume: &Volume) -> Uuid {
    Uuid::from_bytes(volume.id.to_bytes())
}

pub(crate) fn nqn(volume: &Volume) -> Nqn {
    Nqn::from_uuid(uuid(volume))
}

/// The `ready` line, a command to paste for each volume and address, and who else can use them.
pub(crate) fn ready_message(config: &Config, volumes: &[Volume], addresses: &[SocketAddr]) -> String {
    let mut message = String::new();
    let mut line =
        |text: std::fmt::Arguments<'_>| writeln!(message, "{text}").expect("a String takes any text");
    for volume in volumes {
        let (name, size, protection) = (&volume.name, Size::new(volume.size), volume.protection);
        line(format_args!(
            "ready: volume {name:?}, {size}, protection {protection}. Connect to it, as root, with"
        ));
        for address in addresses {
            let (host, port, nqn) = (reachable(address.ip()), address.port(), nqn(volume));
            line(format_args!("nvme connect -t tcp -a {host} -s {port} -n {nqn}"));
        }
        if protection == Protection::None {
            line(format_args!("warning: volume {name:?} is stored as plaintext, and nothing checks it"));
        }
    }
    for address in addresses {
        let who = match (
            address.ip().to_canonical().is_loopback(),
            config.allow_any_host,
            config.allowed_hosts.len(),
        ) {
            (true, ..) => "any local user can read and write the volume",
            (_, true, _) => "any host can read and write the volume, and the link carries plaintext",
            (.., 0) => {
                "no host is allowed yet: use --allow-host or --allow-any-host, or set allowed_hosts in local.toml"
            }
            _ => "only the allowed hosts are served, and the link carries plaintext",
        };
        line(format_args!("note: on {address}, {who}"));
    }
    message.trim_end().into()
}

/// A wildcard cannot be dialled, but it includes loopback.
pub(crate) fn reachable(ip: IpAddr) -> IpAddr {
    match ip {
        IpAddr::V4(Ipv4Addr::UNSPECIFIED) => Ipv4Addr::LOCALHOST.into(),
        IpAddr::V6(Ipv6Addr::UNSPECIFIED) => Ipv6Addr::LOCALHOST.into(),
        _ => ip,
    }
}
