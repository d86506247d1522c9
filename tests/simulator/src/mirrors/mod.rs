//! Runs in which one volume has copies on several servers, and two gateways take turns at serving it.
//!
//! Each server is a [`World`] with all of its faults. The mirror, its keeper and the catalog's rules are the real ones. A
//! gateway that has been replaced may go on for long without knowing. Snapshots, and a refused disk's salvage, are left out.

mod broker;
mod gateway;
mod ledger;

use std::cell::{Cell, RefCell};
use std::ops::Range;
use std::rc::Rc;
use std::time::Duration;

use hazel_catalog::Change;
use hazel_core::{Clock, IoError, Protection, Seal, SealedDevice, Stripes, WINDOW_SECTORS};
use hazel_local::Timing;
use hazel_store::VolumeSpec;

use self::broker::{SimBroker, disk_id};
use self::gateway::Machine;
use self::ledger::Ledger;
use crate::aftermath::{HANG, must};
use crate::checker::Secrecy;
use crate::cluster::catalog::VOLUME;
use crate::executor::{Owner, Sim, note};
use crate::plan::{Faults, Plan, VolumePlan};
use crate::totals::Event;
use crate::world::World;

const ODDS: u64 = 8;
const REMAINDER: u64 = 5;
/// Those of one stripe. Its end lies inside a chunk of the second window.
const SECTORS: u64 = WINDOW_SECTORS + 128;

/// The seed of the run with mirrors that has this number.
pub fn mirror_seed(number: u64) -> u64 {
    number.wrapping_mul(ODDS).wrapping_add(REMAINDER)
}

pub(crate) fn is_drawn(seed: u64) -> bool {
    seed % ODDS == REMAINDER
}

pub(crate) struct Mirrors {
    sim: Rc<Sim>,
    /// One for each disk. The first also has the broker's leases, and its plan says how hosts behave.
    members: Vec<Rc<World>>,
    stripes: Stripes,
    /// The few sectors that hosts use.
    windows: Vec<Range<u64>>,
    timing: Timing,
    broker: Rc<SimBroker>,
    machines: [Machine; 2],
    ledger: RefCell<Ledger>,
    /// Whether a disk may have lost unflushed writes without a word, as an adversary can arrange.
    may_hide_loss: Cell<bool>,
    /// Set from an operator's acceptance of a loss until a gateway serves, which may be a later one.
    is_loss_accepted: Cell<bool>,
    calm: Cell<bool>,
}

impl Mirrors {
    pub(crate) fn new(sim: Rc<Sim>, plan: &Plan) -> Rc<Self> {
        let random = &sim.random;
        let (hostile, failing) = (random.one_in(2), random.one_in(2));
        // A member's checker takes a sector's number in the volume for its number on the disk.
        let stripes = if !hostile && !failing && random.one_in(2) { 2 } else { 1 };
        let copies = if stripes == 1 { random.pick(&[2, 2, 3]) } else { 2 };
        let window = |_| {
            let (edge, len) = (
                random.pick(&[0, 64, 96, 224, WINDOW_SECTORS, SECTORS]) * stripes,
                random.pick(&[2, 4, 8, 40]),
            );
            let start = edge.saturating_sub(random.within(0..len + 1)).min(SECTORS * stripes - len);
            start..start + len
        };
        let windows: Vec<_> = (0..random.within(1..4)).map(window).collect();
        let secrecy = Rc::new(Secrecy::new(sim.clone()));
        let member = |member| {
            let faults = Faults {
                lossy_network: !random.one_in(3),
                hostile_network: hostile && random.one_in(3),
                failing_disk: failing && random.one_in(2),
                full_disk: failing && random.one_in(3),
                hostile_disk: hostile && !random.one_in(4),
            };
            let spec =
                VolumeSpec { sectors: SECTORS, protection: Protection::Freshness, ..plan.volumes[0].spec };
            let volumes = vec![VolumePlan { spec, strict: false, windows: windows.clone() }];
            let plan = Plan { member, one_process: false, volumes, room: None, faults, ..plan.clone() };
            World::sharing(sim.clone(), plan, secrecy.clone())
        };
        let members: Vec<_> = (0..(0..stripes * copies).count() + random.index(2)).map(member).collect();
        let broker = SimBroker::new(sim.clone(), members.len(), (stripes, copies), SECTORS * stripes);
        for member in &members {
            let (broker, disk) = (broker.clone(), disk_id(member.plan.member));
            member.doorkeeper.replace(Some(Box::new(move |hello| broker.admit(disk, hello))));
        }
        let timing = Timing {
            drop_after: Duration::from_millis(random.pick(&[100, 1000, 5000])),
            rebuild_after: Duration::from_secs(random.pick(&[2, 1800])),
            time_limit: plan.time_limit,
            rate: random.one_in(3).then(|| (1 << 18).try_into().expect("it is positive")),
        };
        Rc::new(Self {
            machines: [0, 1].map(|number| Machine::new(&sim, number, members.len())),
            ledger: Ledger::new(windows.iter().cloned().flatten()).into(),
            may_hide_loss: members.iter().any(|it| it.plan.faults.hostile_disk).into(),
            stripes: Stripes::over((0..stripes).count()),
            is_loss_accepted: Cell::default(),
            calm: Cell::default(),
            members,
            windows,
            timing,
            broker,
            sim,
        })
    }

