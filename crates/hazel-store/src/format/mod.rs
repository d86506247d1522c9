//! The stored formats, with no I/O. All integers are little-endian.

pub(crate) mod anchor;
pub(crate) mod directory;
pub(crate) mod geometry;
pub(crate) mod header;
pub(crate) mod journal;
pub(crate) mod leaf_page;
pub(crate) mod progress;
pub(crate) mod stamp;
pub(crate) mod voids;

use hazel_core::Key;
use subtle::ConstantTimeEq;

/// The version of every format here. They change together, and the anchor's is checked first.
pub(crate) const VERSION: u32 = 1;

/// A 128-bit keyed hash.
pub(crate) type Mac = [u8; 16];

/// One key for each use of the anchor's secret, so that nothing made for one passes for another.
pub(crate) struct Keys {
    pub(crate) header: MacKey,
    pub(crate) journal: MacKey,
    pub(crate) restart: MacKey,
    pub(crate) directory: MacKey,
    pub(crate) root: MacKey,
    pub(crate) stamp: MacKey,
    pub(crate) progress: MacKey,
    pub(crate) label: MacKey,
    pub(crate) tree: Key,
}

impl Keys {
    pub(crate) fn derive(secret: &Key) -> Self {
        let key = |purpose: &str| secret.derive(&[b"hazel store ", purpose.as_bytes()]);
        Self {
            header: MacKey(key("header")),
            journal: MacKey(key("journal")),
            restart: MacKey(key("restart")),
            directory: MacKey(key("directory")),
            root: MacKey(key("root")),
            stamp: MacKey(key("stamp")),
            progress: MacKey(key("progress")),
            label: MacKey(key("label")),
            tree: key("tree"),
        }
    }
}

pub(crate) struct MacKey(Key);

impl MacKey {
    pub(crate) fn mac(&self, bytes: &[u8]) -> Mac {
        let hash = blake3::keyed_hash(self.0.expose(), bytes);
        std::array::from_fn(|index| hash.as_bytes()[index])
    }

    /// Puts the MAC of the rest of `bytes` in its first 16.
    pub(crate) fn sign(&self, bytes: &mut [u8]) -> Mac {
        let (slot, rest) = bytes.split_at_mut(size_of::<Mac>());
        let mac = self.mac(rest);
        slot.copy_from_slice(&mac);
        mac
    }

    /// Checks what [`sign`](Self::sign) made.
    pub(crate) fn verify(&self, bytes: &[u8]) -> bool {
        bytes.split_first_chunk().is_some_and(|(mac, rest): (&Mac, _)| self.mac(rest).ct_eq(mac).into())
    }
}

#[cfg(test)]
pub(crate) fn test_keys() -> Keys {
    Keys::derive(&Key::from_bytes(&[7; 32]))
}
