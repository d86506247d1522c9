//! The subsystems and controllers of a target, and the fence between a host's controllers.
//!
//! Only connecting, disconnecting and admin commands take the lock here. No application code runs under it.

use std::collections::{BTreeMap, BTreeSet};
use std::hash::{BuildHasher, RandomState};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use hazel_rt::RateLimit;
use hazel_rt::serve::Pool;
use parking_lot::Mutex;
use tokio::sync::Notify;

use super::connect::{ConnectError, ConnectRequest};
use super::controller::{Association, Controller, ControllerHandle, ControllerOwner, Stage};
use super::executor::{AnyService, AnySession};
use super::lease::Lease;
use super::pacing::Start;
use super::port::Port;
use super::ration::Ration;
use super::served::Served;
use super::{Access, HostRule, Limits, TargetError};
use crate::{Credentials, Nqn};

/// Higher IDs are reserved.
const MAX_CONTROLLER_ID: u16 = 0xffef;
/// A controller with a longer keep-alive timeout, or none, may stay silent until its successor's commands have
/// timed out too, so it is not waited for.
const MAX_AWAITED_KEEP_ALIVE_MS: u32 = 15_000;
/// A controller that has been finishing its commands for longer may take much longer still. Its successor's commands
/// would use up their retries meanwhile, whereas a host that is reconnecting counts none.
const MAX_AWAITED_DRAIN: Duration = Duration::from_secs(5);
/// Targets that share a namespace give out IDs with different remainders under this.
const ID_CLASSES: u16 = 16;

pub(super) struct Registry {
    pub(super) limits: Limits,
    pub(super) pool: Arc<Pool>,
    pub(super) refusals: RateLimit,
    pub(super) host_observer: OnceLock<super::HostObserver>,
    pub(super) ration: Ration,
    #[cfg(feature = "rdma")]
    pub(super) rdma_peers: Arc<super::rdma::peers::Peers>,
    /// Notified when the target starts to shut down.
    pub(super) stopped: Notify,
    stopping: AtomicBool,
    tables: Mutex<Tables>,
}

#[derive(Default)]
struct Tables {
    subsystems: BTreeMap<Nqn, SubsystemEntry>,
    listeners: BTreeMap<u16, Port>,
    /// Counts the changes to `subsystems` and `listeners`.
    generation: u64,
    controllers: BTreeMap<u16, ControllerEntry>,
    last_id: u16,
}

struct SubsystemEntry {
    access: Access,
    ready: Option<(Arc<Served>, Arc<dyn AnyService>)>,
    /// Its place among the targets that share the namespace, if there are others.
    position: Option<usize>,
    is_optimized: bool,
}

struct ControllerEntry {
    controller: Arc<Controller>,
    session: Option<Arc<dyn AnySession>>,
    used_queue_ids: BTreeSet<u16>,
    admin_open: bool,
    /// Whether all its queues have come through loopback listeners.
    is_on_loopback: bool,
    /// Whether any has come over TLS.
    uses_tls: bool,
    /// Whether all have proved what the first one did.
    is_proved_alike: bool,
    /// Whether it will soon either be heard from or expire.
    punctual: bool,
    /// I/O queues that may still start a command, or are finishing one.
    open_queues: usize,
    /// Older siblings that have not been heard from since this one connected.
    doubts: Vec<u16>,
}

/// A queue's place in its controller. Dropping it says that none of the queue's commands is running.
pub(super) struct Membership {
    pub(super) registry: Arc<Registry>,
    pub(super) controller: Arc<Controller>,
    pub(super) queue_id: u16,
}

impl Membership {
    /// What the loss of this queue means for its controller.
    pub(super) fn report_lost(&self) {
        self.registry
            .advance(&self.controller, if self.queue_id == 0 { Stage::Ended } else { Stage::Fenced });
    }
}

impl Drop for Membership {
    fn drop(&mut self) {
        self.report_lost();
        let gone = self.registry.tables.lock().leave(&self.controller, self.queue_id);
        if let Some(entry) = gone {
            drop(entry);
            self.controller.advance(Stage::Gone);
        }
    }
}

