//! The catalog as both stores keep it: a log in which each change adds the records that it has touched. No I/O.
//!
//! ```text
//! log    = header entry+
//! header = "HAZELKBS" version:u32 committed:u64 checksum[32]         little-endian; BLAKE3
//! entry  = count:u32 item* root
//! item   = id[16] holds_keys:u8 length:u32 envelope
//! ```
//!
//! An item holds one record, and replaces earlier items with its `id`, a keyed hash of the record's name. The `root` is
//! an envelope of the top of a hash tree over all current records, so an old record cannot take a newer one's place.
//! Nothing covers an item that was replaced, so one that held keys can be overwritten with zeroes.
//!
//! Only the last entry can be torn, and only if it lies past `committed`. Format 1 is one envelope of the whole catalog.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::Arc;

use hazel_catalog::{Catalog, StoredRecord};
use hazel_control::{Envelope, EnvelopeError};
use hazel_core::Key;
use imbl::OrdMap;

const MAGIC: &[u8; 8] = b"HAZELKBS";
const ROOT_MAGIC: &[u8; 8] = b"HAZELTOP";
const VERSION: u32 = 2;
pub(crate) const HEADER_LEN: usize = 52;
const ROOT_LEN: usize = Envelope::OVERHEAD + blake3::OUT_LEN;
const ITEM_OVERHEAD: u64 = 21 + Envelope::OVERHEAD as u64;
/// A log is rewritten once it is twice as long as its current records, and this much more.
const SLACK: u64 = 1 << 20;

type RecordId = [u8; 16];
type Hash = [u8; blake3::OUT_LEN];

/// The store key, and what follows from it.
pub struct LogKeys {
    store: Key,
    names: Key,
}

impl LogKeys {
    /// Derives them.
    pub fn new(store: Key) -> Self {
        Self { names: store.derive(&[b"hazel record names"]), store }
    }

    fn envelope(&self, magic: &'static [u8; 8]) -> Envelope<'_> {
        Envelope::new(magic, "store key", &self.store)
    }

    fn for_records(&self) -> Envelope<'_> {
        self.envelope(b"HAZELREC")
    }

    fn id_of(&self, record: &StoredRecord) -> RecordId {
        let hash = blake3::keyed_hash(self.names.expose(), record.name().as_bytes());
        std::array::from_fn(|index| hash.as_bytes()[index])
    }
}

/// The header of a log whose first `committed` bytes are durable.
pub(crate) fn header(committed: u64) -> Vec<u8> {
    let fields = [&MAGIC[..], &VERSION.to_le_bytes(), &committed.to_le_bytes()].concat();
    [&fields[..], blake3::hash(&fields).as_bytes()].concat()
}

/// Returns `committed`, or nothing for format 1.
fn parse_header(bytes: &[u8]) -> Result<Option<u64>, EnvelopeError> {
    let fields = bytes.strip_prefix(MAGIC).ok_or(EnvelopeError::OtherKind)?;
    let (version, rest) = fields.split_first_chunk().ok_or(EnvelopeError::Damaged)?;
    let is_whole = bytes.get(..HEADER_LEN).and_then(<[u8]>::split_last_chunk::<{ blake3::OUT_LEN }>);
    let is_whole = is_whole.is_some_and(|(fields, checksum)| blake3::hash(fields) == *checksum);
    match (u32::from_le_bytes(*version), rest.first_chunk().filter(|_| is_whole)) {
        (1, _) => Ok(None),
        (VERSION, Some(committed)) => Ok(Some(u64::from_le_bytes(*committed))),
        (version, Some(_)) if version > VERSION => Err(EnvelopeError::NewerVersion(version)),
        _ => Err(EnvelopeError::Damaged),
    }
}

struct Item<'a> {
    id: RecordId,
    holds_keys: bool,
    sealed: &'a [u8],
    /// Where `sealed` lies in the log.
    place: Range<u64>,
}

struct Entry<'a> {
    items: Vec<Item<'a>>,
    root: &'a [u8],
    end: u64,
}

/// The entries in bytes that lie at `offset`, up to the first that is cut short.
fn parse_entries(bytes: &[u8], offset: u64) -> Vec<Entry<'_>> {
    let (position, mut rest) = (|rest: &[u8]| offset + (bytes.len() - rest.len()) as u64, bytes);
    let next = || {
        let (count, root, mut items);
        ((count, rest), items) = (rest.split_first_chunk()?, Vec::new());
        for _ in 0..u32::from_le_bytes(*count) {
            let (id, fields) = rest.split_first_chunk()?;
            let (&[holds_keys, ref len @ ..], body) = fields.split_first_chunk::<5>()?;
            let sealed;
            (sealed, rest) = body.split_at_checked(u32::from_le_bytes(*len) as usize)?;
            let place = position(body)..position(rest);
            items.push(
                Some(Item { id: *id, holds_keys: holds_keys != 0, sealed, place })
                    .filter(|_| sealed.len() >= Envelope::OVERHEAD)?,
            );
        }
        (root, rest) = rest.split_at_checked(ROOT_LEN)?;
        root.starts_with(ROOT_MAGIC).then(|| Entry { items, root, end: position(rest) })
    };
    std::iter::from_fn(next).collect()
}

