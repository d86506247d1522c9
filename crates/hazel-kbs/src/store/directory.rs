//! The embedded store. Only leases are in `sled`, which cannot open on a full file system.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::io::{self, ErrorKind, Read, Seek, SeekFrom, Write};
use std::ops::Range;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicI64;
use std::sync::atomic::Ordering::SeqCst;

use hazel_control::{AuditPage, Fingerprint};
use hazel_core::random_bytes;
use hazel_service::files::{self, hand_over};
use parking_lot::Mutex;

use super::catalog_file::CatalogFile;
use super::file_options::{absent_as_none, options};
use super::room::RESERVE;
use super::sled_leases::SledStore;
use super::{
    Appended, Claim, Claimant, MAX_RECORD_LEN, Stamp, Store, StoreError, Stored, Table, Urgency, room,
};
use crate::LeaseStore;
use crate::catalog_log::End;

const CATALOG: &str = "catalog";
const AUDIT: &str = "audit";
const RECEIPTS: &str = "backed-up";

const AUDIT_PAGE: u64 = 1 << 20;

pub(super) struct Directory {
    path: PathBuf,
    catalog: CatalogFile,
    /// Only whoever has the lock changes the catalog, so others keep the one that they read first.
    stamp: AtomicI64,
    /// No other broker shares this store, so memory will do.
    heartbeats: Mutex<BTreeMap<String, Vec<u8>>>,
}

impl Directory {
    pub(super) fn new(path: PathBuf) -> Self {
        Self { catalog: CatalogFile(path.join(CATALOG)), path, stamp: 1.into(), heartbeats: Mutex::default() }
    }

    /// Even a write that failed may have changed the catalog, so each is followed by this.
    fn next_stamp(&self) -> Stamp {
        Stamp::numbered(self.stamp.fetch_add(1, SeqCst) + 1)
    }

    /// Hands over something new, and makes its name durable.
    fn adopt(&self, path: &Path) -> io::Result<()> {
        hand_over(&options().read(true).open(path)?, &self.path)?;
        files::sync_parent(path)
    }

    fn subdirectory(&self, name: &str) -> io::Result<PathBuf> {
        let path = self.path.join(name);
        if !path.exists() {
            files::ensure_dir(&path, 0o700).map_err(io::Error::other)?;
            self.adopt(&path)?;
        }
        Ok(path)
    }
}

impl Store for Directory {
    fn name(&self) -> String {
        format!("{:?}", self.path)
    }

    fn is_shared(&self) -> bool {
        false
    }

    fn claim(&self, claimant: Claimant) -> Result<Claim, StoreError> {
        let directory = absent_as_none(File::open(&self.path)).map_err(|error| self.failed(error))?;
        let claim =
            Claim::take(directory.ok_or_else(|| StoreError::Missing(self.name()))?, &self.path, claimant)?;
        self.stamp.fetch_add(1, SeqCst);
        if claimant == Claimant::Broker {
            // No copy of a store has the space that was set aside in it.
            self.catalog.keep_room();
        }
        Ok(claim)
    }

    fn stamp(&self) -> io::Result<Stamp> {
        Ok(Stamp::numbered(self.stamp.load(SeqCst)))
    }

    fn load(&self) -> io::Result<Option<Stored>> {
        let stamp = self.stamp()?;
        Ok(self.catalog.read()?.map(|bytes| Stored { stamp, bytes, committed: 0 }))
    }

    fn append(&self, _: Stamp, end: &End, entry: &[u8]) -> io::Result<Appended> {
        match self.catalog.append(end, entry) {
            Ok(false) => Ok(Appended::NeedsRewrite),
            written => {
                let stamp = self.next_stamp();
                written.map(|_| Appended::Done(stamp))
            }
        }
    }

    fn erase(&self, _: Stamp, end: &End, places: &[Range<u64>]) -> io::Result<bool> {
        self.catalog.erase(end, places)
    }

    fn replace(&self, old: Stamp, sealed: &[u8], urgency: Urgency) -> io::Result<Option<Stamp>> {
        let path = &self.catalog.0;
        let written = match old {
            Stamp::NONE if path.exists() => return Ok(None),
            Stamp::NONE => files::create(path, sealed, 0o600)
                .map(|()| self.catalog.keep_room())
                .map_err(io::Error::other),
            _ => self.catalog.replace(sealed, urgency),
        };
        let stamp = self.next_stamp();
        written?;
        // Made now, so that a backup can be noted on a full file system.
        self.subdirectory(RECEIPTS).map(|_| Some(stamp))
    }

    fn set_aside(&self) -> io::Result<String> {
        let aside = self.path.join(format!("{CATALOG}.old-{:016x}", u64::from_le_bytes(random_bytes())));
        fs::rename(&self.catalog.0, &aside).map(|()| format!("{aside:?}"))
    }

