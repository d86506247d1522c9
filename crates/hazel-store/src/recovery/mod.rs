//! Opening a store: check the disk against the anchor, replay the journal, and start a new epoch.
//!
//! Nothing is written until every check has passed, so a refused disk is left as it was found. A crash during
//! recovery is just another crash: the last step is one anchor update.

mod ahead;
mod load;
mod losses;
mod replay;
mod rescue;
mod salvage;
mod scan;
mod strays;

use std::collections::BTreeSet;
use std::ops::Range;
use std::time::Duration;

use hazel_core::{Layout, SECTOR_SIZE};
use hazel_hmt::Tree;
pub use load::device_of;
pub(crate) use load::read_directory;
use losses::Losses;
pub(crate) use replay::missing_sectors;
pub use rescue::Salvaged;
pub use salvage::{Salvage, Verdict};
pub(crate) use scan::{Scan, for_each_block};
use tokio::sync::Mutex;

use crate::checkpoint::Written;
use crate::flush::Rounds;
use crate::format::Keys;
use crate::format::anchor::{AnchorState, Checkpoint};
use crate::format::directory::Directory;
use crate::format::geometry::Geometry;
use crate::format::journal::Point;
use crate::journal::Journal;
use crate::media::Mirrored;
use crate::memory::{CacheClock, Shards};
use crate::refresher::Refresher;
use crate::space::Space;
use crate::volume::VolumeState;
use crate::{Acknowledged, Anchor, Budgets, Disk, OpenError, Refusal, Store};

/// What the caller knows of how a disk's last use ended.
#[derive(Clone, Copy, Debug, Default)]
pub struct LastRun<'a> {
    /// What the store had acknowledged, if it stopped in this very process.
    pub acknowledged: Option<&'a Acknowledged>,
    /// Whether the disk may have dropped writes that it had taken: it lost power, failed a flush or went away.
    pub may_have_lost_cache: bool,
}

/// A checkpoint whose directory matches its root.
struct Loaded {
    keys: Keys,
    geometry: Geometry,
    tree: Tree,
    directory: Mirrored<Directory>,
}

impl Loaded {
    async fn read(
        disk: &impl Disk,
        keys: Keys,
        geometry: Geometry,
        checkpoint: Checkpoint,
        budgets: Budgets,
    ) -> Result<Self, OpenError> {
        let tree = Tree::new(keys.tree.expose(), budgets.hashers).map_err(OpenError::Hashers)?;
        let directory = load::directory(disk, &keys, geometry, &tree, checkpoint).await?;
        Ok(Self { keys, geometry, tree, directory })
    }
}

impl<D: Disk, A: Anchor> Store<D, A> {
    /// Checks and recovers a disk. The caller has made sure that nothing else writes to it.
    ///
    /// It reads the leaf pages and the journal, and only the data of writes that were never flushed. `now` is the
    /// time since 1970.
    pub async fn open(
        disk: D,
        anchor: A,
        budgets: Budgets,
        LastRun { acknowledged, may_have_lost_cache }: LastRun<'_>,
        now: Duration,
    ) -> Result<Self, OpenError> {
        let anchored = AnchorState::decode(&anchor.load().await.map_err(OpenError::Anchor)?)?;
        let keys = Keys::derive(&anchored.secret);
        let geometry = load::header(&disk, &keys, anchored.device).await?;
        check_length(&disk, geometry, 0)?;
        if ahead::is_ahead(&disk, &keys, geometry, &anchored).await {
            return Err(Refusal::Ahead.into());
        }
        let loaded = Loaded::read(&disk, keys, geometry, anchored.checkpoint, budgets).await?;
        let (certain, degraded) = (replay::Certain::new(&anchored, acknowledged), loaded.directory.degraded);
        let survey =
            replay::survey(&disk, &loaded.keys, geometry, anchored.checkpoint.replay_from, &certain).await?;
        check_length(&disk, geometry, loaded.directory.value.extents.max(survey.extents))?;

        // The journal is a ring, so the last run cannot have come further than this.
        let horizon = anchored.checkpoint.replay_from.position + geometry.journal_blocks();
        let mut losses = may_have_lost_cache.then(|| Losses::since(anchored.flushed.position));
        let mut store = Self::assemble(disk, anchor, anchored, loaded, survey.end, budgets).await?;
        store.replay(&survey, &certain, losses.as_mut()).await?;
        for volume in store
            .volumes
            .get_mut()
            .iter()
            .filter(|it| losses.as_ref().is_some_and(|losses| losses.affect(it)))
        {
            volume.note_loss();
        }
        check_cells(&store.shards)?;
        store.survey_space(survey.extents);
        let end = store.skip_void(survey.end, survey.end.position..horizon, now);
        let (epoch, start) = store.start_epoch(end, degraded).await?;
        store.journal = Journal::new(geometry, epoch, start, budgets.pending);
        Ok(store)
    }

