//! `hazel-local` as a process: for each volume and worker, the stack that tenants use.

use std::cell::{Cell, OnceCell, RefCell};
use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use hazel_buf::{Buf, SharedBuf};
use hazel_control::Fingerprint;
use hazel_core::{
    Asker, BlockDevice, Clock, FailFast, FlushMark, Inspect, IoError, Key, Protection, Query, Seal,
    SealedDevice, VolumeKeys,
};
use hazel_link::{Hello, Hosts, SessionRefusal, VolumeFacts, WriterName};
use hazel_local::{
    LeasePool, Problem, ResendBudget, Resending, Sealing, Secrets, SharedState, Uplink, VolumeFailure,
    VolumeHandle,
};
use hazel_remote::{Direct, DirectSession};

use crate::anchor::SimAnchor;
use crate::checker::RecordingCipher;
use crate::disk::SimDisk;
use crate::executor::{Owner, VirtualClock, note};
use crate::network::{SimDialer, SimTicket};
use crate::plan::DEVICE;
use crate::storage::LONGEST_SAVE;
use crate::tenant::Tenant;
use crate::totals::Event;
use crate::world::World;

/// The key of the one machine that gateways run on.
pub(crate) const MACHINE: Fingerprint = Fingerprint([1; 32]);

const STOP_STEP: Duration = Duration::from_secs(3);

const RETRY: Duration = Duration::from_millis(250);

/// Hosts elsewhere, which live through whatever happens here.
pub(crate) const HOSTS: Hosts = Hosts { boot: 1, are_local: false, accept_loss: false, is_behind: false };

type Sealed<D> = Sealing<D, RecordingCipher, VirtualClock>;

pub(crate) struct Gateway {
    leases: Arc<LeasePool>,
    budget: Arc<ResendBudget>,
    uplinks: RefCell<Vec<Arc<Uplink<SimTicket>>>>,
    /// For each volume that is being served, a stack for each worker.
    volumes: Vec<OnceCell<Vec<Rc<Stack>>>>,
    /// Whether it has given a volume up, as it was allowed to.
    pub(crate) needs_restart: Cell<bool>,
    /// How many tenants have a request in flight or still to make.
    pub(crate) busy_tenants: Cell<u64>,
}

impl Gateway {
    /// A tenant on any one worker, if the volume is being served.
    pub(crate) fn tenant(&self, world: &Rc<World>, volume: usize) -> Option<Tenant> {
        let stack = world.sim.random.pick(self.volumes[volume].get()?);
        Some(Tenant { world: world.clone(), volume, stack })
    }
}

impl World {
    pub(crate) fn start_gateway(self: &Rc<Self>) {
        if self.gateway.borrow().is_some() {
            return;
        }
        note!(self.sim, "gateway: starts");
        if self.plan.one_process {
            self.broker.start();
        }
        let gateway = self.new_gateway();
        let leases = gateway.leases.clone();
        self.spawn(Owner::Gateway, async move |world| {
            leases.keep_filled(&world.broker, &world.clock()).await
        });
        for volume in 0..self.plan.volumes.len() {
            let gateway = gateway.clone();
            self.spawn(Owner::Gateway, async move |world| {
                world.history.until_provided(volume).await;
                if let Some(paths) = world.connect(&gateway, volume).await {
                    let name = "volume".parse().expect("it is a valid name");
                    let state = Arc::new(SharedState::new(name, false));
                    let stack = |path| match world.sealing(gateway.leases.clone(), volume, path) {
                        sealing if world.plan.has_snapshots => {
                            Stack::Locking(VolumeHandle::new(sealing, state.clone()))
                        }
                        sealing => Stack::Bare(sealing),
                    };
                    let stacks = paths.into_iter().map(stack).map(Rc::new);
                    gateway.volumes[volume].get_or_init(|| stacks.collect());
                    world.start_tenants(&gateway, volume).await;
                }
            });
        }
    }

    pub(crate) fn new_gateway(&self) -> Rc<Gateway> {
        let gateway = Rc::new(Gateway {
            budget: ResendBudget::new(self.plan.resend_budget.saturating_mul(2)).into(),
            uplinks: RefCell::default(),
            leases: Arc::default(),
            volumes: self.plan.volumes.iter().map(|_| OnceCell::new()).collect(),
            needs_restart: Cell::default(),
            busy_tenants: Cell::default(),
        });
        self.gateway.replace(Some(gateway.clone()));
        gateway
    }

