//! Copies a volume out and in, a step at a time.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use bytes::Bytes;
use futures_util::{Stream, TryStreamExt};
use hazel_buf::Buf;
use hazel_catalog::Change;
use hazel_control::admin::export_message::Content;
use hazel_control::admin::{
    ExportMessage, ExportRequest, ExportResponse, Extent, Gap, ImportRequest, ImportResponse,
};
use hazel_core::{Inspect, IoError, MAX_TRANSFER, SECTOR_SIZE, SealedDevice};
use prost::Message;
use tokio::time::sleep;
use tonic::Status;

use crate::handle::{SharedState, VolumeHandle};
use crate::overlap::overlapped;
use crate::scrub::Scope;
use crate::stack::{Part, Plain};
use crate::volumes::{Entry, Volumes};

/// With one more set, an answer stays below 4 MiB, which is all that a client takes.
const STEP_BYTES: u64 = 1 << 20;
const MAX_SETS: usize = 64;
/// In one step of an import.
const MAX_IMPORT_BYTES: usize = 2 << 20;
/// What a message counts as at least. Fields that are not decoded take memory too, and only the number of messages bounds that.
const LEAST_MESSAGE_BYTES: usize = MAX_IMPORT_BYTES / 16;

const SECTOR: u64 = SECTOR_SIZE as u64;

pub(crate) const POLL_TIME: Duration = Duration::from_millis(500);

/// A volume that no host has used since a copy of it, or into it, began.
pub(crate) struct Undisturbed {
    common: Arc<SharedState>,
    visit: u64,
}

impl Undisturbed {
    pub(crate) fn since<D: Part>(entry: &Entry<D>, visit: u64) -> Result<Self, Status> {
        let this =
            Self { common: entry.served().map_err(Status::failed_precondition)?.common.clone(), visit };
        match entry.hosts().first() {
            Some(host) => Err(Status::failed_precondition(format!(
                "the volume is in use by host {host:?}; disconnect that first"
            ))),
            None => this.check().map(|()| this),
        }
    }

    /// Whether that still holds.
    pub(crate) fn check(&self) -> Result<(), Status> {
        // Each host counts on from a number that is drawn anew whenever the volume is served.
        match self.common.visit.load(Ordering::SeqCst).wrapping_sub(self.visit) {
            0 => Ok(()),
            1..0x1_0000_0000 => Err(Status::failed_precondition("a host has used the volume meanwhile")),
            _ => Err(Status::failed_precondition("the gateway has stopped and started the volume meanwhile")),
        }
    }
}

/// The messages of one step of an export.
pub(crate) fn into_messages(mut answer: ExportResponse) -> impl Iterator<Item = ExportMessage> {
    let extents = std::mem::take(&mut answer.extents).into_iter().map(Content::Extent);
    extents.chain([Content::Rest(answer)]).map(|content| ExportMessage { content: Some(content) })
}

/// One step of an import, from its messages.
pub(crate) async fn gather(
    mut step: ImportRequest,
    mut rest: impl Stream<Item = Result<ImportRequest, Status>> + Unpin,
) -> Result<ImportRequest, Status> {
    // An extent keeps all of its message in memory, so the message's other fields count, and so does an extent without data.
    let size = |message: &ImportRequest| message.encoded_len() + size_of_val(&*message.extents);
    let mut bytes = size(&step);
    while let Some(mut message) = rest.try_next().await? {
        bytes += size(&message).max(LEAST_MESSAGE_BYTES);
        if bytes > MAX_IMPORT_BYTES {
            return Err(Status::invalid_argument("a step of an import has at most 2 MiB"));
        }
        step.extents.append(&mut message.extents);
    }
    Ok(step)
}

impl<D: Part> Volumes<D> {
    pub(crate) async fn export_step(
        &self,
        entry: Arc<Entry<D>>,
        ExportRequest { visit, offset, .. }: ExportRequest,
        scope: Scope,
    ) -> Result<ExportResponse, Status> {
        let volume = entry.volume();
        if volume.importing {
            return Err(Status::failed_precondition("it holds an import that has not finished"));
        }
        let answer = self.on_worker(&entry, async move |handle| handle.export(offset, scope).await).await?;
        if !volume.settings.read_only {
            Undisturbed::since(&entry, visit)?;
        }
        Ok(answer)
    }

    pub(crate) async fn import_step(
        &self,
        entry: Arc<Entry<D>>,
        request: ImportRequest,
    ) -> Result<ImportResponse, Status> {
        let (volume, visit) = (entry.volume(), request.visit);
        if !volume.importing {
            return Err(Status::failed_precondition("the volume was not made for an import"));
        }
        self.on_worker(&entry, async move |handle| handle.import(request, volume.sectors()).await).await?;
        // A volume that was served anew may have lost earlier steps, which were not flushed.
        Undisturbed::since(&entry, visit).map(|_| ImportResponse {})
    }

