//! Sets of PCRs, and their values.

use std::collections::BTreeMap;
use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize, Serializer};

use super::templates::ALG_SHA256;
use crate::ParseError;
use crate::hex::Hex;
use crate::mismatch::Comparison;
use crate::wire::Reader;

const COUNT: u8 = 24;

/// A set of SHA-256 PCRs, from 0 to 23, that is not empty.
///
/// The default is 0 (firmware), 2 (option ROMs), 4 (boot loader and kernel), 7 (Secure Boot), 8 (GRUB's
/// commands), 9 (initrd) and 12 (systemd-boot's command line). It leaves out those that follow the hardware's
/// settings, and those that change after boot.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "Vec<u8>", into = "Vec<u8>")]
pub struct Pcrs(u32);

impl Pcrs {
    pub(super) fn only(index: u8) -> Self {
        Self(1 << index)
    }

    fn indices(&self) -> impl Iterator<Item = u8> {
        (0..COUNT).filter(|index| self.0 >> index & 1 == 1)
    }

    /// Its `TPML_PCR_SELECTION`: one bank, and three bytes of bitmap.
    pub(super) fn selection(&self) -> Vec<u8> {
        [&1u32.to_be_bytes()[..], &ALG_SHA256.to_be_bytes(), &[3], &self.0.to_le_bytes()[..3]].concat()
    }
}

impl Default for Pcrs {
    fn default() -> Self {
        Self([0, 2, 4, 7, 8, 9, 12].iter().map(|index| 1 << index).sum())
    }
}

fn not_a_pcr(text: impl fmt::Debug) -> ParseError {
    ParseError(format!("{text:?} is not a PCR: they go from 0 to {}", COUNT - 1))
}

impl TryFrom<Vec<u8>> for Pcrs {
    type Error = ParseError;

    fn try_from(indices: Vec<u8>) -> Result<Self, ParseError> {
        if let Some(index) = indices.iter().find(|index| **index >= COUNT) {
            return Err(not_a_pcr(index));
        }
        let bits = indices.iter().map(|index| 1 << index).reduce(|a, b| a | b);
        bits.map(Self).ok_or_else(|| ParseError("at least one PCR is needed".into()))
    }
}

impl From<Pcrs> for Vec<u8> {
    fn from(pcrs: Pcrs) -> Self {
        pcrs.indices().collect()
    }
}

impl FromStr for Pcrs {
    type Err = ParseError;

    fn from_str(list: &str) -> Result<Self, ParseError> {
        let indices = list.split(',').map(|text| text.trim().parse().map_err(|_| not_a_pcr(text)));
        indices.collect::<Result<Vec<u8>, _>>()?.try_into()
    }
}

impl fmt::Display for Pcrs {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.indices().map(|index| index.to_string()).collect::<Vec<_>>().join(","))
    }
}

/// The values of some [`Pcrs`].
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(try_from = "BTreeMap<String, Hex<32>>")]
pub(super) struct PcrValues(BTreeMap<u8, Hex<32>>);

impl PcrValues {
    pub(super) fn read<E>(pcrs: &Pcrs, mut read: impl FnMut(u8) -> Result<[u8; 32], E>) -> Result<Self, E> {
        pcrs.indices().map(|index| Ok((index, Hex(read(index)?)))).collect::<Result<_, E>>().map(Self)
    }

    pub(super) fn pcrs(&self) -> Pcrs {
        Pcrs(self.0.keys().map(|index| 1 << index).sum())
    }

    pub(super) fn digest(&self) -> Hex<32> {
        Hex::sha256(&self.0.values().map(|value| &value.0[..]).collect::<Vec<_>>())
    }

    /// Three bytes of bitmap, and then the values in order.
    pub(super) fn encode(&self) -> Vec<u8> {
        let bitmap = self.pcrs().0.to_le_bytes().into_iter().take(3);
        bitmap.chain(self.0.values().flat_map(|value| value.0)).collect()
    }

    pub(super) fn decode(bytes: &[u8]) -> Option<Self> {
        let mut reader = Reader(bytes);
        let [low, middle, high] = reader.array().filter(|bitmap| *bitmap != [0; 3])?;
        let pcrs = Pcrs(u32::from_le_bytes([low, middle, high, 0]));
        let values = Self::read(&pcrs, |_| reader.array().ok_or(())).ok()?;
        reader.end().map(|()| values)
    }

    pub(super) fn compare(&self, expected: &Self) -> Comparison {
        let mut comparison = Comparison::default();
        for (index, expected) in &expected.0 {
            let field = format!("PCR {index}");
            match self.0.get(index) {
                Some(found) => comparison.equal(&field, found, expected),
                None => comparison.differs(&field, "not quoted", expected),
            }
        }
        comparison
    }
}

impl Serialize for PcrValues {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.0.iter().map(|(index, value)| (index.to_string(), value)))
    }
}

impl TryFrom<BTreeMap<String, Hex<32>>> for PcrValues {
    type Error = ParseError;

    fn try_from(table: BTreeMap<String, Hex<32>>) -> Result<Self, ParseError> {
        let mut values = BTreeMap::new();
        for (key, value) in table {
            // Only one spelling, or "07" could silently override "7".
            let index = (0..COUNT).find(|index| index.to_string() == key).ok_or_else(|| not_a_pcr(&key))?;
            values.insert(index, value);
        }
        Pcrs::try_from(values.keys().copied().collect::<Vec<_>>())?;
        Ok(Self(values))
    }
}
