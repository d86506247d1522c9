//! The broker over its store: it admits each caller, answers, and records what it gave out or refused.

use std::collections::BTreeSet;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant, SystemTime};

use hazel_catalog::{Catalog, Change, KeyState, Label, Member, Name, Refusal, SUSPENDED, View, ViewUpdate};
use hazel_control::{
    AnchorMark, AuditPage, BrokerBackend, BrokerError, Caller, Finding, Fingerprint, Health, Heartbeat,
    LabelCheck, Occasion, Peer, PublicKey, RefusalLimit, RefusedCall, Role, Witnessed,
};
use hazel_core::ArchiveId;
use hazel_core::{DeviceId, Key, KeyDomain, Lease, VolumeId, VolumeKeys, random_bytes};
use hazel_hosts::HostRule;
use hazel_service::{Causes, RateLimit, VmGeneration};
use parking_lot::Mutex;

use crate::audit::{Actor, Audit};
use crate::event::Event;
use crate::store::{Claim, Claimant, MAX_CATALOG_LEN, Store, Table, Urgency};
use crate::vault::Vault;
use crate::views::SentViews;
use crate::{Config, LeaseStore, Leases, StoreError, store, witness};

/// How often a change is tried while other brokers get in its way.
const ATTEMPTS: usize = 32;
const MAX_REPORT_LEN: usize = 1024;
/// The start of 2025. A clock that is earlier has not been set.
const EARLIEST_TIME: Duration = Duration::from_secs(1_735_689_600);

static FAILED_LEASES: RateLimit = RateLimit::new();
static REFUSALS: RateLimit = RateLimit::new();

type SystemLeases = Leases<Box<dyn LeaseStore + Send>, fn() -> [u8; 16]>;

/// A broker. Serve it over gRPC, or hand it to [`hazel_control::Broker::in_process`].
pub struct Kbs {
    /// First, so that the lease database has closed when the store's lock is released.
    pub(crate) leases: Option<Mutex<SystemLeases>>,
    pub(crate) audit: Audit,
    pub(crate) vault: Vault,
    pub(crate) store: Arc<dyn Store>,
    pub(crate) sent_views: SentViews,
    /// A reload changes it.
    certificate_lifetime: Mutex<Duration>,
    pub(crate) refused: AtomicU64,
    pub(crate) started: Instant,
    refusals: RefusalLimit,
    changing: Mutex<()>,
    /// The one that the leases were drawn in.
    generation: Mutex<VmGeneration>,
    /// A broker keeps its store, while a tool claims it for each change.
    claim: Option<Claim>,
}

impl From<StoreError> for BrokerError {
    fn from(error: StoreError) -> Self {
        Self::Unreachable(Causes(&error).to_string())
    }
}

/// Tenants get less than a view can carry, so that none can keep a revocation from being made or heard of.
fn room_for(author: Role, changes: &[Change]) -> u64 {
    let only_removes = changes.iter().all(|it| {
        matches!(it, Change::DeleteVolume { .. } | Change::Detach { .. } | Change::AbandonImport { .. })
    });
    if author == Role::Tenant && !only_removes { MAX_CATALOG_LEN / 2 } else { MAX_CATALOG_LEN }
}

/// The time, if a certificate can be dated by it.
fn time_now() -> Result<SystemTime, String> {
    Some(SystemTime::now())
        .filter(|&now| now >= SystemTime::UNIX_EPOCH + EARLIEST_TIME)
        .ok_or_else(|| "the broker's clock is not set, so it issues no certificates".into())
}

/// The time as a catalog's serial follows it.
pub(crate) fn now_micros() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().map_or(0, |time| time.as_micros().try_into().unwrap_or(0))
}

/// Who changes the catalog, and on what terms.
pub(crate) struct Author<'a> {
    pub(crate) caller: &'a Caller,
    /// What the audit trail is to say.
    pub(crate) events: Vec<Event>,
    pub(crate) urgency: Urgency,
    /// How large the catalog may get.
    pub(crate) room: u64,
}

fn urgency_of(author: Role, changes: &[Change]) -> Urgency {
    // A command that detaches a volume in order to change it must be able to attach it again.
    let is_needed = |change: &Change| {
        matches!(
            change,
            Change::DeleteVolume { .. }
                | Change::Detach { .. }
                | Change::Attach { .. }
                | Change::SetSettings { .. }
                | Change::RenameVolume { .. }
                | Change::AbandonImport { .. }
                | Change::FinishImport { .. }
                | Change::RollBack { .. }
                | Change::SetCurrent { .. }
                | Change::TakeOver { .. }
                | Change::PromoteCopy { .. }
                | Change::SetHost { rule: None | Some(HostRule::Denied), .. }
        )
    };
    match author {
        Role::Admin | Role::Kbs => Urgency::Admin,
        // A server only adds disks, removes them, and reports the space that it has freed.
        Role::Remote => Urgency::Needed,
        _ if changes.iter().all(is_needed) => Urgency::Needed,
        _ => Urgency::Ordinary,
    }
}

