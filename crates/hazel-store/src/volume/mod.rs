//! One volume of a store, as a [`SealedDevice`].

pub(crate) mod activity;
pub(crate) mod deallocate;
mod dirty;
mod in_place;
mod inspect;
mod read;
pub(crate) mod rest;
mod state;
mod versions;

use std::ops::Range;
use std::sync::Arc;

use hazel_buf::{Buf, SharedBuf};
use hazel_core::{
    Access, FlushMark, IoError, Layout, MAX_TRANSFER, Protection, RangeGuard, SECTOR_SIZE, Seal,
    SealedDevice, WriterId,
};
pub(crate) use state::VolumeState;
use zerocopy::FromZeros;

use crate::format::geometry::{PageKey, Piece, set_sectors};
use crate::format::journal::Record;
use crate::history::{mend, pages};
pub use crate::volume_spec::VolumeSpec;
use crate::write::LARGE_SECTORS;
use crate::{Anchor, Disk, Store, changes, write};

/// A handle on a volume, for any thread.
pub struct Volume<D, A> {
    store: Arc<Store<D, A>>,
    state: Arc<VolumeState>,
    /// A snapshot stays loaded while it has a handle.
    _counted: Arc<()>,
}

impl<D, A> Clone for Volume<D, A> {
    fn clone(&self) -> Self {
        Self {
            store: Arc::clone(&self.store),
            state: Arc::clone(&self.state),
            _counted: self.state.handles.clone(),
        }
    }
}

impl<D: Disk, A: Anchor> Volume<D, A> {
    pub(crate) fn new(store: Arc<Store<D, A>>, state: Arc<VolumeState>) -> Self {
        Self { store, _counted: state.handles.clone(), state }
    }

    fn layout(&self) -> Layout {
        self.store.media.layout()
    }

    /// As [`Store::stopped`].
    pub async fn store_stopped(&self) {
        self.store.stopped().await;
    }

    /// What the volume is.
    pub fn spec(&self) -> VolumeSpec {
        self.state.spec()
    }

    /// Who wrote to it last, and how far its history has come.
    pub fn history(&self) -> (Option<WriterId>, FlushMark) {
        let entry = self.state.entry();
        (entry.writer, entry.mark)
    }

    /// Whether the disk may have lost writes that were acknowledged to the last writer. Only a
    /// [claim](Self::claim) or a salvage ends that.
    pub fn may_lack_writes(&self) -> bool {
        self.state.may_lack_writes()
    }

    /// Anchors `writer` as the volume's writer.
    pub async fn claim(&self, writer: WriterId) -> Result<(), IoError> {
        self.anchor_writer(writer, false).await
    }

    /// Anchors a new name for the same writer. If the volume may lack its writes, that stays so.
    pub async fn rename_writer(&self, writer: WriterId) -> Result<(), IoError> {
        self.anchor_writer(writer, true).await
    }

    async fn anchor_writer(&self, writer: WriterId, keeps_loss: bool) -> Result<(), IoError> {
        let (store, record) =
            (&*self.store, Record::Writer { volume: self.state.number, writer, keeps_loss });
        changes::make(store, Some(&self.state), record, None).await?;
        Ok(store.flusher.flush_and_anchor(&store.media, &store.journal).await?)
    }

    /// Checks a transfer, and cuts it in two if it crosses into another set.
    fn pieces(&self, first: u64, count: usize) -> Result<(Piece, Option<Piece>), IoError> {
        let end = first
            .checked_add(count as u64)
            .filter(|&end| end <= self.spec().sectors && count <= MAX_TRANSFER);
        let mut pieces =
            Piece::split(self.layout(), self.state.number, first..end.ok_or(IoError::OutOfRange)?);
        Ok((pieces.next().ok_or(IoError::OutOfRange)?, pieces.next()))
    }

