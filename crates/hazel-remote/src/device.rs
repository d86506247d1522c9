//! An open disk: its anchor, its store, and the volumes that the broker wants on it.

use std::collections::BTreeSet;
use std::io;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_lite::future::or;

use hazel_catalog::{Change, Reservation, View, Volume};
use hazel_control::{BrokerError, CatalogWatcher, Fingerprint, Identity, SnapshotSize};
use hazel_core::{DeviceId, Inspect, IoError, SECTOR_SIZE, SealedDevice, VolumeId};
use hazel_link::{Hello, SessionRefusal, Welcome};
use hazel_rt::{WorkerGone, WorkerHandle};
use hazel_service::{Failure, OrLog, RateLimit, Shutdown, WorkerClock};
use hazel_store::{ExpectedSnapshot, VolumeSpec};
use parking_lot::Mutex;

use crate::anchor_file::AnchorFile;
use crate::disk_file::{DiskFile, Opened};
use crate::disk_paths::WAY_BACK;
use crate::file_identity::FileIdentity;
use crate::labeller::{LabelError, LabelledDisk, Labeller};
use crate::search::WAY_ONLINE;
use crate::witness::{WitnessWait, Witnessed};
use crate::{Direct, DirectSession, DiskPaths, Sessions, Supervisor, anchor_file};

const RETRY: Duration = Duration::from_secs(1);

/// Between two measurements of the snapshots, it rests for at least this time, and this many times as long as one took.
const MEASURING_PAUSE: (Duration, u32) = (Duration::from_secs(4), 50);

static FAILURES: RateLimit = RateLimit::new();

/// Locks the descriptor that does the I/O: a killed process's io_uring then holds the lock for as long as it
/// has a write in flight.
fn open_locked<T>(
    what: &str,
    path: &Path,
    open: impl FnOnce(&Path) -> io::Result<T>,
    descriptor: impl FnOnce(&T) -> &std::fs::File,
) -> Result<T, Failure> {
    let file = open(path).map_err(|error| match error.kind() {
        io::ErrorKind::NotFound => {
            let way_back = if what == "anchor" { WAY_BACK } else { WAY_ONLINE };
            Failure::new(format!(
                "the {what} {path:?} is missing, and a new one would not hold its data; {way_back}"
            ))
        }
        _ => Failure::new(error).context(format!("cannot open the {what} {path:?}")),
    })?;
    hazel_service::lock(descriptor(&file), path)?;
    Ok(file)
}

pub(crate) fn lock_anchor(place: &DiskPaths, identity: &Identity) -> Result<AnchorFile, Failure> {
    Ok(AnchorFile::new(open_locked("anchor", &place.anchor, anchor_file::open, |file| file)?, identity)?)
}

pub(crate) fn lock_disk(place: &DiskPaths) -> Result<DiskFile, Failure> {
    let disk = open_locked("disk", &place.disk, Opened::at, |opened| &opened.file)?.disk();
    disk.map_err(|error| Failure::new(error).context(format!("cannot open the disk {:?}", place.disk)))
}

pub(crate) struct Device {
    pub(crate) id: DeviceId,
    pub(crate) supervisor: Arc<Supervisor<DiskFile, AnchorFile>>,
    pub(crate) sessions: Arc<Sessions<DiskFile, AnchorFile>>,
    /// Only the disk's own thread takes it, since looking at a disk may block.
    pub(crate) disk: Mutex<(DiskFile, FileIdentity)>,
    pub(crate) anchor: AnchorFile,
    /// The disk's own thread. What is spawned there runs to its end, as a checkpoint must.
    pub(crate) worker: WorkerHandle,
    /// Why the broker has not taken note of its anchor, if so.
    pub(crate) unwitnessed: Mutex<Option<String>>,
    pub(crate) witnessed: Arc<Witnessed>,
    pub(crate) waits_for_witness: bool,
    /// A gateway has shown that it was rolled back, and the anchor says so by now.
    pub(crate) went_back: Shutdown,
    pub(crate) watcher: Arc<CatalogWatcher>,
    pub(crate) labeller: Labeller,
    pub(crate) snapshot_sizes: Mutex<Vec<SnapshotSize>>,
}

