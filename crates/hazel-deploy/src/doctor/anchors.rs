//! Whether an anchor lies apart from its data. Whoever can put back an old copy of both goes unnoticed.

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use nix::sys::stat::{major, minor};
use nix::sys::statfs::{TMPFS_MAGIC, statfs};

use super::finding::{Check, Finding};

const ANCHOR: Check = Check("anchor");

pub(super) fn check(
    hazel_remote::DiskPaths { disk: data, anchor }: &hazel_remote::DiskPaths,
    keys: Option<&Path>,
) -> Finding {
    // The record of an anchor's progress is what shows a rollback, where there is one.
    let (proof, fix) = match keys {
        Some(keys) => (
            keys,
            "stop Hazel, move the keys to a trusted disk of their own, and run `hazelctl move-keys --keys`",
        ),
        None => (
            &**anchor,
            "stop Hazel, and move the deployment's directory or the data, so that the anchor is on a trusted disk of its own",
        ),
    };
    let (under_data, under_anchor) = (
        places_under(data),
        places_under(proof).into_iter().filter(|_| anchor.exists()).collect::<BTreeSet<_>>(),
    );
    if under_data.is_empty() || under_anchor.is_empty() {
        let detail = format!("cannot tell where {anchor:?} and {data:?} are stored");
        ANCHOR.warning(detail, "mend what the check of permissions reports")
    } else if !under_data.is_disjoint(&under_anchor) {
        let detail = format!(
            "{proof:?} shares a disk with {data:?}, so a rollback of that whole disk would go unnoticed"
        );
        ANCHOR.warning(detail, fix)
    } else if is_in_memory(anchor) && !is_in_memory(data) {
        ANCHOR.warning(
            format!("{anchor:?} is in memory, so {data:?} will be refused after a reboot"),
            "stop Hazel, and move the deployment's directory to a disk",
        )
    } else {
        ANCHOR.ok(format!("{proof:?} is on another disk than {data:?}"))
    }
}

pub(super) fn is_in_memory(path: &Path) -> bool {
    (path.is_file() || path.is_dir())
        && statfs(path).is_ok_and(|found| found.filesystem_type() == TMPFS_MAGIC)
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Medium {
    FileSystem(u64),
    /// By its directory in sysfs.
    Device(PathBuf),
}

/// All that a file's or a device's bytes pass through on their way down.
fn places_under(path: &Path) -> BTreeSet<Medium> {
    let mut places = BTreeSet::new();
    add_path(path, &mut places);
    places
}

fn add_path(path: &Path, places: &mut BTreeSet<Medium>) {
    let Ok(found) = path.metadata() else { return };
    let sysfs = |kind, number| PathBuf::from(format!("/sys/dev/{kind}/{}:{}", major(number), minor(number)));
    if found.file_type().is_block_device() {
        add_device(&sysfs("block", found.rdev()), places);
    } else if found.file_type().is_char_device() {
        add_device(&sysfs("char", found.rdev()), places);
    } else if places.insert(Medium::FileSystem(found.dev())) {
        add_device(&sysfs("block", found.dev()), places);
        // btrfs gives its files a device number of no disk.
        if let Some(source) = mount_source(path).filter(|source| source.starts_with("/dev")) {
            add_path(&source, places);
        }
    }
}

fn add_device(device: &Path, places: &mut BTreeSet<Medium>) {
    let Ok(device) = device.canonicalize() else { return };
    if !places.insert(Medium::Device(device.clone())) {
        return;
    }
    if device.join("partition").exists() {
        add_device(&device.join(".."), places);
    }
    // The namespaces of an SSD, and their generic devices, all lead to the same one.
    places.extend(device.join("device").canonicalize().map(Medium::Device));
    for lower in fs::read_dir(device.join("slaves")).into_iter().flatten().flatten() {
        add_device(&lower.path(), places);
    }
    if let Ok(file) = fs::read_to_string(device.join("loop/backing_file")) {
        add_path(Path::new(file.trim_end_matches('\n')), places);
    }
}

fn mount_source(path: &Path) -> Option<PathBuf> {
    let path = path.canonicalize().ok()?;
    let mounts = fs::read("/proc/self/mounts").ok()?;
    let unescaped = |field: &str| PathBuf::from(field.replace(r"\040", " ").replace(r"\134", r"\"));
    let mounts = String::from_utf8_lossy(&mounts);
    let mounts = mounts.lines().filter_map(|line| {
        let mut fields = line.split(' ').map(unescaped);
        fields.next().zip(fields.next())
    });
    // Of mounts at the same place, the last hides the others.
    let above = mounts.filter(|(_, point)| path.starts_with(point));
    above.max_by_key(|(_, point)| point.as_os_str().len()).map(|(source, _)| source)
}
