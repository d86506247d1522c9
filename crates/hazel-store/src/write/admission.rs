//! Finding room for a change, when there is little.

use hazel_core::IoError;

use crate::checkpoint::{self, Occasion};
use crate::space::{Demand, Promise, Remedy, Space, growth};
use crate::{Anchor, Disk, Store};

/// Room that is there, or that the disk may add unasked.
pub(crate) async fn try_promise<D: Disk, A: Anchor>(
    store: &Store<D, A>,
    blocks: u64,
    demand: Demand,
) -> Option<Promise<'_>> {
    loop {
        if let Some(promise) = store.allocator.try_promise(blocks, demand) {
            return Some(promise);
        }
        // Boxed, or every write would carry room for this. Its errors come again where they are reported.
        if Box::pin(growth::grow(store, false, fits(blocks, demand))).await != Ok(true) {
            return None;
        }
    }
}

fn fits(blocks: u64, demand: Demand) -> impl Fn(&Space) -> bool {
    move |space| space.remedy(blocks, demand) == Remedy::Retry
}

/// Room at any price. It fails only if no checkpoint could make enough.
pub(crate) async fn promise<D: Disk, A: Anchor>(
    store: &Store<D, A>,
    blocks: u64,
    demand: Demand,
) -> Result<Promise<'_>, IoError> {
    let (allocator, mut may_grow) = (&store.allocator, true);
    loop {
        if let Some(promise) = try_promise(store, blocks, demand).await {
            return Ok(promise);
        }
        store.runs.close_all(store);
        let mut tree = store.tree.lock().await;
        store.media.health.check()?;
        let remedy = allocator.lock().remedy(blocks, demand);
        match remedy {
            Remedy::Retry => {}
            Remedy::Checkpoint => Box::pin(checkpoint::run(store, &mut tree, Occasion::Routine)).await?,
            Remedy::Wait => {
                drop(tree);
                let has_changed = || (allocator.lock().remedy(blocks, demand) != Remedy::Wait).then_some(());
                store.media.health.until(&allocator.settled, has_changed).await?;
            }
            Remedy::Grow if may_grow => {
                drop(tree);
                may_grow = Box::pin(growth::grow(store, true, fits(blocks, demand))).await?;
            }
            Remedy::Grow => return Err(IoError::NoSpace),
        }
    }
}
