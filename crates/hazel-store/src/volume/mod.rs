//! One volume of a store, as a [`SealedDevice`].

mod deallocate;
mod inline;
mod inspect;
mod read;
mod write;

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use hazel_buf::{Buf, SharedBuf};
use hazel_core::{
    FlushMark, IoError, Layout, MAX_TRANSFER, Protection, SECTOR_SIZE, Seal, SealedDevice, VolumeId, WriterId,
};
use parking_lot::Mutex;
pub(crate) use write::write_entries;

use crate::format::directory::VolumeEntry;
use crate::format::geometry::Piece;
use crate::format::journal::{Record, RecordId};
use crate::journal::Durable;
use crate::{Anchor, Disk, Store};

/// What a volume is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct VolumeSpec {
    /// Its ID.
    pub id: VolumeId,
    /// Its size.
    pub sectors: u64,
    /// With [`Protection::None`], the store ignores seals and journals only where sets are placed. With
    /// [`Protection::Integrity`], a flush does not wait for the anchor, and on the `inline` layout the journal
    /// is used no more than with `None`.
    pub protection: Protection,
}

pub(crate) struct VolumeState {
    pub(crate) number: u32,
    pub(crate) id: VolumeId,
    pub(crate) protection: Protection,
    /// The size that checkpoints store.
    listed_sectors: AtomicU64,
    /// The size that requests may use, which is never more than is anchored. It is zero while the volume is closed.
    open_sectors: AtomicU64,
    /// Whether the journal and the set sectors keep track of its sectors' seals.
    pub(crate) tracked: bool,
    pub(crate) writer: Mutex<Option<WriterId>>,
    may_lack_writes: AtomicBool,
    /// The journal position just past the volume's newest record.
    mark: AtomicU64,
}

impl VolumeState {
    pub(crate) fn new(layout: Layout, entry: &VolumeEntry) -> Arc<Self> {
        Arc::new(Self {
            number: entry.number,
            id: entry.spec.id,
            protection: entry.spec.protection,
            listed_sectors: entry.spec.sectors.into(),
            open_sectors: entry.spec.sectors.into(),
            tracked: match entry.spec.protection {
                Protection::Freshness => true,
                Protection::Integrity => layout == Layout::Plain,
                Protection::None => false,
            },
            writer: Mutex::new(entry.writer),
            may_lack_writes: entry.may_lack_writes.into(),
            mark: entry.mark.0.into(),
        })
    }

    pub(crate) fn spec(&self) -> VolumeSpec {
        VolumeSpec {
            id: self.id,
            sectors: self.open_sectors.load(Ordering::SeqCst),
            protection: self.protection,
        }
    }

    pub(crate) fn list_at_least(&self, sectors: u64) {
        self.listed_sectors.fetch_max(sectors, Ordering::SeqCst);
    }

    pub(crate) fn open_as_listed(&self) {
        self.open_sectors.store(self.listed_sectors.load(Ordering::SeqCst), Ordering::SeqCst);
    }

    pub(crate) fn close(&self) {
        self.open_sectors.store(0, Ordering::SeqCst);
    }

    /// A request that waited for its lock while the volume was removed finds no pages, and must not make any.
    pub(crate) fn check_open(&self) -> Result<(), IoError> {
        if self.spec().sectors == 0 { Err(IoError::VolumeFailed) } else { Ok(()) }
    }

    pub(crate) fn entry(&self) -> VolumeEntry {
        let mark = FlushMark(self.mark.load(Ordering::SeqCst));
        let spec = VolumeSpec { sectors: self.listed_sectors.load(Ordering::SeqCst), ..self.spec() };
        let may_lack_writes = self.may_lack_writes.load(Ordering::SeqCst);
        VolumeEntry { number: self.number, spec, writer: *self.writer.lock(), mark, may_lack_writes }
    }

    pub(crate) fn note_loss(&self) {
        self.may_lack_writes.store(true, Ordering::SeqCst);
    }

    /// A loss is that of one writer's changes, so it ends with that writer.
    pub(crate) fn set_writer(&self, writer: Option<WriterId>, keeps_loss: bool) {
        *self.writer.lock() = writer;
        self.may_lack_writes.fetch_and(keeps_loss, Ordering::SeqCst);
    }

    pub(crate) fn note(&self, record: RecordId) {
        self.mark.fetch_max(record.position + 1, Ordering::SeqCst);
    }
}

/// A handle on a volume, for any thread.
pub struct Volume<D, A> {
    store: Arc<Store<D, A>>,
    state: Arc<VolumeState>,
}

