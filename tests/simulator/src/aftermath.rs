//! After the faults: service must resume unaided, rewriting must heal, and trimming must make room.

use std::rc::Rc;
use std::time::Duration;

use hazel_core::{Clock, IoError};

use crate::disk::LONGEST_STALL;
use crate::executor::note;
use crate::network::LONGEST_DELAY;
use crate::storage::SimStorage;
use crate::tenant::Tenant;
use crate::world::World;

/// Far longer than any of the last steps takes.
pub(crate) const HANG: Duration = Duration::from_secs(600);

impl World {
    pub(crate) async fn check_aftermath(self: &Rc<Self>) -> Result<(), String> {
        self.calm_down().await;
        let checks = async {
            let tenants = self.served_tenants()?;
            for tenant in &tenants {
                // It may still have a loss to report.
                let _ = tenant.flush().await;
                must("a read", tenant.read_all().await)?;
            }
            self.check_snapshots().await?;
            if self.plan.is_overcommitted() && !self.plan.faults.hostile_disk {
                self.check_room(tenants).await?;
            } else {
                self.check_healing(tenants).await?;
                self.check_snapshots().await?;
            }
            self.check_deletion().await
        };
        self.clock().timeout(HANG, checks).await.map_err(|_| "a hang: a request was never answered")?
    }

    pub(crate) async fn calm_down(self: &Rc<Self>) {
        note!(self.sim, "nemesis: rests");
        self.calm.set(true);
        let disk = &self.disk.faults;
        let disk = [&disk.reads, &disk.writes, &disk.flushes, &disk.stalls, &self.anchor.failures];
        disk.into_iter().chain([&self.network.losses, &self.network.attacks]).for_each(|it| it.disarm());
        // What a damaged leaf page named stays taken until a scrub, so an adversary can fill any device.
        if self.plan.faults.hostile_disk {
            self.disk.enlarge();
        }
        // Whatever was held up has arrived by then, and whatever was lost has been given up on.
        let settling = LONGEST_STALL + LONGEST_DELAY + 3 * self.plan.time_limit;
        self.sim.sleep(settling).await;
        if self.gateway.borrow().as_ref().is_some_and(|gateway| gateway.needs_restart.get()) {
            self.end_gateway();
            // Once it has shown a rollback, only a salvage would let a saved log go.
            self.saved_logs.iter().for_each(SimStorage::forget_rollback);
            self.start_gateway();
            self.sim.sleep(settling).await;
        }
    }

    fn served_tenants(self: &Rc<Self>) -> Result<Vec<Tenant>, String> {
        let gateway = self.gateway.borrow().clone().ok_or("service did not resume: the store is not open")?;
        if gateway.busy_tenants.get() > 0 {
            return Err("a hang: a request was never answered".into());
        }
        let tenants: Option<_> = (0..self.plan.volumes.len()).map(|it| gateway.tenant(self, it)).collect();
        tenants.ok_or_else(|| "service did not resume: a volume is not served".into())
    }

    /// Rewrites everything. After one more power cut, all of it must be there.
    async fn check_healing(self: &Rc<Self>, tenants: Vec<Tenant>) -> Result<(), String> {
        for tenant in tenants {
            for sectors in tenant.transfers() {
                must("a write", tenant.write(sectors.clone()).await)?;
                must("a read", tenant.read(sectors).await)?;
            }
            must("a flush", tenant.flush().await)?;
        }
        self.end_gateway();
        self.end_server();
        self.disk.cut_power();
        self.anchor.cut_power();
        self.checker.power_was_cut();
        self.start_all();
        self.sim.sleep(LONGEST_DELAY).await;
        for tenant in self.served_tenants()? {
            must("a read", tenant.read_all().await)?;
        }
        Ok(())
    }

    /// On a disk too small for everything, each set must fit once the others are trimmed.
    async fn check_room(&self, tenants: Vec<Tenant>) -> Result<(), String> {
        // The data of a snapshot that has clones stays while they do.
        if self.plan.has_snapshots {
            return Ok(());
        }
        for tenant in &tenants {
            // While a resend is owed, flushes fail, and with them the trims of a strict volume.
            let _ = tenant.trim(0..tenant.plan().spec.sectors).await;
            self.sim.sleep(LONGEST_DELAY).await;
            must("a flush", tenant.flush().await)?;
        }
        for tenant in tenants {
            for sector in tenant.transfers().map(|sectors| sectors.start..sectors.start + 1) {
                must("a write", tenant.write(sector.clone()).await)?;
                must("a read", tenant.read(sector).await)?;
                // A set that is kept in place gives its blocks back only as a whole.
                must("a trim", tenant.trim(0..tenant.plan().spec.sectors).await)?;
            }
        }
        Ok(())
    }

    pub(crate) fn start_all(self: &Rc<Self>) {
        self.broker.start();
        self.start_server();
        if !self.plan.one_process {
            self.start_gateway();
        }
    }
}

pub(crate) fn must(what: &str, outcome: Result<(), IoError>) -> Result<(), String> {
    outcome.map_err(|error| format!("service did not resume: {what} failed after the last fault: {error}"))
}
