//! Runs in which a gateway's whole stack serves one volume that is striped over several servers, while the catalog
//! changes.
//!
//! Each member is a [`World`] with a disk, a network and a checker of its own, which counts in blocks of 512 bytes. The
//! faults are crashes, power cuts, stalls and a lossy network, so no request may fail except for being unavailable.

pub(crate) mod catalog;
mod gateway;
mod host;

use std::cell::{Cell, RefCell};
use std::ops::Range;
use std::rc::Rc;
use std::time::Duration;

use hazel_catalog::{Change, Limits};
use hazel_core::{Clock, IoError, Protection, SECTOR_SIZE};
use hazel_store::VolumeSpec;

use self::catalog::{SimCatalog, VOLUME};
use self::gateway::Gateway;
use self::host::Host;
use crate::aftermath::{HANG, must};
use crate::checker::Secrecy;
use crate::executor::{Owner, Sim, note};
use crate::network::LONGEST_DELAY;
use crate::plan::{Faults, Plan, VolumePlan};
use crate::totals::Event;
use crate::world::World;

/// One seed in this many is such a run.
pub(crate) const ODDS: u64 = 10;
const BLOCK_SIZE: usize = 512;
const BLOCKS: u64 = (SECTOR_SIZE / BLOCK_SIZE) as u64;
/// The sectors that go to one member in a row, as `docs/operating.md` has it.
const STRIPE: u64 = 64;
const STRIPES_PER_MEMBER: u64 = 4;

pub(crate) struct Cluster {
    sim: Rc<Sim>,
    /// The first also has the broker's leases, and its plan says how hosts behave.
    members: Vec<Rc<World>>,
    protection: Protection,
    /// The few sectors that hosts use.
    windows: Vec<Range<u64>>,
    catalog: SimCatalog,
    gateway: RefCell<Option<Rc<Gateway>>>,
    calm: Cell<bool>,
}

/// The members that have these blocks of the volume, in order, each with its own numbers for them.
fn locate(members: usize, blocks: Range<u64>) -> impl Iterator<Item = (usize, Range<u64>)> {
    let unit = STRIPE * BLOCKS;
    (blocks.start / unit..blocks.end.div_ceil(unit)).map(move |stripe| {
        let (start, end) = (blocks.start.max(stripe * unit), blocks.end.min((stripe + 1) * unit));
        let there = stripe / members as u64 * unit + start % unit;
        (usize::try_from(stripe).expect("the volume is small") % members, there..there + end - start)
    })
}

fn blocks_of(sectors: &Range<u64>) -> Range<u64> {
    sectors.start * BLOCKS..sectors.end * BLOCKS
}

impl Cluster {
    pub(crate) fn new(sim: Rc<Sim>, plan: &Plan) -> Rc<Self> {
        let random = &sim.random;
        let count = random.pick(&[1, 2, 2, 3]);
        let protection = if random.one_in(6) { Protection::Integrity } else { Protection::Freshness };
        let window = |_| {
            let (edge, len) =
                (random.within(1..count as u64 * STRIPES_PER_MEMBER) * STRIPE, random.pick(&[1, 2, 4, 8]));
            let start = edge - random.within(0..len + 1);
            start..start + len
        };
        let windows: Vec<_> = (0..random.within(1..4)).map(window).collect();
        let (secrecy, faults) = (
            Rc::new(Secrecy::new(sim.clone())),
            Faults { lossy_network: !random.one_in(3), ..Faults::default() },
        );
        let member = |member| {
            let pieces = windows.iter().flat_map(|window| locate(count, blocks_of(window)));
            let windows = pieces.filter(|(owner, _)| *owner == member).map(|(_, blocks)| blocks).collect();
            let spec =
                VolumeSpec { sectors: STRIPES_PER_MEMBER * STRIPE, protection, ..plan.volumes[0].spec };
            let volumes = vec![VolumePlan { spec, strict: false, windows }];
            let plan = Plan {
                member,
                block_size: BLOCK_SIZE,
                one_process: false,
                volumes,
                room: None,
                faults,
                ..plan.clone()
            };
            World::sharing(sim.clone(), plan, secrecy.clone())
        };
        let (members, catalog) =
            ((0..count).map(member).collect(), SimCatalog::new(sim.clone(), count, protection));
        Rc::new(Self {
            members,
            protection,
            windows,
            catalog,
            gateway: RefCell::default(),
            calm: Cell::default(),
            sim,
        })
    }

    fn plan(&self) -> &Plan {
        &self.members[0].plan
    }

    fn sectors(&self) -> u64 {
        self.members.len() as u64 * STRIPES_PER_MEMBER * STRIPE
    }

    pub(crate) fn spawn(self: &Rc<Self>, owner: Owner, task: impl AsyncFnOnce(&Rc<Self>) + 'static) {
        let cluster = self.clone();
        self.sim.spawn(owner, async move { task(&cluster).await });
    }

