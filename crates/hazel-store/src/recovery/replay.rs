//! Replaying the journal onto the checkpoint.
//!
//! Anchored records are applied as they stand. A later write is applied only to the sectors whose ciphertext
//! starts as it says, so each sector ends with the newest record that reached the disk.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::sync::Arc;

use futures_util::future::join_all;
use hazel_core::{Protection, SECTOR_SIZE};

use super::losses::Losses;
use super::scan::Scan;
use crate::format::Keys;
use crate::format::anchor::AnchorState;
use crate::format::geometry::{Geometry, PageKey, Piece};
use crate::format::journal::{AuthenticBlock, Placement, Point, Record, RecordId, WriteEntry};
use crate::format::leaf_page::Place;
use crate::media::{confirm_unreadable, read_blocks, read_or_give_up};
use crate::memory::Page;
use crate::volume::VolumeState;
use crate::{Acknowledged, Anchor, Disk, OpenError, Refusal, Store};

/// The records whose changes are known to have been made.
pub(super) struct Certain {
    until: Point,
    except: BTreeSet<RecordId>,
    /// Whether no other record's change was acknowledged.
    is_complete: bool,
}

impl Certain {
    pub(super) fn new(anchored: &AnchorState, acknowledged: Option<&Acknowledged>) -> Self {
        match acknowledged.filter(|known| known.epoch == anchored.epoch) {
            Some(known) => Self { until: known.until, except: known.except.clone(), is_complete: true },
            None => Self { until: anchored.flushed, except: BTreeSet::new(), is_complete: false },
        }
    }

    pub(super) fn nothing() -> Self {
        Self { until: Point { position: 0, chain: [0; 16] }, except: BTreeSet::new(), is_complete: false }
    }

    fn covers(&self, record: RecordId) -> bool {
        record.position < self.until.position && !self.except.contains(&record)
    }
}

/// What a first pass over the journal found. It keeps no records, so memory does not follow their number.
pub(super) struct Survey {
    start: Point,
    pub(super) end: Point,
    cancelled: BTreeMap<RecordId, u32>,
    /// How many extents the disk must hold for these records.
    pub(super) extents: u32,
}

impl Survey {
    pub(super) fn new(start: Point) -> Self {
        Self { start, end: start, cancelled: BTreeMap::new(), extents: 0 }
    }

    pub(super) fn note(&mut self, block: &AuthenticBlock) {
        for (_, record) in block.records() {
            match record {
                Record::Cancel { write, sectors } => drop(self.cancelled.insert(write, sectors)),
                Record::Write { placement: Placement { extent, cell, .. }, .. } => {
                    let last = extent.max(cell.extent().unwrap_or(extent));
                    self.extents = self.extents.max(last.0.saturating_add(1));
                }
                Record::Deallocate { .. } | Record::Writer { .. } => {}
            }
        }
    }
}

/// Finds the end of the journal, which must have passed through the certain point.
pub(super) async fn survey(
    disk: &impl Disk,
    keys: &Keys,
    geometry: Geometry,
    start: Point,
    certain: &Certain,
) -> Result<Survey, OpenError> {
    let mut scan = Scan::new(disk, keys, geometry, start);
    let (mut survey, mut reached) = (Survey::new(start), false);
    loop {
        reached |= scan.at == certain.until;
        let next = match scan.next().await {
            // A write that a power cut interrupted may leave its block unreadable.
            Err(_) if reached => confirm_unreadable(disk, scan.next()).await,
            next => next,
        };
        let Some(block) = next.map_err(OpenError::Disk)? else { break };
        survey.note(&block);
    }
    if !reached {
        return Err(Refusal::JournalShort { end: scan.at.position, anchored: certain.until.position }.into());
    }
    Ok(Survey { end: scan.at, ..survey })
}

/// One bit for each sector of a write that the disk does not hold. A sector that cannot be read counts as
/// held: if that is wrong, it fails its tag, which is no worse than being unreadable.
pub(crate) async fn missing_sectors(disk: &impl Disk, block: u64, entries: &[WriteEntry]) -> io::Result<u32> {
    let whole = read_blocks(disk, block, entries.len()).await.unwrap_or_default();
    let mut missing = 0;
    for (index, entry) in entries.iter().enumerate() {
        let held = match whole.as_chunks::<SECTOR_SIZE>().0.get(index) {
            Some(sector) => Some(entry.matches(sector)),
            None => read_or_give_up(disk, block + index as u64, |sector| Some(entry.matches(sector))).await?,
        };
        missing |= u32::from(held == Some(false)) << index;
    }
    Ok(missing)
}

