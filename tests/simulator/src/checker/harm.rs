//! What each fault of the disk is allowed to cost.

use std::collections::BTreeSet;
use std::ops::Range;

use hazel_core::Protection;

use super::sector::{Sector, Tick, Value};
use super::{Checker, State};
use crate::plan::{is_untracked, page_span, set_span};

const EVERYTHING: Range<u64> = 0..u64::MAX;

/// What a block was last written as, judged by its bytes. The numbers are a volume and a place in it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Role {
    Data(usize, u64),
    Set(usize, u64),
    Page(usize, u64),
    /// Marks a sector of an untracked set as lost.
    Filler,
    Journal,
    /// The header, the ring, or a block of the tree above the leaf pages.
    Root,
}

impl Role {
    /// Whether harm to it may cost the whole disk.
    pub(crate) fn is_vital(self) -> bool {
        matches!(self, Self::Journal | Self::Root)
    }
}

#[derive(Default)]
pub(super) struct Harm {
    /// Whether the next recovery may find unflushed changes undone.
    setback: bool,
    /// What was tampered with since the last recovery. Some of it shows only at the next.
    tampered: BTreeSet<Role>,
    last_tampering: Tick,
    journal_ever_tampered: bool,
    may_refuse: bool,
    must_refuse: bool,
    pub(super) short_of_space: bool,
    /// Since `hazel-local` started.
    pub(super) recovered_in_place: bool,
}

impl State {
    fn damage(&mut self, volume: usize, sectors: Range<u64>, now: Tick, which: impl Fn(&Sector) -> bool) {
        self.last_serial += 1;
        let serial = self.last_serial;
        for sector in self.volumes[volume].each(&sectors).filter(|sector| which(sector)) {
            sector.begin(serial, Value::Damaged, now).end(serial, now, false);
        }
    }

    fn damage_all(&mut self, protection: Protection, now: Tick, which: impl Fn(&Sector) -> bool) {
        for volume in 0..self.volumes.len() {
            if self.volumes[volume].protection == protection {
                self.damage(volume, EVERYTHING, now, &which);
            }
        }
    }

    /// An untracked set shows whatever its blocks hold, also those that were last written as something else.
    fn damage_untracked(&mut self, now: Tick) {
        for protection in [Protection::None, Protection::Integrity] {
            if is_untracked(self.layout, protection) {
                self.damage_all(protection, now, |_| true);
            }
        }
    }

    /// The volume and the sectors that a block describes.
    fn described(&self, role: Role) -> Option<(usize, Range<u64>)> {
        let (volume, index, span) = match role {
            Role::Data(volume, sector) => (volume, sector, 1),
            Role::Set(volume, set) => (volume, set, set_span(self.layout)),
            Role::Page(volume, page) => (volume, page, page_span(self.layout)),
            Role::Filler | Role::Journal | Role::Root => return None,
        };
        Some((volume, index * span..(index + 1) * span))
    }

    /// Damages those sectors, in every volume that may share the block.
    fn damage_described(&mut self, role: Role, now: Tick) {
        let Some((volume, sectors)) = self.described(role) else { return };
        for volume in if self.has_snapshots { 0..self.volumes.len() } else { volume..volume + 1 } {
            self.damage(volume, sectors.clone(), now, |_| true);
        }
    }

    /// The sectors of the leaf pages that may be damaged on the disk while memory still has them whole.
    pub(super) fn under_tampered_pages(&self) -> Vec<Range<u64>> {
        let pages = self.harm.tampered.iter().filter(|role| matches!(role, Role::Page(..)));
        pages.filter_map(|&role| Some(self.described(role)?.1)).collect()
    }

    /// Only `freshness` anchors its flushes, so only there is a cut journal sure to be refused as a whole.
    pub(super) fn may_go_back(&self, volume: usize) -> bool {
        self.harm.journal_ever_tampered && self.volumes[volume].protection != Protection::Freshness
    }
}

impl Checker {
    pub(crate) fn power_was_cut(&self) {
        self.state.borrow_mut().harm.setback = true;
    }

    pub(crate) fn space_is_short(&self, short: bool) {
        self.state.borrow_mut().harm.short_of_space = short;
    }

