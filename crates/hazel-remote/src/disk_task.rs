//! The task that serves one disk, on a thread of its own: from its check against the anchor and the broker to its close.

use std::sync::Arc;
use std::time::Duration;

use futures_lite::future::or;
use hazel_control::CatalogWatcher;
use hazel_core::DeviceId;
use hazel_rt::{WorkerHandle, timeout};
use hazel_service::{BootId, Failure, Shutdown, WorkerClock};
use hazel_store::{Anchor, AnchorSummary, Budgets, LastRun, OpenError, Store};
use tokio::sync::{Notify, watch};

use crate::anchor_file::{AnchorFile, Cache};
use crate::device::{Device, lock_anchor, lock_disk};
use crate::disk_file::DiskFile;
use crate::file_identity::FileIdentity;
use crate::link_service::{Link, LinkDoor};
use crate::permits::Permits;
use crate::search::{Search, WAY_ONLINE};
use crate::witness::Witness;
use crate::{DiskPaths, Sessions, Supervisor};

/// How long a start waits for the broker. After that, the disk serves only gateways that it served before.
const WITNESS_TIME: Duration = Duration::from_secs(5);
/// How long a stop waits for the last checkpoint. Without it, the next start just takes longer.
const CLOSE_TIME: Duration = Duration::from_secs(4);
const LAST_REPORT_TIME: Duration = Duration::from_secs(1);
/// For a disk that has failed, but was not refused.
const RETRY: Duration = Duration::from_secs(5);

/// For the answer to reach the gateway that has shown a rollback, before its connection is closed.
const ANSWER_TIME: Duration = Duration::from_millis(500);
const WENT_BACK: &str =
    "it was rolled back together with its anchor: a gateway has flushed later writes to it";

const OLD_COPY: &str = "its anchor is an older copy: the key directory has a record of a later one";
/// How long a flush may be missing from the anchor's record after a power cut, unless a volume is strict.
const RECORD_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Clone)]
pub(crate) enum State {
    Opening,
    Open(Arc<Device>),
    Failed { cause: String, is_refused: bool },
    Closed,
}

/// What the tasks of all disks share.
pub(crate) struct ServerContext {
    pub(crate) watcher: Arc<CatalogWatcher>,
    pub(crate) budgets: Budgets,
    pub(crate) waits_for_witness: bool,
    pub(crate) boot: BootId,
    /// Where the disks are said to be.
    pub(crate) places: parking_lot::Mutex<Vec<DiskPaths>>,
    pub(crate) link: Option<Arc<Link>>,
    /// Tells of any disk's new state.
    pub(crate) changed: watch::Sender<()>,
}

pub(crate) struct DiskTask {
    pub(crate) place: parking_lot::Mutex<DiskPaths>,
    pub(crate) stop: Shutdown,
    supervisor: Arc<Supervisor<DiskFile, AnchorFile>>,
    sessions: Arc<Sessions<DiskFile, AnchorFile>>,
    retry: Notify,
    state: parking_lot::Mutex<State>,
    around: Arc<ServerContext>,
}

async fn open_store(
    disk: &DiskFile,
    anchor: &AnchorFile,
    budgets: Budgets,
    last_run: LastRun<'_>,
) -> Result<Store<DiskFile, AnchorFile>, OpenError> {
    disk.forget_cache().await.map_err(OpenError::Disk)?;
    let entropy = u64::from_le_bytes(hazel_core::random_bytes());
    Store::open(disk.clone(), anchor.clone(), budgets, last_run, entropy).await
}

/// Notes that the disk may have dropped writes, unless it had none that were not flushed.
async fn note_lost_cache(anchor: &AnchorFile) {
    if matches!(anchor.condition().cache, Cache::HeldDuring(_))
        && let Err(error) = anchor.note(|condition| condition.cache = Cache::MayBeLost).await
    {
        tracing::error!(%error, "cannot record in the anchor that the disk has failed");
    }
}

impl DiskTask {
    pub(crate) fn start(place: DiskPaths, around: Arc<ServerContext>, worker: WorkerHandle) -> Arc<Self> {
        let supervisor = Arc::<Supervisor<_, _>>::default();
        let task = Arc::new(Self {
            place: place.into(),
            sessions: Arc::new(Sessions::new(supervisor.clone())),
            supervisor,
            stop: Shutdown::new(),
            retry: Notify::new(),
            state: State::Opening.into(),
            around,
        });
        let running = task.clone();
        drop(worker.clone().spawn(async move || running.run(&worker).await));
        task
    }

