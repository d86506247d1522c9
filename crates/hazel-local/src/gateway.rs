//! Puts the layers together for each volume, serves them, and takes them down in order.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use futures_lite::future::{or, zip};
use futures_util::future::join_all;
use hazel_control::{Broker, BrokerError, Identity, Role, Volume};
use hazel_core::{BlockDevice, DeviceId, Inspect, Protection, SECTOR_SIZE, SealedDevice};
use hazel_doca::HybridCipher;
use hazel_link::VolumeFacts;
use hazel_nvmf::target::{Access, Limits, Namespace, Target};
use hazel_rt::WorkerHandle;
use hazel_service::{Failure, Shutdown, WorkerClock};
use tokio::time::{sleep, timeout};

use crate::admin::{AdminService, Listed};
use crate::cipher::Ciphers;
use crate::doorkeeper::Doorkeeper;
use crate::nbd::NbdDoor;
use crate::nvme::NvmeService;
use crate::per_thread::PerThread;
use crate::tenant::Tenant;
use crate::{Config, LeasePool, Ports, Sealing, Secrets, export};

/// How long a stop waits for each of: commands in flight, the last flush, and the broker.
const STOP_STEPS: [Duration; 3] =
    [Duration::from_secs(1), Duration::from_secs(3), Duration::from_millis(500)];
const BROKER_RETRY: Duration = Duration::from_millis(200);

pub(crate) type Stack<D> = Arc<PerThread<Tenant<Sealing<D, HybridCipher, WorkerClock>>>>;

/// Serves every volume that a broker lists.
pub struct Gateway<'a> {
    config: &'a Config,
    broker: Broker,
    leases: BTreeMap<DeviceId, Arc<LeasePool>>,
}

impl<'a> Gateway<'a> {
    /// A gateway that gets its volumes, keys and leases from `broker`.
    pub fn new(config: &'a Config, broker: Broker) -> Self {
        Self { config, broker, leases: BTreeMap::new() }
    }

    /// Waits for the other services, prints `ready`, and serves until `shutdown`. It needs a tokio runtime.
    ///
    /// `connect` reaches a volume's store, checks that the store has these facts, and returns what makes a handle
    /// on each worker thread.
    pub async fn serve<D: SealedDevice + Inspect + 'static, F: Fn() -> D + Send + Sync + 'static>(
        mut self,
        Ports { listeners, nbd, workers }: Ports,
        connect: impl AsyncFn(&Volume, VolumeFacts) -> Result<F, Failure>,
        shutdown: &Shutdown,
    ) -> Result<(), Failure> {
        let mut nbd = NbdDoor::new(nbd, workers.handles())?;
        let target = Target::new(Limits::default(), workers.handles())?;
        let helper = &workers.handles()[0];
        let listed = Listed::default();
        let identity = Identity::load(&self.config.identity, Role::Local)?;
        let doorkeeper = Arc::new(Doorkeeper::new(self.config, self.broker.clone()));
        let admin = AdminService {
            volumes: listed.clone(),
            broker: self.broker.clone(),
            doorkeeper: doorkeeper.clone(),
            worker: helper.clone(),
        };
        let socket = self.config.admin_socket();
        let answering = async {
            // Whoever took the socket's name must not be able to keep the volumes down.
            if let Some(socket) = socket
                && let Err(error) = socket.serve(&identity, admin, shutdown).await
            {
                tracing::warn!(%error, "cannot open the admin socket, so status and scrub will not work");
            }
            shutdown.requested().await;
            Ok(())
        };
        let serving = async {
            let ciphers = Ciphers::start(self.config.cipher, workers.handles()).await?;
            let volumes = patiently(async || self.broker.volumes().await).await?;
            *listed.lock() = volumes.iter().map(|volume| (volume.clone(), None)).collect();
            let add = |volume| target.add_subsystem(export::nqn(volume), Access::only([])).map(Arc::new);
            let subsystems = volumes.iter().map(add).collect::<Result<Vec<_>, _>>()?;
            doorkeeper.guard(volumes.iter().map(|volume| volume.id).zip(subsystems.iter().cloned())).await;
            patiently(async || doorkeeper.reload().await).await?;
            // From here on a host is told "busy" and tries again, instead of "unknown", on which it gives up.
            let addresses = listeners
                .into_iter()
                .map(|listener| target.listen(listener))
                .collect::<Result<Vec<_>, _>>()?;
            for (index, (volume, subsystem)) in volumes.iter().zip(&subsystems).enumerate() {
                let blocks = volume.size / SECTOR_SIZE as u64;
                let secrets = self.secrets(volume, helper).await?;
                let facts =
                    VolumeFacts { device: volume.device, sectors: blocks, protection: volume.protection };
                let stack = self.stack(volume, ciphers.clone(), secrets, connect(volume, facts).await?);
                listed.lock()[index].1 = Some(stack.clone());
                subsystem.serve_blocks(
                    Namespace { uuid: export::uuid(volume), blocks, metadata_size: 0 },
                    NvmeService(stack.clone()),
                )?;
                nbd.add(volume, stack)?;
            }
            let has_hosts = doorkeeper.has_hosts().await;
            hazel_service::announce(
                export::ready_message(self.config, &volumes, &addresses, has_hosts) + &nbd.open(&volumes)?,
            );
            std::future::pending().await
        };
        let served = or(or(answering, serving), doorkeeper.follow()).await;
        let stacks = listed.lock().drain(..).filter_map(|(_, stack)| stack).collect();
        self.stop(zip(target.shutdown(), nbd.shutdown()), stacks, helper).await;
        served
    }