impl Kbs {
    /// Opens a store for a tool. It gives no leases, and holds the store's lock only while it changes the catalog.
    pub fn open_for_tool(config: &Config) -> Result<Self, StoreError> {
        Self::over(store::open(config)?, config)
    }

    /// Opens a store for the broker with this key, blocking for up to 5 s while another has it. This needs no free
    /// space: without any, volumes and keys are served, and leases follow once there is room.
    pub(crate) fn open(config: &Config, key: Fingerprint) -> Result<Self, StoreError> {
        let store = store::open(config)?;
        let claim = store.claim(Claimant::Broker)?;
        let mut kbs = Self::over(store, config)?;
        kbs.claim = Some(claim);
        if let Err(error) = kbs.vault.repair() {
            tracing::warn!(cause = %Causes(&error), "cannot rewrite the catalog now; its next change does that");
        }
        let random: fn() -> [u8; 16] = random_bytes;
        kbs.leases = Some(Leases::start(kbs.store.leases(key), random, config.lease_size).into());
        kbs.audit.note(&Actor { key: Some(key), ..Actor::owner() }, Event::Started);
        Ok(kbs)
    }

    fn over(store: Arc<dyn Store>, config: &Config) -> Result<Self, StoreError> {
        Ok(Self {
            leases: None,
            vault: Vault::open(store.clone(), config)?,
            audit: Audit::new(store.clone()),
            store,
            sent_views: SentViews::default(),
            certificate_lifetime: config.certificate_lifetime().into(),
            refused: 0.into(),
            started: Instant::now(),
            refusals: RefusalLimit::default(),
            changing: Mutex::default(),
            generation: VmGeneration::current().into(),
            claim: None,
        })
    }

    pub(crate) fn certificate_lifetime(&self) -> Duration {
        *self.certificate_lifetime.lock()
    }

    /// Services hear of it with their next views, within seconds.
    pub(crate) fn set_certificate_lifetime(&self, lifetime: Duration) {
        *self.certificate_lifetime.lock() = lifetime;
    }

    /// The machine key for the store's own machine.
    pub fn machine_key(&self) -> Key {
        self.vault.cached().authority.machine_key()
    }

    /// A volume's keys, for whoever has the store key anyway.
    pub fn owners_keys(&self, volume: VolumeId) -> Option<VolumeKeys> {
        let keys = self.vault.cached().keys_of(volume)?;
        self.audit.note(&Actor::owner(), Event::KeysReleased { volume });
        Some(keys)
    }

    fn actor(&self, peer: Option<&Peer>, address: Option<std::net::SocketAddr>) -> Actor {
        let key = peer.map(Peer::key);
        Actor {
            role: peer.map(Peer::role),
            name: key.and_then(|key| self.vault.cached().name_of(key).cloned()),
            key,
            attestation: peer.filter(|peer| peer.role().is_service()).map(Peer::attestation),
            address,
        }
    }

    pub(crate) fn note(&self, caller: &Caller, event: Event) {
        self.audit.note(&self.actor(Some(&caller.peer), caller.address), event);
    }

    pub(crate) fn refuse(&self, refusal: RefusedCall) {
        self.refused.fetch_add(1, Ordering::Relaxed);
        if let Some(suppressed) = self.refusals.admit(&refusal) {
            self.record_refusal(refusal, suppressed);
        }
    }

    fn record_refusal(&self, RefusedCall { peer, address, action, cause }: RefusedCall, suppressed: u64) {
        self.audit.note(&self.actor(peer.as_ref(), address), Event::Refused { action, cause, suppressed });
    }

    pub(crate) fn answer<T>(
        &self,
        caller: &Caller,
        action: &'static str,
        answer: impl FnOnce(&Catalog, &Member) -> Result<T, BrokerError>,
    ) -> Result<T, BrokerError> {
        let (_, catalog) = self.vault.current()?;
        let outcome =
            catalog.admit(&caller.peer).map_err(BrokerError::denied).and_then(|it| answer(&catalog, &it));
        if let Err(
            BrokerError::Denied(cause)
            | BrokerError::Refused(Refusal { message: cause, .. })
            | BrokerError::NotRecorded(cause),
        ) = &outcome
        {
            if let Some(suppressed) = REFUSALS.admit() {
                tracing::warn!(peer = %caller.peer, ?cause, suppressed, "refused to let it {action}");
            }
            self.refuse(RefusedCall::of(caller, action, cause));
        }
        outcome
    }

