//! The running journal: admission, group commit, and the points that may be anchored.
//!
//! There is no journal thread. The first writer that finds no commit under way leads one for everybody, so a
//! request never leaves its thread.

mod state;

use std::future::poll_fn;
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Poll, Waker};

use parking_lot::Mutex;
pub use state::Acknowledged;
use state::State;

use crate::format::Keys;
use crate::format::geometry::Geometry;
use crate::format::journal::{Point, Record, RecordId};
use crate::{Disk, Fault};

pub(crate) struct Journal {
    geometry: Geometry,
    epoch: u64,
    shared: Mutex<Shared>,
    /// Mirrors `Shared::fault`, so that reads need not take the lock.
    stopped: AtomicBool,
    may_have_lost_cache: AtomicBool,
}

struct Shared {
    state: State,
    committing: bool,
    fault: Option<Fault>,
    /// Indexed by [`Event`].
    waiters: [Vec<Waker>; 6],
}

#[derive(Clone, Copy)]
enum Event {
    Room,
    Commit,
    Settle,
    Append,
    CheckpointDue,
    Stop,
}

impl Shared {
    fn wake(&mut self, event: Event) {
        self.waiters[event as usize].drain(..).for_each(Waker::wake);
    }

    /// Wakes whoever a change in space or memory concerns.
    fn wake_on_pressure(&mut self) {
        if self.state.has_room() {
            self.wake(Event::Room);
        }
        if self.state.checkpoint_due() {
            self.wake(Event::CheckpointDue);
        }
    }

    fn check(&self) -> Result<(), Fault> {
        self.fault.clone().map_or(Ok(()), Err)
    }
}

/// The right to make one change: room for its records and for its pending entries.
#[must_use]
pub(crate) struct Admission<'a>(&'a Journal);

impl Drop for Admission<'_> {
    fn drop(&mut self) {
        let mut shared = self.0.shared.lock();
        shared.state.unreserve();
        shared.wake_on_pressure();
        if shared.fault.is_some() {
            shared.wake(Event::Stop);
        }
    }
}

/// Proof that a record is on the disk, along with all before it. Only then may its change touch the disk.
/// Nothing after it can be anchored until it is finished.
#[must_use]
pub(crate) struct Durable(RecordId);

impl Durable {
    pub(crate) fn id(&self) -> RecordId {
        self.0
    }
}

impl Journal {
    pub(crate) fn new(geometry: Geometry, epoch: u64, at: Point, pending_budget: usize) -> Self {
        let state = State::new(geometry, at, pending_budget);
        let shared =
            Mutex::new(Shared { state, committing: false, fault: None, waiters: Default::default() });
        Self { geometry, epoch, shared, stopped: false.into(), may_have_lost_cache: false.into() }
    }

    async fn wait<T>(&self, event: Event, mut ready: impl FnMut(&mut Shared) -> Option<T>) -> T {
        poll_fn(|context| {
            let mut shared = self.shared.lock();
            ready(&mut shared).map(Poll::Ready).unwrap_or_else(|| {
                let waiters = &mut shared.waiters[event as usize];
                if !waiters.last().is_some_and(|last| last.will_wake(context.waker())) {
                    waiters.push(context.waker().clone());
                }
                Poll::Pending
            })
        })
        .await
    }

    /// Waits for `ready`, unless the store stops first.
    async fn wait_running<T>(
        &self,
        event: Event,
        mut ready: impl FnMut(&mut Shared) -> Option<T>,
    ) -> Result<T, Fault> {
        self.wait(event, |shared| shared.check().map(|()| ready(shared)).transpose()).await
    }

