//! Gives a gateway a volume only while the broker says that it is attached there.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Weak};
use std::time::Duration;

use futures_lite::future::or;
use hazel_catalog::{View, Volume};
use hazel_control::{BrokerError, CatalogWatcher, Peer};
use hazel_core::{Key, VolumeId};
use hazel_link::{Hello, Server, SessionRefusal, Welcome};
use hazel_nvmf::target::ControllerHandle;
use hazel_service::{Causes, RateLimit, Shutdown, WorkerCount};
use parking_lot::Mutex;

use crate::anchor_file::AnchorFile;
use crate::device::Device;
use crate::disk_file::DiskFile;
use crate::permits::Permits;
use crate::witness::WitnessWait;
use crate::{Arrival, Session, Sessions};

/// Less than a gateway waits for its answer.
const BROKER_TIME: Duration = Duration::from_secs(3);

static REFUSALS: RateLimit = RateLimit::new();

/// A session, with what is known of its gateway.
pub(crate) struct GatewaySession {
    pub(crate) session: Session<DiskFile, AnchorFile>,
    pub(crate) secret: Key,
    pub(crate) peer: Peer,
    pub(crate) hello: Hello,
    pub(crate) arrival: Arrival,
    pub(crate) controller: ControllerHandle,
    pub(crate) witness: Option<WitnessWait>,
    /// Has all who hold it let go. Only `session` itself keeps its commands from running.
    pub(crate) ended: Shutdown,
    pub(crate) opened_queues: Mutex<BTreeSet<u16>>,
}

impl GatewaySession {
    /// Each queue opens only once, so no replay window ever starts afresh under the same key.
    pub(crate) fn open_queue(&self, number: u16) -> Option<Server> {
        let is_new = number <= WorkerCount::link_threads() && self.opened_queues.lock().insert(number);
        is_new.then(|| Server::new(&self.secret, number))
    }

    /// Holds back the answer to a flush until the broker has seen it, where that is needed. Returns `false` if the session
    /// ends first.
    pub(crate) async fn await_witness(&self) -> bool {
        let Some(witness) = &self.witness else { return true };
        let witnessed = async {
            witness.after_flush().await;
            true
        };
        let ended = async {
            self.ended.requested().await;
            false
        };
        Box::pin(or(witnessed, ended)).await
    }
}

pub(crate) struct Authorizer {
    pub(crate) watcher: Arc<CatalogWatcher>,
    pub(crate) sessions: Arc<Sessions<DiskFile, AnchorFile>>,
    permits: Permits,
    device: Arc<Device>,
    live: Mutex<BTreeMap<VolumeId, Vec<Weak<GatewaySession>>>>,
}

impl Authorizer {
    pub(crate) fn new(device: Arc<Device>, watcher: Arc<CatalogWatcher>, permits: Permits) -> Self {
        Self { sessions: device.sessions.clone(), permits, watcher, device, live: Mutex::default() }
    }

    pub(crate) fn log_refusal(&self, cause: impl std::fmt::Display) {
        if let Some(suppressed) = REFUSALS.admit() {
            tracing::warn!(suppressed, "refusing a peer: {cause}");
        }
        self.watcher.broker().report_refusal(cause);
    }

