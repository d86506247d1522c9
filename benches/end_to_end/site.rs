//! Where an experiment's disks are, and how their I/Os are counted.

use std::fs::{self, File};
use std::io::{self, Seek, SeekFrom};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};

use hazel_service::Size;
use hazel_tests::{Deployment, Process, command, run};
use nix::sys::stat::{major, minor};
use tempfile::TempDir;

use crate::slow_disk::{SlowDisk, Speed};

/// How much of each end of a device `hazelctl init` wants to be blank.
const MARGIN: usize = 16 << 20;

/// How many disks a volume has, and further options of `volume create`.
pub(crate) type Shape = (usize, &'static [&'static str]);

/// Returns what it has printed.
pub(crate) fn hazelctl(deployment: &Deployment, words: &[&str]) -> String {
    run(command("hazelctl").env("HAZEL_DIR", &deployment.dir).args(words)).success().stdout
}

pub(crate) struct Site {
    speed: Option<Speed>,
    /// All contestants share the first, unless they have others.
    slow: Vec<SlowDisk>,
    dir: TempDir,
    /// The devices that this experiment has formatted, and will leave blank again.
    formatted: Vec<PathBuf>,
}

impl Site {
    pub(crate) fn new(parent: &Path, speed: Option<Speed>) -> io::Result<Self> {
        let dir = TempDir::with_prefix_in("hazel-bench-", std::path::absolute(parent)?)?;
        let slow = speed.map(|speed| SlowDisk::mount(dir.path(), &dir.path().join("slow"), speed));
        Ok(Self { speed, slow: Vec::from_iter(slow.transpose()?), dir, formatted: Vec::new() })
    }

    pub(crate) fn dir(&self) -> &Path {
        self.dir.path()
    }

    pub(crate) fn note_formatted(&mut self, device: &Path) {
        self.formatted.push(device.into());
    }

    /// Puts a new deployment's disk, which is the file `name` here, and its anchor behind the slow disk, if any.
    pub(crate) fn slow_down(&self, deployment: &Deployment, name: &str) {
        if self.speed.is_some() {
            let anchor = format!("{name}.anchor");
            fs::copy(deployment.dir.join("trusted/anchor"), self.dir().join(&anchor)).expect("an anchor");
            for (key, file) in [("disk", name), ("anchor", &anchor)] {
                deployment.set("remote.toml", key, self.dir().join("slow").join(file).display().to_string());
            }
        }
    }

    /// Replaces a new deployment's volume by one on further disks, each of which is slow by itself if the site is slow.
    pub(crate) fn reshape(&mut self, deployment: &Deployment, name: &str, shape: Shape, size: Size) {
        let (hazelctl, (count, options)) = (|words: &[&str]| hazelctl(deployment, words), shape);
        let (disks, size): (Vec<_>, _) =
            ((0..count).map(|index| format!("{name}-{index}")).collect(), size.to_string());
        for disk in &disks {
            hazelctl(&[
                "disk",
                "add",
                "--name",
                disk,
                "--size",
                &size,
                &self.dir().join(disk).display().to_string(),
            ]);
        }
        hazelctl(&["volume", "delete", "default", "--yes"]);
        hazelctl(
            &[&["volume", "create", "default", "--size", &size, "--disks", &disks.join(",")], options]
                .concat(),
        );
        let Some(speed) = self.speed else { return };
        for link in
            fs::read_dir(deployment.dir.join("trusted/disks")).expect("a shelf").flatten().map(|it| it.path())
        {
            let Ok(disk) = link.read_link() else { continue };
            let view = disk.with_extension("slow");
            self.slow.push(SlowDisk::mount(self.dir.path(), &view, speed).expect("FUSE works"));
            let slowed = view.join(disk.file_name().expect("a file"));
            fs::remove_file(&link).and_then(|()| std::os::unix::fs::symlink(slowed, &link)).expect("a link");
        }
    }

    /// The reads and writes so far of `disk`, or of the device under it.
    ///
    /// tmpfs has no device, so there it is the servers' read and write system calls. Those include the wake-ups
    /// between their threads, and only root may see them.
    pub(crate) fn ios<'a>(&self, disk: &Path, servers: impl Iterator<Item = &'a Process>) -> Option<u64> {
        if self.speed.is_some() {
            return Some(self.slow.iter().map(SlowDisk::transfers).sum());
        }
        let metadata = disk.metadata().ok()?;
        let device = if metadata.is_file() { metadata.dev() } else { metadata.rdev() };
        let sum = |file: String, fields: [usize; 2]| -> Option<u64> {
            let text = fs::read_to_string(file).ok()?;
            fields.iter().map(|&field| text.split_whitespace().nth(field)?.parse::<u64>().ok()).sum()
        };
        match major(device) {
            0 => servers.map(|server| sum(format!("/proc/{}/io", server.id()), [5, 7])).sum(),
            major => sum(format!("/sys/dev/block/{major}:{}/stat", minor(device)), [0, 4]),
        }
    }
}

impl Drop for Site {
    fn drop(&mut self) {
        let blank = |device: &Path| {
            let mut file = File::options().write(true).open(device)?;
            let end = file.seek(SeekFrom::End(0))?.saturating_sub(MARGIN as u64);
            [0, end].into_iter().try_for_each(|offset| file.write_all_at(&vec![0; MARGIN], offset))?;
            file.sync_data()
        };
        for device in &self.formatted {
            if let Err(error) = blank(device) {
                eprintln!("cannot blank {device:?} again: {error}");
            }
        }
    }
}
