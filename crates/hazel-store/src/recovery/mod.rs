//! Opening a store: check the disk against the anchor, replay the journal, and start a new epoch.
//!
//! Nothing is written until every check has passed, so a refused disk is left as it was found. A crash during
//! recovery is just another crash: the last step is one anchor update.

mod holdings;
pub(crate) mod load;
mod rebuild;
mod replay;
mod rescue;
mod salvage;
mod scan;
pub(crate) mod verdict;

use std::io;

pub use holdings::Holdings;
pub use load::device_of;
use load::{Strictness, Top, check_length};
pub(crate) use replay::survey;
use replay::{Replay, Survey};
pub use rescue::Salvaged;
pub use salvage::Salvage;
pub(crate) use scan::{Scan, Strays, for_each_block, read_stray};

pub use self::verdict::Verdict;
use crate::checkpoint::Occasion;
use crate::format::anchor::AnchorState;
use crate::format::journal::{AuthenticBlock, Point};
use crate::media::{Media, is_out_of_space};
use crate::space::{Allocator, growth};
use crate::store::Setup;
use crate::table::Table;
use crate::{Acknowledged, Anchor, Disk, DiskMismatch, OpenError, Store};

/// What the caller knows of how a disk's last use ended.
#[derive(Clone, Copy, Debug, Default)]
pub struct LastRun<'a> {
    /// What the store had acknowledged, if it stopped in this very process.
    pub acknowledged: Option<&'a Acknowledged>,
    /// Whether the disk may have dropped writes that it had taken: it lost power, failed a flush or went away.
    pub may_have_lost_cache: bool,
}

/// A disk that matches its anchor.
struct Checked {
    top: Top,
    survey: Survey,
    /// Whether the ring names the anchored checkpoint. A crash may have come between the two.
    is_in_ring: bool,
}

/// Runs the checks of a start. `kept` are journal blocks that count in place of the disk's.
async fn check(
    media: &Media<impl Disk>,
    anchored: &AnchorState,
    kept: &[AuthenticBlock],
) -> Result<Checked, OpenError> {
    let (checkpoint, newest) =
        (anchored.checkpoint, load::ring(media).await.first().map(|it| it.sequence.get()));
    let is_in_ring = newest == Some(checkpoint.sequence);
    // A ring that is behind may have lost its newest entries, but the journal is still there to show.
    if newest > Some(checkpoint.sequence)
        || !is_in_ring
            && Strays::find(media, &media.keys.journal).await.are_ahead_of(
                media,
                anchored.epoch,
                checkpoint.replay_from.position,
            )
    {
        return Err(DiskMismatch::Ahead.into());
    }
    let top = Top::read(media, checkpoint.root, Strictness::Start).await;
    if matches!(top, Err(OpenError::Refused(_))) {
        // A disk that has lost its end is named as that.
        check_length(&media.disk, checkpoint.root.blocks().max().map_or(0, |last| last + 1))?;
    }
    let (top, survey) =
        (top?, survey(media, Scan::new(media, checkpoint.replay_from, kept), anchored.flushed).await?);
    check_length(&media.disk, top.root.end.get().max(survey.anchored_length))?;
    Ok(Checked { top, survey, is_in_ring })
}

/// A store that has a checkpoint's volumes and regions up to the block `length`, but nothing in them yet.
fn assemble<D: Disk, A: Anchor>(
    media: Media<D>,
    setup: Setup<A>,
    top: &Top,
    length: u64,
    end: Point,
) -> Result<Store<D, A>, OpenError> {
    let capacity = media.disk.capacity().map_err(OpenError::Disk)?;
    let table = Table::new(media.layout(), &top.volumes, top.root.next_volume.get());
    let allocator = Allocator::new(media.geometry, length.min(capacity), media.disk.is_device(), capacity);
    Ok(Store::assemble(media, setup, table, allocator, end))
}

pub(crate) async fn recover<D: Disk, A: Anchor>(
    media: Media<D>,
    setup: Setup<A>,
    last_run: LastRun<'_>,
) -> Result<Store<D, A>, OpenError> {
    let anchored = setup.anchored.clone();
    let acknowledged = last_run.acknowledged.filter(|known| known.epoch == anchored.epoch);
    let kept = acknowledged.map_or(&[][..], |known| &known.blocks);
    let Checked { top, survey, is_in_ring } = check(&media, &anchored, kept).await?;
    let store = assemble(media, setup, &top, top.root.end.get(), survey.end)?;
    let degraded = top.install(&store, Strictness::Start).await?;
    store.allocator.lock().extend(survey.length);
    // The root may lie in a region that was added after it had noted the end.
    store.allocator.lock().hold(anchored.checkpoint.root.blocks());

    let mut replay = Replay::default();
    (replay.anchored, replay.may_have_lost_cache) = (anchored.flushed.position, last_run.may_have_lost_cache);
    replay.acknowledged = acknowledged.map(|_| kept.last().map_or(0, |last| last.after.position));
    replay.chain(&store, Scan::new(&store.media, anchored.checkpoint.replay_from, kept), survey.end).await?;
    replay.note_losses(&store);

    // The anchor that was read may not be durable yet. If a power cut brought back the one before it, the checkpoint
    // below would be overwriting that one's blocks.
    let mut round = store.flusher.round(&store.media).await;
    round.store(anchored).await?;
    if !is_in_ring {
        round.record_in_ring().await?;
    }
    drop(round);
    let (disk, end) = (&store.media.disk, store.allocator.lock().end());
    disk.grow(end).await.map_err(OpenError::Disk)?;
    for blocks in replay.unsure {
        match disk.reserve(blocks.clone()).await {
            Ok(()) => store.allocator.lock().back(&blocks),
            Err(error) if is_out_of_space(&error) => {}
            Err(error) => return Err(OpenError::Disk(error)),
        }
    }
    load::repair(&store, degraded);
    checkpoint_unadmitted(&store, Occasion::Restart).await?;
    Ok(store)
}

/// Backs more regions, without a record.
pub(crate) async fn grow<D: Disk, A>(store: &Store<D, A>) -> Result<(), OpenError> {
    let blocks =
        growth::reserve_more(store, true).await.and_then(|it| it.ok_or(io::ErrorKind::StorageFull.into()));
    store.allocator.lock().back(&blocks.map_err(OpenError::Disk)?);
    Ok(())
}

/// A checkpoint of changes that may not have been admitted, and so may need more space.
pub(crate) async fn checkpoint_unadmitted<D: Disk, A: Anchor>(
    store: &Store<D, A>,
    occasion: Occasion,
) -> Result<(), OpenError> {
    while !store.allocator.lock().can_checkpoint() {
        if let Err(error) = grow(store).await {
            // The estimate is a worst case, and the checkpoint itself fails if there really is no room.
            tracing::debug!(%error, "cannot back more regions");
            break;
        }
    }
    Ok(crate::checkpoint::run_alone(store, occasion).await?)
}
