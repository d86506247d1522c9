//! The nonce counters that this process may use. They live in memory only, so a crash burns them and nothing
//! can hand them out twice.

use std::collections::VecDeque;
use std::time::Duration;

use hazel_core::{Clock, IoError, KeyId, Lease, LeaseError, LeaseSource, MAX_TRANSFER};
use parking_lot::Mutex;
use tokio::sync::Notify;

const RETRY: Duration = Duration::from_millis(250);

/// The leases of one device, shared by all its volumes and threads.
#[derive(Default)]
pub struct LeasePool {
    state: Mutex<State>,
    /// For writers.
    refilled: Notify,
    /// For the task that fetches leases.
    drained: Notify,
}

#[derive(Default)]
struct State {
    leases: VecDeque<Lease>,
    /// Whether the broker's last answer was that its own disk is full.
    broker_full: bool,
    closed: bool,
    /// How often the leases were discarded.
    discards: u64,
}

impl State {
    /// Fills `counters` from leases of one key ID.
    fn take(&mut self, counters: &mut [u64]) -> Option<KeyId> {
        let key_id = loop {
            let key_id = self.leases.front()?.key_id;
            let alike = self.leases.iter().take_while(|lease| lease.key_id == key_id);
            let (count, total) =
                alike.fold((0, 0), |(count, total), lease| (count + 1, total + lease.counters.len()));
            if total >= counters.len() as u64 {
                break key_id;
            }
            if count == self.leases.len() {
                return None;
            }
            // Too few to use, and no more will come: the broker has restarted since.
            self.leases.drain(..count);
        };
        for counter in counters {
            let lease = self.leases.front_mut()?;
            *counter = lease.counters.take(1)?.start();
            self.leases.pop_front_if(|lease| lease.counters.is_empty());
        }
        Some(key_id)
    }

    /// A whole lease is kept in reserve, so that a broker can be down for long before a write has to wait.
    fn wants_more(&self) -> bool {
        let newest = self.leases.back().map(|lease| lease.key_id);
        let usable = self.leases.iter().rev().take_while(|lease| Some(lease.key_id) == newest);
        self.leases.len() < 2 || usable.map(|lease| lease.counters.len()).sum::<u64>() < MAX_TRANSFER as u64
    }
}

impl LeasePool {
    /// Takes counters that were never used and never will be again, if there are enough at hand.
    pub(crate) fn try_take(&self, counters: &mut [u64]) -> Option<KeyId> {
        let mut state = self.state.lock();
        let key_id = state.take(counters);
        if state.wants_more() {
            self.drained.notify_one();
        }
        key_id
    }

    /// Whether the largest write would have to wait for the broker.
    pub(crate) fn is_short(&self) -> bool {
        let state = self.state.lock();
        let at_hand: u64 = state.leases.iter().map(|lease| lease.counters.len()).sum();
        !state.broker_full && at_hand < MAX_TRANSFER as u64
    }

    /// Waits for counters, unless the broker has no room to record a lease.
    pub(crate) async fn take(&self, counters: &mut [u64]) -> Result<KeyId, IoError> {
        loop {
            let refilled = self.refilled.notified();
            match self.try_take(counters) {
                Some(key_id) => return Ok(key_id),
                None if self.state.lock().broker_full => return Err(IoError::NoSpace),
                None => refilled.await,
            }
        }
    }

    /// Fetches leases ahead of need, until the pool is closed.
    pub async fn keep_filled(&self, source: &impl LeaseSource, clock: &impl Clock) {
        let mut last_error = None;
        loop {
            let (closed, wanted) = {
                let state = self.state.lock();
                (state.closed, state.wants_more())
            };
            match (closed, wanted) {
                (true, _) => return,
                (_, false) => self.drained.notified().await,
                (_, true) => {
                    let error = self.fetch(source).await.err();
                    if let Some(error) = &error {
                        if last_error.as_ref() != Some(error) {
                            tracing::warn!(
                                "no new lease for now, so writes will stop once this one is used: {error}"
                            );
                        }
                        clock.sleep(RETRY).await;
                    }
                    last_error = error;
                }
            }
        }
    }

