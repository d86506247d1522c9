//! What roots, indexes and packs hold. No I/O.
//!
//! ```text
//! root  = (segment:u64 batch[16])*             which batch wrote the index of each segment that has data
//! index = layer[SECTORS]:u8 batch[16]*         0 for a sector of zeroes, or else the number of its pack's batch
//! pack  = bitmap[SECTORS / 8] sector[4096]*
//! ```

use std::collections::BTreeMap;

use bytes::Bytes;
use hazel_core::{SECTOR_SIZE, random_bytes};
use serde::{Deserialize, Serialize};

/// In a segment.
pub(crate) const SECTORS: usize = 4096;
pub(crate) const SEGMENT_BYTES: u64 = (SECTORS * SECTOR_SIZE) as u64;
/// A segment that is spread over so many packs is sent whole the next time that it changes.
pub(crate) const MAX_LAYERS: usize = 64;
pub(crate) const BITMAP_LEN: usize = SECTORS / 8;
const BATCH_LEN: usize = 16;
pub(crate) const MAX_INDEX_LEN: usize = SECTORS + MAX_LAYERS * BATCH_LEN;
pub(crate) const MAX_PACK_LEN: usize = BITMAP_LEN + SECTORS * SECTOR_SIZE;
pub(crate) const ROOT_ENTRY_LEN: usize = 8 + BATCH_LEN;

/// The objects that one push writes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct Batch(pub(crate) u128);

impl Batch {
    pub(crate) fn random() -> Self {
        Self(u128::from_le_bytes(random_bytes()))
    }
}

/// Whole sectors that follow each other in a volume.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Run {
    /// The first byte.
    pub offset: u64,
    /// What they hold.
    pub data: Bytes,
}

/// By segment, the batch that has its index.
#[derive(Clone, Default)]
pub(crate) struct Root(pub(crate) BTreeMap<u64, Batch>);

impl Root {
    pub(crate) fn encode(&self) -> Vec<u8> {
        self.0
            .iter()
            .flat_map(|(segment, batch)| segment.to_le_bytes().into_iter().chain(batch.0.to_le_bytes()))
            .collect()
    }

    pub(crate) fn decode(bytes: &[u8]) -> Option<Self> {
        let (entries, []) = bytes.as_chunks::<ROOT_ENTRY_LEN>() else { return None };
        let entry = |it: &[u8; ROOT_ENTRY_LEN]| {
            Some((u64::from_le_bytes(*it.first_chunk()?), Batch(u128::from_le_bytes(*it.last_chunk()?))))
        };
        entries.iter().map(entry).collect::<Option<_>>().map(Self)
    }
}

/// Some of a segment's sectors.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Bitmap([u8; BITMAP_LEN]);

impl Default for Bitmap {
    fn default() -> Self {
        Self([0; BITMAP_LEN])
    }
}

impl Bitmap {
    fn insert(&mut self, sector: usize) {
        self.0[sector / 8] |= 1 << (sector % 8);
    }

    fn contains(&self, sector: usize) -> bool {
        self.0[sector / 8] >> (sector % 8) & 1 == 1
    }

    pub(crate) fn count(&self) -> usize {
        self.0.iter().map(|byte| byte.count_ones() as usize).sum()
    }

    pub(crate) fn add(&mut self, other: &Self) {
        self.0.iter_mut().zip(other.0).for_each(|(own, other)| *own |= other);
    }

    pub(crate) fn covers(&self, other: &Self) -> bool {
        self.0.iter().zip(other.0).all(|(own, other)| other & !own == 0)
    }
}

/// For each sector of a segment, the batch whose pack has it. One without reads as zeroes.
#[derive(Clone, PartialEq, Eq)]
pub(crate) struct Index(Vec<Option<Batch>>);

impl Default for Index {
    fn default() -> Self {
        Self(vec![None; SECTORS])
    }
}

impl Index {
    pub(crate) fn set(&mut self, sector: usize, batch: Option<Batch>) {
        self.0[sector] = batch;
    }

