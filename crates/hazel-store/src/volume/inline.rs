//! Reading and writing sectors that carry their own seals, and the fast read path.
//!
//! A sector's version comes from memory if it is there: from its pending change first, then from a cached set
//! sector. Otherwise an authentic stamp that is at or above the set's floor, and not void, proves the version
//! beside it. Only if that fails is the set sector read. The tag always comes from the sector's metadata.

use std::io;
use std::ops::Range;

use hazel_buf::{Buf, SharedBuf};
use hazel_core::{Access, IoError, MAX_TRANSFER, SECTOR_SIZE, Seal};

use super::read::untracked_seal;
use super::{Volume, VolumeState};
use crate::format::geometry::{Extent, Piece};
use crate::format::stamp::{self, Authentic};
use crate::memory::Page;
use crate::{Anchor, Disk, Metadata, Store};

/// What memory says of a piece, at one instant. The lock on its sectors keeps it true.
enum Known {
    /// Every version, and the extent if there is one.
    All(Option<Extent>),
    /// Only the versions of the sectors that have a bit in `pending`.
    Partly { extent: Extent, floor: u64, pending: u32 },
}

impl<D: Disk, A: Anchor> Volume<D, A> {
    /// Reads a piece into `buf`, from its sector `at` on.
    pub(super) async fn read_inline(
        &self,
        piece: &Piece,
        seals: &mut [Seal],
        mut buf: Buf,
        at: usize,
    ) -> Result<Buf, IoError> {
        let store = &*self.store;
        let _lock = store.shards.lock(piece.set.page, piece.sectors(), Access::Shared).await;
        let metadata = &mut [[0; _]; MAX_TRANSFER][..seals.len()];
        let bytes = |sector: usize| (at + sector) * SECTOR_SIZE;
        let unread = match self.known(piece, seals) {
            Known::All(extent) => extent,
            Known::Partly { extent, floor, pending } => {
                let (block, whole) =
                    (store.geometry.blocks(extent, piece).start, bytes(0)..bytes(seals.len()));
                let result;
                (result, buf) = store.disk.read_with_metadata(block, buf, whole, metadata).await;
                // The error may concern a sector that was never written.
                let found = result.is_ok().then_some(&*metadata);
                if !found.is_some_and(|found| store.prove_by_stamps(piece, floor, pending, found, seals)) {
                    Box::pin(store.prove_by_set_sector(piece, found.unwrap_or(&[]), seals)).await;
                }
                result.is_err().then_some(extent)
            }
        };
        if let Some(extent) = unread
            && let Some(first) = seals.iter().position(Seal::has_data)
            && let Some(last) = seals.iter().rposition(Seal::has_data)
        {
            let (block, part) =
                (store.geometry.blocks(extent, piece).start + first as u64, bytes(first)..bytes(last + 1));
            let result;
            (result, buf) =
                store.disk.read_with_metadata(block, buf, part, &mut metadata[first..=last]).await;
            let sector = piece.sectors().start + first as u64;
            if let Err(error) = result {
                return Err(Box::pin(store.read_error(&error, sector)).await);
            }
        }
        for (index, (seal, metadata)) in seals.iter_mut().zip(&*metadata).enumerate() {
            let data = &mut buf[bytes(index)..bytes(index + 1)];
            if seal.has_data() {
                *seal = self.state().seal_on_disk(seal, metadata, data);
            }
            if !seal.has_data() {
                data.fill(0);
            }
        }
        Ok(buf)
    }

    /// Fills in the versions that memory has, and counts the read.
    fn known(&self, piece: &Piece, seals: &mut [Seal]) -> Known {
        let (store, entry) = (&*self.store, piece.set.entry);
        let look = |page: &mut Page| {
            let floor = page.floors().map_or(u64::MAX, |floors| {
                floors.reads.all += 1;
                floors.all()[entry]
            });
            let place = page.place(entry);
            if !self.state().tracked {
                seals.fill(untracked_seal(place));
            } else if let Err(stored) = page.seals(piece, &store.tree, None, seals) {
                let mut pending = 0;
                for (index, sector) in piece.within.clone().enumerate() {
                    if let Some(seal) = page.pending_seal(entry, sector) {
                        (seals[index], pending) = (seal, pending | 1 << index);
                    }
                }
                return Known::Partly { extent: stored.extent, floor, pending };
            }
            Known::All(place.and_then(|place| place.extent()))
        };
        store.shards.with(piece.set.page, look).unwrap_or_else(|| {
            seals.fill(Seal::UNWRITTEN);
            Known::All(None)
        })
    }
}

