//! Finding the volumes whose acknowledged writes may have gone with the disk's cache.

use std::collections::BTreeSet;

use crate::format::journal::{Record, RecordId};
use crate::volume::VolumeState;

/// Follows a replay from the last flush on.
pub(super) struct Losses {
    flushed: u64,
    /// Each volume and sector whose newest write so far is not on the disk.
    missing: BTreeSet<(u32, u64)>,
}

impl Losses {
    pub(super) fn since(flushed: u64) -> Self {
        Self { flushed, missing: BTreeSet::new() }
    }

    pub(super) fn concerns(&self, record: RecordId) -> bool {
        record.position >= self.flushed
    }

    /// Takes a bit for each sector of a write that is `absent` from the disk, and for each of those that is `lost`,
    /// as it may have been acknowledged.
    pub(super) fn note(&mut self, record: &Record<'_>, absent: u32, lost: u32) {
        match *record {
            Record::Write { volume, first, entries, .. } => {
                for (index, sector) in (0..entries.len()).zip(first..) {
                    if lost >> index & 1 == 1 {
                        self.missing.insert((volume, sector));
                    } else if absent >> index & 1 == 0 {
                        self.missing.remove(&(volume, sector));
                    }
                }
            }
            Record::Deallocate { volume, ref sectors } if !sectors.is_empty() => {
                self.missing
                    .extract_if((volume, sectors.start)..(volume, sectors.end), |_| true)
                    .for_each(drop);
            }
            Record::Deallocate { .. } | Record::Writer { .. } | Record::Cancel { .. } => {}
        }
    }

    /// An untracked volume has no records to check, so any that was ever written to counts.
    pub(super) fn affect(&self, volume: &VolumeState) -> bool {
        match volume.tracked {
            true => self.missing.range((volume.number, 0)..=(volume.number, u64::MAX)).next().is_some(),
            false => volume.writer.lock().is_some(),
        }
    }
}
