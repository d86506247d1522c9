//! The settings in `remote.toml`.

use std::num::NonZero;
use std::path::{Path, PathBuf};

use hazel_control::IdentityPaths;
use hazel_service::config::{self, ConfigError};
use hazel_service::{Address, Size, WorkerCount};
use hazel_store::{Budgets, Refresh};
use serde::{Deserialize, Serialize};

/// The storage server's settings.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct Config {
    /// Where the daemon answers `hazel-local`.
    pub listen: Address,
    /// The untrusted file, block device or NVMe namespace.
    pub disk: PathBuf,
    /// The trusted file that tells whether the disk is the latest.
    pub anchor: PathBuf,
    /// Memory for cached set sectors. Each MiB covers 144 MiB of data, or 336 on the `inline` layout.
    #[serde(default = "default_cache")]
    cache_budget: Size,
    /// Memory for changes that await a checkpoint.
    #[serde(default = "default_pending")]
    pending_budget: Size,
    /// On the `inline` layout, how much the refresher may rewrite each second. Zero turns it off.
    #[serde(default = "default_refresh_rate")]
    refresh_rate: Size,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) workers: Option<WorkerCount>,
    pub(crate) identity: IdentityPaths,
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
    /// These settings, and the defaults for the rest.
    pub fn new(listen: Address, disk: PathBuf, anchor: PathBuf, identity: IdentityPaths) -> Self {
        Self {
            listen,
            disk,
            anchor,
            cache_budget: default_cache(),
            pending_budget: default_pending(),
            refresh_rate: default_refresh_rate(),
            workers: None,
            identity,
        }
    }

    /// Reads a configuration file. Relative paths in it start at the file's directory.
    pub fn load(path: &Path) -> Result<Self, ConfigError> {
        let written: Self = config::load(path)?;
        Ok(Self {
            disk: config::resolve(path, &written.disk),
            anchor: config::resolve(path, &written.anchor),
            identity: written.identity.resolve(path),
            ..written
        })
    }

    pub(crate) fn budgets(&self) -> Budgets {
        let bytes = |size: Size| usize::try_from(size.bytes()).unwrap_or(usize::MAX);
        // One checkpoint thread feeds the hashers, and a few of them keep up with it.
        let hashers = std::thread::available_parallelism().map_or(1, |cores| cores.get().div_ceil(8).min(4));
        let refresh = NonZero::new(self.refresh_rate.bytes()).map(Refresh::at);
        Budgets { cache: bytes(self.cache_budget), pending: bytes(self.pending_budget), hashers, refresh }
    }
}
