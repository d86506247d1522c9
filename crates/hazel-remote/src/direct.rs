//! A volume for a `hazel-local` in the same process.
//!
//! Nothing is resent on this hop. The two services die together, and a store that recovers in place keeps all
//! that it acknowledged. If the disk has dropped some of that, those reads fail, and so does every flush until
//! the volume has a new writer.

use std::cell::RefCell;
use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::Duration;

use hazel_buf::{Buf, SharedBuf};
use hazel_control::Fingerprint;
use hazel_core::{Clock, FlushMark, Inspect, IoError, Query, Seal, SealedDevice, SnapshotStep, VolumeId};
use hazel_link::{Hello, SessionRefusal, Welcome};
use hazel_store::{Anchor, Disk, Store, Volume};

use crate::sessions::Ticket;
use crate::witness::WitnessWait;
use crate::writer::Writer;
use crate::{Sessions, Supervisor};

/// The right to one volume, for all the threads of a gateway. Unlike a session, it outlives the store.
pub struct DirectSession<D, A> {
    supervisor: Arc<Supervisor<D, A>>,
    id: VolumeId,
    ticket: Ticket<D, A>,
    writer: Writer,
    /// The mark of its last flush.
    flushed: AtomicU64,
    salvaged_at: AtomicU64,
    is_ended: AtomicBool,
}

impl<D: Disk, A: Anchor> DirectSession<D, A> {
    /// Takes the volume over, as a gateway's first hello on the link does.
    pub async fn start(
        sessions: &Sessions<D, A>,
        machine: Fingerprint,
        hello: Hello,
    ) -> Result<(Self, Welcome), SessionRefusal> {
        let (session, welcome) = sessions.admit(sessions.arrival(), machine, hello).await?;
        let session = Self {
            supervisor: sessions.supervisor.clone(),
            id: hello.volume,
            ticket: session.ticket,
            writer: Writer::of(machine, hello, hello.writer),
            flushed: welcome.mark.0.into(),
            salvaged_at: welcome.salvaged_at.into(),
            is_ended: false.into(),
        };
        Ok((session, welcome))
    }

    /// Fails every request that has not reached the store yet.
    pub fn end(&self) {
        self.is_ended.store(true, Ordering::SeqCst);
    }

    /// Why requests would wait or fail now, if so.
    pub fn problem(&self) -> Option<SessionRefusal> {
        let Some(store) = self.supervisor.store() else { return Some(SessionRefusal::Recovering) };
        match self.check(&store) {
            Ok(volume) => volume.may_lack_writes().then_some(SessionRefusal::LostWrites),
            Err(SessionRefusal::Salvaged) => None,
            Err(refusal) => Some(refusal),
        }
    }

    /// The volume, if a store that may be new continues the history that this writer knows.
    fn check(&self, store: &Arc<Store<D, A>>) -> Result<Volume<D, A>, SessionRefusal> {
        let volume = store.volume(self.id).ok_or(SessionRefusal::UnknownVolume)?;
        let flushed = FlushMark(self.flushed.load(Ordering::SeqCst));
        let known = (self.salvaged_at.load(Ordering::SeqCst), flushed);
        crate::sessions::check_history(store, &volume, known, |last| last.is(self.writer)).map(|()| volume)
    }

    async fn volume(&self, store: &Arc<Store<D, A>>) -> Result<Volume<D, A>, IoError> {
        match self.check(store) {
            // The operator has accepted this state, and no writer has used it yet.
            Err(SessionRefusal::Salvaged) => {
                let _running = self.ticket.enter().await.ok_or(IoError::VolumeFailed)?;
                let volume = store.volume(self.id).ok_or(IoError::VolumeFailed)?;
                volume.claim(self.writer.into()).await?;
                self.flushed.store(0, Ordering::SeqCst);
                self.salvaged_at.store(store.salvaged_at(), Ordering::SeqCst);
                Ok(volume)
            }
            checked => checked.map_err(|_| IoError::VolumeFailed),
        }
    }
}

type Cached<D, A> = RefCell<Option<Rc<Volume<D, A>>>>;

