//! Secrets as they are stored: versioned, encrypted and checksummed. No I/O.
//!
//! ```text
//! envelope = magic[8] version:u32 salt[32] ciphertext tag[16] checksum[32]      BLAKE3 of all before it
//! ```
//!
//! The cipher is AES-256-GCM, with the first three fields as associated data. Each salt is random and gives a key of
//! its own, so the nonce is zero. The checksum only tells damage from a wrong key.

use aws_lc_rs::aead::{AES_256_GCM, Aad, LessSafeKey, Nonce, UnboundKey};
use hazel_core::{Key, random_bytes};
use zeroize::Zeroizing;

const VERSION: u32 = 1;
const HEADER_LEN: usize = 44;

/// Why a file of secrets does not open.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum EnvelopeError {
    /// It does not start as it should.
    #[error("it is empty, or some other kind of file")]
    OtherKind,
    /// A later Hazel wrote it.
    #[error("it has version {0}, which is newer than this Hazel reads; upgrade Hazel")]
    NewerVersion(u32),
    /// It fails its checksum, or makes no sense.
    #[error("it is damaged")]
    Damaged,
    /// It is whole, but fails its tag.
    #[error("it was encrypted under another {0}, or has been forged")]
    WrongSecret(&'static str),
}

/// A kind of file, and what it is encrypted under.
pub struct Envelope<'a> {
    magic: &'static [u8; 8],
    secret_name: &'static str,
    key_for: KeyForSalt<'a>,
}

type KeyForSalt<'a> = Box<dyn Fn(&[u8; 32]) -> Key + 'a>;

impl<'a> Envelope<'a> {
    /// How much longer the stored form is than the contents.
    pub const OVERHEAD: usize = HEADER_LEN + 16 + blake3::OUT_LEN;

    /// Under a key, which errors call by this name.
    pub fn new(magic: &'static [u8; 8], secret_name: &'static str, key: &'a Key) -> Self {
        Self::derived(magic, secret_name, |salt| key.derive(&[salt]))
    }

    /// Under whatever `key_for` makes of each salt.
    pub fn derived(
        magic: &'static [u8; 8],
        secret_name: &'static str,
        key_for: impl Fn(&[u8; 32]) -> Key + 'a,
    ) -> Self {
        Self { magic, secret_name, key_for: Box::new(key_for) }
    }

    /// The stored form of `contents`.
    pub fn seal(&self, contents: &[u8]) -> Vec<u8> {
        self.seal_into(Vec::with_capacity(contents.len() + Self::OVERHEAD), |buffer| buffer.extend(contents))
    }

    /// The same for what `append` adds to `buffer`, which is encrypted where it lies. With room for the
    /// [overhead](Self::OVERHEAD) too, nothing is copied.
    pub fn seal_into(&self, buffer: Vec<u8>, append: impl FnOnce(&mut Vec<u8>)) -> Vec<u8> {
        self.seal_with(random_bytes(), buffer, append)
    }

    fn seal_with(&self, salt: [u8; 32], mut sealed: Vec<u8>, append: impl FnOnce(&mut Vec<u8>)) -> Vec<u8> {
        sealed.clear();
        sealed.extend([&self.magic[..], &VERSION.to_le_bytes(), &salt].concat());
        append(&mut sealed);
        let (header, body) = sealed.split_at_mut(HEADER_LEN);
        let tag = self.cipher(&salt).seal_in_place_separate_tag(nonce(), Aad::from(header), body);
        sealed.extend(tag.expect("it is far below GCM's limit").as_ref());
        sealed.extend(blake3::hash(&sealed).as_bytes());
        sealed
    }

    /// Checks and decrypts the stored form, and gives the contents to `decode`.
    pub fn open<T>(
        &self,
        sealed: &[u8],
        decode: impl FnOnce(&[u8]) -> Option<T>,
    ) -> Result<T, EnvelopeError> {
        self.open_in_place(&mut Zeroizing::new(sealed.to_vec()), decode)
    }

    /// The same with no copy. The contents stay in `sealed`.
    pub fn open_in_place<T>(
        &self,
        sealed: &mut [u8],
        decode: impl FnOnce(&[u8]) -> Option<T>,
    ) -> Result<T, EnvelopeError> {
        let fields = sealed.strip_prefix(self.magic).ok_or(EnvelopeError::OtherKind)?;
        let (version, rest) = fields.split_first_chunk().ok_or(EnvelopeError::Damaged)?;
        let (version, salt) =
            (u32::from_le_bytes(*version), *rest.first_chunk().ok_or(EnvelopeError::Damaged)?);
        // Every version ends in this checksum, so a damaged file is never taken for a newer one.
        let (header, body) = sealed
            .split_last_chunk_mut::<{ blake3::OUT_LEN }>()
            .filter(|(covered, checksum)| blake3::hash(covered) == **checksum)
            .and_then(|(covered, _)| covered.split_at_mut_checked(HEADER_LEN))
            .ok_or(EnvelopeError::Damaged)?;
        if version > VERSION {
            return Err(EnvelopeError::NewerVersion(version));
        }
        let contents = self.cipher(&salt).open_in_place(nonce(), Aad::from(header), body);
        decode(contents.map_err(|_| EnvelopeError::WrongSecret(self.secret_name))?)
            .ok_or(EnvelopeError::Damaged)
    }

    fn cipher(&self, salt: &[u8; 32]) -> LessSafeKey {
        let key = (self.key_for)(salt);
        LessSafeKey::new(UnboundKey::new(&AES_256_GCM, key.expose()).expect("a key has 32 bytes"))
    }
}

fn nonce() -> Nonce {
    Nonce::assume_unique_for_key([0; 12])
}

#[cfg(test)]
mod tests {
    use super::*;

    fn catalog(key: &Key) -> Envelope<'_> {
        Envelope::new(b"HAZELKBS", "store key", key)
    }

    fn open(envelope: &Envelope, sealed: &[u8]) -> Result<Vec<u8>, EnvelopeError> {
        envelope.open(sealed, |contents| Some(contents.into()))
    }

    fn with_checksum(covered: &[u8]) -> Vec<u8> {
        [covered, blake3::hash(covered).as_bytes()].concat()
    }

    /// The expected ciphertext and tag come from Python's `cryptography`.
    #[test]
    fn the_stored_form_is_fixed() {
        let key = Key::from_bytes(&[1; 32]);
        let body = base16ct::lower::decode_vec("92d6950bb6ac086db8ae8bf3a8087f4d27ede5c47d42").unwrap();
        let stored = with_checksum(&[&b"HAZELKBS"[..], &[1, 0, 0, 0], &[2; 32], &body].concat());
        assert_eq!(catalog(&key).seal_with([2; 32], Vec::new(), |it| it.extend(b"secret")), stored);
        assert_eq!(open(&catalog(&key), &stored).unwrap(), b"secret");
    }

    #[test]
    fn damage_forgery_and_a_newer_version_are_told_apart() {
        let [store_key, other] = &[Key::random(), Key::random()];
        let envelope = &catalog(store_key);
        let sealed = envelope.seal(b"secret");
        assert_ne!(sealed, envelope.seal(b"secret"));
        assert_eq!(open(&catalog(other), &sealed), Err(EnvelopeError::WrongSecret("store key")));
        assert_eq!(open(&Envelope::new(b"HAZELBAK", "", store_key), &sealed), Err(EnvelopeError::OtherKind));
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
