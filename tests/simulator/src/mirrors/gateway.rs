//! The two gateways of a mirrored volume, and their hosts.

use std::cell::{Cell, RefCell};
use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use futures_lite::future::or;
use futures_util::FutureExt;
use hazel_buf::Buf;
use hazel_catalog::{Change, Placement, Volume};
use hazel_core::{Clock, DeviceId, FailFast, IoError, Key, Protection, SECTOR_SIZE, VolumeId, VolumeKeys};
use hazel_link::{Hosts, VolumeFacts, WriterName};
use hazel_local::{
    Copies, Job, Keeper, LeasePool, Link, LogStorage, Mirrored, Problem, ResendBudget, Resending, Sealing,
    Secrets, SharedState, Site, Step, Striped, Thread, Uplink, VolumeHandle,
};
use hazel_service::Failure;
use tokio::sync::{Notify, oneshot};

use super::broker::{SimBroker, disk_id};
use super::{Mirrors, SECTORS};
use crate::checker::{Content, RecordingCipher, Stamp};
use crate::cluster::catalog::VOLUME;
use crate::executor::{Owner, Sim, VirtualClock, note};
use crate::gateway::HOSTS;
use crate::network::{SimDialer, SimTicket};
use crate::plan::DEVICE;
use crate::storage::SimStorage;
use crate::totals::Event;

const RETRY: Duration = Duration::from_millis(250);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);

type Handle = VolumeHandle<Sealing<Striped<Mirrored<SimLink, SimThread>>, RecordingCipher, SimThread>>;

/// What outlives a gateway's process.
pub(super) struct Machine {
    number: usize,
    /// For each disk.
    saved_logs: Vec<SimStorage>,
    /// Until when it hears nothing of the broker.
    cut_off_until: Cell<Duration>,
    is_running: Cell<bool>,
    run: RefCell<Option<Rc<Run>>>,
}

impl Machine {
    pub(super) fn new(sim: &Rc<Sim>, number: usize, disks: usize) -> Self {
        let saved_logs = (0..disks).map(|_| SimStorage::new(sim.clone())).collect();
        Self {
            number,
            saved_logs,
            cut_off_until: Cell::default(),
            is_running: false.into(),
            run: RefCell::default(),
        }
    }

    pub(super) fn kill(&self, sim: &Sim) {
        sim.kill(Owner::Machine(self.number));
        self.is_running.set(false);
        self.run.take();
    }
}

#[derive(Clone)]
struct SimThread(VirtualClock, Owner);

impl Clock for SimThread {
    fn now(&self) -> Duration {
        self.0.now()
    }

    fn sleep(&self, duration: Duration) -> impl Future<Output = ()> {
        self.0.sleep(duration)
    }
}

impl Thread for SimThread {
    fn detach(&self, request: impl Future<Output = ()> + 'static) {
        self.0.0.spawn(self.1, request);
    }
}

struct SimLink(Arc<Uplink<SimTicket>>, VirtualClock);

impl Drop for SimLink {
    fn drop(&mut self) {
        self.0.close();
    }
}

impl Link for SimLink {
    type Device = Resending<SimTicket, VirtualClock>;

    fn open(&self) -> Self::Device {
        Resending::new(self.0.clone(), self.1.clone())
    }

    fn problem(&self) -> Option<Problem> {
        self.0.problem()
    }
}

/// One gateway's time as the active one.
struct Run {
    mirrors: Rc<Mirrors>,
    number: usize,
    /// As it has last heard.
    volume: RefCell<Volume>,
    on_change: Notify,
    on_replaced: Notify,
    copies: Arc<Copies<SimLink>>,
    /// One for each worker.
    handles: Vec<Rc<Handle>>,
    budget: Arc<ResendBudget>,
    accepts_loss: Cell<bool>,
    is_serving: Cell<bool>,
    is_closing: Cell<bool>,
    /// How many hosts have a request in flight or still to make.
    busy_hosts: Cell<u64>,
}

impl Clock for Run {
    fn now(&self) -> Duration {
        self.mirrors.sim.now()
    }

    fn sleep(&self, duration: Duration) -> impl Future<Output = ()> {
        self.mirrors.sim.sleep(duration)
    }
}

impl Run {
    fn machine(&self) -> &Machine {
        &self.mirrors.machines[self.number]
    }

