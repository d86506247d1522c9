//! Where the broker keeps things: a directory of its own, or an etcd cluster that several brokers share.

mod catalog_file;
mod claim;
mod directory;
mod etcd;
mod etcd_trail;
mod file_options;
mod room;
mod sled_leases;

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::ops::Range;
use std::sync::Arc;

use hazel_control::{AuditPage, EnvelopeError, Fingerprint, KeySourceError};
use hazel_service::LockError;

pub(crate) use self::claim::{Claim, Claimant};
pub(crate) use self::room::{Urgency, is_lack_of_space};
use crate::catalog_log::End;
use crate::config::StoreKind;
use crate::{Config, LeaseStore};

const WAY_BACK: &str = "`hazelctl restore` brings the keys back from a backup";
/// As JSON.
pub(crate) const MAX_CATALOG_LEN: u64 = 96 << 20;
/// No disk tears a write this short.
pub(crate) const MAX_RECORD_LEN: usize = 512;

/// Why the broker's store was not made, opened or changed. Most name the store.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum StoreError {
    /// It has no catalog.
    #[error("the key store {0} is missing or empty, and new keys cannot read existing data; {WAY_BACK}")]
    Missing(String),
    /// It has one, and would have been given another.
    #[error("the key store {0} holds a deployment already")]
    Exists(String),
    /// A broker has it.
    #[error("a broker runs on the key store, and has to be stopped first")]
    Served(#[source] LockError),
    /// A tool has it, and will give it back.
    #[error("a command is changing the key store")]
    Busy(#[source] LockError),
    /// The system refuses to lock it.
    #[error(transparent)]
    Lock(#[from] LockError),
    /// The system, or the cluster, has failed.
    #[error("cannot use the key store {0}")]
    Io(String, #[source] io::Error),
    /// The store key is not to be had.
    #[error("cannot get the store key: {}{advice}", hazel_service::Causes(.0), advice = key_advice(.0))]
    Key(KeySourceError),
    /// The catalog does not open.
    #[error("the catalog of the key store {0}: {1}{advice}", advice = advice(.1))]
    Unreadable(String, EnvelopeError),
    /// What would have been done could not be recorded.
    #[error("cannot write to the audit trail of {0}")]
    Audit(String, #[source] io::Error),
}

impl StoreError {
    pub(crate) fn is_for_lack_of_key(&self) -> bool {
        matches!(
            self,
            Self::Unreadable(_, EnvelopeError::WrongSecret(_)) | Self::Key(KeySourceError::Missing(_))
        )
    }
}

fn advice(error: &EnvelopeError) -> String {
    if matches!(error, EnvelopeError::NewerVersion(_)) { String::new() } else { format!("; {WAY_BACK}") }
}

fn key_advice(error: &KeySourceError) -> String {
    if matches!(error, KeySourceError::Missing(_)) {
        format!("; if it is lost, {WAY_BACK}")
    } else {
        String::new()
    }
}

/// Tells one stored catalog from another.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Stamp {
    number: i64,
    /// A cluster that was put back from a copy uses its numbers again, so there each catalog has a random name too.
    name: u128,
    /// In a cluster, the random name of the log, which only a rewrite changes, and its length.
    log: u128,
    len: u64,
}

/// The catalog's log, as a store has it.
pub(crate) struct Stored {
    /// It is no newer than the bytes.
    pub(crate) stamp: Stamp,
    pub(crate) bytes: Vec<u8>,
    /// How many bytes the store itself knows to be whole.
    pub(crate) committed: u64,
}

/// What became of an entry for the catalog's log.
pub(crate) enum Appended {
    Done(Stamp),
    /// The log has another stamp by now. It may have taken the entry all the same.
    Outdated,
    /// The store can take this change only as a new log.
    NeedsRewrite,
}

impl Stamp {
    /// Stands for no catalog.
    pub(crate) const NONE: Self = Self::numbered(0);

    const fn numbered(number: i64) -> Self {
        Self { number, name: 0, log: 0, len: 0 }
    }
}

/// A kind of small record that is kept beside the catalog.
#[derive(Clone, Copy)]
pub(crate) enum Table {
    /// By device: how far its anchor has come.
    Witness,
    /// By volume: what reads and scrubs have found.
    Findings,
}

impl Table {
    fn name(self) -> &'static str {
        match self {
            Self::Witness => "witness",
            Self::Findings => "findings",
        }
    }
}

/// Each method blocks, and each change is durable when it returns.
pub(crate) trait Store: Send + Sync {
    /// What errors call it.
    fn name(&self) -> String;

    /// Whether other brokers may use it too.
    fn is_shared(&self) -> bool;

    /// Takes the right to change it, if only one can have that.
    fn claim(&self, claimant: Claimant) -> Result<Claim, StoreError>;

    /// The same for a tool, which waits for as long as other tools have it.
    fn claim_for_tool(&self) -> Result<Claim, StoreError> {
        loop {
            match self.claim(Claimant::Tool) {
                Err(error @ StoreError::Busy(_)) => tracing::warn!("waiting: {error}"),
                outcome => return outcome,
            }
        }
    }

    /// The stamp of the newest catalog.
    fn stamp(&self) -> io::Result<Stamp>;

    /// The newest catalog, if there is one.
    fn load(&self) -> io::Result<Option<Stored>>;

    /// What other brokers have added, by the stamp `new` at least, to the log of `len` bytes that had the stamp `known`.
    /// It is absent if that log has been replaced.
    fn load_added(&self, _known: Stamp, _new: Stamp, _len: u64) -> io::Result<Option<Vec<u8>>> {
        Ok(None)
    }

    /// Adds an entry to the log that has this stamp and this end.
    fn append(&self, old: Stamp, end: &End, entry: &[u8]) -> io::Result<Appended>;

    /// Overwrites parts of that log with zeroes. Returns `false` if only a new log would do away with them.
    fn erase(&self, stamp: Stamp, end: &End, places: &[Range<u64>]) -> io::Result<bool>;

    /// Replaces the catalog's log, unless that no longer has this stamp. It may say so and have replaced it all the same.
    fn replace(&self, old: Stamp, sealed: &[u8], urgency: Urgency) -> io::Result<Option<Stamp>>;

    /// Moves the catalog out of the way, and says where it went.
    fn set_aside(&self) -> io::Result<String>;

    /// Adds whole lines to the audit trail.
    fn append_audit(&self, lines: &str, urgency: Urgency) -> io::Result<()>;

    fn read_audit(&self, cursor: &[u8]) -> io::Result<AuditPage>;

    /// Drops the oldest records, if the trail has a budget and has outgrown it. Returns how many.
    fn trim_audit(&self) -> io::Result<u64> {
        Ok(0)
    }

    /// Replaces a record, which is empty at first, with one that is no shorter. `next` may be called more than once.
    fn update_record(
        &self,
        table: Table,
        name: &str,
        next: &mut dyn FnMut(&[u8]) -> io::Result<Vec<u8>>,
    ) -> io::Result<()>;

    /// All of a table, by name.
    fn records(&self, table: Table) -> io::Result<BTreeMap<String, Vec<u8>>>;

    /// This need not be durable.
    fn remove_record(&self, table: Table, name: &str) -> io::Result<()>;

    /// Keeps a machine's last heartbeat where every broker sees it. This need not be durable.
    fn put_heartbeat(&self, machine: Fingerprint, heartbeat: Vec<u8>) -> io::Result<()>;

    /// By their machines' keys.
    fn heartbeats(&self) -> io::Result<BTreeMap<String, Vec<u8>>>;

    /// The fingerprints of the keys that are in a backup. They are apart from the catalog, so that a backup needs no
    /// lock and never writes to the only copy of the keys.
    fn receipts(&self) -> io::Result<BTreeSet<String>>;

    fn add_receipts(&self, fingerprints: &BTreeSet<String>) -> io::Result<()>;

    /// Where the broker with this key records its leases.
    fn leases(&self, broker: Fingerprint) -> Box<dyn LeaseStore + Send>;

    /// Deletes all of a store that was only just made.
    fn discard(&self) -> io::Result<()>;

    fn failed(&self, error: io::Error) -> StoreError {
        StoreError::Io(self.name(), error)
    }
}

/// It reads nothing of the store yet.
pub(crate) fn open(config: &Config) -> Result<Arc<dyn Store>, StoreError> {
    let unusable = |error| StoreError::Io("in etcd".into(), error);
    match (config.store, &config.etcd) {
        (StoreKind::Sled, _) => Ok(Arc::new(directory::Directory::new(config.directory.clone()))),
        (StoreKind::Etcd, Some(cluster)) => {
            Ok(Arc::new(etcd::Etcd::new(cluster, config.audit_budget()).map_err(unusable)?))
        }
        (StoreKind::Etcd, None) => Err(unusable(io::Error::other("kbs.toml has no [etcd] section"))),
    }
}