    /// Locks sectors for a change.
    async fn begin_change(&self, page: PageKey, sectors: Range<u64>) -> Result<RangeGuard<'_>, IoError> {
        self.state.dirty.note(&sectors);
        let lock = self.store.map.lock(page, sectors, Access::Exclusive).await;
        self.store.media.health.check()?;
        self.state.check_open()?;
        if self.state.frozen().is_some() {
            return Err(IoError::WriteFailed);
        }
        self.store.gatherer.note_request();
        if !self.state.activity.note_change() {
            Box::pin(crate::volume::rest::wake(&self.store, &self.state)).await?;
        }
        Ok(lock)
    }

    async fn write_piece(
        &self,
        piece: Piece,
        data: SharedBuf,
        seals: &[Seal],
        is_large: bool,
    ) -> Result<(), IoError> {
        if self.state.frozen().is_some() {
            return Box::pin(mend::mend(&self.store, &self.state, &piece, &data, seals)).await;
        }
        let mut lock = self.begin_change(piece.set.page, piece.sectors()).await?;
        if self.state.is_tracked {
            return write::write(&self.store, &self.state, &piece, &data, seals, is_large).await;
        }
        let mut place = self.place_of(piece.set);
        if place == in_place::Placement::Blank {
            drop(lock);
            lock = self.begin_change(piece.set.page, piece.set.whole().sectors()).await?;
            place = Box::pin(self.place(piece.set)).await?;
        }
        let outcome = match place {
            in_place::Placement::At(start) => self.write_in_place(start, &piece, data, seals).await,
            _ => {
                // Without protection a seal means nothing, and must not make the sector look unwritten.
                let ignored = vec![Seal::new_zeroed(); seals.len()];
                let seals = if self.state.protection == Protection::None { &ignored } else { seals };
                Box::pin(write::write(&self.store, &self.state, &piece, &data, seals, is_large)).await
            }
        };
        drop(lock);
        outcome
    }
}

impl<D: Disk, A: Anchor> SealedDevice for Volume<D, A> {
    async fn read(&self, first: u64, seals: &mut [Seal]) -> Result<Buf, IoError> {
        let (head, tail) = self.pieces(first, seals.len())?;
        let _loaded = match self.state.frozen() {
            // Boxed, or every read would carry room for this.
            Some(_) => Box::pin(pages::load(&self.store, &self.state)).await?,
            None => None,
        };
        let is_in_order = self.note_read(first, seals.len());
        let (mut buf, mut done) = (Buf::recycled(seals.len() * SECTOR_SIZE), 0);
        for piece in [Some(head), tail].into_iter().flatten() {
            let end = done + piece.within.len();
            buf = self.read_piece(&piece, &mut seals[done..end], (buf, done), is_in_order).await?;
            done = end;
        }
        // After a failed flush the disk may have dropped writes, which is no reason to call them tampered with.
        self.store.media.health.check()?;
        self.state.check_open().map(|()| buf)
    }

    async fn write(&self, first: u64, data: SharedBuf, seals: &[Seal]) -> Result<(), IoError> {
        if data.len() != seals.len() * SECTOR_SIZE {
            return Err(IoError::OutOfRange);
        }
        let is_large = seals.len() >= LARGE_SECTORS;
        match self.pieces(first, seals.len())? {
            (only, None) => self.write_piece(only, data, seals, is_large).await,
            (head, Some(tail)) => {
                let (head_seals, tail_seals) = seals.split_at(head.within.len());
                let cut = head_seals.len() * SECTOR_SIZE;
                let head = self.write_piece(head, data.slice(0..cut), head_seals, is_large);
                let tail = self.write_piece(tail, data.slice(cut..data.len()), tail_seals, is_large);
                // Boxed, or every write would carry room for two.
                let (head, tail) = Box::pin(futures_lite::future::zip(head, tail)).await;
                head.and(tail)
            }
        }
    }

    async fn deallocate(&self, sectors: Range<u64>) -> Result<(), IoError> {
        if sectors.is_empty() || sectors.end > self.spec().sectors {
            return Err(IoError::OutOfRange);
        }
        if self.state.frozen().is_some() {
            return Err(IoError::WriteFailed);
        }
        // A volume may end inside a set, whose blocks would never come back if it is kept in place.
        let reach = |end: u64| match end == self.state.listed_sectors() {
            true => sectors.start..end.next_multiple_of(set_sectors(self.layout())),
            false => sectors.clone(),
        };
        for page in self.store.map.pages_in(self.layout(), self.state.number, &sectors) {
            let locked = page.clip(&reach(sectors.end));
            let _lock = self.begin_change(page, locked.clone()).await?;
            // The volume may have grown meanwhile, and been written to.
            let sectors = locked.start..locked.end.min(reach(sectors.end).end);
            Box::pin(deallocate::deallocate(&self.store, &self.state, page, sectors)).await?;
        }
        Ok(self.store.media.health.check()?)
    }

    async fn flush(&self) -> Result<FlushMark, IoError> {
        let (Store { media, journal, flusher, .. }, mark) = (&*self.store, self.state.mark());
        match self.state.protection {
            Protection::Freshness => flusher.flush_and_anchor(media, journal).await?,
            // A recovery finds what was flushed, so the anchor would add only proof against a rollback.
            Protection::Integrity | Protection::None => flusher.flush(media, journal).await?,
        }
        Ok(mark)
    }
}
