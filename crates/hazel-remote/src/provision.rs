//! Making a new disk and its anchor, without ever overwriting something.

use std::fs::File;
use std::io::{self, Seek, SeekFrom};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use hazel_control::Volume;
use hazel_core::{Key, SECTOR_SIZE};
use hazel_service::{Failure, files};
use hazel_store::{Disk, Layout, VolumeSpec};
use nix::errno::Errno;
use nix::unistd::{Whence, lseek};

use crate::anchor_file::AnchorFile;
use crate::disk_file::{self, DiskFile};

const CHUNK: usize = 1 << 20;
/// How much of each end of a block device must be zeroes. Partition tables and the signatures of file
/// systems, RAID sets and volume managers all lie there.
const DEVICE_MARGIN: u64 = 16 << 20;
/// Formatting writes only the start of a disk.
const FORMATTED_BYTES: usize = 2 << 20;

/// A disk that is absent or holds nothing, and that nobody else is using.
pub struct NewDisk {
    path: PathBuf,
    /// With its length, if it exists.
    existing: Option<(File, u64)>,
}

/// A formatted disk. Unless it is [kept](Self::keep), dropping this makes it empty again.
#[must_use]
pub struct Provisioned {
    undo: Option<NewDisk>,
    capacity: Option<u64>,
}

impl NewDisk {
    /// Checks that formatting `path` would destroy nothing. It changes nothing.
    pub fn claim(path: &Path) -> Result<Self, Failure> {
        let cannot = |error: io::Error| Failure::new(error).context(format!("cannot use {path:?} as a disk"));
        let mut file = match disk_file::open(path) {
            Ok(file) => file,
            Err(error) if error.kind() == io::ErrorKind::NotFound && !path.is_symlink() => {
                return Ok(Self { path: path.into(), existing: None });
            }
            Err(error) => return Err(cannot(error)),
        };
        hazel_service::lock(&file, path)?;
        let len = file.seek(SeekFrom::End(0)).map_err(cannot)?;
        if let Some(offset) = first_data(&file, len).map_err(cannot)? {
            return Err(Failure::new(format!(
                "{path:?} already holds data (at byte {offset}), and Hazel never overwrites a disk; choose another, or erase it yourself"
            )));
        }
        Ok(Self { path: path.into(), existing: Some((file, len)) })
    }

    /// Formats it with one volume, and creates its anchor file. It must not run on a worker thread.
    pub fn provision(self, anchor: &Path, secret: Key, volume: &Volume) -> Result<Provisioned, Failure> {
        let context = format!("cannot format {:?}", self.path);
        let (path, existing) =
            (self.path.clone(), self.existing.as_ref().map(|(file, _)| file.try_clone()).transpose()?);
        if existing.is_none() {
            files::create(&path, &[], 0o600)?;
        }
        let mut provisioned = Provisioned { undo: Some(self), capacity: None };
        let disk = DiskFile::new(existing.map_or_else(|| disk_file::open(&path), Ok)?)?;
        let anchor = AnchorFile::create(anchor)?;

        let sectors = volume.size / SECTOR_SIZE as u64;
        let device_blocks = disk.is_device().then(|| disk.capacity()).transpose()?;
        provisioned.capacity = device_blocks.map(|blocks| blocks * SECTOR_SIZE as u64);
        let layout = Layout {
            device: volume.device,
            secret,
            journal_blocks: Layout::default_journal_blocks(device_blocks.unwrap_or(sectors)),
            volumes: vec![VolumeSpec { id: volume.id, sectors, protection: volume.protection }],
        };
        hazel_rt::block_on(hazel_store::create(&disk, &anchor, layout))?
            .map_err(|error| Failure::new(error).context(context))?;
        Ok(provisioned)
    }

    fn restore(&self) -> io::Result<()> {
        match &self.existing {
            None => std::fs::remove_file(&self.path),
            Some((file, len)) if file.metadata()?.is_file() => {
                file.set_len(0).and_then(|()| file.set_len(*len))
            }
            Some((file, len)) => {
                let len = FORMATTED_BYTES.min(usize::try_from(*len).unwrap_or(usize::MAX));
                file.write_all_at(&hazel_buf::Buf::zeroed(len), 0).and_then(|()| file.sync_data())
            }
        }
    }
}

impl Provisioned {
    /// The disk's size in bytes, unless it is a file, which grows on demand.
    pub fn capacity(&self) -> Option<u64> {
        self.capacity
    }

    /// Keeps the disk, now that the rest of its deployment exists.
    pub fn keep(mut self) {
        self.undo = None;
    }
}

impl Drop for Provisioned {
    fn drop(&mut self) {
        if let Some(disk) = &self.undo
            && let Err(error) = disk.restore()
        {
            tracing::warn!(%error, path = ?disk.path, "cannot undo the formatting of the disk");
        }
    }
}

/// The offset of a byte that is not zero: anywhere in a file, or near either end of a block device.
fn first_data(file: &File, len: u64) -> io::Result<Option<u64>> {
    let is_file = file.metadata()?.is_file();
    let (mut chunk, mut offset) = (vec![0; CHUNK], 0);
    while offset < len {
        if is_file {
            offset = match lseek(file, offset.cast_signed(), Whence::SeekData) {
                Ok(data) => data.cast_unsigned(),
                Err(Errno::ENXIO) => break,
                Err(_) => offset,
            };
        } else if offset >= DEVICE_MARGIN {
            offset = offset.max(len - DEVICE_MARGIN);
        }
        let read = file.read_at(&mut chunk, offset)?;
        if let Some(index) = chunk[..read].iter().position(|&byte| byte != 0) {
            return Ok(Some(offset + index as u64));
        }
        offset = if read == 0 { len } else { offset + read as u64 };
    }
    Ok(None)
}
