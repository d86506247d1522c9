//! Secrets as they are stored: versioned, encrypted and checksummed. No I/O.
//!
//! ```text
//! envelope = magic[8] version:u32 salt[32] ciphertext tag[16] checksum[32]      BLAKE3 of all before it
//! ```
//!
//! The cipher is AES-256-GCM, with the first three fields as associated data. Each salt is random and gives a key of
//! its own, so the nonce is zero. The checksum only tells damage from a wrong key, so the *bare* form, for bulk data, has none.

use std::ops::Range;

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
    pub const OVERHEAD: usize = Self::BARE_OVERHEAD + blake3::OUT_LEN;
    /// The same for the bare form.
    pub const BARE_OVERHEAD: usize = HEADER_LEN + 16;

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
        self.seal_with(random_bytes(), contents)
    }

    fn seal_with(&self, salt: [u8; 32], contents: &[u8]) -> Vec<u8> {
        let mut sealed = Vec::with_capacity(contents.len() + Self::OVERHEAD);
        self.encrypt(salt, &mut sealed, |buffer| buffer.extend(contents));
        sealed.extend(blake3::hash(&sealed).as_bytes());
        sealed
    }

    /// Leaves in `sealed` the bare form of what `append` adds to it, which is encrypted where it lies.
    pub fn seal_bare(&self, sealed: &mut Vec<u8>, append: impl FnOnce(&mut Vec<u8>)) {
        self.encrypt(random_bytes(), sealed, append);
    }

    fn encrypt(&self, salt: [u8; 32], sealed: &mut Vec<u8>, append: impl FnOnce(&mut Vec<u8>)) {
        sealed.clear();
        sealed.extend([&self.magic[..], &VERSION.to_le_bytes(), &salt].concat());
        append(sealed);
        let (header, body) = sealed.split_at_mut(HEADER_LEN);
        let tag = self.cipher(&salt).seal_in_place_separate_tag(nonce(), Aad::from(header), body);
        sealed.extend(tag.expect("it is far below GCM's limit").as_ref());
    }

    /// Checks and decrypts the stored form, and gives the contents to `decode`.
    pub fn open<T>(
        &self,
        sealed: &[u8],
        decode: impl FnOnce(&[u8]) -> Option<T>,
    ) -> Result<T, EnvelopeError> {
        self.header(sealed)?;
        // Every version ends in this checksum, so a damaged file is never taken for a newer one.
        let (bare, _) = sealed
            .split_last_chunk::<{ blake3::OUT_LEN }>()
            .filter(|(bare, checksum)| bare.len() >= HEADER_LEN && blake3::hash(bare) == **checksum)
            .ok_or(EnvelopeError::Damaged)?;
        let mut bare = Zeroizing::new(bare.to_vec());
        let contents = self.open_bare(&mut bare)?;
        decode(&bare[contents]).ok_or(EnvelopeError::Damaged)
    }

    /// Checks the bare form, and decrypts it where it lies. Returns where the contents are in `sealed`.
    pub fn open_bare(&self, sealed: &mut [u8]) -> Result<Range<usize>, EnvelopeError> {
        let (version, salt) = self.header(sealed)?;
        if version > VERSION {
            return Err(EnvelopeError::NewerVersion(version));
        }
        let (header, body) = sealed.split_at_mut(HEADER_LEN);
        let contents = self.cipher(&salt).open_in_place(nonce(), Aad::from(header), body);
        let len = contents.map_err(|_| EnvelopeError::WrongSecret(self.secret_name))?.len();
        Ok(HEADER_LEN..HEADER_LEN + len)
    }

    /// The version and the salt.
    fn header(&self, sealed: &[u8]) -> Result<(u32, [u8; 32]), EnvelopeError> {
        let fields = sealed.strip_prefix(self.magic).ok_or(EnvelopeError::OtherKind)?;
        let (version, rest) = fields.split_first_chunk().ok_or(EnvelopeError::Damaged)?;
        Ok((u32::from_le_bytes(*version), *rest.first_chunk().ok_or(EnvelopeError::Damaged)?))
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
        assert_eq!(catalog(&key).seal_with([2; 32], b"secret"), stored);
        assert_eq!(open(&catalog(&key), &stored).unwrap(), b"secret");
    }

    #[test]
    fn the_bare_form_opens_only_as_it_was_sealed() {
        let (key, mut sealed) = (Key::random(), b"from its last use".to_vec());
        catalog(&key).seal_bare(&mut sealed, |it| it.extend(b"secret"));
        assert_eq!(sealed.len(), 6 + Envelope::BARE_OVERHEAD);
        for bit in 0..sealed.len() * 8 {
            let (at, mut changed) = (bit / 8, sealed.clone());
            changed[at] ^= 1 << (bit % 8);
            catalog(&key).open_bare(&mut changed).unwrap_err();
            catalog(&key).open_bare(&mut sealed[..at].to_vec()).unwrap_err();
        }
        let contents = catalog(&key).open_bare(&mut sealed).unwrap();
        assert_eq!(&sealed[contents], b"secret");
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
