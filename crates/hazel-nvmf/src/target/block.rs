//! The block level: an application that sees checked ranges of blocks.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use hazel_buf::Buf;
use hazel_rt::serve::Throttle;
use zerocopy::FromBytes;

use super::controller::ControllerHandle;
use super::handler::{Handler, Reply, Service, Session};
use super::{BLOCK_SIZE, MAX_DEALLOCATE_BLOCKS, NAMESPACE_ID};
use crate::spec::ALL_NAMESPACES;
use crate::spec::command::{DEALLOCATE, DatasetRange};
use crate::{Command, Payload, Status, opcode};

/// What a controller gives as its model, unless a [`Listing`] says otherwise.
pub(super) const MODEL: &str = env!("CARGO_PKG_NAME");

/// How hosts see a namespace that is served at the block level.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Presentation {
    /// Hosts are told that it is write-protected, and only reads and flushes reach the application.
    pub read_only: bool,
    /// Hosts address it in 512-byte blocks, and are told that 4096 is the physical size. The application still
    /// sees 4096-byte blocks, and must implement [`BlockQueue::patch`].
    pub small_blocks: bool,
}

impl Presentation {
    /// How many of a host's blocks make one of the application's.
    pub(super) fn lbas_per_block(self) -> u16 {
        if self.small_blocks { SECTORS_PER_BLOCK } else { 1 }
    }

    /// The data bytes in a host's block.
    pub(super) fn lba_size(self) -> usize {
        if self.small_blocks { SECTOR_SIZE } else { BLOCK_SIZE }
    }

    pub(super) fn max_deallocate_lbas(self) -> u32 {
        MAX_DEALLOCATE_BLOCKS * u32::from(self.lbas_per_block())
    }
}

/// What serves one subsystem at the block level.
pub trait BlockService: Send + Sync + 'static {
    /// What executes the commands of one I/O queue.
    type Queue: BlockQueue;

    /// Called for each I/O Connect, on the queue's worker. An error refuses it.
    fn open_queue(&self, controller: &ControllerHandle) -> Result<Self::Queue, Status>;

    /// Called for each admin Connect. While it is true, hosts are told to try again.
    fn is_busy(&self) -> bool {
        false
    }

    /// What every I/O command waits for before it gets any memory. It is asked for once.
    fn throttle(&self) -> Arc<Throttle> {
        Arc::default()
    }

    /// What Identify says of the namespace. It is asked for once.
    fn listing(&self) -> Arc<Listing> {
        Arc::default()
    }
}

/// What `nvme list` shows of a namespace.
pub struct Listing {
    /// The model of its controllers, of which the first 40 bytes count.
    pub model: String,
    /// How many of its 4096-byte blocks are in use. More than it has stands for all of them.
    pub used_blocks: AtomicU64,
}

impl Default for Listing {
    fn default() -> Self {
        Self { model: MODEL.into(), used_blocks: u64::MAX.into() }
    }
}

/// The blocks of a namespace, as one I/O queue reaches them.
///
/// Every range lies inside the namespace and is not empty. Many calls run at a time, and none of their futures
/// is dropped before it finishes.
pub trait BlockQueue: 'static {
    /// Returns exactly `count` blocks.
    async fn read(&self, lba: u64, count: u32) -> Result<Buf, Status>;

    /// Writes whole blocks. With `fua` they must be durable on return.
    async fn write(&self, lba: u64, data: Buf, fua: bool) -> Result<(), Status>;

    /// Writes `bytes` into one block from its byte `at` on, and leaves the rest as it is. No other change to the
    /// block, from anywhere, may be undone by that. With `fua` it must be durable on return.
    ///
    /// Only a namespace with [small blocks](Presentation::small_blocks) calls this. Its hosts are told that a
    /// change within one block is atomic, even across a crash.
    async fn patch(&self, _lba: u64, _at: usize, _bytes: &[u8], _fua: bool) -> Result<(), Status> {
        Err(Status::INTERNAL_ERROR)
    }

    /// Makes every change durable that has completed, on any queue.
    async fn flush(&self) -> Result<(), Status>;

    /// Makes at most 2 GiB of blocks read as zeroes. This serves Write Zeroes too, followed by a flush if that
    /// command has FUA set.
    async fn deallocate(&self, lba: u64, count: u32) -> Result<(), Status>;
}

pub(super) struct BlockAdapter<S>(pub(super) Arc<S>, pub(super) Presentation);

pub(super) struct BlockSession<S> {
    service: Arc<S>,
    presentation: Presentation,
    controller: ControllerHandle,
}

pub(super) struct BlockHandler<Q> {
    queue: Q,
    presentation: Presentation,
    controller: ControllerHandle,
}