    fn check<'a>(&self, view: &'a View, peer: &Peer, hello: Hello) -> Result<&'a Volume, String> {
        let volume = view.volume(hello.volume).filter(|volume| {
            volume.placement.uses(self.device.id)
                && volume
                    .attachment_to(peer.key())
                    .is_some_and(|it| it.shared == hello.shared && (!it.standby || hello.is_probe))
        });
        let (volume, tenant) =
            volume.and_then(|it| Some((it, view.tenant_of(it)?))).ok_or("that is not attached to it")?;
        view.admit_for(tenant, peer).map_err(|cause| Causes(&cause).to_string())?;
        Ok(volume)
    }

    /// A sole writer that comes back needs no broker: the anchor knows it, and it knows how far the volume had come.
    async fn permit(&self, peer: &Peer, hello: Hello) -> Result<Volume, SessionRefusal> {
        let not_allowed = |cause: String| {
            self.log_refusal(format_args!("{peer} asked for volume {}, but {cause}", hello.volume));
            SessionRefusal::NotAllowed
        };
        // One of several writers cannot tell that what the others wrote is gone, and an anchor that was rolled back
        // brings old permits with it.
        if (hello.shared || self.device.waits_for_witness) && !self.device.is_witnessed() {
            return Err(SessionRefusal::Unconfirmed);
        }
        let known = self.watcher.view();
        if hello.resume.is_some()
            && let Some(Ok(volume)) = known.as_ref().map(|view| self.check(view, peer, hello))
        {
            return Ok(volume.clone());
        }
        let view = match hazel_rt::timeout(BROKER_TIME, self.watcher.refresh()).await {
            Ok(Ok(view)) => view,
            Ok(Err(BrokerError::Unreachable(_))) | Err(_)
                if known.is_none() && hello.resume.is_some() && !hello.shared =>
            {
                // Whoever the permits lack may have been let in since they were saved.
                let saved = self.permits.at_start.as_ref().ok_or(SessionRefusal::Unconfirmed)?;
                return self.check(saved, peer, hello).cloned().map_err(|cause| {
                    not_allowed(format!("when the broker was last heard, {cause}"));
                    SessionRefusal::Unconfirmed
                });
            }
            _ => return Err(SessionRefusal::Unconfirmed),
        };
        let volume = self.check(&view, peer, hello).map_err(not_allowed)?;
        if hello.resume.is_some() {
            return Ok(volume.clone());
        }
        if !self.device.is_witnessed() {
            return Err(SessionRefusal::Unconfirmed);
        }
        self.enforce(Some(hello.volume)).await;
        self.device.prepare(volume).await.map(|()| volume.clone())
    }

    pub(crate) async fn admit(
        &self,
        arrival: Arrival,
        peer: &Peer,
        hello: Hello,
    ) -> Result<(Session<DiskFile, AnchorFile>, Welcome, Option<WitnessWait>), SessionRefusal> {
        let volume = self.permit(peer, hello).await?;
        let witness = self.device.witness_wait(&volume);
        let hosts = hello.hosts.checked_against(volume.placement.is_behind_on(self.device.id));
        let admitted = match self.device.anchor.condition().went_back {
            true => Err(SessionRefusal::WentBack),
            false => self.sessions.admit(arrival, peer.key(), Hello { hosts, ..hello }).await,
        };
        if matches!(admitted, Err(SessionRefusal::WentBack)) {
            self.note_rollback().await;
        }
        admitted.map(|(session, welcome)| (session, welcome, witness)).inspect_err(|refusal| {
            if !hello.is_probe {
                self.log_refusal(format_args!("it asked this server for a session, but {refusal}"));
            }
        })
    }

    /// Has the disk refused until it is salvaged. Its other volumes are as old, and their gateways may not know.
    async fn note_rollback(&self) {
        if let Err(error) = self.device.anchor.note(|condition| condition.went_back = true).await {
            tracing::error!(%error, "cannot record in the anchor that the disk was rolled back");
        }
        self.device.went_back.request();
    }

    /// Takes note of a new session. It replaces its gateway's last one, and the view may have changed since it was admitted.
    pub(crate) async fn watch(&self, new: &Arc<GatewaySession>) {
        let volume = new.hello.volume;
        self.live.lock().entry(volume).or_default().push(Arc::downgrade(new));
        for other in self
            .live_sessions(Some(volume))
            .iter()
            .filter(|it| it.peer.key() == new.peer.key() && it.arrival != new.arrival)
        {
            std::cmp::min_by_key(other, new, |session| session.arrival).ended.request();
        }
        self.enforce(Some(volume)).await;
    }

    /// Those of one volume, or of all.
    fn live_sessions(&self, volume: Option<VolumeId>) -> Vec<Arc<GatewaySession>> {
        let (mut live, mut found) = (self.live.lock(), Vec::new());
        let mut collect = |sessions: &mut Vec<Weak<_>>| {
            sessions.retain(|session| session.upgrade().map(|session| found.push(session)).is_some());
            !sessions.is_empty()
        };
        match volume {
            Some(volume) => _ = live.get_mut(&volume).map(collect),
            None => live.retain(|_, sessions| collect(sessions)),
        }
        found
    }

    /// Ends each session, of one volume or of all, that the newest view does not allow.
    async fn enforce(&self, volume: Option<VolumeId>) {
        let (sessions, Some(view)) = (self.live_sessions(volume), self.watcher.view()) else { return };
        for gateway in sessions {
            if let Err(cause) = self.check(&view, &gateway.peer, gateway.hello) {
                tracing::info!(gateway = %gateway.peer, volume = %gateway.hello.volume, ?cause, "ending a session");
                if view.trust.admit(&gateway.peer).is_err() {
                    gateway.controller.end();
                }
                gateway.session.revoke().await;
                gateway.ended.request();
            }
        }
    }

    /// Ends sessions as the broker takes them back, and saves who may have one, for ever.
    pub(crate) async fn follow_catalog<T>(&self) -> T {
        let enforcing = async {
            let mut views = self.watcher.subscribe();
            loop {
                views.next().await;
                self.enforce(None).await;
            }
        };
        // Neither waits for the other, since a session's last command and the anchor can both be slow.
        let saving = async {
            let mut views = self.watcher.subscribe();
            loop {
                if let Some(view) = views.current() {
                    self.permits.save(&view).await;
                }
                views.next().await;
            }
        };
        or(enforcing, saving).await
    }
}
