//! Making a new store.

use std::sync::Arc;

use hazel_catalog::{Catalog, Machine};
use hazel_control::Authority;
use hazel_service::{Failure, files};

use crate::audit::{Actor, Audit};
use crate::event::Event;
use crate::store::{self, Store};
use crate::vault::Vault;
use crate::{Config, StoreError};

/// A new store. Unless it is [kept](Self::keep), dropping this deletes it again.
#[must_use]
pub struct Provisioned(Option<Arc<dyn Store>>);

impl Provisioned {
    /// Durably creates a store whose first members are these. It makes the store key's file if that is missing, and
    /// replaces nothing.
    pub fn create(config: &Config, authority: Authority, machines: Vec<Machine>) -> Result<Self, Failure> {
        let store = store::open(config)?;
        if !config.is_shared() {
            files::create_dir(&config.directory, 0o700)?;
        }
        config.store_key.create_if_missing().map_err(StoreError::Key)?;
        Vault::create(
            &*store,
            &config.store_key.load().map_err(StoreError::Key)?,
            &Catalog::new(authority, machines),
        )?;
        let provisioned = Self(Some(store.clone()));
        Audit::new(store).require(&Actor::owner(), [Event::Created], store::Urgency::Ordinary)?;
        Ok(provisioned)
    }

    /// Keeps the store, now that the rest of its deployment exists.
    pub fn keep(mut self) {
        self.0 = None;
    }
}

impl Drop for Provisioned {
    fn drop(&mut self) {
        if let Some(Err(error)) = self.0.as_ref().map(|store| store.discard()) {
            tracing::warn!(%error, "cannot delete the new key store again");
        }
    }
}
