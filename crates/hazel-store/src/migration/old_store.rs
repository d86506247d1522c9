//! A disk of format 1 as its own recovery would have left it, worked out in memory. Nothing is written.

use std::collections::{BTreeMap, BTreeSet};
use std::io;

use futures_util::future::join_all;
use futures_util::{StreamExt, stream};
use hazel_core::{FlushMark, Key, Protection, Seal};

use super::format::{
    self, AnchorFields, Base, Chunk, Directory, GROUP_EXTENTS, Keys, Location, Places, Record, Written,
};
use crate::checkpoint::READS_AT_ONCE;
use crate::format::journal::AuthenticBlock;
use crate::format::set_sector::Entry;
use crate::format::{Address, Block, Mac};
use crate::map::{Bits, RankMap};
use crate::media::{Media, or_give_up, read_checked, read_mirrored};
use crate::recovery::load::check_length;
use crate::recovery::{Scan, Strays, read_stray, survey};
use crate::{Disk, DiskMismatch, OpenError};

/// A volume's number, and that of a set or a leaf page in it.
type Numbers = (u32, u64);

/// A set that the journal has changed.
struct Changed {
    place: Location,
    written: RankMap<Seal, 6>,
    deallocated: Bits<6>,
}

pub(super) struct OldStore {
    keys: Keys,
    pub(super) places: Places,
    pub(super) directory: Directory,
    /// A page that is damaged has no block.
    pages: BTreeMap<Numbers, Option<Box<Block>>>,
    changed: BTreeMap<Numbers, Changed>,
    /// The set that each extent which the journal names went to last, or none for one of cells.
    owners: BTreeMap<u32, Option<Numbers>>,
    /// The position after the journal's last block.
    pub(super) end: u64,
    /// The volumes with a write that the journal has and the disk has not.
    pub(super) incomplete: BTreeSet<u32>,
}

/// Reads the directory that has this root, from one slot of its cells.
pub(super) async fn read_directory(
    media: &Media<impl Disk>,
    keys: &Keys,
    root: Mac,
    slot: u8,
) -> Result<Directory, OpenError> {
    let (mut bytes, mut next, mut index) = (Vec::new(), Some(0), 0);
    while let Some(cell) = next {
        let check =
            |block: &_| Chunk::check(keys, block).filter(|chunk| (chunk.root, chunk.index) == (root, index));
        let found = read_mirrored(&media.disk, Places(media.geometry).mirrors(cell, slot), check).await;
        let chunk = found.map_err(OpenError::Disk)?.ok_or(DiskMismatch::WrongRoot)?.value;
        bytes.extend(chunk.bytes);
        (next, index) = (chunk.next, index + 1);
    }
    let directory = Directory::decode(&bytes).ok_or(DiskMismatch::WrongRoot)?;
    if keys.root_of(&directory, &bytes).await == root {
        Ok(directory)
    } else {
        Err(DiskMismatch::WrongRoot.into())
    }
}

impl OldStore {
    /// Its checkpoint alone.
    pub(super) async fn checkpoint(
        media: &Media<impl Disk>,
        secret: &Key,
        root: Mac,
        slot: u8,
    ) -> Result<Self, OpenError> {
        let (keys, places, disk) = (Keys::derive(secret), Places(media.geometry), &media.disk);
        let directory = read_directory(media, &keys, root, slot).await?;
        let read = async |entry: &format::PageEntry| {
            let check = |block: &Block| entry.matches(&keys, places, block).then(|| Box::new(*block));
            let found = or_give_up(disk, async || {
                read_mirrored(disk, places.mirrors(entry.cell.get(), entry.slot), check).await
            })
            .await;
            found.map(|found| ((entry.volume.get(), entry.index.get()), found.map(|found| found.value)))
        };
        let pages: Vec<_> = stream::iter(&directory.pages).map(read).buffered(READS_AT_ONCE).collect().await;
        let pages = pages.into_iter().collect::<io::Result<_>>().map_err(OpenError::Disk)?;
        let (changed, owners, incomplete) = Default::default();
        Ok(Self { keys, places, end: directory.position, directory, pages, changed, owners, incomplete })
    }

