//! Reads: the current seals from memory or a checked set sector, and the data from the disk.

use std::io;

use hazel_buf::Buf;
use hazel_core::{Access, IoError, SECTOR_SIZE, Seal, SetSector};
use zerocopy::FromZeros;

use super::Volume;
use crate::format::geometry::{Extent, Piece, SetKey};
use crate::format::leaf_page::Place;
use crate::media::read_or_give_up;
use crate::memory::StoredSet;
use crate::{Anchor, Disk, Store};

/// An untracked set has no set sector: all its sectors have data once it has an extent.
pub(super) fn untracked_seal(place: Option<Place>) -> Seal {
    match place {
        None => Seal::UNWRITTEN,
        Some(Place::Lost(_)) => Seal::LOST,
        Some(Place::Blank(_) | Place::Stored(..)) => Seal::new_zeroed(),
    }
}

impl<D: Disk, A: Anchor> Volume<D, A> {
    /// Reads a piece into `buf`, from its sector `at` on.
    pub(super) async fn read_piece(
        &self,
        piece: &Piece,
        seals: &mut [Seal],
        mut buf: Buf,
        at: usize,
    ) -> Result<Buf, IoError> {
        let store = &*self.store;
        let _lock = store.shards.lock(piece.set.page, piece.sectors(), Access::Shared).await;
        let extent = self.seals(piece, seals).await;
        let bytes = |sector: usize| (at + sector) * SECTOR_SIZE;
        if let Some(extent) = extent
            && let Some(first) = seals.iter().position(Seal::has_data)
            && let Some(last) = seals.iter().rposition(Seal::has_data)
        {
            let block = store.geometry.blocks(extent, piece).start + first as u64;
            let result;
            (result, buf) = store.disk.read(block, buf, bytes(first)..bytes(last + 1)).await;
            let sector = piece.sectors().start + first as u64;
            if let Err(error) = result {
                return Err(Box::pin(store.read_error(&error, sector)).await);
            }
        }
        for (sector, _) in seals.iter().enumerate().filter(|(_, seal)| !seal.has_data()) {
            buf[bytes(sector)..bytes(sector + 1)].fill(0);
        }
        Ok(buf)
    }

    /// Fills in a piece's current seals, and returns its extent. On the `inline` layout they have no tags.
    pub(super) async fn seals(&self, piece: &Piece, seals: &mut [Seal]) -> Option<Extent> {
        if self.state().tracked {
            self.store.checked_seals(piece, seals).await
        } else {
            self.store.untracked_seals(piece, seals)
        }
    }
}

impl<D: Disk, A: Anchor> Store<D, A> {
    pub(crate) async fn checked_seals(&self, piece: &Piece, seals: &mut [Seal]) -> Option<Extent> {
        match self.seals_in_memory(piece, None, seals) {
            Ok(extent) => extent,
            Err(_) => Box::pin(self.seals_from_disk(piece, seals)).await,
        }
    }

    /// Fills in a piece's seals and returns its extent, or names the set sector that it needs.
    fn seals_in_memory(
        &self,
        piece: &Piece,
        loaded: Option<(StoredSet, Option<&SetSector>)>,
        seals: &mut [Seal],
    ) -> Result<Option<Extent>, StoredSet> {
        let found = self.shards.with(piece.set.page, |page| {
            page.seals(piece, &self.tree, loaded, seals)?;
            Ok(page.place(piece.set.entry).and_then(Place::extent))
        });
        found.unwrap_or_else(|| {
            seals.fill(Seal::UNWRITTEN);
            Ok(None)
        })
    }

    async fn seals_from_disk(&self, piece: &Piece, seals: &mut [Seal]) -> Option<Extent> {
        let _loading = self.shards.lock_loading(piece.set).await;
        let mut loaded: Option<(StoredSet, Option<Box<SetSector>>)> = None;
        // A checkpoint may replace the set sector while it is being read. That shows as another one being
        // needed, and so is never taken for damage.
        let extent = loop {
            let at_hand = loaded.as_ref().map(|(stored, sector)| (*stored, sector.as_deref()));
            match self.seals_in_memory(piece, at_hand, seals) {
                Ok(extent) => break extent,
                // Once the store has stopped, the caller drops whatever this finds.
                Err(stored) => {
                    let read =
                        self.journal.vital_to_cache("reading a set sector", self.load_set(stored).await);
                    loaded = Some((stored, read.unwrap_or(None)));
                }
            }
        };
        // Only now, since the cache may evict it at once.
        if let Some((stored, Some(sector))) = loaded {
            self.cache_set(piece.set, stored, sector);
        }
        extent
    }

    pub(crate) fn untracked_seals(&self, piece: &Piece, seals: &mut [Seal]) -> Option<Extent> {
        let place = self.shards.with(piece.set.page, |page| page.place(piece.set.entry)).flatten();
        seals.fill(untracked_seal(place));
        place.and_then(Place::extent)
    }

    /// Reads a set sector, and returns it only if it matches its leaf. It fails if the whole disk does.
    pub(crate) async fn load_set(&self, stored: StoredSet) -> io::Result<Option<Box<SetSector>>> {
        let check = |block: &[u8; SECTOR_SIZE]| {
            let sector: &SetSector = zerocopy::transmute_ref!(block);
            (self.tree.hash_block(block) == stored.leaf).then(|| Box::new(sector.clone()))
        };
        read_or_give_up(&self.disk, self.geometry.set_sector(stored.extent, stored.slot), check).await
    }

    pub(crate) fn cache_set(&self, set: SetKey, stored: StoredSet, sector: Box<SetSector>) {
        if self.cache.is_enabled()
            && self.shards.with(set.page, |page| page.cache(set.entry, stored, sector, &self.tree))
                == Some(true)
        {
            self.cache.admit(set, &self.shards);
        }
    }
}
