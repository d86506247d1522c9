//! Gives sets and leaf pages their places on the disk.
//!
//! Everything that a checkpoint will write is reserved here first, so a full disk can fail a tenant's write
//! but never a checkpoint or a recovery.

use std::collections::BTreeSet;

use hazel_core::{IoError, Protection};

use crate::format::geometry::{Cell, Extent, GROUP_EXTENTS, SetKey};
use crate::format::journal::Placement;
use crate::format::leaf_page::Place;

use crate::memory::{Page, Shards};
use crate::volume::VolumeState;
use crate::{Anchor, Disk, Store};

/// The free lists. They are not stored: whatever no page refers to is free.
pub(crate) struct Space {
    /// How many extents the disk has grown to hold, with their slots reserved.
    pub(crate) extents: u32,
    free: BTreeSet<Extent>,
    free_cells: BTreeSet<Cell>,
}

impl Space {
    /// A damaged page hides which extents it uses, so while there is one, none of the old ones is handed out.
    pub(crate) fn survey(shards: &Shards, extents: u32) -> Self {
        let mut reuse = true;
        let mut used = vec![false; extents as usize];
        let mut cells = BTreeSet::new();
        shards.for_each(|_, page| {
            cells.insert(page.cell());
            reuse &= !page.is_stand_in();
            for extent in page.extents().chain(page.cell().extent()) {
                used.get_mut(extent.0 as usize).into_iter().for_each(|used| *used = true);
            }
        });
        let holders: BTreeSet<_> = cells.iter().filter_map(|cell| cell.extent()).collect();
        Self {
            extents,
            free: (0..extents).filter(|&extent| reuse && !used[extent as usize]).map(Extent).collect(),
            free_cells: holders
                .into_iter()
                .flat_map(Extent::page_cells)
                .filter(|cell| !cells.contains(cell))
                .collect(),
        }
    }

    /// Takes back extents that the anchored checkpoint does not refer to.
    pub(crate) fn release(&mut self, extents: impl IntoIterator<Item = Extent>) {
        self.free.extend(extents);
    }

    /// The same for cells.
    pub(crate) fn release_cells(&mut self, cells: impl IntoIterator<Item = Cell>) {
        self.free_cells.extend(cells);
    }
}

impl<D: Disk, A: Anchor> Store<D, A> {
    /// How many of the disk's blocks are taken, by the journal and metadata too.
    pub async fn used_blocks(&self) -> u64 {
        let space = self.space.lock().await;
        self.geometry.end_of(space.extents.saturating_sub(space.free.len().try_into().unwrap_or(u32::MAX)))
    }

    pub(crate) fn placement(&self, set: SetKey) -> Option<Placement> {
        self.shards.with(set.page, |page| page.placement(set.entry)).flatten()
    }

    /// Gives a set an extent, unless it has one. The caller holds a lock on some of its sectors.
    pub(crate) async fn place(&self, set: SetKey, volume: &VolumeState) -> Result<Placement, IoError> {
        volume.check_open()?;
        let mut space = self.space.lock().await;
        if let Some(placement) = self.placement(set) {
            return Ok(placement);
        }
        let cell = match self.shards.with(set.page, |page| page.cell()) {
            Some(cell) => cell,
            None => self.spare_cell(&mut space).await?,
        };
        let extent = self.spare_extent(&mut space).await?;
        let was_lost = self.shards.with(set.page, |page| page.place(set.entry)).flatten().is_some();
        // An untracked set has no set sector to say which sectors are unwritten or lost, so they say it themselves.
        if !volume.tracked {
            let blocks = self.geometry.data(extent);
            let filled = match volume.protection {
                Protection::Integrity if was_lost => self.mark_lost(blocks).await,
                _ => self.disk.zero(blocks).await,
            };
            self.check_change(filled).await?;
            self.flush_disk().await?;
        }
        space.free_cells.remove(&cell);
        space.free.remove(&extent);
        let assign = |page: &mut Page| {
            let lost = volume.tracked && was_lost;
            page.set_place(
                set.entry,
                if lost { Place::Lost(Some(extent)) } else { Place::Blank(extent) },
                &self.tree,
            );
            Placement { extent, cell, lost }
        };
        Ok(self.shards.with_new(set.page, cell, assign))
    }

    /// A free cell, which stays on its list.
    async fn spare_cell(&self, space: &mut Space) -> Result<Cell, IoError> {
        loop {
            if let Some(&cell) = space.free_cells.first() {
                return Ok(cell);
            }
            let extent = self.spare_extent(space).await?;
            self.check_change(self.disk.reserve(self.geometry.data(extent)).await).await?;
            self.flush_disk().await?;
            space.free.remove(&extent);
            space.free_cells.extend(extent.page_cells());
        }
    }

    /// The lowest free extent, which stays on its list.
    async fn spare_extent(&self, space: &mut Space) -> Result<Extent, IoError> {
        loop {
            if let Some(&extent) = space.free.first() {
                return Ok(extent);
            }
            self.grow(space).await?;
        }
    }

    /// Adds the rest of a group, or as much of it as the disk can hold.
    async fn grow(&self, space: &mut Space) -> Result<(), IoError> {
        let capacity = self.check_change(self.disk.capacity()).await?;
        let old = space.extents;
        let group_end = (old / GROUP_EXTENTS + 1).saturating_mul(GROUP_EXTENTS);
        let last = (old..group_end)
            .rfind(|&last| self.geometry.end_of(last + 1) <= capacity)
            .ok_or(IoError::NoSpace)?;
        self.check_change(self.disk.grow(self.geometry.end_of(last + 1)).await).await?;
        self.check_change(self.disk.reserve(self.geometry.group_slots(Extent(last))).await).await?;
        // A record must never name an extent that a power cut could take away again.
        self.flush_disk().await?;
        space.extents = last + 1;
        space.free.extend((old..=last).map(Extent));
        Ok(())
    }
}
