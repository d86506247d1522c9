//! What an adversary remembers on the `inline` layout: every sector that the disk was ever offered, whole and with
//! its valid stamp, whether it landed or not.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::rc::Rc;

use hazel_core::{Layout, SECTOR_SIZE};

use super::platter::{Bytes, Platter};
use crate::checker::Role;
use crate::executor::Sim;
use crate::plan::Plan;
use crate::totals::Event;

/// A byte of the stamp, for forgeries.
const IN_STAMP: usize = SECTOR_SIZE + 63;

struct Offer {
    block: u64,
    address: (usize, u64),
    bytes: Rc<[u8]>,
    completed: bool,
    trimmed: bool,
    refreshed: bool,
}

/// An old sector, and the place where it would pass for the sector at `address`.
pub(super) struct Replay {
    pub(super) block: u64,
    pub(super) address: (usize, u64),
    pub(super) bytes: Rc<[u8]>,
    pub(super) kinds: Vec<Event>,
}

pub(crate) struct Stamps {
    enabled: bool,
    one_process: bool,
    /// Oldest first.
    offers: Vec<Offer>,
    /// How many of them were made by servers that have ended.
    bygone: usize,
    /// What each sector was last written as.
    newest: BTreeMap<(usize, u64), Bytes>,
}

impl Stamps {
    pub(super) fn new(plan: &Plan) -> Self {
        let enabled = plan.layout == Layout::Inline && plan.faults.hostile_disk;
        Self {
            enabled,
            one_process: plan.one_process,
            offers: Vec::new(),
            bygone: 0,
            newest: BTreeMap::new(),
        }
    }

    /// Takes note of a write, and returns what to pass to [`completed`](Self::completed).
    pub(super) fn offer(&mut self, sim: &Sim, blocks: &[(u64, Role, Rc<[u8]>)]) -> Range<usize> {
        let start = self.offers.len();
        for &(block, role, ref bytes) in blocks {
            let Role::Data(volume, sector) = role else { continue };
            let address = (volume, sector);
            let before = self.newest.insert(address, Bytes::Data(bytes.clone()));
            let refreshed = self.one_process && before.is_some_and(|before| before.is_restamped(bytes));
            if refreshed {
                sim.count(Event::Refresh);
                self.offers
                    .iter_mut()
                    .rfind(|it| it.address == address)
                    .into_iter()
                    .for_each(|old| old.refreshed = true);
            }
            let offer =
                Offer { block, address, bytes: bytes.clone(), completed: false, trimmed: false, refreshed };
            self.offers.extend((self.enabled && bytes.len() > SECTOR_SIZE).then_some(offer));
        }
        start..self.offers.len()
    }

    pub(super) fn completed(&mut self, offers: Range<usize>) {
        self.offers[offers].iter_mut().for_each(|offer| offer.completed = true);
    }

    pub(crate) fn trimmed(&mut self, volume: usize, sectors: &Range<u64>) {
        self.offers
            .iter_mut()
            .for_each(|it| it.trimmed |= it.address.0 == volume && sectors.contains(&it.address.1));
    }

    pub(crate) fn server_ended(&mut self) {
        self.bygone = self.offers.len();
    }

    /// For each block, at most one sector that it does not hold now. The newest are the likeliest to pass.
    pub(super) fn replays(&self, sim: &Sim, platter: &Platter) -> Vec<Replay> {
        let (odds, only_last_run) = (sim.random.pick(&[1, 1, 2, 8]), sim.random.one_in(3));
        let forge = sim.random.one_in(8);
        let offers = &self.offers[..if only_last_run { self.bygone } else { self.offers.len() }];
        let (mut chosen, mut places) = (BTreeMap::new(), BTreeMap::<_, BTreeSet<_>>::new());
        for offer in &self.offers {
            places.entry(offer.address.1).or_default().insert((offer.block, offer.address.0));
        }
        for (index, offer) in offers.iter().enumerate().rev() {
            let (volume, sector) = offer.address;
            // Wherever a sector of that number has been, in any volume.
            for &(block, owner) in &places[&sector] {
                let there = platter.blocks.get(&block);
                let current = there.map_or(&Bytes::Hole, |it| it.current());
                if chosen.contains_key(&block)
                    || there.and_then(|it| it.role).is_some_and(|role| !matches!(role, Role::Data(..)))
                    || current.is_restamped(&offer.bytes)
                    || !sim.random.one_in(odds)
                {
                    continue;
                }
                let kinds = [
                    (true, Event::StampReplayed),
                    (offer.trimmed, Event::TrimmedStampReplayed),
                    (index < self.bygone, Event::CrashedStampReplayed),
                    (!offer.completed, Event::FailedStampReplayed),
                    (offer.refreshed, Event::RefreshedStampReplayed),
                    (owner != volume, Event::ForeignStampReplayed),
                ];
                let kinds =
                    kinds.into_iter().filter_map(|(is, kind)| (is && !forge).then_some(kind)).collect();
                let address = (owner, sector);
                let mut bytes = offer.bytes.to_vec();
                bytes[IN_STAMP] ^= u8::from(forge);
                chosen.insert(block, Replay { block, address, bytes: bytes.into(), kinds });
            }
        }
        chosen.into_values().collect()
    }
}
