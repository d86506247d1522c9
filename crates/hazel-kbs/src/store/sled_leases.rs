//! Lease records in `sled`.
//!
//! After one failed write, as on a full file system, a `sled` handle fails for good, and opening a
//! database takes free space. So the database is disposable: it is never reopened, only deleted and made
//! anew from the broker's memory. That also keeps whatever a crash left behind away from `sled`'s recovery.
//!
//! The key `version` holds a little-endian `u32`. Every other key is a lease ID.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::path::PathBuf;

use hazel_core::LeaseId;
use hazel_service::files;
use sled::{Batch, Db};

use crate::{LeaseRecord, LeaseStore};

const VERSION: u32 = 1;
const CACHE_BYTES: u64 = 1 << 20;
const SEGMENT_BYTES: usize = 64 << 10;

pub(crate) struct SledStore {
    dir: PathBuf,
    database: Option<Database>,
}

struct Database {
    db: Db,
    /// `sled` flushes with `sync_file_range`, which neither saves a file's size nor empties a disk's cache.
    file: File,
}

impl SledStore {
    /// A store that is unusable until its first [`LeaseStore::replace_all`].
    pub(crate) fn new(dir: PathBuf) -> Self {
        Self { dir, database: None }
    }

    fn write(&self, change: impl FnOnce(&mut Batch)) -> io::Result<()> {
        let Database { db, file } = self.database.as_ref().ok_or(ErrorKind::NotConnected)?;
        let mut batch = Batch::default();
        change(&mut batch);
        db.apply_batch(batch)?;
        db.flush()?;
        file.sync_data()
    }

    /// A database that another user made cannot be emptied, but whoever owns the store can move it aside.
    fn delete_files(&self) -> io::Result<()> {
        match fs::remove_dir_all(&self.dir) {
            Err(error) if error.kind() == ErrorKind::PermissionDenied => {
                let aside = self.dir.with_extension(format!("old-{}", LeaseId::random()));
                fs::rename(&self.dir, &aside).map_err(|_| error)?;
                tracing::warn!(?aside, "moved another user's lease records aside; they can be deleted");
                Ok(())
            }
            outcome => outcome,
        }
    }

    fn create(&self) -> io::Result<Database> {
        match self.delete_files() {
            Err(error) if error.kind() != ErrorKind::NotFound => return Err(error),
            _ => files::create_dir(&self.dir, 0o700).map_err(io::Error::other)?,
        }
        let db = sled::Config::new()
            .path(&self.dir)
            .cache_capacity(CACHE_BYTES)
            .segment_size(SEGMENT_BYTES)
            .flush_every_ms(None)
            .open()?;
        let path = self.dir.join("db");
        files::sync_parent(&path)?;
        Ok(Database { db, file: File::open(path)? })
    }
}

impl LeaseStore for SledStore {
    fn replace_all(&mut self, records: &[LeaseRecord]) -> io::Result<()> {
        self.database = None;
        self.database = Some(self.create()?);
        self.write(|batch| {
            batch.insert("version", &VERSION.to_le_bytes());
            records.iter().for_each(|record| insert(batch, record));
        })
    }

    fn insert(&mut self, record: &LeaseRecord) -> io::Result<()> {
        self.write(|batch| insert(batch, record))
    }

    fn remove(&mut self, lease: LeaseId) -> io::Result<()> {
        self.write(|batch| batch.remove(&lease.to_bytes()))
    }
}

fn insert(batch: &mut Batch, record: &LeaseRecord) {
    batch.insert(&record.id.to_bytes(), record.encode());
}

#[cfg(test)]
mod tests {
    use hazel_control::Fingerprint;
    use hazel_core::{CounterRange, KeyDomain, KeyId};

    use super::*;

    fn record(id: u8) -> LeaseRecord {
        LeaseRecord {
            id: LeaseId::from_bytes([id; 16]),
            domain: KeyDomain::from_bytes([9; 16]),
            holder: Fingerprint([5; 32]),
            key_id: KeyId(7),
            counters: CounterRange::new(1, 2).unwrap(),
        }
    }

    #[test]
    fn the_files_hold_exactly_the_open_leases() {
        let root = tempfile::tempdir().unwrap();
        let mut store = SledStore::new(root.path().join("leases"));
        store.replace_all(&[record(1)]).unwrap();
        store.replace_all(&[record(2), record(3)]).unwrap();
        store.insert(&record(4)).unwrap();
        store.remove(record(2).id).unwrap();

        // A copy of the files of an open database is what a kill would leave.
        let copy = tempfile::tempdir().unwrap();
        for name in ["conf", "db"] {
            fs::copy(store.dir.join(name), copy.path().join(name)).unwrap();
        }
        let db = sled::Config::new().path(copy.path()).segment_size(SEGMENT_BYTES).open().unwrap();
        let keys: Vec<_> = db.iter().keys().map(|key| key.unwrap().to_vec()).collect();
        assert_eq!(keys, [&[3; 16][..], &[4; 16], b"version"]);
        let value = [&[9; 16][..], &[5; 32], b"\x07\0\0\0\x01\0\0\0\0\0\0\0\x02\0\0\0\0\0\0\0"].concat();
        assert_eq!(db.get([4; 16]).unwrap().unwrap(), value);
    }
}
