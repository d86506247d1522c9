//! Answers tenants and operators.

use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use futures_lite::future::or;
use futures_util::future::join_all;
use futures_util::stream::{self, BoxStream};
use hazel_catalog::{Change, Refusal};
use hazel_control::admin::{
    self, DetachRequest, DetachResponse, ExportMessage, ExportRequest, Gateway, GatewayStatus,
    GetStatusRequest, ImportRequest, ImportResponse, KeepImportRequest, KeepImportResponse, OpenRequest,
    OpenResponse, RefreshRequest, RefreshResponse, ResealRequest, ResealResponse, ScrubRequest,
    ScrubResponse, TakeSnapshotsRequest, TakeSnapshotsResponse,
};
use hazel_control::{Caller, Role, refuse};
use hazel_core::{IoError, Relative, VolumeId};
use hazel_service::{Code, OrLog, WorkerClock, unix_time};
use tokio::time::{Instant, sleep, timeout};
use tonic::{Request, Response, Status, Streaming};

use crate::attachment::FLUSH_TIME;
use crate::copy::{self, Undisturbed};
use crate::handle::VolumeHandle;
use crate::scrub::Scope;
use crate::stack::{Part, Plain, Stack};
use crate::volumes::{Entry, Phase, Volumes};
use crate::{Problem, SnapshotError, take_snapshots};

const OPEN_TIME: Duration = Duration::from_secs(10);
/// How long a detach waits for the connections of a host that has just closed them to end here too.
const CLOSING_TIME: Duration = Duration::from_secs(1);
/// Longer than a link takes to dial again, and so to learn that its disk was salvaged.
const REDIAL_TIME: Duration = Duration::from_secs(2);
const REPORT_TIME: Duration = Duration::from_secs(3);
const POLL_INTERVAL: Duration = Duration::from_millis(20);

type Reply<T> = Result<Response<T>, Status>;

impl<D: Part> Volumes<D> {
    fn owns(&self, Caller { peer, .. }: &Caller, entry: &Entry<D>) -> bool {
        let view = self.watcher.view().unwrap_or_default();
        let tenant = view.tenant_of(&entry.volume.borrow());
        peer.role() == Role::Tenant
            && tenant.is_some_and(|tenant| tenant.key == peer.key() && !tenant.revoked)
    }

    fn listed_as(&self, id: &str) -> Option<Arc<Entry<D>>> {
        self.entries.lock().get(&id.parse().ok()?).cloned()
    }

    /// Another tenant's volume looks like one that is not there.
    fn entry(&self, caller: &Caller, id: &str, operators_too: bool) -> Result<Arc<Entry<D>>, Status> {
        let entry = self.listed_as(id);
        let is_allowed = |entry: &Entry<D>| {
            self.owns(caller, entry) || operators_too && admin::is_operator(&self.watcher, caller)
        };
        if entry.as_ref().is_some_and(|entry| !is_allowed(entry)) {
            self.watcher
                .broker()
                .report_refusal(format_args!("{} asked for volume {id}, which is not its own", caller.peer));
        }
        entry.filter(|entry| is_allowed(entry)).ok_or_else(|| {
            refuse(Refusal::not_found("this gateway serves no such volume to this credential"))
        })
    }

    /// The same for a call that an operator may make on a snapshot, in order to scrub it.
    fn entry_to_open(&self, caller: &Caller, id: &str) -> Result<Arc<Entry<D>>, Status> {
        self.entry(caller, id, self.listed_as(id).is_some_and(|entry| entry.volume().snapshot.is_some()))
    }

    /// The layers of each unfinished snapshot's volume, by that volume's ID, with the snapshot's.
    fn snapshot_parts(
        &self,
        caller: &Caller,
        ids: &[String],
    ) -> Result<BTreeMap<VolumeId, (Stack<D>, VolumeId)>, Status> {
        let (view, mut parts) = (self.watcher.view().unwrap_or_default(), BTreeMap::new());
        for id in ids {
            let listed = id
                .parse()
                .ok()
                .and_then(|id| Some((id, view.volume(id)?.snapshot.filter(|it| it.time.is_none())?)));
            let (id, snapshot) =
                listed.ok_or_else(|| refuse(Refusal::conflict("the snapshot was deleted meanwhile")))?;
            let entry = self.entry(caller, &snapshot.source.to_string(), false)?;
            let (volume, stack) =
                (entry.volume(), entry.served().map_err(Status::failed_precondition)?.stack.clone());
            let is_one_part = ids.len() == 1 && volume.placement.copies.len() == 1;
            let cause = match parts.insert(volume.id, (stack, id)) {
                Some(_) => "is named twice",
                None if entry.attachment.shared && !volume.settings.read_only && !is_one_part => {
                    "is shared, and this gateway cannot hold the others' writes to several disks or volumes at one instant"
                }
                None => continue,
            };
            return Err(refuse(Refusal::invalid(format!("volume {:?} {cause}", volume.name))));
        }
        Ok(parts)
    }

