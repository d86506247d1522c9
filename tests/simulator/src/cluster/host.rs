//! Hosts of a cluster's volume. They tell each member's checker of that member's part in every request.

use std::ops::Range;
use std::rc::Rc;
use std::time::Duration;

use hazel_buf::Buf;
use hazel_catalog::Limits;
use hazel_core::{Asker, IoError, SECTOR_SIZE};

use super::gateway::{Gateway, Handle};
use super::{BLOCK_SIZE, BLOCKS, Cluster, LONGEST_PAUSE, blocks_of, locate};
use crate::checker::{Checker, Request};
use crate::executor::{Owner, Sim};
use crate::totals::Event;

/// How far ahead of its limits a volume may run.
const BURST: Duration = Duration::from_millis(100);

pub(super) struct Host {
    cluster: Rc<Cluster>,
    gateway: Rc<Gateway>,
    handle: Rc<Handle>,
}

/// The connection that one request came over. Its host gives up at the deadline.
struct Connection<'a> {
    sim: &'a Sim,
    deadline: Duration,
    is_nbd: bool,
}

impl Asker for Connection<'_> {
    fn has_left(&self) -> bool {
        self.sim.now() >= self.deadline
    }

    fn outwaits_outages(&self) -> bool {
        self.is_nbd
    }
}

impl Cluster {
    /// A host on any one worker, if the volume is being served.
    pub(super) fn host(self: &Rc<Self>, gateway: &Rc<Gateway>) -> Option<Host> {
        Some(Host {
            cluster: self.clone(),
            gateway: gateway.clone(),
            handle: self.sim.random.pick(gateway.handles.get()?),
        })
    }

    pub(super) fn start_hosts(self: &Rc<Self>, gateway: &Rc<Gateway>) {
        for host in (0..self.plan().tenants).filter_map(|_| self.host(gateway)) {
            gateway.busy_hosts.update(|busy| busy + 1);
            self.spawn(Owner::Gateway, async move |cluster| {
                while !cluster.calm.get() {
                    host.act().await;
                }
                host.gateway.busy_hosts.update(|busy| busy - 1);
            });
        }
    }
}

impl Host {
    async fn act(&self) {
        let (sim, plan) = (&self.cluster.sim, self.cluster.plan());
        let (random, window) = (&sim.random, sim.random.pick(&self.cluster.windows));
        let first = random.within(window.clone());
        let (sectors, fua) = (first..random.within(first..window.end) + 1, random.one_in(10));
        let outcome = match random.within(0..3) {
            _ if random.one_in(plan.flush_odds) => self.flush().await,
            _ if random.one_in(plan.trim_odds) => {
                self.trim(if random.one_in(6) { 0..self.cluster.sectors() } else { sectors }, fua).await
            }
            0 => self.read(sectors).await,
            1 => self.write(sectors, fua).await,
            _ => {
                let at = random.within(0..BLOCKS);
                self.patch(first, at..random.within(at..BLOCKS) + 1, fua).await
            }
        };
        let pauses = random.one_in(if outcome.is_ok() { 60 } else { 4 });
        sim.sleep(if pauses { random.duration(LONGEST_PAUSE) } else { Duration::ZERO }).await;
    }

