//! The store's side of a scrub: checking metadata on the disk against memory, and repairing it from there.

use hazel_buf::Buf;
use hazel_core::{
    Inspect, IoError, Layout, Query, SECTOR_SIZE, Seal, SealSource, SetReport, SetSector, Usage,
};
use zerocopy::{FromZeros, IntoBytes};

use super::Volume;
use crate::format::geometry::{Extent, HEADER_BLOCKS, PageKey, Piece, SetKey, Slot};
use crate::format::header;
use crate::format::journal::{AuthenticBlock, Record};
use crate::format::leaf_page::{LeafPage, Place};
use crate::format::stamp::own_seal;
use crate::media::{read_blocks, read_checked, read_mirrored, read_sectors, write_mirrored};
use crate::memory::Page;
use crate::recovery::{Scan, for_each_block, read_directory};
use crate::{Anchor, Disk, Store};

impl<D: Disk, A: Anchor> Inspect for Volume<D, A> {
    async fn inspect(&self, query: Query) -> Result<Buf, IoError> {
        let (store, volume) = (&*self.store, self.state().number);
        let answer = match query {
            Query::Usage => Buf::copy_from(store.usage(volume, self.spec().sectors).await.as_bytes()),
            Query::NextSet(from) => Buf::copy_from(self.scrub_set(from).await.as_bytes()),
            Query::Metadata => Buf::copy_from(&store.scrub_shared_metadata().await?.to_le_bytes()),
            Query::OlderSeals { first, count, source } => {
                let (piece, None) = self.pieces(first, count.into())? else {
                    return Err(IoError::OutOfRange);
                };
                Buf::copy_from(store.older_seals(&piece, source).await.as_bytes())
            }
        };
        store.journal.check()?;
        Ok(answer)
    }
}

impl<D: Disk, A: Anchor> Volume<D, A> {
    async fn scrub_set(&self, from: u64) -> SetReport {
        let (store, mut report) = (&*self.store, SetReport::new_zeroed());
        let Some(set) = store.next_set(self.state().number, from, self.spec().sectors) else { return report };
        let first_of_page = store.shards.with(set.page, |page| page.next_placed(0)) == Some(Some(set.entry));
        let bad_page = first_of_page && !store.scrub_page(set.page).await;
        report.bad_blocks.set(u64::from(bad_page) + u64::from(!store.scrub_set_sector(set).await));

        let (piece, mut seals) = (set.whole(), vec![Seal::LOST; self.layout().set_sectors()]);
        self.seals(&piece, &mut seals).await;
        let sectors = piece.sectors().start..piece.sectors().end.min(self.spec().sectors);
        for (index, _) in
            seals.iter().zip(sectors.clone()).enumerate().filter(|(_, (seal, _))| **seal != Seal::UNWRITTEN)
        {
            report.written[index / 8] |= 1 << (index % 8);
        }
        report.first.set(sectors.start);
        report.sectors.set(sectors.end - sectors.start);
        report
    }
}

impl<D: Disk, A: Anchor> Store<D, A> {
    async fn usage(&self, volume: u32, sectors: u64) -> Usage {
        let (mut sets, mut reads, mut slow, layout) = (0, 0, 0, self.geometry.layout);
        self.shards.for_each(|key, page| {
            if key.volume == volume {
                sets += page.placed();
                reads += page.reads().all;
                slow += page.reads().slow;
            }
        });
        let record = self.rounds.lock().await.anchored.salvages;
        Usage {
            sectors: sectors.into(),
            allocated: ((sets * layout.set_sectors()) as u64).into(),
            fast_reads: (reads - slow).into(),
            slow_reads: slow.into(),
            layout: layout.code(),
            salvages: record.count.into(),
            salvaged_at: record.last.into(),
        }
    }

    /// The first touched set that has sectors in `from..end`.
    pub(crate) fn next_set(&self, volume: u32, mut from: u64, end: u64) -> Option<SetKey> {
        while from < end {
            let wanted = Piece::starting_at(self.geometry.layout, volume, from, 1).set;
            let key = self.shards.first_page_from(wanted.page)?;
            let start = if key == wanted.page { wanted.entry } else { 0 };
            if let Some(entry) = self.shards.with(key, |page| page.next_placed(start)).flatten() {
                return Some(SetKey { page: key, entry }).filter(|set| set.whole().sectors().start < end);
            }
            from = key.clip(&(0..end)).end;
        }
        None
    }

    /// Returns whether the disk's copy is good. A bad one is rewritten at the next checkpoint, if it is cached.
    async fn scrub_set_sector(&self, set: SetKey) -> bool {
        let current = || self.shards.with(set.page, |page| page.stored(set.entry, &self.tree)).flatten();
        while let Some(stored) = current() {
            if self.scrubbed(self.load_set(stored).await).await.is_some() {
                break;
            }
            // Otherwise a checkpoint has just replaced it.
            if current() == Some(stored) {
                let growth = self.shards.with(set.page, |page| page.rescue(set.entry));
                self.journal.add_pending(growth.unwrap_or(0));
                return false;
            }
        }
        true
    }

