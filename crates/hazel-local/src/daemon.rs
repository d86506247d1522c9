//! The gateway as a daemon of its own.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use futures_lite::future::or;
use hazel_catalog::Volume;
use hazel_control::{Broker, CatalogWatcher, Identity, Role};
use hazel_core::{Clock, DeviceId, random_bytes};
use hazel_link::{Hello, Hosts, SessionRefusal, VolumeFacts, WriterName};
use hazel_rt::Worker;
use hazel_service::{Failure, Shutdown, WorkerClock};

use crate::link::{Connections, NvmeDialer, SessionTicket};
use crate::log_files::LogFiles;
use crate::per_thread::PerThread;
use crate::ports::transport_of;
use crate::{
    Config, Connected, Connector, DialError, Dialer, LogStorage, Ports, Problem, ResendBudget, Resending,
    Uplink, VolumeFailure,
};

const PROBE_TIME: Duration = Duration::from_secs(3);
const PROGRESS_INTERVAL: Duration = Duration::from_millis(250);

/// Waits for the other two services, prints `ready`, and serves until `shutdown`. `file` is where its settings are
/// from. It needs a tokio runtime.
// Being generic, it and all the layers under it are compiled only where it is called, which saves other builds a minute.
pub async fn run(config: &Config, file: impl AsRef<Path>, shutdown: &Shutdown) -> Result<(), Failure> {
    let file = file.as_ref();
    if let Some(remote) = &config.remote {
        remote.check_transport().map_err(Failure::usage)?;
        transport_of(remote)
            .check()
            .map_err(|error| Failure::new(error).context(format!("cannot use {remote}")))?;
    }
    let identity = Identity::load(&config.identity, Role::Local)?;
    identity.check_usable()?;
    let watcher =
        CatalogWatcher::new(Broker::remote(&config.kbs, &identity).map_err(Failure::usage)?, identity);
    let ports = Ports::open(config)?;
    let network = Network {
        config,
        watcher: watcher.clone(),
        thread: Worker::start("hazel-link")?,
        connections: PerThread::new(Connections::default).into(),
        budget: Arc::new(ResendBudget::new(hazel_service::plaintext_budget(
            usize::try_from(config.resend_budget.bytes()).unwrap_or(usize::MAX),
        ))),
        files: LogFiles::new(&config.resend_dir, watcher.identity().machine_key()),
    };
    or(
        network.files.tidy(&watcher),
        crate::serve(config, || Ok(Config::load(file)?), watcher.clone(), ports, &network, shutdown),
    )
    .await
}

struct Network<'a> {
    config: &'a Config,
    watcher: Arc<CatalogWatcher>,
    /// Handshakes and resends run here, so that they never hold up a tenant's keep-alives.
    thread: Worker,
    /// Only that thread has any.
    connections: Arc<PerThread<Connections>>,
    budget: Arc<ResendBudget>,
    files: LogFiles,
}

impl Network<'_> {
    /// Makes the dialer for a disk, on the link's own thread.
    fn dialer(&self, device: DeviceId) -> impl FnOnce() -> NvmeDialer + Send + use<> {
        let (watcher, configured, connections) =
            (self.watcher.clone(), self.config.remote.clone(), self.connections.clone());
        move || NvmeDialer { watcher, configured, device, connections: connections.get() }
    }
}

struct CloseOnDrop(Arc<Uplink<SessionTicket>>);

impl CloseOnDrop {
    fn problem(&self) -> Option<Problem> {
        self.0.problem()
    }
}

impl Drop for CloseOnDrop {
    fn drop(&mut self) {
        self.0.close();
    }
}

impl Connector for Network<'_> {
    type Device = Resending<SessionTicket, WorkerClock>;

    async fn connect(
        &self,
        volume: &Volume,
        expected: VolumeFacts,
        hosts: &dyn Fn() -> Hosts,
        waiting: &dyn Fn(Problem),
    ) -> Result<Connected<Self::Device>, Failure> {
        let (config, device) = (self.config, expected.device);
        let (file, writer) =
            (self.files.of(volume.id, device), WriterName(u64::from_le_bytes(random_bytes())));
        let mut uplink =
            Uplink::new(volume.id, expected, writer, hosts(), self.budget.clone(), config.time_limit());
        if volume.placement.is_behind_on(device) {
            // Its resync brings it all that the file has.
            file.discard().await?;
        } else if let Some(saved) = file.load().await? {
            uplink = uplink.restored(saved);
        }
        let is_shared = volume.attachment_to(self.watcher.key()).is_some_and(|attachment| attachment.shared);
        let uplink = Arc::new(if is_shared { uplink.shared() } else { uplink });
        let (dialer, is_mirrored) = (self.dialer(device), volume.placement.is_mirrored());
        let (maintained, name, guard) = (uplink.clone(), volume.name.clone(), CloseOnDrop(uplink.clone()));
        let released = Shutdown::new();
        let release = released.clone();
        drop(self.thread.handle().spawn(async move || {
    let failure = maintained.maintain(&dialer(), &file, &WorkerClock).await;
            if failure != VolumeFailure::Closed && !is_mirrored {
                tracing::error!(volume = ?name, "the volume has failed, and serves nothing until `hazelctl attach` or a restart: {failure}");
            }
            release.request();
        }));
        loop {
            let failure = match tokio::time::timeout(PROGRESS_INTERVAL, uplink.connected()).await {
                Ok(Ok(())) => break,
                Ok(Err(failure)) => Some(failure),
                Err(_) => None,
            };
            match failure.map(|failure| (Problem::from(failure), failure)) {
                Some((Problem::Failed(_), failure)) => return Err(failure.into()),
                Some((problem, _)) => {
                    waiting(problem);
                    tokio::time::sleep(PROGRESS_INTERVAL).await;
                }
                None => uplink.problem().into_iter().for_each(waiting),
            }
            uplink.set_hosts(hosts());
        }
        Ok(Connected {
            released,
            kept_all: uplink.kept_all(),
            problem: Box::new(move || guard.problem()),
            open: Arc::new(move || Resending::new(uplink.clone(), WorkerClock)),
        })
    }

    async fn probe(&self, volume: &Volume, device: DeviceId, hosts: Hosts) -> Result<(), Failure> {
        let (dialer, writer) = (self.dialer(device), WriterName(0));
        let hello = Hello { volume: volume.id, writer, resume: None, shared: false, hosts, is_probe: true };
        let dial = async move || WorkerClock.timeout(PROBE_TIME, dialer().dial(hello)).await.map(Result::err);
        match self.thread.handle().spawn(dial).await?? {
            Some(DialError::Refused(SessionRefusal::Probed)) | None => Ok(()),
            Some(error) => Err(error.into()),
        }
    }
}
