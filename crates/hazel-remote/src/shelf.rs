//! All the disks of a server. One that fails takes no other with it.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

use futures_lite::future::or;
use hazel_control::admin::Door;
use hazel_control::{Change, Follower, Volume, monitor};
use hazel_core::DeviceId;
use hazel_link::VolumeFacts;
use hazel_rt::Worker;
use hazel_service::{Failure, Shutdown};
use parking_lot::Mutex;

use crate::bay::{Bay, State, Surroundings};
use crate::link_service::Link;
use crate::{Config, DeviceVolume, Place};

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
        service: impl AsyncFnOnce(&Self) -> Result<(), Failure>,
    ) -> Result<(), Failure> {
        Self::serve_over(config, follower, None, shutdown, service).await
    }

    pub(crate) async fn serve_over(
        config: &Config,
        follower: Arc<Follower>,
        link: Option<Arc<Link>>,
        shutdown: &Shutdown,
        service: impl AsyncFnOnce(&Self) -> Result<(), Failure>,
    ) -> Result<(), Failure> {
        let metrics = hazel_service::bind_optional(config.metrics.as_ref())?;
        let around = Surroundings {
            follower: follower.clone(),
            budgets: config.budgets(),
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

    /// Returns once each listed disk is open or has failed, and each other one is closed.
    pub(crate) async fn rescan(&self) -> Result<(), Failure> {
        let places = Place::all(&self.config)?;
        self.close(|bay| places.iter().all(|place| place.anchor != bay.place.anchor)).await;
        for place in places {
            let mut bays = self.bays.lock();
            match bays.get(&place.anchor) {
                Some((bay, _)) => bay.retry(),
                None => {
                    let worker = Worker::start("hazel-disk")?;
                    bays.insert(
                        place.anchor.clone(),
                        (Bay::start(place, self.around.clone(), worker.handle()), worker),
                    );
                }
            }
        }
        self.until(|shelf| {
            shelf.bays().iter().all(|bay| !matches!(bay.state(), State::Opening)).then_some(())
        })
        .await;
        Ok(())
    }

    async fn close(&self, is_doomed: impl Fn(&Bay) -> bool) {
        let doomed: Vec<_> = self.bays().into_iter().filter(|bay| is_doomed(bay)).collect();
        doomed.iter().for_each(|bay| bay.stop.request());
        self.until(|_| doomed.iter().all(|bay| matches!(bay.state(), State::Closed)).then_some(())).await;
        self.bays.lock().retain(|_, (bay, _)| !matches!(bay.state(), State::Closed));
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

    /// A volume's part on one device and what that is, or else why it cannot be had now.
    pub async fn volume(&self, volume: &Volume, id: DeviceId) -> Result<(DeviceVolume, VolumeFacts), String> {
        for bay in self.bays() {
            match bay.state() {
                State::Open(device) if device.id != id => {}
                State::Open(device) if device.is_witnessed() => {
                    return device.volume(volume).await.map_err(|it| it.to_string());
                }
                State::Open(device) => {
                    return Err(format!(
                        "its disk is not witnessed: {}",
                        device.unwitnessed.lock().clone().unwrap_or_default()
                    ));
                }
                State::Failed { cause, .. }
                    if bay.place.device(self.around.follower.identity()) == Some(id) =>
                {
                    return Err(cause);
                }
                _ => {}
            }
        }
        Err(format!("this machine does not serve device {id}"))
    }
}
