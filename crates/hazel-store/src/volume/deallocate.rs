//! Deallocation: one record for each leaf page that has anything in the range.

use std::ops::Range;
use std::sync::atomic::Ordering;

use hazel_core::{Access, IoError};

use super::Volume;
use crate::format::geometry::{PageKey, Piece};
use crate::format::journal::Record;
use crate::format::leaf_page::Place;

use crate::{Anchor, Disk};

impl<D: Disk, A: Anchor> Volume<D, A> {
    pub(super) async fn deallocate_in(&self, key: PageKey, sectors: Range<u64>) -> Result<(), IoError> {
        let (store, tracked) = (&*self.store, self.state().tracked);
        // A lost set needs an extent before it can record that some of its sectors are no longer lost.
        for (piece, place) in self.places(key, &sectors) {
            if place == Place::Lost(None) && (!tracked || piece != piece.set.whole()) {
                self.place_ahead(piece.set).await?;
            }
        }
        let admission = store.journal.admit().await?;
        let _lock = store.shards.lock(key, sectors.clone(), Access::Exclusive).await;
        let places = self.places(key, &sectors);
        if !tracked {
            for run in self.runs(&places) {
                store.check_change(store.disk.zero(run).await).await?;
            }
        } else if !places.is_empty() {
            let record = store.log(&admission, &Record::Deallocate { volume: key.volume, sectors }).await?;
            let position = record.id().position;
            let growth = store
                .shards
                .with(key, |page| places.iter().map(|(piece, _)| page.deallocate(piece, position)).sum());
            self.finish(record, None, growth.unwrap_or(0));
            store.reclaimable.store(true, Ordering::SeqCst);
            // Recovery always applies a durable deallocation, so the data can go at once.
            for run in self.runs(&places) {
                store.disk.discard(run).await;
            }
        }
        Ok(())
    }

    /// The pieces of the range whose sets were ever touched.
    fn places(&self, key: PageKey, sectors: &Range<u64>) -> Vec<(Piece, Place)> {
        let found = self.store.shards.with(key, |page| {
            let pieces = key.pieces(sectors);
            pieces.filter_map(|piece| page.place(piece.set.entry).map(|place| (piece, place))).collect()
        });
        found.unwrap_or_default()
    }

    /// Their blocks on the disk, with neighbours joined.
    fn runs(&self, places: &[(Piece, Place)]) -> Vec<Range<u64>> {
        let mut runs: Vec<Range<u64>> = Vec::new();
        for blocks in places
            .iter()
            .filter_map(|(piece, place)| Some(self.store.geometry.blocks(place.extent()?, piece)))
        {
            match runs.last_mut() {
                Some(run) if run.end == blocks.start => run.end = blocks.end,
                _ => runs.push(blocks),
            }
        }
        runs
    }
}
