//! Whether a disk's path still leads to what was opened there.

use std::fs::Metadata;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

/// What was at a path.
pub(crate) struct Seen {
    identity: Option<(u64, u64)>,
    /// The greatest so far. Hazel never shortens a file.
    len: u64,
    has_shrunk: bool,
}

fn identity(found: &Metadata) -> (u64, u64) {
    if found.is_file() { (found.dev(), found.ino()) } else { (found.rdev(), 0) }
}

impl Seen {
    pub(crate) fn at(path: &Path) -> Self {
        let found = path.metadata().ok();
        Self {
            identity: found.as_ref().map(identity),
            len: found.map_or(0, |it| it.len()),
            has_shrunk: false,
        }
    }

    pub(crate) fn is_replaced(&self, path: &Path) -> bool {
        path.metadata().is_ok_and(|found| Some(identity(&found)) != self.identity)
    }

    /// Why the next start would not find what is being served, if so.
    pub(crate) fn problem(&mut self, path: &Path) -> Option<&'static str> {
        let Some(found) = path.metadata().ok().filter(|found| Some(identity(found)) == self.identity) else {
            return Some(
                "it was deleted, moved or replaced while in use; export its volumes before you stop",
            );
        };
        (self.has_shrunk, self.len) = (self.has_shrunk || found.len() < self.len, self.len.max(found.len()));
        self.has_shrunk.then_some("it was truncated while in use; run `hazelctl scrub`")
    }
}
