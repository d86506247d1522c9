//! What NVMe and NBD requests have in common: locks, counters, forced unit access, and the report of a refused sector.

use std::ops::Range;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use hazel_buf::Buf;
use hazel_catalog::{Name, Volume};
use hazel_control::admin::{RefusedRead, ScrubResponse};
use hazel_core::{
    Asker, BlockDevice, Cipher, Clock, FailFast, Inspect, IoError, Query, SECTOR_SIZE, SealedDevice, Usage,
    random_bytes,
};
use hazel_rt::serve::{Rates, Throttle, Turn};
use hazel_service::{RateLimit, Shutdown};
use parking_lot::Mutex;

use crate::Sealing;
use crate::asked::Asked;
use crate::findings::{Findings, damage_now};
use crate::listed_usage::ListedUsage;
use crate::meter::{Meter, Operation};
use crate::patch::ChangeLocks;
use crate::scrub::Scope;
use crate::standby::Standby;

static DAMAGE: RateLimit = RateLimit::new();
static FAILURES: RateLimit = RateLimit::new();

/// What all threads share of a volume.
pub struct SharedState {
    pub(crate) name: Name,
    /// Whether other gateways write to it too. The server then flushes each change before it answers.
    is_shared: bool,
    /// Whether each change is flushed, and not only those whose hosts ask for that.
    is_strict: AtomicBool,
    pub(crate) locks: ChangeLocks,
    /// The NVMe and NBD servers wait for it before they take memory for a request.
    pub(crate) throttle: Arc<Throttle>,
    /// Set from when an NVMe host is dropped for lack of an answer until the volume gives answers again.
    pub(crate) is_stalled: AtomicBool,
    /// Whether a task is waiting to see it do so.
    pub(crate) is_probed: AtomicBool,
    pub(crate) standby: Standby,
    /// Tells when the volume is taken down.
    pub(crate) closed: Shutdown,
    pub(crate) meters: Mutex<Vec<Arc<Meter>>>,
    /// How many reads were refused, and the last one.
    pub(crate) refusals: Mutex<(u64, Option<RefusedRead>)>,
    pub(crate) findings: Findings,
    pub(crate) usage: ListedUsage,
    pub(crate) failures: AtomicU64,
    /// Changes whenever a host opens a queue.
    pub(crate) visit: AtomicU64,

    pub(crate) nbd_clients: AtomicUsize,
    /// Set once the volume is offered over NBD.
    pub(crate) nbd_fence: OnceLock<hazel_nbd::Fence>,
}

impl SharedState {
    /// That of a volume with no limits, which is not strict.
    pub fn new(name: Name, is_shared: bool) -> Self {
        Self {
            usage: ListedUsage::new(&name),
            name,
            is_shared,
            is_strict: false.into(),
            locks: ChangeLocks::default(),
            throttle: Arc::default(),
            is_stalled: false.into(),
            is_probed: false.into(),
            standby: Standby::default(),
            closed: Shutdown::new(),
            meters: Mutex::default(),
            refusals: Mutex::default(),
            findings: Findings::default(),
            failures: 0.into(),
            visit: u64::from_le_bytes(random_bytes()).into(),

            nbd_clients: 0.into(),
            nbd_fence: OnceLock::new(),
        }
    }

    /// Applies the settings that may change while hosts use a volume.
    pub fn configure(&self, Volume { limits, settings, attachments, .. }: &Volume) {
        self.standby.has_partner.store(attachments.iter().any(|it| it.standby), Ordering::SeqCst);
        self.throttle.set(Rates { requests: limits.iops, bytes: limits.bandwidth });
        self.is_strict.store(settings.strict, Ordering::SeqCst);
    }

    /// How many reads and changes have succeeded.
    pub(crate) fn requests(&self) -> u64 {
        let meters = self.meters.lock();
        let count = |operation| Meter::sum(meters.iter().map(|meter| &**meter), operation).requests;
        count(Operation::Read).wrapping_add(count(Operation::Write))
    }

    pub(crate) fn note_visit(&self) {
        self.visit.fetch_add(1, Ordering::SeqCst);
        self.usage.note_change();
    }
}

/// One thread's handle on a volume, as its tenant uses it.
pub struct VolumeHandle<D> {
    pub(crate) device: D,
    pub(crate) common: Arc<SharedState>,
    meter: Arc<Meter>,
}

/// The requests of an operator's command. They wait for the volume's limits here, and fail if it stays unavailable.
impl<D: SealedDevice, C: Cipher + Clone, K: Clock> VolumeHandle<Sealing<D, C, K>> {
    pub(crate) async fn read(&self, first: u64, count: usize) -> Result<Buf, IoError> {
        self.admit(count * SECTOR_SIZE).await?;
        self.read_for(&FailFast, first, count).await
    }

    pub(crate) async fn write(&self, first: u64, data: Buf, fua: bool) -> Result<(), IoError> {
        self.admit(data.len()).await?;
        self.write_for(&FailFast, first, data, fua).await
    }

    pub(crate) async fn flush(&self) -> Result<(), IoError> {
        self.admit(0).await?;
        self.flush_for(&FailFast).await
    }

    /// Waits for the volume's limits. It fails only if the volume is taken down.
    pub async fn admit(&self, bytes: usize) -> Result<(), IoError> {
        let mut turn = Turn::default();
        while !self.common.closed.is_requested() {
            let now = self.device.clock.instant();
            if self.common.throttle.lets_pass(&mut turn, now, bytes) {
                return Ok(());
            }
            self.device.clock.sleep(turn.retry_time(now).unwrap_or(now) - now).await;
        }
        Err(IoError::VolumeFailed)
    }
}

