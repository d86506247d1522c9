//! Whether a write may count on the page cache.
//!
//! When Hazel serves the kernel that it runs on, all free memory may be dirty pages that wait for Hazel. A write that
//! needed a new page would then wait for itself.

use std::sync::LazyLock;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::Instant;

/// More than a machine can dirty between two looks.
const PLENTY_KIB: u64 = 256 << 10;
const LOOK_MILLIS: u128 = 20;

/// Memory that is free, or that can be freed with no write.
fn clean_kib(meminfo: &str) -> Option<u64> {
    let field = |name: &str| -> Option<u64> {
        meminfo.lines().find_map(|line| line.strip_prefix(name))?.split_whitespace().next()?.parse().ok()
    };
    Some(field("MemAvailable:")?.saturating_sub(field("Dirty:")? + field("Writeback:")?))
}

pub(super) fn is_plentiful() -> bool {
    static START: LazyLock<Instant> = LazyLock::new(Instant::now);
    static LAST_LOOK: AtomicU64 = AtomicU64::new(u64::MAX);
    static ANSWER: AtomicBool = AtomicBool::new(false);

    let look = u64::try_from(START.elapsed().as_millis() / LOOK_MILLIS).unwrap_or(0);
    if LAST_LOOK.swap(look, Relaxed) != look {
        let clean = std::fs::read_to_string("/proc/meminfo").ok().and_then(|text| clean_kib(&text));
        ANSWER.store(clean >= Some(PLENTY_KIB), Relaxed);
    }
    ANSWER.load(Relaxed)
}

#[cfg(test)]
mod tests {
    #[test]
    fn pages_that_have_yet_to_be_written_do_not_count() {
        let meminfo = "MemAvailable:  900 kB\nDirty:  500 kB\nWriteback:  300 kB\nWritebackTmp:  7 kB\n";
        assert_eq!([meminfo, "Dirty: 1 kB"].map(super::clean_kib), [Some(100), None]);
    }
}