    async fn catch_up(&self) -> Result<(), Status> {
        let refreshed = self.watcher.refresh().await;
        self.conform();
        Ok(refreshed.map(drop)?)
    }

    /// The work runs to its end, even if the caller goes away.
    pub(crate) async fn on_worker<T: Send + 'static, F: Future<Output = Result<T, IoError>> + 'static>(
        &self,
        entry: &Entry<D>,
        work: impl FnOnce(Rc<VolumeHandle<Plain<D>>>) -> F + Send + 'static,
    ) -> Result<T, Status> {
        let stack = entry.served().map_err(Status::failed_precondition)?.stack.clone();
        let outcome = self.workers[0].spawn(move || work(stack.get())).await;
        outcome
            .unwrap_or(Err(IoError::Unavailable))
            .map_err(|error| Status::failed_precondition(error.to_string()))
    }
}

fn scope(since: Option<&String>, end: Option<u64>, by_block: bool) -> Result<Scope, Status> {
    let since = since.map(|id| id.parse::<VolumeId>()).transpose();
    Ok(Scope {
        since: since
            .map_err(|_| Status::invalid_argument("`since` is no ID"))?
            .map(|id| Relative { id: id.short(), by_block }),
        end,
    })
}

fn refusal_of(error: SnapshotError) -> Refusal {
    match error {
        SnapshotError::Abandoned => Refusal::conflict(error.to_string()),
        SnapshotError::Io(IoError::NoSpace) => {
            Refusal::no_space("a disk has no room for it, or for its volume's reservation beside it")
        }
        SnapshotError::Io(IoError::WriteFailed) => {
            Refusal::failed("a disk lacks writes that were acknowledged")
        }
        SnapshotError::Unlisted | SnapshotError::Io(IoError::Unavailable) => {
            Refusal::unavailable(error.to_string())
        }
        SnapshotError::Io(_) => Refusal::failed(error.to_string()),
    }
}

/// A host that is cut off loses what it has cached.
async fn check_unconnected<D: Part>(entry: &Entry<D>) -> Result<(), Status> {
    let deadline = Instant::now() + CLOSING_TIME;
    while let Some(host) = entry.hosts().first() {
        if Instant::now() >= deadline {
            return Err(refuse(Refusal::in_use(format!(
                "it is in use by host {host:?}; unmount and disconnect it there first, or cut the host off with --force"
            ))));
        }
        sleep(CLOSING_TIME / 50).await;
    }
    Ok(())
}

/// Gives a volume the time that its problem may take to pass.
async fn until_served<D: Part>(entry: &Entry<D>) -> Result<(), Status> {
    let started = Instant::now();
    while let Some(problem) = entry.problem() {
        let time = match problem {
            Problem::Waiting(_) => OPEN_TIME,
            Problem::LostWrites if entry.accepts_loss.load(Ordering::SeqCst) => OPEN_TIME,
            Problem::WentBack | Problem::LostWrites => REDIAL_TIME,
            Problem::Failed(_) => Duration::ZERO,
        };
        if started.elapsed() >= time {
            let code = match problem {
                Problem::WentBack => Code::Tampering,
                Problem::Waiting(_) => Code::Unavailable,
                Problem::LostWrites | Problem::Failed(_) => Code::Failed,
            };
            return Err(refuse(Refusal { code, message: problem.to_string() }));
        }
        or(entry.until(|entry| entry.problem().as_ref() != Some(&problem)), sleep(POLL_INTERVAL)).await;
    }
    Ok(())
}

