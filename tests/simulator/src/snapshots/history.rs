//! Which volumes and snapshots there are to be, and how a server makes its store follow that.

use std::cell::RefCell;
use std::rc::Rc;
use std::time::Duration;

use futures_lite::future::or;
use hazel_core::{IoError, VolumeId};
use hazel_store::{ExpectedSnapshot, VolumeSpec};
use tokio::sync::Notify;

use crate::executor::note;
use crate::plan::Plan;
use crate::world::World;

const RETRY: Duration = Duration::from_millis(100);

pub(crate) struct History {
    records: RefCell<Records>,
    changed: Notify,
}

#[derive(Clone, Default)]
struct Records {
    /// What each of the plan's volumes is now.
    volumes: Vec<Volume>,
    unfinished: Vec<ExpectedSnapshot>,
    finished: Vec<VolumeId>,
    /// Those whose space the store has yet to free.
    deleted: Vec<VolumeId>,
    last_serial: u64,
}

#[derive(Clone, Copy)]
struct Volume {
    id: VolumeId,
    /// The snapshot that it is to be a copy of, until the store has made it.
    origin: Option<VolumeId>,
}

/// The place in the plan of a volume, or of a snapshot's volume.
pub(super) fn volume_of(id: VolumeId) -> usize {
    id.to_bytes()[0].into()
}

impl Records {
    fn new_id(&mut self, volume: usize) -> VolumeId {
        self.last_serial += 1;
        VolumeId::from_bytes((1 << 127 | u128::from(self.last_serial) << 8 | volume as u128).to_le_bytes())
    }

    /// A snapshot stays until its clones have been made.
    fn doomed(&self) -> Vec<VolumeId> {
        let is_needed = |id| self.volumes.iter().any(|volume| volume.origin == Some(id));
        self.deleted.iter().copied().filter(|&id| !is_needed(id)).collect()
    }
}

impl History {
    pub(crate) fn new(plan: &Plan) -> Self {
        let volumes = plan.volumes.iter().map(|volume| Volume { id: volume.spec.id, origin: None }).collect();
        Self { records: Records { volumes, ..Records::default() }.into(), changed: Notify::new() }
    }

    fn change<T>(&self, change: impl FnOnce(&mut Records) -> T) -> T {
        let result = change(&mut self.records.borrow_mut());
        self.changed.notify_waiters();
        result
    }

    pub(super) fn finished(&self) -> Vec<VolumeId> {
        self.records.borrow().finished.clone()
    }

    /// Lists a new snapshot of a volume.
    pub(super) fn expect(&self, volume: usize) -> VolumeId {
        self.change(|records| {
            let (id, volume) = (records.new_id(volume), records.volumes[volume].id);
            records.unfinished.push_mut(ExpectedSnapshot { id, volume }).id
        })
    }

    pub(super) fn finish(&self, id: VolumeId, is_taken: bool) {
        self.change(|records| {
            records.unfinished.retain(|it| it.id != id);
            if is_taken { &mut records.finished } else { &mut records.deleted }.push(id);
        });
    }

    pub(crate) fn give_up_unfinished(&self) {
        self.change(|records| records.deleted.extend(records.unfinished.drain(..).map(|it| it.id)));
    }

    pub(super) fn delete(&self, snapshot: VolumeId) {
        self.change(|records| {
            records.finished.retain(|it| *it != snapshot);
            records.deleted.push(snapshot);
        });
    }

    /// Returns the new ID.
    pub(super) fn replace(&self, volume: usize, origin: VolumeId) -> VolumeId {
        self.change(|records| {
            let new = Volume { id: records.new_id(volume), origin: Some(origin) };
            records.deleted.push(std::mem::replace(&mut records.volumes[volume], new).id);
            new.id
        })
    }

    pub(crate) async fn until_provided(&self, volume: usize) {
        while self.records.borrow().volumes[volume].origin.is_some() {
            self.changed.notified().await;
        }
    }
}

impl World {
    /// What one of the plan's volumes is now.
    pub(crate) fn spec(&self, volume: usize) -> VolumeSpec {
        VolumeSpec { id: self.history.records.borrow().volumes[volume].id, ..self.plan.volumes[volume].spec }
    }

    pub(crate) async fn follow_history(self: &Rc<Self>) {
        loop {
            let changed = self.history.changed.notified();
            let records = self.history.records.borrow().clone();
            let (is_done, doomed) = (self.conform_to(&records).await.is_ok(), records.doomed());
            if let Some(store) = self.store().filter(|_| is_done && !doomed.is_empty()) {
                // Freeing space must not hold up the next change.
                self.spawn(self.server_owner(), async move |world| {
                    if store.remove(&doomed).await.is_ok() {
                        world.history.records.borrow_mut().deleted.retain(|id| !doomed.contains(id));
                    }
                });
            }
            match is_done && records.deleted.is_empty() && records.unfinished.is_empty() {
                true => changed.await,
                false => or(changed, self.sim.sleep(RETRY)).await,
            }
        }
    }

    async fn conform_to(&self, records: &Records) -> Result<(), IoError> {
        let (store, stopped) = (self.store().ok_or(IoError::Unavailable)?, |_| IoError::Unavailable);
        store.mark_deleted(&records.doomed()).await.map_err(stopped)?;
        for (volume, &Volume { id, origin }) in records.volumes.iter().enumerate() {
            let (Some(origin), spec) = (origin, VolumeSpec { id, ..self.plan.volumes[volume].spec }) else {
                continue;
            };
            if !store.provide_clone(spec, origin).await.map_err(stopped)? {
                if !self.checker.may_refuse_clone() {
                    self.sim.fail(format!("a false alarm: snapshot {origin} could not be cloned"));
                }
                note!(self.sim, "operator: makes volume {volume} blank instead");
                if self.spec(volume).id == id {
                    self.checker.volume_replaced(volume, None);
                }
                store.provide(&[spec]).await.map_err(stopped)?;
            }
            self.history.change(|now| {
                now.volumes.iter_mut().filter(|it| it.id == id).for_each(|it| it.origin = None)
            });
        }
        store.expect_snapshots(&records.unfinished).await
    }
}
