//! Leasing counters so that none is used twice. No I/O: the store and the random numbers are passed in.
//!
//! Nothing is ever read back from the store. Each start draws a random key ID and first range for each
//! key domain, 62 bits together, and from then on memory is the authority. So a store that was rolled back,
//! damaged or lost cannot make a nonce repeat.

mod free_list;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, VecDeque};
use std::io;

use hazel_catalog::Refusal;
use hazel_control::{BrokerError, Fingerprint};
use hazel_core::{COUNTER_LIMIT, CounterRange, KeyDomain, KeyId, Lease, LeaseId};
use hazel_service::Causes;
use serde::{Deserialize, Serialize};

use self::free_list::FreeList;

/// 1 TiB of writes.
const FULL_LEASE: u64 = 1 << 28;
/// Holders that crash never return their leases. Past this, a key domain's oldest is forgotten, which
/// only burns its rest.
const MAX_OPEN_PER_DOMAIN: usize = 1024;

/// How many counters a lease has: 2^28 by default, and never more.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "u64")]
pub struct LeaseSize(u64);

/// A number that is no [`LeaseSize`].
#[derive(Debug, thiserror::Error)]
#[error("a lease has 1 to {FULL_LEASE} counters, not {0}")]
pub struct BadLeaseSize(u64);

impl LeaseSize {
    pub(crate) fn is_default(&self) -> bool {
        *self == Self::default()
    }
}

impl Default for LeaseSize {
    fn default() -> Self {
        Self(FULL_LEASE)
    }
}

impl TryFrom<u64> for LeaseSize {
    type Error = BadLeaseSize;

    fn try_from(counters: u64) -> Result<Self, BadLeaseSize> {
        if (1..=FULL_LEASE).contains(&counters) { Ok(Self(counters)) } else { Err(BadLeaseSize(counters)) }
    }
}

/// An open lease, as it was given out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LeaseRecord {
    /// Names the lease.
    pub id: LeaseId,
    /// The key domain that it is for.
    pub domain: KeyDomain,
    /// The gateway that alone may return it.
    pub holder: Fingerprint,
    /// The key ID that its counters belong to.
    pub key_id: KeyId,
    /// All its counters.
    pub counters: CounterRange,
}

impl LeaseRecord {
    /// `domain[16] holder[32] key_id:u32 start:u64 end:u64`, little-endian.
    pub(crate) fn encode(&self) -> Vec<u8> {
        let bounds = [self.counters.start(), self.counters.end()].map(u64::to_le_bytes);
        [&self.domain.to_bytes()[..], &self.holder.0, &self.key_id.0.to_le_bytes(), bounds.as_flattened()]
            .concat()
    }
}

/// Where open leases are recorded. Each method returns once its change is durable.
///
/// The first call is [`replace_all`](Self::replace_all), and so is the next call after any failure.
pub trait LeaseStore {
    /// Makes `records` all that the store holds.
    fn replace_all(&mut self, records: &[LeaseRecord]) -> io::Result<()>;

    /// Adds a record.
    fn insert(&mut self, record: &LeaseRecord) -> io::Result<()>;

    /// Removes a record.
    fn remove(&mut self, lease: LeaseId) -> io::Result<()>;
}

impl LeaseStore for Box<dyn LeaseStore + Send> {
    fn replace_all(&mut self, records: &[LeaseRecord]) -> io::Result<()> {
        (**self).replace_all(records)
    }

    fn insert(&mut self, record: &LeaseRecord) -> io::Result<()> {
        (**self).insert(record)
    }

    fn remove(&mut self, lease: LeaseId) -> io::Result<()> {
        (**self).remove(lease)
    }
}

/// The leases of one run of the broker. Dropping it is the same as killing the broker.
#[derive(Debug)]
pub struct Leases<S, R> {
    store: S,
    /// Whether the store holds exactly the leases in `open`.
    in_step: bool,
    /// Why the last write to it failed, if it did.
    problem: Option<String>,
    random: R,
    size: LeaseSize,
    domains: BTreeMap<KeyDomain, Counters>,
    open: BTreeMap<LeaseId, LeaseRecord>,
}

#[derive(Debug)]
struct Counters {
    key_id: KeyId,
    free: FreeList,
    open_oldest_first: VecDeque<LeaseId>,
}

impl Counters {
    fn new(random: [u8; 16]) -> Self {
        let [k0, k1, k2, k3, r0, r1, r2, r3, ..] = random;
        let first_range = u64::from(u32::from_le_bytes([r0, r1, r2, r3])) % (COUNTER_LIMIT / FULL_LEASE);
        Self {
            key_id: KeyId(u32::from_le_bytes([k0, k1, k2, k3])),
            free: FreeList::new(first_range * FULL_LEASE),
            open_oldest_first: VecDeque::new(),
        }
    }
}

