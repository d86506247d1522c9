//! Serves one attached volume: its layers are put together, follow the catalog, and are taken down in order.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use futures_lite::future::{or, zip};
use futures_util::future::{join_all, try_join_all};
use hazel_catalog::{Change, Volume};
use hazel_control::BrokerError;
use hazel_core::{Inspect, KeyDomain, Protection, Query, Usage, VolumeKeys};
use hazel_link::{Hosts, VolumeFacts};
use hazel_nvmf::target::{Namespace, Presentation};
use hazel_service::{BootId, Causes, Failure, OrLog, WorkerClock};
use tokio::sync::Semaphore;
use tokio::time::{sleep, timeout};

use crate::cipher::Ciphers;
use crate::custody::hand_back;
use crate::handle::{SharedState, VolumeHandle};
use crate::nvme::NvmeService;
use crate::per_thread::PerThread;
use crate::policy::PolicyCheck;
use crate::stack::Stack;
use crate::striped::Striped;
use crate::volumes::{Entry, Phase, Served, Volumes};
use crate::{Connector, FIRST_VOLUME, LeasePool, Problem, Sealing, Secrets, export};

/// How long a stop waits for each of: commands in flight, the last flush, and the broker.
pub(crate) const DRAIN_TIME: Duration = Duration::from_secs(1);
pub(crate) const FLUSH_TIME: Duration = Duration::from_secs(3);
/// How long it waits for the writes that could not be flushed to be saved.
pub(crate) const SAVE_TIME: Duration = Duration::from_secs(4);
const RETURN_TIME: Duration = Duration::from_millis(500);
/// A detach that has not reached the broker by then was interrupted, and the volume is served again.
const HOLD_TIME: Duration = Duration::from_secs(10);
const RETRY: Duration = Duration::from_millis(250);

pub(crate) struct AttachmentRunner<'a, C: Connector> {
    volumes: &'a Volumes<C::Device>,
    connector: &'a C,
    ciphers: Ciphers,
    leases: RefCell<BTreeMap<KeyDomain, Arc<LeasePool>>>,
    /// The broker records each release, so a thousand at once would all run out of time.
    key_requests: Semaphore,
    /// Set once the first `ready` was printed. From then on, each volume prints its own.
    pub(crate) has_announced: Cell<bool>,
}

impl<'a, C: Connector> AttachmentRunner<'a, C> {
    pub(crate) fn new(volumes: &'a Volumes<C::Device>, connector: &'a C, ciphers: Ciphers) -> Self {
        Self {
            volumes,
            connector,
            ciphers,
            leases: RefCell::default(),
            key_requests: Semaphore::new(8),
            has_announced: false.into(),
        }
    }

    pub(crate) async fn run(&self, entry: Arc<Entry<C::Device>>) {
        let (volume, mut key_revision) = (entry.volume(), 0);
        let colocated = PolicyCheck {
            watcher: self.volumes.watcher.clone(),
            tenant: volume.tenant.clone(),
            peers: self.connector.colocated().into(),
        };
        let serving = async {
            match self.start(&entry, &volume, &mut key_revision).await {
                Ok(served) => {
                    entry.phase.send_replace(Phase::Online(served.clone()));
                    if self.has_announced.get() && !volume.is_private() {
                        hazel_service::announce(self.volumes.ready_message(&entry));
                    }
                    let reporting = or(
                        served.common.findings.deliver(self.volumes.watcher.broker(), volume.id),
                        served.common.usage.keep_current(async || self.volumes.usage(&served).await),
                    );
                    or(
                        reporting,
                        self.follow(&entry, &served, volume.size, key_revision, volume.settings.strict),
                    )
                    .await
                }
                Err(failure) => {
                    tracing::error!(volume = ?volume.name, "cannot serve it: {failure}");
                    entry.phase.send_replace(Phase::Failed(failure.to_string()));
                    std::future::pending().await
                }
            }
        };
        let running = async {
            colocated
                .accepted(&volume.name, |cause| {
                    drop(entry.phase.send_replace(Phase::Waiting(Problem::Waiting(cause))))
                })
                .await;
            or(colocated.refused(), serving).await;
        };
        or(entry.stop.requested(), or(running, self.volumes.abandon_import_when_due(&entry))).await;
        let flushed = self.take_down(&entry, &volume).await;
        tracing::info!(volume = ?volume.name, flushed, "stopped serving it, and erased its keys");
        entry.phase.send_replace(Phase::Gone { flushed });
        self.volumes.reconcile();
        let users = self.volumes.all();
        let is_used =
            |domain| users.iter().any(|it| !it.is_gone() && it.volume.borrow().key_domain == domain);
        self.return_leases(|domain| !is_used(domain)).await;
        if entry.is_held() {
            sleep(HOLD_TIME).await;
            entry.held.store(false, Ordering::SeqCst);
            self.volumes.reconcile();
        }
    }

