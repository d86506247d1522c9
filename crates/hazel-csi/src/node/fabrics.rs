//! This node's NVMe/TCP connections to one volume. They are the kernel's, so they outlive the driver.

use std::fs::{self, File};
use std::io::{self, Write};
use std::net::SocketAddr;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use hazel_catalog::Refusal;
use hazel_nvmf::{Nqn, Psk};
use hazel_service::Failure;
use uuid::Uuid;

use super::keyring::Keyring;
use crate::grant::{Grant, NodeId};
use crate::handle::Handle;

/// How long the kernel and the gateway may take to show a change.
const SETTLING_TIME: Duration = Duration::from_secs(30);
/// The gateway counts a volume's sectors within a second of a host's coming.
const COUNTING_TIME: Duration = Duration::from_secs(10);
const POLL_INTERVAL: Duration = Duration::from_millis(50);

fn attribute(path: impl AsRef<Path>) -> String {
    fs::read_to_string(path).unwrap_or_default().trim().into()
}

fn entries(dir: &str) -> impl Iterator<Item = PathBuf> {
    fs::read_dir(dir).into_iter().flatten().flatten().map(|entry| entry.path())
}

/// Asks until there is an answer, or the time is up.
fn poll<T>(time: Duration, mut ask: impl FnMut() -> Option<T>) -> Option<T> {
    let deadline = Instant::now() + time;
    loop {
        match ask() {
            None if Instant::now() < deadline => std::thread::sleep(POLL_INTERVAL),
            answer => return answer,
        }
    }
}

pub(super) struct Subsystem {
    pub(super) nqn: Nqn,
    host: Nqn,
    host_id: Uuid,
}

/// A volume as a block device.
pub(super) struct Device {
    pub(super) path: PathBuf,
    /// Its major and minor number.
    pub(super) number: u64,
    in_sysfs: PathBuf,
}

impl Subsystem {
    pub(super) fn new(volume: &Handle, node: &NodeId) -> Self {
        Self {
            nqn: Nqn::from_uuid(Uuid::from_bytes(volume.id.to_bytes())),
            host: node.host(),
            host_id: node.host_id(),
        }
    }

    /// Their directories in sysfs, one for each path.
    fn controllers(&self) -> Vec<PathBuf> {
        let is_own = |dir: &PathBuf| {
            attribute(dir.join("subsysnqn")) == self.nqn.as_str()
                && attribute(dir.join("hostnqn")) == self.host.as_str()
        };
        entries("/sys/class/nvme").filter(is_own).collect()
    }

    /// Whether each path is live.
    pub(super) fn paths(&self) -> Vec<bool> {
        self.controllers().iter().map(|dir| attribute(dir.join("state")) == "live").collect()
    }

    pub(super) fn device(&self) -> Option<Device> {
        let is_own = |dir: &PathBuf| attribute(dir.join("device/subsysnqn")) == self.nqn.as_str();
        // With several paths, each has an entry too, but no node in /dev.
        entries("/sys/block").filter(is_own).find_map(|in_sysfs| {
            let path = Path::new("/dev").join(in_sysfs.file_name()?);
            Some(Device { number: path.metadata().ok()?.rdev(), path, in_sysfs })
        })
    }

    /// Connects each path that is not connected yet. One is enough.
    ///
    /// Connections under an older key are from before this node was fenced off. They are dropped first, or the writes that
    /// wait on them would land now, on top of what another node has written since.
    pub(super) fn connect(&self, grant: &Grant) -> Result<Device, Failure> {
        let keyring = Keyring::open()?;
        if !keyring.has(&grant.psk)? {
            self.disconnect()?;
            keyring.add(&grant.psk)?;
        }
        // Without the kernel's multipath, a second path would be a second disk.
        let most =
            if attribute("/sys/module/nvme_core/parameters/multipath") == "Y" { usize::MAX } else { 1 };
        let mut refusals = Vec::new();
        for portal in grant.portals.iter().take(most) {
            if let Err(error) = self.connect_to(portal) {
                tracing::warn!(subsystem = %self.nqn, %portal, %error, "cannot connect");
                refusals.push(format!("{portal}: {error}"));
            }
        }
        if self.controllers().is_empty() {
            let causes = refusals.join("; ");
            return Err(Refusal::unavailable(format!(
                "cannot connect to {causes}. The node needs a running tlshd"
            ))
            .into());
        }
        let device = poll(SETTLING_TIME, || self.device().filter(|it| File::open(&it.path).is_ok()));
        Ok(device.ok_or_else(|| Refusal::unavailable("it is connected, but no disk has appeared"))?)
    }

    fn connect_to(&self, portal: &SocketAddr) -> io::Result<()> {
        let (Self { nqn, host, host_id }, address, port) = (self, portal.ip(), portal.port());
        // It waits for Hazel for ever, since an outage is to be a pause.
        let options = format!(
            "transport=tcp,traddr={address},trsvcid={port},nqn={nqn},hostnqn={host},hostid={host_id},tls,\
             ctrl_loss_tmo=-1,reconnect_delay=2"
        );
        match File::options().read(true).write(true).open("/dev/nvme-fabrics")?.write_all(options.as_bytes())
        {
            Err(error) if error.raw_os_error() == Some(libc::EALREADY) => Ok(()),
            outcome => outcome,
        }
    }

    /// Fails all I/O that still waits, and forgets the key.
    pub(super) fn disconnect(&self) -> Result<(), Failure> {
        for controller in self.controllers() {
            fs::write(controller.join("delete_controller"), "1")?;
        }
        let is_gone = || (self.controllers().is_empty() && self.device().is_none()).then_some(());
        poll(SETTLING_TIME, is_gone)
            .ok_or_else(|| Refusal::in_use("its disk is still there after a disconnect"))?;
        Ok(Keyring::open()?.remove(&Psk::identity_for(&self.host, &self.nqn))?)
    }
}

impl Device {
    pub(super) fn size(&self) -> u64 {
        attribute(self.in_sysfs.join("size")).parse::<u64>().unwrap_or(0).saturating_mul(512)
    }

    /// Waits until the kernel has heard that it has grown.
    pub(super) fn await_size(&self, bytes: u64) -> Result<(), Refusal> {
        poll(SETTLING_TIME, || (self.size() >= bytes).then_some(())).ok_or_else(|| {
            Refusal::unavailable(format!("it still has {} bytes, and not {bytes}", self.size()))
        })
    }

    /// Whether Hazel says that no sector of it holds anything. A gateway says so only once the volume's disks have, after this
    /// host came, and no write has followed.
    pub(super) fn is_blank(&self) -> io::Result<bool> {
        let device = File::open(&self.path)?;
        let is_unused = || hazel_rt::fs::nvme::Identity::of(&device).ok().filter(|it| it.used_blocks == 0);
        Ok(poll(COUNTING_TIME, is_unused).is_some())
    }

    /// Writes back what is cached of it. It refuses while any mount of it is left, since a disconnect would lose its writes.
    pub(super) fn release(&self) -> Result<(), Failure> {
        match File::options().read(true).custom_flags(libc::O_EXCL).open(&self.path) {
            Err(error) if error.kind() == io::ErrorKind::ResourceBusy => {
                Err(Refusal::in_use("it is still mounted elsewhere on this node").into())
            }
            opened => Ok(opened?.sync_all()?),
        }
    }
}
