//! Turns a device of sealed sectors into one of plaintext.

use std::cell::RefCell;
use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::Duration;

use hazel_buf::{Buf, SharedBuf};
use hazel_core::{
    Asker, BlockDevice, Cipher, Clock, Damage, FailFast, Inspect, IoError, KeyId, MAX_SECTORS, MAX_TRANSFER,
    Query, SECTOR_SIZE, Seal, SealState, SealedDevice, Tag, Version, VolumeKeys,
};
use parking_lot::Mutex;
use zerocopy::FromZeros;

use crate::{KeyRing, LeasePool};

const HOLD_INTERVAL: Duration = Duration::from_millis(50);

/// What it takes to seal and open a volume's sectors.
pub struct Secrets {
    keys: Mutex<Option<VolumeKeys>>,
    /// Rises when they are replaced, so that a request can tell without a lock.
    edition: AtomicU64,
    leases: Arc<LeasePool>,
    /// Set while the broker lacks the current key. What was sealed then would be lost with this process.
    is_held_back: AtomicBool,
}

impl Secrets {
    /// A volume's keys, and the counters of its device.
    pub fn new(keys: VolumeKeys, leases: Arc<LeasePool>) -> Self {
        Self { keys: Some(keys).into(), ..Self::without_keys(leases) }
    }

    /// Those of a volume whose keys have yet to be fetched.
    pub fn without_keys(leases: Arc<LeasePool>) -> Self {
        Self { keys: None.into(), edition: 1.into(), leases, is_held_back: false.into() }
    }

    /// Replaces the keys, or erases them. Each thread drops its own copies at its next request.
    pub fn replace(&self, keys: Option<VolumeKeys>) {
        self.is_held_back.fetch_and(keys.is_some(), Ordering::SeqCst);
        *self.keys.lock() = keys;
        self.edition.fetch_add(1, Ordering::SeqCst);
    }

    pub(crate) fn keys(&self) -> Option<VolumeKeys> {
        self.keys.lock().clone()
    }

    /// Makes writes wait, or lets them go on.
    pub(crate) fn hold_back(&self, is_held_back: bool) {
        self.is_held_back.store(is_held_back, Ordering::SeqCst);
    }

    pub(crate) fn is_held_back(&self) -> bool {
        self.is_held_back.load(Ordering::SeqCst)
    }

    pub(crate) fn has(&self, keys: &VolumeKeys) -> bool {
        self.keys.lock().as_ref() == Some(keys)
    }
}

/// One thread's plaintext view of a volume.
pub struct Sealing<D, C: Cipher, K> {
    pub(crate) device: D,
    cipher: C,
    secrets: Option<Arc<Secrets>>,
    /// With the edition that it was made from.
    ring: RefCell<(u64, Option<Rc<KeyRing<C>>>)>,
    pub(crate) clock: K,
    time_limit: Duration,
}

impl<D: SealedDevice, C: Cipher + Clone, K: Clock> Sealing<D, C, K> {
    /// Without `secrets`, data passes through unprotected. A write waits up to `time_limit` for a lease.
    pub fn new(device: D, cipher: C, secrets: Option<Arc<Secrets>>, clock: K, time_limit: Duration) -> Self {
        Self { device, cipher, secrets, ring: RefCell::default(), clock, time_limit }
    }

    /// Takes up the newest keys, and drops this thread's copies of the others.
    pub fn refresh_keys(&self) {
        let Some(secrets) = &self.secrets else { return };
        let (edition, mut ring) = (secrets.edition.load(Ordering::SeqCst), self.ring.borrow_mut());
        if ring.0 != edition {
            *ring = (
                edition,
                secrets.keys.lock().clone().map(|keys| KeyRing::new(self.cipher.clone(), keys).into()),
            );
        }
    }

    /// The newest keys, unless the volume has no protection. It fails once they are erased.
    pub(crate) fn ring(&self) -> Result<Option<Rc<KeyRing<C>>>, IoError> {
        self.refresh_keys();
        self.secrets.as_ref().map(|_| self.ring.borrow().1.clone().ok_or(IoError::VolumeFailed)).transpose()
    }

    /// Reads sectors, and their seals. Damage is looked for in all copies, or else only in the one that is read.
    pub(crate) async fn read_sealed(
        &self,
        first: u64,
        seals: &mut [Seal],
        mut of_all_copies: bool,
    ) -> Result<Buf, IoError> {
        let mut retried = false;
        loop {
            match self.read_once(first, seals, of_all_copies).await {
                // The damage may have happened on the way, and another copy may be whole.
                Err(IoError::Damaged { .. }) if !retried => (retried, of_all_copies) = (true, true),
                outcome => return outcome,
            }
        }
    }

