//! The part of a salvage that tries every sector, and looks for another seal where the current one fails.

use std::ops::Range;

use hazel_buf::Buf;
use hazel_core::{Layout, SECTOR_SIZE, Seal, SealSource, VolumeId};

use super::Salvage;
use crate::format::geometry::{Piece, SetKey};
use crate::format::stamp::own_seal;
use crate::media::{READ_ATTEMPTS, read_sectors};
use crate::volume::VolumeState;
use crate::{Disk, Metadata};

/// What became of a volume's sectors.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Salvaged {
    /// How many match the salvaged metadata.
    pub authentic: u64,
    /// Those that do not, but open under a seal found elsewhere. They may be older than the rest.
    pub rescued: Vec<Range<u64>>,
    /// Those that nothing opens. Their reads fail until they are rewritten.
    pub lost: Vec<Range<u64>>,
}

impl<D: Disk> Salvage<D> {
    /// Checks every written sector of a protected volume with `opens`, which gets its number, a seal and its
    /// ciphertext. Returns `None` if the disk has no such volume.
    pub async fn check_volume(
        &mut self,
        id: VolumeId,
        opens: impl AsyncFn(u64, &Seal, &[u8]) -> bool,
    ) -> Option<Salvaged> {
        let volume = &self.store.state_of(id)?;
        let (mut from, mut found) = (0, Salvaged::default());
        while let Some(set) = self.store.next_set(volume.number, from, volume.spec().sectors) {
            self.changed |= self.check_set(volume, set, &opens, &mut found).await;
            from = set.whole().sectors().end;
        }
        Some(found)
    }

    /// Returns whether it changed a seal.
    async fn check_set(
        &self,
        volume: &VolumeState,
        set: SetKey,
        opens: &impl AsyncFn(u64, &Seal, &[u8]) -> bool,
        found: &mut Salvaged,
    ) -> bool {
        let (store, piece, layout) = (&self.store, set.whole(), set.page.layout);
        let mut seals = vec![Seal::LOST; layout.set_sectors()];
        let extent = if volume.tracked {
            store.checked_seals(&piece, &mut seals).await
        } else {
            store.untracked_seals(&piece, &mut seals)
        };
        let start = extent.map(|extent| store.geometry.data(extent).start);
        let whole = match start {
            Some(start) => read_sectors(&store.disk, layout, start, seals.len()).await.ok(),
            None => None,
        };
        let (mut slots, mut changed) = (Vec::new(), false);
        for ((index, known), sector) in
            seals.iter().enumerate().zip(piece.sectors().start..volume.spec().sectors)
        {
            if *known == Seal::UNWRITTEN {
                continue;
            }
            let alone = match (&whole, start) {
                (None, Some(start)) => self.read_alone(start + index as u64).await,
                _ => None,
            };
            let mut good = None;
            if let Some(((data, metadata), at)) =
                whole.as_ref().zip(Some(index)).or(alone.as_ref().zip(Some(0)))
            {
                let (data, metadata) = (&data[at * SECTOR_SIZE..][..SECTOR_SIZE], metadata.get(at));
                let seal = metadata.map_or(*known, |metadata| volume.seal_on_disk(known, metadata, data));
                if seal == Seal::UNWRITTEN {
                    continue;
                }
                if opens(sector, &seal, data).await {
                    found.authentic += 1;
                    continue;
                }
                if layout == Layout::Plain && slots.is_empty() {
                    slots.push(store.older_seals(&piece, SealSource::FirstSlot).await);
                    slots.push(store.older_seals(&piece, SealSource::SecondSlot).await);
                }
                for candidate in slots.iter().map(|seals| seals[index]).chain(metadata.map(own_seal)) {
                    if good.is_none() && opens(sector, &candidate, data).await {
                        good = Some(candidate);
                    }
                }
            }
            extend(if good.is_some() { &mut found.rescued } else { &mut found.lost }, sector);
            let new = good.unwrap_or(Seal::LOST);
            if volume.tracked && new != *known {
                let piece = Piece { set, within: index..index + 1 };
                store.shards.with(set.page, |page| page.write(&piece, 0, std::iter::once(new), 0));
                changed = true;
            }
        }
        changed
    }

    async fn read_alone(&self, block: u64) -> Option<(Buf, Vec<Metadata>)> {
        for _ in 0..READ_ATTEMPTS {
            if let Ok(found) = read_sectors(&self.store.disk, self.store.geometry.layout, block, 1).await {
                return Some(found);
            }
        }
        None
    }
}

fn extend(ranges: &mut Vec<Range<u64>>, sector: u64) {
    match ranges.last_mut() {
        Some(last) if last.end == sector => last.end += 1,
        _ => ranges.push(sector..sector + 1),
    }
}
