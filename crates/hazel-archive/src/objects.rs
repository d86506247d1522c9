//! Roots, indexes and packs as objects: named so that the place learns no offset, and sealed under their names.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use bytes::Bytes;
use hazel_core::{Key, SECTOR_SIZE};
use hazel_service::Failure;
use hazel_trust::{Envelope, EnvelopeError};

use crate::manifest::Entry;
use crate::place::Store;
use crate::segment::{
    BITMAP_LEN, Batch, Index, MAX_INDEX_LEN, MAX_PACK_LEN, Pack, ROOT_ENTRY_LEN, Root, SEGMENT_BYTES,
};

const FOLDER: &str = "objects";
const MAGIC: &[u8; 8] = b"HAZELOBJ";

/// Which of a batch's objects. The numbers are segments.
#[derive(Clone, Copy)]
pub(crate) enum Part {
    Root,
    Index(u64),
    Pack(u64),
}

/// Where an object is stored.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct ObjectName {
    pub(crate) batch: Batch,
    /// A keyed hash of the part.
    tag: u128,
}

impl ObjectName {
    fn parse(text: &str) -> Option<Self> {
        let (batch, tag) = text.split_once('-').filter(|(batch, tag)| [batch.len(), tag.len()] == [32; 2])?;
        Some(Self {
            batch: Batch(u128::from_str_radix(batch, 16).ok()?),
            tag: u128::from_str_radix(tag, 16).ok()?,
        })
    }
}

impl fmt::Display for ObjectName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{FOLDER}/{:02x}/{:032x}-{:032x}", self.tag >> 120, self.batch.0, self.tag)
    }
}

/// The objects that a place says it has, with their sizes.
pub(crate) type Listing = BTreeMap<ObjectName, u64>;

pub(crate) async fn list(store: &Store) -> Result<Listing, Failure> {
    Ok(store.list(FOLDER, ObjectName::parse).await?.into_iter().collect())
}

/// How many sectors a pack of this stored size has.
pub(crate) fn sectors_in_pack(size: u64) -> u64 {
    size.saturating_sub((Envelope::BARE_OVERHEAD + BITMAP_LEN) as u64) / SECTOR_SIZE as u64
}

pub(crate) fn missing(name: impl fmt::Display) -> Failure {
    Failure::tampering(format!("object {name} is missing"))
}

pub(crate) fn unopened(name: impl fmt::Display, error: &EnvelopeError) -> Failure {
    let cause = format!("object {name} does not open: {error}");
    if matches!(error, EnvelopeError::NewerVersion(_)) {
        Failure::new(cause)
    } else {
        Failure::tampering(cause)
    }
}

/// One archive's objects.
#[derive(Clone)]
pub(crate) struct Objects {
    pub(crate) store: Arc<Store>,
    pub(crate) key: Arc<Key>,
}

impl Objects {
    pub(crate) fn name(&self, batch: Batch, part: Part) -> ObjectName {
        let (kind, segment) = match part {
            Part::Root => (0, 0),
            Part::Index(segment) => (1, segment),
            Part::Pack(segment) => (2, segment),
        };
        let hash = self.key.derive(&[b"name", &batch.0.to_le_bytes(), &[kind], &segment.to_le_bytes()]);
        ObjectName { batch, tag: u128::from_le_bytes(std::array::from_fn(|at| hash.expose()[at])) }
    }

    fn key_of(&self, name: ObjectName) -> Key {
        self.key.derive(&[name.to_string().as_bytes()])
    }

    /// Stores what `encode` appends, and returns its stored size. That runs on another thread, as the cipher does.
    pub(crate) async fn put(
        &self,
        batch: Batch,
        part: Part,
        encode: impl FnOnce(&mut Vec<u8>) + Send + 'static,
    ) -> Result<u64, Failure> {
        let name = self.name(batch, part);
        let (key, mut buffer) = (self.key_of(name), self.store.buffers.take());
        buffer.bytes.reserve_exact(MAX_PACK_LEN + Envelope::BARE_OVERHEAD);
        let sealed = tokio::task::spawn_blocking(move || {
            Envelope::new(MAGIC, "key", &key).seal_bare(&mut buffer.bytes, encode);
            Bytes::from_owner(buffer)
        });
        let sealed = sealed.await?;
        let size = sealed.len() as u64;
        self.store.put(&name.to_string(), sealed).await.map(|()| size)
    }

    async fn get<T: Send + 'static>(
        &self,
        name: ObjectName,
        max_len: usize,
        decode: impl FnOnce(Bytes) -> Option<T> + Send + 'static,
    ) -> Result<T, Failure> {
        let sealed =
            self.store.get(&name.to_string(), max_len.saturating_add(Envelope::BARE_OVERHEAD)).await?;
        let (mut sealed, key) = (sealed.ok_or_else(|| missing(name))?, self.key_of(name));
        let opened = tokio::task::spawn_blocking(move || {
            let contents = Envelope::new(MAGIC, "key", &key).open_bare(&mut sealed.bytes)?;
            decode(Bytes::from_owner(sealed).slice(contents)).ok_or(EnvelopeError::Damaged)
        });
        // The manifest was of a version that this Hazel reads, so all that it names must be too.
        opened.await?.map_err(|_| {
            Failure::tampering(format!("object {name} does not open: it was changed, or damaged"))
        })
    }

    pub(crate) async fn root(&self, entry: &Entry) -> Result<Root, Failure> {
        let segments = usize::try_from(entry.snapshot.size.div_ceil(SEGMENT_BYTES))?;
        let max_len = segments.saturating_mul(ROOT_ENTRY_LEN);
        self.get(self.name(entry.batch, Part::Root), max_len, |bytes| Root::decode(&bytes)).await
    }

    pub(crate) async fn index(&self, batch: Batch, segment: u64) -> Result<Index, Failure> {
        self.get(self.name(batch, Part::Index(segment)), MAX_INDEX_LEN, |bytes| Index::decode(&bytes)).await
    }

    /// What `take` makes of a pack. If that is nothing, the pack counts as damaged.
    pub(crate) async fn pack<T: Send + 'static>(
        &self,
        batch: Batch,
        segment: u64,
        take: impl FnOnce(Pack) -> Option<T> + Send + 'static,
    ) -> Result<T, Failure> {
        self.get(self.name(batch, Part::Pack(segment)), MAX_PACK_LEN, |bytes| take(Pack::decode(&bytes)?))
            .await
    }

    pub(crate) fn delete_partial_files(&self) {
        self.store.delete_partial_files(FOLDER, |name| ObjectName::parse(name).is_some());
    }
}
