//! Ports that systemd keeps open while their service restarts, so that nobody else can pose as it to its hosts.

#![allow(unsafe_code)]

use std::env;
use std::net::{SocketAddr, TcpListener};
use std::os::fd::{AsFd, FromRawFd, RawFd};
use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};

use crate::{Address, BindError, systemd, wait};

/// Where the descriptors that systemd passes begin.
const FIRST_DESCRIPTOR: RawFd = 3;
const NAME_PREFIX: &str = "port ";

/// Those of the run before that nothing has asked for yet.
static INHERITED: LazyLock<Mutex<Vec<(SocketAddr, TcpListener)>>> = LazyLock::new(|| {
    let is_ours = env::var("LISTEN_PID").is_ok_and(|pid| pid.parse() == Ok(std::process::id()));
    let names = env::var("LISTEN_FDNAMES").ok().filter(|_| is_ours).unwrap_or_default();
    let ports = names.split(':').zip(FIRST_DESCRIPTOR..).filter(|(name, _)| name.starts_with(NAME_PREFIX));
    // SAFETY: systemd has opened these for this very process, and this is the only place that takes them.
    let listeners = ports.map(|(_, descriptor)| unsafe { TcpListener::from_raw_fd(descriptor) });
    Mutex::new(listeners.filter_map(|listener| Some((listener.local_addr().ok()?, listener))).collect())
});

fn inherited() -> MutexGuard<'static, Vec<(SocketAddr, TcpListener)>> {
    INHERITED.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A name may have no colon.
fn name_of(address: SocketAddr) -> String {
    format!("FDNAME={NAME_PREFIX}{}", address.to_string().replace(':', "_"))
}

/// Closes the inherited ports that are not wanted any more, here and in systemd.
pub(crate) fn release(is_unwanted: impl Fn(SocketAddr) -> bool) {
    for (address, _) in inherited().extract_if(.., |(address, _)| is_unwanted(*address)) {
        systemd::notify(&format!("FDSTOREREMOVE=1\n{}", name_of(address)), None);
    }
}

/// As [`bind`](crate::bind), for a port that stays open through a restart of a unit with `FileDescriptorStoreMax=`.
pub fn bind_held(address: &Address) -> Result<TcpListener, BindError> {
    address.check_tcp()?;
    wait::bind_with(address, |address| {
        if let Some((_, listener)) = inherited().extract_if(.., |(held, _)| *held == address).next() {
            return Ok(listener);
        }
        // After a change of the settings, an inherited port may be in the way.
        let listener =
            wait::listen(address).inspect_err(|_| release(|held| held.port() == address.port()))?;
        systemd::notify(&format!("FDSTORE=1\n{}", name_of(listener.local_addr()?)), Some(listener.as_fd()));
        Ok(listener)
    })
}