    fn is_cut_off(&self) -> bool {
        self.now() < self.machine().cut_off_until.get()
    }

    /// Fetches the catalog, and returns whether it still gives this run the volume.
    async fn fetch(&self) -> Option<bool> {
        let (volume, _) = self.mirrors.broker.fetch(self.number).await.ok().filter(|_| !self.is_cut_off())?;
        let is_own = SimBroker::attachment(&volume, self.number)
            == SimBroker::attachment(&self.volume.borrow(), self.number);
        if is_own {
            self.volume.replace(volume);
            self.on_change.notify_waiters();
        }
        Some(is_own)
    }

    async fn until_replaced(&self) {
        loop {
            let changed = self.mirrors.broker.changed();
            match self.fetch().await {
                Some(true) => {
                    if or(changed.map(|()| false), self.on_replaced.notified().map(|()| true)).await {
                        return;
                    }
                }
                Some(false) => return,
                None => self.sleep(RETRY).await,
            }
        }
    }

    async fn serve(self: &Rc<Self>) -> Failure {
        let (mirrors, keeper) = (&self.mirrors, Keeper::new(VOLUME, &**self, &self.copies));
        let waiting = |problem| {
            if problem == Problem::LostWrites && !self.accepts_loss.replace(true) {
                note!(mirrors.sim, "operator: accepts a loss");
                mirrors.is_loss_accepted.set(true);
                mirrors.sim.count(Event::LossReported);
            }
        };
        if let Err(failure) = keeper.open(mirrors.timing.drop_after, &waiting).await {
            return failure;
        }
        note!(mirrors.sim, "gateway {}: serves", self.number);
        self.is_serving.set(true);
        for host in (0..mirrors.plan().tenants).map(|_| self.host()) {
            self.busy_hosts.update(|busy| busy + 1);
            mirrors.spawn(Owner::Machine(self.number), async move |mirrors| {
                while !mirrors.calm.get() {
                    host.act().await;
                }
                host.run.busy_hosts.update(|busy| busy - 1);
            });
        }
        mirrors.ledger.borrow_mut().opened();
        if mirrors.is_loss_accepted.take() || self.accepts_loss.get() || mirrors.may_hide_loss.get() {
            mirrors.ledger.borrow_mut().accept_loss();
        }
        or(keeper.keep(), self.until_failed()).await
    }

    /// An operator starts a gateway again that has given its volume up.
    async fn until_failed(&self) -> Failure {
        loop {
            self.sleep(20 * LONGEST_PAUSE).await;
            if let Some(problem @ Problem::Failed(_)) = self.copies.problem() {
                return Failure::new(problem);
            }
        }
    }

    fn host(self: &Rc<Self>) -> Host {
        Host { run: self.clone(), handle: self.mirrors.sim.random.pick(&self.handles) }
    }
}

impl Site for Run {
    type Link = SimLink;

    fn placement(&self) -> Placement {
        self.volume.borrow().placement.clone()
    }

    async fn placement_changed(&self, known: &Placement) {
        while self.volume.borrow().placement == *known {
            self.on_change.notified().await;
        }
    }

    fn snapshots(&self) -> Vec<(VolumeId, Placement)> {
        Vec::new()
    }

    async fn refresh(&self) -> Result<(), Failure> {
        if !self.fetch().await.ok_or_else(|| Failure::new("the broker cannot be reached"))? {
            self.on_replaced.notify_one();
            std::future::pending::<()>().await;
        }
        Ok(())
    }

    async fn apply(&self, change: Change) -> Result<(), Failure> {
        match self.is_cut_off() {
            true => Err(Failure::new("the broker cannot be reached")),
            false => self.mirrors.broker.apply(Some(self.number), change).await,
        }
    }

