//! 64 clients that lease, use and return counters, and a ledger that fails on any that is used twice.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::thread;
use std::time::Duration;

use futures_lite::future::block_on;
use hazel_control::{Broker, BrokerError, Role};
use hazel_core::{DeviceId, KeyDomain, KeyId, Lease, random_bytes};
use hazel_service::Address;
use hazel_tests::wait_for;
use parking_lot::Mutex;

use crate::deployment::Deployment;

const CLIENTS: usize = 64;

pub(crate) struct Writers {
    ledger: Mutex<Ledger>,
    rounds: [AtomicU64; CLIENTS],
    stop: AtomicBool,
}

#[derive(Default)]
pub(crate) struct Ledger {
    used: BTreeSet<(KeyId, u64)>,
    offered_back: BTreeSet<(KeyId, u64)>,
}

impl Ledger {
    /// Each run of a broker has its own.
    pub(crate) fn key_ids(&self) -> usize {
        self.used.iter().map(|(key_id, _)| key_id).collect::<BTreeSet<_>>().len()
    }
}

fn nonces(lease: &Lease) -> impl Iterator<Item = (KeyId, u64)> {
    (lease.counters.start()..lease.counters.end()).map(|counter| (lease.key_id, counter))
}

fn copy(&Lease { id, key_id, counters }: &Lease) -> Lease {
    Lease { id, key_id, counters }
}

/// Ends the clients when the events end, even by a panic.
struct StopOnDrop<'a>(&'a AtomicBool);

impl Drop for StopOnDrop<'_> {
    fn drop(&mut self) {
        self.0.store(true, SeqCst);
    }
}

impl Writers {
    /// The clients start at different brokers. The deployment's leases must be small.
    pub(crate) fn during(deployment: &Deployment, brokers: &[Address], events: impl FnOnce(&Self)) -> Ledger {
        let this =
            Self { ledger: Mutex::default(), rounds: [const { AtomicU64::new(0) }; _], stop: false.into() };
        let (gateway, mut brokers) = (deployment.identity(Role::Local), brokers.to_vec());
        thread::scope(|scope| {
            let (_stop, this) = (StopOnDrop(&this.stop), &this);
            for rounds in &this.rounds {
                brokers.rotate_left(1);
                let broker = Broker::remote(&brokers, &gateway).unwrap();
                scope.spawn(move || this.write(&broker, deployment.device, rounds));
            }
            this.make_progress();
            events(this);
        });
        let ledger = this.ledger.into_inner();
        assert!(!ledger.used.is_disjoint(&ledger.offered_back), "no returned counter was ever leased again");
        ledger
    }

    /// Waits until every client has got a lease that it asked for after this call began.
    #[track_caller]
    pub(crate) fn make_progress(&self) {
        let before = self.rounds.each_ref().map(|rounds| rounds.load(SeqCst));
        wait_for("every client to get leases", || {
            assert!(!self.stop.load(SeqCst), "a client has failed");
            self.rounds.iter().zip(before).all(|(rounds, before)| rounds.load(SeqCst) >= before + 2)
        });
    }

    /// It holds some leases back, so that they are returned to another run or another broker. It repeats each return
    /// a round later, as a delayed call would, when another client may have used that rest.
    fn write(&self, broker: &Broker, device: DeviceId, rounds: &AtomicU64) {
        let (_stop, mut held, mut returned) = (StopOnDrop(&self.stop), None, None);
        while !self.stop.load(SeqCst) {
            let Some(mut lease) = unless_unreachable(block_on(broker.lease(KeyDomain::of(device)))) else {
                continue;
            };
            let [count, choice] = random_bytes();
            let used = lease.counters.take(u64::from(count) % (lease.counters.len() + 1)).unwrap();
            for nonce in nonces(&Lease { counters: used, ..copy(&lease) }) {
                assert!(self.ledger.lock().used.insert(nonce), "{nonce:?} has repeated");
            }
            rounds.fetch_add(1, SeqCst);
            if let Some(again) = returned.take() {
                unless_unreachable(block_on(broker.return_lease(again)));
            }
            if let Some(rest) = if choice % 2 == 0 { held.replace(lease) } else { Some(lease) } {
                self.ledger.lock().offered_back.extend(nonces(&rest));
                returned = Some(copy(&rest));
                unless_unreachable(block_on(broker.return_lease(rest)));
            }
        }
    }
}

fn unless_unreachable<T>(outcome: Result<T, BrokerError>) -> Option<T> {
    if matches!(outcome, Err(BrokerError::Unreachable(_))) {
        thread::sleep(Duration::from_millis(400));
        return None;
    }
    Some(outcome.unwrap())
}
