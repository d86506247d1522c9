//! The settings in `kbs.toml`.

use std::num::NonZero;
use std::path::{Path, PathBuf};
use std::time::Duration;

use hazel_control::admin::Socket;
use hazel_control::{IdentityConfig, KeySource, etcd};
use hazel_service::config::{self, BadSetting, ConfigError};
use hazel_service::{Address, Size};
use serde::{Deserialize, Serialize};

use crate::LeaseSize;

const YEAR: NonZero<u32> = NonZero::new(365 * 86_400).expect("it is not zero");

const AUDIT_BUDGET: u64 = 128 << 20;
const LEAST_AUDIT_BUDGET: u64 = 64 << 10;

/// The broker's settings.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Config {
    /// Where the daemon answers gRPC.
    pub listen: Address,
    /// Where it answers HTTP with its metrics and health.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub metrics: Option<Address>,
    #[serde(default)]
    pub(crate) store: StoreKind,
    /// Where the embedded store is.
    pub directory: PathBuf,
    /// Counters in a lease. Tests lower it, so that leases run out.
    #[serde(default, skip_serializing_if = "LeaseSize::is_default")]
    pub(crate) lease_size: LeaseSize,
    #[serde(default = "a_year")]
    pub(crate) certificate_seconds: NonZero<u32>,
    /// How much of etcd the audit trail may take.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    audit_budget: Option<Size>,
    /// What the store's secrets are encrypted under.
    pub store_key: KeySource,
    /// What the broker proves itself with.
    pub identity: IdentityConfig,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) etcd: Option<etcd::Config>,
    #[serde(skip)]
    admin_socket: Option<Socket>,
    #[serde(skip)]
    file: Option<PathBuf>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum StoreKind {
    #[default]
    Sled,
    Etcd,
}

fn a_year() -> NonZero<u32> {
    YEAR
}

impl Config {
    /// These settings, and the defaults for the rest. With `etcd`, that is the store.
    pub fn new(
        listen: Address,
        directory: PathBuf,
        store_key: KeySource,
        identity: IdentityConfig,
        etcd: Option<etcd::Config>,
    ) -> Self {
        Self {
            listen,
            metrics: None,
            store: if etcd.is_some() { StoreKind::Etcd } else { StoreKind::Sled },
            directory,
            lease_size: LeaseSize::default(),
            certificate_seconds: YEAR,
            audit_budget: None,
            store_key,
            identity,
            etcd,
            admin_socket: None,
            file: None,
        }
    }

    /// Reads a configuration file. Relative paths in it start at the file's directory.
    pub fn load(path: &Path) -> Result<Self, ConfigError> {
        let settings = config::load::<Self>(path)?;
        let (key, problem) = match (settings.store, &settings.etcd) {
            (StoreKind::Etcd, None) => ("store", "is etcd, but there is no [etcd] section"),
            (StoreKind::Etcd, Some(etcd)) if etcd.endpoints.is_empty() => {
                ("etcd.endpoints", "has no address")
            }
            _ => return Ok(settings.resolve(path)),
        };
        Err(BadSetting { key, problem: problem.into() }.in_file(path))
    }

    /// Where these settings point, given that they were written in `config_file`.
    #[must_use]
    pub fn resolve(&self, config_file: &Path) -> Self {
        Self {
            directory: config::resolve(config_file, &self.directory),
            store_key: self.store_key.resolve(config_file),
            identity: self.identity.resolve(config_file),
            etcd: self.etcd.as_ref().map(|etcd| etcd.resolve(config_file)),
            admin_socket: Socket::of(config_file).ok(),
            file: Some(config_file.into()),
            ..self.clone()
        }
    }

    /// Where this machine reaches the broker. It follows from the file that these settings were loaded from.
    pub fn admin_socket(&self) -> Option<&Socket> {
        self.admin_socket.as_ref()
    }

    /// Whether several brokers can share its store.
    pub fn is_shared(&self) -> bool {
        self.store == StoreKind::Etcd
    }

    /// What their file has now.
    pub(crate) fn reloaded(&self) -> Result<Self, ConfigError> {
        self.file.as_deref().map_or_else(|| Ok(self.clone()), Self::load)
    }

    pub(crate) fn audit_budget(&self) -> u64 {
        self.audit_budget.map_or(AUDIT_BUDGET, Size::bytes).max(LEAST_AUDIT_BUDGET)
    }

    /// How long a new certificate lasts.
    pub fn certificate_lifetime(&self) -> Duration {
        Duration::from_secs(self.certificate_seconds.get().into())
    }
}