/// A file that tried to grow by more than its file system has would fill that up for a moment. A device needs no check.
fn file_may_grow_by(path: &Path, bytes: u64) -> bool {
    let room = nix::sys::statvfs::statvfs(path)
        .or_log("ask for a file system's free space")
        .filter(|_| path.is_file());
    room.is_none_or(|room| room.blocks_available().saturating_mul(room.fragment_size()) >= bytes + bytes / 32)
}

fn spec_of(volume: &Volume) -> VolumeSpec {
    VolumeSpec { id: volume.id, sectors: volume.sectors_per_device(), protection: volume.settings.protection }
}

impl Device {
    /// The disk to recover from. A device that has dropped out comes back as another.
    pub(crate) fn disk_at(&self, place: &DiskPaths) -> Result<DiskFile, Failure> {
        if self.disk.lock().1.is_replaced(&place.disk) {
            *self.disk.lock() = (lock_disk(place)?, FileIdentity::at(&place.disk));
        }
        Ok(self.disk.lock().0.clone())
    }

    pub(crate) fn is_witnessed(&self) -> bool {
        self.anchor.is_witnessed()
    }

    fn labelled(&self) -> LabelledDisk<'_> {
        LabelledDisk { id: self.id, supervisor: &self.supervisor, anchor: &self.anchor }
    }

    pub(crate) fn witness_wait(&self, volume: &Volume) -> Option<WitnessWait> {
        if volume.settings.strict {
            self.anchor.let_record_lag(false);
        }
        WitnessWait::new(self.witnessed.clone(), volume.settings).filter(|_| self.waits_for_witness)
    }

    /// Brings the label and the catalog into line, and returns volumes that are sure to be in both.
    async fn relabel(self: &Arc<Self>) -> Result<BTreeSet<VolumeId>, LabelError> {
        let device = self.clone();
        let update = self
            .worker
            .spawn(async move || device.labeller.update(&device.labelled(), &device.watcher).await);
        let outcome = update.await.unwrap_or(Err(IoError::Unavailable.into()));
        if let Err(error @ LabelError::Disk(IoError::NoSpace | IoError::WriteFailed | IoError::OutOfRange)) =
            &outcome
            && let Some(suppressed) = FAILURES.admit()
        {
            tracing::warn!(device = %self.id, suppressed, "new volumes and keys have to wait: {error}");
        }
        outcome
    }

    /// Makes a volume ready for a new writer.
    pub(crate) async fn prepare(self: &Arc<Self>, volume: &Volume) -> Result<(), SessionRefusal> {
        let stored = self.supervisor.store().and_then(|store| store.volume(volume.id)).map(|it| it.spec());
        if stored.is_some_and(|stored| stored.sectors >= volume.sectors_per_device())
            && self.labeller.is_known_to_broker(&self.labelled(), &self.watcher).await
        {
            return Ok(());
        }
        self.provide([volume]).await
    }

    /// Adds or grows these volumes, where that is needed. A snapshot, or a clone's current copy, is never added blank.
    ///
    /// The broker sees the label first, in case its catalog is old. A volume is added only once it is in the label, so
    /// that no data is written under a key that only the broker has.
    async fn provide<'a>(
        self: &Arc<Self>,
        volumes: impl IntoIterator<Item = &'a Volume>,
    ) -> Result<(), SessionRefusal> {
        let labelled = match self.relabel().await {
            Err(LabelError::Broker(_)) => return Err(SessionRefusal::Unconfirmed),
            labelled => labelled.unwrap_or_default(),
        };
        let store = self.supervisor.store().ok_or(SessionRefusal::Recovering)?;
        let is_lacking =
            |it: &&Volume| store.volume(it.id).is_none_or(|own| own.spec().sectors < it.sectors_per_device());
        let (lacking, unlabelled): (Vec<_>, Vec<_>) = volumes
            .into_iter()
            .filter(is_lacking)
            .partition(|volume| labelled.contains(&volume.id) || store.volume(volume.id).is_some());
        let done = if unlabelled.is_empty() { Ok(()) } else { Err(SessionRefusal::Unlabelled) };
        if lacking.is_empty() {
            return done;
        }
        let mut has_all = lacking.iter().all(|volume| volume.snapshot.is_none());
        let lacking = lacking.into_iter().filter(|it| it.snapshot.is_none());
        let lacking: Vec<_> =
            lacking.map(|it| (spec_of(it), it.origin, it.placement.is_behind_on(self.id))).collect();
        let providing = async move || {
            let mut specs = Vec::new();
            for (spec, origin, is_behind) in lacking {
                match origin {
                    Some(origin) if !store.provide_clone(spec, origin).await? && !is_behind => {
                        has_all = false
                    }
                    _ => specs.push(spec),
                }
            }
            store.provide(&specs).await.map(|left_out| has_all && left_out.is_empty())
        };
        match self.worker.spawn(providing).await {
            Ok(Ok(true)) => done,
            Ok(Ok(false)) => Err(SessionRefusal::UnknownVolume),
            Ok(Err(error)) => {
                if let Some(suppressed) = FAILURES.admit() {
                    tracing::warn!(device = %self.id, suppressed, %error, "cannot add or grow a volume");
                }
                Err(SessionRefusal::Recovering)
            }
            Err(WorkerGone) => Err(SessionRefusal::Recovering),
        }
    }

    /// Keeps its volumes as the broker lists them, for ever.
    pub(crate) async fn follow_catalog<T>(self: &Arc<Self>) -> T {
        let (mut views, mut last_cause) = (self.watcher.subscribe(), None);
        loop {
            let view = views.current().unwrap_or_default();
            let conformed = self.conform_to(&view).await;
            // Freeing space takes long, and must not hold up the next change.
            let finishing = async {
                let Err(failure) = self.free_deleted(&view).await.and(conformed) else {
                    last_cause = None;
                    return std::future::pending().await;
                };
                let cause = failure.to_string();
                if last_cause.replace(cause.clone()).as_ref() != Some(&cause) {
                    tracing::info!(device = %self.id, ?cause, "the disk cannot follow the catalog yet");
                }
                hazel_rt::sleep(RETRY).await;
            };
            or(finishing, views.next()).await;
        }
    }

    /// The deleted volumes that may go, and those that have moved away. A snapshot stays until its clones have been made.
    fn doomed(&self, view: &View) -> Vec<VolumeId> {
        // A disk that may be an old copy is left as it is.
        let listed =
            view.device(self.id).filter(|it| it.deleted.len() + it.vacated.len() > 0 && self.is_witnessed());
        let Some((listed, store)) = listed.zip(self.supervisor.store()) else { return Vec::new() };
        let clones = view.volumes.iter().filter(|it| it.origin.is_some() && it.placement.uses(self.id));
        let needed: BTreeSet<_> =
            clones.filter(|it| store.volume(it.id).is_none()).map(|it| it.origin).collect();
        // An old catalog may say that of a volume which has come back since. The label would have told it.
        let vacated = listed
            .vacated
            .iter()
            .filter(|_| self.labeller.is_settled_for(view, &self.watcher) && !view.is_recovering);
        listed.deleted.iter().chain(vacated).copied().filter(|id| !needed.contains(&Some(*id))).collect()
    }

    async fn free_deleted(&self, view: &View) -> Result<(), Failure> {
        let volumes = self.doomed(view);
        if !volumes.is_empty() {
            let (store, doomed) = (self.supervisor.store().ok_or(IoError::Unavailable)?, volumes.clone());
            self.worker.spawn(async move || store.remove(&doomed).await).await??;
            self.watcher.broker().apply([Change::ConfirmFreed { device: self.id, volumes }]).await?;
        }
        Ok(())
    }

    /// Finds out what deleting each snapshot would free. Unless it is `exact`, recent changes may not count yet.
    pub(crate) async fn measure_snapshots(&self, is_exact: bool) -> Result<Vec<SnapshotSize>, Failure> {
        let store = self.supervisor.store().ok_or(IoError::Unavailable)?;
        let measuring = self.worker.spawn(async move || {
            if is_exact {
                store.checkpoint().await?;
            }
            store.snapshot_sizes().await
        });
        let sizes = measuring.await??.into_iter().filter(|(_, blocks)| *blocks > 0);
        let sizes: Vec<_> =
            sizes.map(|(id, blocks)| SnapshotSize { id, bytes: blocks * SECTOR_SIZE as u64 }).collect();
        self.snapshot_sizes.lock().clone_from(&sizes);
        Ok(sizes)
    }

    /// Keeps the sizes of its snapshots up to date, for ever.
    pub(crate) async fn keep_measuring<T>(&self) -> T {
        let has_snapshots =
            |view: &View| view.volumes.iter().any(|it| it.snapshot.is_some() && it.placement.uses(self.id));
        loop {
            self.watcher.subscribe().until(has_snapshots).await;
            let (began, (least, factor)) = (Instant::now(), MEASURING_PAUSE);
            self.measure_snapshots(false).await.or_log("measure the snapshots");
            hazel_rt::sleep(least.max(factor * began.elapsed())).await;
        }
    }

    async fn conform_to(self: &Arc<Self>, view: &View) -> Result<(), Failure> {
        let own = || view.volumes.iter().filter(|volume| volume.placement.uses(self.id));
        self.anchor
            .let_record_lag(view.device(self.id).is_some() && own().all(|volume| !volume.settings.strict));
        // The label comes first, since a catalog that is old may not even know this disk. Deletions go on if that fails.
        let labelled = self.relabel().await;
        if view.device(self.id).is_none() {
            return match labelled {
                Err(error @ LabelError::Broker(BrokerError::Unreachable(_))) => Err(Failure::new(error)),
                _ => Ok(()),
            };
        }
        // A disk that may be an old copy is left as it is.
        if !self.is_witnessed() {
            return Err(Failure::new("the broker has not confirmed that it is the latest copy"));
        }
        let (store, doomed) = (self.supervisor.store().ok_or(IoError::Unavailable)?, self.doomed(view));
        if !doomed.is_empty() {
            let store = store.clone();
            self.worker.spawn(async move || store.mark_deleted(&doomed).await).await??;
        }
        let provided = self.provide(own().filter(|volume| volume.snapshot.is_none())).await;
        let unfinished = |record: &Volume| {
            let is_labelled = || labelled.as_ref().is_ok_and(|ids| ids.contains(&record.id));
            let snapshot = record.snapshot.filter(|it| it.time.is_none() && is_labelled())?;
            let is_grown = store.volume(snapshot.source)?.spec().sectors >= record.sectors_per_device();
            is_grown.then_some(ExpectedSnapshot { id: record.id, volume: snapshot.source })
        };
        let mut expected: Vec<_> = own().filter_map(unfinished).collect();
        let behind = own().filter(|it| it.taken_at().is_some() && it.placement.is_behind_on(self.id));
        let (arrived, awaited): (Vec<_>, Vec<_>) = behind.partition(|it| store.volume(it.id).is_some());
        // A resync makes the volume's own copy like each snapshot in turn, oldest first, and has that taken again.
        let mut families = BTreeSet::new();
        let next = awaited.iter().filter(|it| families.insert(it.snapshot.map(|it| it.of)));
        expected.extend(
            next.filter_map(|it| Some(ExpectedSnapshot { id: it.id, volume: view.volume_of(it)?.id })),
        );
        self.worker.spawn(async move || store.expect_snapshots(&expected).await).await??;
        if !arrived.is_empty() {
            let confirm = |it: &Volume| Change::ConfirmCopy { snapshot: it.id, device: self.id };
            self.watcher.broker().apply(arrived.into_iter().map(confirm).collect::<Vec<_>>()).await?;
        }
        provided?;
        for volume in own() {
            self.reserve(volume).await?;
        }
        labelled.map_err(Failure::new)?;
        // A store that recovers forgets what it expects, so this is done again until they are all there.
        if awaited.is_empty() {
            Ok(())
        } else {
            Err(Failure::new("it lacks snapshots, which their gateways are to bring"))
        }
    }

    /// Keeps the room that a volume's tenant has asked for, and tells the broker whether it does.
    async fn reserve(&self, volume: &Volume) -> Result<(), Failure> {
        let Some(Reservation { size, awaited, refused }) = &volume.reservation else { return Ok(()) };
        let (store, id) = (self.supervisor.store().ok_or(IoError::Unavailable)?, volume.id);
        if awaited.contains(&self.id) {
            // The room may be that of volumes which are still being freed.
            let store = store.clone();
            self.worker.spawn(async move || store.remove(&[]).await).await??;
        }
        let sectors = volume.placement.stripes().member_sectors(size / SECTOR_SIZE as u64);
        let more = sectors.saturating_sub(store.sectors_with_room(id)) * SECTOR_SIZE as u64;
        let path = self.disk.lock().1.path.clone();
        let is_kept = (more == 0 || file_may_grow_by(&path, more))
            && match self.worker.spawn(async move || store.reserve(id, sectors).await).await? {
                Err(IoError::NoSpace) => false,
                outcome => outcome.map(|()| true)?,
            };
        if awaited.contains(&self.id) || refused.contains(&self.id) == is_kept {
            let report = Change::ReportReservation { device: self.id, volume: id, size: *size, is_kept };
            self.watcher.broker().apply([report]).await?;
        }
        Ok(())
    }

    /// Gives a volume to the gateway in this process.
    pub(crate) async fn take(
        self: &Arc<Self>,
        volume: &Volume,
        machine: Fingerprint,
        hello: Hello,
    ) -> Result<(DeviceVolume, Welcome), SessionRefusal> {
        // The gateway may have heard of it first.
        if self.watcher.view().is_none_or(|view| view.volume(volume.id).is_none()) {
            self.watcher.refresh().await.map_err(|_| SessionRefusal::Unconfirmed)?;
        }
        self.prepare(volume).await?;
        let sessions = self.sessions.clone();
        let started =
            self.worker.spawn(async move || DirectSession::start(&sessions, machine, hello).await).await;
        let (session, welcome) = started.map_err(|_| SessionRefusal::Recovering)??;
        Ok((DeviceVolume(Arc::new(session), self.witness_wait(volume)), welcome))
    }
}

/// A volume's part on one disk of a [`DiskPool`](crate::DiskPool), for any thread.
#[derive(Clone)]
pub struct DeviceVolume(Arc<DirectSession<DiskFile, AnchorFile>>, Option<WitnessWait>);

impl DeviceVolume {
    /// A handle for the calling worker thread, whose requests wait up to `time_limit` for a recovery.
    pub fn attach(&self, time_limit: Duration) -> impl SealedDevice + Inspect + use<> {
        Direct::new(self.0.clone(), WorkerClock, time_limit).releasing().waiting_for(self.1.clone())
    }

    /// Fails every request that has not reached the store yet.
    pub fn end(&self) {
        self.0.end();
    }

    /// Why requests would wait or fail now, if so.
    pub fn problem(&self) -> Option<SessionRefusal> {
        self.0.problem()
    }
}
