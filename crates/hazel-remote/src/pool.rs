//! All the disks of a server. One that fails takes no other with it.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use futures_lite::future::or;
use hazel_catalog::{Change, Volume};
use hazel_control::admin::ApiListener;
use hazel_control::{CatalogWatcher, Fingerprint, monitor};
use hazel_core::DeviceId;
use hazel_link::{Hello, SessionRefusal, Welcome};
use hazel_rt::Worker;
use hazel_service::{Address, BootId, Failure, Shutdown};
use parking_lot::Mutex;
use tokio::sync::watch;

use crate::disk_task::{DiskTask, ServerContext, State};
use crate::link_service::Link;
use crate::{Config, DeviceVolume, DiskPaths};

/// Once one disk is open, how long the rest are waited for. They are served whenever they are ready.
const STRAGGLER_TIME: Duration = Duration::from_secs(1);
/// Longer than a disk that answers takes to close.
const CLOSE_TIME: Duration = Duration::from_secs(6);

/// Why a volume's part cannot be had now.
#[derive(Debug)]
pub enum Unserved {
    /// Its disk is not in service.
    Disk(String),
    /// Its disk's answer.
    Refused(SessionRefusal),
}

/// The disks of a server, each on a thread of its own.
pub struct DiskPool {
    config: Config,
    /// The address that gateways are to dial, as it was last reloaded.
    advertised: watch::Sender<Option<Address>>,
    pub(crate) context: Arc<ServerContext>,
    /// By their anchors.
    tasks: Mutex<BTreeMap<PathBuf, (Arc<DiskTask>, Worker)>>,
}

impl DiskPool {
    /// Opens every disk, runs `service`, and closes them. It needs a tokio runtime.
    ///
    /// Once every disk has failed it ends early, with exit status 3 if one of them was refused.
    pub async fn serve(
        config: &Config,
        watcher: Arc<CatalogWatcher>,
        shutdown: &Shutdown,
        service: impl AsyncFnOnce(&Arc<Self>) -> Result<(), Failure>,
    ) -> Result<(), Failure> {
        Self::serve_over(config, watcher, None, shutdown, service).await
    }

    pub(crate) async fn serve_over(
        config: &Config,
        watcher: Arc<CatalogWatcher>,
        link: Option<Arc<Link>>,
        shutdown: &Shutdown,
        service: impl AsyncFnOnce(&Arc<Self>) -> Result<(), Failure>,
    ) -> Result<(), Failure> {
        let metrics = hazel_service::bind_optional(config.metrics.as_ref())?;
        let context = ServerContext {
            watcher: watcher.clone(),
            budgets: config.budgets(),
            waits_for_witness: config.waits_for_witness(),
            boot: BootId::current()?,
            places: Mutex::default(),
            link,
            changed: Default::default(),
        };
        let pool = Arc::new(Self {
            config: config.clone(),
            advertised: watch::Sender::new(config.advertise.clone()),
            context: context.into(),
            tasks: Mutex::default(),
        });
        let serving = async {
            let stopped = async {
                shutdown.requested().await;
                Ok(false)
            };
            if !or(stopped, async { pool.rescan().await.map(|()| true) }).await? {
                return Ok(());
            }
            let lost = async { Err(pool.until(Self::total_failure).await) };
            or(lost, service(&pool)).await
        };
        let answering = async {
            // Whoever took the socket's name must not be able to keep the volumes down.
            if let Some(socket) = config.admin_socket()
                && let Err(error) =
                    ApiListener::Socket(socket).serve_server(&watcher, pool.clone(), shutdown).await
            {
                tracing::warn!(%error, "cannot open the server's admin socket, so hazelctl cannot reach it");
            }
            std::future::pending().await
        };
        let reporting = monitor::serve(metrics.as_ref(), async || pool.report().await);
        let informing = or(watcher.send_heartbeats(async || pool.heartbeat().await), pool.advertise());
        let reloading = hazel_service::reload_on_hangup(
            "server",
            || Ok(config.reloaded()?),
            async |wanted| pool.reload(wanted).await,
        );
        let outcome =
            or(or(serving, reloading), or(or(answering, reporting), or(watcher.follow(), informing))).await;
        pool.close(|_| true).await;
        outcome
    }

    pub(crate) fn tasks(&self) -> Vec<Arc<DiskTask>> {
        self.tasks.lock().values().map(|(task, _)| task.clone()).collect()
    }

    async fn until<T>(&self, ready: impl Fn(&Self) -> Option<T>) -> T {
        let mut changes = self.context.changed.subscribe();
        loop {
            match ready(self) {
                Some(found) => return found,
                None => hazel_service::changed(&mut changes).await,
            }
        }
    }

