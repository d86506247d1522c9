//! Serves whatever is attached to this gateway, from its start to its stop.

use std::sync::Arc;
use std::time::Duration;

use futures_lite::future::{or, zip};
use futures_util::StreamExt;
use futures_util::future::join_all;
use hazel_control::admin::ApiListener;
use hazel_control::{CatalogWatcher, monitor};
use hazel_nvmf::Endpoint;
use hazel_nvmf::target::{Limits, Target};
use hazel_service::{Failure, OrLog, Shutdown, VmGeneration, announce};
use tokio::time::timeout;

use crate::attachment::{AttachmentRunner, DRAIN_TIME, FLUSH_TIME, SAVE_TIME};
use crate::cipher::Ciphers;
use crate::nbd::NbdFrontEnd;
use crate::ports::transport_of;
use crate::stack::Part;
use crate::volumes::Volumes;
use crate::{Config, Connector, Ports};

/// Once some volumes are served, `ready` waits this long for each next one.
const STRAGGLER_TIME: Duration = Duration::from_secs(3);
/// Linux opens one for each of its processors, and one more, to each volume.
const MAX_CONNECTIONS: usize = 1 << 15;

/// Waits for the other services, prints `ready`, and serves until `shutdown`. On SIGHUP, it has `load_config` read its
/// settings again. It needs a tokio runtime.
pub async fn serve<C: Connector>(
    config: &Config,
    load_config: impl Fn() -> Result<Config, Failure>,
    watcher: Arc<CatalogWatcher>,
    Ports { listeners, nbd, control, metrics, workers }: Ports,
    connector: &C,
    shutdown: &Shutdown,
) -> Result<(), Failure> {
    let (arrivals, mut arrived) = tokio::sync::mpsc::unbounded_channel();
    let users = crate::users::check(config)?;
    let volumes = Arc::new(Volumes {
        config: Arc::new(config.clone()).into(),
        watcher: watcher.clone(),
        target: Target::new(
            Limits {
                connections: MAX_CONNECTIONS,
                buffered_bytes: hazel_service::plaintext_budget(Limits::default().buffered_bytes),
                ..Limits::default()
            },
            workers.handles(),
        )?
        .check_users(users.clone()),
        nbd: NbdFrontEnd::new(nbd, config, users, workers.handles())?,
        workers: workers.handles().into(),
        endpoints: Default::default(),
        entries: Default::default(),
        custody: Default::default(),
        in_force: Default::default(),
        arrivals,
    });
    let broker = watcher.broker().clone();
    volumes.target.observe_refused_hosts(move |cause| broker.report_refusal(cause));
    let runner =
        AttachmentRunner::new(&volumes, connector, Ciphers::start(config.cipher, workers.handles()).await?);
    hazel_service::lock_buffers();
    hazel_service::prepare_for_write_back();
    let mut generation = VmGeneration::current();
    let watching = async {
        loop {
            generation = generation.changed().await;
            // The machine that this was copied from may have used the same counters, and TLS's too.
            runner.discard_leases();
            volumes.target.end_tls_controllers();
            tracing::warn!(
                "this virtual machine may have been reverted or cloned, so it has dropped its leases"
            );
        }
    };

    let serving = async {
        let mut views = watcher.subscribe();
        watcher.first_view().await?;
        config.check_tenant(watcher.broker()).await?;
        volumes.conform();
        let listen = |(listener, address)| {
            Ok(Endpoint { transport: transport_of(address), address: volumes.target.listen(listener)? })
        };
        let endpoints =
            listeners.into_iter().zip(&config.listen).map(listen).collect::<std::io::Result<_>>()?;
        volumes.endpoints.get_or_init(|| endpoints);
        let conforming = async {
            let mut withheld = Vec::new();
            loop {
                let view = views.current().unwrap_or_default();
                volumes.conform();
                view.withheld
                    .iter()
                    .filter(|cause| !withheld.contains(*cause))
                    .for_each(|cause| tracing::error!(?cause, "a volume is not served"));
                withheld.clone_from(&view.withheld);
                views.next().await;
            }
        };
        let living = async {
            let entries = futures_util::stream::poll_fn(|context| arrived.poll_recv(context));
            entries.for_each_concurrent(None, |entry| runner.run(entry)).await;
            Ok(())
        };
        let announcing = async {
            announce_ready(&volumes).await?;
            runner.has_announced.set(true);
            std::future::pending().await
        };
        let heartbeats = watcher.send_heartbeats(async || volumes.heartbeat());
        or(or(conforming, or(watcher.follow(), heartbeats)), or(living, announcing)).await
    };
    let answer = async |listener: Option<ApiListener<'_>>| {
        // Whoever took the socket's name must not be able to keep the volumes down.
        if let Some(listener) = listener
            && let Err(error) = listener.serve_gateway(&watcher, volumes.clone(), shutdown).await
        {
            tracing::warn!(%error, "cannot open the admin socket, so hazelctl cannot reach this gateway");
        }
        shutdown.requested().await;
        Ok(())
    };
    let answering =
        or(answer(config.admin_socket().map(ApiListener::Socket)), answer(control.map(ApiListener::Port)));
    let reporting = monitor::serve(metrics.as_ref(), async || volumes.report().await);
    let reloading =
        hazel_service::reload_on_hangup("gateway", load_config, async |wanted| volumes.reload(wanted));
    let outcome = or(or(watching, reloading), or(or(answering, reporting), serving)).await;

    timeout(DRAIN_TIME, zip(volumes.target.shutdown(), volumes.nbd.shutdown()))
        .await
        .or_log("finish the commands in flight");
    let (entries, served): (Vec<_>, Vec<_>) =
        volumes.all().into_iter().filter_map(|entry| Some((entry.clone(), entry.served().ok()?))).unzip();
    let flushed = timeout(FLUSH_TIME, join_all(served.iter().map(|served| volumes.flush(served)))).await;
    if flushed.is_ok_and(|outcomes| outcomes.into_iter().all(|flushed| flushed)) {
        join_all(entries.iter().zip(&served).map(|(entry, served)| runner.close_copies(entry, served))).await;
    } else {
        tracing::warn!(
            "stopping without a last flush: start this gateway again before any other gets its volumes"
        );
        if timeout(SAVE_TIME, join_all(served.iter().map(|served| served.disconnect()))).await.is_err() {
            tracing::error!("stopping before all unflushed writes are saved");
        }
    }
    runner.return_leases(|_| true).await;
    outcome
}

