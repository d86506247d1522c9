//! Making, mounting and growing file systems, with their own tools.

use std::ffi::OsStr;
use std::fs;
use std::io;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::process::{Command, Output, Stdio};

use hazel_catalog::Refusal;
use hazel_service::{Failure, files};
use nix::errno::Errno;
use nix::mount::{MntFlags, umount2};
use nix::sys::statfs::{XFS_SUPER_MAGIC, statfs};
use nix::sys::statvfs::{FsFlags, statvfs};
use uuid::Uuid;

use super::fabrics::Device;
use crate::access::FileSystem;

/// What `blkid` exits with when it recognises nothing, and also when it cannot read.
const NOTHING_FOUND: i32 = 2;

fn start(words: &[&str], paths: &[&Path]) -> Result<Output, Failure> {
    let arguments = words[1..].iter().map(OsStr::new).chain(paths.iter().map(|path| path.as_os_str()));
    let output = Command::new(words[0]).args(arguments).stdin(Stdio::null()).output();
    output.map_err(|error| Failure::new(error).context(format!("cannot run {}", words[0])))
}

fn check(program: &str, output: &Output) -> Result<(), Failure> {
    match output.status.success() {
        true => Ok(()),
        false => Err(Failure::new(format!(
            "{program} has failed: {}",
            String::from_utf8_lossy(&output.stderr).trim()
        ))),
    }
}

fn run(words: &[&str], paths: &[&Path]) -> Result<(), Failure> {
    check(words[0], &start(words, paths)?)
}

/// What a device starts with.
struct Signature {
    kind: String,
    uuid: Option<Uuid>,
}

fn signature(device: &Device) -> Result<Option<Signature>, Failure> {
    let output = start(&["blkid", "--probe", "--output=export"], &[&device.path])?;
    if output.status.code() == Some(NOTHING_FOUND) {
        return Ok(None);
    }
    check("blkid", &output)?;
    let report = String::from_utf8_lossy(&output.stdout);
    let field = |name| report.lines().find_map(|line| line.strip_prefix(name));
    let kind = field("TYPE=").unwrap_or("a partition table").into();
    Ok(Some(Signature { kind, uuid: field("UUID=").and_then(|it| it.parse().ok()) }))
}

/// A file that exists from before a volume is formatted until before it is first used. Without it, a format that was cut short
/// would look like somebody's data.
pub(super) struct FormatNote {
    pub(super) path: PathBuf,
    /// The new file system's. It differs each time that the volume is published, so no other node has had it since the note.
    pub(super) uuid: Uuid,
}

impl FormatNote {
    fn exists(&self) -> bool {
        fs::read(&self.path).is_ok_and(|noted| noted == self.uuid.as_bytes())
    }

    pub(super) fn remove(&self) -> io::Result<()> {
        match fs::remove_file(&self.path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            removed => removed.and_then(|()| files::sync_parent(&self.path)),
        }
    }
}

/// Returns the device's file system, which it makes only if the volume holds nothing.
pub(super) fn ensure(
    device: &Device,
    wanted: Option<FileSystem>,
    note: &FormatNote,
) -> Result<FileSystem, Failure> {
    let found = signature(device)?;
    let is_unfinished = note.exists() && found.as_ref().is_none_or(|it| it.uuid == Some(note.uuid));
    match found {
        _ if is_unfinished => {}
        Some(Signature { kind, .. }) => {
            note.remove()?;
            let usable =
                FileSystem::named(&kind).filter(|found| wanted.is_none_or(|wanted| wanted == *found));
            let wanted = wanted.map_or("ext4 or xfs", FileSystem::name);
            return Ok(usable.ok_or_else(|| Refusal::in_use(format!("it holds {kind}, and not {wanted}")))?);
        }
        None if device.is_blank()? => files::put(&note.path, note.uuid.as_bytes(), 0o600)?,
        None => {
            let cause = "no file system can be read on it, and Hazel does not say that it is blank, so it is not formatted";
            return Err(Refusal::in_use(cause).into());
        }
    }
    let (kind, uuid) = (wanted.unwrap_or(FileSystem::Ext4), note.uuid.to_string());
    match kind {
        FileSystem::Ext4 => {
            run(&["mkfs.ext4", "-qF", "-b4096", "-m0", "-Enodiscard", "-U", &uuid], &[&device.path])?
        }
        FileSystem::Xfs => run(&["mkfs.xfs", "-qfK", "-m", &format!("uuid={uuid}")], &[&device.path])?,
    }
    note.remove()?;
    Ok(kind)
}

pub(super) fn mount(device: &Device, kind: FileSystem, options: &[String], at: &Path) -> Result<(), Failure> {
    // A clone has its origin's UUID, which XFS would refuse beside that.
    let own = if kind == FileSystem::Xfs { "nouuid" } else { "defaults" };
    run(&["mount", "-t", kind.name(), "-o", own, "-o", &options.join(",")], &[&device.path, at])
}

pub(super) fn bind(source: &Path, options: &[String], at: &Path) -> Result<(), Failure> {
    run(&["mount", "--bind", "-o", &options.join(",")], &[source, at])
}

/// Unmounts all that is mounted there, which may be nothing.
pub(super) fn unmount(path: &Path) -> Result<(), Failure> {
    loop {
        match umount2(path, MntFlags::UMOUNT_NOFOLLOW) {
            Ok(()) => {}
            Err(Errno::EINVAL | Errno::ENOENT) => return Ok(()),
            Err(error) => return Err(Failure::new(error).context(format!("cannot unmount {path:?}"))),
        }
    }
}

/// How a path shows a device.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Shown {
    AsDevice,
    AsFiles,
}

pub(super) fn shown_at(device: &Device, path: &Path) -> Option<Shown> {
    match path.metadata().ok()? {
        node if node.file_type().is_block_device() => {
            (node.rdev() == device.number).then_some(Shown::AsDevice)
        }
        other => (other.dev() == device.number).then_some(Shown::AsFiles),
    }
}

pub(super) fn is_read_only(path: &Path) -> Result<bool, Failure> {
    Ok(statvfs(path)?.flags().contains(FsFlags::ST_RDONLY))
}

/// Has the file system that is mounted `at` this path fill its device.
pub(super) fn grow(device: &Device, at: &Path) -> Result<(), Failure> {
    match statfs(at)?.filesystem_type() {
        XFS_SUPER_MAGIC => run(&["xfs_growfs", "-d"], &[at]),
        _ => run(&["resize2fs"], &[&device.path]),
    }
}
