//! The audit trail: a line of JSON for each thing that the broker gives out, changes or refuses.

use std::io;
use std::net::SocketAddr;
use std::sync::Arc;

use hazel_catalog::Name;
use hazel_control::{Fingerprint, Role};
use parking_lot::Mutex;
use serde::Serialize;

use crate::event::Event;
use crate::store::{Store, Urgency};
use crate::{StoreError, store};

const VERSION: u32 = 1;
const MAX_BACKLOG: usize = 4096;

/// Who did something, as far as that is known.
#[derive(Default, Serialize)]
pub(crate) struct Actor {
    pub(crate) role: Option<Role>,
    pub(crate) name: Option<Name>,
    pub(crate) key: Option<Fingerprint>,
    pub(crate) attestation: Option<String>,
    pub(crate) address: Option<SocketAddr>,
}

impl Actor {
    /// A program that has opened the store itself.
    pub(crate) fn owner() -> Self {
        Self { role: Some(Role::Kbs), ..Self::default() }
    }
}

#[derive(Serialize)]
struct Record<'a> {
    version: u32,
    time: u64,
    #[serde(flatten)]
    event: Event,
    #[serde(flatten)]
    actor: &'a Actor,
}

fn line(actor: &Actor, event: Event) -> String {
    let time = hazel_service::unix_time();
    serde_json::to_string(&Record { version: VERSION, time, event, actor }).expect("a record has a JSON form")
        + "\n"
}

pub(crate) struct Audit {
    store: Arc<dyn Store>,
    /// Held while the store is written to.
    backlog: Mutex<Backlog>,
    /// The records of those who wait for that. One flush then covers them all.
    queued: Mutex<Vec<String>>,
}

/// What could not be written yet.
#[derive(Default)]
struct Backlog {
    lines: Vec<String>,
    lost: u64,
}

impl Audit {
    pub(crate) fn new(store: Arc<dyn Store>) -> Self {
        Self { store, backlog: Mutex::default(), queued: Mutex::default() }
    }

    /// For what must not happen without a durable record.
    pub(crate) fn require(
        &self,
        actor: &Actor,
        events: impl IntoIterator<Item = Event>,
        urgency: Urgency,
    ) -> Result<(), StoreError> {
        let lines: String = events.into_iter().map(|event| line(actor, event)).collect();
        let mut backlog = self.backlog.lock();
        self.append(&mut backlog, &lines)
            // The backlog goes on waiting, so that the reserve lasts.
            .or_else(|error| match urgency {
                Urgency::Ordinary => Err(error),
                _ if !store::is_lack_of_space(&error) => Err(error),
                _ => self.store.append_audit(&lines, urgency),
            })
            .map_err(|error| StoreError::Audit(self.store.name(), error))
    }

    /// For what must go on when the file system is full. The record is then logged, and written with a later one.
    pub(crate) fn note(&self, actor: &Actor, event: Event) {
        self.queued.lock().push(line(actor, event));
        let mut backlog = self.backlog.lock();
        let lines = std::mem::take(&mut *self.queued.lock());
        if !lines.is_empty()
            && let Err(error) = self.append(&mut backlog, &lines.concat())
        {
            for line in lines {
                tracing::warn!(%error, record = line.trim_end(), "cannot write to the audit trail");
                if backlog.lines.len() < MAX_BACKLOG { backlog.lines.push(line) } else { backlog.lost += 1 }
            }
        }
    }

    /// How many records wait for that.
    pub(crate) fn waiting(&self) -> usize {
        self.backlog.lock().lines.len()
    }

    /// Keeps the trail within its budget, and records what that has cost. It may take long.
    pub(crate) fn trim(&self) {
        match self.store.trim_audit() {
            Ok(0) => {}
            Ok(count) => self.note(&Actor::owner(), Event::RecordsDropped { count }),
            Err(error) => tracing::debug!(%error, "cannot trim the audit trail now"),
        }
    }

    /// Tries again to write the records that wait.
    pub(crate) fn catch_up(&self) {
        let mut backlog = self.backlog.lock();
        if !backlog.lines.is_empty() {
            // They are in the log already.
            let _ = self.append(&mut backlog, "");
        }
    }

    fn append(&self, backlog: &mut Backlog, newest: &str) -> io::Result<()> {
        let mut lines = backlog.lines.concat();
        if backlog.lost > 0 {
            lines += &line(&Actor::owner(), Event::RecordsLost { count: backlog.lost });
        }
        self.store.append_audit(&(lines + newest), Urgency::Ordinary).map(|()| *backlog = Backlog::default())
    }
}

impl Drop for Audit {
    fn drop(&mut self) {
        self.catch_up();
    }
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::path::Path;

    use hazel_control::{IdentityConfig, KeySource};
    use hazel_core::LeaseId;
    use serde_json::{Value, json};

    use super::*;
    use crate::Config;

    fn audit_in(dir: &Path) -> Audit {
        let (key, identity) = (KeySource::File("key".into()), IdentityConfig::in_dir(dir, Role::Kbs));
        Audit::new(
            crate::store::open(&Config::new("[::1]:1".parse().unwrap(), dir.into(), key, identity, None))
                .unwrap(),
        )
    }

    fn records(dir: &Path) -> Vec<Value> {
        fs::read_to_string(dir.join("audit"))
            .unwrap()
            .lines()
            .map(|line| serde_json::from_str(line).unwrap())
            .collect()
    }

    #[test]
    fn a_record_has_its_fixed_form() {
        let dir = tempfile::tempdir().unwrap();
        let actor = Actor { address: Some("[::1]:9".parse().unwrap()), ..Actor::owner() };
        audit_in(dir.path())
            .require(&actor, [Event::BackedUp { file: "a\n\"b".into() }], Urgency::Ordinary)
            .unwrap();
        let mut found = records(dir.path());
        assert!(found[0]["time"].take().is_u64());
        let record = json!({
            "version": 1, "time": null, "event": "backed_up", "file": "a\n\"b",
            "role": "kbs", "name": null, "key": null, "attestation": null, "address": "[::1]:9"
        });
        assert_eq!(found, [record]);
    }

    #[test]
    fn what_cannot_be_written_follows_in_order_or_is_counted() {
        let root = tempfile::tempdir().unwrap();
        let dir = root.path().join("not yet");
        let (audit, lease, actor) = (audit_in(&dir), LeaseId::random(), Actor::owner());
        (0..MAX_BACKLOG as u64 + 3)
            .for_each(|counters| audit.note(&actor, Event::LeaseReturned { lease, counters }));
        audit.require(&actor, [Event::Started], Urgency::Ordinary).unwrap_err();
        fs::create_dir(&dir).unwrap();
        drop(audit);
        let mut found = records(&dir);
        assert_eq!(found.pop().unwrap()["count"], 3);
        assert!(found.iter().map(|record| record["counters"].as_u64().unwrap()).eq(0..MAX_BACKLOG as u64));
    }
}
