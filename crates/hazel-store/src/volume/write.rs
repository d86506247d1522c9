//! Writes: the journal first, then the data, then the pending list. Nothing is read and nothing is hashed
//! into the tree.

use hazel_buf::SharedBuf;
use hazel_core::{Access, IoError, MAX_TRANSFER, SECTOR_SIZE, Seal};
use zerocopy::FromZeros;

use super::Volume;
use crate::format::geometry::{Piece, SetKey};
use crate::format::journal::{Placement, Record, WriteEntry};
use crate::journal::{Admission, Durable};
use crate::recovery::missing_sectors;

use crate::{Anchor, Disk, Fault};

pub(crate) fn write_entries(data: &[u8], seals: &[Seal]) -> [WriteEntry; MAX_TRANSFER] {
    let mut entries = [WriteEntry::new_zeroed(); MAX_TRANSFER];
    for ((entry, seal), sector) in entries.iter_mut().zip(seals).zip(data.as_chunks::<SECTOR_SIZE>().0) {
        entry.seal = *seal;
        entry.prefix.copy_from_slice(&sector[..8]);
    }
    entries
}

impl<D: Disk, A: Anchor> Volume<D, A> {
    pub(super) async fn write_piece(
        &self,
        piece: Piece,
        data: SharedBuf,
        seals: &[Seal],
    ) -> Result<(), IoError> {
        let mut reclaimed = false;
        loop {
            let result = if self.state().tracked {
                self.write_tracked(&piece, &data, seals).await
            } else {
                self.write_untracked(&piece, &data, seals).await
            };
            // Deallocated sets give their extents back only at a checkpoint, and those are lazy.
            if result != Err(IoError::NoSpace) || reclaimed {
                return result;
            }
            Box::pin(self.store.reclaim()).await?;
            reclaimed = true;
        }
    }

    async fn write_tracked(&self, piece: &Piece, data: &SharedBuf, seals: &[Seal]) -> Result<(), IoError> {
        let (store, set) = (&*self.store, piece.set);
        let admission = store.journal.admit().await?;
        let _lock = store.shards.lock(set.page, piece.sectors(), Access::Exclusive).await;
        let placement = match store.placement(set) {
            Some(placement) => placement,
            None => Box::pin(store.place(set, self.state())).await?,
        };
        let committing = {
            let entries = &write_entries(data, seals)[..seals.len()];
            store.log(
                &admission,
                &Record::Write { volume: set.page.volume, first: piece.sectors().start, placement, entries },
            )
        };
        let record = committing.await?;

        let block = store.geometry.blocks(placement.extent, piece).start;
        let position = record.id().position;
        let written = if self.is_inline() {
            // Boxed, or every write would carry room for metadata.
            Box::pin(store.write_stamped(piece, block, position, data.clone(), seals)).await
        } else {
            store.disk.write(block, data.clone()).await
        };
        let (missing, cancel) = match written {
            Ok(()) => (0, None),
            Err(_) => Box::pin(self.cancel_missing(&admission, &record, block, data, seals)).await?,
        };
        let growth = store.shards.with_new(set.page, placement.cell, |page| {
            page.write(piece, position, seals.iter().copied(), missing)
        });
        self.finish(record, cancel, growth);
        store.check_change(written).await
    }

    /// After a failed write, finds out which sectors kept their old data, and says so in the journal.
    async fn cancel_missing(
        &self,
        admission: &Admission<'_>,
        write: &Durable,
        block: u64,
        data: &[u8],
        seals: &[Seal],
    ) -> Result<(u32, Option<Durable>), Fault> {
        let sectors =
            missing_sectors(&self.store.disk, block, &write_entries(data, seals)[..seals.len()]).await;
        let sectors = self.store.journal.vital("reading back a failed write", sectors)?;
        let cancel = self.store.log(admission, &Record::Cancel { write: write.id(), sectors }).await?;
        Ok((sectors, Some(cancel)))
    }

    async fn write_untracked(&self, piece: &Piece, data: &SharedBuf, seals: &[Seal]) -> Result<(), IoError> {
        let store = &*self.store;
        // Shared is enough with no seal to keep in step. It waits only for a placement under way.
        let access = if self.is_inline() { Access::Exclusive } else { Access::Shared };
        loop {
            let lock = store.shards.lock(piece.set.page, piece.sectors(), access).await;
            store.journal.check()?;
            if let Some(Placement { extent, .. }) = store.placement(piece.set) {
                let block = store.geometry.blocks(extent, piece).start;
                let written = if self.is_inline() {
                    Box::pin(store.write_unstamped(block, data.clone(), seals)).await
                } else {
                    store.disk.write(block, data.clone()).await
                };
                return store.check_change(written).await;
            }
            drop(lock);
            Box::pin(self.place_ahead(piece.set)).await?;
        }
    }

    /// Places a set and journals that, for a change that has no write record to say it.
    pub(super) async fn place_ahead(&self, set: SetKey) -> Result<(), IoError> {
        let (store, sectors) = (&*self.store, set.whole().sectors());
        let admission = store.journal.admit().await?;
        let _lock = store.shards.lock(set.page, sectors.clone(), Access::Exclusive).await;
        if store.placement(set).is_none() {
            let placement = store.place(set, self.state()).await?;
            let record =
                Record::Write { volume: set.page.volume, first: sectors.start, placement, entries: &[] };
            let record = store.log(&admission, &record).await?;
            let growth = store.shards.with_new(set.page, placement.cell, |page| {
                if self.state().tracked {
                    page.write(&set.whole(), record.id().position, std::iter::empty(), 0)
                } else {
                    0
                }
            });
            self.finish(record, None, growth);
        }
        Ok(())
    }
}
