//! The store in an etcd cluster.
//!
//! The catalog's log lies in pieces under `catalog/LOG/`, each named by its offset. `head` has that random name, the log's
//! length, and a random name for its last change. A transaction adds a piece and sets `head`, unless another broker was
//! faster. A new log may be longer than etcd takes at once, so it is written first; the transaction then deletes all others.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::SystemTime;

use hazel_control::etcd::{self, Client, Operation};
use hazel_control::{AuditPage, Fingerprint};
use hazel_core::{LeaseId, random_bytes};

use super::etcd_trail::{KEY_OVERHEAD, SHARES};
use super::{Appended, Claim, Claimant, Stamp, Store, StoreError, Stored, Table, Urgency, etcd_trail};
use crate::catalog_log::End;
use crate::{LeaseRecord, LeaseStore};

const HEAD: &str = "head";
const HEARTBEATS: &str = "heartbeats";
const PIECE_LEN: usize = 256 << 10;
/// So many of the largest pieces still fit one answer.
const PIECES_PER_READ: u16 = 384;
const MAX_OPERATIONS: usize = 100;
/// etcd takes 1.5 MiB in a request.
const PIECES_PER_TRANSACTION: usize = 4;
/// Each erasure rewrites a piece, so for more than these a new log is cheaper.
const MAX_ERASURES: usize = 32;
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

fn pieces_of(log: u128) -> String {
    format!("catalog/{log:032x}")
}

fn piece_at(name: &str, offset: u64) -> String {
    format!("{name}/{offset:012}")
}

