//! Room that a disk keeps for one volume, so that no other can make its writes fail.

use hazel_core::{IoError, MAX_SECTORS, VolumeId};

use crate::checkpoint::Occasion;
use crate::format::geometry::blocks_for;
use crate::space::{Demand, Promise, Remedy, Space, growth};
use crate::volume::VolumeState;
use crate::write::admission;
use crate::{Anchor, Disk, Store, checkpoint};

/// As [`Store::reserve`].
pub(crate) async fn reserve<D: Disk, A: Anchor>(
    store: &Store<D, A>,
    id: VolumeId,
    sectors: u64,
) -> Result<(), IoError> {
    let volume = store.table.open(id).filter(|_| sectors <= MAX_SECTORS).ok_or(IoError::OutOfRange)?;
    if sectors == volume.reserved_sectors() {
        return Ok(());
    }
    let held = blocks_for(store.media.layout(), volume.reserved_sectors()).max(volume.unshared());
    let more = blocks_for(store.media.layout(), sectors).saturating_sub(held);
    check_capacity(store, more)?;
    let room = make_room(store, more).await;
    let mut tree = store.tree.lock().await;
    let outcome = room.and_then(|_room| volume.check_open().map(|()| set(store, &volume, sectors)));
    checkpoint::run(store, &mut tree, Occasion::Routine).await?;
    // A file gives back what it has grown by in vain, or no longer has to keep.
    if outcome.is_err() || more == 0 {
        checkpoint::run(store, &mut tree, Occasion::Idle).await?;
    }
    outcome
}

fn check_capacity<D: Disk, A>(store: &Store<D, A>, blocks: u64) -> Result<(), IoError> {
    let capacity = store.media.disk.capacity().map_err(|_| IoError::Unavailable)?;
    (blocks == 0 || store.allocator.lock().could_hold(blocks, capacity)).then_some(()).ok_or(IoError::NoSpace)
}

/// Room for this many more blocks, if any are needed. A file grows by them.
pub(crate) async fn make_room<D: Disk, A: Anchor>(
    store: &Store<D, A>,
    blocks: u64,
) -> Result<Option<Promise<'_>>, IoError> {
    if blocks == 0 {
        return Ok(None);
    }
    check_capacity(store, blocks)?;
    // Admission would try a checkpoint before each step of growth.
    let fits = |space: &Space| space.remedy(blocks, Demand::MayGrow) == Remedy::Retry;
    while !fits(&store.allocator.lock()) && growth::grow(store, true, fits).await? {}
    admission::promise(store, blocks, Demand::MayGrow).await.map(Some)
}

/// The caller holds the tree, so that with this lock too, nothing counts the volume's sectors meanwhile.
pub(crate) fn set<D, A>(store: &Store<D, A>, volume: &VolumeState, sectors: u64) {
    let _no_change = store.freezing.write();
    volume.set_reserved_sectors(store.media.geometry.layout, sectors);
}
