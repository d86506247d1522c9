//! What every front door does alike: limits, counters, forced unit access, and the report of a refused sector.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};
use std::time::{Duration, Instant, SystemTime};

use hazel_buf::Buf;
use hazel_control::Name;
use hazel_control::admin::RefusedRead;
use hazel_core::{BlockDevice, IoError, SECTOR_SIZE, random_bytes};
use hazel_service::RateLimit;
use parking_lot::Mutex;

use crate::meter::{Meter, Operation};
use crate::patch::ChangeLocks;
use crate::throttle::Throttle;

static DAMAGE: RateLimit = RateLimit::new();
static FAILURES: RateLimit = RateLimit::new();

/// When a change is flushed.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Durability {
    /// If its host asks for that.
    OnRequest,
    /// Always.
    Strict,
    /// The link has done it already.
    Shared,
}

/// What all threads share of a volume.
pub(crate) struct Common {
    name: Name,
    durability: Durability,
    patience: Duration,
    pub(crate) locks: ChangeLocks,
    pub(crate) throttle: Throttle,
    pub(crate) meters: Mutex<Vec<Arc<Meter>>>,
    /// How many reads were refused, and the last one.
    pub(crate) refusals: Mutex<(u64, Option<RefusedRead>)>,
    pub(crate) failures: AtomicU64,
    /// Changes whenever a host opens a queue, or an import starts.
    pub(crate) visit: AtomicU64,
    /// The visit of an import that has not finished. Each step of a copy holds it.
    pub(crate) import: tokio::sync::Mutex<Option<u64>>,
    pub(crate) nbd_clients: AtomicUsize,
}

impl Common {
    pub(crate) fn new(name: Name, durability: Durability, patience: Duration) -> Self {
        Self {
            name,
            durability,
            patience,
            locks: ChangeLocks::default(),
            throttle: Throttle::default(),
            meters: Mutex::default(),
            refusals: Mutex::default(),
            failures: 0.into(),
            visit: u64::from_le_bytes(random_bytes()).into(),
            import: Default::default(),
            nbd_clients: 0.into(),
        }
    }

    pub(crate) fn note_visit(&self) {
        self.visit.fetch_add(1, Ordering::SeqCst);
    }
}

/// One thread's handle on a volume, as its tenant uses it.
pub(crate) struct Tenant<D> {
    pub(crate) device: D,
    pub(crate) common: Arc<Common>,
    meter: Arc<Meter>,
}

impl<D: BlockDevice> Tenant<D> {
    pub(crate) fn new(device: D, common: Arc<Common>) -> Self {
        let meter = common.meters.lock().push_mut(Arc::default()).clone();
        Self { device, common, meter }
    }

    pub(crate) async fn read(&self, first: u64, count: usize) -> Result<Buf, IoError> {
        let started = self.admit(count * SECTOR_SIZE).await?;
        let read = self.device.read(first, count).await.inspect_err(|error| self.report(error));
        read.inspect(|data| self.meter.count(Operation::Read, data.len(), started))
    }

    pub(crate) async fn write(&self, first: u64, data: Buf, fua: bool) -> Result<(), IoError> {
        let bytes = data.len();
        let started = self.admit(bytes).await?;
        let written = self.common.locks.write(&self.device, first, data).await;
        self.finish_change(written, fua, bytes, started).await
    }

    /// Writes `bytes` into one sector, from its byte `at` on.
    pub(crate) async fn patch(&self, sector: u64, at: usize, bytes: &[u8], fua: bool) -> Result<(), IoError> {
        let started = self.admit(SECTOR_SIZE).await?;
        let patched = self.common.locks.patch(&self.device, sector, at, bytes).await;
        self.finish_change(patched, fua, bytes.len(), started).await
    }

    pub(crate) async fn deallocate(&self, sectors: Range<u64>, fua: bool) -> Result<(), IoError> {
        let started = self.admit(0).await?;
        let deallocated = self.common.locks.deallocate(&self.device, sectors).await;
        self.finish_change(deallocated, fua, 0, started).await
    }

    pub(crate) async fn flush(&self) -> Result<(), IoError> {
        let started = self.admit(0).await?;
        let flushed = self.device.flush().await.inspect_err(|error| self.report(error));
        flushed.map(|()| self.meter.count(Operation::Flush, 0, started))
    }

    /// Waits for the volume's limits, and returns when the request arrived.
    pub(crate) async fn admit(&self, bytes: usize) -> Result<Instant, IoError> {
        let (now, Common { throttle, patience, .. }) = (Instant::now(), &*self.common);
        if throttle.is_limited() {
            // Half, so that the rest of the request has time too before its host gives up.
            let wait = throttle.admit(now, bytes, *patience / 2).ok_or(IoError::Unavailable)?;
            if !wait.is_zero() {
                hazel_rt::sleep(wait).await;
            }
        }
        Ok(now)
    }

    async fn finish_change(
        &self,
        mut outcome: Result<(), IoError>,
        fua: bool,
        bytes: usize,
        started: Instant,
    ) -> Result<(), IoError> {
        let durability = self.common.durability;
        if outcome.is_ok() && (durability == Durability::Strict || fua && durability == Durability::OnRequest)
        {
            outcome = self.device.flush().await;
        }
        outcome
            .inspect_err(|error| self.report(error))
            .map(|()| self.meter.count(Operation::Write, bytes, started))
    }

    fn report(&self, error: &IoError) {
        let volume = &self.common.name;
        if let IoError::Damaged { sector, cause } = error {
            let offset = sector * SECTOR_SIZE as u64;
            let time = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
            let mut refusals = self.common.refusals.lock();
            *refusals = (refusals.0 + 1, Some(RefusedRead { offset, cause: cause.to_string(), time }));
            drop(refusals);
            if let Some(suppressed) = DAMAGE.admit() {
                tracing::error!(?volume, byte_offset = offset, suppressed, "{error}");
            }
        } else {
            self.common.failures.fetch_add(1, Ordering::Relaxed);
            if let Some(suppressed) = FAILURES.admit() {
                tracing::warn!(?volume, suppressed, "a request failed: {error}");
            }
        }
    }
}
