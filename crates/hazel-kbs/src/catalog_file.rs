//! The catalog in a store directory: making it, reading it, and changing it.

use std::fs::File;
use std::io::{self, ErrorKind, Read};
use std::path::{Path, PathBuf};

use hazel_control::{HostLists, Volume};
use hazel_core::{DeviceId, Key, VolumeId, VolumeKeys, random_bytes};
use hazel_nvmf::Nqn;
use hazel_nvmf::target::HostRule;
use hazel_service::LockError;
use hazel_service::files::{self, FileError};
use zeroize::Zeroizing;

use crate::catalog::{Catalog, CatalogError};

pub(crate) const CATALOG_FILE: &str = "catalog";
/// Room for some hundred thousand volumes. A longer file is cut here, and then fails its checksum.
const MAX_CATALOG_LEN: u32 = 64 << 20;

/// Why the broker's store was not made, opened or changed.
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
    /// The system refused to write it, or it exists.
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

/// A store's catalog, and the sole right to change it.
pub struct CatalogFile {
    path: PathBuf,
    pub(crate) catalog: Catalog,
    pub(crate) revision: u64,
    _lock: File,
}

impl CatalogFile {
    /// Blocks for up to 5 s while a broker, or another tool, has the store.
    pub fn lock(store: &Path) -> Result<Self, StoreError> {
        let lock = File::open(store).map_err(|error| unreadable(store, store, error))?;
        hazel_service::lock(&lock, store)?;
        let (path, catalog) = (store.join(CATALOG_FILE), read_catalog(store)?);
        Ok(Self { path, catalog, revision: u64::from_le_bytes(random_bytes()), _lock: lock })
    }

    /// Every volume.
    pub fn volumes(&self) -> Vec<Volume> {
        self.catalog.volumes().cloned().collect()
    }

    /// The hosts of every volume.
    pub fn hosts(&self) -> HostLists {
        let by_volume = self.catalog.hosts().map(|(volume, hosts)| (volume, hosts.clone())).collect();
        HostLists { revision: self.revision, by_volume }
    }

    /// Durably sets a host's rule, or takes it away. Whatever fails, the file stays whole.
    pub fn set_host(
        &mut self,
        volume: VolumeId,
        host: Nqn,
        rule: Option<HostRule>,
    ) -> Result<(), StoreError> {
        let mut changed = self.catalog.clone();
        let refused = |error| StoreError::Catalog(self.path.clone(), error);
        changed.set_host(volume, host, rule).map_err(refused)?;
        let bytes = changed.encode();
        assert!(
            Catalog::decode(&bytes).is_ok_and(|read| read == changed),
            "the only copy of the keys must stay readable"
        );
        files::replace(&self.path, &bytes)?;
        (self.catalog, self.revision) = (changed, u64::from_le_bytes(random_bytes()));
        Ok(())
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
