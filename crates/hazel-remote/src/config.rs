//! The settings in `remote.toml`.

use std::num::NonZero;
use std::path::{Path, PathBuf};

use hazel_control::IdentityConfig;
use hazel_control::admin::Socket;
use hazel_service::config::{self, ConfigError};
use hazel_service::{Address, Size, WorkerCount};
use hazel_store::{Budgets, Gather};
use serde::{Deserialize, Serialize};

/// The storage server's settings.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Config {
    /// Where the daemon answers `hazel-local`.
    pub listen: Address,
    /// The address that gateways are told to dial.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub advertise: Option<Address>,
    /// Where it answers HTTP with its metrics and health.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub metrics: Option<Address>,
    /// Where `hazel-kbs` is.
    pub kbs: Vec<Address>,
    /// The first untrusted file, block device or NVMe namespace.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub disk: Option<PathBuf>,
    /// The trusted file that tells whether that disk is the latest.
    pub anchor: PathBuf,
    /// A trusted directory with an anchor, and a link, for each disk that was added.
    #[serde(rename = "shelf")]
    pub pool_dir: PathBuf,
    /// Whether the anchors could be rolled back too, so that only what the broker has witnessed is safe. If not set,
    /// that is so on a machine with a key of its own but no key directory.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub wait_for_witness: Option<bool>,
    /// Memory for each disk's cached set sectors. Each MiB covers 96 MiB of data, or 224 on the `inline` layout.
    #[serde(default = "default_cache")]
    cache_budget: Size,
    /// Memory for changes that await a checkpoint.
    #[serde(default = "default_pending")]
    pending_budget: Size,
    /// How much the gatherer may rewrite each second. Zero turns it off.
    #[serde(default = "default_refresh_rate")]
    refresh_rate: Size,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) workers: Option<WorkerCount>,
    /// What the server proves itself with.
    pub identity: IdentityConfig,
    #[serde(skip)]
    admin_socket: Option<Socket>,
    #[serde(skip)]
    file: Option<PathBuf>,
}

fn default_cache() -> Size {
    Size::new(128 << 20)
}

fn default_pending() -> Size {
    Size::new(64 << 20)
}

fn default_refresh_rate() -> Size {
    Size::new(8 << 20)
}

impl Config {
    /// These settings, no disk, and the defaults for the rest. Anchors go into the directory `trusted`.
    pub fn new(listen: Address, kbs: Vec<Address>, trusted: &Path, identity: IdentityConfig) -> Self {
        Self {
            listen,
            advertise: None,
            metrics: None,
            kbs,
            disk: None,
            anchor: trusted.join("anchor"),
            pool_dir: trusted.join("disks"),
            wait_for_witness: None,
            admin_socket: None,
            file: None,
            cache_budget: default_cache(),
            pending_budget: default_pending(),
            refresh_rate: default_refresh_rate(),
            workers: None,
            identity,
        }
    }

    /// Reads a configuration file. Relative paths in it start at the file's directory.
    pub fn load(path: &Path) -> Result<Self, ConfigError> {
        Ok(config::load::<Self>(path)?.resolve(path))
    }

    /// Where these settings point, given that they were written in `config_file`.
    #[must_use]
    pub fn resolve(&self, config_file: &Path) -> Self {
        Self {
            disk: self.disk.as_ref().map(|disk| config::resolve(config_file, disk)),
            anchor: config::resolve(config_file, &self.anchor),
            pool_dir: config::resolve(config_file, &self.pool_dir),
            identity: self.identity.resolve(config_file),
            admin_socket: Socket::of(config_file).ok(),
            file: Some(config_file.into()),
            ..self.clone()
        }
    }

    /// Where this machine reaches the server. It follows from the file that these settings were loaded from.
    pub fn admin_socket(&self) -> Option<&Socket> {
        self.admin_socket.as_ref()
    }

    /// What their file has now.
    pub(crate) fn reloaded(&self) -> Result<Self, ConfigError> {
        self.file.as_deref().map_or_else(|| Ok(self.clone()), Self::load)
    }

    /// These settings, with the first disk where their file has it now. `hazelctl disk online` changes that.
    pub(crate) fn with_current_disk(&self) -> Result<Self, ConfigError> {
        let current = self.file.as_deref().filter(|file| file.exists()).map(Self::load).transpose()?;
        Ok(Self { disk: current.map_or_else(|| self.disk.clone(), |it| it.disk), ..self.clone() })
    }

    pub(crate) fn waits_for_witness(&self) -> bool {
        self.wait_for_witness
            .unwrap_or(self.identity.machine_key.is_some() && self.identity.key_directory().is_none())
    }

    pub(crate) fn budgets(&self) -> Budgets {
        let bytes = |size: Size| usize::try_from(size.bytes()).unwrap_or(usize::MAX);
        let gather = NonZero::new(self.refresh_rate.bytes()).map(Gather::at);
        // A checkpoint asks at once for about as much memory as was pending. A small machine that is its own host has
        // little that is not dirty, and its kernel would kill a process for that.
        let pending = hazel_service::affordable(bytes(self.pending_budget).saturating_mul(4)) / 4;
        Budgets { cache: bytes(self.cache_budget), pending, gather }
    }
}
