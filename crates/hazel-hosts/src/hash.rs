//! The hash functions that DH-HMAC-CHAP numbers.

use aws_lc_rs::{digest, hmac};

/// A hash function, as its number in messages and in secrets.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "their names say it all")]
pub enum Hash {
    Sha256 = 1,
    Sha384 = 2,
    Sha512 = 3,
}

impl Hash {
    /// The preferred one first.
    pub const ALL: [Self; 3] = [Self::Sha512, Self::Sha384, Self::Sha256];

    /// The one with this number.
    pub fn from_id(id: u8) -> Option<Self> {
        Self::ALL.into_iter().find(|&hash| hash as u8 == id)
    }

    fn algorithm(self) -> hmac::Algorithm {
        match self {
            Self::Sha256 => hmac::HMAC_SHA256,
            Self::Sha384 => hmac::HMAC_SHA384,
            Self::Sha512 => hmac::HMAC_SHA512,
        }
    }

    /// The length of a digest, in bytes.
    pub fn output_len(self) -> u8 {
        16 + 16 * self as u8
    }

    /// The digest of `data`.
    pub fn digest(self, data: &[u8]) -> digest::Digest {
        digest::digest(self.algorithm().digest_algorithm(), data)
    }

    /// The HMAC of `parts`, one after another.
    pub fn mac(self, key: &[u8], parts: &[&[u8]]) -> hmac::Tag {
        let mut context = hmac::Context::with_key(&hmac::Key::new(self.algorithm(), key));
        parts.iter().for_each(|part| context.update(part));
        context.sign()
    }
}
