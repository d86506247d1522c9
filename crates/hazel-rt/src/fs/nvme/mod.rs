//! An NVMe namespace through its generic device, which is the only way to the metadata of its blocks.
#![allow(unsafe_code)]

mod identify;

use std::fs::File;
use std::io;
use std::ops::{Range, RangeInclusive};
use std::sync::Arc;

use hazel_buf::{Buf, SharedBuf};
pub use identify::{Format, Identity};

use super::retry::{Retry, Verdict};
use crate::ring::passthrough::{self, Command, Data};

/// The only size of block that a [`Namespace`] handles.
pub const BLOCK_SIZE: usize = 4096;

const FLUSH: u8 = 0x00;
const WRITE: u8 = 0x01;
const READ: u8 = 0x02;
const WRITE_ZEROES: u8 = 0x08;
const DATASET_MANAGEMENT: u8 = 0x09;
const FORCE_UNIT_ACCESS: u32 = 1 << 30;
const ZEROES_MAY_DEALLOCATE: u32 = 1 << 25;
const DEALLOCATE: u32 = 1 << 2;

const CAPACITY_EXCEEDED: usize = 0x81;
const DO_NOT_RETRY: usize = 1 << 14;
/// The statuses of a command that never reached the medium: aborted, with its queue deleted, interrupted, the
/// namespace not ready, and any path error, which is also what Linux answers with during a reset.
const CUT_OFF: [RangeInclusive<usize>; 4] = [0x7..=0x8, 0x21..=0x21, 0x82..=0x82, 0x300..=0x3FF];

/// For other statuses that allow it. The kernel repeats no command that is passed through.
const ATTEMPTS: usize = 3;

impl Identity {
    /// Asks a generic device, such as `/dev/ng0n1`. It blocks.
    pub fn of(device: &File) -> io::Result<Self> {
        let namespace = passthrough::identify(device, passthrough::namespace_id(device)?, 0)?;
        Self::parse(&namespace, &*passthrough::identify(device, 0, 1)?)
            .ok_or_else(|| io::Error::other("the namespace has no valid format"))
    }
}

/// What the kernel knows of a namespace, beyond what that says of itself.
#[derive(Clone, Copy, Debug)]
pub struct KernelLimits {
    /// The most bytes that it takes in a command.
    pub transfer: usize,
    /// Some SSDs offer Write Zeroes and get it wrong. The kernel has a list of them.
    pub uses_write_zeroes: bool,
}

/// A handle to an open namespace, usable from any runtime's thread. It must not be formatted meanwhile.
///
/// Callers pass the first `N` bytes of the metadata of each block, or no metadata at all. The rest is written as
/// zeroes. Dropping the future of a change does not stop it.
#[derive(Clone, Debug)]
pub struct Namespace {
    device: Arc<File>,
    id: u32,
    identity: Arc<Identity>,
    blocks_at_once: usize,
}

impl Namespace {
    /// Takes over a generic device.
    pub fn new(device: File, kernel: KernelLimits) -> io::Result<Self> {
        let mut identity = Identity::of(&device)?;
        identity.can_write_zeroes &= kernel.uses_write_zeroes;
        let blocks_at_once = identity.blocks_at_once(kernel.transfer);
        if !identity.is_usable() || blocks_at_once == 0 {
            return Err(io::Error::new(
                io::ErrorKind::Unsupported,
                "the namespace's format is not supported",
            ));
        }
        let id = passthrough::namespace_id(&device)?;
        Ok(Self { device: Arc::new(device), id, identity: Arc::new(identity), blocks_at_once })
    }

    /// Asks it how many blocks it has now. It blocks.
    pub fn measure(&self) -> io::Result<u64> {
        Identity::of(&self.device).map(|identity| identity.blocks)
    }

    /// What it said of itself.
    pub fn identity(&self) -> &Identity {
        &self.identity
    }

