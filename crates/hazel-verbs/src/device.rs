//! What RDMA devices this machine has.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::ptr;

use rdma_sys::{ibv_free_device_list, ibv_get_device_list};

use crate::cm::{Id, socket_address};

/// Fails unless this process can use an RDMA device.
pub fn check_device() -> io::Result<()> {
    let mut count = 0;
    // SAFETY: the list is only counted, and is freed once if there is one.
    unsafe {
        let list = ibv_get_device_list(&raw mut count);
        if !list.is_null() {
            ibv_free_device_list(list);
        }
    }
    if count == 0 {
        return Err(io::Error::new(io::ErrorKind::NotFound, "this machine has no RDMA device"));
    }
    Id::new().map(drop)
}

/// An address that belongs to an RDMA device, of the same family as `wildcard`.
pub fn local_address(wildcard: IpAddr) -> Option<IpAddr> {
    let has_device = |ip| Id::new().and_then(|id| id.bind(SocketAddr::new(ip, 0))).is_ok();
    interface_addresses()
        .into_iter()
        .find(|&ip| ip.is_ipv4() == wildcard.is_ipv4() && !ip.is_loopback() && has_device(ip))
}

fn interface_addresses() -> Vec<IpAddr> {
    let (mut first, mut addresses) = (ptr::null_mut(), Vec::new());
    // SAFETY: the list is valid from a successful call until it is freed, and each of its addresses is null or
    // as long as its family requires.
    unsafe {
        if libc::getifaddrs(&raw mut first) == 0 {
            for entry in std::iter::successors(first.as_ref(), |entry| entry.ifa_next.as_ref()) {
                addresses.extend(socket_address(entry.ifa_addr).map(|address| address.ip()));
            }
            libc::freeifaddrs(first);
        }
    }
    addresses
}
