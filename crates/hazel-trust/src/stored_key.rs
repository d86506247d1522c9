//! A key as 64 hexadecimal digits, for `#[serde(with)]`. Keys have no such form by themselves, so that none is
//! printed by accident.

use hazel_core::Key;
use serde::de::Error;
use serde::{Deserialize, Deserializer, Serializer};
use zeroize::Zeroizing;

/// Its digits.
pub fn digits(key: &Key) -> Zeroizing<String> {
    base16ct::lower::encode_string(key.expose()).into()
}

/// The key that has these digits.
pub fn parse(digits: &str) -> Option<Key> {
    let mut key = Zeroizing::new([0; 32]);
    (base16ct::mixed::decode(digits, &mut *key).ok()?.len() == 32).then(|| Key::from_bytes(&key))
}

/// Writes one.
pub fn serialize<S: Serializer>(key: &Key, out: S) -> Result<S::Ok, S::Error> {
    out.serialize_str(&digits(key))
}

/// Reads one.
pub fn deserialize<'a, D: Deserializer<'a>>(input: D) -> Result<Key, D::Error> {
    parse(&Zeroizing::new(String::deserialize(input)?)).ok_or_else(|| D::Error::custom("not a key"))
}
