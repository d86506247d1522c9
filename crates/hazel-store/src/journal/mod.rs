//! The running journal: admission, group commit, and the points that may be anchored.
//!
//! There is no journal thread. The first writer that finds no commit under way leads one for everybody. A commit
//! waits for no flush, and the last block is written again as it fills.

mod state;

use hazel_buf::Buf;
use hazel_core::SECTOR_SIZE;

pub use state::Acknowledged;
pub(crate) use state::Ticket;
use state::{BLOCKS_PER_ADMISSION, State};
use tokio::sync::Notify;

use crate::counted::CountedMutex;
use crate::format::geometry::Geometry;
use crate::format::journal::{self, Point, Record};
use crate::health::Health;
use crate::media::Media;
use crate::{Disk, Fault};

pub(crate) struct Journal {
    state: CountedMutex<State>,
    room: Notify,
    committed: Notify,
    unanchored: Notify,
}

/// The right to make one change or one group of writes: room for its records and for its pending entries.
#[must_use]
pub(crate) struct Admission<'a>(&'a Journal);

impl Drop for Admission<'_> {
    fn drop(&mut self) {
        self.0.state.lock().reserved -= BLOCKS_PER_ADMISSION;
        self.0.room.notify_waiters();
    }
}

impl Admission<'_> {
    /// Adds records in memory, and tells `placed` the position of each.
    pub(crate) fn append<'a, T>(
        self,
        records: impl Iterator<Item = (T, Record<'a>)>,
        mut placed: impl FnMut(T, &Record<'a>, u64),
    ) -> Ticket {
        let mut state = self.0.state.lock();
        if state.is_anchored() {
            self.0.unanchored.notify_waiters();
        }
        records.for_each(|(owner, record)| placed(owner, &record, state.append(&record).0));
        state.end()
    }
}

/// The end of a journal whose last block has been closed.
#[derive(Clone, Copy)]
pub(crate) struct Closed {
    last: Ticket,
    pub(crate) position: u64,
}

impl Journal {
    pub(crate) fn new(geometry: Geometry, epoch: u64, at: Point, pending_budget: usize) -> Self {
        let (room, committed, unanchored) = Default::default();
        Self { state: State::new(geometry, epoch, at, pending_budget).into(), room, committed, unanchored }
    }

    pub(crate) fn locks(&self) -> u64 {
        self.state.count()
    }

    pub(crate) fn restart(&self, epoch: u64, at: Point) {
        self.state.lock().restart(epoch, at);
    }

    pub(crate) async fn admit(&self, health: &Health, is_deallocation: bool) -> Result<Admission<'_>, Fault> {
        let reserve = || {
            let mut state = self.state.lock();
            state.has_room(is_deallocation).then(|| state.reserved += BLOCKS_PER_ADMISSION)
        };
        health.until(&self.room, reserve).await.map(|()| Admission(self))
    }

    /// Waits until a record and all before it would outlive this process.
    pub(crate) async fn commit(&self, media: &Media<impl Disk>, ticket: Ticket) -> Result<(), Fault> {
        let lead = || {
            let mut state = self.state.lock();
            if state.is_written(ticket) {
                return Some(None);
            }
            (!std::mem::replace(&mut state.is_writing, true)).then(|| Some((state.epoch, state.batch())))
        };
        while let Some((epoch, (start, batch))) = media.health.until(&self.committed, lead).await? {
            let (mut blocks, mut at) = (Buf::recycled(batch.len() * SECTOR_SIZE), start);
            let seal = |(records, block): (&Vec<u8>, _)| {
                at = journal::seal(&media.keys, epoch, at, records, block);
                (at, records.len())
            };
            let ends: Vec<_> = batch.iter().zip(blocks.chunks_mut(SECTOR_SIZE)).map(seal).collect();
            let first = media.geometry.journal_run(start.position).start;
            let written = media.disk.write_cached(first, blocks.freeze()).await;
            let written = media.health.vital_to_cache("writing the journal", written);
            let mut state = self.state.lock();
            ends.into_iter().filter(|_| written.is_ok()).for_each(|(after, len)| state.wrote(after, len));
            state.is_writing = false;
            let is_written = state.is_written(ticket);
            drop(state);
            self.committed.notify_waiters();
            if is_written {
                return media.health.check();
            }
        }
        Ok(())
    }

    pub(crate) fn close(&self) -> Closed {
        let mut state = self.state.lock();
        state.close();
        Closed { last: state.end(), position: state.next() }
    }

    /// Commits all up to `closed`, and returns the point there. The caller keeps others from anchoring meanwhile.
    pub(crate) async fn settle(&self, media: &Media<impl Disk>, closed: Closed) -> Result<Point, Fault> {
        self.commit(media, closed.last).await?;
        Ok(self.state.lock().point_at(closed.position))
    }

    /// Closes it for a checkpoint. No record may be added meanwhile, but flushes may go on.
    pub(crate) fn freeze(&self) -> Closed {
        self.state.lock().freeze();
        self.close()
    }

    /// Commits all up to where it was `frozen`, and returns the point there.
    pub(crate) async fn settle_frozen(
        &self,
        media: &Media<impl Disk>,
        frozen: Closed,
    ) -> Result<Point, Fault> {
        self.commit(media, frozen.last).await?;
        Ok(self.state.lock().frozen_point())
    }

    /// Commits all that it has now.
    pub(crate) async fn catch_up(&self, media: &Media<impl Disk>) -> Result<(), Fault> {
        let end = self.state.lock().end();
        self.commit(media, end).await
    }

    /// Every record is before this position.
    pub(crate) fn next(&self) -> u64 {
        self.state.lock().next()
    }

    pub(crate) fn anchored(&self, at: Point) {
        self.state.lock().anchor(at);
    }

    /// Waits until it has records that are not anchored.
    pub(crate) async fn grown(&self, health: &Health) -> Result<(), Fault> {
        health.until(&self.unanchored, || (!self.state.lock().is_anchored()).then_some(())).await
    }

    /// Accounts for the memory of pending changes, and returns whether that or the journal asks for a checkpoint.
    pub(crate) fn add_pending(&self, bytes: isize) -> bool {
        let mut state = self.state.lock();
        state.pending_bytes += bytes;
        if bytes < 0 {
            self.room.notify_waiters();
        }
        state.is_half_full()
    }

    pub(crate) fn free_until(&self, position: u64) {
        self.state.lock().free_until(position);
        self.room.notify_waiters();
    }

    /// Waits until it leaves the disk alone, in a store that has stopped.
    pub(crate) async fn drained(&self) -> Acknowledged {
        loop {
            let committed = self.committed.notified();
            if let Some(state) = Some(self.state.lock()).filter(|state| !state.is_writing) {
                return state.acknowledged();
            }
            committed.await;
        }
    }
}
