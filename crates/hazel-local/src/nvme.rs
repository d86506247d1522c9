//! The NVMe front end.
//!
//! Linux fails a command after six tries, whatever their status, but waits for a lost controller for as long as it
//! was told to. So a command that reaches its time limit gets no answer: its controller is dropped, and hosts are told
//! "busy" until the volume serves again.

use std::cell::Cell;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use futures_lite::future::{or, pending};
use hazel_buf::Buf;
use hazel_core::{Asker, IoError};
use hazel_nvmf::Status;
use hazel_nvmf::target::{BlockQueue, BlockService, ControllerHandle};
use hazel_rt::serve::Throttle;

use crate::asked::RETRY;
use crate::handle::{SharedState, VolumeHandle};
use crate::stack::{Part, Plain, Stack};

/// How long a volume may take to show that it is available, after a host has given up on it.
const BENEFIT_OF_DOUBT: Duration = Duration::from_millis(500);

pub(crate) struct NvmeService<D: Part>(pub(crate) Stack<D>, pub(crate) Arc<SharedState>);

pub(crate) struct NvmeQueue<D: Part> {
    handle: Rc<VolumeHandle<Plain<D>>>,
    controller: ControllerHandle,
    /// Its place after the NBD connections that were there before it, until its first change has fenced those.
    newcomer: Cell<Option<hazel_nbd::Newcomer>>,
}

impl<D: Part> BlockService for NvmeService<D> {
    type Queue = NvmeQueue<D>;

    fn open_queue(&self, controller: &ControllerHandle) -> Result<Self::Queue, Status> {
        self.1.note_visit();
        let newcomer = self.1.nbd_fence.get().map(hazel_nbd::Fence::arrive).into();
        Ok(NvmeQueue { handle: self.0.get(), controller: controller.clone(), newcomer })
    }

    fn is_busy(&self) -> bool {
        self.1.is_stalled.load(SeqCst)
    }

    fn listing(&self) -> Arc<hazel_nvmf::target::Listing> {
        self.1.usage.listing.clone()
    }

    fn throttle(&self) -> Arc<Throttle> {
        self.1.throttle.clone()
    }
}

impl<D: Part> Asker for NvmeQueue<D> {
    fn has_left(&self) -> bool {
        self.controller.is_given_up()
    }
}

impl<D: Part> NvmeQueue<D> {
    /// Its host may have come in place of an NBD connection that is half dead.
    fn note_change(&self) {
        self.handle.common.usage.note_change();
        if self.newcomer.take().is_some_and(|newcomer| newcomer.note_change() > 0) {
            tracing::warn!(volume = ?self.handle.common.name, "closed an NBD connection, since a newer NVMe one has written");
        }
    }

    /// Has a standby take the volume over first.
    async fn await_turn(&self) -> Result<(), Status> {
        let standby = &self.handle.common.standby;
        if !standby.is_waiting.load(SeqCst) || Box::pin(standby.demand(|| self.has_left())).await {
            return Ok(());
        }
        self.controller.end();
        Err(Status::NOT_READY)
    }

    fn status(&self, error: IoError) -> Status {
        match if self.handle.common.standby.is_outage(error) { IoError::Unavailable } else { error } {
            IoError::Damaged { .. } => Status::UNRECOVERED_READ_ERROR,
            IoError::NoSpace => Status::CAPACITY_EXCEEDED,
            IoError::WriteFailed => Status::WRITE_FAULT,
            IoError::VolumeFailed | IoError::Conflict => Status::INTERNAL_ERROR,
            IoError::OutOfRange => Status::LBA_OUT_OF_RANGE,
            IoError::Unavailable => {
                self.stall();
                self.controller.end();
                Status::NOT_READY
            }
        }
    }

    /// Keeps hosts from connecting until the volume is available.
    fn stall(&self) {
        let handle = self.handle.clone();
        if !self.has_left() {
            handle.common.is_stalled.store(true, SeqCst);
        }
        if handle.common.is_probed.swap(true, SeqCst) {
            return;
        }
        hazel_rt::spawn(async move {
            let common = &handle.common;
            let stall = async {
                hazel_rt::sleep(BENEFIT_OF_DOUBT).await;
                tracing::warn!(volume = ?common.name, "it is unavailable, so hosts are told to connect again later");
                common.is_stalled.store(true, SeqCst);
                pending().await
            };
            or(common.closed.requested(), or(until_available(&handle), stall)).await;
            // In this order, or a stall that began in between would have nobody to end it.
            common.is_probed.store(false, SeqCst);
            common.is_stalled.store(false, SeqCst);
        })
        .detach();
    }
}

async fn until_available<D: Part>(handle: &VolumeHandle<Plain<D>>) {
    while !handle.is_available().await {
        hazel_rt::sleep(RETRY).await;
    }
}

impl<D: Part> BlockQueue for NvmeQueue<D> {
    async fn read(&self, lba: u64, count: u32) -> Result<Buf, Status> {
        self.await_turn().await?;
        self.handle.read_for(self, lba, count as usize).await.map_err(|error| self.status(error))
    }

    async fn write(&self, lba: u64, data: Buf, fua: bool) -> Result<(), Status> {
        self.await_turn().await?;
        self.note_change();
        self.handle.write_for(self, lba, data, fua).await.map_err(|error| self.status(error))
    }

    async fn patch(&self, lba: u64, at: usize, bytes: &[u8], fua: bool) -> Result<(), Status> {
        self.await_turn().await?;
        self.note_change();
        // Boxed, or every write would run in a slot with room for a read too.
        Box::pin(self.handle.patch_for(self, lba, at, bytes, fua)).await.map_err(|error| self.status(error))
    }

    async fn flush(&self) -> Result<(), Status> {
        self.await_turn().await?;
        self.handle.flush_for(self).await.map_err(|error| self.status(error))
    }

    async fn deallocate(&self, lba: u64, count: u32) -> Result<(), Status> {
        self.await_turn().await?;
        self.note_change();
        let sectors = lba..lba + u64::from(count);
        self.handle.deallocate_for(self, sectors, false).await.map_err(|error| self.status(error))
    }
}
