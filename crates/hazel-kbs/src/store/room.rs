//! Space that the embedded store sets aside, so that rights can be taken away and volumes deleted on a full file
//! system. It is used where it lies and never freed first, since whoever filled the file system would take it.

use std::fs::File;
use std::io;
use std::os::unix::fs::MetadataExt;

use nix::errno::Errno;
use nix::fcntl::{FallocateFlags, fallocate};

/// What is set aside beyond the end of the audit trail, and of the catalog: several hundred records.
pub(super) const RESERVE: u64 = 256 << 10;

/// How much of the reserve a write may use.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Urgency {
    /// None.
    Ordinary,
    /// Half: a tenant gets at its data or makes room, or a server adds a disk or has freed space.
    Needed,
    /// All: an admin acts.
    Admin,
}

impl Urgency {
    /// The bytes that must still be set aside after the write.
    pub(super) fn must_leave(self) -> u64 {
        match self {
            Self::Ordinary => RESERVE,
            Self::Needed => RESERVE / 2,
            Self::Admin => 0,
        }
    }
}

/// Gives a file the space to grow to `len` bytes, and keeps its length. A file system that cannot do so passes.
pub(super) fn set_aside(file: &File, len: u64) -> io::Result<()> {
    let found = file.metadata()?;
    // XFS refuses to allocate when it is full, even what the file has already.
    let allocated = found.blocks() * 512;
    if allocated >= len {
        return Ok(());
    }
    let [start, end] = [found.len().min(len - 1), len].map(u64::cast_signed);
    match fallocate(file, FallocateFlags::FALLOC_FL_KEEP_SIZE, start, end - start) {
        Err(Errno::EOPNOTSUPP) => Ok(()),
        outcome => Ok(outcome?),
    }
}

/// Whether an error, or any of its causes, is a lack of space.
pub(crate) fn is_lack_of_space(error: &(dyn std::error::Error + 'static)) -> bool {
    std::iter::successors(Some(error), |cause| cause.source())
        .filter_map(|cause| cause.downcast_ref::<io::Error>())
        .any(|cause| matches!(cause.kind(), io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded))
}