    /// Returns whether both mirrors are good. If not, the next checkpoint rewrites them from memory.
    async fn scrub_page(&self, key: PageKey) -> bool {
        if self.page_is_whole(key).await {
            return true;
        }
        // During a checkpoint, a page's slot and digest belong to different versions.
        let _no_checkpoint = self.checkpointing.lock().await;
        let whole = self.page_is_whole(key).await;
        if !whole {
            self.shards.with(key, Page::rewrite);
        }
        whole
    }

    async fn page_is_whole(&self, key: PageKey) -> bool {
        let Some((cell, Some(slot))) = self.shards.with(key, |page| (page.cell(), page.slot())) else {
            return true;
        };
        let digest = self.tree.page_digest(cell.number());
        let found = read_mirrored(&self.disk, self.geometry.mirrors(cell, slot), |block| {
            LeafPage::check(key.layout, &self.tree, digest, block)
        });
        self.scrubbed(found.await).await.is_some_and(|found| !found.degraded)
    }

    /// Checks the header, the directory and the journal, and counts those that are damaged. A checkpoint then
    /// replaces the last two, and whatever else was marked for rewriting.
    async fn scrub_shared_metadata(&self) -> Result<u64, IoError> {
        let no_checkpoint = self.checkpointing.lock().await;
        let checkpoint = self.rounds.lock().await.anchored.checkpoint;

        let good_header = header::encode(&self.keys, self.device, self.geometry);
        let found =
            read_mirrored(&self.disk, HEADER_BLOCKS, |block| (*block == good_header).then_some(())).await;
        let bad_header = self.scrubbed(found).await.is_none_or(|found| found.degraded);
        self.journal.check()?;
        if bad_header {
            write_mirrored(&self.disk, HEADER_BLOCKS, &good_header)
                .await
                .map_err(|_| IoError::WriteFailed)?;
        }
        let found = read_directory(&self.disk, &self.keys, self.geometry, checkpoint).await;
        let bad_directory = !found.is_ok_and(|found| !found.degraded);
        let (end, mut scan) = (
            self.journal.durable(),
            Scan::new(&self.disk, &self.keys, self.geometry, checkpoint.replay_from),
        );
        while scan.at.position < end && self.scrubbed(scan.next().await).await.is_some() {}
        let bad_journal = scan.at.position < end;

        drop(no_checkpoint);
        self.checkpoint(bad_directory).await?;
        Ok([bad_header, bad_directory, bad_journal].into_iter().map(u64::from).sum())
    }

    /// Seals that the sectors of a piece may once have had. Nothing here is checked.
    pub(crate) async fn older_seals(&self, piece: &Piece, source: SealSource) -> Vec<Seal> {
        let place = self.shards.with(piece.set.page, |page| page.place(piece.set.entry)).flatten();
        let found = match (place.and_then(Place::extent), source, self.geometry.layout) {
            (Some(extent), SealSource::Journal, _) => self.seals_in_journal(extent, piece).await,
            (Some(extent), SealSource::FirstSlot, Layout::Plain) => {
                self.seals_in_slot(extent, Slot::A, piece).await
            }
            (Some(extent), SealSource::SecondSlot, Layout::Plain) => {
                self.seals_in_slot(extent, Slot::B, piece).await
            }
            (Some(extent), SealSource::FirstSlot, Layout::Inline) => self.own_seals(extent, piece).await,
            (Some(_), SealSource::SecondSlot, Layout::Inline) | (None, ..) => None,
        };
        found.unwrap_or_else(|| vec![Seal::LOST; piece.within.len()])
    }

    async fn seals_in_slot(&self, extent: Extent, slot: Slot, piece: &Piece) -> Option<Vec<Seal>> {
        let seals = |block: &[u8; SECTOR_SIZE]| {
            let sector: &SetSector = zerocopy::transmute_ref!(block);
            Some(piece.within.clone().map(|index| sector.seal(index)).collect())
        };
        read_checked(&self.disk, self.geometry.set_sector(extent, slot), seals).await.ok()?
    }

    async fn own_seals(&self, extent: Extent, piece: &Piece) -> Option<Vec<Seal>> {
        let block = self.geometry.blocks(extent, piece).start;
        let (_, metadata) = read_sectors(&self.disk, Layout::Inline, block, piece.within.len()).await.ok()?;
        Some(metadata.iter().map(own_seal).collect())
    }

    /// For each sector of the piece, the seal of a record whose ciphertext starts as the disk's does.
    async fn seals_in_journal(&self, extent: Extent, piece: &Piece) -> Option<Vec<Seal>> {
        let data = read_blocks(&self.disk, self.geometry.blocks(extent, piece).start, piece.within.len())
            .await
            .ok()?;
        let mut seals = vec![Seal::LOST; piece.within.len()];
        let search = |block: AuthenticBlock| {
            for (_, record) in block.records() {
                let Record::Write { volume, first, entries, .. } = record else { continue };
                let written = Piece::starting_at(self.geometry.layout, volume, first, entries.len() as u64);
                for (index, entry) in written.within.zip(entries).filter(|_| written.set == piece.set) {
                    if piece.within.contains(&index)
                        && entry.matches(&data[(index - piece.within.start) * SECTOR_SIZE..])
                    {
                        seals[index - piece.within.start] = entry.seal;
                    }
                }
            }
        };
        for_each_block(&self.disk, &self.keys, self.geometry, self.journal.durable(), search).await;
        Some(seals)
    }
}
