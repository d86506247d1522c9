//! Leases: ranges of nonce counters that one holder alone may use.

use crate::{KeyId, LeaseId};

/// Counters have 58 bits.
pub const COUNTER_LIMIT: u64 = 1 << 58;

/// A range of counters, all below [`COUNTER_LIMIT`]. It may be empty.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct CounterRange {
    start: u64,
    end: u64,
}

impl CounterRange {
    /// The counters `start..end`, if that is a range of counters.
    pub fn new(start: u64, end: u64) -> Option<Self> {
        (start <= end && end <= COUNTER_LIMIT).then_some(Self { start, end })
    }

    /// The first counter.
    pub fn start(self) -> u64 {
        self.start
    }

    /// One past the last counter.
    pub fn end(self) -> u64 {
        self.end
    }

    /// How many counters there are.
    pub fn len(self) -> u64 {
        self.end - self.start
    }

    /// Whether there are none.
    pub fn is_empty(self) -> bool {
        self.start == self.end
    }

    /// Removes and returns the first `count` counters, if there are that many.
    pub fn take(&mut self, count: u64) -> Option<Self> {
        let end = self.start.checked_add(count).filter(|&end| end <= self.end)?;
        Some(Self { start: std::mem::replace(&mut self.start, end), end })
    }
}

/// The right to use some counters under one key ID. It cannot be cloned, as two copies would repeat nonces.
#[derive(Debug, PartialEq, Eq)]
pub struct Lease {
    /// Names the lease when its rest is returned.
    pub id: LeaseId,
    /// The key ID that the counters belong to.
    pub key_id: KeyId,
    /// The counters not used yet.
    pub counters: CounterRange,
}

/// Why the broker gave no lease or took none back.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum LeaseError {
    /// Trying again later may work.
    #[error("the key broker is unreachable: {0}")]
    Unreachable(String),
    /// The broker answered, but could not write to its store, as on a full file system.
    #[error("the key broker cannot record a lease: {0}")]
    NotRecorded(String),
    /// The broker answered no.
    #[error("the key broker refused: {0}")]
    Refused(String),
}

/// Where the leases of one key domain come from.
pub trait LeaseSource {
    /// Gets counters that nobody else has had.
    async fn lease(&self) -> Result<Lease, LeaseError>;

    /// Gives back the unused rest of a lease.
    async fn give_back(&self, rest: Lease) -> Result<(), LeaseError>;
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn taking_never_hands_out_a_counter_twice_or_past_the_end() {
        let mut range = CounterRange::new(10, 15).unwrap();
        assert_eq!(range.take(3), CounterRange::new(10, 13));
        assert_eq!(range.take(3), None);
        assert_eq!(range.take(u64::MAX), None);
        assert_eq!(range.take(2), CounterRange::new(13, 15));
        assert!(range.is_empty());
    }

    #[test]
    fn ranges_stay_within_the_nonce() {
        assert_eq!(CounterRange::new(0, COUNTER_LIMIT + 1), None);
        assert_eq!(CounterRange::new(2, 1), None);
    }
}
