//! The snapshots that a store expects, and how far each has come. No I/O.
//!
//! Only one that is expected can be taken, so a command that arrives late leaves nothing behind that the catalog lacks.

use std::collections::BTreeMap;
use std::sync::Arc;

use hazel_core::{ShortId, VolumeId};
use parking_lot::Mutex;
use tokio::sync::Notify;

use crate::volume::VolumeState;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Stage {
    Expected,
    /// The disk cannot keep its volume's reservation beside it, or has no row left for it.
    NoRoom,
    /// Its gateway is about to hold the volume's writes.
    Announced,
    /// The next checkpoint takes it.
    Wanted,
    /// A checkpoint has fixed what it holds, and is not anchored yet.
    Frozen,
}

struct Request {
    volume: Arc<VolumeState>,
    stage: Stage,
}

#[derive(Default)]
pub(crate) struct SnapshotQueue {
    state: Mutex<State>,
    pub(crate) changed: Notify,
}

#[derive(Default)]
struct State {
    requests: BTreeMap<VolumeId, Request>,
    /// Whether checkpoints are held back for those that are announced.
    is_paused: bool,
}

impl SnapshotQueue {
    fn change<T>(&self, change: impl FnOnce(&mut State) -> T) -> T {
        let result = change(&mut self.state.lock());
        self.changed.notify_waiters();
        result
    }

    pub(crate) fn contains(&self, id: VolumeId) -> bool {
        self.state.lock().requests.contains_key(&id)
    }

    pub(crate) fn add(&self, id: VolumeId, volume: Arc<VolumeState>, stage: Stage) {
        self.change(|state| _ = state.requests.entry(id).or_insert(Request { volume, stage }));
    }

    /// One that a checkpoint is writing stays in any case.
    pub(crate) fn retain(&self, is_kept: impl Fn(VolumeId) -> bool) {
        self.change(|state| state.requests.retain(|id, it| it.stage == Stage::Frozen || is_kept(*id)));
    }

    /// The snapshot of this volume that has this ID.
    pub(crate) fn find(&self, volume: &VolumeState, id: ShortId) -> Option<(VolumeId, Stage)> {
        let state = self.state.lock();
        let found =
            state.requests.iter().find(|(own, it)| own.short() == id && it.volume.number == volume.number);
        found.map(|(id, request)| (*id, request.stage))
    }

    pub(crate) fn has(&self, stage: Stage) -> bool {
        self.state.lock().requests.values().any(|request| request.stage == stage)
    }

    /// Whether all that a volume holds now may soon be a snapshot's too.
    pub(crate) fn concerns(&self, volume: &VolumeState) -> bool {
        self.state
            .lock()
            .requests
            .values()
            .any(|it| it.volume.number == volume.number && it.stage != Stage::NoRoom)
    }

    /// Moves a snapshot on, if it is at one of the stages `from`.
    pub(crate) fn advance(&self, id: VolumeId, from: &[Stage], to: Stage) {
        self.change(|state| {
            if let Some(request) = state.requests.get_mut(&id).filter(|it| from.contains(&it.stage)) {
                request.stage = to;
            }
        });
    }

    pub(crate) fn is_paused(&self) -> bool {
        self.state.lock().is_paused
    }

    pub(crate) fn pause(&self) {
        self.change(|state| state.is_paused = true);
    }

    /// Those that are still announced can be frozen later all the same, after a longer wait.
    pub(crate) fn resume(&self) {
        self.change(|state| {
            state.is_paused = false;
            let late = state.requests.values_mut().filter(|request| request.stage == Stage::Announced);
            late.for_each(|request| request.stage = Stage::Expected);
        });
    }

    /// Each one that is wanted, with its volume.
    pub(crate) fn wanted(&self) -> Vec<(VolumeId, Arc<VolumeState>)> {
        let state = self.state.lock();
        let wanted = state.requests.iter().filter(|(_, request)| request.stage == Stage::Wanted);
        wanted.map(|(id, request)| (*id, request.volume.clone())).collect()
    }

    pub(crate) fn remove(&self, id: VolumeId) {
        self.change(|state| state.requests.remove(&id));
    }
}
