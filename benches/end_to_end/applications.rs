//! RocksDB and PostgreSQL, on ext4 on a loop device on `nbdfuse`.

use std::fs;
use std::os::unix::fs::chown;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use hazel_tests::{Process, run, wait_for};
use nix::sys::signal::Signal;
use nix::unistd::User;
use tempfile::TempDir;

use crate::number_after;

pub(crate) const PACKAGES: [&str; 5] = ["e2fsprogs", "fuse3", "libnbd-bin", "postgresql", "rocksdb-tools"];
const KEYS: u32 = 100_000;

/// The mixes stand in for YCSB's workloads C, B and A.
#[derive(Clone, Copy)]
pub(crate) enum Application {
    RocksDb { read_percent: u8 },
    PostgreSql,
}

impl Application {
    pub(crate) const ALL: [Self; 4] = [
        Self::RocksDb { read_percent: 100 },
        Self::RocksDb { read_percent: 95 },
        Self::RocksDb { read_percent: 50 },
        Self::PostgreSql,
    ];

    pub(crate) fn name(self) -> String {
        match self {
            Self::RocksDb { read_percent } => format!("db_bench, {read_percent}% reads"),
            Self::PostgreSql => "pgbench".into(),
        }
    }
}

/// A mounted volume that holds both databases. Dropping it takes the stack down.
pub(crate) struct FileSystem {
    dir: TempDir,
    nbdfuse: Process,
    device: Option<String>,
    postgres: Option<Process>,
}

impl FileSystem {
    pub(crate) fn new(socket: &Path) -> Self {
        // Not beside the disks, since PostgreSQL's user must be able to reach it.
        let dir = TempDir::with_prefix("hazel-bench-").expect("a temporary directory");
        let (fuse, ext4) = (dir.path().join("fuse"), dir.path().join("ext4"));
        [&fuse, &ext4].into_iter().try_for_each(fs::create_dir).expect("it is writable");
        let nbdfuse =
            Process::spawn(Command::new("nbdfuse").arg(fuse.join("disk")).arg("--unix").arg(socket));
        let mut this = Self { dir, nbdfuse, device: None, postgres: None };
        wait_for("nbdfuse", || fuse.join("disk").exists());
        // With direct I/O, no page cache stands between ext4 and the server.
        let mut losetup = Command::new("losetup");
        losetup.args(["--find", "--show", "--direct-io=on", "--sector-size=4096"]).arg(fuse.join("disk"));
        let device = this.device.insert(run(&mut losetup).success().stdout.trim().into());
        // A discard would leave unwritten sectors, which Hazel reads for free.
        let eager = "nodiscard,lazy_itable_init=0,lazy_journal_init=0";
        run(Command::new("mkfs.ext4").args(["-q", "-F", "-E", eager, device])).success();
        run(Command::new("mount").arg(device).arg(&ext4)).success();

        this.db_bench(&["--benchmarks=fillseq,flush"]);
        this.start_postgres();
        this
    }

    fn path(&self, name: &str) -> PathBuf {
        self.dir.path().join(name)
    }

    /// Reads bypass the page cache, and the block cache holds a twelfth of the data.
    fn db_bench(&self, arguments: &[&str]) -> String {
        let mut command = Command::new("db_bench");
        command.arg(format!("--db={}", self.path("ext4/rocksdb").display())).arg(format!("--num={KEYS}"));
        command.args(["--value_size=1000", "--compression_type=none", "--cache_size=8388608"]);
        command.args(["--use_direct_reads", "--use_direct_io_for_flush_and_compaction"]);
        run(command.arg("--write_buffer_size=8388608").args(arguments)).success().stdout
    }

    /// PostgreSQL refuses to run as root.
    fn postgres_command(&self, program: &str) -> Command {
        let versions = fs::read_dir("/usr/lib/postgresql").expect("PostgreSQL is installed");
        let newest = versions.flatten().map(|entry| entry.path()).max().expect("it has a version");
        let (user, mut command) = (nobody(), Command::new(newest.join("bin").join(program)));
        command.uid(user.uid.as_raw()).gid(user.gid.as_raw()).current_dir(self.path("ext4"));
        command.env("PGDATA", self.path("ext4/postgres")).env("PGHOST", self.path("ext4"));
        command.env("PGDATABASE", "postgres");
        command
    }

    fn start_postgres(&mut self) {
        for dir in [self.dir.path(), &self.path("ext4")] {
            chown(dir, Some(nobody().uid.as_raw()), None).expect("this runs as root");
        }
        run(&mut self.postgres_command("initdb")).success();
        let mut postgres = self.postgres_command("postgres");
        postgres.args(["-c", "listen_addresses=", "-c", "min_wal_size=32MB", "-c", "max_wal_size=128MB"]);
        self.postgres = Some(Process::spawn(postgres.arg("-k").arg(self.path("ext4"))));
        wait_for("PostgreSQL", || run(&mut self.postgres_command("pg_isready")).status.success());
        run(self.postgres_command("pgbench").args(["--initialize", "--scale=10"])).success();
        run(self.postgres_command("psql").args(["-c", "CHECKPOINT"])).success();
    }

    /// Returns its operations or transactions a second.
    pub(crate) fn run(&self, application: Application, time: Duration) -> f64 {
        let seconds = time.as_secs().max(1);
        let figure = match application {
            Application::RocksDb { read_percent } => {
                let benchmark = if read_percent == 100 { "readrandom" } else { "readrandomwriterandom" };
                let report = self.db_bench(&[
                    &format!("--benchmarks={benchmark}"),
                    "--use_existing_db",
                    "--threads=4",
                    &format!("--readwritepercent={}", read_percent.min(99)),
                    &format!("--duration={seconds}"),
                ]);
                number_after(&report, "micros/op")
            }
            Application::PostgreSql => {
                let mut pgbench = self.postgres_command("pgbench");
                let report = run(pgbench.args(["--client=8", &format!("--time={seconds}")])).success().stdout;
                run(self.postgres_command("psql").args(["-c", "CHECKPOINT"])).success();
                number_after(&report, "tps =")
            }
        };
        // Otherwise its write-back would fall into the next contestant's turn.
        run(Command::new("sync").arg("-f").arg(self.path("ext4"))).success();
        figure
    }
}

fn nobody() -> User {
    User::from_name("nobody").ok().flatten().expect("there is a user called nobody")
}

impl Drop for FileSystem {
    fn drop(&mut self) {
        if let Some(postgres) = &mut self.postgres
            && postgres.is_running()
        {
            postgres.signal(Signal::SIGINT);
            postgres.wait();
        }
        run(Command::new("umount").arg(self.path("ext4")));
        self.device.iter().for_each(|device| drop(run(Command::new("losetup").args(["--detach", device]))));
        run(Command::new("umount").arg("--lazy").arg(self.path("fuse")));
        self.nbdfuse.wait();
    }
}
