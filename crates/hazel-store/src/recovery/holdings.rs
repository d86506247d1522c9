//! An audit of a disk's blocks.

use super::load::{self, Strictness};
use super::{Checked, Scan, assemble, check};
use crate::checkpoint::Comparison;
use crate::format::anchor::AnchorState;
use crate::format::geometry::set_sectors;
use crate::format::journal::Record;
use crate::map::blocks_in_place;
use crate::store::Setup;
use crate::{Budgets, Disk, OpenError};

/// The blocks that an anchor needs on its disk.
#[derive(Debug, Default)]
pub struct Holdings {
    /// Those that its checkpoint names and the free map should list, once for each time that they are named
    /// other than by inheritance.
    pub named: Vec<u64>,
    /// Those that the free map does list.
    pub listed: Vec<u64>,
    /// Those of the root and the free map, the anchored journal's, and those that its records name.
    pub unlisted: Vec<u64>,
    /// Those of all these that are overwritten in place.
    pub in_place: Vec<u64>,
    /// Whether the free map may list more than is named: after damage, and during a migration.
    pub may_leak: bool,
}

impl Holdings {
    /// Reads all metadata that `anchor` vouches for. It changes nothing.
    pub async fn of(disk: impl Disk, anchor: &[u8]) -> Result<Self, OpenError> {
        let anchored = AnchorState::decode(anchor)?;
        let (media, _) = load::media(disk, anchored.device, &anchored.secret).await?;
        let Checked { top, survey, .. } = check(&media, &anchored, &[]).await?;
        let budgets = Budgets { cache: 0, pending: 0, gather: None };
        let setup = Setup {
            anchor: super::salvage::Captured::default(),
            anchored: anchored.clone(),
            budgets,
            entropy: 0,
        };
        let store = assemble(media, setup, &top, top.root.end.get(), survey.end)?;
        top.install(&store, Strictness::Start).await?;

        let (tree, layout) = (store.tree.lock().await, store.media.layout());
        let (named, unlisted) = (tree.table_blocks().collect(), tree.unlisted_blocks().collect());
        let mut holdings = Self { named, unlisted, may_leak: tree.leaks > 0, ..Self::default() };
        for volume in store.table.all() {
            let mut comparison = Comparison::default();
            let counted =
                comparison.against_parent(&store.table, &tree, &volume).for_each(&store.media, |blocks| {
                    holdings.may_leak |= !blocks.is_exact();
                    holdings.named.extend(blocks.own);
                    holdings.unlisted.extend(blocks.doubtful);
                });
            counted.await.map_err(OpenError::Disk)?;
        }
        for key in store.map.pages() {
            let leaves = store.map.with(key, |page| page.leaves().collect::<Vec<_>>()).unwrap_or_default();
            holdings
                .in_place
                .extend(leaves.into_iter().flat_map(|(_, leaf)| blocks_in_place(layout, Some(leaf))));
        }
        store.allocator.lock().set_counting(true);
        holdings
            .listed
            .extend((0..).map_while(|region| store.allocator.lock().unseen(region)).flat_map(|(_, it)| it));

        let mut scan = Scan::new(&store.media, anchored.checkpoint.replay_from, &[]);
        while scan.at.position < anchored.flushed.position
            && let Some(block) = scan.next().await.map_err(OpenError::Disk)?
        {
            holdings.unlisted.push(store.media.geometry.journal_run(block.before.position).start);
            for record in block.records(layout) {
                match record {
                    Record::Write { entries, .. } => {
                        holdings.unlisted.extend(entries.iter().filter_map(|it| it.address.block()))
                    }
                    Record::Place { start, .. } => {
                        holdings.unlisted.extend(start..start + set_sectors(layout));
                        holdings.in_place.extend(start..start + set_sectors(layout));
                    }
                    _ => {}
                }
            }
        }
        Ok(holdings)
    }
}