impl Registry {
    pub(super) fn new(limits: Limits) -> Arc<Self> {
        Arc::new(Self {
            pool: Pool::new(limits.buffered_bytes),
            limits,
            refusals: RateLimit::default(),
            host_observer: OnceLock::new(),
            ration: Ration::default(),
            #[cfg(feature = "rdma")]
            rdma_peers: Default::default(),
            stopped: Notify::new(),
            stopping: false.into(),
            tables: Mutex::default(),
        })
    }

    pub(super) fn stop(&self) {
        self.stopping.store(true, SeqCst);
        self.stopped.notify_waiters();
    }

    pub(super) fn is_stopping(&self) -> bool {
        self.stopping.load(SeqCst)
    }

    pub(super) fn add_subsystem(&self, nqn: &Nqn, access: Access) -> Result<(), TargetError> {
        let mut tables = self.tables.lock();
        if nqn.is_discovery() || tables.subsystems.contains_key(nqn) {
            return Err(TargetError::NameTaken(nqn.clone()));
        }
        tables
            .subsystems
            .insert(nqn.clone(), SubsystemEntry { access, ready: None, position: None, is_optimized: true });
        tables.announce_change();
        Ok(())
    }

    pub(super) fn serve(
        &self,
        nqn: &Nqn,
        served: Arc<Served>,
        service: Arc<dyn AnyService>,
    ) -> Result<(), TargetError> {
        let mut tables = self.tables.lock();
        let vacant = tables.subsystems.get_mut(nqn).filter(|subsystem| subsystem.ready.is_none());
        let vacant = vacant.ok_or_else(|| TargetError::AlreadyServed(nqn.clone()))?;
        served.set_optimized(vacant.is_optimized);
        vacant.ready = Some((served, service));
        Ok(())
    }

    pub(super) fn set_access(&self, nqn: &Nqn, access: Access) {
        let mut tables = self.tables.lock();
        let is_shut_out = |entry: &&ControllerEntry| {
            let Controller { association, proof, .. } = &*entry.controller;
            association.subsystem == *nqn
                && !access
                    .rule(&association.host, entry.is_on_loopback)
                    .is_met_by(proof.as_ref().filter(|_| entry.is_proved_alike))
        };
        for ControllerEntry { controller, .. } in tables.controllers.values().filter(is_shut_out) {
            controller.shut_out.store(true, SeqCst);
            controller.advance(Stage::Ended);
            tables.review_siblings(controller);
        }
        if let Some(subsystem) = tables.subsystems.get_mut(nqn).filter(|it| it.access != access) {
            subsystem.access = access;
            tables.announce_change();
        }
    }

    pub(super) fn hosts(&self, nqn: &Nqn) -> Vec<Nqn> {
        let tables = self.tables.lock();
        tables
            .controllers_of(nqn)
            .filter(|it| !it.has_ended())
            .map(|it| it.association.host.clone())
            .collect()
    }

    pub(super) fn share(&self, nqn: &Nqn, position: usize) {
        if let Some(subsystem) = self.tables.lock().subsystems.get_mut(nqn) {
            subsystem.position = Some(position);
        }
    }

    pub(super) fn set_optimized(&self, nqn: &Nqn, is_optimized: bool) {
        let mut tables = self.tables.lock();
        if let Some(subsystem) = tables.subsystems.get_mut(nqn) {
            subsystem.is_optimized = is_optimized;
            subsystem.ready.iter().for_each(|(served, _)| served.set_optimized(is_optimized));
        }
        tables.controllers_of(nqn).for_each(|controller| controller.changed.notify_waiters());
    }

    pub(super) fn end_controllers(&self, nqn: &Nqn) {
        let tables = self.tables.lock();
        for controller in tables.controllers_of(nqn) {
            controller.advance(Stage::Ended);
            tables.review_siblings(controller);
        }
    }

    pub(super) fn shut_out_controllers(&self, nqn: &Nqn) -> Vec<Arc<Controller>> {
        self.tables.lock().controllers_of(nqn).filter(|it| it.shut_out.load(SeqCst)).cloned().collect()
    }

    pub(super) fn grow(&self, nqn: &Nqn, blocks: u64) -> Result<(), TargetError> {
        let tables = self.tables.lock();
        let ready = tables.subsystems.get(nqn).and_then(|subsystem| subsystem.ready.as_ref());
        ready.ok_or_else(|| TargetError::NotServed(nqn.clone()))?.0.grow(blocks);
        tables.controllers_of(nqn).for_each(|controller| controller.changed.notify_waiters());
        Ok(())
    }

