//! The keys that a catalog holds.

use std::collections::BTreeMap;
use std::sync::Arc;

use hazel_core::Key;
use hazel_trust::stored_key;
use serde::{Deserialize, Serialize};

/// A key that a catalog holds. Its copies share it, since each key takes locked memory.
#[derive(Clone, PartialEq, Eq)]
pub struct Secret(pub Arc<Key>);

impl Secret {
    /// Draws one.
    pub fn random() -> Self {
        Self(Key::random().into())
    }
}

impl Serialize for Secret {
    fn serialize<S: serde::Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        stored_key::serialize(&self.0, out)
    }
}

impl<'a> Deserialize<'a> for Secret {
    fn deserialize<D: serde::Deserializer<'a>>(input: D) -> Result<Self, D::Error> {
        stored_key::deserialize(input).map(|key| Self(key.into()))
    }
}

/// Keys by their fingerprints.
pub(crate) type Keyring = BTreeMap<String, Secret>;
