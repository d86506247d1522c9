//! Keys on their way from the broker. TLS hides them from others already, but its buffers and gRPC's are never wiped.

use aws_lc_rs::agreement::{EphemeralPrivateKey, UnparsedPublicKey, X25519, agree_ephemeral};
use aws_lc_rs::rand::SystemRandom;
use hazel_core::{Key, VolumeKeys};
use hazel_trust::Envelope;
use zeroize::Zeroizing;

use crate::wire::{Malformed, pb};

/// One side of one transfer.
pub(crate) struct Party(EphemeralPrivateKey);

fn envelope(key: &Key) -> Envelope<'_> {
    Envelope::new(b"HAZELWRP", "key", key)
}

impl Party {
    pub(crate) fn new() -> Self {
        Self(EphemeralPrivateKey::generate(&X25519, &SystemRandom::new()).expect("there are random numbers"))
    }

    pub(crate) fn public(&self) -> Vec<u8> {
        self.0.compute_public_key().expect("every private key has one").as_ref().into()
    }

    fn agree(self, other: &[u8]) -> Result<Key, Malformed> {
        let key = |shared: &[u8]| shared.try_into().map(Key::from_bytes).map_err(|_| Malformed("public key"));
        agree_ephemeral(self.0, UnparsedPublicKey::new(&X25519, other), Malformed("public key"), key)
    }

    pub(crate) fn wrap(self, recipient: &[u8], keys: &[&Key]) -> Result<pb::WrappedKeys, Malformed> {
        let joined = Zeroizing::new(keys.iter().map(|key| &key.expose()[..]).collect::<Vec<_>>().concat());
        Ok(pb::WrappedKeys {
            sender: self.public(),
            envelope: envelope(&self.agree(recipient)?).seal(&joined),
        })
    }

    pub(crate) fn unwrap(self, wrapped: Option<pb::WrappedKeys>) -> Result<Vec<Key>, Malformed> {
        let wrapped = wrapped.ok_or(Malformed("list of keys"))?;
        // Each key takes locked memory, which is never given back.
        let split = |joined: &[u8]| match joined.as_chunks() {
            (keys, []) if keys.len() <= VolumeKeys::GENERATIONS.into() => {
                Some(keys.iter().map(Key::from_bytes).collect())
            }
            _ => None,
        };
        envelope(&self.agree(&wrapped.sender)?)
            .open(&wrapped.envelope, split)
            .map_err(|_| Malformed("list of keys"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_recipient_gets_the_keys() {
        let (recipient, key) = (Party::new(), Key::random());
        let wrapped = Party::new().wrap(&recipient.public(), &[&key]).unwrap();
        assert!(!wrapped.envelope.windows(32).any(|bytes| bytes == key.expose()));
        Party::new().unwrap(Some(wrapped.clone())).unwrap_err();
        Party::new().wrap(&[0; 32], &[&key]).unwrap_err();
        assert_eq!(recipient.unwrap(Some(wrapped)), Ok(vec![key]));
    }
}