    /// Waits for the volume's limits as a front end does, and checks that they hold.
    async fn admit(&self, bytes: usize) -> Connection<'_> {
        let (sim, asked) = (&*self.cluster.sim, self.cluster.sim.now());
        self.handle.admit(bytes).await.expect("the volume is never taken down");
        let (limits, since, before) = self.gateway.admitted.get();
        let is_over = |used: u64, rate: u64| {
            rate > 0
                && u128::from(used) * 1_000_000 > u128::from(rate) * (sim.now() - since + BURST).as_micros()
        };
        // A request is paid for after it starts, and those whose turns have come may start in any order.
        let largest = (hazel_core::MAX_TRANSFER * SECTOR_SIZE) as u64;
        if is_over(before.iops.saturating_sub(1), limits.iops)
            || is_over(before.bandwidth.saturating_sub(largest), limits.bandwidth)
        {
            sim.fail(format!("a limit did not hold: {before:?} in {:?} under {limits:?}", sim.now() - since));
        }
        self.gateway.admitted.set((
            limits,
            since,
            Limits { iops: before.iops + 1, bandwidth: before.bandwidth + bytes as u64 },
        ));
        if sim.now() > asked {
            sim.count(Event::Throttled);
        }
        let gives_up_soon = !self.cluster.calm.get() && sim.random.one_in(8);
        let wait =
            if gives_up_soon { sim.random.duration(LONGEST_PAUSE) } else { self.cluster.plan().time_limit };
        Connection { sim, deadline: sim.now() + wait, is_nbd: sim.random.one_in(2) }
    }

    fn parts(&self, blocks: Range<u64>) -> impl Iterator<Item = (&Checker, Range<u64>)> {
        locate(self.cluster.members.len(), blocks)
            .map(|(member, blocks)| (&*self.cluster.members[member].checker, blocks))
    }

    pub(super) async fn read(&self, sectors: Range<u64>) -> Result<(), IoError> {
        let count = sectors.clone().count();
        let connection = self.admit(count * SECTOR_SIZE).await;
        let begin = |(checker, blocks): (_, Range<u64>)| {
            (checker, blocks.clone().count() * BLOCK_SIZE, Checker::begin_read(checker, 0, blocks))
        };
        let parts: Vec<_> = self.parts(blocks_of(&sectors)).map(begin).collect();
        let (outcome, mut at) = (Box::pin(self.handle.read_for(&connection, sectors.start, count)).await, 0);
        for (checker, len, request) in parts {
            checker.end_read(
                &request,
                &outcome.as_ref().map(|data| Buf::copy_from(&data[at..at + len])).map_err(|error| *error),
            );
            at += len;
        }
        outcome.map(drop)
    }

    pub(super) async fn write(&self, sectors: Range<u64>, fua: bool) -> Result<(), IoError> {
        let write = async |connection: &Connection<'_>, data: Vec<u8>| {
            self.handle.write_for(connection, sectors.start, Buf::copy_from(&data), fua).await
        };
        self.write_with(blocks_of(&sectors), fua, write).await
    }

    /// Writes some blocks of one sector.
    async fn patch(&self, sector: u64, blocks: Range<u64>, fua: bool) -> Result<(), IoError> {
        let at = (0..blocks.start).count() * BLOCK_SIZE;
        let patch = async |connection: &Connection<'_>, data: Vec<u8>| {
            self.handle.patch_for(connection, sector, at, &data, fua).await
        };
        let outcome =
            self.write_with(sector * BLOCKS + blocks.start..sector * BLOCKS + blocks.end, fua, patch).await;
        outcome.inspect(|()| self.cluster.sim.count(Event::PartialWrite))
    }

    async fn write_with(
        &self,
        blocks: Range<u64>,
        fua: bool,
        write: impl AsyncFnOnce(&Connection<'_>, Vec<u8>) -> Result<(), IoError>,
    ) -> Result<(), IoError> {
        let connection = self.admit(blocks.clone().count() * BLOCK_SIZE).await;
        let (strict_since, mut data, mut parts) = (self.gateway.strict_since.get(), Vec::new(), Vec::new());
        for (checker, blocks) in self.parts(blocks) {
            let (request, part) = checker.begin_write(0, blocks);
            data.extend_from_slice(&part);
            parts.push((checker, request));
        }
        let outcome = Box::pin(write(&connection, data)).await;
        parts.iter().for_each(|(checker, request)| checker.end_write(request, outcome));
        outcome.inspect(|()| self.note_durability(&parts, fua, strict_since))
    }

    async fn trim(&self, sectors: Range<u64>, fua: bool) -> Result<(), IoError> {
        let connection = self.admit(0).await;
        let strict_since = self.gateway.strict_since.get();
        let parts: Vec<_> = self
            .parts(blocks_of(&sectors))
            .map(|(checker, blocks)| (checker, checker.begin_trim(0, blocks)))
            .collect();
        let outcome = Box::pin(self.handle.deallocate_for(&connection, sectors, fua)).await;
        parts.iter().for_each(|(checker, request)| checker.end_trim(request, outcome));
        outcome.inspect(|()| self.note_durability(&parts, fua, strict_since))
    }

    /// A change is durable if its host asked for that, or if the volume was strict from its start to its end.
    fn note_durability(&self, parts: &[(&Checker, Request)], fua: bool, strict_since: Option<u64>) {
        if fua || strict_since.is_some() && strict_since == self.gateway.strict_since.get() {
            parts.iter().for_each(|(checker, request)| checker.change_is_durable(request));
        }
    }

    pub(super) async fn flush(&self) -> Result<(), IoError> {
        let connection = self.admit(0).await;
        let parts: Vec<_> = self
            .cluster
            .members
            .iter()
            .map(|member| (&member.checker, member.checker.begin_flush(0)))
            .collect();
        let outcome = Box::pin(self.handle.flush_for(&connection)).await;
        parts.iter().for_each(|(checker, request)| checker.end_flush(request, outcome));
        outcome
    }
}
