//! Keeps the last file descriptors for administration and for the service's own files.
//!
//! Linux always hands out the lowest free number. So if peers are turned away once that is past a line, they never
//! hold a descriptor beyond it, whatever else the process has opened, and nothing has to be counted.

use std::os::fd::AsRawFd;

use nix::sys::eventfd::{EfdFlags, EventFd};
use nix::sys::resource::{Resource, getrlimit};

const LEAST_RESERVE: u64 = 64;

/// Who wants a descriptor.
#[derive(Clone, Copy, Debug)]
pub enum Claimant {
    /// A connection that carries I/O. It leaves the whole reserve alone.
    Data,
    /// A control connection that need not be an operator's. It leaves half.
    Control,
}

impl Claimant {
    /// Whether the process can spare a descriptor for it now.
    pub fn has_room(self) -> bool {
        let Ok((limit, _)) = getrlimit(Resource::RLIMIT_NOFILE) else { return true };
        let reserve = (limit / 8).max(LEAST_RESERVE).min(limit / 2);
        let line = limit - if matches!(self, Self::Data) { reserve } else { reserve / 2 };
        EventFd::from_flags(EfdFlags::EFD_CLOEXEC)
            .is_ok_and(|lowest| u64::from(lowest.as_raw_fd().cast_unsigned()) < line)
    }
}
