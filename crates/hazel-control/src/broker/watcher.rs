//! Keeps a service up to date with the broker: its view, whom it trusts, and its certificate.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use hazel_catalog::View;
use hazel_service::{Causes, OrLog};
use tokio::sync::{Mutex, watch};

use crate::{Broker, BrokerError, Fingerprint, HEARTBEAT_INTERVAL, Heartbeat, Identity};

const INTERVAL: Duration = Duration::from_secs(1);
/// A wrong clock keeps a certificate due, and each try leaves a record in the audit trail.
const LONGEST_RENEWAL_PAUSE: Duration = Duration::from_secs(600);
/// A burst of changes is fetched this often at most, since each fetch may cost a server a new label.
const BATCHING_TIME: Duration = Duration::from_millis(200);
const FIRST_INTERVAL: Duration = Duration::from_millis(200);

/// A service's copy of its view of the catalog, which it keeps up to date.
pub struct CatalogWatcher {
    broker: Broker,
    identity: Identity,
    key: Fingerprint,
    views: watch::Sender<Option<Arc<View>>>,
    questions: AtomicU64,
    /// The number and the outcome of the last question. It is held while the broker is asked, so that an older
    /// answer cannot overwrite a newer one.
    last: Mutex<(u64, Result<Arc<View>, BrokerError>)>,
    problem: parking_lot::Mutex<Option<BrokerError>>,
}

/// A subscription to a service's views.
pub struct Views(watch::Receiver<Option<Arc<View>>>);

impl Views {
    /// The newest one.
    pub fn current(&mut self) -> Option<Arc<View>> {
        self.0.borrow_and_update().clone()
    }

    /// Waits for one that is newer than the last that this subscription gave.
    pub async fn next(&mut self) {
        hazel_service::changed(&mut self.0).await;
    }

    /// Waits until the newest one meets a condition.
    pub async fn until(mut self, is_met: impl Fn(&View) -> bool) {
        while !self.current().is_some_and(|view| is_met(&view)) {
            self.next().await;
        }
    }
}

impl CatalogWatcher {
    /// One that has no view yet.
    pub fn new(broker: Broker, identity: Identity) -> Arc<Self> {
        let silence = BrokerError::Unreachable("it has not answered yet".into());
        Arc::new(Self {
            key: identity.public_key().fingerprint(),
            broker,
            identity,
            views: watch::Sender::default(),
            questions: 0.into(),
            problem: Some(silence.clone()).into(),
            last: Mutex::new((0, Err(silence))),
        })
    }

    /// For other calls.
    pub fn broker(&self) -> &Broker {
        &self.broker
    }

    /// Who the service is.
    pub fn identity(&self) -> &Identity {
        &self.identity
    }

    /// The name of its key.
    pub fn key(&self) -> Fingerprint {
        self.key
    }

    /// The last view. It stands while the broker is away, and is empty while the broker denies this service.
    pub fn view(&self) -> Option<Arc<View>> {
        self.views.borrow().clone()
    }

    /// Tells of each new one.
    pub fn subscribe(&self) -> Views {
        Views(self.views.subscribe())
    }

    /// Why the last question had no answer, if so.
    pub fn problem(&self) -> Option<BrokerError> {
        self.problem.lock().clone()
    }

    /// A view that the broker gave after this call began. Callers that wait together share one question.
    pub async fn refresh(&self) -> Result<Arc<View>, BrokerError> {
        let asked_before = self.questions.load(Ordering::SeqCst);
        let mut last = self.last.lock().await;
        if last.0 <= asked_before {
            let number = self.questions.fetch_add(1, Ordering::SeqCst) + 1;
            let outcome = self.ask(last.1.as_ref().ok().cloned()).await;
            *self.problem.lock() = outcome.as_ref().err().cloned();
            *last = (number, outcome);
        }
        last.1.clone()
    }

    async fn ask(&self, known: Option<Arc<View>>) -> Result<Arc<View>, BrokerError> {
        let answer = self.broker.view_update(known.as_ref().map(|view| view.revision)).await;
        if matches!(answer, Err(BrokerError::Denied(_)))
            && !matches!(self.problem(), Some(BrokerError::Denied(_)))
        {
            self.views.send_replace(Some(Arc::default()));
        }
        let unusable =
            || hazel_catalog::Refusal::failed("its answer does not fit the view that this service has");
        let Some(update) = answer? else { return Ok(known.ok_or_else(unusable)?) };
        let view = Arc::new(update.apply_to(known.as_deref()).ok_or_else(unusable)?);
        if let Err(error) = self.identity.set_trust(&view.trust) {
            tracing::warn!(cause = %Causes(&error), "the next start will judge the broker by an older policy");
        }
        self.views.send_replace(Some(view.clone()));
        Ok(view)
    }

