//! An operator who takes, reads and deletes snapshots, and replaces volumes with copies of them, while the faults go on.
//!
//! The gateway's and the store's parts are the real ones. [`History`] stands in for the catalog, and for the task with which
//! a server follows that.

mod history;

use std::collections::BTreeSet;
use std::rc::Rc;
use std::sync::Arc;

use hazel_core::{BlockDevice, Inspect, IoError, Query, SetReport, VolumeId};
use hazel_local::{SnapshotError, take_snapshots};
use hazel_store::Anchor;
pub(crate) use history::History;

use crate::aftermath::must;
use crate::executor::{Owner, note};
use crate::gateway::Stack;
use crate::totals::Event;
use crate::world::World;

/// One seed in this many has snapshots.
pub(crate) const ODDS: u64 = 3;
/// More would only take longer to check.
const MOST_SNAPSHOTS: usize = 6;

impl World {
    /// Starts one command, and lets it run for a while.
    pub(crate) async fn use_snapshots(self: &Rc<Self>) {
        let random = &self.sim.random;
        match random.within(0..8) {
            0 | 1 => self.read_any_snapshot(),
            2 => self.delete_any_snapshot(),
            _ if self.history.finished().len() >= MOST_SNAPSHOTS => self.delete_any_snapshot(),
            _ if self.gateway.borrow().is_none() => {}
            _ => {
                let mut volumes: Vec<_> = (0..self.plan.volumes.len()).collect();
                volumes.retain(|_| !random.one_in(3));
                self.spawn(Owner::Gateway, async move |world| _ = world.take(&volumes).await);
            }
        }
        for _ in 0..random.scale(4) {
            self.bide().await;
        }
    }

    async fn take(self: &Rc<Self>, volumes: &[usize]) -> Result<(), SnapshotError> {
        let gateway = self.gateway.borrow().clone().expect("it runs this task");
        let tenants: Vec<_> = volumes.iter().filter_map(|&volume| gateway.tenant(self, volume)).collect();
        let wanted: Vec<_> = tenants.iter().map(|it| (it.volume, self.history.expect(it.volume))).collect();
        let handles = tenants.iter().map(|tenant| match &*tenant.stack {
            Stack::Locking(handle) => handle,
            Stack::Bare(_) => unreachable!("a plan with snapshots has locks"),
        });
        let parts: Vec<_> = handles.zip(wanted.iter().map(|(_, id)| *id)).collect();
        note!(self.sim, "operator: takes the snapshots {wanted:?}");
        let began = self.checker.begin_take();
        let outcome = Box::pin(take_snapshots(&parts, &self.clock())).await;
        note!(self.sim, "operator: the snapshots {wanted:?} end with {outcome:?}");
        self.checker.end_take(began, if outcome.is_ok() { &wanted } else { &[] });
        for (index, (_, id)) in wanted.into_iter().enumerate() {
            self.history.finish(id, outcome.is_ok());
            self.sim.count(if outcome.is_ok() { Event::SnapshotTaken } else { Event::SnapshotFailed });
            if index == 1 && outcome.is_ok() {
                self.sim.count(Event::SnapshotsTogether);
            }
        }
        outcome.map(drop)
    }

    fn delete_any_snapshot(&self) {
        if let Some(id) = self.sim.random.pick_any(&self.history.finished()) {
            note!(self.sim, "operator: deletes snapshot {id}");
            self.sim.count(Event::SnapshotDeleted);
            self.checker.snapshot_deleted(id);
            self.history.delete(id);
        }
    }

    /// Rolls a volume back, or deletes it and makes a clone in its place. No gateway may be running.
    pub(crate) fn replace_any_volume(&self) {
        let Some(origin) = self.sim.random.pick_any(&self.history.finished()) else { return };
        let volume = self.sim.random.index(self.plan.volumes.len());
        let id = self.history.replace(volume, origin);
        note!(self.sim, "operator: makes volume {volume} a copy of snapshot {origin}, with the ID {id}");
        let is_own = history::volume_of(origin) == volume;
        self.sim.count(if is_own { Event::VolumeRolledBack } else { Event::VolumeCloned });
        self.checker.volume_replaced(volume, Some(origin));
        self.saved_logs[volume].clear();
    }

