//! Secrets as they are stored: versioned, encrypted and checksummed. No I/O.
//!
//! ```text
//! envelope = magic[8] version:u32 salt[32] ciphertext tag[16] checksum[32]      BLAKE3 of all before it
//! ```
//!
//! The cipher is AES-256-GCM, with the first three fields as associated data. Each salt is random and gives a key of
//! its own, so the nonce is zero. The checksum only tells damage from a wrong key.

use argon2::{Algorithm, Argon2, Params};
use aws_lc_rs::aead::{AES_256_GCM, Aad, LessSafeKey, Nonce, UnboundKey};
use hazel_core::{Key, random_bytes};
use zeroize::Zeroizing;

use crate::codec::Reader;

const VERSION: u32 = 1;
const HEADER_LEN: usize = 44;
/// Room for some hundred thousand volumes.
pub(crate) const MAX_LEN: usize = 64 << 20;

/// Why a file of secrets does not open.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum EnvelopeError {
    /// It does not start as it should.
    #[error("it is empty, or some other kind of file")]
    OtherKind,
    /// A later Hazel wrote it.
    #[error("it has version {0}, which is newer than this Hazel reads (version {VERSION}); upgrade Hazel")]
    NewerVersion(u32),
    /// It fails its checksum, or makes no sense.
    #[error("it is damaged")]
    Damaged,
    /// It is whole, but fails its tag.
    #[error("it was encrypted under another {0}, or has been forged")]
    WrongSecret(&'static str),
}

/// What a file is, and what it is encrypted under.
#[derive(Clone, Copy)]
pub(crate) enum Envelope<'a> {
    Catalog { store_key: &'a Key },
    Backup { passphrase: &'a str },
}

impl Envelope<'_> {
    pub(crate) fn seal(self, contents: &[u8]) -> Vec<u8> {
        self.seal_with(random_bytes(), contents)
    }

    fn seal_with(self, salt: [u8; 32], contents: &[u8]) -> Vec<u8> {
        let header = [self.magic(), &VERSION.to_le_bytes()[..], &salt].concat();
        let mut body = contents.to_vec();
        let tag = self.cipher(&salt).seal_in_place_separate_tag(nonce(), Aad::from(&header), &mut body);
        let mut sealed = [&header, &body, tag.expect("it is far below GCM's limit").as_ref()].concat();
        sealed.extend(blake3::hash(&sealed).as_bytes());
        sealed
    }

    pub(crate) fn open<T>(
        self,
        sealed: &[u8],
        decode: impl FnOnce(&[u8]) -> Option<T>,
    ) -> Result<T, EnvelopeError> {
        let mut fields = Reader(sealed.strip_prefix(self.magic()).ok_or(EnvelopeError::OtherKind)?);
        let (version, salt) = fields.u32().zip(fields.array()).ok_or(EnvelopeError::Damaged)?;
        // Every version ends in this checksum, so a damaged file is never taken for a newer one.
        let (header, body) = sealed
            .split_last_chunk::<{ blake3::OUT_LEN }>()
            .filter(|(covered, checksum)| blake3::hash(covered) == **checksum)
            .and_then(|(covered, _)| covered.split_at_checked(HEADER_LEN))
            .ok_or(EnvelopeError::Damaged)?;
        if version > VERSION {
            return Err(EnvelopeError::NewerVersion(version));
        }
        let mut body = Zeroizing::new(body.to_vec());
        let contents = self.cipher(salt).open_in_place(nonce(), Aad::from(header), &mut body);
        decode(contents.map_err(|_| EnvelopeError::WrongSecret(self.secret_name()))?)
            .ok_or(EnvelopeError::Damaged)
    }

    fn magic(self) -> &'static [u8] {
        match self {
            Self::Catalog { .. } => b"HAZELKBS",
            Self::Backup { .. } => b"HAZELBAK",
        }
    }

    fn secret_name(self) -> &'static str {
        match self {
            Self::Catalog { .. } => "store key",
            Self::Backup { .. } => "passphrase",
        }
    }

    fn cipher(self, salt: &[u8; 32]) -> LessSafeKey {
        let key = match self {
            Self::Catalog { store_key } => store_key.derive(&[salt]),
            Self::Backup { passphrase } => stretch(passphrase, salt),
        };
        LessSafeKey::new(UnboundKey::new(&AES_256_GCM, key.expose()).expect("a key has 32 bytes"))
    }
}

