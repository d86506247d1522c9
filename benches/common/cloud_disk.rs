//! A loop device that the kernel holds to the rates of a small cloud disk.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::process::Command;

use hazel_tests::run;

const REQUESTS_A_SECOND: u64 = 3000;
pub(crate) const BYTES_A_SECOND: u64 = 125 << 20;
/// Where version 1 of cgroups has its controller of block I/O.
const BLKIO: &str = "/sys/fs/cgroup/blkio";

pub(crate) struct CloudDisk {
    pub(crate) device: PathBuf,
    group: PathBuf,
}

impl CloudDisk {
    pub(crate) fn new(file: &Path, bytes: u64) -> io::Result<Self> {
        File::create_new(file)?.set_len(bytes)?;
        let attach = ["--find", "--show", "--sector-size=4096"];
        let device =
            PathBuf::from(run(Command::new("losetup").args(attach).arg(file)).success().stdout.trim());
        let groups = Path::new(if Path::new(BLKIO).exists() { BLKIO } else { "/sys/fs/cgroup" });
        let group = groups.join(format!("hazel-bench-{}", device.file_name().unwrap_or_default().display()));
        let disk = Self { device, group };
        fs::create_dir_all(&disk.group).map(|()| disk)
    }

    /// Limits these processes from now on, to this share of the rates.
    pub(crate) fn throttle(&self, percent: u64, mut processes: impl Iterator<Item = u32>) -> io::Result<()> {
        let name = self.device.file_name().unwrap_or_default();
        let number = fs::read_to_string(Path::new("/sys/block").join(name).join("dev"))?;
        let (number, set) = (number.trim(), |file: &str, value| fs::write(self.group.join(file), value));
        let (iops, bps) = (REQUESTS_A_SECOND * percent / 100, BYTES_A_SECOND * percent / 100);
        if self.group.starts_with(BLKIO) {
            for (limit, value) in
                [("read_iops", iops), ("write_iops", iops), ("read_bps", bps), ("write_bps", bps)]
            {
                set(&format!("blkio.throttle.{limit}_device"), format!("{number} {value}"))?;
            }
        } else {
            set("io.max", format!("{number} riops={iops} wiops={iops} rbps={bps} wbps={bps}"))?;
        }
        processes.try_for_each(|id| set("cgroup.procs", id.to_string()))
    }
}

impl Drop for CloudDisk {
    fn drop(&mut self) {
        run(Command::new("losetup").arg("--detach").arg(&self.device));
        if let Err(error) = fs::remove_dir(&self.group) {
            eprintln!("cannot remove {:?}: {error}", self.group);
        }
    }
}
