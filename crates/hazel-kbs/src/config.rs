//! The settings in `kbs.toml`.

use std::path::{Path, PathBuf};

use hazel_control::IdentityPaths;
use hazel_service::Address;
use hazel_service::config::{self, ConfigError};
use serde::{Deserialize, Serialize};

use crate::{LeaseSize, StoreKey};

/// The broker's settings.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Config {
    /// Where the daemon answers gRPC.
    pub listen: Address,
    /// The directory that [`provision`](crate::provision) made.
    pub store: PathBuf,
    /// Counters in a lease. Tests lower it, so that leases run out.
    #[serde(default, skip_serializing_if = "LeaseSize::is_default")]
    pub lease_size: LeaseSize,
    /// What the store's secrets are encrypted under.
    pub store_key: StoreKey,
    /// The broker's certificate.
    pub identity: IdentityPaths,
}

impl Config {
    /// Reads a configuration file. Relative paths in it start at the file's directory.
    pub fn load(path: &Path) -> Result<Self, ConfigError> {
        Ok(config::load::<Self>(path)?.resolve(path))
    }

    /// Where these settings point, given that they were written in `config_file`.
    #[must_use]
    pub fn resolve(&self, config_file: &Path) -> Self {
        Self {
            store: config::resolve(config_file, &self.store),
            store_key: self.store_key.resolve(config_file),
            identity: self.identity.resolve(config_file),
            ..self.clone()
        }
    }
}