    /// What it needs of each batch's pack.
    pub(crate) fn layers(&self) -> BTreeMap<Batch, Bitmap> {
        let mut layers = BTreeMap::<_, Bitmap>::new();
        for (sector, batch) in self.0.iter().enumerate() {
            batch.inspect(|batch| layers.entry(*batch).or_default().insert(sector));
        }
        layers
    }

    pub(crate) fn encode(&self) -> Vec<u8> {
        let layers: Vec<_> = self.layers().into_keys().collect();
        let number = |batch: &Option<Batch>| {
            let position = batch.and_then(|batch| layers.binary_search(&batch).ok());
            u8::try_from(position.map_or(0, |it| it + 1)).expect("a segment has few layers")
        };
        self.0.iter().map(number).chain(layers.iter().flat_map(|batch| batch.0.to_le_bytes())).collect()
    }

    pub(crate) fn decode(bytes: &[u8]) -> Option<Self> {
        let (numbers, layers) = bytes.split_at_checked(SECTORS)?;
        let (layers, []) = layers.as_chunks() else { return None };
        let batch = |&number: &u8| match usize::from(number).checked_sub(1) {
            None => Some(None),
            Some(position) => layers.get(position).map(|it| Some(Batch(u128::from_le_bytes(*it)))),
        };
        numbers.iter().map(batch).collect::<Option<_>>().map(Self)
    }
}

/// The sectors that one push sent of one segment.
pub(crate) struct Pack {
    pub(crate) present: Bitmap,
    data: Bytes,
}

impl Pack {
    /// Appends one to `bytes`. `sectors` are in order.
    pub(crate) fn encode<'s>(sectors: impl Iterator<Item = (usize, &'s [u8])> + Clone, bytes: &mut Vec<u8>) {
        let mut present = Bitmap::default();
        sectors.clone().for_each(|(sector, _)| present.insert(sector));

        bytes.extend(present.0);
        sectors.for_each(|(_, data)| bytes.extend_from_slice(data));
    }

    pub(crate) fn decode(bytes: &Bytes) -> Option<Self> {
        let (bitmap, data) = bytes.split_first_chunk()?;
        Some(Self { present: Bitmap(*bitmap), data: bytes.slice_ref(data) })
            .filter(|it| it.present.count() * SECTOR_SIZE == data.len())
    }

    /// Those of the `wanted` sectors that it has, each with the place of its first byte in the data.
    fn positions(&self, wanted: Bitmap) -> impl Iterator<Item = (usize, usize)> + Clone {
        let present = (0..SECTORS).filter(move |&sector| self.present.contains(sector));
        present.zip((0..).step_by(SECTOR_SIZE)).filter(move |(sector, _)| wanted.contains(*sector))
    }

    /// Those of the `wanted` sectors that it has.
    pub(crate) fn sectors(&self, wanted: Bitmap) -> impl Iterator<Item = (usize, &[u8])> + Clone {
        self.positions(wanted).map(|(sector, at)| (sector, &self.data[at..at + SECTOR_SIZE]))
    }

    /// Absent unless it has all that is `wanted`.
    pub(crate) fn runs(&self, segment: u64, wanted: Bitmap) -> Option<Vec<Run>> {
        let sectors: Vec<_> = self.present.covers(&wanted).then(|| self.positions(wanted).collect())?;

        // A run that shares the pack's memory keeps all of that. Only one of a segment's packs can have most of its sectors.
        let is_shared = sectors.len() > SECTORS / 2;
        let run = |sectors: &[(usize, usize)]| {
            let (first, at) = sectors[0];
            let data = &self.data[at..at + sectors.len() * SECTOR_SIZE];
            Run {
                offset: segment * SEGMENT_BYTES + (first * SECTOR_SIZE) as u64,
                data: if is_shared { self.data.slice_ref(data) } else { Bytes::copy_from_slice(data) },
            }
        };
        Some(sectors.chunk_by(|a, b| a.0 + 1 == b.0).map(run).collect())
    }
}