/// The stamp for a change that leaves this log with this length. Only its transaction gives it a number.
fn new_stamp(log: u128, len: u64) -> Stamp {
    Stamp { number: 0, name: u128::from_le_bytes(random_bytes()), log, len }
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
        let put = |(offset, piece): (u64, &[u8])| Operation::Put(piece_at(name, offset), piece.into());
        (0..).step_by(PIECE_LEN).zip(bytes.chunks(PIECE_LEN)).map(put).try_for_each(|put| self.write([put]))
    }

    /// The pieces from the key `start` up to, but without, `end`.
    fn pieces(&self, mut start: String, end: &str) -> io::Result<Vec<etcd::Entry>> {
        let mut pieces = Vec::new();
        loop {
            let page = self.client.range(&start, end, PIECES_PER_READ.into())?;
            let next = page.get(usize::from(PIECES_PER_READ) - 1).map(|last| format!("{}\0", last.key));
            pieces.extend(page);
            let Some(next) = next else { return Ok(pieces) };
            start = next;
        }
    }

    /// A log from the piece at an offset on, or else all of it.
    fn read_log(&self, log: u128, from: Option<u64>) -> io::Result<Vec<u8>> {
        let [first, end] = under(&pieces_of(log));
        let pieces = self.pieces(from.map_or(first, |offset| piece_at(&pieces_of(log), offset)), &end)?;
        Ok(pieces.into_iter().flat_map(|piece| piece.value).collect())
    }

    /// Moves `head` from `old` to `new`, together with these operations. It returns nothing if another broker was faster.
    fn advance_head(
        &self,
        old: Stamp,
        new: Stamp,
        mut operations: Vec<Operation>,
    ) -> io::Result<Option<Stamp>> {
        operations.push(Operation::Put(
            HEAD.into(),
            format!("{:032x} {:x} {:032x}", new.log, new.len, new.name).into(),
        ));
        match self.transact(Some((HEAD, old.number)), operations)? {
            Some(number) => Ok(Some(Stamp { number, ..new })),
            // It may have taken effect at a member whose answer was lost.
            None => Ok(Some(self.stamp()?).filter(|newest| newest.name == new.name)),
        }
    }

    /// Returns the revision of its last write, if it made any.
    fn erase_place(&self, log: u128, place: &Range<u64>) -> io::Result<Option<i64>> {
        let key = |offset| piece_at(&pieces_of(log), offset);
        for _ in 0..ATTEMPTS {
            let (mut revision, mut is_done) = (None, true);
            for piece in self.pieces(key(place.start.saturating_sub(PIECE_LEN as u64)), &key(place.end))? {
                let start: u64 =
                    piece.key.rsplit('/').next().and_then(|it| it.parse().ok()).unwrap_or(place.end);
                let zeroed = |(offset, byte): (u64, &u8)| if place.contains(&offset) { 0 } else { *byte };
                let erased: Vec<_> = (start..).zip(&piece.value).map(zeroed).collect();
                if erased != piece.value {
                    revision = self.transact(
                        Some((&piece.key, piece.revision)),
                        vec![Operation::Put(piece.key.clone(), erased)],
                    )?;
                    is_done &= revision.is_some();
                }
            }
            if is_done {
                return Ok(revision);
            }
        }
        Err(contended())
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
        let text = String::from_utf8_lossy(&head.value);
        let mut fields = text.split(' ').map(|field| u128::from_str_radix(field, 16).unwrap_or_default());
        // That of format 1 has only the first.
        let [log, len, name] = std::array::from_fn(|_| fields.next().unwrap_or_default());
        Ok(Stamp { number: head.revision, name, log, len: len.try_into().unwrap_or(u64::MAX) })
    }

    fn load(&self) -> io::Result<Option<Stored>> {
        for _ in 0..ATTEMPTS {
            let stamp = self.stamp()?;
            if stamp == Stamp::NONE {
                return Ok(None);
            }
            let bytes = self.read_log(stamp.log, None)?;
            // A log that was replaced meanwhile has lost its pieces.
            if self.stamp()?.log == stamp.log {
                return Ok(Some(Stored { stamp, committed: stamp.len.max(bytes.len() as u64), bytes }));
            }
        }
        Err(contended())
    }

    fn load_added(&self, known: Stamp, new: Stamp, len: u64) -> io::Result<Option<Vec<u8>>> {
        let added =
            (new.log == known.log && new.len > len).then(|| self.read_log(new.log, Some(len))).transpose()?;
        Ok(added.filter(|added| len + added.len() as u64 >= new.len))
    }

    fn append(&self, old: Stamp, end: &End, entry: &[u8]) -> io::Result<Appended> {
        let pieces: Vec<_> = (end.len..).step_by(PIECE_LEN).zip(entry.chunks(PIECE_LEN)).collect();
        if pieces.len() > PIECES_PER_TRANSACTION {
            return Ok(Appended::NeedsRewrite);
        }
        let put = |(offset, piece): (u64, &[u8])| {
            Operation::Put(piece_at(&pieces_of(old.log), offset), piece.into())
        };
        let new = new_stamp(old.log, end.len + entry.len() as u64);
        Ok(self
            .advance_head(old, new, pieces.into_iter().map(put).collect())?
            .map_or(Appended::Outdated, Appended::Done))
    }

    fn erase(&self, stamp: Stamp, _: &End, places: &[Range<u64>]) -> io::Result<bool> {
        if places.len() > MAX_ERASURES {
            return Ok(false);
        }
        let revisions =
            places.iter().map(|place| self.erase_place(stamp.log, place)).collect::<io::Result<Vec<_>>>()?;
        revisions.into_iter().flatten().max().inspect(|&revision| self.compact(revision));
        Ok(true)
    }

    fn replace(&self, old: Stamp, sealed: &[u8], _: Urgency) -> io::Result<Option<Stamp>> {
        let new = new_stamp(u128::from_le_bytes(random_bytes()), sealed.len() as u64);
        self.write_pieces(&pieces_of(new.log), sealed)?;
        let ([first, last], [start, end]) = (under("catalog"), under(&pieces_of(new.log)));
        let stamp =
            self.advance_head(old, new, vec![Operation::Delete(first, start), Operation::Delete(end, last)])?;
        // Either log may hold keys that the other is meant to destroy, so the one that lost must go for good. This one
        // has not lost if its answer went astray, and another broker has added to it since.
        let revision = match stamp {
            Some(stamp) => Some(stamp.number),
            None if self.stamp()?.log == new.log => None,
            None => self.transact(None, vec![delete_under(&pieces_of(new.log))])?,
        };
        revision.inspect(|&revision| self.compact(revision));
        Ok(stamp)
    }

    fn set_aside(&self) -> io::Result<String> {
        let aside = format!("catalog.old-{}", random_name());
        let (stamp, sealed) =
            self.load()?.map_or((Stamp::NONE, Vec::new()), |stored| (stored.stamp, stored.bytes));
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
