//! The way back for a disk that its anchor does not vouch for: take the newest state that is authentic, check
//! every sector of it, and anchor that. It gives up freshness, so only an operator may start it.

use std::io;

use hazel_core::{DeviceId, Key, Seal, VolumeId};
use parking_lot::Mutex;
use zeroize::Zeroizing;

use super::load::{Strictness, Top};
use super::replay::Replay;
use super::rescue::Salvaged;
use super::verdict::Verdict;
use super::{Scan, Strays, assemble, check, checkpoint_unadmitted, load, read_stray, rebuild, rescue};
use crate::checkpoint::Occasion;
use crate::format::anchor::{AnchorState, Checkpoint, Salvages};
use crate::format::journal::Point;
use crate::format::ring::RingEntry;
use crate::media::Media;
use crate::store::Setup;
use crate::{Anchor, Budgets, Disk, DiskMismatch, OpenError, Store, migration};

impl Salvages {
    /// The record after one more at `now`. Gateways tell salvages apart by their times.
    pub(crate) fn and_one_more(self, now: u64) -> Self {
        Self { count: self.count + 1, last: now.max(self.last.saturating_add(1)) }
    }
}

/// Holds the new anchor state until the caller has a place for it.
#[derive(Default)]
pub(super) struct Captured(Mutex<Zeroizing<Vec<u8>>>);

impl Anchor for Captured {
    async fn load(&self) -> io::Result<Zeroizing<Vec<u8>>> {
        Ok(self.0.lock().clone())
    }

    async fn store(&self, bytes: &[u8]) -> io::Result<()> {
        *self.0.lock() = bytes.to_vec().into();
        Ok(())
    }
}

/// A disk as it can be salvaged. Nothing is written before [`commit`](Self::commit).
pub struct Salvage<D> {
    found: Found<D>,
    verdict: Verdict,
    has_changed: bool,
}

enum Found<D> {
    Store {
        store: Box<Store<D, Captured>>,
        is_migrating: bool,
        /// The block after the last that is known to have been used.
        end: u64,
    },
    /// It is of an earlier release, and is migrated at its next start.
    Older(Box<migration::Salvage>),
}

impl<D: Disk> Salvage<D> {
    /// Finds the newest authentic checkpoint, and replays whatever is left of the journal after it.
    pub async fn examine(
        disk: D,
        anchor: Option<&[u8]>,
        device: DeviceId,
        secret: Key,
        budgets: Budgets,
    ) -> Result<Self, OpenError> {
        let old = anchor.map(migration::decode_anchor).transpose()?;
        if let Some(old) = old.as_ref().filter(|old| old.device != device) {
            return Err(OpenError::ForeignAnchor(old.device));
        }
        let (media, version) = load::media(disk, device, &secret).await?;
        let checked = match (&old, anchor) {
            (_, Some(anchor)) if migration::is_due(anchor) => Some(Err(DiskMismatch::Ahead.into())),
            (Some(old), _) => Some(check(&media, old, &[]).await),
            (None, _) => None,
        };
        let (mut verdict, mut checked) = Verdict::of(checked)?;
        if checked.is_none() && migration::is_older(version) {
            let (verdict, found) = migration::Salvage::examine(&media, anchor, device, secret).await?;
            return Ok(Self { found: Found::Older(found.into()), verdict, has_changed: false });
        }
        let (ring, strays) = (load::ring(&media).await, Strays::find(&media, &media.keys.journal).await);
        let newest_epoch = ring.iter().map(|entry| entry.epoch.get()).fold(strays.newest_epoch(), u64::max);
        if old.as_ref().is_some_and(|old| newest_epoch > old.epoch) {
            (verdict, checked) = (Verdict::AnchorIsOlder, None);
        }
        let mut entries: Vec<_> = ring
            .iter()
            .copied()
            .chain(old.as_ref().filter(|_| verdict != Verdict::AnchorIsOlder).map(RingEntry::of))
            .collect();
        entries.sort_by_key(|entry| std::cmp::Reverse(entry.sequence));
        let (entry, top) = newest_readable(&media, &entries).await?;

        // Positions, epochs and sequence numbers never repeat, whichever of the disk and the anchor has come further.
        let position = entries
            .iter()
            .map(|it| it.position.get())
            .chain(old.as_ref().map(|it| it.flushed.position))
            .fold(strays.end(), u64::max);
        let sequence = entries
            .iter()
            .map(|it| it.sequence.get())
            .chain(old.as_ref().map(|it| it.checkpoint.sequence))
            .max();
        let end = Point { position, ..Point::default() };
        let anchored = AnchorState {
            device,
            secret,
            epoch: old.as_ref().map_or(0, |old| old.epoch).max(newest_epoch),
            checkpoint: Checkpoint { sequence: sequence.unwrap_or(0), root: entry.root, replay_from: end },
            flushed: end,
            salvages: old.as_ref().map(|old| old.salvages).unwrap_or_default(),
        };
        let (is_migrating, used) = (top.tree.migration.is_some(), top.root.end.get());
        let length =
            if is_migrating { used } else { used.max(media.disk.blocks().map_err(OpenError::Disk)?) };
        let setup = Setup { anchor: Captured::default(), anchored, budgets, entropy: 0 };
        let store = Box::new(assemble(media, setup, &top, length, end)?);
        top.install(&store, if is_migrating { Strictness::Start } else { Strictness::Salvage }).await?;

        let mut replay = Replay::default();
        replay.is_salvage = true;
        match checked.zip(old) {
            // As an ordinary start would, so that a sector that was rolled back is not passed as the latest.
            Some((checked, old)) => {
                replay.anchored = old.flushed.position;
                replay
                    .chain(
                        &store,
                        Scan::new(&store.media, old.checkpoint.replay_from, &[]),
                        checked.survey.end,
                    )
                    .await?;
            }
            None => {
                for position in strays.positions(entry.epoch.get(), entry.position.get()) {
                    if let Some(block) = read_stray(&store.media, &store.media.keys.journal, position)
                        .await
                        .map_err(OpenError::Disk)?
                    {
                        replay.block(&store, &block).await.map_err(OpenError::Disk)?;
                    }
                }
            }
        }
        replay.note_losses(&store);
        Ok(Self { found: Found::Store { store, is_migrating, end: used }, verdict, has_changed: false })
    }