    fn total_failure(&self) -> Option<Failure> {
        let failed = |task: &Arc<DiskTask>| match task.state() {
            State::Failed { cause, is_refused, is_mendable: false } => Some((is_refused, cause)),
            _ => None,
        };
        let (is_refused, cause) =
            self.tasks().iter().map(failed).collect::<Option<Vec<_>>>()?.into_iter().max()?;
        Some(if is_refused { Failure::tampering(cause) } else { Failure::new(cause) })
    }

    /// Opens each listed disk and closes each other one. It does not wait for a disk that is slow, unless there is no other.
    pub(crate) async fn rescan(&self) -> Result<(), Failure> {
        let places = DiskPaths::all(&self.config.with_current_disk()?)?;
        self.context.places.lock().clone_from(&places);
        self.close(|task| places.iter().all(|place| place.anchor != task.place().anchor)).await;
        for place in places {
            let mut tasks = self.tasks.lock();
            match tasks.get(&place.anchor) {
                Some((task, _)) => {
                    *task.place.lock() = place;
                    task.retry();
                }
                None => {
                    let worker = Worker::start("hazel-disk")?;
                    tasks.insert(
                        place.anchor.clone(),
                        (DiskTask::start(place, self.context.clone(), worker.handle()), worker),
                    );
                }
            }
        }
        let has = |wanted: fn(State) -> bool| self.tasks().iter().any(|task| wanted(task.state()));
        let settled = self.until(|_| (!has(|state| matches!(state, State::Opening))).then_some(()));
        let impatient = async {
            self.until(|_| has(|state| matches!(state, State::Open(_))).then_some(())).await;
            tokio::time::sleep(STRAGGLER_TIME).await;
        };
        or(settled, impatient).await;
        Ok(())
    }

    async fn close(&self, is_doomed: impl Fn(&DiskTask) -> bool) {
        let doomed: Vec<_> = self.tasks().into_iter().filter(|task| is_doomed(task)).collect();
        doomed.iter().for_each(|task| task.stop.request());
        let is_closed = |task: &DiskTask| matches!(task.state(), State::Closed);
        let closed = self.until(|_| doomed.iter().all(|task| is_closed(task)).then_some(()));
        or(closed, tokio::time::sleep(CLOSE_TIME)).await;
        let removed: Vec<_> =
            self.tasks.lock().extract_if(.., |_, (task, _)| task.stop.is_requested()).collect();
        for (_, (task, worker)) in removed.into_iter().filter(|(_, (task, _))| !is_closed(task)) {
            tracing::warn!(
                "not waiting any longer for the disk {:?}, which does not answer",
                task.place().disk
            );
            // Dropping a worker waits for its thread.
            std::mem::forget(worker);
        }
    }

    /// Looks at its disks again, takes the address for gateways, and returns the settings in force.
    async fn reload(&self, wanted: &Config) -> Result<Config, Failure> {
        self.rescan().await?;
        self.advertised.send_replace(wanted.advertise.clone());
        let mut config = self.config.clone();
        (config.disk, config.advertise) = (wanted.disk.clone(), wanted.advertise.clone());
        Ok(config)
    }

    async fn advertise<T>(&self) -> T {
        let watcher = &self.context.watcher;
        let (mut views, mut addresses) = (watcher.subscribe(), self.advertised.subscribe());
        loop {
            let address = &addresses.borrow_and_update().clone();
            let view = views.current().unwrap_or_default();
            if view.machine(watcher.key()).is_some_and(|own| own.address != *address)
                && let Err(error) =
                    watcher.broker().apply([Change::Advertise { address: address.clone() }]).await
            {
                tracing::warn!(%error, "cannot tell the broker this server's address");
            }
            or(views.next(), hazel_service::changed(&mut addresses)).await;
        }
    }

    /// Gives a volume's part on one device to the gateway in this process, whose key is `machine`.
    pub async fn take(
        &self,
        volume: &Volume,
        id: DeviceId,
        machine: Fingerprint,
        hello: Hello,
    ) -> Result<(DeviceVolume, Welcome), Unserved> {
        match self.state_of(id) {
            Some(State::Open(device)) if device.is_witnessed() => {
                device.take(volume, machine, hello).await.map_err(Unserved::Refused)
            }
            _ => Err(Unserved::Disk(self.outage(id))),
        }
    }

    /// Why a device is not in service, given that it is not.
    pub fn outage(&self, id: DeviceId) -> String {
        match self.state_of(id) {
            Some(State::Open(device)) if device.is_witnessed() => "its disk is recovering".into(),
            Some(State::Open(device)) => format!(
                "its disk is not witnessed: {}",
                device.unwitnessed.lock().clone().unwrap_or_default()
            ),
            Some(State::Failed { cause, .. }) => cause,
            Some(State::Opening | State::Closed) => "its disk is being opened or closed".into(),
            None => format!("this machine does not serve device {id}"),
        }
    }

    pub(crate) fn state_of(&self, id: DeviceId) -> Option<State> {
        let mut tasks = self.tasks().into_iter();
        tasks.find(|task| task.device() == Some(id)).map(|task| task.state())
    }
}