    pub(super) fn whole_pages(&self) -> usize {
        self.pages.values().flatten().count()
    }

    /// Checks the disk against its anchor, and replays its journal.
    pub(super) async fn open(
        media: &Media<impl Disk>,
        anchor: &AnchorFields,
        secret: &Key,
    ) -> Result<Self, OpenError> {
        let (keys, start) = (Keys::derive(secret), anchor.replay_from.position.get());
        let strays = Strays::find(media, &keys.journal).await;
        if anchor.is_salvaged == 0 && strays.are_ahead_of(media, anchor.epoch.get(), start) {
            return Err(DiskMismatch::Ahead.into());
        }
        let mut old = Self::checkpoint(media, secret, anchor.root, anchor.slot).await?;
        let (mut blocks, mut scan) =
            (Vec::new(), Scan::new(media, anchor.replay_from.into(), &[]).under(&keys.journal));
        if anchor.is_salvaged == 0 {
            let end =
                survey(media, Scan::new(media, scan.at, &[]).under(&keys.journal), anchor.flushed.into())
                    .await?
                    .end;
            while scan.at.position < end.position {
                blocks.push(scan.next().await.map_err(OpenError::Disk)?.ok_or(DiskMismatch::JournalChanged)?);
            }
            (scan.at == end).then_some(()).ok_or(DiskMismatch::JournalChanged)?;
        } else {
            for position in strays.positions(0, start) {
                blocks.extend(read_stray(media, &keys.journal, position).await.map_err(OpenError::Disk)?);
            }
        }
        let anchored = if anchor.is_salvaged == 0 { anchor.flushed.position.get() } else { 0 };
        old.replay(media, &blocks, anchored).await.map_err(OpenError::Disk)?;
        old.end = blocks.last().map_or(start, |last| last.after.position).max(anchor.flushed.position.get());
        if anchor.is_salvaged == 0 {
            check_length(&media.disk, old.places.end_of(old.directory.extents))?;
        }
        Ok(old)
    }

    /// A write that is not `anchored` counts only for the sectors whose ciphertext starts as it says.
    async fn replay(
        &mut self,
        media: &Media<impl Disk>,
        blocks: &[AuthenticBlock],
        anchored: u64,
    ) -> io::Result<()> {
        let cancel = |record| {
            if let Record::Cancel { write, sectors } = record { Some((write, sectors)) } else { None }
        };
        let cancelled: BTreeMap<_, _> =
            blocks.iter().flat_map(|it| format::records(&it.bytes)).filter_map(cancel).collect();
        let (places, mut missing) = (self.places, BTreeSet::new());
        for block in blocks {
            let position = block.before.position;
            let examine = async |record| match record {
                Record::Write { first, extent, sectors, .. } if position >= anchored => (
                    absent_sectors(
                        media,
                        places.data(extent).start + first % places.set_sectors() as u64,
                        sectors,
                    )
                    .await,
                    record,
                ),
                _ => (Ok(0), record),
            };
            for (index, (absent, record)) in
                join_all(format::records(&block.bytes).map(examine)).await.into_iter().enumerate()
            {
                let (absent, cancelled) = (absent?, cancelled.get(&(position, index)).copied().unwrap_or(0));
                if let Record::Write { volume, first, sectors, .. } = record {
                    for (bit, sector) in
                        (0..sectors.len()).zip(first..).filter(|(bit, _)| cancelled >> bit & 1 == 0)
                    {
                        if absent >> bit & 1 == 1 {
                            missing.insert((volume, sector))
                        } else {
                            missing.remove(&(volume, sector))
                        };
                    }
                }
                self.apply(&record, absent | cancelled, position, position < anchored);
            }
        }
        self.incomplete = missing.into_iter().map(|(volume, _)| volume).collect();
        Ok(())
    }

