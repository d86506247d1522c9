//! The catalog in its store, under the store key.

use std::io;
use std::sync::Arc;

use hazel_catalog::Catalog;
use hazel_control::{EnvelopeError, Progress, Record};
use hazel_core::Key;
use parking_lot::Mutex;
use tokio::sync::watch;

use crate::catalog_log::{Log, LogKeys};
use crate::store::{Appended, MAX_CATALOG_LEN, Stamp, Store, Stored, Urgency};
use crate::{Config, StoreError};

/// How often a catalog is read again that changes under the reader.
const READ_ATTEMPTS: usize = 32;

pub(crate) struct Vault {
    store: Arc<dyn Store>,
    keys: LogKeys,
    newest: watch::Sender<Arc<Known>>,
    /// Held while `newest` is brought into line with the store, by a read or by a write.
    updating: Mutex<()>,
    /// In the machine's key directory, the serial of the catalog's last restriction. It shows that an old copy lacks one.
    restrictions: Option<Record>,
}

/// One state of the store.
struct Known {
    stamp: Stamp,
    log: Log,
    /// The log's, and suspended if that lacks a restriction.
    catalog: Arc<Catalog>,
}

impl Known {
    fn new(stamp: Stamp, log: Log, restrictions: Option<&Record>) -> io::Result<Arc<Self>> {
        let mut catalog = Catalog::clone(&log.catalog);
        if let Some(record) = restrictions {
            catalog.await_restriction(record.read()?.number);
        }
        Ok(Self { stamp, log, catalog: catalog.into() }.into())
    }
}

fn load(store: &dyn Store) -> Result<Stored, StoreError> {
    store.load().map_err(|error| store.failed(error))?.ok_or_else(|| StoreError::Missing(store.name()))
}

/// A reader has no lock, and may meet a write half-way. So damage counts only once the same bytes were read twice.
fn open_log(store: &dyn Store, keys: &LogKeys, mut stored: Stored) -> Result<(Stamp, Log), StoreError> {
    let mut attempts = 1..READ_ATTEMPTS;
    loop {
        let error = match Log::open(keys, &stored.bytes, stored.committed) {
            Ok(log) => return Ok((stored.stamp, log)),
            Err(error) => error,
        };
        let again = load(store)?;
        if again.bytes == stored.bytes || matches!(error, EnvelopeError::NewerVersion(_)) {
            return Err(StoreError::Unreadable(store.name(), error));
        }
        attempts.next().ok_or_else(|| store.failed(io::Error::other("it changes too fast to be read")))?;
        stored = again;
    }
}

fn check_len(log: &Log, max_len: u64) -> io::Result<()> {
    (log.text_len() <= max_len).then_some(()).ok_or_else(|| io::Error::other("the new catalog is too large"))
}

/// Returns nothing if the store's catalog no longer has the stamp `old`.
fn rewrite(
    store: &dyn Store,
    keys: &LogKeys,
    old: Stamp,
    catalog: Arc<Catalog>,
    max_len: u64,
    urgency: Urgency,
) -> io::Result<Option<(Stamp, Log)>> {
    let (log, bytes) =
        Log::whole(keys, catalog).ok_or_else(|| io::Error::other("the new catalog would not open again"))?;
    check_len(&log, max_len)?;
    Ok(store.replace(old, &bytes, urgency)?.map(|stamp| (stamp, log)))
}

fn raise(record: &Record, number: u64) -> io::Result<()> {
    if record.read()?.number < number {
        record.write(Progress { number, ..Progress::default() })?;
        record.file.sync_data()?;
    }
    Ok(())
}

impl Vault {
    pub(crate) fn open(store: Arc<dyn Store>, config: &Config) -> Result<Self, StoreError> {
        let (stored, failed) = (load(&*store)?, |error| store.failed(error));
        let keys = LogKeys::new(config.store_key.load().map_err(StoreError::Key)?);
        let restrictions =
            config.identity.key_directory().map(|keys| keys.record("catalog")).transpose().map_err(failed)?;
        let (stamp, log) = open_log(&*store, &keys, stored)?;
        let newest = watch::Sender::new(Known::new(stamp, log, restrictions.as_ref()).map_err(failed)?);
        Ok(Self { store, keys, newest, updating: Mutex::default(), restrictions })
    }

    /// Gives a store its first catalog.
    pub(crate) fn create(store: &dyn Store, key: &Key, catalog: &Catalog) -> Result<(), StoreError> {
        let (keys, catalog) = (LogKeys::new(key.clone()), catalog.clone().into());
        let written = rewrite(store, &keys, Stamp::NONE, catalog, MAX_CATALOG_LEN, Urgency::Admin);
        written
            .map_err(|error| store.failed(error))?
            .map(drop)
            .ok_or_else(|| StoreError::Exists(store.name()))
    }

    fn known(&self) -> Arc<Known> {
        self.newest.borrow().clone()
    }