impl<D: Disk, A: Anchor> Store<D, A> {
    /// Applies the surveyed records.
    pub(super) async fn replay(
        &self,
        survey: &Survey,
        certain: &Certain,
        mut losses: Option<&mut Losses>,
    ) -> Result<(), OpenError> {
        let mut scan = Scan::new(&self.disk, &self.keys, self.geometry, survey.start);
        while scan.at.position < survey.end.position {
            let block = scan.next().await.map_err(OpenError::Disk)?.ok_or(Refusal::JournalChanged)?;
            self.replay_block(&block, survey, certain, losses.as_deref_mut())
                .await
                .map_err(OpenError::Disk)?;
        }
        if scan.at == survey.end { Ok(()) } else { Err(Refusal::JournalChanged.into()) }
    }

    pub(super) async fn replay_block(
        &self,
        block: &AuthenticBlock,
        survey: &Survey,
        certain: &Certain,
        mut losses: Option<&mut Losses>,
    ) -> io::Result<()> {
        let examine = async |(id, record)| {
            let mut absent = 0;
            if let Record::Write { volume, first, placement, entries } = record
                && (!certain.covers(id) || losses.as_ref().is_some_and(|losses| losses.concerns(id)))
                && !entries.is_empty()
            {
                let blocks = self.geometry.blocks(
                    placement.extent,
                    &Piece::starting_at(self.geometry.layout, volume, first, entries.len() as u64),
                );
                absent = missing_sectors(&self.disk, blocks.start, entries).await?;
            }
            io::Result::Ok((id, record, absent))
        };
        let all_examined = join_all(block.records().map(examine)).await;
        for examined in all_examined {
            let (id, record, absent) = examined?;
            let cancelled = survey.cancelled.get(&id).copied().unwrap_or(0);
            let missing = cancelled | if certain.covers(id) { 0 } else { absent };
            if let Some(losses) = losses.as_mut().filter(|losses| losses.concerns(id)) {
                let may_be_acknowledged = certain.covers(id) || !certain.is_complete;
                losses.note(
                    &record,
                    absent | cancelled,
                    if may_be_acknowledged { absent & !cancelled } else { 0 },
                );
            }
            let Some(volume) = record.volume().and_then(|number| self.volume_numbered(number)) else {
                continue;
            };
            // Every mark that a flush reported was anchored, so a later record must not help a restored server reach it.
            if certain.covers(id) || volume.protection != Protection::Freshness {
                volume.note(id);
            }
            self.journal.add_pending(self.apply(&volume, id, &record, missing).unwrap_or(0));
        }
        Ok(())
    }

    fn volume_numbered(&self, number: u32) -> Option<Arc<VolumeState>> {
        let volumes = self.volumes.read();
        volumes.get(volumes.binary_search_by_key(&number, |volume| volume.number).ok()?).cloned()
    }

    fn apply(&self, state: &VolumeState, id: RecordId, record: &Record<'_>, missing: u32) -> Option<isize> {
        let layout = self.geometry.layout;
        match *record {
            Record::Write { volume, first, placement, entries } => {
                let piece = Piece::starting_at(layout, volume, first, entries.len() as u64);
                let seals = entries.iter().map(|entry| entry.seal);
                self.shards.with_new(piece.set.page, placement.cell, |page| {
                    self.replace(page, piece.set.entry, placement, id.position, state.tracked);
                    state.tracked.then(|| page.write(&piece, id.position, seals, missing))
                })
            }
            Record::Deallocate { volume, ref sectors } => {
                let in_page = |key: PageKey| {
                    self.shards.with(key, |page| {
                        key.pieces(sectors).map(|piece| page.deallocate(&piece, id.position)).sum::<isize>()
                    })
                };
                Some(self.shards.pages_in(layout, volume, sectors).into_iter().filter_map(in_page).sum())
            }
            Record::Writer { writer, keeps_loss, .. } => {
                state.set_writer(Some(writer), keeps_loss);
                None
            }
            Record::Cancel { .. } => None,
        }
    }

    /// A set moves to a new extent only when it holds nothing, or when its page was damaged. The page may be
    /// damaged now and have been whole then, or the reverse; either way the rest of the set is lost, not zero.
    fn replace(
        &self,
        page: &mut Page,
        entry: usize,
        Placement { extent, lost, .. }: Placement,
        position: u64,
        tracked: bool,
    ) {
        let current = page.place(entry);
        if current.and_then(Place::extent) != Some(extent) {
            page.floors().into_iter().for_each(|floors| floors.relocate(entry, position));
            let lost = tracked && (lost || current == Some(Place::Lost(None)));
            page.set_place(
                entry,
                if lost { Place::Lost(Some(extent)) } else { Place::Blank(extent) },
                &self.tree,
            );
        }
    }
}
