//! Reads: each sector's seal and address from the map, and then its data.
//!
//! On the `inline` layout a sector's tag comes from its metadata. If its set is whole, the stamp there proves its
//! version too, and the set sector need not be read.

use std::sync::atomic::Ordering::Relaxed;

use hazel_buf::Buf;
use hazel_core::{Access, IoError, Layout, MAX_TRANSFER, Protection, Seal};

use super::{Volume, VolumeState};
use crate::format::geometry::Piece;
use crate::format::leaf_page::Run;
use crate::format::set_sector::Entry;
use crate::format::stamp;
use crate::map::Missing;
use crate::media::{bytes, stretches};
use crate::{Anchor, Disk, Metadata};

/// Shorter reads gain little from sectors that lie side by side.
const LARGE_SECTORS: usize = 8;

impl VolumeState {
    /// The seal to open a sector of the `inline` layout with, given what the store knows of it.
    pub(crate) fn seal_on_disk(&self, known: &Seal, metadata: &Metadata, data: &[u8]) -> Seal {
        if self.is_tracked {
            known.with_tag_of(&stamp::own_seal(metadata))
        } else {
            stamp::unproved_seal(metadata, data)
        }
    }
}

impl<D: Disk, A: Anchor> Volume<D, A> {
    /// Returns whether a read is large, and starts where the last such one has ended.
    pub(super) fn note_read(&self, first: u64, count: usize) -> bool {
        self.store.gatherer.note_request();
        count >= LARGE_SECTORS && self.state.next_read.swap(first + count as u64, Relaxed) == first
    }

    /// Reads a piece into a buffer, from its sector `at` on.
    pub(super) async fn read_piece(
        &self,
        piece: &Piece,
        seals: &mut [Seal],
        (mut buf, at): (Buf, usize),
        is_in_order: bool,
    ) -> Result<Buf, IoError> {
        let (store, blocks) = (&*self.store, &mut [0; MAX_TRANSFER][..seals.len()]);
        let has_tags_beside = self.layout() == Layout::Inline && self.state.protection != Protection::None;
        let _lock = store.map.lock(piece.set.page, piece.sectors(), Access::Shared).await;
        if has_tags_beside {
            self.state.reads[0].fetch_add(1, Relaxed);
        }
        if let Err(Missing { run, .. }) = store.map.find(piece, keep(seals, blocks)) {
            // Each is boxed, or every read would carry room for them.
            if let Some(run) = run {
                let is_proved;
                (is_proved, buf) = Box::pin(self.read_run(run, piece, seals, (buf, at))).await;
                if is_proved {
                    return Ok(buf);
                }
            }
            Box::pin(store.map.load(&store.media, piece, keep(seals, blocks))).await;
            if has_tags_beside {
                self.note_slow_read(piece, run);
            }
        }
        let (mut metadata, result);
        metadata = if has_tags_beside { store.media.metadata(seals.len()) } else { Vec::new() };
        (result, buf) = store.media.read_data(blocks, buf, at, &mut metadata).await;
        if let Err((index, error)) = result {
            return Err(Box::pin(store.media.read_error(&error, piece.sectors().start + index as u64)).await);
        }
        for (index, seal) in seals.iter_mut().enumerate() {
            let data = &mut buf[bytes(at + index..at + index + 1)];
            match metadata.get(index) {
                _ if blocks[index] == 0 && seal.has_data() => *seal = Seal::LOST,
                Some(metadata) if seal.has_data() => *seal = self.state.seal_on_disk(seal, metadata, data),
                _ => {}
            }
            if !seal.has_data() {
                data.fill(0);
            }
        }
        if is_in_order
            && self.state.is_tracked
            && crate::gatherer::lists::is_scattered(stretches(blocks).count(), seals.len())
        {
            store.gatherer.ask(piece.set);
        }
        Ok(buf)
    }

    /// Reads a piece from its set's run, and returns whether its stamps prove it all.
    async fn read_run(
        &self,
        run: Run,
        piece: &Piece,
        seals: &mut [Seal],
        (buf, at): (Buf, usize),
    ) -> (bool, Buf) {
        let (media, count) = (&self.store.media, seals.len());
        let (first, mut metadata) =
            (run.start.block().unwrap_or(0) + piece.within.start as u64, media.metadata(count));
        // An error may concern a block that is no longer this set's.
        let (result, buf) = media.disk.read(first, buf, bytes(at..at + count), &mut metadata).await;
        let prove = |((seal, metadata), sector): ((&mut Seal, &Metadata), u64)| {
            stamp::stamped_seal(&media.keys, run, sector, metadata)
                .filter(Seal::has_data)
                .map(|it| *seal = it)
                .is_some()
        };
        (result.is_ok() && seals.iter_mut().zip(&metadata).zip(piece.sectors()).all(prove), buf)
    }

    fn note_slow_read(&self, piece: &Piece, run: Option<Run>) {
        self.state.reads[1].fetch_add(1, Relaxed);
        // In a set that is whole, the read has met an unwritten or a damaged sector, and no new run would help.
        if run.is_none() && self.state.is_tracked {
            let count = self.store.map.with(piece.set.page, |page| page.count_slow_read(piece.set.entry));
            self.store.gatherer.ask_after_slow_reads(piece.set, count.unwrap_or(0));
        }
    }
}

fn keep(seals: &mut [Seal], blocks: &mut [u64]) -> impl FnMut(usize, Entry) {
    |index, entry| (seals[index], blocks[index]) = (entry.seal, entry.data_block().unwrap_or(0))
}
