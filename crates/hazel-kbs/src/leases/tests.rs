use std::cell::RefCell;
use std::rc::Rc;

use proptest::prelude::*;
use proptest::sample::Index;
use proptest::test_runner::RngSeed;

use super::*;

const SIZE: u64 = 8;
const HOLDER: Fingerprint = Fingerprint([1; 32]);
const DOMAINS: [KeyDomain; 2] = [KeyDomain::from_bytes([1; 16]), KeyDomain::from_bytes([2; 16])];

type Records = BTreeMap<LeaseId, LeaseRecord>;

/// Like `sled`, it stays broken after a failure until it is replaced.
#[derive(Debug, Default)]
struct Disk {
    records: Records,
    full: bool,
    broken: bool,
}

type Store = Rc<RefCell<Disk>>;

fn write(store: &Store, change: impl FnOnce(&mut Records)) -> io::Result<()> {
    let mut disk = store.borrow_mut();
    assert!(!disk.broken, "a failed store was used before it was replaced");
    // A write that fails may have landed all the same.
    change(&mut disk.records);
    disk.broken = disk.full;
    if disk.full { Err(io::ErrorKind::StorageFull.into()) } else { Ok(()) }
}

impl LeaseStore for Store {
    fn replace_all(&mut self, records: &[LeaseRecord]) -> io::Result<()> {
        self.borrow_mut().broken = false;
        write(self, |stored| *stored = records.iter().map(|record| (record.id, *record)).collect())
    }

    fn insert(&mut self, record: &LeaseRecord) -> io::Result<()> {
        write(self, |stored| _ = stored.insert(record.id, *record))
    }

    fn remove(&mut self, lease: LeaseId) -> io::Result<()> {
        write(self, |stored| _ = stored.remove(&lease))
    }
}

fn start(store: &Store, run: usize) -> Leases<Store, impl FnMut() -> [u8; 16] + use<>> {
    let mut stream = blake3::Hasher::new().update(&run.to_le_bytes()).finalize_xof();
    let random = move || {
        let mut bytes = [0; 16];
        stream.fill(&mut bytes);
        bytes
    };
    Leases::start(store.clone(), random, LeaseSize(SIZE))
}

fn copy(lease: &Lease) -> Lease {
    Lease { id: lease.id, key_id: lease.key_id, counters: lease.counters }
}

#[derive(Clone, Debug)]
enum Step {
    Lease(Index),
    Return { lease: Index, used: u64 },
    RepeatReturn(Index),
    ReturnTooMuch(Index),
    Restart,
    Backup,
    Restore,
    Full(bool),
}

fn step() -> impl Strategy<Value = Step> {
    prop_oneof![
        10 => any::<Index>().prop_map(Step::Lease),
        8 => (any::<Index>(), prop_oneof![Just(0), 0..=SIZE]).prop_map(|(lease, used)| Step::Return { lease, used }),
        4 => any::<Index>().prop_map(Step::RepeatReturn),
        2 => any::<Index>().prop_map(Step::ReturnTooMuch),
        1 => Just(Step::Restart),
        1 => Just(Step::Backup),
        1 => Just(Step::Restore),
        2 => prop::bool::weighted(0.3).prop_map(Step::Full),
    ]
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(3), failure_persistence: None, ..ProptestConfig::default()
    })]

    #[test]
    fn no_counter_is_leased_while_it_is_held_or_after_it_was_used(steps in prop::collection::vec(step(), 0..150)) {
        let store = Store::default();
        let mut leases = start(&store, usize::MAX);
        let mut taken = std::collections::BTreeSet::new();
        let (mut held, mut returned, mut backup) = (Vec::new(), Vec::new(), Records::new());
        for (now, step) in steps.into_iter().enumerate() {
            match step {
                Step::Lease(domain) => {
                    let domain = *domain.get(&DOMAINS);
                    let outcome = leases.lease(HOLDER, domain);
                    prop_assert_eq!(outcome.is_err(), store.borrow().full);
                    let Ok(lease) = outcome else { continue };
                    prop_assert_eq!(lease.counters.len(), SIZE);
                    prop_assert_eq!(store.borrow().records[&lease.id].counters, lease.counters);
                    for counter in lease.counters.start()..lease.counters.end() {
                        prop_assert!(taken.insert((domain, lease.key_id, counter)));
                    }
                    held.push((domain, lease));
                }
                Step::Return { lease, used } if !held.is_empty() => {
                    let (domain, mut rest) = held.swap_remove(lease.index(held.len()));
                    returned.push(copy(&rest));
                    rest.counters.take(used).unwrap();
                    for counter in rest.counters.start()..rest.counters.end() {
                        taken.remove(&(domain, rest.key_id, counter));
                    }
                    prop_assert!(leases.give_back(HOLDER, rest).is_ok());
                }
                Step::RepeatReturn(lease) if !returned.is_empty() => {
                    prop_assert_eq!(leases.give_back(HOLDER, copy(lease.get(&returned))), Ok(false));
                }
                Step::ReturnTooMuch(lease) if !held.is_empty() => {
                    let mut rest = copy(&lease.get(&held).1);
                    rest.counters = CounterRange::new(rest.counters.start(), rest.counters.end() + SIZE).unwrap();
                    let known = leases.open.contains_key(&rest.id);
                    prop_assert_eq!(leases.give_back(HOLDER, rest).is_err(), known);
                }
                Step::Restart => leases = start(&store, now),
                Step::Backup => backup = store.borrow().records.clone(),
                Step::Restore => store.borrow_mut().records = backup.clone(),
                Step::Full(full) => store.borrow_mut().full = full,
                Step::Return { .. } | Step::RepeatReturn(_) | Step::ReturnTooMuch(_) => {}
            }
        }
    }
}

