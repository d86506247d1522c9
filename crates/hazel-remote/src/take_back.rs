//! Takes a refused disk back unaided, if every volume on it has a current copy elsewhere.
//!
//! The broker first drops the disk's copies. Nothing on it is believed after that: each resync compares it with a current one.

use std::time::Duration;

use hazel_catalog::{Change, DiskCopy, View};
use hazel_control::{CatalogWatcher, Occasion};
use hazel_core::DeviceId;
use hazel_service::{Failure, OrLog, unix_time};
use hazel_store::Budgets;

use crate::{DiskPaths, Examined};

const RETRY: Duration = Duration::from_millis(500);

/// Whether the catalog lists volumes on a disk, and a current copy elsewhere for each.
pub(crate) fn is_redundant(view: &View, device: DeviceId) -> bool {
    let mut held = view.volumes.iter().filter(|it| it.placement.uses(device)).peekable();
    held.peek().is_some() && held.all(|it| it.placement.beside(device).any(DiskCopy::is_current))
}

/// Waits until the other disks have recorded that its copies are dropped, and salvages it. It needs a `hazel-rt` runtime.
pub(crate) async fn take_back(
    watcher: &CatalogWatcher,
    (place, device): (DiskPaths, DeviceId),
    budgets: Budgets,
    cause: &str,
) -> Result<(), Failure> {
    let broker = watcher.broker();
    loop {
        let view = watcher.view().unwrap_or_default();
        if !is_redundant(&view, device) {
            return Err(Failure::new("it has the only current copy of a volume"));
        }
        let held = || view.volumes.iter().filter(|it| it.placement.uses(device));
        let is_abandoned = view.device(device).is_some_and(|it| it.alarm.is_some())
            && held().all(|it| !it.placement.is_current_on(device));
        // A gateway that has the copies open drops this one itself.
        let may_go_on = !view.is_recovering && !held().any(|it| it.is_open_on(device));
        if may_go_on && is_abandoned && held().all(|it| it.placement.unlabelled.is_empty()) {
            break;
        }
        if may_go_on && !is_abandoned {
            let abandoned = broker.apply([Change::AbandonCopies { device, cause: cause.into() }]).await;
            abandoned.or_log("have a refused disk's copies dropped");
        }
        hazel_rt::sleep(RETRY).await;
    }
    let secret = broker.anchor_secret(device).await?;
    let examined = Examined::at(place, watcher.identity().clone(), device, secret, budgets).await?;
    let run = broker.witness(device, Occasion::Salvage, examined.mark()).await?.run;
    examined.commit(run, unix_time()).await
}
