//! The migration from format 1, and all that knows that format.
//!
//! It moves no data: each old set's extent and seals become entries of new sets. A full disk has only its spare slots
//! to work in, so it goes in stages. Each is a checkpoint that holds a cursor and frees the slots of the sets before it.
//! All else of the old store stays as it is until the last stage, so that a start after a crash can read it again.

mod format;
mod old_store;

use format::{AnchorFields, Chunk, Keys, Places};
use futures_util::future::join_all;
use hazel_core::{DeviceId, Key, Seal};
use old_store::OldStore;
use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, KnownLayout, Unaligned};
use zeroize::Zeroizing;

use crate::changes::{self, Debt};
use crate::checkpoint::{Occasion, READS_AT_ONCE};
use crate::format::anchor::{self, AnchorState, Checkpoint, Salvages};
use crate::format::geometry::{HEADER_BLOCKS, Piece};
use crate::format::header;
use crate::format::journal::Point;
use crate::format::leaf_page::Leaf;
use crate::format::set_sector::Entry;
use crate::format::tree::{Migration, Pointer};
use crate::media::{Media, read_checked, write_fixed};
use crate::recovery::{self, Strays, checkpoint_unadmitted};
use crate::space::{Allocator, Demand};
use crate::store::Setup;
use crate::table::Table;
use crate::volume::VolumeState;
use crate::{Anchor, Disk, DiskMismatch, OpenError, Store, Verdict, census};

/// How far a migration has come. The root keeps it.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
struct Progress {
    anchor: AnchorFields,
    /// The first pair of old sets that is not converted yet. Two old sets are three new ones.
    volume: U32,
    pair: U64,
    reserved: [u8; 8],
}

impl Progress {
    const DONE: (u32, u64) = (u32::MAX, u64::MAX);

    fn cursor(&self) -> (u32, u64) {
        (self.volume.get(), self.pair.get())
    }

    fn at(self, (volume, pair): (u32, u64)) -> Option<Migration> {
        Some(zerocopy::transmute!(Self { volume: volume.into(), pair: pair.into(), ..self }))
    }
}

pub(crate) fn is_older(version: u32) -> bool {
    version == format::VERSION
}

/// Whether an anchor is of a disk whose migration has not begun.
pub(crate) fn is_due(anchor: &[u8]) -> bool {
    anchor::version_of(anchor).is_ok_and(|(version, _)| is_older(version))
}

fn old_anchor(bytes: &[u8]) -> Result<(AnchorFields, Key), OpenError> {
    let (fields, secret) =
        AnchorFields::read_from_prefix(anchor::version_of(bytes)?.1).map_err(|_| OpenError::NotAnAnchor)?;
    Ok((fields, Key::from_bytes(secret.try_into().map_err(|_| OpenError::NotAnAnchor)?)))
}

/// Reads an anchor of either format. One of format 1 names no checkpoint.
pub(crate) fn decode_anchor(bytes: &[u8]) -> Result<AnchorState, OpenError> {
    if !is_due(bytes) {
        return AnchorState::decode(bytes);
    }
    let (fields, secret) = old_anchor(bytes)?;
    Ok(AnchorState {
        device: fields.device(),
        secret,
        epoch: fields.epoch.get(),
        checkpoint: Checkpoint { sequence: 0, root: Pointer::NONE, replay_from: fields.flushed.into() },
        flushed: fields.flushed.into(),
        salvages: Salvages { count: fields.salvages.get(), last: fields.last_salvage.get() },
    })
}

