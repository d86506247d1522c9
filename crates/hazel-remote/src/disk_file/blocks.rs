//! A disk that is a file or a block device, and so has no metadata.

use std::fs::OpenOptions;
use std::io::{self, Seek, SeekFrom};
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileTypeExt, OpenOptionsExt};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use hazel_buf::{Buf, SharedBuf};
use hazel_core::SECTOR_SIZE;
use hazel_rt::fs::{FallocateFlags, File, Mode};
use nix::errno::Errno;
use nix::fcntl::{FcntlArg, OFlag, PosixFadviseAdvice, fcntl, posix_fadvise};
use nix::sys::statfs::{TMPFS_MAGIC, fstatfs};

const BLOCK: u64 = SECTOR_SIZE as u64;
/// How long a killed predecessor's io_uring may keep a block device claimed.
const CLAIM_WAIT: Duration = Duration::from_secs(5);

/// On tmpfs nothing waits for a device, and io_uring would hand each request to a kernel thread.
pub(crate) fn mode_for(file: &std::fs::File) -> io::Result<Mode> {
    let in_memory = file.metadata()?.is_file() && fstatfs(file)?.filesystem_type() == TMPFS_MAGIC;
    Ok(if in_memory { Mode::Inline } else { Mode::Ring })
}

/// What a disk is opened for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Purpose {
    /// A block device is claimed, so a mounted one is refused.
    Use,
    /// Only to read it, whoever else uses it.
    Look,
}

/// Opens an existing file or block device.
pub(super) fn open(path: &Path, purpose: Purpose) -> io::Result<std::fs::File> {
    let kind = path.metadata()?.file_type();
    if !kind.is_file() && !kind.is_block_device() {
        return Err(io::Error::other("it is neither a file nor a block device, nor an NVMe namespace"));
    }
    if purpose == Purpose::Look {
        return std::fs::File::open(path);
    }
    let mut options = OpenOptions::new();
    options.read(true).write(true).custom_flags(if kind.is_file() { 0 } else { OFlag::O_EXCL.bits() });
    let deadline = Instant::now() + CLAIM_WAIT;
    loop {
        match options.open(path) {
            Err(error) if error.kind() == io::ErrorKind::ResourceBusy => {
                if Instant::now() > deadline {
                    return Err(io::Error::new(error.kind(), "it is mounted, or in use by another process"));
                }
                std::thread::sleep(Duration::from_millis(50));
            }
            result => return result,
        }
    }
}

/// A file or block device. Its methods are those of [`hazel_store::Disk`].
#[derive(Clone)]
pub(super) struct Blocks {
    file: File,
    /// The same file, without direct I/O.
    pub(super) cached: File,
    is_device: bool,
    /// The most bytes that it has had. Hazel never shortens a disk.
    longest: Arc<AtomicU64>,
}

fn shrunk() -> io::Error {
    io::Error::new(io::ErrorKind::UnexpectedEof, "it has shrunk, or reads short")
}

/// The length of a file or device, unless that is less than it has been.
fn measure(mut file: &std::fs::File, longest: &AtomicU64) -> io::Result<u64> {
    let known = longest.load(Ordering::SeqCst);
    let len = file.seek(SeekFrom::End(0))?;
    longest.fetch_max(len, Ordering::SeqCst);
    if len < known { Err(shrunk()) } else { Ok(len) }
}

impl Blocks {
    /// Switches to direct I/O where the file system has it.
    pub(super) fn new(file: std::fs::File) -> io::Result<Self> {
        // Access times cost each read a look at the clock. Only the file's owner may turn them off.
        let flags =
            fcntl(&file, FcntlArg::F_SETFL(OFlag::O_NOATIME)).map_or(OFlag::empty(), |_| OFlag::O_NOATIME);
        let mode = mode_for(&file)?;
        let is_writable = OFlag::from_bits_truncate(fcntl(&file, FcntlArg::F_GETFL)?).contains(OFlag::O_RDWR);
        let path = format!("/proc/self/fd/{}", file.as_raw_fd());
        let cached = OpenOptions::new().read(true).write(is_writable).open(path)?;
        posix_fadvise(&cached, 0, 0, PosixFadviseAdvice::POSIX_FADV_RANDOM)?;
        if mode == Mode::Ring {
            match fcntl(&file, FcntlArg::F_SETFL(flags | OFlag::O_DIRECT)) {
                Ok(_) => {}
                Err(Errno::EINVAL) => {
                    tracing::info!("the disk has no direct I/O, so it goes through the page cache")
                }
                Err(error) => return Err(error.into()),
            }
        }
        let (is_device, longest) = (file.metadata()?.file_type().is_block_device(), Arc::default());
        if measure(&file, &longest)? == 0 && is_device {
            return Err(io::Error::other("the device has no size, as when it is offline or has no medium"));
        }
        Ok(Self {
            is_device,
            longest,
            file: File::from_std(file, mode),
            cached: File::from_std(cached, mode),
        })
    }

