//! Notices that this virtual machine may have been reverted to a snapshot, or cloned.
//!
//! A hypervisor then changes the VM generation ID and raises an interrupt. Linux reseeds its random numbers, and says
//! so only in a log that most users may not read. But anyone may read the count of that interrupt. Other events share
//! it, such as adding a disk, and are taken for a revert too.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::sync::LazyLock;
use std::time::Duration;

const DRIVERS: [&str; 2] = ["/sys/bus/acpi/drivers/vmgenid", "/sys/bus/platform/drivers/vmgenid"];
/// The names of the interrupt on a PC, on a machine with little ACPI, and on one with a device tree.
const INTERRUPTS: [&str; 3] = ["acpi", "ACPI:Ged", "vmgenid"];
const POLL_INTERVAL: Duration = Duration::from_millis(20);

static COUNTS: LazyLock<Vec<File>> = LazyLock::new(|| {
    let entries = |dir: &str| fs::read_dir(dir).into_iter().flatten().flatten().map(|entry| entry.path());
    if !DRIVERS.into_iter().flat_map(entries).any(|entry| entry.join("driver").exists()) {
        return Vec::new();
    }
    let is_wanted = |actions: String| actions.trim().split(',').any(|action| INTERRUPTS.contains(&action));
    entries("/sys/kernel/irq")
        .filter(|interrupt| fs::read_to_string(interrupt.join("actions")).is_ok_and(is_wanted))
        .filter_map(|interrupt| File::open(interrupt.join("per_cpu_count")).ok())
        .collect()
});

/// It differs after each revert. On a machine with no VM generation ID, it never changes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct VmGeneration(u64);

impl VmGeneration {
    /// How long the kernel gets, after a change, to reseed its random numbers.
    pub const RESEED_TIME: Duration = Duration::from_millis(500);

    /// The present one.
    pub fn current() -> Self {
        let count = |file: &File| {
            let mut text = [0; 4096];
            let len = file.read_at(&mut text, 0).unwrap_or(0);
            let counts = str::from_utf8(&text[..len]).unwrap_or_default().trim().split(',');
            counts.filter_map(|count| count.parse::<u64>().ok()).fold(0, u64::wrapping_add)
        };
        Self(COUNTS.iter().map(count).fold(0, u64::wrapping_add))
    }

    /// Waits for another, and returns that. It needs a tokio runtime.
    pub async fn changed(self) -> Self {
        if !COUNTS.is_empty() {
            let (sender, receiver) = tokio::sync::oneshot::channel();
            // Waking the runtime and the caller's task this often would double what an idle gateway costs.
            tokio::task::spawn_blocking(move || {
                while !sender.is_closed() {
                    match Self::current() {
                        current if current == self => std::thread::sleep(POLL_INTERVAL),
                        current => return sender.send(current).unwrap_or(()),
                    }
                }
            });
            // Only the runtime's end keeps the thread from answering.
            if let Ok(current) = receiver.await {
                return current;
            }
        }
        std::future::pending().await
    }
}