#[tonic::async_trait]
impl<D: Part> Gateway for Volumes<D> {
    async fn get_status(&self, request: Request<GetStatusRequest>) -> Reply<GatewayStatus> {
        let caller = admin::caller(&request)?;
        let is_operator = admin::is_operator(&self.watcher, caller);
        let entries = match &request.get_ref().volume_id {
            Some(id) => self.listed_as(id).into_iter().collect(),
            None => self.all(),
        };
        let shown = entries.into_iter().filter(|entry| is_operator || self.owns(caller, entry));
        let mut status = self.status(request.get_ref().is_brief, shown.collect()).await;
        status.withheld.retain(|_| is_operator);
        Ok(Response::new(status))
    }

    async fn refresh(&self, _: Request<RefreshRequest>) -> Reply<RefreshResponse> {
        self.catch_up().await?;
        let entries = self.all();
        let drains: Vec<_> = entries
            .iter()
            .filter_map(|entry| entry.subsystem.lock().as_ref().map(|it| it.drained()))
            .collect();
        join_all(drains).await;
        join_all(
            entries.iter().filter(|entry| entry.stop.is_requested()).map(|entry| entry.until(Entry::is_gone)),
        )
        .await;
        Ok(Response::new(RefreshResponse { serves_any_host: self.config().allow_any_host }))
    }

    async fn open(&self, request: Request<OpenRequest>) -> Reply<OpenResponse> {
        let (caller, id) = (admin::caller(&request)?, &request.get_ref().volume_id);
        self.catch_up().await?;
        let mut entry = self.entry_to_open(caller, id)?;
        let accept_loss = request.get_ref().accept_loss;
        match entry.problem() {
            Some(Problem::Failed(_)) => entry.stop.request(),
            Some(Problem::LostWrites) if accept_loss && entry.served().is_ok() => entry.stop.request(),
            _ => {}
        }
        if entry.stop.is_requested() {
            entry.until(Entry::is_gone).await;
            self.entries.lock().retain(|_, other| !Arc::ptr_eq(other, &entry));
            self.reconcile();
            entry = self.entry_to_open(caller, id)?;
        }
        entry.accepts_loss.fetch_or(accept_loss, Ordering::SeqCst);
        entry.until(|it| !it.is_standby() || !it.volume.borrow().is_served_by(it.attachment.machine)).await;
        until_served(&entry).await?;
        let served =
            entry.layers.lock().clone().ok_or_else(|| Status::failed_precondition("it is being detached"))?;
        let (portals, notes) = self.describe(&entry, caller.address);
        let (kept_all, visit) =
            (served.copies.all_links(|link| link.kept_all), served.common.visit.load(Ordering::SeqCst));
        Ok(Response::new(OpenResponse { portals, notes, kept_all, visit }))
    }

    async fn detach(&self, request: Request<DetachRequest>) -> Reply<DetachResponse> {
        let DetachRequest { volume_id, force, visit } = request.get_ref();
        let entry = self.entry(admin::caller(&request)?, volume_id, false)?;
        let undisturbed = visit.map(|visit| Undisturbed::since(&entry, visit)).transpose()?;
        if let (Ok(served), false) = (entry.served(), force)
            && timeout(FLUSH_TIME, self.flush(&served)).await != Ok(true)
        {
            return Err(refuse(Refusal::unavailable(
                "it cannot be flushed now; --force gives up its unflushed writes",
            )));
        }
        if !force {
            check_unconnected(&entry).await?;
        }
        entry.held.store(true, Ordering::SeqCst);
        entry.stop.request();
        entry.until(Entry::is_gone).await;
        undisturbed.map_or(Ok(()), |it| it.check())?;
        let flushed = matches!(*entry.phase.borrow(), Phase::Gone { flushed: true });
        Ok(Response::new(DetachResponse { flushed }))
    }

    async fn scrub(&self, request: Request<ScrubRequest>) -> Reply<ScrubResponse> {
        let entry = self.entry(admin::caller(&request)?, &request.get_ref().volume_id, true)?;
        let ScrubRequest { offset, journal_searches, since, end, .. } = request.into_inner();
        let common = entry.served().map_err(Status::failed_precondition)?.common.clone();
        // A volume changes, so only a snapshot is whole if the rest of it was checked as a relative's.
        let scope = scope(since.as_ref().filter(|_| entry.volume().snapshot.is_some()), end, true)?;
        if offset == 0 && end.is_none() {
            common.findings.begin_scrub();
        }
        let step = self
            .on_worker(&entry, async move |handle| handle.scrub(offset, scope, journal_searches).await)
            .await?;
        common.findings.add_step(offset, &step);
        // A status that follows the scrub should show its result. A broker that is away gets that later.
        if step.next_offset.is_none() && self.watcher.problem().is_none() {
            timeout(REPORT_TIME, common.findings.delivered()).await.or_log("report a scrub's result in time");
        }
        Ok(Response::new(step))
    }