impl<S: BlockService> Service for BlockAdapter<S> {
    type Session = BlockSession<S>;

    fn open_session(&self, controller: ControllerHandle) -> Result<Self::Session, Status> {
        if self.0.is_busy() {
            return Err(Status::CONTROLLER_BUSY);
        }
        Ok(BlockSession { service: self.0.clone(), presentation: self.1, controller })
    }
}

impl<S: BlockService> Session for BlockSession<S> {
    type Handler = BlockHandler<S::Queue>;

    fn open_queue(self: &Arc<Self>, _queue_id: u16) -> Result<Self::Handler, Status> {
        Ok(BlockHandler {
            queue: self.service.open_queue(&self.controller)?,
            presentation: self.presentation,
            controller: self.controller.clone(),
        })
    }
}

impl<Q: BlockQueue> Handler for BlockHandler<Q> {
    async fn execute(&self, command: &Command, payload: Payload) -> Reply {
        if let Err(status) = self.check(command) {
            return status.into();
        }
        let (lba, count) = (command.lba(), command.block_count());
        match command.opcode() {
            opcode::READ => self.queue.read(lba, count).await.map_or_else(Reply::from, Reply::data),
            opcode::WRITE => self.queue.write(lba, payload.data, command.fua()).await.into(),
            opcode::FLUSH => self.queue.flush().await.into(),
            opcode::WRITE_ZEROES => self.write_zeroes(command).await.into(),
            opcode::DATASET_MANAGEMENT => self.manage_dataset(command, &payload.data).await.into(),
            _ => Status::INVALID_OPCODE.into(),
        }
    }
}

impl<Q: BlockQueue> BlockHandler<Q> {
    fn check(&self, command: &Command) -> Result<(), Status> {
        match (command.opcode(), command.namespace()) {
            (_, NAMESPACE_ID) if self.presentation.read_only && changes_blocks(command) => {
                Err(Status::WRITE_PROTECTED)
            }
            (opcode::READ | opcode::WRITE | opcode::WRITE_ZEROES, NAMESPACE_ID) => {
                self.check_range(command.lba(), command.block_count())
            }
            (_, NAMESPACE_ID) | (opcode::FLUSH, ALL_NAMESPACES) => Ok(()),
            _ => Err(Status::INVALID_NAMESPACE),
        }
    }

    fn check_range(&self, lba: u64, count: u32) -> Result<(), Status> {
        match lba.checked_add(count.into()) {
            Some(end) if end <= self.controller.namespace_lbas() => Ok(()),
            _ => Err(Status::LBA_OUT_OF_RANGE),
        }
    }

    async fn write_zeroes(&self, command: &Command) -> Result<(), Status> {
        self.queue.deallocate(command.lba(), command.block_count()).await?;
        if command.fua() { self.queue.flush().await } else { Ok(()) }
    }

    async fn manage_dataset(&self, command: &Command, data: &[u8]) -> Result<(), Status> {
        // Linux sends room for 256 ranges, however few it uses.
        let count = usize::from(command.dword_bytes(10)[0]) + 1;
        let (ranges, _) = <[DatasetRange]>::ref_from_prefix_with_elems(data, count)
            .map_err(|_| Status::INVALID_DATA_LENGTH)?;
        ranges.iter().try_for_each(|range| self.check_range(range.lba.get(), range.count.get()))?;
        if command.dword(11) & DEALLOCATE == 0 {
            return Ok(());
        }
        for range in ranges {
            // Older hosts do not read the page that gives the limit. The cuts fall between whole blocks.
            let (mut lba, mut left) = (range.lba.get(), range.count.get());
            while left > 0 {
                let skipped = if self.presentation.small_blocks { sectors_into_block(lba) } else { 0 };
                let count = left.min(self.presentation.max_deallocate_lbas() - skipped);
                self.queue.deallocate(lba, count).await?;
                (lba, left) = (lba + u64::from(count), left - count);
            }
        }
        Ok(())
    }
}

fn changes_blocks(command: &Command) -> bool {
    match command.opcode() {
        opcode::WRITE | opcode::WRITE_ZEROES => true,
        opcode::DATASET_MANAGEMENT => command.dword(11) & DEALLOCATE != 0,
        _ => false,
    }
}

pub(super) const SECTOR_SIZE: usize = 512;

pub(super) const SECTORS_PER_BLOCK: u16 = 8;

pub(super) fn sectors_into_block(sector: u64) -> u32 {
    u32::try_from(sector % u64::from(PER_BLOCK)).expect("a block has fewer")
}

pub(super) const PER_BLOCK: u32 = SECTORS_PER_BLOCK as u32;
