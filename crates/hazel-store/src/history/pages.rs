//! Loads the leaf pages of a new clone, and those of a snapshot for as long as it is used.

use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use futures_util::{StreamExt, stream};
use hazel_core::{Clock, Damage, IoError, VolumeId};
use tokio::sync::RwLockReadGuard;

use crate::checkpoint::{Index, Occasion, READS_AT_ONCE};
use crate::format::geometry::PageKey;
use crate::format::tree::Pointer;
use crate::recovery::load::{MAX_LOST_PAGES, install_page};
use crate::volume::VolumeState;
use crate::{Anchor, Disk, Fault, Store, VolumeSpec, checkpoint};

/// A snapshot that has no handle is unloaded after one or two of these without a request.
const UNLOAD_INTERVAL: Duration = Duration::from_secs(2);

async fn install<D: Disk, A>(
    store: &Store<D, A>,
    volume: u32,
    pages: Vec<(u64, Pointer)>,
) -> Result<(), Fault> {
    let (media, layout) = (&store.media, store.media.layout());
    let read = async |(index, pointer)| (PageKey { volume, index, layout }, media.fetch(pointer).await);
    let mut pages = stream::iter(pages).map(read).buffer_unordered(READS_AT_ONCE);
    while let Some((key, found)) = pages.next().await {
        install_page(store, key, media.health.vital("reading a snapshot", found)?.as_deref());
    }
    Ok(())
}

/// Makes sure that a volume's pages are in the map, for as long as the result is held.
pub(crate) async fn load<'a, D: Disk, A>(
    store: &Store<D, A>,
    volume: &'a VolumeState,
) -> Result<Option<RwLockReadGuard<'a, bool>>, IoError> {
    let (Some(frozen), media) = (volume.frozen(), &store.media) else { return Ok(None) };
    frozen.was_used.store(true, SeqCst);
    if let Some(is_loaded) = Some(frozen.is_loaded.read().await).filter(|is_loaded| **is_loaded) {
        return Ok(Some(is_loaded));
    }
    let mut is_loaded = frozen.is_loaded.write().await;
    media.health.check()?;
    volume.check_open()?;
    if !*is_loaded {
        let (index, flaws) =
            media.health.vital("reading a snapshot", Index::load(media, frozen.index).await)?;
        let end = PageKey::of(media.layout(), volume.number, volume.listed_sectors() - 1).index + 1;
        let lost = flaws.lost.into_iter().map(|pages| pages.start.min(end)..pages.end.min(end));
        if lost.clone().map(|pages| pages.end - pages.start).sum::<u64>() > MAX_LOST_PAGES {
            return Err(IoError::Damaged { sector: 0, cause: Damage::Lost });
        }
        install(
            store,
            volume.number,
            index.pages().chain(lost.flatten().map(|it| (it, Pointer::LOST))).collect(),
        )
        .await?;
        *is_loaded = true;
        store.snapshot_loaded.notify_waiters();
    }
    Ok(Some(is_loaded.downgrade()))
}

/// Drops the pages of a volume that has no changes, and that no request uses.
pub(super) fn unload<D: Disk, A>(store: &Store<D, A>, volume: &VolumeState) {
    store.map.remove_volume(store.media.layout(), volume.number);
    let sectors = volume.allocated().cast_signed();
    store.table.count(volume.number, -sectors, -sectors);
}

pub(crate) async fn keep_unloading<D: Disk, A>(
    store: &Store<D, A>,
    clock: &impl Clock,
) -> Result<Infallible, Fault> {
    let health = &store.media.health;
    let may_be_loaded =
        |it: &Arc<VolumeState>| it.frozen().is_some_and(|it| it.is_loaded.try_read().map_or(true, |it| *it));
    loop {
        health
            .until(&store.snapshot_loaded, || store.table.all().iter().any(may_be_loaded).then_some(()))
            .await?;
        health.sleep(clock, UNLOAD_INTERVAL).await?;
        for volume in store.table.all().iter().filter(|it| Arc::strong_count(&it.handles) == 1) {
            if let Some(frozen) = volume.frozen().filter(|frozen| !frozen.was_used.swap(false, SeqCst))
                && frozen.is_loaded.try_write().is_ok_and(|mut is_loaded| {
                    std::mem::take(&mut *is_loaded).then(|| unload(store, volume)).is_some()
                })
            {
                tracing::debug!(snapshot = %volume.id, "unloaded its leaf pages");
            }
        }
    }
}

/// As [`Store::provide_clone`].
pub(crate) async fn clone<D: Disk, A: Anchor>(
    store: &Store<D, A>,
    spec: VolumeSpec,
    origin: VolumeId,
) -> Result<bool, Fault> {
    let (Store { media, table, allocator, .. }, _alone) = (store, store.table.changing.lock().await);
    let mut tree = store.tree.lock().await;
    if table.open(spec.id).is_some() {
        return Ok(true);
    }
    let origin = table.open(origin).filter(|origin| origin.protection == spec.protection);
    let Some((origin, top)) = origin.and_then(|it| Some((it.clone(), it.frozen()?.index))) else {
        return Ok(false);
    };
    let (index, flaws) = media.health.vital("reading a snapshot", Index::load(media, top).await)?;
    // A start refuses a disk on which a volume lacks a node.
    let spec = VolumeSpec { sectors: spec.sectors.max(origin.listed_sectors()), ..spec };
    let Some(clone) = flaws.lost.is_empty().then(|| table.list(media.layout(), allocator, &spec)).flatten()
    else {
        return Ok(false);
    };
    let pages = index.pages().collect();
    clone.set_parent(Some(origin.number));
    clone.set_inherited(origin.listed_sectors());
    tree.indexes.insert(clone.number, index);
    checkpoint::run(store, &mut tree, Occasion::Routine).await?;
    drop(tree);

    install(store, clone.number, pages).await?;
    let _no_checkpoint = store.tree.lock().await;
    clone.set_inherited(clone.inherited().min(clone.allocated()));
    clone.open_as_listed();
    Ok(true)
}
