//! A namespace that is being served.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Release};

use hazel_rt::serve::Pool;
use uuid::Uuid;

use super::Listing;
use super::block::Presentation;
use super::health::Health;
use super::pacing::Pacing;

/// What the controllers of a served subsystem share.
pub(super) struct Served {
    pub(super) uuid: Uuid,
    pub(super) metadata_size: u16,
    pub(super) presentation: Presentation,
    pub(super) blocks: AtomicU64,
    pub(super) path_changes: AtomicU64,
    pub(super) listing: Arc<Listing>,
    pub(super) health: Health,
    pub(super) pacing: Pacing,
    /// The share of the target's memory that its I/O queues draw through.
    pub(super) memory: Arc<Pool>,
}

impl Served {
    pub(super) fn blocks(&self) -> u64 {
        self.blocks.load(Acquire)
    }

    /// The size in a host's blocks.
    pub(super) fn lbas(&self) -> u64 {
        self.blocks().saturating_mul(self.presentation.lbas_per_block().into())
    }

    /// How many of a host's blocks are in use.
    pub(super) fn used_lbas(&self) -> u64 {
        self.listing
            .used_blocks
            .load(Acquire)
            .min(self.blocks())
            .saturating_mul(self.presentation.lbas_per_block().into())
    }

    /// How often the path's state has changed. It is optimized while that is even.
    pub(super) fn path_changes(&self) -> u64 {
        self.path_changes.load(Acquire)
    }

    /// Calls must not overlap.
    pub(super) fn set_optimized(&self, is_optimized: bool) {
        self.path_changes
            .fetch_add(u64::from(self.path_changes().is_multiple_of(2) != is_optimized), Release);
    }

    pub(super) fn grow(&self, blocks: u64) {
        self.blocks.fetch_max(blocks, Release);
    }
}