    /// Fills `buf[part]` and `metadata` from `block` on.
    ///
    /// # Panics
    /// If `part` is out of bounds or not whole blocks, or if the format has less metadata than is asked for.
    pub async fn read<const N: usize>(
        &self,
        block: u64,
        mut buf: Buf,
        part: Range<usize>,
        metadata: &mut [[u8; N]],
    ) -> (io::Result<()>, Buf) {
        let (stride, metadata_stride) = self.identity.strides();
        for run in self.runs(part.len()) {
            let command = self.addressed(READ, block + run.start as u64, run.len(), 0);
            let target = part.start + run.start * BLOCK_SIZE..part.start + run.end * BLOCK_SIZE;
            let wanted = metadata.iter_mut().skip(run.start);
            let result;
            if stride == BLOCK_SIZE {
                let (data, found);
                let separate = Buf::recycled(run.len() * metadata_stride);
                // SAFETY: both buffers hold `run.len()` blocks of this format.
                (result, data, found) =
                    unsafe { self.execute(command, Data::In(buf, target), separate) }.await;
                buf = filled(data);
                wanted
                    .zip(found.chunks(metadata_stride.max(1)))
                    .for_each(|(to, from)| to.copy_from_slice(&from[..N]));
            } else {
                let (data, len) = (Buf::recycled(run.len() * stride), run.len() * stride);
                // SAFETY: the buffer holds `run.len()` blocks with their metadata.
                let (status, data, _) =
                    unsafe { self.execute(command, Data::In(data, 0..len), Buf::default()) }.await;
                let found = filled(data);
                for (to, from) in buf[target].chunks_mut(BLOCK_SIZE).zip(found.chunks(stride)) {
                    to.copy_from_slice(&from[..BLOCK_SIZE]);
                }
                wanted
                    .zip(found.chunks(stride))
                    .for_each(|(to, from)| to.copy_from_slice(&from[BLOCK_SIZE..][..N]));
                result = status;
            }
            if result.is_err() {
                return (result, buf);
            }
        }
        (Ok(()), buf)
    }

    /// Writes whole blocks. If `durably`, they survive a power cut once this returns.
    ///
    /// # Panics
    /// As [`read`](Self::read) does.
    pub async fn write<const N: usize>(
        &self,
        block: u64,
        data: SharedBuf,
        metadata: &[[u8; N]],
        durably: bool,
    ) -> io::Result<()> {
        let (stride, metadata_stride) = self.identity.strides();
        for run in self.runs(data.len()) {
            let flags = if durably { FORCE_UNIT_ACCESS } else { 0 };
            let command = self.addressed(WRITE, block + run.start as u64, run.len(), flags);
            let mut data = data.slice(run.start * BLOCK_SIZE..run.end * BLOCK_SIZE);
            let (given, mut separate) =
                (metadata.iter().skip(run.start), Buf::zeroed(run.len() * metadata_stride));
            if stride == BLOCK_SIZE {
                separate
                    .chunks_mut(metadata_stride.max(1))
                    .zip(given)
                    .for_each(|(to, from)| to[..N].copy_from_slice(from));
            } else {
                let mut joined = Buf::recycled(run.len() * stride);
                for (to, from) in joined.chunks_mut(stride).zip(data.chunks(BLOCK_SIZE)) {
                    to[..BLOCK_SIZE].copy_from_slice(from);
                    to[BLOCK_SIZE..].fill(0);
                }
                joined
                    .chunks_mut(stride)
                    .zip(given)
                    .for_each(|(to, from)| to[BLOCK_SIZE..][..N].copy_from_slice(from));
                data = joined.freeze();
            }
            // SAFETY: both buffers hold `run.len()` blocks of this format, and the device only reads them.
            unsafe { self.execute(command, Data::Out(data), separate) }.await.0?;
        }
        Ok(())
    }

    /// Makes every completed write survive a power cut.
    pub async fn flush(&self) -> io::Result<()> {
        let command = Command { opcode: FLUSH, namespace: self.id, dwords: [0; 3] };
        // SAFETY: it transfers nothing.
        unsafe { self.execute(command, Data::Out(SharedBuf::default()), Buf::default()) }.await.0
    }

    /// Makes blocks and their metadata read as zeroes.
    pub async fn write_zeroes(&self, blocks: Range<u64>) -> io::Result<()> {
        for block in blocks.clone().step_by(self.blocks_at_once) {
            let count = (block..blocks.end).take(self.blocks_at_once).count();
            let command = self.addressed(WRITE_ZEROES, block, count, ZEROES_MAY_DEALLOCATE);
            // SAFETY: it transfers nothing.
            let zeroing = unsafe { self.execute(command, Data::Out(SharedBuf::default()), Buf::default()) };
            // A controller may have a lower limit for this command than for others.
            if !self.identity.can_write_zeroes || zeroing.await.0.is_err() {
                self.write::<0>(block, Buf::zeroed(count * BLOCK_SIZE).freeze(), &[], false).await?;
            }
        }
        Ok(())
    }