    fn change(&self, caller: &Caller, changes: &[Change]) -> Result<(), BrokerError> {
        let (role, events) = (caller.peer.role(), changes.iter().cloned().map(Event::from).collect());
        self.update(
            Author { caller, events, urgency: urgency_of(role, changes), room: room_for(role, changes) },
            |old| {
                let (mut author, mut new) =
                    (old.admit(&caller.peer).map_err(BrokerError::denied)?, old.clone());
                if role == Role::Tenant && old.tenants.get(&author.name).is_some_and(|it| it.quota.is_some())
                {
                    let sizes = self.snapshot_sizes(old, |snapshot| author.deals_with(snapshot))?;
                    author.snapshot_bytes = sizes.iter().map(|size| size.bytes).fold(0, u64::saturating_add);
                }
                if changes.iter().any(Change::places_copies) {
                    author.room = self.room_on_disks(old)?;
                }
                changes.iter().try_for_each(|change| new.apply(&author, change))?;
                Ok((new != *old).then(|| {
                    new.count_change(old, now_micros());
                    new
                }))
            },
        )
    }

    /// Stores the catalog that `next` makes, if any. The records come first, so that no crash can leave a change without one.
    pub(crate) fn update(
        &self,
        Author { caller, mut events, urgency, room }: Author<'_>,
        next: impl Fn(&Catalog) -> Result<Option<Catalog>, BrokerError>,
    ) -> Result<(), BrokerError> {
        let _alone = self.changing.lock();
        let _claim = self.claim.is_none().then(|| self.store.claim_for_tool()).transpose()?;
        for attempt in 0..ATTEMPTS {
            let (stamp, old) = self.vault.current()?;
            // A change that is repeated may be one that could not be flushed, or whose keys could not be erased.
            let Some(new) = next(&old)? else { return Ok(self.vault.repair()?) };
            if attempt == 0 {
                self.audit.require(
                    &self.actor(Some(&caller.peer), caller.address),
                    std::mem::take(&mut events),
                    urgency,
                )?;
            }
            if self.vault.replace(stamp, new, room, urgency)? {
                return Ok(self.vault.erase_destroyed_keys()?);
            }
        }
        Err(BrokerError::Unreachable("other brokers keep changing the catalog".into()))
    }

    /// An admin may have any disk salvaged, and a server one of its own that nothing depends on.
    fn allow_salvage(&self, caller: &Caller, member: &Member, device: DeviceId) -> Result<(), BrokerError> {
        let author = Author { caller, events: Vec::new(), urgency: Urgency::Admin, room: MAX_CATALOG_LEN };
        self.update(author, |old| {
            if old.check_server(member, device).is_err() || !old.can_do_without(device) {
                member.require(&[Role::Admin]).and_then(|()| old.device(device))?;
            }
            let mut new = old.clone();
            new.drop_copies_on(device)?;
            if old.awaited().any(|awaited| awaited.id == device) {
                new.doubt_label();
            }
            Ok((new != *old).then(|| {
                new.count_merge(now_micros());
                new
            }))
        })?;
        let actor = self.actor(Some(&caller.peer), caller.address);
        Ok(self.audit.require(&actor, [Event::Salvaged { device }], Urgency::Admin)?)
    }

    pub(crate) fn sign(&self, catalog: &Catalog, key: PublicKey) -> Result<String, BrokerError> {
        let subject = catalog.subject(key)?;
        let until = time_now().map_err(Refusal::unavailable)? + self.certificate_lifetime();
        let certificate = catalog.authority.certify(&subject, until);
        certificate.map_err(|error| Refusal::failed(error.to_string()).into())
    }

    fn leases(&self, gateway: &Member) -> Result<&Mutex<SystemLeases>, BrokerError> {
        gateway.require(&[Role::Local])?;
        self.leases.as_ref().ok_or_else(|| BrokerError::Unreachable("it is not running".into()))
    }

    /// A machine that was reverted would give out the same counters again.
    fn restart_if_reverted(&self, leases: &Mutex<SystemLeases>) {
        let mut known = self.generation.lock();
        while std::mem::replace(&mut *known, VmGeneration::current()) != *known {
            std::thread::sleep(VmGeneration::RESEED_TIME);
            leases.lock().restart();
            tracing::warn!(
                "this virtual machine may have been reverted or cloned, so the broker has drawn new counters"
            );
        }
    }

