//! The key broker's leases, over a store that fills up and comes back from old backups.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::io;
use std::rc::Rc;
use std::time::Duration;

use hazel_core::{Lease, LeaseError, LeaseId, LeaseSource};
use hazel_kbs::{LeaseRecord, LeaseSize, LeaseStore, Leases};

use crate::executor::Sim;
use crate::gateway::MACHINE;
use crate::plan::{DEVICE, Plan};
use crate::totals::Event;

type Records = BTreeMap<LeaseId, LeaseRecord>;
type Running = Leases<Store, Box<dyn FnMut() -> [u8; 16]>>;

#[derive(Clone, Default)]
struct Store {
    records: Rc<RefCell<Records>>,
    full: Rc<Cell<bool>>,
}

impl Store {
    /// A change that fails has landed all the same, which is the harder case.
    fn change(&self, change: impl FnOnce(&mut Records)) -> io::Result<()> {
        change(&mut self.records.borrow_mut());
        if self.full.get() { Err(io::ErrorKind::StorageFull.into()) } else { Ok(()) }
    }
}

impl LeaseStore for Store {
    fn replace_all(&mut self, records: &[LeaseRecord]) -> io::Result<()> {
        self.change(|stored| *stored = records.iter().map(|record| (record.id, *record)).collect())
    }

    fn insert(&mut self, record: &LeaseRecord) -> io::Result<()> {
        self.change(|stored| _ = stored.insert(record.id, *record))
    }

    fn remove(&mut self, lease: LeaseId) -> io::Result<()> {
        self.change(|stored| _ = stored.remove(&lease))
    }
}

pub(crate) struct Broker {
    sim: Rc<Sim>,
    size: LeaseSize,
    latency: Duration,
    store: Store,
    backups: RefCell<Vec<Records>>,
    running: RefCell<Option<Running>>,
}

impl Broker {
    pub(crate) fn new(sim: Rc<Sim>, plan: &Plan) -> Self {
        Self {
            sim,
            size: plan.lease_size.try_into().expect("a valid size"),
            latency: plan.network_latency,
            store: Store::default(),
            backups: RefCell::default(),
            running: RefCell::default(),
        }
    }

    pub(crate) fn start(&self) {
        let sim = self.sim.clone();
        let random = Box::new(move || sim.random.bytes());
        self.running.borrow_mut().get_or_insert_with(|| Leases::start(self.store.clone(), random, self.size));
    }

    /// Kills it, and perhaps puts an old copy of its store in place.
    pub(crate) fn kill(&self) {
        if self.running.take().is_none() {
            return;
        }
        self.sim.count(Event::BrokerCrash);
        let mut backups = self.backups.borrow_mut();
        let latest = self.store.records.borrow().clone();
        if let Some(backup) = self.sim.random.pick_any(&backups).filter(|_| self.sim.random.one_in(2)) {
            self.sim.count(Event::BrokerRestored);
            self.store.records.replace(backup);
        }
        backups.push(latest);
    }

    pub(crate) fn set_full(&self, full: bool) {
        self.store.full.set(full);
    }

    /// The broker may be gone before the request arrives, or before the answer leaves.
    async fn call<T>(
        &self,
        request: impl FnOnce(&mut Running) -> Result<T, LeaseError>,
    ) -> Result<T, LeaseError> {
        let unreachable = || LeaseError::Unreachable("it is down".into());
        self.sim.sleep(self.sim.random.duration(self.latency)).await;
        let answer = request(self.running.borrow_mut().as_mut().ok_or_else(unreachable)?);
        self.sim.sleep(self.sim.random.duration(self.latency)).await;
        if self.running.borrow().is_some() { answer } else { Err(unreachable()) }
    }
}

impl LeaseSource for Broker {
    async fn lease(&self) -> Result<Lease, LeaseError> {
        let answer = self.call(|leases| Ok(leases.lease(MACHINE, hazel_core::KeyDomain::of(DEVICE))?)).await;
        match answer {
            Ok(_) => self.sim.count(Event::Lease),
            Err(LeaseError::NotRecorded(_)) => self.sim.count(Event::LeaseNotRecorded),
            Err(_) => {}
        }
        answer
    }

    async fn give_back(&self, rest: Lease) -> Result<(), LeaseError> {
        let again = Lease { id: rest.id, key_id: rest.key_id, counters: rest.counters };
        self.call(|leases| Ok(leases.give_back(MACHINE, rest)?)).await?;
        self.sim.count(Event::LeaseReturned);
        if self.sim.random.one_in(2) {
            self.call(|leases| Ok(leases.give_back(MACHINE, again)?)).await.map(drop)
        } else {
            Ok(())
        }
    }
}
