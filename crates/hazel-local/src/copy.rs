//! Copies a volume out and in, a step at a time.

use hazel_buf::Buf;
use hazel_control::admin::{ExportResponse, Extent, ImportRequest};
use hazel_core::{Inspect, IoError, MAX_TRANSFER, Query, SECTOR_SIZE, SealedDevice, SetReport};

use crate::tenant::Tenant;
use crate::volumes::Plain;

/// With one more set, an answer stays below 4 MiB, which is all that a gRPC client takes by default.
const STEP_BYTES: usize = 1 << 20;
const MAX_SETS: usize = 64;
const SECTOR: u64 = SECTOR_SIZE as u64;

impl<D: SealedDevice + Inspect> Tenant<Plain<D>> {
    pub(crate) async fn export(&self, offset: u64) -> Result<ExportResponse, IoError> {
        let (mut answer, mut bytes) = (ExportResponse { next_offset: Some(offset), extents: Vec::new() }, 0);
        for _ in 0..MAX_SETS {
            let Some(offset) = answer.next_offset.filter(|_| bytes < STEP_BYTES) else { break };
            let set: SetReport = self.device.device.ask(Query::NextSet(offset / SECTOR)).await?;
            answer.next_offset = set.end().map(|end| end * SECTOR);
            for run in set.written_runs() {
                let (offset, data) = (run.start * SECTOR, self.read(run.start, run.count()).await?.to_vec());
                bytes += data.len();
                answer.extents.push(Extent { offset, data });
            }
        }
        Ok(answer)
    }

    pub(crate) async fn import(&self, request: ImportRequest, sectors: u64) -> Result<(), IoError> {
        if request.erase {
            self.deallocate(0..sectors, false).await?;
        }
        for Extent { offset, data } in &request.extents {
            if !offset.is_multiple_of(SECTOR)
                || offset / SECTOR + data.len().div_ceil(SECTOR_SIZE) as u64 > sectors
            {
                return Err(IoError::OutOfRange);
            }
            let parts =
                (offset / SECTOR..).step_by(MAX_TRANSFER).zip(data.chunks(MAX_TRANSFER * SECTOR_SIZE));
            let writes = parts.map(|(first, part)| self.write(first, Buf::copy_from(part), false));
            futures_util::future::join_all(writes).await.into_iter().collect::<Result<(), _>>()?;
        }
        if request.flush { self.flush().await } else { Ok(()) }
    }
}
