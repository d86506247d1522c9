//! What `nvme list` shows of a volume. Identify must not wait for a server, so it gets the last figure that is known.
//!
//! A host may format a volume whose figure is zero. So it is zero only if the disks have said so since the last host came and
//! the last change began.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::Duration;

use hazel_catalog::Name;
use hazel_core::Usage;
use hazel_nvmf::target::Listing;
use hazel_service::{Failure, OrLog};
use tokio::sync::Notify;

const INTERVAL: Duration = Duration::from_secs(1);
/// A disk's figure may count an overwrite twice until its next checkpoint, which comes within this many intervals.
const SETTLING_INTERVALS: u32 = 15;

pub(crate) struct ListedUsage {
    pub(crate) listing: Arc<Listing>,
    is_stale: AtomicBool,
    on_stale: Notify,
}

impl ListedUsage {
    pub(crate) fn new(volume: &Name) -> Self {
        let listing = Listing { model: format!("Hazel {}", volume.as_str()), ..Listing::default() };
        Self { listing: listing.into(), is_stale: false.into(), on_stale: Notify::new() }
    }

    /// Call this when a host comes, and for each change. It costs one load, unless it is the first in a while.
    pub(crate) fn note_change(&self) {
        if !self.is_stale.load(Relaxed) && !self.is_stale.swap(true, SeqCst) {
            self.listing.used_blocks.fetch_max(1, SeqCst);
            self.on_stale.notify_one();
        }
    }

    fn show(&self, sectors: u64) {
        let least = || u64::from(self.is_stale.load(SeqCst));
        self.listing.used_blocks.store(sectors.max(least()), SeqCst);
        // A change may have begun in between.
        self.listing.used_blocks.fetch_max(least(), SeqCst);
    }

    /// Asks for the figure while hosts make changes, for ever. An idle volume costs nothing. It needs a tokio runtime.
    pub(crate) async fn keep_current<T>(&self, ask: impl AsyncFn() -> Result<Usage, Failure>) -> T {
        loop {
            self.on_stale.notified().await;
            let mut left = SETTLING_INTERVALS;
            while left > 0 {
                left = if self.is_stale.swap(false, SeqCst) { SETTLING_INTERVALS } else { left - 1 };
                if let Some(usage) = ask().await.or_log("ask for a volume's usage") {
                    self.show(usage.allocated.get());
                }
                tokio::time::sleep(INTERVAL).await;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_is_zero_only_by_an_answer_that_nothing_has_overtaken() {
        let usage = ListedUsage::new(&"data".parse().unwrap());
        let is_blank = || usage.listing.used_blocks.load(SeqCst) == 0;
        assert!(!is_blank());
        usage.show(0);
        assert!(is_blank());
        usage.note_change();
        assert!(!is_blank());
        usage.show(0);
        assert!(!is_blank());
    }
}
