//! The list of an archive's snapshots, and the proof that it is the newest. No I/O.
//!
//! ```text
//! manifest = archive[16] owner[32] envelope        of JSON, padded so that its length shows no name's
//! ```

use hazel_catalog::{ArchiveRecord, Name, Settings};
use hazel_core::{ArchiveId, Key, VolumeId};
use hazel_service::Failure;
use hazel_trust::{Envelope, EnvelopeError};
use serde::{Deserialize, Serialize};

use crate::segment::Batch;

pub(crate) const FOLDER: &str = "manifests";
pub(crate) const MAX_LEN: usize = 64 << 20;
const MAGIC: &[u8; 8] = b"HAZELARC";
const PADDING: usize = 4096;
/// A broker's record that is further behind is compared by its number alone.
const REMEMBERED: usize = 64;

/// What an archive knows of a snapshot, besides its data.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Snapshot {
    /// Its ID in the deployment that has pushed it.
    pub id: VolumeId,
    /// `VOLUME@NAME`, as it was then.
    pub name: Name,
    /// The ID that hosts knew its volume by.
    pub of: VolumeId,
    /// When it was taken, in seconds since 1970.
    pub time: u64,
    /// In bytes.
    pub size: u64,
    /// Those of a volume that is made from it.
    pub settings: Settings,
    /// Whether a schedule has pushed it, and may forget it.
    pub is_scheduled: bool,
}

/// A snapshot in an archive.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Entry {
    /// Which.
    pub snapshot: Snapshot,
    /// The bytes that its push has added. Until that has ended, there are none, and it cannot be pulled.
    pub added: Option<u64>,
    pub(crate) batch: Batch,
    /// What its push builds on while that is unfinished. That one's data stays, even if it is forgotten meanwhile.
    pub(crate) base: Option<Box<Entry>>,
}

impl Entry {
    /// Whether all of it is there.
    pub fn is_finished(&self) -> bool {
        self.added.is_some()
    }
}

#[derive(Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Manifest {
    pub(crate) sequence: u64,
    /// The digests of those before it, newest first.
    earlier: Vec<String>,
    pub(crate) entries: Vec<Entry>,
}

/// The part of a manifest that is not encrypted. It is all that a backup of the keys needs to find the archive's key.
#[derive(Clone, Copy)]
pub(crate) struct Header {
    pub(crate) id: ArchiveId,
    pub(crate) owner: [u8; 32],
}

impl Header {
    /// Also returns the rest.
    pub(crate) fn split(stored: &[u8]) -> Option<(Self, &[u8])> {
        let (id, rest) = stored.split_first_chunk()?;
        let (owner, rest) = rest.split_first_chunk()?;
        Some((Self { id: ArchiveId::from_bytes(*id), owner: *owner }, rest))
    }

    fn manifest_key(&self, key: &Key, sequence: u64) -> Key {
        key.derive(&[object_name(sequence).as_bytes(), &self.id.to_bytes()])
    }
}

pub(crate) fn object_name(sequence: u64) -> String {
    format!("{FOLDER}/{sequence:020}")
}

pub(crate) fn parse_name(text: &str) -> Option<u64> {
    text.parse().ok().filter(|_| text.len() == 20)
}

pub(crate) fn digest(stored: &[u8]) -> String {
    blake3::hash(stored).to_hex()[..32].into()
}

impl Manifest {
    /// The one that follows it, which has this `digest` unless it was never stored.
    pub(crate) fn next(&self, digest: Option<&String>, after: u64, entries: Vec<Entry>) -> Self {
        let earlier = digest.into_iter().chain(&self.earlier).take(REMEMBERED).cloned().collect();
        Self { sequence: self.sequence.max(after).saturating_add(1), earlier, entries }
    }

    pub(crate) fn seal(&self, header: Header, key: &Key) -> Result<Vec<u8>, Failure> {
        let mut json = serde_json::to_vec(self)?;
        json.resize(json.len().next_multiple_of(PADDING), b' ');
        let sealed = Envelope::new(MAGIC, "key", &header.manifest_key(key, self.sequence)).seal(&json);
        let stored = [&header.id.to_bytes()[..], &header.owner, &sealed].concat();
        if stored.len() > MAX_LEN {
            return Err(hazel_catalog::Refusal::no_space(
                "the archive can list no more snapshots; forget some",
            )
            .into());
        }
        Ok(stored)
    }

    pub(crate) fn open(
        header: Header,
        key: &Key,
        sequence: u64,
        sealed: &[u8],
    ) -> Result<Self, EnvelopeError> {
        Envelope::new(MAGIC, "deployment's keys", &header.manifest_key(key, sequence))
            .open(sealed, |json| serde_json::from_slice(json).ok())
    }

    /// Whether this one, with this `digest`, is the recorded manifest or one that has followed it.
    pub(crate) fn follows(&self, digest: &str, record: &ArchiveRecord) -> bool {
        match self.sequence.checked_sub(record.sequence) {
            None => false,
            Some(0) => digest == record.digest,
            Some(distance) => distance > REMEMBERED as u64 || self.earlier.contains(&record.digest),
        }
    }
}
