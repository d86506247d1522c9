//! Secrets, and the derivation of one from another.

mod locked;

use std::fmt;

use hmac::{Hmac, KeyInit, Mac};
use sha2::Sha256;
use subtle::ConstantTimeEq;
use zeroize::Zeroize;

use crate::{DeviceId, KeyDomain, KeyId, VolumeId};

/// A 256-bit secret. It is wiped when dropped, kept out of swap and core dumps, and never printed.
pub struct Key(locked::Slot);

impl Key {
    /// A new secret from the operating system's generator.
    pub fn random() -> Self {
        let mut slot = locked::Slot::new();
        crate::id::fill_random(slot.bytes_mut());
        Self(slot)
    }

    /// Copies a secret in. The caller wipes its own copy.
    pub fn from_bytes(bytes: &[u8; 32]) -> Self {
        let mut slot = locked::Slot::new();
        slot.bytes_mut().copy_from_slice(bytes);
        Self(slot)
    }

    /// The secret itself, for a cipher or for trusted storage.
    pub fn expose(&self) -> &[u8; 32] {
        self.0.bytes()
    }

    /// HMAC-SHA-256 of the joined `parts` under this key.
    pub fn derive(&self, parts: &[&[u8]]) -> Self {
        let mut mac = Hmac::<Sha256>::new_from_slice(self.expose()).expect("HMAC takes keys of any length");
        parts.iter().for_each(|part| mac.update(part));
        let mut bytes: [u8; 32] = mac.finalize().into_bytes().into();
        let derived = Self::from_bytes(&bytes);
        bytes.zeroize();
        derived
    }

    /// From a tenant's secret, the tenant's key for one domain.
    pub fn for_domain(&self, domain: KeyDomain) -> Self {
        self.derive(&[&domain.to_bytes()])
    }

    /// From a deployment's secret for anchors, that of one device.
    pub fn for_device(&self, device: DeviceId) -> Self {
        self.derive(&[&device.to_bytes()])
    }

    /// From a deployment's secret for archives, the key of the one whose manifests show this `owner`.
    pub fn for_archive(&self, owner: &[u8; 32]) -> Self {
        self.derive(&[b"key", owner])
    }

    /// From a domain's key, the key of one generation of a volume. Erasing `salt` destroys it.
    pub fn for_volume(&self, volume: VolumeId, salt: &Key) -> Self {
        self.derive(&[&volume.to_bytes(), salt.expose()])
    }
}

impl Clone for Key {
    fn clone(&self) -> Self {
        Self::from_bytes(self.expose())
    }
}

impl PartialEq for Key {
    fn eq(&self, other: &Self) -> bool {
        self.expose().ct_eq(other.expose()).into()
    }
}

impl Eq for Key {}

impl fmt::Debug for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Key(..)")
    }
}

/// The keys of a volume, by generation.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct VolumeKeys {
    current: u8,
    generations: Vec<(u8, Key)>,
}

impl VolumeKeys {
    /// How many generations a sector's version can tell apart.
    pub const GENERATIONS: u8 = 16;

    /// Returns `None` unless every generation number is valid and `current` is among them.
    pub fn new(current: u8, generations: Vec<(u8, Key)>) -> Option<Self> {
        let numbers = || generations.iter().map(|(number, _)| *number);
        let valid = numbers().all(|number| number < Self::GENERATIONS) && numbers().any(|n| n == current);
        valid.then_some(Self { current, generations })
    }

    /// The generation that seals new writes.
    pub fn current(&self) -> u8 {
        self.current
    }

    /// Every generation with its key.
    pub fn generations(&self) -> &[(u8, Key)] {
        &self.generations
    }

    /// Whether sectors of this generation can still be opened.
    pub fn has_generation(&self, generation: u8) -> bool {
        self.generations.iter().any(|(number, _)| *number == generation)
    }

    /// The key that seals sectors under `key_id`, unless that generation is retired.
    pub fn sector_key(&self, generation: u8, key_id: KeyId) -> Option<Key> {
        let (_, key) = self.generations.iter().find(|(number, _)| *number == generation)?;
        Some(key.derive(&[&key_id.0.to_le_bytes()]))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn hex(key: &Key) -> String {
        key.expose().iter().map(|byte| format!("{byte:02x}")).collect()
    }

    /// The expected value comes from Python's `hmac` module. Stored data depends on it.
    #[test]
    fn the_derivation_chain_is_fixed() {
        let device = Key::from_bytes(&[1; 32]).for_device(DeviceId::from_bytes([2; 16]));
        let volume = device.for_volume(VolumeId::from_bytes([3; 16]), &Key::from_bytes(&[4; 32]));
        let keys = VolumeKeys::new(0, vec![(0, volume)]).unwrap();
        assert_eq!(
            hex(&keys.sector_key(0, KeyId(5)).unwrap()),
            "df72b37e66d0fa764f91bda24513918dc9692968bbdb09f688595bbc2e0038ee"
        );
        assert_eq!(keys.sector_key(1, KeyId(5)), None);
    }

    #[test]
    fn volume_keys_need_their_current_generation() {
        assert_eq!(VolumeKeys::new(1, vec![(0, Key::random())]), None);
        assert_eq!(VolumeKeys::new(16, vec![(16, Key::random())]), None);
    }

    #[test]
    fn keys_do_not_print() {
        assert_eq!(format!("{:?}", Key::random()), "Key(..)");
    }
}