    /// Asks until the broker answers. It needs a tokio runtime.
    pub async fn first_view(&self) -> Result<Arc<View>, BrokerError> {
        let mut last_cause = None;
        loop {
            match self.refresh().await {
                Err(BrokerError::Unreachable(cause)) => {
                    if last_cause.as_ref() != Some(&cause) {
                        tracing::info!(?cause, "waiting for the broker");
                    }
                    last_cause = Some(cause);
                    tokio::time::sleep(FIRST_INTERVAL).await;
                }
                answer => return answer,
            }
        }
    }

    /// Tells the broker how the service is, for ever, and sooner while that is likely to change. It needs a tokio runtime.
    pub async fn send_heartbeats<T>(&self, heartbeat: impl AsyncFn() -> Heartbeat) -> T {
        let mut views = self.subscribe();
        loop {
            views.current();
            let mut is_settled = false;
            if self.problem().is_none() {
                let heartbeat = heartbeat().await;
                let is_healthy = heartbeat.is_healthy();
                match self.broker.heartbeat(heartbeat).await {
                    Ok(()) => is_settled = is_healthy,
                    Err(error) => tracing::debug!(%error, "cannot send a heartbeat"),
                }
            }
            tokio::time::sleep(INTERVAL).await;
            if is_settled {
                futures_lite::future::or(views.next(), tokio::time::sleep(HEARTBEAT_INTERVAL - INTERVAL))
                    .await;
            }
        }
    }

    /// Fetches each change that concerns this service, and renews its certificate, for ever. It needs a tokio runtime.
    pub async fn follow<T>(&self) -> T {
        futures_lite::future::or(self.watch(), self.keep_certificate()).await
    }

    async fn watch<T>(&self) -> T {
        let (mut last_problem, mut last_peer, mut silence) = (None, None, None);
        loop {
            let is_retry_due = silence.is_some();
            let outcome = match silence.take() {
                Some(error) => Err(error),
                None => self.refresh().await,
            };
            let problem = outcome.as_ref().err().map(std::mem::discriminant);
            match &outcome {
                _ if problem == last_problem => {}
                Err(error @ BrokerError::Denied(_)) => {
                    tracing::error!(%error, "no volume is served any more")
                }
                Err(error) => tracing::warn!(%error, "changes of hosts, volumes and policy cannot take hold"),
                Ok(_) => tracing::info!("up to date with the broker again"),
            }
            if let Some(peer) =
                self.broker.peer().filter(|peer| problem.is_none() && last_peer.as_ref() != Some(peer))
            {
                tracing::debug!(%peer, attestation = %peer.attestation(), "connected to the broker");
                last_peer = Some(peer);
            }
            last_problem = problem;
            match outcome {
                Ok(_) => silence = self.await_change().await.err(),
                Err(_) if is_retry_due => {}
                Err(_) => tokio::time::sleep(INTERVAL).await,
            }
        }
    }

    /// Fails if the broker goes away. It also returns if another call finds that it has, or fetches a view: the broker
    /// would not tell of a change that leads back to the one that it was asked about.
    async fn await_change(&self) -> Result<(), BrokerError> {
        tokio::time::sleep(BATCHING_TIME).await;
        let mut views = self.subscribe();
        let known_revision = views.current().unwrap_or_default().revision;
        let overtaken = async {
            views.next().await;
            Ok(())
        };
        let changed = async {
            match self.broker.await_change(known_revision).await {
                Err(error @ BrokerError::Unreachable(_)) => {
                    *self.problem.lock() = Some(error.clone());
                    Err(error)
                }
                // The next question meets the same refusal, and acts on it.
                outcome => {
                    outcome.or_log("wait for a change of the catalog");
                    Ok(())
                }
            }
        };
        let failed = async {
            while self.problem().is_none() {
                tokio::time::sleep(INTERVAL).await;
            }
            Ok(())
        };
        futures_lite::future::or(changed, futures_lite::future::or(overtaken, failed)).await
    }

    async fn keep_certificate<T>(&self) -> T {
        let mut next_renewal = Instant::now();
        loop {
            if let Some(lifetime) = self.view().map(|view| Duration::from_secs(view.certificate_seconds))
                && self.problem().is_none()
                && self.identity.is_due(lifetime)
                && Instant::now() >= next_renewal
            {
                match self.broker.renew(&self.identity, lifetime).await {
                    Ok(()) => tracing::info!("renewed this machine's certificate"),
                    Err(cause) => tracing::warn!(%cause, "cannot renew this machine's certificate"),
                }
                next_renewal = Instant::now() + LONGEST_RENEWAL_PAUSE.min(self.identity.time_left() / 16);
            }
            tokio::time::sleep(if self.view().is_some() { INTERVAL } else { FIRST_INTERVAL }).await;
        }
    }
}
