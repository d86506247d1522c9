//! A second gateway, which hosts see as a path that is not optimized.
//!
//! Hosts send nothing there while the active gateway's path works. So the first request that arrives is the sign to take
//! over, whether that gateway has died or only they cannot reach it. The disks then fence it off, as at any takeover.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use futures_lite::future::or;
use futures_util::future::{join_all, select_ok};
use hazel_catalog::{Change, DiskCopy, Volume};
use hazel_core::IoError;
use hazel_service::{Failure, OrLog};
use tokio::sync::Notify;
use tokio::time::{sleep, timeout};

use crate::keeping::GatewaySite;
use crate::{Connector, Job, Site};

/// A request that has waited this long for a takeover goes back to its host, which may find the other path again.
const TAKEOVER_TIME: Duration = Duration::from_secs(15);
const POLL_INTERVAL: Duration = Duration::from_millis(20);
const RETRY: Duration = Duration::from_millis(250);
/// An active gateway that reaches no copy of a stripe for this long sends its hosts to the standby.
const REACH_TIME: Duration = Duration::from_secs(3);
const REACH_INTERVAL: Duration = Duration::from_secs(1);

/// What a volume's NVMe queues need to know of its standby.
#[derive(Default)]
pub(crate) struct Standby {
    /// Set until this gateway has taken over.
    pub(crate) is_waiting: AtomicBool,
    /// Whether the volume has a standby, here or elsewhere.
    pub(crate) has_partner: AtomicBool,
    /// Notified again and again for as long as any request waits.
    on_demand: Notify,
}

impl Standby {
    /// Whether hosts should look for another path, and get no error. A gateway that was fenced off fails like that.
    pub(crate) fn is_outage(&self, error: IoError) -> bool {
        error == IoError::Unavailable || error == IoError::VolumeFailed && self.has_partner.load(SeqCst)
    }

    /// Asks for a takeover, and returns whether that is done before the host has left. It needs a worker thread.
    pub(crate) async fn demand(&self, has_left: impl Fn() -> bool) -> bool {
        let deadline = hazel_rt::now() + TAKEOVER_TIME;
        while self.is_waiting.load(SeqCst) {
            if has_left() || hazel_rt::now() >= deadline {
                return false;
            }

            self.on_demand.notify_waiters();
            hazel_rt::sleep(POLL_INTERVAL).await;
        }
        true
    }
}

impl<C: Connector> GatewaySite<'_, C> {
    /// Returns once the catalog has made this gateway the active one.
    pub(crate) async fn stand_by(&self) {
        let following = async {
            let mut changes = self.entry.volume.subscribe();
            while !changes.borrow_and_update().is_served_by(self.entry.attachment.machine) {
                self.served.common.configure(&changes.borrow());
                // The disks have made room by the time that a takeover has reached them.
                self.entry.subsystem.lock().as_ref().map(|it| it.grow(changes.borrow().sectors()));
                hazel_service::changed(&mut changes).await;
            }
        };
        let taking_over = async {
            let (standby, mut last_cause) = (&self.served.common.standby, None);
            loop {
                standby.on_demand.notified().await;
                let cause = self.take_over(&self.entry.volume()).await.err().map(|it| it.to_string());
                if let Some(cause) = cause.clone().filter(|_| cause != last_cause) {
                    tracing::warn!(volume = ?self.served.common.name, ?cause, "a host wants it here, but it cannot be taken over");
                }
                last_cause = cause;
                sleep(RETRY).await;
            }
        };
        or(following, taking_over).await;
    }

    /// While the servers are down, or have lost writes, the active gateway may still have those. So it stays until each
    /// stripe has a copy that would take this gateway at once.
    async fn take_over(&self, volume: &Volume) -> Result<(), Failure> {
        let hosts = self.hosts(false)?;
        let probe = |copy: &DiskCopy| Box::pin(self.connector.probe(volume, copy.disk, hosts));
        let any_of =
            |stripe| select_ok(volume.placement.of_stripe(stripe).filter(|it| it.is_current()).map(probe));
        let probes = timeout(REACH_TIME, join_all((0..=volume.placement.last_stripe()).map(any_of))).await;
        probes
            .map_err(|_| Failure::new("its servers do not answer"))?
            .into_iter()
            .try_for_each(|it| it.map(drop))?;
        let from = volume.active_attachments().next().map(|it| it.id);
        let outcome = self.apply(Change::TakeOver { volume: volume.id, from }).await;
        self.refresh().await.or_log("hear how a takeover went");
        outcome
    }

    /// While the volume has a standby, sends its hosts there whenever this gateway is cut off from the disks. For ever.
    pub(crate) async fn give_way<T>(&self) -> T {
        let (common, mut changes) = (&self.served.common, self.entry.volume.subscribe());
        loop {
            if !changes.borrow_and_update().attachments.iter().any(|it| it.standby) {
                hazel_service::changed(&mut changes).await;
                continue;
            }
            let mut reached = std::pin::pin!(async {
                while self.run(Job::Reach, None).await.is_err() {
                    sleep(RETRY).await;
                }
            });
            if timeout(REACH_TIME, &mut reached).await.is_err() {
                tracing::warn!(volume = ?common.name, "its disks do not answer, so hosts are sent to its standby");
                common.is_stalled.store(true, SeqCst);
                self.entry.subsystem.lock().as_ref().inspect(|it| it.end_controllers());
                reached.await;
                common.is_stalled.store(false, SeqCst);
            }
            sleep(REACH_INTERVAL).await;
        }
    }
}
