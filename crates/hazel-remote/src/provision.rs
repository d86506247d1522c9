//! Making a new disk and its anchor, without ever overwriting something.

use std::io::{self, Seek, SeekFrom};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use hazel_buf::Buf;
use hazel_control::Identity;
use hazel_core::{DeviceId, Key, Layout, SECTOR_SIZE};
use hazel_rt::fs::nvme::Namespace;
use hazel_service::{Failure, files};
use hazel_store::{Blueprint, Disk, Metadata};
use nix::errno::Errno;
use nix::unistd::{Whence, lseek};

use crate::anchor_file::AnchorFile;
use crate::disk_file::{DiskFile, Opened};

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
    existing: Option<(Opened, u64)>,
    emulate_metadata: bool,
}

/// A formatted disk. Unless it is [kept](Self::keep), dropping this makes it empty again.
#[must_use]
pub struct Provisioned {
    undo: Option<NewDisk>,
    capacity: Option<u64>,
    layout: Option<String>,
}

impl NewDisk {
    /// Checks that formatting `path` would destroy nothing. It changes nothing.
    pub fn claim(path: &Path, emulate_metadata: bool) -> Result<Self, Failure> {
        let cannot = |error: io::Error| Failure::new(error).context(format!("cannot use {path:?} as a disk"));
        if emulate_metadata && path.metadata().is_ok_and(|found| !found.is_file()) {
            return Err(Failure::usage(format!("only a file can emulate metadata, and {path:?} is not one")));
        }
        if let Ok(Some(device)) = wait(DiskFile::device_at(path)) {
            return Err(Failure::new(format!(
                "{path:?} already holds data: it is Hazel's device {device}, and may have the only copy of its volumes; if this \
                 machine misses that disk, run `hazelctl disk online NAME --path PATH`, and otherwise choose another"
            )));
        }
        let opened = match Opened::at(path) {
            Ok(opened) => opened,
            Err(error) if error.kind() == io::ErrorKind::NotFound && !path.is_symlink() => {
                return Ok(Self { path: path.into(), existing: None, emulate_metadata });
            }
            Err(error) => return Err(cannot(error)),
        };
        hazel_service::lock(&opened.file, path)?;
        let len = match opened.namespace() {
            Some(namespace) => namespace.identity().blocks.saturating_mul(SECTOR_SIZE as u64),
            None => (&opened.file).seek(SeekFrom::End(0)).map_err(cannot)?,
        };
        if let Some(offset) = first_data(&opened, len).map_err(cannot)? {
            return Err(Failure::new(format!(
                "{path:?} already holds data (at byte {offset}), and Hazel never overwrites a disk; choose another, or erase it yourself"
            )));
        }
        Ok(Self { path: path.into(), existing: Some((opened, len)), emulate_metadata })
    }

    /// Formats it, and creates its anchor file. A file's journal is sized for holding `expected_bytes`. It must not
    /// run on a worker thread.
    pub fn provision(
        self,
        anchor: &Path,
        identity: &Identity,
        device: DeviceId,
        secret: Key,
        expected_bytes: u64,
    ) -> Result<Provisioned, Failure> {
        let context = format!("cannot format {:?}", self.path);
        if self.existing.is_none() {
            files::create(&self.path, &[], 0o600)?;
        }
        let mut provisioned = Provisioned { undo: None, capacity: None, layout: None };
        let new = provisioned.undo.insert(self);
        let opened = match &mut new.existing {
            Some((opened, _)) => opened,
            None => &mut Opened::at(&new.path)?,
        };
        if new.emulate_metadata {
            opened.emulate_metadata()?;
        }
        let disk = opened.disk()?;
        let layout = if disk.has_metadata() { Layout::Inline } else { Layout::Plain };
        provisioned.layout = (disk.is_device() || disk.has_metadata())
            .then(|| format!("{layout}, since {}", opened.description));
        let anchor = AnchorFile::create(anchor, identity)?;

        let sectors = expected_bytes / SECTOR_SIZE as u64;
        let device_blocks = disk.is_device().then(|| disk.capacity()).transpose()?;
        provisioned.capacity = device_blocks.map(|blocks| blocks * SECTOR_SIZE as u64);
        let blueprint = Blueprint::new(device, secret, layout, device_blocks.unwrap_or(sectors));
        hazel_rt::block_on(hazel_store::create(&disk, &anchor, blueprint))?
            .map_err(|error| Failure::new(error).context(context))?;
        Ok(provisioned)
    }

    fn restore(&self) -> io::Result<()> {
        match &self.existing {
            None => std::fs::remove_file(&self.path),
            Some((Opened { file, .. }, len)) if file.metadata()?.is_file() => {
                file.set_len(0).and_then(|()| file.set_len(*len))
            }
            Some((opened, len)) => {
                let zeroes = Buf::zeroed(FORMATTED_BYTES.min(usize::try_from(*len).unwrap_or(usize::MAX)));
                match opened.namespace() {
                    Some(namespace) => wait(namespace.write(0, zeroes.freeze(), &[] as &[Metadata], true)),
                    None => opened.file.write_all_at(&zeroes, 0).and_then(|()| opened.file.sync_data()),
                }
            }
        }
    }
}

fn wait<T>(work: impl Future<Output = io::Result<T>>) -> io::Result<T> {
    hazel_rt::block_on(work).map_err(io::Error::other)?
}

impl Provisioned {
    /// The disk's size in bytes, unless it is a file, which grows on demand.
    pub fn capacity(&self) -> Option<u64> {
        self.capacity
    }

    /// Which layout it got and why, in one or more lines. An ordinary file has no choice, so there is nothing to say.
    pub fn layout(&self) -> Option<&str> {
        self.layout.as_deref()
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

/// The offset of a byte that is not zero: anywhere in a file, or near either end of a device.
fn first_data(opened: &Opened, len: u64) -> io::Result<Option<u64>> {
    let file = &opened.file;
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
        let read = match opened.namespace() {
            Some(namespace) => wait(read_namespace(namespace, &mut chunk, offset..len))?,
            None => file.read_at(&mut chunk, offset)?,
        };
        if let Some(index) = chunk[..read].iter().position(|&byte| byte != 0) {
            return Ok(Some(offset + index as u64));
        }
        offset = if read == 0 { len } else { offset + read as u64 };
    }
    Ok(None)
}

/// Reads the start of `bytes`, and returns how much that was.
async fn read_namespace(namespace: &Namespace, chunk: &mut [u8], bytes: Range<u64>) -> io::Result<usize> {
    let (block, len) = (bytes.start / SECTOR_SIZE as u64, bytes.take(chunk.len()).size_hint().0);
    let (result, found) = namespace.read(block, Buf::recycled(len), 0..len, &mut [] as &mut [Metadata]).await;
    chunk[..len].copy_from_slice(&found);
    result.map(|()| len)
}
