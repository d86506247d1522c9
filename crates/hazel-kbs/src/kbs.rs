//! The broker over its store directory.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use hazel_control::admin::Socket;
use hazel_control::{
    BrokerBackend, BrokerError, Caller, HostLists, Identity, Refusal, RefusalLimit, Role, Volume,
};
use hazel_core::{DeviceId, Lease, VolumeId, VolumeKeys, random_bytes};
use hazel_nvmf::Nqn;
use hazel_nvmf::target::HostRule;
use hazel_service::{Causes, RateLimit, Shutdown};
use parking_lot::{Mutex, RwLock};

use crate::audit::{Audit, Event};
use crate::catalog_file::CATALOG_FILE;
use crate::sled_store::SledStore;
use crate::{CatalogFile, Config, Leases, StoreError, receipts};

const LEASES_DIR: &str = "leases";

static FAILED_LEASES: RateLimit = RateLimit::new();

/// A running broker. Serve it over gRPC, or hand it to [`hazel_control::Broker::in_process`].
pub struct Kbs {
    store: PathBuf,
    audit: Arc<Audit>,
    refusals: RefusalLimit,
    leases: Mutex<Leases<SledStore, SystemRandom>>,
    /// Last, so that its lock is released after the lease database has closed.
    file: RwLock<CatalogFile>,
}

type SystemRandom = fn() -> [u8; 16];

impl Kbs {
    /// Opens a store, blocking for up to 5 s while another broker has it. This needs no free space:
    /// without any, volumes and keys are served, and leases follow once there is room.
    pub fn open(config: &Config) -> Result<Self, StoreError> {
        let (store, file) = (config.store.clone(), CatalogFile::lock(config)?);
        let unsaved = receipts::unsaved(&store, &file.catalog);
        for volume in file.catalog.volumes().filter(|volume| unsaved.contains(&volume.id)) {
            tracing::warn!(volume = ?volume.name, "its key is in no backup; make one with `hazelctl backup`");
        }
        let records = SledStore::new(store.join(LEASES_DIR));
        let leases = Leases::start(records, random_bytes as SystemRandom, config.lease_size);
        let audit = file.audit.clone();
        audit.note(Caller::here(Role::Kbs), Event::Started);
        Ok(Self {
            store,
            audit,
            refusals: RefusalLimit::default(),
            leases: Mutex::new(leases),
            file: RwLock::new(file),
        })
    }

    /// Answers operators on this machine, on the current tokio runtime, until `shutdown`. It never returns, so
    /// that it can run beside a service without ending it.
    pub async fn serve_operators<T>(self: Arc<Self>, identity: &Identity, shutdown: &Shutdown) -> T {
        // Whoever took the socket's name must not be able to keep the volumes down.
        if let Err(error) =
            async { operators_socket(&self.store)?.serve_broker(identity, self, shutdown).await }.await
        {
            tracing::warn!(%error, "cannot open the broker's admin socket, so hosts cannot be changed while it runs");
        }
        std::future::pending().await
    }

    /// Records an outcome before the caller learns of it.
    fn audited<T>(
        &self,
        caller: Caller,
        action: &'static str,
        outcome: Result<T, BrokerError>,
        event: impl FnOnce(&T) -> Event,
    ) -> Result<T, BrokerError> {
        match &outcome {
            Ok(granted) => self.audit.note(caller, event(granted)),
            Err(error) => {
                let refusal = Refusal::of(caller, action, error);
                if let Some(suppressed) = self.refusals.admit(&refusal) {
                    self.audit.note_refusal(refusal, suppressed);
                }
            }
        }
        outcome
    }

    fn take_lease(&self, device: DeviceId) -> Result<Lease, BrokerError> {
        if !self.file.read().catalog.volumes().any(|volume| volume.device == device) {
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
}

/// Where the broker that has `store` answers operators.
pub fn operators_socket(store: &Path) -> std::io::Result<Socket> {
    Socket::of(&store.join(CATALOG_FILE))
}

impl BrokerBackend for Kbs {
    fn volumes(&self) -> Result<Vec<Volume>, BrokerError> {
        Ok(self.file.read().volumes())
    }

    fn unsaved_volumes(&self) -> Result<BTreeSet<VolumeId>, BrokerError> {
        Ok(receipts::unsaved(&self.store, &self.file.read().catalog))
    }

    fn volume_keys(&self, caller: Caller, volume: VolumeId) -> Result<VolumeKeys, BrokerError> {
        let keys = self.file.read().catalog.keys(volume);
        let keys = keys.ok_or_else(|| BrokerError::Refused(format!("there is no volume {volume}")));
        self.audited(caller, "get volume keys", keys, |_| Event::KeysReleased { volume })
    }

    fn lease(&self, caller: Caller, device: DeviceId) -> Result<Lease, BrokerError> {
        self.audited(caller, "take leases", self.take_lease(device), |lease| Event::Leased {
            device,
            lease: lease.id,
            counters: lease.counters.len(),
        })
    }

    fn return_lease(&self, caller: Caller, rest: Lease) -> Result<(), BrokerError> {
        let event = Event::LeaseReturned { lease: rest.id, counters: rest.counters.len() };
        let mut leases = self.leases.lock();
        if !leases.is_open(rest.id) {
            return Ok(());
        }
        let outcome = leases.give_back(rest);
        drop(leases);
        self.audited(caller, "return leases", outcome, |()| event)
    }

    fn hosts(&self, known_revision: Option<u64>) -> Result<Option<HostLists>, BrokerError> {
        let file = self.file.read();
        Ok((known_revision != Some(file.revision)).then(|| file.hosts()))
    }

    fn set_host(
        &self,
        caller: Caller,
        volume: VolumeId,
        host: Nqn,
        rule: Option<HostRule>,
    ) -> Result<(), BrokerError> {
        let name = rule.as_ref().map_or("unlisted", HostRule::name);
        let outcome = self.file.write().set_host(caller, volume, host.clone(), rule);
        outcome.map_err(|error| BrokerError::Refused(Causes(&error).to_string()))?;
        tracing::info!(%volume, ?host, rule = name, "set a host's rule");
        Ok(())
    }

    fn note_refusal(&self, refusal: Refusal, suppressed: u64) {
        self.audit.note_refusal(refusal, suppressed);
    }
}
