//! A volume's keys, as one thread's cipher holds them.

use std::cell::RefCell;
use std::collections::BTreeMap;

use hazel_buf::Buf;
use hazel_core::{Cipher, KeyId, OpenJob, Seal, SealState, VolumeKeys};

/// Each start of the broker adds a key ID, so an old volume may have used many.
const MAX_LOADED_KEYS: usize = 1024;

/// Derives and loads each sector key once.
pub struct KeyRing<C: Cipher> {
    pub(crate) cipher: C,
    pub(crate) keys: VolumeKeys,
    loaded: RefCell<BTreeMap<(u8, KeyId), C::Key>>,
}

impl<C: Cipher> KeyRing<C> {
    /// A ring with nothing loaded yet.
    pub fn new(cipher: C, keys: VolumeKeys) -> Self {
        Self { cipher, keys, loaded: RefCell::default() }
    }

    /// Returns `None` if the generation is retired.
    pub(crate) fn key(&self, generation: u8, key_id: KeyId) -> Option<C::Key> {
        let mut loaded = self.loaded.borrow_mut();
        if let Some(key) = loaded.get(&(generation, key_id)) {
            return Some(key.clone());
        }
        if loaded.len() == MAX_LOADED_KEYS {
            loaded.pop_first();
        }
        let key = self.cipher.load_key(&self.keys.sector_key(generation, key_id)?);
        Some(loaded.entry((generation, key_id)).or_insert(key).clone())
    }

    /// What opens a sector, unless its seal has no data or no key.
    pub(crate) fn job(&self, sector: u64, seal: &Seal) -> Option<OpenJob<C::Key>> {
        let SealState::Sealed(version, tag) = seal.state() else { return None };
        Some(OpenJob {
            key: self.key(version.generation, version.key_id)?,
            nonce: version.nonce(sector),
            tag,
        })
    }

    /// Whether a seal is of a generation that this ring does not have.
    pub fn lacks_key_of(&self, seal: &Seal) -> bool {
        matches!(seal.state(), SealState::Sealed(version, _) if !self.keys.has_generation(version.generation))
    }

    /// Whether `ciphertext` was once written to this sector under this seal. That does not make it fresh.
    pub async fn opens(&self, sector: u64, seal: &Seal, ciphertext: &[u8]) -> bool {
        self.job(sector, seal).is_some()
            && self.cipher.open(|_| self.job(sector, seal), Buf::copy_from(ciphertext)).await.is_ok()
    }
}
