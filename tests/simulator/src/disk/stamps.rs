//! What an adversary remembers on the `inline` layout: every sector that the disk was ever offered, whole and with
//! its valid stamp, whether it landed or not.

use std::collections::BTreeMap;
use std::ops::Range;
use std::rc::Rc;

use hazel_core::{Layout, SECTOR_SIZE};

use super::platter::{Bytes, Platter};
use crate::checker::Role;
use crate::executor::Sim;
use crate::plan::{Plan, set_span};
use crate::totals::Event;

const SET: u64 = set_span(Layout::Inline);
/// Setting a bit here makes a sector claim to be newer than any floor.
const TOP_OF_SEQUENCE: usize = SECTOR_SIZE + 35;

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
    /// The volume and set that last wrote to each extent, by its first block.
    owners: BTreeMap<u64, (usize, u64)>,
}

impl Stamps {
    pub(super) fn new(plan: &Plan) -> Self {
        let enabled = plan.layout == Layout::Inline && plan.faults.hostile_disk;
        Self {
            enabled,
            one_process: plan.one_process,
            offers: Vec::new(),
            bygone: 0,
            owners: BTreeMap::new(),
        }
    }

    /// Takes note of a write, and returns what to pass to [`completed`](Self::completed).
    pub(super) fn offer(
        &mut self,
        sim: &Sim,
        blocks: &[(u64, Role, Rc<[u8]>)],
        platter: &Platter,
    ) -> Range<usize> {
        let start = self.offers.len();
        for &(block, role, ref bytes) in blocks {
            let is_there = || platter.blocks.get(&block).is_some_and(|it| it.current().is_restamped(bytes));
            let refreshed = self.one_process && is_there();
            if refreshed {
                sim.count(Event::Refresh);
            }
            match role {
                _ if !self.enabled => {}
                Role::Data(volume, sector) => {
                    self.owners.insert(block - sector % SET, (volume, sector / SET));
                    let address = (volume, sector);
                    if refreshed && let Some(old) = self.offers.iter_mut().rfind(|it| it.address == address) {
                        old.refreshed = true;
                    }
                    let offer = Offer {
                        block,
                        address,
                        bytes: bytes.clone(),
                        completed: false,
                        trimmed: false,
                        refreshed,
                    };
                    self.offers.extend((bytes.len() > SECTOR_SIZE).then_some(offer));
                }
                _ => self.owners.retain(|first, _| !(*first..first + SET).contains(&block)),
            }
        }
        start..self.offers.len()
    }

    pub(super) fn completed(&mut self, offers: Range<usize>) {
        self.offers[offers].iter_mut().for_each(|offer| offer.completed = true);
    }

    pub(super) fn trimmed(&mut self, blocks: &Range<u64>) {
        self.offers.iter_mut().for_each(|offer| offer.trimmed |= blocks.contains(&offer.block));
    }

    pub(crate) fn server_ended(&mut self) {
        self.bygone = self.offers.len();
    }

    /// For each block, at most one sector that it does not hold now. The newest are the likeliest to pass.
    pub(super) fn replays(&self, sim: &Sim, platter: &Platter) -> Vec<Replay> {
        let (odds, only_last_run) = (sim.random.pick(&[1, 1, 2, 8]), sim.random.one_in(3));
        let forge = sim.random.one_in(8);
        let offers = &self.offers[..if only_last_run { self.bygone } else { self.offers.len() }];
        let mut chosen = BTreeMap::new();
        for (index, offer) in offers.iter().enumerate().rev() {
            let (volume, sector) = offer.address;
            // Wherever its set has been, and where it was itself, which may be another volume's by now.
            let fits = |&(&first, &owner): &(&u64, &(usize, u64))| {
                owner == (volume, sector / SET) || (owner.0 != volume && first + sector % SET == offer.block)
            };
            for (first, &(owner, set)) in self.owners.iter().filter(fits) {
                let block = first + sector % SET;
                let current = platter.blocks.get(&block).map_or(&Bytes::Hole, |it| it.current());
                if chosen.contains_key(&block)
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
                let address = (owner, set * SET + sector % SET);
                let mut bytes = offer.bytes.to_vec();
                bytes[TOP_OF_SEQUENCE] |= u8::from(forge);
                chosen.insert(block, Replay { block, address, bytes: bytes.into(), kinds });
            }
        }
        chosen.into_values().collect()
    }
}