    /// A failed flush has thrown away a completed change to a block.
    pub(crate) fn disk_dropped(&self, role: Option<Role>) {
        let (state, now) = (&mut *self.state.borrow_mut(), self.sim.tick());
        state.harm.setback = true;
        if let Some(role @ Role::Data(volume, _)) = role
            && state.volumes[volume].protection != Protection::None
        {
            state.damage_described(role, now);
        } else if state.one_process {
            // Nothing resends on this hop, and no seal shows what is missing.
            state.damage_all(Protection::None, now, Sector::has_unflushed_change);
        }
    }

    pub(crate) fn resend_was_refused(&self, volume: usize, sectors: Range<u64>) {
        self.state.borrow_mut().volumes[volume].refused_resends.push((self.sim.tick(), sectors));
    }

    pub(crate) fn tampered_with(&self, role: Role) {
        let (state, now) = (&mut *self.state.borrow_mut(), self.sim.tick());
        state.damage_described(role, now);
        state.damage_untracked(now);
        if let Some((_, sectors)) = state.described(role) {
            state.snapshots.damage(&sectors);
        }
        state.snapshots.may_lack_nodes |= role == Role::Root;
        let harm = &mut state.harm;
        harm.tampered.insert(role);
        (harm.setback, harm.last_tampering, harm.must_refuse) = (true, now, false);
        harm.may_refuse |= role.is_vital();
        harm.journal_ever_tampered |= role == Role::Journal;
    }

    /// While no server ran, the whole disk went back to what it held at `then`.
    pub(crate) fn rolled_back(&self, then: Tick) {
        let state = &mut *self.state.borrow_mut();
        let mut fresh = state.volumes.iter().filter(|volume| volume.protection == Protection::Freshness);
        state.harm.must_refuse = fresh.any(|volume| volume.newest_flushed_write > then);
    }

    /// While no server ran, the disk was blanked or lost its end.
    pub(crate) fn wiped(&self) {
        self.tampered_with(Role::Root);
        self.state.borrow_mut().harm.must_refuse = true;
    }

    /// The header, the top of the tree and the journal are genuine again.
    pub(crate) fn vitals_restored(&self) {
        let harm = &mut self.state.borrow_mut().harm;
        (harm.may_refuse, harm.must_refuse) = (false, false);
    }

    /// For a disk that holds one of several copies: whether any fault so far could have cost it this sector.
    pub(crate) fn may_be_harmed(&self, sector: u64) -> bool {
        let state = self.state.borrow();
        let volume = &state.volumes[0];
        volume.is_damaged(sector, 0)
            || state.harm.journal_ever_tampered
            || state.glitches.failed_reads > 0
            || volume.refused_resends.iter().any(|(_, sectors)| sectors.contains(&sector))
    }

    pub(crate) fn may_refuse_disk(&self) -> bool {
        self.state.borrow().harm.may_refuse
    }

    pub(crate) fn may_fail_volume(&self, volume: usize) -> bool {
        self.state.borrow().may_go_back(volume)
    }

    /// A recovery that began at `began` has accepted the disk.
    pub(crate) fn recovered(&self, began: Tick, in_place: bool) {
        let (state, now) = (&mut *self.state.borrow_mut(), self.sim.tick());
        state.harm.recovered_in_place |= in_place;
        if state.harm.must_refuse {
            self.sim
                .fail("a missed alarm: a disk that was rolled back, blank or truncated was accepted".into());
        }
        for role in state.harm.tampered.clone() {
            match role {
                Role::Page(..) => state.damage_described(role, now),
                // The journal describes what is not anchored yet.
                Role::Journal => {
                    state.damage_all(Protection::Freshness, now, Sector::has_unflushed_change);
                    state.damage_all(Protection::Integrity, now, |_| true);
                }
                Role::Data(..) | Role::Set(..) | Role::Filler | Role::Root => {}
            }
        }
        if !state.harm.tampered.is_empty() {
            state.damage_untracked(now);
        }
        if state.harm.setback {
            for volume in &mut state.volumes {
                (volume.last_setback, volume.caught_up) = (now, false);
                volume.sectors.values_mut().for_each(Sector::set_back);
            }
        }
        let harm = &mut state.harm;
        if harm.last_tampering < began {
            harm.tampered.clear();
            (harm.setback, harm.may_refuse) = (false, false);
        }
    }
}
