//! The part of a salvage that tries every sector, and looks elsewhere on the disk for those that fail.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::ops::Range;
use std::pin::pin;

use futures_util::{StreamExt, stream};

use hazel_core::{SECTOR_SIZE, Seal};

use super::for_each_block;
use super::scan::for_each_readable;
use crate::changes::Debt;
use crate::format::geometry::{Piece, SetKey};
use crate::format::journal::Record;
use crate::format::set_sector::{self, Entry, SetSector};
use crate::format::{Address, stamp};
use crate::media::read_checked;
use crate::volume::VolumeState;
use crate::{Disk, Metadata, Store};

/// Keeps the disk reading while sectors are being opened.
const SETS_AT_ONCE: usize = 8;

/// What became of a volume's sectors.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Salvaged {
    /// How many match the salvaged metadata.
    pub authentic: u64,
    /// Those that do not, but for which something else on the disk opens. They may be older than the rest.
    pub rescued: Vec<Range<u64>>,
    /// Those that nothing opens. Their reads fail until they are rewritten.
    pub lost: Vec<Range<u64>>,
}

/// A set with sectors that fail, and where other versions of those may be found. Each lead has its journal position.
#[derive(Default)]
struct Failing {
    sectors: Vec<u8>,
    set_sectors: Vec<(u64, u64)>,
    records: Vec<(u64, usize, Entry)>,
}

/// Also returns whether it has changed anything. The disk has been used up to the block `end`.
pub(super) async fn check_volume<D: Disk, A>(
    store: &Store<D, A>,
    volume: &VolumeState,
    end: u64,
    opens: impl AsyncFn(u64, &Seal, &[u8]) -> bool,
) -> (Salvaged, bool) {
    let (Store { media, map, .. }, size) = (store, volume.spec().sectors);
    let (mut found, mut failing) = (Salvaged::default(), BTreeMap::<u64, Failing>::new());
    let next_set = |from| map.next_set(media.layout(), volume.number, from, size);
    let read = async |set: SetKey| {
        let entries = map.entries(media, &set.whole()).await;
        let blocks = Vec::from_iter(entries.iter().map(|it| it.data_block().unwrap_or(0)));
        (set, media.try_read_data(&blocks).await, entries)
    };
    let sets = std::iter::successors(next_set(0), |set| next_set(set.whole().sectors().end));
    let mut sets = pin!(stream::iter(sets).map(read).buffered(SETS_AT_ONCE));
    while let Some((set, whole, entries)) = sets.next().await {
        for ((index, entry), sector) in (0..).zip(&entries).zip(set.whole().sectors().start..size) {
            let at = usize::from(index);
            let read = match (entry.data_block(), &whole) {
                _ if entry.seal == Seal::UNWRITTEN => continue,
                (None, _) => None,
                (Some(_), Some((data, metadata))) => {
                    Some((data[at * SECTOR_SIZE..][..SECTOR_SIZE].to_vec(), metadata.get(at).copied()))
                }
                (Some(block), None) => read_alone(store, block).await,
            };
            let seal = read.as_ref().map(|(data, it)| {
                it.as_ref().map_or(entry.seal, |it| volume.seal_on_disk(&entry.seal, it, data))
            });
            match seal.zip(read) {
                Some((Seal::UNWRITTEN, _)) => {}
                Some((seal, (data, _))) if opens(sector, &seal, &data).await => found.authentic += 1,
                _ => failing.entry(set.number()).or_default().sectors.push(index),
            }
        }
    }
    if volume.is_tracked && !failing.is_empty() {
        find_leads(store, volume, end, &mut failing).await;
    }
    let (mut debt, mut has_changed) = (Debt::default(), false);
    for (number, failing) in failing {
        let set = Piece::starting_at(
            media.layout(),
            volume.number,
            number * media.layout().set_sectors() as u64,
            1,
        )
        .set;
        let (entries, leads) = (map.entries(media, &set.whole()).await, leads_of(store, set, &failing).await);
        for index in failing.sectors.iter().copied().map(usize::from) {
            let (sector, current) = (set.whole().sectors().start + index as u64, entries[index]);
            let own = leads.iter().filter(|(at, _)| *at == index).map(|(_, entry)| *entry);
            let rescued =
                if volume.is_tracked { rescue(store, sector, current, own, &opens).await } else { None };
            extend(if rescued.is_some() { &mut found.rescued } else { &mut found.lost }, sector);
            let new = rescued.unwrap_or(Entry::LOST);
            if volume.is_tracked && new != current {
                debt.incur(store, volume, set.page, |page| page.write(set, std::iter::once((index, new))));
                has_changed = true;
            }
        }
    }
    debt.book(store, None);
    (found, has_changed)
}