    fn apply(&mut self, record: &Record<'_>, skipped: u32, position: u64, is_anchored: bool) {
        let (Record::Write { volume, .. }
        | Record::Deallocate { volume, .. }
        | Record::Writer { volume, .. }) = *record
        else {
            return;
        };
        let Some(entry) = self.directory.volumes.iter_mut().find(|entry| entry.number == volume) else {
            return;
        };
        if is_anchored || entry.spec.protection != Protection::Freshness {
            entry.mark = entry.mark.max(FlushMark(position + 1));
        }
        let (size, page_size) =
            (self.places.set_sectors() as u64, (self.places.set_sectors() * self.places.page_sets()) as u64);
        match *record {
            Record::Writer { writer, keeps_loss, .. } => {
                (entry.writer, entry.may_lack_writes) = (Some(writer), entry.may_lack_writes && keeps_loss)
            }
            Record::Write { first, extent, cell, is_lost, sectors, .. } => {
                let (set, cells) = ((volume, first / size), Places::extent_of(cell));
                self.directory.extents =
                    self.directory.extents.max(extent.max(cells.unwrap_or(0)).saturating_add(1));
                self.owners
                    .extend(cells.map(|extent| (extent, None)).into_iter().chain([(extent, Some(set))]));
                // A set moved to a new extent only when it held nothing, or when its page was damaged.
                let old = self.place(set);
                let is_lost = is_lost || old.is_some_and(|old| old.extent.is_none());
                let new =
                    Location { extent: Some(extent), base: if is_lost { Base::Lost } else { Base::Blank } };
                let changed = self.change(set, new);
                changed.place = if changed.place.extent == new.extent { changed.place } else { new };
                let indices = (0..)
                    .zip(0..size)
                    .skip_while(|(_, within)| *within < first % size)
                    .map(|(index, _)| index);
                for ((bit, written), index) in sectors.iter().enumerate().zip(indices) {
                    if skipped >> bit & 1 == 0 {
                        changed.deallocated.remove(index);
                        changed.written.insert(index, written.seal);
                    }
                }
            }
            // Each was within one leaf page.
            Record::Deallocate { ref sectors, .. } => {
                for number in sectors.start / size
                    ..sectors.end.min(sectors.start.saturating_add(page_size)).div_ceil(size)
                {
                    let Some(place) = self.place((volume, number)) else { continue };
                    let changed = self.change((volume, number), place);
                    for (index, _) in
                        (0..).zip(number * size..(number + 1) * size).filter(|(_, it)| sectors.contains(it))
                    {
                        changed.written.remove(index);
                        changed.deallocated.insert(index);
                    }
                }
            }
            Record::Cancel { .. } => {}
        }
    }

    fn change(&mut self, set: Numbers, if_new: Location) -> &mut Changed {
        let place = self.place(set).unwrap_or(if_new);
        self.changed.entry(set).or_insert_with(|| Changed {
            place,
            written: RankMap::default(),
            deallocated: Bits::default(),
        })
    }

    /// Where a set is, if it was ever touched.
    fn place(&self, (volume, number): Numbers) -> Option<Location> {
        let per_page = self.places.page_sets() as u64;
        match (self.changed.get(&(volume, number)), self.pages.get(&(volume, number / per_page))) {
            (Some(changed), _) => Some(changed.place),
            (None, Some(Some(page))) => format::place_in(page, usize::try_from(number % per_page).ok()?),
            (None, page) => page.map(|_| Location { extent: None, base: Base::Lost }),
        }
    }

    /// The same, but in a journal with holes its deallocation may be missing, and its extent another's by now.
    fn final_place(&self, set: Numbers) -> Option<Location> {
        let is_displaced = |place: &Location| {
            place.extent.and_then(|it| self.owners.get(&it)).is_some_and(|owner| *owner != Some(set))
        };
        self.place(set).map(|place| {
            if is_displaced(&place) { Location { extent: None, base: Base::Lost } } else { place }
        })
    }

    /// The sets that were ever touched, in order.
    pub(super) fn sets(&self) -> impl Iterator<Item = Numbers> {
        let per_page = self.places.page_sets() as u64;
        let changed = self.changed.keys().map(|(volume, number)| (*volume, number / per_page));
        let pages: BTreeSet<_> = self.pages.keys().copied().chain(changed).collect();
        let sets_of = move |(volume, page): Numbers| {
            (page * per_page..(page + 1) * per_page).map(move |set| (volume, set))
        };
        pages.into_iter().flat_map(sets_of).filter(|set| self.place(*set).is_some())
    }