impl<D, A> Clone for Volume<D, A> {
    fn clone(&self) -> Self {
        Self { store: Arc::clone(&self.store), state: Arc::clone(&self.state) }
    }
}

impl<D: Disk, A: Anchor> Volume<D, A> {
    pub(crate) fn new(store: Arc<Store<D, A>>, state: Arc<VolumeState>) -> Self {
        Self { store, state }
    }

    fn state(&self) -> &VolumeState {
        &self.state
    }

    fn layout(&self) -> Layout {
        self.store.geometry.layout
    }

    /// Whether each of its sectors has its seal in its own metadata.
    fn is_inline(&self) -> bool {
        self.layout() == Layout::Inline && self.state.protection != Protection::None
    }

    /// What the volume is.
    pub fn spec(&self) -> VolumeSpec {
        self.state().spec()
    }

    /// Who wrote to it last, and how far its history has come.
    pub fn history(&self) -> (Option<WriterId>, FlushMark) {
        let entry = self.state().entry();
        (entry.writer, entry.mark)
    }

    /// Whether the disk may have lost writes that were acknowledged to the last writer. Only a
    /// [claim](Self::claim) or a salvage ends that.
    pub fn may_lack_writes(&self) -> bool {
        self.state().may_lack_writes.load(Ordering::SeqCst)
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
        let admission = self.store.journal.admit().await?;
        let record = self
            .store
            .log(&admission, &Record::Writer { volume: self.state().number, writer, keeps_loss })
            .await?;
        self.state().set_writer(Some(writer), keeps_loss);
        self.finish(record, None, 0);
        drop(admission);
        Ok(self.store.flush_and_anchor().await?)
    }

    fn finish(&self, record: Durable, cancelled_by: Option<Durable>, pending_bytes: isize) {
        self.state().note(record.id());
        self.store.journal.finish(record, cancelled_by, pending_bytes);
    }

    /// Checks a transfer, and cuts it in two if it crosses into another set.
    fn pieces(&self, first: u64, count: usize) -> Result<(Piece, Option<Piece>), IoError> {
        let end = first
            .checked_add(count as u64)
            .filter(|&end| end <= self.spec().sectors && count <= MAX_TRANSFER);
        let mut pieces =
            Piece::split(self.layout(), self.state().number, first..end.ok_or(IoError::OutOfRange)?);
        Ok((pieces.next().ok_or(IoError::OutOfRange)?, pieces.next()))
    }
}

impl<D: Disk, A: Anchor> SealedDevice for Volume<D, A> {
    async fn read(&self, first: u64, seals: &mut [Seal]) -> Result<Buf, IoError> {
        let (head, tail) = self.pieces(first, seals.len())?;
        let mut buf = Buf::recycled(seals.len() * SECTOR_SIZE);
        let mut done = 0;
        for piece in [Some(head), tail].into_iter().flatten() {
            let end = done + piece.within.len();
            buf = if self.is_inline() {
                // Boxed, or every read would carry room for metadata.
                Box::pin(self.read_inline(&piece, &mut seals[done..end], buf, done)).await?
            } else {
                self.read_piece(&piece, &mut seals[done..end], buf, done).await?
            };
            done = end;
        }
        // After a failed flush the disk may have dropped writes, which is no reason to call them tampered with.
        self.store.journal.check()?;
        self.state.check_open().map(|()| buf)
    }

    async fn write(&self, first: u64, data: SharedBuf, seals: &[Seal]) -> Result<(), IoError> {
        if data.len() != seals.len() * SECTOR_SIZE {
            return Err(IoError::OutOfRange);
        }
        match self.pieces(first, seals.len())? {
            (only, None) => self.write_piece(only, data, seals).await,
            (head, Some(tail)) => {
                let (head_seals, tail_seals) = seals.split_at(head.within.len());
                let cut = head_seals.len() * SECTOR_SIZE;
                let head = self.write_piece(head, data.slice(0..cut), head_seals);
                let tail = self.write_piece(tail, data.slice(cut..data.len()), tail_seals);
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
        for page in self.store.shards.pages_in(self.layout(), self.state().number, &sectors) {
            Box::pin(self.deallocate_in(page, page.clip(&sectors))).await?;
        }
        Ok(self.store.journal.check()?)
    }

    async fn flush(&self) -> Result<FlushMark, IoError> {
        let (_, mark) = self.history();
        match self.spec().protection {
            Protection::Freshness => self.store.flush_and_anchor().await?,
            // The journal is durable already, so the anchor would add only proof against a rollback.
            Protection::Integrity | Protection::None => self.store.flush_disk().await?,
        }
        Ok(mark)
    }
}
