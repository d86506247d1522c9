//! A disk with its anchor, its store and the thread that maintains it.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use hazel_core::{DeviceId, Inspect, SealedDevice, VolumeId};
use hazel_link::VolumeFacts;
use hazel_rt::Worker;
use hazel_service::{Failure, WorkerClock};
use hazel_store::{Acknowledged, Budgets, OpenError, Store};

use crate::anchor_file::{self, AnchorFile};
use crate::disk_file::{DiskFile, Opened};
use crate::{Config, Direct, Keeper};

/// How long a stop waits for the last checkpoint. Without it, the next start just takes longer.
const CLOSE_TIME: Duration = Duration::from_secs(4);
const WAY_BACK: &str = "`hazelctl salvage` shows what can still be recovered";

/// A disk and its anchor, which no other process can use and which have not been read yet.
pub struct LockedDevice {
    disk: DiskFile,
    anchor: AnchorFile,
    budgets: Budgets,
    paths: Paths,
}

#[derive(Clone)]
pub(crate) struct Paths {
    disk: PathBuf,
    pub(crate) anchor: PathBuf,
}

impl Paths {
    pub(crate) fn of(config: &Config) -> Self {
        Self { disk: config.disk.clone(), anchor: config.anchor.clone() }
    }

    pub(crate) fn explain(&self, error: OpenError) -> Failure {
        match error {
            OpenError::Refused(refusal) => Failure::tampering(format!("{refusal}; {WAY_BACK}"))
                .context(format!("refusing the disk {:?}, which was left as it is", self.disk)),
            OpenError::Anchor(error) if error.kind() == io::ErrorKind::InvalidData => {
                Failure::new(format!("cannot use the anchor {:?}: {error}; {WAY_BACK}", self.anchor))
            }
            OpenError::Anchor(error) => {
                Failure::new(error).context(format!("cannot use the anchor {:?}", self.anchor))
            }
            OpenError::NotAnAnchor | OpenError::UnknownFormat { .. } => {
                Failure::new(error).context(format!("cannot use {:?}", self.anchor))
            }
            _ => Failure::new(error).context(format!("cannot use the disk {:?}", self.disk)),
        }
    }
}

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
            let way_back = if what == "anchor" { format!("; {WAY_BACK}") } else { String::new() };
            Failure::new(format!(
                "the {what} {path:?} is missing, and a new one would not hold its data{way_back}"
            ))
        }
        _ => Failure::new(error).context(format!("cannot open the {what} {path:?}")),
    })?;
    hazel_service::lock(descriptor(&file), path)?;
    Ok(file)
}

pub(crate) fn lock_anchor(config: &Config) -> Result<AnchorFile, Failure> {
    Ok(AnchorFile::new(open_locked("anchor", &config.anchor, anchor_file::open, |file| file)?)?)
}

pub(crate) fn lock_disk(config: &Config) -> Result<DiskFile, Failure> {
    Ok(open_locked("disk", &config.disk, Opened::at, |opened| &opened.file)?.disk()?)
}

impl LockedDevice {
    /// Waits up to 5 s for another process to let go. It creates and changes nothing.
    pub fn lock(config: &Config) -> Result<Self, Failure> {
        let (anchor, disk) = (lock_anchor(config)?, lock_disk(config)?);
        Ok(Self { anchor, disk, budgets: config.budgets(), paths: Paths::of(config) })
    }

    /// Whether the disk is a file that emulates metadata.
    pub fn emulates_metadata(&self) -> bool {
        self.disk.is_emulated()
    }

    async fn open_store(
        &self,
        acknowledged: Option<&Acknowledged>,
    ) -> Result<Store<DiskFile, AnchorFile>, OpenError> {
        self.disk.forget_cache().await.map_err(OpenError::Disk)?;
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        Store::open(self.disk.clone(), self.anchor.clone(), self.budgets, acknowledged, now).await
    }

    /// Checks the disk against its anchor, recovers it, runs `service`, and closes the store.
    ///
    /// A disk that fails the check, now or in a later recovery, ends this with exit status 3.
    pub async fn serve(
        self,
        service: impl AsyncFnOnce(&Device) -> Result<(), Failure>,
    ) -> Result<(), Failure> {
        let (worker, paths) = (Worker::start("hazel-disk")?, self.paths.clone());
        let opened =
            worker.handle().spawn(|| async { self.open_store(None).await.map(|store| (self, store)) });
        let (locked, store) = opened.await?.map_err(|error| paths.explain(error))?;
        let device = Device { id: store.device(), keeper: Arc::new(Keeper::new(store)) };
        let keeper = device.keeper.clone();
        let running = worker.handle().spawn(|| async move {
            keeper.run(&WorkerClock, async |acknowledged| locked.open_store(Some(acknowledged)).await).await
        });
        let refused = async { running.await?.map_err(|error| paths.explain(error)) };
        let served = futures_lite::future::or(service(&device), refused).await;
        if let Some(store) = device.keeper.store() {
            match worker
                .handle()
                .spawn(|| async move { hazel_rt::timeout(CLOSE_TIME, store.close()).await })
                .await?
            {
                Ok(Ok(())) => {}
                Ok(Err(fault)) => tracing::error!("the store did not close cleanly: {fault}"),
                Err(_) => tracing::warn!(
                    "stopping before the last checkpoint is done: the next start will finish it"
                ),
            }
        }
        served
    }
}

/// An open disk.
pub struct Device {
    pub(crate) id: DeviceId,
    pub(crate) keeper: Arc<Keeper<DiskFile, AnchorFile>>,
}

/// A volume of a [`Device`], for any thread.
#[derive(Clone)]
pub struct DeviceVolume {
    keeper: Arc<Keeper<DiskFile, AnchorFile>>,
    id: VolumeId,
}

impl DeviceVolume {
    /// A handle for the calling worker thread, whose requests wait up to `patience` for a recovery.
    pub fn attach(&self, patience: Duration) -> impl SealedDevice + Inspect + use<> {
        Direct::new(self.keeper.clone(), self.id, WorkerClock, patience)
    }
}

impl Device {
    /// A volume and what it is, if the disk has it.
    pub fn volume(&self, id: VolumeId) -> Option<(DeviceVolume, VolumeFacts)> {
        let spec = self.keeper.store()?.volume(id)?.spec();
        let facts = VolumeFacts { device: self.id, sectors: spec.sectors, protection: spec.protection };
        Some((DeviceVolume { keeper: self.keeper.clone(), id }, facts))
    }
}