    /// A way to the store for each worker.
    #[expect(clippy::arc_with_non_send_sync, reason = "workers share their uplink through an Arc")]
    pub(crate) async fn connect(
        self: &Rc<Self>,
        gateway: &Rc<Gateway>,
        volume: usize,
    ) -> Option<Vec<PathToStore>> {
        let (plan, spec) = (&self.plan, self.spec(volume));
        let writer = WriterName(u64::from_le_bytes(self.sim.random.bytes()));
        if plan.one_process {
            let session = Arc::new(self.take_over(volume, writer).await?);
            let (watched, gateway) = (session.clone(), gateway.clone());
            self.watch(gateway, volume, move || {
                watched
                    .problem()
                    .filter(|&it| it != SessionRefusal::Recovering)
                    .map(|it| VolumeFailure::Refused(it).into())
            });
            let path = |_| PathToStore::Direct(Direct::new(session.clone(), self.clock(), plan.time_limit));
            return Some((0..plan.workers).map(path).collect());
        }
        let facts = VolumeFacts { device: DEVICE, sectors: spec.sectors, protection: spec.protection };
        let mut uplink = Uplink::new(spec.id, facts, writer, HOSTS, gateway.budget.clone(), plan.time_limit);
        if let Some(saved) = self.saved_logs[volume].load() {
            self.sim.count(Event::SavedLogLoaded);
            uplink = uplink.restored(saved);
        }
        let uplink = gateway.uplinks.borrow_mut().push_mut(Arc::new(uplink)).clone();
        let maintained = uplink.clone();
        self.spawn(Owner::Gateway, async move |world| {
            let failure = maintained
                .maintain(&SimDialer(world.clone()), &world.saved_logs[volume], &world.clock())
                .await;
            if failure != VolumeFailure::Closed {
                world.sim.fail(format!("a false alarm: volume {volume} was given up: {failure}"));
            }
        });
        let (watched, mut has_accepted) = (uplink.clone(), false);
        self.watch(gateway.clone(), volume, move || watched.problem().filter(|it| *it == Problem::WentBack));
        while uplink.connected().await.is_err() {
            if uplink.problem() == Some(Problem::LostWrites) && !std::mem::replace(&mut has_accepted, true) {
                self.accept_loss(volume);
                uplink.set_hosts(Hosts { accept_loss: true, ..HOSTS });
            }
            self.sim.sleep(RETRY).await;
        }
        Some(
            (0..plan.workers)
                .map(|_| PathToStore::Link(Resending::new(uplink.clone(), self.clock())))
                .collect(),
        )
    }

    fn accept_loss(&self, volume: usize) {
        note!(self.sim, "operator: accepts a loss on volume {volume}");
        self.sim.count(Event::LossReported);
        self.checker.loss_accepted(volume);
    }

    async fn take_over(
        &self,
        volume: usize,
        writer: WriterName,
    ) -> Option<DirectSession<SimDisk, SimAnchor>> {
        let (server, id) = (self.server.borrow().clone()?, self.spec(volume).id);
        let mut hello =
            Hello { volume: id, writer, resume: None, shared: false, hosts: HOSTS, is_probe: false };
        loop {
            match DirectSession::start(&server.serving.get()?.sessions, MACHINE, hello).await {
                Ok((session, _)) => return Some(session),
                Err(SessionRefusal::LostWrites) => {
                    self.accept_loss(volume);
                    hello.hosts.accept_loss = true;
                }
                Err(_) => self.sim.sleep(RETRY).await,
            }
        }
    }

    /// Judges the first problem that lasts, and has the gateway restarted for it in the end.
    fn watch(
        self: &Rc<Self>,
        gateway: Rc<Gateway>,
        volume: usize,
        problem: impl Fn() -> Option<Problem> + 'static,
    ) {
        self.spawn(Owner::Gateway, async move |world| {
            let problem = loop {
                world.sim.sleep(4 * RETRY).await;
                if let Some(problem) = problem() {
                    break problem;
                }
            };
            if problem != Problem::LostWrites
                && !(problem == Problem::WentBack && world.checker.may_fail_volume(volume))
            {
                world.sim.fail(format!("a false alarm: volume {volume} was given up: {problem}"));
            }
            gateway.needs_restart.set(true);
        });
    }

    /// The last step of a stop, in which each uplink saves what it could not flush.
    pub(crate) async fn close_uplinks(&self) {
        let uplinks = self.gateway.borrow().as_ref().map(|it| it.uplinks.take()).unwrap_or_default();
        if !uplinks.is_empty() {
            self.checker.gateway_is_closing();
            uplinks.iter().for_each(|uplink| uplink.close());
            self.sim.sleep(self.sim.random.duration(2 * LONGEST_SAVE)).await;
        }
    }

