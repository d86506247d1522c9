//! The catalog in a store directory: making it, reading it, and changing it.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use hazel_control::{Caller, HostLists, Refusal, Role, Volume};
use hazel_core::{DeviceId, Key, VolumeId, VolumeKeys, random_bytes};
use hazel_nvmf::Nqn;
use hazel_nvmf::target::HostRule;
use hazel_service::files::{self, FileError};
use hazel_service::{Causes, LockError};

use crate::audit::{Audit, Event};
use crate::catalog::{Catalog, CatalogError};
use crate::envelope::{self, Envelope, EnvelopeError};
use crate::{Config, receipts};

pub(crate) const CATALOG_FILE: &str = "catalog";
const WAY_BACK: &str = "`hazelctl restore` brings the keys back from a backup";

/// Why the broker's store was not made, opened or changed.
#[derive(Debug, thiserror::Error)]
pub enum StoreError {
    /// The directory is absent, or has no catalog.
    #[error("the key store {0:?} is missing or empty, and new keys cannot read existing data; {WAY_BACK}")]
    Missing(PathBuf),
    /// Another broker has it.
    #[error(transparent)]
    Lock(#[from] LockError),
    /// The system refused to read it.
    #[error("cannot read {0:?}")]
    Read(PathBuf, #[source] io::Error),
    /// There is no store key where the settings say.
    #[error("the store key {0:?} is missing; if it is lost, {WAY_BACK}")]
    MissingKey(PathBuf),
    /// The store key cannot be read, or is no key.
    #[error("cannot use the store key {0:?}")]
    BadKey(PathBuf, #[source] io::Error),
    /// The store key is a systemd credential, and this process was given none.
    #[error("the store key is the systemd credential {0:?}, but CREDENTIALS_DIRECTORY is not set")]
    NoCredential(String),
    /// The catalog does not open.
    #[error("key catalog {0:?}: {1}{advice}", advice = advice(.1))]
    Unreadable(PathBuf, EnvelopeError),
    /// What would have been done could not be recorded.
    #[error("cannot write to the audit trail {0:?}")]
    Audit(PathBuf, #[source] io::Error),
    /// It cannot take a change.
    #[error("key catalog {0:?}")]
    Catalog(PathBuf, #[source] CatalogError),
    /// The system refused to write it, or it exists.
    #[error(transparent)]
    Create(#[from] FileError),
}

fn advice(error: &EnvelopeError) -> String {
    if matches!(error, EnvelopeError::NewerVersion(_)) { String::new() } else { format!("; {WAY_BACK}") }
}

/// Durably creates a store with one tenant, under a new secret, and one volume on its device.
///
/// It makes the directory and the store key's file if needed, and replaces nothing.
pub fn provision(config: &Config, tenant: &str, volume: &Volume) -> Result<(), StoreError> {
    let store = &config.store;
    let catalog = Catalog::generate(tenant, volume)
        .map_err(|error| StoreError::Catalog(store.join(CATALOG_FILE), error))?;
    files::ensure_dir(store, 0o700)?;
    receipts::prepare(store)?;
    config.store_key.create_if_missing()?;
    create_catalog(store, &catalog, &config.store_key.load()?)?;
    Audit::new(store).require(Caller::here(Role::Admin), Event::Created { volume: volume.id })
}

/// A store's catalog, and the sole right to change it.
pub struct CatalogFile {
    path: PathBuf,
    store_key: Key,
    pub(crate) catalog: Catalog,
    pub(crate) revision: u64,
    pub(crate) audit: Arc<Audit>,
    _lock: File,
}

impl CatalogFile {
    /// Blocks for up to 5 s while a broker, or another tool, has the store.
    pub fn lock(config: &Config) -> Result<Self, StoreError> {
        let (path, _lock) = (config.store.join(CATALOG_FILE), lock(&config.store)?);
        let (catalog, store_key) = read_catalog(config)?;
        let audit = Arc::new(Audit::new(&config.store));
        Ok(Self { path, store_key, catalog, audit, revision: u64::from_le_bytes(random_bytes()), _lock })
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
        caller: Caller,
        volume: VolumeId,
        host: Nqn,
        rule: Option<HostRule>,
    ) -> Result<(), StoreError> {
        let name = rule.as_ref().map_or("unlisted", HostRule::name);
        let event = Event::HostChanged { volume, host: host.to_string(), rule: name };
        self.change(caller, event, |catalog| catalog.set_host(volume, host, rule)).inspect_err(|error| {
            self.audit.note_refusal(Refusal::of(caller, "change hosts", Causes(error)), 0)
        })
    }

    /// The record comes first, so that no crash can leave a change without one.
    fn change(
        &mut self,
        caller: Caller,
        event: Event,
        edit: impl FnOnce(&mut Catalog) -> Result<(), CatalogError>,
    ) -> Result<(), StoreError> {
        let mut changed = self.catalog.clone();
        edit(&mut changed).map_err(|error| StoreError::Catalog(self.path.clone(), error))?;
        self.audit.require(caller, event)?;
        files::replace(&self.path, &seal(&changed, &self.store_key))?;
        (self.catalog, self.revision) = (changed, u64::from_le_bytes(random_bytes()));
        Ok(())
    }
}

/// What a store holds, for tools on the broker's machine. Reading it changes nothing, and it may be in use.
pub struct Snapshot {
    store: PathBuf,
    catalog: Catalog,
}

impl Snapshot {
    /// Reads the store.
    pub fn read(config: &Config) -> Result<Self, StoreError> {
        read_catalog(config).map(|(catalog, _)| Self { catalog, store: config.store.clone() })
    }

    /// The volumes that need a key which is in no backup.
    pub fn unsaved(&self) -> BTreeSet<VolumeId> {
        receipts::unsaved(&self.store, &self.catalog)
    }

    /// Every volume.
    pub fn volumes(&self) -> Vec<Volume> {
        self.catalog.volumes().cloned().collect()
    }

    /// The keys of a volume.
    pub fn keys(&self, volume: VolumeId) -> Option<VolumeKeys> {
        self.catalog.keys(volume)
    }

    /// The secret in a device's anchor. No data key follows from it, and it lets a disk outlive its anchor.
    pub fn anchor_secret(&self, device: DeviceId) -> Option<Key> {
        self.catalog.anchor_secret(device)
    }
}

fn unreadable(store: &Path, path: &Path, error: io::Error) -> StoreError {
    match error.kind() {
        ErrorKind::NotFound => StoreError::Missing(store.into()),
        _ => StoreError::Read(path.into(), error),
    }
}

pub(crate) fn lock(store: &Path) -> Result<File, StoreError> {
    let lock = File::open(store).map_err(|error| unreadable(store, store, error))?;
    hazel_service::lock(&lock, store)?;
    Ok(lock)
}

/// The catalog, and the store key that opened it.
pub(crate) fn read_catalog(config: &Config) -> Result<(Catalog, Key), StoreError> {
    let path = config.store.join(CATALOG_FILE);
    let sealed = files::read_secret(&path, envelope::MAX_LEN)
        .map_err(|error| unreadable(&config.store, &path, error))?;
    let store_key = config.store_key.load()?;
    let catalog = Envelope::Catalog { store_key: &store_key }.open(&sealed, Catalog::decode);
    Ok((catalog.map_err(|error| StoreError::Unreadable(path, error))?, store_key))
}

pub(crate) fn create_catalog(store: &Path, catalog: &Catalog, store_key: &Key) -> Result<(), FileError> {
    files::create(&store.join(CATALOG_FILE), &seal(catalog, store_key), 0o600)
}

fn seal(catalog: &Catalog, store_key: &Key) -> Vec<u8> {
    let envelope = Envelope::Catalog { store_key };
    let sealed = envelope.seal(&catalog.encode());
    let opens = envelope.open(&sealed, Catalog::decode).is_ok_and(|read| read == *catalog);
    assert!(opens && sealed.len() <= envelope::MAX_LEN, "the only copy of the keys must stay readable");
    sealed
}