    #[expect(clippy::arc_with_non_send_sync, reason = "workers share their uplink through an Arc")]
    async fn connect(
        &self,
        disk: DeviceId,
        is_last_resort: &dyn Fn() -> bool,
        waiting: &dyn Fn(Problem),
    ) -> Result<SimLink, Failure> {
        let (mirrors, machine, is_behind) = (&self.mirrors, self.number, self.placement().is_behind_on(disk));
        let member = (0..mirrors.members.len()).find(|&it| disk_id(it) == disk).expect("it is listed");
        let (world, storage) = (&mirrors.members[member], &self.machine().saved_logs[member]);
        let hosts = || Hosts {
            boot: u32::try_from(machine + 1).expect("it is small"),
            accept_loss: self.accepts_loss.get() && is_last_resort(),
            is_behind,
            ..HOSTS
        };
        let facts = VolumeFacts { device: DEVICE, sectors: SECTORS, protection: Protection::Freshness };
        let writer = WriterName(u64::from_le_bytes(mirrors.sim.random.bytes()));
        let mut uplink = Uplink::new(
            world.spec(0).id,
            facts,
            writer,
            hosts(),
            self.budget.clone(),
            mirrors.timing.time_limit,
        );
        if is_behind {
            storage.discard().await?;
        } else if let Some(saved) = storage.load() {
            uplink = uplink.restored(saved);
        }
        let link = SimLink(Arc::new(uplink), world.clock());
        let maintained = link.0.clone();
        mirrors.spawn(Owner::Machine(machine), async move |mirrors| {
            let (world, storage) = (&mirrors.members[member], &mirrors.machines[machine].saved_logs[member]);
            maintained.maintain(&SimDialer(world.clone()), storage, &world.clock()).await;
        });
        loop {
            match self.timeout(RETRY, link.0.connected()).await {
                Ok(Ok(())) => return Ok(link),
                Ok(Err(failure)) if matches!(failure.into(), Problem::Failed(_)) => {
                    return Err(failure.into());
                }
                Ok(Err(_)) => self.sleep(RETRY).await,
                Err(_) => {}
            }
            link.problem().into_iter().for_each(waiting);
            link.0.set_hosts(hosts());
        }
    }

    async fn run(&self, job: Job, _: Option<VolumeId>) -> Result<Step, Failure> {
        let (sim, handle, (sender, receiver)) =
            (&self.mirrors.sim, self.handles[0].clone(), oneshot::channel());
        let (is_resync, owner) = (matches!(job, Job::Reconcile { .. }), Owner::Machine(self.number));
        note!(sim, "gateway {}: starts {job:?}", self.number);
        sim.spawn(owner, async move { _ = sender.send(Box::pin(handle.run(job, None)).await) });
        let step = receiver.await??;
        if step.moved > 0 {
            sim.count(if is_resync { Event::ResyncStep } else { Event::SettleStep });
        }
        Ok(step)
    }

    async fn release(&self, _: VolumeId) {}
}

impl Mirrors {
    pub(super) fn start_gateway(self: &Rc<Self>, number: usize) {
        if !self.machines[number].is_running.replace(true) {
            self.spawn(Owner::Machine(number), async move |mirrors| {
                let run = mirrors.await_turn(number).await;
                mirrors.machines[number].run.replace(Some(run.clone()));
                let cause = or(async { run.serve().await.to_string() }, async {
                    run.until_replaced().await;
                    "it is replaced".into()
                });
                let cause = cause.await;
                note!(mirrors.sim, "gateway {number}: lets go, since {cause}");
                drop(run);
                mirrors.end_gateway(number);
            });
        }
    }

    #[expect(clippy::arc_with_non_send_sync, reason = "workers share the copies through an Arc")]
    async fn await_turn(self: &Rc<Self>, number: usize) -> Rc<Run> {
        let volume = loop {
            let changed = self.broker.changed();
            match self.broker.fetch(number).await {
                Ok((volume, true)) => break volume,
                Ok(_) => changed.await,
                Err(_) => self.sim.sleep(RETRY).await,
            }
        };
        let (first, leases, owner) = (&self.members[0], Arc::<LeasePool>::default(), Owner::Machine(number));
        let filled = leases.clone();
        first.spawn(owner, async move |world| filled.keep_filled(&world.broker, &world.clock()).await);
        let keys = VolumeKeys::new(0, vec![(0, Key::from_bytes(&[1; 32]))])
            .expect("the current generation has a key");
        let (secrets, thread) = (Arc::new(Secrets::new(keys, leases)), SimThread(first.clock(), owner));
        let copies =
            Arc::new(Copies::new(&volume, Some(secrets.clone()), self.timing, self.sim.random.next()));
        let state = Arc::new(SharedState::new(volume.name.clone(), false));
        let handle = |_| {
            let (device, cipher) =
                (Mirrored::striped(&copies, &thread), RecordingCipher(first.checker.secrecy.clone()));
            let sealing =
                Sealing::new(device, cipher, Some(secrets.clone()), thread.clone(), self.timing.time_limit);
            Rc::new(VolumeHandle::new(sealing, state.clone()))
        };
        Rc::new(Run {
            mirrors: self.clone(),
            number,
            volume: volume.into(),
            on_change: Notify::new(),
            on_replaced: Notify::new(),
            handles: (0..self.plan().workers).map(handle).collect(),
            copies,
            budget: ResendBudget::new(self.plan().resend_budget.saturating_mul(4)).into(),
            accepts_loss: false.into(),
            is_serving: false.into(),
            is_closing: false.into(),
            busy_hosts: 0.into(),
        })
    }

