//! The life of one disk, on a thread of its own: from its check against the anchor and the broker to its close.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use futures_lite::future::or;
use hazel_control::Follower;
use hazel_core::DeviceId;
use hazel_rt::{WorkerHandle, timeout};
use hazel_service::{Failure, Shutdown, WorkerClock};
use hazel_store::{Acknowledged, Anchor, AnchorSummary, Budgets, OpenError, Store};
use tokio::sync::{Notify, watch};

use crate::anchor_file::AnchorFile;
use crate::device::{Device, lock_anchor, lock_disk};
use crate::disk_file::DiskFile;
use crate::link_service::{Link, LinkDoor};
use crate::seen::Seen;
use crate::witness::Witness;
use crate::{Keeper, Place};

/// How long a start waits for the broker. After that, the disk serves only gateways that it served before.
const WITNESS_TIME: Duration = Duration::from_secs(5);
/// How long a stop waits for the last checkpoint. Without it, the next start just takes longer.
const CLOSE_TIME: Duration = Duration::from_secs(4);
const LAST_REPORT_TIME: Duration = Duration::from_secs(1);
/// For a disk that has failed, but was not refused.
const RETRY: Duration = Duration::from_secs(5);

#[derive(Clone)]
pub(crate) enum State {
    Opening,
    Open(Arc<Device>),
    Failed { cause: String, is_refused: bool },
    Closed,
}

/// What all bays share.
pub(crate) struct Surroundings {
    pub(crate) follower: Arc<Follower>,
    pub(crate) budgets: Budgets,
    pub(crate) link: Option<Arc<Link>>,
    /// Tells of any bay's new state.
    pub(crate) changed: watch::Sender<()>,
}

pub(crate) struct Bay {
    pub(crate) place: Place,
    pub(crate) stop: Shutdown,
    retry: Notify,
    state: parking_lot::Mutex<State>,
    around: Arc<Surroundings>,
}

async fn open_store(
    disk: &DiskFile,
    anchor: &AnchorFile,
    budgets: Budgets,
    acknowledged: Option<&Acknowledged>,
) -> Result<Store<DiskFile, AnchorFile>, OpenError> {
    disk.forget_cache().await.map_err(OpenError::Disk)?;
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
    Store::open(disk.clone(), anchor.clone(), budgets, acknowledged, now).await
}

impl Bay {
    pub(crate) fn start(place: Place, around: Arc<Surroundings>, worker: WorkerHandle) -> Arc<Self> {
        let bay = Arc::new(Self {
            place,
            stop: Shutdown::new(),
            retry: Notify::new(),
            state: State::Opening.into(),
            around,
        });
        let running = bay.clone();
        drop(worker.clone().spawn(async move || running.run(&worker).await));
        bay
    }

    pub(crate) fn state(&self) -> State {
        self.state.lock().clone()
    }

    fn enter(&self, state: State) {
        *self.state.lock() = state;
        self.around.changed.send_replace(());
    }

    /// Opens it again, if it has failed.
    pub(crate) fn retry(&self) {
        if matches!(self.state(), State::Failed { .. }) {
            self.enter(State::Opening);
            self.retry.notify_one();
        }
    }

    async fn run(&self, worker: &WorkerHandle) {
        let mut last_cause = None;
        while let Err(failure) = self.attempt(worker).await {
            let (cause, is_refused) = (failure.to_string(), failure.is_tampering());
            if last_cause.replace(cause.clone()).as_ref() != Some(&cause) {
                tracing::error!("{cause}");
            }
            self.enter(State::Failed { cause, is_refused });
            let pause = async {
                if is_refused { std::future::pending().await } else { hazel_rt::sleep(RETRY).await }
            };
            or(or(self.stop.requested(), self.retry.notified()), pause).await;
            if self.stop.is_requested() {
                break;
            }
        }
        self.enter(State::Closed);
    }

