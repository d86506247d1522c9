//! Deallocation: one record for each leaf page that has anything in the range. The next checkpoint frees the blocks.

use std::ops::Range;

use hazel_core::IoError;

use super::VolumeState;
use crate::format::geometry::{PageKey, Piece};
use crate::format::journal::Record;
use crate::history::sharing;
use crate::map::Page;
use crate::space::Demand;
use crate::write::admission;
use crate::{Anchor, Disk, Store, changes};

/// Deallocates sectors of one page, which the caller has locked.
pub(crate) async fn deallocate<D: Disk, A: Anchor>(
    store: &Store<D, A>,
    volume: &VolumeState,
    key: PageKey,
    sectors: Range<u64>,
) -> Result<(), IoError> {
    let Store { media, map, journal, .. } = store;
    let look = |page: &mut Page| -> Vec<(Piece, Option<u64>)> {
        let touched = key.pieces(&sectors).filter(|piece| !page.is_blank(piece.set.entry));
        touched
            .map(|piece| (page.start_in_place(piece.set.entry), piece))
            .map(|(start, piece)| (piece, start))
            .collect()
    };
    let mut recorded = Vec::new();
    for (piece, start) in map.with(key, look).unwrap_or_default() {
        match start.filter(|_| piece != piece.set.whole()) {
            Some(start) => {
                let blocks = start + piece.within.start as u64..start + piece.within.end as u64;
                media.check_change(media.disk.zero(blocks).await).await?;
            }
            None => recorded.push(piece),
        }
    }
    if recorded.is_empty() {
        return Ok(());
    }
    store.runs.before_change(store, key.volume, &sectors);
    // Only the sets at its two ends keep a set sector.
    let blocks = 2 + changes::page_blocks(key.layout, volume);
    let promise = match sharing::is_possible(store, volume)
        .then(|| store.allocator.try_promise(blocks, Demand::MayGrow))
    {
        Some(Some(promise)) => promise,
        Some(None) if sharing::trim_copies(store, volume, key, &recorded).await => {
            admission::promise(store, blocks, volume.demand(recorded[0].sectors().start + 1)).await?
        }
        _ => admission::promise(store, blocks, Demand::Neutral).await?,
    };
    let ticket =
        changes::make(store, Some(volume), Record::Deallocate { volume: key.volume, sectors }, Some(promise))
            .await?;
    journal.commit(media, ticket).await?;
    // On a disk that never makes us wait, the thread's other tasks would otherwise starve.
    futures_lite::future::yield_now().await;
    Ok(())
}