/// Checks a disk whose header has this `version` against its old anchor, and anchors a store with its volumes, in which
/// nothing is converted yet.
pub(crate) async fn begin<D: Disk, A: Anchor>(
    media: Media<D>,
    version: u32,
    anchor: &[u8],
    setup: Setup<A>,
    may_have_lost_cache: bool,
) -> Result<Store<D, A>, OpenError> {
    let (fields, secret) = old_anchor(anchor)?;
    is_older(version).then_some(()).ok_or(DiskMismatch::Ahead)?;
    let old = OldStore::open(&media, &fields, &secret).await?;
    // The anchor that was read may not be durable yet, and the one before it needs the spare slots.
    setup.anchor.store(anchor).await.map_err(OpenError::Anchor)?;

    let (capacity, length) =
        (media.disk.capacity().map_err(OpenError::Disk)?, old.places.end_of(old.directory.extents));
    media.disk.grow(length.min(capacity)).await.map_err(OpenError::Disk)?;
    let allocator = Allocator::new(media.geometry, length.min(capacity), media.disk.is_device(), capacity);
    allocator.lock().fill(old.spare_blocks().into_iter());
    let table = Table::new(media.layout(), &old.directory.volumes, old.directory.next_volume);
    for volume in table.all() {
        // An untracked volume has no records to check, so any that was ever written to counts.
        let is_affected = if volume.is_tracked {
            old.incomplete.contains(&volume.number)
        } else {
            volume.entry().writer.is_some()
        };
        match fields.is_salvaged != 0 {
            true => volume.set_writer(None, false),
            false if may_have_lost_cache && is_affected => volume.note_loss(),
            false => {}
        }
    }
    let store =
        Store::assemble(media, setup, table, allocator, Point { position: old.end, ..Point::default() });
    let mut tree = store.tree.lock().await;
    (tree.migration, tree.leaks) = (Progress { anchor: fields, ..Progress::new_zeroed() }.at((0, 0)), 1);
    drop(tree);
    checkpoint_unadmitted(&store, Occasion::Restart).await?;
    Ok(store)
}

/// Finishes a migration, if one is under way.
pub(crate) async fn resume<D: Disk, A: Anchor>(store: &Store<D, A>) -> Result<(), OpenError> {
    let Some(progress) = store.tree.lock().await.migration else { return Ok(()) };
    let (media, progress): (_, Progress) = (&store.media, zerocopy::transmute!(progress));
    // From now on the earlier release must not try to salvage the disk. One mirror is whole while the other is written.
    for mirror in HEADER_BLOCKS {
        let written =
            write_fixed(&media.disk, &[mirror], &header::encode(&media.keys, store.device(), media.geometry))
                .await;
        media.health.vital("writing the header", written)?;
        store.flusher.round(media).await.flush().await?;
    }
    if progress.cursor() != Progress::DONE {
        let secret = store.flusher.round(media).await.anchored().secret.clone();
        convert(store, &OldStore::open(media, &progress.anchor, &secret).await?, progress).await?;
    }
    census::reclaim_then(store, |tree| tree.migration = None).await?;
    tracing::info!(device = %store.device(), "the disk has been migrated to format 2");
    Ok(())
}

async fn convert<D: Disk, A: Anchor>(
    store: &Store<D, A>,
    old: &OldStore,
    progress: Progress,
) -> Result<(), OpenError> {
    let (media, allocator) = (&store.media, &store.allocator);
    let mut pairs: Vec<_> = old.sets().map(|(volume, set)| (volume, set / 2)).collect();
    pairs.dedup();
    let (total, first) = (pairs.len().max(1), pairs.partition_point(|pair| *pair < progress.cursor()));
    let mut shown = None;
    let mut end_stage = async |cursor| {
        let percent = 100 * pairs.partition_point(|pair| *pair < cursor) / total;
        if shown.replace(percent) != Some(percent) {
            tracing::info!(device = %store.device(), "migrating the disk to format 2: {percent}%");
        }
        store.tree.lock().await.migration = progress.at(cursor);
        checkpoint_unadmitted(store, Occasion::Routine).await
    };
    for batch in pairs[first..].chunks(READS_AT_ONCE) {
        let read = async |&(number, pair): &(u32, u64)| {
            let Some(volume) = store.table.numbered(number) else { return Ok(None) };
            let [one, other] =
                [0, 1].map(|half| old.entries(media, (number, 2 * pair + half), volume.is_tracked));
            std::io::Result::Ok(Some((pair, [one.await?, other.await?].concat(), volume)))
        };
        for found in join_all(batch.iter().map(read)).await {
            let Some((pair, entries, volume)) = found.map_err(OpenError::Disk)? else { continue };
            let promise = || {
                allocator.try_promise(3 + 2 * changes::page_blocks(media.layout(), &volume), Demand::Neutral)
            };
            if store.journal.add_pending(0) || promise().is_none() {
                end_stage((volume.number, pair)).await?;
            }
            while promise().is_none() {
                recovery::grow(store).await?;
            }
            add(store, &volume, pair * entries.len() as u64, &entries).book(store, promise());
            let slots =
                [0, 1].into_iter().filter_map(|half| old.slot_in_use((volume.number, 2 * pair + half)));
            slots.for_each(|slot| allocator.lock().free(slot));
        }
    }
    end_stage(Progress::DONE).await
}