/// The gateway's own requests. They pass the volume's limits, and are not counted.
impl<D: SealedDevice, C: Cipher + Clone, K: Clock> VolumeHandle<Sealing<D, C, K>> {
    pub(crate) async fn flush_at_once(&self) -> Result<(), IoError> {
        self.device.flush().await
    }

    /// Drops this thread's copies of keys that were replaced or erased.
    pub fn refresh_keys(&self) {
        self.device.refresh_keys();
    }
}

impl<D: SealedDevice + Inspect, C: Cipher + Clone, K: Clock> Inspect for VolumeHandle<Sealing<D, C, K>> {
    fn inspect(&self, query: Query) -> impl Future<Output = Result<Buf, IoError>> {
        self.device.inspect(query)
    }
}

impl<D: SealedDevice + Inspect, C: Cipher + Clone, K: Clock> VolumeHandle<Sealing<D, C, K>> {
    /// Whether a request would get an answer now, which for a volume that has failed is an error.
    pub(crate) async fn is_available(&self) -> bool {
        !self.device.lacks_counters()
            && !self.ask::<Usage>(Query::Usage).await.is_err_and(|error| self.common.standby.is_outage(error))
    }

    pub(crate) async fn scrub(
        &self,
        offset: u64,
        scope: Scope,
        journal_searches: u32,
    ) -> Result<ScrubResponse, IoError> {
        self.device.scrub(offset, scope, journal_searches).await
    }
}

/// Requests that have had their turn under the volume's limits.
///
/// A change asks whether its asker has left only once it holds its lock. So it either lands before a newer change
/// to the same sectors, or not at all.
impl<D: SealedDevice, C: Cipher + Clone, K: Clock> VolumeHandle<Sealing<D, C, K>> {
    /// Each thread makes its own.
    pub fn new(device: Sealing<D, C, K>, common: Arc<SharedState>) -> Self {
        let meter = common.meters.lock().push_mut(Arc::default()).clone();
        Self { device, common, meter }
    }

    fn on_behalf_of<'a>(&'a self, asker: &'a impl Asker) -> impl BlockDevice {
        Asked { volume: &self.device, asker }
    }

    /// Reads whole sectors.
    pub async fn read_for(&self, asker: &impl Asker, first: u64, count: usize) -> Result<Buf, IoError> {
        let started = Instant::now();
        let read =
            self.on_behalf_of(asker).read(first, count).await.inspect_err(|error| self.report(asker, error));
        read.inspect(|data| self.meter.count(Operation::Read, data.len(), started.elapsed()))
    }

    /// Writes whole sectors. With `fua`, they are durable when it returns.
    pub async fn write_for(
        &self,
        asker: &impl Asker,
        first: u64,
        data: Buf,
        fua: bool,
    ) -> Result<(), IoError> {
        let (started, bytes) = (Instant::now(), data.len());
        let written = self.common.locks.write(&self.on_behalf_of(asker), first, data).await;
        self.finish_change(asker, written, fua, bytes, started).await
    }

    /// Writes `bytes` into one sector, from its byte `at` on.
    pub async fn patch_for(
        &self,
        asker: &impl Asker,
        sector: u64,
        at: usize,
        bytes: &[u8],
        fua: bool,
    ) -> Result<(), IoError> {
        let started = Instant::now();
        let patched = self.common.locks.patch(&self.on_behalf_of(asker), sector, at, bytes).await;
        self.finish_change(asker, patched, fua, bytes.len(), started).await
    }

    /// Gives back the space of sectors, which then read as zeroes.
    pub async fn deallocate_for(
        &self,
        asker: &impl Asker,
        sectors: Range<u64>,
        fua: bool,
    ) -> Result<(), IoError> {
        let started = Instant::now();
        let deallocated = self.common.locks.deallocate(&self.on_behalf_of(asker), sectors).await;
        self.finish_change(asker, deallocated, fua, 0, started).await
    }

    /// Makes every change that was acknowledged durable.
    pub async fn flush_for(&self, asker: &impl Asker) -> Result<(), IoError> {
        let started = Instant::now();
        let flushed = self.on_behalf_of(asker).flush().await.inspect_err(|error| self.report(asker, error));
        flushed.map(|()| self.meter.count(Operation::Flush, 0, started.elapsed()))
    }

    async fn finish_change(
        &self,
        asker: &impl Asker,
        mut outcome: Result<(), IoError>,
        fua: bool,
        bytes: usize,
        started: Instant,
    ) -> Result<(), IoError> {
        if outcome.is_ok() && !self.common.is_shared && (fua || self.common.is_strict.load(Ordering::SeqCst))
        {
            outcome = self.on_behalf_of(asker).flush().await;
        }
        outcome
            .inspect_err(|error| self.report(asker, error))
            .map(|()| self.meter.count(Operation::Write, bytes, started.elapsed()))
    }

    fn report(&self, asker: &impl Asker, error: &IoError) {
        let volume = &self.common.name;
        if let IoError::Damaged { sector, cause } = error {
            let offset = sector * SECTOR_SIZE as u64;
            let damage = damage_now(Some(offset), cause.to_string());
            let mut refusals = self.common.refusals.lock();
            *refusals =
                (refusals.0 + 1, Some(RefusedRead { offset, cause: cause.to_string(), time: damage.time }));
            drop(refusals);
            self.common.findings.add_damage(damage);
            if let Some(suppressed) = DAMAGE.admit() {
                tracing::error!(?volume, byte_offset = offset, suppressed, "{error}");
            }
        } else if *error != IoError::Unavailable || !asker.has_left() {
            self.common.failures.fetch_add(1, Ordering::Relaxed);
            if let Some(suppressed) = FAILURES.admit() {
                tracing::warn!(?volume, suppressed, "a request failed: {error}");
            }
        }
    }
}
