//! The way back for a disk that its anchor does not vouch for: take the newest state that is authentic, check
//! every sector of it, and anchor that. It gives up freshness, so only an operator may start it.

use std::collections::BTreeMap;
use std::io;
use std::time::Duration;

use hazel_core::{DeviceId, Key};
use hazel_hmt::Tree;
use parking_lot::Mutex;
use zeroize::Zeroizing;

use super::replay::{self, Certain};
use super::{Loaded, ahead, check_cells, check_length, for_each_block, load};
use crate::format::anchor::{AnchorState, Checkpoint, Salvages};
use crate::format::directory::Chunk;
use crate::format::geometry::{Cell, Extent, GROUP_EXTENTS, Geometry, Slot};
use crate::format::journal::Point;
use crate::format::{Keys, Mac};
use crate::media::read_checked;
use crate::memory::Shards;
use crate::{Anchor, Budgets, Disk, OpenError, Refusal, Store};

/// What the anchor says of the disk.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Verdict {
    /// The disk is the latest one, and opens as it is.
    Fresh,
    /// A start refuses it for this reason.
    Refused(Refusal),
    /// The disk has been used since, so the anchor is an old copy.
    AnchorIsOlder,
    /// There is no anchor to ask.
    AnchorIsLost,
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
    pub(super) store: Store<D, Captured>,
    verdict: Verdict,
    end: Point,
    pub(super) changed: bool,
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
        let old = anchor.map(AnchorState::decode).transpose()?;
        if let Some(old) = old.as_ref().filter(|old| old.device != device) {
            return Err(OpenError::ForeignAnchor(old.device));
        }
        let keys = Keys::derive(&secret);
        let geometry = load::header(&disk, &keys, device).await?;
        let mut epochs = BTreeMap::new();
        for_each_block(&disk, &keys, geometry, u64::MAX, |block| {
            epochs.insert(block.before.position, block.epoch);
        })
        .await;
        let progress = ahead::read_progress(&disk, &keys).await;
        let newest_epoch = epochs.values().copied().chain(progress.map(|it| it.epoch)).max().unwrap_or(0);

        let verdict = judge(&disk, &keys, geometry, old.as_ref(), newest_epoch).await?;
        let checkpoint = match &old {
            Some(old) if verdict == Verdict::Fresh => old.checkpoint,
            _ => best_checkpoint(&disk, &keys, geometry, progress.map(|it| it.root)).await?,
        };
        let loaded = Loaded::read(&disk, keys, geometry, checkpoint, budgets).await?;
        let start = loaded.directory.value.position;
        // Positions and epochs never repeat, whichever of the disk and the anchor has come further.
        let known_end = epochs.last_key_value().map_or(0, |(position, _)| position + 1).max(start);
        let end = Point {
            position: known_end.max(old.as_ref().map_or(0, |old| old.flushed.position)),
            chain: [0; 16],
        };
        let certain = old.as_ref().filter(|_| verdict == Verdict::Fresh).map(|old| Certain::new(old, None));
        let (epoch, salvages) = old.map_or((0, Salvages::default()), |old| (old.epoch, old.salvages));
        let anchored = AnchorState {
            device,
            secret,
            epoch: epoch.max(newest_epoch),
            checkpoint,
            flushed: end,
            salvages,
        };
        let mut store = Store::assemble(disk, Captured::default(), anchored, loaded, end, budgets).await?;

        let survey = match certain {
            // As an ordinary start would, so that a sector that was rolled back is not passed as the latest.
            Some(certain) => {
                let survey =
                    replay::survey(&store.disk, &store.keys, geometry, checkpoint.replay_from, &certain)
                        .await?;
                store.replay(&survey, &certain, None).await?;
                survey
            }
            None => store.replay_strays(&epochs, start, end).await.map_err(OpenError::Disk)?,
        };
        check_cells(&store.shards)?;
        store.survey_space(survey.extents);
        Ok(Self { store, verdict, end, changed: false })
    }

    /// What the anchor says of the disk.
    pub fn verdict(&self) -> &Verdict {
        &self.verdict
    }

    /// Whether committing would do anything that an ordinary start does not.
    pub fn is_needed(&self) -> bool {
        self.verdict != Verdict::Fresh || self.changed
    }

    /// Writes the salvaged state, and returns what the anchor must hold from now on. Until it does, the disk
    /// can be salvaged again. `now` is in seconds since 1970.
    pub async fn commit(self, now: u64) -> Result<Zeroizing<Vec<u8>>, OpenError> {
        let Self { mut store, end, .. } = self;
        let (extents, geometry) = (store.space.get_mut().extents, store.geometry);
        if check_length(&store.disk, geometry, extents).is_err() {
            store.disk.grow(geometry.end_of(extents)).await.map_err(OpenError::Disk)?;
            store.disk.reserve(0..geometry.end_of(0)).await.map_err(OpenError::Disk)?;
            for first in (0..extents).step_by(GROUP_EXTENTS as usize) {
                store.disk.reserve(geometry.group_slots(Extent(first))).await.map_err(OpenError::Disk)?;
            }
        }
        // A writer from before must not resend into a history that is no longer its own.
        store.volumes.get_mut().iter().for_each(|volume| volume.set_writer(None, false));
        let anchored = &mut store.rounds.get_mut().anchored;
        // Gateways tell salvages apart by their times.
        let last = now.max(anchored.salvages.last.saturating_add(1));
        anchored.salvages = Salvages { count: anchored.salvages.count + 1, last };
        // With the anchor lost, epochs that the disk does not show may have been used. None was this high.
        anchored.epoch = anchored.epoch.max(now);
        // No earlier stamp may prove anything from now on, not even one from within this second.
        let horizon = end.position + geometry.journal_blocks();
        let end = store.skip_void(end, 0..horizon, Duration::from_secs(now.saturating_add(1)));
        store.start_epoch(end, true).await?;
        store.anchor.load().await.map_err(OpenError::Anchor)
    }
}

