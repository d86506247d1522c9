//! The task that serves one disk, on a thread of its own: from its check against the anchor and the broker to its close.

use std::sync::Arc;
use std::time::Duration;

use futures_lite::future::or;
use hazel_catalog::View;
use hazel_control::CatalogWatcher;
use hazel_core::DeviceId;
use hazel_rt::{WorkerHandle, timeout};
use hazel_service::{BootId, Failure, OrLog, Shutdown, WorkerClock};
use hazel_store::{Anchor, AnchorSummary, Budgets, LastRun, OpenError, Store};
use tokio::sync::{Notify, watch};

use crate::anchor_file::{AnchorFile, Cache};
use crate::device::{Device, lock_anchor, lock_disk};
use crate::disk_file::DiskFile;
use crate::file_identity::FileIdentity;
use crate::link_service::{DiskSubsystem, Link};
use crate::permits::Permits;
use crate::search::{Search, WAY_ONLINE};
use crate::take_back::{is_redundant, take_back};
use crate::witness::Witness;
use crate::{DiskPaths, Sessions, Supervisor};

/// How long a start waits for the broker. After that, the disk serves only gateways that it served before.
const WITNESS_TIME: Duration = Duration::from_secs(5);
/// How long a stop waits for the last checkpoint. Without it, the next start just takes longer.
const CLOSE_TIME: Duration = Duration::from_secs(4);
const LAST_REPORT_TIME: Duration = Duration::from_secs(1);
/// For a disk that has failed, but was not refused.
const RETRY: Duration = Duration::from_secs(5);

const LAST_TAKE_BACK_RETRY: Duration = Duration::from_secs(3600);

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
    Failed {
        cause: String,
        is_refused: bool,
        /// Whether it waits to be taken back unaided.
        is_mendable: bool,
    },
    Closed,
}

