//! Copies a volume out and in, a step at a time.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use hazel_buf::Buf;
use hazel_control::admin::{ExportRequest, ExportResponse, Extent, Gap, ImportRequest, ImportResponse};
use hazel_core::{Inspect, IoError, MAX_TRANSFER, Query, SECTOR_SIZE, SealedDevice, SetReport};
use tonic::Status;

use crate::tenant::Tenant;
use crate::volumes::{Entry, Plain, Volumes};

/// With one more set, an answer stays below 4 MiB, which is all that a gRPC client takes by default.
const STEP_BYTES: u64 = 1 << 20;
const MAX_SETS: usize = 64;
const SECTOR: u64 = SECTOR_SIZE as u64;

fn check_undisturbed<D>(entry: &Entry<D>, visit: u64) -> Result<(), Status> {
    let last_visit = entry.served().map_err(Status::failed_precondition)?.common.visit.load(Ordering::SeqCst);
    match entry.hosts().first() {
        _ if entry.volume.borrow().traits.read_only => Ok(()),
        Some(host) => Err(Status::failed_precondition(format!(
            "the volume is in use by host {host:?}; disconnect that first"
        ))),
        None if last_visit != visit => {
            Err(Status::failed_precondition("a host or an import has used the volume meanwhile"))
        }
        None => Ok(()),
    }
}

impl<D: SealedDevice + Inspect + 'static> Volumes<D> {
    pub(crate) async fn export_step(
        &self,
        entry: Arc<Entry<D>>,
        ExportRequest { visit, offset, .. }: ExportRequest,
    ) -> Result<ExportResponse, Status> {
        let copied = entry.clone();
        let step = self.on_worker(&entry, async move |tenant| {
            let import = tenant.common.import.lock().await;
            if *import == Some(tenant.common.visit.load(Ordering::SeqCst)) {
                return Ok(Err(Status::failed_precondition(
                    "an import into it is under way, or was cut short",
                )));
            }
            let answer = tenant.export(offset).await?;
            Ok(check_undisturbed(&copied, visit).map(|()| answer))
        });
        step.await?
    }

    pub(crate) async fn import_step(
        &self,
        entry: Arc<Entry<D>>,
        request: ImportRequest,
    ) -> Result<ImportResponse, Status> {
        let volume = entry.volume();
        if volume.traits.read_only {
            return Err(Status::failed_precondition("the volume is read-only"));
        }
        let copied = entry.clone();
        let step = self.on_worker(&entry, async move |tenant| {
            let (mut import, mut visit, is_last) =
                (tenant.common.import.lock().await, request.visit, request.flush);
            if let Err(refusal) = check_undisturbed(&copied, visit) {
                return Ok(Err(refusal));
            }
            if request.erase {
                tenant.common.note_visit();
                visit = *import.insert(visit.wrapping_add(1));
            }
            tenant.import(request, volume.sectors()).await?;
            import.take_if(|_| is_last);
            Ok(check_undisturbed(&copied, visit).map(|()| ImportResponse { visit }))
        });
        step.await?
    }
}

impl<D: SealedDevice + Inspect> Tenant<Plain<D>> {
    async fn export(&self, offset: u64) -> Result<ExportResponse, IoError> {
        let (mut answer, mut bytes) =
            (ExportResponse { next_offset: Some(offset), ..ExportResponse::default() }, 0);
        for _ in 0..MAX_SETS {
            let Some(offset) = answer.next_offset.filter(|_| bytes < STEP_BYTES) else { break };
            let set: SetReport = self.device.device.ask(Query::NextSet(offset / SECTOR)).await?;
            answer.next_offset = set.end().map(|end| end * SECTOR);
            for run in set.written_runs() {
                bytes += (run.end - run.start) * SECTOR;
                self.export_run(run, &mut answer).await?;
            }
        }
        Ok(answer)
    }

    /// One damaged sector fails a whole read, so the sectors of such a run are read again one by one.
    async fn export_run(&self, run: Range<u64>, answer: &mut ExportResponse) -> Result<(), IoError> {
        let mut parts = vec![run];
        while let Some(part) = parts.pop() {
            let (offset, count) = (part.start * SECTOR, part.clone().count());
            match self.read(part.start, count).await {
                Ok(data) => answer.extents.push(Extent { offset, data: data.to_vec() }),
                Err(IoError::Damaged { cause, .. }) if count == 1 => {
                    answer.gaps.push(Gap { offset, length: SECTOR, cause: cause.to_string() })
                }
                Err(IoError::Damaged { .. }) => parts.extend(part.rev().map(|sector| sector..sector + 1)),
                Err(other) => return Err(other),
            }
        }
        Ok(())
    }

    async fn import(&self, request: ImportRequest, sectors: u64) -> Result<(), IoError> {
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