    /// What keeps it from doing all of its work.
    pub(crate) fn own_problems(&self) -> Vec<String> {
        let leases = self.leases.as_ref().and_then(|leases| leases.lock().problem().map(String::from));
        let problems = [
            leases.map(|cause| format!("leases cannot be recorded, so writes will stop: {cause}")),
            (self.audit.waiting() > 0).then(|| "the audit trail cannot be written".into()),
            time_now().err(),
            self.vault.cached().is_suspended().then(|| SUSPENDED.into()),
        ];
        problems.into_iter().flatten().collect()
    }

    /// Tries again to write what the store has refused, so that a problem ends with its cause.
    pub(crate) fn catch_up(&self) {
        self.audit.catch_up();
        self.sent_views.drop_unused();
        self.leases.iter().for_each(|leases| leases.lock().catch_up());
    }

    pub(crate) fn receipts(&self) -> Result<BTreeSet<String>, StoreError> {
        self.store.receipts().map_err(|error| self.store.failed(error))
    }
}

impl BrokerBackend for Kbs {
    fn view(&self, caller: &Caller, volume: Option<&Name>) -> Result<View, BrokerError> {
        self.whole_view(caller, volume)
    }

    fn view_update(
        &self,
        caller: &Caller,
        known_revision: Option<u64>,
    ) -> Result<Option<ViewUpdate>, BrokerError> {
        self.update_view(caller, known_revision)
    }

    fn has_news(&self, caller: &Caller, known_revision: u64) -> Result<bool, BrokerError> {
        self.has_news_for(caller, known_revision)
    }

    fn changed(&self) -> Pin<Box<dyn Future<Output = ()> + Send>> {
        Box::pin(self.vault.changed())
    }

    fn apply(&self, caller: &Caller, changes: &[Change]) -> Result<(), BrokerError> {
        self.answer(caller, "change the catalog", |old, _| {
            self.change(caller, changes)?;
            for change in changes {
                if let Change::DeleteVolume { volume }
                | Change::FinishImport { replaces: Some(volume), .. }
                | Change::RollBack { replaces: volume, .. } = change
                    && [old, &*self.vault.cached()].map(|catalog| catalog.volumes.get(volume).is_some())
                        == [true, false]
                {
                    self.forget_findings(*volume);
                }
            }
            Ok(())
        })
    }

    fn certify(&self, caller: &Caller, key: PublicKey) -> Result<String, BrokerError> {
        self.answer(caller, "get a certificate", |catalog, member| {
            let subject = key.fingerprint();
            if subject != member.key() {
                member.require(&[Role::Admin, Role::Kbs])?;
            }
            self.sign(catalog, key).inspect(|_| self.note(caller, Event::Certified { subject }))
        })
    }

    fn unsaved_volumes(&self, caller: &Caller) -> Result<BTreeSet<VolumeId>, BrokerError> {
        self.answer(caller, "list volumes", |catalog, member| {
            let seen: BTreeSet<_> = catalog.view(member).volumes.iter().map(|volume| volume.id).collect();
            Ok(catalog
                .unsaved(&self.receipts()?)
                .map(|volume| volume.id)
                .filter(|id| seen.contains(id))
                .collect())
        })
    }

    fn volume_keys(&self, caller: &Caller, volume: VolumeId) -> Result<(KeyState, VolumeKeys), BrokerError> {
        self.answer(caller, "get volume keys", |catalog, member| {
            let keys = catalog.keys_for(member, volume).map_err(BrokerError::Refused);
            keys.inspect(|_| self.note(caller, Event::KeysReleased { volume }))
        })
    }

    fn anchor_secret(&self, caller: &Caller, device: DeviceId) -> Result<Key, BrokerError> {
        self.answer(caller, "get an anchor's secret", |catalog, member| {
            catalog.check_server(member, device)?;
            self.note(caller, Event::AnchorSecretReleased { device });
            Ok(catalog.anchor_secret(device))
        })
    }

    fn archive_keys(&self, caller: &Caller, archive: ArchiveId) -> Result<[Key; 2], BrokerError> {
        self.answer(caller, "get an archive's key", |catalog, member| {
            let keys = catalog.archive_keys(member, archive)?;
            self.note(caller, Event::ArchiveKeyReleased { archive });
            Ok(keys)
        })
    }