    /// What the anchor says of the disk.
    pub fn verdict(&self) -> &Verdict {
        &self.verdict
    }

    /// Whether committing would do anything that an ordinary start does not.
    pub fn is_needed(&self) -> bool {
        self.verdict != Verdict::Fresh || self.has_changed
    }

    /// Whether the salvaged state has this snapshot. A read checks its sectors as it does at any other time.
    pub fn has_snapshot(&self, id: VolumeId) -> bool {
        matches!(&self.found, Found::Store { store, .. } if store.table.open(id).is_some())
    }

    /// Checks every written sector of a protected volume with `opens`, which gets its number, a seal and its
    /// ciphertext. A volume that the disk does not have has no sectors.
    ///
    /// Returns `None` for a disk that has yet to be migrated, whose sectors cannot be checked before that.
    pub async fn check_volume(
        &mut self,
        id: VolumeId,
        opens: impl AsyncFn(u64, &Seal, &[u8]) -> bool,
    ) -> Option<Salvaged> {
        let Found::Store { store, is_migrating: false, end } = &self.found else { return None };
        let Some(volume) = store.table.open(id).filter(|it| it.frozen().is_none()) else {
            return Some(Salvaged::default());
        };
        let (found, has_changed) = Box::pin(rescue::check_volume(store, &volume, *end, opens)).await;
        self.has_changed |= has_changed;
        Some(found)
    }

    /// Writes the salvaged state, and returns what the anchor must hold from now on. Until it does, the disk
    /// can be salvaged again. `now` is in seconds since 1970.
    pub async fn commit(self, now: u64) -> Result<Zeroizing<Vec<u8>>, OpenError> {
        let (store, is_migrating) = match self.found {
            Found::Store { store, is_migrating, .. } => (store, is_migrating),
            Found::Older(older) => return Ok(older.commit(now)),
        };
        let (disk, end) = (&store.media.disk, store.allocator.lock().end());
        if disk.blocks().map_err(OpenError::Disk)? < end.max(store.media.geometry.regions_start()) {
            disk.grow(end)
                .await
                .and(disk.reserve(0..store.media.geometry.regions_start()).await)
                .map_err(OpenError::Disk)?;
        }
        if !is_migrating {
            rebuild::free_map(&store).await.map_err(OpenError::Disk)?;
        }
        // A writer from before must not resend into a history that is no longer its own.
        store.table.all().iter().for_each(|volume| volume.set_writer(None, false));
        store.flusher.round(&store.media).await.amend(|anchored| {
            // With the anchor lost, epochs that the disk does not show may have been used. None was this high.
            (anchored.salvages, anchored.epoch) =
                (anchored.salvages.and_one_more(now), anchored.epoch.max(now));
        });
        checkpoint_unadmitted(&store, Occasion::Salvage).await?;
        store.flusher.anchor.load().await.map_err(OpenError::Anchor)
    }
}

/// The first of these checkpoints whose root and table can be read.
async fn newest_readable(
    media: &Media<impl Disk>,
    entries: &[RingEntry],
) -> Result<(RingEntry, Top), OpenError> {
    for &entry in entries {
        match Top::read(media, entry.root, Strictness::Salvage).await {
            Err(OpenError::Refused(_)) => {}
            top => return Ok((entry, top?)),
        }
    }
    Err(DiskMismatch::NoCheckpoint.into())
}
