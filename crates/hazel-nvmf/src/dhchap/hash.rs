//! The hash functions that the protocol numbers.

use aws_lc_rs::{digest, hmac};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Hash {
    Sha256 = 1,
    Sha384 = 2,
    Sha512 = 3,
}

impl Hash {
    /// The preferred one first.
    pub(super) const ALL: [Self; 3] = [Self::Sha512, Self::Sha384, Self::Sha256];

    pub(super) fn from_id(id: u8) -> Option<Self> {
        Self::ALL.into_iter().find(|&hash| hash as u8 == id)
    }

    fn algorithm(self) -> hmac::Algorithm {
        match self {
            Self::Sha256 => hmac::HMAC_SHA256,
            Self::Sha384 => hmac::HMAC_SHA384,
            Self::Sha512 => hmac::HMAC_SHA512,
        }
    }

    pub(super) fn output_len(self) -> u8 {
        16 + 16 * self as u8
    }

    pub(super) fn digest(self, data: &[u8]) -> digest::Digest {
        digest::digest(self.algorithm().digest_algorithm(), data)
    }

    pub(super) fn mac(self, key: &[u8], parts: &[&[u8]]) -> hmac::Tag {
        let mut context = hmac::Context::with_key(&hmac::Key::new(self.algorithm(), key));
        parts.iter().for_each(|part| context.update(part));
        context.sign()
    }
}
