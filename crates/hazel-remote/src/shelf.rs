//! All the disks of a server. One that fails takes no other with it.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use futures_lite::future::or;
use hazel_catalog::{Change, Volume};
use hazel_control::admin::Door;
use hazel_control::{Fingerprint, Follower, monitor};
use hazel_core::DeviceId;
use hazel_link::{Hello, Refusal, Welcome};
use hazel_rt::Worker;
use hazel_service::{BootId, Failure, Shutdown};
use parking_lot::Mutex;

use crate::bay::{Bay, State, Surroundings};
use crate::link_service::Link;
use crate::{Config, DeviceVolume, Place};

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
    Refused(Refusal),
}

/// The disks of a server, each on a thread of its own.
pub struct Shelf {
    config: Config,
    pub(crate) around: Arc<Surroundings>,
    /// By their anchors.
    bays: Mutex<BTreeMap<PathBuf, (Arc<Bay>, Worker)>>,
}

impl Shelf {
    /// Opens every disk, runs `service`, and closes them. It needs a tokio runtime.
    ///
    /// Once every disk has failed it ends early, with exit status 3 if one of them was refused.
    pub async fn serve(
        config: &Config,
        follower: Arc<Follower>,
        shutdown: &Shutdown,
        service: impl AsyncFnOnce(&Arc<Self>) -> Result<(), Failure>,
    ) -> Result<(), Failure> {
        Self::serve_over(config, follower, None, shutdown, service).await
    }

    pub(crate) async fn serve_over(
        config: &Config,
        follower: Arc<Follower>,
        link: Option<Arc<Link>>,
        shutdown: &Shutdown,
        service: impl AsyncFnOnce(&Arc<Self>) -> Result<(), Failure>,
    ) -> Result<(), Failure> {
        let metrics = hazel_service::bind_optional(config.metrics.as_ref())?;
        let around = Surroundings {
            follower: follower.clone(),
            budgets: config.budgets(),
            waits_for_witness: config.waits_for_witness(),
            boot: BootId::current()?,
            places: Mutex::default(),
            link,
            changed: Default::default(),
        };
        let shelf = Arc::new(Self { config: config.clone(), around: around.into(), bays: Mutex::default() });
        let serving = async {
            let stopped = async {
                shutdown.requested().await;
                Ok(false)
            };
            if !or(stopped, async { shelf.rescan().await.map(|()| true) }).await? {
                return Ok(());
            }
            let lost = async { Err(shelf.until(Self::total_failure).await) };
            or(lost, service(&shelf)).await
        };
        let answering = async {
            // Whoever took the socket's name must not be able to keep the volumes down.
            if let Some(socket) = config.admin_socket()
                && let Err(error) =
                    Door::Socket(socket).serve_server(&follower, shelf.clone(), shutdown).await
            {
                tracing::warn!(%error, "cannot open the server's admin socket, so hazelctl cannot reach it");
            }
            std::future::pending().await
        };
        let reporting = monitor::serve(metrics.as_ref(), async || shelf.report().await);
        let outcome =
            or(serving, or(or(answering, reporting), or(follower.follow(), shelf.advertise()))).await;
        shelf.close(|_| true).await;
        outcome
    }

    pub(crate) fn bays(&self) -> Vec<Arc<Bay>> {
        self.bays.lock().values().map(|(bay, _)| bay.clone()).collect()
    }

    async fn until<T>(&self, ready: impl Fn(&Self) -> Option<T>) -> T {
        let mut changes = self.around.changed.subscribe();
        loop {
            match ready(self) {
                Some(found) => return found,
                None => drop(changes.changed().await),
            }
        }
    }

    fn total_failure(&self) -> Option<Failure> {
        let failed = |bay: &Arc<Bay>| match bay.state() {
            State::Failed { cause, is_refused } => Some((is_refused, cause)),
            _ => None,
        };
        let (is_refused, cause) =
            self.bays().iter().map(failed).collect::<Option<Vec<_>>>()?.into_iter().max()?;
        Some(if is_refused { Failure::tampering(cause) } else { Failure::new(cause) })
    }

    /// Opens each listed disk and closes each other one. It does not wait for a disk that is slow, unless there is no other.
    pub(crate) async fn rescan(&self) -> Result<(), Failure> {
        let places = Place::all(&self.config.with_current_disk()?)?;
        self.around.places.lock().clone_from(&places);
        self.close(|bay| places.iter().all(|place| place.anchor != bay.place().anchor)).await;
        for place in places {
            let mut bays = self.bays.lock();
            match bays.get(&place.anchor) {
                Some((bay, _)) => {
                    *bay.place.lock() = place;
                    bay.retry();
                }
                None => {
                    let worker = Worker::start("hazel-disk")?;
                    bays.insert(
                        place.anchor.clone(),
                        (Bay::start(place, self.around.clone(), worker.handle()), worker),
                    );
                }
            }
        }
        let has = |wanted: fn(State) -> bool| self.bays().iter().any(|bay| wanted(bay.state()));
        let settled = self.until(|_| (!has(|state| matches!(state, State::Opening))).then_some(()));
        let impatient = async {
            self.until(|_| has(|state| matches!(state, State::Open(_))).then_some(())).await;
            tokio::time::sleep(STRAGGLER_TIME).await;
        };
        or(settled, impatient).await;
        Ok(())
    }

    async fn close(&self, is_doomed: impl Fn(&Bay) -> bool) {
        let doomed: Vec<_> = self.bays().into_iter().filter(|bay| is_doomed(bay)).collect();
        doomed.iter().for_each(|bay| bay.stop.request());
        let is_closed = |bay: &Bay| matches!(bay.state(), State::Closed);
        let closed = self.until(|_| doomed.iter().all(|bay| is_closed(bay)).then_some(()));
        let _ = tokio::time::timeout(CLOSE_TIME, closed).await;
        let removed: Vec<_> =
            self.bays.lock().extract_if(.., |_, (bay, _)| bay.stop.is_requested()).collect();
        for (_, (bay, worker)) in removed.into_iter().filter(|(_, (bay, _))| !is_closed(bay)) {
            tracing::warn!(
                "not waiting any longer for the disk {:?}, which does not answer",
                bay.place().disk
            );
            // Dropping a worker waits for its thread.
            std::mem::forget(worker);
        }
    }

    async fn advertise<T>(&self) -> T {
        let (follower, address) = (&self.around.follower, &self.config.advertise);
        let mut views = follower.subscribe();
        loop {
            let view = views.borrow_and_update().clone().unwrap_or_default();
            if view.machine(follower.key()).is_some_and(|own| own.address != *address)
                && let Err(error) =
                    follower.broker().apply([Change::Advertise { address: address.clone() }]).await
            {
                tracing::warn!(%error, "cannot tell hazel-kbs this server's address");
            }
            drop(views.changed().await);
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

    fn state_of(&self, id: DeviceId) -> Option<State> {
        let mut bays = self.bays().into_iter();
        bays.find(|bay| bay.device() == Some(id)).map(|bay| bay.state())
    }
}
