//! What every front door does alike: forced unit access, strict volumes, and the report of a refused sector.

use std::ops::Range;
use std::sync::Arc;
use std::time::SystemTime;

use hazel_buf::Buf;
use hazel_control::Volume;
use hazel_control::admin::RefusedRead;
use hazel_core::{BlockDevice, IoError, SECTOR_SIZE};
use hazel_service::RateLimit;
use parking_lot::Mutex;

use crate::patch::ChangeLocks;

static DAMAGE: RateLimit = RateLimit::new();
static FAILURES: RateLimit = RateLimit::new();

/// One thread's handle on a volume, as its tenant uses it.
pub(crate) struct Tenant<D> {
    pub(crate) locks: Arc<ChangeLocks>,
    pub(crate) device: D,
    pub(crate) volume: Arc<Volume>,
    /// How many reads all threads have refused, and the last one.
    pub(crate) refusals: Arc<Mutex<(u64, Option<RefusedRead>)>>,
}

impl<D: BlockDevice> Tenant<D> {
    pub(crate) async fn read(&self, first: u64, count: usize) -> Result<Buf, IoError> {
        self.device.read(first, count).await.inspect_err(|error| self.report(error))
    }

    pub(crate) async fn write(&self, first: u64, data: Buf, fua: bool) -> Result<(), IoError> {
        let written = self.locks.write(&self.device, first, data).await;
        self.finish_change(written, fua).await
    }

    /// Writes `bytes` into one sector, from its byte `at` on.
    pub(crate) async fn patch(&self, sector: u64, at: usize, bytes: &[u8]) -> Result<(), IoError> {
        let patched = self.locks.patch(&self.device, sector, at, bytes).await;
        self.finish_change(patched, false).await
    }

    pub(crate) async fn deallocate(&self, sectors: Range<u64>, fua: bool) -> Result<(), IoError> {
        let deallocated = self.locks.deallocate(&self.device, sectors).await;
        self.finish_change(deallocated, fua).await
    }

    pub(crate) async fn flush(&self) -> Result<(), IoError> {
        self.device.flush().await.inspect_err(|error| self.report(error))
    }

    async fn finish_change(&self, outcome: Result<(), IoError>, fua: bool) -> Result<(), IoError> {
        outcome.inspect_err(|error| self.report(error))?;
        if fua || self.volume.strict { self.flush().await } else { Ok(()) }
    }

    fn report(&self, error: &IoError) {
        let volume = &self.volume.name;
        if let IoError::Damaged { sector, cause } = error {
            let offset = sector * SECTOR_SIZE as u64;
            let time = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
            let mut refusals = self.refusals.lock();
            *refusals = (refusals.0 + 1, Some(RefusedRead { offset, cause: cause.to_string(), time }));
            drop(refusals);
            if let Some(suppressed) = DAMAGE.admit() {
                tracing::error!(?volume, byte_offset = offset, suppressed, "{error}");
            }
        } else if let Some(suppressed) = FAILURES.admit() {
            tracing::warn!(?volume, suppressed, "a request failed: {error}");
        }
    }
}