    /// Returns the controllers that this has ended.
    pub(super) fn remove_subsystem(&self, nqn: &Nqn) -> Vec<Arc<Controller>> {
        let mut tables = self.tables.lock();
        let removed = tables.subsystems.remove(nqn);
        tables.announce_change();
        let controllers: Vec<_> = tables.controllers_of(nqn).cloned().collect();
        controllers.iter().for_each(|controller| controller.advance(Stage::Ended));
        drop(tables);
        drop(removed);
        controllers
    }

    pub(super) fn generation(&self) -> u64 {
        self.tables.lock().generation
    }

    pub(super) fn add_listener(&self, port: Port) {
        let mut tables = self.tables.lock();
        tables.listeners.insert(port.id, port);
        tables.announce_change();
    }

    /// Each subsystem on each port where `host` may use it, and the generation of that list.
    pub(super) fn visible_to(&self, host: &Nqn, reached: Port) -> (u64, Vec<(Nqn, Port)>) {
        let tables = self.tables.lock();
        let mut visible = Vec::new();
        for (nqn, subsystem) in &tables.subsystems {
            let ports = tables.listeners.values().filter_map(|listener| listener.seen_from(reached));
            let allowed = ports.filter_map(|port| subsystem.access.way_in(host, port));
            visible.extend(allowed.map(|port| (nqn.clone(), port)));
        }
        (tables.generation, visible)
    }

    /// The secrets that a host has for a subsystem.
    pub(super) fn credentials(&self, host: &Nqn, subsystem: &Nqn) -> Option<Credentials> {
        self.tables.lock().subsystems.get(subsystem)?.access.hosts.get(host)?.credentials().cloned()
    }

    pub(super) fn end_tls_controllers(&self) {
        let tables = self.tables.lock();
        for ControllerEntry { controller, .. } in tables.controllers.values().filter(|entry| entry.uses_tls) {
            controller.advance(Stage::Ended);
            tables.review_siblings(controller);
        }
    }

    /// The first half of a Connect, which no other host notices. It gives an admin queue its controller's ID, and
    /// says what the host has to prove.
    pub(super) fn greet(
        &self,
        request: &mut ConnectRequest,
        port: Port,
    ) -> Result<Option<Credentials>, ConnectError> {
        let mut tables = self.tables.lock();
        let association = &request.association;
        let rule = tables
            .subsystems
            .get(&association.subsystem)
            .map(|it| it.access.rule(&association.host, port.is_loopback));
        let credentials = rule.and_then(HostRule::credentials).cloned();
        if request.queue_id == 0 {
            tables.find(association, port, credentials.as_ref())?;
            let shared_id =
                tables.position(&association.subsystem).and_then(|position| tables.shared_id(position));
            request.controller_id =
                shared_id.or_else(|| tables.next_id()).ok_or(ConnectError::NoControllerId)?;
        }
        Ok(credentials)
    }

    /// Makes a controller. Only one for discovery has no session.
    pub(super) fn connect_admin(
        self: &Arc<Self>,
        request: &ConnectRequest,
        port: Port,
        proof: Option<&Credentials>,
        now: Instant,
    ) -> Result<(Membership, Option<Arc<dyn AnySession>>), ConnectError> {
        let (mut tables, id) = (self.tables.lock(), request.controller_id);
        if tables.controllers.contains_key(&id) {
            return Err(ConnectError::NoControllerId);
        }
        let (served, service) = tables.find(&request.association, port, proof)?.unzip();
        let Association { host, subsystem, .. } = &request.association;
        if tables.is_slow_to_drain(&request.association, now) {
            return Err(ConnectError::Draining);
        }
        let start = served.as_ref().map_or(Some(Start::Paced), |served| served.pacing.start(host, now));
        let (start, lease) =
            (start.ok_or(ConnectError::Overdrawn)?, tables.position(subsystem).map(|_| Lease::new(now)));
        let controller =
            Controller::new(id, request.association.clone(), proof.cloned(), served, start, lease);
        tables.insert(
            controller.clone(),
            port,
            (1..=MAX_AWAITED_KEEP_ALIVE_MS).contains(&request.keep_alive_ms),
        );
        drop(tables);

        let handle =
            ControllerHandle { controller: controller.clone(), registry: Arc::<Self>::downgrade(self) };
        let membership = Membership { registry: self.clone(), controller, queue_id: 0 };
        let session =
            service.map(|service| service.open(handle)).transpose().map_err(ConnectError::Refused)?;
        if let Some(entry) = self.tables.lock().controllers.get_mut(&id) {
            entry.session.clone_from(&session);
        }
        Ok((membership, session))
    }

