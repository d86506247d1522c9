//! Keeps the cache of set sectors within its budget.
//!
//! The sectors themselves hang off their pages, so a hit takes no lock but the page's. This is only the
//! hand of the CLOCK algorithm, which approximates least-recently-used and is touched only on a miss.

use std::collections::VecDeque;

use hazel_core::SECTOR_SIZE;
use parking_lot::Mutex;

use super::Map;
use crate::format::geometry::SetKey;

/// Bounds the work of one eviction when every entry is in use.
const MAX_SPARED: usize = 64;

pub(crate) struct CacheClock {
    capacity: usize,
    ring: Mutex<VecDeque<SetKey>>,
}

impl CacheClock {
    pub(crate) fn new(budget_bytes: usize) -> Self {
        Self { capacity: budget_bytes / SECTOR_SIZE, ring: Mutex::default() }
    }

    pub(crate) fn is_enabled(&self) -> bool {
        self.capacity > 0
    }

    pub(crate) fn has_room(&self) -> bool {
        self.ring.lock().len() < self.capacity
    }

    /// Accounts for a newly cached set, evicting another if need be. No page may be locked.
    pub(crate) fn admit(&self, set: SetKey, map: &Map) {
        let mut ring = self.ring.lock();
        let mut spared = 0;
        while ring.len() >= self.capacity
            && let Some(oldest) = ring.pop_front()
        {
            if map.with(oldest.page, |page| page.try_evict(oldest.entry, spared == MAX_SPARED)) == Some(false)
            {
                ring.push_back(oldest);
                spared += 1;
            }
        }
        ring.push_back(set);
    }
}
