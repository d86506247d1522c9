//! Finding a disk by the ID that it carries, since a device's name may change at any boot.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use hazel_control::Identity;
use hazel_core::DeviceId;
use hazel_service::Failure;
use parking_lot::Mutex;
use tokio::sync::mpsc;

use crate::{DiskFile, DiskPaths};

/// How long other devices get to show their headers.
const SEARCH_TIME: Duration = Duration::from_secs(3);

/// The reads that have not returned, so that a device which hangs costs one thread and no more.
static PROBES: Mutex<BTreeSet<(PathBuf, DeviceId)>> = Mutex::new(BTreeSet::new());

/// Which disks a search may look at.
pub(crate) struct Search<'a> {
    /// All of this server's.
    pub(crate) places: &'a [DiskPaths],
    pub(crate) identity: &'a Identity,
    /// Whether a disk that was a device may be any block device now.
    pub(crate) all_devices: bool,
}

impl Search<'_> {
    /// Where the disk of `place` is now. If it is nowhere, that is `place` itself, for recovery to judge.
    pub(crate) async fn locate(&self, place: &DiskPaths, id: DeviceId) -> Result<DiskPaths, Failure> {
        let here = DiskFile::device_at(&place.disk).await.ok().flatten();
        if here == Some(id) {
            return Ok(place.clone());
        }
        let mut paths: BTreeSet<_> = self.places.iter().map(|other| other.disk.clone()).collect();
        if self.all_devices && place.disk.starts_with("/dev") {
            paths.extend(block_devices());
        }
        paths.remove(&place.disk);
        if let Ok(Some(disk)) = hazel_rt::timeout(SEARCH_TIME, first_with(id, paths)).await {
            return Ok(DiskPaths { disk, ..place.clone() });
        }
        match here.filter(|&here| self.places.iter().any(|other| other.device(self.identity) == Some(here))) {
            Some(other) => Err(Failure::new(format!(
                "device {id} is missing: {:?} is now this machine's device {other}; {WAY_ONLINE}",
                place.disk
            ))),
            None => Ok(place.clone()),
        }
    }
}

pub(crate) const WAY_ONLINE: &str =
    "if it is elsewhere, say where with `hazelctl disk online NAME --path PATH`";

fn block_devices() -> impl Iterator<Item = PathBuf> {
    let entries = fs::read_dir("/sys/class/block").into_iter().flatten().flatten();
    entries.map(|entry| Path::new("/dev").join(entry.file_name()))
}

async fn first_with(id: DeviceId, paths: BTreeSet<PathBuf>) -> Option<PathBuf> {
    let (report, mut found) = mpsc::unbounded_channel();
    for path in paths.into_iter().filter(|path| PROBES.lock().insert((path.clone(), id))) {
        let (report, probed) = (report.clone(), path.clone());
        let probe = move || {
            let carried = hazel_rt::block_on(DiskFile::device_at(&path));
            PROBES.lock().remove(&(path.clone(), id));
            if matches!(carried, Ok(Ok(Some(carried))) if carried == id) {
                drop(report.send(path));
            }
        };
        if std::thread::Builder::new().name("hazel-probe".into()).spawn(probe).is_err() {
            PROBES.lock().remove(&(probed, id));
        }
    }
    drop(report);
    found.recv().await
}

/// A name for a device that is the same after a boot, if udev has one, and otherwise `path` itself.
pub fn stable_name(path: &Path) -> PathBuf {
    // Those in a directory of /dev, such as by-id and mapper, are somebody's choice already.
    let is_kernel_name = path.parent() == Some(Path::new("/dev")) && !path.is_symlink();
    let links = fs::read_dir("/dev/disk/by-id").into_iter().flatten().flatten().map(|entry| entry.path());
    let names = links.filter(|link| is_kernel_name && link.canonicalize().is_ok_and(|target| target == path));
    // A world-wide name is unique. A model and serial number only should be.
    let is_world_wide = |link: &Path| {
        let name = link.file_name().unwrap_or_default().to_string_lossy();
        ["wwn-", "nvme-eui.", "nvme-uuid.", "dm-uuid-", "md-uuid-"].iter().any(|it| name.starts_with(it))
    };
    names.min_by_key(|link| (!is_world_wide(link), link.clone())).unwrap_or_else(|| path.into())
}
