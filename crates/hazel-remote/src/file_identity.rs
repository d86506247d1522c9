//! Whether a disk's path still leads to what was opened there.

use std::fs::Metadata;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

/// Identifies the file or device that was at a path.
pub(crate) struct FileIdentity {
    pub(crate) path: PathBuf,
    identity: Option<(u64, u64)>,
    /// The greatest so far. Hazel never shortens a file.
    len: u64,
    has_shrunk: bool,
}

fn identity(found: &Metadata) -> (u64, u64) {
    if found.is_file() { (found.dev(), found.ino()) } else { (found.rdev(), 0) }
}

impl FileIdentity {
    pub(crate) fn at(path: &Path) -> Self {
        let found = path.metadata().ok();
        Self {
            path: path.into(),
            identity: found.as_ref().map(identity),
            len: found.map_or(0, |it| it.len()),
            has_shrunk: false,
        }
    }

    pub(crate) fn is_replaced(&self, path: &Path) -> bool {
        path.metadata().is_ok_and(|found| Some(identity(&found)) != self.identity)
    }

    /// Notes that the disk has passed a recovery.
    pub(crate) fn recovered(&mut self) {
        self.has_shrunk = false;
    }

    /// Why the next start would not find what is being served, if so.
    pub(crate) fn problem(&mut self) -> Option<&'static str> {
        let Some(found) = self.path.metadata().ok().filter(|found| Some(identity(found)) == self.identity)
        else {
            return Some(
                "it was deleted, moved or replaced while in use; export its volumes before you stop",
            );
        };
        (self.has_shrunk, self.len) = (self.has_shrunk || found.len() < self.len, self.len.max(found.len()));
        self.has_shrunk.then_some("it was truncated while in use; run `hazelctl scrub`")
    }
}
