//! Flushes, and the anchor updates that follow them. Concurrent callers share one round.

use std::sync::atomic::{AtomicU64, Ordering};

use tokio::sync::{Mutex, MutexGuard};

use crate::format::anchor::AnchorState;
use crate::format::ring::{self, RingEntry};
use crate::journal::Journal;
use crate::media::{Media, write_fixed};
use crate::{Anchor, Disk, Fault};

pub(crate) struct Flusher<A> {
    pub(crate) anchor: A,
    started: AtomicU64,
    state: Mutex<State>,
}

struct State {
    anchored: AnchorState,
    /// The number of the last flush that has finished.
    finished: u64,
}

/// The turn to flush and to anchor. Flushes never overlap, since Linux reports a lost write to only one of them.
pub(crate) struct Round<'a, D, A> {
    flusher: &'a Flusher<A>,
    state: MutexGuard<'a, State>,
    media: &'a Media<D>,
}

impl<A: Anchor> Flusher<A> {
    pub(crate) fn new(anchor: A, anchored: AnchorState) -> Self {
        Self { anchor, started: 0.into(), state: Mutex::new(State { anchored, finished: 0 }) }
    }

    pub(crate) async fn round<'a, D>(&'a self, media: &'a Media<D>) -> Round<'a, D, A> {
        Round { flusher: self, state: self.state.lock().await, media }
    }

    /// Makes every completed write durable, and every acknowledged change, without anchoring them.
    pub(crate) async fn flush(&self, media: &Media<impl Disk>, journal: &Journal) -> Result<(), Fault> {
        journal.close();
        journal.catch_up(media).await?;
        let started_before = self.started.load(Ordering::SeqCst);
        let mut round = self.round(media).await;
        if round.state.finished > started_before { media.health.check() } else { round.flush().await }
    }

    /// Makes every acknowledged change durable, and impossible to roll back unnoticed.
    pub(crate) async fn flush_and_anchor(
        &self,
        media: &Media<impl Disk>,
        journal: &Journal,
    ) -> Result<(), Fault> {
        let target = journal.next();
        let mut round = self.round(media).await;
        if round.anchored().flushed.position >= target {
            return media.health.check();
        }
        let state = round.anchored().clone();
        round.advance(journal, state).await
    }
}

impl<D: Disk, A: Anchor> Round<'_, D, A> {
    pub(crate) fn anchored(&self) -> &AnchorState {
        &self.state.anchored
    }

    pub(crate) async fn flush(&mut self) -> Result<(), Fault> {
        let Media { disk, health, .. } = self.media;
        health.check()?;
        let number = self.flusher.started.fetch_add(1, Ordering::SeqCst) + 1;
        health.vital_to_cache("flushing the disk", disk.flush().await)?;
        self.state.finished = number;
        health.check()
    }

    /// Anchors `state` along with all that the journal has. The flush must end first: an anchor that may be ahead of
    /// its disk cannot tell a crash from a rollback.
    pub(crate) async fn advance(&mut self, journal: &Journal, state: AnchorState) -> Result<(), Fault> {
        let flushed = journal.settle(self.media, journal.close()).await?;
        self.flush().await?;
        self.store(AnchorState { flushed, ..state }).await?;
        journal.anchored(flushed);
        Ok(())
    }

    pub(crate) async fn store(&mut self, state: AnchorState) -> Result<(), Fault> {
        self.media.health.vital("writing the anchor", self.flusher.anchor.store(&state.encode()).await)?;
        self.state.anchored = state;
        Ok(())
    }

    /// Has the next update of the anchor start from another state, as a salvage does.
    pub(crate) fn amend(&mut self, change: impl FnOnce(&mut AnchorState)) {
        change(&mut self.state.anchored);
    }

    /// Tells the disk which checkpoint is anchored. Nothing that the one before needs may be reused until then, or
    /// an old copy of the anchor would find that one damaged, and not know why.
    pub(crate) async fn record_in_ring(&mut self) -> Result<(), Fault> {
        let (Media { disk, keys, health, .. }, entry) = (self.media, RingEntry::of(self.anchored()));
        let written = write_fixed(disk, &ring::mirrors(entry.sequence.get()), &entry.encode(keys)).await;
        health.vital("writing the ring", written)?;
        self.flush().await
    }
}
