//! Why a disk is out of service, in a file beside its anchor, since a server with no disk left exits and cannot be asked.
//!
//! It is only ever shown to people. No decision rests on it, so it is written without care for crashes.

use std::path::PathBuf;
use std::time::SystemTime;
use std::{fs, io};

use hazel_service::{Failure, files};

use crate::DiskPaths;

const REFUSED: &str = "refused: ";
const FAILED: &str = "failed: ";
const MAX_LEN: usize = 16 << 10;

/// How the last attempt to serve a disk ended, if it has not been opened or salvaged since.
#[derive(Clone, Debug)]
pub struct Outage {
    /// The error, as it was logged.
    pub cause: String,
    /// Whether the disk was tampered with or rolled back.
    pub is_refused: bool,
    /// In seconds since 1970.
    pub time: u64,
}

impl DiskPaths {
    fn outage_file(&self) -> PathBuf {
        self.anchor.with_added_extension("outage")
    }

    /// What a server has left word of.
    pub fn outage(&self) -> Option<Outage> {
        let path = self.outage_file();
        let time = path.metadata().ok()?.modified().ok()?.duration_since(SystemTime::UNIX_EPOCH).ok()?;
        let bytes = files::read_secret(&path, MAX_LEN).ok()?;
        let text = str::from_utf8(&bytes).ok()?.trim_end();
        let cause = text.strip_prefix(REFUSED).or(text.strip_prefix(FAILED))?.into();
        Some(Outage { cause, is_refused: text.starts_with(REFUSED), time: time.as_secs() })
    }

    /// The caller holds the anchor's lock, so that a second server never speaks for the first.
    pub(crate) fn note_outage(&self, failure: &Failure) {
        // Another user may own the last one.
        self.end_outage();
        let kind = if failure.is_tampering() { REFUSED } else { FAILED };
        if let Err(error) = fs::write(self.outage_file(), format!("{kind}{failure}\n")) {
            tracing::debug!(%error, "cannot write {:?}", self.outage_file());
        }
    }

    pub(crate) fn end_outage(&self) {
        if let Err(error) = fs::remove_file(self.outage_file())
            && error.kind() != io::ErrorKind::NotFound
        {
            tracing::debug!(%error, "cannot remove {:?}", self.outage_file());
        }
    }
}
