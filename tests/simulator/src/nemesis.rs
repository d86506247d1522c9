//! Decides what goes wrong, and when.

use std::rc::Rc;
use std::time::Duration;

use hazel_core::{Clock, Layout};

use crate::executor::{Moment, Owner, note};
use crate::storage::SimStorage;
use crate::totals::Event;
use crate::world::World;

const LONGEST_WAIT: Duration = Duration::from_secs(3);
const LONGEST_OUTAGE: Duration = Duration::from_secs(8);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Fault {
    KillGateway,
    KillServer,
    KillBoth,
    CutServerPower,
    CutAllPower,
    StopGateway,
    StopServer,
    KillBroker,
    /// An operator puts back what the gateway had saved during some earlier outage.
    RestoreSavedLog,
    Stall,
    LoseMessages,
    CutConnection,
    AttackMessages,
    FailReads,
    FailWrites,
    FailFlushes,
    FailAnchor,
    FillDisk,
    FillBroker,
    Tamper,
    SwapRelatives,
    ReplayStamps,
    /// Kills everything, and hides the record of the last write.
    CutJournal,
    /// No fault: the adversary copies the disk, and a tenant reads everything.
    Look,
}

impl World {
    /// Each run favours some of the faults that its plan allows, and leaves others out.
    fn draw_faults(&self) -> Vec<Fault> {
        use Fault::*;
        let faults = self.plan.faults;
        let groups: [(bool, u64, &[Fault]); 11] = [
            (true, 6, &[KillServer, CutServerPower]),
            (true, 3, &[KillGateway, KillBoth, CutAllPower]),
            (true, 2, &[RestoreSavedLog, StopGateway, StopServer, KillBroker, Stall, Look]),
            (faults.lossy_network, 6, &[LoseMessages]),
            (faults.lossy_network, 2, &[CutConnection]),
            (faults.hostile_network, 12, &[AttackMessages]),
            (faults.failing_disk, 4, &[FailReads, FailWrites, FailWrites, FailFlushes, FailAnchor]),
            (faults.full_disk, 3, &[FillDisk, FillDisk, FillBroker]),
            (faults.hostile_disk, 6, &[Tamper, Look]),
            (faults.hostile_disk && self.plan.has_snapshots, 8, &[SwapRelatives]),
            (
                faults.hostile_disk && self.plan.layout == Layout::Inline,
                6,
                &[ReplayStamps, ReplayStamps, ReplayStamps, CutJournal],
            ),
        ];
        let mut drawn = vec![KillServer, CutServerPower];
        for (_, most, group) in groups.into_iter().filter(|(allowed, ..)| *allowed) {
            for &fault in group {
                drawn.extend((0..self.sim.random.within(0..most + 1)).map(|_| fault));
            }
        }
        drawn
    }

    pub(crate) async fn wreak_havoc(self: &Rc<Self>) {
        let (faults, random) = (self.draw_faults(), &self.sim.random);
        for _ in 0..random.within(10..38) {
            self.bide().await;
            while self.plan.has_snapshots && !random.one_in(2) {
                self.use_snapshots().await;
            }
            let fault = random.pick(&faults);
            note!(self.sim, "nemesis: {fault:?}");
            self.inflict(fault).await;
        }
    }

    /// Waits for a while, or for a delicate moment.
    pub(crate) async fn bide(&self) {
        let random = &self.sim.random;
        let (moment, most) = match random.within(0..12) {
            0 => (Moment::Of(Event::MetadataWrite), 8),
            1 => (Moment::Of(random.pick(&[Event::AnchorUpdate, Event::DiskFlush])), 3),
            2 => (Moment::Of(Event::JournalWrite), 8),
            3 => (Moment::Of(random.pick(&[Event::Resend, Event::Session, Event::Flush, Event::Trim])), 2),
            4 | 5 => (Moment::Step, 60),
            _ => (Moment::Of(Event::Write), 10),
        };
        let times = random.within(1..most + 1);
        let waiting = async {
            self.sim.wait_for(moment, times).await;
            self.sim.wait_for(Moment::Step, random.scale(16)).await;
        };
        let _ = self.clock().timeout(LONGEST_WAIT, waiting).await;
    }