    pub(super) fn connect_io(
        self: &Arc<Self>,
        request: &ConnectRequest,
        port: Port,
        proof: Option<&Credentials>,
    ) -> Result<(Membership, Arc<dyn AnySession>), ConnectError> {
        let ConnectRequest { ref association, controller_id, queue_id, .. } = *request;
        let mut tables = self.tables.lock();
        let allowed = tables.find(association, port, proof).is_ok_and(|found| found.is_some());
        let entry = (tables.controllers.get_mut(&controller_id).filter(|_| allowed))
            .filter(|entry| entry.controller.association == *association && !entry.controller.is_fenced())
            .ok_or(ConnectError::UnknownController(controller_id))?;
        let session = entry.session.clone().ok_or(ConnectError::QueueId(queue_id))?;
        if queue_id > entry.controller.io_queues.load(SeqCst) || !entry.used_queue_ids.insert(queue_id) {
            return Err(ConnectError::QueueId(queue_id));
        }
        entry.open_queues += 1;
        entry.is_on_loopback &= port.is_loopback;
        entry.uses_tls |= port.uses_tls;
        entry.is_proved_alike &= entry.controller.proof.as_ref() == proof;
        Ok((Membership { registry: self.clone(), controller: entry.controller.clone(), queue_id }, session))
    }

    pub(super) fn advance(&self, controller: &Controller, stage: Stage) {
        let tables = self.tables.lock();
        controller.advance(stage);
        tables.review_siblings(controller);
    }

    /// Records that `controller`'s host still uses it.
    pub(super) fn heard_from(&self, controller: &Controller) {
        if controller.doubted.load(SeqCst) {
            let mut tables = self.tables.lock();
            tables.dispel_doubts(controller);
            tables.review_siblings(controller);
        }
    }

    pub(super) fn has_open_queues(&self, controller: &Controller) -> bool {
        self.tables.lock().controllers.get(&controller.id).is_some_and(|entry| entry.open_queues > 0)
    }
}

type Ready = (Arc<Served>, Arc<dyn AnyService>);

impl Tables {
    fn controllers_of(&self, nqn: &Nqn) -> impl Iterator<Item = &Arc<Controller>> {
        let controllers = self.controllers.values().map(|entry| &entry.controller);
        controllers.filter(move |controller| controller.association.subsystem == *nqn)
    }

    fn siblings(&self, controller: &Controller) -> impl Iterator<Item = &ControllerEntry> {
        self.controllers.values().filter(|entry| entry.controller.is_sibling_of(controller))
    }

    fn announce_change(&mut self) {
        self.generation += 1;
        self.controllers_of(&Nqn::discovery()).for_each(|controller| controller.changed.notify_waiters());
    }

    fn find(
        &self,
        association: &Association,
        port: Port,
        proof: Option<&Credentials>,
    ) -> Result<Option<Ready>, ConnectError> {
        let Association { host, subsystem: nqn, .. } = association;
        if nqn.is_discovery() {
            return Ok(None);
        }
        let subsystem =
            self.subsystems.get(nqn).ok_or_else(|| ConnectError::UnknownSubsystem(nqn.clone()))?;
        if !subsystem.access.rule(host, port.is_loopback).is_met_by(proof) {
            return Err(ConnectError::HostNotAllowed { host: host.clone(), subsystem: nqn.clone() });
        }
        if port.is_exposed() && !subsystem.access.allows_plaintext {
            return Err(ConnectError::Plaintext(host.clone()));
        }
        if subsystem.access.is_suspended && subsystem.access.hosts.contains_key(host) {
            return Err(ConnectError::NotReady(nqn.clone()));
        }
        subsystem.ready.clone().map(Some).ok_or_else(|| ConnectError::NotReady(nqn.clone()))
    }