/// Runs the checks of an ordinary start.
async fn judge(
    disk: &impl Disk,
    keys: &Keys,
    geometry: Geometry,
    old: Option<&AnchorState>,
    newest_epoch: u64,
) -> Result<Verdict, OpenError> {
    let Some(old) = old else { return Ok(Verdict::AnchorIsLost) };
    if newest_epoch > old.epoch || ahead::is_ahead(disk, keys, geometry, old).await {
        return Ok(Verdict::AnchorIsOlder);
    }
    let check = async {
        let directory = load::directory(disk, keys, geometry, &scratch_tree(keys)?, old.checkpoint).await?;
        let survey =
            replay::survey(disk, keys, geometry, old.checkpoint.replay_from, &Certain::new(old, None))
                .await?;
        check_length(disk, geometry, directory.value.extents.max(survey.extents))
    };
    match check.await {
        Ok(()) => Ok(Verdict::Fresh),
        Err(OpenError::Refused(refusal)) => Ok(Verdict::Refused(refusal)),
        // Metadata that cannot be read is as good as gone.
        Err(OpenError::Disk(_)) => Ok(Verdict::Refused(Refusal::WrongRoot)),
        Err(other) => Err(other),
    }
}

fn scratch_tree(keys: &Keys) -> Result<Tree, OpenError> {
    Tree::new(keys.tree.expose(), 0).map_err(OpenError::Hashers)
}

/// Of the checkpoints whose directories are whole, the one that was `last_anchored`, if all its pages are good. Failing
/// that, the one with the most good pages, and then the newest, which a power failure may have cut short.
async fn best_checkpoint(
    disk: &impl Disk,
    keys: &Keys,
    geometry: Geometry,
    last_anchored: Option<Mac>,
) -> Result<Checkpoint, OpenError> {
    let mut candidates = Vec::new();
    for (slot, mirror) in [Slot::A, Slot::B]
        .into_iter()
        .flat_map(|slot| geometry.mirrors(Cell::FIRST, slot).map(|at| (slot, at)))
    {
        let Ok(Some(first)) = read_checked(disk, mirror, |block| Chunk::check(keys, block)).await else {
            continue;
        };
        let checkpoint = Checkpoint {
            root: first.root,
            slot,
            replay_from: Point { position: 0, chain: [0; 16] },
            repeats: 0,
        };
        let tree = scratch_tree(keys)?;
        if candidates.iter().all(|(_, known)| *known != checkpoint)
            && let Ok(directory) = load::directory(disk, keys, geometry, &tree, checkpoint).await
        {
            let pages = &directory.value.pages;
            let whole = pages.len() - load::pages(disk, geometry, &tree, pages, &Shards::new()).await?;
            let is_sure = last_anchored == Some(checkpoint.root) && whole == pages.len();
            candidates.push(((is_sure, whole, directory.value.position), checkpoint));
        }
    }
    let best = candidates.into_iter().max_by_key(|(merit, _)| *merit);
    best.map(|(_, checkpoint)| checkpoint).ok_or(Refusal::NoCheckpoint.into())
}