    /// Says that blocks are no longer needed, if the controller cares. They may read as anything afterwards.
    pub async fn deallocate(&self, blocks: Range<u64>) -> io::Result<()> {
        if !self.identity.can_deallocate || blocks.is_empty() {
            return Ok(());
        }
        let count = u32::try_from(blocks.end - blocks.start).map_err(io::Error::other)?;
        // Some controllers read a whole page, whatever the number of ranges.
        let mut ranges = Buf::zeroed(4096);
        ranges[4..8].copy_from_slice(&count.to_le_bytes());
        ranges[8..16].copy_from_slice(&blocks.start.to_le_bytes());
        let command = Command { opcode: DATASET_MANAGEMENT, namespace: self.id, dwords: [0, DEALLOCATE, 0] };
        // SAFETY: the device reads one range.
        unsafe { self.execute(command, Data::Out(ranges.freeze()), Buf::default()) }.await.0
    }

    /// Cuts the blocks of a transfer of `len` bytes into those of each command.
    fn runs(&self, len: usize) -> impl Iterator<Item = Range<usize>> {
        assert!(len.is_multiple_of(BLOCK_SIZE), "a transfer is whole blocks");
        let mut left = 0..len / BLOCK_SIZE;
        std::iter::from_fn(move || {
            let start = left.clone().next()?;
            left.start += self.identity.safe_count(left.len().min(self.blocks_at_once));
            Some(start..left.start)
        })
    }

    #[expect(
        clippy::cast_possible_truncation,
        reason = "the address takes two dwords, and the count is small"
    )]
    fn addressed(&self, opcode: u8, block: u64, count: usize, flags: u32) -> Command {
        Command {
            opcode,
            namespace: self.id,
            dwords: [block as u32, (block >> 32) as u32, flags | (count as u32 - 1)],
        }
    }

    /// # Safety
    /// As for [`passthrough::execute`].
    async unsafe fn execute(
        &self,
        command: Command,
        mut data: Data,
        mut metadata: Buf,
    ) -> (io::Result<()>, Data, Buf) {
        // A second flush might succeed only because the first has dropped what it could not write.
        let mut attempts = if command.opcode == FLUSH { 1 } else { ATTEMPTS };
        let mut retry = Retry::default();
        loop {
            let status;
            // SAFETY: the caller makes the same promise.
            (status, data, metadata) =
                unsafe { passthrough::execute(&self.device, command, data, metadata) }.await;
            let (error, verdict) = match status {
                Ok(status) => {
                    let Err(error) = check(status) else { return (Ok(()), data, metadata) };
                    let is_cut_off = CUT_OFF.iter().any(|codes| codes.contains(&(status & 0x7FF)));
                    attempts -= usize::from(!is_cut_off);
                    (
                        error,
                        if attempts > 0 && status & DO_NOT_RETRY == 0 {
                            Verdict::Interrupted
                        } else {
                            Verdict::Failed
                        },
                    )
                }
                // The buffers are valid. But where x32 is built in, a kernel thread that takes over a command can mistake
                // itself for a 32-bit process, and cut their addresses short.
                Err(error) if error.raw_os_error() == Some(libc::EFAULT) => (error, Verdict::Interrupted),
                Err(error) => {
                    let verdict = Verdict::of(&error);
                    (error, verdict)
                }
            };
            if let Err(error) = retry.after(&self.device, "command to the SSD", error, |_| verdict).await {
                return (Err(error), data, metadata);
            }
        }
    }
}

fn filled(data: Data) -> Buf {
    let Data::In(buf, _) = data else { unreachable!("a command gives back the buffer that it was given") };
    buf
}

fn check(status: usize) -> io::Result<()> {
    match status & 0x7FF {
        0 => Ok(()),
        CAPACITY_EXCEEDED => Err(io::ErrorKind::StorageFull.into()),
        code => Err(io::Error::other(format!("the SSD answered with NVMe status {code:#x}"))),
    }
}
