//! Sets that are overwritten in place, as those of a volume whose seals are not tracked are.
//!
//! Such a set needs adjacent blocks. Where there are none, it is written like any other.

use hazel_buf::SharedBuf;
use hazel_core::{IoError, Layout, Protection, Seal};

use super::Volume;
use crate::format::geometry::{Piece, SetKey, set_sectors};
use crate::format::journal::Record;
use crate::format::stamp;
use crate::space::growth;
use crate::write::admission;
use crate::{Anchor, Disk, changes};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Placement {
    /// The set holds nothing.
    Blank,
    At(u64),
    Scattered,
}

impl<D: Disk, A: Anchor> Volume<D, A> {
    pub(super) fn place_of(&self, set: SetKey) -> Placement {
        let look = |page: &mut crate::map::Page| match page.start_in_place(set.entry) {
            Some(start) => Placement::At(start),
            None if page.is_blank(set.entry) => Placement::Blank,
            None => Placement::Scattered,
        };
        self.store.map.with(set.page, look).unwrap_or(Placement::Blank)
    }

    /// Gives a blank set its blocks, if it can. The caller has locked all its sectors.
    pub(super) async fn place(&self, set: SetKey) -> Result<Placement, IoError> {
        let (store, count) = (&*self.store, set_sectors(self.layout()));
        let place = self.place_of(set);
        if place != Placement::Blank || count > store.media.geometry.region_blocks() {
            return Ok(place);
        }
        let blocks = count + 1 + changes::page_blocks(self.layout(), &self.state);
        let mut promise =
            match admission::promise(store, blocks, self.state.demand(set.whole().sectors().start + 1)).await
            {
                Err(IoError::NoSpace) => return Ok(place),
                promise => promise?,
            };
        let start = match promise.take_run(count) {
            None if growth::grow(store, true, |_| false).await? => promise.take_run(count),
            found => found,
        };
        let Some(start) = start else { return Ok(place) };
        // It has no set sector to say which sectors are unwritten, so they say it themselves. No record may name them
        // while a power cut could bring back what another volume had there.
        store.media.check_change(store.media.disk.zero(start..start + count).await).await?;
        store.flusher.flush(&store.media, &store.journal).await?;
        let record = Record::Place { volume: self.state.number, first: set.whole().sectors().start, start };
        store
            .journal
            .commit(&store.media, changes::make(store, Some(&self.state), record, Some(promise)).await?)
            .await?;
        Ok(Placement::At(start))
    }

    pub(super) async fn write_in_place(
        &self,
        start: u64,
        piece: &Piece,
        data: SharedBuf,
        seals: &[Seal],
    ) -> Result<(), IoError> {
        let (media, mut metadata) = (&self.store.media, Vec::new());
        if self.layout() == Layout::Inline && self.state.protection != Protection::None {
            metadata.extend(seals.iter().map(|seal| stamp::encode(*seal, 0, [0; _])));
        }
        let written = media.disk.write(start + piece.within.start as u64, &[data], &metadata).await;
        media.check_change(written).await
    }
}