fn nonce() -> Nonce {
    Nonce::assume_unique_for_key([0; 12])
}

/// Argon2id with 64 MiB, 3 passes and 4 lanes: RFC 9106's choice for machines with little memory.
fn stretch(passphrase: &str, salt: &[u8; 32]) -> Key {
    let mut key = Zeroizing::new([0; 32]);
    let params = Params::new(64 << 10, 3, 4, None).expect("these are in range");
    let mut memory = Zeroizing::new(vec![argon2::Block::default(); params.block_count()]);
    Argon2::new(Algorithm::Argon2id, argon2::Version::V0x13, params)
        .hash_password_into_with_memory(passphrase.as_bytes(), salt, &mut *key, &mut *memory)
        .expect("the lengths are in range");
    Key::from_bytes(&key)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn open(envelope: Envelope, sealed: &[u8]) -> Result<Vec<u8>, EnvelopeError> {
        envelope.open(sealed, |contents| Some(contents.into()))
    }

    fn with_checksum(covered: &[u8]) -> Vec<u8> {
        [covered, blake3::hash(covered).as_bytes()].concat()
    }

    /// The expected ciphertexts and tags come from Python's `cryptography` and `argon2-cffi`.
    #[test]
    fn the_stored_form_is_fixed() {
        let store_key = &Key::from_bytes(&[1; 32]);
        for (envelope, magic, body) in [
            (Envelope::Catalog { store_key }, b"HAZELKBS", "92d6950bb6ac086db8ae8bf3a8087f4d27ede5c47d42"),
            (
                Envelope::Backup { passphrase: "zwölf Wörter" },
                b"HAZELBAK",
                "e3626f1b253aa945594b07d6d3c7cd5274ba9b198f64",
            ),
        ] {
            let body = base16ct::lower::decode_vec(body).unwrap();
            let stored = with_checksum(&[&magic[..], &[1, 0, 0, 0], &[2; 32], &body].concat());
            assert_eq!(envelope.seal_with([2; 32], b"secret"), stored);
            assert_eq!(open(envelope, &stored).unwrap(), b"secret");
        }
    }

    #[test]
    fn damage_forgery_and_a_newer_version_are_told_apart() {
        let [store_key, other] = &[Key::random(), Key::random()];
        let envelope = Envelope::Catalog { store_key };
        let sealed = envelope.seal(b"secret");
        assert_ne!(sealed, envelope.seal(b"secret"));
        assert_eq!(
            open(Envelope::Catalog { store_key: other }, &sealed),
            Err(EnvelopeError::WrongSecret("store key"))
        );
        assert_eq!(open(Envelope::Backup { passphrase: "" }, &sealed), Err(EnvelopeError::OtherKind));
        assert_eq!(envelope.open(&sealed, |_| None::<()>), Err(EnvelopeError::Damaged));

        let covered = sealed.len() - blake3::OUT_LEN;
        for bit in 8 * 8..sealed.len() * 8 {
            let (at, mut changed) = (bit / 8, sealed.clone());
            changed[at] ^= 1 << (bit % 8);
            assert_eq!(open(envelope, &changed), Err(EnvelopeError::Damaged));
            assert_eq!(open(envelope, &sealed[..at]), Err(EnvelopeError::Damaged));
            if at < covered {
                open(envelope, &with_checksum(&changed[..covered])).unwrap_err();
                open(envelope, &with_checksum(&sealed[..at])).unwrap_err();
            }
        }
        let newer = with_checksum(&[&b"HAZELKBS\x02\0\0\0"[..], &[0; 32]].concat());
        assert_eq!(open(envelope, &newer), Err(EnvelopeError::NewerVersion(2)));
    }
}