impl<S: LeaseStore, R: FnMut() -> [u8; 16]> Leases<S, R> {
    /// Starts a run and retires the records of earlier ones, now or as soon as the store can be written.
    /// `random` must never replay what it gave to an earlier run.
    pub fn start(store: S, random: R, size: LeaseSize) -> Self {
        let mut leases = Self {
            store,
            in_step: false,
            problem: None,
            random,
            size,
            domains: BTreeMap::new(),
            open: BTreeMap::new(),
        };
        if let Err(error) = leases.record(|_| Ok(())) {
            tracing::warn!(cause = %Causes(&error), "cannot record leases; writes will fail until that is mended");
        }
        leases
    }

    /// Records a lease of counters that nobody has used, and then gives it out.
    pub fn lease(&mut self, holder: Fingerprint, domain: KeyDomain) -> Result<Lease, BrokerError> {
        let id = LeaseId::from_bytes((self.random)());
        let size = self.size.0;
        let state = self.domain(domain);
        let used_up = || {
            BrokerError::from(Refusal::no_space(format!(
                "key domain {domain} has used up its counters; restart the broker"
            )))
        };
        let (key_id, counters) = (state.key_id, state.free.take(size).ok_or_else(used_up)?);
        let record = LeaseRecord { id, domain, holder, key_id, counters };
        if let Err(error) = self.record(|store| store.insert(&record)) {
            self.domain(domain).free.put(counters);
            return Err(BrokerError::NotRecorded(Causes(&error).to_string()));
        }
        self.open.insert(id, record);
        let queue = &mut self.domain(domain).open_oldest_first;
        queue.push_back(id);
        if queue.len() > MAX_OPEN_PER_DOMAIN {
            let oldest = queue[0];
            self.close(domain, oldest);
        }
        Ok(Lease { id, key_id, counters })
    }

    /// Ends a lease and frees its unused `rest`, and says whether it did. A lease that has ended, is another's or is of
    /// another run is ignored, so a return may be repeated. A rest that is no part of its lease is refused.
    pub fn give_back(&mut self, holder: Fingerprint, rest: Lease) -> Result<bool, BrokerError> {
        let open = self.open.get(&rest.id).filter(|record| record.holder == holder);
        let Some(&LeaseRecord { id, domain, key_id, counters, .. }) = open else { return Ok(false) };
        if rest.key_id != key_id
            || rest.counters.start() < counters.start()
            || rest.counters.end() > counters.end()
        {
            return Err(Refusal::invalid(format!("the returned counters are not part of lease {id}")).into());
        }
        self.close(domain, id);
        self.domain(domain).free.put(rest.counters);
        Ok(true)
    }

    /// Forgets all that this run has drawn and given out, as a new run would. A copy of it may have gone on from here.
    pub(crate) fn restart(&mut self) {
        self.domains.clear();
        self.open.clear();
        self.in_step = false;
    }

    pub(crate) fn problem(&self) -> Option<&str> {
        self.problem.as_deref()
    }

    /// Brings the store into step, if it has failed and works again.
    pub(crate) fn catch_up(&mut self) {
        if self.problem.is_some() {
            // The failure is kept as the problem.
            let _ = self.record(|_| Ok(()));
        }
    }

    pub(crate) fn open_count(&self) -> usize {
        self.open.len()
    }

    fn domain(&mut self, domain: KeyDomain) -> &mut Counters {
        self.domains.entry(domain).or_insert_with(|| Counters::new((self.random)()))
    }

    fn close(&mut self, domain: KeyDomain, lease: LeaseId) {
        self.open.remove(&lease);
        self.domain(domain).open_oldest_first.retain(|&open| open != lease);
        // A record that stays behind does no harm, and goes when the store is next brought into step.
        self.in_step = self.in_step && self.store.remove(lease).is_ok();
    }

    fn record(&mut self, change: impl FnOnce(&mut S) -> io::Result<()>) -> io::Result<()> {
        let records = || self.open.values().copied().collect::<Vec<_>>();
        let caught_up = if self.in_step { Ok(()) } else { self.store.replace_all(&records()) };
        let outcome = caught_up.and_then(|()| change(&mut self.store));
        self.in_step = outcome.is_ok();
        self.problem = outcome.as_ref().err().map(|error| Causes(error).to_string());
        outcome
    }
}