    pub(crate) fn sealing<D: SealedDevice>(
        &self,
        leases: Arc<LeasePool>,
        volume: usize,
        path: D,
    ) -> Sealed<D> {
        let spec = self.plan.volumes[self.checker.family(volume)].spec;
        let secrets = (spec.protection != Protection::None).then(|| {
            let key = Key::from_bytes(&[spec.id.to_bytes()[0]; 32]);
            let keys = VolumeKeys::new(0, vec![(0, key)]).expect("the current generation has a key");
            Arc::new(Secrets::new(keys, leases))
        });
        let cipher = RecordingCipher(self.checker.secrecy.clone());
        Sealing::new(path, cipher, secrets, self.clock(), self.plan.time_limit)
    }

    pub(crate) fn end_gateway(&self) {
        self.sim.kill(Owner::Gateway);
        if self.gateway.take().is_some() {
            self.checker.gateway_died();
            self.history.give_up_unfinished();
        }
    }

    /// What the process does on SIGTERM, before it ends. Tenants that still write make that harder.
    pub(crate) async fn wind_down_gateway(self: &Rc<Self>) {
        let Some(gateway) = self.gateway.borrow().clone() else { return };
        for tenant in (0..self.plan.volumes.len()).filter_map(|volume| gateway.tenant(self, volume)) {
            self.spawn(Owner::Gateway, async move |_| _ = tenant.flush().await);
        }
        let _ = self.clock().timeout(STOP_STEP, gateway.leases.close(&self.broker)).await;
    }
}

/// What one worker's tenants use.
pub(crate) enum Stack {
    /// It lets overlapping changes reach the store together.
    Bare(Sealed<PathToStore>),
    /// It has the locks with which a snapshot holds changes back.
    Locking(VolumeHandle<Sealed<PathToStore>>),
}

impl BlockDevice for Stack {
    async fn read(&self, first: u64, count: usize) -> Result<Buf, IoError> {
        match self {
            Self::Bare(it) => it.read(first, count).await,
            Self::Locking(it) => it.read_for(&FailFast, first, count).await,
        }
    }

    async fn write(&self, first: u64, data: Buf) -> Result<(), IoError> {
        match self {
            Self::Bare(it) => it.write(first, data).await,
            Self::Locking(it) => it.write_for(&FailFast, first, data, false).await,
        }
    }

    async fn deallocate(&self, sectors: Range<u64>) -> Result<(), IoError> {
        match self {
            Self::Bare(it) => it.deallocate(sectors).await,
            Self::Locking(it) => it.deallocate_for(&FailFast, sectors, false).await,
        }
    }

    async fn flush(&self) -> Result<(), IoError> {
        match self {
            Self::Bare(it) => it.flush().await,
            Self::Locking(it) => it.flush_for(&FailFast).await,
        }
    }
}

/// The way from `hazel-local` to the store.
pub(crate) enum PathToStore {
    Link(Resending<SimTicket, VirtualClock>),
    Direct(Direct<SimDisk, SimAnchor, VirtualClock>),
}

impl Inspect for PathToStore {
    async fn inspect(&self, query: Query) -> Result<Buf, IoError> {
        match self {
            Self::Link(path) => path.inspect(query).await,
            Self::Direct(path) => path.inspect(query).await,
        }
    }
}

impl SealedDevice for PathToStore {
    async fn read(&self, first: u64, seals: &mut [Seal]) -> Result<Buf, IoError> {
        match self {
            Self::Link(path) => path.read(first, seals).await,
            Self::Direct(path) => path.read(first, seals).await,
        }
    }

    async fn write(&self, first: u64, data: SharedBuf, seals: &[Seal]) -> Result<(), IoError> {
        match self {
            Self::Link(path) => path.write(first, data, seals).await,
            Self::Direct(path) => path.write(first, data, seals).await,
        }
    }

    async fn deallocate(&self, sectors: Range<u64>) -> Result<(), IoError> {
        match self {
            Self::Link(path) => path.deallocate(sectors).await,
            Self::Direct(path) => path.deallocate(sectors).await,
        }
    }

    async fn write_for(
        &self,
        asker: &impl Asker,
        first: u64,
        data: SharedBuf,
        seals: &[Seal],
    ) -> Result<(), IoError> {
        match self {
            Self::Link(path) => path.write_for(asker, first, data, seals).await,
            Self::Direct(path) => path.write_for(asker, first, data, seals).await,
        }
    }

    async fn deallocate_for(&self, asker: &impl Asker, sectors: Range<u64>) -> Result<(), IoError> {
        match self {
            Self::Link(path) => path.deallocate_for(asker, sectors).await,
            Self::Direct(path) => path.deallocate_for(asker, sectors).await,
        }
    }

    async fn flush(&self) -> Result<FlushMark, IoError> {
        match self {
            Self::Link(path) => path.flush().await,
            Self::Direct(path) => path.flush().await,
        }
    }
}
