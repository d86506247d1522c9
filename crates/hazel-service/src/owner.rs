//! Keeps a service that runs as root from locking out the user who owns its files.
#![allow(unsafe_code)]

use std::os::unix::fs::MetadataExt;
use std::path::Path;

use nix::errno::Errno;
use nix::sys::prctl;
use nix::unistd::{Gid, Uid, geteuid, setfsgid, setfsuid};

use crate::Failure;

/// Makes each file that root creates from now on belong to whoever owns `file`. Root keeps its privileges, which it
/// may need for a device, a port or the I/O flusher's mark. For any other user this does nothing.
///
/// It holds for the calling thread, and for the threads that it starts afterwards.
pub fn create_files_for_owner_of(file: &Path) -> Result<(), Failure> {
    // A file that cannot be found is reported by whatever needs it.
    let Some(found) = file.metadata().ok().filter(|found| geteuid().is_root() && found.uid() != 0) else {
        return Ok(());
    };
    if let Err(error) = keep_capabilities() {
        tracing::debug!(%error, "root can open only the files that their owner can");
    }
    let (user, group) = (Uid::from_raw(found.uid()), Gid::from_raw(found.gid()));
    setfsgid(group);
    setfsuid(user);
    // The call reports no errors, only the value that was in force before it.
    if setfsuid(user) != user {
        return Err(Failure::new(format!("{file:?} belongs to user {user}; run this as that user")));
    }
    // A change of user resets this.
    Ok(prctl::set_dumpable(false)?)
}

fn keep_capabilities() -> nix::Result<()> {
    let unused: libc::c_ulong = 0;
    // SAFETY: this option takes only integers, and touches none of our memory.
    let bits =
        Errno::result(unsafe { libc::prctl(libc::PR_GET_SECUREBITS, unused, unused, unused, unused) })?;
    let bits = libc::c_ulong::from((bits | libc::SECBIT_NO_SETUID_FIXUP).cast_unsigned());
    // SAFETY: as above.
    Errno::result(unsafe { libc::prctl(libc::PR_SET_SECUREBITS, bits, unused, unused, unused) }).map(drop)
}