    /// The block of a set's set sector.
    pub(super) fn slot_in_use(&self, set: Numbers) -> Option<u64> {
        let Location { extent, base: Base::Stored(slot, _) } = self.final_place(set)? else { return None };
        Some(self.places.slot(extent?, slot))
    }

    /// The blocks that hold nothing, although their space was reserved: spare slots, and spare cells.
    pub(super) fn spare_blocks(&self) -> Vec<u64> {
        let mut used: Vec<_> = self.sets().filter_map(|set| self.slot_in_use(set)).collect();
        used.extend(
            self.directory.pages.iter().flat_map(|page| self.places.mirrors(page.cell.get(), page.slot)),
        );
        used.sort_unstable();
        let extents = 0..self.directory.extents.next_multiple_of(GROUP_EXTENTS);
        let slots = extents.flat_map(|extent| [0, 1].map(|slot| self.places.slot(extent, slot)));
        let holders: BTreeSet<_> =
            self.directory.pages.iter().filter_map(|page| Places::extent_of(page.cell.get())).collect();
        let cells = holders
            .into_iter()
            .filter(|it| self.owners.get(it).is_none_or(Option::is_none))
            .flat_map(Places::page_cells);
        let cells = cells.flat_map(|cell| [0, 1].map(|slot| self.places.mirrors(cell, slot))).flatten();
        slots.chain(cells).filter(|block| used.binary_search(block).is_err()).collect()
    }

    /// A set's sectors, as format 2 has them.
    pub(super) async fn entries(
        &self,
        media: &Media<impl Disk>,
        set: Numbers,
        is_tracked: bool,
    ) -> io::Result<Vec<Entry>> {
        let (Some(place), count) = (self.final_place(set), self.places.set_sectors()) else {
            return Ok(vec![Entry::UNWRITTEN; self.places.set_sectors()]);
        };
        let mut seals = match (place.base, place.extent, self.slot_in_use(set)) {
            // Such a set's sectors said themselves whether they were unwritten or lost.
            (_, Some(_), _) if !is_tracked => vec![zerocopy::FromZeros::new_zeroed(); count],
            (Base::Blank, ..) => vec![Seal::UNWRITTEN; count],
            (Base::Stored(_, hash), _, Some(slot)) => {
                let check = |block: &Block| {
                    (self.keys.tree.hash_block(block) == hash)
                        .then(|| format::seals_in(media.layout(), block))
                };
                or_give_up(&media.disk, async || read_checked(&media.disk, slot, check).await)
                    .await?
                    .unwrap_or_else(|| {
                        tracing::error!(
                            volume = set.0,
                            set = set.1,
                            "a set sector is damaged: its sectors are lost until rewritten"
                        );
                        vec![Seal::LOST; count]
                    })
            }
            _ => vec![Seal::LOST; count],
        };
        if let Some(changed) = self.changed.get(&set).filter(|_| is_tracked) {
            changed.deallocated.iter().for_each(|index| seals[index] = Seal::UNWRITTEN);
            changed
                .written
                .iter()
                .filter(|_| place.extent.is_some())
                .for_each(|(index, seal)| seals[index] = *seal);
        }
        // A lost sector keeps its block, where a salvage may yet find it whole.
        let entry = |(seal, index): (Seal, u64)| match place.extent.filter(|_| seal != Seal::UNWRITTEN) {
            Some(extent) => Entry::unchecked(seal, Address::new(self.places.data(extent).start + index)),
            None => Entry::unchecked(seal, Address::NONE),
        };
        Ok(seals.into_iter().zip(0..).map(entry).collect())
    }
}

/// One bit for each sector of a write that the disk does not hold. A sector that cannot be read counts as held, since
/// its old value is gone either way.
async fn absent_sectors(media: &Media<impl Disk>, first: u64, sectors: &[Written]) -> io::Result<u32> {
    let mut absent = 0;
    for ((bit, written), block) in sectors.iter().enumerate().zip(first..) {
        let is_held = media.read_sector(block, |data, _| Some(data.starts_with(&written.prefix))).await?;
        absent |= u32::from(is_held == Some(false)) << bit;
    }
    Ok(absent)
}