    fn lease(&self, caller: &Caller, domain: KeyDomain) -> Result<Lease, BrokerError> {
        self.answer(caller, "take leases", |catalog, member| {
            let leases = self.leases(member)?;
            catalog.check_key_domain(domain)?;
            self.restart_if_reverted(leases);
            let outcome = leases.lock().lease(member.key(), domain);
            match outcome {
                Ok(Lease { id, counters, .. }) => {
                    self.note(caller, Event::Leased { domain, lease: id, counters: counters.len() })
                }
                // A cluster that does not answer is not full, so writers should wait for it.
                Err(BrokerError::NotRecorded(cause)) if self.store.is_shared() => {
                    return Err(BrokerError::Unreachable(cause));
                }
                Err(ref error) => {
                    if let Some(suppressed) = FAILED_LEASES.admit() {
                        tracing::warn!(%domain, %error, suppressed, "gave no lease");
                    }
                }
            }
            outcome
        })
    }

    fn return_lease(&self, caller: &Caller, rest: Lease) -> Result<(), BrokerError> {
        self.answer(caller, "return leases", |_, member| {
            let event = Event::LeaseReturned { lease: rest.id, counters: rest.counters.len() };
            let was_open = self.leases(member)?.lock().give_back(member.key(), rest)?;
            if was_open {
                self.note(caller, event);
            }
            Ok(())
        })
    }

    fn witness(
        &self,
        caller: &Caller,
        device: DeviceId,
        occasion: Occasion,
        mark: AnchorMark,
    ) -> Result<Witnessed, BrokerError> {
        self.answer(caller, "show an anchor", |catalog, member| {
            if occasion == Occasion::Salvage {
                self.allow_salvage(caller, member, device)?;
            } else {
                catalog.check_server(member, device)?;
            }
            let mut known = Witnessed::default();
            let updated = self.store.update_record(Table::Witness, &device.to_string(), &mut |record| {
                known = witness::observe(witness::decode(record)?, occasion, mark);
                Ok(witness::encode(known))
            });
            updated.map_err(|error| {
                BrokerError::Unreachable(format!("cannot witness device {device}: {error}"))
            })?;
            if occasion != Occasion::Salvage && known.newest > mark {
                let cause = format!("device {device} has gone back from {} to {mark}", known.newest);
                self.refuse(RefusedCall::of(caller, "serve a disk", cause));
            }
            Ok(known)
        })
    }

    fn check_label(
        &self,
        caller: &Caller,
        device: DeviceId,
        label: &Label,
        held: &[VolumeId],
    ) -> Result<LabelCheck, BrokerError> {
        self.judge_label(caller, device, label, held)
    }

    fn knows_label(&self, caller: &Caller, device: DeviceId, head: &[u8]) -> Result<bool, BrokerError> {
        self.has_learnt_from(caller, device, head)
    }

    fn report_refusal(&self, caller: &Caller, mut cause: String) -> Result<(), BrokerError> {
        self.answer(caller, "report a refusal", |_, member| {
            member.require(&[Role::Local, Role::Remote])?;
            cause.truncate(cause.floor_char_boundary(MAX_REPORT_LEN));
            self.refuse(RefusedCall::of(caller, "serve a peer", cause));
            Ok(())
        })
    }

    fn audit(&self, caller: &Caller, cursor: &[u8]) -> Result<AuditPage, BrokerError> {
        self.answer(caller, "read the audit trail", |_, member| {
            member.require(&[Role::Admin, Role::Kbs])?;
            Ok(self.store.read_audit(cursor).map_err(|error| self.store.failed(error))?)
        })
    }

    fn has_tenant(&self, caller: &Caller, name: &Name) -> Result<bool, BrokerError> {
        self.answer(caller, "look for a tenant", |catalog, member| {
            member.require(&[Role::Local])?;
            Ok(catalog.tenants.get(name).is_some())
        })
    }

    fn heartbeat(&self, caller: &Caller, heartbeat: Heartbeat) -> Result<(), BrokerError> {
        self.answer(caller, "send a heartbeat", |_, member| self.note_heartbeat(member, heartbeat))
    }

    fn report_finding(
        &self,
        caller: &Caller,
        volume: VolumeId,
        finding: &Finding,
    ) -> Result<(), BrokerError> {
        self.answer(caller, "report on a volume's damage", |catalog, member| {
            self.note_finding(caller, (catalog, member), volume, finding)
        })
    }

    fn health(&self, caller: &Caller) -> Result<Health, BrokerError> {
        self.answer(caller, "ask for the deployment's health", |catalog, member| {
            self.health_for(catalog, member)
        })
    }

    fn note_refusal(&self, refusal: RefusedCall, suppressed: u64) {
        self.refused.fetch_add(suppressed + 1, Ordering::Relaxed);
        self.record_refusal(refusal, suppressed);
    }
}
