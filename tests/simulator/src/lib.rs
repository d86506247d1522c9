//! A deterministic simulator of Hazel.
//!
//! It runs the real sealing, lease, link, session and store code on one thread and a virtual clock. One seed
//! decides the deployment, the tenants' requests, the order of every task and every fault. An independent
//! checker judges what the tenants see. Once the faults stop, service must resume by itself.

mod aftermath;
mod anchor;
mod broker;
#[cfg(test)]
mod cases;
mod checker;
mod cluster;
mod disk;
mod executor;
#[path = "../../../crates/hazel-store/tests/store/format_1.rs"]
mod format_1;
mod gateway;
mod migration;
mod mirrors;
mod nemesis;
mod network;
mod plan;
mod random;
mod server;
mod snapshots;
mod storage;
mod tenant;
mod totals;
mod world;

use std::fmt;
use std::num::NonZero;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::rc::Rc;

use cluster::Cluster;
use executor::{Owner, Sim, note};
pub use hazel_core::Layout;
pub use mirrors::mirror_seed;
use parking_lot::Mutex;
use plan::Plan;
use totals::Event;
pub use totals::Totals;
use world::World;

/// What a run that kept every promise did.
#[derive(Debug, PartialEq, Eq)]
pub struct Report {
    /// What it exercised.
    pub totals: Totals,
    /// A hash of its schedule, of what it wrote to the disk, and of how each request ended.
    pub trace_hash: u64,
}

/// A broken promise.
#[derive(Debug, PartialEq, Eq)]
pub struct Failure {
    layout: Layout,
    seed: u64,
    finding: String,
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { layout, seed, finding } = self;
        writeln!(f, "seed {seed} failed: {finding}")?;
        write!(
            f,
            "replay it with: cargo run --bin hazel-simulator -- --layout {layout} --seed {seed} --trace"
        )
    }
}

/// Runs one seed. With `trace`, it prints every event.
pub fn run(layout: Layout, seed: u64, trace: bool) -> Result<Report, Failure> {
    let sim = Rc::new(Sim::new(seed, trace));
    // One more draw would change the seeds that are kept as tests.
    let plan = Plan { is_congested: seed / 8 % 4 == 1, ..Plan::draw(&sim.random, layout) };
    let old_disk = migration::draw(&sim.random, layout);
    sim.count(Event::Seed);
    if mirrors::is_drawn(seed) {
        note!(sim, "mirrors, after {plan:#?}");
        let (mirrors, ending) = (mirrors::Mirrors::new(sim.clone(), &plan), sim.clone());
        mirrors.spawn(Owner::Nobody, async move |mirrors| ending.end(mirrors.run().await));
        let report = finish(&sim, layout, seed);
        mirrors.dismantle();
        return report;
    }
    if old_disk.is_none() && sim.random.one_in(cluster::ODDS) {
        note!(sim, "a cluster, after {plan:#?}");
        let cluster = Cluster::new(sim.clone(), &plan);
        let ending = sim.clone();
        cluster.spawn(Owner::Nobody, async move |cluster| ending.end(cluster.run().await));
        let report = finish(&sim, layout, seed);
        cluster.dismantle();
        return report;
    }
    let plan = match &old_disk {
        Some(old) => migration::plan_for(old, plan),
        None if seed.is_multiple_of(snapshots::ODDS) => plan.with_snapshots(),
        None => plan,
    };
    let world = World::new(sim.clone(), plan);
    note!(sim, "{:#?}", world.plan);
    if world.plan.one_process {
        sim.count(Event::OneProcess);
    }
    world.checker.space_is_short(world.plan.room.is_some());
    world.spawn(Owner::Nobody, async |world| {
        if let Some(old) = old_disk {
            return world.sim.end(world.check_migration(&old).await);
        }
        world.format().await;
        world.start_all();
        world.wreak_havoc().await;
        world.sim.end(world.check_aftermath().await);
    });
    let report = finish(&sim, layout, seed);
    world.dismantle();
    report
}

fn finish(sim: &Sim, layout: Layout, seed: u64) -> Result<Report, Failure> {
    let outcome = catch_unwind(AssertUnwindSafe(|| sim.run())).unwrap_or_else(|panic| {
        let message = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref().copied());
        Err(format!("a panic: {}", message.unwrap_or("with no message")))
    });
    let (totals, trace_hash) = sim.results();
    outcome.map(|()| Report { totals, trace_hash }).map_err(|finding| Failure { layout, seed, finding })
}

/// Runs `seeds` in order, each on all the `layouts`, on several threads, until they are used up, `keep_going` says no, or one fails.
/// Returns the totals of those that passed, and the lowest that failed.
pub fn run_many(
    layouts: &[Layout],
    seeds: impl Iterator<Item = u64> + Send,
    threads: NonZero<usize>,
    keep_going: impl Fn() -> bool + Sync,
) -> (Totals, Option<Failure>) {
    let runs = seeds.flat_map(|seed| layouts.iter().map(move |&layout| (layout, seed)));
    let (runs, totals, failures) = (Mutex::new(runs), Mutex::new(Totals::default()), Mutex::new(Vec::new()));
    let next = || (failures.lock().is_empty() && keep_going()).then(|| runs.lock().next()).flatten();
    std::thread::scope(|scope| {
        for _ in 0..threads.get() {
            scope.spawn(|| {
                while let Some((layout, seed)) = next() {
                    match run(layout, seed, false) {
                        Ok(report) => *totals.lock() += report.totals,
                        Err(failure) => failures.lock().push(failure),
                    }
                }
            });
        }
    });
    (totals.into_inner(), failures.into_inner().into_iter().min_by_key(|failure| failure.seed))
}
