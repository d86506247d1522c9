//! Process settings that keep secrets off disks and a storage service out of trouble.

#![allow(unsafe_code)]

use std::fs;
use std::sync::atomic::{AtomicBool, Ordering};

use nix::errno::Errno;
use nix::sys::mman::{MlockAllFlags, mlockall};
use nix::sys::prctl;
use nix::sys::resource::{RLIM_INFINITY, Resource, getrlimit, setrlimit};
use nix::sys::signal::{SigHandler, Signal, signal};

use crate::Failure;

/// From `linux/prctl.h`.
const PR_SET_IO_FLUSHER: libc::c_int = 57;
/// From `linux/capability.h`.
const CAP_IPC_LOCK: u32 = 14;

static IS_ALL_LOCKED: AtomicBool = AtomicBool::new(false);

/// Forbids core dumps, locks memory where that is safe, marks the process as part of the write-back
/// path where permitted, and makes a file-size limit an error.
///
/// Call it before loading secrets, and before starting threads that serve I/O: they inherit the mark.
pub fn harden() -> Result<(), Failure> {
    prctl::set_dumpable(false)
        .and_then(|()| setrlimit(Resource::RLIMIT_CORE, 0, 0))
        .map_err(|error| Failure::new(error).context("cannot forbid core dumps"))?;
    // SAFETY: ignoring a signal installs no handler, and the previous disposition is never called.
    unsafe { signal(Signal::SIGXFSZ, SigHandler::SigIgn) }
        .map_err(|error| Failure::new(error).context("cannot ignore SIGXFSZ"))?;
    if let Err(error) = mark_io_flusher() {
        tracing::debug!(%error, "not marked as an I/O flusher, which needs CAP_SYS_RESOURCE");
    }
    IS_ALL_LOCKED.store(lock_memory(), Ordering::Relaxed);
    if !is_all_locked() && swap_is_active() {
        tracing::warn!(
            "swap is on and only keys and buffers are locked, so a library's copy of a key or of plaintext may reach \
         the swap device; grant CAP_IPC_LOCK, lift the limit (`ulimit -l unlimited`, LimitMEMLOCK=infinity), or \
         encrypt the swap device"
        );
    }
    Ok(())
}

/// When the allocator gives memory back to the system.
#[derive(Clone, Copy)]
pub(crate) enum Heap {
    /// Large allocations are mapped by themselves, so that freeing them gives their memory back. A thread's heap cannot shrink
    /// while it is locked, so each would otherwise keep room for its own copies of a large catalog and its label.
    Service,
    /// It ends soon, so it keeps what it has freed. A copy would otherwise fault in the memory of each message anew.
    Command,
}

impl Heap {
    pub(crate) fn configure(self) {
        #[cfg_attr(not(target_env = "gnu"), allow(unused_variables))]
        let (mapped_from, trimmed_from) = match self {
            // Fixing the first threshold also stops the second from adapting, and its default would shrink the main heap too eagerly.
            Self::Service => (256 << 10, 4 << 20),
            Self::Command => (4 << 20, 64 << 20),
        };
        #[cfg(target_env = "gnu")]
        for (setting, bytes) in
            [(libc::M_MMAP_THRESHOLD, mapped_from), (libc::M_TRIM_THRESHOLD, trimmed_from)]
        {
            // SAFETY: this only sets a parameter of the allocator, under that one's lock.
            unsafe { libc::mallopt(setting, bytes) };
        }
    }
}

pub(crate) fn raise_to_hard_limit(resource: Resource) -> nix::Result<libc::rlim_t> {
    let (_, hard) = getrlimit(resource)?;
    setrlimit(resource, hard, hard).map(|()| hard)
}

/// Keeps our allocations from waiting for write-back, which may itself be waiting for us.
fn mark_io_flusher() -> nix::Result<()> {
    let (on, unused): (libc::c_ulong, libc::c_ulong) = (1, 0);
    // SAFETY: this option takes four integers of this width, and touches none of our memory.
    Errno::result(unsafe { libc::prctl(PR_SET_IO_FLUSHER, on, unused, unused, unused) }).map(drop)
}

/// Under a finite limit, locking future mappings would make some later allocation fail.
fn lock_memory() -> bool {
    let unlimited = raise_to_hard_limit(Resource::RLIMIT_MEMLOCK) == Ok(RLIM_INFINITY)
        || may_exceed_lock_limit(&read_proc("self/status"), &read_proc("self/uid_map"));
    let flags = MlockAllFlags::from_bits_retain(libc::MCL_CURRENT | libc::MCL_FUTURE | libc::MCL_ONFAULT);
    unlimited && mlockall(flags).is_ok()
}

/// The capability counts only in the first user namespace, which maps every user to itself.
fn may_exceed_lock_limit(status: &str, uid_map: &str) -> bool {
    let capabilities = status
        .lines()
        .find_map(|line| u64::from_str_radix(line.strip_prefix("CapEff:")?.trim(), 16).ok())
        .unwrap_or(0);
    let first_namespace = uid_map.is_empty() || uid_map.split_whitespace().eq(["0", "0", "4294967295"]);
    capabilities & (1 << CAP_IPC_LOCK) != 0 && first_namespace
}

pub(crate) fn is_all_locked() -> bool {
    IS_ALL_LOCKED.load(Ordering::Relaxed)
}

pub(crate) fn swap_is_active() -> bool {
    read_proc("swaps").lines().count() > 1
}

fn read_proc(name: &str) -> String {
    fs::read_to_string(format!("/proc/{name}")).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_lock_capability_counts_only_outside_user_namespaces() {
        let (with, without) = ("Name:\tx\nCapEff:\t0000000000004000\n", "CapEff:\t00000000a80425fb\n");
        assert!(may_exceed_lock_limit(with, "   0   0 4294967295\n"));
        assert!(!may_exceed_lock_limit(with, "   0   1000   1\n"));
        assert!(!may_exceed_lock_limit(without, "   0   0 4294967295\n"));
        assert!(!may_exceed_lock_limit("", ""));
    }
}