    async fn fetch(&self, source: &impl LeaseSource) -> Result<(), LeaseError> {
        let discards = self.state.lock().discards;
        let answer = source.lease().await;
        let mut state = self.state.lock();
        state.broker_full = matches!(answer, Err(LeaseError::NotRecorded(_)));
        self.refilled.notify_waiters();
        let lease = answer?;
        if !state.closed && state.discards == discards && !lease.counters.is_empty() {
            state.leases.push_back(lease);
        }
        Ok(())
    }

    /// Forgets the leases at hand, and any that is on its way. None is given back, since a copy of this process may have
    /// used it.
    pub fn discard(&self) {
        let mut state = self.state.lock();
        state.leases.clear();
        state.discards += 1;
        self.drained.notify_one();
    }

    /// Stops handing out counters, and gives the unused ones back.
    pub async fn close(&self, source: &impl LeaseSource) {
        let leases = {
            let mut state = self.state.lock();
            state.closed = true;
            std::mem::take(&mut state.leases)
        };
        self.drained.notify_one();
        for lease in leases {
            if let Err(error) = source.give_back(lease).await {
                tracing::debug!("a lease is burnt instead of returned: {error}");
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use hazel_core::{CounterRange, LeaseId};
    use proptest::prelude::*;

    use super::*;

    /// Each of its leases has a key ID of its own, and takes one poll to arrive.
    #[derive(Default)]
    struct Broker(std::cell::Cell<u32>);

    impl LeaseSource for Broker {
        async fn lease(&self) -> Result<Lease, LeaseError> {
            let key_id = KeyId(self.0.replace(self.0.get() + 1));
            futures_lite::future::yield_now().await;
            Ok(Lease {
                id: LeaseId::from_bytes([0; 16]),
                key_id,
                counters: CounterRange::new(0, 99).unwrap(),
            })
        }

        async fn give_back(&self, rest: Lease) -> Result<(), LeaseError> {
            panic!("lease {:?} was given back", rest.key_id)
        }
    }

    #[test]
    fn a_discard_covers_the_lease_that_is_on_its_way() {
        futures_lite::future::block_on(async {
            let (pool, broker) = (LeasePool::default(), Broker::default());
            pool.fetch(&broker).await.unwrap();
            futures_lite::future::zip(pool.fetch(&broker), async { pool.discard() }).await.0.unwrap();
            assert_eq!(pool.try_take(&mut [0]), None);
            pool.fetch(&broker).await.unwrap();
            assert_eq!(pool.try_take(&mut [0]), Some(KeyId(2)));
            pool.discard();
            pool.close(&broker).await;
        });
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn a_pool_that_wants_no_more_serves_any_write_with_new_counters(
            sizes in prop::collection::vec((1..50u64, prop::bool::weighted(0.1)), 1..30),
            writes in prop::collection::vec(1..=MAX_TRANSFER, 1..30),
        ) {
            let (mut state, mut used) = (State::default(), BTreeSet::new());
            let (mut supply, mut key_id, mut next) = (sizes.into_iter().chain(std::iter::repeat((40, false))), 0, 0);
            for count in writes {
                while state.wants_more() {
                    let (size, restarted) = supply.next().unwrap();
                    (key_id, next) = if restarted { (key_id + 1, 0) } else { (key_id, next) };
                    let counters = CounterRange::new(next, next + size).unwrap();
                    state.leases.push_back(Lease { id: LeaseId::from_bytes([0; 16]), key_id: KeyId(key_id), counters });
                    next += size;
                }
                let mut counters = vec![0; count];
                let key_id = state.take(&mut counters).unwrap();
                prop_assert!(counters.into_iter().all(|counter| used.insert((key_id, counter))));
            }
        }
    }
}
