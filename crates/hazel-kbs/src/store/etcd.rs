//! The store in an etcd cluster.
//!
//! The catalog may be longer than etcd takes at once, so it is written in pieces under `catalog/NAME/`. A transaction
//! then sets `head` to that random name, unless another broker was faster, and deletes all other pieces.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::SystemTime;

use hazel_control::etcd::{self, Client, Operation};
use hazel_control::{AuditPage, Fingerprint};
use hazel_core::{LeaseId, random_bytes};

use super::etcd_trail::{self, KEY_OVERHEAD, SHARES};
use super::{Claim, Claimant, Stamp, Store, StoreError, Table, Urgency};
use crate::{LeaseRecord, LeaseStore};

const HEAD: &str = "head";
const HEARTBEATS: &str = "heartbeats";
const PIECE_LEN: usize = 256 << 10;
const MAX_OPERATIONS: usize = 100;
const AUDIT_PAGE: i64 = 128;
const WRITES_PER_COMPACTION: u64 = 4096;
/// How often a step is tried while other brokers get in its way.
const ATTEMPTS: usize = 32;

#[derive(Clone)]
pub(super) struct Etcd {
    client: Client,
    prefix: String,
    writes: Arc<AtomicU64>,
    audit_budget: u64,
    /// What this broker has added to the trail since it last measured that.
    unmeasured: Arc<AtomicU64>,
}

/// The bounds of the keys under a name. `0` follows `/`.
fn under(name: &str) -> [String; 2] {
    [format!("{name}/"), format!("{name}0")]
}

fn delete(key: &str) -> Operation {
    Operation::Delete(key.into(), format!("{key}\0"))
}

fn delete_under(name: &str) -> Operation {
    let [start, end] = under(name);
    Operation::Delete(start, end)
}

fn random_name() -> String {
    format!("{:032x}", u128::from_le_bytes(random_bytes()))
}

fn pieces_of(catalog: u128) -> String {
    format!("catalog/{catalog:032x}")
}

fn contended() -> io::Error {
    io::Error::other("other brokers keep changing it")
}

impl Etcd {
    pub(super) fn new(config: &etcd::Config, audit_budget: u64) -> io::Result<Self> {
        Ok(Self {
            client: Client::new(config)?,
            prefix: config.prefix.clone(),
            writes: Arc::default(),
            audit_budget,
            unmeasured: Arc::new((audit_budget / SHARES).into()),
        })
    }

    fn list(&self, name: &str) -> io::Result<Vec<etcd::Entry>> {
        let [start, end] = under(name);
        self.client.range(&start, &end, 0)
    }

    /// The values under a name, by the rest of their keys.
    fn values(&self, name: &str) -> io::Result<BTreeMap<String, Vec<u8>>> {
        let named = |entry: etcd::Entry| Some((entry.key.split_once('/')?.1.into(), entry.value));
        Ok(self.list(name)?.into_iter().filter_map(named).collect())
    }

    fn transact(&self, guard: Option<(&str, i64)>, operations: Vec<Operation>) -> io::Result<Option<i64>> {
        let revision = self.client.transact(guard, operations)?;
        if self.writes.fetch_add(1, Ordering::Relaxed) % WRITES_PER_COMPACTION == WRITES_PER_COMPACTION - 1 {
            revision.inspect(|&revision| self.compact(revision));
        }
        Ok(revision)
    }

    /// etcd keeps every replaced value until then. It fails if another broker has compacted further.
    fn compact(&self, revision: i64) {
        if let Err(error) = self.client.compact(revision) {
            tracing::debug!(%error, "cannot compact");
        }
    }

    fn write(&self, operations: impl IntoIterator<Item = Operation>) -> io::Result<()> {
        let mut operations = operations.into_iter().peekable();
        while operations.peek().is_some() {
            self.transact(None, operations.by_ref().take(MAX_OPERATIONS).collect())?;
        }
        Ok(())
    }

    fn write_pieces(&self, name: &str, bytes: &[u8]) -> io::Result<()> {
        let put =
            |(number, piece): (usize, &[u8])| Operation::Put(format!("{name}/{number:06}"), piece.into());
        bytes.chunks(PIECE_LEN).enumerate().map(put).try_for_each(|put| self.write([put]))
    }
}

impl Store for Etcd {
    fn name(&self) -> String {
        format!("{:?} in etcd", self.prefix)
    }

    fn is_shared(&self) -> bool {
        true
    }

    fn claim(&self, _: Claimant) -> Result<Claim, StoreError> {
        Ok(Claim::default())
    }

    fn stamp(&self) -> io::Result<Stamp> {
        let Some(head) = self.client.get(HEAD)? else { return Ok(Stamp::NONE) };
        // A head that makes no sense names no pieces, and so reads as a catalog that a restore may replace.
        let name = u128::from_str_radix(&String::from_utf8_lossy(&head.value), 16).unwrap_or_default();
        Ok(Stamp { number: head.revision, name })
    }

    fn load(&self) -> io::Result<Option<(Stamp, Vec<u8>)>> {
        for _ in 0..ATTEMPTS {
            let stamp = self.stamp()?;
            if stamp == Stamp::NONE {
                return Ok(None);
            }
            let pieces = self.list(&pieces_of(stamp.name))?;
            if !pieces.is_empty() || self.stamp()? == stamp {
                return Ok(Some((
                    stamp,
                    pieces.into_iter().map(|piece| piece.value).collect::<Vec<_>>().concat(),
                )));
            }
        }
        Err(contended())
    }