/// A disk that is down holds up the start only if no volume can do without it.
async fn announce_ready<D: Part>(volumes: &Volumes<D>) -> Result<(), Failure> {
    let mut entries = volumes.all();
    while !entries.is_empty() && entries.iter().all(|entry| entry.is_waiting()) {
        let settled = futures_util::future::select_all(
            entries.iter().map(|it| Box::pin(it.until(|it| !it.is_waiting()))),
        );
        // A volume that is made meanwhile counts too.
        timeout(STRAGGLER_TIME, settled).await.or_log("serve any volume yet");
        entries = volumes.all();
    }
    let mut settling: futures_util::stream::FuturesUnordered<_> =
        entries.iter().map(|it| it.until(|it| !it.is_waiting())).collect();
    while let Ok(Some(())) = timeout(STRAGGLER_TIME, settling.next()).await {}
    volumes.nbd.open()?;
    let online = volumes.all().into_iter().filter(|entry| {
        (entry.served().is_ok() || entry.is_standby()) && !entry.volume.borrow().is_private()
    });
    let mut lines: Vec<_> = online.map(|entry| volumes.ready_message(&entry)).collect();
    if lines.is_empty() {
        lines.push("ready: no volume is served yet; see `hazelctl status` and `hazelctl attach`".into());
    }
    for entry in entries.iter().filter(|entry| !entry.is_standby()) {
        lines.extend(
            entry
                .served()
                .err()
                .map(|cause| format!("warning: volume {:?} is not served: {cause}", entry.volume().name)),
        );
    }
    lines.extend(volumes.config().plaintext_problem().map(|problem| format!("warning: {problem}")));
    lines.extend(
        volumes
            .watcher
            .identity()
            .hardware_evidence()
            .map(|kind| format!("note: this gateway's attestation: {kind}")),
    );
    announce(lines.join("\n"));
    Ok(())
}