    /// Kills a gateway, which starts again after a while.
    pub(super) fn end_gateway(self: &Rc<Self>, number: usize) {
        note!(self.sim, "gateway {number}: ends");
        let machine = &self.machines[number];
        if let Some(run) = machine.run.borrow().as_ref() {
            let mended = (0..self.members.len()).map(|member| run.copies.report(disk_id(member)).mended);
            (0..mended.sum()).for_each(|_| self.sim.count(Event::SectorMended));
        }
        machine.kill(&self.sim);
        self.ledger.borrow_mut().lose_gateway(number, self.sim.tick());
        let mirrors = self.clone();
        self.members[0].after_outage(move |_| mirrors.start_gateway(number));
    }

    /// What the process does on SIGTERM. Hosts that still write make that harder.
    pub(super) async fn stop_gateway(self: &Rc<Self>, number: usize) {
        let Some(run) = self.machines[number].run.borrow().clone().filter(|run| run.is_serving.get()) else {
            return;
        };
        let (done, closed) = oneshot::channel();
        self.spawn(Owner::Machine(number), async move |_| {
            run.is_closing.set(true);
            drop(run.timeout(2 * LONGEST_PAUSE, Keeper::new(VOLUME, &*run, &run.copies).close()).await);
            drop(run.copies.disconnect());
            run.sleep(2 * crate::storage::LONGEST_SAVE).await;
            _ = done.send(());
        });
        if closed.await.is_ok() {
            self.end_gateway(number);
        }
    }

    /// Has the standby take over, while the other may not hear of that for long.
    pub(super) fn take_over(self: &Rc<Self>, number: usize) {
        let from = Some(SimBroker::attachment(&self.broker.volume(), 1 - number).id);
        self.machines[1 - number]
            .cut_off_until
            .set(self.sim.now() + self.sim.random.duration(20 * LONGEST_PAUSE));
        self.spawn(Owner::Nobody, async move |mirrors| {
            drop(mirrors.broker.apply(Some(number), Change::TakeOver { volume: VOLUME, from }).await);
        });
    }

    /// A host of the active gateway, once that serves and no other host has a request.
    pub(super) fn idle_host(&self) -> Option<Host> {
        let [one, other] = self.machines.each_ref().map(|machine| machine.run.borrow().clone());
        one.xor(other).filter(|run| run.is_serving.get() && run.busy_hosts.get() == 0).map(|run| run.host())
    }
}

pub(super) struct Host {
    run: Rc<Run>,
    handle: Rc<Handle>,
}

impl Host {
    async fn act(&self) {
        let (mirrors, sim) = (&self.run.mirrors, &self.run.mirrors.sim);
        let (random, plan, window) = (&sim.random, mirrors.plan(), sim.random.pick(&mirrors.windows));
        let first = random.within(window.clone());
        let sectors = first..(random.within(first..window.end) + 1).min(first + plan.longest_transfer);
        let outcome = match random.within(0..2) {
            _ if random.one_in(plan.flush_odds) => self.flush().await,
            _ if random.one_in(plan.trim_odds) => self.change(sectors, None).await,
            0 => self.read(sectors).await,
            _ => self.write(sectors).await,
        };
        let pauses = random.one_in(if outcome.is_ok() { 12 } else { 3 });
        sim.sleep(if pauses { random.duration(LONGEST_PAUSE) } else { Duration::ZERO }).await;
    }

    pub(super) fn are_copies_settled(&self) -> bool {
        self.run.copies.are_settled()
    }

