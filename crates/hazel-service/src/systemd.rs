//! Telling systemd how a service is doing, by the protocol of `sd_notify(3)`. Without systemd, this does nothing.

use std::env;
use std::ffi::OsStr;
use std::io;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

/// Leaves most of the watchdog's time for work that blocks the runtime's thread.
const PINGS_PER_TIMEOUT: u32 = 8;
const SEND_TIMEOUT: Duration = Duration::from_secs(5);

static READY: AtomicBool = AtomicBool::new(false);

pub(crate) fn ready() {
    if !READY.swap(true, Ordering::Relaxed) {
        notify("READY=1");
    }
}

pub(crate) fn stopping() {
    notify("STOPPING=1");
}

/// Pings the watchdog for as long as the runtime that this is spawned on makes progress.
pub(crate) async fn feed_watchdog() {
    let Some(timeout) = watchdog_timeout() else { return };
    loop {
        tokio::time::sleep(timeout / PINGS_PER_TIMEOUT).await;
        // An earlier ping would arm the watchdog during the start, whose recovery blocks this thread.
        if READY.load(Ordering::Relaxed) {
            notify("WATCHDOG=1");
        }
    }
}

fn watchdog_timeout() -> Option<Duration> {
    let is_ours = env::var("WATCHDOG_PID").ok().is_none_or(|pid| pid.parse() == Ok(std::process::id()));
    let micros = env::var("WATCHDOG_USEC").ok()?.parse().ok()?;
    (is_ours && micros > 0).then(|| Duration::from_micros(micros))
}

fn notify(state: &str) {
    if let Some(socket) = env::var_os("NOTIFY_SOCKET").filter(|socket| !socket.is_empty())
        && let Err(error) = send(&socket, state)
    {
        tracing::warn!(%error, state, "cannot notify systemd");
    }
}

fn send(socket: &OsStr, state: &str) -> io::Result<()> {
    let address = match socket.as_bytes() {
        [b'@', name @ ..] => SocketAddr::from_abstract_name(name)?,
        _ => SocketAddr::from_pathname(socket)?,
    };
    let sender = UnixDatagram::unbound()?;
    sender.set_write_timeout(Some(SEND_TIMEOUT))?;
    sender.send_to_addr(state.as_bytes(), &address).map(drop)
}
