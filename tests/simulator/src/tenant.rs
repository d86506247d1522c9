//! Tenants: they read, write, trim and flush, and tell the checker all that they see.

use std::ops::Range;
use std::rc::Rc;
use std::time::Duration;

use hazel_core::{BlockDevice, IoError, MAX_TRANSFER};

use crate::executor::Owner;
use crate::gateway::{Gateway, Stack};
use crate::plan::{VolumePlan, set_span};
use crate::world::World;

/// Long enough for the services' own timers to fire.
const LONGEST_PAUSE: Duration = Duration::from_millis(2500);

pub(crate) struct Tenant {
    pub(crate) world: Rc<World>,
    pub(crate) volume: usize,
    pub(crate) stack: Rc<Stack>,
}

impl World {
    /// Usually reads a volume back first, before new writes hide what a crash has done.
    pub(crate) async fn start_tenants(self: &Rc<Self>, gateway: &Rc<Gateway>, volume: usize) {
        if let Some(tenant) = gateway.tenant(self, volume).filter(|_| !self.sim.random.one_in(3)) {
            let _ = tenant.read_all().await;
        }
        let count = self.plan.tenants.div_ceil(self.plan.volumes.len() as u64);
        for tenant in (0..count).filter_map(|_| gateway.tenant(self, volume)) {
            let gateway = gateway.clone();
            gateway.busy_tenants.update(|busy| busy + 1);
            self.spawn(Owner::Gateway, async move |world| {
                while !world.calm.get() {
                    tenant.act().await;
                }
                gateway.busy_tenants.update(|busy| busy - 1);
            });
        }
    }
}

impl Tenant {
    pub(crate) fn plan(&self) -> &VolumePlan {
        &self.world.plan.volumes[self.volume]
    }

    async fn act(&self) {
        let (sim, plan) = (&self.world.sim, &self.world.plan);
        let outcome = if sim.random.one_in(plan.flush_odds) {
            self.flush().await
        } else if sim.random.one_in(plan.trim_odds) {
            self.trim(self.any_trim()).await
        } else if sim.random.one_in(3) {
            self.read(self.any_transfer()).await
        } else {
            self.write(self.any_transfer()).await
        };
        if sim.random.one_in(if outcome.is_ok() { 60 } else { 4 }) {
            sim.sleep(LONGEST_PAUSE / (1 << sim.random.within(0..12))).await;
        } else {
            sim.sleep(Duration::ZERO).await;
        }
    }

    fn any_transfer(&self) -> Range<u64> {
        let random = &self.world.sim.random;
        let window = random.pick(&self.plan().windows);
        let count = random.scale(self.world.plan.longest_transfer).min(window.end - window.start);
        let first = random.within(window.start..window.end - count + 1);
        first..first + count
    }

    fn any_trim(&self) -> Range<u64> {
        let (near, far, size) = (self.any_transfer(), self.any_transfer(), self.plan().spec.sectors);
        let set = set_span(self.world.plan.layout);
        match self.world.sim.random.within(0..8) {
            0 => 0..size,
            1 => near.start.min(far.start)..near.end.max(far.end),
            2 | 3 => near.start / set * set..near.end.next_multiple_of(set).min(size),
            _ => near,
        }
    }

    /// Every window, in transfers.
    pub(crate) fn transfers(&self) -> impl Iterator<Item = Range<u64>> {
        self.plan().windows.iter().flat_map(|window| {
            window
                .clone()
                .step_by(MAX_TRANSFER)
                .map(|first| first..window.end.min(first + MAX_TRANSFER as u64))
        })
    }

    /// Succeeds if each sector was either read or refused as damaged.
    pub(crate) async fn read_all(&self) -> Result<(), IoError> {
        for mut rest in self.transfers() {
            while !rest.is_empty() {
                match self.read(rest.clone()).await {
                    Ok(()) => break,
                    // Skipping ahead finds most good sectors between the bad ones, without a read for each.
                    Err(IoError::Damaged { sector, .. }) => {
                        if sector > rest.start {
                            let _ = self.read(rest.start..sector).await;
                        }
                        rest.start = (sector + 1).max(rest.start + (rest.end - rest.start) / 4);
                    }
                    Err(error) => return Err(error),
                }
            }
        }
        Ok(())
    }

    pub(crate) async fn read(&self, sectors: Range<u64>) -> Result<(), IoError> {
        let request = self.world.checker.begin_read(self.volume, sectors.clone());
        let outcome = Box::pin(self.stack.read(sectors.start, sectors.count())).await;
        self.world.checker.end_read(&request, &outcome);
        outcome.map(drop)
    }

    pub(crate) async fn write(&self, sectors: Range<u64>) -> Result<(), IoError> {
        let (request, data) = self.world.checker.begin_write(self.volume, sectors.clone());
        let outcome = Box::pin(self.stack.write(sectors.start, data)).await;
        self.world.checker.end_write(&request, outcome);
        self.finish_change(outcome).await
    }

    pub(crate) async fn trim(&self, sectors: Range<u64>) -> Result<(), IoError> {
        self.world.disk.stamps.borrow_mut().trimmed(self.volume, &sectors);
        let request = self.world.checker.begin_trim(self.volume, sectors.clone());
        let outcome = Box::pin(self.stack.deallocate(sectors)).await;
        self.world.checker.end_trim(&request, outcome);
        self.finish_change(outcome).await
    }

    async fn finish_change(&self, outcome: Result<(), IoError>) -> Result<(), IoError> {
        if outcome.is_ok() && self.plan().strict { self.flush().await } else { outcome }
    }

    pub(crate) async fn flush(&self) -> Result<(), IoError> {
        let request = self.world.checker.begin_flush(self.volume);
        let outcome = Box::pin(self.stack.flush()).await;
        self.world.checker.end_flush(&request, outcome);
        outcome
    }
}