    fn plan(&self) -> &Plan {
        &self.members[0].plan
    }

    pub(crate) fn spawn(self: &Rc<Self>, owner: Owner, task: impl AsyncFnOnce(&Rc<Self>) + 'static) {
        let mirrors = self.clone();
        self.sim.spawn(owner, async move { task(&mirrors).await });
    }

    pub(crate) async fn run(self: &Rc<Self>) -> Result<(), String> {
        self.sim.count(Event::MirrorSeed);
        for (number, member) in self.members.iter().enumerate() {
            member.format().await;
            member.start_server();
            self.spawn(Owner::Nobody, async move |mirrors| mirrors.follow_catalog(number).await);
        }
        self.members[0].broker.start();
        (0..2).for_each(|number| self.start_gateway(number));
        for _ in 0..self.sim.random.within(10..38) {
            self.members[0].bide().await;
            if self.sim.random.one_in(6) {
                self.sim.sleep(self.sim.random.duration(2 * self.timing.drop_after)).await;
            }
            self.inflict().await;
        }
        self.calm.set(true);
        self.broker.stop_failing();
        futures_util::future::join_all(self.members.iter().map(World::calm_down)).await;
        let checks = self.members[0].clock().timeout(2 * HANG, self.check_aftermath()).await;
        checks.map_err(|_| format!("a hang: the copies are still {:?}", self.broker.volume().placement))?
    }

    /// What a disk's server does for the catalog. A copy that has moved away stays on its disk, to come back as junk.
    async fn follow_catalog(&self, number: usize) {
        loop {
            let changed = self.broker.changed();
            self.sim.sleep(self.sim.random.duration(20 * self.plan().disk_latency)).await;
            if self.members[number].store().is_some() && self.broker.show_label(number) {
                changed.await;
            } else {
                self.sim.sleep(Duration::from_millis(250)).await;
            }
        }
    }

    fn end_server(&self, member: &Rc<World>, cuts_power: bool) {
        self.may_hide_loss.update(|may| may || member.disk.has_unrecorded_loss.get());
        if cuts_power {
            member.end_server_and_cut_power()
        } else {
            member.end_server()
        }
        if member.plan.faults.hostile_disk && self.sim.random.one_in(4) {
            member.adversary.borrow().strike(true);
        }
        let outage = self
            .sim
            .random
            .duration(self.timing.drop_after * self.sim.random.pick(&[0, 1, 4]) + Duration::from_millis(1));
        member.spawn(Owner::Nobody, async move |world| {
            world.sim.sleep(outage).await;
            world.start_server();
        });
    }

    async fn inflict(self: &Rc<Self>) {
        let (sim, random) = (&self.sim, &self.sim.random);
        let (member, fault, active) =
            (random.pick(&self.members), random.within(0..32), self.broker.active());
        let (faults, disk) = (member.plan.faults, &member.disk.faults);
        note!(sim, "nemesis: fault {fault} on member {}", member.plan.member);
        match fault {
            0 => self.end_server(&member, false),
            1..=3 => self.end_server(&member, true),
            4 | 5 => self.end_gateway(active),
            6 => {
                self.end_gateway(active);
                self.members
                    .iter()
                    .filter(|_| !random.one_in(3))
                    .for_each(|member| self.end_server(member, true));
            }
            7 => self.stop_gateway(active).await,
            8 | 9 => self.take_over(1 - active),
            10 => self.broker.go_down(),
            11 => self.broker.restore(),
            12 => self.members[0].kill_broker(),
            13 | 14 => self.change_copies(member.plan.member),
            15 | 16 if faults.lossy_network => member.network.losses.arm(sim, 8),
            17 if faults.lossy_network => member.cut_any_connection(),
            18 if faults.hostile_network => member.network.attacks.arm(sim, 32),
            19 if faults.failing_disk => disk.reads.arm(sim, 16),
            20 | 21 if faults.failing_disk => disk.writes.arm(sim, 8),
            22 if faults.failing_disk => disk.flushes.arm(sim, 2),
            23 if faults.failing_disk => member.anchor.failures.arm(sim, 2),
            24 if faults.full_disk => member.fill(true),
            25..=29 if faults.hostile_disk => {
                member.adversary.borrow().strike(member.server.borrow().is_none())
            }
            30 if faults.hostile_disk => member.adversary.borrow_mut().copy_disk(),
            _ if random.one_in(3) => disk.stalls.arm(sim, 3),
            _ => {}
        }
    }

