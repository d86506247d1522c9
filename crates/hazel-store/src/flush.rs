//! Flushes, and the anchor updates that follow them. Concurrent callers share one round.

use std::sync::atomic::Ordering;

use crate::format::anchor::{AnchorState, Checkpoint};
use crate::format::geometry::PROGRESS_BLOCKS;
use crate::format::progress::Progress;
use crate::media::write_mirrored;
use crate::{Anchor, Disk, Fault, Store};

/// Owned by whoever runs a round. Flushes never overlap, since Linux reports a lost write to only one of them.
pub(crate) struct Rounds {
    pub(crate) anchored: AnchorState,
    /// The number of the last round that flushed the disk.
    pub(crate) finished: u64,
}

impl<D: Disk, A: Anchor> Store<D, A> {
    /// Makes every completed write durable, without anchoring it.
    pub(crate) async fn flush_disk(&self) -> Result<(), Fault> {
        let started_before = self.rounds_started.load(Ordering::SeqCst);
        let mut rounds = self.rounds.lock().await;
        if rounds.finished > started_before {
            self.journal.check()
        } else {
            self.run_flush(&mut rounds).await
        }
    }

    /// Makes every acknowledged change durable, and impossible to roll back unnoticed.
    pub(crate) async fn flush_and_anchor(&self) -> Result<(), Fault> {
        let target = self.journal.durable();
        let mut rounds = self.rounds.lock().await;
        if rounds.anchored.flushed.position >= target {
            return self.journal.check();
        }
        let checkpoint = rounds.anchored.checkpoint;
        self.run_round(&mut rounds, checkpoint).await
    }

    /// Anchors `checkpoint`, along with every change that it may have folded.
    pub(crate) async fn run_round(&self, rounds: &mut Rounds, checkpoint: Checkpoint) -> Result<(), Fault> {
        let flushed = self.journal.settle().await?;
        self.run_flush(rounds).await?;
        self.store_anchor(rounds, AnchorState { checkpoint, flushed, ..rounds.anchored.clone() }).await
    }

    pub(crate) async fn run_flush(&self, rounds: &mut Rounds) -> Result<(), Fault> {
        self.journal.check()?;
        let number = self.rounds_started.fetch_add(1, Ordering::SeqCst) + 1;
        self.journal.vital_to_cache("flushing the disk", self.disk.flush().await)?;
        rounds.finished = number;
        self.journal.check()
    }

    pub(crate) async fn store_anchor(&self, rounds: &mut Rounds, state: AnchorState) -> Result<(), Fault> {
        self.journal.vital("writing the anchor", self.anchor.store(&state.encode()).await)?;
        rounds.anchored = state;
        Ok(())
    }

    /// Tells the disk which checkpoint is anchored. Nothing that the one before needs may be reused until then, or
    /// an old copy of the anchor would find that one damaged, and not know why.
    pub(crate) async fn record_progress(&self, rounds: &mut Rounds) -> Result<(), Fault> {
        let block = Progress::of(&rounds.anchored).encode(&self.keys);
        self.journal
            .vital("writing the progress block", write_mirrored(&self.disk, PROGRESS_BLOCKS, &block).await)?;
        self.run_flush(rounds).await
    }
}