    async fn reseal(&self, request: Request<ResealRequest>) -> Reply<ResealResponse> {
        let entry = self.entry(admin::caller(&request)?, &request.get_ref().volume_id, false)?;
        let (ResealRequest { offset, key_revision, attachment, .. }, volume) =
            (request.into_inner(), entry.volume());
        if (entry.attachment.id, entry.attachment.shared, volume.keys.revision)
            != (attachment, false, key_revision)
        {
            return Err(refuse(Refusal::conflict("the volume's keys or its attachment have changed")));
        }
        if offset == 0 {
            // The old keys are about to be destroyed, so the broker must really have the one that is used here.
            let (revision, keys) = self.watcher.broker().volume_keys(volume.id).await?;
            let secrets = entry.served().map_err(Status::failed_precondition)?.secrets.clone();
            if revision != key_revision || !secrets.is_some_and(|secrets| secrets.has(&keys)) {
                return Err(Status::unavailable("this gateway has other keys than the broker"));
            }
        }
        self.on_worker(&entry, async move |handle| handle.reseal(offset).await).await.map(Response::new)
    }

    type StreamExportStream = BoxStream<'static, Result<ExportMessage, Status>>;

    async fn stream_export(&self, request: Request<ExportRequest>) -> Reply<Self::StreamExportStream> {
        let entry = self.entry(admin::caller(&request)?, &request.get_ref().volume_id, false)?;
        let scope = scope(request.get_ref().since.as_ref(), request.get_ref().end, false)?;
        let answer = self.export_step(entry, request.into_inner(), scope).await?;
        Ok(Response::new(Box::pin(stream::iter(copy::into_messages(answer).map(Ok)))))
    }

    async fn take_snapshots(&self, request: Request<TakeSnapshotsRequest>) -> Reply<TakeSnapshotsResponse> {
        self.catch_up().await?;
        let parts = self.snapshot_parts(admin::caller(&request)?, &request.get_ref().snapshot_ids)?;
        let (ids, broker): (Vec<_>, _) =
            (parts.values().map(|(_, id)| *id).collect(), self.watcher.broker().clone());
        let taking = self.workers[0].spawn(async move || {
            let handles: Vec<_> = parts.values().map(|(stack, id)| (stack.get(), *id)).collect();
            take_snapshots(&Vec::from_iter(handles.iter().map(|(handle, id)| (&**handle, *id))), &WorkerClock)
                .await
        });
        // They are confirmed even if the caller goes away.
        let finishing = tokio::spawn(async move {
            let held = taking
                .await
                .unwrap_or(Err(IoError::Unavailable.into()))
                .map_err(|it| refuse(refusal_of(it)))?;
            let time = unix_time();
            broker
                .apply(Vec::from_iter(ids.into_iter().map(|id| Change::ConfirmSnapshot { id, time })))
                .await?;
            Ok(Response::new(TakeSnapshotsResponse {
                held_nanoseconds: held.as_nanos().try_into().unwrap_or(u64::MAX),
            }))
        });
        finishing.await.map_err(|_| Status::unavailable("the gateway is stopping"))?
    }

    async fn import(&self, request: Request<Streaming<ImportRequest>>) -> Reply<ImportResponse> {
        let (caller, mut messages) = (admin::caller(&request)?.clone(), request.into_inner());
        let first = messages.message().await?.ok_or_else(|| Status::invalid_argument("it has no message"))?;
        let entry = self.entry(&caller, &first.volume_id, false)?;
        self.import_step(entry, copy::gather(first, messages).await?).await.map(Response::new)
    }

    async fn keep_import(&self, request: Request<KeepImportRequest>) -> Reply<KeepImportResponse> {
        let entry = self.entry(admin::caller(&request)?, &request.get_ref().volume_id, false)?;
        entry.import_deadline.put_off().await;
        Ok(Response::new(KeepImportResponse {}))
    }
}