    fn position(&self, subsystem: &Nqn) -> Option<usize> {
        self.subsystems.get(subsystem)?.position
    }

    fn is_slow_to_drain(&self, Association { host, subsystem, .. }: &Association, now: Instant) -> bool {
        self.controllers.values().any(|ControllerEntry { controller, open_queues, .. }| {
            *open_queues > 0
                && controller.fenced_at.get().is_some_and(|&time| now >= time + MAX_AWAITED_DRAIN)
                && (&controller.association.host, &controller.association.subsystem) == (host, subsystem)
        })
    }

    /// Linux refuses a second controller with the ID of its first. The search starts at random, since positions
    /// shift when a target leaves, and the controllers from before that keep their IDs.
    fn shared_id(&self, position: usize) -> Option<u16> {
        let class = u16::try_from(position % usize::from(ID_CLASSES)).ok()?;
        let ids = (1 + class..=MAX_CONTROLLER_ID).step_by(ID_CLASSES.into());
        let skipped =
            usize::try_from(RandomState::new().hash_one(()) % u64::from(MAX_CONTROLLER_ID / ID_CLASSES))
                .ok()?;
        ids.clone().skip(skipped).chain(ids).find(|id| !self.controllers.contains_key(id))
    }

    /// IDs go round, so that a host does not meet one that it still holds for a lost controller.
    fn next_id(&mut self) -> Option<u16> {
        let mut ids = (self.last_id + 1..=MAX_CONTROLLER_ID).chain(1..=self.last_id);
        self.last_id = ids.find(|id| !self.controllers.contains_key(id))?;
        Some(self.last_id)
    }

    fn insert(&mut self, controller: Arc<Controller>, port: Port, punctual: bool) {
        let writers: Vec<_> = self
            .siblings(&controller)
            .filter(|sibling| sibling.open_queues > 0 && (sibling.punctual || sibling.controller.is_fenced()))
            .collect();
        writers.iter().for_each(|writer| writer.controller.doubted.store(true, SeqCst));
        controller.paused.store(!writers.is_empty(), SeqCst);
        let entry = ControllerEntry {
            doubts: writers.iter().map(|writer| writer.controller.id).collect(),
            controller,
            session: None,
            used_queue_ids: BTreeSet::new(),
            admin_open: true,
            is_on_loopback: port.is_loopback,
            uses_tls: port.uses_tls,
            is_proved_alike: true,
            punctual,
            open_queues: 0,
        };
        self.controllers.insert(entry.controller.id, entry);
    }

    /// Returns the controller's entry if this was its last queue.
    fn leave(&mut self, controller: &Controller, queue_id: u16) -> Option<ControllerEntry> {
        let entry = self.controllers.get_mut(&controller.id)?;
        match queue_id {
            0 => entry.admin_open = false,
            _ => entry.open_queues -= 1,
        }
        if entry.open_queues > 0 {
            return None;
        }
        let admin_open = entry.admin_open;
        controller.changed.notify_waiters();
        self.dispel_doubts(controller);
        self.review_siblings(controller);
        if admin_open { None } else { self.controllers.remove(&controller.id) }
    }

    fn dispel_doubts(&mut self, controller: &Controller) {
        if controller.doubted.swap(false, SeqCst) {
            self.controllers.values_mut().for_each(|entry| entry.doubts.retain(|&id| id != controller.id));
        }
    }

    /// Pauses or resumes the siblings of a controller that has changed.
    fn review_siblings(&self, changed: &Controller) {
        let is_draining = |entry: &ControllerEntry| entry.controller.is_fenced() && entry.open_queues > 0;
        let draining =
            self.controllers.get(&changed.id).into_iter().chain(self.siblings(changed)).any(is_draining);
        for ControllerEntry { controller, doubts, .. } in self.siblings(changed) {
            let paused = draining || !doubts.is_empty();
            if controller.paused.swap(paused, SeqCst) != paused {
                controller.changed.notify_waiters();
            }
        }
    }
}

impl ControllerOwner for Registry {
    fn end_controller(&self, controller: &Arc<Controller>) {
        self.advance(controller, Stage::Ended);
    }
}
