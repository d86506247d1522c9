//! What each sector of a mirrored volume may hold. No two requests that overlap are under way at once.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use crate::checker::Content;

struct Sector {
    /// What the last acknowledged change wrote, and each that has failed since.
    allowed: Vec<Content>,
    /// What a loss of unflushed writes may bring back, each with the time at which it was replaced.
    unflushed: Vec<(Content, u64)>,
    /// When a change last failed. A resend may undo it even after it was read, until a flush or a new gateway.
    failed: Option<u64>,
    /// The gateway that has a request for it, and what that writes.
    busy: Option<(usize, Option<Content>)>,
}

pub(super) struct Ledger(BTreeMap<u64, Sector>);

impl Ledger {
    pub(super) fn new(sectors: impl Iterator<Item = u64>) -> Self {
        let blank =
            || Sector { allowed: vec![Content::Zeroes], unflushed: Vec::new(), failed: None, busy: None };
        Self(sectors.map(|sector| (sector, blank())).collect())
    }

    pub(super) fn sectors(&self) -> impl Iterator<Item = u64> {
        self.0.keys().copied()
    }

    fn each(&mut self, sectors: &Range<u64>) -> impl Iterator<Item = &mut Sector> {
        self.0.range_mut(sectors.clone()).map(|(_, sector)| sector)
    }

    /// Returns false if another request has any of these sectors.
    pub(super) fn begin(&mut self, gateway: usize, sectors: &Range<u64>, change: Option<Content>) -> bool {
        let is_free = self.each(sectors).all(|sector| sector.busy.is_none());
        self.each(sectors).filter(|_| is_free).for_each(|sector| sector.busy = Some((gateway, change)));
        is_free
    }

    pub(super) fn end(&mut self, sectors: &Range<u64>, is_acknowledged: bool, now: u64) {
        for sector in self.each(sectors) {
            let Some((_, Some(content))) = sector.busy.take() else { continue };
            if is_acknowledged {
                sector.unflushed.extend(sector.allowed.drain(..).map(|old| (old, now)));
            }
            sector.allowed.push(content);
            sector.failed = (!is_acknowledged).then_some(now);
        }
    }

    /// Checks what a read has found, which must stay from then on.
    pub(super) fn observe(&mut self, number: u64, content: Content, now: u64) -> Result<(), String> {
        let sector = self.0.get_mut(&number).expect("hosts stay in their windows");
        if !sector.allowed.contains(&content) {
            return Err(format!(
                "a wrong read: sector {number} is {content:?}, not one of {:?}",
                sector.allowed
            ));
        }
        if sector.failed.is_none() {
            let others = std::mem::replace(&mut sector.allowed, vec![content]).into_iter();
            sector.unflushed.extend(others.filter(|other| *other != content).map(|other| (other, now)));
        }
        Ok(())
    }

    /// A flush that began at this time has succeeded.
    pub(super) fn flushed(&mut self, began: u64) {
        for sector in self.0.values_mut() {
            sector.unflushed.retain(|(_, replaced)| *replaced > began);
            sector.failed.take_if(|failed| *failed < began);
        }
    }

    pub(super) fn accept_loss(&mut self) {
        for sector in self.0.values_mut() {
            sector.allowed.extend(sector.unflushed.iter().map(|(content, _)| *content));
        }
    }

    /// Fails the requests of a gateway that has died.
    pub(super) fn lose_gateway(&mut self, gateway: usize, now: u64) {
        let own = self.0.iter().filter(|(_, sector)| sector.busy.is_some_and(|(owner, _)| owner == gateway));
        for sector in own.map(|(sector, _)| *sector).collect::<BTreeSet<_>>() {
            self.end(&(sector..sector + 1), false, now);
        }
    }

    /// A new gateway has the volume. Whatever failed before has landed by now, or never will.
    pub(super) fn opened(&mut self) {
        self.0.values_mut().for_each(|sector| sector.failed = None);
    }
}
