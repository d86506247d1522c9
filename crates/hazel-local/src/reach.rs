//! The address that a printed command gives for a listener.

use std::net::{IpAddr, SocketAddr, UdpSocket};

use hazel_nvmf::{Endpoint, Transport};

/// What to dial for `listener`, from the machine of `reader` or else from this one.
pub(crate) fn address(listener: Endpoint, reader: Option<SocketAddr>) -> Endpoint {
    let facing = reader.and_then(|reader| facing(listener, reader));
    facing.map_or_else(
        || listener.dialable(),
        |mut address| {
            address.set_port(listener.address.port());
            address.into()
        },
    )
}

/// An address without its port, as `nvme` takes it.
pub(crate) fn host(address: SocketAddr) -> String {
    match (address, address.ip().to_canonical()) {
        // nvme-cli takes an interface only by its name.
        (SocketAddr::V6(address), ip @ IpAddr::V6(_)) if address.scope_id() != 0 => {
            match nix::net::if_::if_indextoname(address.scope_id()) {
                Ok(name) => format!("{ip}%{}", name.to_string_lossy()),
                Err(_) => format!("{ip}%{}", address.scope_id()),
            }
        }
        (_, ip) => ip.to_string(),
    }
}

/// The address of a wildcard listener that `reader` has a route to. Connecting a UDP socket sends nothing.
fn facing(Endpoint { transport, address }: Endpoint, mut reader: SocketAddr) -> Option<SocketAddr> {
    if transport != Transport::Tcp || !address.ip().is_unspecified() {
        return None;
    }
    if reader.ip().to_canonical().is_ipv4() {
        reader.set_ip(reader.ip().to_canonical());
    }
    let socket = UdpSocket::bind((address.ip(), 0)).ok()?;
    socket.connect(reader).ok()?;
    socket.local_addr().ok()
}