    /// An operator's command, which may or may not get through.
    fn change_copies(self: &Rc<Self>, member: usize) {
        let random = &self.sim.random;
        let change = match random.within(0..4) {
            0 => Change::DrainDevice { id: disk_id(member), onto: None },
            1 => Change::ClearDevice { id: disk_id(member) },
            _ => Change::SetCopies { volume: VOLUME, copies: random.pick(&[1, 2, 2, 3]), disks: Vec::new() },
        };
        self.spawn(Owner::Nobody, async move |mirrors| _ = mirrors.broker.apply(None, change).await);
    }

    /// Whether some list of current copies has had none that is sure to be whole in this sector.
    fn may_be_lost(&self, sector: u64) -> bool {
        let (stripe, _) = self.stripes.locate(sector);
        let is_harmed = |disk| {
            (0..)
                .zip(&self.members)
                .any(|(it, member)| disk_id(it) == disk && member.checker.may_be_harmed(sector))
        };
        let lists = self.broker.lists.borrow();
        lists.iter().any(|list| {
            list.iter().filter(|it| usize::from(it.stripe) == stripe).all(|it| is_harmed(it.disk))
        })
    }

    async fn check_aftermath(self: &Rc<Self>) -> Result<(), String> {
        let sectors: Vec<_> = self.ledger.borrow().sectors().collect();
        let may_have_lost_any = || sectors.iter().any(|&sector| self.may_be_lost(sector));
        let host = loop {
            let placement = self.broker.volume().placement;
            // A copy that is leaving is kept while it may be all that has a sector.
            let is_kept =
                |it: &hazel_catalog::DiskCopy| it.is_leaving && !it.is_current() && may_have_lost_any();
            let is_complete =
                placement.copies.iter().all(|it| it.is_current() && !it.is_leaving || is_kept(it));
            match self
                .idle_host()
                .filter(|host| is_complete && (host.are_copies_settled() || may_have_lost_any()))
            {
                Some(host) => break host,
                None => self.sim.sleep(Duration::from_secs(5)).await,
            }
        };
        self.compare_copies(&sectors, false).await?;
        must("a scrub", host.scrub().await)?;
        self.compare_copies(&sectors, true).await?;
        for &sector in &sectors {
            match host.read(sector..sector + 1).await {
                Err(IoError::Damaged { .. }) => must("a write", host.write(sector..sector + 1).await)?,
                read => must("a read", read)?,
            }
        }
        must("a flush", host.flush().await)?;
        drop(host);
        self.end_gateway(self.broker.active());
        self.members.iter().for_each(|member| member.end_server_and_cut_power());
        self.members.iter().for_each(World::start_server);
        let host = loop {
            self.sim.sleep(Duration::from_secs(30)).await;
            if let Some(host) = self.idle_host() {
                break host;
            }
        };
        for sector in sectors {
            match host.read(sector..sector + 1).await {
                Err(IoError::Damaged { .. }) => {}
                read => must("a read", read)?,
            }
        }
        Ok(())
    }

    /// Reads the stores themselves. Before a scrub, only the copies that nobody has harmed must agree.
    async fn compare_copies(&self, sectors: &[u64], is_scrubbed: bool) -> Result<(), String> {
        let placement = self.broker.volume().placement;
        for &sector in sectors.iter().filter(|&&sector| !self.may_be_lost(sector)) {
            let ((stripe, there), mut first) = (self.stripes.locate(sector), None);
            for (number, member) in self.members.iter().enumerate() {
                let holds = placement
                    .copy_on(disk_id(number))
                    .is_some_and(|it| it.is_current() && usize::from(it.stripe) == stripe);
                if !holds || !is_scrubbed && member.checker.may_be_harmed(sector) {
                    continue;
                }
                let (volume, seal) =
                    (member.store().and_then(|it| it.volume(member.spec(0).id)), &mut [Seal::LOST]);
                let data =
                    volume.ok_or("service did not resume: a store is not open")?.read(there, seal).await;
                let found = (seal[0], data.map(|data| data.to_vec()));
                if *first.get_or_insert(found.clone()) != found || found.1.is_err() {
                    return Err(format!(
                        "the copies differ: sector {sector} on member {number} has {:?}",
                        found.0
                    ));
                }
                self.sim.count(Event::CopyCompared);
            }
        }
        Ok(())
    }

    /// Drops all that refers back to it, so that it can be freed.
    pub(crate) fn dismantle(&self) {
        self.machines.iter().for_each(|machine| machine.kill(&self.sim));
        self.members.iter().for_each(|member| member.dismantle());
    }
}
