//! Opening an archive at its newest manifest, and adding the next one.
//!
//! A manifest is written only if its number is free, so writers need no lock: the one that loses reads again, and repeats its
//! change.

use std::sync::Arc;

use hazel_catalog::{ArchiveRecord, Name, Refusal};
use hazel_core::{ArchiveId, Key};
use hazel_service::{Code, Failure, OrLog};

use crate::manifest::{self, Entry, Header, Manifest};
use crate::objects::{self, Objects};
use crate::place::{Place, Store};

/// Another writer's step can look like a missing manifest for a moment.
const READ_ATTEMPTS: u32 = 3;
const WRITE_ATTEMPTS: u32 = 100;

/// What is trusted about archives: their keys, and the newest manifest of each.
pub trait Registry {
    /// What an archive of this ID shows as its owner, and its key. `shown` is what it does show, if it exists.
    async fn keys(&self, id: ArchiveId, shown: Option<&[u8; 32]>) -> Result<[Key; 2], Failure>;

    /// As they are now.
    async fn records(&self) -> Result<Vec<ArchiveRecord>, Failure>;

    /// It fails as a [conflict](Code::Conflict) if the archive has a record whose digest is not `after`.
    async fn record(&self, new: ArchiveRecord, after: Option<String>) -> Result<(), Failure>;
}

/// The secret for archives from a backup of the keys. It opens any archive of that deployment, but only for reading.
pub struct BackupKeys(pub Key);

impl Registry for BackupKeys {
    async fn keys(&self, _: ArchiveId, shown: Option<&[u8; 32]>) -> Result<[Key; 2], Failure> {
        let owner = shown.ok_or_else(read_only)?;
        Ok([Key::from_bytes(owner), self.0.for_archive(owner)])
    }

    async fn records(&self) -> Result<Vec<ArchiveRecord>, Failure> {
        Ok(Vec::new())
    }

    async fn record(&self, _: ArchiveRecord, _: Option<String>) -> Result<(), Failure> {
        Err(read_only())
    }
}

fn read_only() -> Failure {
    Refusal::denied("only its own deployment can change an archive").into()
}

/// What the place may hold.
#[derive(Clone, Copy, Default)]
pub struct Intent {
    /// Whether an empty place gets a new archive.
    pub create: bool,
    /// Whether to go on with an older state than the registry has recorded, with another archive, or with none.
    pub accept_older: bool,
}

/// An archive, as of one manifest.
pub struct Archive<R> {
    registry: R,
    intent: Intent,
    head: Head,
}

struct Head {
    objects: Objects,
    header: Header,
    manifest: Manifest,
    /// Absent until a new archive's first manifest is stored.
    digest: Option<String>,
    record: Option<ArchiveRecord>,
    /// The records of other archives that were in this place.
    displaced: Vec<ArchiveRecord>,
    /// The numbers of the manifests that the place holds.
    stored: Vec<u64>,
    is_proved: bool,
}

fn older(cause: &str) -> Failure {
    Failure::tampering(format!("{cause}; if that is meant, give --accept-older"))
}

impl Head {
    async fn load(store: &Arc<Store>, registry: &impl Registry, intent: Intent) -> Result<Self, Failure> {
        let mut attempts = 1;
        loop {
            match Self::read(store, registry, intent).await {
                Err(failure) if failure.is_tampering() && attempts < READ_ATTEMPTS => attempts += 1,
                outcome => return outcome,
            }
        }
    }

    async fn read(store: &Arc<Store>, registry: &impl Registry, intent: Intent) -> Result<Self, Failure> {
        // A manifest is stored before it is recorded, so a listing that follows this must show it.
        let records = registry.records().await?;
        let stored = Vec::from_iter(
            store.list(manifest::FOLDER, manifest::parse_name).await?.into_iter().map(|it| it.0),
        );
        let is_known_place = records.iter().any(|record| record.place == store.hash);
        let (header, key, manifest, digest) = match stored.iter().max() {
            Some(&sequence) => {
                let name = manifest::object_name(sequence);
                let bytes =
                    store.get(&name, manifest::MAX_LEN).await?.ok_or_else(|| objects::missing(&name))?;
                let bytes = bytes.as_ref();
                let (header, sealed) = Header::split(bytes)
                    .ok_or_else(|| Failure::tampering(format!("object {name} is cut short")))?;
                let [owner, key] = registry.keys(header.id, Some(&header.owner)).await?;
                let is_known = is_known_place || records.iter().any(|record| record.id == header.id);
                if *owner.expose() != header.owner {
                    let cause = "the archive is another deployment's or another tenant's; a backup of its keys opens it, with --backup";
                    return Err(if is_known {
                        Failure::tampering(cause)
                    } else {
                        Refusal::denied(cause).into()
                    });
                }
                let manifest = Manifest::open(header, &key, sequence, sealed)
                    .map_err(|it| objects::unopened(&name, &it))?;
                (header, key, manifest, Some(manifest::digest(bytes)))
            }
            None if is_known_place && !intent.accept_older => {
                return Err(older("the archive that was here is gone"));
            }
            None if !intent.accept_older && !objects::list(store).await?.is_empty() => {
                return Err(older("the archive has lost its manifests"));
            }
            None if !intent.create => {
                return Err(Refusal::not_found(format!(
                    "there is no archive in {:?}",
                    store.place.to_string()
                ))
                .into());
            }
            None => {
                let id = ArchiveId::random();
                let [owner, key] = registry.keys(id, None).await?;
                (Header { id, owner: *owner.expose() }, key, Manifest::default(), None)
            }
        };
        let record = records.iter().find(|record| record.id == header.id).cloned();
        let displaced =
            Vec::from_iter(records.into_iter().filter(|it| it.place == store.hash && it.id != header.id));
        let follows =
            record.as_ref().zip(digest.as_ref()).map(|(record, digest)| manifest.follows(digest, record));
        match &record {
            _ if intent.accept_older => {}
            _ if !displaced.is_empty() => {
                return Err(older("another archive has taken the place of the one that was here"));
            }
            Some(record) if follows == Some(false) => {
                return Err(older(&format!(
                    "the archive was rolled back: its manifest {} is not manifest {} that the broker has recorded, or a later one",
                    manifest.sequence, record.sequence
                )));
            }
            _ => {}
        }
        let (objects, is_proved) = (
            Objects { store: store.clone(), key: key.into() },
            follows == Some(true) && displaced.is_empty(),
        );
        Ok(Self { objects, header, manifest, digest, record, displaced, stored, is_proved })
    }