    async fn fetch_keys(&self, volume: &Volume) -> Result<(u64, VolumeKeys), BrokerError> {
        let _turn = self.key_requests.acquire().await;
        let kept = self.volumes.custody.lock().keys_of(volume.id);
        if let Some(kept) = kept {
            hand_back(&self.volumes.watcher, volume, &kept).await?;
        }
        let (broker, view) = (self.volumes.watcher.broker(), self.volumes.watcher.view().unwrap_or_default());
        if let Some((tenant, peer)) = view.tenant_of(volume).zip(broker.peer()) {
            let refusal =
                |cause| hazel_catalog::Refusal::denied(format!("by the tenant's wish, {}", Causes(&cause)));
            tenant.policy.admit(&peer).map_err(refusal)?;
        }
        broker.volume_keys(volume.id).await
    }

    async fn await_keys(&self, entry: &Entry<C::Device>) -> (u64, VolumeKeys) {
        loop {
            match self.fetch_keys(&entry.volume()).await {
                Ok(keys) => return keys,
                Err(error) => entry
                    .phase
                    .send_replace(Phase::Waiting(Problem::Waiting(format!("waiting for its keys: {error}")))),
            };
            sleep(RETRY).await;
        }
    }

    fn leases(&self, domain: KeyDomain) -> Arc<LeasePool> {
        let fill = || {
            let (pool, source) = (Arc::<LeasePool>::default(), self.volumes.watcher.broker().leases(domain));
            let filled = pool.clone();
            drop(
                self.volumes.workers[0].spawn(async move || filled.keep_filled(&source, &WorkerClock).await),
            );
            pool
        };
        self.leases.borrow_mut().entry(domain).or_insert_with(fill).clone()
    }

    pub(crate) fn discard_leases(&self) {
        self.leases.borrow().values().for_each(|pool| pool.discard());
    }

    pub(crate) async fn return_leases(&self, is_done: impl Fn(KeyDomain) -> bool) {
        let pools: Vec<_> = self.leases.borrow_mut().extract_if(.., |domain, _| is_done(*domain)).collect();
        let returns = pools
            .iter()
            .map(async |(domain, pool)| pool.close(&self.volumes.watcher.broker().leases(*domain)).await);
        timeout(RETURN_TIME, join_all(returns)).await.or_log("return unused leases in time");
    }