    /// Has the broker delete a volume whose importer is gone. It never returns.
    pub(crate) async fn abandon_import_when_due<T>(&self, entry: &Entry<D>) -> T {
        let volume = entry.volume();
        if volume.importing && !volume.resumable {
            loop {
                sleep(POLL_TIME).await;
                if *entry.import_deadline.0.lock() <= Instant::now()
                    && self
                        .watcher
                        .broker()
                        .apply([Change::AbandonImport { volume: volume.id }])
                        .await
                        .is_ok()
                {
                    break tracing::info!(volume = ?volume.name, "its importer is gone, so it is deleted");
                }
            }
        }
        std::future::pending().await
    }
}

impl<D: Inspect + SealedDevice + 'static> VolumeHandle<Plain<D>> {
    async fn export(&self, offset: u64, scope: Scope) -> Result<ExportResponse, IoError> {
        let (mut answer, mut bytes, mut runs) =
            (ExportResponse { next_offset: Some(offset), ..ExportResponse::default() }, 0, Vec::new());
        for _ in 0..MAX_SETS {
            let Some(offset) = answer.next_offset.filter(|_| bytes < STEP_BYTES) else { break };
            let set;
            (set, answer.next_offset) = scope.next_set(self, offset).await?;
            answer.trimmed.extend(set.trimmed_sectors().map(|sector| sector * SECTOR));
            runs.extend(
                set.written_runs().into_iter().inspect(|run| bytes += (run.end - run.start) * SECTOR),
            );
            if answer.next_offset.is_some_and(|next| !scope.covers(next)) {
                break;
            }
        }
        for mut part in overlapped(&runs, async |run| self.export_run(run.clone()).await).await? {
            answer.extents.append(&mut part.extents);
            answer.gaps.append(&mut part.gaps);
        }
        Ok(answer)
    }

    /// One damaged sector fails a whole read, so the sectors of such a run are read again one by one.
    async fn export_run(&self, run: Range<u64>) -> Result<ExportResponse, IoError> {
        let (mut parts, mut answer) = (vec![run], ExportResponse::default());
        while let Some(part) = parts.pop() {
            let (offset, count) = (part.start * SECTOR, part.clone().count());
            match self.read(part.start, count).await {
                Ok(data) => answer.extents.push(Extent { offset, data: Bytes::from_owner(data) }),
                Err(IoError::Damaged { cause, .. }) if count == 1 => {
                    answer.gaps.push(Gap { offset, length: SECTOR, cause: cause.to_string() })
                }
                Err(IoError::Damaged { .. }) => parts.extend(part.rev().map(|sector| sector..sector + 1)),
                Err(other) => return Err(other),
            }
        }
        Ok(answer)
    }

    async fn import(&self, request: ImportRequest, sectors: u64) -> Result<(), IoError> {
        let mut parts = Vec::new();
        for Extent { offset, data } in &request.extents {
            if !offset.is_multiple_of(SECTOR)
                || offset / SECTOR + data.len().div_ceil(SECTOR_SIZE) as u64 > sectors
            {
                return Err(IoError::OutOfRange);
            }
            parts.extend(
                (offset / SECTOR..).step_by(MAX_TRANSFER).zip(data.chunks(MAX_TRANSFER * SECTOR_SIZE)),
            );
        }
        overlapped(&parts, async |&(first, part)| self.write(first, Buf::copy_from(part), false).await)
            .await?;
        if request.flush { self.flush().await } else { Ok(()) }
    }
}

#[cfg(test)]
mod tests {
    use futures_lite::future::block_on;
    use futures_util::stream;

    use super::*;

    #[test]
    fn a_step_of_an_import_is_bounded_however_its_messages_are_filled() {
        let holding = |len| ImportRequest {
            extents: vec![Extent { offset: 0, data: vec![1; len].into() }],
            ..ImportRequest::default()
        };
        let gathered = |message: ImportRequest, more| {
            block_on(gather(message.clone(), stream::iter(vec![Ok(message); more])))
        };
        assert_eq!(gathered(holding(128 << 10), 7).unwrap().extents.len(), 8);
        assert_eq!(gathered(holding(1), 16).unwrap_err().code(), tonic::Code::InvalidArgument);
        for message in
            [holding(128 << 10), holding(0), ImportRequest { volume_id: "x".repeat(1 << 16), ..holding(1) }]
        {
            assert_eq!(gathered(message, 600).unwrap_err().code(), tonic::Code::InvalidArgument);
        }
    }
}