/// What ends an open disk's service.
enum Event {
    Stop,
    /// Its store was closed, or was refused when it was opened again.
    StoreEnded(Result<(), OpenError>),
    ThreadEnded(hazel_rt::WorkerGone),
    GatewayShowedRollback,
    BrokerShowedRollback(String),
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
    context: Arc<ServerContext>,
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
    pub(crate) fn start(place: DiskPaths, context: Arc<ServerContext>, worker: WorkerHandle) -> Arc<Self> {
        let supervisor = Arc::<Supervisor<_, _>>::default();
        let task = Arc::new(Self {
            place: place.into(),
            sessions: Arc::new(Sessions::new(supervisor.clone())),
            supervisor,
            stop: Shutdown::new(),
            retry: Notify::new(),
            state: State::Opening.into(),
            context,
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
            _ => self.place().device(self.context.watcher.identity()),
        }
    }

    pub(crate) fn state(&self) -> State {
        self.state.lock().clone()
    }

    fn enter(&self, state: State) {
        *self.state.lock() = state;
        self.context.changed.send_replace(());
    }

    /// Opens it again, if it has failed.
    pub(crate) fn retry(&self) {
        if matches!(self.state(), State::Failed { .. }) {
            self.enter(State::Opening);
            self.retry.notify_one();
        }
    }

    async fn run(self: &Arc<Self>, worker: &WorkerHandle) {
        let (mut last_cause, mut was_taken_back) = (None, false);
        while let Err(failure) = self.attempt(worker).await {
            let (cause, is_refused) = (failure.to_string(), failure.is_tampering());
            if last_cause.replace(cause.clone()).as_ref() != Some(&cause) {
                tracing::error!("{cause}");
            }
            let pause = async {
                if is_refused {
                    self.until_taken_back(&cause, std::mem::replace(&mut was_taken_back, true)).await
                } else {
                    self.enter(State::Failed { cause: cause.clone(), is_refused, is_mendable: false });
                    hazel_rt::sleep(RETRY).await
                }
            };
            or(or(self.stop.requested(), self.retry.notified()), pause).await;
            if self.stop.is_requested() {
                break;
            }
        }
        self.enter(State::Closed);
    }

    /// Returns once a refused disk has been salvaged unaided, which may be never.
    async fn until_taken_back(&self, cause: &str, is_repeated: bool) {
        let (ServerContext { watcher, budgets, .. }, device) = (&*self.context, self.device());
        let enter =
            |is_mendable| self.enter(State::Failed { cause: cause.into(), is_refused: true, is_mendable });
        let is_mendable = |view: &View| device.is_some_and(|device| is_redundant(view, device));
        if watcher.view().is_none() {
            timeout(LAST_REPORT_TIME, watcher.refresh()).await.or_log("ask the broker in time");
        }
        let mut pause = if is_repeated { RETRY } else { Duration::ZERO };
        loop {
            enter(watcher.view().is_some_and(|view| is_mendable(&view)));
            watcher.subscribe().until(is_mendable).await;
            enter(true);
            hazel_rt::sleep(pause).await;
            let Some(device) = device else { continue };
            let attempt =
                async { take_back(watcher, (self.locate(device).await?, device), *budgets, cause).await };
            match attempt.await {
                Ok(()) => {
                    return tracing::warn!(
                        "the disk {:?} is taken back, and its copies are brought up to date from the others",
                        self.place().disk
                    );
                }
                Err(failure) => {
                    tracing::warn!("cannot take the disk {:?} back unaided: {failure}", self.place().disk)
                }
            }
            pause = (2 * pause).clamp(RETRY, LAST_TAKE_BACK_RETRY);
        }
    }

    async fn attempt(self: &Arc<Self>, worker: &WorkerHandle) -> Result<(), Failure> {
        let place = self.place();
        let anchor = lock_anchor(&place, self.context.watcher.identity())?;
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
        let places = self.context.places.lock().clone();
        Search { places: &places, identity: self.context.watcher.identity(), all_devices: true }
            .locate(&self.place(), id)
            .await
    }

    /// A device that only a search has turned up may be somebody's old copy of the disk, which is no tampering.
    fn explain(&self, found: &DiskPaths, error: OpenError) -> Failure {
        let is_listed = self.context.places.lock().iter().any(|place| place.disk == found.disk);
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
        let ServerContext { watcher, budgets, boot, .. } = &*self.context;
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
            or(self.stop.requested(), hazel_rt::sleep(WITNESS_TIME)).await;
            Ok(Err("the broker does not answer".into()))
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
        if self.context.link.is_none() {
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
            waits_for_witness: self.context.waits_for_witness,
            went_back: Shutdown::new(),
            watcher: watcher.clone(),
            labeller: Default::default(),
            snapshot_sizes: Default::default(),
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
        let store = open_store(&disk, &device.anchor, self.context.budgets, last_run).await?;
        device
            .anchor
            .note(|it| it.cache = Cache::HeldDuring(self.context.boot))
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
            (Arc::new(self.open(id, anchor, worker).await?), &*self.context);
        self.place().end_outage();
        let (kept, task) = (device.clone(), self.clone());
        let maintained = worker.spawn(async move || {
            let recover = async |last_run: LastRun<'_>| task.recover(&kept, last_run).await;
            kept.supervisor.run(&WorkerClock, async || note_lost_cache(&kept.anchor).await, recover).await
        });
        let witness = Witness { broker: watcher.broker(), device: device.id, anchor: &device.anchor };
        let permits = || Permits::load(&self.place(), id, device.anchor.clone());
        let outcome = match link.as_ref().map(|link| link.open(&device, permits())).transpose() {
            Ok(subsystem) => {
                self.enter(State::Open(device.clone()));
                let supervised =
                    async { maintained.await.map_or_else(Event::ThreadEnded, Event::StoreEnded) };
                let event =
                    or(self.next_event(&device, &witness, supervised), upkeep(&device, subsystem.as_ref()))
                        .await;
                subsystem.into_iter().for_each(DiskSubsystem::close);
                self.outcome_of(&device, event)
            }
            Err(failure) => Err(failure),
        };
        close(&device).await;
        self.supervisor.replace(None);
        if outcome.is_ok() && device.is_witnessed() {
            timeout(LAST_REPORT_TIME, witness.report())
                .await
                .map(|it| it.or_log("report the last checkpoint"))
                .or_log("report the last checkpoint in time");
        }
        outcome
    }

    async fn next_event(
        &self,
        device: &Device,
        witness: &Witness<'_>,
        supervised: impl Future<Output = Event>,
    ) -> Event {
        let stopped = async {
            self.stop.requested().await;
            Event::Stop
        };
        let shown_by_gateway = async {
            device.went_back.requested().await;
            hazel_rt::sleep(ANSWER_TIME).await;
            Event::GatewayShowedRollback
        };
        let shown_by_broker = async {
            let note_silence = |cause| *device.unwitnessed.lock() = cause;
            Event::BrokerShowedRollback(
                witness.keep_reporting(&device.witnessed, note_silence).await.to_string(),
            )
        };
        or(or(stopped, supervised), or(shown_by_gateway, shown_by_broker)).await
    }

    fn outcome_of(&self, device: &Device, event: Event) -> Result<(), Failure> {
        let found = DiskPaths { disk: device.disk.lock().1.path.clone(), ..self.place() };
        match event {
            Event::Stop => Ok(()),
            Event::StoreEnded(outcome) => outcome.map_err(|error| self.explain(&found, error)),
            Event::ThreadEnded(gone) => Err(gone.into()),
            Event::GatewayShowedRollback => Err(found.refuse(WENT_BACK)),
            Event::BrokerShowedRollback(cause) => {
                Err(Failure::tampering(cause).context(format!("refusing the disk {:?}", found.disk)))
            }
        }
    }
}

/// The work that goes on for as long as a disk is open.
async fn upkeep<T>(device: &Arc<Device>, subsystem: Option<&DiskSubsystem>) -> T {
    let sessions = async {
        if let Some(subsystem) = subsystem {
            subsystem.follow_catalog().await
        } else {
            std::future::pending().await
        }
    };
    let record = async {
        loop {
            hazel_rt::sleep(RECORD_INTERVAL).await;
            if let Err(error) = device.anchor.sync_record().await {
                tracing::error!(%error, "cannot sync the anchor's record in the key directory");
            }
        }
    };
    or(or(record, device.keep_measuring()), or(sessions, device.follow_catalog())).await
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