/// A tree of two levels over the current records. It has a branch for each first byte of an ID.
#[derive(Clone)]
struct HashTree {
    leaves: OrdMap<RecordId, Hash>,
    branches: Vec<Hash>,
}

impl HashTree {
    fn empty() -> Self {
        Self { leaves: OrdMap::new(), branches: vec![blake3::hash(&[]).into(); 256] }
    }

    /// The tree in which these records have these hashes, or are gone.
    fn with(&self, changes: impl IntoIterator<Item = (RecordId, Option<Hash>)>) -> Self {
        let (mut tree, mut changed) = (self.clone(), BTreeSet::new());
        for (id, hash) in changes {
            changed.insert(id[0]);
            match hash {
                Some(hash) => tree.leaves.insert(id, hash),
                None => tree.leaves.remove(&id),
            };
        }
        for branch in changed {
            let [first, last] =
                [0, u8::MAX].map(|rest| std::array::from_fn(|at| if at == 0 { branch } else { rest }));
            let leaves: Vec<Hash> =
                tree.leaves.range::<_, RecordId>(first..=last).map(|(_, hash)| *hash).collect();
            tree.branches[usize::from(branch)] = blake3::hash(leaves.as_flattened()).into();
        }
        tree
    }

    fn top(&self) -> Hash {
        blake3::hash(self.branches.as_flattened()).into()
    }
}

fn leaf_hash(record: &StoredRecord, text: &[u8]) -> Option<Hash> {
    (!record.is_removal()).then(|| blake3::hash(text).into())
}

fn seal_entry(keys: &LogKeys, tree: &HashTree, records: &[StoredRecord]) -> Option<Vec<u8>> {
    let (mut entry, mut leaves) = (u32::try_from(records.len()).ok()?.to_le_bytes().to_vec(), Vec::new());
    for record in records {
        let (id, text) = (keys.id_of(record), record.encode());
        let sealed = keys.for_records().seal(&text);
        let len = u32::try_from(sealed.len()).ok()?.to_le_bytes();
        entry.extend([&id[..], &[record.holds_keys().into()], &len, &sealed].into_iter().flatten());
        leaves.push((id, leaf_hash(record, &text)));
    }
    entry.extend(keys.envelope(ROOT_MAGIC).seal(&tree.with(leaves).top()));
    Some(entry)
}

/// How a log ends, which tells it from any other.
#[derive(Clone, Default)]
pub(crate) struct End {
    pub(crate) len: u64,
    pub(crate) last_bytes: Vec<u8>,
}

/// Where the current records are, and what they hash to.
#[derive(Clone)]
struct Index {
    tree: HashTree,
    /// With whether each holds keys.
    places: OrdMap<RecordId, (Range<u64>, bool)>,
    /// The length of their JSON.
    text_len: u64,
}

impl Index {
    fn empty() -> Self {
        Self { tree: HashTree::empty(), places: OrdMap::new(), text_len: 0 }
    }
}

/// A log that has passed its check, and the catalog in it.
#[derive(Clone)]
pub struct Log {
    /// What its current records add up to.
    pub catalog: Arc<Catalog>,
    pub(crate) end: End,
    /// Items that were replaced, and still hold keys.
    pub unerased: Vec<Range<u64>>,
    /// Whether it is of format 1, or its last append may not have finished. Nothing may be added to it then.
    pub needs_rewrite: bool,
    index: Index,
}

impl Log {
    /// Opens stored bytes. The store may know of more `committed` ones than the header does.
    pub fn open(keys: &LogKeys, bytes: &[u8], committed: u64) -> Result<Self, EnvelopeError> {
        let Some(in_header) = parse_header(bytes)? else {
            let catalog = keys.envelope(MAGIC).open(bytes, Catalog::decode)?.into();
            return Ok(Self {
                catalog,
                end: End::default(),
                unerased: Vec::new(),
                needs_rewrite: true,
                index: Index::empty(),
            });
        };
        let (committed, entries) =
            (committed.max(in_header), parse_entries(&bytes[HEADER_LEN..], HEADER_LEN as u64));
        let replay = |entries: &[Entry]| match entries.last() {
            Some(last) if last.end >= committed => Self::replay(keys, None, entries),
            _ => Err(EnvelopeError::Damaged),
        };
        let without_last = &entries[..entries.len().saturating_sub(1)];
        let log = replay(&entries).or_else(|error| replay(without_last).map_err(|_| error))?;
        Ok(Self { needs_rewrite: bytes.len() as u64 != committed, ..log })
    }

