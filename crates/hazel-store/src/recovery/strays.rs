//! The part of a salvage that replays a journal with holes. What freed a place may be missing from it, so the later
//! of two claims to one place wins.

use std::collections::BTreeMap;
use std::io;

use super::replay::{Certain, Survey};
use crate::format::geometry::{Cell, Extent, PageKey, Piece, SetKey, page_sets};
use crate::format::journal::{AuthenticBlock, Placement, Point, Record};
use crate::format::leaf_page::Place;
use crate::media::read_or_give_up;
use crate::{Anchor, Disk, Store};

impl<D: Disk, A: Anchor> Store<D, A> {
    /// Replays the authentic blocks from `start` on, which no chain vouches for, as far as the data bears them
    /// out. `epochs` has the epoch of each by its position.
    pub(super) async fn replay_strays(
        &self,
        epochs: &BTreeMap<u64, u64>,
        start: u64,
        end: Point,
    ) -> io::Result<Survey> {
        let (mut survey, mut epoch, mut owners) = (Survey::new(end), 0, BTreeMap::new());
        let mut cells = BTreeMap::new();
        self.shards.for_each(|key, page| cells.extend([(page.cell(), key)]));
        for (&position, &written_in) in epochs {
            // A block from before the last restart, past where that restart found the end, never took effect.
            epoch = written_in.max(epoch);
            if position < start || written_in < epoch {
                continue;
            }
            let check = |bytes: &_| {
                AuthenticBlock::check(&self.keys, self.geometry.layout, bytes)
                    .filter(|block| block.before.position == position)
            };
            let Some(block) =
                read_or_give_up(&self.disk, self.geometry.journal_run(position).start, check).await?
            else {
                continue;
            };
            survey.note(&block);
            for (_, record) in block.records() {
                if let Record::Write { volume, first, placement, .. } = record {
                    let set = Piece::starting_at(self.geometry.layout, volume, first, 1).set;
                    self.evict_pages(set.page, placement, &mut cells);
                    owners.insert(placement.extent, Some(set));
                    owners.extend(placement.cell.extent().map(|extent| (extent, None)));
                }
            }
            self.replay_block(&block, &survey, &Certain::nothing(), None).await?;
        }
        self.evict_displaced(&owners);
        Ok(survey)
    }

    /// Drops the pages that cannot have existed when a write to page `key` got its `placement`: those of a volume
    /// whose deletion is lost, and those made by records that never took effect. `cells` has each page by its cell.
    fn evict_pages(&self, key: PageKey, placement: Placement, cells: &mut BTreeMap<Cell, PageKey>) {
        let moved = self.shards.with(key, |page| page.cell()).filter(|&cell| cell != placement.cell);
        let taken = cells.get(&placement.cell).is_some_and(|&holder| holder != key).then_some(placement.cell);
        let later = cells.range(placement.extent.directory_cell()..).map(|(&cell, _)| cell);
        let buried: Vec<_> = later.take_while(|cell| cell.extent() == Some(placement.extent)).collect();
        for cell in buried.into_iter().chain(moved).chain(taken) {
            if let Some(page) = cells.remove(&cell).and_then(|gone| self.shards.take(gone)) {
                self.journal.add_pending(page.erase(&self.tree));
            }
        }
        cells.insert(placement.cell, key);
    }

    /// A set whose deallocation is missing from the journal may still name an extent that has a new owner.
    fn evict_displaced(&self, owners: &BTreeMap<Extent, Option<SetKey>>) {
        let mut displaced = Vec::new();
        self.shards.for_each(|key, page| {
            displaced.extend((0..page_sets(key.layout)).map(|entry| SetKey { page: key, entry }).filter(
                |set| {
                    page.placement(set.entry)
                        .and_then(|at| owners.get(&at.extent))
                        .is_some_and(|owner| *owner != Some(*set))
                },
            ));
        });
        for set in displaced {
            self.shards.with(set.page, |page| page.set_place(set.entry, Place::Lost(None), &self.tree));
        }
    }
}
