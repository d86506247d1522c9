//! Verifying every written sector of a volume, and its disks' metadata, while it is served.

use std::num::NonZero;
use std::time::Duration;

use hazel_control::admin::{DamagedRange, ScrubRequest, VolumeStatus};
use hazel_service::Failure;
use serde::Serialize;
use tokio::time::Instant;

use crate::Gateway;
use crate::call::answer;

/// Each search reads the whole journal, so after these, a sector that only it could show stale counts as forged.
const JOURNAL_SEARCHES: u32 = 32;
/// The last step reads all of a disk's metadata.
const STEP_TIME: Duration = Duration::from_secs(3600);

/// What a scrub has found in one volume.
#[derive(Debug, Default, Serialize)]
pub struct Scrubbed {
    /// The volume's name.
    pub name: String,
    /// Its ID.
    pub id: String,
    /// The bytes that were verified.
    pub checked: u64,
    /// In order.
    pub damaged: Vec<Damaged>,
    /// How many blocks of metadata were damaged.
    pub damaged_metadata: u64,
}

/// Bytes of a volume that cannot be read.
#[derive(Debug, Serialize)]
pub struct Damaged {
    /// The first.
    pub offset: u64,
    /// How many.
    pub length: u64,
    /// `forged`, `stale`, `unreadable`, `lost` or `keyless`.
    pub cause: &'static str,
}

impl Gateway {
    /// Scrubs one of the volumes in its [status](Self::status), at up to `rate` bytes a second. `progress` hears of the
    /// allocated bytes that are done. What it has found counts even if it could not get to the end.
    pub async fn scrub(
        &self,
        volume: &VolumeStatus,
        rate: NonZero<u64>,
        mut progress: impl FnMut(u64),
    ) -> (Scrubbed, Result<(), Failure>) {
        let mut found = Scrubbed { name: volume.name.clone(), id: volume.id.clone(), ..Scrubbed::default() };
        if let Some(problem) = &volume.problem {
            return (found, Err(Failure::new(problem.clone())));
        }
        let (mut next, mut journal_searches, mut passed) = (Some(0), JOURNAL_SEARCHES, 0);
        while let Some(offset) = next {
            let (started, request) =
                (Instant::now(), ScrubRequest { volume_id: volume.id.clone(), offset, journal_searches });
            let step = match answer(STEP_TIME, self.client().scrub(request)).await {
                Ok(step) => step,
                Err(cause) => return (found, Err(cause.into())),
            };
            (next, journal_searches, passed) =
                (step.next_offset, step.journal_searches_left, passed + step.passed);
            found.checked += step.checked;
            found.damaged_metadata += step.damaged_metadata;
            step.damaged.iter().for_each(|range| found.add(range));
            progress(passed);
            tokio::time::sleep_until(
                started + Duration::from_secs_f64(step.checked as f64 / rate.get() as f64),
            )
            .await;
        }
        (found, Ok(()))
    }
}

impl Scrubbed {
    /// Whether it has found anything.
    pub fn is_damaged(&self) -> bool {
        !self.damaged.is_empty() || self.damaged_metadata > 0
    }

    fn add(&mut self, range: &DamagedRange) {
        let cause = range.cause().name();
        match self.damaged.last_mut() {
            Some(last) if last.cause == cause && last.offset + last.length == range.offset => {
                last.length += range.length
            }
            _ => self.damaged.push(Damaged { offset: range.offset, length: range.length, cause }),
        }
    }
}