/// Gives the sets from the sector `first` on these entries.
fn add<D: Disk, A>(store: &Store<D, A>, volume: &VolumeState, first: u64, entries: &[Entry]) -> Debt {
    let (layout, mut debt) = (store.media.layout(), Debt::default());
    let pieces = Piece::split(layout, volume.number, first..first + entries.len() as u64);
    for (Piece { set, .. }, entries) in pieces.zip(entries.chunks(layout.set_sectors())) {
        let start = entries[0].address.block().unwrap_or(0);
        let is_adjacent = |(entry, block): (&Entry, u64)| entry.data_block() == Some(block);
        debt.incur(store, volume, set.page, |page| match entries {
            _ if entries.iter().all(Entry::is_unwritten) => Default::default(),
            _ if entries.iter().all(|entry| entry.seal == Seal::LOST && entry.address.block().is_none()) => {
                page.reset(set, Some(Leaf::LOST))
            }
            _ if !volume.is_tracked && entries.iter().zip(start..).all(is_adjacent) => {
                page.reset(set, Some(Leaf::in_place(start)))
            }
            _ => page
                .write(set, entries.iter().copied().enumerate().filter(|(_, entry)| !entry.is_unwritten())),
        });
    }
    debt
}

/// The salvage of a disk of format 1. It only makes an anchor, with which the next start migrates what is there.
pub(crate) struct Salvage {
    fields: AnchorFields,
    secret: Key,
}

impl Salvage {
    pub(crate) async fn examine(
        media: &Media<impl Disk>,
        anchor: Option<&[u8]>,
        device: DeviceId,
        secret: Key,
    ) -> Result<(Verdict, Self), OpenError> {
        let known = anchor.map(decode_anchor).transpose()?;
        let checked = match anchor {
            Some(anchor) if is_due(anchor) => {
                let (fields, _) = old_anchor(anchor)?;
                Some(OldStore::open(media, &fields, &secret).await.map(|_| fields))
            }
            Some(_) => Some(Err(DiskMismatch::WrongRoot.into())),
            None => None,
        };
        let (verdict, checked) = Verdict::of(checked)?;
        let mut fields = match checked {
            Some(fields) => fields,
            None => best_checkpoint(media, &secret).await?,
        };
        let strays = Strays::find(media, &Keys::derive(&secret).journal).await;
        (fields.is_salvaged, fields.device) = (1, device.to_bytes());
        fields.epoch.set(known.as_ref().map_or(0, |known| known.epoch).max(strays.newest_epoch()));
        let flushed = known.as_ref().map_or(0, |known| known.flushed.position);
        fields.flushed.position.set(flushed.max(strays.end()).max(fields.replay_from.position.get()));
        let Salvages { count, last } = known.map(|known| known.salvages).unwrap_or_default();
        (fields.salvages, fields.last_salvage) = (count.into(), last.into());
        Ok((verdict, Self { fields, secret }))
    }

    pub(crate) fn commit(mut self, now: u64) -> Zeroizing<Vec<u8>> {
        let fields = &mut self.fields;
        let Salvages { count, last } =
            Salvages { count: fields.salvages.get(), last: fields.last_salvage.get() }.and_one_more(now);
        (fields.salvages, fields.last_salvage, fields.epoch) =
            (count.into(), last.into(), (fields.epoch.get().max(now) + 1).into());
        [&anchor::MAGIC[..], &format::VERSION.to_le_bytes(), fields.as_bytes(), self.secret.expose()]
            .concat()
            .into()
    }
}

/// Of the checkpoints whose directories are whole, the one with the most good pages, and then the newest.
async fn best_checkpoint(media: &Media<impl Disk>, secret: &Key) -> Result<AnchorFields, OpenError> {
    let (keys, mut candidates) = (Keys::derive(secret), Vec::new());
    for (slot, at) in
        [0, 1].into_iter().flat_map(|slot| Places(media.geometry).mirrors(0, slot).map(|at| (slot, at)))
    {
        if let Ok(Some(first)) = read_checked(&media.disk, at, |block| Chunk::check(&keys, block)).await
            && let Ok(old) = OldStore::checkpoint(media, secret, first.root, slot).await
        {
            let mut fields = AnchorFields::new_zeroed();
            (fields.root, fields.slot, fields.replay_from.position) =
                (first.root, slot, old.directory.position.into());
            candidates.push(((old.whole_pages(), old.directory.position), fields));
        }
    }
    let best = candidates.into_iter().max_by_key(|(merit, _)| *merit);
    best.map(|(_, fields)| fields).ok_or(DiskMismatch::NoCheckpoint.into())
}
