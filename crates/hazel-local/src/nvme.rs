//! The NVMe front door.
//!
//! Linux fails a command after six tries, whatever their status, but waits for a lost controller for as long as it
//! was told to. So a command that runs out of patience gets no answer: its controller is dropped, and hosts are told
//! "busy" until the volume serves again.

use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use futures_lite::future::or;
use hazel_buf::Buf;
use hazel_core::{Asker, Inspect, IoError, Query, SealedDevice, Usage};
use hazel_nvmf::Status;
use hazel_nvmf::target::{BlockQueue, BlockService, ControllerHandle};
use hazel_rt::now;
use hazel_rt::serve::Throttle;

use crate::asked::RETRY;
use crate::tenant::{Common, Tenant};
use crate::volumes::{Plain, Stack};

/// A command that fails sooner than this has only found that its host has left.
const SHORTEST_PATIENCE: Duration = Duration::from_secs(1);

pub(crate) struct NvmeService<D>(pub(crate) Stack<D>, pub(crate) Arc<Common>);

pub(crate) struct NvmeQueue<D> {
    tenant: Rc<Tenant<Plain<D>>>,
    controller: ControllerHandle,
}

impl<D: SealedDevice + Inspect + 'static> BlockService for NvmeService<D> {
    type Queue = NvmeQueue<D>;

    fn open_queue(&self, controller: &ControllerHandle) -> Result<Self::Queue, Status> {
        self.1.note_visit();
        Ok(NvmeQueue { tenant: self.0.get(), controller: controller.clone() })
    }

    fn is_busy(&self) -> bool {
        self.1.is_stalled.load(SeqCst)
    }

    fn throttle(&self) -> Arc<Throttle> {
        self.1.throttle.clone()
    }
}

impl<D> Asker for NvmeQueue<D> {
    fn has_left(&self) -> bool {
        self.controller.is_given_up()
    }
}

impl<D: SealedDevice + Inspect + 'static> NvmeQueue<D> {
    fn status(&self, error: IoError, asked: Instant) -> Status {
        match error {
            IoError::Damaged { .. } => Status::UNRECOVERED_READ_ERROR,
            IoError::NoSpace => Status::CAPACITY_EXCEEDED,
            IoError::WriteFailed => Status::WRITE_FAULT,
            IoError::VolumeFailed => Status::INTERNAL_ERROR,
            IoError::OutOfRange => Status::LBA_OUT_OF_RANGE,
            IoError::Unavailable => {
                if !self.has_left() || now() - asked >= SHORTEST_PATIENCE {
                    self.stall();
                }
                self.controller.end();
                Status::NOT_READY
            }
        }
    }

    /// Keeps hosts from connecting until the volume is available.
    fn stall(&self) {
        let tenant = self.tenant.clone();
        if !tenant.common.is_stalled.swap(true, SeqCst) {
            tracing::warn!(volume = ?tenant.common.name, "it is unavailable, so its hosts are told to connect again later");
            hazel_rt::spawn(async move {
                or(tenant.common.closed.requested(), until_available(&tenant.device)).await;
                tenant.common.is_stalled.store(false, SeqCst);
            })
            .detach();
        }
    }
}

/// Resolves once requests would get an answer, which for a volume that has failed is an error.
async fn until_available<D: SealedDevice + Inspect>(volume: &Plain<D>) {
    while volume.lacks_counters()
        || matches!(volume.device.ask::<Usage>(Query::Usage).await, Err(IoError::Unavailable))
    {
        hazel_rt::sleep(RETRY).await;
    }
}

impl<D: SealedDevice + Inspect + 'static> BlockQueue for NvmeQueue<D> {
    async fn read(&self, lba: u64, count: u32) -> Result<Buf, Status> {
        let asked = now();
        self.tenant.read_for(self, lba, count as usize).await.map_err(|error| self.status(error, asked))
    }

    async fn write(&self, lba: u64, data: Buf, fua: bool) -> Result<(), Status> {
        let asked = now();
        self.tenant.write_for(self, lba, data, fua).await.map_err(|error| self.status(error, asked))
    }

    async fn patch(&self, lba: u64, at: usize, bytes: &[u8], fua: bool) -> Result<(), Status> {
        let asked = now();
        // Boxed, or every write would run in a slot with room for a read too.
        Box::pin(self.tenant.patch_for(self, lba, at, bytes, fua))
            .await
            .map_err(|error| self.status(error, asked))
    }

    async fn flush(&self) -> Result<(), Status> {
        let asked = now();
        self.tenant.flush_for(self).await.map_err(|error| self.status(error, asked))
    }

    async fn deallocate(&self, lba: u64, count: u32) -> Result<(), Status> {
        let (asked, sectors) = (now(), lba..lba + u64::from(count));
        self.tenant.deallocate_for(self, sectors, false).await.map_err(|error| self.status(error, asked))
    }
}