    /// Loads the leaf pages. The result still needs its journal replayed, its space surveyed and a new epoch.
    async fn assemble(
        disk: D,
        anchor: A,
        anchored: AnchorState,
        loaded: Loaded,
        end: Point,
        budgets: Budgets,
    ) -> Result<Self, OpenError> {
        let Loaded { keys, geometry, tree, directory: Mirrored { value: directory, .. } } = loaded;
        let shards = Shards::new();
        load::pages(&disk, geometry, &tree, &directory.pages, &shards).await?;
        let volumes: Vec<_> =
            directory.volumes.iter().map(|entry| VolumeState::new(geometry.layout, entry)).collect();
        Ok(Self {
            device: anchored.device,
            salvaged_at: anchored.salvages.last,
            journal: Journal::new(geometry, anchored.epoch, end, budgets.pending),
            space: Mutex::new(Space::survey(&shards, directory.extents)),
            rounds: Mutex::new(Rounds { anchored, finished: 0 }),
            cache: CacheClock::new(budgets.cache),
            next_volume: directory.next_volume.into(),
            voids: directory.voids,
            refresher: Refresher::new(budgets.refresh),
            reclaimable: false.into(),
            rounds_started: 0.into(),
            checkpointing: Mutex::new(()),
            disk,
            anchor,
            keys,
            geometry,
            volumes: volumes.into(),
            tree,
            shards,
        })
    }

    /// Finds the free extents again, after a replay that has used the first `extents`.
    fn survey_space(&mut self, extents: u32) {
        let space = self.space.get_mut();
        *space = Space::survey(&self.shards, space.extents.max(extents));
    }

    /// On the `inline` layout, a disk may hold stamps whose records it has hidden. This voids their positions,
    /// and moves the journal's `end` past them, so that no position is ever in the stamps of two runs.
    ///
    /// If the disk and the anchor were both restored from a backup, neither knows how far the runs since then
    /// came. So the void also reaches up to the clock, which no journal can overtake.
    fn skip_void(&mut self, end: Point, mut void: Range<u64>, now: Duration) -> Point {
        if self.geometry.layout == Layout::Plain {
            return end;
        }
        void.end = void.end.max(unreachable_by(now));
        let position = end.position.max(void.end);
        self.voids.add(void);
        Point { position, ..end }
    }

    /// Checkpoints what was replayed, and anchors it with a chain that no old journal block continues.
    async fn start_epoch(&self, end: Point, repair: bool) -> Result<(u64, Point), OpenError> {
        // The anchor that was read may not be durable yet. If a power cut brought back the one before it, the
        // checkpoint below would be overwriting that one's slots.
        let old = self.rounds.lock().await.anchored.clone();
        self.store_anchor(&mut *self.rounds.lock().await, old.clone()).await?;
        let Written { root, slot, released } = self.write_checkpoint(end, repair).await?;

        let epoch = old.epoch + 1;
        let start = Point::restart(&self.keys, epoch, root, end.position);
        let checkpoint = Checkpoint { root, slot, replay_from: start, repeats: 0 };
        let mut rounds = self.rounds.lock().await;
        self.run_flush(&mut rounds).await?;
        self.store_anchor(&mut rounds, AnchorState { epoch, checkpoint, flushed: start, ..old }).await?;
        self.record_progress(&mut rounds).await?;
        drop(rounds);
        self.space.lock().await.release(released);
        Ok((epoch, start))
    }
}

/// A position that no store has reached by `now`, since none writes or skips a journal block every 4 ns. It leaves
/// room to go on, however wrong the clock is.
fn unreachable_by(now: Duration) -> u64 {
    u64::try_from(now.as_nanos()).unwrap_or(u64::MAX) / 4
}

/// Two pages in one cell would share their leaves, so one would pass for the other.
fn check_cells(shards: &Shards) -> Result<(), Refusal> {
    let (mut cells, mut distinct) = (BTreeSet::new(), true);
    shards.for_each(|_, page| distinct &= cells.insert(page.cell()));
    distinct.then_some(()).ok_or(Refusal::SharedPlace)
}

fn check_length(disk: &impl Disk, geometry: Geometry, extents: u32) -> Result<(), OpenError> {
    let blocks = [disk.blocks().map_err(OpenError::Disk)?, geometry.end_of(extents)];
    let [found, expected] = blocks.map(|blocks| blocks.saturating_mul(SECTOR_SIZE as u64));
    if found < expected { Err(Refusal::Truncated { found, expected }.into()) } else { Ok(()) }
}
