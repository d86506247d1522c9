//! Groups of small writes, which go to adjacent blocks in one I/O.
//!
//! There is no thread for that. The first write of a group leads it, once the requests that arrived along with it have
//! had their turn to join. On a disk that is short of requests it also lingers, for as many as have lately been under way.

use std::sync::{Arc, OnceLock};

use futures_lite::future::{or, yield_now};
use tokio::sync::Notify;

use super::Batch;
use crate::Disk;
use crate::counted::CountedMutex;

/// While this many groups are under way, further writes gather. Otherwise a slow disk, whose requests end one by one,
/// would get ever smaller groups.
const GROUPS_AT_ONCE: usize = 3;
/// A group with this many sectors goes at once.
const FULL_SECTORS: usize = 32;
/// No group lingers for more. With this many in each request, a cloud disk's limit on bytes binds first.
const AMPLE_SECTORS: usize = 16;

#[derive(Default)]
pub(crate) struct Groups {
    state: CountedMutex<State>,
    ended: Notify,
}

#[derive(Default)]
struct State {
    open: Option<(Arc<Outcome>, Batch)>,
    under_way: usize,
    /// Those of the open group, and of the groups under way.
    sectors: usize,
    /// How many a group may hope for: the most that there have been since one last lingered in vain.
    expected: usize,
}

#[derive(Default)]
struct Outcome {
    is_written: OnceLock<bool>,
    known: Notify,
    /// Tells the leader that the group has the expected sectors.
    gathered: Notify,
}

impl State {
    fn start(&mut self) -> Option<Batch> {
        self.under_way += 1;
        self.open.take().map(|(_, batch)| batch)
    }

    fn end(&mut self, sectors: usize) {
        self.under_way -= 1;
        self.sectors -= sectors;
    }

    /// The sectors of a group, unless it has started.
    fn gathered(&self, outcome: &Arc<Outcome>) -> Option<usize> {
        self.open
            .as_ref()
            .filter(|(open, _)| Arc::ptr_eq(open, outcome))
            .map(|(_, batch)| batch.entries.len())
    }
}

impl Groups {
    pub(crate) fn locks(&self) -> u64 {
        self.state.count()
    }

    /// Has `add` put a write into the open group, and returns whether that was written. If this write leads it, `lead`
    /// does that.
    pub(crate) async fn join(
        &self,
        disk: &impl Disk,
        add: impl FnOnce(&mut Batch),
        lead: impl AsyncFnOnce(Batch) -> bool,
    ) -> bool {
        let (outcome, is_first, mut batch) = self.add(add);
        if is_first && batch.is_none() {
            yield_now().await;
            if let Some(limit) = disk.linger() {
                Box::pin(self.linger(&outcome, limit)).await;
            }
            batch = self.await_turn(&outcome).await;
        }
        let Some(batch) = batch else {
            // Even a store that has stopped must not let go of the sectors while the leader is writing them.
            let known = outcome.known.notified();
            if outcome.is_written.get().is_none() {
                known.await;
            }
            return outcome.is_written.get() == Some(&true);
        };
        let sectors = batch.entries.len();
        // Boxed, or every write would carry room for leading.
        let is_written = Box::pin(lead(batch)).await;
        outcome.is_written.get_or_init(|| is_written);
        self.state.lock().end(sectors);
        outcome.known.notify_waiters();
        self.ended.notify_waiters();
        is_written
    }

    /// Returns the write's group, whether it is the first there, and the batch if it has filled that.
    fn add(&self, add: impl FnOnce(&mut Batch)) -> (Arc<Outcome>, bool, Option<Batch>) {
        let mut state = self.state.lock();
        let (outcome, batch) =
            state.open.get_or_insert_with(|| (Arc::default(), Batch::with_capacity(FULL_SECTORS)));
        let (outcome, before) = (outcome.clone(), batch.entries.len());
        add(batch);
        let after = batch.entries.len();
        state.sectors += after - before;
        state.expected = state.expected.max(state.sectors.min(AMPLE_SECTORS));
        if before > 0 && after >= state.expected {
            outcome.gathered.notify_one();
        }
        (outcome, before == 0, if after >= FULL_SECTORS { state.start() } else { None })
    }

    /// Waits until the group has the expected sectors, or `limit` ends.
    async fn linger(&self, outcome: &Arc<Outcome>, limit: impl Future<Output = ()>) {
        let lacks = |state: &State| state.gathered(outcome).filter(|&sectors| sectors < state.expected);
        if lacks(&self.state.lock()).is_some() {
            or(outcome.gathered.notified(), limit).await;
            let mut state = self.state.lock();
            state.expected = lacks(&state).unwrap_or(state.expected);
        }
    }

    /// Takes the group, unless the write that filled it has.
    async fn await_turn(&self, outcome: &Arc<Outcome>) -> Option<Batch> {
        loop {
            let ended = self.ended.notified();
            {
                let mut state = self.state.lock();
                state.gathered(outcome)?;
                if state.under_way < GROUPS_AT_ONCE {
                    return state.start();
                }
            }
            ended.await;
        }
    }
}
