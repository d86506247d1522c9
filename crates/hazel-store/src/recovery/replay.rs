//! Replaying the journal onto the checkpoint.
//!
//! Anchored records count as they are, and so do writes that are known to have been acknowledged. Any other write
//! counts only for the sectors whose checksums fit, so one that was lost or torn leaves the old value.

use std::collections::BTreeSet;
use std::io;
use std::ops::Range;

use futures_util::future::join_all;
use hazel_core::{Protection, SECTOR_SIZE};

use super::scan::Scan;
use crate::changes::Debt;
use crate::format::geometry::set_sectors;
use crate::format::journal::{AuthenticBlock, Point, Record};
use crate::format::set_sector::{Entry, checksum};
use crate::format::stamp;
use crate::media::{Media, or_give_up};
use crate::{Disk, DiskMismatch, Metadata, OpenError, Store};

/// What a first pass over the journal found. It keeps no records, so memory does not follow their number.
pub(crate) struct Survey {
    pub(crate) end: Point,
    /// How long the disk must be for the anchored records, and for all.
    pub(super) anchored_length: u64,
    pub(super) length: u64,
}

/// Finds the end of the journal, which must have passed through `flushed`.
pub(crate) async fn survey(
    media: &Media<impl Disk>,
    mut scan: Scan<'_, impl Disk>,
    flushed: Point,
) -> Result<Survey, OpenError> {
    let (mut survey, mut has_reached) = (Survey { end: scan.at, anchored_length: 0, length: 0 }, false);
    loop {
        has_reached |= scan.at == flushed;
        // A write that a power cut interrupted may leave its block unreadable.
        let next = if has_reached {
            or_give_up(&media.disk, async || scan.next().await).await
        } else {
            scan.next().await
        };
        let Some(block) = next.map_err(OpenError::Disk)? else { break };
        for record in block.records(media.layout()) {
            if let Record::Backed { blocks } = record {
                survey.length = survey.length.max(blocks.end);
            }
        }
        survey.anchored_length = if has_reached { survey.anchored_length } else { survey.length };
    }
    if !has_reached {
        return Err(DiskMismatch::JournalShort { end: scan.at.position, anchored: flushed.position }.into());
    }
    Ok(Survey { end: scan.at, ..survey })
}

/// One bit for each sector of a write that the disk does not hold.
async fn absent_sectors(media: &Media<impl Disk>, entries: &[Entry]) -> io::Result<u32> {
    let blocks: Vec<_> = entries.iter().map(|entry| entry.address.block().unwrap_or(0)).collect();
    let (whole, mut absent) = (media.try_read_data(&blocks).await, 0);
    for (index, entry) in entries.iter().enumerate() {
        let fits = |data: &[u8], metadata: Option<&Metadata>| {
            entry.checksum() == Some(checksum(&metadata.map_or(entry.seal, stamp::own_seal), data))
        };
        let is_held = whole.as_ref().is_some_and(|(data, metadata)| {
            fits(&data[index * SECTOR_SIZE..][..SECTOR_SIZE], metadata.get(index))
        }) || media
            .read_sector(blocks[index], |data, metadata| fits(data, metadata).then_some(()))
            .await?
            .is_some();
        absent |= u32::from(!is_held) << index;
    }
    Ok(absent)
}

#[derive(Default)]
pub(super) struct Replay {
    /// The records before this position are anchored.
    pub(super) anchored: u64,
    /// The writes before this position may have been acknowledged, and no others were, if that is known.
    pub(super) acknowledged: Option<u64>,
    pub(super) may_have_lost_cache: bool,
    /// Whether it is a salvage's, which finds out later which blocks are used.
    pub(super) is_salvage: bool,
    /// Each volume and sector whose newest acknowledged write is not on the disk.
    missing: BTreeSet<(u32, u64)>,
    /// Blocks whose reservation may have gone with the cache.
    pub(super) unsure: Vec<Range<u64>>,
}

