//! The places at which hosts reach a gateway, as printed commands give them.

use std::net::{IpAddr, SocketAddr};

use hazel_control::admin::Portal;
use hazel_nvmf::{Endpoint, Nqn, Transport};
use nix::net::if_::InterfaceFlags;

/// With these, Linux holds a volume's I/O for as long as it is away, and is back soon after it.
const RECONNECT_OPTIONS: [&str; 2] = ["--ctrl-loss-tmo=-1", "--reconnect-delay=2"];

/// One for each listener, as seen from this machine or else from the `reader`'s. Where that is loopback for a wildcard,
/// one for other machines follows at the end. A listener that would refuse every host has none.
pub(crate) fn portals(
    listeners: &[Endpoint],
    reader: Option<SocketAddr>,
    allows_plaintext: bool,
) -> Vec<Portal> {
    let dialled = listeners.iter().map(|&listener| crate::reach::address(listener, reader));
    let is_wildcard = |(listener, dialled): &(&Endpoint, Endpoint)| {
        listener.address.ip().is_unspecified() && dialled.is_loopback()
    };
    let outward = listeners.iter().zip(dialled.clone()).filter(is_wildcard).filter_map(|(listener, _)| {
        Some(SocketAddr::new(outward_address(listener.address.ip())?, listener.address.port()).into())
    });
    let portal = |endpoint: Endpoint| {
        let needs_tls = !allows_plaintext && !endpoint.is_loopback();
        (!needs_tls || endpoint.transport == Transport::Tcp).then(|| Portal {
            transport: endpoint.transport.to_string(),
            host: crate::reach::host(endpoint.address),
            port: endpoint.address.port().into(),
            needs_tls,
        })
    };
    dialled.chain(outward).filter_map(portal).collect()
}

/// This machine's first address of the same family that other machines can dial.
fn outward_address(wildcard: IpAddr) -> Option<IpAddr> {
    let interfaces = nix::ifaddrs::getifaddrs().ok()?.filter(|it| it.flags.contains(InterfaceFlags::IFF_UP));
    let mut addresses = interfaces.filter_map(|interface| match wildcard {
        IpAddr::V4(_) => Some(IpAddr::V4(interface.address?.as_sockaddr_in()?.ip())),
        IpAddr::V6(_) => Some(interface.address?.as_sockaddr_in6()?.ip())
            .filter(|ip| !ip.is_unicast_link_local())
            .map(IpAddr::V6),
    });
    addresses.find(|ip| !ip.is_loopback())
}

/// The words of the command that connects to a subsystem there. A host with a rule adds its own options.
pub fn connect_command(portal: &Portal, subsystem: &Nqn) -> Vec<String> {
    let Portal { transport, host, port, needs_tls } = portal;
    let (port, tls) = (port.to_string(), needs_tls.then_some("--tls"));
    let place = ["nvme", "connect", "-t", transport, "-a", host, "-s", &port].into_iter().chain(tls);
    place.chain(RECONNECT_OPTIONS).chain(["-n", subsystem.as_str()]).map(String::from).collect()
}