    /// Stores these entries, unless they are stored already. Returns false if another writer was first.
    async fn write(&mut self, entries: Vec<Entry>) -> Result<bool, Failure> {
        if entries == self.manifest.entries && self.is_proved {
            return Ok(true);
        }
        let next = self.manifest.next(
            self.digest.as_ref(),
            self.record.as_ref().map_or(0, |it| it.sequence),
            entries,
        );
        let bytes = next.seal(self.header, &self.objects.key)?;
        let digest = manifest::digest(&bytes);
        let is_written = self.objects.store.create(&manifest::object_name(next.sequence), bytes).await?;
        if is_written {
            self.stored.push(next.sequence);
            (self.manifest, self.digest) = (next, Some(digest));
        }
        Ok(is_written)
    }

    async fn record(&mut self, registry: &impl Registry) -> Result<(), Failure> {
        let (store, sequence, digest) =
            (&self.objects.store, self.manifest.sequence, self.digest.clone().unwrap_or_default());
        let new = ArchiveRecord { id: self.header.id, place: store.hash.clone(), sequence, digest };
        if self.record.as_ref() != Some(&new) {
            registry.record(new.clone(), self.record.as_ref().map(|old| old.digest.clone())).await?;
        }
        for other in std::mem::take(&mut self.displaced) {
            registry
                .record(ArchiveRecord { place: String::new(), ..other.clone() }, Some(other.digest))
                .await?;
        }
        (self.record, self.is_proved) = (Some(new), true);
        // The first one stays, so that a slow writer who found the place empty cannot start another archive in it.
        for old in self.stored.extract_if(.., |old| (2..sequence).contains(old)) {
            store.delete(&manifest::object_name(old)).await.or_log("delete an old manifest");
        }
        Ok(())
    }
}

impl<R: Registry> Archive<R> {
    /// Reads the newest manifest, and checks it against the registry. Nothing is written yet.
    pub async fn open(place: &Place, registry: R, intent: Intent) -> Result<Self, Failure> {
        let head = Head::load(&Store::connect(place)?.into(), &registry, intent).await?;
        Ok(Self { registry, intent, head })
    }

    /// Its snapshots, in the order that their pushes began.
    pub fn entries(&self) -> &[Entry] {
        &self.head.manifest.entries
    }

    /// Whether the registry shows that this is the archive's latest state. A backup of the keys never can.
    pub fn is_proved_latest(&self) -> bool {
        self.head.is_proved
    }

    /// The finished snapshot of this name.
    pub fn find(&self, name: &Name) -> Result<&Entry, Failure> {
        let named = self.entries().iter().filter(|entry| entry.snapshot.name == *name);
        match named.max_by_key(|entry| entry.is_finished()) {
            Some(entry) if entry.is_finished() => Ok(entry),
            Some(_) => {
                Err(Refusal::in_use(format!("the push of {name:?} has not finished; run it again")).into())
            }
            None => Err(Failure::usage(Refusal::not_found(format!("the archive has no snapshot {name:?}")))),
        }
    }

    pub(crate) fn objects(&self) -> &Objects {
        &self.head.objects
    }

    pub(crate) async fn reload(&mut self) -> Result<(), Failure> {
        let head = Head::load(&self.head.objects.store, &self.registry, self.intent).await?;
        if head.header.id != self.head.header.id && self.head.digest.is_some() {
            return Err(Failure::tampering("another archive has taken this one's place meanwhile"));
        }
        self.head = head;
        Ok(())
    }

    /// Whether a writer has forgotten any of these since the manifest was read, which explains a missing object.
    pub(crate) async fn has_lost_any(&mut self, entries: &[Entry]) -> Result<bool, Failure> {
        self.reload().await?;
        Ok(entries.iter().any(|entry| !self.entries().contains(entry)))
    }

    /// Changes the entries durably. `edit` may be called again, also on entries that it has changed already.
    pub(crate) async fn commit<T>(
        &mut self,
        edit: impl Fn(&mut Vec<Entry>) -> Result<T, Failure>,
    ) -> Result<T, Failure> {
        for _ in 0..WRITE_ATTEMPTS {
            let mut entries = self.entries().to_vec();
            let value = edit(&mut entries)?;
            if self.head.write(entries).await? {
                match self.head.record(&self.registry).await {
                    Ok(()) => {
                        self.intent = Intent::default();
                        return Ok(value);
                    }
                    Err(failure) if failure.code() == Code::Conflict => {}
                    Err(failure) => return Err(failure),
                }
            }
            self.reload().await?;
        }
        Err(Refusal::conflict("other writers keep changing the archive").into())
    }
}