    /// Where the disk is said to be.
    pub(crate) fn place(&self) -> DiskPaths {
        self.place.lock().clone()
    }

    /// Its device, unless that is known only to an anchor which cannot be read.
    pub(crate) fn device(&self) -> Option<DeviceId> {
        match self.state() {
            State::Open(device) => Some(device.id),
            _ => self.place().device(self.around.watcher.identity()),
        }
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

    async fn run(self: &Arc<Self>, worker: &WorkerHandle) {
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

    async fn attempt(self: &Arc<Self>, worker: &WorkerHandle) -> Result<(), Failure> {
        let place = self.place();
        let anchor = lock_anchor(&place, self.around.watcher.identity())?;
        let summary =
            anchor.load().await.map_err(OpenError::Anchor).and_then(|state| AnchorSummary::of(&state));
        let id = summary.map_err(|error| place.explain(error))?.device;
        let outcome = self.serve(id, anchor.clone(), worker).await;
        if let Err(failure) = &outcome {
            place.note_outage(failure);
        }
        outcome
    }

    async fn locate(&self, id: DeviceId) -> Result<DiskPaths, Failure> {
        let places = self.around.places.lock().clone();
        Search { places: &places, identity: self.around.watcher.identity(), all_devices: true }
            .locate(&self.place(), id)
            .await
    }

    /// A device that only a search has turned up may be somebody's old copy of the disk, which is no tampering.
    fn explain(&self, found: &DiskPaths, error: OpenError) -> Failure {
        let is_listed = self.around.places.lock().iter().any(|place| place.disk == found.disk);
        match error {
            OpenError::Refused(refusal) if !is_listed => Failure::new(format!(
                "the disk {:?} is missing, and {:?} carries its ID, but {refusal}; {WAY_ONLINE}",
                self.place().disk,
                found.disk
            )),
            error => found.explain(error),
        }
    }

    /// A disk that is refused here has not been written to.
    async fn open(&self, id: DeviceId, anchor: AnchorFile, worker: &WorkerHandle) -> Result<Device, Failure> {
        let ServerContext { watcher, budgets, boot, .. } = &*self.around;
        let condition = anchor.condition();
        if condition.went_back {
            return Err(self.place().refuse(WENT_BACK));
        }
        if anchor.is_old_copy() {
            return Err(self.place().refuse(OLD_COPY));
        }
        let locked = self.locate(id).await.and_then(|place| Ok((lock_disk(&place)?, place)));
        if locked.is_err() {
            note_lost_cache(&anchor).await;
        }
        let (disk, place) = locked?;
        let witness = Witness { broker: watcher.broker(), device: id, anchor: &anchor };
        let silence = async {
            let _ = timeout(WITNESS_TIME, self.stop.requested()).await;
            Ok(Err("hazel-kbs does not answer".into()))
        };
        let unwitnessed =
            or(witness.start(), silence).await.map_err(|went_back| place.refuse(went_back))?.err();
        let may_have_lost_cache = ![Cache::Flushed, Cache::HeldDuring(*boot)].contains(&condition.cache);
        let opened =
            open_store(&disk, &anchor, *budgets, LastRun { acknowledged: None, may_have_lost_cache }).await;
        if matches!(opened, Err(OpenError::Disk(_) | OpenError::Stopped(_))) {
            note_lost_cache(&anchor).await;
        }
        let store = opened.map_err(|error| self.explain(&place, error))?;
        if self.around.link.is_none() {
            // Without a link nothing keeps the permits up to date.
            anchor.set_condition(|it| it.permits = Default::default());
        }
        anchor
            .note(|it| it.cache = Cache::HeldDuring(*boot))
            .await
            .map_err(|error| place.explain(OpenError::Anchor(error)))?;
        if place != self.place() {
            tracing::warn!(
                "the disk that was at {:?} is now at {:?}; `hazelctl disk online NAME --path PATH` records that",
                self.place().disk,
                place.disk
            );
        }
        self.supervisor.replace(Some(store));
        Ok(Device {
            id,
            supervisor: self.supervisor.clone(),
            sessions: self.sessions.clone(),
            disk: (disk, FileIdentity::at(&place.disk)).into(),
            anchor,
            worker: worker.clone(),
            unwitnessed: unwitnessed.into(),
            witnessed: Arc::default(),
            waits_for_witness: self.around.waits_for_witness,
            went_back: Shutdown::new(),
            watcher: watcher.clone(),
            labeller: Default::default(),
        })
    }

    /// Opens a store that has stopped again.
    async fn recover(
        &self,
        device: &Device,
        last_run: LastRun<'_>,
    ) -> Result<Store<DiskFile, AnchorFile>, OpenError> {
        let disk = match self.locate(device.id).await {
            Ok(place) if DiskFile::device_at(&place.disk).await.is_ok_and(|id| id == Some(device.id)) => {
                device.disk_at(&place)
            }
            // Whatever has taken its name is not the disk, which may yet come back as it was.
            _ => Ok(device.disk.lock().0.clone()),
        };
        let disk = disk.map_err(|failure| OpenError::Disk(std::io::Error::other(failure.to_string())))?;
        let store = open_store(&disk, &device.anchor, self.around.budgets, last_run).await?;
        device
            .anchor
            .note(|it| it.cache = Cache::HeldDuring(self.around.boot))
            .await
            .map_err(OpenError::Anchor)?;
        device.disk.lock().1.recovered();
        Ok(store)
    }

    async fn serve(
        self: &Arc<Self>,
        id: DeviceId,
        anchor: AnchorFile,
        worker: &WorkerHandle,
    ) -> Result<(), Failure> {
        let (device, ServerContext { watcher, link, .. }) =
            (Arc::new(self.open(id, anchor, worker).await?), &*self.around);
        self.place().end_outage();
        let (kept, task) = (device.clone(), self.clone());
        let maintained = worker.spawn(async move || {
            let recover = async |last_run: LastRun<'_>| task.recover(&kept, last_run).await;
            kept.supervisor.run(&WorkerClock, async || note_lost_cache(&kept.anchor).await, recover).await
        });
        let found = || DiskPaths { disk: device.disk.lock().1.path.clone(), ..self.place() };
        let witness = Witness { broker: watcher.broker(), device: device.id, anchor: &device.anchor };
        let outcome = async {
            let permits = || Permits::load(&self.place(), id, device.anchor.clone());
            let door = link.as_ref().map(|link| link.open(&device, permits())).transpose()?;
            self.enter(State::Open(device.clone()));
            let refused = async { maintained.await?.map_err(|error| self.explain(&found(), error)) };
            let shown_old = async {
                device.went_back.requested().await;
                hazel_rt::sleep(ANSWER_TIME).await;
                Err(found().refuse(WENT_BACK))
            };
            let reporting = async {
                let went_back = witness
                    .keep_reporting(&device.witnessed, |cause| *device.unwitnessed.lock() = cause)
                    .await;
                Err(Failure::tampering(went_back).context(format!("refusing the disk {:?}", found().disk)))
            };
            let stopped = async {
                self.stop.requested().await;
                Ok(())
            };
            let guarding = async {
                if let Some(door) = &door { door.guard().await } else { std::future::pending().await }
            };
            let recording = async {
                loop {
                    hazel_rt::sleep(RECORD_INTERVAL).await;
                    if let Err(error) = device.anchor.sync_record().await {
                        tracing::error!(%error, "cannot sync the anchor's record in the key directory");
                    }
                }
            };
            let chores = or(or(reporting, recording), or(guarding, device.tend()));
            let outcome = or(or(stopped, or(refused, shown_old)), chores).await;
            door.into_iter().for_each(LinkDoor::close);
            outcome
        };
        let outcome = outcome.await;
        close(&device).await;
        self.supervisor.replace(None);
        if outcome.is_ok() && device.is_witnessed() {
            drop(timeout(LAST_REPORT_TIME, witness.report()).await);
        }
        outcome
    }
}

async fn close(device: &Device) {
    device.anchor.let_record_lag(false);
    let Some(store) = device.supervisor.store() else { return };
    match timeout(CLOSE_TIME, store.close()).await {
        Ok(Ok(())) => {
            if let Err(error) = device.anchor.note(|condition| condition.cache = Cache::Flushed).await {
                tracing::error!(%error, "cannot record in the anchor that the disk was closed");
            }
        }
        Ok(Err(fault)) => tracing::error!("the store did not close cleanly: {fault}"),
        Err(_) => {
            tracing::warn!("stopping before the last checkpoint is done: the next start will finish it")
        }
    }
}