    async fn secrets(
        &mut self,
        volume: &Volume,
        helper: &WorkerHandle,
    ) -> Result<Option<Arc<Secrets>>, Failure> {
        if volume.protection == Protection::None {
            return Ok(None);
        }
        let keys = patiently(async || self.broker.volume_keys(volume.id).await).await?;
        let leases = self.leases.entry(volume.device).or_insert_with(|| {
            let (pool, source) = (Arc::<LeasePool>::default(), self.broker.leases(volume.device));
            let filled = pool.clone();
            drop(helper.spawn(|| async move { filled.keep_filled(&source, &WorkerClock).await }));
            pool
        });
        Ok(Some(Arc::new(Secrets { keys, leases: leases.clone() })))
    }

    fn stack<D: SealedDevice + 'static>(
        &self,
        volume: &Volume,
        ciphers: Ciphers,
        secrets: Option<Arc<Secrets>>,
        attach: impl Fn() -> D + Send + Sync + 'static,
    ) -> Stack<D> {
        let locks = Arc::default();
        let (volume, patience) = (Arc::new(volume.clone()), self.config.patience());
        let refusals = Arc::default();
        Arc::new(PerThread::new(move || Tenant {
            locks: Arc::clone(&locks),
            device: Sealing::new(attach(), ciphers.get(), secrets.clone(), WorkerClock, patience),
            volume: volume.clone(),
            refusals: Arc::clone(&refusals),
        }))
    }

    async fn stop<D: SealedDevice + 'static>(
        &self,
        close_doors: impl Future,
        stacks: Vec<Stack<D>>,
        helper: &WorkerHandle,
    ) {
        let [drain, flush, give_back] = STOP_STEPS;
        let _ = timeout(drain, close_doors).await;
        let flushes =
            stacks.into_iter().map(|stack| helper.spawn(|| async move { stack.get().device.flush().await }));
        let flushed = timeout(flush, join_all(flushes)).await;
        if !flushed.is_ok_and(|outcomes| outcomes.iter().all(|outcome| matches!(outcome, Ok(Ok(()))))) {
            tracing::warn!(
                "stopping without a last flush: writes that no host flushed would not survive a power cut"
            );
        }
        let returns =
            self.leases.iter().map(async |(device, pool)| pool.close(&self.broker.leases(*device)).await);
        let _ = timeout(give_back, join_all(returns)).await;
    }
}

/// Asks the broker until it answers.
async fn patiently<T>(ask: impl AsyncFn() -> Result<T, BrokerError>) -> Result<T, BrokerError> {
    let mut last_cause = None;
    loop {
        match ask().await {
            Err(BrokerError::Unreachable(cause)) => {
                if last_cause.as_ref() != Some(&cause) {
                    tracing::info!(?cause, "waiting for hazel-kbs");
                }
                last_cause = Some(cause);
                sleep(BROKER_RETRY).await;
            }
            answer => return answer,
        }
    }
}
