//! A broker that serves: on its own, or beside the other services.

use std::net::TcpListener;
use std::sync::Arc;
use std::time::Duration;

use futures_lite::future::or;
use hazel_control::admin::ApiListener;
use hazel_control::{BrokerError, Identity, Role, monitor};
use hazel_service::{Failure, Shutdown};

use crate::audit::Actor;
use crate::event::Event;
use crate::{Config, Kbs, StoreError};

const UPKEEP_INTERVAL: Duration = Duration::from_secs(1);
/// How soon a broker's own services hear of a change that another broker has made.
const POLL_INTERVAL: Duration = Duration::from_millis(500);
const RETRY: Duration = Duration::from_millis(500);

/// Opens the port and the store, prints `ready`, and serves on the current tokio runtime until `shutdown`.
pub async fn run(config: &Config, shutdown: &Shutdown) -> Result<(), Failure> {
    config.listen.check_tcp().map_err(Failure::usage)?;
    let identity = Identity::load(&config.identity, Role::Kbs)?;
    // Opening the store retires its leases, so it comes last: a start that fails changes nothing.
    let listener = hazel_service::bind(&config.listen)?;
    let address = listener.local_addr()?;
    let Some(running) = Running::start(config, identity, shutdown).await? else { return Ok(()) };
    let services = async {
        let attestation =
            running.identity.hardware_evidence().map(|kind| format!(", {kind}")).unwrap_or_default();
        hazel_service::announce(format_args!("ready: the broker listens on {address}{attestation}"));
        ApiListener::Port(listener).serve_broker(&running.identity, running.kbs(), shutdown).await
    };
    Ok(or(running.attend(shutdown), services).await?)
}

/// A broker with its store open.
pub struct Running {
    kbs: Arc<Kbs>,
    identity: Identity,
    config: Config,
    metrics: Option<TcpListener>,
}

impl Running {
    /// Opens the store. It waits for a tool that has it and for a cluster that does not answer, and returns `None` if
    /// `shutdown` comes first.
    pub async fn start(
        config: &Config,
        identity: Identity,
        shutdown: &Shutdown,
    ) -> Result<Option<Self>, Failure> {
        let (metrics, mut has_waited) = (hazel_service::bind_optional(config.metrics.as_ref())?, false);
        // Hardware that gives no evidence should stop the start, and not each connection.
        let key = identity.as_peer()?.key();
        let kbs = loop {
            match Kbs::open(config, key) {
                Err(error @ StoreError::Busy(_)) => tracing::warn!("waiting: {error}"),
                Err(StoreError::Io(_, error))
                    if config.is_shared() && error.kind() == std::io::ErrorKind::NotConnected =>
                {
                    if !std::mem::replace(&mut has_waited, true) {
                        tracing::warn!(%error, "waiting for etcd");
                    }
                }
                outcome => break Arc::new(outcome?),
            }
            if tokio::time::timeout(RETRY, shutdown.requested()).await.is_ok() {
                return Ok(None);
            }
        };
        let catalog = kbs.vault.cached();
        let unsaved: Vec<_> = catalog.unsaved(&kbs.receipts()?).collect();
        if let [first, others @ ..] = &unsaved[..] {
            let (volume, others) = (&first.name, others.len());
            tracing::warn!(?volume, others, "its key is in no backup; make one with `hazelctl backup`");
        }
        if let Some(disk) = catalog.awaited().next().map(|disk| &disk.name) {
            tracing::warn!(
                ?disk,
                "the catalog may be old until each disk has shown its label; start that one's server, or remove the disk"
            );
        }
        renew_if_due(&kbs, &identity)
            .map_err(|error| error.context("cannot renew the broker's certificate"))
            .or_else(|failure| identity.check_usable().map_err(|_| failure))?;
        Ok(Some(Self { kbs, identity, config: config.clone(), metrics }))
    }

    /// For services in this process.
    pub fn kbs(&self) -> Arc<Kbs> {
        self.kbs.clone()
    }

    /// Answers this machine's tools and its monitor, renews its certificate and trims its trail. It needs a tokio
    /// runtime, and never returns, so that it can run beside a service without ending it.
    pub async fn attend<T>(&self, shutdown: &Shutdown) -> T {
        let tools = async {
            // Whoever took the socket's name must not be able to keep the volumes down.
            if let Some(socket) = self.config.admin_socket()
                && let Err(error) =
                    ApiListener::Socket(socket).serve_broker(&self.identity, self.kbs(), shutdown).await
            {
                tracing::warn!(%error, "cannot open the broker's admin socket, so hazelctl cannot reach it there");
            }
            std::future::pending().await
        };
        let renewals = async {
            let mut has_warned = false;
            loop {
                tokio::time::sleep(UPKEEP_INTERVAL).await;
                self.off_thread(|kbs, _| kbs.catch_up()).await;
                let renewed = self.off_thread(renew_if_due).await;
                if let (Err(failure), false) = (&renewed, has_warned) {
                    tracing::warn!(%failure, "cannot renew the broker's certificate");
                }
                has_warned = renewed.is_err();
            }
        };
        let trimming = async {
            loop {
                self.off_thread(|kbs, _| kbs.audit.trim()).await;
                tokio::time::sleep(UPKEEP_INTERVAL).await;
            }
        };
        let polling = async {
            while self.kbs.store.is_shared() {
                tokio::time::sleep(POLL_INTERVAL).await;
                self.off_thread(|kbs, _| kbs.vault.poll()).await;
            }
            std::future::pending().await
        };
        let apply = async |wanted: &Config| {
            self.kbs.set_certificate_lifetime(wanted.certificate_lifetime());
            let mut config = self.config.clone();
            config.certificate_seconds = wanted.certificate_seconds;
            Ok(config)
        };
        let reloading = hazel_service::reload_on_hangup("broker", || Ok(self.config.reloaded()?), apply);
        or(
            or(or(tools, or(polling, reloading)), or(renewals, trimming)),
            monitor::serve(self.metrics.as_ref(), async || self.off_thread(crate::metrics::report).await),
        )
        .await
    }

    async fn off_thread<T: Send + 'static>(&self, work: fn(&Kbs, &Identity) -> T) -> T {
        let (kbs, identity) = (self.kbs(), self.identity.clone());
        match tokio::task::spawn_blocking(move || work(&kbs, &identity)).await {
            Ok(outcome) => outcome,
            Err(_) => std::future::pending().await,
        }
    }
}

fn renew_if_due(kbs: &Kbs, identity: &Identity) -> Result<(), Failure> {
    if identity.is_due(kbs.certificate_lifetime()) {
        let (catalog, key) = (kbs.vault.current().map_err(BrokerError::from)?.1, identity.public_key());
        let certificate = kbs.sign(&catalog, key.clone())?;
        kbs.audit.note(&Actor::owner(), Event::Certified { subject: key.fingerprint() });
        identity.renew(&certificate)?;
    }
    Ok(())
}