    /// Opens the file anew each time, so that it can be rotated.
    fn append_audit(&self, lines: &str, urgency: Urgency) -> io::Result<()> {
        let path = self.path.join(AUDIT);
        let mut file = options().read(true).append(true).create(true).mode(0o600).open(&path)?;
        let len = file.metadata()?.len();
        match len.checked_sub(1) {
            None => self.adopt(&path)?,
            Some(last) => {
                let mut byte = [0];
                file.read_exact_at(&mut byte, last)?;
                // A crash or a full file system has cut the last line short.
                if byte != *b"\n" {
                    file.write_all(b"\n")?;
                }
            }
        }
        let end = len + 1 + lines.len() as u64;
        room::set_aside(&file, end + RESERVE)
            .or_else(|_| room::set_aside(&file, end + urgency.must_leave()))?;
        file.write_all(lines.as_bytes())?;
        file.sync_data()
    }

    fn read_audit(&self, cursor: &[u8]) -> io::Result<AuditPage> {
        let (offset, mut text) = (cursor.try_into().map_or(0, u64::from_le_bytes), Vec::new());
        if let Some(mut file) = absent_as_none(File::open(self.path.join(AUDIT)))? {
            file.seek(SeekFrom::Start(offset))?;
            file.take(AUDIT_PAGE).read_to_end(&mut text)?;
        }
        Ok(AuditPage { cursor: (offset + text.len() as u64).to_le_bytes().into(), text })
    }

    /// In place, so that it needs no free space.
    fn update_record(
        &self,
        table: Table,
        name: &str,
        next: &mut dyn FnMut(&[u8]) -> io::Result<Vec<u8>>,
    ) -> io::Result<()> {
        let path = self.subdirectory(table.name())?.join(name);
        let file = options().read(true).write(true).create(true).truncate(false).mode(0o600).open(&path)?;
        file.lock()?;
        let mut old = Vec::new();
        (&file).take(MAX_RECORD_LEN as u64).read_to_end(&mut old)?;
        let new = next(&old)?;
        if new != old {
            file.write_all_at(&new, 0)?;
            file.sync_data()?;
        }
        if old.is_empty() { self.adopt(&path) } else { Ok(()) }
    }

    fn records(&self, table: Table) -> io::Result<BTreeMap<String, Vec<u8>>> {
        let mut records = BTreeMap::new();
        for entry in absent_as_none(fs::read_dir(self.path.join(table.name())))?.into_iter().flatten() {
            let (entry, mut record) = (entry?, Vec::new());
            if let Some(file) = absent_as_none(options().read(true).open(entry.path()))? {
                file.lock_shared()?;
                file.take(MAX_RECORD_LEN as u64).read_to_end(&mut record)?;
                records.insert(entry.file_name().to_string_lossy().into(), record);
            }
        }
        Ok(records)
    }

    fn remove_record(&self, table: Table, name: &str) -> io::Result<()> {
        absent_as_none(fs::remove_file(self.path.join(table.name()).join(name))).map(drop)
    }

    fn put_heartbeat(&self, machine: Fingerprint, heartbeat: Vec<u8>) -> io::Result<()> {
        self.heartbeats.lock().insert(machine.to_string(), heartbeat);
        Ok(())
    }

    fn heartbeats(&self) -> io::Result<BTreeMap<String, Vec<u8>>> {
        Ok(self.heartbeats.lock().clone())
    }

    fn receipts(&self) -> io::Result<BTreeSet<String>> {
        let entries = absent_as_none(fs::read_dir(self.path.join(RECEIPTS)))?.into_iter().flatten();
        entries.map(|entry| Ok(entry?.file_name().to_string_lossy().into())).collect()
    }

    fn add_receipts(&self, fingerprints: &BTreeSet<String>) -> io::Result<()> {
        let dir = self.subdirectory(RECEIPTS)?;
        for name in fingerprints {
            match File::create_new(dir.join(name)) {
                Err(error) if error.kind() == ErrorKind::AlreadyExists => {}
                made => hand_over(&made?, &self.path)?,
            }
        }
        File::open(dir)?.sync_all()
    }

    fn leases(&self, _: Fingerprint) -> Box<dyn LeaseStore + Send> {
        Box::new(SledStore::new(self.path.join("leases")))
    }

    fn discard(&self) -> io::Result<()> {
        fs::remove_dir_all(&self.path)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_torn_line_spoils_no_other() {
        let dir = tempfile::tempdir().unwrap();
        fs::write(dir.path().join(AUDIT), "tor").unwrap();
        let store = Directory::new(dir.path().into());
        store.append_audit("whole\n", Urgency::Ordinary).unwrap();
        let page = store.read_audit(&[]).unwrap();
        assert_eq!(page.text, b"tor\nwhole\n");
        assert_eq!(store.read_audit(&page.cursor).unwrap().text, b"");
    }
}