impl Replay {
    /// Applies the records from `scan` on, up to the `end` that the survey has found.
    pub(super) async fn chain<D: Disk, A>(
        &mut self,
        store: &Store<D, A>,
        mut scan: Scan<'_, D>,
        end: Point,
    ) -> Result<(), OpenError> {
        while scan.at.position < end.position {
            let block = scan.next().await.map_err(OpenError::Disk)?.ok_or(DiskMismatch::JournalChanged)?;
            self.block(store, &block).await.map_err(OpenError::Disk)?;
        }
        if scan.at == end { Ok(()) } else { Err(DiskMismatch::JournalChanged.into()) }
    }

    pub(super) async fn block<D: Disk, A>(
        &mut self,
        store: &Store<D, A>,
        block: &AuthenticBlock,
    ) -> io::Result<()> {
        let (layout, position) = (store.media.layout(), block.before.position);
        let (is_anchored, is_acknowledged) =
            (position < self.anchored, self.acknowledged.is_some_and(|end| position < end));
        let examine = async |record| match record {
            Record::Write { entries, .. } if !is_anchored => {
                (absent_sectors(&store.media, entries).await, record)
            }
            _ => (Ok(0), record),
        };
        let mut debt = Debt::default();
        for (absent, record) in join_all(block.records(layout).map(examine)).await {
            let (absent, volume) = (absent?, record.volume().and_then(|number| store.table.numbered(number)));
            // Every mark that a flush reported was anchored, so a later record must not help a restored server reach it.
            let counts = |protection| {
                record.is_tenants() && (is_anchored || is_acknowledged || protection != Protection::Freshness)
            };
            volume
                .as_ref()
                .filter(|volume| counts(volume.protection))
                .inspect(|volume| volume.note(position));
            match record {
                Record::Write { volume: number, first, entries, is_move } if volume.is_some() => {
                    // Without a set's seals to fail its reads, a sector that is absent would read as whatever is there.
                    let is_kept_if_absent = is_acknowledged
                        && !is_move
                        && volume.as_ref().is_some_and(|volume| volume.is_tracked);
                    for ((index, entry), sector) in entries.iter().enumerate().zip(first..) {
                        let is_absent = absent >> index & 1 == 1;
                        match (is_absent, is_kept_if_absent) {
                            (true, false) => continue,
                            (true, true) => self.missing.insert((number, sector)),
                            (false, _) => self.missing.remove(&(number, sector)),
                        };
                        self.hold(store, entry.address.block().into_iter());
                        let record = Record::Write {
                            volume: number,
                            first: sector,
                            entries: &entries[index..=index],
                            is_move,
                        };
                        debt.apply(store, volume.as_deref(), &record);
                    }
                    continue;
                }
                Record::Place { start, .. } if volume.is_some() => {
                    self.hold(store, start..start + set_sectors(layout))
                }
                Record::Deallocate { volume, ref sectors } => {
                    self.missing
                        .extract_if((volume, sectors.start)..(volume, sectors.end), |_| true)
                        .for_each(drop);
                }
                // Only the anchor shows that all before it was flushed.
                Record::Activity { is_active: false, .. } if !is_anchored => continue,
                Record::Backed { .. } if self.is_salvage => continue,
                Record::Backed { ref blocks } if !is_anchored && self.may_have_lost_cache => {
                    self.unsure.push(blocks.clone());
                    continue;
                }
                _ => {}
            }
            debt.apply(store, volume.as_deref(), &record);
        }
        debt.book(store, None);
        Ok(())
    }

    fn hold<D, A>(&self, store: &Store<D, A>, blocks: impl Iterator<Item = u64>) {
        if !self.is_salvage {
            store.allocator.lock().hold(blocks);
        }
    }

    /// Marks the volumes whose acknowledged writes may have gone with the disk's cache, and puts all to rest.
    pub(super) fn note_losses<D, A>(&self, store: &Store<D, A>) {
        for volume in store.table.all() {
            let may_lack_writes = match self.acknowledged {
                Some(_) if volume.is_tracked => {
                    self.missing.range((volume.number, 0)..=(volume.number, u64::MAX)).next().is_some()
                }
                _ => volume.activity.is_recorded(),
            };
            if may_lack_writes && self.may_have_lost_cache {
                volume.note_loss();
            }
            volume.activity.record(false);
        }
    }
}
