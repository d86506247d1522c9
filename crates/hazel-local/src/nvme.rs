//! The NVMe front door.

use std::rc::Rc;
use std::sync::Arc;

use hazel_buf::Buf;
use hazel_core::{BlockDevice, IoError};
use hazel_nvmf::target::{BlockQueue, BlockService, ControllerHandle};
use hazel_nvmf::{RetryDelay, Status};

use crate::per_thread::PerThread;
use crate::tenant::Tenant;

pub(crate) struct NvmeService<D>(pub(crate) Arc<PerThread<Tenant<D>>>);

pub(crate) struct NvmeQueue<D>(Rc<Tenant<D>>);

impl<D: BlockDevice + 'static> BlockService for NvmeService<D> {
    type Queue = NvmeQueue<D>;

    fn open_queue(&self, _: &ControllerHandle) -> Result<Self::Queue, Status> {
        let tenant = self.0.get();
        tenant.common.note_visit();
        Ok(NvmeQueue(tenant))
    }
}

fn status(error: IoError) -> Status {
    match error {
        IoError::Damaged { .. } => Status::UNRECOVERED_READ_ERROR,
        IoError::NoSpace => Status::CAPACITY_EXCEEDED,
        IoError::WriteFailed => Status::WRITE_FAULT,
        IoError::Unavailable => Status::NOT_READY.retry_after(RetryDelay::Short),
        IoError::VolumeFailed => Status::INTERNAL_ERROR,
        IoError::OutOfRange => Status::LBA_OUT_OF_RANGE,
    }
}

impl<D: BlockDevice + 'static> BlockQueue for NvmeQueue<D> {
    async fn read(&self, lba: u64, count: u32) -> Result<Buf, Status> {
        self.0.read(lba, count as usize).await.map_err(status)
    }

    async fn write(&self, lba: u64, data: Buf, fua: bool) -> Result<(), Status> {
        self.0.write(lba, data, fua).await.map_err(status)
    }

    async fn patch(&self, lba: u64, at: usize, bytes: &[u8], fua: bool) -> Result<(), Status> {
        // Boxed, or every write would run in a slot with room for a read too.
        Box::pin(self.0.patch(lba, at, bytes, fua)).await.map_err(status)
    }

    async fn flush(&self) -> Result<(), Status> {
        self.0.flush().await.map_err(status)
    }

    async fn deallocate(&self, lba: u64, count: u32) -> Result<(), Status> {
        self.0.deallocate(lba..lba + u64::from(count), false).await.map_err(status)
    }
}
