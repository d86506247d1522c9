//! The catalog in its store, under the store key.

use std::sync::Arc;

use hazel_catalog::Catalog;
use hazel_control::{Envelope, Progress, Record};
use hazel_core::Key;
use parking_lot::Mutex;

use crate::store::{MAX_CATALOG_LEN, Stamp, Store, Urgency};
use crate::{Config, StoreError};

pub(crate) struct Vault {
    store: Arc<dyn Store>,
    key: Key,
    newest: Mutex<(Stamp, Arc<Catalog>)>,
    /// In the machine's key directory, the serial of the catalog's last restriction. It shows that an old copy lacks one.
    restrictions: Option<Record>,
}

fn envelope(key: &Key) -> Envelope<'_> {
    Envelope::new(b"HAZELKBS", "store key", key)
}

fn load(store: &dyn Store) -> Result<(Stamp, Vec<u8>), StoreError> {
    store.load().map_err(|error| store.failed(error))?.ok_or_else(|| StoreError::Missing(store.name()))
}

fn unseal(
    store: &dyn Store,
    key: &Key,
    restrictions: Option<&Record>,
    (stamp, sealed): (Stamp, Vec<u8>),
) -> Result<(Stamp, Arc<Catalog>), StoreError> {
    let opened = envelope(key).open(&sealed, Catalog::decode);
    let mut catalog = opened.map_err(|error| StoreError::Unreadable(store.name(), error))?;
    if let Some(record) = restrictions {
        catalog.await_restriction(record.read().map_err(|error| store.failed(error))?.number);
    }
    Ok((stamp, catalog.into()))
}

fn replace(
    store: &dyn Store,
    key: &Key,
    old: Stamp,
    catalog: &Catalog,
    max_len: usize,
    urgency: Urgency,
) -> Result<Option<Stamp>, StoreError> {
    let (envelope, failed) = (envelope(key), |error| store.failed(error));
    let sealed = envelope.seal(&catalog.encode());
    // It may be the only copy of the keys.
    if sealed.len() > max_len || !envelope.open(&sealed, Catalog::decode).is_ok_and(|read| read == *catalog) {
        return Err(failed(std::io::Error::other("the new catalog is too large, or would not open again")));
    }
    store.replace(old, &sealed, urgency).map_err(failed)
}

fn raise(record: &Record, number: u64) -> std::io::Result<()> {
    if record.read()?.number < number {
        record.write(Progress { number, ..Progress::default() })?;
        record.file.sync_data()?;
    }
    Ok(())
}

impl Vault {
    pub(crate) fn open(store: Arc<dyn Store>, config: &Config) -> Result<Self, StoreError> {
        let stored = load(&*store)?;
        let key = config.store_key.load().map_err(StoreError::Key)?;
        let restrictions = config.identity.key_directory().map(|keys| keys.record("catalog")).transpose();
        let restrictions = restrictions.map_err(|error| store.failed(error))?;
        Ok(Self {
            newest: unseal(&*store, &key, restrictions.as_ref(), stored)?.into(),
            store,
            key,
            restrictions,
        })
    }

    /// Gives a store its first catalog.
    pub(crate) fn create(store: &dyn Store, key: &Key, catalog: &Catalog) -> Result<(), StoreError> {
        replace(store, key, Stamp::NONE, catalog, MAX_CATALOG_LEN, Urgency::Admin)?
            .map(drop)
            .ok_or_else(|| StoreError::Exists(store.name()))
    }

    /// The catalog, as new as the store's was when this call began.
    pub(crate) fn current(&self) -> Result<(Stamp, Arc<Catalog>), StoreError> {
        let stamp = self.store.stamp().map_err(|error| self.store.failed(error))?;
        let mut newest = self.newest.lock();
        if newest.0 != stamp {
            *newest = unseal(&*self.store, &self.key, self.restrictions.as_ref(), load(&*self.store)?)?;
        }
        Ok(newest.clone())
    }

    /// The last one that was read.
    pub(crate) fn cached(&self) -> Arc<Catalog> {
        self.newest.lock().1.clone()
    }

    /// Returns `false` if the store's catalog no longer has the stamp `old`.
    pub(crate) fn replace(
        &self,
        old: Stamp,
        catalog: Catalog,
        max_len: usize,
        urgency: Urgency,
    ) -> Result<bool, StoreError> {
        let stamp = replace(&*self.store, &self.key, old, &catalog, max_len, urgency)?;
        if let Some(record) = self.restrictions.as_ref().filter(|_| stamp.is_some())
            && let Err(error) = raise(record, catalog.last_restriction)
        {
            tracing::warn!(%error, path = ?record.path, "cannot record that an older catalog would lack a restriction");
        }
        Ok(stamp.map(|stamp| *self.newest.lock() = (stamp, catalog.into())).is_some())
    }
}
