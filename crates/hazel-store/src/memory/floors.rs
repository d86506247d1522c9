//! The floors of the `inline` layout, which let a sector prove by itself that it is the latest.
//!
//! **The invariant.** If a sector has no pending change, then every stamp that was ever made for another version
//! of it is below its set's floor, or void. A disk is assumed to keep each stamp that it was ever offered.
//!
//! A sector's lock is held from before its record is appended until the change is pending, so its records have
//! rising positions, in whatever order those of its neighbours complete. A stamp then goes stale in one of these
//! ways, and each has its clause:
//!
//! | The stamp's write | Clause |
//! |---|---|
//! | was pending, and a later change replaced it | [`Floors::supersede`] |
//! | was in the set sector, and a fold replaced it | [`fold`] |
//! | was in a set sector or leaf page that is damaged | [`fold_lost`] |
//! | failed, or recovery did not find it on the disk | [`Floors::cancel`] |
//! | was in an extent that replay takes from the set | [`Floors::relocate`] |
//! | is past the end of the journal that recovery found | [`Voids`](crate::format::voids::Voids) |
//!
//! A floor never falls, not even when its set gives up its extent, and raising it early costs only speed. So a
//! checkpoint may store floors that are ahead of its starting point, and replay raises again those that it missed.

use hazel_core::SetSector;

use super::Pending;
use crate::format::leaf_page::FLOORS;

/// How the reads of some sets were proved.
#[derive(Clone, Copy, Default)]
pub(crate) struct Reads {
    pub(crate) all: u64,
    /// Those that needed a set sector from the disk.
    pub(crate) slow: u64,
}

/// The floors of one leaf page's sets, and what they cost.
pub(crate) struct Floors {
    floors: [u64; FLOORS],
    /// For each set, the slow reads that a refresh would have saved, since its floor last rose.
    heat: [u8; FLOORS],
    pub(crate) reads: Reads,
}

impl Floors {
    pub(super) fn new(floors: [u64; FLOORS]) -> Box<Self> {
        Box::new(Self { floors, heat: [0; FLOORS], reads: Reads::default() })
    }

    pub(crate) fn all(&self) -> &[u64] {
        &self.floors
    }

    pub(super) fn raise(&mut self, entry: usize, floor: u64) {
        if floor > self.floors[entry] {
            self.floors[entry] = floor;
            // Refreshing a set that keeps being overwritten would be in vain.
            self.cool(entry);
        }
    }

    /// A later change replaces the pending write at `position`.
    pub(super) fn supersede(&mut self, entry: usize, position: u64) {
        self.raise(entry, position + 1);
    }

    /// Some of the write at `position` does not count.
    pub(super) fn cancel(&mut self, entry: usize, position: u64) {
        self.raise(entry, position + 1);
    }

    /// The record at `position` starts the set afresh in another extent.
    pub(crate) fn relocate(&mut self, entry: usize, position: u64) {
        self.raise(entry, position);
    }

    /// Notes a slow read that a refresh would have saved, and returns how many there were.
    pub(crate) fn warm(&mut self, entry: usize) -> u8 {
        self.heat[entry] = self.heat[entry].saturating_add(1);
        self.heat[entry]
    }

    pub(crate) fn cool(&mut self, entry: usize) {
        self.heat[entry] = 0;
    }
}

/// Prepares `base` to take `changes`, and returns the floor that the set needs from then on.
///
/// Writing a version again replaces nothing. That is what replay, a resend and the refresher do.
pub(crate) fn fold(base: &mut SetSector, changes: &Pending) -> u64 {
    let floor = if changes.replaces_any(base) { base.newest.get() } else { 0 };
    base.newest.set(base.newest.get().max(changes.journal_end));
    floor
}

/// The same for a base that stands in for a lost one, which may have held anything before the journal's `end`.
pub(crate) fn fold_lost(base: &mut SetSector, end: u64) -> u64 {
    base.newest.set(end);
    end
}