    /// The catalog, as new as the store's was when this call began.
    pub(crate) fn current(&self) -> Result<(Stamp, Arc<Catalog>), StoreError> {
        let stamp = || self.store.stamp().map_err(|error| self.store.failed(error));
        if stamp()? != self.known().stamp {
            // It may be this broker's own write, which needs no reading.
            let _alone = self.updating.lock();
            self.read_if_changed(stamp()?)?;
        }
        let known = self.known();
        Ok((known.stamp, known.catalog.clone()))
    }

    fn read_if_changed(&self, stamp: Stamp) -> Result<(), StoreError> {
        let (known, store, failed) = (self.known(), &*self.store, |error| self.store.failed(error));
        if stamp != known.stamp {
            let added = store.load_added(known.stamp, stamp, known.log.end.len).map_err(failed)?;
            let (stamp, log) = match added.and_then(|bytes| known.log.extended(&self.keys, &bytes)) {
                Some(log) => (stamp, log),
                None => open_log(store, &self.keys, load(store)?)?,
            };
            self.newest.send_replace(Known::new(stamp, log, self.restrictions.as_ref()).map_err(failed)?);
        }
        Ok(())
    }

    /// The last one that was read.
    pub(crate) fn cached(&self) -> Arc<Catalog> {
        self.known().catalog.clone()
    }

    /// Resolves once this broker has made or read a change after this call.
    pub(crate) fn changed(&self) -> impl Future<Output = ()> + Send + use<> {
        let mut changes = self.newest.subscribe();
        async move { hazel_service::changed(&mut changes).await }
    }

    /// Looks for other brokers' changes. A store that does not answer counts as one, so that those who wait hear of it.
    pub(crate) fn poll(&self) {
        if let Err(error) = self.current() {
            tracing::debug!(%error, "cannot look for changes to the catalog");
            self.newest.send_modify(|_| {});
        }
    }

    /// Stores the records in which `catalog` differs. Returns `false` if the store's no longer has the stamp `old`.
    pub(crate) fn replace(
        &self,
        old: Stamp,
        catalog: Catalog,
        max_len: u64,
        urgency: Urgency,
    ) -> Result<bool, StoreError> {
        let (_alone, catalog) = (self.updating.lock(), Arc::new(catalog));
        let written =
            self.write(old, &catalog, max_len, urgency).map_err(|error| self.store.failed(error))?;
        let Some((stamp, log)) = written else { return Ok(false) };
        self.record_restriction(&catalog);
        self.newest.send_replace(Known { stamp, log, catalog }.into());
        Ok(true)
    }

    fn record_restriction(&self, durable: &Catalog) {
        if let Some(record) = &self.restrictions
            && let Err(error) = raise(record, durable.last_restriction)
        {
            tracing::warn!(%error, path = ?record.path, "cannot record that an older catalog would lack a restriction");
        }
    }

    fn write(
        &self,
        old: Stamp,
        catalog: &Arc<Catalog>,
        max_len: u64,
        urgency: Urgency,
    ) -> io::Result<Option<(Stamp, Log)>> {
        let known = self.known();
        if known.stamp != old {
            return Ok(None);
        }
        if let Some((log, entry)) = known.log.followed_by(&self.keys, catalog.clone()) {
            check_len(&log, max_len)?;
            match self.store.append(old, &known.log.end, &entry)? {
                Appended::Done(stamp) => return Ok(Some((stamp, log))),
                Appended::Outdated => return Ok(None),
                Appended::NeedsRewrite => {}
            }
        }
        rewrite(&*self.store, &self.keys, old, catalog.clone(), max_len, urgency)
    }

    /// Erases the keys that changes have destroyed. The caller has the right to change the store.
    pub(crate) fn erase_destroyed_keys(&self) -> Result<(), StoreError> {
        let _alone = self.updating.lock();
        let known = self.known();
        if known.log.unerased.is_empty() {
            return Ok(());
        }
        match self.store.erase(known.stamp, &known.log.end, &known.log.unerased) {
            Ok(true) => {
                let log = Log::clone(&known.log).erased();
                self.newest
                    .send_replace(Known { stamp: known.stamp, log, catalog: known.catalog.clone() }.into());
                Ok(())
            }
            // A new log has no old records.
            Ok(false) => self.rewrite_unchanged(&known),
            Err(error) => self.rewrite_unchanged(&known).map_err(|_| self.store.failed(error)),
        }
    }

    /// Migrates format 1, and finishes what a crash has interrupted. The caller has the right to change the store.
    pub(crate) fn repair(&self) -> Result<(), StoreError> {
        let alone = self.updating.lock();
        let known = self.known();
        if known.log.needs_rewrite {
            return self.rewrite_unchanged(&known);
        }
        drop(alone);
        self.erase_destroyed_keys()
    }

    /// If another broker was faster, the next read of the store finds what is left to do.
    fn rewrite_unchanged(&self, known: &Known) -> Result<(), StoreError> {
        let written = rewrite(
            &*self.store,
            &self.keys,
            known.stamp,
            known.log.catalog.clone(),
            u64::MAX,
            Urgency::Admin,
        );
        if let Some((stamp, log)) = written.map_err(|error| self.store.failed(error))? {
            self.record_restriction(&log.catalog);
            self.newest.send_replace(Known { stamp, log, catalog: known.catalog.clone() }.into());
        }
        Ok(())
    }
}
