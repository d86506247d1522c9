//! The paper's applications, on ext4 on a loop device on `nbdfuse`.

mod files;
mod ycsb;

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

use hazel_tests::{Process, run, wait_for};
use tempfile::TempDir;

/// The name of each job, and how much of it was done in a second.
pub(crate) type Rates = Vec<(String, f64)>;

/// Jobs that share their data, and so run one after another.
#[derive(Clone, Copy)]
pub(crate) enum Suite {
    Ycsb,
    Io500,
    MlPerf,
}

impl Suite {
    pub(crate) const ALL: [Self; 3] = [Self::Ycsb, Self::Io500, Self::MlPerf];

    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Ycsb => "YCSB on RocksDB",
            Self::Io500 => "IO500 stand-in",
            Self::MlPerf => "MLPerf Storage stand-in",
        }
    }

    /// Each of YCSB's mixes runs for `time`. The others do a fixed amount of work.
    pub(crate) fn run(self, file_system: &FileSystem, time: Duration) -> Rates {
        let rates = match self {
            Self::Ycsb => ycsb::run_mixes(file_system, time),
            Self::Io500 => files::io500(file_system),
            Self::MlPerf => files::mlperf(file_system),
        };
        // Otherwise its write-back would fall into the next contestant's turn.
        file_system.remount();
        rates
    }
}

/// A mounted volume. Dropping it takes the stack down.
pub(crate) struct FileSystem {
    dir: TempDir,
    nbdfuse: Process,
    device: String,
}

impl FileSystem {
    /// Makes it, with the data that jobs only read.
    pub(crate) fn new(socket: &Path) -> Self {
        hazel_tests::install(&["e2fsprogs", "fio", "fuse3", "libnbd-bin"]);
        let dir = TempDir::with_prefix("hazel-bench-").expect("a temporary directory");
        let (fuse, ext4) = (dir.path().join("fuse"), dir.path().join("ext4"));
        [&fuse, &ext4].into_iter().try_for_each(fs::create_dir).expect("it is writable");
        let nbdfuse =
            Process::spawn(Command::new("nbdfuse").arg(fuse.join("disk")).arg("--unix").arg(socket));
        let mut this = Self { dir, nbdfuse, device: String::new() };
        wait_for("nbdfuse", || fuse.join("disk").exists());
        // With direct I/O, no page cache stands between ext4 and the server.
        let mut losetup = Command::new("losetup");
        losetup.args(["--find", "--show", "--direct-io=on", "--sector-size=4096"]).arg(fuse.join("disk"));
        this.device = run(&mut losetup).success().stdout.trim().into();
        // A discard would leave unwritten sectors, which Hazel reads for free.
        let eager = "nodiscard,lazy_itable_init=0,lazy_journal_init=0";
        run(Command::new("mkfs.ext4").args(["-q", "-F", "-E", eager, &this.device])).success();
        this.mount();
        ycsb::load(&this);
        files::write_samples(&this);
        this.remount();
        this
    }

    fn root(&self) -> PathBuf {
        self.dir.path().join("ext4")
    }

    fn mount(&self) {
        run(Command::new("mount").args(["-o", "noatime", &self.device]).arg(self.root())).success();
    }

    /// Writes back and drops all that the kernel has cached of it.
    fn remount(&self) {
        run(Command::new("umount").arg(self.root())).success();
        self.mount();
    }

    /// The seconds that a command line takes there from a cold cache, until what it wrote is on the disk.
    fn time(&self, line: &str) -> f64 {
        self.remount();
        let started = Instant::now();
        for line in [line, "sync -f ."] {
            let mut words = line.split_whitespace();
            run(Command::new(words.next().expect("a program")).args(words).current_dir(self.root()))
                .success();
        }
        started.elapsed().as_secs_f64()
    }
}

impl Drop for FileSystem {
    fn drop(&mut self) {
        run(Command::new("umount").arg(self.root()));
        run(Command::new("losetup").args(["--detach", &self.device]));
        run(Command::new("umount").arg("--lazy").arg(self.dir.path().join("fuse")));
        self.nbdfuse.wait();
    }
}