async fn read_alone<D: Disk, A>(store: &Store<D, A>, block: u64) -> Option<(Vec<u8>, Option<Metadata>)> {
    store.media.read_sector(block, |data, metadata| Some((data.to_vec(), metadata.copied()))).await.ok()?
}

/// Searches the journal for their records, and the rest of the disk for any of their set sectors, old or damaged.
async fn find_leads<D: Disk, A>(
    store: &Store<D, A>,
    volume: &VolumeState,
    end: u64,
    failing: &mut BTreeMap<u64, Failing>,
) {
    let (media, layout) = (&store.media, store.media.layout());
    for_each_block(media, &media.keys.journal, |block| {
        for record in block.records(layout).filter(|record| record.volume() == Some(volume.number)) {
            let Record::Write { first, entries, .. } = record else { continue };
            let piece = Piece::starting_at(layout, volume.number, first, entries.len() as u64);
            if let Some(failing) = failing.get_mut(&piece.set.number()) {
                failing.records.extend(
                    piece.within.zip(entries).map(|(index, entry)| (block.after.position, index, *entry)),
                );
            }
        }
    })
    .await;
    for_each_readable(&media.disk, media.geometry.regions_start()..end, |at, block| {
        let heading = &SetSector::view(block).heading;
        if (heading.magic, heading.volume.get()) == (set_sector::MAGIC, volume.number)
            && let Some(failing) = failing.get_mut(&heading.index.get())
        {
            failing.set_sectors.push((heading.position.get(), at));
        }
    })
    .await;
}

/// The entries that the sectors of a set have had, the newest first. Nothing vouches for them.
async fn leads_of<D: Disk, A>(store: &Store<D, A>, set: SetKey, failing: &Failing) -> Vec<(usize, Entry)> {
    /// An adversary could leave any number.
    const MAX_SET_SECTORS: usize = 64;
    let (mut leads, mut set_sectors) = (failing.records.clone(), failing.set_sectors.clone());
    set_sectors.sort_by_key(|&lead| Reverse(lead));
    for (position, at) in set_sectors.into_iter().take(MAX_SET_SECTORS) {
        if let Ok(Some(sector)) =
            read_checked(&store.media.disk, at, |block| Some(SetSector::view(block).clone())).await
        {
            leads.extend(
                sector.entries(set.page.layout).enumerate().map(|(index, entry)| (position, index, entry)),
            );
        }
    }
    leads.sort_by_key(|(position, ..)| *position);
    leads.into_iter().rev().map(|(_, index, entry)| (index, entry)).collect()
}

/// An entry under which the sector opens: with the block that a lead names, or with the one that it has now.
async fn rescue<D: Disk, A>(
    store: &Store<D, A>,
    sector: u64,
    current: Entry,
    leads: impl Iterator<Item = Entry>,
    opens: &impl AsyncFn(u64, &Seal, &[u8]) -> bool,
) -> Option<Entry> {
    let mut tried = Vec::new();
    for lead in std::iter::once(current).chain(leads) {
        for block in [lead.address, current.address].into_iter().filter_map(Address::block) {
            if block >= store.allocator.lock().end() || tried.contains(&(block, lead.seal)) {
                continue;
            }
            tried.push((block, lead.seal));
            let Some((data, metadata)) = read_alone(store, block).await else { continue };
            let seal = metadata.as_ref().map_or(lead.seal, stamp::own_seal);
            if seal.has_data() && opens(sector, &seal, &data).await {
                let mut entry = Entry::of(seal, &data);
                entry.address = Address::new(block);
                return Some(entry);
            }
        }
    }
    None
}

fn extend(ranges: &mut Vec<Range<u64>>, sector: u64) {
    match ranges.last_mut() {
        Some(last) if last.end == sector => last.end += 1,
        _ => ranges.push(sector..sector + 1),
    }
}