    async fn start(
        &self,
        entry: &Entry<C::Device>,
        volume: &Volume,
        key_revision: &mut u64,
    ) -> Result<Arc<Served<C::Device>>, Failure> {
        let waiting = |cause| drop(entry.phase.send_replace(Phase::Waiting(cause)));
        let (settings, mut secrets) = (volume.settings, None);
        if settings.protection != Protection::None {
            let (revision, keys) = self.await_keys(entry).await;
            (*key_revision, secrets) =
                (revision, Some(Arc::new(Secrets::new(keys, self.leases(volume.key_domain)))));
        }
        let facts = |device| VolumeFacts {
            device,
            sectors: volume.sectors_per_device(),
            protection: settings.protection,
        };
        let [a, b, c, d, ..] = BootId::current()?.0;
        let hosts = || Hosts {
            boot: u32::from_le_bytes([a, b, c, d]),
            are_local: self.volumes.config().serves_only_this_machine(),
            accept_loss: entry.volume.borrow().settings.strict
                || settings.read_only
                || entry.accepts_loss.load(Ordering::SeqCst),
        };
        let problems = RefCell::new(BTreeMap::new());
        let connect = async |&device| {
            let waiting = |problem| {
                problems.borrow_mut().insert(device, problem);
                problems.borrow().values().max().cloned().into_iter().for_each(waiting);
            };
            let link = self.connector.connect(volume, facts(device), &hosts, &waiting).await;
            problems.borrow_mut().remove(&device);
            link
        };
        let links = try_join_all(volume.placement.devices().iter().map(connect)).await?;

        // The disks' labels may just have shown the broker that those keys, or the hosts' rules, were out of date.
        if self.volumes.watcher.refresh().await.is_ok() {
            self.volumes.conform();
        }
        if entry.stop.is_requested() {
            std::future::pending::<()>().await;
        }
        if let Some(secrets) =
            secrets.as_ref().filter(|_| entry.volume.borrow().keys.revision != *key_revision)
        {
            let (revision, keys) = self.await_keys(entry).await;
            secrets.replace(Some(keys));
            *key_revision = revision;
        }

        let (time_limit, ciphers) = (self.volumes.config().time_limit(), self.ciphers.clone());
        let common = Arc::new(SharedState::new(volume.name.clone(), entry.attachment.shared));
        common.configure(&entry.volume.borrow());
        let (parts, keys, shared): (Vec<_>, _, _) =
            (links.iter().map(|link| link.open.clone()).collect(), secrets.clone(), common.clone());
        let stack: Stack<C::Device> = Arc::new(PerThread::new(move || {
            let device = Striped::new(parts.iter().map(|open| open()).collect());
            VolumeHandle::new(
                Sealing::new(device, ciphers.get(), keys.clone(), WorkerClock, time_limit),
                shared.clone(),
            )
        }));
        let namespace = Namespace { uuid: export::uuid(volume), blocks: volume.sectors(), metadata_size: 0 };
        let presentation =
            Presentation { read_only: settings.read_only, small_blocks: settings.small_sectors };
        let served = entry.subsystem.lock().as_ref().map(|it| {
            it.serve_blocks_as(namespace, presentation, NvmeService(stack.clone(), common.clone()))
        });
        served.ok_or_else(|| Failure::new("its NVMe name is taken"))??;
        // NBD has no hosts that a tenant could list, and its writes to parts of a sector need a single writer.
        let suits_nbd =
            entry.is_at_home && !volume.is_private() && (!entry.attachment.shared || settings.read_only);
        let is_on_nbd = suits_nbd
            && self.volumes.nbd.add(
                volume,
                stack.clone(),
                common.throttle.clone(),
                volume.name.as_str() == FIRST_VOLUME,
            );
        if let Some(fence) = self.volumes.nbd.fence(volume).filter(|_| is_on_nbd) {
            common.nbd_fence.get_or_init(|| fence);
        }
        Ok(Arc::new(Served { stack, common, secrets, links: links.into(), is_on_nbd }))
    }

    async fn follow<T>(
        &self,
        entry: &Entry<C::Device>,
        served: &Served<C::Device>,
        mut size: u64,
        mut key_revision: u64,
        was_strict: bool,
    ) -> T {
        let (mut changes, mut last_cause) = (entry.volume.subscribe(), None);
        let mut is_flushed = was_strict;
        loop {
            let volume = changes.borrow_and_update().clone();
            served.common.configure(&changes.borrow());
            let (keys, growth) = zip(
                self.update_keys(&volume, served, &mut key_revision),
                self.grow(entry, &volume, served, &mut size),
            )
            .await;
            // A strict volume is trusted to have nothing unflushed, so what it took before it was strict is flushed now.
            is_flushed = volume.settings.strict && (is_flushed || self.volumes.flush(served).await);
            let flush = (is_flushed == volume.settings.strict).then_some(());
            match keys.and(growth).and(flush.ok_or_else(|| Failure::new("it cannot be flushed"))) {
                Ok(()) => hazel_service::changed(&mut changes).await,
                Err(failure) => {
                    let cause = failure.to_string();
                    if last_cause.replace(cause.clone()).as_ref() != Some(&cause) {
                        tracing::info!(volume = ?volume.name, ?cause, "a change has to wait");
                    }
                    sleep(RETRY).await;
                }
            }
        }
    }

