//! A volume for a `hazel-local` in the same process.
//!
//! Nothing is resent on this hop. The two services die together, and a store that recovers in place keeps all
//! that it acknowledged. If the disk failed a flush, the writes that it dropped fail their reads, and the
//! tenant's next flush fails too, as it would on that disk.

use std::cell::RefCell;
use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use hazel_buf::{Buf, SharedBuf};
use hazel_core::{Clock, FlushMark, Inspect, IoError, Query, Seal, SealedDevice, VolumeId};
use hazel_service::Shutdown;
use hazel_store::{Anchor, Disk, Volume};

use crate::Keeper;

type Cached<D, A> = RefCell<Option<Rc<Volume<D, A>>>>;

/// One thread's handle on a volume. A request that meets a recovering store waits for it.
pub struct Direct<D, A, C> {
    keeper: Arc<Keeper<D, A>>,
    id: VolumeId,
    clock: C,
    patience: Duration,
    volume: Rc<Cached<D, A>>,
    _release: Option<hazel_rt::Task<()>>,
}

impl<D: Disk, A: Anchor, C: Clock> Direct<D, A, C> {
    /// A handle whose requests fail with [`IoError::Unavailable`] after waiting for `patience`.
    pub fn new(keeper: Arc<Keeper<D, A>>, id: VolumeId, clock: C, patience: Duration) -> Self {
        Self { keeper, id, clock, patience, volume: Rc::default(), _release: None }
    }

    /// One that lets go of its disk once that has `ended`, even if it lies idle. It needs a worker thread.
    pub(crate) fn until(self, ended: Shutdown) -> Self
    where
        D: 'static,
        A: 'static,
    {
        let volume = self.volume.clone();
        let release = async move {
            ended.requested().await;
            volume.take();
        };
        Self { _release: Some(hazel_rt::spawn(release)), ..self }
    }

    async fn retry<T>(
        &self,
        mut request: impl AsyncFnMut(&Volume<D, A>) -> Result<T, IoError>,
    ) -> Result<T, IoError> {
        let mut deadline = None;
        loop {
            let current = self.volume.borrow().clone();
            if let Some(volume) = current {
                match request(&volume).await {
                    Err(IoError::Unavailable) => drop(self.volume.take()),
                    outcome => return outcome,
                }
            }
            let now = self.clock.now();
            let left =
                deadline.get_or_insert(now + self.patience).checked_sub(now).ok_or(IoError::Unavailable)?;
            let store = Box::pin(self.clock.timeout(left, self.keeper.opened())).await;
            let volume =
                store.map_err(|_| IoError::Unavailable)?.volume(self.id).ok_or(IoError::VolumeFailed)?;
            self.volume.replace(Some(Rc::new(volume)));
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

    fn flush(&self) -> impl Future<Output = Result<FlushMark, IoError>> {
        self.keeper.flush(self.id, self.retry(async |volume| volume.flush().await))
    }
}

impl<D: Disk, A: Anchor, C: Clock> Inspect for Direct<D, A, C> {
    fn inspect(&self, query: Query) -> impl Future<Output = Result<Buf, IoError>> {
        self.retry(async move |volume| volume.inspect(query).await)
    }
}