    async fn attempt(&self, worker: &WorkerHandle) -> Result<(), Failure> {
        let anchor = lock_anchor(&self.place, self.around.follower.identity())?;
        let summary =
            anchor.load().await.map_err(OpenError::Anchor).and_then(|state| AnchorSummary::of(&state));
        let id = summary.map_err(|error| self.place.explain(error))?.device;
        self.serve(id, anchor.clone(), worker).await.inspect_err(|failure| self.place.note_outage(failure))
    }

    /// A disk that is refused here has not been written to.
    async fn open(&self, id: DeviceId, anchor: AnchorFile, worker: &WorkerHandle) -> Result<Device, Failure> {
        let (place, follower) = (&self.place, &self.around.follower);
        let disk = lock_disk(place)?;
        let witness = Witness { broker: follower.broker(), device: id, anchor: &anchor };
        let silence = async {
            let _ = timeout(WITNESS_TIME, self.stop.requested()).await;
            Ok(Err("hazel-kbs does not answer".into()))
        };
        let unwitnessed =
            or(witness.start(), silence).await.map_err(|went_back| place.refuse(went_back))?.err();
        let store = open_store(&disk, &anchor, self.around.budgets, None)
            .await
            .map_err(|error| place.explain(error))?;
        let (keeper, worker) = (Arc::new(Keeper::new(store)), worker.clone());
        let disk = (disk, Seen::at(&place.disk)).into();
        Ok(Device {
            id,
            keeper,
            disk,
            anchor,
            worker,
            unwitnessed: unwitnessed.into(),
            ended: Shutdown::new(),
        })
    }

    async fn serve(&self, id: DeviceId, anchor: AnchorFile, worker: &WorkerHandle) -> Result<(), Failure> {
        let (device, Surroundings { follower, budgets, link, .. }) =
            (Arc::new(self.open(id, anchor, worker).await?), &*self.around);
        self.place.end_outage();
        let (kept, budgets, place) = (device.clone(), *budgets, self.place.clone());
        let maintained = worker.spawn(async move || {
            let reopen = async |acknowledged: &_| {
                open_store(
                    &kept.disk_at(&place).map_err(OpenError::Disk)?,
                    &kept.anchor,
                    budgets,
                    Some(acknowledged),
                )
                .await
            };
            kept.keeper.run(&WorkerClock, reopen).await
        });
        let witness = Witness { broker: follower.broker(), device: device.id, anchor: &device.anchor };
        let outcome = async {
            let door = link.as_ref().map(|link| link.open(&device)).transpose()?;
            self.enter(State::Open(device.clone()));
            let refused = async { maintained.await?.map_err(|error| self.place.explain(error)) };
            let reporting = async {
                let went_back = witness.keep_reporting(|cause| *device.unwitnessed.lock() = cause).await;
                Err(Failure::tampering(went_back).context(format!("refusing the disk {:?}", self.place.disk)))
            };
            let stopped = async {
                self.stop.requested().await;
                Ok(())
            };
            let guarding = async {
                if let Some(door) = &door { door.guard().await } else { std::future::pending().await }
            };
            let outcome = or(or(stopped, refused), or(reporting, or(guarding, device.tend(follower)))).await;
            door.into_iter().for_each(LinkDoor::close);
            outcome
        };
        let outcome = outcome.await;
        close(&device).await;
        device.ended.request();
        if outcome.is_ok() && device.is_witnessed() {
            drop(timeout(LAST_REPORT_TIME, witness.report()).await);
        }
        outcome
    }
}

async fn close(device: &Device) {
    let Some(store) = device.keeper.store() else { return };
    match timeout(CLOSE_TIME, store.close()).await {
        Ok(Ok(())) => {}
        Ok(Err(fault)) => tracing::error!("the store did not close cleanly: {fault}"),
        Err(_) => {
            tracing::warn!("stopping before the last checkpoint is done: the next start will finish it")
        }
    }
}