    pub(super) fn is_device(&self) -> bool {
        self.is_device
    }

    /// Makes later reads show what the device holds. After a failed write-back, the page cache shows more.
    pub(super) async fn forget_cache(&self) -> io::Result<()> {
        self.file.sync_data().await?;
        Ok(posix_fadvise(self.file.as_std(), 0, 0, PosixFadviseAdvice::POSIX_FADV_DONTNEED)?)
    }

    /// Returns whether the file system can do it.
    async fn fallocate(&self, flags: FallocateFlags, blocks: &Range<u64>) -> io::Result<bool> {
        let flags = flags | FallocateFlags::FALLOC_FL_KEEP_SIZE;
        match self.file.fallocate(flags, blocks.start * BLOCK, (blocks.end - blocks.start) * BLOCK).await {
            Err(error) if error.raw_os_error() == Some(Errno::EOPNOTSUPP as i32) => Ok(false),
            result => result.map(|()| true),
        }
    }

    /// It may wait for a file's file system, but never for a device.
    pub(super) fn blocks(&self) -> io::Result<u64> {
        Ok(measure(self.file.as_std(), &self.longest)? / BLOCK)
    }

    /// A device that has shrunk fails a write as if it were full.
    fn explain(&self, error: io::Error) -> io::Error {
        self.capacity().err().unwrap_or(error)
    }

    pub(super) fn capacity(&self) -> io::Result<u64> {
        if self.is_device { self.blocks() } else { Ok(i64::MAX.unsigned_abs() / BLOCK) }
    }

    pub(super) async fn read(&self, block: u64, buf: Buf, part: Range<usize>) -> (io::Result<()>, Buf) {
        let (offset, known) = (block * BLOCK, self.longest.load(Ordering::SeqCst));
        let (result, mut buf) = self.file.read_at(buf, part.clone(), offset).await;
        let result = match result {
            Ok(len) if len < part.len() && offset + (len as u64) < known => Err(shrunk()),
            result => result.map(|len| buf[part][len..].fill(0)),
        };
        (result, buf)
    }

    pub(super) async fn write(&self, block: u64, parts: &[SharedBuf]) -> io::Result<()> {
        self.file.write_parts_at(parts, block * BLOCK).await.map_err(|error| self.explain(error))
    }

    pub(super) async fn write_cached(&self, block: u64, data: SharedBuf) -> io::Result<()> {
        let file = if super::memory::is_plentiful() { &self.cached } else { &self.file };
        file.write_at(data, block * BLOCK).await.map_err(|error| self.explain(error))
    }

    pub(super) fn flush(&self) -> impl Future<Output = io::Result<()>> {
        self.file.sync_data()
    }

    pub(super) async fn grow(&self, blocks: u64) -> io::Result<()> {
        let longest = self.longest.clone();
        let grow = move |file: &std::fs::File| {
            if measure(file, &longest)? < blocks * BLOCK {
                file.set_len(blocks * BLOCK)?;
                longest.fetch_max(blocks * BLOCK, Ordering::SeqCst);
            }
            Ok(())
        };
        self.file.blocking(grow).await
    }

    /// A file system that cannot reserve space may fail a checkpoint when full, which stops the store until
    /// there is room again.
    pub(super) async fn reserve(&self, blocks: Range<u64>) -> io::Result<()> {
        if self.is_device { Ok(()) } else { self.fallocate(FallocateFlags::empty(), &blocks).await.map(drop) }
    }

    pub(super) async fn zero(&self, blocks: Range<u64>) -> io::Result<()> {
        if self.fallocate(FallocateFlags::FALLOC_FL_ZERO_RANGE, &blocks).await? {
            return Ok(());
        }
        let zeroes = Buf::zeroed(32 * SECTOR_SIZE).freeze();
        for block in blocks.clone().step_by(32) {
            self.write(block, &[zeroes.slice(0..(block..blocks.end).take(32).count() * SECTOR_SIZE)]).await?;
        }
        Ok(())
    }

    pub(super) async fn discard(&self, blocks: Range<u64>) {
        let released = match self.is_device {
            true => self.file.discard(blocks.start * BLOCK, (blocks.end - blocks.start) * BLOCK).await,
            false => self.fallocate(FallocateFlags::FALLOC_FL_PUNCH_HOLE, &blocks).await.map(drop),
        };
        if let Err(error) = released {
            tracing::debug!(%error, "cannot release the space of deallocated sectors");
        }
    }
}
