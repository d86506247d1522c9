//! Everything that one run consists of.

use std::cell::{Cell, RefCell};
use std::rc::Rc;

use crate::anchor::SimAnchor;
use crate::broker::Broker;
use crate::checker::{Checker, Secrecy};
use crate::disk::{Adversary, SimDisk};
use crate::executor::{Owner, Sim, VirtualClock};
use crate::gateway::Gateway;
use crate::network::Network;
use crate::plan::Plan;
use crate::server::Server;
use crate::snapshots::History;
use crate::storage::SimStorage;

type Doorkeeper = Box<dyn Fn(&mut hazel_link::Hello) -> Option<hazel_control::Fingerprint>>;

pub(crate) struct World {
    pub(crate) sim: Rc<Sim>,
    pub(crate) plan: Plan,
    pub(crate) checker: Rc<Checker>,
    pub(crate) disk: SimDisk,
    pub(crate) anchor: SimAnchor,
    pub(crate) adversary: RefCell<Adversary>,
    pub(crate) network: Network,
    pub(crate) broker: Broker,
    pub(crate) history: History,
    /// Where several gateways have a volume, the machine that a hello is from, unless it is not let in.
    pub(crate) doorkeeper: RefCell<Option<Doorkeeper>>,
    /// Whether the faults have stopped.
    pub(crate) calm: Cell<bool>,
    /// What the server's anchor file would say at its next start.
    pub(crate) may_have_lost_cache: Cell<bool>,
    /// What the gateway has saved for each volume.
    pub(crate) saved_logs: Vec<SimStorage>,
    /// The processes that are running.
    pub(crate) server: RefCell<Option<Rc<Server>>>,
    pub(crate) gateway: RefCell<Option<Rc<Gateway>>>,
}

impl World {
    pub(crate) fn new(sim: Rc<Sim>, plan: Plan) -> Rc<Self> {
        let secrecy = Rc::new(Secrecy::new(sim.clone()));
        Self::sharing(sim, plan, secrecy)
    }

    /// One whose nonces and plaintext are watched together with those of others.
    pub(crate) fn sharing(sim: Rc<Sim>, plan: Plan, secrecy: Rc<Secrecy>) -> Rc<Self> {
        let checker = Rc::new(Checker::new(sim.clone(), &plan, secrecy));
        let disk = SimDisk::new(sim.clone(), checker.clone(), &plan);
        Rc::new(Self {
            anchor: SimAnchor::new(sim.clone(), disk.clone()),
            adversary: Adversary::new(disk.clone()).into(),
            network: Network::default(),
            broker: Broker::new(sim.clone(), &plan),
            history: History::new(&plan),
            doorkeeper: RefCell::default(),
            calm: Cell::default(),
            may_have_lost_cache: Cell::default(),
            saved_logs: plan.volumes.iter().map(|_| SimStorage::new(sim.clone())).collect(),
            server: RefCell::default(),
            gateway: RefCell::default(),
            sim,
            plan,
            checker,
            disk,
        })
    }

    pub(crate) fn server_owner(&self) -> Owner {
        Owner::Server(self.plan.member)
    }

    pub(crate) fn clock(&self) -> VirtualClock {
        VirtualClock(self.sim.clone())
    }

    /// Starts a task that gets its own handle on the world.
    pub(crate) fn spawn(self: &Rc<Self>, owner: Owner, task: impl AsyncFnOnce(&Rc<Self>) + 'static) {
        let world = self.clone();
        self.sim.spawn(owner, async move { task(&world).await });
    }

    /// Drops all that refers back to the world, so that it can be freed.
    pub(crate) fn dismantle(&self) {
        self.sim.kill(Owner::Gateway);
        drop(self.gateway.take());
        self.sim.kill(self.server_owner());
        drop(self.server.take());
        self.sim.kill(Owner::Nobody);
    }
}
