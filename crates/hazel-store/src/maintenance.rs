//! The work that a store does on its own, and how it ends.

use std::convert::Infallible;
use std::time::Duration;

use futures_lite::future::zip;
use hazel_core::Clock;

use crate::{Acknowledged, Anchor, Disk, Fault, Store};

/// How long a change may stay unanchored when nobody flushes. It bounds what a rollback can undo unnoticed,
/// and how many sectors recovery has to read.
const ANCHOR_INTERVAL: Duration = Duration::from_secs(1);

impl<D: Disk, A: Anchor> Store<D, A> {
    /// Runs checkpoints, anchors idle changes and refreshes sets until the store stops, and returns why it did.
    /// It sets no timer while nothing changes.
    pub async fn maintain(&self, clock: &impl Clock) -> Fault {
        let others = zip(self.keep_anchoring(clock), self.keep_refreshing(clock));
        let (Err(fault), (Err(_), Err(_))) = zip(self.keep_checkpointing(), others).await;
        fault
    }

    async fn keep_checkpointing(&self) -> Result<Infallible, Fault> {
        loop {
            self.journal.checkpoint_due().await?;
            self.checkpoint(false).await?;
        }
    }

    async fn keep_anchoring(&self, clock: &impl Clock) -> Result<Infallible, Fault> {
        loop {
            let anchored = self.rounds.lock().await.anchored.flushed.position;
            self.journal.grown_past(anchored).await?;
            // The wait ends early only if the store stops, which the flush then reports.
            let _ = clock.timeout(ANCHOR_INTERVAL, self.journal.drained()).await;
            self.flush_and_anchor().await?;
        }
    }

    /// Flushes, checkpoints and stops, so that the next start has nothing to replay. Once the flush is
    /// done, giving up on the rest loses nothing.
    pub async fn close(&self) -> Result<(), Fault> {
        self.flush_and_anchor().await?;
        self.checkpoint(false).await?;
        self.journal.stop(Fault::Closed);
        Ok(())
    }

    /// Waits until the store has stopped and touches the disk no more. Pass the result to [`Store::open`].
    pub async fn drained(&self) -> Acknowledged {
        let acknowledged = self.journal.drained().await;
        drop((self.checkpointing.lock().await, self.rounds.lock().await));
        acknowledged
    }
}
