//! Gives a gateway a volume only while the broker says that it is attached there.

use std::sync::{Arc, Weak};
use std::time::Duration;

use hazel_catalog::{View, Volume};
use hazel_control::{BrokerError, CatalogWatcher, Peer};
use hazel_core::{Key, VolumeId};
use hazel_link::{Hello, SessionRefusal, Welcome};
use hazel_nvmf::target::ControllerHandle;
use hazel_service::{Causes, RateLimit};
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

/// A gateway with a session.
pub(crate) struct Requester {
    pub(crate) session: Session<DiskFile, AnchorFile>,
    pub(crate) secret: Key,
    pub(crate) peer: Peer,
    pub(crate) hello: Hello,
    pub(crate) controller: ControllerHandle,
    pub(crate) witness: Option<WitnessWait>,
}

pub(crate) struct Authorizer {
    pub(crate) watcher: Arc<CatalogWatcher>,
    pub(crate) sessions: Arc<Sessions<DiskFile, AnchorFile>>,
    pub(crate) permits: Permits,
    device: Arc<Device>,
    guests: Mutex<Vec<Weak<Requester>>>,
}

impl Authorizer {
    pub(crate) fn new(device: Arc<Device>, watcher: Arc<CatalogWatcher>, permits: Permits) -> Self {
        Self { sessions: device.sessions.clone(), permits, watcher, device, guests: Mutex::default() }
    }

    pub(crate) fn log_refusal(&self, cause: impl std::fmt::Display) {
        if let Some(suppressed) = REFUSALS.admit() {
            tracing::warn!(suppressed, "refusing a peer: {cause}");
        }
        self.watcher.broker().report_refusal(cause);
    }

    fn check<'a>(&self, view: &'a View, peer: &Peer, hello: Hello) -> Result<&'a Volume, String> {
        view.trust.admit(peer).map_err(|cause| Causes(&cause).to_string())?;
        let volume = view.volume(hello.volume).filter(|volume| {
            volume.placement.uses(self.device.id)
                && volume.attachment_to(peer.key()).is_some_and(|it| it.shared == hello.shared)
        });
        let (volume, tenant) =
            volume.and_then(|it| Some((it, view.tenant_of(it)?))).ok_or("that is not attached to it")?;
        tenant.policy.admit(peer).map_err(|cause| format!("by the tenant's wish, {}", Causes(&cause)))?;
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
                    not_allowed(format!("when hazel-kbs was last heard, {cause}"));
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
        let witness = self.device.witness_wait(&self.permit(peer, hello).await?);
        let admitted = match self.device.anchor.condition().went_back {
            true => Err(SessionRefusal::WentBack),
            false => self.sessions.admit(arrival, peer.key(), hello).await,
        };
        if matches!(admitted, Err(SessionRefusal::WentBack)) {
            self.note_rollback().await;
        }
        admitted.map(|(session, welcome)| (session, welcome, witness)).inspect_err(|refusal| {
            self.log_refusal(format_args!("it asked this server for a session, but {refusal}"))
        })
    }

    /// Has the disk refused until it is salvaged. Its other volumes are as old, and their gateways may not know.
    async fn note_rollback(&self) {
        if let Err(error) = self.device.anchor.note(|condition| condition.went_back = true).await {
            tracing::error!(%error, "cannot record in the anchor that the disk was rolled back");
        }
        self.device.went_back.request();
    }

    /// The view may have changed while it was being admitted.
    pub(crate) async fn watch(&self, requester: &Arc<Requester>) {
        self.guests.lock().push(Arc::downgrade(requester));
        self.enforce(Some(requester.hello.volume)).await;
    }

    /// Ends each session, of one volume or of all, that the newest view does not allow.
    pub(crate) async fn enforce(&self, volume: Option<VolumeId>) {
        self.guests.lock().retain(|requester| requester.strong_count() > 0);
        let guests: Vec<_> = self.guests.lock().iter().filter_map(Weak::upgrade).collect();
        let Some(view) = self.watcher.view() else { return };
        for requester in
            guests.iter().filter(|requester| volume.is_none_or(|volume| requester.hello.volume == volume))
        {
            if let Err(cause) = self.check(&view, &requester.peer, requester.hello) {
                tracing::info!(gateway = %requester.peer, volume = %requester.hello.volume, ?cause, "ending a session");
                requester.controller.end();
                requester.session.revoke().await;
            }
        }
    }
}
