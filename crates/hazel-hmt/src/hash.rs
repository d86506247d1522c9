//! Hash values and the keyed functions that make them.

use std::{array, fmt};

use zeroize::Zeroizing;

use crate::dimensions::ROOT_LEVEL;
use crate::position::{FAN_OUT, LEAF_LEVEL};

/// The value of a leaf or a node.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Hash([u8; 16]);

impl Hash {
    /// An unset leaf, and any node with only unset leaves beneath it.
    pub const EMPTY: Self = Self([0; 16]);

    /// The hash that [`Hash::to_bytes`] turned into `bytes`.
    pub const fn from_bytes(bytes: [u8; 16]) -> Self {
        Self(bytes)
    }

    /// The form in which a hash is stored.
    pub const fn to_bytes(self) -> [u8; 16] {
        self.0
    }
}

impl fmt::Debug for Hash {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "Hash({:032x})", u128::from_be_bytes(self.0))
    }
}

/// A key for each level. Separating levels by key, and not by a prefix, keeps each input a whole number of
/// BLAKE3 blocks, and lets the four chunks of a 4096-byte leaf be hashed side by side.
pub(crate) struct Keys {
    by_level: Zeroizing<Box<[[u8; 32]]>>,
    #[cfg(test)]
    pub(crate) nodes_hashed: std::sync::atomic::AtomicUsize,
}

impl Keys {
    pub(crate) fn derive(secret: &[u8; 32]) -> Self {
        let derive = |level| {
            let mut hasher = Zeroizing::new(blake3::Hasher::new_keyed(secret));
            *Zeroizing::new(hasher.update(&[level]).finalize()).as_bytes()
        };
        Self {
            by_level: Zeroizing::new((LEAF_LEVEL..=ROOT_LEVEL).map(derive).collect()),
            #[cfg(test)]
            nodes_hashed: 0.into(),
        }
    }

    pub(crate) fn hash_leaf(&self, data: &[u8]) -> Hash {
        self.hash(LEAF_LEVEL, data)
    }

    /// The node at `level` whose children `child` gives by slot.
    pub(crate) fn hash_node(&self, level: u8, child: impl Fn(usize) -> Hash) -> Hash {
        let children: [_; FAN_OUT] = array::from_fn(|slot| child(slot).0);
        if children == [Hash::EMPTY.0; FAN_OUT] {
            return Hash::EMPTY;
        }
        #[cfg(test)]
        self.nodes_hashed.fetch_add(1, std::sync::atomic::Ordering::Relaxed);
        self.hash(level, children.as_flattened())
    }

    fn hash(&self, level: u8, input: &[u8]) -> Hash {
        let full = blake3::keyed_hash(&self.by_level[usize::from(level)], input);
        let mut truncated = [0; 16];
        truncated.copy_from_slice(&full.as_bytes()[..16]);
        Hash(truncated)
    }
}
