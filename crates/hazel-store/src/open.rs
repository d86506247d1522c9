//! Opens a disk, by a recovery or a migration.

use crate::recovery::load::check_length;
use crate::recovery::{LastRun, load, recover};
use crate::store::Setup;
use crate::{Anchor, Budgets, Disk, OpenError, Store, migration};

pub(crate) async fn open<D: Disk, A: Anchor>(
    disk: D,
    anchor: A,
    budgets: Budgets,
    last_run: LastRun<'_>,
    entropy: u64,
) -> Result<Store<D, A>, OpenError> {
    let bytes = anchor.load().await.map_err(OpenError::Anchor)?;
    let anchored = migration::decode_anchor(&bytes)?;
    let (media, version) = load::media(disk, anchored.device, &anchored.secret).await?;
    check_length(&media.disk, media.geometry.regions_start())?;
    let setup = Setup { anchor, anchored, budgets, entropy };
    let store = match migration::is_due(&bytes) {
        true => migration::begin(media, version, &bytes, setup, last_run.may_have_lost_cache).await?,
        false => recover(media, setup, last_run).await?,
    };
    migration::resume(&store).await?;
    store.allocator.lock().retire_unbacked();
    Ok(store)
}
