//! The broker over its store directory.

use std::fs::File;
use std::io::{self, ErrorKind, Read};
use std::path::{Path, PathBuf};

use hazel_control::{BrokerBackend, BrokerError, Volume};
use hazel_core::{DeviceId, Key, Lease, VolumeId, VolumeKeys, random_bytes};
use hazel_service::files::{self, FileError};
use hazel_service::{LockError, RateLimit};
use parking_lot::Mutex;
use zeroize::Zeroizing;

use crate::catalog::{Catalog, CatalogError};
use crate::sled_store::SledStore;
use crate::{LeaseSize, Leases};

const CATALOG_FILE: &str = "catalog";
const LEASES_DIR: &str = "leases";
/// Room for some hundred thousand volumes. A longer file is cut here, and then fails its checksum.
const MAX_CATALOG_LEN: u32 = 64 << 20;

static FAILED_LEASES: RateLimit = RateLimit::new();

/// Why the broker's store was not made or opened.
#[derive(Debug, thiserror::Error)]
pub enum StoreError {
    /// The directory is absent, or has no catalog.
    #[error(
        "the key store {0:?} is missing or empty; restore it from a backup, since new keys cannot read existing data"
    )]
    Missing(PathBuf),
    /// Another broker has it.
    #[error(transparent)]
    Lock(#[from] LockError),
    /// The system refused to read it.
    #[error("cannot read {0:?}")]
    Read(PathBuf, #[source] io::Error),
    /// Its contents are not, or would not be, a catalog that this version reads.
    #[error("key catalog {0:?}")]
    Catalog(PathBuf, #[source] CatalogError),
    /// The system refused to create it, or it exists.
    #[error(transparent)]
    Create(#[from] FileError),
}

/// Durably creates a store with one tenant, under a new secret, and one volume on its device.
///
/// This is the only way that a store comes to be. It makes `store` if needed, and replaces no catalog.
pub fn provision(store: &Path, tenant: &str, volume: &Volume) -> Result<(), StoreError> {
    let path = store.join(CATALOG_FILE);
    let catalog =
        Catalog::generate(tenant, volume).map_err(|error| StoreError::Catalog(path.clone(), error))?;
    if !store.is_dir() {
        files::create_dir(store, 0o700)?;
    }
    Ok(files::create(&path, &catalog.encode(), 0o600)?)
}

/// A running broker. Serve it over gRPC, or hand it to [`hazel_control::Broker::in_process`].
pub struct Kbs {
    catalog: Catalog,
    leases: Mutex<Leases<SledStore, SystemRandom>>,
    /// Last, so that it is released after the lease database has closed.
    _lock: File,
}

type SystemRandom = fn() -> [u8; 16];

impl Kbs {
    /// Opens a store, blocking for up to 5 s while another broker has it. This needs no free space:
    /// without any, volumes and keys are served, and leases follow once there is room.
    pub fn open(store: &Path, lease_size: LeaseSize) -> Result<Self, StoreError> {
        let lock = File::open(store).map_err(|error| unreadable(store, store, error))?;
        hazel_service::lock(&lock, store)?;
        let catalog = read_catalog(store)?;
        let leases =
            Leases::start(SledStore::new(store.join(LEASES_DIR)), random_bytes as SystemRandom, lease_size);
        Ok(Self { catalog, leases: Mutex::new(leases), _lock: lock })
    }
}

/// What a store holds, for tools on the broker's machine. Reading it changes nothing, and it may be in use.
pub struct Snapshot(Catalog);

impl Snapshot {
    /// Reads the store.
    pub fn read(store: &Path) -> Result<Self, StoreError> {
        read_catalog(store).map(Self)
    }

    /// Every volume.
    pub fn volumes(&self) -> Vec<Volume> {
        self.0.volumes().cloned().collect()
    }

    /// The keys of a volume.
    pub fn keys(&self, volume: VolumeId) -> Option<VolumeKeys> {
        self.0.keys(volume)
    }

    /// The secret in a device's anchor. No data key follows from it, and it lets a disk outlive its anchor.
    pub fn anchor_secret(&self, device: DeviceId) -> Option<Key> {
        self.0.anchor_secret(device)
    }
}

fn unreadable(store: &Path, path: &Path, error: io::Error) -> StoreError {
    match error.kind() {
        ErrorKind::NotFound => StoreError::Missing(store.into()),
        _ => StoreError::Read(path.into(), error),
    }
}

fn read_catalog(store: &Path) -> Result<Catalog, StoreError> {
    let path = store.join(CATALOG_FILE);
    let bytes = read_secret(&path).map_err(|error| unreadable(store, &path, error))?;
    Catalog::decode(&bytes).map_err(|error| StoreError::Catalog(path, error))
}

/// The buffer has its full size from the start, so it never moves and leaves no copy behind.
fn read_secret(path: &Path) -> io::Result<Zeroizing<Vec<u8>>> {
    let mut file = File::open(path)?;
    let len = u32::try_from(file.metadata()?.len()).unwrap_or(u32::MAX).min(MAX_CATALOG_LEN);
    let mut bytes = Zeroizing::new(vec![0; len as usize]);
    file.read_exact(&mut bytes)?;
    Ok(bytes)
}

impl BrokerBackend for Kbs {
    fn volumes(&self) -> Result<Vec<Volume>, BrokerError> {
        Ok(self.catalog.volumes().cloned().collect())
    }

    fn volume_keys(&self, volume: VolumeId) -> Result<VolumeKeys, BrokerError> {
        self.catalog.keys(volume).ok_or_else(|| BrokerError::Refused(format!("there is no volume {volume}")))
    }

    fn lease(&self, device: DeviceId) -> Result<Lease, BrokerError> {
        if !self.catalog.volumes().any(|volume| volume.device == device) {
            return Err(BrokerError::Refused(format!("there is no device {device}")));
        }
        let outcome = self.leases.lock().lease(device);
        if let Err(error) = &outcome
            && let Some(suppressed) = FAILED_LEASES.admit()
        {
            tracing::warn!(%device, %error, suppressed, "gave no lease");
        }
        outcome
    }

    fn return_lease(&self, rest: Lease) -> Result<(), BrokerError> {
        self.leases.lock().give_back(rest)
    }
}