    pub(crate) fn read_any_snapshot(self: &Rc<Self>) {
        let (random, finished) = (&self.sim.random, self.history.finished());
        if let Some(ids) = random.pick_any(&finished).zip(random.pick_any(&finished)) {
            self.spawn(self.server_owner(), async move |world| _ = world.check_snapshot(ids.into()).await);
        }
    }

    /// Reads the first of these snapshots, compares it with the second, and has the sizes of all measured.
    async fn check_snapshot(&self, [id, other]: [VolumeId; 2]) -> Result<(), IoError> {
        let store = self.store().ok_or(IoError::Unavailable)?;
        let Some(snapshot) = store.volume(id) else {
            if self.history.finished().contains(&id) {
                self.sim.fail(format!("a lost snapshot: the store lacks {id}"));
            }
            return Err(IoError::VolumeFailed);
        };
        let snapshot = self.sealing(Arc::default(), 0, snapshot);
        for sector in self.plan.volumes[0].sectors().collect::<BTreeSet<_>>() {
            let before = self.checker.glitches();
            let read = Box::pin(snapshot.read(sector, 1)).await;
            self.checker.snapshot_read(id, sector, before, &read);
            if let Err(error @ (IoError::Unavailable | IoError::VolumeFailed | IoError::OutOfRange)) = read {
                return Err(error);
            }
        }
        let (mut differing, mut next) = (BTreeSet::new(), Some(0));
        while let Some(from) = next {
            let report: SetReport = match snapshot
                .ask(Query::NextChange {
                    from,
                    since: hazel_core::Relative { id: other.short(), by_block: false },
                })
                .await
            {
                // They are no relatives, or one is damaged or deleted. A push then sends everything.
                Err(IoError::OutOfRange) => return Ok(()),
                report => report?,
            };
            differing.extend(report.each_sector().filter_map(|(it, is_written)| is_written.then_some(it)));
            differing.extend(report.trimmed_sectors());
            next = report.end();
        }
        self.checker.snapshots_compared([id, other], &differing);
        store.snapshot_sizes().await.map(drop).map_err(|_| IoError::Unavailable)
    }

    /// Once the faults have stopped, a snapshot can be taken, and every one reads.
    pub(crate) async fn check_snapshots(self: &Rc<Self>) -> Result<(), String> {
        if !self.plan.has_snapshots {
            return Ok(());
        }
        match self.take(&[0]).await {
            Err(SnapshotError::Io(IoError::NoSpace)) if self.plan.is_overcommitted() => {}
            taken => taken.map_err(|error| format!("service did not resume: a snapshot failed: {error}"))?,
        }
        let finished = self.history.finished();
        for &id in &finished {
            must("a read of a snapshot", self.check_snapshot([id, self.sim.random.pick(&finished)]).await)?;
        }
        Ok(())
    }

    /// Deletes all snapshots and volumes in any order, which must leave no block in use.
    pub(crate) async fn check_deletion(self: &Rc<Self>) -> Result<(), String> {
        let Some(store) = self.store().filter(|_| self.plan.has_snapshots) else { return Ok(()) };
        self.sim.count(Event::SnapshotSeed);
        self.end_gateway();
        let mut left = self.history.finished();
        left.extend((0..self.plan.volumes.len()).map(|volume| self.spec(volume).id));
        while !left.is_empty() {
            let id = left.swap_remove(self.sim.random.index(left.len()));
            store.remove(&[id]).await.map_err(|error| format!("a deletion failed: {error}"))?;
            let snapshots: Vec<_> =
                self.history.finished().into_iter().filter(|it| left.contains(it)).collect();
            if let Some(id) = self.sim.random.pick_any(&snapshots).filter(|_| self.sim.random.one_in(3)) {
                must("a read of a snapshot", self.check_snapshot([id, id]).await)?;
            }
        }
        store.close().await.map_err(|error| format!("a stop failed: {error}"))?;
        self.disk.check_empty(&self.anchor.load().await.map_err(|error| error.to_string())?)
    }
}
