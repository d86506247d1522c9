//! One thread's way through an uplink.

use std::cell::RefCell;
use std::ops::Range;
use std::pin::pin;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use hazel_buf::{Buf, SharedBuf};
use hazel_core::{
    Access, Asker, Clock, Damage, FailFast, FlushMark, Inspect, IoError, Query, Seal, SealedDevice,
    SnapshotStep,
};

use super::{Queue, Ticket, Uplink};

/// How far deallocations may go past the budget.
const DEALLOCATION_ROOM: usize = 16 << 20;

/// A volume at `hazel-remote`, through this thread's own queue. A request that meets a broken session is sent
/// again on the next one, so the tenant sees a pause and no error.
pub struct Resending<T: Ticket, K> {
    uplink: Arc<Uplink<T>>,
    clock: K,
    queue: RefCell<Option<Rc<Queue<T>>>>,
    opening: tokio::sync::Mutex<()>,
}

impl<T: Ticket, K: Clock> Resending<T, K> {
    /// It opens its queue at the first request.
    pub fn new(uplink: Arc<Uplink<T>>, clock: K) -> Self {
        Self { uplink, clock, queue: RefCell::default(), opening: tokio::sync::Mutex::new(()) }
    }

    fn live_queue(&self) -> Option<Rc<Queue<T>>> {
        self.queue.borrow().clone().filter(|queue| queue.session.is_live())
    }

    async fn reopen(&self) -> Result<Rc<Queue<T>>, IoError> {
        let _alone = self.opening.lock().await;
        loop {
            if let Some(queue) = self.live_queue() {
                return Ok(queue);
            }
            let session = self.uplink.session().await.map_err(|_| IoError::VolumeFailed)?;
            self.queue.replace(self.uplink.open(session).await.map(Rc::new));
        }
    }

    async fn retry<R>(
        &self,
        mut request: impl AsyncFnMut(&Queue<T>) -> Result<R, IoError>,
    ) -> Result<R, IoError> {
        loop {
            let queue = match self.live_queue() {
                Some(queue) => queue,
                None => Box::pin(self.reopen()).await?,
            };
            match self.uplink.attempt(&queue, pin!(request(&queue))).await {
                Err(IoError::Unavailable) => {}
                outcome => return outcome,
            }
        }
    }

    async fn change(
        &self,
        asker: &impl Asker,
        sectors: Range<u64>,
        write: Option<(&SharedBuf, &[Seal])>,
    ) -> Result<(), IoError> {
        let uplink = &*self.uplink;
        // A deallocation costs next to nothing, and may be what lets a full disk take a resend.
        let has_room = uplink.room_in_log(if write.is_none() { DEALLOCATION_ROOM } else { 0 }).await?;
        let _lock = uplink.locks.lock(sectors.clone(), Access::Exclusive).await;
        let sent = self.retry(async |queue| {
            if !queue.send(asker, &sectors, write).await? {
                // An error here would end the session.
                return Ok(false);
            }
            if uplink.is_shared || !has_room && queue.session.owed().is_empty() {
                // In the same session, or a crash of the server in between could drop it.
                return Box::pin(uplink.flush(queue)).await.map(|_| true);
            }
            let mut state = uplink.state.lock();
            // Once the session has ended, the log may have been resent without this change.
            if !queue.session.is_live() {
                return Err(IoError::Unavailable);
            }
            let (was_idle, was_due) = (!state.log.holds_memory(), state.log.is_due());
            state.log.push(sectors.clone(), write);
            if was_idle || !was_due && state.log.is_due() {
                uplink.changed.notify_waiters();
            }
            if queue.session.owed_in(&sectors).is_some() {
                uplink.end(&queue.session, || "a change that the disk had refused is overwritten".into());
            }
            Ok(true)
        });
        sent.await?.then_some(()).ok_or(IoError::Unavailable)
    }
}

impl<T: Ticket> Queue<T> {
    /// Makes a change, unless it returns false because `asker` has left.
    async fn send(
        &self,
        asker: &impl Asker,
        sectors: &Range<u64>,
        write: Option<(&SharedBuf, &[Seal])>,
    ) -> Result<bool, IoError> {
        loop {
            // The round comes first: whatever the asker does elsewhere once it has left is then in that round or later.
            let round = self.session.round.load(SeqCst);
            if asker.has_left() {
                return Ok(false);
            }
            let outcome = match write {
                Some((data, seals)) => self.client.write_in(round, sectors.start, data.clone(), seals).await,
                None => self.client.deallocate_in(round, sectors.clone()).await,
            };
            if outcome != Err(IoError::Conflict) {
                return outcome.map(|()| true);
            }
            // A new session counts afresh.
            self.session.round.fetch_max(round.checked_add(1).ok_or(IoError::Unavailable)?, SeqCst);
        }
    }
}

impl<T: Ticket, K: Clock> SealedDevice for Resending<T, K> {
    async fn read(&self, first: u64, seals: &mut [Seal]) -> Result<Buf, IoError> {
        let read = pin!(self.retry(async move |queue| {
            match queue.session.owed_in(&(first..first.saturating_add(seals.len() as u64))) {
                Some(sector) => Err(IoError::Damaged { sector, cause: Damage::Unreadable }),
                None => queue.client.read(first, seals).await,
            }
        }));
        self.uplink.within_time_limit(&self.clock, read).await
    }

    fn write(
        &self,
        first: u64,
        data: SharedBuf,
        seals: &[Seal],
    ) -> impl Future<Output = Result<(), IoError>> {
        self.write_for(&FailFast, first, data, seals)
    }

    fn deallocate(&self, sectors: Range<u64>) -> impl Future<Output = Result<(), IoError>> {
        self.deallocate_for(&FailFast, sectors)
    }

    async fn write_for(
        &self,
        asker: &impl Asker,
        first: u64,
        data: SharedBuf,
        seals: &[Seal],
    ) -> Result<(), IoError> {
        let sectors = first..first.saturating_add(seals.len() as u64);
        self.uplink
            .within_time_limit(&self.clock, pin!(self.change(asker, sectors, Some((&data, seals)))))
            .await
    }

    async fn deallocate_for(&self, asker: &impl Asker, sectors: Range<u64>) -> Result<(), IoError> {
        self.uplink.within_time_limit(&self.clock, pin!(self.change(asker, sectors, None))).await
    }

    async fn flush(&self) -> Result<FlushMark, IoError> {
        self.uplink
            .within_time_limit(&self.clock, pin!(self.retry(async |queue| self.uplink.flush(queue).await)))
            .await
    }
}

impl<T: Ticket, K: Clock> Inspect for Resending<T, K> {
    async fn inspect(&self, query: Query) -> Result<Buf, IoError> {
        let inspect = pin!(self.retry(async move |queue| match (query, queue.session.owed().first()) {
            // The snapshot would lack a change that was acknowledged.
            (Query::Snapshot(SnapshotStep::Freeze, _), Some((_, error))) => Err(*error),
            _ => queue.client.inspect(query).await,
        }));
        match query {
            // A server answers it from memory. If that counted, a monitor could keep a stuck request waiting for ever.
            Query::Usage => self.uplink.while_others_progress(&self.clock, inspect).await,
            _ => self.uplink.within_time_limit(&self.clock, inspect).await,
        }
    }
}
