//! Positioned I/O on files and block devices.

mod discard;
pub mod nvme;
mod retry;

use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use hazel_buf::{ALIGNMENT, Buf, SharedBuf};
pub use nix::fcntl::FallocateFlags;

use self::retry::{Retry, Verdict};
use crate::ring::ops;

/// How a [`File`] reaches the kernel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    /// Through the calling thread's io_uring.
    Ring,
    /// By blocking system calls. Suits tmpfs, which never waits for a device, but whose every operation
    /// io_uring may hand to a kernel thread.
    Inline,
}

/// A handle to an open file, usable from any runtime's thread.
///
/// A request that the kernel has no room for, or that is interrupted, is sent again. Every error is logged.
/// Dropping the future of a change does not stop it: the change may still reach the file, after later ones.
#[derive(Clone, Debug)]
pub struct File {
    file: Arc<std::fs::File>,
    mode: Mode,
}

impl File {
    /// Takes over an open file.
    pub fn from_std(file: std::fs::File, mode: Mode) -> Self {
        Self { file: Arc::new(file), mode }
    }

    /// The file itself, for calls that may block.
    pub fn as_std(&self) -> &std::fs::File {
        &self.file
    }

    /// Makes a call that io_uring lacks and that may block, on a thread that serves nobody else meanwhile. It runs
    /// to its end even if the future is dropped.
    pub async fn blocking<T: Send + 'static>(
        &self,
        call: impl FnOnce(&std::fs::File) -> T + Send + 'static,
    ) -> T {
        let file = self.file.clone();
        match self.mode {
            Mode::Ring => {
                let (result, outcome) = tokio::sync::oneshot::channel();
                blocking::unblock(move || drop(result.send(call(&file)))).detach();
                outcome.await.expect("the call has panicked")
            }
            Mode::Inline => call(&file),
        }
    }

    /// Tells a block device that it need not keep these bytes.
    pub async fn discard(&self, offset: u64, len: u64) -> io::Result<()> {
        self.blocking(move |device| discard::discard(device, offset, len)).await
    }

    /// Fills `buf[part]` from `offset` and returns the number of bytes, which is short only at the end of the
    /// file. The rest of `part` then holds unspecified bytes.
    ///
    /// # Panics
    /// If `part` is out of bounds, as slicing does.
    pub async fn read_at(&self, mut buf: Buf, part: Range<usize>, offset: u64) -> (io::Result<usize>, Buf) {
        let wanted = buf[part.clone()].len();
        if let Err(error) = signed(offset) {
            return (Err(error), buf);
        }
        let (mut filled, mut retry) = (0, Retry::default());
        while filled < wanted {
            let (rest, position) = (part.start + filled..part.end, offset + filled as u64);
            let result;
            (result, buf) = match self.mode {
                Mode::Ring => ops::read(&self.file, buf, rest, position, retry.issue()).await,
                Mode::Inline => (self.file.read_at(&mut buf[rest], position), buf),
            };
            match result {
                Ok(0) => break,
                Ok(count) => filled += count,
                // Direct I/O may refuse to go on from inside a block, where only the file's end can leave it.
                Err(error) if error.raw_os_error() == Some(libc::EINVAL) && filled % ALIGNMENT != 0 => break,
                Err(error) => {
                    if let Err(error) = retry.after(&self.file, "read", error, Verdict::of).await {
                        return (Err(error), buf);
                    }
                }
            }
        }
        (Ok(filled), buf)
    }

    /// Writes all of `parts` side by side from `offset`, as one request where the kernel takes it whole.
    pub async fn write_parts_at(&self, parts: &[SharedBuf], mut offset: u64) -> io::Result<()> {
        let position = signed(offset)?;
        let attempt = match (parts, self.mode) {
            ([] | [_], _) => Ok(0),
            (_, Mode::Ring) => ops::write_parts(&self.file, parts.to_vec(), offset).await,
            (_, Mode::Inline) => {
                let slices: Vec<_> = parts.iter().map(|part| io::IoSlice::new(part)).collect();
                nix::sys::uio::pwritev(&self.file, &slices, position).map_err(Into::into)
            }
        };
        let mut written = match attempt {
            Ok(written) => written,
            Err(error) => {
                Retry::default().after(&self.file, "write", error, Verdict::of).await.map(|()| 0)?
            }
        };
        for part in parts {
            let done = written.min(part.len());
            if done < part.len() {
                self.write_at(part.slice(done..part.len()), offset + done as u64).await?;
            }
            (written, offset) = (written - done, offset + part.len() as u64);
        }
        Ok(())
    }

    /// Writes all of `data` at `offset`.
    pub async fn write_at(&self, data: SharedBuf, offset: u64) -> io::Result<()> {
        signed(offset)?;
        let (mut written, mut retry) = (0, Retry::default());
        while written < data.len() {
            let (rest, position) = (data.slice(written..data.len()), offset + written as u64);
            let result = match self.mode {
                Mode::Ring => ops::write(&self.file, rest, position, retry.issue()).await,
                Mode::Inline => self.file.write_at(&rest, position),
            };
            match result {
                Ok(0) => return Err(io::ErrorKind::WriteZero.into()),
                Ok(count) => written += count,
                Err(error) => retry.after(&self.file, "write", error, Verdict::of).await?,
            }
        }
        Ok(())
    }

    /// Makes every completed write survive a power cut, as `fdatasync` does.
    pub async fn sync_data(&self) -> io::Result<()> {
        let mut retry = Retry::default();
        loop {
            let result = match self.mode {
                Mode::Ring => ops::sync_data(&self.file).await,
                Mode::Inline => self.file.sync_data(),
            };
            let Err(error) = result else { return Ok(()) };
            retry.after(&self.file, "flush", error, Verdict::of_flush).await?;
        }
    }

    /// Allocates, zeroes or frees a range, as `fallocate` does.
    pub async fn fallocate(&self, flags: FallocateFlags, offset: u64, len: u64) -> io::Result<()> {
        /// tmpfs takes time for each page, during which this thread serves nobody else.
        const INLINE_STEP: u64 = 512 << 10;
        let mut done = 0;
        while self.mode == Mode::Inline && len - done > INLINE_STEP {
            self.fallocate_at_once(flags, offset.saturating_add(done), INLINE_STEP).await?;
            done += INLINE_STEP;
            futures_lite::future::yield_now().await;
        }
        self.fallocate_at_once(flags, offset.saturating_add(done), len - done).await
    }

    async fn fallocate_at_once(&self, flags: FallocateFlags, offset: u64, len: u64) -> io::Result<()> {
        let mut retry = Retry::default();
        loop {
            let result = match self.mode {
                Mode::Ring => ops::fallocate(&self.file, flags.bits(), offset, len).await,
                Mode::Inline => nix::fcntl::fallocate(&self.file, flags, signed(offset)?, signed(len)?)
                    .map_err(Into::into),
            };
            match result {
                Err(error) if error.raw_os_error() != Some(libc::EOPNOTSUPP) => {
                    retry.after(&self.file, "fallocate", error, Verdict::of).await?
                }
                result => return result,
            }
        }
    }
}

/// The kernel's offsets are signed, and io_uring would take -1 to mean the file's cursor.
fn signed(offset: u64) -> io::Result<i64> {
    i64::try_from(offset)
        .map_err(|_| io::Error::new(io::ErrorKind::InvalidInput, "the file offset is too large"))
}
