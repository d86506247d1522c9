//! Seals a volume's sectors again under its current key, a step at a time, while it is in use.

use std::ops::Range;

use hazel_buf::Buf;
use hazel_control::admin::ResealResponse;
use hazel_core::{
    BlockDevice, Cipher, Clock, Inspect, IoError, MAX_SECTORS, Query, SECTOR_SIZE, Seal, SealState,
    SealedDevice, SetReport,
};

use crate::Sealing;
use crate::handle::VolumeHandle;
use crate::overlap::overlapped;

/// Each step ends with a flush.
const SETS_PER_STEP: usize = 32;
const SECTOR: u64 = SECTOR_SIZE as u64;

impl<D: SealedDevice + Inspect, C: Cipher + Clone, K: Clock> VolumeHandle<Sealing<D, C, K>> {
    /// Once it returns, no sector before the next offset needs an older key, not even after a power cut.
    pub async fn reseal(&self, offset: u64) -> Result<ResealResponse, IoError> {
        if offset == 0 {
            // A write that took the old key may still be on its way.
            drop(self.common.locks.exclude(0..MAX_SECTORS).await);
        }
        let mut answer = ResealResponse { next_offset: Some(offset), ..ResealResponse::default() };
        let mut runs = Vec::new();
        for _ in 0..SETS_PER_STEP {
            let Some(offset) = answer.next_offset else { break };
            let set: SetReport = self.ask(Query::NextSet(offset / SECTOR)).await?;
            (answer.next_offset, answer.passed) =
                (set.end().map(|end| end * SECTOR), answer.passed + set.sectors.get() * SECTOR);
            runs.extend(set.written_runs());
        }
        answer.checked = runs.iter().map(|run| (run.end - run.start) * SECTOR).sum();
        let resealed = overlapped(&runs, async |run| self.reseal_run(run.clone()).await).await?;
        answer.resealed = resealed.into_iter().sum::<u64>() * SECTOR;
        // Also if nothing was written here: what replaced an old sector may not be flushed yet.
        self.device.flush().await.map(|()| answer)
    }

    /// Fails for a damaged sector, since the old key may be all that can still read it.
    async fn reseal_run(&self, run: Range<u64>) -> Result<u64, IoError> {
        let mut seals = vec![Seal::LOST; run.clone().count()];
        self.admit(seals.len() * SECTOR_SIZE).await?;
        let _locks = self.common.locks.exclude(run.clone()).await;
        let data = self.device.read_sealed(run.start, &mut seals, false).await?;
        let current = self.device.ring()?.map(|ring| ring.keys.current());
        let is_old = |seal: &Seal| matches!(seal.state(), SealState::Sealed(version, _) if Some(version.generation) != current);
        if seals.iter().all(is_old) {
            return self.device.write(run.start, data).await.map(|()| seals.len() as u64);
        }
        let (mut index, mut resealed) = (0, 0);
        for alike in seals.chunk_by(|one, next| is_old(one) == is_old(next)) {
            if is_old(&alike[0]) {
                let part = Buf::copy_from(&data[index * SECTOR_SIZE..][..alike.len() * SECTOR_SIZE]);
                self.device.write(run.start + index as u64, part).await?;
                resealed += alike.len() as u64;
            }
            index += alike.len();
        }
        Ok(resealed)
    }
}