    async fn inflict(self: &Rc<Self>, fault: Fault) {
        let (sim, disk) = (&self.sim, &self.disk.faults);
        match fault {
            Fault::KillGateway => self.crash(true, self.plan.one_process, false),
            Fault::KillServer => self.crash(false, true, false),
            Fault::KillBoth => self.crash(true, true, false),
            Fault::CutServerPower => self.crash(false, true, true),
            Fault::CutAllPower => self.crash(true, true, true),
            Fault::StopGateway => self.stop(self.plan.one_process).await,
            Fault::StopServer => self.stop(true).await,
            Fault::KillBroker => self.kill_broker(),
            Fault::RestoreSavedLog => self.saved_logs.iter().for_each(SimStorage::restore_any),
            Fault::Stall => disk.stalls.arm(sim, 3),
            Fault::LoseMessages => self.network.losses.arm(sim, 8),
            Fault::CutConnection => self.cut_any_connection(),
            Fault::AttackMessages => self.network.attacks.arm(sim, 32),
            Fault::FailReads => disk.reads.arm(sim, 16),
            Fault::FailWrites => disk.writes.arm(sim, 8),
            Fault::FailFlushes => disk.flushes.arm(sim, 2),
            Fault::FailAnchor => self.anchor.failures.arm(sim, 2),
            Fault::FillDisk | Fault::FillBroker => self.fill(fault == Fault::FillDisk),
            Fault::Tamper => self.adversary.borrow().strike(self.server.borrow().is_none()),
            Fault::SwapRelatives => {
                self.adversary.borrow().swap_relatives();
                self.read_any_snapshot();
                self.look();
            }
            Fault::ReplayStamps => self.replay_stamps(),
            Fault::CutJournal => {
                self.crash(true, true, false);
                self.adversary.borrow().cut_journal();
            }
            Fault::Look => self.look(),
        }
    }

    fn crash(self: &Rc<Self>, gateway: bool, server: bool, power: bool) {
        if (gateway && self.gateway.borrow().is_some()) || (server && self.server.borrow().is_some()) {
            self.sim.count(Event::Crash);
        }
        if gateway {
            self.end_gateway();
        }
        if server {
            self.count_interruption();
            self.end_server();
        }
        if power {
            self.cut_power();
        }
        self.restart_later();
    }

    fn cut_power(&self) {
        self.sim.count(Event::PowerCut);
        self.disk.cut_power();
        self.anchor.cut_power();
        self.checker.power_was_cut();
        self.may_have_lost_cache.set(true);
    }

    pub(crate) fn end_server_and_cut_power(self: &Rc<Self>) {
        self.end_server();
        self.cut_power();
    }

    async fn stop(self: &Rc<Self>, server: bool) {
        self.sim.count(Event::CleanStop);
        if !server || self.plan.one_process {
            self.wind_down_gateway().await;
            self.sim.sleep(self.sim.random.duration(4 * self.plan.disk_latency)).await;
            self.close_uplinks().await;
        }
        if server {
            self.wind_down_server().await;
            self.end_server();
        } else {
            self.end_gateway();
        }
        self.restart_later();
    }

    /// Whatever is down comes back, and a stopped disk may be tampered with first.
    fn restart_later(self: &Rc<Self>) {
        let random = &self.sim.random;
        if self.plan.faults.hostile_disk && self.server.borrow().is_none() {
            match random.within(0..6) {
                0 => self.adversary.borrow().strike(true),
                1 => self.adversary.borrow_mut().copy_disk(),
                _ => {}
            }
        }
        if self.gateway.borrow().is_none() && random.one_in(2) {
            self.replace_any_volume();
        }
        self.after_outage(Self::start_server);
        if !self.plan.one_process {
            self.after_outage(Self::start_gateway);
        }
    }

    pub(crate) fn after_outage(self: &Rc<Self>, action: impl FnOnce(&Rc<Self>) + 'static) {
        let random = &self.sim.random;
        let outage = random.duration(if random.one_in(8) { LONGEST_OUTAGE } else { self.plan.disk_latency });
        self.spawn(Owner::Nobody, async move |world| {
            world.sim.sleep(outage).await;
            action(world);
        });
    }

    pub(crate) fn kill_broker(self: &Rc<Self>) {
        self.broker.kill();
        self.after_outage(|world| world.broker.start());
    }

    /// Fills a file system for a while.
    pub(crate) fn fill(self: &Rc<Self>, disk: bool) {
        let set = move |world: &Self, full| {
            if disk { world.disk.faults.full.set(full) } else { world.broker.set_full(full) }
        };
        self.checker.space_is_short(true);
        set(self, true);
        self.spawn(Owner::Nobody, async move |world| {
            world.sim.sleep(LONGEST_WAIT / (1 << world.sim.random.within(0..14))).await;
            set(world, false);
        });
    }

    /// The sectors are then read one by one, since a neighbour could force the slow path.
    fn replay_stamps(self: &Rc<Self>) {
        for (volume, sector) in self.adversary.borrow().replay_stamps() {
            let is_used = self.plan.volumes[volume].windows.iter().any(|window| window.contains(&sector));
            let tenant = self.gateway.borrow().as_ref().and_then(|gateway| gateway.tenant(self, volume));
            if let Some(tenant) = tenant.filter(|_| is_used) {
                self.spawn(Owner::Gateway, async move |_| _ = tenant.read(sector..sector + 1).await);
            }
        }
    }

    fn look(self: &Rc<Self>) {
        if self.plan.faults.hostile_disk {
            self.adversary.borrow_mut().copy_disk();
        }
        let volume = self.sim.random.index(self.plan.volumes.len());
        if let Some(tenant) = self.gateway.borrow().as_ref().and_then(|gateway| gateway.tenant(self, volume))
        {
            self.spawn(Owner::Gateway, async move |_| _ = tenant.read_all().await);
        }
    }
}