/// One thread's handle on a volume. A request that meets a recovering store waits for it.
pub struct Direct<D, A, C> {
    session: Arc<DirectSession<D, A>>,
    clock: C,
    time_limit: Duration,
    volume: Rc<Cached<D, A>>,
    witness: Option<WitnessWait>,
    _release: Option<hazel_rt::Task<()>>,
}

impl<D: Disk, A: Anchor, C: Clock> Direct<D, A, C> {
    /// A handle whose requests fail with [`IoError::Unavailable`] after waiting for `time_limit`.
    pub fn new(session: Arc<DirectSession<D, A>>, clock: C, time_limit: Duration) -> Self {
        Self { session, clock, time_limit, volume: Rc::default(), witness: None, _release: None }
    }

    pub(crate) fn waiting_for(self, witness: Option<WitnessWait>) -> Self {
        Self { witness, ..self }
    }

    /// One that lets go of a store as soon as its supervisor does, even if it lies idle. It needs a worker thread.
    pub(crate) fn releasing(self) -> Self
    where
        D: 'static,
        A: 'static,
    {
        let (volume, supervisor) = (self.volume.clone(), self.session.supervisor.clone());
        let release = async move {
            loop {
                let changed = supervisor.changed();
                volume.take();
                changed.await;
            }
        };
        Self { _release: Some(hazel_rt::spawn(release)), ..self }
    }

    async fn retry<T>(
        &self,
        mut request: impl AsyncFnMut(&Volume<D, A>) -> Result<T, IoError>,
    ) -> Result<T, IoError> {
        let (session, mut deadline) = (&*self.session, None);
        loop {
            if session.is_ended.load(Ordering::SeqCst) {
                return Err(IoError::VolumeFailed);
            }
            let current = self.volume.borrow().clone();
            if let Some(volume) = current {
                let _running = session.ticket.enter().await.ok_or(IoError::VolumeFailed)?;
                match request(&volume).await {
                    Err(IoError::Unavailable) => drop(self.volume.take()),
                    outcome => return outcome,
                }
            }
            let now = self.clock.now();
            let left =
                deadline.get_or_insert(now + self.time_limit).checked_sub(now).ok_or(IoError::Unavailable)?;
            let store = Box::pin(self.clock.timeout(left, session.supervisor.opened())).await;
            match Box::pin(session.volume(&store.map_err(|_| IoError::Unavailable)?)).await {
                Err(IoError::Unavailable) => {}
                volume => drop(self.volume.replace(Some(Rc::new(volume?)))),
            }
        }
    }
}

impl<D: Disk, A: Anchor, C: Clock> SealedDevice for Direct<D, A, C> {
    fn read(&self, first: u64, seals: &mut [Seal]) -> impl Future<Output = Result<Buf, IoError>> {
        self.retry(async move |volume| volume.read(first, seals).await)
    }

    fn write(
        &self,
        first: u64,
        data: SharedBuf,
        seals: &[Seal],
    ) -> impl Future<Output = Result<(), IoError>> {
        self.retry(async move |volume| volume.write(first, data.clone(), seals).await)
    }

    fn deallocate(&self, sectors: Range<u64>) -> impl Future<Output = Result<(), IoError>> {
        self.retry(async move |volume| volume.deallocate(sectors.clone()).await)
    }

    async fn flush(&self) -> Result<FlushMark, IoError> {
        let flushed = self.retry(async |volume| {
            let mark = volume.flush().await?;
            self.session.flushed.fetch_max(mark.0, Ordering::SeqCst);
            if volume.may_lack_writes() { Err(IoError::WriteFailed) } else { Ok(mark) }
        });
        let mark = flushed.await?;
        if let Some(witness) = &self.witness {
            Box::pin(self.clock.timeout(self.time_limit, witness.after_flush()))
                .await
                .map_err(|_| IoError::Unavailable)?;
        }
        Ok(mark)
    }
}

impl<D: Disk, A: Anchor, C: Clock> Inspect for Direct<D, A, C> {
    fn inspect(&self, query: Query) -> impl Future<Output = Result<Buf, IoError>> {
        self.retry(async move |volume| match query {
            // The snapshot would lack writes that were acknowledged.
            Query::Snapshot(SnapshotStep::Freeze, _) if volume.may_lack_writes() => Err(IoError::WriteFailed),
            _ => volume.inspect(query).await,
        })
    }
}