    async fn read_once(&self, first: u64, seals: &mut [Seal], of_all_copies: bool) -> Result<Buf, IoError> {
        let data = match of_all_copies {
            // Boxed, or every read would carry room for both.
            true => Box::pin(self.device.read_all_copies(first, seals)).await?,
            false => self.device.read(first, seals).await?,
        };
        // Only now, so that it has the key of whatever was written meanwhile.
        let ring = self.ring()?;
        let damaged = |index: usize, cause| IoError::Damaged { sector: first + index as u64, cause };
        let obstacle = |(index, seal): (usize, &Seal)| match seal.state() {
            SealState::Lost => Some(damaged(index, Damage::Lost)),
            _ if ring.as_ref().is_some_and(|ring| ring.lacks_key_of(seal)) => {
                Some(damaged(index, Damage::NoKey))
            }
            _ => None,
        };
        if let Some(error) = seals.iter().enumerate().find_map(obstacle) {
            return Err(error);
        }
        let Some(ring) = ring else { return Ok(data) };
        let job = |index: usize| ring.job(first + index as u64, &seals[index]);
        ring.cipher.open(job, data).await.map_err(|index| damaged(index, Damage::Mismatch))
    }

    /// Whether a write might have to wait for a lease.
    pub(crate) fn lacks_counters(&self) -> bool {
        self.secrets.as_ref().is_some_and(|secrets| secrets.leases.is_short() || secrets.is_held_back())
    }

    async fn await_counters(
        &self,
        asker: &impl Asker,
        secrets: &Secrets,
        counters: &mut [u64],
    ) -> Result<KeyId, IoError> {
        loop {
            let taken = async {
                while secrets.is_held_back() {
                    self.clock.sleep(HOLD_INTERVAL).await;
                }
                secrets.leases.take(counters).await
            };
            match self.clock.timeout(self.time_limit, taken).await {
                Ok(outcome) => return outcome,
                Err(_) if asker.outwaits_outages() && !asker.has_left() => {}
                Err(_) => return Err(IoError::Unavailable),
            }
        }
    }

    /// Returns what to store, and the part of `seals` that it has filled in.
    ///
    /// Every write takes new counters, even one that repeats an earlier one: its bytes may differ.
    pub(crate) async fn seal<'a>(
        &self,
        asker: &impl Asker,
        first: u64,
        data: Buf,
        seals: &'a mut [Seal; MAX_TRANSFER],
    ) -> Result<(SharedBuf, &'a [Seal]), IoError> {
        if !data.len().is_multiple_of(SECTOR_SIZE) {
            return Err(IoError::OutOfRange);
        }
        let seals = &mut seals[..check_range(first, data.len() / SECTOR_SIZE)?];
        let Some(secrets) = self.secrets.as_deref() else { return Ok((data.freeze(), seals)) };
        let counters = &mut [0; MAX_TRANSFER][..seals.len()];
        let key_id = match if secrets.is_held_back() { None } else { secrets.leases.try_take(counters) } {
            Some(key_id) => key_id,
            None => Box::pin(self.await_counters(asker, secrets, counters)).await?,
        };
        let ring = self.ring()?.ok_or(IoError::VolumeFailed)?;
        let generation = ring.keys.current();
        let key = ring.key(generation, key_id).expect("the current generation has a key");
        let version = |index: usize| Version { generation, key_id, counter: counters[index] };
        let tags = &mut [Tag::default(); MAX_TRANSFER][..seals.len()];
        let data =
            ring.cipher.seal(&key, |index| version(index).nonce(first + index as u64), data, tags).await;
        for (index, (seal, tag)) in seals.iter_mut().zip(tags).enumerate() {
            *seal = Seal::new(version(index), *tag);
        }
        Ok((data.freeze(), seals))
    }
}

impl<D: Inspect, C: Cipher, K> Inspect for Sealing<D, C, K> {
    fn inspect(&self, query: Query) -> impl Future<Output = Result<Buf, IoError>> {
        self.device.inspect(query)
    }
}

/// Past [`MAX_SECTORS`], two sectors would share a nonce.
fn check_range(first: u64, count: usize) -> Result<usize, IoError> {
    let valid = (1..=MAX_TRANSFER).contains(&count) && first <= MAX_SECTORS - count as u64;
    valid.then_some(count).ok_or(IoError::OutOfRange)
}

impl<D: SealedDevice, C: Cipher + Clone, K: Clock> BlockDevice for Sealing<D, C, K> {
    async fn read(&self, first: u64, count: usize) -> Result<Buf, IoError> {
        self.read_sealed(first, &mut [Seal::LOST; MAX_TRANSFER][..check_range(first, count)?], false).await
    }

    async fn write(&self, first: u64, data: Buf) -> Result<(), IoError> {
        let seals = &mut [Seal::new_zeroed(); MAX_TRANSFER];
        let (data, seals) = self.seal(&FailFast, first, data, seals).await?;
        self.device.write(first, data, seals).await
    }

    fn deallocate(&self, sectors: Range<u64>) -> impl Future<Output = Result<(), IoError>> {
        self.device.deallocate(sectors)
    }

    async fn flush(&self) -> Result<(), IoError> {
        self.device.flush().await.map(drop)
    }
}
