//! Groups of small writes, which go to adjacent blocks in one I/O.
//!
//! There is no thread for that. The first write of a group leads it, once the requests that arrived along with it have
//! had their turn to join.

use std::sync::{Arc, OnceLock};

use tokio::sync::Notify;

use super::Batch;
use crate::counted::CountedMutex;

/// While this many groups are under way, further writes gather. Otherwise a slow disk, whose requests end one by one,
/// would get ever smaller groups.
const GROUPS_AT_ONCE: usize = 3;
/// A group with this many sectors goes at once.
const FULL_SECTORS: usize = 32;

#[derive(Default)]
pub(crate) struct Groups {
    state: CountedMutex<State>,
    ended: Notify,
}

#[derive(Default)]
struct State {
    pub(super) open: Option<(Arc<Outcome>, Batch)>,
    under_way: usize,
}

#[derive(Default)]
struct Outcome {
    is_written: OnceLock<bool>,
    known: Notify,
}

impl State {
    fn start(&mut self) -> Option<Batch> {
        self.under_way += 1;
        self.open.take().map(|(_, batch)| batch)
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
        add: impl FnOnce(&mut Batch),
        lead: impl AsyncFnOnce(Batch) -> bool,
    ) -> bool {
        let (outcome, is_first, mut batch) = {
            let mut state = self.state.lock();
            let (outcome, batch) =
                state.open.get_or_insert_with(|| (Arc::default(), Batch::with_capacity(FULL_SECTORS)));
            let (outcome, is_first) = (outcome.clone(), batch.entries.is_empty());
            add(batch);
            (outcome, is_first, if batch.entries.len() >= FULL_SECTORS { state.start() } else { None })
        };
        if is_first && batch.is_none() {
            futures_lite::future::yield_now().await;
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
        // Boxed, or every write would carry room for leading.
        let is_written = Box::pin(lead(batch)).await;
        outcome.is_written.get_or_init(|| is_written);
        self.state.lock().under_way -= 1;
        outcome.known.notify_waiters();
        self.ended.notify_waiters();
        is_written
    }

    /// Takes the group, unless the write that filled it has.
    async fn await_turn(&self, outcome: &Arc<Outcome>) -> Option<Batch> {
        loop {
            let ended = self.ended.notified();
            {
                let mut state = self.state.lock();
                state.open.as_ref().filter(|(open, _)| Arc::ptr_eq(open, outcome))?;
                if state.under_way < GROUPS_AT_ONCE {
                    return state.start();
                }
            }
            ended.await;
        }
    }
}