impl VolumeState {
    /// The seal to open a sector with, given what the store knows of it.
    pub(crate) fn seal_on_disk(&self, known: &Seal, metadata: &Metadata, data: &[u8]) -> Seal {
        if self.tracked {
            known.with_tag_of(&stamp::own_seal(metadata))
        } else {
            stamp::unproved_seal(metadata, data)
        }
    }
}

impl<D: Disk, A: Anchor> Store<D, A> {
    /// Fills in the versions of the sectors that are not `pending`, if their stamps prove them all.
    fn prove_by_stamps(
        &self,
        piece: &Piece,
        floor: u64,
        pending: u32,
        metadata: &[Metadata],
        seals: &mut [Seal],
    ) -> bool {
        (0..seals.len()).filter(|index| pending >> index & 1 == 0).all(|index| {
            Authentic::check(&self.keys, piece.address(index), &metadata[index])
                .filter(|found| found.sequence() >= floor)
                .filter(|found| !self.voids.contains(found.sequence()))
                .map(|fresh| seals[index] = fresh.seal())
                .is_some()
        })
    }

    /// The slow path. `metadata` is empty if it could not be read.
    async fn prove_by_set_sector(&self, piece: &Piece, metadata: &[Metadata], seals: &mut [Seal]) {
        self.checked_seals(piece, seals).await;
        // No refresh can help a read that meets an unwritten or a damaged sector.
        let is_sound = |(index, metadata)| {
            Authentic::check(&self.keys, piece.address(index), metadata)
                .is_some_and(|found| found.has_version_of(&seals[index]))
        };
        let curable = !metadata.is_empty() && metadata.iter().enumerate().all(is_sound);
        let heat = self.shards.with(piece.set.page, |page| {
            let floors = page.floors()?;
            floors.reads.slow += 1;
            curable.then(|| floors.warm(piece.set.entry))
        });
        heat.flatten().into_iter().for_each(|slow_reads| self.refresher.consider(piece.set, slow_reads));
    }

    /// Writes a piece whose record is durable at `position`.
    pub(crate) async fn write_stamped(
        &self,
        piece: &Piece,
        block: u64,
        position: u64,
        data: SharedBuf,
        seals: &[Seal],
    ) -> io::Result<()> {
        let metadata = &mut [[0; _]; MAX_TRANSFER][..seals.len()];
        for (index, sector) in data.chunks(SECTOR_SIZE).enumerate() {
            metadata[index] =
                stamp::stamped(&self.keys, piece.address(index), seals[index], position, sector);
        }
        self.disk.write_with_metadata(block, data, metadata).await
    }

    /// Makes the sectors of an untracked set fail their reads until they are rewritten.
    pub(crate) async fn mark_lost(&self, blocks: Range<u64>) -> io::Result<()> {
        let zeroes = Buf::zeroed(MAX_TRANSFER * SECTOR_SIZE).freeze();
        for block in blocks.clone().step_by(MAX_TRANSFER) {
            let count = (block..blocks.end).take(MAX_TRANSFER).count();
            self.write_unstamped(
                block,
                zeroes.slice(0..count * SECTOR_SIZE),
                &[Seal::LOST; MAX_TRANSFER][..count],
            )
            .await?;
        }
        Ok(())
    }

    pub(super) async fn write_unstamped(
        &self,
        block: u64,
        data: SharedBuf,
        seals: &[Seal],
    ) -> io::Result<()> {
        let metadata = &mut [[0; _]; MAX_TRANSFER][..seals.len()];
        metadata.iter_mut().zip(seals).for_each(|(metadata, seal)| *metadata = stamp::unstamped(*seal));
        self.disk.write_with_metadata(block, data, metadata).await
    }
}