    pub(crate) async fn run(self: &Rc<Self>) -> Result<(), String> {
        self.sim.count(if self.members.len() > 1 { Event::StripedSeed } else { Event::UnstripedSeed });
        for member in &self.members {
            member.format().await;
        }
        self.start_all();
        for _ in 0..self.sim.random.within(10..38) {
            self.members[0].bide().await;
            if self.sim.random.one_in(3) { self.change_catalog() } else { self.inflict().await }
        }
        self.calm.set(true);
        self.catalog.stop_failing();
        futures_util::future::join_all(self.members.iter().map(World::calm_down)).await;
        let checks = self.members[0].clock();
        checks
            .timeout(HANG, self.check_aftermath())
            .await
            .map_err(|_| "a hang: a request was never answered")?
    }

    fn start_all(self: &Rc<Self>) {
        self.members[0].broker.start();
        self.members.iter().for_each(World::start_server);
        self.start_gateway();
    }

    async fn inflict(self: &Rc<Self>) {
        let (sim, first) = (&self.sim, &self.members[0]);
        let (member, fault) = (sim.random.pick(&self.members), sim.random.within(0..12));
        note!(sim, "nemesis: fault {fault} on member {}", member.plan.member);
        match fault {
            0 => member.end_server(),
            1..=3 => member.end_server_and_cut_power(),
            4 => self.end_gateway(),
            5 => self.cut_all_power(),
            6 => {
                futures_util::future::join_all(self.members.iter().map(|it| it.close_uplinks())).await;
                self.end_gateway();
            }
            7 => first.kill_broker(),
            8 | 9 if member.plan.faults.lossy_network => member.network.losses.arm(sim, 8),
            10 if member.plan.faults.lossy_network => member.cut_any_connection(),
            _ => member.disk.faults.stalls.arm(sim, 3),
        }
        for member in self.members.iter().filter(|member| member.server.borrow().is_none()) {
            member.after_outage(World::start_server);
        }
        let cluster = self.clone();
        first.after_outage(move |_| cluster.start_gateway());
    }

    fn cut_all_power(&self) {
        self.end_gateway();
        self.members.iter().for_each(World::end_server_and_cut_power);
    }

    /// An operator's command, which may or may not get through.
    fn change_catalog(self: &Rc<Self>) {
        let random = &self.sim.random;
        let change = match random.within(0..6) {
            0 => Change::SetLimits {
                volume: VOLUME,
                limits: Limits {
                    iops: random.pick(&[0, 50, 2000]),
                    bandwidth: random.pick(&[0, 0, 1 << 20]),
                },
            },
            1 => Change::SetSettings { volume: VOLUME, strict: random.one_in(2), read_only: false },
            2 | 3 => Change::RotateKey { volume: VOLUME, revision: self.catalog.volume().keys.revision },
            _ => return self.spawn(Owner::Gateway, async |cluster| _ = cluster.reseal().await),
        };
        self.spawn(Owner::Nobody, async move |cluster| _ = cluster.catalog.apply(change).await);
    }

    /// All must be there under one new key alone, after one more power cut.
    async fn check_aftermath(self: &Rc<Self>) -> Result<(), String> {
        let host = self.idle_host()?;
        // It may still have a loss to report.
        let _ = host.flush().await;
        for window in &self.windows {
            must("a read", host.read(window.clone()).await)?;
            must("a write", host.write(window.start..window.start + 1, false).await)?;
        }
        let rotation = Change::RotateKey { volume: VOLUME, revision: self.catalog.volume().keys.revision };
        if !self.catalog.apply(rotation).await {
            return Err("service did not resume: the catalog takes no change".into());
        }
        self.sim.sleep(LONGEST_DELAY).await;
        must("a re-seal", self.reseal().await.then_some(()).ok_or(IoError::Unavailable))?;
        must("a flush", host.flush().await)?;
        drop(host);
        self.cut_all_power();
        self.start_all();
        self.sim.sleep(LONGEST_DELAY).await;
        let host = self.idle_host()?;
        for window in &self.windows {
            must("a read", host.read(window.clone()).await)?;
        }
        Ok(())
    }

    fn idle_host(self: &Rc<Self>) -> Result<Host, String> {
        match self.gateway.borrow().as_ref() {
            Some(gateway) if gateway.busy_hosts.get() > 0 => {
                Err("a hang: a request was never answered".into())
            }
            gateway => gateway
                .and_then(|it| self.host(it))
                .ok_or("service did not resume: the volume is not served".into()),
        }
    }

    /// Drops all that refers back to the cluster, so that it can be freed.
    pub(crate) fn dismantle(&self) {
        self.sim.kill(Owner::Gateway);
        drop(self.gateway.take());
        self.members.iter().for_each(|member| member.dismantle());
    }
}

const LONGEST_PAUSE: Duration = Duration::from_secs(1);
