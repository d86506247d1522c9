//! Where a server's disks and their anchors are.
//!
//! The first disk is named in the settings. For each other one, the pool's directory has a link `ID.disk` and a file `ID.anchor`.
//! A disk whose anchor has been renamed to end in `.removed` is no longer served.

use std::path::{Component, Path, PathBuf};
use std::{fs, io};

use hazel_control::Identity;
use hazel_core::DeviceId;
use hazel_service::{Failure, files};
use hazel_store::{AnchorSummary, OpenError};

use crate::Config;
use crate::anchor_file::AnchorFile;
use crate::disk_file::DiskFile;

pub(crate) const WAY_BACK: &str = "`hazelctl salvage` shows what can still be recovered";

/// One disk and its anchor.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct DiskPaths {
    /// The untrusted file or device.
    pub disk: PathBuf,
    /// The trusted file.
    pub anchor: PathBuf,
}

fn failed(what: &'static str, path: &Path) -> impl Fn(io::Error) -> Failure + use<> {
    let path = path.to_owned();
    move |error| Failure::new(error).context(format!("cannot {what} {path:?}"))
}

impl DiskPaths {
    /// All that a server with these settings has.
    pub fn all(config: &Config) -> Result<Vec<Self>, Failure> {
        let mut places = Vec::new();
        if config.pool_dir.exists() {
            for entry in fs::read_dir(&config.pool_dir).map_err(failed("read", &config.pool_dir))? {
                let link = entry?.path();
                if link.extension().is_some_and(|it| it == "disk") {
                    let target = link.read_link().map_err(failed("read the link", &link))?;
                    // The disk itself is not touched, as it may hang, and a name that is a link is followed at each use.
                    let mut disk =
                        config.pool_dir.canonicalize().map_err(failed("read", &config.pool_dir))?;
                    for part in target.components() {
                        if part == Component::ParentDir && target.is_relative() {
                            disk.pop();
                        } else {
                            disk.push(part);
                        }
                    }
                    places.push(Self { disk, anchor: link.with_extension("anchor") });
                }
            }
        }
        places.sort();
        let first = config.disk.clone().map(|disk| Self { disk, anchor: config.anchor.clone() });
        Ok(first
            .into_iter()
            .chain(places)
            .filter(|place| place.anchor.exists() || !place.removed().exists())
            .collect())
    }

    /// Every anchor that a server with these settings has, those of removed disks too.
    pub fn anchor_files(config: &Config) -> Vec<PathBuf> {
        let shelved =
            fs::read_dir(&config.pool_dir).into_iter().flatten().flatten().map(|entry| entry.path());
        let shelved =
            shelved.filter(|path| path.extension().is_some_and(|it| it == "anchor" || it == "removed"));
        let first = [config.anchor.clone(), config.anchor.with_added_extension("removed")];
        first.into_iter().filter(|path| path.exists()).chain(shelved).collect()
    }

    /// Where a device is, or would be, in the pool's directory.
    pub fn in_pool(config: &Config, device: DeviceId, disk: &Path) -> Result<Self, Failure> {
        files::ensure_dir(&config.pool_dir, 0o700)?;
        Ok(Self { disk: disk.into(), anchor: config.pool_dir.join(format!("{device}.anchor")) })
    }

    /// Durably lists a disk in the pool's directory, in place of any other path for its anchor. A disk inside `root` is linked
    /// so that it moves with that directory.
    pub fn list(&self, root: &Path) -> Result<(), Failure> {
        let (link, root) = (self.anchor.with_extension("disk"), root.canonicalize()?);
        let pool = link.with_file_name(".").canonicalize()?;
        // Only the directory is resolved, so that a name such as those in /dev/disk/by-id stays.
        let whole = std::path::absolute(&self.disk)?;
        let inside = whole.with_file_name(".").canonicalize()?.join(whole.file_name().unwrap_or_default());
        let target = match (pool.strip_prefix(&root), inside.strip_prefix(&root)) {
            (Ok(pool), Ok(disk)) => pool.iter().map(|_| Path::new("..")).chain([disk]).collect(),
            _ => crate::stable_name(&whole),
        };
        let draft = link.with_added_extension("new");
        // A crash may have left one, and if that fails, so does the next step.
        let _ = fs::remove_file(&draft);
        std::os::unix::fs::symlink(target, &draft)
            .and_then(|()| fs::rename(&draft, &link))
            .and_then(|()| files::sync_parent(&link))
            .map_err(failed("make", &link))
    }

    /// Durably takes it off the list. The disk and what the anchor holds stay as they are.
    pub fn unlist(&self) -> Result<(), Failure> {
        let removed = self.removed();
        if !self.anchor.exists() {
            return Ok(files::create(&removed, &[], 0o600)?);
        }
        fs::rename(&self.anchor, &removed)
            .and_then(|()| files::sync_parent(&removed))
            .map_err(failed("make", &removed))
    }

    fn removed(&self) -> PathBuf {
        self.anchor.with_added_extension("removed")
    }

    /// What its anchor says. It may be in use.
    pub fn summary(&self, identity: &Identity) -> Result<AnchorSummary, Failure> {
        let read = fs::File::open(&self.anchor).and_then(|file| AnchorFile::new(file, identity)?.read());
        read.map_err(OpenError::Anchor)
            .and_then(|read| AnchorSummary::of(&read.state))
            .map_err(|it| self.explain(it))
    }

    /// Its device, unless that is known only to an anchor which cannot be read.
    pub fn device(&self, identity: &Identity) -> Option<DeviceId> {
        let named = || self.anchor.file_stem()?.to_str()?.parse().ok();
        named().or_else(|| Some(self.summary(identity).ok()?.device))
    }

    /// Whether the disk is a file that emulates metadata.
    pub fn emulates_metadata(&self) -> bool {
        DiskFile::is_emulated_at(&self.disk)
    }

    pub(crate) fn explain(&self, error: OpenError) -> Failure {
        match error {
            OpenError::Refused(refusal) => self.refuse(refusal),
            OpenError::Anchor(error) if error.kind() == io::ErrorKind::InvalidData => {
                Failure::new(format!("cannot use the anchor {:?}: {error}; {WAY_BACK}", self.anchor))
            }
            OpenError::Anchor(error) => failed("use the anchor", &self.anchor)(error),
            OpenError::NotAnAnchor | OpenError::UnknownFormat { .. } => {
                Failure::new(error).context(format!("cannot use {:?}", self.anchor))
            }
            _ => Failure::new(error).context(format!("cannot use the disk {:?}", self.disk)),
        }
    }

    pub(crate) fn refuse(&self, cause: impl std::fmt::Display) -> Failure {
        Failure::tampering(format!("{cause}; {WAY_BACK}"))
            .context(format!("refusing the disk {:?}, which was left as it is", self.disk))
    }
}
