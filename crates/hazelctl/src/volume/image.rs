//! Reads the image of an import: a file or a block device, past its holes, or a stream.

use std::fs::File;
use std::io::{self, IsTerminal, Read, Seek, SeekFrom};
use std::os::fd::AsFd;
use std::os::unix::fs::{FileExt, FileTypeExt};
use std::path::Path;
use std::time::SystemTime;

use hazel_core::SECTOR_SIZE;
use nix::errno::Errno;
use nix::fcntl::{PosixFadviseAdvice, posix_fadvise};
use nix::unistd::{Whence, lseek};

use super::STREAM;
use super::recognise::{HEAD_LEN, TAIL_LEN};

const STEP: u64 = 1 << 20;
const SECTOR: u64 = SECTOR_SIZE as u64;

pub(super) struct Image {
    file: File,
    /// Its first [`HEAD_LEN`] bytes, or all of it.
    pub(super) head: Vec<u8>,
    /// Its last [`TAIL_LEN`] bytes, unless it is a stream.
    pub(super) tail: Vec<u8>,
    /// A stream has none.
    pub(super) len: Option<u64>,
    /// Of a regular file that is not read as a stream.
    modified: Option<SystemTime>,
    /// All before this has been returned, or is a hole.
    pub(super) position: u64,
    has_ended: bool,
}

impl Image {
    pub(super) fn open(path: &Path) -> io::Result<Self> {
        let is_standard_input = path.as_os_str() == STREAM;
        let mut file = match is_standard_input {
            true => io::stdin().as_fd().try_clone_to_owned()?.into(),
            false => File::open(path)?,
        };
        let metadata = file.metadata()?;
        let kind = metadata.file_type();
        if file.is_terminal() {
            return Err(io::Error::other("it is a terminal; name a file, or use a pipe"));
        }
        let is_seekable = (kind.is_file() || kind.is_block_device()) && file.stream_position()? == 0;
        if !is_seekable && !is_standard_input && !kind.is_fifo() {
            return Err(io::Error::other("it is neither a file, a block device nor a pipe"));
        }
        let (mut head, mut tail, mut len) = (Vec::new(), Vec::new(), None);
        (&file).take(HEAD_LEN as u64).read_to_end(&mut head)?;
        if head.is_empty() {
            return Err(io::Error::other("it is empty"));
        }
        if is_seekable {
            let end = *len.insert(file.seek(SeekFrom::End(0))?);
            file.seek(SeekFrom::Start(end.saturating_sub(TAIL_LEN)))?;
            (&file).take(TAIL_LEN).read_to_end(&mut tail)?;
        }
        let modified = metadata.modified().ok().filter(|_| is_seekable && kind.is_file());
        Ok(Self { file, head, tail, len, modified, position: 0, has_ended: false })
    }

    /// The offset and the whole sectors of the next stretch that is no hole. At the end, `position` is the length.
    pub(super) fn next_data(&mut self) -> io::Result<Option<(u64, Vec<u8>)>> {
        let (offset, mut data) = match self.len {
            Some(len) => self.read_past_holes(len)?,
            None => (self.position, self.read_stream()?),
        };
        self.position = offset + data.len() as u64;
        data.resize(data.len().next_multiple_of(SECTOR_SIZE), 0);
        Ok((!data.is_empty()).then_some((offset, data)))
    }

    fn read_stream(&mut self) -> io::Result<Vec<u8>> {
        let mut data = Vec::new();
        // A named pipe can get another writer after its end.
        if !self.has_ended {
            let head =
                usize::try_from(self.position).ok().and_then(|at| self.head.get(at..)).unwrap_or_default();
            self.has_ended = (head.chain(&self.file).take(STEP).read_to_end(&mut data)? as u64) < STEP;
        }
        Ok(data)
    }

    fn read_past_holes(&mut self, len: u64) -> io::Result<(u64, Vec<u8>)> {
        let offset = match lseek(&self.file, self.position.cast_signed(), Whence::SeekData) {
            Ok(data) => (data.cast_unsigned() / SECTOR * SECTOR).max(self.position).min(len),
            Err(Errno::ENXIO) => len,
            Err(_) => self.position,
        };
        let mut data = vec![0; usize::try_from((len - offset).min(STEP)).map_err(io::Error::other)?];
        let read = self.file.read_exact_at(&mut data, offset);
        // What has been read is of no further use, and a large image would push all else out of the page cache.
        posix_fadvise(&self.file, 0, offset.max(1).cast_signed(), PosixFadviseAdvice::POSIX_FADV_DONTNEED)?;
        let modified = self.file.metadata()?.modified().ok();
        if self.file.seek(SeekFrom::End(0))? != len || self.modified.is_some_and(|it| Some(it) != modified) {
            return Err(io::Error::other("it has changed while it was read"));
        }
        read.map(|()| (offset, data))
    }
}
