//! The audit trail: a line of JSON for each thing that the broker gives out, changes or refuses.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, Write};
use std::net::SocketAddr;
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt, fchown};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use hazel_control::{Caller, Refusal, Role};
use hazel_core::{DeviceId, LeaseId, VolumeId};
use hazel_service::files;
use parking_lot::Mutex;
use serde::Serialize;

use crate::StoreError;

const VERSION: u32 = 1;
const MAX_BACKLOG: usize = 4096;

/// Where the audit trail of `store` is.
pub fn audit_path(store: &Path) -> PathBuf {
    store.join("audit")
}

#[derive(Serialize)]
#[serde(tag = "event", rename_all = "snake_case")]
pub(crate) enum Event {
    Created { volume: VolumeId },
    Started,
    KeysReleased { volume: VolumeId },
    Leased { device: DeviceId, lease: LeaseId, counters: u64 },
    LeaseReturned { lease: LeaseId, counters: u64 },
    HostChanged { volume: VolumeId, host: String, rule: &'static str },
    BackedUp { file: String },
    Restored,
    Refused { action: &'static str, cause: String, suppressed: u64 },
    RecordsLost { count: u64 },
}

#[derive(Serialize)]
struct Record {
    version: u32,
    time: u64,
    #[serde(flatten)]
    event: Event,
    role: Option<String>,
    address: Option<SocketAddr>,
}

fn line(role: Option<Role>, address: Option<SocketAddr>, event: Event) -> String {
    let time = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
    let record = Record { version: VERSION, time, event, role: role.map(|role| role.to_string()), address };
    serde_json::to_string(&record).expect("a record has only text and numbers") + "\n"
}

pub(crate) struct Audit {
    path: PathBuf,
    backlog: Mutex<Backlog>,
}

/// What could not be written yet.
#[derive(Default)]
struct Backlog {
    lines: VecDeque<String>,
    lost: u64,
}

impl Audit {
    pub(crate) fn new(store: &Path) -> Self {
        Self { path: audit_path(store), backlog: Mutex::default() }
    }

    /// For what must not happen without a durable record.
    pub(crate) fn require(&self, caller: Caller, event: Event) -> Result<(), StoreError> {
        let line = line(Some(caller.role), caller.address, event);
        self.append(&mut self.backlog.lock(), &line)
            .map_err(|error| StoreError::Audit(self.path.clone(), error))
    }

    /// For what must go on when the file system is full. The record is then logged, and written with a later one.
    pub(crate) fn note(&self, caller: Caller, event: Event) {
        self.append_or_keep(line(Some(caller.role), caller.address, event));
    }

    pub(crate) fn note_refusal(&self, Refusal { role, address, action, cause }: Refusal, suppressed: u64) {
        self.append_or_keep(line(role, address, Event::Refused { action, cause, suppressed }));
    }

    fn append_or_keep(&self, line: String) {
        let mut backlog = self.backlog.lock();
        let Err(error) = self.append(&mut backlog, &line) else { return };
        tracing::warn!(%error, record = line.trim_end(), "cannot write to the audit trail");
        if backlog.lines.len() < MAX_BACKLOG { backlog.lines.push_back(line) } else { backlog.lost += 1 }
    }

    /// Opens the file anew each time, so that it can be rotated.
    fn append(&self, backlog: &mut Backlog, newest: &str) -> io::Result<()> {
        let mut file = File::options().read(true).append(true).create(true).mode(0o600).open(&self.path)?;
        match file.metadata()?.len().checked_sub(1) {
            None => self.adopt(&file)?,
            Some(last) => {
                let mut byte = [0];
                file.read_exact_at(&mut byte, last)?;
                // A crash or a full file system has cut the last line short.
                if byte != *b"\n" {
                    file.write_all(b"\n")?;
                }
            }
        }
        while let Some(line) = backlog.lines.front() {
            file.write_all(line.as_bytes())?;
            backlog.lines.pop_front();
        }
        if backlog.lost > 0 {
            file.write_all(
                line(Some(Role::Kbs), None, Event::RecordsLost { count: backlog.lost }).as_bytes(),
            )?;
            backlog.lost = 0;
        }
        file.write_all(newest.as_bytes())?;
        file.sync_data()
    }

    /// Makes a new file durable, and gives it to the store's owner, whom an operator's `sudo` would otherwise lock out.
    fn adopt(&self, file: &File) -> io::Result<()> {
        let store = self.path.with_file_name(".").metadata()?;
        if file.metadata()?.uid() == 0 && store.uid() != 0 {
            fchown(file, Some(store.uid()), Some(store.gid()))?;
        }
        files::sync_parent(&self.path)
    }
}

impl Drop for Audit {
    fn drop(&mut self) {
        let mut backlog = self.backlog.lock();
        if !backlog.lines.is_empty() {
            // They are in the log already.
            let _ = self.append(&mut backlog, "");
        }
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use serde_json::{Value, json};

    use super::*;

    const CALLER: Caller = Caller::here(Role::Local);

    fn records(store: &Path) -> Vec<Value> {
        let text = fs::read_to_string(audit_path(store)).unwrap();
        text.lines().map(|line| serde_json::from_str(line).unwrap_or(Value::Null)).collect()
    }

    #[test]
    fn a_record_has_its_fixed_form_even_after_a_torn_line() {
        let store = tempfile::tempdir().unwrap();
        fs::write(audit_path(store.path()), "{\"version\":1,\"ti").unwrap();
        let caller = Caller { role: Role::Admin, address: Some("[::1]:9".parse().unwrap()) };
        Audit::new(store.path()).require(caller, Event::BackedUp { file: "a\n\"b".into() }).unwrap();
        let mut found = records(store.path());
        assert!(found[1]["time"].take().is_u64());
        let record = json!({
            "version": 1, "time": null, "event": "backed_up", "file": "a\n\"b", "role": "admin", "address": "[::1]:9"
        });
        assert_eq!(found, [Value::Null, record]);
    }

    #[test]
    fn what_cannot_be_written_follows_in_order_or_is_counted() {
        let root = tempfile::tempdir().unwrap();
        let store = root.path().join("not yet");
        let (audit, lease) = (Audit::new(&store), LeaseId::random());
        (0..MAX_BACKLOG as u64 + 3)
            .for_each(|counters| audit.note(CALLER, Event::LeaseReturned { lease, counters }));
        audit.require(CALLER, Event::Started).unwrap_err();
        fs::create_dir(&store).unwrap();
        drop(audit);
        let mut found = records(&store);
        assert_eq!(found.pop().unwrap()["count"], 3);
        assert!(found.iter().map(|record| record["counters"].as_u64().unwrap()).eq(0..MAX_BACKLOG as u64));
    }
}