#[test]
fn a_returned_rest_is_leased_again_together_with_its_neighbour() {
    let mut leases = start(&Store::default(), 0);
    let [mut current, ahead] = [(); 2].map(|()| leases.lease(HOLDER, DOMAINS[0]).unwrap());
    let used = current.counters.take(3).unwrap();
    leases.give_back(HOLDER, current).unwrap();
    leases.give_back(HOLDER, ahead).unwrap();
    assert_eq!(leases.lease(HOLDER, DOMAINS[0]).unwrap().counters.start(), used.end());
}

#[test]
fn a_rest_outside_its_lease_or_from_another_gateway_counts_for_nothing() {
    let mut leases = start(&Store::default(), 0);
    let lease = leases.lease(HOLDER, DOMAINS[0]).unwrap();
    assert_eq!(leases.give_back(Fingerprint([2; 32]), copy(&lease)), Ok(false));
    let early = CounterRange::new(lease.counters.start() - 1, lease.counters.end()).unwrap();
    for rest in
        [Lease { counters: early, ..copy(&lease) }, Lease { key_id: KeyId(!lease.key_id.0), ..copy(&lease) }]
    {
        assert!(matches!(leases.give_back(HOLDER, rest), Err(BrokerError::Refused(_))));
    }
    assert_eq!(leases.lease(HOLDER, DOMAINS[0]).unwrap().counters.start(), lease.counters.end());
}

#[test]
fn a_start_retires_old_records_and_depends_only_on_its_random_numbers() {
    let store = Store::default();
    let first = start(&store, 0).lease(HOLDER, DOMAINS[0]).unwrap();
    let mut restarted = start(&store, 1);
    assert!(store.borrow().records.is_empty());
    let second = restarted.lease(HOLDER, DOMAINS[0]).unwrap();
    assert!(first.key_id != second.key_id && first.counters != second.counters);
    assert_eq!(start(&store, 0).lease(HOLDER, DOMAINS[0]), Ok(first));
}

#[test]
fn a_restart_goes_on_under_another_key_id_and_takes_no_older_lease_back() {
    let mut leases = start(&Store::default(), 0);
    let old = leases.lease(HOLDER, DOMAINS[0]).unwrap();
    leases.restart();
    assert!(!leases.give_back(HOLDER, copy(&old)).unwrap());
    assert_ne!(leases.lease(HOLDER, DOMAINS[0]).unwrap().key_id, old.key_id);
}

#[test]
fn a_store_that_failed_catches_up() {
    let store = Store::default();
    let mut leases = start(&store, 0);
    let [kept, returned] = [(); 2].map(|()| leases.lease(HOLDER, DOMAINS[0]).unwrap());
    store.borrow_mut().full = true;
    assert!(matches!(leases.lease(HOLDER, DOMAINS[0]), Err(BrokerError::NotRecorded(_))));
    leases.give_back(HOLDER, returned).unwrap();
    store.borrow_mut().full = false;
    let mut open = [kept.id, leases.lease(HOLDER, DOMAINS[0]).unwrap().id];
    open.sort();
    assert!(store.borrow().records.keys().eq(&open));
}

#[test]
fn leases_that_never_come_back_do_not_pile_up() {
    let store = Store::default();
    let mut leases = start(&store, 0);
    let forgotten = leases.lease(HOLDER, DOMAINS[0]).unwrap();
    let newest = (0..MAX_OPEN_PER_DOMAIN).map(|_| leases.lease(HOLDER, DOMAINS[0]).unwrap()).last().unwrap();
    assert_eq!(store.borrow().records.len(), MAX_OPEN_PER_DOMAIN);
    leases.give_back(HOLDER, forgotten).unwrap();
    assert_eq!(leases.lease(HOLDER, DOMAINS[0]).unwrap().counters.start(), newest.counters.end());
}