    fn judge(
        &self,
        what: &str,
        sectors: &Range<u64>,
        outcome: Result<(), IoError>,
        success: Event,
    ) -> Result<(), IoError> {
        let Run { mirrors, number, .. } = &*self.run;
        note!(mirrors.sim, "host of gateway {number}: a {what} of {sectors:?} ends with {outcome:?}");
        mirrors.sim.record(u64::from(outcome.is_ok()));
        let may_fail =
            |test: fn(crate::plan::Faults) -> bool| mirrors.members.iter().any(|it| test(it.plan.faults));
        let is_excused = match outcome {
            Ok(()) | Err(IoError::Unavailable) => true,
            Err(IoError::Damaged { sector, .. }) if success == Event::Read && sectors.contains(&sector) => {
                sectors.clone().any(|sector| mirrors.may_be_lost(sector))
            }
            Err(IoError::WriteFailed) => success != Event::Read && may_fail(|it| it.failing_disk),
            Err(IoError::NoSpace) => success != Event::Read && may_fail(|it| it.full_disk),
            // Its hosts are sent to the other gateway.
            Err(IoError::VolumeFailed) => self.run.is_closing.get() || mirrors.broker.has_changed_hands(),
            Err(_) => false,
        };
        if !is_excused {
            mirrors.sim.fail(format!("a false alarm: a {what} of {sectors:?} ended with {outcome:?}"));
        }
        outcome.inspect(|()| mirrors.sim.count(success))
    }

    pub(super) async fn read(&self, sectors: Range<u64>) -> Result<(), IoError> {
        let Mirrors { sim, ledger, .. } = &*self.run.mirrors;
        if !ledger.borrow_mut().begin(self.run.number, &sectors, None) {
            return Err(IoError::Unavailable);
        }
        let outcome = Box::pin(self.handle.read_for(&FailFast, sectors.start, sectors.clone().count())).await;
        ledger.borrow_mut().end(&sectors, true, sim.tick());
        for (sector, bytes) in sectors.clone().zip(outcome.iter().flat_map(|data| data.chunks(SECTOR_SIZE))) {
            if let Err(finding) =
                ledger.borrow_mut().observe(sector, Content::of(bytes, (0, sector)), sim.tick())
            {
                sim.fail(format!("{finding}, at gateway {}", self.run.number));
            }
        }
        self.judge("read", &sectors, outcome.map(drop), Event::Read)
    }

    pub(super) async fn write(&self, sectors: Range<u64>) -> Result<(), IoError> {
        self.change(sectors, Some(self.run.mirrors.sim.tick().try_into().expect("a run is short"))).await
    }

    async fn change(&self, sectors: Range<u64>, serial: Option<u32>) -> Result<(), IoError> {
        let (Mirrors { sim, ledger, .. }, content) =
            (&*self.run.mirrors, serial.map_or(Content::Zeroes, Content::Written));
        if !ledger.borrow_mut().begin(self.run.number, &sectors, Some(content)) {
            return Err(IoError::Unavailable);
        }
        let outcome = match serial {
            None => Box::pin(self.handle.deallocate_for(&FailFast, sectors.clone(), false)).await,
            Some(serial) => {
                let mut data = Buf::recycled(sectors.clone().count() * SECTOR_SIZE);
                for (sector, bytes) in sectors.clone().zip(data.chunks_mut(SECTOR_SIZE)) {
                    Stamp::new(Protection::Freshness, 0, sector, serial).fill(bytes);
                }
                Box::pin(self.handle.write_for(&FailFast, sectors.start, data, false)).await
            }
        };
        ledger.borrow_mut().end(&sectors, outcome.is_ok(), sim.tick());
        self.judge(
            &format!("change to {content:?}"),
            &sectors,
            outcome,
            serial.map_or(Event::Trim, |_| Event::Write),
        )
    }

    pub(super) async fn flush(&self) -> Result<(), IoError> {
        let began = self.run.mirrors.sim.tick();
        let outcome = Box::pin(self.handle.flush_for(&FailFast)).await;
        outcome.iter().for_each(|()| self.run.mirrors.ledger.borrow_mut().flushed(began));
        self.judge("flush", &(0..0), outcome, Event::Flush)
    }

    /// Reads every copy, and mends what can be.
    pub(super) async fn scrub(&self) -> Result<(), IoError> {
        for stripe in 0..=usize::from(self.run.placement().last_stripe()) {
            let mut next = Some(0);
            while let Some(from) = next {
                next = Box::pin(self.handle.run(Job::Check { stripe, from }, None)).await?.next;
            }
        }
        Ok(())
    }
}
