//! Volume keys that any one backup opens, and the broker does not. No I/O.
//!
//! Each backup holds a private key, of which the broker keeps only the public half. So the broker's store and an old
//! copy of a disk do not bring back a volume that was deleted.

use std::collections::{BTreeMap, BTreeSet};

use base16ct::lower::{decode_vec, encode_string};
use hazel_core::Key;
use hazel_trust::{Envelope, SecretBuffer, agreement};
use serde::{Deserialize, Serialize};

use crate::catalog::Keyring;
use crate::secret::Secret;

/// Bytes in hexadecimal.
type Hex = String;

/// The public halves of the backups' keys.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Recipients {
    /// Retired ones too.
    pub all: BTreeSet<Hex>,
    /// Those that get no further keys.
    pub retired: BTreeSet<Hex>,
}

/// The public half of a backup's key.
pub fn recipient(private: &Key) -> Hex {
    encode_string(&agreement::public_half(private))
}

/// A receipt is only a name in the store, so it carries a MAC: a forged one would be sent every key.
fn receipt(key: &Key, kind: &str, public: &str) -> String {
    let mac = key.derive(&[b"receipt ", kind.as_bytes(), b" ", public.as_bytes()]);
    format!("{kind}-{public}-{}", encode_string(&mac.expose()[..16]))
}

impl Recipients {
    /// Those that genuine receipts name.
    pub fn from_receipts(key: &Key, receipts: &BTreeSet<String>) -> Self {
        let of_kind = |kind: &str| {
            let public = |name: &String| {
                let public = name.strip_prefix(kind)?.split('-').nth(1)?;
                (receipt(key, kind, public) == *name).then(|| public.to_owned())
            };
            receipts.iter().filter_map(public).collect()
        };
        Self { all: of_kind("backup"), retired: of_kind("retired") }
    }

    /// The receipts that name them.
    pub fn receipts(&self, key: &Key) -> BTreeSet<String> {
        let all = self.all.iter().map(|public| receipt(key, "backup", public));
        all.chain(self.retired.iter().map(|public| receipt(key, "retired", public))).collect()
    }

    /// Those that still get new keys.
    pub fn current(&self) -> impl Iterator<Item = &Hex> {
        self.all.difference(&self.retired)
    }
}

#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct SealedKeys {
    /// The public half of a key that was used once.
    sender: Hex,
    /// A random key, in an envelope for each recipient.
    wrapped: BTreeMap<Hex, Hex>,
    /// The keys, in an envelope under that one.
    keys: Hex,
}

fn envelope(key: &Key) -> Envelope<'_> {
    Envelope::new(b"HAZELKEY", "backup", key)
}

fn wrapping_key(private: &Key, other: &str, sender: &str, recipient: &str) -> Option<Key> {
    let shared = agreement::shared_secret(private, &decode_vec(other).ok()?)?;
    Some(shared.derive(&[sender.as_bytes(), recipient.as_bytes()]))
}

impl SealedKeys {
    /// Absent if there is nobody to open them.
    pub(crate) fn seal(keys: &Keyring, recipients: &Recipients) -> Option<Self> {
        let (private, content_key) = (Key::random(), Key::random());
        let sender = recipient(&private);
        let wrap = |public: &Hex| {
            let key = wrapping_key(&private, public, &sender, public)?;
            Some((public.clone(), encode_string(&envelope(&key).seal(content_key.expose()))))
        };
        let wrapped: BTreeMap<_, _> = recipients.current().filter_map(wrap).collect();
        let keys = || encode_string(&envelope(&content_key).seal(&SecretBuffer::json(keys)));
        (!wrapped.is_empty()).then(|| Self { keys: keys(), sender, wrapped })
    }

    pub(crate) fn open(&self, Secret(private): &Secret) -> Option<Keyring> {
        let public = recipient(private);
        let key = wrapping_key(private, &self.sender, &self.sender, &public)?;
        let wrapped = decode_vec(self.wrapped.get(&public)?).ok()?;
        let key = envelope(&key).open(&wrapped, |bytes| bytes.try_into().ok().map(Key::from_bytes)).ok()?;
        envelope(&key).open(&decode_vec(&self.keys).ok()?, |text| serde_json::from_slice(text).ok()).ok()
    }
}
