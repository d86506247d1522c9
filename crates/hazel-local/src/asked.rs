//! A volume on behalf of whoever has made a request: tried for as long as that waits, and no longer.

use std::ops::Range;
use std::time::Duration;

use hazel_buf::Buf;
use hazel_core::{Asker, BlockDevice, Cipher, Clock, IoError, MAX_TRANSFER, Seal, SealedDevice};
use zerocopy::FromZeros;

use crate::Sealing;

/// Between two attempts, in case one fails at once.
pub(crate) const RETRY: Duration = Duration::from_millis(100);

/// Its requests fail with [`IoError::Unavailable`], and are sent no more, once the asker has left.
pub(crate) struct Asked<'a, D, C: Cipher, K, A> {
    pub(crate) volume: &'a Sealing<D, C, K>,
    pub(crate) asker: &'a A,
}

impl<D: SealedDevice, C: Cipher + Clone, K: Clock, A: Asker> Asked<'_, D, C, K, A> {
    async fn persist<T>(&self, mut attempt: impl AsyncFnMut() -> Result<T, IoError>) -> Result<T, IoError> {
        while !self.asker.has_left() {
            match attempt().await {
                Err(IoError::Unavailable) if self.asker.outwaits_outages() => {}
                outcome => return outcome,
            }
            Box::pin(self.volume.clock.sleep(RETRY)).await;
        }
        Err(IoError::Unavailable)
    }
}

impl<D: SealedDevice, C: Cipher + Clone, K: Clock, A: Asker> BlockDevice for Asked<'_, D, C, K, A> {
    fn read(&self, first: u64, count: usize) -> impl Future<Output = Result<Buf, IoError>> {
        self.persist(async move || self.volume.read(first, count).await)
    }

    async fn write(&self, first: u64, data: Buf) -> Result<(), IoError> {
        let seals = &mut [Seal::new_zeroed(); MAX_TRANSFER];
        let (data, seals) = self.volume.seal(self.asker, first, data, seals).await?;
        self.persist(async || self.volume.device.write_for(self.asker, first, data.clone(), seals).await)
            .await
    }

    fn deallocate(&self, sectors: Range<u64>) -> impl Future<Output = Result<(), IoError>> {
        self.persist(async move || self.volume.device.deallocate_for(self.asker, sectors.clone()).await)
    }

    fn flush(&self) -> impl Future<Output = Result<(), IoError>> {
        self.persist(async || self.volume.flush().await)
    }
}
