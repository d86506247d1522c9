//! `hazel-remote` as a process that starts, recovers, stops and dies.

use std::cell::{Cell, OnceCell};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use hazel_core::{Clock, Key};
use hazel_remote::{Sessions, Supervisor};
use hazel_store::{Blueprint, Disk, LastRun, OpenError, Store};

use crate::anchor::SimAnchor;
use crate::disk::SimDisk;
use crate::executor::{Owner, note};
use crate::network::Controllers;
use crate::plan::DEVICE;
use crate::totals::Event;
use crate::world::World;

const RESTART_PAUSE: Duration = Duration::from_millis(300);
const CLOSE_TIME: Duration = Duration::from_secs(4);

#[derive(Default)]
pub(crate) struct Server {
    /// Set once the first recovery is over.
    pub(crate) serving: OnceCell<Serving>,
    recovering: Cell<bool>,
}

pub(crate) struct Serving {
    pub(crate) supervisor: Arc<Supervisor<SimDisk, SimAnchor>>,
    pub(crate) sessions: Sessions<SimDisk, SimAnchor>,
    pub(crate) controllers: Controllers,
}

impl World {
    pub(crate) async fn format(&self) {
        let blueprint = Blueprint {
            device: DEVICE,
            secret: Key::from_bytes(&self.sim.random.bytes()),
            layout: self.plan.layout,
            journal_blocks: self.plan.journal_blocks,
            region_blocks: self.plan.region_blocks,
        };
        hazel_store::create(&self.disk, &self.anchor, blueprint).await.expect("the blueprint is valid");
        let opening =
            Store::open(self.disk.clone(), self.anchor.clone(), self.plan.budgets, LastRun::default(), 0);
        let store = opening.await.expect("a new disk opens");
        let volumes: Vec<_> = self.plan.volumes.iter().map(|volume| volume.spec).collect();
        assert_eq!(store.provide(&volumes).await.expect("the disk works"), []);
        store.close().await.expect("the disk works");
    }

    pub(crate) fn start_server(self: &Rc<Self>) {
        if self.server.borrow().is_some() {
            return;
        }
        note!(self.sim, "server: starts");
        let server = Rc::new(Server::default());
        self.server.replace(Some(server.clone()));
        self.spawn(self.server_owner(), async move |world| {
            let error = world.serve(&server).await;
            drop(server);
            if let Err(error) = error {
                world.exit(&error);
            }
        });
    }

    #[expect(clippy::arc_with_non_send_sync, reason = "the services share their supervisor through an Arc")]
    async fn serve(self: &Rc<Self>, server: &Server) -> Result<(), OpenError> {
        let supervisor = Arc::new(Supervisor::default());
        let opened = self
            .open(server, LastRun { acknowledged: None, may_have_lost_cache: self.may_have_lost_cache.get() })
            .await;
        supervisor.replace(Some(opened?));
        let sessions = Sessions::new(supervisor.clone());
        server.serving.get_or_init(|| Serving {
            supervisor: supervisor.clone(),
            sessions,
            controllers: Controllers::default(),
        });
        if self.plan.has_snapshots {
            self.spawn(self.server_owner(), async |world| world.follow_history().await);
        }
        if self.plan.one_process {
            self.start_gateway();
        }
        let note_lost_cache = async || self.may_have_lost_cache.set(true);
        supervisor
            .run(&self.clock(), note_lost_cache, async |last_run| self.open(server, last_run).await)
            .await
    }

    async fn open(
        &self,
        server: &Server,
        last_run: LastRun<'_>,
    ) -> Result<Store<SimDisk, SimAnchor>, OpenError> {
        let is_in_place = last_run.acknowledged.is_some();
        let (began, changes) = (self.sim.tick(), self.disk.changes.get());
        server.recovering.set(true);
        let opening = async {
            // The daemon always flushes first, but the store must not depend on it.
            if self.sim.random.one_in(3) {
                self.disk.flush().await.map_err(OpenError::Disk)?;
            }
            Store::open(
                self.disk.clone(),
                self.anchor.clone(),
                self.plan.budgets,
                last_run,
                u64::from_le_bytes(self.sim.random.bytes()),
            )
            .await
        };
        let opened = opening.await;
        server.recovering.set(false);
        note!(self.sim, "server: recovery ends with {:?}", opened.as_ref().map(drop));
        if matches!(opened, Err(OpenError::Disk(_) | OpenError::Stopped(_))) {
            self.may_have_lost_cache.set(true);
        }
        match &opened {
            Ok(_) => {
                self.may_have_lost_cache.set(false);
                self.disk.has_unrecorded_loss.set(false);
                self.sim.count(if is_in_place { Event::RecoveryInPlace } else { Event::Recovery });
                self.checker.recovered(began, is_in_place);
            }
            Err(OpenError::Refused(_)) if self.disk.changes.get() != changes => {
                self.sim.fail("a refused disk was modified".into());
            }
            Err(OpenError::Refused(_)) if self.checker.may_refuse_disk() => {
                self.sim.count(Event::RefusedDisk);
                self.adversary.borrow().restore_vitals();
            }
            Err(OpenError::Disk(_)) if self.checker.may_refuse_disk() => {
                self.adversary.borrow().restore_vitals();
            }
            Err(OpenError::Disk(_) | OpenError::Anchor(_) | OpenError::Stopped(_)) => {}
            Err(error) => self.sim.fail(format!("a false alarm: the disk was refused: {error}")),
        }
        opened
    }

    /// The process ends itself, and its supervisor starts it again.
    fn exit(self: &Rc<Self>, error: &OpenError) {
        note!(self.sim, "server: exits: {error}");
        self.end_server();
        self.spawn(Owner::Nobody, async |world| {
            world.sim.sleep(world.sim.random.duration(RESTART_PAUSE)).await;
            world.start_server();
        });
    }

    /// Counts what a crash at this moment would interrupt.
    pub(crate) fn count_interruption(&self) {
        if self.server.borrow().as_ref().is_some_and(|server| server.recovering.get()) {
            self.sim.count(Event::CrashInRecovery);
        } else if self.disk.checkpointing.get() {
            self.sim.count(Event::CrashInCheckpoint);
        }
    }

    pub(crate) fn end_server(self: &Rc<Self>) {
        if self.plan.one_process {
            self.end_gateway();
            self.broker.kill();
        }
        self.sim.kill(self.server_owner());
        // Only the process that was told of the failed flush knew. It counts as a power cut that nobody saw.
        if self.disk.has_unrecorded_loss.take() && !self.may_have_lost_cache.get() {
            self.checker.loss_went_unseen();
        }
        self.disk.checkpointing.set(false);
        self.disk.stamps.borrow_mut().server_ended();
        if let Some(serving) = self.server.take().as_ref().and_then(|server| server.serving.get()) {
            self.hang_up_all(&serving.controllers);
        }
    }

    /// The server's store, while it is open.
    pub(crate) fn store(&self) -> Option<Arc<Store<SimDisk, SimAnchor>>> {
        self.server.borrow().as_ref()?.serving.get()?.supervisor.store()
    }

    /// What the process does on SIGTERM, before it ends.
    pub(crate) async fn wind_down_server(&self) {
        if let Some(store) = self.store() {
            let _ = self.clock().timeout(CLOSE_TIME, store.close()).await;
        }
    }
}