    /// The log that has these whole entries after its own.
    pub(crate) fn extended(&self, keys: &LogKeys, bytes: &[u8]) -> Option<Self> {
        let log = Self::replay(keys, Some(self), &parse_entries(bytes, self.end.len)).ok()?;
        (log.end.len == self.end.len + bytes.len() as u64 && !self.needs_rewrite).then_some(log)
    }

    fn replay(keys: &LogKeys, base: Option<&Self>, entries: &[Entry]) -> Result<Self, EnvelopeError> {
        let last = entries.last().ok_or(EnvelopeError::Damaged)?;
        let top = keys.envelope(ROOT_MAGIC).open(last.root, |top| Hash::try_from(top).ok())?;
        let (mut index, mut unerased) =
            base.map_or_else(|| (Index::empty(), Vec::new()), |it| (it.index.clone(), it.unerased.clone()));

        let mut latest = BTreeMap::new();
        for item in entries.iter().flat_map(|entry| &entry.items) {
            let replaced = latest.insert(item.id, item);
            let replaced = replaced.filter(|old| old.holds_keys && old.sealed.iter().any(|&byte| byte != 0));
            unerased.extend(replaced.map(|old| old.place.clone()));
        }

        let text_len = |place: &Range<u64>| place.end - place.start - Envelope::OVERHEAD as u64;
        let (mut records, mut leaves) = (Vec::new(), Vec::new());
        for (id, item) in latest {
            let decode =
                |text: &[u8]| StoredRecord::decode(text).map(|record| (leaf_hash(&record, text), record));
            let opened = keys.for_records().open(item.sealed, decode).ok();
            let (hash, record) =
                opened.filter(|(_, record)| keys.id_of(record) == id).ok_or(EnvelopeError::Damaged)?;
            if let Some((place, holds_keys)) = index.places.remove(&id) {
                index.text_len -= text_len(&place);
                unerased.extend(holds_keys.then_some(place));
            }
            if hash.is_some() {
                index.text_len += text_len(&item.place);
                index.places.insert(id, (item.place.clone(), record.holds_keys()));
            }
            records.push(record);
            leaves.push((id, hash));
        }

        index.tree = index.tree.with(leaves);
        let catalog =
            (index.tree.top() == top).then(|| Catalog::from_records(base.map(|it| &*it.catalog), records));
        let end = End { len: last.end, last_bytes: last.root.into() };
        Ok(Self {
            catalog: catalog.flatten().ok_or(EnvelopeError::Damaged)?.into(),
            end,
            unerased,
            needs_rewrite: false,
            index,
        })
    }

    /// A new log of one entry, and its bytes. As it may be the only copy of the keys, it is absent unless it opens again.
    pub fn whole(keys: &LogKeys, catalog: Arc<Catalog>) -> Option<(Self, Vec<u8>)> {
        let entry = seal_entry(keys, &HashTree::empty(), &catalog.records_since(None))?;
        let bytes = [header((HEADER_LEN + entry.len()) as u64), entry].concat();
        Some((Self::open(keys, &bytes, 0).ok()?.holding(catalog)?, bytes))
    }

    /// The log with one more entry, which makes its catalog this one, and that entry's bytes. It is absent if the log
    /// should be [rewritten](Self::whole) instead.
    pub fn followed_by(&self, keys: &LogKeys, catalog: Arc<Catalog>) -> Option<(Self, Vec<u8>)> {
        let entry = seal_entry(keys, &self.index.tree, &catalog.records_since(Some(&self.catalog)))?;
        let log = self.extended(keys, &entry)?.holding(catalog)?;
        let needed = log.index.text_len + log.index.places.len() as u64 * ITEM_OVERHEAD;
        (log.end.len <= 2 * needed + SLACK).then_some((log, entry))
    }

    /// The original is kept in place of what was read back, since it shares memory with earlier catalogs and views.
    fn holding(self, original: Arc<Catalog>) -> Option<Self> {
        (self.catalog == original).then_some(Self { catalog: original, ..self })
    }

    /// The same log, once its [`unerased`](Self::unerased) items are zeroes.
    #[must_use]
    pub fn erased(self) -> Self {
        Self { unerased: Vec::new(), ..self }
    }

    /// What its first bytes become once all of it is durable.
    pub fn header(&self) -> Vec<u8> {
        header(self.end.len)
    }

    /// The length of its current records as JSON, which bounds that of any view.
    pub(crate) fn text_len(&self) -> u64 {
        self.index.text_len
    }
}

#[cfg(test)]
mod tests;
