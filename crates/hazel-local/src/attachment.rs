//! Serves one attached volume: its layers are put together, follow the catalog, and are taken down in order.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use futures_lite::future::{or, zip};
use futures_util::future::join_all;
use hazel_catalog::{Change, Volume};
use hazel_control::BrokerError;
use hazel_core::{Inspect, KeyDomain, Protection, Query, Usage, VolumeKeys, random_bytes};
use hazel_nvmf::target::{Namespace, Presentation};
use hazel_service::{Causes, Failure, OrLog, WorkerClock};
use tokio::sync::Semaphore;
use tokio::time::{sleep, timeout};

use crate::cipher::Ciphers;
use crate::custody::hand_back;
use crate::handle::{SharedState, VolumeHandle};
use crate::keeping::GatewaySite;
use crate::nvme::NvmeService;
use crate::per_thread::PerThread;
use crate::policy::PolicyCheck;
use crate::stack::{Part, Stack};
use crate::volumes::{Entry, Phase, Served, Volumes};
use crate::{
    Connector, Copies, FIRST_VOLUME, Keeper, LeasePool, Mirrored, Problem, Sealing, Secrets, export,
};

/// How long a stop waits for each of: commands in flight, the last flush, and the broker.
pub(crate) const DRAIN_TIME: Duration = Duration::from_secs(1);
pub(crate) const FLUSH_TIME: Duration = Duration::from_secs(3);
/// How long it waits for the writes that could not be flushed to be saved.
pub(crate) const SAVE_TIME: Duration = Duration::from_secs(4);
const CLOSE_TIME: Duration = Duration::from_secs(2);
/// How long a takeover or a snapshot waits for more copies, once each stripe has one.
const SHORT_GRACE: Duration = Duration::from_secs(1);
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
        let volume = entry.volume();
        let colocated = PolicyCheck {
            watcher: self.volumes.watcher.clone(),
            tenant: volume.tenant.clone(),
            peers: self.connector.colocated().into(),
        };
        let serving = async {
            let served = entry.layers.lock().insert(Arc::new(self.assemble(&entry, &volume))).clone();
            let Err(failure) = self.serve(&entry, &served).await;
            tracing::error!(volume = ?volume.name, "cannot serve it: {failure}");
            entry.phase.send_replace(Phase::Failed(failure.to_string()));
            served.disconnect().await;
            std::future::pending().await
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

    /// Puts a volume's layers together. They have neither keys nor disks yet.
    fn assemble(&self, entry: &Entry<C::Device>, volume: &Volume) -> Served<C::Device> {
        let secrets = (volume.settings.protection != Protection::None)
            .then(|| Arc::new(Secrets::without_keys(self.leases(volume.key_domain))));
        let (timing, ciphers) = (self.volumes.config().timing(), self.ciphers.clone());
        let copies =
            Arc::new(Copies::new(volume, secrets.clone(), timing, u64::from_le_bytes(random_bytes())));
        let common = Arc::new(SharedState::new(volume.name.clone(), entry.attachment.shared));
        common.configure(volume);
        let (parts, keys, shared) = (copies.clone(), secrets.clone(), common.clone());
        let stack: Stack<C::Device> = Arc::new(PerThread::new(move || {
            let device = Mirrored::striped(&parts, &WorkerClock);
            VolumeHandle::new(
                Sealing::new(device, ciphers.get(), keys.clone(), WorkerClock, timing.time_limit),
                shared.clone(),
            )
        }));
        Served { stack, common, secrets, copies, is_on_nbd: false.into() }
    }

    fn site<'b>(&'b self, entry: &'b Entry<C::Device>, served: &'b Served<C::Device>) -> GatewaySite<'b, C> {
        GatewaySite { volumes: self.volumes, connector: self.connector, entry, served }
    }

    async fn serve(
        &self,
        entry: &Entry<C::Device>,
        served: &Arc<Served<C::Device>>,
    ) -> Result<Infallible, Failure> {
        let (site, was_standby) = (self.site(entry, served), entry.attachment.standby);
        if was_standby {
            served.common.standby.is_waiting.store(true, Ordering::SeqCst);
            offer_nvme(entry, served, &entry.volume())?;
            entry.phase.send_replace(Phase::Standby);
            site.stand_by().await;
            tracing::warn!(volume = ?served.common.name, "taking it over from the other gateway");
            entry.phase.send_replace(Phase::Waiting(Problem::Waiting("it is being taken over".into())));
        }
        let (volume, mut key_revision) = (entry.volume(), None);
        let keeper = Keeper::new(volume.id, &site, &served.copies);
        self.take_keys(entry, served, &mut key_revision).await;
        let waiting = |cause| drop(entry.phase.send_replace(Phase::Waiting(cause)));
        let drop_after = self.volumes.config().timing().drop_after;
        let is_hurried = was_standby || volume.snapshot.is_some();
        keeper.open(if is_hurried { drop_after.min(SHORT_GRACE) } else { drop_after }, &waiting).await?;
        // The disks' labels may just have shown the broker that those keys were out of date.
        self.take_keys(entry, served, &mut key_revision).await;
        served.common.configure(&entry.volume.borrow());

        served.common.standby.is_waiting.store(false, Ordering::SeqCst);
        if !was_standby {
            offer_nvme(entry, served, &volume)?;
        }
        self.offer_nbd(entry, served, &volume);
        entry.phase.send_replace(Phase::Online(served.clone()));
        if self.has_announced.get() && !volume.is_private() {
            hazel_service::announce(self.volumes.ready_message(entry));
        }
        let reporting = or(
            served.common.findings.deliver(self.volumes.watcher.broker(), volume.id),
            served.common.usage.keep_current(async || self.volumes.usage(served).await),
        );
        let following =
            self.follow(entry, served, volume.size, key_revision.unwrap_or(0), volume.settings.strict);
        Err(or(or(reporting, following), or(site.give_way(), keeper.keep())).await)
    }

    /// Fetches a volume's keys, unless it has none or the revision that is `held` is the listed one.
    async fn take_keys(&self, entry: &Entry<C::Device>, served: &Served<C::Device>, held: &mut Option<u64>) {
        if let Some(secrets) =
            served.secrets.as_ref().filter(|_| *held != Some(entry.volume.borrow().keys.revision))
        {
            let (revision, keys) = self.await_keys(entry).await;
            secrets.replace(Some(keys));
            *held = Some(revision);
        }
    }

    /// NBD has no hosts that a tenant could list, and its writes to parts of a sector need a single writer.
    fn offer_nbd(&self, entry: &Entry<C::Device>, served: &Served<C::Device>, volume: &Volume) {
        let (Served { stack, common, .. }, nbd) = (served, &self.volumes.nbd);
        let suits_nbd = entry.is_at_home
            && !volume.is_private()
            && (!entry.attachment.shared || volume.settings.read_only);
        if suits_nbd
            && nbd.add(volume, stack.clone(), common.throttle.clone(), volume.name.as_str() == FIRST_VOLUME)
        {
            served.is_on_nbd.store(true, Ordering::SeqCst);
            nbd.fence(volume).map(|fence| common.nbd_fence.get_or_init(|| fence));
        }
    }

    /// Says that a volume's copies are alike, if they are. Otherwise its next gateway compares them.
    pub(crate) async fn close_copies(&self, entry: &Entry<C::Device>, served: &Served<C::Device>) {
        let (site, id) = (self.site(entry, served), entry.volume.borrow().id);
        timeout(CLOSE_TIME, Keeper::new(id, &site, &served.copies).close())
            .await
            .map(|closed| closed.or_log("close a volume's copies"))
            .or_log("close a volume's copies in time");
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
        served.is_on_nbd.load(Ordering::SeqCst).then(|| self.volumes.nbd.grow(volume)).transpose()?;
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
            (entry.subsystem.lock().take().map(|subsystem| subsystem.remove()), entry.layers.lock().take());
        let nbd = served
            .as_ref()
            .filter(|served| served.is_on_nbd.load(Ordering::SeqCst))
            .map(|_| self.volumes.nbd.remove(volume));
        let drained = futures_util::FutureExt::fuse(zip(join_all(nvme), join_all(nbd)));
        let mut drained = std::pin::pin!(drained);
        let is_drained = timeout(DRAIN_TIME, &mut drained).await.is_ok();
        let mut flushed = false;
        if let Some(served) = served {
            // One that was never served here has nothing to flush, and must not pass for flushed elsewhere.
            flushed = entry.is_standby()
                || entry.served().is_ok()
                    && timeout(FLUSH_TIME, self.volumes.flush(&served)).await == Ok(true);
            if flushed {
                self.close_copies(entry, &served).await;
            }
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

fn offer_nvme<D: Part>(entry: &Entry<D>, served: &Served<D>, volume: &Volume) -> Result<(), Failure> {
    let namespace = Namespace { uuid: export::uuid(volume), blocks: volume.sectors(), metadata_size: 0 };
    let presentation =
        Presentation { read_only: volume.settings.read_only, small_blocks: volume.settings.small_sectors };
    let service = NvmeService(served.stack.clone(), served.common.clone());
    let offered =
        entry.subsystem.lock().as_ref().map(|it| it.serve_blocks_as(namespace, presentation, service));
    Ok(offered.ok_or_else(|| Failure::new("its NVMe name is taken"))??)
}

impl<D: Part> Volumes<D> {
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