    /// Older keys, as from a broker that was restored, never replace newer ones. Writes wait while it lacks theirs.
    async fn update_keys(
        &self,
        volume: &Volume,
        served: &Served<C::Device>,
        held: &mut u64,
    ) -> Result<(), Failure> {
        let Some(secrets) = &served.secrets else { return Ok(()) };
        let (watcher, Some(own)) = (&self.volumes.watcher, secrets.keys()) else { return Ok(()) };
        let (listed, current) = (&volume.keys, own.current());
        if listed.missing.contains(&current)
            || listed.revision < *held && !listed.generations.contains(&current)
        {
            secrets.hold_back(true);
        }
        hand_back(watcher, volume, &own).await?;
        let may_have_more = own.generations().len() + listed.missing.len() < listed.generations.len();
        if listed.revision != *held || may_have_more || secrets.is_held_back() {
            let (revision, keys) = self.fetch_keys(volume).await?;
            let has_all = own.generations().iter().all(|key| keys.generations().contains(key));
            if revision <= *held && !has_all {
                // Its disks' labels will tell it what it lacks.
                secrets.hold_back(
                    !own.generations().iter().any(|key| key.0 == current && keys.generations().contains(key)),
                );
                return Err(Failure::new("the broker has older keys than this gateway"));
            }
            secrets.replace(Some(keys));
            *held = revision;
            self.on_each_worker(&served.stack, |stack| stack.get().refresh_keys()).await;
            secrets.hold_back(false);
        }
        if volume.keys.is_rotating()
            && volume.attachment_to(watcher.key()).is_some_and(|it| it.keys_held != *held)
        {
            watcher.broker().apply([Change::ConfirmKeys { volume: volume.id, revision: *held }]).await?;
        }
        Ok(())
    }

    async fn grow(
        &self,
        entry: &Entry<C::Device>,
        volume: &Volume,
        served: &Served<C::Device>,
        size: &mut u64,
    ) -> Result<(), Failure> {
        if volume.size <= *size {
            return Ok(());
        }
        if self.volumes.usage(served).await?.sectors.get() < volume.sectors_per_device() {
            return Err(Failure::new("its disks have not made room yet"));
        }
        entry.subsystem.lock().as_ref().map(|subsystem| subsystem.grow(volume.sectors())).transpose()?;
        served.is_on_nbd.then(|| self.volumes.nbd.grow(volume)).transpose()?;
        *size = volume.size;
        Ok(())
    }

    async fn on_each_worker(&self, stack: &Stack<C::Device>, work: fn(&Stack<C::Device>)) {
        let start = |worker: &hazel_rt::WorkerHandle| {
            let stack = stack.clone();
            worker.spawn(async move || work(&stack))
        };
        join_all(self.volumes.workers.iter().map(start)).await;
    }

    /// Returns whether all that it acknowledged is flushed.
    async fn take_down(&self, entry: &Entry<C::Device>, volume: &Volume) -> bool {
        let (nvme, served) =
            (entry.subsystem.lock().take().map(|subsystem| subsystem.remove()), entry.served().ok());
        let nbd = served.as_ref().filter(|served| served.is_on_nbd).map(|_| self.volumes.nbd.remove(volume));
        let drained = futures_util::FutureExt::fuse(zip(join_all(nvme), join_all(nbd)));
        let mut drained = std::pin::pin!(drained);
        let is_drained = timeout(DRAIN_TIME, &mut drained).await.is_ok();
        let mut flushed = false;
        if let Some(served) = served {
            flushed = timeout(FLUSH_TIME, self.volumes.flush(&served)).await.unwrap_or(false);
            served.common.closed.request();

            served.disconnect().await;
            if let Some(secrets) = &served.secrets {
                let view = self.volumes.watcher.view().unwrap_or_default();
                secrets
                    .keys()
                    .into_iter()
                    .for_each(|keys| self.volumes.custody.lock().keep_if_in_doubt(&view, volume.id, keys));
                secrets.replace(None);
            }
            self.on_each_worker(&served.stack, |stack| {
                stack.take().iter().for_each(|handle| handle.refresh_keys())
            })
            .await;
        }
        if !is_drained {
            drained.await;
        }
        flushed
    }
}

impl<D: hazel_core::SealedDevice + Inspect + 'static> Volumes<D> {
    /// What its disks say of it.
    pub(crate) async fn usage(&self, served: &Served<D>) -> Result<Usage, Failure> {
        let stack = served.stack.clone();
        Ok(self.workers[0].spawn(async move || stack.get().ask(Query::Usage).await).await??)
    }

    /// Whether a flush has succeeded.
    pub(crate) async fn flush(&self, served: &Served<D>) -> bool {
        let stack = served.stack.clone();
        matches!(self.workers[0].spawn(async move || stack.get().flush_at_once().await).await, Ok(Ok(())))
    }
}
