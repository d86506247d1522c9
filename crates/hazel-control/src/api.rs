//! The key broker's API in Rust's terms, the same on both sides of any connection.

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::sync::Arc;

use hazel_core::{DeviceId, Lease, LeaseError, Protection, VolumeId, VolumeKeys};
use hazel_nvmf::Nqn;
use hazel_nvmf::target::HostRule;

use crate::{HostLists, Refusal, Role};

/// What the broker knows of a volume, apart from its keys.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Volume {
    /// Never changes, and is never reused.
    pub id: VolumeId,
    /// What people call it.
    pub name: String,
    /// The device that stores it.
    pub device: DeviceId,
    /// Its size in bytes, as the tenant sees it.
    pub size: u64,
    /// What it is protected against.
    pub protection: Protection,
    /// Whether every write is treated as FUA.
    pub strict: bool,
}

/// Who makes a call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Caller {
    /// What it has proved itself to be.
    pub role: Role,
    /// Absent for a caller on the same machine that used no port.
    pub address: Option<SocketAddr>,
}

impl Caller {
    /// A caller in this process.
    pub const fn here(role: Role) -> Self {
        Self { role, address: None }
    }
}

/// Why a call to the broker failed. The texts are safe to log.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum BrokerError {
    /// No answer came. Trying again may work.
    #[error("the key broker is unreachable: {0}")]
    Unreachable(String),
    /// The broker cannot write to its store, as on a full file system. Trying again may work.
    #[error("the key broker cannot record a lease: {0}")]
    NotRecorded(String),
    /// The answer was no, or made no sense, or one side does not accept the other's certificate.
    #[error("the key broker refused: {0}")]
    Refused(String),
}

impl From<BrokerError> for LeaseError {
    fn from(error: BrokerError) -> Self {
        match error {
            BrokerError::Unreachable(cause) => Self::Unreachable(cause),
            BrokerError::NotRecorded(cause) => Self::NotRecorded(cause),
            BrokerError::Refused(cause) => Self::Refused(cause),
        }
    }
}

/// The broker itself, behind any check of who is calling. Its methods may block.
pub trait BrokerBackend: Send + Sync + 'static {
    /// Every volume.
    fn volumes(&self) -> Result<Vec<Volume>, BrokerError>;

    /// The volumes that need a key which is in no backup.
    fn unsaved_volumes(&self) -> Result<BTreeSet<VolumeId>, BrokerError>;

    /// The keys of one volume.
    fn volume_keys(&self, caller: Caller, volume: VolumeId) -> Result<VolumeKeys, BrokerError>;

    /// Counters of `device` that nobody has used.
    fn lease(&self, caller: Caller, device: DeviceId) -> Result<Lease, BrokerError>;

    /// Ends a lease and frees its unused `rest`. An unknown or ended lease is ignored.
    fn return_lease(&self, caller: Caller, rest: Lease) -> Result<(), BrokerError>;

    /// The hosts of every volume, unless they still have the revision that the caller knows.
    fn hosts(&self, known_revision: Option<u64>) -> Result<Option<HostLists>, BrokerError>;

    /// Durably sets a host's rule, or takes it away.
    fn set_host(
        &self,
        caller: Caller,
        volume: VolumeId,
        host: Nqn,
        rule: Option<HostRule>,
    ) -> Result<(), BrokerError>;

    /// Hears of what was turned away before it reached the methods above, as far as a [`RefusalLimit`](crate::RefusalLimit) lets it.
    fn note_refusal(&self, refusal: Refusal, suppressed: u64);
}

/// Calls the backend on a thread that may block.
pub(crate) async fn call_blocking<T: Send + 'static>(
    backend: &Arc<dyn BrokerBackend>,
    call: impl FnOnce(&dyn BrokerBackend) -> Result<T, BrokerError> + Send + 'static,
) -> Result<T, BrokerError> {
    let backend = backend.clone();
    tokio::task::spawn_blocking(move || call(&*backend))
        .await
        .unwrap_or_else(|_| Err(BrokerError::Unreachable("it is stopping".into())))
}
