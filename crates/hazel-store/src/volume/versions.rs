//! The versions of a volume's sectors, by which a gateway compares it with a copy on another disk.

use std::ops::Range;

use futures_util::{StreamExt, stream};
use hazel_core::{Digests, Seal, Untagged, WINDOW_SECTORS};
use zerocopy::FromZeros;

use super::Volume;
use crate::checkpoint::READS_AT_ONCE;
use crate::format::geometry::Piece;
use crate::{Anchor, Disk};

impl<D: Disk, A: Anchor> Volume<D, A> {
    /// Sectors past the volume's end count as unwritten.
    pub(super) async fn versions(&self, sectors: Range<u64>) -> Vec<Untagged> {
        let (store, end) = (&*self.store, sectors.end.min(self.spec().sectors));
        let pieces = Piece::split(self.layout(), self.state.number, sectors.start.min(end)..end);
        let load = async |piece: Piece| store.map.entries(&store.media, &piece).await;
        let entries = stream::iter(pieces).map(load).buffered(READS_AT_ONCE).concat().await;
        let seals = entries.iter().map(|entry| entry.seal).chain(std::iter::repeat(Seal::UNWRITTEN));
        seals.zip(sectors).map(|(seal, _)| seal.untagged()).collect()
    }

    pub(super) async fn digests(&self, from: u64) -> Digests {
        let set = self.store.map.next_set(self.layout(), self.state.number, from, self.spec().sectors);
        let Some(set) = set else { return Digests::new_zeroed() };
        let first = set.whole().sectors().start.max(from) / WINDOW_SECTORS * WINDOW_SECTORS;
        Digests::of(first, &self.versions(first..first + WINDOW_SECTORS).await)
    }
}