    fn replace(&self, old: Stamp, sealed: &[u8], _: Urgency) -> io::Result<Option<Stamp>> {
        let name = u128::from_le_bytes(random_bytes());
        self.write_pieces(&pieces_of(name), sealed)?;
        let ([first, last], [start, end]) = (under("catalog"), under(&pieces_of(name)));
        let head = Operation::Put(HEAD.into(), format!("{name:032x}").into());
        let operations = vec![head, Operation::Delete(first, start), Operation::Delete(end, last)];
        let newest = match self.transact(Some((HEAD, old.number)), operations)? {
            Some(number) => Stamp { number, name },
            // It may have taken effect at a member whose answer was lost.
            None => self.stamp()?,
        };
        // Either catalog may hold keys that the other is meant to destroy, so the one that lost must go for good.
        if newest.name == name {
            self.compact(newest.number);
            return Ok(Some(newest));
        }
        self.transact(None, vec![delete_under(&pieces_of(name))])?
            .inspect(|&revision| self.compact(revision));
        Ok(None)
    }

    fn set_aside(&self) -> io::Result<String> {
        let aside = format!("catalog.old-{}", random_name());
        let (stamp, sealed) = self.load()?.unwrap_or((Stamp::NONE, Vec::new()));
        self.write_pieces(&aside, &sealed)?;
        self.transact(Some((HEAD, stamp.number)), vec![delete(HEAD)])?.ok_or_else(contended)?;
        Ok(format!("{:?} in etcd", [&*self.prefix, &aside].concat()))
    }

    fn append_audit(&self, lines: &str, _: Urgency) -> io::Result<()> {
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos();
        self.unmeasured.fetch_add(lines.len() as u64 + KEY_OVERHEAD, Ordering::Relaxed);
        self.write_pieces(&format!("audit/{now:020}-{}", random_name()), lines.as_bytes())
    }

    fn trim_audit(&self) -> io::Result<u64> {
        let unmeasured = self.unmeasured.load(Ordering::Relaxed);
        if unmeasured < self.audit_budget / SHARES {
            return Ok(0);
        }
        let trimmed = etcd_trail::trim(&self.client, under("audit"), self.audit_budget)?;
        self.unmeasured.fetch_sub(unmeasured, Ordering::Relaxed);
        Ok(trimmed.inspect(|&(_, revision)| self.compact(revision)).map_or(0, |(count, _)| count))
    }

    fn read_audit(&self, cursor: &[u8]) -> io::Result<AuditPage> {
        let [start, end] = under("audit");
        let entries =
            self.client.range(&format!("{start}{}\0", String::from_utf8_lossy(cursor)), &end, AUDIT_PAGE)?;
        let cursor = entries
            .last()
            .and_then(|last| last.key.strip_prefix(&start))
            .map_or(cursor, str::as_bytes)
            .into();
        Ok(AuditPage { cursor, text: entries.into_iter().flat_map(|entry| entry.value).collect() })
    }

    fn update_record(
        &self,
        table: Table,
        name: &str,
        next: &mut dyn FnMut(&[u8]) -> io::Result<Vec<u8>>,
    ) -> io::Result<()> {
        let key = format!("{}/{name}", table.name());
        for _ in 0..ATTEMPTS {
            let (revision, old) =
                self.client.get(&key)?.map(|entry| (entry.revision, entry.value)).unwrap_or_default();
            let new = next(&old)?;
            if new == old
                || self.transact(Some((&key, revision)), vec![Operation::Put(key.clone(), new)])?.is_some()
            {
                return Ok(());
            }
        }
        Err(contended())
    }

    fn records(&self, table: Table) -> io::Result<BTreeMap<String, Vec<u8>>> {
        self.values(table.name())
    }

    fn remove_record(&self, table: Table, name: &str) -> io::Result<()> {
        self.write([delete(&format!("{}/{name}", table.name()))])
    }

    fn put_heartbeat(&self, machine: Fingerprint, heartbeat: Vec<u8>) -> io::Result<()> {
        self.write([Operation::Put(format!("{HEARTBEATS}/{machine}"), heartbeat)])
    }

    fn heartbeats(&self) -> io::Result<BTreeMap<String, Vec<u8>>> {
        self.values(HEARTBEATS)
    }

    fn receipts(&self) -> io::Result<BTreeSet<String>> {
        Ok(self.values("backed-up")?.into_keys().collect())
    }

    fn add_receipts(&self, fingerprints: &BTreeSet<String>) -> io::Result<()> {
        self.write(fingerprints.iter().map(|name| Operation::Put(format!("backed-up/{name}"), Vec::new())))
    }

    fn leases(&self, broker: Fingerprint) -> Box<dyn LeaseStore + Send> {
        Box::new(Leases { cluster: self.clone(), name: format!("leases/{broker:.16}") })
    }

    fn discard(&self) -> io::Result<()> {
        self.write([delete(HEAD), delete_under("catalog"), delete_under("audit")])
    }
}

struct Leases {
    cluster: Etcd,
    name: String,
}

impl Leases {
    fn put(&self, record: &LeaseRecord) -> Operation {
        Operation::Put(format!("{}/{}", self.name, record.id), record.encode())
    }
}

impl LeaseStore for Leases {
    fn replace_all(&mut self, records: &[LeaseRecord]) -> io::Result<()> {
        self.cluster.write([delete_under(&self.name)])?;
        self.cluster.write(records.iter().map(|record| self.put(record)))
    }

    fn insert(&mut self, record: &LeaseRecord) -> io::Result<()> {
        self.cluster.write([self.put(record)])
    }

    fn remove(&mut self, lease: LeaseId) -> io::Result<()> {
        self.cluster.write([delete(&format!("{}/{lease}", self.name))])
    }
}
