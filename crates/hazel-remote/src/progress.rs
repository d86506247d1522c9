//! The record of an anchor's last write, in the machine's key directory. It catches an old copy of the anchor, and its
//! lock keeps two copies of a deployment from serving a disk at once.
//!
//! It is written after each write of the anchor, so it is never ahead. Only a power cut can leave it behind, by the
//! second for which it may wait to be synced.

use std::io;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use hazel_control::{KeyDirectory, Progress, Record};
use hazel_core::DeviceId;
use hazel_service::LockError;

/// A record that is locked.
pub(crate) struct AnchorRecord {
    record: Record,
    /// What it held when it was opened.
    found: Progress,
    is_unsynced: AtomicBool,
}

impl AnchorRecord {
    pub(crate) fn open(directory: &KeyDirectory, device: DeviceId) -> io::Result<Self> {
        let record = directory.record(&device.to_string())?;
        hazel_service::lock(&record.file, &record.path).map_err(|error| match error {
            LockError::InUse(_) => {
                io::Error::other(format!("another copy of this deployment serves its disk: {error}"))
            }
            LockError::Io(_, error) => error,
        })?;
        Ok(Self { found: record.read()?, record, is_unsynced: false.into() })
    }

    /// Whether another copy of an anchor had come further than this one.
    pub(crate) fn outdates(&self, anchor: Progress) -> bool {
        anchor.number <= self.found.number && anchor != self.found
    }

    /// A number to go on from that is beyond every copy's, even one that a power cut has kept out of the record. It
    /// is odd if `own` is.
    pub(crate) fn number_beyond(&self, own: u64) -> u64 {
        (self.found.number.max(own) >> 32).wrapping_add(1) << 32 | own & 1
    }

    pub(crate) fn write(&self, anchor: Progress) -> io::Result<()> {
        self.record.write(anchor).map(|()| self.is_unsynced.store(true, SeqCst))
    }

    pub(crate) fn is_unsynced(&self) -> bool {
        self.is_unsynced.load(SeqCst)
    }

    pub(crate) fn sync(&self) -> io::Result<()> {
        self.is_unsynced.store(false, SeqCst);
        self.record.file.sync_data().inspect_err(|_| self.is_unsynced.store(true, SeqCst))
    }
}
