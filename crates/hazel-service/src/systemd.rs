//! Telling systemd how a service is doing, by the protocol of `sd_notify(3)`. Without systemd, this does nothing.

use std::env;
use std::ffi::OsStr;
use std::io::{self, IoSlice};
use std::os::fd::{AsRawFd, BorrowedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::UnixDatagram;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use nix::sys::socket::{ControlMessage, MsgFlags, UnixAddr, sendmsg};

/// Leaves most of the watchdog's time for work that blocks the runtime's thread.
const PINGS_PER_TIMEOUT: u32 = 8;
const SEND_TIMEOUT: Duration = Duration::from_secs(5);

static READY: AtomicBool = AtomicBool::new(false);

pub(crate) fn ready() {
    if !READY.swap(true, Ordering::Relaxed) {
        notify("READY=1", None);
    }
}

pub(crate) fn stopping() {
    notify("STOPPING=1", None);
}

/// Pings the watchdog for as long as the runtime that this is spawned on makes progress.
pub(crate) async fn feed_watchdog() {
    let Some(timeout) = watchdog_timeout() else { return };
    loop {
        tokio::time::sleep(timeout / PINGS_PER_TIMEOUT).await;
        // An earlier ping would arm the watchdog during the start, whose recovery blocks this thread.
        if READY.load(Ordering::Relaxed) {
            notify("WATCHDOG=1", None);
        }
    }
}

fn watchdog_timeout() -> Option<Duration> {
    let is_ours = env::var("WATCHDOG_PID").ok().is_none_or(|pid| pid.parse() == Ok(std::process::id()));
    let micros = env::var("WATCHDOG_USEC").ok()?.parse().ok()?;
    (is_ours && micros > 0).then(|| Duration::from_micros(micros))
}

pub(crate) fn notify(state: &str, descriptor: Option<BorrowedFd>) {
    if let Some(socket) = env::var_os("NOTIFY_SOCKET").filter(|socket| !socket.is_empty())
        && let Err(error) = send(&socket, state, descriptor)
    {
        tracing::warn!(%error, state, "cannot notify systemd");
    }
}

fn send(socket: &OsStr, state: &str, descriptor: Option<BorrowedFd>) -> io::Result<()> {
    let address = match socket.as_bytes() {
        [b'@', name @ ..] => UnixAddr::new_abstract(name)?,
        _ => UnixAddr::new(socket)?,
    };
    let sender = UnixDatagram::unbound()?;
    sender.set_write_timeout(Some(SEND_TIMEOUT))?;
    let descriptor = descriptor.map(|descriptor| [descriptor.as_raw_fd()]);
    let rights = descriptor.as_ref().map(|descriptor| ControlMessage::ScmRights(descriptor));
    sendmsg(
        sender.as_raw_fd(),
        &[IoSlice::new(state.as_bytes())],
        rights.as_slice(),
        MsgFlags::empty(),
        Some(&address),
    )?;
    Ok(())
}
