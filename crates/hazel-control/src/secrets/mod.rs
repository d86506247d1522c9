//! Secrets at rest and on their way.

pub mod agreement;
mod directory;
mod envelope;
mod source;
pub(crate) mod wrap;

use std::io;

pub use directory::{KeyDirectory, Progress, Record};
pub use envelope::{Envelope, EnvelopeError};
pub use source::{KeySource, KeySourceError};
use zeroize::Zeroizing;

/// Bytes that are wiped when dropped, and that leave no copy behind when they grow.
#[derive(Default)]
pub struct SecretBuffer(Zeroizing<Vec<u8>>);

impl SecretBuffer {
    /// A value as JSON.
    pub fn json(value: &impl serde::Serialize) -> Self {
        let mut buffer = Self::default();
        serde_json::to_writer(&mut buffer, value).expect("Hazel's own types have a JSON form");
        buffer
    }
}

impl std::ops::Deref for SecretBuffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.0
    }
}

impl io::Write for SecretBuffer {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.0.capacity() - self.0.len() < bytes.len() {
            let mut larger = Zeroizing::new(Vec::with_capacity(2 * (self.0.len() + bytes.len())));
            larger.extend_from_slice(&self.0);
            self.0 = larger;
        }
        self.0.extend_from_slice(bytes);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// A key as 64 hexadecimal digits, for `#[serde(with)]`. Keys have no such form by themselves, so that none is
/// printed by accident.
pub mod stored_key {
    use hazel_core::Key;
    use serde::de::Error;
    use serde::{Deserialize, Deserializer, Serializer};
    use zeroize::Zeroizing;

    pub(crate) fn digits(key: &Key) -> Zeroizing<String> {
        base16ct::lower::encode_string(key.expose()).into()
    }

    pub(crate) fn parse(digits: &str) -> Option<Key> {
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
}