    pub(crate) async fn admit(&self) -> Result<Admission<'_>, Fault> {
        self.wait_running(Event::Room, |shared| shared.state.has_room().then(|| shared.state.reserve()))
            .await?;
        Ok(Admission(self))
    }

    /// Adds a record in memory. An admission covers one record and its cancellation.
    pub(crate) fn append(&self, _: &Admission<'_>, record: &Record<'_>) -> RecordId {
        let mut shared = self.shared.lock();
        shared.wake(Event::Append);
        shared.state.append(record)
    }

    pub(crate) async fn commit(
        &self,
        disk: &impl Disk,
        keys: &Keys,
        record: RecordId,
    ) -> Result<Durable, Fault> {
        loop {
            let leading = self.wait_running(Event::Commit, |shared| {
                if shared.state.durable.position > record.position {
                    return Some(false);
                }
                (!std::mem::replace(&mut shared.committing, true)).then_some(true)
            });
            if !leading.await? {
                return Ok(Durable(record));
            }
            // Lets the other requests that arrived with this one join its group.
            futures_lite::future::yield_now().await;
            self.write_batch(disk, keys).await?;
        }
    }

    async fn write_batch(&self, disk: &impl Disk, keys: &Keys) -> Result<(), Fault> {
        let (batch, at) = {
            let state = &mut self.shared.lock().state;
            (state.take_batch().expect("the leader's own record is waiting"), state.durable)
        };
        let (blocks, chains) = batch.seal(keys, self.epoch, at);
        let written = disk.write_durably(self.geometry.journal_run(at.position).start, blocks.freeze()).await;
        self.vital_to_cache("writing the journal", written)?;
        let mut shared = self.shared.lock();
        shared.state.committed(&chains);
        shared.committing = false;
        shared.wake(Event::Commit);
        Ok(())
    }

    /// Ends a change, which made the pending lists grow by `pending_bytes`.
    pub(crate) fn finish(&self, record: Durable, cancelled_by: Option<Durable>, pending_bytes: isize) {
        let mut shared = self.shared.lock();
        let before = shared.state.settled;
        shared.state.finish(record.0, cancelled_by.map(|cancel| cancel.0));
        shared.state.add_pending(pending_bytes);
        if shared.state.settled != before {
            shared.wake(Event::Settle);
        }
    }

    pub(crate) fn add_pending(&self, bytes: isize) {
        let mut shared = self.shared.lock();
        shared.state.add_pending(bytes);
        shared.wake_on_pressure();
    }

    /// Every acknowledged change is before this position.
    pub(crate) fn durable(&self) -> u64 {
        self.shared.lock().state.durable.position
    }

    /// Waits for a point that may be anchored, and that covers every change acknowledged so far.
    pub(crate) async fn settle(&self) -> Result<Point, Fault> {
        let target = self.durable();
        self.wait_running(Event::Settle, |shared| {
            Some(shared.state.settled).filter(|at| at.position >= target)
        })
        .await
    }

    /// Waits until the changes that are under way have reached the disk.
    pub(crate) async fn catch_up(&self) -> Result<(), Fault> {
        let target = self.shared.lock().state.next();
        self.wait_running(Event::Settle, |shared| (shared.state.settled.position >= target).then_some(()))
            .await
    }

    /// Waits until there are records at or after `position`.
    pub(crate) async fn grown_past(&self, position: u64) -> Result<(), Fault> {
        let grown = |state: &State| state.durable.position > position || state.has_uncommitted();
        self.wait_running(Event::Append, |shared| grown(&shared.state).then_some(())).await
    }

    pub(crate) async fn checkpoint_due(&self) -> Result<(), Fault> {
        self.wait_running(Event::CheckpointDue, |shared| shared.state.checkpoint_due().then_some(())).await
    }

    /// Starts to ration space. Call the result with the number of steps done, out of `total`.
    pub(crate) fn pace(&self, total: u64) -> impl Fn(u64) {
        let used = self.shared.lock().state.used();
        let advance = move |done| {
            let mut shared = self.shared.lock();
            shared.state.pace(used, done, total.max(1));
            shared.wake_on_pressure();
        };
        advance(0);
        advance
    }

    pub(crate) fn free_until(&self, position: u64) {
        let mut shared = self.shared.lock();
        shared.state.free_until(position);
        shared.wake_on_pressure();
    }

    /// Stops the store if this failed: after such an error, nobody knows what the disk holds.
    pub(crate) fn vital<T>(&self, action: &'static str, result: io::Result<T>) -> Result<T, Fault> {
        result.map_err(|error| self.stop(Fault::Io { action, error: Arc::new(error) }))
    }

    /// The same for an error that may have cost earlier writes: of a flush, a durable write, or a disk that is away.
    pub(crate) fn vital_to_cache<T>(&self, action: &'static str, result: io::Result<T>) -> Result<T, Fault> {
        self.vital(action, result.inspect_err(|_| self.may_have_lost_cache.store(true, Ordering::SeqCst)))
    }

    pub(crate) fn may_have_lost_cache(&self) -> bool {
        self.may_have_lost_cache.load(Ordering::SeqCst)
    }

    /// Fails all waiting and later requests. The first fault is the one that is kept.
    pub(crate) fn stop(&self, fault: Fault) -> Fault {
        let mut shared = self.shared.lock();
        self.stopped.store(true, Ordering::SeqCst);
        shared.waiters.iter_mut().flat_map(|waiters| waiters.drain(..)).for_each(Waker::wake);
        shared.fault.get_or_insert(fault).clone()
    }

    pub(crate) fn check(&self) -> Result<(), Fault> {
        if self.stopped.load(Ordering::SeqCst) { self.shared.lock().check() } else { Ok(()) }
    }

    pub(crate) async fn stopped(&self) -> Fault {
        self.wait(Event::Stop, |shared| shared.fault.clone()).await
    }

    /// Waits until the store has stopped and its last change has left the disk alone.
    pub(crate) async fn drained(&self) -> Acknowledged {
        self.wait(Event::Stop, |shared| {
            (shared.fault.is_some() && shared.state.is_idle()).then(|| shared.state.acknowledged(self.epoch))
        })
        .await
    }
}
