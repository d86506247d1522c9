//! Room that a disk keeps for one volume, so that no other can make its writes fail.

use hazel_core::{IoError, MAX_SECTORS, VolumeId};

use crate::checkpoint::Occasion;
use crate::format::geometry::blocks_for;
use crate::space::{Demand, Remedy, Space, growth};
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
    let held = blocks_for(store.media.layout(), volume.reserved_sectors()).max(volume.allocated());
    let more = blocks_for(store.media.layout(), sectors).saturating_sub(held);
    let room = match more {
        0 => None,
        _ if !store
            .allocator
            .lock()
            .could_hold(more, store.media.disk.capacity().map_err(|_| IoError::Unavailable)?) =>
        {
            return Err(IoError::NoSpace);
        }
        _ => {
            // Admission would try a checkpoint before each step of growth.
            let fits = |space: &Space| space.remedy(more, Demand::MayGrow) == Remedy::Retry;
            while !fits(&store.allocator.lock()) && growth::grow(store, true, fits).await? {}
            Some(admission::promise(store, more, Demand::MayGrow).await)
        }
    };
    let mut tree = store.tree.lock().await;
    let outcome =
        room.transpose().and_then(|_room| volume.check_open().map(|()| set(store, &volume, sectors)));
    checkpoint::run(store, &mut tree, Occasion::Routine).await?;
    // A file gives back what it has grown by in vain, or no longer has to keep.
    if outcome.is_err() || more == 0 {
        checkpoint::run(store, &mut tree, Occasion::Idle).await?;
    }
    outcome
}

/// The caller holds the tree, so that with this lock too, nothing counts the volume's sectors meanwhile.
pub(crate) fn set<D, A>(store: &Store<D, A>, volume: &VolumeState, sectors: u64) {
    let _no_change = store.freezing.write();
    volume.set_reserved_sectors(store.media.geometry.layout, sectors);
}
