//! The runs that are being filled.

use std::sync::Arc;

use hazel_core::RangeLocks;
use parking_lot::Mutex;

use crate::format::geometry::SetKey;
use crate::format::leaf_page::Run;
use crate::map::Bits;
use crate::volume::VolumeState;

pub(crate) struct Runs {
    pub(super) state: Mutex<State>,
    /// On sets. Opening a run may wait for the disk to grow, and the set's next writes must not overtake that.
    pub(super) opening: RangeLocks,
}

pub(super) struct State {
    /// It starts at random, since even the anchor may have been put back.
    pub(super) next_id: u64,
    /// The oldest first.
    pub(super) open: Vec<Open>,
}

pub(super) struct Open {
    pub(super) volume: Arc<VolumeState>,
    pub(super) set: SetKey,
    pub(super) run: Run,
    pub(super) offered: Bits<4>,
    /// How many of those have been applied.
    pub(super) current: usize,
}

impl Runs {
    pub(crate) fn new(entropy: u64) -> Self {
        Self { state: Mutex::new(State { next_id: entropy, open: Vec::new() }), opening: Default::default() }
    }
}
